//! The task table: events and the time go in, actions and the next deadline come out. It does no I/O.
//!
//! Every task gets exactly one terminal status. One that was started gets it only after the kubelet has released its
//! pod's ports, volumes and cgroup ([`Stage::Released`]), and its logs have been copied to the sandbox (`output`).

mod extra;
mod service;
mod shutdown;
mod task;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::time::Duration;

use extra::OpenRequest;
use mesolet_contract::StatusUpdate;
use mesolet_contract::extra::GrowthRequest;
use mesolet_contract::service::ServicePorts;
use mesolet_kubelet::{PodRequests, Stage};
use mesolet_network::load_balancer::Outcome;
use mesolet_pod::PodUid;
use mesolet_podsource::Removal;
use mesolet_proto::v1::{TaskId, TaskState, TaskStatus};
use shutdown::{AgentConnection, CLEAN_UP_TIMEOUT, ExecutorState};
pub(crate) use shutdown::{ShutdownCause, Timeouts};
use task::Stop;
pub(crate) use task::{ExtraTask, Task, TaskPhase, TaskPod};

/// How many IDs of completed tasks are kept, so that a late kill or launch gets no second terminal status.
const MAX_COMPLETED_TASKS: usize = 1024;
/// A bind takes milliseconds. If one is this late, the node's watches may be stale, so they list again at this
/// interval.
const RELIST_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Now {
    /// Unlike an `Instant`, this can be stored for a restarted child.
    pub(crate) since_boot: Duration,
    pub(crate) since_epoch: Duration,
}

/// The framework's capabilities that decide which task states may be sent to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct FrameworkCapabilities {
    pub(crate) partition_aware: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum Event {
    Subscribed(FrameworkCapabilities),
    Disconnected,
    Launch(TaskId, TaskPod),
    LaunchExtra(TaskId, ExtraTask),
    LaunchService(TaskId, ServicePorts),
    /// What has become of the ports of the Service's task that has this nonce.
    Forwarding(u64, Outcome),
    /// A task that cannot be launched or recovered, with the message for its `TASK_FAILED`.
    Rejected(TaskId, String),
    /// A launch at an executor that runs with `--sweep`, with its terminal status if it is the sweep task.
    LaunchAfterSweep(TaskId, Option<StatusUpdate>),
    /// The launch of a [start task](mesolet_contract::start) or a sweep task. It finishes once the kubelet runs.
    LaunchWithoutPod(TaskId),
    KubeletStarted,
    /// With the grace period of the kill policy, if there is one.
    Kill(TaskId, Option<Duration>),
    /// The API server has the pod on this node, for this task.
    Bound(TaskId),
    /// The pod is being deleted from the API server.
    PodDeleted(TaskId, Removal),
    /// Why the node cannot see binds, or `None` once it can. It goes in the message of a task whose bind times out.
    BindBlocked(Option<String>),
    /// Whether the API server has pods on this node, or may have. The executor is then not idle, since exiting would
    /// remove a finished pod's logs.
    HasApiPods(bool),
    Acknowledged(TaskId, Vec<u8>),
    /// The kubelet's report on a pod, with the pod's status converted to a task status.
    Report(PodUid, Stage, StatusUpdate),
    /// What the task's pod requests. `None` when its spec changes, since the kubelet may then allocate more to it.
    Requests(TaskId, Option<PodRequests>),
    OutputClosed(TaskId),
    /// The kubelet cannot run, so every task fails with this message.
    FatalError(String),
    ShutDown(ShutdownCause),
    /// The answer to [`Action::CleanUpNode`].
    NodeCleanedUp,
    Tick,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Action {
    /// Write the task's checkpoint, or remove it if the task has left the table. Saves precede all other actions.
    Save(TaskId),
    Send(Box<TaskStatus>),
    /// The task awaits its bind. The pod's sandbox may be made meanwhile, but no container.
    PreparePodSandbox(TaskId),
    /// A bind is overdue, so the node's watches must list again.
    Relist,
    RequestGrowth(GrowthRequest),
    StartPod(TaskId),
    RemovePod(PodUid, Removal),
    /// To be answered with [`Event::OutputClosed`].
    CloseOutput(TaskId),
    /// The task has ended, so its pod's checkpoint and volume links can be removed.
    ForgetPod(TaskId),
    BeginShutdown(ShutdownCause),
    CleanUpNode,
    /// `cleaned_up` is false if stopping the pods or cleaning the node has timed out. The warden must then do it.
    Exit {
        cleaned_up: bool,
    },
}

pub(crate) struct TaskTable {
    timeouts: Timeouts,
    capabilities: FrameworkCapabilities,
    tasks: BTreeMap<TaskId, Task>,
    completed: VecDeque<TaskId>,
    /// The start tasks that wait for the kubelet. They get no status before their last, so the agent drops any that a
    /// restarted child has forgotten.
    start_tasks: Vec<TaskId>,
    kubelet_started: bool,
    /// The pods that the kubelet has not reported gone, and the task of each.
    pods: BTreeMap<PodUid, TaskId>,
    /// By the pod's own task.
    open_requests: BTreeMap<TaskId, OpenRequest>,
    connection: AgentConnection,
    state: ExecutorState,
    idle_since: Option<Duration>,
    has_api_pods: bool,
    /// Set while any task waits for its bind.
    relist_at: Option<Duration>,
    fatal_error: Option<String>,
    bind_blocked_reason: Option<String>,
    next_uuid: u128,
    now: Now,
    unsaved: BTreeSet<TaskId>,
    actions: Vec<Action>,
}

impl TaskTable {
    /// The pods of the started tasks in `recovered` must be in the kubelet's first snapshot. `uuid_seed` is
    /// random, and the UUIDs of status updates count up from it.
    pub(crate) fn new(
        timeouts: Timeouts,
        uuid_seed: u128,
        now: Now,
        disconnected_since: Option<Duration>,
        recovered: BTreeMap<TaskId, Task>,
    ) -> Self {
        let (mut pods, mut actions) = (BTreeMap::new(), Vec::new());
        for (id, task) in &recovered {
            let TaskPhase::Started(pod, stop) = &task.phase else { continue };
            pods.insert(pod.uid.clone(), id.clone());
            actions.extend(stop.iter().map(|stop| remove_pod_action(pod, stop, now)));
        }
        Self {
            timeouts,
            capabilities: FrameworkCapabilities::default(),
            idle_since: recovered.is_empty().then_some(now.since_boot),
            has_api_pods: false,
            relist_at: None,
            tasks: recovered,
            completed: VecDeque::new(),
            open_requests: BTreeMap::new(),
            start_tasks: Vec::new(),
            kubelet_started: false,
            pods,
            connection: disconnected_since.map_or(AgentConnection::Connecting(now.since_boot), AgentConnection::Down),
            state: ExecutorState::Serving,
            fatal_error: None,
            bind_blocked_reason: Some("the scheduler has sent the node no certificate".to_owned()),
            next_uuid: uuid_seed,
            now,
            unsaved: BTreeSet::new(),
            actions,
        }
    }

    pub(crate) fn tasks(&self) -> &BTreeMap<TaskId, Task> {
        &self.tasks
    }

    pub(crate) fn has_api_pods(&self) -> bool {
        self.has_api_pods
    }

    pub(crate) fn knows(&self, id: &TaskId) -> bool {
        self.tasks.contains_key(id) || self.completed.contains(id)
    }

    pub(crate) fn task_of(&self, uid: &PodUid) -> Option<&TaskId> {
        self.pods.get(uid)
    }

    pub(crate) fn disconnected_since(&self) -> Option<Duration> {
        if let AgentConnection::Down(since) = self.connection { Some(since) } else { None }
    }

    /// Why the executor is not in normal operation, if it is not.
    pub(crate) fn not_ready_reason(&self) -> Option<&'static str> {
        let unreported =
            |task: &Task| task.has_run && matches!(task.phase, TaskPhase::Started(..)) && task.reported.is_none();
        if self.state != ExecutorState::Serving || self.fatal_error.is_some() {
            Some("the executor is exiting")
        } else if self.connection != AgentConnection::Up {
            Some("the executor is not subscribed to its agent")
        } else {
            self.tasks.values().any(unreported).then_some("the kubelet has not yet recovered every pod")
        }
    }

    /// The executor is subscribed and serving, and every task has ended.
    pub(crate) fn is_idle(&self) -> bool {
        self.state == ExecutorState::Serving
            && self.connection == AgentConnection::Up
            && self.tasks.values().all(|task| task.phase == TaskPhase::Ended)
    }

    /// No pod is starting or stopping.
    pub(crate) fn is_settled(&self) -> bool {
        self.tasks.values().all(|task| match task.phase {
            TaskPhase::Started(_, None) => task.has_run && task.held_terminal.is_none(),
            TaskPhase::Extra(_) | TaskPhase::Service(_) | TaskPhase::Ended => true,
            _ => false,
        })
    }

    /// When [`Event::Tick`] is due, since boot.
    pub(crate) fn deadline(&self) -> Option<Duration> {
        match self.state {
            ExecutorState::Serving => {
                let binds = self.bind_deadlines().map(|(_, time)| time).chain(self.relist_at);
                binds
                    .chain(self.open_requests.values().map(|request| request.repeat_at))
                    .chain(self.shutdown_timer().map(|(time, _)| time))
                    .min()
            }
            ExecutorState::Draining { until, .. }
            | ExecutorState::CleaningUp { until, .. }
            | ExecutorState::Flushing { until } => Some(until),
            ExecutorState::Exited => None,
        }
    }

    pub(crate) fn handle_event(&mut self, now: Now, event: Event) -> Vec<Action> {
        self.now = now;
        match event {
            Event::Subscribed(framework) => (self.connection, self.capabilities) = (AgentConnection::Up, framework),
            Event::Disconnected if self.connection == AgentConnection::Up => {
                self.connection = AgentConnection::Down(now.since_boot)
            }
            Event::Launch(id, pod) => self.handle_launch(id, pod),
            Event::LaunchExtra(id, extra) => self.handle_extra_launch(id, extra),
            Event::LaunchService(id, ports) => self.handle_service_launch(id, ports),
            Event::Forwarding(nonce, outcome) => self.handle_forwarding(nonce, outcome),
            Event::Requests(id, requests) => self.tasks.get_mut(&id).into_iter().for_each(|it| it.requests = requests),
            Event::Rejected(id, message) => self.end_at_launch(id, StatusUpdate::new(TaskState::TaskFailed, message)),
            Event::LaunchAfterSweep(id, terminal) => {
                self.end_at_launch(id, terminal.unwrap_or_else(|| self.status_while_exiting()));
                self.begin_shutdown(ShutdownCause::Swept);
            }
            Event::LaunchWithoutPod(id) => self.start_tasks.push(id),
            Event::KubeletStarted => self.kubelet_started = true,
            Event::Kill(id, grace) => self.handle_kill(&id, grace),
            Event::Bound(id) => {
                if let Some(Task { phase: TaskPhase::Queued(pod), .. }) = self.tasks.get_mut(&id) {
                    (pod.bind_deadline, self.relist_at) = (None, None);
                    self.unsaved.insert(id);
                }
            }
            Event::PodDeleted(id, Removal { grace, reason }) => {
                self.stop(&id, |default| grace.unwrap_or(default), &reason)
            }
            Event::BindBlocked(bind_blocked_reason) => self.bind_blocked_reason = bind_blocked_reason,
            Event::HasApiPods(has_api_pods) => self.has_api_pods = has_api_pods,
            Event::Acknowledged(id, uuid) => self.handle_acknowledgement(&id, &uuid),
            Event::Report(uid, stage, update) => self.handle_report(&uid, stage, update),
            Event::OutputClosed(id) => {
                if let Some(terminal) = self.tasks.get_mut(&id).and_then(|task| task.held_terminal.take()) {
                    self.end(&id, terminal);
                }
            }
            Event::FatalError(reason) => self.fail_all(reason),
            Event::ShutDown(cause) => self.begin_shutdown(cause),
            Event::NodeCleanedUp => {
                if let ExecutorState::CleaningUp { cause, .. } = self.state {
                    self.state = ExecutorState::Flushing { until: now.since_boot + cause.acknowledgement_timeout() };
                }
            }
            Event::Disconnected | Event::Tick => {}
        }
        self.end_start_tasks();
        self.fail_expired_binds();
        self.relist_if_overdue();
        self.advance_extra_tasks();
        self.advance_shutdown();
        self.start_queued();
        mem::take(&mut self.unsaved).into_iter().map(Action::Save).chain(mem::take(&mut self.actions)).collect()
    }

    fn handle_launch(&mut self, id: TaskId, pod: TaskPod) {
        if let Some(terminal) = self.launch_rejection(&pod) {
            return self.end_at_launch(id, terminal);
        }
        if self.knows(&id) {
            return;
        }
        self.idle_since = None;
        let awaits_bind = pod.bind_deadline.is_some();
        self.tasks.insert(id.clone(), Task::new(TaskPhase::Queued(pod)));
        self.send(&id, StatusUpdate::new(TaskState::TaskStarting, ""));
        if awaits_bind {
            self.actions.push(Action::PreparePodSandbox(id));
        }
    }

    /// The status of any new task, if the executor can take none.
    fn rejection_of_any_task(&self) -> Option<StatusUpdate> {
        match &self.fatal_error {
            Some(fatal_error) => Some(StatusUpdate::new(TaskState::TaskFailed, fatal_error)),
            None => (self.state != ExecutorState::Serving).then(|| self.status_while_exiting()),
        }
    }

    fn end_start_tasks(&mut self) {
        while !self.start_tasks.is_empty() {
            let started =
                || self.kubelet_started.then(|| StatusUpdate::new(TaskState::TaskFinished, "the kubelet runs"));
            let Some(terminal) = self.rejection_of_any_task().or_else(started) else { return };
            let id = self.start_tasks.remove(0);
            self.end_at_launch(id, terminal);
        }
    }

    fn launch_rejection(&self, pod: &TaskPod) -> Option<StatusUpdate> {
        if let Some(terminal) = self.rejection_of_any_task() {
            return Some(terminal);
        }
        let (other, _) = self.tasks.iter().find(|(_, task)| task.pod().is_some_and(|other| other.uid == pod.uid))?;
        Some(StatusUpdate::new(TaskState::TaskFailed, format!("the pod already runs here, as task {other}")))
    }

    fn end_at_launch(&mut self, id: TaskId, terminal: StatusUpdate) {
        if !self.knows(&id) {
            self.idle_since = None;
            self.tasks.insert(id.clone(), Task::new(TaskPhase::Ended));
            self.end(&id, terminal);
        }
    }

    fn status_while_exiting(&self) -> StatusUpdate {
        let state = if self.capabilities.partition_aware { TaskState::TaskDropped } else { TaskState::TaskLost };
        StatusUpdate::new(state, "the executor was already exiting, so the pod never started")
    }

    fn bind_deadlines(&self) -> impl Iterator<Item = (&TaskId, Duration)> {
        self.tasks.iter().filter_map(|(id, task)| Some((id, task.pod()?.bind_deadline?)))
    }

    fn fail_expired_binds(&mut self) {
        let expired = self.bind_deadlines().filter(|(_, deadline)| *deadline <= self.now.since_boot);
        for id in Vec::from_iter(expired.map(|(id, _)| id.clone())) {
            let default_cause = "the scheduler did not bind it, or the API server is unreachable";
            let cause = self.bind_blocked_reason.as_deref().unwrap_or(default_cause);
            let message = format!("the pod was not seen bound to this task within --bind-timeout: {cause}");
            self.end(&id, StatusUpdate::new(TaskState::TaskFailed, message));
        }
    }

    fn relist_if_overdue(&mut self) {
        let (now, awaits_bind) = (self.now.since_boot, self.bind_deadlines().next().is_some());
        if self.relist_at.take_if(|time| *time <= now).is_some() && awaits_bind {
            self.actions.push(Action::Relist);
        }
        self.relist_at = awaits_bind.then(|| self.relist_at.unwrap_or(now + RELIST_INTERVAL));
    }

    fn start_queued(&mut self) {
        for (id, task) in &mut self.tasks {
            if let TaskPhase::Queued(pod) = &task.phase
                && pod.bind_deadline.is_none()
                && !self.pods.contains_key(&pod.uid)
            {
                self.pods.insert(pod.uid.clone(), id.clone());
                task.phase = TaskPhase::Started(pod.clone(), None);
                self.unsaved.insert(id.clone());
                self.actions.push(Action::StartPod(id.clone()));
            }
        }
    }

    fn handle_kill(&mut self, id: &TaskId, grace: Option<Duration>) {
        if !self.knows(id) {
            self.tasks.insert(id.clone(), Task::new(TaskPhase::Ended));
            self.end(id, StatusUpdate::new(TaskState::TaskKilled, "the executor has no such task"));
        }
        self.stop(id, |default| grace.unwrap_or(default), "killed on request");
    }

    /// `grace` maps the pod's own grace period to the one to use. A second stop can only shorten it.
    fn stop(&mut self, id: &TaskId, grace: impl Fn(Duration) -> Duration, reason: &str) {
        let Some(task) = self.tasks.get_mut(id).filter(|task| task.held_terminal.is_none()) else { return };
        let (pod, stop) = match &mut task.phase {
            TaskPhase::Started(pod, stop) => (pod, stop),
            TaskPhase::Queued(_) => return self.end(id, StatusUpdate::new(TaskState::TaskKilled, reason)),
            TaskPhase::Extra(extra) => {
                extra.killed = true;
                self.unsaved.insert(id.clone());
                return;
            }
            TaskPhase::Service(service) => {
                service.stop_reason.get_or_insert_with(|| reason.to_owned());
                self.unsaved.insert(id.clone());
                return;
            }
            TaskPhase::Ended => return,
        };
        let deadline = self.now.since_boot.saturating_add(grace(pod.grace));
        if stop.as_ref().is_some_and(|stop| stop.deadline <= deadline) {
            return;
        }
        let killed = task.reported.as_ref().is_none_or(|update| !update.state.is_terminal());
        let stopping =
            (stop.is_none() && killed && task.has_run).then(|| stopping_status(task.reported.as_ref(), reason));
        let stop = stop.get_or_insert_with(|| Stop { deadline, reason: reason.to_owned(), killed });
        stop.deadline = deadline;
        self.actions.push(remove_pod_action(pod, stop, self.now));
        self.unsaved.insert(id.clone());
        if let Some(update) = stopping {
            self.send(id, update);
        }
    }

    fn handle_acknowledgement(&mut self, id: &TaskId, uuid: &[u8]) {
        let Some(task) = self.tasks.get_mut(id) else { return };
        let Some(index) = task.unacknowledged.iter().position(|status| status.uuid() == uuid) else { return };
        // Earlier updates are dropped too, since resending them now would deliver them out of order.
        task.unacknowledged.drain(..=index);
        task.launch_acknowledged = true;
        self.unsaved.insert(id.clone());
        if let Some(update) = task.pending_update() {
            self.send(id, update);
        } else if task.phase == TaskPhase::Ended && task.unacknowledged.is_empty() {
            self.tasks.remove(id);
            self.completed.truncate(MAX_COMPLETED_TASKS - 1);
            self.completed.push_front(id.clone());
        }
    }

    fn handle_report(&mut self, uid: &PodUid, stage: Stage, update: StatusUpdate) {
        let id = if stage == Stage::Gone { self.pods.remove(uid) } else { self.pods.get(uid).cloned() };
        let Some(id) = id else { return };
        let is_live = |task: &&mut Task| task.phase != TaskPhase::Ended && task.held_terminal.is_none();
        let Some(task) = self.tasks.get_mut(&id).filter(is_live) else { return };
        if stage >= Stage::Released {
            task.held_terminal = Some(task.terminal_status(update));
            return self.actions.push(Action::CloseOutput(id));
        }
        task.reported = Some(update);
        if let Some(update) = task.pending_update() {
            self.send(&id, update);
        }
    }

    fn fail_all(&mut self, reason: String) {
        self.pods.clear();
        for id in Vec::from_iter(self.tasks.keys().cloned()) {
            let Some(task) = self.tasks.get_mut(&id).filter(|task| task.held_terminal.is_none()) else { continue };
            let failure = StatusUpdate::new(TaskState::TaskFailed, &reason);
            match task.phase {
                TaskPhase::Queued(_) | TaskPhase::Service(_) => self.end(&id, failure),
                TaskPhase::Started(..) => {
                    task.held_terminal = Some(failure);
                    self.actions.push(Action::CloseOutput(id));
                }
                TaskPhase::Extra(_) | TaskPhase::Ended => {}
            }
        }
        self.fatal_error = Some(reason);
    }

    fn end(&mut self, id: &TaskId, terminal: StatusUpdate) {
        let Some(task) = self.tasks.get_mut(id) else { return };
        let phase = mem::replace(&mut task.phase, TaskPhase::Ended);
        self.send(id, terminal);
        self.actions.push(Action::ForgetPod(id.clone()));
        if let TaskPhase::Started(pod, None) = phase
            && !pod.from_api
            && self.pods.get(&pod.uid) == Some(id)
        {
            let removal = Removal { grace: Some(Duration::ZERO), reason: "its task has ended".to_owned() };
            self.actions.push(Action::RemovePod(pod.uid, removal));
        }
    }

    fn send(&mut self, id: &TaskId, update: StatusUpdate) {
        let Some(task) = self.tasks.get_mut(id) else { return };
        self.next_uuid = self.next_uuid.wrapping_add(1);
        let uuid = uuid::Builder::from_random_bytes(self.next_uuid.to_be_bytes()).into_uuid();
        let timestamp = Some(self.now.since_epoch.as_secs_f64());
        let status = TaskStatus { uuid: Some(uuid.as_bytes().to_vec()), timestamp, ..update.to_status(id.clone()) };
        task.has_run |= update.state == TaskState::TaskRunning;
        task.sent = Some(update);
        task.unacknowledged.push(status.clone());
        self.unsaved.insert(id.clone());
        self.actions.push(Action::Send(Box::new(status)));
    }

    /// `SHUTDOWN` may arrive while the executor is already shutting down for another cause, and then shortens the grace
    /// periods.
    fn begin_shutdown(&mut self, cause: ShutdownCause) {
        let first_cause = match self.state {
            ExecutorState::Serving => {
                self.actions.push(Action::BeginShutdown(cause));
                cause
            }
            ExecutorState::Draining { cause, .. } => cause,
            _ => return,
        };
        let longest = self.timeouts.longest_grace(cause);
        for id in Vec::from_iter(self.tasks.keys().cloned()) {
            self.stop(&id, |pod_grace| pod_grace.min(longest), &cause.to_string());
        }
        self.advance_extra_tasks();
        let deadlines = self.tasks.values().filter_map(|task| match &task.phase {
            TaskPhase::Started(_, Some(stop)) => Some(stop.deadline),
            _ => None,
        });
        let until = deadlines.fold(self.now.since_boot, Duration::max).saturating_add(CLEAN_UP_TIMEOUT);
        let cause = if cause == ShutdownCause::Mesos { cause } else { first_cause };
        self.state = ExecutorState::Draining { cause, until };
    }

    fn shutdown_timer(&self) -> Option<(Duration, ShutdownCause)> {
        self.timeouts.shutdown_timer(self.connection, self.idle_since, self.fatal_error.is_some())
    }

    fn advance_shutdown(&mut self) {
        let now = self.now.since_boot;
        // Idleness does not wait for acknowledgements: the agent sends none for a status that is repeated after it has
        // finished with the task.
        let idle = self.tasks.values().all(|it| it.phase == TaskPhase::Ended && self.connection == AgentConnection::Up);
        let idle = idle && (!self.has_api_pods || self.fatal_error.is_some());
        self.idle_since = idle.then(|| self.idle_since.unwrap_or(now));
        if self.state == ExecutorState::Serving {
            match self.shutdown_timer() {
                Some((time, cause)) if time <= now => self.begin_shutdown(cause),
                // Exiting lets the next task start a new executor, which may succeed.
                _ if self.fatal_error.is_some() && !self.tasks.is_empty() => {
                    self.begin_shutdown(ShutdownCause::FatalError)
                }
                _ => {}
            }
        }
        let cleaned_up = match self.state {
            ExecutorState::Draining { cause, .. } if self.tasks.values().all(|task| task.phase == TaskPhase::Ended) => {
                self.state = ExecutorState::CleaningUp { cause, until: now + CLEAN_UP_TIMEOUT };
                return self.actions.push(Action::CleanUpNode);
            }
            ExecutorState::Draining { until, .. } | ExecutorState::CleaningUp { until, .. } if until <= now => false,
            ExecutorState::Flushing { until } if until <= now || self.tasks.is_empty() => true,
            _ => return,
        };
        self.state = ExecutorState::Exited;
        self.actions.push(Action::Exit { cleaned_up });
    }
}

/// Not `TASK_KILLING`: in a drain with `mark_gone` the agent turns that into a terminal state, and the pod would be
/// replaced while it still runs.
fn stopping_status(last: Option<&StatusUpdate>, reason: &str) -> StatusUpdate {
    let (ip, summary) = last.map(|last| (last.ip, last.summary.clone())).unwrap_or_default();
    let running = StatusUpdate::new(TaskState::TaskRunning, format!("stopping: {reason}"));
    StatusUpdate { ip, summary, healthy: Some(false), ..running }
}

fn remove_pod_action(pod: &TaskPod, stop: &Stop, now: Now) -> Action {
    let grace = Some(stop.deadline.saturating_sub(now.since_boot));
    Action::RemovePod(pod.uid.clone(), Removal { grace, reason: stop.reason.clone() })
}
