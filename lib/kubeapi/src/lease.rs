//! The Lease by which a node shows that it is alive.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use serde_json::json;

pub const RENEWAL_PERIOD: Duration = Duration::from_secs(10);
const DURATION_SECONDS: u32 = 40;

/// Creates the Lease if it does not exist. It belongs to the Node with this UID, and is deleted with it.
pub async fn renew(client: &Client, node: &str, node_uid: &str) -> kube::Result<Lease> {
    let owner = json!({"apiVersion": "v1", "kind": "Node", "name": node, "uid": node_uid});
    let lease = json!({
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": {"name": node, "ownerReferences": [owner]},
        "spec": {"holderIdentity": node, "leaseDurationSeconds": DURATION_SECONDS, "renewTime": MicroTime(Timestamp::now())},
    });
    let leases = Api::<Lease>::namespaced(client.clone(), "kube-node-lease");
    leases.patch(node, &PatchParams::apply("mesolet").force(), &Patch::Apply(lease)).await
}
