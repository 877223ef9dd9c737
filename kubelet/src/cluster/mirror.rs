//! Mirror pods show the API server the pods from other sources. Deleting a mirror does not affect its pod.

use std::sync::Arc;

use futures::StreamExt;
use k8s_openapi::api::core::v1::{Node, Pod, PodStatus};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use kube::api::PostParams;
use kube::{Api, Client};
use mesolet_kubeapi::{Watched, explain, pods, status_code, watch};
use mesolet_pod::{PodExt, PodUid};
use sha2::{Digest, Sha256};
use tokio_util::sync::CancellationToken;

use super::status::{ApiServerPod, LatestReport, WriteRetry, debounced};
use crate::report::ReportStore;
use crate::{PodReport, Stage, api_pod};

/// The annotation with the pod's UID on the node.
const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";
/// The annotation with a hash of the pod, to detect edits that keep its UID. The mirror's own spec cannot be compared,
/// because admission controllers may change it.
const HASH_ANNOTATION: &str = "kubernetes.io/config.hash";

fn config_hash(pod: &Pod) -> String {
    let content = serde_json::json!([pod.metadata.labels, pod.metadata.annotations, pod.spec]);
    hex::encode(&Sha256::digest(content.to_string())[..16])
}

fn mirrored_uid(pod: &Pod) -> Option<&str> {
    pod.metadata.annotations.as_ref()?.get(MIRROR_ANNOTATION).map(String::as_str)
}

async fn delete(client: &Client, mirror: &Pod) -> kube::Result<()> {
    let Ok(uid) = PodUid::new(mirror.metadata.uid.clone().unwrap_or_default()) else { return Ok(()) };
    pods::delete(client, &mirror.full_name(), &uid, Some(0)).await
}

pub(super) async fn sync(node_name: &str, client: &Client, mut latest: LatestReport) {
    let name = latest.borrow().pod.full_name();
    let api = Api::<Pod>::namespaced(client.clone(), &name.namespace);
    let mut changes = watch(api.clone(), &format!("metadata.name={},spec.nodeName={node_name}", name.name));
    let (mut stored, mut listed, mut retry) = (None::<ApiServerPod>, false, WriteRetry::default());
    loop {
        let report = debounced(&mut latest).await;
        if report.removal.is_some() {
            let mirror = stored.as_ref().filter(|stored| mirrored_uid(&stored.pod) == Some(report.uid.as_str()));
            let Some(mirror) = mirror else { return };
            match retry.check(&report, "delete its mirror pod", delete(client, &mirror.pod).await).await {
                Some(()) => return,
                None => continue,
            }
        }
        if listed {
            let result = reconcile(node_name, client, &api, &report, &mut stored).await;
            if retry.check(&report, "write its mirror pod", result).await.is_none() {
                continue;
            }
        }
        let change = tokio::select! {
            changed = latest.changed() => if changed.is_ok() { continue } else { return },
            Some(change) = changes.next() => change,
        };
        let found = match change {
            Watched::Listed(mut all) => {
                stored = None;
                all.pop()
            }
            Watched::Applied(pod) => Some(pod),
            Watched::Deleted(_) => None,
            Watched::Failed(_) => continue,
        };
        listed = true;
        match (found.map(Arc::new), &mut stored) {
            (Some(pod), Some(stored)) => stored.observe(&pod),
            (found, stored) => *stored = found.map(ApiServerPod::new),
        }
    }
}

/// Makes at most one write. The watch then delivers the result.
async fn reconcile(
    node_name: &str,
    client: &Client,
    api: &Api<Pod>,
    report: &PodReport,
    stored: &mut Option<ApiServerPod>,
) -> kube::Result<()> {
    let Some(stored) = stored else {
        let node = Api::<Node>::all(client.clone()).get(node_name).await?;
        return match api.create(&PostParams::default(), &new_mirror(report, &node)).await {
            Ok(created) => Ok(_ = stored.insert(ApiServerPod::new(Arc::new(created)))),
            Err(error) if status_code(&error) == Some(409) => Ok(()),
            Err(error) => Err(error),
        };
    };
    // A regular pod has this name, and must be left alone.
    let Some(uid) = mirrored_uid(&stored.pod) else { return Ok(()) };
    let outdated = uid != report.uid.as_str()
        || stored.pod.metadata.deletion_timestamp.is_some()
        || (api_pod::is_terminal(&stored.pod) && report.stage < Stage::Stopped)
        || stored.pod.metadata.annotations.as_ref().and_then(|all| all.get(HASH_ANNOTATION))
            != Some(&config_hash(&report.pod));
    if outdated {
        return delete(client, &stored.pod).await;
    }
    let status = with_transition_times(&report.status, &stored.pod);
    stored.write(client, &status).await.map(drop)
}

/// Keeps the mirror's transition times, because the kubelet loses its own when it restarts.
fn with_transition_times(status: &PodStatus, mirror: &Pod) -> PodStatus {
    let mut status = status.clone();
    let stored = mirror.status.as_ref().and_then(|status| status.conditions.as_deref()).unwrap_or_default();
    for condition in status.conditions.iter_mut().flatten() {
        if let Some(same) = stored.iter().find(|it| it.type_ == condition.type_ && it.status == condition.status) {
            condition.last_transition_time.clone_from(&same.last_transition_time);
        }
    }
    status
}

fn new_mirror(report: &PodReport, node: &Node) -> Pod {
    let original = &report.pod.metadata;
    let mut annotations = original.annotations.clone().unwrap_or_default();
    annotations.insert(MIRROR_ANNOTATION.to_owned(), report.uid.to_string());
    annotations.insert(HASH_ANNOTATION.to_owned(), config_hash(&report.pod));
    annotations.insert("kubernetes.io/config.source".to_owned(), report.source.to_string());
    let owner = OwnerReference {
        api_version: "v1".to_owned(),
        kind: "Node".to_owned(),
        name: node.metadata.name.clone().unwrap_or_default(),
        uid: node.metadata.uid.clone().unwrap_or_default(),
        controller: Some(true),
        block_owner_deletion: None,
    };
    let mut spec = report.pod.pod_spec().clone();
    // The API server computes the priority itself, and rejects any other value.
    (spec.node_name, spec.priority) = (node.metadata.name.clone(), None);
    let metadata = ObjectMeta {
        name: original.name.clone(),
        labels: original.labels.clone(),
        annotations: Some(annotations),
        owner_references: Some(vec![owner]),
        ..<_>::default()
    };
    Pod { metadata, spec: Some(spec), status: None }
}

/// Deletes the mirrors of pods that were removed while no kubelet was running.
pub(super) async fn remove_orphans(
    node: &crate::Node,
    reports: &ReportStore,
    client: &Client,
    orphans_removed: &CancellationToken,
) {
    orphans_removed.cancelled().await;
    let mut changes = watch(Api::<Pod>::all(client.clone()), &format!("spec.nodeName={}", node.name));
    while let Some(change) = changes.next().await {
        let Watched::Listed(on_node) = change else { continue };
        let known = reports.all();
        // A pod that was just adopted has its directory, but perhaps no report yet.
        let is_on_node = |uid: PodUid| known.iter().any(|report| report.uid == uid) || node.pod_dir(&uid).exists();
        let is_orphan = |pod: &&Pod| mirrored_uid(pod).is_some_and(|uid| !PodUid::new(uid).is_ok_and(is_on_node));
        for orphan in on_node.iter().filter(is_orphan) {
            if let Err(error) = delete(client, orphan).await {
                tracing::warn!(pod = %orphan.full_name(), "could not delete a stale mirror pod: {}", explain(&error));
            }
        }
        return;
    }
}
