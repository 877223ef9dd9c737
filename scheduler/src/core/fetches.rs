//! Executors that did not start because what their agent had fetched failed its check.

use mesolet_contract::fetch_refusal;
use mesolet_proto::v1::AgentId;

use super::agents::Agent;
use super::{Core, Notice};

/// What is known of one agent's fetches.
#[derive(Default)]
pub(super) struct Fetches {
    /// Its cache may hold a bad download.
    bypass_cache: bool,
    /// Why its last executor was not run.
    refusal: Option<&'static str>,
}

impl Agent {
    /// False starts count too, since the news of an executor's exit may be lost.
    pub(super) fn cache_is_usable(&self) -> bool {
        !self.fetches.bypass_cache && self.false_starts == 0
    }
}

impl Core {
    pub(super) fn handle_executor_exit(&mut self, id: &AgentId, wait_status: Option<i32>) {
        let Some(agent) = self.agents.get_mut(id) else { return };
        agent.fetches.refusal = wait_status.and_then(fetch_refusal);
        if let Some(cause) = agent.fetches.refusal {
            agent.fetches.bypass_cache = true;
            self.notices.push_back(Notice::FetchRefused(agent.node.name.clone(), cause));
        }
    }

    /// Mesos says of the task only that its executor terminated, and sends the exit status afterwards. So from the
    /// second failure in a row, the cause of the one before is added.
    pub(super) fn with_fetch_refusal(&self, id: &AgentId, message: String) -> String {
        match self.agents.get(id).filter(|agent| agent.false_starts > 1).and_then(|agent| agent.fetches.refusal) {
            Some(cause) => format!("{message}; the last time, {cause}"),
            None => message,
        }
    }
}
