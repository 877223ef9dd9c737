//! Connects the pods of one node, through CNI.
//!
//! Pods are on mesolet's bridge or on the operator's network. `--pod-network` says which, and without it the node's
//! files do. A CRI runtime runs the plugins itself, so there mesolet only supplies the bridge's file. For Docker it also
//! runs the plugins.
//!
//! - `pod_network`: what a node asks of its runtime; `pod_cidr`: the choice of network.
//! - `config`: the operator's configuration; `bridge`: mesolet's own network.
//! - `plugins`: running plugins; `attachment`: adding a sandbox to a network, and the record from which that is undone.
//! - `status`, `gc`: the calls of CNI 1.1 about a whole network.
//! - `leases`: which nodes use a bridge; `orphans`: removing one that none uses.
//! - `pod_annotations`: what plugins are told from a pod's annotations.

pub mod attachment;
mod bridge;
pub mod config;
mod error;
pub mod gc;
mod leases;
pub mod orphans;
mod plugins;
mod pod_annotations;
mod pod_cidr;
mod pod_network;
mod status;

use std::path::Path;

use mesolet_config::{NetworkOptions, PodNetworkMode};

pub use self::bridge::Bridge;
pub use self::error::Error;
pub use self::leases::{bridge_name, is_bridge_name};
pub use self::pod_cidr::PodCidr;
pub use self::pod_network::{NetworkProblem, NodeState, PodNetwork};
pub use self::status::status;

/// Refuses flags that cannot work, and warns of flags that have no effect.
pub fn validate(options: &NetworkOptions) -> Result<(), Error> {
    check_flags(options)?;
    let has_bridge = options.pod_cidr.is_some() || options.await_pod_cidr;
    if !has_bridge && (options.hairpin_mode.is_some() || options.network_plugin_mtu.is_some()) {
        tracing::warn!("--hairpin-mode and --network-plugin-mtu have no effect without a bridge on --pod-cidr");
    }
    Ok(())
}

/// Refuses flags that cannot work on any node.
pub fn check_flags(options: &NetworkOptions) -> Result<(), Error> {
    if options.pod_cidr.is_some_and(|cidr| cidr.prefix_len() + 2 > cidr.max_prefix_len()) {
        return Err(Error::PodCidrTooSmall);
    }
    if !options.uses_cni()
        && (options.pod_cidr.is_some() || options.cni_conf_dir.is_some() || options.pod_network.is_some())
    {
        return Err(Error::CniDisabled);
    }
    if options.pod_network == Some(PodNetworkMode::Cni) && (options.pod_cidr.is_some() || options.await_pod_cidr) {
        return Err(Error::RangeWithoutBridge);
    }
    Ok(())
}

/// Whether a running node can take up `mode` with its pods staying on the network that they have.
pub fn check_takeover(mode: PodNetworkMode, conf_dir: &Path) -> Result<(), Error> {
    match (mode, config::files(conf_dir)?.into_iter().next()) {
        (PodNetworkMode::Mesolet, Some(file)) => Err(Error::ForeignConfig(file)),
        (PodNetworkMode::Cni, None) if leases::bridges().any(|bridge| leases::any(&bridge)) => Err(Error::PodsOnBridge),
        _ => Ok(()),
    }
}
