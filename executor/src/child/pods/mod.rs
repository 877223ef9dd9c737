//! The pods of tasks: from what the scheduler sends and the API server says to what the kubelet is told.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{ContainerStatus, Pod, PodStatus};
use mesolet_contract::{Envelope, OfferedPorts, Redactor, annotations};
use mesolet_pod::{Bundle, PodExt, PodUid, validate, validate_companions};
use mesolet_podsource::{MesosSource, Removal, Source, Update};
use mesolet_proto::v1::{TaskId, TaskInfo};
use tracing::warn;

use super::settings::Configuration;
use crate::cadvisor::amounts;
use crate::checkpoint::{Checkpoint, SavedPod};
use crate::tasks::{Claim, Event, Life, Task};
use crate::volumes::Volumes;

/// A pod that a new list lacks was deleted, or a restore of etcd has undone its bind. Only the scheduler can tell, and it
/// has this long to kill the task or bind the pod again.
const KEPT_WHILE_UNLISTED: Duration = Duration::from_secs(60);

pub(super) struct Pods {
    /// Of live tasks. For a task that is bound, the pod is the API server's latest version.
    pods: BTreeMap<TaskId, (SavedPod, Redactor)>,
    /// Never entered. While one is open, JSON logs add its task to each line about its pod.
    spans: BTreeMap<TaskId, tracing::Span>,
    source: MesosSource,
    volumes: Volumes,
    /// The API server's pods that the kubelet has. One stays after its task, with its logs, until it is deleted.
    followed: BTreeMap<PodUid, Bundle>,
    /// Those whose task has ended, and whether that was under an earlier child.
    finished: BTreeMap<PodUid, bool>,
    /// Those that it has been told to expect, and the task of each.
    expected: BTreeMap<PodUid, TaskId>,
    /// Those that it has been told to remove, and is still stopping.
    dismissed: BTreeSet<PodUid>,
    /// Those that run though the last list lacked them, and when each is stopped.
    missing: BTreeMap<PodUid, Instant>,
    /// `None` once the API server has listed the node's pods. Before that, whether an earlier child ran some.
    unlisted: Option<bool>,
    /// Waiting for the kubelet: a few for each pod.
    pub(super) updates: VecDeque<(Source, Update)>,
}

impl Pods {
    pub(super) fn new(
        container: String,
        volumes: Volumes,
        saved: BTreeMap<TaskId, SavedPod>,
        started: impl Fn(&TaskId) -> bool,
        restarted: bool,
    ) -> Self {
        let (bound, own): (Vec<_>, Vec<_>) =
            saved.iter().filter(|(id, _)| started(id)).partition(|(_, pod)| pod.envelope.bound_by_api);
        let own: Vec<_> = own.iter().map(|(_, pod)| pod.running()).collect();
        let bound: Vec<_> = bound.into_iter().map(|(id, _)| id.clone()).collect();
        let (source, snapshot) = MesosSource::open(container, &own);
        let mut pods = Self {
            spans: saved.iter().map(|(id, pod)| (id.clone(), span(id, pod))).collect(),
            pods: saved.into_iter().map(|(id, pod)| (id, with_redactor(pod))).collect(),
            source,
            volumes,
            followed: BTreeMap::new(),
            finished: BTreeMap::new(),
            expected: BTreeMap::new(),
            dismissed: BTreeSet::new(),
            missing: BTreeMap::new(),
            unlisted: Some(restarted),
            updates: [(Source::Mesos, snapshot)].into(),
        };
        // They are tended at once, though the API server may be away.
        bound.iter().for_each(|id| pods.start(id));
        pods
    }

    pub(super) fn recover_finished(&mut self, checkpoint: &Checkpoint) {
        self.finished = checkpoint.finished().into_iter().map(|uid| (uid, true)).collect();
    }

    /// The error is the failed task's message. `bind_by` is `None` on a node with no API server.
    pub(super) fn receive(
        &mut self,
        task: &TaskInfo,
        bind_by: Option<Duration>,
        configuration: &mut Configuration,
        checkpoint: &Checkpoint,
    ) -> Result<Claim, String> {
        let envelope = Envelope::decode(task.data()).map_err(|error| format!("the task is not a pod: {error}"))?;
        if envelope.bound_by_api && bind_by.is_none() {
            return Err("the pod comes from an API server, and this executor was started with no --api-server".into());
        }
        let ports = OfferedPorts::of(envelope.bundle.pod(), &task.resources).map_err(|error| error.to_string())?;
        let (mut pod, redactor) =
            with_redactor(SavedPod { envelope, revision: 0, ports, volumes: Vec::new(), probed: Vec::new() });
        let Envelope { bundle, settings, bound_by_api, .. } = &pod.envelope;
        check(&task.task_id, bundle, *bound_by_api).map_err(|refusal| redactor.clean(&refusal))?;
        configuration.adopt(settings).map_err(|error| error.to_string())?;
        pod.volumes = self.volumes.link(&task.resources)?;
        // A pod that a restarted child would not know must not start.
        checkpoint.save_pod(&task.task_id, Some(&pod)).map_err(|error| error.to_string())?;
        let policy = task.kill_policy.and_then(|policy| policy.grace_period).map(|grace| grace.to_duration());
        let claim = Claim {
            uid: bundle.uid().clone(),
            resources: amounts(&task.resources),
            grace: policy.unwrap_or_else(|| bundle.pod().grace_period()),
            from_api: *bound_by_api,
            bind_by: bind_by.filter(|_| *bound_by_api),
        };
        self.spans.insert(task.task_id.clone(), span(&task.task_id, &pod));
        self.pods.insert(task.task_id.clone(), (pod, redactor));
        Ok(claim)
    }

    /// For a task that has been started. An older revision changes nothing.
    pub(super) fn revise(
        &mut self,
        id: &TaskId,
        revision: u64,
        bundle: Bundle,
        checkpoint: &Checkpoint,
    ) -> Result<(), String> {
        let Some((pod, redactor)) = self.pods.get_mut(id).filter(|(pod, _)| pod.revision < revision) else {
            return Ok(());
        };
        if pod.envelope.bound_by_api {
            return Err("the pod changes only through its API server".to_owned());
        }
        redactor.learn(bundle.companions());
        check(id, &bundle, false).map_err(|refusal| redactor.clean(&refusal))?;
        let revised = SavedPod { envelope: Envelope { bundle, ..pod.envelope.clone() }, revision, ..pod.clone() };
        let update = self.source.update(&revised.running()).map_err(|refusal| refusal.to_string())?;
        checkpoint.save_pod(id, Some(&revised)).map_err(|error| error.to_string())?;
        *pod = revised;
        self.enqueue(Source::Mesos, update);
        Ok(())
    }

    /// Takes what the API server says of the pods that are bound to this node.
    pub(super) fn follow(
        &mut self,
        update: Update,
        tasks: &BTreeMap<TaskId, Task>,
        checkpoint: &Checkpoint,
    ) -> Vec<Event> {
        let events = match update {
            Update::Upsert(bundle) => self.see(bundle, tasks, checkpoint),
            Update::Remove(uid, removal) => Vec::from_iter(self.vanish(uid, removal, tasks)),
            Update::Snapshot(bundles) => {
                let listed: BTreeSet<_> = bundles.iter().map(|bundle| bundle.uid().clone()).collect();
                let mut events = Vec::new();
                for uid in Vec::from_iter(self.followed.keys().filter(|uid| !listed.contains(uid)).cloned()) {
                    if task_of(&uid, tasks).is_some() {
                        self.missing.entry(uid).or_insert_with(|| Instant::now() + KEPT_WHILE_UNLISTED);
                    } else {
                        events.extend(self.vanish(uid, Removal::vanished(), tasks));
                    }
                }
                bundles.into_iter().for_each(|bundle| events.extend(self.see(bundle, tasks, checkpoint)));
                if self.unlisted.take().is_some() {
                    let all = Update::Snapshot(self.followed.values().cloned().collect());
                    self.updates.push_back((Source::ApiServer, all));
                }
                events
            }
        };
        for (uid, _) in self.finished.extract_if(.., |uid, _| !self.followed.contains_key(uid)) {
            _ = checkpoint.save_finished(&uid, false).inspect_err(|error| warn!("{error}"));
        }
        events
    }

    /// How long until [`Self::stop_missing`] has something to do.
    pub(super) fn wait(&self) -> Option<Duration> {
        self.missing.values().min().map(|time| time.saturating_duration_since(Instant::now()))
    }

    pub(super) fn stop_missing(&mut self, now: Instant, tasks: &BTreeMap<TaskId, Task>) -> Vec<Event> {
        let due = Vec::from_iter(self.missing.extract_if(.., |_, time| *time <= now));
        due.into_iter().filter_map(|(uid, _)| self.vanish(uid, Removal::vanished(), tasks)).collect()
    }

    fn see(&mut self, bundle: Bundle, tasks: &BTreeMap<TaskId, Task>, checkpoint: &Checkpoint) -> Vec<Event> {
        self.missing.remove(bundle.uid());
        let metadata = &bundle.pod().metadata;
        // Only the bind needs the annotation, which the pod's owner is free to remove later.
        let named = metadata.annotations.as_ref().and_then(|all| all.get(annotations::TASK_ID));
        let owner = task_of(bundle.uid(), tasks).filter(|(id, task)| {
            task.claim().is_some_and(|claim| claim.bind_by.is_none()) || named.is_some_and(|named| named == id.as_str())
        });
        let Some(((id, task), (pod, _))) = owner.and_then(|owner| Some((owner, self.pods.get_mut(owner.0)?))) else {
            let phase = bundle.pod().status.as_ref().and_then(|status| status.phase.as_deref());
            let has_ended = matches!(phase, Some("Succeeded" | "Failed"));
            if !has_ended && self.finished.get(bundle.uid()) == Some(&true) {
                self.hand_over(&as_ended(&bundle));
            } else if (self.unlisted == Some(true) && has_ended) || self.followed.contains_key(bundle.uid()) {
                self.hand_over(&bundle);
            }
            return Vec::new();
        };
        let deletion = metadata.deletion_timestamp.as_ref().map(|_| {
            // Even a forced deletion sends the stop signal first.
            let grace = metadata
                .deletion_grace_period_seconds
                .map(|seconds| Duration::from_secs(seconds.max(1).unsigned_abs()));
            Event::Stop(id.clone(), Removal { grace, reason: "its pod is being deleted".to_owned() })
        });
        pod.envelope.bundle = bundle;
        if let Err(error) = checkpoint.save_pod(id, Some(pod)) {
            warn!("{error}");
        }
        let running = pod.running();
        if matches!(task.life, Life::Queued(_)) {
            return [Event::Bound(id.clone())].into_iter().chain(deletion).collect();
        }
        if !self.dismissed.contains(running.uid()) {
            self.hand_over(&running);
        }
        Vec::from_iter(deletion)
    }

    fn vanish(&mut self, uid: PodUid, removal: Removal, tasks: &BTreeMap<TaskId, Task>) -> Option<Event> {
        if let Some((id, _)) = task_of(&uid, tasks) {
            let stop = Event::Stop(id.clone(), removal.clone());
            // Its task may be past stopping, and would then leave the pod with the kubelet for good.
            if self.followed.contains_key(&uid) {
                self.remove(uid, removal);
            }
            return Some(stop);
        }
        if self.followed.remove(&uid).is_some() {
            self.enqueue(Source::ApiServer, Update::Remove(uid, removal));
        }
        None
    }

    fn hand_over(&mut self, bundle: &Bundle) {
        let bundle = self.source.overlay(bundle);
        self.expected.remove(bundle.uid());
        self.followed.insert(bundle.uid().clone(), bundle.clone());
        self.enqueue(Source::ApiServer, Update::Upsert(bundle));
    }

    /// The kubelet knows an expected pod by its having no node. It makes paths of the pod's names, and no API server
    /// vouches for them yet.
    pub(super) fn expect(&mut self, id: &TaskId) {
        let Some((pod, _)) = self.pods.get(id).filter(|_| self.has_heard_api_server()) else { return };
        let (bundle, uid) = (pod.running(), pod.envelope.bundle.uid().clone());
        if bundle.pod().pod_spec().node_name.is_none() && !self.follows(&uid) && validate(bundle.pod()).is_ok() {
            self.expected.insert(uid, id.clone());
            self.enqueue(Source::ApiServer, Update::Upsert(self.source.overlay(&bundle)));
        }
    }

    pub(super) fn start(&mut self, id: &TaskId) {
        let Some((pod, _)) = self.pods.get(id) else { return };
        let running = pod.running();
        if pod.envelope.bound_by_api {
            self.hand_over(&running);
        } else {
            let update = self.source.add(&running);
            self.enqueue(Source::Mesos, update);
        }
    }

    pub(super) fn remove(&mut self, uid: PodUid, removal: Removal) {
        if self.followed.remove(&uid).is_some() || self.dismissed.contains(&uid) {
            self.dismissed.insert(uid.clone());
            self.enqueue(Source::ApiServer, Update::Remove(uid, removal));
        } else {
            let update = self.source.remove(uid, removal);
            self.enqueue(Source::Mesos, update);
        }
    }

    /// While the runtime is away a pod's versions must not pile up, so each takes the place of the one before it.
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

    pub(super) fn release(&mut self, id: &TaskId, checkpoint: &Checkpoint) {
        self.spans.remove(id);
        for (uid, _) in Vec::from_iter(self.expected.extract_if(.., |_, task| task == id)) {
            let removal = Removal { grace: Some(Duration::ZERO), reason: "it was not bound".to_owned() };
            self.enqueue(Source::ApiServer, Update::Remove(uid, removal));
        }
        if let Some((pod, _)) = self.pods.remove(id) {
            let uid = pod.envelope.bundle.uid();
            self.dismissed.remove(uid);
            if self.followed.contains_key(uid) {
                self.finished.insert(uid.clone(), false);
                _ = checkpoint.save_finished(uid, true).inspect_err(|error| warn!("{error}"));
            }
            self.volumes.unlink(&pod.volumes);
        }
        if let Err(error) = checkpoint.save_pod(id, None) {
            warn!(task = %id, "cannot remove the pod's checkpoint: {error}");
        }
    }

    /// So that the next child finds the pod as ready as it was.
    pub(super) fn remember_probes(&mut self, id: &TaskId, status: &PodStatus, checkpoint: &Checkpoint) {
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
            _ = checkpoint.save_pod(id, Some(pod)).inspect_err(|error| warn!("{error}"));
        }
    }

    pub(super) fn has_heard_api_server(&self) -> bool {
        self.unlisted.is_none()
    }

    /// A restarted child learns of its finished pods only from the API server.
    pub(super) fn may_have_api_pods(&self) -> bool {
        !self.followed.is_empty() || self.unlisted == Some(true)
    }

    pub(super) fn follows(&self, uid: &PodUid) -> bool {
        self.followed.contains_key(uid)
    }

    pub(super) fn wants_output(&self, id: &TaskId) -> bool {
        self.pods.get(id).is_some_and(|(pod, _)| pod.envelope.output_to_sandbox)
    }

    pub(super) fn redactor(&self, id: &TaskId) -> Option<&Redactor> {
        self.pods.get(id).map(|(_, redactor)| redactor)
    }
}

/// For a pod whose end the API server has not stored. A new kubelet then keeps its logs, starts nothing, and leaves the
/// real phase to the scheduler.
fn as_ended(bundle: &Bundle) -> Bundle {
    let mut pod = Pod::clone(bundle.pod());
    pod.status.get_or_insert_default().phase = Some("Failed".to_owned());
    Bundle::new(bundle.uid().clone(), pod, <_>::default())
}

/// The live task of one of the API server's pods.
fn task_of<'t>(uid: &PodUid, tasks: &'t BTreeMap<TaskId, Task>) -> Option<(&'t TaskId, &'t Task)> {
    tasks.iter().find(|(_, task)| task.claim().is_some_and(|claim| claim.from_api && claim.uid == *uid))
}

fn span(id: &TaskId, pod: &SavedPod) -> tracing::Span {
    tracing::error_span!(parent: None, "task", pod = %pod.envelope.bundle.pod().full_name(), task = %id)
}

fn with_redactor(pod: SavedPod) -> (SavedPod, Redactor) {
    let mut redactor = if pod.envelope.bound_by_api { Redactor::blind() } else { Redactor::default() };
    redactor.learn(pod.envelope.bundle.companions());
    (pod, redactor)
}

/// The kubelet makes paths of a pod's names, so what any sender claims is checked again here. Of an API server's pod,
/// only the API server's own containers are ever run.
fn check(id: &TaskId, bundle: &Bundle, from_api: bool) -> Result<(), String> {
    let id = id.as_str().parse::<mesolet_contract::TaskId>().map_err(|error| error.to_string())?;
    if id.uid() != bundle.uid() {
        return Err(format!("the task's ID names the pod {}, but it carries the pod {}", id.uid(), bundle.uid()));
    }
    if from_api {
        return Ok(());
    }
    let verdict = validate(bundle.pod()).and_then(|()| validate_companions(bundle.companions()));
    verdict.map_err(|problems| format!("the pod is not valid: {problems}"))
}
