//! Why a pod could not be connected or disconnected.

use std::io;
use std::path::PathBuf;

use ipnet::IpNet;

pub(super) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("--pod-cidr has no room for a gateway and a pod; give a wider range, such as 10.244.0.0/24")]
    PodCidrTooSmall,
    #[error("--pod-cidr and --cni-conf-dir need --network-plugin cni; change it, or leave them out")]
    CniDisabled,
    #[error("the cluster gave this node the pod CIDR {assigned}, but --pod-cidr says {flag}; leave the flag out")]
    PodCidrConflict { assigned: IpNet, flag: IpNet },
    #[error(
        "network is not ready: this node has no pod CIDR yet; run kube-controller-manager with --allocate-node-cidrs, \
         or install a CNI network"
    )]
    NoPodCidr,
    #[error(
        "the pod network is not set up: there is no CNI configuration in {0}; install one, or give --pod-cidr for a \
         bridge on this machine"
    )]
    NoConfig(PathBuf),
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
    #[error("the CNI plugin {plugin} failed to {command} the pod: {cause}")]
    PluginFailed { plugin: String, command: String, cause: String },
    #[error("the CNI network {network} gave the pod no address; check its \"ipam\"")]
    NoAddress { network: String },
    #[error("cannot {verb} {path}: {cause}")]
    File { verb: &'static str, path: PathBuf, cause: io::Error },
    /// From `atomic_file`, whose errors name the path.
    #[error(transparent)]
    Write(io::Error),
    #[error(transparent)]
    Bandwidth(#[from] super::pod_annotations::InvalidBandwidth),
}
