//! Reads each agent's flags once for each of its starts. An agent need not show them; it is then taken on trust.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use mesolet_contract::agent_flags::AgentFlags;
use mesolet_proto::client::{AgentClient, Settings};
use mesolet_proto::detect::Endpoint;
use mesolet_proto::v1::master::response::get_agents::Agent;
use mesolet_proto::v1::{Address, AgentId};
use tracing::debug;

const MAX_CONCURRENT_READS: usize = 16;
const READ_TIMEOUT: Duration = Duration::from_secs(10);
/// An agent that does not answer is asked again when it is next listed.
const MAX_ATTEMPTS: u8 = 3;

pub(super) struct AgentFlagsReader {
    settings: Settings,
    scheme: &'static str,
    agents: BTreeMap<AgentId, ReadState>,
    queue: VecDeque<(AgentId, Endpoint)>,
    reads: FuturesUnordered<BoxFuture<'static, (AgentId, Option<AgentFlags>)>>,
}

struct ReadState {
    registered_at: i64,
    attempts: u8,
    /// The flags have been read, or are being read.
    done: bool,
}

impl AgentFlagsReader {
    pub(super) fn new(settings: Settings, uses_tls: bool) -> Self {
        let scheme = if uses_tls { "https" } else { "http" };
        Self { settings, scheme, agents: BTreeMap::new(), queue: VecDeque::new(), reads: FuturesUnordered::new() }
    }

    /// `listed` is every agent that the master has.
    pub(super) fn handle_list(&mut self, listed: &[Agent]) {
        let mut known = std::mem::take(&mut self.agents);
        self.agents.extend(listed.iter().filter_map(|agent| known.remove_entry(agent.agent_info.id.as_ref()?)));
        listed.iter().for_each(|agent| self.handle_agent(agent));
    }

    pub(super) fn handle_agent(&mut self, agent: &Agent) {
        let Some(id) = agent.agent_info.id.as_ref().filter(|_| agent.active) else { return };
        let unread = || ReadState { registered_at: agent.last_registered_at(), attempts: 0, done: false };
        let state = self.agents.entry(id.clone()).or_insert_with(unread);
        if state.registered_at != agent.last_registered_at() {
            *state = unread();
        }
        if !state.done && state.attempts < MAX_ATTEMPTS {
            (state.attempts, state.done) = (state.attempts + 1, true);
            let ip = agent.address().map(|address| address.ip().to_string());
            let address =
                Address { hostname: Some(agent.agent_info.hostname.clone()), ip, port: agent.agent_info.port() };
            self.queue.extend(Endpoint::new(self.scheme, &address).ok().map(|endpoint| (id.clone(), endpoint)));
        }
    }

    /// The result of one attempt. Cancel-safe.
    pub(super) async fn next(&mut self) -> (AgentId, Option<AgentFlags>) {
        while self.reads.len() < MAX_CONCURRENT_READS
            && let Some((id, endpoint)) = self.queue.pop_front()
        {
            self.reads.push(read(id, endpoint, self.settings.clone()).boxed());
        }
        let Some((id, flags)) = self.reads.next().await else { return std::future::pending().await };
        if let Some(state) = self.agents.get_mut(&id) {
            state.done = flags.is_some();
        }
        (id, flags)
    }
}

async fn read(id: AgentId, endpoint: Endpoint, settings: Settings) -> (AgentId, Option<AgentFlags>) {
    let read = async { AgentClient::new(endpoint, &settings)?.flags().await };
    let flags = tokio::time::timeout(READ_TIMEOUT, read).await.ok().and_then(|result| {
        result.inspect_err(|error| debug!(agent = %id, "cannot read the agent's flags: {error}")).ok()
    });
    (id, flags)
}
