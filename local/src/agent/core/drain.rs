//! Draining. The agent's drain outlasts the master's: it ends only when no executor is left, idle or not.

use mesolet_proto::v1::executor::event;
use mesolet_proto::v1::framework_info::capability::Type as Capability;
use mesolet_proto::v1::task_status::Reason;
use mesolet_proto::v1::{DrainConfig, FrameworkInfo, KillPolicy, TaskState, TaskStatus};

use super::{AgentCore, DirtyRecord};
use crate::tasks::has_capability;

impl AgentCore {
    /// Kills every task, once. Executors are not told.
    pub(super) fn drain(&mut self, config: DrainConfig) {
        if self.executors.is_empty() {
            return;
        }
        self.draining = Some(config);
        self.dirty.insert(DirtyRecord::Agent);
        let live = self.tasks.values().filter_map(|tracked| {
            let task = tracked.task.as_ref().filter(|task| !task.state().is_terminal())?;
            // The kill has a policy only if that shortens the task's own, or the task has none.
            let own = task.kill_policy.and_then(|policy| policy.grace_period);
            let shorter = config.max_grace_period.filter(|max| own.is_none_or(|own| max.nanoseconds < own.nanoseconds));
            let kill_policy = shorter.map(|max| KillPolicy { grace_period: Some(max) });
            let framework = self.executors.get(&tracked.executor_key()?)?.framework.clone();
            Some((framework, event::Kill { task_id: task.task_id.clone(), kill_policy }))
        });
        for (framework, kill) in live.collect::<Vec<_>>() {
            self.kill(&framework, kill);
        }
    }

    pub(super) fn finish_drain(&mut self) {
        if self.draining.take_if(|_| self.executors.is_empty()).is_some() {
            self.dirty.insert(DirtyRecord::Agent);
        }
    }

    /// With `mark_gone`, even `TASK_KILLING` becomes terminal, while the task still runs.
    pub(super) fn rewrite_for_drain(&self, framework: &FrameworkInfo, status: &mut TaskStatus) {
        if let Some(drain) = self.draining
            && matches!(status.state(), TaskState::TaskKilling | TaskState::TaskKilled)
        {
            status.set_reason(Reason::AgentDraining);
            if drain.mark_gone() && has_capability(framework, Capability::PartitionAware) {
                status.set_state(TaskState::TaskGoneByOperator);
            }
        }
    }
}
