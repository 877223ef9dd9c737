//! The task table: every task that may be live, from its launch to its terminal status.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use mesolet_contract::{ExecutorResponse, Request, Secrets, StatusUpdate, TaskId};
use mesolet_daemon::Backoff;
use mesolet_pod::PodUid;
use mesolet_pod::requests::HostPort;
use mesolet_proto::v1::task_status::{Reason, Source};
use mesolet_proto::v1::{AgentId, OfferId, TaskState, TaskStatus};

use super::calls;
use super::notice::{Launch, Notice};
use super::outbox::{Outbox, Timer};
use super::pod::InvalidPod;
use super::reconcile::{self, Reconciler};
use crate::policy::Policy;

/// How long a launch may go unanswered before its offers are declined, in case the `ACCEPT` was lost.
pub(super) const LAUNCH_TIMEOUT: Duration = Duration::from_secs(10);
const KILL_BACKOFF: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(30));
const UPDATE_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(60));

pub(super) struct TaskTable {
    tasks: BTreeMap<TaskId, Task>,
    /// A pod has at most one task. A task that is not here is an orphan, and is being killed.
    by_pod: BTreeMap<PodUid, TaskId>,
    /// With each task's host ports. No entry is empty.
    by_agent: BTreeMap<AgentId, BTreeMap<TaskId, Vec<HostPort>>>,
    reconciler: Reconciler,
    secrets: Secrets,
    unreachable_timeout: Option<Duration>,
}

pub(super) struct Task {
    pub(super) launch: Launch,
    pub(super) state: TaskState,
    /// The executor's latest status.
    pub(super) progress: Option<StatusUpdate>,
    /// The pod is the API server's, and may be bound to this task once it has started.
    pub(super) from_api: bool,
    /// The offers that it was launched on, until Mesos has answered.
    pub(super) offers: Vec<OfferId>,
    /// It went to an executor that was running already, and so may have been about to exit.
    pub(super) joined_executor: bool,
    /// A change to the pod, repeated until the executor answers.
    update: Option<(Request, Backoff)>,
    kill: Option<Kill>,
    /// The terminal state that the master has reported, while the executor's own status is still on its way.
    master_state: Option<TaskState>,
}

struct Kill {
    grace: Option<Duration>,
    backoff: Backoff,
}

/// What a status means beyond the task table.
pub(super) enum TaskChange {
    None,
    Live {
        started: bool,
        running: bool,
        /// The pod has reached the executor's kubelet.
        kubelet_started: bool,
    },
    /// The task has ended, and none of its pod has run.
    LaunchFailed(StatusUpdate),
    /// `refused` says that the executor turned the pod down.
    Ended {
        last: StatusUpdate,
        refused: bool,
    },
}

/// Whether the state means that nobody knows if the task still runs.
pub(crate) fn is_out_of_contact(state: TaskState) -> bool {
    matches!(state, TaskState::TaskUnreachable | TaskState::TaskUnknown)
}

impl Task {
    pub(super) fn new(launch: Launch, from_api: bool) -> Self {
        Self {
            state: if launch.started { TaskState::TaskStarting } else { TaskState::TaskStaging },
            launch,
            progress: None,
            from_api,
            offers: Vec::new(),
            joined_executor: true,
            update: None,
            kill: None,
            master_state: None,
        }
    }

    pub(super) fn is_being_killed(&self) -> bool {
        self.kill.is_some()
    }

    pub(super) fn is_being_updated(&self) -> bool {
        self.update.is_some()
    }

    /// Whether this terminal status proves that none of the pod has run. The loss of an agent proves nothing.
    fn never_ran(&self, status: &TaskStatus, last: &StatusUpdate) -> bool {
        use TaskState::{TaskDropped, TaskError, TaskFailed, TaskGone, TaskKilled};
        if self.from_api && self.launch.started {
            false
        } else if status.source == Some(Source::Executor.into()) {
            self.was_refused(last) || last.state == TaskDropped
        } else {
            !self.launch.started && matches!(last.state, TaskDropped | TaskError | TaskFailed | TaskGone | TaskKilled)
        }
    }

    /// Whether the task has failed before the kubelet reported on its pod.
    fn was_refused(&self, last: &StatusUpdate) -> bool {
        let had_summary = self.progress.as_ref().map_or(self.launch.started, |progress| progress.summary.is_some());
        last.state == TaskState::TaskFailed && last.summary.is_none() && !had_summary
    }

    /// Repeats an unanswered kill or update at once, now that the task can be reached.
    fn resend(&mut self, now: Instant, out: &mut Outbox) {
        if let Some(kill) = &mut self.kill {
            kill.backoff.reset();
            out.timers.set(Timer::Kill(self.launch.task.clone()), now);
        }
        if let Some((_, backoff)) = &mut self.update {
            backoff.reset();
            out.timers.set(Timer::Update(self.launch.task.clone()), now);
        }
    }
}

impl TaskTable {
    pub(super) fn new(policy: &Policy) -> Self {
        Self {
            tasks: BTreeMap::new(),
            by_pod: BTreeMap::new(),
            by_agent: BTreeMap::new(),
            reconciler: Reconciler::new(),
            secrets: policy.secrets,
            unreachable_timeout: policy.unreachable_timeout,
        }
    }

    pub(super) fn get(&self, id: &TaskId) -> Option<&Task> {
        self.tasks.get(id)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Task> {
        self.tasks.values()
    }

    pub(super) fn id_of_pod(&self, uid: &PodUid) -> Option<&TaskId> {
        self.by_pod.get(uid)
    }

    pub(super) fn of_pod(&self, uid: &PodUid) -> Option<&Task> {
        self.tasks.get(self.by_pod.get(uid)?)
    }

    pub(super) fn pods_with_tasks(&self) -> impl Iterator<Item = &PodUid> {
        self.by_pod.keys()
    }

    /// The agent's tasks, each with its host ports.
    pub(super) fn on_agent(&self, agent: &AgentId) -> impl Iterator<Item = (&TaskId, &Vec<HostPort>)> + Clone {
        self.by_agent.get(agent).into_iter().flatten()
    }

    pub(super) fn count_on_agent(&self, agent: &AgentId) -> usize {
        self.by_agent.get(agent).map_or(0, BTreeMap::len)
    }

    /// Adds a task as the one task of its pod.
    pub(super) fn insert(&mut self, task: Task) {
        self.by_pod.insert(task.launch.task.uid().clone(), task.launch.task.clone());
        self.track(task);
    }

    /// Adds a task that no pod wants, and kills it.
    pub(super) fn insert_orphan(&mut self, now: Instant, task: Task, out: &mut Outbox) {
        let id = task.launch.task.clone();
        self.track(task);
        self.kill(now, &id, None, out);
    }

    fn track(&mut self, task: Task) {
        let Launch { task: id, agent, ports, .. } = &task.launch;
        self.by_agent.entry(agent.clone()).or_default().insert(id.clone(), ports.clone());
        self.tasks.insert(id.clone(), task);
    }

    /// Makes an orphan of the pod's task, if it has one, and kills it.
    pub(super) fn orphan(&mut self, now: Instant, uid: &PodUid, out: &mut Outbox) {
        if let Some(id) = self.by_pod.remove(uid) {
            self.kill(now, &id, None, out);
        }
    }

    pub(super) fn remove(&mut self, now: Instant, id: &TaskId, out: &mut Outbox) -> Option<Task> {
        let task = self.tasks.remove(id)?;
        if self.by_pod.get(id.uid()) == Some(id) {
            self.by_pod.remove(id.uid());
        }
        if let Some(on_agent) = self.by_agent.get_mut(&task.launch.agent) {
            on_agent.remove(id);
            if on_agent.is_empty() {
                self.by_agent.remove(&task.launch.agent);
            }
        }
        for timer in [Timer::Launch, Timer::Kill, Timer::Update, Timer::Unreachable] {
            out.timers.cancel(&timer(id.clone()));
        }
        self.reconciler.confirm(now, id, out);
        Some(task)
    }

    /// Applies a status to a task. The caller removes a task that has ended.
    pub(super) fn handle_status(
        &mut self,
        now: Instant,
        id: &TaskId,
        status: &TaskStatus,
        progress: StatusUpdate,
        out: &mut Outbox,
    ) -> TaskChange {
        use TaskState::{TaskFailed, TaskFinished, TaskGone, TaskKilled, TaskRunning, TaskStaging};
        let Some(task) = self.tasks.get_mut(id) else { return TaskChange::None };
        let (state, out_of_contact) = (progress.state, is_out_of_contact(progress.state));
        out.timers.cancel(&Timer::Launch(id.clone()));
        let offers = std::mem::take(&mut task.offers);
        if state == TaskGone && !offers.is_empty() {
            // The `ACCEPT` was lost, and a `KILL` or a reconciliation found that out. Its offers are still outstanding.
            out.call(calls::decline(offers, Duration::ZERO));
        }
        if let Some(executor) = status.executor_id.as_ref().filter(|_| task.launch.executor.as_str().is_empty()) {
            task.launch.executor = executor.clone();
        }

        // Only a status that an agent repeats until it is acknowledged has a UUID. The master's own have none.
        let from_master = status.uuid.is_none();
        let restating = [Reason::Reconciliation, Reason::AgentReregistered].map(|reason| Some(reason.into()));
        if from_master && restating.contains(&status.reason) && matches!(state, TaskFinished | TaskFailed | TaskKilled)
        {
            // The master knows such a task only while the agent is still repeating the status that has the exit codes.
            task.master_state = Some(state);
            return TaskChange::None;
        }
        if let Some(ended) = task.master_state.filter(|_| from_master && (out_of_contact || state.is_terminal())) {
            return TaskChange::Ended { last: StatusUpdate::new(ended, "its last status was lost"), refused: false };
        }
        if state.is_terminal() && task.never_ran(status, &progress) {
            return TaskChange::LaunchFailed(progress);
        } else if state.is_terminal() {
            return TaskChange::Ended { refused: task.was_refused(&progress), last: progress };
        }

        let previous = std::mem::replace(&mut task.state, state);
        let newly_started = !task.launch.started && !out_of_contact && state != TaskStaging;
        task.launch.started |= newly_started;
        let kubelet_started = state == TaskRunning || (!from_master && progress.summary.is_some());
        if !from_master {
            task.progress = Some(progress.clone());
        }
        if !from_master || newly_started || state != previous {
            out.notify(Notice::StatusUpdate(id.clone(), Box::new(progress)));
        }
        self.reconciler.confirm(now, id, out);
        if !out_of_contact {
            out.timers.cancel(&Timer::Unreachable(id.clone()));
        } else if let Some(timeout) = self.unreachable_timeout {
            out.timers.set_no_later_than(Timer::Unreachable(id.clone()), now + timeout);
        }
        if newly_started || (is_out_of_contact(previous) && !out_of_contact) {
            task.resend(now, out);
        }
        TaskChange::Live { started: task.launch.started, running: state == TaskRunning, kubelet_started }
    }

    /// Declining the offers first frees them if the `ACCEPT` was lost, and voids the `ACCEPT` if it is only late.
    pub(super) fn handle_launch_timeout(&mut self, now: Instant, id: &TaskId, out: &mut Outbox) {
        let Some(task) = self.tasks.get_mut(id) else { return };
        out.call(calls::decline(std::mem::take(&mut task.offers), Duration::ZERO));
        self.reconciler.request(now, id, &task.launch.agent, out);
    }

    pub(super) fn handle_subscribed(&mut self, now: Instant, resubscribed: bool, out: &mut Outbox) {
        if resubscribed {
            self.reconcile_all(now, out);
        } else {
            out.timers.set(Timer::ReconcileAll, now + reconcile::INTERVAL);
        }
        self.tasks.values_mut().for_each(|task| task.resend(now, out));
    }

    pub(super) fn reconcile_all(&mut self, now: Instant, out: &mut Outbox) {
        let tasks = self.tasks.iter().map(|(id, task)| (id.clone(), task.launch.agent.clone()));
        self.reconciler.request_all(now, tasks.collect(), out);
        out.timers.set(Timer::ReconcileAll, now + reconcile::INTERVAL);
    }

    /// Asks the master about the agent's tasks that `select` picks, until it answers.
    pub(super) fn request_reconciliation(
        &mut self,
        now: Instant,
        agent: &AgentId,
        select: impl Fn(&Task) -> bool,
        out: &mut Outbox,
    ) {
        for id in self.by_agent.get(agent).into_iter().flat_map(BTreeMap::keys) {
            if self.tasks.get(id).is_some_and(&select) {
                self.reconciler.request(now, id, agent, out);
            }
        }
    }

    pub(super) fn reconcile(&mut self, now: Instant, out: &mut Outbox) {
        self.reconciler.handle_timer(now, out);
    }

    /// A second call can shorten the grace period, but not lengthen it.
    pub(super) fn kill(&mut self, now: Instant, id: &TaskId, grace: Option<Duration>, out: &mut Outbox) {
        let Some(task) = self.tasks.get_mut(id) else { return };
        let requested = task.kill.as_ref().map(|kill| kill.grace);
        let grace = [requested.flatten(), grace].into_iter().flatten().min();
        if requested != Some(grace) {
            task.kill = Some(Kill { grace, backoff: KILL_BACKOFF });
            task.update = None;
            out.timers.set(Timer::Kill(id.clone()), now);
        }
    }

    /// `TASK_KILLING` does not say which grace period it answers, so the kill is repeated until the task ends.
    pub(super) fn send_kill(&mut self, now: Instant, id: &TaskId, out: &mut Outbox) {
        let Some(Task { kill: Some(kill), launch, .. }) = self.tasks.get_mut(id) else { return };
        out.call(calls::kill(id.to_mesos(), launch.agent.clone(), kill.grace));
        out.timers.set(Timer::Kill(id.clone()), now + kill.backoff.next_delay());
    }

    pub(super) fn update(&mut self, now: Instant, id: &TaskId, request: Request, out: &mut Outbox) {
        let Some(task) = self.tasks.get_mut(id) else { return };
        task.update = Some((request, UPDATE_BACKOFF));
        out.timers.set(Timer::Update(id.clone()), now);
    }

    pub(super) fn send_update(&mut self, now: Instant, id: &TaskId, out: &mut Outbox) {
        let Some(task) = self.tasks.get_mut(id).filter(|task| task.launch.started) else { return };
        let Some((request, backoff)) = &mut task.update else { return };
        match request.encode(self.secrets) {
            Ok(data) => {
                out.call(calls::message(task.launch.agent.clone(), task.launch.executor.clone(), data));
                out.timers.set(Timer::Update(id.clone()), now + backoff.next_delay());
            }
            Err(error) => {
                task.update = None;
                out.notify(Notice::UpdateRefused(id.clone(), InvalidPod::from(error).to_string()));
            }
        }
    }

    /// The sender of a message is not authenticated, so an answer counts only for the tasks on the agent that it came from.
    pub(super) fn handle_update_answer(&mut self, agent: &AgentId, answer: &ExecutorResponse, out: &mut Outbox) {
        for id in self.by_agent.get(agent).into_iter().flat_map(BTreeMap::keys) {
            if let Some(task) = self.tasks.get_mut(id)
                && task.update.take_if(|(request, _)| answer.settles(request)).is_some()
                && let ExecutorResponse::Updated { refusal: Some(refusal), .. } = answer
            {
                out.notify(Notice::UpdateRefused(id.clone(), refusal.clone()));
            }
        }
    }
}
