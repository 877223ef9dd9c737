//! What this scheduler has seen happen to each pod. It is kept in memory only, and bounded.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use mesolet_contract::{ContainerState, ContainerSummary, Progress, TaskId};
use mesolet_pod::{PodExt, PodName, PodUid};
use mesolet_proto::v1::TaskState;

use crate::core::{Core, Ending, Notice, is_silence};
use crate::operator::{Entry, Source, StartTimes};

const ENDED_KEPT: usize = 1000;
/// Of those, the ones that an API server no longer has. Each holds its whole spec, and few are ever asked about.
const DELETED_KEPT: usize = 50;
const ENTRIES_KEPT: usize = 40;
/// These stay when a pod has too many, since they say how it began.
const FIRST_ENTRIES: usize = 6;
const LONGEST_MESSAGE: usize = 1024;

#[derive(Default)]
pub(super) struct History {
    pods: BTreeMap<PodUid, (Arc<Course>, Vec<Entry>)>,
    /// Oldest first.
    ended: VecDeque<PodUid>,
}

/// Where one pod stands.
#[derive(Clone)]
pub(super) struct Course {
    pub(super) pod: Arc<Pod>,
    pub(super) since: Timestamp,
    pub(super) start: StartTimes,
    /// The node of its latest task.
    pub(super) node: String,
    /// Its false starts in a row: the last one's node and message, and their number.
    pub(super) false_starts: Option<(String, String, u32)>,
    pub(super) progress: Option<Progress>,
    pub(super) last_exit: Option<Timestamp>,
    pub(super) ending: Option<Ending>,
    task: Option<TaskId>,
    /// When the stage that it is in began.
    stage_began: Instant,
}

impl History {
    pub(super) fn course(&self, uid: &PodUid) -> Option<&Arc<Course>> {
        self.pods.get(uid).map(|(course, _)| course)
    }

    /// Oldest first.
    pub(super) fn ended(&self) -> impl Iterator<Item = (&PodUid, &Arc<Course>)> {
        self.ended.iter().filter_map(|uid| Some((uid, self.course(uid).filter(|course| course.ending.is_some())?)))
    }

    /// With no `uid`, that of all the pods that have had the name.
    pub(super) fn timeline(&self, name: &PodName, uid: Option<&PodUid>) -> Vec<Entry> {
        let named = |pod: &Pod| pod.metadata.name.as_ref() == Some(&name.name) && pod.full_name() == *name;
        let meant =
            self.pods.iter().filter(|(key, (course, _))| uid.map_or_else(|| named(&course.pod), |uid| uid == *key));
        let mut all = Vec::from_iter(meant.flat_map(|(_, (_, entries))| entries));
        all.sort_by_key(|entry| entry.time);
        let mut timeline = Vec::new();
        all.into_iter().for_each(|entry| add(&mut timeline, entry.clone()));
        timeline
    }

    /// Returns the seconds that a pod took to run, if this is the news that it does.
    pub(super) fn notice(&mut self, now: (Instant, Timestamp), core: &Core, notice: &Notice) -> Option<f64> {
        let uid = match notice {
            Notice::Pending(uid, ..) | Notice::Ended(uid, _) | Notice::Preempted { victim: uid, .. } => uid,
            Notice::Launched(launch, _) | Notice::Adopted(launch) => launch.task.uid(),
            Notice::Progress(task, _) | Notice::FalseStart { task, .. } | Notice::UpdateRefused(task, _) => task.uid(),
            _ => return None,
        };
        // Only a pod that the core has is sure to be told of again when it ends, and so to be forgotten.
        if let Some((pod, queued)) = core.pod(uid) {
            let new = || (Arc::new(Course::new(pod.clone(), queued, now)), Vec::new());
            let course = Arc::make_mut(&mut self.pods.entry(uid.clone()).or_insert_with(new).0);
            (course.pod, course.ending) = (pod.clone(), None);
        }
        let (course, entries) = self.pods.get_mut(uid)?;
        let course = Arc::make_mut(course);
        let ran_before = course.start.containers.is_some();
        course.follow(now, core, notice).into_iter().for_each(|entry| add(entries, entry));
        let took =
            course.start.containers.filter(|_| !ran_before).map(|_| course.start.stages().take(3).map(|it| it.1).sum());
        if matches!(notice, Notice::Ended(..)) {
            self.ended.push_back(uid.clone());
        }
        if self.ended.len() > ENDED_KEPT
            && let Some(oldest) = self.ended.pop_front()
            && self.course(&oldest).is_some_and(|course| course.ending.is_some())
        {
            self.pods.remove(&oldest);
        }
        took
    }

    /// Shares the core's version of each pod, so that no earlier one is kept.
    pub(super) fn catch_up(&mut self, core: &Core) {
        for (uid, (course, _)) in &mut self.pods {
            if let Some((pod, _)) = core.pod(uid).filter(|(pod, _)| !Arc::ptr_eq(pod, &course.pod)) {
                Arc::make_mut(course).pod = pod.clone();
            }
        }
    }

    pub(super) fn forget_deleted(&mut self, exists: impl Fn(&PodUid) -> bool) {
        let deleted = self.ended().map(|(uid, _)| uid).filter(|uid| !exists(uid));
        let mut doomed = Vec::from_iter(deleted.cloned());
        doomed.truncate(doomed.len().saturating_sub(DELETED_KEPT));
        doomed.iter().for_each(|uid| _ = self.pods.remove(uid));
        self.ended.retain(|uid| self.pods.contains_key(uid));
    }
}

/// A repeat moves to the end, with its count.
fn add(entries: &mut Vec<Entry>, mut entry: Entry) {
    entry.message.truncate(entry.message.floor_char_boundary(LONGEST_MESSAGE));
    let same =
        |it: &Entry| (&it.reason, &it.container, &it.message) == (&entry.reason, &entry.container, &entry.message);
    if let Some(earlier) = entries.iter().position(same).map(|place| entries.remove(place)) {
        (entry.first, entry.count) = (entry.first.min(earlier.first), entry.count.saturating_add(earlier.count));
    } else if entries.len() >= ENTRIES_KEPT {
        entries.remove(FIRST_ENTRIES);
    }
    entries.push(entry);
}

impl Course {
    fn new(pod: Arc<Pod>, queued: Instant, (now, time): (Instant, Timestamp)) -> Self {
        Self {
            pod,
            since: time.checked_sub(now.saturating_duration_since(queued)).unwrap_or(time),
            start: StartTimes::default(),
            node: String::new(),
            false_starts: None,
            progress: None,
            last_exit: None,
            ending: None,
            task: None,
            stage_began: queued,
        }
    }

    fn follow(&mut self, (now, time): (Instant, Timestamp), core: &Core, notice: &Notice) -> Vec<Entry> {
        let own = |warning, reason, message: &str| Entry::new(time, Source::Scheduler, warning, reason, message);
        vec![match notice {
            Notice::Pending(_, _, explanation) => own(true, "Pending", &explanation.message),
            Notice::Preempted { by, .. } => {
                let by = core.pod(by).map_or_else(|| by.to_string(), |(pod, _)| pod.full_name().to_string());
                own(true, "Preempted", &format!("to make room for {by}"))
            }
            Notice::Launched(launch, placed) => {
                // Launches that came to nothing count as waiting.
                let earlier: f64 = self.start.stages().map(|(_, seconds)| seconds).sum();
                self.start = StartTimes { offer: Some(earlier + self.end_stage(now)), ..StartTimes::default() };
                (self.task, self.node, self.progress) = (Some(launch.task.clone()), placed.node.clone(), None);
                own(false, "Launched", &format!("on {}, with {}", placed.node, placed.taken))
            }
            Notice::Adopted(_) => own(false, "Adopted", "its task was launched by an earlier scheduler"),
            Notice::UpdateRefused(_, cause) => own(true, "UpdateRefused", cause),
            Notice::FalseStart { message, .. } => {
                let times = self.false_starts.as_ref().map_or(0, |(.., times)| *times).saturating_add(1);
                self.false_starts = Some((self.node.clone(), message.clone(), times));
                Entry::new(time, Source::Task, true, "DidNotStart", message)
            }
            Notice::Progress(task, _) if self.task.as_ref().is_some_and(|own| own != task) => return Vec::new(),
            Notice::Progress(_, progress) => return self.progressed(now, time, progress),
            Notice::Ended(_, ending) => {
                let Ending { state, message, summary, .. } = &**ending;
                self.ending = Some(Ending::clone(ending));
                let last = Progress { summary: summary.clone(), ..Progress::new(*state, "") };
                let amiss = !matches!(state, TaskState::TaskFinished | TaskState::TaskKilled);
                let mut entries = self.container_news(time, &last);
                entries.push(match ending.task {
                    Some(_) => Entry::new(time, Source::Task, amiss, state.as_str_name(), message),
                    None => own(false, "Removed", message),
                });
                return entries;
            }
            _ => return Vec::new(),
        }]
    }

    fn end_stage(&mut self, now: Instant) -> f64 {
        now.saturating_duration_since(std::mem::replace(&mut self.stage_began, now)).as_millis() as f64 / 1000.0
    }

    fn progressed(&mut self, now: Instant, time: Timestamp, progress: &Progress) -> Vec<Entry> {
        let (running, ready) = (progress.state == TaskState::TaskRunning, progress.healthy == Some(true));
        let begun = running || progress.state == TaskState::TaskStarting;
        if begun && self.start.offer.is_some() && self.start.executor.is_none() {
            self.start.executor = Some(self.end_stage(now));
        }
        if running && self.start.executor.is_some() && self.start.containers.is_none() {
            self.start.containers = Some(self.end_stage(now));
        }
        if ready && self.start.containers.is_some() && self.start.ready.is_none() {
            self.start.ready = Some(self.end_stage(now));
        }
        if running || progress.summary.is_some() {
            self.false_starts = None;
        }
        let (was, was_ready) =
            (self.progress.as_ref().map(|it| it.state), self.progress.as_ref().and_then(|it| it.healthy));
        let mut entries = Vec::new();
        if was != Some(progress.state) {
            let silent = is_silence(progress.state);
            let said = progress.summary.is_none().then(|| progress.message.clone());
            let said = progress.ip.map(|ip| format!("at {ip}")).or(said).unwrap_or_default();
            entries.push(Entry::new(time, Source::Task, silent, progress.state.as_str_name(), &said));
        }
        entries.extend(self.container_news(time, progress));
        if progress.healthy.is_some_and(|ready| ready != was_ready.unwrap_or(false)) {
            entries.push(Entry::new(time, Source::Task, !ready, if ready { "Ready" } else { "NotReady" }, ""));
        }
        // A status that Mesos made knows nothing of the containers.
        let summary = progress.summary.clone().or_else(|| self.progress.take()?.summary);
        self.progress = Some(Progress { summary, ..progress.clone() });
        entries
    }

    fn container_news(&mut self, time: Timestamp, progress: &Progress) -> Vec<Entry> {
        let earlier = self.progress.as_ref().and_then(|it| it.summary.as_ref());
        // The first status of a task that was taken over may tell of an exit long ago.
        let followed = earlier.is_some() || self.task.is_some();
        let mut entries = Vec::new();
        for container in progress.summary.iter().flat_map(|summary| &summary.containers) {
            let before = earlier.and_then(|summary| summary.containers.iter().find(|it| it.name == container.name));
            let mut say = |warning, reason, message: String| {
                let entry = Entry::new(time, Source::Task, warning, reason, message.trim_end_matches(": "));
                entries.push(Entry { container: Some(container.name.clone()), ..entry });
            };
            if let Some((runs, code, reason)) = last_exit(container).filter(|_| followed)
                && before.and_then(last_exit).is_none_or(|(earlier, ..)| earlier < runs)
            {
                self.last_exit = Some(time);
                say(code != 0, "Exited", format!("code {code} ({reason})"));
            }
            if let ContainerState::Waiting { reason, message } = &container.state
                && !container.state.is_routine_wait()
                && before.is_none_or(|before| before.state != container.state)
            {
                say(true, "Waiting", format!("{reason}: {message}"));
            }
        }
        entries
    }
}

/// How many of its runs have ended, and the last one's code and reason.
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
