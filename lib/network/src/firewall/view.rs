//! What a node knows of the cluster, from watches of the API server.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{Api, Client, ResourceExt};
use mesolet_config::Endpoints;
use mesolet_kubeapi::watch_as;
use mesolet_pod::selector::Labels;

use super::watched_map::WatchedMap;
use crate::policy::{NAMESPACE, Namespaces, PodRecord, Policy};
use crate::protected;

/// Each watch starts when its objects are first asked for. Until they are listed, the answer is an error that says why.
#[derive(Default)]
pub(super) struct ClusterView {
    namespaces: Option<WatchedMap<String, Labels>>,
    policies: Option<WatchedMap<(String, String), StoredPolicy>>,
    /// Watched only while there is a policy, since every pod's start and end is an event for every node.
    records: Option<WatchedMap<IpAddr, PodRecord>>,
    protected: Option<WatchedMap<(), Endpoints>>,
    has_given_snapshot: bool,
}

#[derive(Clone, PartialEq)]
pub(super) struct StoredPolicy {
    pub(super) policy: Policy,
    pub(super) uid: String,
    pub(super) version: String,
    pub(super) created: Option<Time>,
}

/// By namespace and name.
pub(super) type Policies = BTreeMap<(String, String), StoredPolicy>;

/// All that the policy table is made from.
#[derive(Clone)]
pub(super) struct PolicySnapshot {
    pub(super) pod_cidr: IpNet,
    pub(super) policies: Arc<Policies>,
    pub(super) namespaces: Arc<Namespaces>,
    pub(super) records: Arc<BTreeMap<IpAddr, PodRecord>>,
}

impl ClusterView {
    /// Cancel-safe.
    pub(super) async fn changed(&mut self) {
        tokio::select! {
            () = WatchedMap::changed(&mut self.namespaces) => {}
            () = WatchedMap::changed(&mut self.policies) => {}
            () = WatchedMap::changed(&mut self.records) => {}
            () = WatchedMap::changed(&mut self.protected) => {}
        }
    }

    pub(super) fn namespaces(&mut self, client: &Client) -> Result<Arc<Namespaces>, String> {
        self.namespaces.get_or_insert_with(|| namespaces(client)).get()
    }

    /// `None` if there is no such ConfigMap.
    pub(super) fn protected_endpoints(
        &mut self,
        client: &Client,
        config_map: &str,
    ) -> Result<Option<Endpoints>, String> {
        Ok(self.protected.get_or_insert_with(|| protected_endpoints(client, config_map)).get()?.get(&()).cloned())
    }

    pub(super) fn policy_snapshot(
        &mut self,
        client: &Client,
        pod_cidr: IpNet,
        has_records: bool,
    ) -> Result<PolicySnapshot, String> {
        let namespaces = self.namespaces(client);
        let policies = self.policies.get_or_insert_with(|| policies(client)).get()?;
        let records = if policies.is_empty() || !has_records {
            self.records = None;
            <_>::default()
        } else {
            let records = self.records.get_or_insert_with(|| records(client));
            // If the records cannot be listed, the cluster's first policy still isolates its pods, and its selectors
            // match no other node's pod. A new process waits instead, since the kernel has the previous one's rules.
            if records.has_failed() && self.has_given_snapshot { <_>::default() } else { records.get()? }
        };
        let snapshot = PolicySnapshot { pod_cidr, policies, namespaces: namespaces?, records };
        self.has_given_snapshot = true;
        Ok(snapshot)
    }
}

fn policies(client: &Client) -> WatchedMap<(String, String), StoredPolicy> {
    let keep = |object: &NetworkPolicy| {
        let (uid, version) = (object.uid().unwrap_or_default(), object.resource_version().unwrap_or_default());
        let stored = StoredPolicy { policy: Policy::new(object), uid, version, created: object.creation_timestamp() };
        (Some((stored.policy.namespace.clone(), object.name_any())), Some(stored))
    };
    WatchedMap::new("NetworkPolicies", watch_as(Api::all(client.clone()), "", keep))
}

fn namespaces(client: &Client) -> WatchedMap<String, Labels> {
    let keep = |object: &Namespace| (Some(object.name_any()), Some(object.labels().clone()));
    WatchedMap::new("Namespaces", watch_as(Api::all(client.clone()), "", keep))
}

fn records(client: &Client) -> WatchedMap<IpAddr, PodRecord> {
    let keep = |object: &ConfigMap| (PodRecord::address(&object.name_any()), PodRecord::from_config_map(object));
    WatchedMap::new("the pods' records", watch_as(Api::namespaced(client.clone(), NAMESPACE), "", keep))
}

/// The one ConfigMap with this name.
fn protected_endpoints(client: &Client, name: &str) -> WatchedMap<(), Endpoints> {
    let keep = |object: &ConfigMap| (Some(()), Some(protected::published(object)));
    let events = watch_as(Api::namespaced(client.clone(), NAMESPACE), &format!("metadata.name={name}"), keep);
    WatchedMap::new("the endpoints that are closed to pods", events)
}
