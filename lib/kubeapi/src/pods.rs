//! Writing to a pod. A name can pass to another pod at any moment, so each write holds only for one UID.

use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use kube::{Api, Client};
use mesolet_pod::{PodName, PodUid};
use serde_json::{Value, json};

use crate::{explain, status_code};

/// `status` is a strategic merge patch. Returns the pod as it now is, or `None` if it is gone.
pub async fn patch_status(client: &Client, name: &PodName, uid: &PodUid, status: Value) -> kube::Result<Option<Pod>> {
    let patch = Patch::Strategic(json!({"metadata": {"uid": uid}, "status": status}));
    let pods = Api::<Pod>::namespaced(client.clone(), &name.namespace);
    match pods.patch_status(&name.name, &PatchParams::default(), &patch).await {
        Ok(pod) => Ok(Some(pod)),
        Err(error) if status_code(&error) == Some(404) => Ok(None),
        Err(error) if matches!(status_code(&error), Some(409 | 422)) && explain(&error).contains("metadata.uid") => {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

/// With a `grace_seconds` of 0 the pod goes at once, and with `None` it has its own period. A pod that is already gone
/// is no error.
pub async fn delete(client: &Client, name: &PodName, uid: &PodUid, grace_seconds: Option<u32>) -> kube::Result<()> {
    let preconditions = Some(Preconditions { uid: Some(uid.to_string()), resource_version: None });
    let params = DeleteParams { grace_period_seconds: grace_seconds, preconditions, ..<_>::default() };
    match Api::<Pod>::namespaced(client.clone(), &name.namespace).delete(&name.name, &params).await {
        Err(error) if !matches!(status_code(&error), Some(404 | 409)) => Err(error),
        _ => Ok(()),
    }
}
