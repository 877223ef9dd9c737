//! Scheduling sweeps, and following their tasks. `offers` launches them.

use std::time::Instant;

use mesolet_proto::v1::{AgentId, TaskState, TaskStatus};

use crate::core::readiness::Readiness;
use crate::core::{Core, Notice};

impl Core {
    /// Whether a newly listed agent may have a dead executor's containers: its node is marked dirty, or still has an
    /// executor under an earlier agent ID.
    pub(super) fn may_be_dirty(&self, id: &AgentId) -> bool {
        let name = self.agents.node_name(id);
        let mut others = self.agents.iter().filter(|(other, agent)| *other != id && agent.executor.is_some());
        self.sweeps.is_dirty(id, name) || (self.listing_schedule.complete && others.any(|(_, it)| it.node.name == name))
    }

    /// Takes over the [`Self::dirty_nodes`] of an earlier scheduler. Each is swept once its agent is listed.
    pub(crate) fn restore_dirty_nodes(&mut self, nodes: Vec<String>) {
        self.sweeps.restore_dirty_nodes(nodes);
    }

    pub(super) fn schedule_sweep(&mut self, now: Instant, id: &AgentId) {
        // `mesolet run` does not stay long enough to sweep.
        if self.listing_schedule.is_periodic() {
            self.sweeps.schedule(now, id, self.agents.get(id).map(|agent| agent.node.name.as_str()), &mut self.out);
        }
    }

    pub(in crate::core) fn handle_sweep_timer(&mut self, now: Instant, id: &AgentId) {
        let Some(agent) = self.agents.get(id) else { return };
        let is_vacant = agent.executor.is_none() && !self.has_tasks_on(id);
        let can_launch = agent.listing.is_some() && (is_vacant || self.has_kept_executor(id));
        if self.sweeps.handle_timer(now, id, can_launch, &mut self.out) {
            self.fail_sweep(now, id, "Mesos has said nothing of its task");
        } else if self.sweeps.due.contains(id) {
            self.request_offers(now);
        }
    }

    /// Whether the agent has an executor that stays with no pod. A sweep cannot wait for that one to exit, so its task
    /// goes to that executor, which confirms that the node is clean.
    pub(super) fn has_kept_executor(&self, id: &AgentId) -> bool {
        self.keeps_executors && self.agents.get(id).is_some_and(|agent| agent.pod_executor().is_some())
    }

    pub(super) fn handle_sweep_status(&mut self, now: Instant, status: &TaskStatus) {
        let is_current = |id: &&AgentId| self.sweeps.task_on(id) == Some(&status.task_id);
        let Some(id) = status.agent_id.as_ref().filter(is_current) else { return };
        if status.state() == TaskState::TaskFinished {
            if self.needs_sweep(id, self.agents.node_name(id)) {
                self.out.notify(Notice::SweepEnded(self.agents.node_name(id).to_owned(), None));
            }
            self.change_readiness(id, Readiness::handle_started);
            self.sweeps.mark_clean(id, self.agents.node_name(id), &mut self.out);
        } else if status.state().is_terminal() {
            self.fail_sweep(now, id, status.message());
        }
    }

    fn fail_sweep(&mut self, now: Instant, id: &AgentId, cause: &str) {
        self.sweeps.fail(now, id, self.agents.node_name(id), cause, &mut self.out);
        self.notify_if_changed(id, |core| core.agents.forget_sweeper(id));
        self.retry_failing_agent(now, id);
    }
}
