//! `mesolet kubelet`: the kubelet with no Mesos.

mod health;
mod runonce;
mod server;
mod sources;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures::future::OptionFuture;
use mesolet_config::{ClusterNetworkOptions, KubeletConfig, NodeOptions, RuntimeOptions};
use mesolet_daemon::{DirLock, atomic_file, duration};
use mesolet_kubelet::{ClusterParts, KubeletParts, LocalNode, MachineInfo, NetworkParts, NodeBuilder};
use mesolet_runtime::{Runtime, RuntimeKind};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::node_flags::Flags;
use crate::shutdown;

#[derive(clap::Args)]
#[group(id = "standalone")]
pub(crate) struct Options {
    /// Read --config and --manifest-url once, start their pods, report on each, and exit, leaving them running
    #[arg(long, conflicts_with_all = ["etcd_servers", "push_listen", "kubeconfig"])]
    runonce: bool,
    /// How long --runonce waits for the pods to start
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = duration::parse)]
    runonce_timeout: Duration,
    /// The port on 127.0.0.1 that serves /healthz, /pods and /events; 0 for none
    #[arg(long, value_name = "PORT", default_value_t = 10248)]
    healthz_port: u16,
    /// With --kubeconfig, make the Node if it is missing; otherwise wait for it
    #[arg(long, value_name = "BOOL", default_value_t = true, action = clap::ArgAction::Set,
          num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    register_node: bool,
    #[command(flatten)]
    sources: sources::Options,
    #[command(flatten)]
    server: server::Options,
    #[command(flatten)]
    node: Flags<NodeOptions>,
    #[command(flatten)]
    runtime: Flags<RuntimeOptions>,
    #[command(flatten)]
    settings: Flags<KubeletConfig>,
    /// Credentials of system:kube-proxy. With them the node runs kube-proxy and routes to other nodes' pods
    #[arg(long, value_name = "FILE", requires = "kubeconfig", help_heading = "Cluster network")]
    proxy_kubeconfig: Option<PathBuf>,
    #[command(flatten)]
    network: Flags<ClusterNetworkOptions>,
}

pub(crate) fn run(options: Options) -> anyhow::Result<ExitCode> {
    let advice = "give --config, --manifest-url, --etcd-servers, --push-listen or --kubeconfig";
    anyhow::ensure!(!options.sources.is_empty(), "no source of pods: {advice}");
    tokio::runtime::Runtime::new()?.block_on(async {
        mesolet_kubelet::refuse_other_kubelet(&options.node.root_dir)?;
        let node = LocalNode::open(&options.node)?;
        let _lock = DirLock::acquire(node.root_dir())?;
        let sources = options.sources.open(&node).await?;
        if options.runonce { runonce::run(&options, node, sources).await } else { serve(&options, node, sources).await }
    })
}

async fn serve(options: &Options, node: LocalNode, sources: sources::Sources) -> anyhow::Result<ExitCode> {
    let stop = shutdown::on_signals()?;
    let health = if options.healthz_port == 0 { None } else { Some(health::bind(options.healthz_port).await?) };
    let (server, reload) = options.server.bind(node.clone(), sources.api_server.is_some()).await?.unzip();
    // The cluster network is opt-in: tools that set up a standalone node often bring their own, and kube-proxy.
    let pods = &options.runtime.network;
    // With no bridge there is nothing to enforce, and pods need not wait for the API server to learn that.
    let network_policy = options.network.network_policy && (pods.await_pod_cidr || pods.pod_cidr.is_some());
    let network = (pods.await_pod_cidr || options.proxy_kubeconfig.is_some() || network_policy).then(|| {
        let proxy_kubeconfig = watch::channel(options.proxy_kubeconfig.clone()).1;
        let mut network = options.network.clone();
        network.network_policy = network_policy;
        NetworkParts {
            options: network,
            proxy_kubeconfig,
            fetch_dir: None,
            undo_earlier_changes: false,
            has_scheduler: false,
        }
    });
    let name = node.name.clone();
    let start = async {
        let (kubelet, senders) = kubelet_parts(options, node, &sources).await?;
        anyhow::Ok((NodeBuilder { kubelet, server, network, protection: None }.start().await?, senders))
    };
    let started = stop.run_until_cancelled(start).await.transpose()?;
    let Some((mut node, _senders)) = started else { return Ok(ExitCode::SUCCESS) };
    tracing::info!("the kubelet of node {name} is running");
    let health = OptionFuture::from(health.map(|listener| health::serve(listener, node.kubelet.clone())));
    let updates = node.updates.clone();
    let outcome = tokio::select! {
        () = stop.cancelled() => Ok(ExitCode::SUCCESS),
        error = node.failure() => Err(error.into()),
        () = sources.run(&updates) => Err(anyhow::anyhow!("the kubelet no longer takes pods")),
        Some(never) = OptionFuture::from(reload) => match never {},
        Some(ended) = health => ended.context("the health port failed").map(|()| ExitCode::FAILURE),
    };
    tracing::info!("stopping; the pods keep running, for the next start to adopt");
    node.detach().await;
    outcome
}

/// The settings and the machine never change here, but their senders must outlive the kubelet, which watches both.
type Senders = (watch::Sender<Arc<KubeletConfig>>, watch::Sender<MachineInfo>);

async fn kubelet_parts(
    options: &Options,
    node: LocalNode,
    sources: &sources::Sources,
) -> anyhow::Result<(KubeletParts, Senders)> {
    let runtime = connect(options.runtime.clone(), &node).await?;
    let (settings_sender, settings) = watch::channel(Arc::new(options.settings.clone()));
    let (machine_sender, machine) =
        watch::channel(MachineInfo::of_host().context("cannot read the machine's capacity")?);
    let (register_node, kubelet_port) = (options.register_node, options.server.port);
    let cluster = sources.api_server.clone().map(|connection| ClusterParts {
        connection,
        register_node,
        kubelet_port,
        certificates: None,
    });
    let parts =
        KubeletParts { node, runtime, settings, machine, sources: sources.kinds(), cluster, policy: <_>::default() };
    Ok((parts, (settings_sender, machine_sender)))
}

#[derive(Serialize, Deserialize)]
struct LastRuntime {
    version: u32,
    kind: RuntimeKind,
}

/// Uses the same runtime as the last start. If Docker were briefly down, its pods would otherwise start again on
/// containerd.
async fn connect(mut options: RuntimeOptions, node: &LocalNode) -> anyhow::Result<Arc<dyn Runtime>> {
    let path = node.root_dir().join("last-runtime.json");
    let last = std::fs::read(&path).ok().and_then(|bytes| serde_json::from_slice::<LastRuntime>(&bytes).ok());
    options.runtime = options.runtime.or(last.map(|last| last.kind));
    let runtime = mesolet_runtime::connect(&options).await?;
    let kind = runtime.kind();
    atomic_file::write(&path, &serde_json::to_vec(&LastRuntime { version: 1, kind })?, 0o600)
        .with_context(|| format!("cannot write {}", path.display()))?;
    Ok(runtime)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_released_choice_of_runtime_is_read() {
        let stored: LastRuntime =
            serde_json::from_str(include_str!("../integration/fixtures/df55a1e/kubelet/last-runtime.json")).unwrap();
        assert_eq!(stored.kind, RuntimeKind::Cri);
    }
}
