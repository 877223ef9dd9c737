//! Starts a node: a kubelet, with its HTTPS server and its part of the cluster network.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use mesolet_config::ClusterNetworkOptions;
use mesolet_kubeapi::Rate;
use mesolet_network::cni::NodeState;
use mesolet_network::protected::Protection;
use mesolet_network::{NodeNetwork, PodGate, remove_firewall, run_firewall_alone};
use mesolet_podsource::{Source, Update};
use mesolet_runtime::Runtime;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use crate::cluster;
use crate::server::{self, ServerTls};
use crate::service::{Kubelet, KubeletParts};
use crate::worker::Message;
use crate::{Error, LocalNode};

const QUEUED_UPDATES: usize = 64;
const NETWORK_GC_PERIOD: Duration = Duration::from_secs(5);

pub struct NodeBuilder {
    pub kubelet: KubeletParts,
    pub server: Option<ServerParts>,
    /// Ignored unless the kubelet has an API server.
    pub network: Option<NetworkParts>,
    /// What is closed to pods, with or without an API server.
    pub protection: Option<Protection>,
}

/// For the kubelet's HTTPS API. With no API server, a trusted client certificate is enough to use it.
pub struct ServerParts {
    pub listener: tokio::net::TcpListener,
    pub tls: watch::Receiver<ServerTls>,
}

#[derive(Clone)]
pub struct NetworkParts {
    pub options: ClusterNetworkOptions,
    /// kube-proxy and the routes to other nodes wait until this holds a path.
    pub proxy_kubeconfig: watch::Receiver<Option<PathBuf>>,
    /// The directory in which to look for a kube-proxy binary that the caller has fetched.
    pub fetch_dir: Option<PathBuf>,
    /// Whether to undo an earlier incarnation's changes to the machine first.
    pub undo_earlier_changes: bool,
    /// Whether a mesolet scheduler publishes the cluster's pods.
    pub has_scheduler: bool,
}

/// Dropping it leaves the pods running.
pub struct RunningNode {
    pub kubelet: Arc<Kubelet>,
    /// Where the pod sources send their updates.
    pub updates: mpsc::Sender<(Source, Update)>,
    /// The server and the network.
    services: JoinSet<()>,
}

impl NodeBuilder {
    pub async fn start(self) -> Result<RunningNode, Error> {
        let api = self.kubelet.cluster.as_ref().map(|cluster| cluster.connection.clone());
        let (updates, queued) = mpsc::channel(QUEUED_UPDATES);
        let network = self.network.zip(api.clone()).map(|(parts, api)| {
            let gate = PodGate::new(parts.options.network_policy.then(|| api.client(Rate::UNLIMITED)));
            (parts, api, gate)
        });
        let gate = network.as_ref().map(|(_, _, gate)| gate.clone());
        let gate = gate.or_else(|| self.protection.as_ref().map(|_| PodGate::new(None)));
        let kubelet = Arc::new(Kubelet::start(self.kubelet, queued, gate.clone()).await?);
        let mut services = JoinSet::new();
        services.spawn(collect_network_garbage(kubelet.deps.runtime.clone()));
        if let Some(ServerParts { listener, tls }) = self.server {
            services.spawn(server::serve(kubelet.server.clone(), listener, tls, api.clone()));
        }
        if let Some((parts, api, gate)) = network {
            let NetworkParts { options, proxy_kubeconfig, fetch_dir, undo_earlier_changes, has_scheduler } = parts;
            let (former_pod_cidrs, ranges) = watch::channel(Vec::new());
            let deps = kubelet.deps.clone();
            let (node, runtime) = (deps.node.clone(), deps.runtime.clone());
            // A pod whose address is in one of the node's former pod CIDRs gets a new sandbox.
            services.spawn(cluster::addresses::watch_for_lost(deps.reports.clone(), ranges, move |uid, ip| {
                deps.router.send_if_running(uid, Message::AddressLost(ip));
            }));
            let network = NodeNetwork {
                options,
                state_dir: LocalNode::network_dir(node.root_dir()),
                node_name: node.name.clone(),
                node_ip: node.ip,
                fetch_dir,
                runtime,
                api,
                proxy_kubeconfig,
                former_pod_cidrs,
                undo_earlier_changes,
                has_scheduler,
                gate,
                protection: self.protection,
                readiness: kubelet.deps.cluster.as_ref().map(|it| it.network_readiness.clone()).unwrap_or_default(),
            };
            services.spawn(async { match mesolet_network::run(network).await {} });
        } else {
            let (name, state_dir) =
                (kubelet.deps.node.name.clone(), LocalNode::network_dir(kubelet.deps.node.root_dir()));
            services.spawn(async move {
                match gate.zip(self.protection) {
                    Some((gate, protection)) => match run_firewall_alone(&name, &state_dir, &gate, protection).await {},
                    None => remove_firewall(&state_dir).await,
                }
            });
        }
        Ok(RunningNode { kubelet, updates, services })
    }
}

async fn collect_network_garbage(runtime: Arc<dyn Runtime>) {
    let mut last_error = None;
    loop {
        let error = runtime.collect_network_garbage(NodeState::Running).await.err().map(|error| error.to_string());
        if let Some(error) = error.as_ref().filter(|_| error != last_error) {
            tracing::warn!("{error}");
        }
        last_error = error;
        tokio::time::sleep(NETWORK_GC_PERIOD).await;
    }
}

impl RunningNode {
    /// Returns only if the node fails. Its pods keep running, so the process should exit and be started again.
    pub async fn failure(&mut self) -> Error {
        loop {
            tokio::select! {
                error = self.kubelet.failure() => return error,
                Some(ended) = self.services.join_next() => if let Err(panic) = ended {
                    return Error::Crashed(panic.into());
                },
            }
        }
    }

    /// Kills every pod at once, and removes the node's cgroups. Reports continue until it returns.
    pub async fn shut_down(mut self) -> Result<(), Error> {
        let result = self.kubelet.shut_down().await;
        self.services.shutdown().await;
        result
    }

    /// Stops the node and leaves its pods running, for the next start to adopt.
    pub async fn detach(mut self) {
        self.services.shutdown().await;
        self.kubelet.detach().await;
    }
}
