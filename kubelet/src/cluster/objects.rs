//! What one pod reads from the API server.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1 as api;
use kube::{Api, Resource};
use mesolet_daemon::Backoff;
use mesolet_kubeapi::{explain, status_code};
use mesolet_pod::PodExt;
use mesolet_pod::selector::NodeAffinity;
use serde::de::DeserializeOwned;
use tokio::sync::Notify;

use super::Cluster;
use super::tokens::Tokens;
use super::watched::{Watched, Watches};
use crate::objects::{Claim, ObjectError, Objects};
use crate::sync::lock;

type Held<K> = Mutex<BTreeMap<String, Arc<Watched<K>>>>;

pub(crate) struct ApiObjects {
    cluster: Arc<Cluster>,
    /// Only what never changes is read from it.
    pod: Arc<api::Pod>,
    config_maps: Held<api::ConfigMap>,
    secrets: Held<api::Secret>,
    tokens: Tokens,
    claims: Mutex<BTreeMap<String, Claim>>,
    changed: Arc<Notify>,
}

impl ApiObjects {
    pub(crate) fn new(cluster: Arc<Cluster>, pod: Arc<api::Pod>) -> Self {
        let (config_maps, secrets, tokens, claims, changed) = Default::default();
        let objects = Self { cluster, pod, config_maps, secrets, tokens, claims, changed };
        // Begun now, so that the list is there by the time a container needs it.
        objects.watched_services();
        objects
    }

    fn namespaced<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(&self) -> Api<K> {
        Api::namespaced(self.cluster.client.clone(), &self.pod.full_name().namespace)
    }

    fn watched_services(&self) -> &Watched<api::Service> {
        let all = || Api::all(self.cluster.client.clone());
        self.cluster.services.get_or_init(|| Watched::start(all(), "spec.clusterIP!=None"))
    }

    /// A pod may name its node itself, and the volume's path there would be some other directory. A Mesos volume needs
    /// no check, since it comes with the pod's task.
    async fn check_node_affinity(&self, volume: &api::PersistentVolume) -> Result<(), String> {
        let spec = volume.spec.as_ref().filter(|spec| spec.csi.is_none());
        let Some(required) = spec.and_then(|spec| spec.node_affinity.as_ref()?.required.as_ref()) else {
            return Ok(());
        };
        let name = self.pod.pod_spec().node_name.as_deref().unwrap_or_default();
        let node = Api::<api::Node>::all(self.cluster.client.clone()).get(name).await;
        let labels =
            node.map_err(|error| format!("cannot read the Node's labels: {}", explain(&error)))?.metadata.labels;
        let matches = NodeAffinity::new(Some(required)).matches(name, &labels.unwrap_or_default());
        matches.then_some(()).ok_or_else(|| "NodeAffinity check failed: no matching NodeSelectorTerms".to_owned())
    }

    /// A node may watch such objects only one by one, by name.
    async fn one<K>(&self, watches: &Watches<K>, held: &Held<K>, name: &str) -> Result<Option<Arc<K>>, String>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
        K: Clone + DeserializeOwned + Debug + Send + Sync + 'static,
    {
        let start = || watches.of(self.namespaced(), &format!("metadata.name={name}"));
        let watched = lock(held).entry(name.to_owned()).or_insert_with(start).clone();
        // The first list is no change, so wait for it before listening, and read again after.
        watched.read(|_| ()).await.inspect_err(|_| watched.tell(&self.changed))?;
        watched.tell(&self.changed);
        watched.read(|found| found.values().next().cloned()).await
    }
}

#[async_trait]
impl Objects for ApiObjects {
    async fn config_map(&self, name: &str) -> Result<Option<Arc<api::ConfigMap>>, ObjectError> {
        self.one(&self.cluster.config_maps, &self.config_maps, name).await.map_err(ObjectError::lookup)
    }

    async fn secret(&self, name: &str) -> Result<Option<Arc<api::Secret>>, ObjectError> {
        self.one(&self.cluster.secrets, &self.secrets, name).await.map_err(ObjectError::lookup)
    }

    async fn services(&self) -> Result<Vec<Arc<api::Service>>, ObjectError> {
        let (own, links) = (self.pod.full_name().namespace, self.pod.pod_spec().enable_service_links != Some(false));
        let api_server = ("default".to_owned(), "kubernetes".to_owned());
        let visible = self.watched_services().read(|all| {
            let linked =
                all.range((own.clone(), String::new())..).take_while(|((namespace, _), _)| links && *namespace == own);
            all.get(&api_server).into_iter().chain(linked.map(|(_, service)| service)).cloned().collect()
        });
        visible
            .await
            .map_err(|cause| ObjectError::lookup(format!("services have not yet been read at least once: {cause}")))
    }

    async fn token(&self, wanted: &api::ServiceAccountTokenProjection) -> Result<String, ObjectError> {
        self.tokens.get(&self.cluster.client, &self.pod, wanted).await.map_err(ObjectError::lookup)
    }

    async fn claim(&self, name: &str) -> Result<Claim, ObjectError> {
        if let Some(known) = lock(&self.claims).get(name) {
            return Ok(known.clone());
        }
        let failed = |error| {
            ObjectError::lookup(format!(
                "error processing PVC {}/{name}: {}",
                self.pod.full_name().namespace,
                explain(&error)
            ))
        };
        let (claims, volumes) =
            (self.namespaced::<api::PersistentVolumeClaim>(), Api::all(self.cluster.client.clone()));
        let claim = once_authorized(|| claims.get(name)).await.map_err(failed)?;
        let bound = claim.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Bound"));
        let volume = claim.spec.as_ref().and_then(|spec| spec.volume_name.as_deref()).filter(|_| bound);
        let volume = volume.ok_or_else(|| ObjectError::lookup(format!("PVC {name} is not bound")))?;
        let volume: api::PersistentVolume = once_authorized(|| volumes.get(volume)).await.map_err(failed)?;
        let owner = volume.spec.as_ref().and_then(|spec| spec.claim_ref.as_ref()).and_then(|claim| claim.uid.as_ref());
        if owner != claim.metadata.uid.as_ref() {
            return Err(ObjectError::lookup(format!("the volume of PVC {name} is bound to another claim")));
        }
        self.check_node_affinity(&volume).await.map_err(ObjectError::lookup)?;
        let found = Claim { claim: Arc::new(claim), volume: Arc::new(volume) };
        lock(&self.claims).insert(name.to_owned(), found.clone());
        Ok(found)
    }

    async fn changed(&self) {
        tokio::select! {
            () = self.changed.notified() => {}
            () = self.tokens.due() => {}
        }
    }
}

/// The Node authorizer learns of a binding a moment after the node does, so a refusal is tried again at once.
pub(super) async fn once_authorized<T, F: Future<Output = kube::Result<T>>>(call: impl Fn() -> F) -> kube::Result<T> {
    let mut backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(250));
    for _ in 0..8 {
        match call().await {
            Err(error) if status_code(&error) == Some(403) => tokio::time::sleep(backoff.next_delay()).await,
            result => return result,
        }
    }
    call().await
}
