//! The tasks that the master remembers. They show which pods have run, if the API server has lost that record.

use std::time::{Duration, Instant};

use mesolet_contract::{StatusUpdate, TaskId};
use mesolet_daemon::Backoff;
use mesolet_proto::client::MasterClient;
use mesolet_proto::v1::master::call::Type::GetTasks;
use mesolet_proto::v1::{AgentId, Task, TaskState};

use crate::core::TaskSize;

/// Long enough for a failover. There must be a limit, because listed pods are not bound until the call ends.
const LIST_TIMEOUT: Duration = Duration::from_secs(300);

/// A task whose pod's containers may have run.
#[derive(Clone, Debug)]
pub(crate) struct PastTask {
    pub(super) task: TaskId,
    pub(super) agent: AgentId,
    /// The final state and message, if the task has ended.
    pub(super) end: Option<(TaskState, String)>,
    /// What the task was launched with, which a resized pod no longer shows. `None` unless the master has said.
    pub(super) size: Option<TaskSize>,
}

impl PastTask {
    fn of(task: Task) -> Option<Self> {
        let message = task.statuses.last().map(|status| status.message().to_owned()).unwrap_or_default();
        let end = task.state().is_terminal().then(|| (task.state(), message));
        let id = task.task_id.as_str().parse().ok().filter(|_| StatusUpdate::may_have_run(&task))?;
        Some(Self { task: id, agent: task.agent_id, end, size: Some(TaskSize::of(&task.resources.into())) })
    }
}

/// Lists ended tasks before live ones. Empty if the master does not answer.
pub(super) async fn list(master: MasterClient, framework: String) -> Vec<PastTask> {
    let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(3));
    let start = Instant::now();
    loop {
        match master.call(GetTasks).await {
            Ok(answer) => {
                let listed = answer.get_tasks.unwrap_or_default();
                let all = listed.completed_tasks.into_iter().chain(listed.unreachable_tasks).chain(listed.tasks);
                return all.filter(|task| task.framework_id.value == framework).filter_map(PastTask::of).collect();
            }
            Err(error) if error.is_permanent() || start.elapsed() > LIST_TIMEOUT => {
                tracing::warn!(
                    "the master does not list its tasks, so only the API server says which pods have run: {error}"
                );
                return Vec::new();
            }
            Err(_) => tokio::time::sleep(backoff.next_jittered()).await,
        }
    }
}

#[cfg(test)]
mod tests {
    use mesolet_contract::StatusSummary;

    use super::*;

    #[test]
    fn a_task_that_failed_counts_only_if_its_pod_had_reached_the_kubelet() {
        let counts = |states: &[TaskState], summary: Option<StatusSummary>| {
            let task_id = mesolet_proto::v1::TaskId::new("n.p.u.00000001.v1");
            let status = |state: &TaskState| {
                StatusUpdate { summary: summary.clone(), ..StatusUpdate::new(*state, "") }.to_status(task_id.clone())
            };
            let (statuses, state) = (states.iter().map(status).collect(), TaskState::TaskFailed.into());
            PastTask::of(Task { task_id, statuses, state, ..Task::default() }).is_some()
        };
        assert!(!counts(&[TaskState::TaskStarting, TaskState::TaskFailed], None));
        assert!(counts(&[TaskState::TaskRunning, TaskState::TaskFailed], None));
        assert!(counts(&[TaskState::TaskFailed], Some(StatusSummary::default())));
    }
}
