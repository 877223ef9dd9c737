//! The API objects that a pod refers to. They come from an API server, or from the manifest that held the pod.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{
    ConfigMap, PersistentVolume, PersistentVolumeClaim, Pod, Secret, Service, ServiceAccountTokenProjection,
};
use mesolet_pod::ReferencedObjects;

type Result<T> = std::result::Result<T, ObjectError>;
/// The keys and values of a ConfigMap or Secret.
type Data = BTreeMap<String, Vec<u8>>;

#[derive(Debug, thiserror::Error)]
pub(crate) enum ObjectError {
    #[error("{} {name:?} not found", kind.to_string().to_lowercase())]
    NotFound { kind: ObjectKind, name: String },
    #[error("only a pod from an API server can have a token")]
    TokenNeedsApiServer,
    #[error("only a pod from an API server can have a claim")]
    ClaimNeedsApiServer,
    #[error("runtimeclass.node.k8s.io {0:?} not found")]
    NoRuntimeClass(String),
    /// The error of the [`Objects`] implementation.
    #[error(transparent)]
    Lookup(Box<dyn std::error::Error + Send + Sync>),
}

impl ObjectError {
    pub(crate) fn lookup(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Lookup(error.into())
    }
}

/// Looks objects up in the pod's own namespace. `Ok(None)` means that the object does not exist, and `Err` that the
/// lookup failed.
#[async_trait]
pub(crate) trait Objects: Send + Sync {
    async fn config_map(&self, name: &str) -> Result<Option<Arc<ConfigMap>>>;
    async fn secret(&self, name: &str) -> Result<Option<Arc<Secret>>>;

    /// The Services for which the pod's containers get environment variables. Of two with one name, the later wins.
    async fn services(&self) -> Result<Vec<Arc<Service>>> {
        Ok(Vec::new())
    }

    async fn token(&self, _projection: &ServiceAccountTokenProjection) -> Result<String> {
        Err(ObjectError::TokenNeedsApiServer)
    }

    /// Fails unless the claim is bound.
    async fn claim(&self, _name: &str) -> Result<Claim> {
        Err(ObjectError::ClaimNeedsApiServer)
    }

    /// The handler of the pod's RuntimeClass, `class`.
    async fn runtime_handler(&self, pod: &Pod, class: &str) -> Result<String> {
        mesolet_pod::runtime_handler(pod)
            .map(str::to_owned)
            .ok_or_else(|| ObjectError::NoRuntimeClass(class.to_owned()))
    }

    /// Returns when an object that was looked up has changed, or a token is due for renewal. Cancel-safe.
    async fn changed(&self) {
        std::future::pending().await
    }
}

/// A PersistentVolumeClaim, and the volume that it is bound to.
#[derive(Clone)]
pub(crate) struct Claim {
    pub(crate) claim: Arc<PersistentVolumeClaim>,
    pub(crate) volume: Arc<PersistentVolume>,
}

#[async_trait]
impl Objects for ReferencedObjects {
    async fn config_map(&self, name: &str) -> Result<Option<Arc<ConfigMap>>> {
        Ok(self.config_maps.iter().find(|map| map.metadata.name.as_deref() == Some(name)).cloned().map(Arc::new))
    }

    async fn secret(&self, name: &str) -> Result<Option<Arc<Secret>>> {
        Ok(self.secrets.iter().find(|secret| secret.metadata.name.as_deref() == Some(name)).cloned().map(Arc::new))
    }
}

/// The kinds of object from which a pod takes keys and values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ObjectKind {
    ConfigMap,
    /// A ConfigMap without its `binaryData`, which environment variables cannot use.
    ConfigMapText,
    Secret,
}

impl fmt::Display for ObjectKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Secret { "Secret" } else { "ConfigMap" })
    }
}

impl ObjectKind {
    /// An optional object that is missing has no keys.
    pub(crate) async fn read(self, objects: &dyn Objects, name: &str, optional: Option<bool>) -> Result<Data> {
        let binary = |data: &Option<BTreeMap<String, ByteString>>| {
            data.iter().flatten().map(|(key, value)| (key.clone(), value.0.clone())).collect::<Data>()
        };
        let found = match self {
            Self::Secret => objects.secret(name).await?.map(|secret| binary(&secret.data)),
            Self::ConfigMap | Self::ConfigMapText => objects.config_map(name).await?.map(|map| {
                let mut values = if self == Self::ConfigMap { binary(&map.binary_data) } else { BTreeMap::new() };
                values.extend(map.data.iter().flatten().map(|(key, value)| (key.clone(), value.clone().into_bytes())));
                values
            }),
        };
        match found {
            Some(values) => Ok(values),
            None if optional == Some(true) => Ok(BTreeMap::new()),
            None => Err(ObjectError::NotFound { kind: self, name: name.to_owned() }),
        }
    }
}
