//! The node's CSINode, which lists its CSI drivers. It has none, but storage controllers and autoscalers expect one for
//! every Node.

use std::time::Duration;

use k8s_openapi::api::storage::v1::CSINode;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use kube::api::{DeleteParams, PostParams, Preconditions};
use kube::{Api, Client, ResourceExt};
use mesolet_daemon::Backoff;
use mesolet_kubeapi::{explain, is_conflict_or_not_found};

const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(60));

/// Returns once the Node with this UID owns a CSINode.
pub(super) async fn ensure(client: &Client, name: &str, node_uid: &str) {
    let (api, mut backoff, mut warned) = (Api::all(client.clone()), RETRY_BACKOFF, false);
    while let Err(error) = try_ensure(&api, name, node_uid).await {
        if !is_conflict_or_not_found(&error) && !std::mem::replace(&mut warned, true) {
            tracing::warn!("cannot create the node's CSINode, and will keep trying: {}", explain(&error));
        }
        tokio::time::sleep(backoff.next_jittered()).await;
    }
}

async fn try_ensure(api: &Api<CSINode>, name: &str, node_uid: &str) -> kube::Result<()> {
    if let Some(found) = api.get_opt(name).await? {
        if found.owner_references().iter().any(|owner| owner.kind == "Node" && owner.uid == node_uid) {
            return Ok(());
        }
        // It is that of an earlier Node with this name, so the garbage collector is about to delete it.
        let preconditions = Some(Preconditions { uid: found.uid(), resource_version: None });
        api.delete(name, &DeleteParams { preconditions, ..DeleteParams::default() }).await?;
    }
    let [api_version, kind, name, uid] = ["v1", "Node", name, node_uid].map(str::to_owned);
    let owner = OwnerReference { api_version, kind, name: name.clone(), uid, ..OwnerReference::default() };
    let metadata = ObjectMeta { name: Some(name), owner_references: Some(vec![owner]), ..ObjectMeta::default() };
    api.create(&PostParams::default(), &CSINode { metadata, ..CSINode::default() }).await.map(drop)
}
