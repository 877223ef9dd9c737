//! The master and the agents, through their operator APIs.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use futures::{StreamExt, stream};
use mesolet_proto::client::{AgentClient, MasterClient, Settings};
use mesolet_proto::detect::{Endpoint, Masters};
use mesolet_proto::v1::master::response::{GetState, get_agents};
use mesolet_proto::v1::task_status::Reason;
use mesolet_proto::v1::{self, AgentId, AgentInfo, Flag, TaskState, TaskStatus, agent, master};

use super::{skew, with_timeout};
use crate::doctor::ClusterCheck;
use crate::doctor::observed::{CollectError, Flags, LaunchResult, ObservedAgent, ObservedMaster, Skew};

pub(super) const MAX_CONCURRENT_AGENTS: usize = 64;
const AGENT_PORT: u16 = 5051;

/// The active agents, with the names of their Nodes.
pub(super) type Agents = BTreeMap<AgentId, (String, Option<AgentClient>)>;

pub(super) async fn master(
    options: &ClusterCheck,
    (masters, settings): (&Masters, &Settings),
) -> Result<(ObservedMaster, Agents), CollectError> {
    let client = MasterClient::new(masters.clone(), settings)?;
    let version = with_timeout(client.call(master::call::Type::GetVersion)).await?.get_version;
    let version = version.ok_or_else(|| CollectError::NotAMaster(masters.clone()))?;
    // This call has a longer timeout of its own, for a large cluster.
    let mut state = client.state().await?;
    let flags = with_timeout(client.call(master::call::Type::GetFlags)).await;
    let mut listed = state.get_agents.take().unwrap_or_default().agents;
    let all = listed.len();
    listed.retain(|agent| options.agent_selector.admits_agent(&agent.agent_info));
    listed.sort_by_cached_key(|agent| name(&agent.agent_info));

    let launches = last_launches(state, &options.framework_name);
    let tls = settings.uses_tls(masters);
    let ask = async |listed: get_agents::Agent| {
        let (observed, client) = match agent_client(&listed, tls, settings) {
            Ok(client) => (ask_agent(&listed.agent_info, &client).await, Some(client)),
            Err(error) => (observed_agent(&listed.agent_info, Err(error), None), None),
        };
        let id = listed.agent_info.id.clone().unwrap_or_default();
        let agent = ObservedAgent {
            ip: address(&listed).map(|address| address.ip()),
            active: listed.active,
            version: listed.version,
            total: listed.total_resources.into(),
            last_launch: launches.get(&id).cloned(),
            ..observed
        };
        let reached = agent.active.then(|| (id, (agent.name.clone(), client)));
        (agent, reached)
    };
    let (agents, reached): (Vec<_>, Vec<_>) =
        stream::iter(listed).map(ask).buffered(MAX_CONCURRENT_AGENTS).unzip().await;
    let master = ObservedMaster {
        version: version.version_info.version,
        flags: flags.map(|answer| by_name(answer.get_flags.unwrap_or_default().flags)),
        skew: with_timeout(skew(client.date())).await.ok().flatten(),
        excluded_agents: all - agents.len(),
        agents,
    };
    Ok((master, reached.into_iter().flatten().collect()))
}

/// Tries loopback and then the host name: an agent listens on every address, or else on that of the host name.
pub(super) async fn local_agent(named: Option<&Endpoint>, settings: &Settings) -> Result<ObservedAgent, CollectError> {
    let host = nix::unistd::gethostname().unwrap_or_default().display().to_string();
    let scheme = if settings.tls == Default::default() { "http" } else { "https" };
    let defaults = ["127.0.0.1", &host].map(|host| format!("{scheme}://{host}:{AGENT_PORT}").parse().ok());
    let mut last_error = CollectError::Missing("there is no address to try");
    for endpoint in named.map_or(defaults.into(), |named| vec![Some(named.clone())]).into_iter().flatten() {
        let client = AgentClient::new(endpoint, settings)?;
        match with_timeout(client.call(agent::call::Type::GetAgent)).await {
            Ok(answer) => {
                let info = answer.get_agent.and_then(|it| it.agent_info).unwrap_or_default();
                let version = with_timeout(client.call(agent::call::Type::GetVersion)).await?.get_version;
                let version = version.unwrap_or_default().version_info.version;
                return Ok(ObservedAgent { version, ..ask_agent(&info, &client).await });
            }
            Err(refusal) if refusal.status().is_some() => return Err(refusal),
            Err(error) => last_error = error,
        }
    }
    Err(last_error)
}

async fn ask_agent(info: &AgentInfo, client: &AgentClient) -> ObservedAgent {
    let (flags, skew) =
        tokio::join!(with_timeout(client.call(agent::call::Type::GetFlags)), with_timeout(skew(client.date())));
    observed_agent(info, flags.map(|answer| by_name(answer.get_flags.unwrap_or_default().flags)), skew.ok().flatten())
}

fn observed_agent(info: &AgentInfo, flags: Result<Flags, CollectError>, skew: Option<Skew>) -> ObservedAgent {
    let (name, total) = (name(info), info.resources.clone().into());
    ObservedAgent { name, ip: None, active: true, version: String::new(), total, flags, skew, last_launch: None }
}

fn name(info: &AgentInfo) -> String {
    mesolet_contract::node_name(&info.hostname, info.port().try_into().unwrap_or_default())
}

fn address(agent: &get_agents::Agent) -> Option<SocketAddr> {
    agent.pid.as_ref()?.rsplit_once('@')?.1.parse().ok()
}

fn agent_client(agent: &get_agents::Agent, tls: bool, settings: &Settings) -> Result<AgentClient, CollectError> {
    let (info, ip) = (&agent.agent_info, address(agent).map(|address| address.ip().to_string()));
    let address = v1::Address { hostname: Some(info.hostname.clone()), ip, port: info.port() };
    let endpoint = Endpoint::new(if tls { "https" } else { "http" }, &address).map_err(CollectError::other)?;
    Ok(AgentClient::new(endpoint, settings)?)
}

fn by_name(flags: Vec<Flag>) -> Flags {
    flags.into_iter().filter_map(|flag| Some((flag.name, flag.value?))).collect()
}

/// For each agent, the newest status of the framework's tasks that shows whether an executor could start.
fn last_launches(state: GetState, framework: &str) -> BTreeMap<AgentId, LaunchResult> {
    let frameworks = state.get_frameworks.unwrap_or_default().frameworks.into_iter().map(|it| it.framework_info);
    let ours = BTreeSet::from_iter(frameworks.filter(|info| info.name == framework).filter_map(|info| info.id));
    let tasks = state.get_tasks.unwrap_or_default();
    let tasks = tasks.tasks.iter().chain(&tasks.completed_tasks).filter(|task| ours.contains(&task.framework_id));
    let mut statuses = Vec::from_iter(tasks.flat_map(|task| task.statuses.iter().map(|it| (&task.agent_id, it))));
    statuses.sort_by(|(_, one), (_, other)| one.timestamp().total_cmp(&other.timestamp()));
    let outcome = |status: &TaskStatus| match (status.state(), status.reason.and_then(|it| it.try_into().ok())) {
        (TaskState::TaskStarting | TaskState::TaskRunning, _) => Some(LaunchResult::Started),
        (_, Some(Reason::ContainerLaunchFailed | Reason::ExecutorRegistrationTimeout)) => {
            Some(LaunchResult::Failed { message: status.message().to_owned() })
        }
        _ => None,
    };
    statuses.into_iter().filter_map(|(agent, status)| Some((agent.clone(), outcome(status)?))).collect()
}
