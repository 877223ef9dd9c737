//! Which pods a drain evicts, and the call that evicts one within its disruption budgets.

use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, EvictParams, Preconditions};
use kube::{Api, Client, ResourceExt};

use super::pods::status::{is_controlled_by, is_mirror};

/// As for `kubectl drain`: a DaemonSet's pod or a static pod would only be created again.
pub(super) fn stays_in_drain(pod: &Pod) -> bool {
    is_mirror(pod) || is_controlled_by(pod, "DaemonSet")
}

/// A budget that allows no disruption answers 429.
pub(super) async fn evict(client: &Client, pod: &Pod) -> kube::Result<()> {
    let preconditions = Some(Preconditions { uid: pod.uid(), resource_version: None });
    let delete_options = Some(DeleteParams { preconditions, ..DeleteParams::default() });
    let pods = Api::<Pod>::namespaced(client.clone(), &pod.namespace().unwrap_or_default());
    pods.evict(&pod.name_any(), &EvictParams { delete_options, ..EvictParams::default() }).await.map(drop)
}
