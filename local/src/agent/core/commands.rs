//! Tasks with a command and no executor. Mesos runs its command executor for them; here the agent itself sends their
//! statuses.

use std::time::Duration;

use mesolet_proto::v1::framework_info::capability::Type as Capability;
use mesolet_proto::v1::{KillPolicy, TaskState, TaskStatus};

use super::executors::ExecutorState;
use super::{Action, AgentCore, ExecutorKey};
use crate::agent::process::UNKNOWN_STATUS;
use crate::tasks::has_capability;

const KILL_GRACE_PERIOD: Duration = Duration::from_secs(3);

impl AgentCore {
    pub(super) fn command_started(&mut self, key: &ExecutorKey) {
        let Some(executor) = self.executors.get_mut(key) else { return };
        (executor.state, executor.destroy_at) = (ExecutorState::Running, None);
        executor.queued.clear();
        self.send_command_status(key, TaskState::TaskStarting, None);
        self.send_command_status(key, TaskState::TaskRunning, None);
    }

    pub(super) fn kill_command(&mut self, key: &ExecutorKey, policy: Option<KillPolicy>) {
        let policy = policy.or_else(|| self.tasks_of(key).next()?.kill_policy);
        let grace = policy.and_then(|policy| policy.grace_period).map_or(KILL_GRACE_PERIOD, |it| it.to_duration());
        let Some(executor) = self.executors.get_mut(key) else { return };
        (executor.state, executor.destroy_at) = (ExecutorState::Terminating, Some(self.now + grace));
        self.actions.push_back(Action::Terminate(executor.container.clone()));
        if has_capability(&executor.framework, Capability::TaskKillingState) {
            self.send_command_status(key, TaskState::TaskKilling, None);
        }
    }

    pub(super) fn command_exited(&mut self, key: &ExecutorKey, status: i32) {
        let Some(executor) = self.executors.get_mut(key) else { return };
        executor.queued.clear();
        let state = match (executor.state, status) {
            (ExecutorState::Terminating, _) => TaskState::TaskKilled,
            (_, 0) => TaskState::TaskFinished,
            _ => TaskState::TaskFailed,
        };
        let message = match status {
            UNKNOWN_STATUS => "Command ended with a status that was lost in the agent's restart".to_owned(),
            _ if libc::WIFEXITED(status) => format!("Command exited with status {}", libc::WEXITSTATUS(status)),
            _ => format!("Command terminated with signal {}", libc::WTERMSIG(status)),
        };
        self.send_command_status(key, state, Some(message));
    }

    fn send_command_status(&mut self, key: &ExecutorKey, state: TaskState, message: Option<String>) {
        let Some(task_id) = self.tasks_of(key).next().map(|task| task.task_id.clone()) else { return };
        let status = TaskStatus {
            task_id,
            state: state.into(),
            message,
            executor_id: Some(key.1.clone()),
            timestamp: Some(self.now.as_secs_f64()),
            uuid: Some(self.uuid().into()),
            ..Default::default()
        };
        self.handle_executor_status(key, status);
    }
}
