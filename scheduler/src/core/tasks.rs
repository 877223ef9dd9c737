//! Tasks, from launch to terminal status.

use std::time::{Duration, Instant};

use mesolet_contract::{Progress, Summary, TaskId, sweep};
use mesolet_daemon::Backoff;
use mesolet_pod::requests::HostPort;
use mesolet_proto::v1::task_status::{Reason, Source};
use mesolet_proto::v1::{AgentId, ExecutorId, OfferId, TaskState, TaskStatus};

use super::binding::PROBE;
use super::requests::Unanswered;
use super::{Core, Notice, Timer, calls};

/// How long a launch may go unanswered before the master is asked about it.
const LAUNCH_PATIENCE: Duration = Duration::from_secs(10);

const KILL_BACKOFF: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(30));

/// All that a later scheduler needs to take a task back.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Launch {
    pub(crate) task: TaskId,
    pub(crate) agent: AgentId,
    pub(crate) executor: ExecutorId,
    pub(crate) ports: Vec<HostPort>,
    /// The executor has taken the pod, so its containers may have run.
    pub(crate) started: bool,
}

pub(super) struct Task {
    pub(super) launch: Launch,
    pub(super) state: TaskState,
    /// The latest from the executor.
    pub(super) progress: Option<Progress>,
    pub(super) update: Option<Unanswered>,
    pub(super) kill: Option<Kill>,
    /// Its pod is the API server's, and may be bound to it once it has started.
    pub(super) from_api: bool,
    /// The offers that it was launched on, until Mesos has answered.
    offers: Vec<OfferId>,
    /// It went to an executor that was there already, and may have been leaving.
    joined_executor: bool,
    /// How it ended, by the master's word, while the executor's own status is on its way.
    foretold: Option<TaskState>,
}

pub(super) struct Kill {
    grace: Option<Duration>,
    backoff: Backoff,
}

#[derive(Clone, Debug)]
pub(crate) struct Ending {
    pub(crate) task: Option<TaskId>,
    pub(crate) state: TaskState,
    pub(crate) message: String,
    /// Present if the executor saw the pod to its end.
    pub(crate) summary: Option<Summary>,
}

impl Ending {
    pub(super) fn never_launched() -> Self {
        let message = "it was removed before it had a task".to_owned();
        Self { task: None, state: TaskState::TaskKilled, message, summary: None }
    }
}

/// Nobody knows whether the task still runs.
pub(crate) fn is_silence(state: TaskState) -> bool {
    matches!(state, TaskState::TaskUnreachable | TaskState::TaskUnknown)
}

impl Task {
    fn new(launch: Launch) -> Self {
        let state = if launch.started { TaskState::TaskStarting } else { TaskState::TaskStaging };
        let offers = Vec::new();
        Self {
            launch,
            state,
            progress: None,
            update: None,
            kill: None,
            offers,
            joined_executor: true,
            foretold: None,
            from_api: false,
        }
    }

    pub(super) fn is_silent(&self) -> bool {
        is_silence(self.state)
    }

    /// Whether this terminal status proves that none of the pod has run. The loss of an agent proves nothing.
    fn never_began(&self, status: &TaskStatus, progress: &Progress) -> bool {
        use TaskState::{TaskDropped, TaskError, TaskFailed, TaskGone, TaskKilled};
        if self.from_api && self.launch.started {
            return false;
        } else if status.source == Some(Source::Executor.into()) {
            let refused = progress.state == TaskFailed && progress.summary.is_none() && !self.has_summary();
            return refused || progress.state == TaskDropped;
        }
        !self.launch.started && matches!(progress.state, TaskDropped | TaskError | TaskFailed | TaskGone | TaskKilled)
    }

    fn has_summary(&self) -> bool {
        self.progress.as_ref().map_or(self.launch.started, |progress| progress.summary.is_some())
    }
}

impl Core {
    /// Takes back a task of an earlier scheduler, before the first subscription. The caller then upserts or removes its
    /// pod.
    pub(crate) fn recover(&mut self, launch: Launch) {
        self.task_of.insert(launch.task.uid().clone(), launch.task.clone());
        self.track(Task::new(launch));
    }

    pub(crate) fn has_started(&self, id: &TaskId) -> bool {
        self.tasks.get(id).is_some_and(|task| task.launch.started)
    }

    pub(super) fn launched(&mut self, now: Instant, launch: Launch, offers: Vec<OfferId>, joined_executor: bool) {
        self.timers.set(Timer::Launch(launch.task.clone()), now + LAUNCH_PATIENCE);
        self.task_of.insert(launch.task.uid().clone(), launch.task.clone());
        self.track(Task { offers, joined_executor, ..Task::new(launch) });
    }

    fn track(&mut self, mut task: Task) {
        task.from_api = self.pods.get(task.launch.task.uid()).is_some_and(|pod| pod.from_api);
        let Launch { task: id, agent, ports, .. } = &task.launch;
        self.agents.entry(agent.clone()).or_default().tasks.insert(id.clone(), ports.clone());
        let uid = id.uid().clone();
        self.tasks.insert(id.clone(), task);
        self.count_resident(&uid);
    }

    /// Declining the offers first frees them if the `ACCEPT` was lost, and voids it if it is merely late.
    pub(super) fn launch_unanswered(&mut self, now: Instant, id: &TaskId) {
        let Some(task) = self.tasks.get_mut(id) else { return };
        let offers = std::mem::take(&mut task.offers);
        self.call(calls::decline(offers, Duration::ZERO));
        self.doubt(now, id);
    }

    pub(super) fn status(&mut self, now: Instant, status: TaskStatus) {
        if status.task_id.as_str() == PROBE {
            return self.probed(now, &status);
        }
        if sweep::is_task(&status.task_id) {
            self.sweep_status(now, &status);
        } else {
            self.suspect_by_status(now, &status);
            self.take_status(now, &status);
        }
        let (Some(uuid), Some(agent)) = (status.uuid, status.agent_id) else { return };
        let id = status.task_id.as_str().parse::<TaskId>();
        let acknowledgement = calls::acknowledge(agent, status.task_id, uuid);
        let due = match (&mut self.membership, id) {
            (Some(membership), Ok(id)) => membership.withhold(&id, acknowledgement),
            _ => Some(acknowledgement),
        };
        due.into_iter().for_each(|call| self.call(call));
    }

    fn take_status(&mut self, now: Instant, status: &TaskStatus) {
        let progress = Progress::from_status(status);
        match (status.task_id.as_str().parse::<TaskId>(), &status.agent_id) {
            (Ok(id), _) if self.tasks.contains_key(&id) => self.known_status(now, &id, status, progress),
            (_, None) => {}
            _ if progress.state.is_terminal() || is_silence(progress.state) => {}
            (Ok(id), Some(agent)) => {
                let executor = status.executor_id.clone().unwrap_or_default();
                let launch = Launch { task: id.clone(), agent: agent.clone(), executor, ports: vec![], started: false };
                if self.adopt(launch.clone()) {
                    self.known_status(now, &id, status, progress);
                } else {
                    self.track(Task { state: progress.state, ..Task::new(launch) });
                    self.kill(now, &id, None);
                }
            }
            (Err(_), Some(agent)) => self.call(calls::kill(status.task_id.clone(), agent.clone(), None)),
        }
    }

    /// Only an API server's pod keeps its UID from one scheduler to the next with no record of its task.
    fn adopt(&mut self, mut launch: Launch) -> bool {
        let uid = launch.task.uid();
        let Some(pod) = self.pods.get(uid).filter(|pod| pod.from_api && !self.task_of.contains_key(uid)) else {
            return false;
        };
        let Ok(prepared) = &pod.prepared else { return false };
        if pod.pinned_to.as_ref().is_some_and(|agent| *agent != launch.agent) {
            return false;
        }
        self.queue.remove(&pod.rank);
        self.timers.cancel(&Timer::Requeue(uid.clone()));
        launch.ports.clone_from(&prepared.needs.ports);
        self.notices.push_back(Notice::Adopted(launch.clone()));
        self.recover(launch);
        true
    }

    fn known_status(&mut self, now: Instant, id: &TaskId, status: &TaskStatus, progress: Progress) {
        use TaskState::{TaskFailed, TaskFinished, TaskKilled, TaskStaging};
        let Some(task) = self.tasks.get_mut(id) else { return };
        self.timers.cancel(&Timer::Launch(id.clone()));
        let offers = std::mem::take(&mut task.offers);
        if progress.state == TaskState::TaskGone && !offers.is_empty() {
            // The `ACCEPT` was lost, and a `KILL` or a reconciliation found that out. Its offers are still held.
            self.call(calls::decline(offers, Duration::ZERO));
        }
        let Some(task) = self.tasks.get_mut(id) else { return };
        if let Some(executor) = status.executor_id.as_ref().filter(|_| task.launch.executor.as_str().is_empty()) {
            task.launch.executor = executor.clone();
        }
        let restating = [Reason::Reconciliation, Reason::AgentReregistered].map(|reason| Some(reason.into()));
        let restated = status.uuid.is_none() && restating.contains(&status.reason);
        let (live, silent) = (!progress.state.is_terminal(), is_silence(progress.state));
        if restated && matches!(progress.state, TaskFinished | TaskFailed | TaskKilled) {
            // The master knows such a task only while the agent is still repeating the status with the exit codes.
            task.foretold = Some(progress.state);
            return;
        }
        if let Some(state) = task.foretold.filter(|_| status.uuid.is_none() && (silent || !live)) {
            return self.end(now, id, Progress::new(state, "its last status was lost"));
        }
        if !live && task.never_began(status, &progress) {
            return self.false_start(now, id, status, progress);
        }
        if !live {
            let refused = progress.state == TaskFailed && progress.summary.is_none() && !task.has_summary();
            self.agents.entry(task.launch.agent.clone()).and_modify(|agent| agent.false_starts += u32::from(refused));
            return self.end(now, id, progress);
        }
        let (was_silent, was) = (task.is_silent(), (task.state, task.launch.started));
        task.state = progress.state;
        task.launch.started |= !silent && progress.state != TaskStaging;
        if status.uuid.is_some() {
            task.progress = Some(progress.clone());
        }
        let kubelet_runs =
            task.state == TaskState::TaskRunning || (status.uuid.is_some() && progress.summary.is_some());
        let newly_started = task.launch.started && !was.1;
        if status.uuid.is_some() || was != (task.state, task.launch.started) {
            self.notices.push_back(Notice::Progress(id.clone(), Box::new(progress)));
        }
        let (agent_id, started) = (task.launch.agent.clone(), task.launch.started);
        if let Some(agent) = self.agents.get_mut(&agent_id).filter(|_| task.state == TaskState::TaskRunning) {
            agent.false_starts = 0;
            agent.executor.iter_mut().for_each(|executor| executor.has_worked = !executor.is_sweeper());
        }
        if kubelet_runs {
            self.acquit(&agent_id);
        }
        if started {
            self.begin_asking(now, &agent_id);
        }
        self.confirm(now, id);
        if !silent {
            self.timers.cancel(&Timer::Unreachable(id.clone()));
        } else if let Some(timeout) = self.policy.unreachable_timeout {
            self.timers.set_by(Timer::Unreachable(id.clone()), now + timeout);
        }
        if newly_started || (was_silent && !silent) {
            self.hasten(now, id);
        }
    }

    fn false_start(&mut self, now: Instant, id: &TaskId, status: &TaskStatus, progress: Progress) {
        let uid = id.uid();
        if self.task_of.get(uid) != Some(id) || !self.pods.contains_key(uid) {
            return self.end(now, id, progress);
        }
        let Progress { state, message, .. } = progress;
        let Some(task) = self.untrack(now, id) else { return };
        self.task_of.remove(uid);
        let own_word = status.source == Some(Source::Executor.into());
        let executor_at_fault =
            matches!(state, TaskState::TaskFailed | TaskState::TaskError) && (own_word || !task.joined_executor);
        if let Some(agent) = self.agents.get_mut(&task.launch.agent).filter(|_| executor_at_fault) {
            agent.false_starts += 1;
        }

        let executor_died = state == TaskState::TaskFailed && !own_word;
        let message = if executor_died { self.with_fetch_refusal(&task.launch.agent, message) } else { message };
        self.requeue_later(now, uid, &message);
        self.notices.push_back(Notice::FalseStart { task: id.clone(), message, executor_at_fault, executor_died });
    }

    pub(super) fn give_up_on(&mut self, now: Instant, id: &TaskId) {
        let message = "its agent was unreachable for longer than --unreachable-timeout";
        self.end(now, id, Progress::new(TaskState::TaskUnreachable, message));
    }

    fn end(&mut self, now: Instant, id: &TaskId, last: Progress) {
        let uid = id.uid();
        let ending = Ending { task: Some(id.clone()), state: last.state, message: last.message, summary: last.summary };
        if let Some(task) = self.untrack(now, id).filter(|_| self.task_of.get(uid) == Some(id)) {
            self.membership.iter_mut().filter(|_| task.from_api).for_each(|membership| membership.owe(id));
            self.task_of.remove(uid);
            self.forget_pod(uid);
            self.ended_untold.insert(uid.clone());
            self.notices.push_back(Notice::Ended(uid.clone(), Box::new(ending)));
        }
    }

    pub(super) fn untrack(&mut self, now: Instant, id: &TaskId) -> Option<Task> {
        let task = self.tasks.remove(id)?;
        self.count_resident(id.uid());
        for timer in [Timer::Launch, Timer::Kill, Timer::Update, Timer::Unreachable] {
            self.timers.cancel(&timer(id.clone()));
        }
        self.confirm(now, id);
        if let Some(agent) = self.agents.get_mut(&task.launch.agent) {
            agent.tasks.remove(id);
            agent.free = None;
            self.notices.extend(agent.tasks.is_empty().then(|| Notice::AgentChanged(task.launch.agent.clone())));
        }
        // Mesos lifts a filter when more is free, but does not know that an unmanaged port is.
        if !task.launch.ports.is_empty() {
            self.want_offers(now);
        }
        Some(task)
    }

    pub(super) fn kill(&mut self, now: Instant, id: &TaskId, grace: Option<Duration>) {
        let Some(task) = self.tasks.get_mut(id) else { return };
        let asked = task.kill.as_ref().map(|kill| kill.grace);
        let grace = asked.flatten().into_iter().chain(grace).min();
        if asked != Some(grace) {
            task.kill = Some(Kill { grace, backoff: KILL_BACKOFF });
            task.update = None;
            self.timers.set(Timer::Kill(id.clone()), now);
        }
    }

    /// `TASK_KILLING` does not say which grace period it answers, so only the end of the task ends the repeats.
    pub(super) fn send_kill(&mut self, now: Instant, id: &TaskId) {
        let Some(Task { kill: Some(kill), launch, .. }) = self.tasks.get_mut(id) else { return };
        self.timers.set(Timer::Kill(id.clone()), now + kill.backoff.next_delay());
        let call = calls::kill(id.to_mesos(), launch.agent.clone(), kill.grace);
        self.call(call);
    }

    /// Repeats at once what the task has not answered, now that it can hear.
    pub(super) fn hasten(&mut self, now: Instant, id: &TaskId) {
        let Some(task) = self.tasks.get_mut(id) else { return };
        if let Some(kill) = &mut task.kill {
            kill.backoff.reset();
            self.timers.set(Timer::Kill(id.clone()), now);
        }
        if let Some(update) = &mut task.update {
            update.backoff.reset();
            self.timers.set(Timer::Update(id.clone()), now);
        }
    }
}
