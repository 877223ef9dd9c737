//! The contents of the checkpoint's files. Their serialized names are a stored format.

use std::time::Duration;

use k8s_openapi::api::core::v1::{ContainerStatus, Pod, PodStatus};
use mesolet_contract::identity::IssuedCertificates;
use mesolet_contract::{Envelope, KubeletSettings, OfferedPorts};
use mesolet_pod::PodBundle;
use serde::{Deserialize, Serialize};

use crate::machine::AgentResources;

/// The node, as the agent's `SUBSCRIBED` event describes it. It is checkpointed, so that a restarted child need not
/// wait for the agent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct NodeInfo {
    pub(crate) node_name: String,
    pub(crate) hostname: String,
    #[serde(rename = "cadvisor")]
    pub(crate) resources: AgentResources,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct NodeState {
    #[serde(rename = "placement")]
    pub(crate) node_info: Option<NodeInfo>,
    pub(crate) settings: Option<KubeletSettings>,
    /// Since boot.
    pub(crate) disconnected_since: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct SavedPod {
    pub(crate) envelope: Envelope,
    pub(crate) revision: u64,
    pub(crate) ports: OfferedPorts,
    /// The names of its task's persistent volumes.
    pub(crate) volumes: Vec<String>,
    /// The containers that have passed their probes. Empty for an API server's pod, whose status holds that.
    pub(crate) probed: Vec<ContainerStatus>,
}

impl SavedPod {
    /// The pod as the kubelet gets it: with its ports from the offer, and the results of its probes.
    pub(crate) fn for_kubelet(&self) -> PodBundle {
        let bundle = self.ports.apply(&self.envelope.bundle);
        if self.probed.is_empty() {
            return bundle;
        }
        let status = Some(PodStatus { container_statuses: Some(self.probed.clone()), ..PodStatus::default() });
        PodBundle::new(
            bundle.uid().clone(),
            Pod { status, ..Pod::clone(bundle.pod()) },
            (**bundle.referenced_objects()).clone(),
        )
    }
}

/// The node's private key, and the certificates for it.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SavedIdentity {
    pub(crate) key: String,
    pub(crate) grant: Option<IssuedCertificates>,
    /// Seconds since the epoch.
    pub(crate) renew_at: u64,
}

/// The upgrade that a child exits for. The supervisor starts the next child from it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PendingUpgrade {
    /// A new program is in the sandbox.
    pub(crate) fetched: bool,
    pub(crate) args: Vec<String>,
    #[serde(rename = "patience_seconds")]
    pub(crate) timeout_seconds: u64,
    pub(crate) settings: KubeletSettings,
    /// The settings to roll back to. They carry the new generation, so that no later task applies the failed settings
    /// again.
    pub(crate) former_settings: KubeletSettings,
}
