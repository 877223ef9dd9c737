//! Which network a node's pods are on.

use ipnet::IpNet;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum PodLocation {
    Unknown,
    /// On the operator's CNI network or the runtime's own, or the node has never had a pod CIDR.
    Elsewhere,
    OnBridge(IpNet),
}
