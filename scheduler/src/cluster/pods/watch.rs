//! From the API server to the controller: stores the pods that the watch and the answers to writes deliver.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use k8s_openapi::api::core::v1::{Pod, Volume};
use mesolet_kubeapi::{Watched, is_older_version};
use mesolet_pod::PodUid;

use super::PodController;
use super::status::{is_mirror, is_terminal};
use super::tracked::{TrackedPod, annotated_task, node_name};
use crate::cluster::nodes::NodeController;
use crate::core::Core;
use crate::resize::use_allocated_requests;

/// The tasks of deleted pods are remembered here because the master's list has only the last thousand tasks, and none
/// after the master restarts.
const MAX_DELETED_TASKS: usize = 2048;

impl PodController {
    pub(crate) fn handle_watch(&mut self, now: Instant, core: &mut Core, nodes: &NodeController, event: Watched<Pod>) {
        match event {
            Watched::Listed(pods) => self.replace_all(now, core, nodes, pods),
            Watched::Applied(pod) => self.store_if_newer(now, core, nodes, pod),
            Watched::Deleted(pod) if let Some(uid) = uid_of(&pod) => self.remove(now, core, &uid),
            _ => {}
        }
    }

    /// A list may be older than what this scheduler has seen, so the tasks known to have run are applied again.
    fn replace_all(&mut self, now: Instant, core: &mut Core, nodes: &NodeController, mut pods: Vec<Pod>) {
        let listed: BTreeSet<_> = pods.iter().filter_map(uid_of).collect();
        for unlisted in self.pods.keys().filter(|uid| !listed.contains(uid)).cloned().collect::<Vec<_>>() {
            self.remove(now, core, &unlisted);
        }
        let (mut known_tasks, still_deleted): (VecDeque<_>, _) =
            self.deleted_tasks.drain(..).partition(|past| listed.contains(past.task.uid()));
        self.deleted_tasks = still_deleted;
        pods.sort_by(|a, b| a.metadata.creation_timestamp.cmp(&b.metadata.creation_timestamp));
        for pod in pods {
            let Some(uid) = uid_of(&pod) else { continue };
            let task = self.pods.get(&uid).and_then(TrackedPod::as_past_task);
            known_tasks.extend(task.filter(|task| task.end.is_some()));
            if let Some(tracked) = self.store(&uid, pod) {
                tracked.awaits_past_tasks = !is_terminal(&tracked.pod);
                (tracked.bind_unobserved, tracked.deletion_unobserved) = (false, false);
                self.needs_past_tasks |= tracked.awaits_past_tasks;
                self.sync(now, core, nodes, &uid);
            }
        }
        for task in known_tasks {
            self.apply_past_task(now, core, nodes, task);
        }
    }

    /// The answer to a write can overtake the watch, so an older version may arrive after a newer one.
    pub(super) fn store_if_newer(&mut self, now: Instant, core: &mut Core, nodes: &NodeController, pod: Pod) {
        let Some(uid) = &uid_of(&pod) else { return };
        let known = self.get(uid).and_then(|known| known.metadata.resource_version.as_deref());
        if !is_older_version(pod.metadata.resource_version.as_deref(), known) && self.store(uid, pod).is_some() {
            self.sync(now, core, nodes, uid);
        }
    }

    /// `None` for a mirror pod, which is not tracked.
    fn store(&mut self, uid: &PodUid, mut pod: Pod) -> Option<&mut TrackedPod> {
        if is_mirror(&pod) && !self.pods.contains_key(uid) {
            return None;
        }
        if node_name(&pod).is_some() && annotated_task(uid, &pod).is_some() {
            drop_kubelet_fields(&mut pod);
        }
        use_allocated_requests(&mut pod);
        let pod = Arc::new(pod);
        self.by_node.extend(node_name(&pod).map(|node| (node.to_owned(), uid.clone())));
        let tracked = self.pods.entry(uid.clone()).or_insert_with(|| TrackedPod::new(uid, pod.clone()));
        if let Some(former) = node_name(&tracked.pod).filter(|former| node_name(&pod) != Some(former)) {
            self.by_node.remove(&(former.to_owned(), uid.clone()));
        }
        tracked.bind_unobserved &= node_name(&pod).is_none();
        tracked.pod = pod;
        Some(tracked)
    }

    fn remove(&mut self, now: Instant, core: &mut Core, uid: &PodUid) {
        let Some(tracked) = self.pods.remove(uid) else { return };
        self.by_node.remove(&(node_name(&tracked.pod).unwrap_or_default().to_owned(), uid.clone()));
        self.timers.cancel(uid);
        self.awaiting_node.remove(uid);
        if let Some(task) = tracked.as_past_task() {
            self.deleted_tasks.truncate(MAX_DELETED_TASKS - 1);
            self.deleted_tasks.push_front(task);
        }
        core.remove_pod(now, uid, None);
        core.acknowledge_end(uid);
    }
}

fn uid_of(pod: &Pod) -> Option<PodUid> {
    PodUid::new(pod.metadata.uid.clone()?).ok()
}

/// Saves memory. A bound pod is never sent to an executor again, so the fields that only a kubelet reads can go.
fn drop_kubelet_fields(pod: &mut Pod) {
    let Some(spec) = &mut pod.spec else { return };
    if let Some(volumes) = &mut spec.volumes {
        let is_claim = |volume: &&Volume| volume.persistent_volume_claim.is_some() || volume.ephemeral.is_some();
        *volumes = volumes.iter().filter(is_claim).cloned().collect::<Box<[_]>>().into();
    }
    for container in spec.init_containers.iter_mut().flatten().chain(&mut spec.containers) {
        (container.env, container.env_from, container.volume_mounts) = (None, None, None);
    }
}
