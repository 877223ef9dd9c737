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

use std::path::PathBuf;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

const CONF_DIR: &str = "/etc/cni/net.d";
const BIN_DIRS: [&str; 3] = ["/opt/cni/bin", "/usr/lib/cni", "/usr/libexec/cni"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum NetworkPlugin {
    /// Docker's own bridge, or whatever the CRI runtime is configured with
    Runtime,
    /// The first configuration in --cni-conf-dir, or else a bridge on --pod-cidr
    Cni,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum HairpinMode {
    #[default]
    HairpinVeth,
    PromiscuousBridge,
    None,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, clap::Args, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NetworkOptions {
    /// What connects pods [default: cni with --pod-cidr or --cni-conf-dir, else runtime]
    #[arg(long, value_enum)]
    pub network_plugin: Option<NetworkPlugin>,

    /// Where CNI configurations are [default: the CRI runtime's, or /etc/cni/net.d]
    #[arg(long, value_name = "DIR")]
    pub cni_conf_dir: Option<PathBuf>,

    /// Where CNI plugins are, on Docker [default: /opt/cni/bin,/usr/lib/cni,/usr/libexec/cni]
    #[arg(long, value_name = "DIR", value_delimiter = ',')]
    pub cni_bin_dir: Vec<PathBuf>,

    /// The addresses of a bridge that mesolet sets up when there is no CNI configuration
    #[arg(long, value_name = "CIDR")]
    pub pod_cidr: Option<IpNet>,

    /// Take those addresses from the node's API object; pods wait until it has some
    #[arg(long)]
    pub await_pod_cidr: bool,

    /// How a pod on that bridge reaches itself through a host port or Service [default: hairpin-veth]
    #[arg(long, value_enum)]
    pub hairpin_mode: Option<HairpinMode>,

    /// The MTU of that bridge [default: that of the default route]
    #[arg(long, value_name = "BYTES", value_parser = clap::value_parser!(u16).range(68..))]
    pub network_plugin_mtu: Option<u16>,
}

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

impl NetworkOptions {
    pub fn uses_cni(&self) -> bool {
        match self.network_plugin {
            Some(plugin) => plugin == NetworkPlugin::Cni,
            None => self.pod_cidr.is_some() || self.await_pod_cidr || self.cni_conf_dir.is_some(),
        }
    }

    pub(crate) fn conf_dir(&self) -> PathBuf {
        self.cni_conf_dir.clone().unwrap_or_else(|| CONF_DIR.into())
    }

    pub fn bin_dirs(&self) -> Vec<PathBuf> {
        if self.cni_bin_dir.is_empty() { BIN_DIRS.map(PathBuf::from).into() } else { self.cni_bin_dir.clone() }
    }

    /// Refuses flags that would have no effect.
    pub(crate) fn check(&self) -> crate::Result<()> {
        let refuse = |message: &str| Err(crate::Error::Failed(message.to_owned()));
        if self.pod_cidr.is_some_and(|cidr| cidr.prefix_len() + 2 > cidr.max_prefix_len()) {
            return refuse("--pod-cidr has no room for a gateway and a pod; give a wider range, such as 10.244.0.0/24");
        }
        if !self.uses_cni() && (self.pod_cidr.is_some() || self.cni_conf_dir.is_some()) {
            return refuse("--pod-cidr and --cni-conf-dir need --network-plugin cni; change it, or leave them out");
        }
        if self.pod_cidr.is_none()
            && !self.await_pod_cidr
            && (self.hairpin_mode.is_some() || self.network_plugin_mtu.is_some())
        {
            tracing::warn!("--hairpin-mode and --network-plugin-mtu have no effect without a bridge on --pod-cidr");
        }
        Ok(())
    }
}
