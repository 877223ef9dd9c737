//! One node's network, put together.

use std::convert::Infallible;
use std::future::pending;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use ipnet::IpNet;
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use mesolet_kubeapi::{Connection, Rate, Watched, explain, kubeconfig};
use mesolet_runtime::Runtime;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::warn;

use crate::Options;
use crate::firewall::Firewall;
use crate::peers::{PeerWatch, pod_cidr};
use crate::proxy::Proxy;
use crate::record::{Record, undo_peering};
use crate::routes::{RESYNC, Routes, tag};

const RETRY: Duration = Duration::from_secs(2);

pub struct Plan {
    pub options: Options,
    pub node_name: String,
    pub node_ip: IpAddr,
    /// Private to this node. It is made if need be.
    pub state_dir: PathBuf,
    /// Where a fetched kube-proxy is, and where its log goes instead of `state_dir`.
    pub sandbox: Option<PathBuf>,
    pub runtime: Arc<dyn Runtime>,
    /// As the node.
    pub api: Connection,
    /// A kubeconfig file with the rights of `system:node-proxier`. Each send restarts what uses it.
    pub proxy_kubeconfig: watch::Receiver<Option<PathBuf>>,
    /// Is told the ranges that the bridge had before its present one. No other node reaches a pod in those.
    pub former_ranges: watch::Sender<Vec<IpNet>>,
}

/// Where this node's pods are.
#[derive(Clone, Copy, PartialEq)]
enum Pods {
    Unknown,
    /// On the operator's CNI network, or as yet without addresses.
    Elsewhere,
    OnBridge(IpNet),
}

/// Dropping it stops kube-proxy, and leaves routes and rules as they are.
pub async fn run(plan: Plan) -> Infallible {
    let pods = watch::Sender::new(Pods::Unknown);
    tokio::select! {
        never = follow_own_range(&plan, &pods) => never,
        never = serve(&plan, pods.subscribe()) => never,
    }
}

/// Tells the runtime again at each resync, which also puts back the bridge's rules after a firewall's reload.
async fn follow_own_range(plan: &Plan, pods: &watch::Sender<Pods>) -> Infallible {
    let nodes = Api::<Node>::all(plan.api.client(Rate::UNLIMITED));
    let mut own = mesolet_kubeapi::watch(nodes, &format!("metadata.name={}", plan.node_name));
    let (mut range, mut wait, mut reported) = (None, RESYNC, Reported::default());
    loop {
        let next_change = async {
            while let Some(watched) = own.next().await {
                let seen = match watched {
                    Watched::Listed(nodes) => nodes.first().map(pod_cidr),
                    Watched::Applied(node) => Some(pod_cidr(&node)),
                    // Pods keep their addresses until the Node comes back with another range.
                    Watched::Deleted(_) | Watched::Failed(_) => None,
                };
                if seen.is_some() && seen != range {
                    return seen;
                }
            }
            pending().await
        };
        range = timeout(wait, next_change).await.unwrap_or(range);
        let found = match range {
            None => continue,
            Some(None) => Ok(Pods::Elsewhere),
            Some(Some(cidr)) => match plan.runtime.set_pod_cidr(cidr).await {
                Ok(bridged) => Ok(if bridged { Pods::OnBridge(cidr) } else { Pods::Elsewhere }),
                Err(error) => Err(format!("cannot put pods on {cidr}: {error}")),
            },
        };
        wait = if found.is_ok() { RESYNC } else { RETRY };
        if let Some(found) = reported.once(found) {
            if let Pods::OnBridge(cidr) = found {
                let mut former = Vec::new();
                if let Err(error) = Record::update(&plan.state_dir, |record| former = record.move_to(cidr)) {
                    warn!("cannot record the node's pod CIDR: {error}");
                }
                plan.former_ranges.send_if_modified(|known| std::mem::replace(known, former) != *known);
            }
            pods.send_if_modified(|pods| std::mem::replace(pods, found) != found);
        }
    }
}

async fn serve(plan: &Plan, mut pods: watch::Receiver<Pods>) -> Infallible {
    let (mut kubeconfig, mut restores) = (plan.proxy_kubeconfig.clone(), plan.api.restores());
    loop {
        let (file, place) = (kubeconfig.borrow_and_update().clone(), *pods.borrow_and_update());
        let own_pods = if let Pods::OnBridge(cidr) = place { Some(cidr) } else { None };
        let file = file.as_deref().filter(|_| place != Pods::Unknown);
        let proxy = async {
            let Some(kubeconfig) = file.filter(|_| plan.options.run_proxy) else { return pending().await };
            let Plan { options, node_name, node_ip, state_dir, sandbox, .. } = plan;
            let sandbox = sandbox.as_deref();
            Proxy { options, node_name, node_ip: *node_ip, state_dir, sandbox, kubeconfig, own_pods }.supervise().await
        };
        let peering = async {
            let Some((kubeconfig, own_pods)) = file.zip(own_pods) else { return pending().await };
            keep_peering(plan, kubeconfig, own_pods).await
        };
        tokio::select! {
            never = proxy => return never,
            never = peering => return never,
            Ok(()) = kubeconfig.changed() => {}
            Ok(()) = pods.changed() => {}
            // kube-proxy would go on watching from a version that the restored etcd has not reached, and hear nothing.
            Ok(()) = restores.changed() => {}
        }
    }
}

async fn keep_peering(plan: &Plan, kubeconfig: &Path, own_pods: IpNet) -> Infallible {
    let tag = tag(&format!("{} {}", plan.node_name, plan.state_dir.display()));
    let recorded = Record::read(&plan.state_dir).and_then(|record| record.peering);
    if let Some((tag, pods)) = recorded.filter(|&old| old != (tag, own_pods)) {
        undo_peering(tag, pods).await;
    }
    let mut reported = Reported::default();
    let mut peers = loop {
        let prepare = async {
            Record::update(&plan.state_dir, |record| record.peering = Some((tag, own_pods)))
                .map_err(|error| error.to_string())?;
            let config = kubeconfig::load(kubeconfig).await.map_err(|error| error.to_string())?;
            Connection::new(config).map_err(|error| explain(&error))
        };
        if let Some(api) = reported.once(prepare.await.map_err(|cause| format!("no routes to other nodes: {cause}"))) {
            break PeerWatch::new(api.client(Rate::UNLIMITED));
        }
        sleep(RETRY).await;
    };
    let (mut routes, firewall) = (Routes::new(tag), Firewall::new(tag, own_pods));
    firewall.prepare_kernel().await;
    loop {
        _ = timeout(RESYNC, peers.changed()).await;
        let Some(peers) = peers.known() else { continue };
        // First, or a connection made in between would be masqueraded for all its life.
        let synced = firewall.sync(peers).await;
        reported.once(synced.map_err(|cause| format!("other nodes see pods under this node's address: {cause}")));
        if plan.options.install_routes {
            routes.sync(peers);
        }
    }
}

/// Logs a failure that repeats only the first time.
#[derive(Default)]
struct Reported(Option<String>);

impl Reported {
    fn once<T>(&mut self, result: Result<T, String>) -> Option<T> {
        let failure = result.as_ref().err();
        if let Some(failure) = failure.filter(|_| failure != self.0.as_ref()) {
            warn!("{failure}");
        }
        self.0 = failure.cloned();
        result.ok()
    }
}
