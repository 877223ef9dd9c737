//! Keeps manifests running where no API server has controllers to do so. Pure, like the core that it feeds.
//!
//! Each manifest has a slot, and each static one a slot on every agent. A slot holds one run at a time: a pod with a
//! UID of its own. The next run begins only when the last has ended.

mod journal;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use mesolet_daemon::Backoff;
use mesolet_pod::{Bundle, PodExt, PodName, PodUid, RestartPolicy};
use mesolet_podsource::Update;
use mesolet_proto::v1::{AgentId, TaskState};

pub(crate) use self::journal::Journal;
pub use self::journal::StateDir;
use self::journal::{Completion, Fate, Home, Launched, Record};
use crate::core::{Core, Ending, Launch, Notice, PodState, PodView, Timers, View};
use crate::place::{self, Node};

const REST: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(5 * 60));
/// A run that lasted this long was no part of a loop of failures.
const STEADY: Duration = Duration::from_secs(10 * 60);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    Ordinary,
    Static,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Slot {
    name: PodName,
    home: Option<Home>,
}

struct Run {
    manifest: PodUid,
    stage: Stage,
    rest: Backoff,
}

enum Stage {
    /// The core has the pod. Left when the core says that it has ended.
    Active { uid: PodUid, launch: Option<Launch>, stopping: bool, since: Instant },
    /// Left when its timer fires or the manifest changes.
    Resting { ended: String },
    /// Left when the manifest changes.
    Completed(Completion),
}

pub(crate) struct Roster {
    pub(crate) core: Core,
    framework: Option<String>,
    removed_frameworks: Vec<String>,
    generation: u64,
    /// A kind is absent until its source has reported, and nothing of that kind is touched before.
    manifests: BTreeMap<Kind, BTreeMap<PodName, Bundle>>,
    nodes: BTreeMap<String, Arc<Node>>,
    runs: BTreeMap<Slot, Run>,
    slot_of: BTreeMap<PodUid, Slot>,
    timers: Timers<Slot>,
    unsaved: bool,
}

impl Slot {
    fn kind(&self) -> Kind {
        if self.home.is_some() { Kind::Static } else { Kind::Ordinary }
    }

    /// As upstream names a static pod.
    fn pod_name(&self) -> PodName {
        let suffix = self.home.as_ref().map(|home| format!("-{}", home.node)).unwrap_or_default();
        PodName { namespace: self.name.namespace.clone(), name: format!("{}{suffix}", self.name.name) }
    }

    fn pod(&self, manifest: &Bundle, uid: PodUid) -> Bundle {
        let mut pod = (**manifest.pod()).clone();
        if let Some(home) = &self.home {
            pod.metadata.name = Some(self.pod_name().name);
            pod.spec.get_or_insert_default().node_name = Some(home.node.clone());
        }
        Bundle::new(uid, pod, (**manifest.companions()).clone())
    }
}

fn images(manifest: &Bundle) -> Vec<String> {
    manifest.pod().all_containers().filter_map(|container| container.image.clone()).collect()
}

/// The restart policy applies to the pod as it does to its containers. One that must not restart is not run again
/// even if its task was lost, since it may have done its work.
fn is_complete(manifest: &Bundle, ending: &Ending) -> bool {
    let timed_out = ending.summary.as_ref().is_some_and(|it| it.reason.as_deref() == Some("DeadlineExceeded"));
    let refused = ending.summary.as_ref().is_some_and(|summary| summary.containers.is_empty());
    timed_out
        || match manifest.pod().restart_policy() {
            RestartPolicy::Always => false,
            RestartPolicy::OnFailure => ending.state == TaskState::TaskFinished,
            RestartPolicy::Never => !refused,
        }
}

impl Roster {
    /// `journal.generation` is this scheduler's own, and the core's.
    pub(crate) fn new(now: Instant, core: Core, journal: Journal) -> Self {
        let mut roster = Self {
            core,
            framework: journal.framework,
            removed_frameworks: journal.removed_frameworks,
            generation: journal.generation,
            manifests: BTreeMap::new(),
            nodes: BTreeMap::new(),
            runs: BTreeMap::new(),
            slot_of: BTreeMap::new(),
            timers: Timers::default(),
            unsaved: true,
        };
        roster.core.recover_sweeps(journal.sweeps);
        for Record { name, home, manifest, fate } in journal.runs {
            let slot = Slot { name, home };
            let stage = match fate {
                Fate::Completed(completion) => Stage::Completed(completion),
                Fate::Launched(launched) => {
                    let (stopping, launch) = (launched.stopping, launched.into_launch());
                    let uid = launch.task.uid().clone();
                    roster.core.recover(launch.clone());
                    if stopping {
                        roster.core.remove(now, &uid, None);
                    }
                    roster.slot_of.insert(uid.clone(), slot.clone());
                    Stage::Active { uid, launch: Some(launch), stopping, since: now }
                }
            };
            roster.runs.insert(slot, Run { manifest, stage, rest: REST });
        }
        roster
    }

    pub(crate) fn update(&mut self, now: Instant, kind: Kind, update: Update) {
        let named = |bundle: Bundle| (bundle.pod().full_name(), bundle);
        match (update, self.manifests.get_mut(&kind)) {
            (Update::Snapshot(bundles), _) => _ = self.manifests.insert(kind, bundles.into_iter().map(named).collect()),
            (Update::Upsert(bundle), Some(manifests)) => manifests.extend([named(bundle)]),
            (Update::Remove(uid, _), Some(manifests)) => manifests.retain(|_, bundle| *bundle.uid() != uid),
            (_, None) => return,
        }
        self.sync_all(now, kind, None);
    }

    /// Steps the core, and returns what it had to say. The caller saves [`Self::unsaved`] before it takes the core's
    /// actions.
    pub(crate) fn advance(&mut self, now: Instant) -> Vec<Notice> {
        while let Some(slot) = self.timers.pop_due(now) {
            self.sync(now, &slot);
        }
        let mut notices = Vec::new();
        loop {
            self.core.advance(now);
            let before = notices.len();
            while let Some(notice) = self.core.next_notice() {
                self.observe(now, &notice);
                notices.push(notice);
            }
            if notices.len() == before {
                return notices;
            }
        }
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.timers.next().into_iter().chain(self.core.deadline()).min()
    }

    fn observe(&mut self, now: Instant, notice: &Notice) {
        match notice {
            Notice::Subscribed(id) => self.unsaved |= self.framework.replace(id.to_string()).is_none(),
            Notice::Agent(id, node) => {
                self.nodes.insert(id.to_string(), node.clone());
                self.sync_all(now, Kind::Static, Some(id));
            }
            Notice::AgentRemoved(id) => {
                self.nodes.remove(id.as_str());
                self.sync_all(now, Kind::Static, Some(id));
            }
            Notice::Launched(new, _) => self.record(new.task.uid(), |launch| *launch = Some(new.clone())),
            Notice::FalseStart { task, .. } => self.record(task.uid(), |launch| *launch = None),
            Notice::Progress(task, _) if self.core.has_started(task) => {
                self.record(task.uid(), |launch| launch.iter_mut().for_each(|launch| launch.started = true));
            }
            Notice::Ended(uid, ending) => self.ended(now, uid, ending),
            _ => {}
        }
    }

    fn record(&mut self, uid: &PodUid, change: impl FnOnce(&mut Option<Launch>)) {
        let run = self.slot_of.get(uid).and_then(|slot| self.runs.get_mut(slot));
        if let Some(Run { stage: Stage::Active { launch, .. }, .. }) = run {
            let before = launch.clone();
            change(launch);
            self.unsaved |= *launch != before;
        }
    }

    fn ended(&mut self, now: Instant, uid: &PodUid, ending: &Ending) {
        let Some(slot) = self.slot_of.remove(uid) else { return };
        let manifest = self.manifests.get(&slot.kind()).and_then(|all| all.get(&slot.name));
        let Some(run) = self.runs.get_mut(&slot) else { return };
        self.unsaved = true;
        let message = match ending.message.as_str() {
            "" => ending.state.as_str_name().to_owned(),
            message => format!("{}: {message}", ending.state.as_str_name()),
        };
        match (&run.stage, manifest) {
            (Stage::Active { stopping: false, .. }, Some(manifest)) if is_complete(manifest, ending) => {
                let succeeded = ending.state == TaskState::TaskFinished;
                run.stage =
                    Stage::Completed(Completion { uid: uid.clone(), succeeded, message, images: images(manifest) });
            }
            (Stage::Active { stopping: false, since, .. }, _) => {
                if now >= *since + STEADY {
                    run.rest.reset();
                }
                self.timers.set(slot.clone(), now + run.rest.next_delay());
                run.stage = Stage::Resting { ended: message };
            }
            _ => _ = self.runs.remove(&slot),
        }
        self.sync(now, &slot);
    }

    /// Every slot of a kind that has a run or should have one, on one agent or on all.
    fn sync_all(&mut self, now: Instant, kind: Kind, agent: Option<&AgentId>) {
        let Some(manifests) = self.manifests.get(&kind).filter(|all| agent.is_none() || !all.is_empty()) else {
            return;
        };
        let concerned =
            |home: &Option<Home>| agent.is_none_or(|id| home.as_ref().is_some_and(|it| it.agent == id.value));
        let home = |(agent, node): (&String, &Arc<Node>)| Some(Home { agent: agent.clone(), node: node.name.clone() });
        let homes: Vec<_> = match (kind, agent) {
            (Kind::Ordinary, _) => vec![None],
            (Kind::Static, None) => self.nodes.iter().map(home).collect(),
            (Kind::Static, Some(id)) => self.nodes.get_key_value(id.as_str()).into_iter().map(home).collect(),
        };
        let held = self.runs.keys().filter(|slot| slot.kind() == kind && concerned(&slot.home));
        let mut slots: BTreeSet<_> = held.cloned().collect();
        for name in manifests.keys() {
            slots.extend(homes.iter().map(|home| Slot { name: name.clone(), home: home.clone() }));
        }
        slots.iter().for_each(|slot| self.sync(now, slot));
    }

    /// An agent that is not listed may only be silent, so what was launched or completed there stands.
    fn wanted(&self, slot: &Slot) -> Option<&Bundle> {
        let manifest = self.manifests.get(&slot.kind())?.get(&slot.name)?;
        let Some(home) = &slot.home else { return Some(manifest) };
        let belongs = match (self.nodes.get(&home.agent), self.runs.get(slot)) {
            (Some(node), _) => node.name == home.node && place::admit(manifest.pod().pod_spec(), node).is_ok(),
            (None, Some(Run { stage, .. })) => {
                matches!(stage, Stage::Active { launch: Some(_), .. } | Stage::Completed(_))
            }
            (None, None) => false,
        };
        belongs.then_some(manifest)
    }

    fn sync(&mut self, now: Instant, slot: &Slot) {
        if !self.manifests.contains_key(&slot.kind()) {
            return;
        }
        let wanted = self.wanted(slot).cloned();
        let Some(run) = self.runs.get_mut(slot) else {
            return wanted.into_iter().for_each(|manifest| self.begin(now, slot, &manifest, REST));
        };
        match (&mut run.stage, wanted.filter(|manifest| *manifest.uid() == run.manifest)) {
            (Stage::Active { stopping: true, .. }, _) => {}
            (Stage::Active { uid, .. }, Some(manifest)) => {
                let agent = slot.home.as_ref().map(|home| AgentId::new(&home.agent));
                self.core.upsert(now, slot.pod(&manifest, uid.clone()), agent);
            }
            (Stage::Active { uid, stopping, .. }, None) => {
                (*stopping, self.unsaved) = (true, true);
                self.core.remove(now, uid, None);
            }
            (Stage::Completed(completion), Some(manifest)) if completion.images == images(&manifest) => {}
            (Stage::Resting { .. }, Some(_)) if self.timers.is_set(slot) => {}
            (Stage::Resting { .. }, Some(manifest)) => {
                let rest = run.rest.clone();
                self.begin(now, slot, &manifest, rest);
            }
            (Stage::Completed(_) | Stage::Resting { .. }, _) => {
                self.runs.remove(slot);
                self.timers.cancel(slot);
                self.unsaved = true;
                self.sync(now, slot);
            }
        }
    }

    fn begin(&mut self, now: Instant, slot: &Slot, manifest: &Bundle, rest: Backoff) {
        let random = (u128::from(self.core.random()) << 64 | u128::from(self.core.random())).to_be_bytes();
        let uid = PodUid::from_bytes(uuid::Builder::from_random_bytes(random).into_uuid().into_bytes());
        self.slot_of.insert(uid.clone(), slot.clone());
        let stage = Stage::Active { uid, launch: None, stopping: false, since: now };
        self.runs.insert(slot.clone(), Run { manifest: manifest.uid().clone(), stage, rest });
        self.sync(now, slot);
    }

    /// The journal, if it has changed since the last call. A run with no task yet needs no record.
    pub(crate) fn unsaved(&mut self) -> Option<Journal> {
        let record = |(slot, run): (&Slot, &Run)| {
            let fate = match &run.stage {
                Stage::Active { launch, stopping, .. } => Fate::Launched(Launched::new(launch.as_ref()?, *stopping)),
                Stage::Completed(completion) => Fate::Completed(completion.clone()),
                Stage::Resting { .. } => return None,
            };
            Some(Record { name: slot.name.clone(), home: slot.home.clone(), manifest: run.manifest.clone(), fate })
        };
        self.unsaved |= self.core.take_sweeps_changed();
        std::mem::take(&mut self.unsaved).then(|| Journal {
            framework: self.framework.clone(),
            generation: self.generation,
            runs: self.runs.iter().filter_map(record).collect(),
            sweeps: self.core.owed_sweeps(),
            removed_frameworks: self.removed_frameworks.clone(),
        })
    }

    pub(crate) fn view(&self) -> View {
        let mut view = self.core.view();
        view.pods.extend(self.runs.iter().filter_map(|(slot, run)| {
            let (uid, state, ended) = match &run.stage {
                Stage::Active { .. } => return None,
                Stage::Resting { ended } => (None, PodState::Resting, ended),
                Stage::Completed(Completion { uid, succeeded, message, .. }) => {
                    (Some(uid.clone()), if *succeeded { PodState::Succeeded } else { PodState::Failed }, message)
                }
            };
            Some(PodView { name: slot.pod_name(), uid, state, task: None, pending: None, ended: Some(ended.clone()) })
        }));
        view.pods.sort_by(|a, b| a.name.cmp(&b.name));
        view
    }
}
