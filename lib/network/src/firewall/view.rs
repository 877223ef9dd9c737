//! What a node knows of the cluster's policies, namespaces and pods, from watches of the API server.

use std::collections::BTreeMap;
use std::future::pending;
use std::net::IpAddr;
use std::sync::Arc;

use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use k8s_openapi::api::core::v1::{ConfigMap, Namespace};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{Api, Client, ResourceExt};
use mesolet_config::Endpoints;
use mesolet_kubeapi::{Watched, watch_as};
use mesolet_pod::selector::Labels;

use crate::policy::{NAMESPACE, PodRecord, Policy};
use crate::protected;

const MAX_EVENTS_PER_CHANGE: usize = 4096;

/// A `None` value is treated as a deleted object, and a `None` key is ignored.
type Entry<K, V> = (Option<K>, Option<V>);

/// A map that a watch keeps up to date.
pub(super) struct WatchedMap<K, V> {
    events: BoxStream<'static, Watched<Entry<K, V>>>,
    kind: &'static str,
    /// `None` until the first list. Afterwards it stays as it is while the watch fails.
    pub(super) known: Option<Arc<BTreeMap<K, V>>>,
    /// Why there has been no list yet.
    pub(super) failure: Option<String>,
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

pub(super) fn policies(client: &Client) -> WatchedMap<(String, String), StoredPolicy> {
    let keep = |object: &NetworkPolicy| {
        let (uid, version) = (object.uid().unwrap_or_default(), object.resource_version().unwrap_or_default());
        let stored = StoredPolicy { policy: Policy::new(object), uid, version, created: object.creation_timestamp() };
        (Some((stored.policy.namespace.clone(), object.name_any())), Some(stored))
    };
    WatchedMap::new("NetworkPolicies", watch_as(Api::all(client.clone()), "", keep))
}

pub(super) fn namespaces(client: &Client) -> WatchedMap<String, Labels> {
    let keep = |object: &Namespace| (Some(object.name_any()), Some(object.labels().clone()));
    WatchedMap::new("Namespaces", watch_as(Api::all(client.clone()), "", keep))
}

pub(super) fn records(client: &Client) -> WatchedMap<IpAddr, PodRecord> {
    let keep = |object: &ConfigMap| (PodRecord::address(&object.name_any()), PodRecord::from_config_map(object));
    WatchedMap::new("the pods' records", watch_as(Api::namespaced(client.clone(), NAMESPACE), "", keep))
}

/// The one ConfigMap with this name.
pub(super) fn protected_endpoints(client: &Client, name: &str) -> WatchedMap<(), Endpoints> {
    let keep = |object: &ConfigMap| (Some(()), Some(protected::published(object)));
    let events = watch_as(Api::namespaced(client.clone(), NAMESPACE), &format!("metadata.name={name}"), keep);
    WatchedMap::new("the endpoints that are closed to pods", events)
}

impl<K: Ord + Clone, V: PartialEq + Clone> WatchedMap<K, V> {
    pub(super) fn new(kind: &'static str, events: BoxStream<'static, Watched<Entry<K, V>>>) -> Self {
        Self { events, kind, known: None, failure: None }
    }

    /// Waits for a change, and also takes those that are ready behind it. With no map it waits forever. Cancel-safe.
    pub(super) async fn changed(this: &mut Option<Self>) {
        let Some(this) = this else { return pending().await };
        while let Some(event) = this.events.next().await {
            if this.handle_event(event) {
                for _ in 0..MAX_EVENTS_PER_CHANGE {
                    let Some(Some(event)) = this.events.next().now_or_never() else { break };
                    this.handle_event(event);
                }
                return;
            }
        }
        pending().await
    }

    /// Returns whether anything has changed.
    fn handle_event(&mut self, event: Watched<Entry<K, V>>) -> bool {
        match (event, &mut self.known) {
            (Watched::Listed(entries), known) => {
                *known = Some(Arc::new(entries.into_iter().filter_map(|(key, value)| key.zip(value)).collect()));
                self.failure = None;
                true
            }
            (Watched::Applied((Some(key), Some(value))), Some(known)) => {
                known.get(&key) != Some(&value) && {
                    Arc::make_mut(known).insert(key, value);
                    true
                }
            }
            (Watched::Applied((Some(key), None)) | Watched::Deleted((Some(key), _)), Some(known)) => {
                Arc::make_mut(known).remove(&key).is_some()
            }
            (Watched::Failed(cause), None) => {
                let failure = Some(format!("cannot list {}: {cause}", self.kind));
                std::mem::replace(&mut self.failure, failure) != self.failure
            }
            _ => false,
        }
    }

    /// The map, or why it is not known.
    pub(super) fn get(&self) -> Result<Arc<BTreeMap<K, V>>, String> {
        let unlisted = || self.failure.clone().unwrap_or_else(|| format!("the node has not listed {} yet", self.kind));
        self.known.clone().ok_or_else(unlisted)
    }
}
