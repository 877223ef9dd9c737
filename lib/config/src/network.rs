//! The network of a node's pods, and the node's part in the cluster's network.

use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{Choice, settings};

const CNI_CONF_DIR: &str = "/etc/cni/net.d";
const CNI_BIN_DIRS: [&str; 3] = ["/opt/cni/bin", "/usr/lib/cni", "/usr/libexec/cni"];

settings! {
    /// How pods get their addresses.
    #[derive(Eq, Serialize, Deserialize)]
    #[serde(default, rename_all = "camelCase")]
    pub struct NetworkOptions {
        /// What connects pods [default: cni with --pod-cidr or --cni-conf-dir, else runtime]
        #[flag(value_name = "NETWORK_PLUGIN")]
        network_plugin: Option<NetworkPlugin>,
        /// Which network pods are on, whatever files a node has [default: for a scheduler with --kubeconfig, the one
        /// that the cluster has had, at first mesolet; else by --network-plugin]
        #[flag(value_name = "NETWORK")]
        pod_network: Option<PodNetworkMode>,
        /// Where CNI configurations are [default: the CRI runtime's, or /etc/cni/net.d]
        cni_conf_dir: Option<PathBuf>,
        /// Where CNI plugins are, on Docker [default: /opt/cni/bin,/usr/lib/cni,/usr/libexec/cni]
        #[flag(is_comma_separated)]
        cni_bin_dir: Vec<PathBuf>,
        /// The addresses of a bridge that mesolet sets up when there is no CNI configuration
        pod_cidr: Option<IpNet>,
        /// Take those addresses from the node's API object; pods wait until it has some
        #[flag(switch)]
        await_pod_cidr: bool,
        /// How a pod on that bridge reaches itself through a host port or Service [default: hairpin-veth]
        #[flag(value_name = "HAIRPIN_MODE")]
        hairpin_mode: Option<HairpinMode>,
        /// The MTU of that bridge [default: that of the default route, less room for VXLAN in a cluster]
        #[flag(value_name = "BYTES", range = 68..=65535)]
        network_plugin_mtu: Option<u16>,
    }
}

impl NetworkOptions {
    pub fn uses_cni(&self) -> bool {
        match self.network_plugin {
            Some(plugin) => plugin == NetworkPlugin::Cni,
            None => {
                self.pod_cidr.is_some()
                    || self.await_pod_cidr
                    || self.cni_conf_dir.is_some()
                    || self.pod_network.is_some()
            }
        }
    }

    /// The mode of a node that a scheduler runs for an API server. `None` if its pods are on the runtime's network.
    pub fn cluster_mode(&self) -> Option<PodNetworkMode> {
        (self.network_plugin != Some(NetworkPlugin::Runtime))
            .then(|| self.pod_network.unwrap_or(PodNetworkMode::Mesolet))
    }

    pub fn conf_dir(&self) -> PathBuf {
        self.cni_conf_dir.clone().unwrap_or_else(|| CNI_CONF_DIR.into())
    }

    pub fn bin_dirs(&self) -> Vec<PathBuf> {
        if self.cni_bin_dir.is_empty() { CNI_BIN_DIRS.map(PathBuf::from).into() } else { self.cni_bin_dir.clone() }
    }
}

settings! {
    #![heading = "Cluster network"]
    /// kube-proxy, and the routes to other nodes' pods.
    pub struct ClusterNetworkOptions {
        /// Run kube-proxy on the node; turn it off beside a kube-proxy DaemonSet
        #[flag(allows_separate_value)]
        run_proxy: bool = true,
        /// Where kube-proxy is installed on the node [default: the scheduler's own, fetched; else from PATH]
        #[flag(value_name = "PATH")]
        proxy_path: Option<PathBuf>,
        /// How kube-proxy carries Services
        #[flag(value_name = "MODE")]
        proxy_mode: ProxyMode = ProxyMode::Iptables,
        /// kube-proxy's health port, on every address
        #[flag(value_name = "PORT", range = 1..=65535)]
        proxy_healthz_port: u16 = 10256,
        /// How much kube-proxy logs
        #[flag(value_name = "LEVEL")]
        proxy_logv: u8,
        /// Another flag for kube-proxy, as in --proxy-arg=--masquerade-all; may be repeated
        #[flag(value_name = "FLAG", allows_hyphen)]
        proxy_arg: Vec<String>,
        /// Raise the machine's limit on tracked connections to this many a core; 0 leaves it
        #[flag(value_name = "COUNT")]
        conntrack_max_per_core: u32,
        /// Set how long the machine tracks an idle TCP connection; 0 leaves it
        conntrack_tcp_timeout_established: Duration,
        /// Set how long the machine tracks a half-closed TCP connection; 0 leaves it
        conntrack_tcp_timeout_close_wait: Duration,
        /// With mesolet's own bridge, route to the other nodes' pods; turn it off if the routers do that
        #[flag(allows_separate_value)]
        install_routes: bool = true,
        /// When those routes go through VXLAN
        #[flag(value_name = "WHEN")]
        vxlan: VxlanMode = VxlanMode::Auto,
        /// The UDP port on which nodes receive VXLAN
        #[flag(value_name = "PORT", range = 1..=65535)]
        vxlan_port: u16 = 8473,
        /// On mesolet's own network, enforce NetworkPolicies
        #[flag(allows_separate_value)]
        network_policy: bool = true,
    }
}

impl ClusterNetworkOptions {
    /// The Node authorizer shows a node only its own Node, so routes too need the rights of kube-proxy.
    pub fn needs_kube_proxy_permissions(&self) -> bool {
        self.run_proxy || self.install_routes
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum NetworkPlugin {
    Runtime,
    Cni,
}

impl Choice for NetworkPlugin {
    const KIND: &str = "network plugin";
    const NAMES: &[(Self, &str)] = &[(Self::Runtime, "runtime"), (Self::Cni, "cni")];

    fn help(self) -> &'static str {
        match self {
            Self::Runtime => "Docker's own bridge, or whatever the CRI runtime is configured with",
            Self::Cni => "The first configuration in --cni-conf-dir, or else a bridge on --pod-cidr",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum PodNetworkMode {
    Mesolet,
    Cni,
}

impl Choice for PodNetworkMode {
    const KIND: &str = "pod network";
    const NAMES: &[(Self, &str)] = &[(Self::Mesolet, "mesolet"), (Self::Cni, "cni")];

    fn help(self) -> &'static str {
        match self {
            Self::Mesolet => "mesolet's own. A node that has a CNI configuration takes no new pods",
            Self::Cni => "The first configuration in --cni-conf-dir. A node is not ready until that network is",
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum HairpinMode {
    #[default]
    HairpinVeth,
    PromiscuousBridge,
    None,
}

impl Choice for HairpinMode {
    const KIND: &str = "hairpin mode";
    const NAMES: &[(Self, &str)] =
        &[(Self::HairpinVeth, "hairpin-veth"), (Self::PromiscuousBridge, "promiscuous-bridge"), (Self::None, "none")];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VxlanMode {
    Auto,
    Always,
}

impl Choice for VxlanMode {
    const KIND: &str = "VXLAN mode";
    const NAMES: &[(Self, &str)] = &[(Self::Auto, "auto"), (Self::Always, "always")];

    fn help(self) -> &'static str {
        match self {
            Self::Auto => "Between machines that are not on one link",
            Self::Always => "Also on one link, for a network that drops pods' addresses, as most clouds do",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProxyMode {
    Iptables,
    Nftables,
    Ipvs,
}

impl Choice for ProxyMode {
    const KIND: &str = "proxy mode";
    const NAMES: &[(Self, &str)] = &[(Self::Iptables, "iptables"), (Self::Nftables, "nftables"), (Self::Ipvs, "ipvs")];
}
