//! Tasks with a command and no executor. Mesos runs its command executor for them; here the agent plays that part.

use std::time::Duration;

use mesolet_proto::v1::framework_info::capability::Type as Capability;
use mesolet_proto::v1::{KillPolicy, TaskState, TaskStatus};

use super::executors::Stage;
use super::{Action, Agent, ExecutorKey};
use crate::agent::process::UNKNOWN_STATUS;
use crate::tasks::capable;

const KILL_GRACE_PERIOD: Duration = Duration::from_secs(3);

impl Agent {
    pub(super) fn command_started(&mut self, key: &ExecutorKey) {
        let Some(executor) = self.executors.get_mut(key) else { return };
        (executor.stage, executor.destroy_at) = (Stage::Running, None);
        executor.queued.clear();
        self.speak_for_command(key, TaskState::TaskStarting, None);
        self.speak_for_command(key, TaskState::TaskRunning, None);
    }

    pub(super) fn kill_command(&mut self, key: &ExecutorKey, policy: Option<KillPolicy>) {
        let policy = policy.or_else(|| self.tasks_of(key).next()?.kill_policy);
        let grace = policy.and_then(|policy| policy.grace_period).map_or(KILL_GRACE_PERIOD, |it| it.to_duration());
        let Some(executor) = self.executors.get_mut(key) else { return };
        (executor.stage, executor.destroy_at) = (Stage::Terminating, Some(self.now + grace));
        self.actions.push_back(Action::Terminate(executor.container.clone()));
        if capable(&executor.framework, Capability::TaskKillingState) {
            self.speak_for_command(key, TaskState::TaskKilling, None);
        }
    }

    pub(super) fn command_exited(&mut self, key: &ExecutorKey, status: i32) {
        let Some(executor) = self.executors.get_mut(key) else { return };
        executor.queued.clear();
        let state = match (executor.stage, status) {
            (Stage::Terminating, _) => TaskState::TaskKilled,
            (_, 0) => TaskState::TaskFinished,
            _ => TaskState::TaskFailed,
        };
        let message = match status {
            UNKNOWN_STATUS => "Command ended with a status that was lost in the agent's restart".to_owned(),
            _ if libc::WIFEXITED(status) => format!("Command exited with status {}", libc::WEXITSTATUS(status)),
            _ => format!("Command terminated with signal {}", libc::WTERMSIG(status)),
        };
        self.speak_for_command(key, state, Some(message));
    }

    fn speak_for_command(&mut self, key: &ExecutorKey, state: TaskState, message: Option<String>) {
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
        self.executor_said(key, status);
    }
}
