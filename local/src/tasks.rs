//! What master and agent both keep of a task and know of a framework.

use std::collections::VecDeque;

use mesolet_proto::v1::framework_info::capability::Type as Capability;
use mesolet_proto::v1::task_status::{Reason, Source};
use mesolet_proto::v1::{FrameworkId, FrameworkInfo, Task, TaskId, TaskInfo, TaskState, TaskStatus};

use crate::driver::Time;

const MAX_COMPLETED: usize = 1000;
const MAX_STATUSES: usize = 100;

pub(crate) fn id_of(framework: &FrameworkInfo) -> FrameworkId {
    framework.id.clone().unwrap_or_default()
}

pub(crate) fn capable(framework: &FrameworkInfo, capability: Capability) -> bool {
    framework.capabilities.iter().any(|declared| declared.r#type() == capability)
}

/// A framework that is not partition-aware knows every kind of loss as `TASK_LOST`.
pub(crate) fn or_lost(framework: &FrameworkInfo, state: TaskState) -> TaskState {
    if capable(framework, Capability::PartitionAware) { state } else { TaskState::TaskLost }
}

/// A state, with the reason and the message that Mesos gives for it.
#[derive(Clone, Debug)]
pub(crate) struct Verdict(pub TaskState, pub Reason, pub String);

impl Verdict {
    pub(crate) fn status(&self, task: &TaskId, source: Source, now: Time) -> TaskStatus {
        TaskStatus {
            task_id: task.clone(),
            state: self.0.into(),
            reason: Some(self.1.into()),
            message: Some(self.2.clone()),
            source: Some(source.into()),
            timestamp: Some(now.as_secs_f64()),
            ..Default::default()
        }
    }
}

/// The task without its data, which Mesos neither stores nor serves.
pub(crate) fn staging(info: &TaskInfo, framework: &FrameworkId) -> Task {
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
pub(crate) fn record(task: &mut Task, status: &TaskStatus) -> bool {
    let repeated = task.statuses.pop_if(|last| last.state == status.state).is_some();
    if task.statuses.len() == MAX_STATUSES {
        task.statuses.remove(0);
    }
    task.statuses.push(TaskStatus { data: None, ..status.clone() });
    !repeated
}

/// Keeps the latest of what has finished, for the operator API.
pub(crate) fn archive<T>(completed: &mut VecDeque<T>, item: T) {
    if completed.len() == MAX_COMPLETED {
        completed.pop_front();
    }
    completed.push_back(item);
}
