//! The cluster network of a node with no Mesos.

use std::path::PathBuf;

use mesolet_config::ClusterNetworkOptions;
use mesolet_kubelet::NetworkParts;
use tokio::sync::watch;

use crate::node_flags::Flags;

#[derive(clap::Args)]
#[group(id = "standalone-network")]
#[command(next_help_heading = "Cluster network")]
pub(super) struct Options {
    /// Credentials of system:kube-proxy. With them the node runs kube-proxy and routes to other nodes' pods
    #[arg(long, value_name = "FILE", requires = "kubeconfig")]
    proxy_kubeconfig: Option<PathBuf>,
    #[command(flatten)]
    network: Flags<ClusterNetworkOptions>,
}

impl Options {
    /// `None` unless a flag asks for it: such a node is often set up by tools that bring their own network and kube-proxy.
    pub(super) fn parts(&self, awaits_pod_cidr: bool) -> Option<NetworkParts> {
        (awaits_pod_cidr || self.proxy_kubeconfig.is_some()).then(|| NetworkParts {
            options: self.network.clone(),
            proxy_kubeconfig: watch::channel(self.proxy_kubeconfig.clone()).1,
            fetch_dir: None,
        })
    }
}
