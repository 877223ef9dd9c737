//! What the scheduler's flags ask of the cluster's network, as far as permissions and events depend on it.

use mesolet_config::{ClusterNetworkOptions, NetworkOptions, PodNetworkMode};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NetworkFeatures {
    pub needs_kube_proxy_permissions: bool,
    pub policy: PolicyEnforcement,
    /// No flag names the pod network, so `policy` assumes mesolet's, though the journal may name another.
    pub(crate) assumes_network: bool,
    pub load_balancers: bool,
}

/// Who enforces NetworkPolicies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PolicyEnforcement {
    /// mesolet's nodes.
    Enforced,
    /// Another CNI network, if it can.
    LeftToCni,
    /// Nobody, because of `--network-policy=false`.
    TurnedOff,
    /// Nobody, because pods are on the runtime's own network.
    RuntimeNetwork,
}

impl NetworkFeatures {
    pub fn new(pods: &NetworkOptions, cluster: &ClusterNetworkOptions, load_balancers: bool) -> Self {
        Self {
            needs_kube_proxy_permissions: cluster.needs_kube_proxy_permissions(),
            policy: PolicyEnforcement::new(pods, cluster),
            assumes_network: pods.cluster_mode().is_some() && pods.pod_network.is_none(),
            load_balancers,
        }
    }
}

impl PolicyEnforcement {
    pub(crate) fn new(pods: &NetworkOptions, cluster: &ClusterNetworkOptions) -> Self {
        match pods.cluster_mode() {
            None => Self::RuntimeNetwork,
            Some(PodNetworkMode::Cni) => Self::LeftToCni,
            _ if cluster.network_policy => Self::Enforced,
            _ => Self::TurnedOff,
        }
    }

    /// As it is stored in the [`LeaderRecord`](crate::LeaderRecord).
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Enforced => "enforced",
            Self::LeftToCni => "cni",
            Self::TurnedOff => "off",
            Self::RuntimeNetwork => "runtime",
        }
    }

    pub(crate) fn from_name(name: &str) -> Option<Self> {
        [Self::Enforced, Self::LeftToCni, Self::TurnedOff, Self::RuntimeNetwork]
            .into_iter()
            .find(|it| it.name() == name)
    }

    /// If nothing enforces policies, the reason.
    pub fn why_unenforced(self) -> Option<&'static str> {
        match self {
            Self::Enforced | Self::LeftToCni => None,
            Self::TurnedOff => Some("the scheduler runs with --network-policy=false"),
            Self::RuntimeNetwork => Some("the scheduler runs with --network-plugin=runtime"),
        }
    }
}
