//! What the scheduler's flags ask of the cluster's network, as far as permissions and events depend on it.

use mesolet_config::{ClusterNetworkOptions, NetworkOptions, PodNetworkMode};

use crate::framework::Framework;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NetworkFeatures {
    pub needs_kube_proxy_permissions: bool,
    pub policy: PolicyEnforcement,
    /// The scheduler's `--load-balancers`. It is no node's setting, so [`Self::new`] takes it to be on.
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
    pub fn new(pods: &NetworkOptions, cluster: &ClusterNetworkOptions) -> Self {
        let policy = match pods.cluster_mode() {
            None => PolicyEnforcement::RuntimeNetwork,
            Some(PodNetworkMode::Cni) => PolicyEnforcement::LeftToCni,
            _ if cluster.network_policy => PolicyEnforcement::Enforced,
            _ => PolicyEnforcement::TurnedOff,
        };
        Self { needs_kube_proxy_permissions: cluster.needs_kube_proxy_permissions(), policy, load_balancers: true }
    }

    pub(crate) fn of(framework: &Framework) -> Self {
        let executor = &framework.node_config.executor;
        Self::new(&executor.runtime.network, &executor.network)
    }
}

impl PolicyEnforcement {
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
