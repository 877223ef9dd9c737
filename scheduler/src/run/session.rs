//! Steers one run: launches the pods, follows them, stops them when it must, and leaves Mesos as it was.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use mesolet_contract::{Progress, TaskId};
use mesolet_pod::{Bundle, PodExt, PodName, PodUid, RestartPolicy};
use mesolet_proto::client::{self, AgentClient};
use mesolet_proto::detect::Endpoint;
use mesolet_proto::v1::TaskState;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::follow::{End, Follower, News, has_agent};
use super::story::Story;
use super::verdict::{self, Verdict};
use super::{Order, Outcome, Report, Run, Step};
use crate::core::{Core, Ending, Launch, Notice, Placed};
use crate::driver::{Driver, Terms, Trouble, sleep_until};
use crate::place::{Explanation, Outlook};

/// The most that a pod gets to stop when the run has failed, or its output is no longer read.
const SHORT_GRACE: Duration = Duration::from_secs(2);
/// What stopping may take beyond the grace period, before the rest is left to Mesos.
const CLEAN_UP_PATIENCE: Duration = Duration::from_secs(30);
/// For a master that answers but has no leader yet, or one that has gone away.
const MASTER_PATIENCE: Duration = Duration::from_secs(10);
const FAREWELL_PATIENCE: Duration = Duration::from_secs(2);
const MAX_FALSE_STARTS: u32 = 3;
/// Steps that wait for a slow reader. Only reasons for waiting come without bound, and those are dropped beyond it.
const MAX_UNSENT: usize = 256;

/// A pod that has not ended.
struct Pod {
    bundle: Bundle,
    news: Option<watch::Sender<News>>,
    pending: Option<Explanation>,
    false_starts: u32,
    /// The container that failed first, and its place among all failures.
    first_failed: Option<(String, u64)>,
}

struct Session {
    core: Core,
    client: client::Settings,
    /// Whether Mesos speaks TLS. An offer gives its agent's scheme as `http` either way.
    tls: bool,
    framework: Option<String>,
    pods: BTreeMap<PodUid, Pod>,
    followers: JoinSet<()>,
    reports: mpsc::Sender<Report>,
    obstacles: mpsc::Sender<(PodName, String)>,
    unsent: VecDeque<Report>,
    failures_seen: u64,
    first_failure: Option<(u64, i32)>,
    /// Set once the run is cut short. The first cause stands.
    cut_short: Option<Outcome>,
    pending_timeout: Option<Duration>,
    /// Since when a pod has waited with no other about to make room.
    stuck_since: Option<Instant>,
    master_lost: Option<(Instant, String)>,
    leave_by: Option<Instant>,
    retired: bool,
}

pub(super) async fn run(run: Run, mut orders: watch::Receiver<Order>, reports: mpsc::Sender<Report>) -> Outcome {
    let longest_grace = run.pods.iter().map(|bundle| bundle.pod().grace_period()).max().unwrap_or_default();
    let terms = Terms {
        id: None,
        generation: 1,
        // Mesos then ends the pods as soon as this process is gone, however it went.
        failover_timeout: Duration::ZERO,
        shutdown_grace: longest_grace.min(Duration::from_secs(3600)) + Duration::from_secs(10),
        output_to_sandbox: true,
        webui: None,
        survey_interval: None,
        watch_agents: false,
        constraints: None,
    };
    let client = run.framework.client.clone();
    let tls = run.framework.speaks_tls();
    let (mut driver, core) = match Driver::new(run.framework, terms).await {
        Ok(started) => started,
        Err(error) => {
            _ = reports.send(Report::Step { pod: None, step: Step::Error, text: error.to_string() }).await;
            return Outcome::NotRun;
        }
    };
    let (obstacles, mut obstacles_met) = mpsc::channel(1);
    let mut session = Session {
        core,
        client,
        tls,
        framework: None,
        pods: BTreeMap::new(),
        followers: JoinSet::new(),
        reports: reports.clone(),
        obstacles,
        unsent: VecDeque::new(),
        failures_seen: 0,
        first_failure: None,
        cut_short: None,
        pending_timeout: run.pending_timeout,
        stuck_since: None,
        master_lost: None,
        leave_by: None,
        retired: false,
    };
    run.pods.into_iter().for_each(|bundle| session.add(bundle));
    let mut order = Order::CarryOn;
    loop {
        let now = Instant::now();
        session.advance(now);
        driver.carry_out(&mut session.core);
        let all_told = (session.followers.is_empty() && session.unsent.is_empty()) || order >= Order::Kill;
        if (session.retired && all_told) || session.leave_by.is_some_and(|time| time <= now) {
            break;
        }
        let deadline = session.deadline();
        tokio::select! {
            () = sleep_until(deadline) => {}
            Ok(()) = orders.changed() => {
                order = *orders.borrow_and_update();
                session.obey(order);
            }
            Some((pod, obstacle)) = obstacles_met.recv() => session.give_up(Some(pod), obstacle),
            Some(_) = session.followers.join_next() => {}
            room = reports.reserve(), if !session.unsent.is_empty() => {
                room.into_iter().zip(session.unsent.pop_front()).for_each(|(room, report)| room.send(report));
            }
            trouble = driver.listen(&mut session.core) => trouble.into_iter().for_each(|it| session.trouble(it)),
        }
    }
    _ = timeout(FAREWELL_PATIENCE, driver.tear_down()).await;
    session.finish().await
}

impl Session {
    fn add(&mut self, bundle: Bundle) {
        self.core.upsert(Instant::now(), bundle.clone(), None);
        let pod = Pod { bundle, news: None, pending: None, false_starts: 0, first_failed: None };
        self.pods.insert(pod.bundle.uid().clone(), pod);
    }

    fn say(&mut self, pod: Option<PodName>, step: Step, text: String) {
        if step != Step::Wait || self.unsent.len() < MAX_UNSENT {
            self.unsent.push_back(Report::Step { pod, step, text });
        }
    }

    fn advance(&mut self, now: Instant) {
        if let Some((_, cause)) = self.master_lost.take_if(|(since, _)| now >= *since + MASTER_PATIENCE) {
            self.leave(cause);
        }
        loop {
            self.check_pending(now);
            if self.pods.is_empty() {
                self.core.retire();
                if !self.retired {
                    self.leave_by.get_or_insert(now + CLEAN_UP_PATIENCE);
                }
            }
            self.core.advance(now);
            let notices: Vec<_> = std::iter::from_fn(|| self.core.next_notice()).collect();
            if notices.is_empty() {
                return;
            }
            notices.into_iter().for_each(|notice| self.notice(notice));
        }
    }

    fn deadline(&self) -> Option<Instant> {
        let pending = self.stuck_since.zip(self.pending_timeout).map(|(since, timeout)| since + timeout);
        let master = self.master_lost.as_ref().map(|(since, _)| *since + MASTER_PATIENCE);
        [self.core.deadline(), pending, master, self.leave_by].into_iter().flatten().min()
    }

    fn notice(&mut self, notice: Notice) {
        match notice {
            Notice::Subscribed(id) => (self.framework, self.master_lost) = (Some(id.to_string()), None),
            Notice::Pending(uid, name, explanation) => {
                let Some(pod) = self.pods.get_mut(&uid) else { return };
                pod.pending = Some(explanation.clone());
                self.check_pending(Instant::now());
                if self.cut_short.is_none() {
                    self.say(Some(name), Step::Wait, explanation.message);
                }
            }
            Notice::Launched(launch, placed) => self.follow(launch, *placed),
            Notice::Progress(task, progress) => self.progress(&task, *progress),
            Notice::FalseStart { task, message, executor_at_fault, executor_died } => {
                let Some(pod) = self.pods.get_mut(task.uid()) else { return };
                pod.false_starts += 1;
                let (name, last) =
                    (pod.bundle.pod().full_name(), executor_at_fault || pod.false_starts == MAX_FALSE_STARTS);
                let last_word =
                    (!last).then(|| (Step::Wait, format!("its task did not start, and is launched again: {message}")));
                let end = End { last_word, quote_executor: last && executor_died, no_output: true };
                pod.news.take().into_iter().for_each(|news| news.send_modify(|news| news.end = Some(end.clone())));
                if last {
                    let prefix = if executor_died { "its executor did not start: " } else { "" };
                    self.give_up(Some(name), format!("{prefix}{message}"));
                }
            }
            Notice::Ended(uid, ending) => self.ended(&uid, *ending),

            Notice::Retired => {
                self.retired = true;
                // What is left is for the reader to take, and a pager may be slow.
                self.leave_by.take_if(|_| self.cut_short != Some(Outcome::Stopped));
            }
            _ => {}
        }
    }

    fn follow(&mut self, launch: Launch, placed: Placed) {
        let Some(pod) = self.pods.get_mut(launch.task.uid()) else { return };
        let name = pod.bundle.pod().full_name();
        let mut url = placed.agent_url.clone();
        url.iter_mut().filter(|_| self.tls).for_each(|url| url.scheme = "https".to_owned());
        let endpoint = url.as_ref().ok_or_else(|| "the offer has no URL".to_owned());
        let endpoint = endpoint.and_then(|url| Endpoint::try_from(url).map_err(|error| error.to_string()));
        let agent = match endpoint.and_then(|it| AgentClient::new(it, &self.client).map_err(|error| error.to_string()))
        {
            Ok(agent) => agent,
            Err(cause) => return self.give_up(Some(name), format!("cannot read its output from the agent: {cause}")),
        };
        let opening = vec![
            (Step::Offer, format!("{} on {}", placed.offered, placed.node)),
            (Step::Launch, format!("a task with {}", placed.taken)),
        ];
        let (news, heard) = watch::channel(News::default());
        (pod.news, pod.pending) = (Some(news), None);
        let (reports, obstacles) = (self.reports.clone(), self.obstacles.clone());
        let framework = self.framework.clone().unwrap_or_default();
        let follower = Follower { pod: name, framework, launch, agent, reports, obstacles, story: Story::default() };
        self.followers.spawn(follower.run(opening, heard));
    }

    fn progress(&mut self, task: &TaskId, progress: Progress) {
        let Some(pod) = self.pods.get_mut(task.uid()) else { return };
        let summary = progress.summary.as_ref();
        let failure = summary.and_then(|summary| summary.first_failure()).filter(|_| pod.first_failed.is_none());
        if let Some((container, _)) = failure.filter(|_| pod.bundle.pod().restart_policy() == RestartPolicy::Never) {
            self.failures_seen += 1;
            pod.first_failed = Some((container.name.clone(), self.failures_seen));
        }
        let (name, obstacle) =
            (pod.bundle.pod().full_name(), summary.and_then(|it| verdict::obstacle(&pod.bundle, it)));
        if let Some(news) = &pod.news {
            news.send_replace(News { progress: Some(progress), end: None });
        }
        if let Some(obstacle) = obstacle {
            self.give_up(Some(name), obstacle);
        }
    }

    fn ended(&mut self, uid: &PodUid, ending: Ending) {
        let Some(pod) = self.pods.remove(uid) else { return };
        // The explanations of the others are about to change.
        self.pods.values_mut().for_each(|pod| pod.pending = None);
        let mut end = End { no_output: !has_agent(ending.state), ..End::default() };
        match verdict::judge(&ending, pod.first_failed.as_ref().map(|(name, _)| name.as_str())) {
            Verdict::Succeeded => end.last_word = Some((Step::End { failed: false }, "succeeded".to_owned())),
            Verdict::Failed(code) => {
                self.failures_seen += 1;
                let place = pod.first_failed.map_or(self.failures_seen, |(_, place)| place);
                self.first_failure = self.first_failure.into_iter().chain([(place, code)]).min();
                let of_pod = ending.summary.as_ref().is_some_and(|summary| summary.reason.is_some());
                let text = if of_pod { format!("failed: {}", ending.message) } else { "failed".to_owned() };
                end.last_word = Some((Step::End { failed: true }, text));
            }
            Verdict::NotRun(_) if self.cut_short == Some(Outcome::Stopped) => {
                end.last_word = Some((Step::End { failed: false }, "stopped".to_owned()));
            }
            Verdict::NotRun(cause) => {
                end.quote_executor =
                    self.cut_short.is_none() && ending.state == TaskState::TaskFailed && ending.summary.is_none();
                self.give_up(Some(pod.bundle.pod().full_name()), cause);
            }
        }
        if let Some(news) = pod.news {
            let progress = Progress { summary: ending.summary, ..Progress::new(ending.state, ending.message) };
            news.send_replace(News { progress: Some(progress), end: Some(end) });
        }
    }

    fn check_pending(&mut self, now: Instant) {
        let will_end = |pod: &Pod| pod.news.is_some() && pod.bundle.pod().restart_policy() != RestartPolicy::Always;
        let room_is_coming = self.pods.values().any(will_end);
        let pending = self.pods.values().filter_map(|pod| Some((pod, pod.pending.as_ref()?)));
        let Some((pod, explanation)) = pending.min_by_key(|(_, it)| it.outlook).filter(|_| self.cut_short.is_none())
        else {
            self.stuck_since = None;
            return;
        };
        self.stuck_since = (!room_is_coming).then(|| self.stuck_since.unwrap_or(now));
        let timed_out = self.stuck_since.zip(self.pending_timeout).is_some_and(|(since, limit)| now >= since + limit);
        let cause = match explanation.outlook {
            Outlook::Never => explanation.message.clone(),
            Outlook::PortTaken if !room_is_coming => explanation.message.clone(),
            _ if timed_out => format!("{}; --pending-timeout says how long to wait", explanation.message),
            _ => return,
        };
        self.give_up(Some(pod.bundle.pod().full_name()), cause);
    }

    fn trouble(&mut self, trouble: Trouble) {
        match trouble {
            Trouble::Disconnected(error) => {
                let absent = self.framework.is_none() && error.status().is_none();
                if error.is_permanent() {
                    self.leave(error.to_string());
                } else if absent {
                    self.leave(format!("{error}; check --master, or leave it out to run on this machine"));
                } else {
                    let since = self.master_lost.as_ref().map_or_else(Instant::now, |(since, _)| *since);
                    self.master_lost = Some((since, error.to_string()));
                }
            }
            Trouble::Rejected(call, error) => self.give_up(None, format!("{call} was refused: {error}")),
            Trouble::Unsurveyed(error) => tracing::debug!("cannot list the agents: {error}"),
            Trouble::Fatal(error) => self.leave(error.to_string()),
        }
    }

    fn obey(&mut self, order: Order) {
        self.cut_short.get_or_insert(Outcome::Stopped);
        let grace =
            self.pods.values().filter(|pod| pod.news.is_some()).map(|pod| pod.bundle.pod().grace_period()).max();
        match (order, grace) {
            (Order::Stop, Some(grace)) => {
                let grace = mesolet_daemon::duration::format(grace);
                self.say(
                    None,
                    Step::Stop,
                    format!("waiting up to {grace} for the pods; press Ctrl-C again to kill them"),
                );
            }
            (Order::Kill, Some(_)) => self.say(None, Step::Stop, "killing the pods".to_owned()),
            _ => {}
        }
        match order {
            Order::CarryOn | Order::Stop => self.stop_all(None),
            Order::Hurry => self.stop_all(Some(SHORT_GRACE)),
            Order::Kill => self.stop_all(Some(Duration::ZERO)),
            Order::Abandon => self.leave_by = Some(Instant::now()),
        }
    }

    /// The other pods may wait for this one, so they go too.
    fn give_up(&mut self, pod: Option<PodName>, cause: String) {
        if self.cut_short.is_none() {
            self.cut_short = Some(Outcome::NotRun);
            self.say(pod, Step::Error, cause);
            self.stop_all(Some(SHORT_GRACE));
        }
    }

    /// With no master there is nobody to ask: Mesos ends the tasks of a framework that is gone.
    fn leave(&mut self, cause: String) {
        if !self.pods.is_empty() {
            self.give_up(None, cause);
        }
        self.leave_by = Some(Instant::now());
    }

    fn stop_all(&mut self, limit: Option<Duration>) {
        let (now, mut longest) = (Instant::now(), Duration::ZERO);
        for (uid, pod) in &self.pods {
            let own = pod.bundle.pod().grace_period();
            let grace = limit.filter(|limit| *limit < own);
            longest = longest.max(grace.unwrap_or(own));
            self.core.remove(now, uid, grace);
        }
        let leave_by = now.checked_add(longest + CLEAN_UP_PATIENCE);
        self.leave_by = self.leave_by.into_iter().chain(leave_by).min();
    }

    async fn finish(mut self) -> Outcome {
        if !self.retired && !self.followers.is_empty() {
            self.say(None, Step::Warning, "Mesos has not confirmed that all is gone; it ends what is left".to_owned());
        }
        for report in self.unsent {
            if timeout(FAREWELL_PATIENCE, self.reports.send(report)).await.is_err() {
                break;
            }
        }
        let ended = self.first_failure.map_or(Outcome::Succeeded, |(_, code)| Outcome::Failed(code));
        self.cut_short.unwrap_or(ended)
    }
}
