//! What this scheduler has seen happen to each pod. It is kept in memory only, and bounded.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use mesolet_contract::{ContainerState, ContainerSummary, StatusUpdate, TaskId};
use mesolet_pod::{NamespacedName, PodExt, PodUid};
use mesolet_proto::v1::TaskState;
use serde::{Deserialize, Serialize};

use self::EntrySource::{Scheduler, Task};
use crate::core::{Core, Launch, Notice, Termination, is_out_of_contact};

const MAX_ENDED: usize = 1000;
/// The limit on ended pods that the API server has deleted. Each holds its whole spec, and few are ever asked about.
const MAX_DELETED: usize = 50;
const MAX_ENTRIES: usize = 40;
/// A full timeline keeps this many of its first entries, since they show how the pod began.
const FIRST_ENTRIES: usize = 6;
const MAX_MESSAGE_BYTES: usize = 1024;

#[derive(Default)]
pub(super) struct History {
    pods: BTreeMap<PodUid, (Arc<PodHistory>, Vec<TimelineEntry>)>,
    /// Oldest first.
    ended: VecDeque<PodUid>,
}

/// The scheduler's latest knowledge of one pod.
#[derive(Clone, Default)]
pub struct PodHistory {
    pub pod: Arc<Pod>,
    /// When the scheduler first had the pod.
    pub since: Timestamp,
    pub start: StartTimes,
    /// The node of the latest task.
    pub node: String,
    pub failed_launches: Option<FailedLaunches>,
    /// The latest status update of a live task.
    pub progress: Option<StatusUpdate>,
    /// When any container last exited.
    pub last_exit: Option<Timestamp>,
    /// Set once the pod has ended.
    pub final_status: Option<StatusUpdate>,
    task: Option<TaskId>,
    /// When the current stage of [`StartTimes`] began.
    stage_began: Option<Instant>,
}

/// An event in one pod's life, with repeats merged as Kubernetes merges Events.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TimelineEntry {
    /// The time of the latest repeat.
    pub time: Timestamp,
    pub first: Timestamp,
    pub count: u32,
    pub source: EntrySource,
    pub warning: bool,
    pub reason: String,
    pub container: Option<String>,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EntrySource {
    Scheduler,
    /// A status update of the pod's task.
    Task,
    Kubelet,
    /// The API server, or a controller.
    #[serde(other)]
    Cluster,
}

impl std::fmt::Display for EntrySource {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

impl TimelineEntry {
    pub fn new(time: Timestamp, source: EntrySource, warning: bool, reason: &str, message: &str) -> Self {
        let (reason, message) = (reason.to_owned(), message.to_owned());
        Self { time, first: time, count: 1, source, warning, reason, container: None, message }
    }

    /// If the timeline has the same entry already, that one is removed and its count is added to this one's.
    fn append_to(mut self, timeline: &mut Vec<Self>) {
        self.message.truncate(self.message.floor_char_boundary(MAX_MESSAGE_BYTES));
        let is_same =
            |it: &Self| (&it.reason, &it.container, &it.message) == (&self.reason, &self.container, &self.message);
        if let Some(index) = timeline.iter().position(is_same) {
            let earlier = timeline.remove(index);
            (self.first, self.count) = (self.first.min(earlier.first), self.count.saturating_add(earlier.count));
        } else if timeline.len() >= MAX_ENTRIES {
            timeline.remove(FIRST_ENTRIES);
        }
        timeline.push(self);
    }
}

/// Consecutive tasks that ended before the pod began, with the node and message of the latest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FailedLaunches {
    pub node: String,
    pub message: String,
    pub count: u32,
}

/// The seconds that each stage of a pod's start took, if the stage is over and this scheduler saw it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StartTimes {
    /// Until the task was launched.
    pub offer: Option<f64>,
    /// Until the executor had the task.
    pub executor: Option<f64>,
    /// Until the pod ran: the bind, volumes, the sandbox, pulls and init containers.
    pub containers: Option<f64>,
    pub ready: Option<f64>,
}

impl StartTimes {
    pub fn stages(&self) -> impl Iterator<Item = (&'static str, f64)> {
        let Self { offer, executor, containers, ready } = *self;
        let all = [("offer", offer), ("executor", executor), ("containers", containers), ("ready", ready)];
        all.into_iter().filter_map(|(stage, seconds)| Some((stage, seconds?)))
    }

    pub fn total(&self) -> f64 {
        self.stages().map(|(_, seconds)| seconds).sum()
    }
}

impl History {
    pub(super) fn get(&self, uid: &PodUid) -> Option<&Arc<PodHistory>> {
        self.pods.get(uid).map(|(history, _)| history)
    }

    /// Oldest first.
    pub(super) fn ended(&self) -> impl Iterator<Item = (&PodUid, &Arc<PodHistory>)> {
        self.ended.iter().filter_map(|uid| Some((uid, self.get(uid).filter(|history| history.final_status.is_some())?)))
    }

    /// With no `uid`, the merged timelines of all pods that have had the name.
    pub(super) fn timeline(&self, name: &NamespacedName, uid: Option<&PodUid>) -> Vec<TimelineEntry> {
        let has_name = |pod: &Pod| pod.metadata.name.as_ref() == Some(&name.name) && pod.full_name() == *name;
        let is_selected = |key, pod| uid.map_or_else(|| has_name(pod), |uid| uid == key);
        let selected = self.pods.iter().filter(|(key, (history, _))| is_selected(*key, &history.pod));
        let mut entries = Vec::from_iter(selected.flat_map(|(_, (_, entries))| entries));
        entries.sort_by_key(|entry| entry.time);
        let mut timeline = Vec::new();
        entries.into_iter().for_each(|entry| entry.clone().append_to(&mut timeline));
        timeline
    }

    /// If the notice says that a pod has begun to run, returns the seconds that its start took.
    pub(super) fn handle_notice(&mut self, now: (Instant, Timestamp), core: &Core, notice: &Notice) -> Option<f64> {
        let uid = match notice {
            Notice::Pending(uid, ..) | Notice::Ended(uid, _) => uid,
            Notice::Preempted { victim, .. } | Notice::PreemptedForCritical { victim, .. } => victim,
            Notice::Launched(Launch { task, .. }, _) | Notice::Adopted(Launch { task, .. }) => task.uid(),
            Notice::StatusUpdate(task, _) | Notice::UpdateRefused(task, _) => task.uid(),
            Notice::LaunchFailed { task, .. } => task.uid(),
            _ => return None,
        };
        // Track only pods that the core has: for any other there may never be an `Ended` notice to evict the entry.
        if let Some((pod, queued)) = core.pod(uid) {
            let new = || (Arc::new(PodHistory::new(pod.clone(), queued, now)), Vec::new());
            let history = Arc::make_mut(&mut self.pods.entry(uid.clone()).or_insert_with(new).0);
            (history.pod, history.final_status) = (pod.clone(), None);
        }
        let (history, entries) = self.pods.get_mut(uid)?;
        let history = Arc::make_mut(history);
        let ran_before = history.start.containers.is_some();
        history.handle_notice(now, core, notice).into_iter().for_each(|entry| entry.append_to(entries));
        let began_to_run = !ran_before && history.start.containers.is_some();
        let took = began_to_run.then(|| StartTimes { ready: None, ..history.start }.total());
        if matches!(notice, Notice::Ended(..)) {
            self.ended.push_back(uid.clone());
        }
        if self.ended.len() > MAX_ENDED
            && let Some(oldest) = self.ended.pop_front()
            && self.get(&oldest).is_some_and(|history| history.final_status.is_some())
        {
            self.pods.remove(&oldest);
        }
        took
    }

    /// Replaces each pod with the core's copy, so that earlier versions of its spec are freed.
    pub(super) fn share_pod_specs(&mut self, core: &Core) {
        for (uid, (history, _)) in &mut self.pods {
            if let Some((pod, _)) = core.pod(uid).filter(|(pod, _)| !Arc::ptr_eq(pod, &history.pod)) {
                Arc::make_mut(history).pod = pod.clone();
            }
        }
    }

    pub(super) fn forget_deleted(&mut self, exists: impl Fn(&PodUid) -> bool) {
        let deleted = self.ended().map(|(uid, _)| uid).filter(|uid| !exists(uid));
        let mut evicted = Vec::from_iter(deleted.cloned());
        evicted.truncate(evicted.len().saturating_sub(MAX_DELETED));
        evicted.iter().for_each(|uid| _ = self.pods.remove(uid));
        self.ended.retain(|uid| self.pods.contains_key(uid));
    }
}

impl PodHistory {
    fn new(pod: Arc<Pod>, queued: Instant, (now, time): (Instant, Timestamp)) -> Self {
        let since = time.checked_sub(now.saturating_duration_since(queued)).unwrap_or(time);
        Self { pod, since, stage_began: Some(queued), ..Self::default() }
    }

    /// Returns the entries to add to the timeline.
    fn handle_notice(&mut self, (now, time): (Instant, Timestamp), core: &Core, notice: &Notice) -> Vec<TimelineEntry> {
        let entry = |source, warning, reason, text: &str| TimelineEntry::new(time, source, warning, reason, text);
        vec![match notice {
            Notice::Pending(_, _, explanation) => entry(Scheduler, true, "Pending", &explanation.message),
            Notice::Preempted { by, .. } | Notice::PreemptedForCritical { by, .. } => {
                let by = core.pod(by).map_or_else(|| by.to_string(), |(pod, _)| pod.full_name().to_string());
                entry(Scheduler, true, "Preempted", &format!("to make room for {by}"))
            }
            Notice::Launched(launch, details) => {
                // The time spent on failed launches counts as waiting for an offer.
                let earlier = self.start.total();
                self.start = StartTimes { offer: Some(earlier + self.end_stage(now)), ..StartTimes::default() };
                (self.task, self.node, self.progress) = (Some(launch.task.clone()), details.node.clone(), None);
                entry(Scheduler, false, "Launched", &format!("on {}, with {}", details.node, details.taken))
            }
            Notice::Adopted(_) => entry(Scheduler, false, "Adopted", "its task was launched by an earlier scheduler"),
            Notice::UpdateRefused(_, cause) => entry(Scheduler, true, "UpdateRefused", cause),
            Notice::LaunchFailed { message, .. } => {
                let count = self.failed_launches.as_ref().map_or(0, |earlier| earlier.count).saturating_add(1);
                self.failed_launches =
                    Some(FailedLaunches { node: self.node.clone(), message: message.clone(), count });
                entry(Task, true, "DidNotStart", message)
            }
            Notice::StatusUpdate(task, status) if self.task.as_ref().is_none_or(|current| current == task) => {
                return self.handle_status(now, time, status);
            }
            Notice::Ended(_, termination) => {
                let Termination { task, state, message, summary } = &**termination;
                let last = StatusUpdate { summary: summary.clone(), ..StatusUpdate::new(*state, message.clone()) };
                let is_warning = !matches!(state, TaskState::TaskFinished | TaskState::TaskKilled);
                let mut entries = self.container_entries(time, &last);
                entries.push(match task {
                    Some(_) => entry(Task, is_warning, state.as_str_name(), message),
                    None => entry(Scheduler, false, "Removed", message),
                });
                self.final_status = Some(last);
                return entries;
            }
            _ => return Vec::new(),
        }]
    }

    /// Returns the seconds that the stage took.
    fn end_stage(&mut self, now: Instant) -> f64 {
        now.saturating_duration_since(self.stage_began.replace(now).unwrap_or(now)).as_millis() as f64 / 1000.0
    }

    fn handle_status(&mut self, now: Instant, time: Timestamp, status: &StatusUpdate) -> Vec<TimelineEntry> {
        let (running, ready) = (status.state == TaskState::TaskRunning, status.healthy == Some(true));
        let begun = running || status.state == TaskState::TaskStarting;
        if begun && self.start.offer.is_some() && self.start.executor.is_none() {
            self.start.executor = Some(self.end_stage(now));
        }
        if running && self.start.executor.is_some() && self.start.containers.is_none() {
            self.start.containers = Some(self.end_stage(now));
        }
        if ready && self.start.containers.is_some() && self.start.ready.is_none() {
            self.start.ready = Some(self.end_stage(now));
        }
        if running || status.summary.is_some() {
            self.failed_launches = None;
        }
        let (state, previous) = (status.state, self.progress.as_ref());
        let was_ready = previous.is_some_and(|previous| previous.healthy == Some(true));
        let mut entries = Vec::new();
        if previous.is_none_or(|previous| previous.state != state) {
            let message = status.summary.is_none().then(|| status.message.clone());
            let message = status.ip.map(|ip| format!("at {ip}")).or(message).unwrap_or_default();
            entries.push(TimelineEntry::new(time, Task, is_out_of_contact(state), state.as_str_name(), &message));
        }
        entries.extend(self.container_entries(time, status));
        if status.healthy.is_some() && ready != was_ready {
            entries.push(TimelineEntry::new(time, Task, !ready, if ready { "Ready" } else { "NotReady" }, ""));
        }
        // A status that Mesos generated has no container summary, so keep the previous one.
        let summary = status.summary.clone().or_else(|| self.progress.take()?.summary);
        self.progress = Some(StatusUpdate { summary, ..status.clone() });
        entries
    }

    fn container_entries(&mut self, time: Timestamp, status: &StatusUpdate) -> Vec<TimelineEntry> {
        let earlier = self.progress.as_ref().and_then(|it| it.summary.as_ref());
        // The first status of a task that was taken over may show an exit from long ago, which is not recorded.
        let exits_are_new = earlier.is_some() || self.task.is_some();
        let mut entries = Vec::new();
        for container in status.summary.iter().flat_map(|summary| &summary.containers) {
            let before = earlier.and_then(|summary| summary.containers.iter().find(|it| it.name == container.name));
            let mut push = |warning, reason, message: String| {
                let entry = TimelineEntry::new(time, Task, warning, reason, message.trim_end_matches(": "));
                entries.push(TimelineEntry { container: Some(container.name.clone()), ..entry });
            };
            if let Some((runs, code, reason)) = last_exit(container).filter(|_| exits_are_new)
                && before.and_then(last_exit).is_none_or(|(earlier, ..)| earlier < runs)
            {
                self.last_exit = Some(time);
                push(code != 0, "Exited", format!("code {code} ({reason})"));
            }
            if let ContainerState::Waiting { reason, message } = &container.state
                && !container.state.is_routine_wait()
                && before.is_none_or(|before| before.state != container.state)
            {
                push(true, "Waiting", format!("{reason}: {message}"));
            }
        }
        entries
    }
}

/// How many of the container's runs have ended, and the last one's exit code and reason.
fn last_exit(container: &ContainerSummary) -> Option<(u32, i32, &str)> {
    if let ContainerState::Exited { code, reason, .. } = &container.state {
        return Some((container.restarts.saturating_add(1), *code, reason));
    }
    // A container that waits to run again still has the count of the run that ended.
    let runs = container.restarts.saturating_add(u32::from(container.state != ContainerState::Running));
    container.last_exit.as_ref().map(|exit| (runs, exit.code, exit.reason.as_str()))
}

#[cfg(test)]
mod tests;
