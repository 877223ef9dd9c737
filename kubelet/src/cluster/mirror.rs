//! Mirror pods: how the API server sees the pods that did not come from it. Deleting one does nothing to the pod.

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

use super::Cluster;
use super::pods::{Latest, Retry, Stored, settled};
use crate::report::ReportStore;
use crate::{Report, Stage, api_pod};

/// Holds the UID that the pod has on the node.
const MIRROR: &str = "kubernetes.io/config.mirror";
/// Changes with the edits that leave that UID as it is. Admission may change the mirror, so it cannot be compared.
const VERSION: &str = "kubernetes.io/config.hash";

fn version(pod: &Pod) -> String {
    let content = serde_json::json!([pod.metadata.labels, pod.metadata.annotations, pod.spec]);
    hex::encode(&Sha256::digest(content.to_string())[..16])
}

fn mirrored_uid(pod: &Pod) -> Option<&str> {
    pod.metadata.annotations.as_ref()?.get(MIRROR).map(String::as_str)
}

async fn delete(client: &Client, mirror: &Pod) -> kube::Result<()> {
    let Ok(uid) = PodUid::new(mirror.metadata.uid.clone().unwrap_or_default()) else { return Ok(()) };
    pods::delete(client, &mirror.full_name(), &uid, Some(0)).await
}

pub(super) async fn keep(node_name: &str, client: &Client, mut latest: Latest) {
    let name = latest.borrow().pod.full_name();
    let api = Api::<Pod>::namespaced(client.clone(), &name.namespace);
    let mut seen = watch(api.clone(), &format!("metadata.name={},spec.nodeName={node_name}", name.name));
    let (mut stored, mut listed, mut retry) = (None::<Stored>, false, Retry::default());
    loop {
        let report = settled(&mut latest).await;
        if report.removal.is_some() {
            let own = stored.as_ref().filter(|stored| mirrored_uid(&stored.pod) == Some(report.uid.as_str()));
            let Some(own) = own else { return };
            match retry.after(&report, "delete its mirror pod", delete(client, &own.pod).await).await {
                Some(()) => return,
                None => continue,
            }
        }
        if listed {
            let result = reconcile(node_name, client, &api, &report, &mut stored).await;
            if retry.after(&report, "write its mirror pod", result).await.is_none() {
                continue;
            }
        }
        let change = tokio::select! {
            changed = latest.changed() => if changed.is_ok() { continue } else { return },
            Some(change) = seen.next() => change,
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
            (Some(pod), Some(stored)) => stored.see(&pod),
            (found, stored) => *stored = found.map(Stored::new),
        }
    }
}

/// Takes one step; the watch then brings the result.
async fn reconcile(
    node_name: &str,
    client: &Client,
    api: &Api<Pod>,
    report: &Report,
    stored: &mut Option<Stored>,
) -> kube::Result<()> {
    let Some(stored) = stored else {
        let node = Api::<Node>::all(client.clone()).get(node_name).await?;
        return match api.create(&PostParams::default(), &mirror_of(report, &node)).await {
            Ok(made) => Ok(_ = stored.insert(Stored::new(Arc::new(made)))),
            Err(error) if status_code(&error) == Some(409) => Ok(()),
            Err(error) => Err(error),
        };
    };
    // A pod of the cluster's own with this name is not ours to touch.
    let Some(uid) = mirrored_uid(&stored.pod) else { return Ok(()) };
    let outdated = uid != report.uid.as_str()
        || stored.pod.metadata.deletion_timestamp.is_some()
        || (api_pod::is_terminal(&stored.pod) && report.stage < Stage::Stopped)
        || stored.pod.metadata.annotations.as_ref().and_then(|all| all.get(VERSION)) != Some(&version(&report.pod));
    if outdated {
        return delete(client, &stored.pod).await;
    }
    let status = with_transition_times(&report.status, &stored.pod);
    stored.write(client, &status).await.map(drop)
}

/// Only the mirror remembers, over a restart of the kubelet, when each condition last changed.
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

fn mirror_of(report: &Report, node: &Node) -> Pod {
    let own = &report.pod.metadata;
    let mut annotations = own.annotations.clone().unwrap_or_default();
    let (uid, source) = (report.uid.to_string(), report.source.to_string());
    let marks = [(MIRROR, uid), (VERSION, version(&report.pod)), ("kubernetes.io/config.source", source)];
    annotations.extend(marks.map(|(key, value)| (key.to_owned(), value)));
    let owner = OwnerReference {
        api_version: "v1".to_owned(),
        kind: "Node".to_owned(),
        name: node.metadata.name.clone().unwrap_or_default(),
        uid: node.metadata.uid.clone().unwrap_or_default(),
        controller: Some(true),
        block_owner_deletion: None,
    };
    let mut spec = report.pod.pod_spec().clone();
    // The API server works the priority out itself, and refuses any other.
    (spec.node_name, spec.priority) = (node.metadata.name.clone(), None);
    let metadata = ObjectMeta {
        name: own.name.clone(),
        labels: own.labels.clone(),
        annotations: Some(annotations),
        owner_references: Some(vec![owner]),
        ..<_>::default()
    };
    Pod { metadata, spec: Some(spec), status: None }
}

/// Deletes the mirrors of pods that went while no kubelet ran.
pub(super) async fn remove_orphans(
    node: &crate::Node,
    reports: &ReportStore,
    cluster: &Cluster,
    orphans_removed: &CancellationToken,
) {
    orphans_removed.cancelled().await;
    let mut seen = watch(Api::<Pod>::all(cluster.client.clone()), &format!("spec.nodeName={}", node.name));
    while let Some(change) = seen.next().await {
        let Watched::Listed(on_node) = change else { continue };
        let known = reports.all();
        // A pod that was just taken back has its directory, but perhaps no report yet.
        let is_here = |uid: PodUid| known.iter().any(|report| report.uid == uid) || node.pod_dir(&uid).exists();
        let is_orphan = |pod: &&Pod| mirrored_uid(pod).is_some_and(|uid| !PodUid::new(uid).is_ok_and(is_here));
        for orphan in on_node.iter().filter(is_orphan) {
            if let Err(error) = delete(&cluster.client, orphan).await {
                tracing::warn!(pod = %orphan.full_name(), "could not delete a stale mirror pod: {}", explain(&error));
            }
        }
        return;
    }
}
