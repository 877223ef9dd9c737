//! Reads one pod's ConfigMaps, Secrets, Services, tokens, claims and RuntimeClass from the API server.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1 as api;
use k8s_openapi::api::core::v1::ServiceAccountTokenProjection as TokenProjection;
use k8s_openapi::api::node::v1::RuntimeClass;
use kube::{Api, Resource};
use mesolet_kubeapi::explain;
use mesolet_pod::PodExt;
use mesolet_pod::selector::NodeAffinity;
use serde::de::DeserializeOwned;
use tokio::sync::Notify;

use super::cache::{NotListed, ObjectCache, SharedCaches};
use super::tokens::Tokens;
use super::{Cluster, retry_forbidden};
use crate::objects::{Claim, ObjectError, Objects};
use crate::sync::lock;

/// Pods' events quote these messages.
#[derive(Debug, thiserror::Error)]
enum ApiReadError {
    #[error("services have not yet been read at least once: {0}")]
    Services(NotListed),
    #[error("failed to fetch token: {}", explain(.0))]
    Token(kube::Error),
    #[error("error processing PVC {namespace}/{name}: {}", explain(cause))]
    Claim { namespace: String, name: String, cause: kube::Error },
    #[error("cannot read the pod's RuntimeClass: {}", explain(.0))]
    RuntimeClass(kube::Error),
    #[error("PVC {0} is not bound")]
    UnboundClaim(String),
    #[error("the volume of PVC {0} is bound to another claim")]
    BoundToOtherClaim(String),
    #[error("cannot read the Node's labels: {}", explain(.0))]
    Node(kube::Error),
    #[error("NodeAffinity check failed: no matching NodeSelectorTerms")]
    NodeAffinity,
}

impl From<ApiReadError> for ObjectError {
    fn from(error: ApiReadError) -> Self {
        Self::lookup(error)
    }
}

/// By the object's name. Holding a cache keeps its watch running.
type HeldCaches<K> = Mutex<BTreeMap<String, Arc<ObjectCache<K>>>>;
type Lookup<K> = Result<Option<Arc<K>>, ObjectError>;

pub(crate) struct ApiObjects {
    cluster: Arc<Cluster>,
    /// The pod's first version. Only its immutable fields are read.
    pod: Arc<api::Pod>,
    config_maps: HeldCaches<api::ConfigMap>,
    secrets: HeldCaches<api::Secret>,
    tokens: Tokens,
    claims: Mutex<BTreeMap<String, Claim>>,
    changed: Arc<Notify>,
}

impl ApiObjects {
    pub(crate) fn new(cluster: Arc<Cluster>, pod: Arc<api::Pod>) -> Self {
        let (config_maps, secrets, tokens, claims, changed) = Default::default();
        let objects = Self { cluster, pod, config_maps, secrets, tokens, claims, changed };
        // Start the watch now, so that the list is ready when a container needs it.
        objects.service_cache();
        objects
    }

    fn namespaced<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(&self) -> Api<K> {
        Api::namespaced(self.cluster.client.clone(), &self.pod.full_name().namespace)
    }

    fn service_cache(&self) -> &ObjectCache<api::Service> {
        let all = || Api::all(self.cluster.client.clone());
        self.cluster.services.get_or_init(|| ObjectCache::start(all(), "spec.clusterIP!=None"))
    }

    /// A pod can set `nodeName` itself, and on the wrong node the volume's path would be an unrelated directory. A CSI
    /// volume needs no check: it is mounted only if the kubelet's caller has provided it on this node.
    async fn check_node_affinity(&self, volume: &api::PersistentVolume) -> Result<(), ApiReadError> {
        let spec = volume.spec.as_ref().filter(|spec| spec.csi.is_none());
        let Some(required) = spec.and_then(|spec| spec.node_affinity.as_ref()?.required.as_ref()) else {
            return Ok(());
        };
        let name = self.pod.pod_spec().node_name.as_deref().unwrap_or_default();
        let node = Api::<api::Node>::all(self.cluster.client.clone()).get(name).await;
        let labels = node.map_err(ApiReadError::Node)?.metadata.labels.unwrap_or_default();
        if NodeAffinity::new(Some(required)).matches(name, &labels) { Ok(()) } else { Err(ApiReadError::NodeAffinity) }
    }

    /// The Node authorizer lets a node watch ConfigMaps and Secrets only one at a time, by name.
    async fn get_by_name<K>(&self, all: &SharedCaches<K>, held: &HeldCaches<K>, name: &str) -> Lookup<K>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
        K: Clone + DeserializeOwned + Debug + Send + Sync + 'static,
    {
        let start = || all.get_or_start(self.namespaced(), &format!("metadata.name={name}"));
        let cache = lock(held).entry(name.to_owned()).or_insert_with(start).clone();
        // The first list must not count as a change. So wait for it, then subscribe, then read again to miss nothing.
        let listed = cache.read(|_| ()).await;
        cache.subscribe(&self.changed);
        listed.map_err(ObjectError::lookup)?;
        cache.read(|found| found.values().next().cloned()).await.map_err(ObjectError::lookup)
    }
}

#[async_trait]
impl Objects for ApiObjects {
    async fn config_map(&self, name: &str) -> Lookup<api::ConfigMap> {
        self.get_by_name(&self.cluster.config_maps, &self.config_maps, name).await
    }

    async fn secret(&self, name: &str) -> Lookup<api::Secret> {
        self.get_by_name(&self.cluster.secrets, &self.secrets, name).await
    }

    async fn services(&self) -> Result<Vec<Arc<api::Service>>, ObjectError> {
        let (own_namespace, links) =
            (self.pod.full_name().namespace, self.pod.pod_spec().enable_service_links != Some(false));
        let api_server = ("default".to_owned(), "kubernetes".to_owned());
        let visible = self.service_cache().read(|all| {
            let from_namespace = all.range((own_namespace.clone(), String::new())..);
            let linked = from_namespace.take_while(|((namespace, _), _)| links && *namespace == own_namespace);
            all.get(&api_server).into_iter().chain(linked.map(|(_, service)| service)).cloned().collect()
        });
        Ok(visible.await.map_err(ApiReadError::Services)?)
    }

    async fn token(&self, projection: &TokenProjection) -> Result<String, ObjectError> {
        Ok(self.tokens.get(&self.cluster.client, &self.pod, projection).await.map_err(ApiReadError::Token)?)
    }

    async fn claim(&self, name: &str) -> Result<Claim, ObjectError> {
        if let Some(cached) = lock(&self.claims).get(name) {
            return Ok(cached.clone());
        }
        let failed =
            |cause| ApiReadError::Claim { namespace: self.pod.full_name().namespace, name: name.to_owned(), cause };
        let (claims, volumes) =
            (self.namespaced::<api::PersistentVolumeClaim>(), Api::all(self.cluster.client.clone()));
        let claim = retry_forbidden(|| claims.get(name)).await.map_err(failed)?;
        let bound = claim.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Bound"));
        let volume = claim.spec.as_ref().and_then(|spec| spec.volume_name.as_deref()).filter(|_| bound);
        let volume = volume.ok_or_else(|| ApiReadError::UnboundClaim(name.to_owned()))?;
        let volume: api::PersistentVolume = retry_forbidden(|| volumes.get(volume)).await.map_err(failed)?;
        let owner = volume.spec.as_ref().and_then(|spec| spec.claim_ref.as_ref()).and_then(|claim| claim.uid.as_ref());
        if owner != claim.metadata.uid.as_ref() {
            return Err(ApiReadError::BoundToOtherClaim(name.to_owned()).into());
        }
        self.check_node_affinity(&volume).await?;
        let found = Claim { claim: Arc::new(claim), volume: Arc::new(volume) };
        lock(&self.claims).insert(name.to_owned(), found.clone());
        Ok(found)
    }

    async fn runtime_handler(&self, _: &api::Pod, class: &str) -> Result<String, ObjectError> {
        let found = Api::<RuntimeClass>::all(self.cluster.client.clone()).get_opt(class).await;
        let found = found.map_err(ApiReadError::RuntimeClass)?;
        found.map(|found| found.handler).ok_or_else(|| ObjectError::NoRuntimeClass(class.to_owned()))
    }

    async fn changed(&self) {
        tokio::select! {
            () = self.changed.notified() => {}
            () = self.tokens.renewal_due() => {}
        }
    }
}
