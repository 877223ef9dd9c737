//! The cluster network, as the scheduler sets it up.

use mesolet_kubeapi::Rate;
use mesolet_network::{keep_routes, plugins_to_serve, proxy_to_serve};
use mesolet_scheduler::{ClusterOptions, Framework, Supply};
use tokio::task::JoinSet;

#[derive(clap::Args)]
#[group(id = "scheduler-network")]
#[command(next_help_heading = "Cluster network")]
pub(super) struct Options {
    /// Keep routes from this machine to every node's pods, so that an API server here reaches webhooks
    #[arg(long, requires = "kubeconfig")]
    install_control_plane_routes: bool,
    #[command(flatten)]
    nodes: mesolet_network::Options,
}

impl Options {
    pub(super) fn needs_proxy_rights(&self) -> bool {
        self.nodes.needs_proxy_rights()
    }

    /// Hands the flags on to executors, and serves them the programs for which no flag names a place.
    pub(super) fn apply(&self, framework: &mut Framework, cluster: &ClusterOptions, tasks: &mut JoinSet<()>) {
        let has_flag = |prefix: &str| framework.executor_args.iter().any(|arg| arg.starts_with(prefix));
        // A CRI runtime runs plugins from a folder of its own.
        let wants_plugins = !["--cni-bin-dir=", "--runtime=cri", "--network-plugin=runtime"].into_iter().any(has_flag);
        if let Supply::Served { helpers, .. } = &mut framework.supply {
            helpers.extend((self.nodes.run_proxy && self.nodes.proxy_path.is_none()).then(proxy_to_serve).flatten());
            helpers.extend(wants_plugins.then(plugins_to_serve).into_iter().flatten());
        }
        framework.executor_args.extend(self.nodes.to_args());
        if self.install_control_plane_routes {
            let (client, owner) = (cluster.connection.client(Rate::UNLIMITED), format!("scheduler {}", framework.name));
            tasks.spawn(async move { match keep_routes(client, &owner).await {} });
        }
    }
}
