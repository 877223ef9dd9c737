//! The call that evicts a pod within its disruption budgets.

use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, EvictParams, Preconditions};
use kube::{Api, Client, ResourceExt};

/// A budget that allows no disruption answers 429.
pub(super) async fn evict(client: &Client, pod: &Pod) -> kube::Result<()> {
    let preconditions = Some(Preconditions { uid: pod.uid(), resource_version: None });
    let delete_options = Some(DeleteParams { preconditions, ..DeleteParams::default() });
    let pods = Api::<Pod>::namespaced(client.clone(), &pod.namespace().unwrap_or_default());
    pods.evict(&pod.name_any(), &EvictParams { delete_options, ..EvictParams::default() }).await.map(drop)
}
