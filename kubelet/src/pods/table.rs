//! The state of every pod on the node, as a pure state machine. A *task* here is a Tokio task, not a Mesos one.
//!
//! The `handle_*` methods record what has happened, and [`PodTable::poll_actions`] returns what to do about it. At most
//! one task runs for a UID at a time: either a worker or a removal.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use mesolet_daemon::crash;
use mesolet_pod::admission::is_preempted;
use mesolet_pod::{NamespacedName, PodBundle, PodExt, PodUid};
use mesolet_podsource::{Removal, Source};

use super::resize::{self, RequestedResize};
use crate::admission::{Admission, Admitter, OtherPods};
use crate::cleanup::{FoundPod, FoundPods};
use crate::eviction::Eviction;
use crate::resize::{PodResources, ResizePending, Room, requests_of};
use crate::sync::WatchExt;
use crate::worker::{EarlySandbox, Message};
use crate::{Capacity, Crashes, Grants, PodReport, Stage, api_pod};

#[derive(Debug)]
pub(super) enum Action {
    /// Start the sandbox of a pod that is about to be bound to this node.
    StartEarlySandbox(PodBundle),
    /// The worker takes over the pod's early sandbox, if there is one. With `recover`, it first reads what an earlier
    /// kubelet process left. With a `quarantine` message, it only removes the pod, which has crashed the kubelet.
    StartWorker { source: Source, bundle: PodBundle, recover: bool, quarantine: Option<String> },
    /// Send a message to the pod's worker.
    Send(PodUid, Message),
    /// Remove a pod that has no worker, after cancelling its early sandbox.
    RemovePod { uid: PodUid, max_grace: Duration },
    /// Set the limits of the pods' root cgroup and QoS cgroups, given these admitted pods.
    SetSharedLimits(Vec<Arc<Pod>>),
    /// Record an event about a field of the pod that has no effect.
    WarnOfIgnoredField { uid: PodUid, name: NamespacedName, message: String },
}

#[derive(Debug)]
enum State {
    /// The pod is on the node, but no source has named it. It is adopted if a source does, and otherwise removed once
    /// every source has sent its pods.
    Orphaned(FoundPod),
    /// The pod is about to be bound to this node, and its sandbox was started early. It becomes active when it is
    /// bound, and is removed if it never is.
    AwaitingBind(Arc<Pod>),
    /// The pod has a worker, until its source has removed it and it is gone from the node.
    Active(ActivePod),
    /// The pod has no worker, and a task is removing it.
    Removing { is_running: bool, on_exit: OnExit },
    /// The pod is gone from the node, but its API server still lists it. Updates are ignored until it is removed there.
    Deleted,
}

#[derive(Debug)]
struct ActivePod {
    source: Source,
    /// The pod with its allocated resources.
    bundle: PodBundle,
    resize: Option<RequestedResize>,
    /// The cause that the worker got with `bundle`. `None` also if it has yet to get that version.
    resize_pending: Option<ResizePending>,
    /// The pod had containers before this kubelet started.
    adopted: bool,
    resources: ResourceState,
    is_stopping: bool,
    /// Set once the pod is being removed: the shortest grace period that was asked for.
    removal_grace: Option<Duration>,
    on_exit: OnExit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ResourceState {
    /// The pod waits for admission. Lower positions go first.
    Queued { position: i64 },
    /// The pod was admitted.
    Held,
    /// The pod was never admitted, or has released its resources.
    NotHeld,
}

/// What becomes of a UID when its worker or removal exits.
#[derive(Debug)]
enum OnExit {
    /// It leaves the table.
    Forget,
    /// It stays as [`State::Deleted`].
    Deleted,
    /// The source named the UID again while it was being removed. Even if the source has since removed it again, the
    /// pod gets a worker, because the source waits for the reports of its end.
    Recreate { source: Source, bundle: PodBundle, removal: Option<Removal> },
}

pub(super) struct PodTable {
    pods: BTreeMap<PodUid, State>,
    admitter: Admitter,
    crashes: Arc<Crashes>,
    /// Every source has sent its full list of pods.
    sources_ready: bool,
    /// Set once the kubelet is shutting down: the longest grace period that any pod gets.
    shutdown_grace: Option<Duration>,
    workers_started: i64,
    resizes_requested: i64,
    grants: Grants,
    /// What an earlier kubelet process allocated to each orphan.
    allocations: BTreeMap<PodUid, PodResources>,
    actions: Vec<Action>,
}

impl PodTable {
    pub(super) fn new(found: FoundPods, admitter: Admitter, crashes: Arc<Crashes>) -> Self {
        let pods = found.into_iter().map(|(uid, pod)| (uid, State::Orphaned(pod))).collect();
        let (sources_ready, shutdown_grace) = (false, None);
        Self {
            pods,
            admitter,
            crashes,
            sources_ready,
            shutdown_grace,
            workers_started: 0,
            resizes_requested: 0,
            grants: Grants::new(),
            allocations: BTreeMap::new(),
            actions: Vec::new(),
        }
    }

    pub(super) fn restore_allocations(&mut self, allocations: BTreeMap<PodUid, PodResources>) {
        self.allocations = allocations;
    }

    pub(super) fn handle_grants(&mut self, grants: &Grants) {
        if self.grants != *grants {
            self.grants.clone_from(grants);
        }
    }

    /// A source has sent a new pod, or a new version of one.
    pub(super) fn handle_upsert(&mut self, source: Source, bundle: PodBundle) {
        match source {
            Source::ApiServer if bundle.pod().pod_spec().node_name.is_none() => self.start_early_sandbox(bundle),
            Source::ApiServer => {
                self.upsert_from_api_server(bundle.clone());
                if is_preempted(bundle.pod()) && !api_pod::is_terminal(bundle.pod()) {
                    self.preempt(bundle.uid());
                }
            }
            _ => self.upsert(source, bundle),
        }
    }

    /// The pod's source no longer has it.
    pub(super) fn handle_removal(&mut self, uid: &PodUid, removal: Removal) {
        match self.pods.get_mut(uid) {
            Some(State::AwaitingBind(_)) => self.start_removal(uid.clone(), false, OnExit::Forget),
            Some(State::Deleted) => _ = self.pods.remove(uid),
            Some(State::Active(ActivePod { on_exit, .. }) | State::Removing { on_exit, .. }) => match on_exit {
                OnExit::Recreate { removal: pending, .. } => *pending = Some(removal.clone()),
                OnExit::Forget | OnExit::Deleted => *on_exit = OnExit::Forget,
            },
            Some(State::Orphaned(_)) | None => {}
        }
        self.stop_worker(uid, removal);
    }

    pub(super) fn handle_sources_ready(&mut self) {
        self.sources_ready = true;
    }

    /// Returns whether the pod has just released its resources, or its place in the queue.
    pub(super) fn handle_report(&mut self, report: &PodReport) -> bool {
        let Some(State::Active(active)) = self.pods.get_mut(&report.uid) else { return false };
        // The last report of a removed pod may arrive after its UID has a new worker.
        if report.removal.is_some() && active.removal_grace.is_none() {
            return false;
        }
        active.is_stopping |= report.stage > Stage::Running;
        // A pod that ends while it is queued must never be admitted, since no later report would release it.
        let is_released = report.stage >= Stage::Released && active.resources != ResourceState::NotHeld;
        if is_released {
            active.resources = ResourceState::NotHeld;
        }
        is_released
    }

    /// `found` is a fresh list of the pods on the node.
    pub(super) fn handle_listing(&mut self, found: FoundPods) {
        self.pods.retain(|_, state| !matches!(state, State::Orphaned(_)));
        for (uid, pod) in found {
            match self.pods.get(&uid) {
                None => _ = self.pods.insert(uid, State::Orphaned(pod)),
                Some(State::Deleted) => self.start_removal(uid, !pod.running.is_empty(), OnExit::Deleted),
                Some(_) => {}
            }
        }
    }

    /// The pod's worker or removal has finished, so the pod is gone from the node.
    pub(super) fn handle_task_exit(&mut self, uid: &PodUid) {
        let state = self.pods.remove(uid);
        let Some(State::Active(ActivePod { on_exit, .. }) | State::Removing { on_exit, .. }) = state else {
            return;
        };
        match on_exit {
            OnExit::Forget => {}
            OnExit::Deleted => _ = self.pods.insert(uid.clone(), State::Deleted),
            OnExit::Recreate { source, bundle, removal } => {
                self.handle_upsert(source, bundle);
                if let Some(removal) = removal {
                    self.handle_removal(uid, removal);
                }
            }
        }
    }

    /// Removes every pod, and accepts no new one. It may be called again with less grace.
    pub(super) fn handle_shutdown(&mut self, max_grace: Duration) {
        self.shutdown_grace = Some(max_grace);
        for uid in Vec::from_iter(self.pods.keys().cloned()) {
            let own_grace = self.active(&uid).map(|it| it.removal_grace.unwrap_or(it.bundle.pod().grace_period()));
            let grace = own_grace.map(|grace| grace.min(max_grace));
            self.handle_removal(&uid, Removal { grace, reason: "the kubelet is shutting down".to_owned() });
        }
    }

    /// The actions to perform, in order. Call it after the `handle_*` methods.
    pub(super) fn poll_actions(&mut self) -> Vec<Action> {
        self.remove_orphans();
        let mut results = self.admit_queued();
        results.extend(self.admit_resizes());
        // The shared limits must include a new pod before its worker learns that it may start.
        self.actions.push(Action::SetSharedLimits(self.resource_holders().map(|it| it.bundle.pod().clone()).collect()));
        self.actions.extend(results);
        std::mem::take(&mut self.actions)
    }

    /// Whether every source has sent its pods, and the pods that none of them named are gone.
    pub(super) fn orphans_are_removed(&self) -> bool {
        self.sources_ready && !self.pods.values().any(|it| matches!(it, State::Orphaned(_) | State::Removing { .. }))
    }

    pub(super) fn is_shut_down(&self) -> bool {
        self.shutdown_grace.is_some() && self.pods.values().all(|state| matches!(state, State::Deleted))
    }

    /// Starts the sandbox of a pod that is not bound yet, but only if the pod would be admitted now.
    fn start_early_sandbox(&mut self, bundle: PodBundle) {
        let uid = bundle.uid();
        if self.sources_ready
            && self.shutdown_grace.is_none()
            && !self.pods.contains_key(uid)
            && self.crashes.count(uid) == 0
            && EarlySandbox::is_allowed_for(bundle.pod())
            && self
                .decide_admission(&bundle, Source::ApiServer, false)
                .is_some_and(|it| matches!(it, Admission::Decided { result: Ok(()), .. }))
        {
            self.pods.insert(uid.clone(), State::AwaitingBind(bundle.pod().clone()));
            self.actions.push(Action::StartEarlySandbox(bundle));
        }
    }

    /// A version from an API server can also ask for a resize, or mark the pod for deletion.
    fn upsert_from_api_server(&mut self, bundle: PodBundle) {
        let (uid, deletion) = (bundle.uid().clone(), api_pod::deletion(bundle.pod()));
        if let Some(State::Deleted | State::Removing { on_exit: OnExit::Deleted, .. }) = self.pods.get(&uid) {
            return;
        }
        let allocated = match self.pods.get(&uid) {
            Some(State::Active(active))
                if active.adopted || !matches!(active.resources, ResourceState::Queued { .. }) =>
            {
                Some(PodResources::of(active.bundle.pod()))
            }
            Some(State::Orphaned(_)) => {
                Some(self.allocations.remove(&uid).unwrap_or_else(|| PodResources::of_status(bundle.pod())))
            }
            _ => None,
        };
        let reverted = allocated.and_then(|allocated| allocated.revert(&bundle));
        if reverted.is_none() || self.active(&uid).is_none() {
            self.upsert(Source::ApiServer, reverted.clone().unwrap_or_else(|| bundle.clone()));
        }
        let Some(State::Active(active)) = self.pods.get_mut(&uid) else { return };
        let earlier = active.resize.take();
        active.resize_pending = None;
        // `admit_resizes` sends this version to the worker, together with its decision.
        if let Some(reverted) = reverted {
            self.resizes_requested += 1;
            let position = earlier.map_or(self.resizes_requested, |earlier| earlier.position);
            (active.bundle, active.resize) = (reverted, Some(RequestedResize { desired: bundle, position }));
        }
        if let Some(removal) = deletion {
            active.on_exit = OnExit::Deleted;
            self.stop_worker(&uid, removal);
        }
    }

    fn upsert(&mut self, source: Source, bundle: PodBundle) {
        let uid = bundle.uid().clone();
        match self.pods.get_mut(&uid) {
            // An API server never reuses a UID, so its update is for this pod even if the pod is being removed.
            Some(State::Active(active)) if active.removal_grace.is_none() || source == Source::ApiServer => {
                active.bundle = bundle.clone();
                self.actions.push(Action::Send(uid, Message::Update(bundle)));
            }
            _ if self.shutdown_grace.is_some() => {}
            Some(State::Active(ActivePod { on_exit, .. }) | State::Removing { on_exit, .. }) => {
                *on_exit = OnExit::Recreate { source, bundle, removal: None };
            }
            Some(State::AwaitingBind(unbound)) if !EarlySandbox::can_serve(unbound, bundle.pod()) => {
                self.start_removal(uid, false, OnExit::Recreate { source, bundle, removal: None });
            }
            Some(State::Orphaned(_) | State::AwaitingBind(_) | State::Deleted) | None => {
                self.start_worker(source, bundle)
            }
        }
    }

    fn start_worker(&mut self, source: Source, bundle: PodBundle) {
        let uid = bundle.uid().clone();
        let recover = matches!(self.pods.get(&uid), Some(State::Orphaned(_)));
        let adopted = matches!(self.pods.get(&uid), Some(State::Orphaned(found)) if found.name.is_some());
        self.workers_started += 1;
        // Pods that already run are admitted first, since they already use their resources.
        let position = if adopted { -self.workers_started } else { self.workers_started };
        let quarantine = self.crashes.quarantine_reason(&uid);
        let resources = if quarantine.is_some() { ResourceState::NotHeld } else { ResourceState::Queued { position } };
        self.actions.push(Action::StartWorker { source, bundle: bundle.clone(), recover, quarantine });
        let on_exit = OnExit::Forget;
        let active = ActivePod {
            source,
            bundle,
            resize: None,
            resize_pending: None,
            adopted,
            resources,
            is_stopping: false,
            removal_grace: None,
            on_exit,
        };
        self.pods.insert(uid, State::Active(active));
    }

    /// Tells the pod's worker, if it has one, to remove it. A repeated removal can only shorten the grace period.
    fn stop_worker(&mut self, uid: &PodUid, removal: Removal) {
        let Some(State::Active(active)) = self.pods.get_mut(uid) else { return };
        if active.removal_grace.is_none() {
            tracing::info!(pod = %active.bundle.pod().full_name(), "removing the pod: {}", removal.reason);
        }
        let grace = removal.grace.unwrap_or(active.bundle.pod().grace_period());
        let grace = Some(active.removal_grace.map_or(grace, |earlier| earlier.min(grace)));
        (active.removal_grace, active.is_stopping) = (grace, true);
        self.actions.push(Action::Send(uid.clone(), Message::Remove(Removal { grace, ..removal })));
    }

    fn start_removal(&mut self, uid: PodUid, is_running: bool, on_exit: OnExit) {
        self.pods.insert(uid.clone(), State::Removing { is_running, on_exit });
        self.actions.push(Action::RemovePod { uid, max_grace: self.shutdown_grace.unwrap_or(Duration::MAX) });
    }

    /// Until every source has sent its pods, an orphan is removed only if a new pod has taken its name.
    fn remove_orphans(&mut self) {
        let remove_all = self.sources_ready || self.shutdown_grace.is_some();
        let mut unwanted = Vec::new();
        for (uid, state) in &self.pods {
            if let State::Orphaned(orphan) = state
                && (remove_all || self.active_pods().any(|it| Some(it.bundle.pod().full_name()) == orphan.name))
            {
                unwanted.push((uid.clone(), !orphan.running.is_empty()));
            }
        }
        for (uid, is_running) in unwanted {
            self.start_removal(uid, is_running, OnExit::Forget);
        }
    }

    /// Decides on each queued pod that need not wait, and returns the actions that tell their workers.
    fn admit_queued(&mut self) -> Vec<Action> {
        let mut queue = BTreeMap::new();
        for active in self.active_pods().filter(|active| active.removal_grace.is_none()) {
            if let ResourceState::Queued { position } = active.resources {
                queue.insert(position, (active.bundle.clone(), active.source, active.adopted));
            }
        }
        let (mut results, mut waiting_names) = (Vec::new(), BTreeSet::new());
        for (bundle, source, adopted) in queue.into_values() {
            let (uid, name) = (bundle.uid(), bundle.pod().full_name());
            // Pods with the same name are admitted in their order of arrival.
            let decision =
                if waiting_names.contains(&name) { None } else { self.decide_admission(&bundle, source, adopted) };
            if let Some(Admission::Preempt(victims)) = &decision {
                victims.iter().for_each(|victim| self.preempt(victim));
            }
            let Some(Admission::Decided { result, ignored_fields }) = decision else {
                waiting_names.insert(name);
                continue;
            };
            // The pod was resized between its placement and its admission.
            if let Some(cause) = self.check_grant(&bundle).err().filter(|_| result.is_ok() && !adopted) {
                results.extend(self.defer_resize(uid, cause));
                continue;
            }
            if let Some(State::Active(active)) = self.pods.get_mut(uid) {
                if active.resize.is_none() && active.resize_pending.take().is_some() {
                    results.push(Action::Send(uid.clone(), Message::Update(bundle.clone())));
                }
                active.resources = if result.is_ok() { ResourceState::Held } else { ResourceState::NotHeld };
            }
            for message in ignored_fields {
                self.actions.push(Action::WarnOfIgnoredField { uid: uid.clone(), name: name.clone(), message });
            }
            results.push(Action::Send(uid.clone(), Message::Admission(result)));
        }
        results
    }

    fn check_grant(&self, bundle: &PodBundle) -> Result<(), ResizePending> {
        let (requests, grant) = (requests_of(bundle.pod()), self.grants.get(bundle.uid()).copied());
        Room { allocatable: requests, used: Capacity::default(), grant }.check(Capacity::default(), requests)
    }

    /// Decides on each requested resize, and returns the actions that tell the workers.
    fn admit_resizes(&mut self) -> Vec<Action> {
        let mut results = Vec::new();
        for (uid, state) in &mut self.pods {
            // A pod that is ending keeps its size.
            if let State::Active(active) = state
                && (active.is_stopping || active.resources == ResourceState::NotHeld)
                && active.resize.take().is_some()
            {
                active.resize_pending = None;
                results.push(Action::Send(uid.clone(), Message::Update(active.bundle.clone())));
            }
        }
        let requests = self.active_pods().filter_map(|it| Some((it.resize.as_ref()?, requests_of(it.bundle.pod()))));
        let requests = Vec::from_iter(requests);
        if requests.is_empty() {
            return results;
        }
        let used = self.resource_holders().map(|it| requests_of(it.bundle.pod())).sum();
        let decisions = resize::decide(requests, used, self.admitter.machine.current().allocatable, &self.grants);
        for (desired, decision) in decisions {
            let uid = desired.uid().clone();
            if let Err(cause) = decision {
                results.extend(self.defer_resize(&uid, cause));
            } else if let Some(State::Active(active)) = self.pods.get_mut(&uid) {
                (active.bundle, active.resize, active.resize_pending) = (desired.clone(), None, None);
                results.push(Action::Send(uid, Message::Update(desired)));
            }
        }
        results
    }

    /// Returns the action that tells the worker, unless it knows.
    fn defer_resize(&mut self, uid: &PodUid, cause: ResizePending) -> Option<Action> {
        let Some(State::Active(active)) = self.pods.get_mut(uid) else { return None };
        (active.resize_pending.replace(cause.clone()).as_ref() != Some(&cause))
            .then(|| Action::Send(uid.clone(), Message::UpdateWithoutResize(active.bundle.clone(), cause)))
    }

    /// Fails a pod to make room for a critical one.
    fn preempt(&mut self, uid: &PodUid) {
        if let Some(State::Active(active)) = self.pods.get_mut(uid)
            && !std::mem::replace(&mut active.is_stopping, true)
        {
            self.actions.push(Action::Send(uid.clone(), Message::Evict(Eviction::preemption(&active.bundle))));
        }
    }

    fn decide_admission(&self, bundle: &PodBundle, source: Source, adopted: bool) -> Option<Admission> {
        let has_running_orphans = self.pods.values().any(|it| matches!(it, State::Removing { is_running: true, .. }));
        let has_unnamed_pods = self.pods.values().any(|it| matches!(it, State::Orphaned(_)));
        let mut others = OtherPods { has_running_orphans, has_unnamed_pods, ..OtherPods::default() };
        for holder in self.resource_holders() {
            let list = if holder.is_stopping { &mut others.stopping } else { &mut others.running };
            list.push((holder.bundle.uid(), holder.bundle.pod()));
        }
        crash::sync_scope(bundle.uid().as_str(), || self.admitter.decide(bundle.pod(), source, adopted, &others))
    }

    fn active(&self, uid: &PodUid) -> Option<&ActivePod> {
        if let State::Active(active) = self.pods.get(uid)? { Some(active) } else { None }
    }

    fn active_pods(&self) -> impl Iterator<Item = &ActivePod> {
        self.pods.values().filter_map(|state| if let State::Active(active) = state { Some(active) } else { None })
    }

    /// The pods that hold resources.
    fn resource_holders(&self) -> impl Iterator<Item = &ActivePod> {
        self.active_pods().filter(|active| active.resources == ResourceState::Held)
    }
}
