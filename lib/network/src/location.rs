//! Which network a node's pods are on.

use ipnet::IpNet;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum PodLocation {
    Unknown,
    /// On the operator's CNI network, or the node has no pod CIDR yet.
    Elsewhere,
    OnBridge(IpNet),
}
