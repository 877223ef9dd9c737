//! The task table: events and the time go in, actions and the next deadline come out. It does no I/O.
//!
//! Every task gets exactly one terminal status, and one that was started gets it only after its pod is reclaimed and
//! its output is complete.

mod course;
mod task;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::time::Duration;

use course::{CLEAN_UP_ALLOWANCE, Course, Link};
pub(crate) use course::{Cause, Timeouts};
use mesolet_contract::Progress;
use mesolet_kubelet::Stage;
use mesolet_pod::PodUid;
use mesolet_podsource::Removal;
use mesolet_proto::v1::{TaskId, TaskState, TaskStatus};
use serde::{Deserialize, Serialize};
use task::Stop;
pub(crate) use task::{Claim, Life, Task};

/// How many forgotten tasks are still known, so that a late kill or launch gets no second terminal status.
const REMEMBERED: usize = 1024;
/// A bind takes milliseconds. While one is this late, the node's watches may be stale, and it lists again this often.
const BIND_OVERDUE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Now {
    /// It means the same to a restarted child.
    pub(crate) since_boot: Duration,
    pub(crate) since_epoch: Duration,
}

/// The task states that the framework has said it understands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Dialect {
    pub(crate) killing: bool,
    pub(crate) dropped: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum Event {
    Subscribed(Dialect),
    Disconnected,
    /// With the reason, if the task is no pod that can be run.
    Launch(TaskId, Result<Claim, String>),
    /// A launch at an executor that was started only to clear the node. The task that asked for that gets the result.
    Swept(TaskId, Option<Result<(), String>>),
    Kill(TaskId, Option<Duration>),
    /// The API server has the pod on this node, for this task.
    Bound(TaskId),
    /// The API server takes the pod away.
    Stop(TaskId, Removal),
    /// Why no bind can be seen, for the message of a task that waits in vain.
    Obstacle(Option<String>),
    /// Whether the API server has pods on this node, or may have. A finished one's logs would go with the executor.
    HasPods(bool),
    Acknowledged(TaskId, Vec<u8>),
    Report(PodUid, Stage, Progress),
    OutputClosed(TaskId),
    /// No pod runs here, and none will.
    Fault(String),
    Leave(Cause),
    /// The answer to [`Action::ClearNode`].
    NodeCleared,
    Tick,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Action {
    /// Bring the task's checkpoint up to date, or remove it. These come before the actions that rest on them.
    Save(TaskId),
    Send(Box<TaskStatus>),
    /// It waits for its bind, and only what runs nothing of the pod may begin.
    ExpectPod(TaskId),
    /// A bind is overdue, so the API server is asked afresh.
    Relist,
    StartPod(TaskId),
    RemovePod(PodUid, Removal),
    /// To be answered with [`Event::OutputClosed`].
    CloseOutput(TaskId),
    /// The task needs its pod no more.
    Release(TaskId),
    BeginLeaving(Cause),
    ClearNode,
    /// If the node is not cleared, the warden must do it.
    Exit {
        cleared: bool,
    },
}

pub(crate) struct Table {
    timeouts: Timeouts,
    dialect: Dialect,
    tasks: BTreeMap<TaskId, Task>,
    forgotten: VecDeque<TaskId>,
    /// The pods that the kubelet has not reported gone, and the task of each.
    pods: BTreeMap<PodUid, TaskId>,
    link: Link,
    course: Course,
    idle_since: Option<Duration>,
    has_pods: bool,
    /// Set while any task waits for its bind.
    relist_at: Option<Duration>,
    fault: Option<String>,
    obstacle: Option<String>,
    next_uuid: u128,
    now: Now,
    changed: BTreeSet<TaskId>,
    actions: Vec<Action>,
}

impl Table {
    /// The pods of the started ones among `recovered` must be in the kubelet's first snapshot. `seed` is random.
    pub(crate) fn new(
        timeouts: Timeouts,
        seed: u128,
        now: Now,
        disconnected_since: Option<Duration>,
        recovered: BTreeMap<TaskId, Task>,
    ) -> Self {
        let (mut pods, mut actions) = (BTreeMap::new(), Vec::new());
        for (id, task) in &recovered {
            let Life::Started(claim, stop) = &task.life else { continue };
            pods.insert(claim.uid.clone(), id.clone());
            actions.extend(stop.iter().map(|stop| removal(claim, stop, now)));
        }
        Self {
            timeouts,
            dialect: Dialect::default(),
            idle_since: recovered.is_empty().then_some(now.since_boot),
            has_pods: false,
            relist_at: None,
            tasks: recovered,
            forgotten: VecDeque::new(),
            pods,
            link: disconnected_since.map_or(Link::Connecting(now.since_boot), Link::Down),
            course: Course::Serving,
            fault: None,
            obstacle: Some("the scheduler has sent the node no certificate".to_owned()),
            next_uuid: seed,
            now,
            changed: BTreeSet::new(),
            actions,
        }
    }

    pub(crate) fn tasks(&self) -> &BTreeMap<TaskId, Task> {
        &self.tasks
    }

    pub(crate) fn has_pods(&self) -> bool {
        self.has_pods
    }

    pub(crate) fn knows(&self, id: &TaskId) -> bool {
        self.tasks.contains_key(id) || self.forgotten.contains(id)
    }

    pub(crate) fn task_of(&self, uid: &PodUid) -> Option<&TaskId> {
        self.pods.get(uid)
    }

    pub(crate) fn disconnected_since(&self) -> Option<Duration> {
        if let Link::Down(since) = self.link { Some(since) } else { None }
    }

    /// Why the executor is not tending its tasks, if it is not.
    pub(crate) fn hindrance(&self) -> Option<&'static str> {
        let unseen = |task: &Task| task.has_run && matches!(task.life, Life::Started(..)) && task.reported.is_none();
        if self.course != Course::Serving || self.fault.is_some() {
            Some("the executor is exiting")
        } else if self.link != Link::Up {
            Some("the executor is not subscribed to its agent")
        } else {
            self.tasks.values().any(unseen).then_some("the kubelet has not taken every pod back")
        }
    }

    /// No pod is starting or stopping.
    pub(crate) fn is_quiet(&self) -> bool {
        self.tasks.values().all(|task| match task.life {
            Life::Started(_, None) => task.has_run && task.outcome.is_none(),
            Life::Ended => true,
            _ => false,
        })
    }

    /// When [`Event::Tick`] is due, since boot.
    pub(crate) fn deadline(&self) -> Option<Duration> {
        match self.course {
            Course::Serving => {
                let binds = self.unbound().map(|(_, time)| time).chain(self.relist_at);
                binds.chain(self.suicide().map(|(time, _)| time)).min()
            }
            Course::Draining { until, .. } | Course::Clearing { until, .. } | Course::Flushing { until } => Some(until),
            Course::Over => None,
        }
    }

    pub(crate) fn apply(&mut self, now: Now, event: Event) -> Vec<Action> {
        self.now = now;
        match event {
            Event::Subscribed(dialect) => (self.link, self.dialect) = (Link::Up, dialect),
            Event::Disconnected if self.link == Link::Up => self.link = Link::Down(now.since_boot),
            Event::Launch(id, claim) => self.launch(id, claim),
            Event::Swept(id, result) => self.swept(id, result),
            Event::Kill(id, grace) => self.kill(&id, grace),
            Event::Bound(id) => {
                if let Some(Task { life: Life::Queued(claim), .. }) = self.tasks.get_mut(&id) {
                    (claim.bind_by, self.relist_at) = (None, None);
                    self.changed.insert(id);
                }
            }
            Event::Stop(id, Removal { grace, reason }) => self.stop(&id, |own| grace.unwrap_or(own), &reason),
            Event::Obstacle(obstacle) => self.obstacle = obstacle,
            Event::HasPods(has_pods) => self.has_pods = has_pods,
            Event::Acknowledged(id, uuid) => self.acknowledge(&id, &uuid),
            Event::Report(uid, stage, progress) => self.report(&uid, stage, progress),
            Event::OutputClosed(id) => {
                if let Some(outcome) = self.tasks.get_mut(&id).and_then(|task| task.outcome.take()) {
                    self.end(&id, outcome);
                }
            }
            Event::Fault(reason) => self.fail_all(reason),
            Event::Leave(cause) => self.leave(cause),
            Event::NodeCleared => {
                if let Course::Clearing { cause, .. } = self.course {
                    self.course = Course::Flushing { until: now.since_boot + cause.patience() };
                }
            }
            Event::Disconnected | Event::Tick => {}
        }
        self.give_up_on_binds();
        self.relist_if_overdue();
        self.steer();
        self.start_queued();
        mem::take(&mut self.changed).into_iter().map(Action::Save).chain(mem::take(&mut self.actions)).collect()
    }

    fn launch(&mut self, id: TaskId, claim: Result<Claim, String>) {
        if self.knows(&id) {
            return;
        }
        self.idle_since = None;
        let failed = |reason| Err((TaskState::TaskFailed, reason));
        let verdict = match (claim, &self.fault) {
            (Err(reason), _) => failed(reason),
            (_, Some(fault)) => failed(fault.clone()),
            _ if self.course != Course::Serving => Err(self.too_late()),
            (Ok(claim), _) => {
                match self.tasks.iter().find(|(_, task)| task.claim().is_some_and(|c| c.uid == claim.uid)) {
                    Some((other, _)) => failed(format!("the pod already runs here, as task {other}")),
                    None => Ok(claim),
                }
            }
        };
        self.tasks.insert(id.clone(), Task::new(verdict.clone().map_or(Life::Ended, Life::Queued)));
        match verdict {
            Ok(claim) => {
                self.send(&id, Progress::new(TaskState::TaskStarting, ""));
                self.actions.extend(claim.bind_by.map(|_| Action::ExpectPod(id)));
            }
            Err((state, reason)) => self.end(&id, Progress::new(state, reason)),
        }
    }

    fn too_late(&self) -> (TaskState, String) {
        let state = if self.dialect.dropped { TaskState::TaskDropped } else { TaskState::TaskLost };
        (state, "the executor was already exiting, so the pod never started".to_owned())
    }

    fn swept(&mut self, id: TaskId, result: Option<Result<(), String>>) {
        let (state, message) = match result {
            Some(Ok(())) => (TaskState::TaskFinished, "nothing is left of earlier executors".to_owned()),
            Some(Err(cause)) => (TaskState::TaskFailed, cause),
            None => self.too_late(),
        };
        if !self.knows(&id) {
            self.tasks.insert(id.clone(), Task::new(Life::Ended));
            self.end(&id, Progress::new(state, message));
        }
        self.leave(Cause::Swept);
    }

    fn unbound(&self) -> impl Iterator<Item = (&TaskId, Duration)> {
        self.tasks.iter().filter_map(|(id, task)| Some((id, task.claim()?.bind_by?)))
    }

    fn give_up_on_binds(&mut self) {
        for id in
            Vec::from_iter(self.unbound().filter(|(_, time)| *time <= self.now.since_boot).map(|(id, _)| id.clone()))
        {
            let cause = self.obstacle.as_deref().unwrap_or("the scheduler did not bind it, or the API server is away");
            let message = format!("the pod was not seen bound to this task within --bind-timeout: {cause}");
            self.end(&id, Progress::new(TaskState::TaskFailed, message));
        }
    }

    fn relist_if_overdue(&mut self) {
        let (now, waits) = (self.now.since_boot, self.unbound().next().is_some());
        if self.relist_at.take_if(|time| *time <= now).is_some() && waits {
            self.actions.push(Action::Relist);
        }
        self.relist_at = waits.then(|| self.relist_at.unwrap_or(now + BIND_OVERDUE));
    }

    fn start_queued(&mut self) {
        for (id, task) in &mut self.tasks {
            if let Life::Queued(claim) = &task.life
                && claim.bind_by.is_none()
                && !self.pods.contains_key(&claim.uid)
            {
                self.pods.insert(claim.uid.clone(), id.clone());
                task.life = Life::Started(claim.clone(), None);
                self.changed.insert(id.clone());
                self.actions.push(Action::StartPod(id.clone()));
            }
        }
    }

    fn kill(&mut self, id: &TaskId, grace: Option<Duration>) {
        if !self.knows(id) {
            self.tasks.insert(id.clone(), Task::new(Life::Ended));
            self.end(id, Progress::new(TaskState::TaskKilled, "the executor has no such task"));
        }
        self.stop(id, |own| grace.unwrap_or(own), "killed on request");
    }

    /// Said again, it can only bring the deadline nearer.
    fn stop(&mut self, id: &TaskId, grace: impl Fn(Duration) -> Duration, reason: &str) {
        let Some(task) = self.tasks.get_mut(id).filter(|task| task.outcome.is_none()) else { return };
        let (claim, stop) = match &mut task.life {
            Life::Started(claim, stop) => (claim, stop),
            Life::Queued(_) => return self.end(id, Progress::new(TaskState::TaskKilled, reason)),
            Life::Ended => return,
        };
        let deadline = self.now.since_boot.saturating_add(grace(claim.grace));
        if stop.as_ref().is_some_and(|stop| stop.deadline <= deadline) {
            return;
        }
        let killed = task.reported.as_ref().is_none_or(|progress| !progress.state.is_terminal());
        let announce = stop.is_none() && killed && self.dialect.killing;
        let stop = stop.get_or_insert_with(|| Stop { deadline, reason: reason.to_owned(), killed });
        stop.deadline = deadline;
        self.actions.push(removal(claim, stop, self.now));
        self.changed.insert(id.clone());
        if announce {
            let summary = task.reported.as_ref().and_then(|progress| progress.summary.clone());
            self.send(id, Progress { summary, ..Progress::new(TaskState::TaskKilling, reason) });
        }
    }

    fn acknowledge(&mut self, id: &TaskId, uuid: &[u8]) {
        let Some(task) = self.tasks.get_mut(id) else { return };
        let Some(index) = task.unacknowledged.iter().position(|status| status.uuid() == uuid) else { return };
        // Those before it go too: sent again now, they would arrive out of order.
        task.unacknowledged.drain(..=index);
        task.arrived = true;
        self.changed.insert(id.clone());
        if let Some(news) = task.news() {
            self.send(id, news);
        } else if task.life == Life::Ended && task.unacknowledged.is_empty() {
            self.tasks.remove(id);
            self.forgotten.truncate(REMEMBERED - 1);
            self.forgotten.push_front(id.clone());
        }
    }

    fn report(&mut self, uid: &PodUid, stage: Stage, progress: Progress) {
        let Some(id) = (if stage == Stage::Gone { self.pods.remove(uid) } else { self.pods.get(uid).cloned() }) else {
            return;
        };
        let Some(task) = self.tasks.get_mut(&id).filter(|task| task.life != Life::Ended && task.outcome.is_none())
        else {
            return;
        };
        if stage >= Stage::Reclaimed {
            task.outcome = Some(task.result(progress));
            return self.actions.push(Action::CloseOutput(id));
        }
        task.reported = Some(progress);
        if let Some(news) = task.news() {
            self.send(&id, news);
        }
    }

    fn fail_all(&mut self, reason: String) {
        self.pods.clear();
        for id in Vec::from_iter(self.tasks.keys().cloned()) {
            let Some(task) = self.tasks.get_mut(&id).filter(|task| task.outcome.is_none()) else { continue };
            let failure = Progress::new(TaskState::TaskFailed, &reason);
            match task.life {
                Life::Queued(_) => self.end(&id, failure),
                Life::Started(..) => {
                    task.outcome = Some(failure);
                    self.actions.push(Action::CloseOutput(id));
                }
                Life::Ended => {}
            }
        }
        self.fault = Some(reason);
    }

    fn end(&mut self, id: &TaskId, outcome: Progress) {
        let Some(task) = self.tasks.get_mut(id) else { return };
        let life = mem::replace(&mut task.life, Life::Ended);
        self.send(id, outcome);
        self.actions.push(Action::Release(id.clone()));
        if let Life::Started(claim, None) = life
            && !claim.from_api
            && self.pods.get(&claim.uid) == Some(id)
        {
            let removal = Removal { grace: Some(Duration::ZERO), reason: "its task has ended".to_owned() };
            self.actions.push(Action::RemovePod(claim.uid, removal));
        }
    }

    fn send(&mut self, id: &TaskId, progress: Progress) {
        let Some(task) = self.tasks.get_mut(id) else { return };
        self.next_uuid = self.next_uuid.wrapping_add(1);
        let uuid = uuid::Builder::from_random_bytes(self.next_uuid.to_be_bytes()).into_uuid();
        let timestamp = Some(self.now.since_epoch.as_secs_f64());
        let status = TaskStatus { uuid: Some(uuid.as_bytes().to_vec()), timestamp, ..progress.to_status(id.clone()) };
        task.has_run |= progress.state == TaskState::TaskRunning;
        task.sent = Some(progress);
        task.unacknowledged.push(status.clone());
        self.changed.insert(id.clone());
        self.actions.push(Action::Send(Box::new(status)));
    }

    /// `SHUTDOWN` may come to an executor that is leaving for another cause, and then leaves it less time.
    fn leave(&mut self, cause: Cause) {
        let first = match self.course {
            Course::Serving => {
                self.actions.push(Action::BeginLeaving(cause));
                cause
            }
            Course::Draining { cause, .. } => cause,
            _ => return,
        };
        let longest = self.timeouts.longest_grace(cause);
        for id in Vec::from_iter(self.tasks.keys().cloned()) {
            self.stop(&id, |own| own.min(longest), &cause.to_string());
        }
        let deadlines = self.tasks.values().filter_map(|task| match &task.life {
            Life::Started(_, Some(stop)) => Some(stop.deadline),
            _ => None,
        });
        let until = deadlines.fold(self.now.since_boot, Duration::max).saturating_add(CLEAN_UP_ALLOWANCE);
        self.course = Course::Draining { cause: if cause == Cause::Shutdown { cause } else { first }, until };
    }

    fn suicide(&self) -> Option<(Duration, Cause)> {
        self.timeouts.suicide(self.link, self.idle_since, self.fault.is_some())
    }

    fn steer(&mut self) {
        let now = self.now.since_boot;
        // An agent never acknowledges a status that is sent again after it has finished with the task.
        let idle = self.tasks.values().all(|task| task.life == Life::Ended && self.link == Link::Up);
        let idle = idle && (!self.has_pods || self.fault.is_some());
        self.idle_since = idle.then(|| self.idle_since.unwrap_or(now));
        if self.course == Course::Serving {
            match self.suicide() {
                Some((time, cause)) if time <= now => self.leave(cause),
                // The next task gets a new executor, and so a new try.
                _ if self.fault.is_some() && !self.tasks.is_empty() => self.leave(Cause::Fault),
                _ => {}
            }
        }
        let cleared = match self.course {
            Course::Draining { cause, .. } if self.tasks.values().all(|task| task.life == Life::Ended) => {
                self.course = Course::Clearing { cause, until: now + CLEAN_UP_ALLOWANCE };
                return self.actions.push(Action::ClearNode);
            }
            Course::Draining { until, .. } | Course::Clearing { until, .. } if until <= now => false,
            Course::Flushing { until } if until <= now || self.tasks.is_empty() => true,
            _ => return,
        };
        self.course = Course::Over;
        self.actions.push(Action::Exit { cleared });
    }
}

fn removal(claim: &Claim, stop: &Stop, now: Now) -> Action {
    let grace = Some(stop.deadline.saturating_sub(now.since_boot));
    Action::RemovePod(claim.uid.clone(), Removal { grace, reason: stop.reason.clone() })
}
