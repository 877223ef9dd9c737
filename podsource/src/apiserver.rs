//! The pods that an API server has bound to one node.

use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::{Client, ResourceExt};
use mesolet_kubeapi::{Watched, watch_pods};
use mesolet_pod::{PodBundle, PodUid};
use tokio::sync::mpsc;

use crate::{Removal, Update};

pub struct ApiServerSource {
    client: Client,
    node: String,
}

impl ApiServerSource {
    pub fn new(client: Client, node: &str) -> Self {
        Self { client, node: node.to_owned() }
    }

    /// Forwards every change to the node's pods, except mirror pods. While the API server is unreachable it sends
    /// nothing, so the pods keep running. Returns when `updates` is closed.
    pub async fn run(self, updates: mpsc::Sender<Update>) {
        let mut changes = watch_pods(self.client, &format!("spec.nodeName={}", self.node));
        while let Some(change) = changes.next().await {
            let update = match change {
                Watched::Listed(pods) => Some(Update::Snapshot(pods.into_iter().filter_map(to_bundle).collect())),
                Watched::Applied(pod) => to_bundle(pod).map(Update::Upsert),
                Watched::Deleted(pod) => {
                    to_bundle(pod).map(|gone| Update::Remove(gone.uid().clone(), Removal::deleted_from_api_server()))
                }
                Watched::Failed(_) => None,
            };
            if let Some(update) = update
                && updates.send(update).await.is_err()
            {
                return;
            }
        }
    }
}

/// `None` for a mirror pod.
fn to_bundle(pod: Pod) -> Option<PodBundle> {
    let is_mirror = pod.annotations().contains_key("kubernetes.io/config.mirror");
    let uid = PodUid::new(pod.uid()?).ok().filter(|_| !is_mirror)?;
    Some(PodBundle::new(uid, pod, <_>::default()))
}
