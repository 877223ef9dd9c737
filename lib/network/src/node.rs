//! Runs one node's part of the cluster network: follows its pod CIDR, and keeps kube-proxy, routes and rules up.

use std::convert::Infallible;
use std::future::pending;
use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use ipnet::IpNet;
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use mesolet_config::ClusterNetworkOptions;
use mesolet_kubeapi::events::Recorder;
use mesolet_kubeapi::{Connection, Rate, Watched, explain, kubeconfig};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::warn;

use crate::changes::Changes;
use crate::cni::PodNetwork;
use crate::error_log::ErrorLog;
use crate::firewall::{self, ClusterInputs, FirewallInputs, PodGate};
use crate::location::PodLocation;
use crate::peering::{self, NodePeering, RESYNC_PERIOD, node_tag};
use crate::peers::pod_cidr;
use crate::protected::Protection;
use crate::proxy::Proxy;
use crate::readiness::Readiness;

const READINESS_KEY: &str = "pod CIDR";
const RETRY_PERIOD: Duration = Duration::from_secs(2);

/// What [`run`] needs.
pub struct NodeNetwork {
    pub options: ClusterNetworkOptions,
    pub node_name: String,
    pub node_ip: IpAddr,
    /// Private to this node. It is created if necessary.
    pub state_dir: PathBuf,
    /// Where a fetched kube-proxy is, and where its log goes instead of `state_dir`.
    pub fetch_dir: Option<PathBuf>,
    pub runtime: Arc<dyn PodNetwork>,
    /// A connection with the node's credentials.
    pub api: Connection,
    /// A kubeconfig file with the rights of `system:node-proxier`. Each send restarts kube-proxy and the watch of
    /// peers.
    pub proxy_kubeconfig: watch::Receiver<Option<PathBuf>>,
    /// Receives the bridge's earlier pod CIDRs. Other nodes cannot reach a pod that still has an address in one.
    pub former_pod_cidrs: watch::Sender<Vec<IpNet>>,
    pub readiness: Readiness,
    pub gate: PodGate,
    pub protection: Option<Protection>,
    /// Whether a mesolet scheduler publishes the cluster's pods, which policies need in order to select them.
    pub has_scheduler: bool,
    /// No pod of the node runs yet, so whatever `state_dir` records was left by an earlier executor.
    pub undo_earlier_changes: bool,
}

/// Dropping the future stops kube-proxy, and leaves routes and rules as they are.
pub async fn run(node: NodeNetwork) -> Infallible {
    if node.undo_earlier_changes {
        crate::removal::undo(&node.state_dir).await;
    }
    let pods = watch::Sender::new(PodLocation::Unknown);
    tokio::select! {
        never = follow_pod_cidr(&node, &pods) => never,
        never = run_firewall(&node, pods.subscribe()) => never,
        never = run_proxy_and_peering(&node, pods.subscribe()) => never,
    }
}

/// For a node with no API server, whose network has only a firewall. It stays when the future is dropped.
pub async fn run_firewall_alone(
    node_name: &str,
    state_dir: &Path,
    gate: &PodGate,
    protection: Protection,
) -> Infallible {
    let (tag, readiness) = (node_tag(node_name, state_dir), &Readiness::default());
    // An earlier executor may have had another name, and so another tag.
    if Changes::read(state_dir).is_some_and(|changes| changes.tables != Some(tag)) {
        crate::removal::undo(state_dir).await;
    }
    let (location, protection) = (watch::channel(PodLocation::Elsewhere).1, Some(protection));
    firewall::run(FirewallInputs { gate, tag, state_dir, readiness, location, cluster: None, protection }).await
}

async fn run_firewall(node: &NodeNetwork, location: watch::Receiver<PodLocation>) -> Infallible {
    let NodeNetwork { gate, state_dir, readiness, .. } = node;
    let client = node.api.client(Rate::UNLIMITED);
    let (recorder, event_writer) = Recorder::new(client.clone(), "kubelet", Some(&node.node_name));
    let cluster = Some(ClusterInputs { client, recorder, has_records: node.has_scheduler });
    let (tag, protection) = (node_tag(&node.node_name, state_dir), node.protection.clone());
    tokio::join!(
        firewall::run(FirewallInputs { gate, tag, state_dir, readiness, location, cluster, protection }),
        event_writer
    )
    .0
}

/// Gives the Node's pod CIDR to the runtime, and again at each resync, which restores the bridge's rules after a
/// firewall reload.
async fn follow_pod_cidr(node: &NodeNetwork, pods: &watch::Sender<PodLocation>) -> Infallible {
    let nodes = Api::<Node>::all(node.api.client(Rate::UNLIMITED));
    let mut own = mesolet_kubeapi::watch(nodes, &format!("metadata.name={}", node.node_name));
    let (mut range, mut wait, mut errors) = (None, RESYNC_PERIOD, ErrorLog::default());
    loop {
        let next_change = async {
            while let Some(watched) = own.next().await {
                let current = match watched {
                    Watched::Listed(nodes) => nodes.first().map(pod_cidr),
                    Watched::Applied(object) => Some(pod_cidr(&object)),
                    // Pods keep their addresses until the Node comes back with another range.
                    Watched::Deleted(_) | Watched::Failed(_) => None,
                };
                if current.is_some() && current != range {
                    return current;
                }
            }
            pending().await
        };
        if let Ok(new) = timeout(wait, next_change).await {
            range = new;
            // The runtime may start sandboxes in the new range at once, and the firewall must not take them as covered.
            pods.send_replace(PodLocation::Unknown);
        }
        let Some(range) = range else { continue };
        let assigned = match range {
            Some(cidr) => node.runtime.set_pod_cidr(cidr).await.map_err(|error| format!("{cidr}: {error}")),
            None => Ok(false),
        };
        // A Node that was created again has no range at first, and one with `--pod-cidr` may have none or another. Pods
        // that are on the bridge must keep their rules.
        let unassigned = || node.runtime.bridge_cidr().or_else(|| Changes::read(&node.state_dir)?.pod_cidr());
        let found = match (range, &assigned) {
            (Some(cidr), Ok(true)) => Some(PodLocation::OnBridge(cidr)),
            (Some(_), Ok(false)) => Some(PodLocation::Elsewhere),
            (Some(_), Err(_)) => node.runtime.bridge_cidr().map(PodLocation::OnBridge),
            (None, _) => Some(unassigned().map_or(PodLocation::Elsewhere, PodLocation::OnBridge)),
        };
        // One failure may be a restart of the runtime.
        let lasting = assigned.as_ref().err().filter(|_| found.is_none() && wait == RETRY_PERIOD);
        node.readiness.set(READINESS_KEY, lasting.map(|error| format!("cannot put pods on {error}")));
        wait = if errors.check("cannot use the Node's pod CIDR", assigned).is_some() {
            RESYNC_PERIOD
        } else {
            RETRY_PERIOD
        };
        let Some(found) = found else { continue };
        if let PodLocation::OnBridge(cidr) = found {
            let mut former = Vec::new();
            if let Err(error) = Changes::update(&node.state_dir, |changes| former = changes.set_pod_cidr(cidr)) {
                warn!("cannot record the node's pod CIDR: {error}");
            }
            node.former_pod_cidrs.send_if_modified(|known| std::mem::replace(known, former) != *known);
        }
        pods.send_if_modified(|pods| std::mem::replace(pods, found) != found);
    }
}

async fn run_proxy_and_peering(node: &NodeNetwork, mut pods: watch::Receiver<PodLocation>) -> Infallible {
    let (mut kubeconfig, mut restores) = (node.proxy_kubeconfig.clone(), node.api.restores());
    loop {
        let (file, location) = (kubeconfig.borrow_and_update().clone(), *pods.borrow_and_update());
        let own_pods = if let PodLocation::OnBridge(cidr) = location { Some(cidr) } else { None };
        let file = file.as_deref().filter(|_| location != PodLocation::Unknown);
        let proxy = async {
            let Some(kubeconfig) = file.filter(|_| node.options.run_proxy) else { return pending().await };
            let NodeNetwork { options, node_name, node_ip, state_dir, fetch_dir, .. } = node;
            let fetch_dir = fetch_dir.as_deref();
            let proxy = Proxy { options, node_name, node_ip: *node_ip, state_dir, fetch_dir, kubeconfig, own_pods };
            proxy.supervise().await
        };
        let peering = async {
            let Some((kubeconfig, own_pods)) = file.zip(own_pods) else { return pending().await };
            maintain_peering(node, kubeconfig, own_pods).await
        };
        tokio::select! {
            never = proxy => return never,
            never = peering => return never,
            Ok(()) = kubeconfig.changed() => {}
            Ok(()) = pods.changed() => {}
            // kube-proxy would go on watching from a version that the restored etcd has not reached, and get no events.
            Ok(()) = restores.changed() => {}
        }
    }
}

async fn maintain_peering(node: &NodeNetwork, kubeconfig: &Path, own_pods: IpNet) -> Infallible {
    let tag = node_tag(&node.node_name, &node.state_dir);
    let recorded = Changes::read(&node.state_dir).and_then(|changes| changes.peering);
    let mut errors = ErrorLog::default();
    if let Some((tag, pods)) = recorded.filter(|&old| old != (tag, own_pods)) {
        errors.check("cannot remove the node's earlier routes", peering::remove(tag, pods).await);
    }
    let proxier = loop {
        let prepare = async {
            Changes::update(&node.state_dir, |it| (it.peering, it.tables) = (Some((tag, own_pods)), Some(tag)))?;
            let config = kubeconfig::load(kubeconfig).await.map_err(io::Error::other)?;
            Connection::new(config).map_err(|error| io::Error::other(explain(&error)))
        };
        if let Some(api) = errors.check("no routes to other nodes", prepare.await) {
            break api.client(Rate::UNLIMITED);
        }
        sleep(RETRY_PERIOD).await;
    };
    let (options, name, address) = (&node.options, &*node.node_name, node.node_ip);
    let client = node.api.client(Rate::UNLIMITED);
    peering::run_node(NodePeering { tag, options, name, address, pods: own_pods, client, proxier }).await
}
