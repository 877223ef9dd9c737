//! Writes to a pod. Another pod may take its name at any moment, so each write has the UID as a precondition.

use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use kube::{Api, Client};
use mesolet_pod::{NamespacedName, PodUid};
use serde_json::{Value, json};

use crate::DecodedPod;
use crate::errors::{has_cause, is_conflict_or_not_found, status_code};

/// `status` is a strategic merge patch. Returns the pod as it now is, or `None` if it is gone.
pub async fn patch_status(
    client: &Client,
    name: &NamespacedName,
    uid: &PodUid,
    status: Value,
) -> kube::Result<Option<Pod>> {
    let patch = Patch::Strategic(json!({"metadata": {"uid": uid}, "status": status}));
    let pods = Api::<DecodedPod>::namespaced(client.clone(), &name.namespace);
    match pods.patch_status(&name.name, &PatchParams::default(), &patch).await {
        Ok(pod) => Ok(Some(pod.into_pod())),
        Err(error) if status_code(&error) == Some(404) => Ok(None),
        Err(error) if has_cause(&error, |cause| cause.field == "metadata.uid") => Ok(None),
        Err(error) => Err(error),
    }
}

/// With a `grace_seconds` of 0 the pod is deleted at once, and with `None` it gets its own period. A pod that is
/// already gone is no error.
pub async fn delete(
    client: &Client,
    name: &NamespacedName,
    uid: &PodUid,
    grace_seconds: Option<u32>,
) -> kube::Result<()> {
    let preconditions = Some(Preconditions { uid: Some(uid.to_string()), resource_version: None });
    let params = DeleteParams { grace_period_seconds: grace_seconds, preconditions, ..<_>::default() };
    match Api::<Pod>::namespaced(client.clone(), &name.namespace).delete(&name.name, &params).await {
        Err(error) if !is_conflict_or_not_found(&error) => Err(error),
        _ => Ok(()),
    }
}
