//! Why a pod could not be connected or disconnected.

use std::io;
use std::path::PathBuf;

use ipnet::IpNet;

pub(super) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("--pod-cidr has no room for a gateway and a pod; give a wider range, such as 10.244.0.0/24")]
    PodCidrTooSmall,
    #[error("--pod-cidr, --cni-conf-dir and --pod-network need --network-plugin cni; change it, or leave them out")]
    CniDisabled,
    #[error("the cluster gave this node the pod CIDR {assigned}, but --pod-cidr says {flag}; leave the flag out")]
    PodCidrConflict { assigned: IpNet, flag: IpNet },
    #[error(
        "network is not ready: this node has no pod CIDR yet; run kube-controller-manager with --allocate-node-cidrs, \
         or install a CNI network and give --pod-network cni"
    )]
    NoPodCidr,
    #[error(
        "the pod network is not set up: there is no CNI configuration in {0}; install one, or give --pod-cidr for a \
         bridge on this machine"
    )]
    NoConfig(PathBuf),
    #[error(
        "--pod-cidr and --await-pod-cidr are for mesolet's own network; leave them out, or give --pod-network mesolet"
    )]
    RangeWithoutBridge,
    #[error(
        "pods belong on mesolet's own network, but {0} configures another, outside mesolet's policies; remove the \
         file, or give the scheduler --pod-network cni and restart the node"
    )]
    ForeignConfig(PathBuf),
    #[error(
        "cni plugin not initialized: there is no CNI configuration in {0}; install the network, or give the scheduler \
         --pod-network mesolet and restart the node"
    )]
    NotInstalled(PathBuf),
    #[error(
        "the node's pods are on mesolet's bridge, and --pod-network is cni; upgrade with --pod-network mesolet, and \
         change the network afterwards"
    )]
    PodsOnBridge,
    #[error("{file} is not a CNI configuration: {cause}; correct or remove it")]
    InvalidConfig { file: PathBuf, cause: io::Error },
    #[error(
        "the runtime's pods are on another range than {cidr}: the one in {file}. If this Node's range has changed, \
         that passes once its pods have moved; if they are another node's, give this one a runtime of its own"
    )]
    OtherBridgeInUse { cidr: IpNet, file: PathBuf },
    #[error(
        "the CNI network {network} cannot map host ports; add the portmap plugin to it, with the portMappings \
         capability"
    )]
    NoPortMapping { network: String },
    #[error(
        "the CNI plugin {plugin:?} is not in {search_path}; install it (Debian: containernetworking-plugins), or give \
         --cni-bin-dir"
    )]
    PluginMissing { plugin: String, search_path: String },
    /// `cause` is usually the plugin's own message.
    #[error("the CNI plugin {plugin} failed {action}: {cause}")]
    PluginFailed { plugin: String, action: String, cause: String },
    #[error("the CNI network {network} gave the pod no address; check its \"ipam\"")]
    NoAddress { network: String },
    #[error("cannot {verb} {path}: {cause}")]
    File { verb: &'static str, path: PathBuf, cause: io::Error },
    #[error("cannot remove the bridges that no pod uses: {0}")]
    Orphans(io::Error),
    /// From `atomic_file`, whose errors name the path.
    #[error(transparent)]
    Write(io::Error),
    #[error(transparent)]
    Bandwidth(#[from] super::pod_annotations::InvalidBandwidth),
}
