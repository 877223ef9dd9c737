//! The pod network.
//!
//! A CRI runtime runs CNI plugins itself, so there mesolet only supplies a `bridge`, on the node's `range`, if there is
//! no `config`. On Docker it runs them too (`plugins`), and remembers what it set up (`attachment`). `ports` guards
//! host ports.

pub(crate) mod attachment;
pub(crate) mod bridge;
pub(crate) mod config;
mod plugins;
pub(crate) mod ports;
pub(crate) mod range;

pub use mesolet_config::{HairpinMode, NetworkOptions, NetworkPlugin};

/// The name of the CNI network that the operator has configured in `dir`, and the plugins that it runs.
pub fn installed_network(dir: &std::path::Path) -> crate::Result<Option<(String, Vec<String>)>> {
    Ok(config::installed(dir)?.map(|network| {
        let kinds = network
            .plugins
            .iter()
            .flat_map(|plugin| [plugin.get("type"), plugin.get("ipam").and_then(|ipam| ipam.get("type"))]);
        let kinds = kinds.filter_map(|kind| Some(kind?.as_str()?.to_owned())).collect();
        (network.name, kinds)
    }))
}

/// Refuses flags that would have no effect.
pub(crate) fn check(options: &NetworkOptions) -> crate::Result<()> {
    let refuse = |message: &str| Err(crate::Error::Failed(message.to_owned()));
    if options.pod_cidr.is_some_and(|cidr| cidr.prefix_len() + 2 > cidr.max_prefix_len()) {
        return refuse("--pod-cidr has no room for a gateway and a pod; give a wider range, such as 10.244.0.0/24");
    }
    if !options.uses_cni() && (options.pod_cidr.is_some() || options.cni_conf_dir.is_some()) {
        return refuse("--pod-cidr and --cni-conf-dir need --network-plugin cni; change it, or leave them out");
    }
    if options.pod_cidr.is_none()
        && !options.await_pod_cidr
        && (options.hairpin_mode.is_some() || options.network_plugin_mtu.is_some())
    {
        tracing::warn!("--hairpin-mode and --network-plugin-mtu have no effect without a bridge on --pod-cidr");
    }
    Ok(())
}
