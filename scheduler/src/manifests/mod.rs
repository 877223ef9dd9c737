//! Keeps the pods of manifests running, as controllers do where there is an API server. Only `journal` does I/O.
//!
//! A manifest has one [`Replica`], and a static manifest has one on every agent. A replica has one run at a time, which
//! is a pod with a UID of its own. The next run begins only when the last has ended.

mod journal;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use mesolet_daemon::Backoff;
use mesolet_placement::{Node, matches_node};
use mesolet_pod::{NamespacedName, PodBundle, PodExt, PodUid, RestartPolicy};
use mesolet_podsource::Update;
use mesolet_proto::v1::{AgentId, TaskState};

pub(crate) use self::journal::Journal;
pub use self::journal::StateDir;
use self::journal::{Completion, Replica, StaticPodNode, StoredLaunch, StoredRun, StoredState};
use crate::core::{Core, Launch, Notice, PodState, PodView, Termination, Timers, View};

const RESTART_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(5 * 60));
/// A run that lasted this long resets the backoff.
const BACKOFF_RESET_AFTER: Duration = Duration::from_secs(10 * 60);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ManifestKind {
    Ordinary,
    Static,
}

struct PodRun {
    /// The UID that the source gives the manifest.
    manifest: PodUid,
    state: RunState,
    backoff: Backoff,
}

enum RunState {
    /// The core has the pod. Left when the core says that it has ended.
    Active { uid: PodUid, launch: Option<Launch>, stopping: bool, since: Instant },
    /// Left when its timer fires or the manifest changes.
    BackingOff { ended: String },
    /// Left when the manifest changes.
    Completed(Completion),
}

/// Every service has one, even with no manifests, since it owns the core and the journal.
pub(crate) struct ManifestController {
    pub(crate) core: Core,
    /// Without its runs and sweeps, which `runs` and the core hold.
    journal: Journal,
    /// A kind is absent until its source has sent a snapshot. Until then no pod of that kind is started or stopped.
    manifests: BTreeMap<ManifestKind, BTreeMap<NamespacedName, PodBundle>>,
    /// By agent ID.
    nodes: BTreeMap<String, Arc<Node>>,
    runs: BTreeMap<Replica, PodRun>,
    replica_of: BTreeMap<PodUid, Replica>,
    timers: Timers<Replica>,
    journal_changed: bool,
}

impl Replica {
    fn kind(&self) -> ManifestKind {
        if self.static_node.is_some() { ManifestKind::Static } else { ManifestKind::Ordinary }
    }

    /// As upstream names a static pod.
    fn pod_name(&self) -> NamespacedName {
        let suffix = self.static_node.as_ref().map(|on| format!("-{}", on.node)).unwrap_or_default();
        NamespacedName { namespace: self.name.namespace.clone(), name: format!("{}{suffix}", self.name.name) }
    }

    fn pod(&self, manifest: &PodBundle, uid: PodUid) -> PodBundle {
        let mut pod = (**manifest.pod()).clone();
        if let Some(static_node) = &self.static_node {
            pod.metadata.name = Some(self.pod_name().name);
            pod.spec.get_or_insert_default().node_name = Some(static_node.node.clone());
        }
        PodBundle::new(uid, pod, (**manifest.referenced_objects()).clone())
    }
}

fn images(manifest: &PodBundle) -> Vec<String> {
    manifest.pod().all_containers().filter_map(|container| container.image.clone()).collect()
}

/// The restart policy applies to the pod as it does to its containers. One that must not restart is not run again
/// even if its task was lost, since it may have done its work.
fn is_complete(manifest: &PodBundle, termination: &Termination) -> bool {
    let summary = termination.summary.as_ref();
    let timed_out = summary.is_some_and(|summary| summary.reason.as_deref() == Some("DeadlineExceeded"));
    // With no containers in its summary, the kubelet refused the pod before anything ran.
    let refused = summary.is_some_and(|summary| summary.containers.is_empty());
    match manifest.pod().effective_restart_policy() {
        RestartPolicy::Always => timed_out,
        RestartPolicy::OnFailure => timed_out || termination.state == TaskState::TaskFinished,
        RestartPolicy::Never => timed_out || !refused,
    }
}

impl ManifestController {
    /// `journal.generation` must already be this scheduler's, as given to the core.
    pub(crate) fn new(now: Instant, mut core: Core, mut journal: Journal) -> Self {
        let (mut runs, mut replica_of) = (BTreeMap::new(), BTreeMap::new());
        core.restore_dirty_nodes(std::mem::take(&mut journal.sweeps));
        for StoredRun { replica, manifest, state } in std::mem::take(&mut journal.runs) {
            let state = match state {
                StoredState::Completed(completion) => RunState::Completed(completion),
                StoredState::Launched(launched) => {
                    let (stopping, launch) = (launched.stopping, launched.into_launch());
                    let uid = launch.task.uid().clone();
                    core.recover_task(launch.clone());
                    if stopping {
                        core.remove_pod(now, &uid, None);
                    }
                    replica_of.insert(uid.clone(), replica.clone());
                    RunState::Active { uid, launch: Some(launch), stopping, since: now }
                }
            };
            runs.insert(replica, PodRun { manifest, state, backoff: RESTART_BACKOFF });
        }
        let (manifests, nodes, timers) = Default::default();
        Self { core, journal, manifests, nodes, runs, replica_of, timers, journal_changed: true }
    }

    pub(crate) fn handle_update(&mut self, now: Instant, kind: ManifestKind, update: Update) {
        let named = |bundle: PodBundle| (bundle.pod().full_name(), bundle);
        match (update, self.manifests.get_mut(&kind)) {
            (Update::Snapshot(bundles), _) => _ = self.manifests.insert(kind, bundles.into_iter().map(named).collect()),
            (Update::Upsert(bundle), Some(manifests)) => manifests.extend([named(bundle)]),
            (Update::Remove(uid, _), Some(manifests)) => manifests.retain(|_, bundle| *bundle.uid() != uid),
            (_, None) => return,
        }
        self.sync_all(now, kind, None);
    }

    /// Advances the core, and returns its notices. The caller saves [`Self::poll_journal`] before it takes the core's
    /// actions.
    pub(crate) fn advance(&mut self, now: Instant) -> Vec<Notice> {
        while let Some(replica) = self.timers.pop_due(now) {
            self.sync(now, &replica);
        }
        let mut notices = Vec::new();
        loop {
            self.core.advance(now);
            let before = notices.len();
            while let Some(notice) = self.core.poll_notice() {
                self.handle_notice(now, &notice);
                notices.push(notice);
            }
            if notices.len() == before {
                return notices;
            }
        }
    }

    pub(crate) fn poll_timeout(&self) -> Option<Instant> {
        self.timers.next().into_iter().chain(self.core.poll_timeout()).min()
    }

    fn handle_notice(&mut self, now: Instant, notice: &Notice) {
        match notice {
            Notice::Subscribed(id) => self.journal_changed |= self.journal.framework.replace(id.to_string()).is_none(),
            Notice::AgentAvailable(id, node) => {
                self.nodes.insert(id.to_string(), node.clone());
                self.sync_all(now, ManifestKind::Static, Some(id));
            }
            Notice::AgentRemoved(id) => {
                self.nodes.remove(id.as_str());
                self.sync_all(now, ManifestKind::Static, Some(id));
            }
            Notice::Launched(new, _) => self.update_launch(new.task.uid(), |launch| *launch = Some(new.clone())),
            Notice::LaunchFailed { task, .. } => self.update_launch(task.uid(), |launch| *launch = None),
            Notice::StatusUpdate(task, _) if self.core.has_started(task) => {
                self.update_launch(task.uid(), |launch| launch.iter_mut().for_each(|launch| launch.started = true));
            }
            Notice::Ended(uid, termination) => self.handle_pod_ended(now, uid, termination),
            _ => {}
        }
    }

    fn update_launch(&mut self, uid: &PodUid, change: impl FnOnce(&mut Option<Launch>)) {
        let run = self.replica_of.get(uid).and_then(|replica| self.runs.get_mut(replica));
        if let Some(PodRun { state: RunState::Active { launch, .. }, .. }) = run {
            let before = launch.clone();
            change(launch);
            self.journal_changed |= *launch != before;
        }
    }

    fn handle_pod_ended(&mut self, now: Instant, uid: &PodUid, termination: &Termination) {
        let Some(replica) = self.replica_of.remove(uid) else { return };
        let manifest = self.manifests.get(&replica.kind()).and_then(|all| all.get(&replica.name));
        let Some(run) = self.runs.get_mut(&replica) else { return };
        self.journal_changed = true;
        let message = match termination.message.as_str() {
            "" => termination.state.as_str_name().to_owned(),
            message => format!("{}: {message}", termination.state.as_str_name()),
        };
        match (&run.state, manifest) {
            (RunState::Active { stopping: false, .. }, Some(manifest)) if is_complete(manifest, termination) => {
                let (succeeded, images) = (termination.state == TaskState::TaskFinished, images(manifest));
                run.state = RunState::Completed(Completion { uid: uid.clone(), succeeded, message, images });
            }
            (RunState::Active { stopping: false, since, .. }, _) => {
                if now >= *since + BACKOFF_RESET_AFTER {
                    run.backoff.reset();
                }
                self.timers.set(replica.clone(), now + run.backoff.next_delay());
                run.state = RunState::BackingOff { ended: message };
            }
            _ => _ = self.runs.remove(&replica),
        }
        self.sync(now, &replica);
    }

    /// Syncs every replica of a kind that has a run or should have one, on one agent or on all.
    fn sync_all(&mut self, now: Instant, kind: ManifestKind, agent: Option<&AgentId>) {
        let Some(manifests) = self.manifests.get(&kind).filter(|all| agent.is_none() || !all.is_empty()) else {
            return;
        };
        let is_selected = |id: &str| agent.is_none_or(|agent| agent.value == id);
        let static_nodes: Vec<_> = match kind {
            ManifestKind::Ordinary => vec![None],
            ManifestKind::Static => {
                let nodes = match agent {
                    Some(agent) => self.nodes.range(agent.value.clone()..=agent.value.clone()),
                    None => self.nodes.range::<String, _>(..),
                };
                nodes.map(|(id, node)| Some(StaticPodNode { agent: id.clone(), node: node.name.clone() })).collect()
            }
        };
        let is_on_agent = |replica: &&Replica| replica.static_node.as_ref().is_none_or(|on| is_selected(&on.agent));
        let existing = self.runs.keys().filter(|replica| replica.kind() == kind).filter(is_on_agent);
        let mut replicas: BTreeSet<_> = existing.cloned().collect();
        for name in manifests.keys() {
            replicas.extend(static_nodes.iter().map(|node| Replica { name: name.clone(), static_node: node.clone() }));
        }
        replicas.iter().for_each(|replica| self.sync(now, replica));
    }

    /// The replica's manifest, if the replica should exist. An agent that the master does not list may only be
    /// unreachable, so a run that was launched or completed there is kept.
    fn desired_manifest(&self, replica: &Replica) -> Option<&PodBundle> {
        let manifest = self.manifests.get(&replica.kind())?.get(&replica.name)?;
        let Some(static_node) = &replica.static_node else { return Some(manifest) };
        let belongs = match (self.nodes.get(&static_node.agent), self.runs.get(replica).map(|run| &run.state)) {
            (Some(node), _) => node.name == static_node.node && matches_node(manifest.pod().pod_spec(), node),
            (None, state) => matches!(state, Some(RunState::Active { launch: Some(_), .. } | RunState::Completed(_))),
        };
        belongs.then_some(manifest)
    }

    fn sync(&mut self, now: Instant, replica: &Replica) {
        if !self.manifests.contains_key(&replica.kind()) {
            return;
        }
        let desired = self.desired_manifest(replica).cloned();
        let Some(run) = self.runs.get_mut(replica) else {
            if let Some(manifest) = desired {
                self.start_run(now, replica, &manifest, RESTART_BACKOFF);
            }
            return;
        };
        match (&mut run.state, desired.filter(|manifest| *manifest.uid() == run.manifest)) {
            (RunState::Active { stopping: true, .. }, _) => {}
            (RunState::Active { uid, .. }, Some(manifest)) => {
                let agent = replica.static_node.as_ref().map(|static_node| AgentId::new(&static_node.agent));
                self.core.upsert_from_manifest(now, replica.pod(&manifest, uid.clone()), agent);
            }
            (RunState::Active { uid, stopping, .. }, None) => {
                (*stopping, self.journal_changed) = (true, true);
                self.core.remove_pod(now, uid, None);
            }
            (RunState::Completed(completion), Some(manifest)) if completion.images == images(&manifest) => {}
            (RunState::BackingOff { .. }, Some(_)) if self.timers.is_set(replica) => {}
            (RunState::BackingOff { .. }, Some(manifest)) => {
                let backoff = run.backoff.clone();
                self.start_run(now, replica, &manifest, backoff);
            }
            (RunState::Completed(_) | RunState::BackingOff { .. }, _) => {
                self.runs.remove(replica);
                self.timers.cancel(replica);
                self.journal_changed = true;
                self.sync(now, replica);
            }
        }
    }

    fn start_run(&mut self, now: Instant, replica: &Replica, manifest: &PodBundle, backoff: Backoff) {
        let random = (u128::from(self.core.random()) << 64 | u128::from(self.core.random())).to_be_bytes();
        let uid = PodUid::from_bytes(uuid::Builder::from_random_bytes(random).into_uuid().into_bytes());
        self.replica_of.insert(uid.clone(), replica.clone());
        let state = RunState::Active { uid, launch: None, stopping: false, since: now };
        self.runs.insert(replica.clone(), PodRun { manifest: manifest.uid().clone(), state, backoff });
        self.sync(now, replica);
    }

    /// The journal, if it has changed since the last call. A run with no task yet is not stored.
    pub(crate) fn poll_journal(&mut self) -> Option<Journal> {
        let stored_run = |(replica, run): (&Replica, &PodRun)| {
            let state = match &run.state {
                RunState::Active { launch, stopping, .. } => {
                    StoredState::Launched(StoredLaunch::new(launch.as_ref()?, *stopping))
                }
                RunState::Completed(completion) => StoredState::Completed(completion.clone()),
                RunState::BackingOff { .. } => return None,
            };
            Some(StoredRun { replica: replica.clone(), manifest: run.manifest.clone(), state })
        };
        self.journal_changed |= self.core.take_dirty_nodes_changed();
        std::mem::take(&mut self.journal_changed).then(|| Journal {
            runs: self.runs.iter().filter_map(stored_run).collect(),
            sweeps: self.core.dirty_nodes(),
            ..self.journal.clone()
        })
    }

    pub(crate) fn view(&self) -> View {
        let mut view = self.core.view();
        view.pods.extend(self.runs.iter().filter_map(|(replica, run)| {
            let (uid, state, ended) = match &run.state {
                RunState::Active { .. } => return None,
                RunState::BackingOff { ended } => (None, PodState::BackingOff, ended),
                RunState::Completed(Completion { uid, succeeded, message, .. }) => {
                    (Some(uid.clone()), if *succeeded { PodState::Succeeded } else { PodState::Failed }, message)
                }
            };
            let (name, ended) = (replica.pod_name(), Some(ended.clone()));
            Some(PodView { name, uid, state, task: None, pending: None, ended })
        }));
        view.pods.sort_by(|a, b| a.name.cmp(&b.name));
        view
    }
}
