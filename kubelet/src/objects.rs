//! The objects that a pod refers to, wherever they come from.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{
    ConfigMap, PersistentVolume, PersistentVolumeClaim, Secret, Service, ServiceAccountTokenProjection,
};
use mesolet_pod::Companions;

#[derive(Debug, thiserror::Error)]
pub(crate) enum ObjectError {
    #[error("{} {name:?} not found", kind.to_string().to_lowercase())]
    NotFound { kind: Kind, name: String },
    #[error("only a pod from an API server can have a token")]
    TokenNeedsApiServer,
    #[error("only a pod from an API server can have a claim")]
    ClaimNeedsApiServer,
    /// The error of the [`Objects`] implementation.
    #[error(transparent)]
    Lookup(Box<dyn std::error::Error + Send + Sync>),
}

impl ObjectError {
    pub(crate) fn lookup(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Lookup(error.into())
    }
}

/// Looks in the pod's own namespace. `Ok(None)` means that there is no such object, and `Err` that no one knows.
#[async_trait]
pub(crate) trait Objects: Send + Sync {
    async fn config_map(&self, name: &str) -> Result<Option<Arc<ConfigMap>>, ObjectError>;
    async fn secret(&self, name: &str) -> Result<Option<Arc<Secret>>, ObjectError>;

    /// Those that the pod's containers are told of. A later one wins a name.
    async fn services(&self) -> Result<Vec<Arc<Service>>, ObjectError> {
        Ok(Vec::new())
    }

    async fn token(&self, _wanted: &ServiceAccountTokenProjection) -> Result<String, ObjectError> {
        Err(ObjectError::TokenNeedsApiServer)
    }

    /// Only a claim that is bound.
    async fn claim(&self, _name: &str) -> Result<Claim, ObjectError> {
        Err(ObjectError::ClaimNeedsApiServer)
    }

    /// Returns when something that was read should be read again. Cancel-safe.
    async fn changed(&self) {
        std::future::pending().await
    }
}

#[derive(Clone)]
pub(crate) struct Claim {
    pub(crate) claim: Arc<PersistentVolumeClaim>,
    pub(crate) volume: Arc<PersistentVolume>,
}

#[async_trait]
impl Objects for Companions {
    async fn config_map(&self, name: &str) -> Result<Option<Arc<ConfigMap>>, ObjectError> {
        Ok(self.config_maps.iter().find(|map| map.metadata.name.as_deref() == Some(name)).cloned().map(Arc::new))
    }

    async fn secret(&self, name: &str) -> Result<Option<Arc<Secret>>, ObjectError> {
        Ok(self.secrets.iter().find(|secret| secret.metadata.name.as_deref() == Some(name)).cloned().map(Arc::new))
    }
}

/// What a pod takes keys and values from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    ConfigMap,
    /// Without its `binaryData`, which the environment does not see.
    ConfigMapText,
    Secret,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Secret { "Secret" } else { "ConfigMap" })
    }
}

impl Kind {
    /// An optional object that is missing has no keys.
    pub(crate) async fn read(
        self,
        objects: &dyn Objects,
        name: &str,
        optional: Option<bool>,
    ) -> Result<BTreeMap<String, Vec<u8>>, ObjectError> {
        let binary = |data: &Option<BTreeMap<String, ByteString>>| {
            data.iter().flatten().map(|(key, value)| (key.clone(), value.0.clone())).collect::<BTreeMap<_, _>>()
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
