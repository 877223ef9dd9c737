//! Controls one run: launches the pods, follows them, stops them when it must, and leaves Mesos as it was.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use futures::FutureExt;
use mesolet_contract::StatusUpdate;
use mesolet_pod::{NamespacedName, PodBundle, PodExt, PodUid, RestartPolicy};
use mesolet_proto::client::{self, AgentClient};
use mesolet_proto::detect::Endpoint;
use mesolet_proto::v1::TaskState;
use mesolet_scheduler::one_shot::{Event, Explanation, LaunchedTask, OneShot, Outlook};
use mesolet_scheduler::{DriverError, Framework};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::event::{RunEvent, RunOutcome, Step, StopMode};
use super::follower::{Follower, TaskEnd, TaskUpdate};
use super::outcome::{self, PodOutcome};
use super::steps::StepTracker;

/// The most that a pod gets to stop when the run has failed, or its output is no longer read.
const SHORT_GRACE: Duration = Duration::from_secs(2);
/// What stopping may take beyond the grace period, before the rest is left to Mesos.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(30);
/// How long to wait for a master that has no leader yet, or that has gone away.
const MASTER_TIMEOUT: Duration = Duration::from_secs(10);
/// How long to wait at exit for the `TEARDOWN` call, and for the terminal to take each remaining line.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_FAILED_LAUNCHES: u32 = 3;
/// The limit on lines queued for a slow reader. Only `Wait` lines can come without bound, so only they are dropped.
const MAX_UNSENT: usize = 256;

/// A pod that has not ended.
struct Pod {
    bundle: PodBundle,
    /// Set while the pod has a task.
    follower: Option<watch::Sender<TaskUpdate>>,
    pending: Option<Explanation>,
    failed_launches: u32,
    /// The container that failed first, and the sequence number of that failure in the run.
    first_failed: Option<(String, u64)>,
}

impl Pod {
    fn name(&self) -> NamespacedName {
        self.bundle.pod().full_name()
    }
}

struct Session {
    scheduler: OneShot,
    client: client::Settings,
    framework: Option<String>,
    pods: BTreeMap<PodUid, Pod>,
    followers: JoinSet<PodUid>,
    events: mpsc::Sender<RunEvent>,
    fatal_errors: mpsc::Sender<(NamespacedName, String)>,
    unsent: VecDeque<RunEvent>,
    failures_seen: u64,
    /// The sequence number and exit code of the run's earliest failure.
    first_failure: Option<(u64, i32)>,
    /// Set once the run is cut short. The first cause wins.
    cut_short: Option<RunOutcome>,
    pending_timeout: Option<Duration>,
    /// Since when a pod has been pending while no other pod of the run is about to free resources.
    stuck_since: Option<Instant>,
    /// Since when the master has been unavailable, and the latest error.
    master_lost: Option<(Instant, String)>,
    exit_deadline: Option<Instant>,
    executors_gone: bool,
}

/// Returns when the pods, their executors and the framework are gone. A slow reader of `events` holds back output, but
/// not the reaction to `stop_mode`.
///
/// `pending_timeout` is how long a pod may wait for room that no other pod of the run is about to free.
pub(super) async fn run(
    framework: Framework,
    pods: Vec<PodBundle>,
    pending_timeout: Option<Duration>,
    mut stop_mode: watch::Receiver<StopMode>,
    events: mpsc::Sender<RunEvent>,
) -> anyhow::Result<RunOutcome> {
    let longest_grace = pods.iter().map(|bundle| bundle.pod().grace_period()).max().unwrap_or_default();
    let shutdown_grace = longest_grace.min(Duration::from_secs(3600)) + Duration::from_secs(10);
    let client = framework.client.clone();
    // The error is shown without its sources.
    let scheduler = OneShot::new(framework, shutdown_grace).await.map_err(|error| anyhow!("{error}"))?;
    let (fatal_errors, mut fatal_error_receiver) = mpsc::channel(1);
    let mut session = Session {
        scheduler,
        client,
        framework: None,
        pods: BTreeMap::new(),
        followers: JoinSet::new(),
        events: events.clone(),
        fatal_errors,
        unsent: VecDeque::new(),
        failures_seen: 0,
        first_failure: None,
        cut_short: None,
        pending_timeout,
        stuck_since: None,
        master_lost: None,
        exit_deadline: None,
        executors_gone: false,
    };
    for bundle in pods {
        session.scheduler.add_pod(bundle.clone());
        let pod = Pod { bundle, follower: None, pending: None, failed_launches: 0, first_failed: None };
        session.pods.insert(pod.bundle.uid().clone(), pod);
    }
    let mut mode = StopMode::None;
    loop {
        let now = Instant::now();
        session.advance(now);
        session.scheduler.send_calls();
        let all_sent = (session.followers.is_empty() && session.unsent.is_empty()) || mode >= StopMode::Kill;
        if (session.executors_gone && all_sent) || session.exit_deadline.is_some_and(|time| time <= now) {
            break;
        }
        let deadline = session.deadline();
        tokio::select! {
            Ok(()) = stop_mode.changed() => {
                mode = *stop_mode.borrow_and_update();
                session.handle_stop(mode);
            }
            Some((pod, cause)) = fatal_error_receiver.recv() => session.give_up(Some(pod), cause),
            Some(done) = session.followers.join_next() => done.iter().for_each(|uid| session.scheduler.acknowledge_end(uid)),
            permit = events.reserve(), if !session.unsent.is_empty() => {
                if let (Ok(permit), Some(event)) = (permit, session.unsent.pop_front()) {
                    permit.send(event);
                }
            }
            result = session.scheduler.receive(deadline) => result.unwrap_or_else(|error| session.handle_error(error)),
        }
    }
    Ok(session.finish().await)
}

impl Session {
    fn queue_step(&mut self, pod: Option<NamespacedName>, step: Step, text: String) {
        if step != Step::Wait || self.unsent.len() < MAX_UNSENT {
            self.unsent.push_back(RunEvent::Step { pod, step, text });
        }
    }

    fn advance(&mut self, now: Instant) {
        if let Some((_, cause)) = self.master_lost.take_if(|(since, _)| now >= *since + MASTER_TIMEOUT) {
            self.abandon(cause);
        }
        loop {
            self.check_pending(now);
            if self.pods.is_empty() {
                self.scheduler.shut_down_executors();
                if !self.executors_gone {
                    self.exit_deadline.get_or_insert(now + CLEANUP_TIMEOUT);
                }
            }
            let events = self.scheduler.poll_events(now);
            if events.is_empty() {
                return;
            }
            events.into_iter().for_each(|event| self.handle_event(event));
        }
    }

    fn deadline(&self) -> Option<Instant> {
        let pending = self.stuck_since.zip(self.pending_timeout).map(|(since, timeout)| since + timeout);
        let master = self.master_lost.as_ref().map(|(since, _)| *since + MASTER_TIMEOUT);
        [pending, master, self.exit_deadline].into_iter().flatten().min()
    }

    fn handle_event(&mut self, event: Event) {
        match event {
            Event::Subscribed(id) => (self.framework, self.master_lost) = (Some(id.to_string()), None),
            Event::Pending(uid, explanation) => {
                let Some(pod) = self.pods.get_mut(&uid) else { return };
                pod.pending = Some(explanation.clone());
                let name = pod.name();
                self.check_pending(Instant::now());
                if self.cut_short.is_none() {
                    self.queue_step(Some(name), Step::Wait, explanation.message);
                }
            }
            Event::Launched(launch) => self.start_follower(launch),
            Event::StatusUpdate(uid, progress) => self.handle_progress(&uid, *progress),
            Event::LaunchFailed { pod, message, executor_at_fault, executor_died } => {
                let Some(pod) = self.pods.get_mut(&pod) else { return };
                pod.failed_launches += 1;
                let (name, fatal) = (pod.name(), executor_at_fault || pod.failed_launches == MAX_FAILED_LAUNCHES);
                let last_step =
                    (!fatal).then(|| (Step::Wait, format!("its task did not start, and is launched again: {message}")));
                if let Some(follower) = pod.follower.take() {
                    let end = TaskEnd { last_step, show_executor_log: fatal && executor_died, no_output: true };
                    follower.send_modify(|update| update.end = Some(end));
                }
                if fatal {
                    let prefix = if executor_died { "its executor did not start: " } else { "" };
                    self.give_up(Some(name), format!("{prefix}{message}"));
                }
            }
            Event::Ended(uid, status) => self.handle_end(&uid, *status),
            Event::ExecutorsGone => {
                self.executors_gone = true;
                // Only output is left, and its reader may be a slow pager: wait for it, unless the user interrupted.
                self.exit_deadline.take_if(|_| self.cut_short != Some(RunOutcome::Stopped));
            }
        }
    }

    fn start_follower(&mut self, launch: Box<LaunchedTask>) {
        let Some(pod) = self.pods.get_mut(launch.task.uid()) else { return };
        let name = pod.name();
        let url = launch.agent_url.as_ref().context("the offer has no URL");
        let endpoint = url.and_then(|url| Ok(Endpoint::new(&url.scheme, &url.address)?));
        let agent = match endpoint.and_then(|endpoint| Ok(AgentClient::new(endpoint, &self.client)?)) {
            Ok(agent) => agent,
            Err(cause) => return self.give_up(Some(name), format!("cannot read its output from the agent: {cause}")),
        };
        let (sender, updates) = watch::channel(TaskUpdate::default());
        (pod.follower, pod.pending) = (Some(sender), None);
        let (events, fatal_errors, steps) = (self.events.clone(), self.fatal_errors.clone(), StepTracker::default());
        let framework = self.framework.clone().unwrap_or_default();
        let follower = Follower { pod: name, framework, launch, agent, events, fatal_errors, steps, updates };
        let uid = follower.launch.task.uid().clone();
        self.followers.spawn(follower.run().map(|()| uid));
    }

    fn handle_progress(&mut self, uid: &PodUid, progress: StatusUpdate) {
        let Some(pod) = self.pods.get_mut(uid) else { return };
        let summary = progress.summary.as_ref();
        let failure = summary.and_then(|summary| summary.first_failure()).filter(|_| pod.first_failed.is_none());
        if let Some((container, _)) =
            failure.filter(|_| pod.bundle.pod().effective_restart_policy() == RestartPolicy::Never)
        {
            self.failures_seen += 1;
            pod.first_failed = Some((container.name.clone(), self.failures_seen));
        }
        let (name, cause) = (pod.name(), summary.and_then(|it| outcome::start_failure(&pod.bundle, it)));
        if let Some(follower) = &pod.follower {
            follower.send_replace(TaskUpdate { progress: Some(progress), end: None });
        }
        if let Some(cause) = cause {
            self.give_up(Some(name), cause);
        }
    }

    fn handle_end(&mut self, uid: &PodUid, status: StatusUpdate) {
        let Some(pod) = self.pods.remove(uid) else { return };
        // This pod frees resources, so the reasons why the others are pending are out of date.
        self.pods.values_mut().for_each(|pod| pod.pending = None);
        let without_agent = [TaskState::TaskLost, TaskState::TaskGoneByOperator, TaskState::TaskUnreachable];
        let mut end = TaskEnd { no_output: without_agent.contains(&status.state), ..TaskEnd::default() };
        match outcome::of_pod(&status, pod.first_failed.as_ref().map(|(name, _)| name.as_str())) {
            PodOutcome::Succeeded => end.last_step = Some((Step::End { failed: false }, "succeeded".to_owned())),
            PodOutcome::Failed(code) => {
                self.failures_seen += 1;
                let sequence = pod.first_failed.map_or(self.failures_seen, |(_, sequence)| sequence);
                self.first_failure = self.first_failure.into_iter().chain([(sequence, code)]).min();
                let has_reason = status.summary.as_ref().is_some_and(|summary| summary.reason.is_some());
                let text = if has_reason { format!("failed: {}", status.message) } else { "failed".to_owned() };
                end.last_step = Some((Step::End { failed: true }, text));
            }
            PodOutcome::NotRun(_) if self.cut_short == Some(RunOutcome::Stopped) => {
                end.last_step = Some((Step::End { failed: false }, "stopped".to_owned()));
            }
            PodOutcome::NotRun(cause) => {
                end.show_executor_log =
                    self.cut_short.is_none() && status.state == TaskState::TaskFailed && status.summary.is_none();
                self.give_up(Some(pod.name()), cause);
            }
        }
        if let Some(follower) = pod.follower {
            follower.send_replace(TaskUpdate { progress: Some(status), end: Some(end) });
        }
    }

    /// Gives up if a pending pod can never be placed, or has waited too long.
    fn check_pending(&mut self, now: Instant) {
        let will_end =
            |pod: &Pod| pod.follower.is_some() && pod.bundle.pod().effective_restart_policy() != RestartPolicy::Always;
        let room_is_coming = self.pods.values().any(will_end);
        let pending = self.pods.values().filter_map(|pod| Some((pod, pod.pending.as_ref()?)));
        let worst = pending.min_by_key(|(_, it)| it.outlook).filter(|_| self.cut_short.is_none());
        self.stuck_since = (worst.is_some() && !room_is_coming).then(|| self.stuck_since.unwrap_or(now));
        let Some((pod, explanation)) = worst else { return };
        let timed_out = self.stuck_since.zip(self.pending_timeout).is_some_and(|(since, limit)| now >= since + limit);
        let cause = match explanation.outlook {
            Outlook::Never => explanation.message.clone(),
            Outlook::PortTaken if !room_is_coming => explanation.message.clone(),
            _ if timed_out => format!("{}; --pending-timeout says how long to wait", explanation.message),
            _ => return,
        };
        self.give_up(Some(pod.name()), cause);
    }

    fn handle_error(&mut self, error: DriverError) {
        match error {
            DriverError::Disconnected(error) if error.is_permanent() => self.abandon(error.to_string()),
            DriverError::Disconnected(error) if self.framework.is_none() && error.status().is_none() => {
                self.abandon(format!("{error}; check --master, or leave it out to run on this machine"));
            }
            DriverError::Disconnected(error) => {
                let since = self.master_lost.as_ref().map_or_else(Instant::now, |(since, _)| *since);
                self.master_lost = Some((since, error.to_string()));
            }
            DriverError::Rejected { .. } => self.give_up(None, error.to_string()),
            DriverError::ListAgents(_) | DriverError::WatchAgents(_) => tracing::debug!("{error}"),
            DriverError::Fatal(error) => self.abandon(error.to_string()),
        }
    }

    fn handle_stop(&mut self, mode: StopMode) {
        self.cut_short.get_or_insert(RunOutcome::Stopped);
        let launched = self.pods.values().filter(|pod| pod.follower.is_some());
        match (mode, launched.map(|pod| pod.bundle.pod().grace_period()).max()) {
            (StopMode::Graceful, Some(grace)) => {
                let grace = mesolet_daemon::duration::format(grace);
                let text = format!("waiting up to {grace} for the pods; press Ctrl-C again to kill them");
                self.queue_step(None, Step::Stop, text);
            }
            (StopMode::Kill, Some(_)) => self.queue_step(None, Step::Stop, "killing the pods".to_owned()),
            _ => {}
        }
        match mode {
            StopMode::None | StopMode::Graceful => self.stop_all(None),
            StopMode::Quick => self.stop_all(Some(SHORT_GRACE)),
            StopMode::Kill => self.stop_all(Some(Duration::ZERO)),
            StopMode::Abandon => self.exit_deadline = Some(Instant::now()),
        }
    }

    /// Ends the run with an error. The other pods are stopped too, since they may be waiting for this one.
    fn give_up(&mut self, pod: Option<NamespacedName>, cause: String) {
        if self.cut_short.is_none() {
            self.cut_short = Some(RunOutcome::NotRun);
            self.queue_step(pod, Step::Error, cause);
            self.stop_all(Some(SHORT_GRACE));
        }
    }

    /// Exits at once, since there is no master to ask. Mesos ends the tasks of a framework that is gone.
    fn abandon(&mut self, cause: String) {
        if !self.pods.is_empty() {
            self.give_up(None, cause);
        }
        self.exit_deadline = Some(Instant::now());
    }

    fn stop_all(&mut self, limit: Option<Duration>) {
        let (now, mut longest) = (Instant::now(), Duration::ZERO);
        for (uid, pod) in &self.pods {
            let own = pod.bundle.pod().grace_period();
            let grace = limit.filter(|limit| *limit < own);
            longest = longest.max(grace.unwrap_or(own));
            self.scheduler.stop_pod(uid, grace);
        }
        let exit_deadline = now.checked_add(longest + CLEANUP_TIMEOUT);
        self.exit_deadline = self.exit_deadline.into_iter().chain(exit_deadline).min();
    }

    async fn finish(mut self) -> RunOutcome {
        if !self.executors_gone && !self.followers.is_empty() {
            let text = "Mesos has not confirmed that all is gone; it ends what is left";
            self.queue_step(None, Step::Warning, text.to_owned());
        }
        _ = timeout(EXIT_TIMEOUT, self.scheduler.tear_down()).await;
        for event in self.unsent {
            if timeout(EXIT_TIMEOUT, self.events.send(event)).await.is_err() {
                break;
            }
        }
        let ended = self.first_failure.map_or(RunOutcome::Succeeded, |(_, code)| RunOutcome::Failed(code));
        self.cut_short.unwrap_or(ended)
    }
}
