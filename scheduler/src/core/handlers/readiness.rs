//! Agents that cannot run pods, and how they come back.

use std::time::Instant;

use mesolet_contract::agent_flags::AgentFlags;
use mesolet_proto::v1::AgentId;

use crate::core::Core;
use crate::core::readiness::Readiness;

impl Core {
    /// `flags` is `None` if the agent does not show them.
    pub(crate) fn handle_agent_flags(&mut self, now: Instant, id: &AgentId, flags: Option<&AgentFlags>) {
        let limits = |core: &Self| core.agents.get(id).map(|agent| (agent.readiness.flag_problem(), agent.max_cpus()));
        let before = limits(self);
        self.change_readiness(id, |readiness| readiness.set_flags(flags));
        if before != limits(self) {
            self.request_offers(now);
        }
    }

    /// Only a Node keeps pods away from an agent whose executors fail. `attempt` tells one executor from the next.
    pub(super) fn handle_failed_start(&mut self, now: Instant, id: &AgentId, attempt: &str, cause: &str) {
        if self.has_api_server() {
            self.change_readiness(id, |readiness| readiness.handle_failed_start(attempt, cause));
            self.retry_failing_agent(now, id);
        }
    }

    /// No pod would show that the agent's executors work again, so a sweep, which starts an executor with no pod, is
    /// repeated until one succeeds. Where executors are kept, the start tasks show it.
    pub(super) fn retry_failing_agent(&mut self, now: Instant, id: &AgentId) {
        let is_failing = self.agents.get(id).is_some_and(|agent| agent.readiness.executors_keep_failing());
        if is_failing && !self.keeps_executors {
            self.sweeps.schedule_attempts(now, id, &mut self.out);
        }
    }

    pub(super) fn change_readiness(&mut self, id: &AgentId, change: impl FnOnce(&mut Readiness)) {
        self.notify_if_changed(id, |core| _ = core.agents.readiness_mut(id).map(change));
    }
}
