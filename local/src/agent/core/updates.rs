//! Status updates. Each task's updates are checkpointed, then sent one at a time until the scheduler acknowledges them.

use std::collections::VecDeque;
use std::time::Duration;

use mesolet_proto::v1::executor::{Event, event};
use mesolet_proto::v1::network_info::IpAddress;
use mesolet_proto::v1::task_status::Source;
use mesolet_proto::v1::{
    ExecutorId, FrameworkId, FrameworkInfo, NetworkInfo, Task, TaskId, TaskInfo, TaskState, TaskStatus,
};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::executors::ExecutorState;
use super::{Action, AgentCore, AgentState, DirtyRecord, ExecutorKey, TaskKey};
use crate::driver::Time;
use crate::link::{ToMaster, Update};
use crate::tasks::{StatusTemplate, framework_id_of, record_status, staging_task};

const FIRST_RETRY: Duration = Duration::from_secs(10);
const MAX_RETRY: Duration = Duration::from_mins(10);
/// Beyond this many for a task, updates are not acknowledged, so the executor keeps them. A terminal update is always
/// accepted.
const MAX_PENDING: usize = 1024;
/// How many acknowledged updates are remembered, to recognise one that is sent again.
const MAX_ACKNOWLEDGED: usize = 128;

/// A task and its stream of status updates. The fields that are not skipped are checkpointed.
#[derive(Default, Deserialize, Serialize)]
pub(crate) struct TrackedTask {
    /// Names the checkpoint file.
    pub record: Uuid,
    pub(super) framework: FrameworkId,
    pub(super) task_id: TaskId,
    pub(super) executor: Option<ExecutorId>,
    /// `None` if there are only updates, about a task that the agent does not have.
    pub(super) task: Option<Task>,
    pending: VecDeque<Update>,
    acknowledged: VecDeque<Uuid>,
    pub checkpoint: bool,
    #[serde(skip)]
    pub(super) retry_at: Option<Time>,
    #[serde(skip)]
    retry_interval: Duration,
}

impl TrackedTask {
    pub(super) fn executor_key(&self) -> Option<ExecutorKey> {
        Some((self.framework.clone(), self.executor.clone()?))
    }

    pub(super) fn for_registration(&self) -> Option<Task> {
        let mut task = self.task.clone()?;
        // The status that the scheduler has received, or is about to.
        if let Some(status) = self.pending.front().map(|update| &update.status).or(task.statuses.last()) {
            (task.status_update_state, task.status_update_uuid) = (Some(status.state), status.uuid.clone());
        }
        Some(task)
    }

    fn has_seen(&self, uuid: &[u8]) -> bool {
        self.acknowledged.iter().any(|seen| seen.as_bytes() == uuid)
            || self.pending.iter().any(|update| update.status.uuid() == uuid)
    }
}

impl AgentCore {
    fn task_entry(&mut self, framework: &FrameworkInfo, task: &TaskId) -> &mut TrackedTask {
        let (key, record) = ((framework_id_of(framework), task.clone()), self.uuid());
        let tracked = self.tasks.entry(key.clone()).or_insert_with(|| TrackedTask {
            record,
            framework: framework_id_of(framework),
            task_id: task.clone(),
            checkpoint: framework.checkpoint(),
            ..Default::default()
        });
        self.dirty.insert(DirtyRecord::Task(key, tracked.record));
        tracked
    }

    pub(super) fn add_task(&mut self, executor: &ExecutorKey, framework: &FrameworkInfo, task: &TaskInfo) {
        let tracked = self.task_entry(framework, &task.task_id);
        tracked.executor = Some(executor.1.clone());
        tracked.task = Some(staging_task(task, &executor.0));
    }

    /// Sends an update with `SOURCE_AGENT`.
    pub(super) fn generate_update(&mut self, framework: &FrameworkInfo, task: &TaskId, template: &StatusTemplate) {
        let mut status = template.status(task, Source::Agent, self.now);
        status.uuid = Some(self.uuid().into());
        let tracked = self.tasks.get(&(framework_id_of(framework), task.clone()));
        status.executor_id = tracked.and_then(|it| it.executor.clone());
        self.enqueue_update(framework, status);
    }

    pub(super) fn handle_executor_status(&mut self, key: &ExecutorKey, mut status: TaskStatus) {
        let Some(executor) = self.executors.get(key).filter(|executor| !executor.framework_removed) else { return };
        if status.uuid.is_none() || status.agent_id.as_ref().is_some_and(|id| *id != self.id()) {
            return;
        }
        if status.state() == TaskState::TaskStaging {
            return self.shut_down_executor(key);
        }
        let framework = executor.framework.clone();
        let tracked = self.tasks.get(&(key.0.clone(), status.task_id.clone()));
        if tracked.is_some_and(|tracked| tracked.pending.len() >= MAX_PENDING) && !status.state().is_terminal() {
            return;
        }
        // Mesos finds the executor to acknowledge through the task, so an update about an unknown task is never
        // acknowledged.
        let executor_key = tracked.and_then(TrackedTask::executor_key);
        let acknowledged = Some(event::Acknowledged { task_id: status.task_id.clone(), uuid: status.uuid().to_vec() });
        status.set_source(Source::Executor);
        self.enqueue_update(&framework, status);
        if let Some(key) = executor_key {
            self.send_to_executor(&key, event::Type::Acknowledged, Event { acknowledged, ..Default::default() });
        }
    }

    fn enqueue_update(&mut self, framework: &FrameworkInfo, mut status: TaskStatus) {
        let key = (framework_id_of(framework), status.task_id.clone());
        let known = self.tasks.get(&key);
        let executor_key = known.and_then(TrackedTask::executor_key);
        let executor = executor_key.as_ref().and_then(|key| self.executors.get(key));
        let mut queued = executor.into_iter().flat_map(|it| &it.queued).flat_map(|launch| &launch.tasks);
        let is_still_queued = !status.state().is_terminal() && queued.any(|task| task.task_id == status.task_id);
        let is_terminated = known.and_then(|it| it.task.as_ref()).is_some_and(|task| task.state().is_terminal());
        if is_still_queued || is_terminated || known.is_some_and(|tracked| tracked.has_seen(status.uuid())) {
            return;
        }
        status.agent_id = self.info.id.clone();
        let container = executor.filter(|executor| executor.state != ExecutorState::Terminated);
        // The agent's own updates are about tasks that never reached their container, or whose container is gone.
        if let Some(executor) = container.filter(|_| status.source() == Source::Executor) {
            let container = status.container_status.get_or_insert_default();
            container.container_id = Some(executor.container.clone());
            container.executor_pid = executor.process.as_ref().map(|process| process.pid);
            if container.network_infos.is_empty() {
                let address = IpAddress { ip_address: Some(self.address.ip().to_string()), ..Default::default() };
                container.network_infos.push(NetworkInfo { ip_addresses: vec![address], ..Default::default() });
            }
        }
        let releases_volumes = container.is_some() && status.state().is_terminal();
        self.rewrite_for_drain(framework, &mut status);

        tracing::debug!(task = %status.task_id, state = status.state().as_str_name(), "status update");
        let received = self.now.as_secs_f64();
        let tracked = self.task_entry(framework, &key.1);
        if let Some(task) = &mut tracked.task {
            task.state = status.state;
            record_status(task, &status);
        }
        tracked.pending.push_back(Update { framework: key.0.clone(), latest: status.state, status, received });
        let first = tracked.pending.len() == 1;
        if let Some(executor_key) = executor_key.filter(|_| releases_volumes) {
            self.attach_volumes(&executor_key);
        }
        if first {
            self.forward_update(&key, FIRST_RETRY);
        }
    }

    fn forward_update(&mut self, key: &TaskKey, retry_interval: Duration) {
        let Some(tracked) = self.tasks.get_mut(key) else { return };
        tracked.retry_at = None;
        let (Some(update), AgentState::Running(link, _)) = (tracked.pending.front(), self.state) else { return };
        let latest = tracked.task.as_ref().map_or(update.latest, |task| task.state);
        self.actions.push_back(Action::ToMaster(link, ToMaster::Update(Box::new(Update { latest, ..update.clone() }))));
        (tracked.retry_at, tracked.retry_interval) = (Some(self.now + retry_interval), retry_interval);
    }

    pub(super) fn resend_updates(&mut self) {
        for key in self.tasks.keys().cloned().collect::<Vec<_>>() {
            self.forward_update(&key, FIRST_RETRY);
        }
    }

    pub(super) fn retry_updates(&mut self) {
        let due = self.tasks.iter().filter(|(_, tracked)| tracked.retry_at.is_some_and(|at| at <= self.now));
        for (key, waited) in due.map(|(key, tracked)| (key.clone(), tracked.retry_interval)).collect::<Vec<_>>() {
            self.forward_update(&key, MAX_RETRY.min(waited * 2));
        }
    }

    pub(super) fn handle_acknowledgement(&mut self, key: &TaskKey, uuid: &[u8]) {
        let Some(tracked) = self.tasks.get_mut(key) else { return };
        if tracked.pending.pop_front_if(|update| update.status.uuid() == uuid).is_none() {
            return;
        }
        if tracked.acknowledged.len() == MAX_ACKNOWLEDGED {
            tracked.acknowledged.pop_front();
        }
        tracked.acknowledged.extend(Uuid::from_slice(uuid));
        self.dirty.insert(DirtyRecord::Task(key.clone(), tracked.record));
        if !tracked.pending.is_empty() || tracked.task.as_ref().is_some_and(|task| !task.state().is_terminal()) {
            return self.forward_update(key, FIRST_RETRY);
        }
        let executor_key = tracked.executor_key();
        if let Some(task) = self.tasks.remove(key).and_then(|tracked| tracked.task) {
            self.add_completed_task(task);
        }
        if let Some(executor_key) = executor_key {
            self.remove_executor_if_done(&executor_key);
        }
    }
}
