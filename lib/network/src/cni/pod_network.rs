//! What a node asks of the runtime that connects its pods.

use async_trait::async_trait;
use ipnet::IpNet;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NodeState {
    Running,
    /// The node has no pods, and will have none.
    Ended,
}

/// Why a new pod could not be connected.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NetworkProblem {
    /// The operator's network does not work, so the Node is not ready.
    NotReady(String),
    /// The agent's CNI files contradict `--pod-network mesolet`. Running pods are unaffected, so the Node stays ready,
    /// and has the condition `NetworkUnavailable`, which keeps only new pods away.
    Conflict(String),
}

impl NetworkProblem {
    pub const CONFLICT_CONDITION: &str = "NetworkUnavailable";
    /// It tells mesolet's condition from that of a CNI network or a cloud.
    pub const CONFLICT_REASON: &str = "ConflictingCNIConfiguration";
}

/// Whatever connects a node's pods: in practice, the container runtime.
#[async_trait]
pub trait PodNetwork: Send + Sync {
    /// Supplies the pod CIDR that `--await-pod-cidr` waits for. Returns whether pods are on mesolet's bridge, rather
    /// than on a network that the operator configured.
    async fn set_pod_cidr(&self, cidr: IpNet) -> Result<bool, Box<dyn std::error::Error + Send + Sync>>;

    /// The range of mesolet's bridge, from `--pod-cidr` or the last [`Self::set_pod_cidr`], if the runtime puts or has
    /// put pods on it. `None` on the operator's network, and on the runtime's own.
    fn bridge_cidr(&self) -> Option<IpNet>;

    /// Why a new pod could not be connected, or `None` if it could. An error means that it is not known.
    async fn network_problem(&self) -> Result<Option<NetworkProblem>, Box<dyn std::error::Error + Send + Sync>>;

    /// Removes what no pod uses any more. It is cheap when there is nothing, so it may be called often.
    async fn collect_network_garbage(&self, node: NodeState) -> Result<(), Box<dyn std::error::Error + Send + Sync>>;
}
