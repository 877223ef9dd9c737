//! The input from which a pod's sandbox, containers and volumes are configured.

use std::net::IpAddr;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use mesolet_config::KubeletConfig;
use mesolet_pod::PodUid;
use mesolet_runtime::RuntimeFeatures;

use crate::events::EventRecorder;
use crate::objects::Objects;
use crate::{LocalNode, MachineInfo};

/// One pod on this node, at one moment.
pub(crate) struct PodContext<'a> {
    pub(crate) node: &'a LocalNode,
    pub(crate) settings: Arc<KubeletConfig>,
    pub(crate) machine: MachineInfo,
    pub(crate) runtime: Arc<RuntimeFeatures>,
    pub(crate) uid: &'a PodUid,
    pub(crate) pod: &'a Pod,
    /// When the node first had the pod. `None` unless it came from an API server.
    pub(crate) seen: Option<Timestamp>,
    pub(crate) objects: &'a dyn Objects,
    /// Empty until there is a sandbox. A pod on the host's network has the node's address.
    pub(crate) pod_ips: &'a [IpAddr],
    pub(crate) events: &'a EventRecorder,
}
