//! `mesolet kubelet`: the kubelet with no Mesos.

mod health;
mod network;
mod runonce;
mod server;
mod sources;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use mesolet_config::{KubeletConfig, NodeOptions, RuntimeOptions};
use mesolet_daemon::{DirLock, atomic_file, duration};
use mesolet_kubelet::{ClusterParts, Kubelet, MachineInfo, Node, Parts};
use mesolet_podsource::{Source, Update};
use mesolet_runtime::{Runtime, RuntimeKind};
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, watch};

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
    #[command(flatten)]
    network: network::Options,
}

pub(crate) fn run(options: Options) -> anyhow::Result<ExitCode> {
    if options.sources.is_empty() {
        bail!("no source of pods: give --config, --manifest-url, --etcd-servers, --push-listen or --kubeconfig");
    }
    tokio::runtime::Runtime::new()?.block_on(async {
        mesolet_kubelet::refuse_other_kubelet(&options.node.root_dir)?;
        let node = Node::open(&options.node)?;
        let _lock = DirLock::acquire(node.root_dir())?;
        let sources = options.sources.open(&node).await?;
        if options.runonce { runonce::run(&options, node, sources).await } else { serve(&options, node, sources).await }
    })
}

async fn serve(options: &Options, node: Node, sources: sources::Sources) -> anyhow::Result<ExitCode> {
    let stop = shutdown::on_signals()?;
    let listener = health::bind(options.healthz_port).await?;
    let server = options.server.bind(&node, sources.api_server()).await?;
    let name = node.name.clone();
    let Some(started) = stop.run_until_cancelled(start(options, node.clone(), &sources)).await else {
        return Ok(ExitCode::SUCCESS);
    };
    let Started { kubelet, updates, runtime, .. } = &started?;
    let network = options.network.run(
        kubelet,
        &node,
        runtime.clone(),
        sources.api_server(),
        options.runtime.network.await_pod_cidr,
    );
    tracing::info!("the kubelet of node {name} is running");
    let outcome = tokio::select! {
        () = stop.cancelled() => Ok(ExitCode::SUCCESS),
        never = network => match never {},
        error = kubelet.failure() => Err(error.into()),
        () = sources.run(updates) => Err(anyhow::anyhow!("the kubelet no longer takes pods")),
        () = server::serve(server, kubelet) => Ok(ExitCode::FAILURE),
        result = health::serve(listener, kubelet.clone()) => result.context("the health port failed").map(|()| ExitCode::FAILURE),
    };
    tracing::info!("stopping; the pods keep running, for the next start to adopt");
    kubelet.detach().await;
    outcome
}

struct Started {
    kubelet: Arc<Kubelet>,
    runtime: Arc<dyn Runtime>,
    updates: mpsc::Sender<(Source, Update)>,
    /// Neither changes here, but the kubelet goes on listening to both.
    _senders: (watch::Sender<Arc<KubeletConfig>>, watch::Sender<MachineInfo>),
}

async fn start(options: &Options, node: Node, sources: &sources::Sources) -> anyhow::Result<Started> {
    let runtime = connect(options.runtime.clone(), &node).await?;
    let settings = watch::Sender::new(Arc::new(options.settings.clone()));
    let machine = watch::Sender::new(MachineInfo::of_host().context("cannot read the machine's figures")?);
    let (sender, updates) = mpsc::channel(Source::ALL.len());
    let register_node = options.register_node;
    let cluster = sources.api_server().map(|connection| ClusterParts {
        connection,
        register_node,
        kubelet_port: options.server.port,
    });
    let sources = sources.kinds();
    let parts = Parts {
        node,
        runtime: runtime.clone(),
        settings: settings.subscribe(),
        machine: machine.subscribe(),
        sources,
        updates,
        cluster,
    };
    Ok(Started {
        kubelet: Arc::new(Kubelet::start(parts).await?),
        runtime,
        updates: sender,
        _senders: (settings, machine),
    })
}

#[derive(Serialize, Deserialize)]
struct LastRuntime {
    version: u32,
    kind: RuntimeKind,
}

/// Keeps to the runtime of the last start. If Docker were briefly away, its pods would otherwise start again on containerd.
async fn connect(mut options: RuntimeOptions, node: &Node) -> anyhow::Result<Arc<dyn Runtime>> {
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
