//! The cluster network, as the scheduler sets it up.

use mesolet_config::{ClusterNetworkOptions, NetworkPlugin, RuntimeKind};
use mesolet_kubeapi::Rate;
use mesolet_network::{keep_routes, plugins_to_serve, proxy_to_serve};
use mesolet_scheduler::{ClusterOptions, ExecutorSource, Framework};
use tokio::task::JoinSet;

use crate::node_flags::Flags;

#[derive(clap::Args)]
#[group(id = "scheduler-network")]
#[command(next_help_heading = "Cluster network")]
pub(super) struct Options {
    /// Keep routes from this machine to every node's pods, so that an API server here reaches webhooks
    #[arg(long, requires = "kubeconfig")]
    install_control_plane_routes: bool,
    #[command(flatten)]
    nodes: Flags<ClusterNetworkOptions>,
}

impl Options {
    pub(super) fn needs_proxy_rights(&self) -> bool {
        self.nodes.needs_proxy_rights()
    }

    /// Hands the flags on to executors, and serves them the programs for which no flag names a place.
    pub(super) fn apply(&self, framework: &mut Framework, cluster: &ClusterOptions, tasks: &mut JoinSet<()>) {
        let runtime = &framework.nodes.executor.runtime;
        // A CRI runtime runs plugins from a folder of its own.
        let wants_plugins = runtime.runtime != Some(RuntimeKind::Cri)
            && runtime.network.cni_bin_dir.is_empty()
            && runtime.network.network_plugin != Some(NetworkPlugin::Runtime);
        if let ExecutorSource::Served { helpers, .. } = &mut framework.executor_source {
            helpers.extend((self.nodes.run_proxy && self.nodes.proxy_path.is_none()).then(proxy_to_serve).flatten());
            helpers.extend(wants_plugins.then(plugins_to_serve).into_iter().flatten());
        }
        framework.nodes.executor.network = self.nodes.clone();
        if self.install_control_plane_routes {
            let (client, owner) = (cluster.connection.client(Rate::UNLIMITED), format!("scheduler {}", framework.name));
            tasks.spawn(async move { match keep_routes(client, &owner).await {} });
        }
    }
}
