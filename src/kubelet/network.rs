//! The cluster network of a node with no Mesos.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;

use mesolet_config::ClusterNetworkOptions;
use mesolet_kubeapi::Connection;
use mesolet_kubelet::{Kubelet, Node};
use mesolet_network::NodeNetwork;
use mesolet_runtime::Runtime;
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
    /// Only when asked: such a node is often set up by tools that bring a network and a kube-proxy of their own.
    pub(super) async fn run(
        &self,
        kubelet: &Kubelet,
        node: &Node,
        runtime: Arc<dyn Runtime>,
        api: Option<Connection>,
        awaits_range: bool,
    ) -> Infallible {
        let Some(api) = api.filter(|_| awaits_range || self.proxy_kubeconfig.is_some()) else {
            return std::future::pending().await;
        };
        let (former_ranges, ranges) = watch::channel(Vec::new());
        let plan = NodeNetwork {
            options: self.network.clone(),
            node_name: node.name.clone(),
            node_ip: node.ip,
            state_dir: node.root_dir().join("network"),
            fetch_dir: None,
            runtime,
            api,
            proxy_kubeconfig: watch::channel(self.proxy_kubeconfig.clone()).1,
            former_ranges,
        };
        tokio::join!(mesolet_network::run(plan), kubelet.replace_sandboxes_in(ranges)).0
    }
}
