//! Status updates: each task's are recorded, then sent one at a time until the scheduler acknowledges them.

use std::collections::VecDeque;
use std::time::Duration;

use mesolet_proto::v1::executor::{Event, event};
use mesolet_proto::v1::network_info::IpAddress;
use mesolet_proto::v1::task_status::{Reason, Source};
use mesolet_proto::v1::{
    ExecutorId, FrameworkId, FrameworkInfo, NetworkInfo, Task, TaskId, TaskInfo, TaskState, TaskStatus,
};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::executors::Stage;
use super::{Action, Agent, Changed, ExecutorKey, Phase, TaskKey};
use crate::driver::Time;
use crate::link::{ToMaster, Update};
use crate::tasks::{Verdict, archive, id_of, or_lost, record, staging};

const FIRST_RETRY: Duration = Duration::from_secs(10);
const LONGEST_RETRY: Duration = Duration::from_secs(10 * 60);
/// Past this many, an executor's updates go unacknowledged, so it keeps them itself. A terminal one always fits.
const MAX_PENDING: usize = 1024;
/// How many acknowledged updates are remembered, to recognise one that is sent again.
const MAX_REMEMBERED: usize = 128;

/// A task and its updates. What is not skipped is its record on disk.
#[derive(Default, Deserialize, Serialize)]
pub(in crate::agent) struct Tracked {
    /// Names the record.
    pub record: Uuid,
    pub(super) framework: FrameworkId,
    task_id: TaskId,
    pub(super) executor: Option<ExecutorId>,
    /// `None` if there are only updates, about a task that was never here or is no longer.
    pub(super) task: Option<Task>,
    pending: VecDeque<Update>,
    acknowledged: VecDeque<Uuid>,
    pub checkpoint: bool,
    #[serde(skip)]
    pub(super) retry_at: Option<Time>,
    #[serde(skip)]
    retry_after: Duration,
}

impl Tracked {
    pub(super) fn key(&self) -> TaskKey {
        (self.framework.clone(), self.task_id.clone())
    }

    pub(super) fn owner(&self) -> Option<ExecutorKey> {
        Some((self.framework.clone(), self.executor.clone()?))
    }

    pub(super) fn for_master(&self) -> Option<Task> {
        let mut task = self.task.clone()?;
        // What the scheduler has been told, or is about to be.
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

impl Agent {
    fn tracked(&mut self, framework: &FrameworkInfo, task: &TaskId) -> &mut Tracked {
        let (key, record) = ((id_of(framework), task.clone()), self.uuid());
        let tracked = self.tasks.entry(key.clone()).or_insert_with(|| Tracked {
            record,
            framework: id_of(framework),
            task_id: task.clone(),
            checkpoint: framework.checkpoint(),
            ..Default::default()
        });
        self.changed.insert(Changed::Task(key, tracked.record));
        tracked
    }

    pub(super) fn track(&mut self, executor: &ExecutorKey, framework: &FrameworkInfo, task: &TaskInfo) {
        let tracked = self.tracked(framework, &task.task_id);
        tracked.executor = Some(executor.1.clone());
        tracked.task = Some(staging(task, &executor.0));
    }

    /// An update in the agent's own name.
    pub(super) fn rule(&mut self, framework: &FrameworkInfo, task: &TaskId, verdict: &Verdict) {
        let mut status = verdict.status(task, Source::Agent, self.now);
        status.uuid = Some(self.uuid().into());
        status.executor_id = self.tasks.get(&(id_of(framework), task.clone())).and_then(|it| it.executor.clone());
        self.accept_update(framework, status);
    }

    pub(super) fn executor_said(&mut self, key: &ExecutorKey, mut status: TaskStatus) {
        let Some(executor) = self.executors.get(key).filter(|executor| !executor.disowned) else { return };
        if status.uuid.is_none() || status.agent_id.as_ref().is_some_and(|id| *id != self.id()) {
            return;
        }
        if status.state() == TaskState::TaskStaging {
            return self.shut_down(key);
        }
        let framework = executor.framework.clone();
        let tracked = self.tasks.get(&(key.0.clone(), status.task_id.clone()));
        if tracked.is_some_and(|tracked| tracked.pending.len() >= MAX_PENDING) && !status.state().is_terminal() {
            return;
        }
        // Mesos finds whom to acknowledge by the task, so an update about an unknown task is never acknowledged.
        let owner = tracked.and_then(Tracked::owner);
        let acknowledged = Some(event::Acknowledged { task_id: status.task_id.clone(), uuid: status.uuid().to_vec() });
        status.set_source(Source::Executor);
        self.accept_update(&framework, status);
        if let Some(owner) = owner {
            self.tell_executor(&owner, event::Type::Acknowledged, Event { acknowledged, ..Default::default() });
        }
    }

    fn accept_update(&mut self, framework: &FrameworkInfo, mut status: TaskStatus) {
        let key = (id_of(framework), status.task_id.clone());
        let known = self.tasks.get(&key);
        let owner = known.and_then(Tracked::owner);
        let executor = owner.as_ref().and_then(|owner| self.executors.get(owner));
        let mut queued = executor.into_iter().flat_map(|it| &it.queued).flat_map(|launch| &launch.tasks);
        let premature = !status.state().is_terminal() && queued.any(|task| task.task_id == status.task_id);
        let closed = known.and_then(|it| it.task.as_ref()).is_some_and(|task| task.state().is_terminal());
        if premature || closed || known.is_some_and(|tracked| tracked.has_seen(status.uuid())) {
            return;
        }
        status.agent_id = self.info.id.clone();
        let container = executor.filter(|executor| executor.stage != Stage::Terminated);
        // The agent rules only on tasks that never reached their container, or whose container is gone.
        if let Some(executor) = container.filter(|_| status.source() == Source::Executor) {
            let container = status.container_status.get_or_insert_default();
            container.container_id = Some(executor.container.clone());
            container.executor_pid = executor.process.as_ref().map(|process| process.pid);
            if container.network_infos.is_empty() {
                let address = IpAddress { ip_address: Some(self.address.ip().to_string()), ..Default::default() };
                container.network_infos.push(NetworkInfo { ip_addresses: vec![address], ..Default::default() });
            }
        }
        let resize = container.is_some() && status.state().is_terminal();
        if let Some(drain) = self.draining
            && matches!(status.state(), TaskState::TaskKilling | TaskState::TaskKilled)
        {
            status.set_reason(Reason::AgentDraining);
            if drain.mark_gone() && or_lost(framework, TaskState::TaskGoneByOperator) != TaskState::TaskLost {
                status.set_state(TaskState::TaskGoneByOperator);
            }
        }

        tracing::debug!(task = %status.task_id, state = status.state().as_str_name(), "status update");
        let received = self.now.as_secs_f64();
        let tracked = self.tracked(framework, &key.1);
        if let Some(task) = &mut tracked.task {
            task.state = status.state;
            record(task, &status);
        }
        tracked.pending.push_back(Update { framework: key.0.clone(), latest: status.state, status, received });
        let first = tracked.pending.len() == 1;
        if let Some(owner) = owner.filter(|_| resize) {
            self.attach_volumes(&owner);
        }
        if first {
            self.forward(&key, FIRST_RETRY);
        }
    }

    fn forward(&mut self, key: &TaskKey, retry_after: Duration) {
        let Some(tracked) = self.tasks.get_mut(key) else { return };
        tracked.retry_at = None;
        let (Some(update), Phase::Running(link, _)) = (tracked.pending.front(), self.phase) else { return };
        let latest = tracked.task.as_ref().map_or(update.latest, |task| task.state);
        self.actions.push_back(Action::ToMaster(link, ToMaster::Update(Box::new(Update { latest, ..update.clone() }))));
        (tracked.retry_at, tracked.retry_after) = (Some(self.now + retry_after), retry_after);
    }

    pub(super) fn resend_updates(&mut self) {
        for key in self.tasks.keys().cloned().collect::<Vec<_>>() {
            self.forward(&key, FIRST_RETRY);
        }
    }

    pub(super) fn retry_updates(&mut self) {
        let due = self.tasks.iter().filter(|(_, tracked)| tracked.retry_at.is_some_and(|at| at <= self.now));
        for (key, waited) in due.map(|(key, tracked)| (key.clone(), tracked.retry_after)).collect::<Vec<_>>() {
            self.forward(&key, LONGEST_RETRY.min(waited * 2));
        }
    }

    pub(super) fn acknowledged(&mut self, key: &TaskKey, uuid: &[u8]) {
        let Some(tracked) = self.tasks.get_mut(key) else { return };
        if tracked.pending.pop_front_if(|update| update.status.uuid() == uuid).is_none() {
            return;
        }
        if tracked.acknowledged.len() == MAX_REMEMBERED {
            tracked.acknowledged.pop_front();
        }
        tracked.acknowledged.extend(Uuid::from_slice(uuid));
        self.changed.insert(Changed::Task(key.clone(), tracked.record));
        if !tracked.pending.is_empty() || tracked.task.as_ref().is_some_and(|task| !task.state().is_terminal()) {
            return self.forward(key, FIRST_RETRY);
        }
        let owner = tracked.owner();
        if let Some(task) = self.tasks.remove(key).and_then(|tracked| tracked.task) {
            archive(&mut self.completed_tasks, task);
        }
        if let Some(owner) = owner {
            self.retire_if_done(&owner);
        }
    }
}
