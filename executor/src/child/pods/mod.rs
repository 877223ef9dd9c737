//! The pods of the executor's tasks. It turns launches, and the API server's watch, into updates for the kubelet. An
//! *API pod* comes from the watch, once it is bound. Any other pod comes whole in its task, and needs no bind.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{ContainerStatus, Pod, PodStatus};
use mesolet_contract::{BadOfferPort, Envelope, ForeignTaskId, InvalidSetting, OfferedPorts, Redactor, annotations};
use mesolet_pod::{PodBundle, PodExt, PodUid, validate, validate_referenced_objects};
use mesolet_podsource::{MesosSource, Removal, Source, Update};
use mesolet_proto::v1::{TaskId, TaskInfo};
use tracing::warn;

use super::settings::CurrentSettings;
use crate::checkpoint::{Checkpoint, SavedPod};
use crate::machine::cpu_and_memory;
use crate::tasks::{Event, Task, TaskPhase, TaskPod};
use crate::volumes::{LinkError, Volumes};

/// A pod that is missing from a relist was deleted, or an etcd restore has undone its bind. Only the scheduler can tell
/// which, and it has this long to kill the task or bind the pod again.
const MISSING_POD_GRACE: Duration = Duration::from_secs(60);

pub(super) struct TaskPods {
    /// The pods of live tasks. Once a pod is bound, this is the API server's latest version of it.
    pods: BTreeMap<TaskId, (SavedPod, Redactor)>,
    /// These spans are never entered. While one exists, JSON logs add its task to each line about its pod.
    spans: BTreeMap<TaskId, tracing::Span>,
    source: MesosSource,
    checkpoint: Checkpoint,
    volumes: Volumes,
    /// The API server's pods that the kubelet has. One stays after its task, with its logs, until it is deleted.
    api_pods: BTreeMap<PodUid, PodBundle>,
    /// The API server's pods whose task has ended, and whether it ended before this child started.
    finished: BTreeMap<PodUid, bool>,
    /// The pods that the kubelet was given before their bind, so that it can make their sandboxes, with their tasks.
    awaiting_bind: BTreeMap<PodUid, TaskId>,
    /// The pods that the kubelet was told to remove, and is still stopping.
    terminating: BTreeSet<PodUid>,
    /// The running pods that the last list lacked, and when each will be stopped.
    missing: BTreeMap<PodUid, Instant>,
    /// Whether the first list of the node's pods has come from the API server.
    pub(super) has_synced: bool,
    /// Whether an earlier child ran on this checkpoint, and so may have left finished pods.
    restarted: bool,
    /// The queue for the kubelet. It holds at most a few updates for each pod.
    pub(super) updates: VecDeque<(Source, Update)>,
}

impl TaskPods {
    pub(super) fn new(
        mesos_container: String,
        volumes: Volumes,
        checkpoint: Checkpoint,
        saved: BTreeMap<TaskId, SavedPod>,
        is_started: impl Fn(&TaskId) -> bool,
        restarted: bool,
    ) -> Self {
        let (bound, from_tasks): (Vec<_>, Vec<_>) =
            saved.iter().filter(|(id, _)| is_started(id)).partition(|(_, pod)| pod.envelope.bound_by_api);
        let from_tasks: Vec<_> = from_tasks.iter().map(|(_, pod)| pod.for_kubelet()).collect();
        let bound: Vec<_> = bound.into_iter().map(|(id, _)| id.clone()).collect();
        let (source, snapshot) = MesosSource::open(mesos_container, &from_tasks);
        let mut pods = Self {
            spans: saved.iter().map(|(id, pod)| (id.clone(), span(id, pod))).collect(),
            pods: saved.into_iter().map(|(id, pod)| (id, with_redactor(pod))).collect(),
            source,
            volumes,
            api_pods: BTreeMap::new(),
            finished: checkpoint.finished().into_iter().map(|uid| (uid, true)).collect(),
            checkpoint,
            awaiting_bind: BTreeMap::new(),
            terminating: BTreeSet::new(),
            missing: BTreeMap::new(),
            has_synced: false,
            restarted,
            updates: [(Source::Mesos, snapshot)].into(),
        };
        // Bound pods go to the kubelet at once, since the API server may be unreachable.
        bound.iter().for_each(|id| pods.start(id));
        pods
    }

    /// Decodes, validates and checkpoints a launched task's pod. `bind_deadline` is `None` on a node with no API
    /// server.
    pub(super) fn accept_task(
        &mut self,
        task: &TaskInfo,
        bind_deadline: Option<Duration>,
        kubelet_settings: &mut CurrentSettings,
    ) -> Result<TaskPod, Rejection> {
        let envelope = Envelope::decode(task.data()).map_err(Rejection::NotAPod)?;
        if envelope.bound_by_api && bind_deadline.is_none() {
            return Err(Rejection::NoApiServer);
        }
        let ports = OfferedPorts::of(envelope.bundle.pod(), &task.resources)?;
        let (mut pod, redactor) =
            with_redactor(SavedPod { envelope, revision: 0, ports, volumes: Vec::new(), probed: Vec::new() });
        let Envelope { bundle, settings, bound_by_api, .. } = &pod.envelope;
        validate_task_pod(&task.task_id, bundle, *bound_by_api, &redactor)?;
        kubelet_settings.apply(settings)?;
        pod.volumes = self.volumes.link(&task.resources)?;
        // A failed write rejects the task, since a restarted child would not know the pod.
        self.checkpoint.save_pod(&task.task_id, Some(&pod))?;
        let policy = task.kill_policy.and_then(|policy| policy.grace_period).map(|grace| grace.to_duration());
        let task_pod = TaskPod {
            uid: bundle.uid().clone(),
            resources: cpu_and_memory(&task.resources),
            grace: policy.unwrap_or_else(|| bundle.pod().grace_period()),
            from_api: *bound_by_api,
            bind_deadline: bind_deadline.filter(|_| *bound_by_api),
        };
        self.spans.insert(task.task_id.clone(), span(&task.task_id, &pod));
        self.pods.insert(task.task_id.clone(), (pod, redactor));
        Ok(task_pod)
    }

    /// Updates a started task's pod in place. An older revision is ignored.
    pub(super) fn update_pod(&mut self, id: &TaskId, revision: u64, bundle: PodBundle) -> Result<(), Rejection> {
        let Some((pod, redactor)) = self.pods.get_mut(id).filter(|(pod, _)| pod.revision < revision) else {
            return Ok(());
        };
        if pod.envelope.bound_by_api {
            return Err(Rejection::OwnedByApiServer);
        }
        redactor.add_secrets(bundle.referenced_objects());
        validate_task_pod(id, &bundle, false, redactor)?;
        let revised = SavedPod { envelope: Envelope { bundle, ..pod.envelope.clone() }, revision, ..pod.clone() };
        let update = self.source.update(&revised.for_kubelet())?;
        self.checkpoint.save_pod(id, Some(&revised))?;
        *pod = revised;
        self.enqueue(Source::Mesos, update);
        Ok(())
    }

    /// Handles an update from the watch of the pods that are bound to this node.
    pub(super) fn handle_api_update(&mut self, update: Update, tasks: &BTreeMap<TaskId, Task>) -> Vec<Event> {
        let events = match update {
            Update::Upsert(bundle) => self.handle_api_upsert(bundle, tasks),
            Update::Remove(uid, removal) => Vec::from_iter(self.handle_api_removal(uid, removal, tasks)),
            Update::Snapshot(bundles) => {
                let listed: BTreeSet<_> = bundles.iter().map(|bundle| bundle.uid().clone()).collect();
                let mut events = Vec::new();
                for uid in Vec::from_iter(self.api_pods.keys().filter(|uid| !listed.contains(uid)).cloned()) {
                    if task_of_api_pod(&uid, tasks).is_some() {
                        self.missing.entry(uid).or_insert_with(|| Instant::now() + MISSING_POD_GRACE);
                    } else {
                        events.extend(self.handle_api_removal(uid, Removal::deleted_from_api_server(), tasks));
                    }
                }
                bundles.into_iter().for_each(|bundle| events.extend(self.handle_api_upsert(bundle, tasks)));
                if !std::mem::replace(&mut self.has_synced, true) {
                    let all = Update::Snapshot(self.api_pods.values().cloned().collect());
                    self.updates.push_back((Source::ApiServer, all));
                }
                events
            }
        };
        for (uid, _) in self.finished.extract_if(.., |uid, _| !self.api_pods.contains_key(uid)) {
            _ = self.checkpoint.save_finished(&uid, false).inspect_err(|error| warn!("{error}"));
        }
        events
    }

    /// How long until [`Self::stop_missing`] has something to do.
    pub(super) fn timeout(&self) -> Option<Duration> {
        self.missing.values().min().map(|time| time.saturating_duration_since(Instant::now()))
    }

    pub(super) fn stop_missing(&mut self, now: Instant, tasks: &BTreeMap<TaskId, Task>) -> Vec<Event> {
        let due = Vec::from_iter(self.missing.extract_if(.., |_, time| *time <= now).map(|(uid, _)| uid));
        let stop = |uid| self.handle_api_removal(uid, Removal::deleted_from_api_server(), tasks);
        due.into_iter().filter_map(stop).collect()
    }

    fn handle_api_upsert(&mut self, bundle: PodBundle, tasks: &BTreeMap<TaskId, Task>) -> Vec<Event> {
        self.missing.remove(bundle.uid());
        let metadata = &bundle.pod().metadata;
        // The task ID annotation is checked only until the bind, since the pod's owner may remove it later.
        let annotated_id = metadata.annotations.as_ref().and_then(|all| all.get(annotations::TASK_ID));
        let needs_no_bind = |task: &Task| task.pod().is_some_and(|task_pod| task_pod.bind_deadline.is_none());
        let is_annotated = |id: &TaskId| annotated_id.is_some_and(|annotated| annotated == id.as_str());
        let owner = task_of_api_pod(bundle.uid(), tasks).filter(|(id, task)| needs_no_bind(task) || is_annotated(id));
        let Some(((id, task), (pod, _))) = owner.and_then(|owner| Some((owner, self.pods.get_mut(owner.0)?))) else {
            let phase = bundle.pod().status.as_ref().and_then(|status| status.phase.as_deref());
            let has_ended = matches!(phase, Some("Succeeded" | "Failed"));
            // No task here runs this pod, so the kubelet gets it only to keep its logs.
            if !has_ended && self.finished.get(bundle.uid()) == Some(&true) {
                self.send_api_pod(&as_failed(&bundle));
            } else if (self.awaits_first_list_after_restart() && has_ended) || self.has_api_pod(bundle.uid()) {
                self.send_api_pod(&bundle);
            }
            return Vec::new();
        };
        let deletion = metadata.deletion_timestamp.as_ref().map(|_| {
            // Even a forced deletion sends the stop signal first.
            let seconds = metadata.deletion_grace_period_seconds;
            let grace = seconds.map(|seconds| Duration::from_secs(seconds.max(1).unsigned_abs()));
            Event::PodDeleted(id.clone(), Removal { grace, reason: "its pod is being deleted".to_owned() })
        });
        let has_new_spec = pod.envelope.bundle.pod().metadata.generation != metadata.generation;
        pod.envelope.bundle = bundle;
        _ = self.checkpoint.save_pod(id, Some(pod)).inspect_err(|error| warn!("{error}"));
        let kubelet_pod = pod.for_kubelet();
        if matches!(task.phase, TaskPhase::Queued(_)) {
            return [Event::Bound(id.clone())].into_iter().chain(deletion).collect();
        }
        if !self.terminating.contains(kubelet_pod.uid()) {
            self.send_api_pod(&kubelet_pod);
        }
        has_new_spec.then(|| Event::Requests(id.clone(), None)).into_iter().chain(deletion).collect()
    }

    fn handle_api_removal(&mut self, uid: PodUid, removal: Removal, tasks: &BTreeMap<TaskId, Task>) -> Option<Event> {
        if let Some((id, _)) = task_of_api_pod(&uid, tasks) {
            let stop = Event::PodDeleted(id.clone(), removal.clone());
            // A task that already has its terminal status ignores the stop, so the pod is also removed directly.
            if self.api_pods.contains_key(&uid) {
                self.remove(uid, removal);
            }
            return Some(stop);
        }
        if self.api_pods.remove(&uid).is_some() {
            self.enqueue(Source::ApiServer, Update::Remove(uid, removal));
        }
        None
    }

    fn send_api_pod(&mut self, bundle: &PodBundle) {
        let bundle = self.source.with_container_uuid(bundle);
        self.awaiting_bind.remove(bundle.uid());
        self.api_pods.insert(bundle.uid().clone(), bundle.clone());
        self.enqueue(Source::ApiServer, Update::Upsert(bundle));
    }

    /// Lets the kubelet make the sandbox before the bind; it recognises such a pod by its empty `nodeName`. The pod is
    /// validated first, because it has not yet come from the API server.
    pub(super) fn prepare_sandbox(&mut self, id: &TaskId) {
        let Some((pod, _)) = self.pods.get(id).filter(|_| self.has_synced) else { return };
        let (bundle, uid) = (pod.for_kubelet(), pod.envelope.bundle.uid().clone());
        if bundle.pod().pod_spec().node_name.is_none() && !self.has_api_pod(&uid) && validate(bundle.pod()).is_ok() {
            self.awaiting_bind.insert(uid, id.clone());
            self.enqueue(Source::ApiServer, Update::Upsert(self.source.with_container_uuid(&bundle)));
        }
    }

    pub(super) fn start(&mut self, id: &TaskId) {
        let Some((pod, _)) = self.pods.get(id) else { return };
        let kubelet_pod = pod.for_kubelet();
        if pod.envelope.bound_by_api {
            self.send_api_pod(&kubelet_pod);
        } else {
            let update = self.source.add(&kubelet_pod);
            self.enqueue(Source::Mesos, update);
        }
    }

    pub(super) fn remove(&mut self, uid: PodUid, removal: Removal) {
        if self.api_pods.remove(&uid).is_some() || self.terminating.contains(&uid) {
            self.terminating.insert(uid.clone());
            self.enqueue(Source::ApiServer, Update::Remove(uid, removal));
        } else {
            let update = self.source.remove(uid, removal);
            self.enqueue(Source::Mesos, update);
        }
    }

    /// A new version of a pod replaces the queued one, so that the queue stays bounded while the runtime is down.
    fn enqueue(&mut self, source: Source, update: Update) {
        if let Update::Upsert(new) = &update {
            let last = self.updates.iter_mut().rev().map(|(_, queued)| queued).find(|queued| match queued {
                Update::Upsert(old) => old.uid() == new.uid(),
                Update::Remove(uid, _) => uid == new.uid(),
                Update::Snapshot(_) => true,
            });
            if let Some(last @ Update::Upsert(_)) = last {
                *last = update;
                return;
            }
        }
        self.updates.push_back((source, update));
    }

    /// Forgets an ended task's pod, and removes its checkpoint and volume links. A bound pod stays with the kubelet.
    pub(super) fn forget(&mut self, id: &TaskId) {
        self.spans.remove(id);
        for (uid, _) in Vec::from_iter(self.awaiting_bind.extract_if(.., |_, task| task == id)) {
            let removal = Removal { grace: Some(Duration::ZERO), reason: "it was not bound".to_owned() };
            self.enqueue(Source::ApiServer, Update::Remove(uid, removal));
        }
        if let Some((pod, _)) = self.pods.remove(id) {
            let uid = pod.envelope.bundle.uid();
            self.terminating.remove(uid);
            if self.api_pods.contains_key(uid) {
                self.finished.insert(uid.clone(), false);
                _ = self.checkpoint.save_finished(uid, true).inspect_err(|error| warn!("{error}"));
            }
            self.volumes.unlink(&pod.volumes);
        }
        if let Err(error) = self.checkpoint.save_pod(id, None) {
            warn!(task = %id, "cannot remove the pod's checkpoint: {error}");
        }
    }

    /// Saves the results of probes, so that a restart of the child does not make the pod unready.
    pub(super) fn save_probe_results(&mut self, id: &TaskId, status: &PodStatus) {
        let Some((pod, _)) = self.pods.get_mut(id).filter(|(pod, _)| !pod.envelope.bound_by_api) else { return };
        let has_probe = |name: &str| {
            let mut containers = pod.envelope.bundle.pod().all_containers();
            containers.any(|it| it.name == name && (it.readiness_probe.is_some() || it.startup_probe.is_some()))
        };
        let statuses = status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
        let probed = statuses.filter(|it| it.started == Some(true) && has_probe(&it.name)).map(|it| ContainerStatus {
            container_id: it.container_id.clone(),
            started: it.started,
            ready: it.ready,
            ..ContainerStatus::default()
        });
        let probed = Vec::from_iter(probed);
        if pod.probed != probed {
            pod.probed = probed;
            _ = self.checkpoint.save_pod(id, Some(pod)).inspect_err(|error| warn!("{error}"));
        }
    }

    /// Also true until a restarted child's first list, since only that brings its finished pods back.
    pub(super) fn may_have_api_pods(&self) -> bool {
        !self.api_pods.is_empty() || self.awaits_first_list_after_restart()
    }

    fn awaits_first_list_after_restart(&self) -> bool {
        self.restarted && !self.has_synced
    }

    pub(super) fn has_api_pod(&self, uid: &PodUid) -> bool {
        self.api_pods.contains_key(uid)
    }

    /// Whether `reported` has the generation of the last version of the task's pod that the API server has sent.
    pub(super) fn is_latest_spec(&self, id: &TaskId, reported: &Pod) -> bool {
        let latest = self.pods.get(id).filter(|(pod, _)| pod.envelope.bound_by_api);
        latest.is_some_and(|(pod, _)| pod.envelope.bundle.pod().metadata.generation == reported.metadata.generation)
    }

    pub(super) fn wants_output(&self, id: &TaskId) -> bool {
        self.pods.get(id).is_some_and(|(pod, _)| pod.envelope.output_to_sandbox)
    }

    pub(super) fn redactor(&self, id: &TaskId) -> Option<&Redactor> {
        self.pods.get(id).map(|(_, redactor)| redactor)
    }
}

/// Sets the phase `Failed` on a pod whose task has ended, but whose terminal phase the API server has not stored. A new
/// kubelet then keeps its logs, starts nothing, and leaves the real phase to the scheduler.
fn as_failed(bundle: &PodBundle) -> PodBundle {
    let mut pod = Pod::clone(bundle.pod());
    pod.status.get_or_insert_default().phase = Some("Failed".to_owned());
    PodBundle::new(bundle.uid().clone(), pod, <_>::default())
}

/// The live task of one of the API server's pods.
fn task_of_api_pod<'t>(uid: &PodUid, tasks: &'t BTreeMap<TaskId, Task>) -> Option<(&'t TaskId, &'t Task)> {
    tasks.iter().find(|(_, task)| task.pod().is_some_and(|task_pod| task_pod.from_api && task_pod.uid == *uid))
}

fn span(id: &TaskId, pod: &SavedPod) -> tracing::Span {
    tracing::error_span!(parent: None, "task", pod = %pod.envelope.bundle.pod().full_name(), task = %id)
}

fn with_redactor(pod: SavedPod) -> (SavedPod, Redactor) {
    let mut redactor = if pod.envelope.bound_by_api { Redactor::secrets_unknown() } else { Redactor::default() };
    redactor.add_secrets(pod.envelope.bundle.referenced_objects());
    (pod, redactor)
}

/// Why a task, or an update to its pod, is rejected. The text goes through Mesos, so it must quote no Secret.
#[derive(Debug, thiserror::Error)]
pub(super) enum Rejection {
    #[error("the task is not a pod: {0}")]
    NotAPod(mesolet_contract::Error),
    #[error("the pod comes from an API server, and this executor was started with no --api-server")]
    NoApiServer,
    #[error("the pod changes only through its API server")]
    OwnedByApiServer,
    #[error(transparent)]
    ForeignId(#[from] ForeignTaskId),
    #[error("the task's ID names the pod {named}, but it carries the pod {carried}")]
    WrongPod { named: PodUid, carried: PodUid },
    #[error("{redacted}")]
    InvalidPod { redacted: String },
    #[error(transparent)]
    NeedsNewTask(#[from] mesolet_podsource::RefusedUpdate),
    #[error(transparent)]
    Port(#[from] BadOfferPort),
    #[error(transparent)]
    Setting(#[from] InvalidSetting),
    #[error(transparent)]
    Volume(#[from] LinkError),
    #[error(transparent)]
    Checkpoint(#[from] io::Error),
}

/// The kubelet makes paths of a pod's names, so the pod is validated again here, whoever sent it. An API server's pod
/// needs no validation, because the kubelet runs the API server's copy and not the task's.
fn validate_task_pod(id: &TaskId, bundle: &PodBundle, from_api: bool, redactor: &Redactor) -> Result<(), Rejection> {
    let id = id.as_str().parse::<mesolet_contract::TaskId>()?;
    if id.uid() != bundle.uid() {
        return Err(Rejection::WrongPod { named: id.uid().clone(), carried: bundle.uid().clone() });
    }
    if from_api {
        return Ok(());
    }
    validate(bundle.pod()).and_then(|()| validate_referenced_objects(bundle.referenced_objects())).map_err(|problems| {
        Rejection::InvalidPod { redacted: redactor.redact(&format!("the pod is not valid: {problems}")) }
    })
}
