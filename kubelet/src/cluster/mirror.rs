//! Mirror pods show the API server the pods from other sources. Deleting a mirror does not affect its pod.

use std::sync::Arc;

use futures::StreamExt;
use k8s_openapi::api::core::v1::{Node, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::api::PostParams;
use kube::{Api, Client, Resource, ResourceExt};
use mesolet_kubeapi::{Watched, explain, pods, status_code, watch};
use mesolet_pod::{PodExt, PodUid};
use sha2::{Digest, Sha256};

use super::status::{ApiServerPod, LatestReport, WriteRetry, conditions, debounced};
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
    pod.annotations().get(MIRROR_ANNOTATION).map(String::as_str)
}

async fn delete(client: &Client, mirror: &Pod) -> kube::Result<()> {
    let Ok(uid) = PodUid::new(mirror.uid().unwrap_or_default()) else { return Ok(()) };
    pods::delete(client, &mirror.full_name(), &uid, Some(0)).await
}

pub(super) async fn sync(node_name: &str, client: &Client, mut latest: LatestReport) {
    let name = latest.borrow().pod.full_name();
    let api = Api::<Pod>::namespaced(client.clone(), &name.namespace);
    let mut changes = watch(api, &format!("metadata.name={},spec.nodeName={node_name}", name.name));
    let (mut stored, mut listed, mut retry) = (None::<ApiServerPod>, false, WriteRetry::default());
    loop {
        let report = debounced(&mut latest, |_| false).await;
        if report.removal.is_some() {
            let mirror = stored.as_ref().filter(|stored| mirrored_uid(&stored.pod) == Some(report.uid.as_str()));
            let Some(mirror) = mirror else { return };
            match retry.back_off_on_error(&report, "delete its mirror pod", delete(client, &mirror.pod).await).await {
                Some(()) => return,
                None => continue,
            }
        }
        if listed {
            let result = match &mut stored {
                Some(stored) => update(client, &report, stored).await,
                None => create(node_name, client, &report).await.map(|created| stored = created),
            };
            if retry.back_off_on_error(&report, "write its mirror pod", result).await.is_none() {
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
async fn update(client: &Client, report: &PodReport, stored: &mut ApiServerPod) -> kube::Result<()> {
    // A regular pod has this name, and must be left alone.
    let Some(uid) = mirrored_uid(&stored.pod) else { return Ok(()) };
    let outdated = uid != report.uid.as_str()
        || stored.pod.metadata.deletion_timestamp.is_some()
        || (api_pod::is_terminal(&stored.pod) && report.stage < Stage::Stopped)
        || stored.pod.annotations().get(HASH_ANNOTATION) != Some(&config_hash(&report.pod));
    if outdated {
        return delete(client, &stored.pod).await;
    }
    // Keep the mirror's transition times, because the kubelet loses its own when it restarts.
    let (mut status, old) = (report.status.clone(), conditions(&stored.pod));
    for condition in status.conditions.iter_mut().flatten() {
        if let Some(same) = old.iter().find(|it| it.type_ == condition.type_ && it.status == condition.status) {
            condition.last_transition_time.clone_from(&same.last_transition_time);
        }
    }
    stored.write(client, &status).await.map(drop)
}

/// `None` if a pod of that name exists already.
async fn create(node_name: &str, client: &Client, report: &PodReport) -> kube::Result<Option<ApiServerPod>> {
    let node = Api::<Node>::all(client.clone()).get(node_name).await?;
    let (original, mut annotations) = (&report.pod.metadata, report.pod.annotations().clone());
    annotations.insert(MIRROR_ANNOTATION.to_owned(), report.uid.to_string());
    annotations.insert(HASH_ANNOTATION.to_owned(), config_hash(&report.pod));
    annotations.insert("kubernetes.io/config.source".to_owned(), report.source.to_string());
    let mut spec = report.pod.pod_spec().clone();
    // The API server computes the priority itself, and rejects any other value.
    (spec.node_name, spec.priority) = (node.metadata.name.clone(), None);
    let metadata = ObjectMeta {
        name: original.name.clone(),
        labels: original.labels.clone(),
        annotations: Some(annotations),
        owner_references: node.controller_owner_ref(&()).map(|owner| vec![owner]),
        ..<_>::default()
    };
    let api = Api::namespaced(client.clone(), &report.pod.full_name().namespace);
    match api.create(&PostParams::default(), &Pod { metadata, spec: Some(spec), status: None }).await {
        Err(error) if status_code(&error) == Some(409) => Ok(None),
        created => Ok(Some(ApiServerPod::new(Arc::new(created?)))),
    }
}

/// Deletes the mirrors of pods that were removed while no kubelet was running.
pub(super) async fn remove_orphans(node: &crate::LocalNode, reports: &ReportStore, client: &Client) {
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
