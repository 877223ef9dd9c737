//! A pod with the ConfigMaps and Secrets that it refers to.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{ConfigMap, Pod, Secret};

use crate::PodUid;

/// A defaulted, valid pod with its UID, and the ConfigMaps and Secrets that came with it. Cheap to clone.
#[derive(Clone, Debug, PartialEq)]
pub struct PodBundle {
    uid: PodUid,
    pod: Arc<Pod>,
    objects: Arc<ReferencedObjects>,
}

/// The ConfigMaps and Secrets of the pod's namespace that it refers to, where no API server holds them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ReferencedObjects {
    pub config_maps: Vec<ConfigMap>,
    /// With `stringData` already folded into `data`.
    pub secrets: Vec<Secret>,
}

impl PodBundle {
    /// Writes `uid` into the pod's metadata, so that the two never differ.
    pub fn new(uid: PodUid, mut pod: Pod, objects: ReferencedObjects) -> Self {
        pod.metadata.uid = Some(uid.to_string());
        Self { uid, pod: Arc::new(pod), objects: Arc::new(objects) }
    }

    /// For a pod from an API server, which already has its UID. The pod is not copied.
    pub fn from_api_server(pod: Arc<Pod>) -> Option<Self> {
        Some(Self { uid: PodUid::new(pod.metadata.uid.clone()?).ok()?, pod, objects: Arc::default() })
    }

    pub fn uid(&self) -> &PodUid {
        &self.uid
    }

    pub fn pod(&self) -> &Arc<Pod> {
        &self.pod
    }

    pub fn referenced_objects(&self) -> &Arc<ReferencedObjects> {
        &self.objects
    }
}
