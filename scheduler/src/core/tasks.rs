//! The task table: every task that may be live, from its launch to its terminal status.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use mesolet_contract::{ExecutorResponse, Request, SecretPolicy, StatusUpdate, TaskId};
use mesolet_daemon::Backoff;
use mesolet_pod::PodUid;
use mesolet_proto::v1::scheduler::call;
use mesolet_proto::v1::task_status::{Reason, Source};
use mesolet_proto::v1::{AgentId, KillPolicy, OfferId, TaskState, TaskStatus};

use super::outbox::{Launch, Notice, Outbox, Timer};
use super::queue::InvalidPod;
use super::resources::TaskSize;

/// How long a launch may go unanswered before its offers are declined, in case the `ACCEPT` was lost.
pub(super) const LAUNCH_TIMEOUT: Duration = Duration::from_secs(10);
const KILL_BACKOFF: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(30));
const UPDATE_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(60));

#[derive(Default)]
pub(super) struct TaskTable {
    tasks: BTreeMap<TaskId, Task>,
    /// A pod has at most one task. A task missing from this map is an orphan, and is being killed.
    by_pod: BTreeMap<PodUid, TaskId>,
    /// No entry is empty.
    by_agent: BTreeMap<AgentId, BTreeSet<TaskId>>,
}

pub(super) struct Task {
    pub(super) launch: Launch,
    pub(super) state: TaskState,
    /// `None` for an earlier scheduler's task whose pod is unknown.
    pub(super) size: Option<TaskSize>,
    pub(super) executor_status: Option<StatusUpdate>,
    /// The pod is the API server's, and may be bound to this task once it has started.
    pub(super) from_api: bool,
    /// The offers of its `ACCEPT`, kept until the first status so that they can be declined if that call was lost.
    pub(super) offers: Vec<OfferId>,
    /// It was launched on a running executor. That one may have been exiting, so a failed launch may be only a race.
    pub(super) joined_executor: bool,
    /// A change to the pod, repeated until the executor answers.
    pub(super) update: Option<(Request, Backoff)>,
    /// The grace period of a kill, which is repeated until the task ends.
    pub(super) kill: Option<(Option<Duration>, Backoff)>,
    /// The terminal state that the master has reported, while the executor's own status is still on its way.
    end_from_master: Option<TaskState>,
}

/// What a status has done to a task, for `Core` to act on.
pub(super) enum TaskChange {
    /// The task is unknown, or the executor's terminal status is still on its way.
    None,
    /// `kubelet_started` says that the pod has reached the executor's kubelet.
    Live { kubelet_started: bool },
    /// The task has ended, and none of its pod has run.
    LaunchFailed(StatusUpdate),
    /// `refused` says that the executor turned the pod down.
    Ended { last: StatusUpdate, refused: bool },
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
            size: None,
            executor_status: None,
            from_api,
            offers: Vec::new(),
            joined_executor: true,
            update: None,
            kill: None,
            end_from_master: None,
        }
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
        let had_summary =
            self.executor_status.as_ref().map_or(self.launch.started, |reported| reported.summary.is_some());
        last.state == TaskState::TaskFailed && last.summary.is_none() && !had_summary
    }

    /// Repeats an unanswered kill or update at once, now that the task can be reached.
    fn resend(&mut self, now: Instant, out: &mut Outbox) {
        if let Some((_, backoff)) = &mut self.kill {
            backoff.reset();
            out.timers.set(Timer::Kill(self.launch.task.clone()), now);
        }
        if let Some((_, backoff)) = &mut self.update {
            backoff.reset();
            out.timers.set(Timer::Update(self.launch.task.clone()), now);
        }
    }
}

impl TaskTable {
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

    pub(super) fn on_agent(&self, agent: &AgentId) -> impl Iterator<Item = &Task> + Clone {
        self.by_agent.get(agent).into_iter().flatten().filter_map(|id| self.tasks.get(id))
    }

    pub(super) fn count_on_agent(&self, agent: &AgentId) -> usize {
        self.by_agent.get(agent).map_or(0, BTreeSet::len)
    }

    /// Adds a task as the one task of its pod.
    pub(super) fn insert(&mut self, task: Task) {
        self.by_pod.insert(task.launch.task.uid().clone(), task.launch.task.clone());
        self.insert_without_pod(task);
    }

    /// Adds a task without entering it in `by_pod`, as for an orphan.
    pub(super) fn insert_without_pod(&mut self, task: Task) {
        self.by_agent.entry(task.launch.agent.clone()).or_default().insert(task.launch.task.clone());
        self.tasks.insert(task.launch.task.clone(), task);
    }

    pub(super) fn set_size(&mut self, id: &TaskId, size: TaskSize) {
        if let Some(task) = self.tasks.get_mut(id) {
            task.size = Some(size);
        }
    }

    /// Takes what the pod requests for the size of its task, unless that is known.
    pub(super) fn assume_size(&mut self, uid: &PodUid, size: TaskSize) {
        if let Some(task) = self.by_pod.get(uid).and_then(|id| self.tasks.get_mut(id)) {
            task.size.get_or_insert(size);
        }
    }

    /// Makes an orphan of the pod's task, if it has one, and kills it.
    pub(super) fn kill_as_orphan(&mut self, now: Instant, uid: &PodUid, out: &mut Outbox) {
        if let Some(id) = self.by_pod.remove(uid) {
            self.kill(now, &id, None, out);
        }
    }

    pub(super) fn remove(&mut self, id: &TaskId, out: &mut Outbox) -> Option<Task> {
        let task = self.tasks.remove(id)?;
        if self.by_pod.get(id.uid()) == Some(id) {
            self.by_pod.remove(id.uid());
        }
        if self.by_agent.get_mut(&task.launch.agent).is_some_and(|ids| ids.remove(id) && ids.is_empty()) {
            self.by_agent.remove(&task.launch.agent);
        }
        for timer in [Timer::Launch, Timer::Kill, Timer::Update, Timer::Unreachable] {
            out.timers.cancel(&timer(id.clone()));
        }
        Some(task)
    }

    /// Applies a status to a task. The caller removes a task that has ended.
    pub(super) fn apply(&mut self, now: Instant, id: &TaskId, status: &TaskStatus, out: &mut Outbox) -> TaskChange {
        use TaskState::{TaskFailed, TaskFinished, TaskGone, TaskKilled, TaskRunning, TaskStaging};
        let Some(task) = self.tasks.get_mut(id) else { return TaskChange::None };
        let reported = StatusUpdate::from_status(status);
        let (state, out_of_contact) = (reported.state, is_out_of_contact(reported.state));
        out.timers.cancel(&Timer::Launch(id.clone()));
        let offers = std::mem::take(&mut task.offers);
        if state == TaskGone && !offers.is_empty() {
            // The `ACCEPT` was lost, and a `KILL` or a reconciliation found that out. Its offers are still outstanding.
            out.decline(offers, Duration::ZERO);
        }
        if let Some(executor) = status.executor_id.as_ref().filter(|_| task.launch.executor.as_str().is_empty()) {
            task.launch.executor = executor.clone();
        }

        // Only a status that an agent repeats until it is acknowledged has a UUID. The master's own have none.
        let from_master = status.uuid.is_none();
        let reconciliation_reasons =
            [Reason::Reconciliation, Reason::AgentReregistered].map(|reason| Some(reason.into()));
        if from_master
            && reconciliation_reasons.contains(&status.reason)
            && matches!(state, TaskFinished | TaskFailed | TaskKilled)
        {
            // Wait for the executor's status, which has the exit codes. The agent is still retrying it, or the master
            // would have forgotten the task.
            task.end_from_master = Some(state);
            return TaskChange::None;
        }
        if let Some(ended) = task.end_from_master.filter(|_| from_master && (out_of_contact || state.is_terminal())) {
            return TaskChange::Ended { last: StatusUpdate::new(ended, "its last status was lost"), refused: false };
        }
        if state.is_terminal() && task.never_ran(status, &reported) {
            return TaskChange::LaunchFailed(reported);
        } else if state.is_terminal() {
            return TaskChange::Ended { refused: task.was_refused(&reported), last: reported };
        }

        let previous = std::mem::replace(&mut task.state, state);
        let newly_started = !task.launch.started && !out_of_contact && state != TaskStaging;
        task.launch.started |= newly_started;
        let kubelet_started = state == TaskRunning || (!from_master && reported.summary.is_some());
        if !from_master {
            task.executor_status = Some(reported.clone());
        }
        if !from_master || newly_started || state != previous {
            out.notify(Notice::StatusUpdate(id.clone(), Box::new(reported)));
        }
        if newly_started || (is_out_of_contact(previous) && !out_of_contact) {
            task.resend(now, out);
        }
        TaskChange::Live { kubelet_started }
    }

    /// For a launch that has no answer. This frees the offers if the `ACCEPT` was lost, and voids it if it is only late.
    pub(super) fn decline_offers(&mut self, id: &TaskId, out: &mut Outbox) {
        let Some(task) = self.tasks.get_mut(id) else { return };
        out.decline(std::mem::take(&mut task.offers), Duration::ZERO);
    }

    pub(super) fn handle_subscribed(&mut self, now: Instant, out: &mut Outbox) {
        self.tasks.values_mut().for_each(|task| task.resend(now, out));
    }

    /// A second call can shorten the grace period, but not lengthen it.
    pub(super) fn kill(&mut self, now: Instant, id: &TaskId, grace: Option<Duration>, out: &mut Outbox) {
        let Some(task) = self.tasks.get_mut(id) else { return };
        let requested = task.kill.as_ref().map(|(grace, _)| *grace);
        let grace = [requested.flatten(), grace].into_iter().flatten().min();
        if requested != Some(grace) {
            task.kill = Some((grace, KILL_BACKOFF));
            task.update = None;
            out.timers.set(Timer::Kill(id.clone()), now);
        }
    }

    /// No status says which grace period the executor has got, so the kill is repeated until the task ends.
    pub(super) fn send_kill(&mut self, now: Instant, id: &TaskId, out: &mut Outbox) {
        let Some(Task { kill: Some((grace, backoff)), launch, .. }) = self.tasks.get_mut(id) else { return };
        let kill_policy = grace.map(|grace| KillPolicy { grace_period: Some(grace.into()) });
        out.call(call::Kill { task_id: id.to_mesos(), agent_id: Some(launch.agent.clone()), kill_policy });
        out.timers.set(Timer::Kill(id.clone()), now + backoff.next_delay());
    }

    pub(super) fn update(&mut self, now: Instant, id: &TaskId, request: Request, out: &mut Outbox) {
        let Some(task) = self.tasks.get_mut(id) else { return };
        task.update = Some((request, UPDATE_BACKOFF));
        out.timers.set(Timer::Update(id.clone()), now);
    }

    pub(super) fn send_update(&mut self, now: Instant, id: &TaskId, secrets: SecretPolicy, out: &mut Outbox) {
        let Some(task) = self.tasks.get_mut(id).filter(|task| task.launch.started) else { return };
        let Some((request, backoff)) = &mut task.update else { return };
        match request.encode(secrets) {
            Ok(data) => {
                out.message(&task.launch.agent, &task.launch.executor, data);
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
        for id in self.by_agent.get(agent).into_iter().flatten() {
            if let Some(task) = self.tasks.get_mut(id)
                && task.update.take_if(|(request, _)| answer.is_response_to(request)).is_some()
                && let ExecutorResponse::Updated { refusal: Some(refusal), .. } = answer
            {
                out.notify(Notice::UpdateRefused(id.clone(), refusal.clone()));
            }
        }
    }
}
