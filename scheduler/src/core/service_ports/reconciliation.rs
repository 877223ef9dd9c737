//! Asking the master for the service tasks that the core may not know, or may have lost.

use std::time::Instant;

use mesolet_proto::v1::scheduler::call::Reconcile;
use mesolet_proto::v1::{AgentId, TaskId, TaskState, TaskStatus};

use super::ServicePortTable;
use super::tasks::{REPEAT_INTERVAL, reconcile_call};
use crate::core::outbox::Outbox;

/// An ID that no task has. The master answers in order, so the answer for it marks the end of a reconciliation.
pub(in crate::core) const PROBE_TASK: &str = "mesolet-service-probe";

impl ServicePortTable {
    /// An agent that was away at the last reconciliation comes back with its own tasks. If one of the agents just
    /// `synced` may have done so, this asks for the tasks of all such agents that are in reach.
    pub(in crate::core) fn find_tasks<'a>(
        &mut self,
        now: Instant,
        synced: impl IntoIterator<Item = &'a AgentId>,
        is_in_reach: impl Fn(&AgentId) -> bool,
        out: &mut Outbox,
    ) {
        let is_unknown = |id: &AgentId| self.agents.get(id).is_some_and(|it| it.awaits_task_list()) && is_in_reach(id);
        if self.last_reconciliation.is_none_or(|last| now >= last + REPEAT_INTERVAL)
            && synced.into_iter().any(is_unknown)
        {
            let probe = TaskId::new(PROBE_TASK);
            out.call(Reconcile { tasks: Vec::new() });
            out.call(reconcile_call(self.agents.keys().filter(|id| is_unknown(id)).map(|id| (&probe, id))));
            self.last_reconciliation = Some(now);
        }
    }

    pub(in crate::core) fn handle_probe_answer(&mut self, status: &TaskStatus) {
        if let Some(id) = status.agent_id.as_ref().filter(|_| status.state() != TaskState::TaskUnreachable) {
            self.agents.entry(id.clone()).and_modify(|agent| agent.tasks.are_known = true);
            self.mark_changed(id);
        }
    }

    /// Asks about every known task. The master does not repeat an update of its own, such as the loss of an agent's
    /// tasks, so the core may have missed one.
    pub(in crate::core) fn reconcile_all(&self, out: &mut Outbox) {
        let tasks = self.agents.iter().flat_map(|(id, agent)| agent.tasks.by_id.keys().map(move |task| (task, id)));
        let call = reconcile_call(tasks);
        if !call.tasks.is_empty() {
            out.call(call);
        }
    }
}
