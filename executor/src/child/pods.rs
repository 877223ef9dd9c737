//! The pods of live tasks: from what the scheduler sends to what the kubelet is told.

use std::collections::{BTreeMap, VecDeque};

use mesolet_contract::{Envelope, Redactor};
use mesolet_pod::{Bundle, PodExt, PodUid, validate, validate_companions};
use mesolet_podsource::{MesosSource, Removal, Update};
use mesolet_proto::v1::{TaskId, TaskInfo};
use tracing::warn;

use super::settings::Configuration;
use crate::cadvisor::amounts;
use crate::checkpoint::{Checkpoint, SavedPod};
use crate::tasks::Claim;

pub(super) struct Pods {
    pods: BTreeMap<TaskId, (SavedPod, Redactor)>,
    source: MesosSource,
    /// Waiting for the kubelet. It holds at most one upsert and one removal for each time that a pod is started.
    pub(super) updates: VecDeque<Update>,
}

impl Pods {
    pub(super) fn new(container: String, saved: BTreeMap<TaskId, SavedPod>, started: impl Fn(&TaskId) -> bool) -> Self {
        let running = saved.iter().filter(|(id, _)| started(id)).map(|(_, pod)| &pod.envelope.bundle);
        let (source, snapshot) = MesosSource::open(container, running);
        let pods = saved.into_iter().map(|(id, pod)| (id, with_redactor(pod))).collect();
        Self { pods, source, updates: [snapshot].into() }
    }

    /// The error is the failed task's message.
    pub(super) fn receive(
        &mut self,
        task: &TaskInfo,
        configuration: &mut Configuration,
        checkpoint: &Checkpoint,
    ) -> Result<Claim, String> {
        let envelope = Envelope::decode(task.data()).map_err(|error| format!("the task is not a pod: {error}"))?;
        let (pod, redactor) = with_redactor(SavedPod { envelope, revision: 0 });
        let bundle = &pod.envelope.bundle;
        check(&task.task_id, bundle).map_err(|refusal| redactor.clean(&refusal))?;
        configuration.adopt(&pod.envelope.settings)?;
        // A pod that a restarted child would not know must not start.
        checkpoint.save_pod(&task.task_id, Some(&pod)).map_err(|error| error.to_string())?;
        let policy = task.kill_policy.and_then(|policy| policy.grace_period).map(|grace| grace.to_duration());
        let grace = policy.unwrap_or_else(|| bundle.pod().grace_period());
        let claim = Claim { uid: bundle.uid().clone(), resources: amounts(&task.resources), grace };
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
        redactor.learn(bundle.companions());
        check(id, &bundle).map_err(|refusal| redactor.clean(&refusal))?;
        let update = self.source.update(&bundle).map_err(|refusal| refusal.to_string())?;
        let revised = SavedPod { envelope: Envelope { bundle, ..pod.envelope.clone() }, revision };
        checkpoint.save_pod(id, Some(&revised)).map_err(|error| error.to_string())?;
        *pod = revised;
        self.enqueue(update);
        Ok(())
    }

    pub(super) fn start(&mut self, id: &TaskId) {
        if let Some((pod, _)) = self.pods.get(id) {
            let update = self.source.add(&pod.envelope.bundle);
            self.enqueue(update);
        }
    }

    pub(super) fn remove(&mut self, uid: PodUid, removal: Removal) {
        let update = self.source.remove(uid, removal);
        self.enqueue(update);
    }

    fn enqueue(&mut self, update: Update) {
        self.updates.retain(|earlier| match (earlier, &update) {
            (Update::Upsert(old), Update::Upsert(new)) => old.uid() != new.uid(),
            (Update::Remove(old, _), Update::Remove(new, _)) => old != new,
            _ => true,
        });
        self.updates.push_back(update);
    }

    pub(super) fn release(&mut self, id: &TaskId, checkpoint: &Checkpoint) {
        self.pods.remove(id);
        if let Err(error) = checkpoint.save_pod(id, None) {
            warn!(task = %id, "cannot remove the pod's checkpoint: {error}");
        }
    }

    pub(super) fn wants_output(&self, id: &TaskId) -> bool {
        self.pods.get(id).is_some_and(|(pod, _)| pod.envelope.output_to_sandbox)
    }

    pub(super) fn redactor(&self, id: &TaskId) -> Option<&Redactor> {
        self.pods.get(id).map(|(_, redactor)| redactor)
    }
}

fn with_redactor(pod: SavedPod) -> (SavedPod, Redactor) {
    let mut redactor = Redactor::default();
    redactor.learn(pod.envelope.bundle.companions());
    (pod, redactor)
}

/// The kubelet makes paths of a pod's names, so what any sender claims is checked again here.
fn check(id: &TaskId, bundle: &Bundle) -> Result<(), String> {
    let id = id.as_str().parse::<mesolet_contract::TaskId>().map_err(|error| error.to_string())?;
    if id.uid() != bundle.uid() {
        return Err(format!("the task's ID names the pod {}, but it carries the pod {}", id.uid(), bundle.uid()));
    }
    let verdict = validate(bundle.pod()).and_then(|()| validate_companions(bundle.companions()));
    verdict.map_err(|problems| format!("the pod is not valid: {problems}"))
}
