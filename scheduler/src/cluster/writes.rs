//! The API calls for the writes that the controllers decide on.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, PersistentVolume, PersistentVolumeClaim, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{DeleteParams, ObjectMeta, Patch, PatchParams, PostParams};
use kube::{Api, Client, ResourceExt};
use mesolet_contract::TaskId;
use mesolet_contract::annotations::{AGENT_ID, TASK_ID};
use mesolet_kubeapi::{DecodedPod, explain, is_conflict_or_not_found, lease, pods, status_code};
use mesolet_placement::VolumeBinding;
use mesolet_pod::admission::PREEMPT_ANNOTATION;
use mesolet_pod::{NamespacedName, PodUid};
use mesolet_proto::v1::AgentId;
use serde_json::{Value, json};

use super::nodes::NodeWrite;
use super::pods::PodWrite;
use super::work_queue::WriteFailed;

pub(super) async fn pod(
    client: Client,
    name: &NamespacedName,
    uid: &PodUid,
    write: &PodWrite,
) -> kube::Result<Option<Pod>> {
    let api = Api::<DecodedPod>::namespaced(client.clone(), &name.namespace);
    // The UID is a precondition: another pod may have taken the name.
    let metadata = |task: &TaskId, agent: &AgentId| json!({"name": name.name, "uid": uid, "annotations": {TASK_ID: task, AGENT_ID: agent.as_str()}});
    match write {
        PodWrite::Bind { node, task, agent } => {
            let target = json!({"apiVersion": "v1", "kind": "Node", "name": node});
            let binding =
                json!({"apiVersion": "v1", "kind": "Binding", "metadata": metadata(task, agent), "target": target});
            api.create_subresource("binding", &name.name, &PostParams::default(), &binding).await.map(|_: Value| None)
        }
        PodWrite::Annotate { task, agent, version } => {
            // With the version as a precondition only one task can be annotated, just as a pod can be bound only once.
            let mut metadata = metadata(task, agent);
            metadata["resourceVersion"] = json!(version);
            let patch = Patch::Merge(json!({"metadata": metadata}));
            Ok(Some(api.patch(&name.name, &PatchParams::default(), &patch).await?.into_pod()))
        }
        PodWrite::Status(status) => {
            pods::patch_status(&client, name, uid, with_timestamps(status, &["lastTransitionTime"])).await
        }
        PodWrite::Reject { status, version } => {
            let patch = Patch::Merge(json!({"metadata": {"uid": uid, "resourceVersion": version}, "status": status}));
            Ok(Some(api.patch_status(&name.name, &PatchParams::default(), &patch).await?.into_pod()))
        }
        PodWrite::PreemptOnNode => {
            let patch = Patch::Merge(json!({"metadata": {"uid": uid, "annotations": {PREEMPT_ANNOTATION: uid}}}));
            Ok(Some(api.patch(&name.name, &PatchParams::default(), &patch).await?.into_pod()))
        }
        PodWrite::Preempt => pods::delete(&client, name, uid, None).await.map(|()| None),
        PodWrite::ForceDelete => pods::delete(&client, name, uid, Some(0)).await.map(|()| None),
    }
}

pub(super) async fn node(client: Client, name: &str, write: &NodeWrite) -> kube::Result<Option<Node>> {
    let (api, params) = (Api::<Node>::all(client.clone()), PatchParams::default());
    let with_times = |object: &Value| {
        let mut object = object.clone();
        object["status"] = with_timestamps(&object["status"], &["lastTransitionTime", "lastHeartbeatTime"]);
        object
    };
    match write {
        NodeWrite::Create(node) => {
            let node = serde_json::from_value(with_times(node)).map_err(kube::Error::SerdeError)?;
            api.create(&PostParams::default(), &node).await.map(Some)
        }
        NodeWrite::Patch(patch) => api.patch(name, &params, &Patch::Merge(patch)).await.map(Some),
        NodeWrite::PatchStatus(patch) => {
            api.patch_status(name, &params, &Patch::Strategic(with_times(patch))).await.map(Some)
        }
        NodeWrite::RenewLease(uid) => lease::renew(&client, name, uid).await.map(|_| None),
        NodeWrite::Delete(preconditions) => {
            let preconditions = Some(preconditions.clone());
            match api.delete(name, &DeleteParams { preconditions, ..DeleteParams::default() }).await {
                Err(error) if status_code(&error) != Some(404) => Err(error),
                _ => Ok(None),
            }
        }
    }
}

/// Patches the object, since an update would erase the fields that this release does not know.
pub(super) async fn claim_binding(client: Client, binding: &VolumeBinding) -> kube::Result<()> {
    let params = PatchParams::default();
    // The version is a precondition: the object may have been bound since it was read.
    let metadata =
        |read: &ObjectMeta| json!({"resourceVersion": read.resource_version, "annotations": read.annotations});
    match binding {
        VolumeBinding::Volume(volume) => {
            let claim = volume.spec.as_ref().map(|spec| &spec.claim_ref);
            let patch = Patch::Merge(json!({"metadata": metadata(&volume.metadata), "spec": {"claimRef": claim}}));
            Api::<PersistentVolume>::all(client).patch(&volume.name_any(), &params, &patch).await.map(drop)
        }
        VolumeBinding::Claim(claim) => {
            let claims = Api::<PersistentVolumeClaim>::namespaced(client, &claim.namespace().unwrap_or_default());
            let patch = Patch::Merge(json!({"metadata": metadata(&claim.metadata)}));
            claims.patch(&claim.name_any(), &params, &patch).await.map(drop)
        }
    }
}

pub(super) fn log_failure(kind: &str, name: &impl std::fmt::Display, error: &kube::Error) -> WriteFailed {
    if is_conflict_or_not_found(error) {
        tracing::debug!("{kind} {name} has changed: {}", explain(error));
    } else {
        tracing::warn!("cannot write {kind} {name}, and will try again: {}", explain(error));
    }
    WriteFailed
}

/// Sets these fields of each condition to the current time, unless they have a value.
pub(super) fn with_timestamps(status: &Value, fields: &[&str]) -> Value {
    let (mut status, now) = (status.clone(), json!(Time(Timestamp::now())));
    for condition in status.get_mut("conditions").and_then(Value::as_array_mut).into_iter().flatten() {
        for field in fields {
            if condition[field].is_null() {
                condition[field] = now.clone();
            }
        }
    }
    status
}
