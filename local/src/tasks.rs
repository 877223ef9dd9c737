//! What master and agent both need to know of tasks, and of their frameworks and volumes.

use std::collections::VecDeque;

use mesolet_proto::v1::framework_info::capability::Type as Capability;
use mesolet_proto::v1::task_status::{Reason, Source};
use mesolet_proto::v1::{
    FrameworkId, FrameworkInfo, Resource, Task, TaskId, TaskInfo, TaskResourceLimitation, TaskState, TaskStatus,
};

use crate::driver::Time;

/// How many completed tasks or executors the operator API lists.
pub(crate) const MAX_COMPLETED: usize = 1000;
const MAX_STATUSES: usize = 100;

pub(crate) fn framework_id_of(framework: &FrameworkInfo) -> FrameworkId {
    framework.id.clone().unwrap_or_default()
}

pub(crate) fn has_capability(framework: &FrameworkInfo, capability: Capability) -> bool {
    framework.capabilities.iter().any(|declared| declared.r#type() == capability)
}

/// A framework that is not partition-aware gets `TASK_LOST` in place of `state`.
pub(crate) fn state_or_lost(framework: &FrameworkInfo, state: TaskState) -> TaskState {
    if has_capability(framework, Capability::PartitionAware) { state } else { TaskState::TaskLost }
}

/// The contents of a status that the master or the agent generates, for any task.
#[derive(Clone, Debug)]
pub(crate) struct StatusTemplate {
    state: TaskState,
    reason: Reason,
    pub message: String,
    /// The resources whose limit the container broke.
    pub limitation: Option<TaskResourceLimitation>,
}

impl StatusTemplate {
    pub(crate) fn new(state: TaskState, reason: Reason, message: impl Into<String>) -> Self {
        Self { state, reason, message: message.into(), limitation: None }
    }

    /// For a task that was never started.
    pub(crate) fn dropped(framework: &FrameworkInfo, reason: Reason, message: impl Into<String>) -> Self {
        Self::new(state_or_lost(framework, TaskState::TaskDropped), reason, message)
    }

    pub(crate) fn status(&self, task: &TaskId, source: Source, now: Time) -> TaskStatus {
        TaskStatus {
            task_id: task.clone(),
            state: self.state.into(),
            reason: Some(self.reason.into()),
            message: Some(self.message.clone()),
            source: Some(source.into()),
            limitation: self.limitation.clone(),
            timestamp: Some(now.as_secs_f64()),
            ..Default::default()
        }
    }
}

/// The task in `TASK_STAGING`, without its data, which Mesos neither stores nor serves.
pub(crate) fn staging_task(info: &TaskInfo, framework: &FrameworkId) -> Task {
    let command = info.command.as_ref().or(info.executor.as_ref().and_then(|executor| executor.command.as_ref()));
    Task {
        name: info.name.clone(),
        task_id: info.task_id.clone(),
        framework_id: framework.clone(),
        executor_id: info.executor.as_ref().map(|executor| executor.executor_id.clone()),
        agent_id: info.agent_id.clone(),
        state: TaskState::TaskStaging.into(),
        resources: info.resources.clone(),
        labels: info.labels.clone(),
        discovery: info.discovery.clone(),
        container: info.container.clone(),
        user: command.and_then(|command| command.user.clone()),
        health_check: info.health_check.clone(),
        kill_policy: info.kill_policy,
        limits: info.limits.clone(),
        ..Default::default()
    }
}

/// Adds to the task's history, where a status replaces one of the same state. Returns whether the state is new.
pub(crate) fn record_status(task: &mut Task, status: &TaskStatus) -> bool {
    let repeated = task.statuses.pop_if(|last| last.state == status.state).is_some();
    if task.statuses.len() == MAX_STATUSES {
        task.statuses.remove(0);
    }
    task.statuses.push(TaskStatus { data: None, ..status.clone() });
    !repeated
}

/// Drops the oldest item if the list is at its limit.
pub(crate) fn push_bounded<T>(list: &mut VecDeque<T>, item: T, limit: usize) {
    if list.len() == limit {
        list.pop_front();
    }
    list.push_back(item);
}

/// The role and the persistence ID, which together name a volume on its agent.
pub(crate) fn volume_id(resource: &Resource) -> Option<(&str, &str)> {
    Some((resource.reservations.last()?.role(), &resource.disk.as_ref()?.persistence.as_ref()?.id))
}

pub(crate) fn container_path(resource: &Resource) -> &str {
    resource.disk.as_ref().and_then(|disk| disk.volume.as_ref()).map_or("", |volume| &volume.container_path)
}
