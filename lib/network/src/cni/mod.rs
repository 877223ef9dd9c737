//! Connects the pods of one node, through CNI.
//!
//! A CRI runtime runs the plugins itself, so there mesolet only supplies a bridge if the operator has configured no
//! network. For Docker it also runs the plugins.
//!
//! - `config`: the operator's configuration; `bridge`: mesolet's own network, and its addresses.
//! - `plugins`: running plugins; `attachment`: adding a sandbox to a network, and the record from which that is undone.
//! - `pod_annotations`: what plugins are told from a pod's annotations.

pub mod attachment;
mod bridge;
pub mod config;
mod error;
mod plugins;
mod pod_annotations;

use mesolet_config::NetworkOptions;

pub use self::bridge::{Bridge, PodCidr, PodNetwork};
pub use self::error::Error;

/// Refuses flags that cannot work, and warns of flags that have no effect.
pub fn validate(options: &NetworkOptions) -> Result<(), Error> {
    if options.pod_cidr.is_some_and(|cidr| cidr.prefix_len() + 2 > cidr.max_prefix_len()) {
        return Err(Error::PodCidrTooSmall);
    }
    if !options.uses_cni() && (options.pod_cidr.is_some() || options.cni_conf_dir.is_some()) {
        return Err(Error::CniDisabled);
    }
    let has_bridge = options.pod_cidr.is_some() || options.await_pod_cidr;
    if !has_bridge && (options.hairpin_mode.is_some() || options.network_plugin_mtu.is_some()) {
        tracing::warn!("--hairpin-mode and --network-plugin-mtu have no effect without a bridge on --pod-cidr");
    }
    Ok(())
}
