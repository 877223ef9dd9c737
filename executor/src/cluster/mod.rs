//! The executor as a node of a Kubernetes cluster: its certificates, the pods that are bound to it, the kubelet's
//! server, and the network.

mod identity;

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use identity::Identity;
use mesolet_contract::ExecutorOptions;
use mesolet_contract::identity::{Names, Verdict};
use mesolet_kubeapi::{Connection, Rate};
use mesolet_kubelet::{ClusterParts, Kubelet, Node, ServerTls};
use mesolet_podsource::{ApiServerSource, Update};
use mesolet_runtime::Runtime;
use tokio::net::TcpListener;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

const QUEUED: usize = 64;

/// What the cluster has to tell the child.
pub(crate) enum ClusterEvent {
    /// A framework message for the scheduler.
    Send(Vec<u8>),
    /// Why the node cannot see whether a pod is bound to it.
    BindBlocked(Option<String>),
    Pods(Update),
}

/// The child's side.
pub(crate) struct ClusterClient {
    /// Until it is put to work.
    unstarted: Option<Unstarted>,
    responses: mpsc::Sender<Verdict>,
    events: mpsc::Receiver<ClusterEvent>,
    pods: mpsc::Receiver<Update>,
    tasks: JoinSet<()>,
    connection: Connection,
}

struct Unstarted {
    identity: Identity,
    responses: mpsc::Receiver<Verdict>,
    events: mpsc::Sender<ClusterEvent>,
    pods: mpsc::Sender<Update>,
}

/// The kubelet's side: what runs beside it.
#[derive(Clone)]
pub(crate) struct Services {
    connection: Connection,
    tls: watch::Receiver<ServerTls>,
    proxy_kubeconfig: watch::Receiver<Option<PathBuf>>,
    port: u16,
    network: mesolet_config::ClusterNetworkOptions,
    sandbox: PathBuf,
}

/// `None` with no API server.
pub(crate) fn open(
    options: &ExecutorOptions,
    root: &Path,
    sandbox: PathBuf,
) -> io::Result<Option<(ClusterClient, Services)>> {
    let Some(api_server) = &options.api_server else { return Ok(None) };
    let identity = Identity::open(root, &sandbox, api_server, options.network.needs_proxy_rights())?;
    let services = Services {
        connection: identity.connection.clone(),
        tls: identity.tls.subscribe(),
        proxy_kubeconfig: identity.proxy_kubeconfig.subscribe(),
        port: options.kubelet_port,
        network: options.network.clone(),
        sandbox,
    };
    let ((responses, received_responses), (event_sender, events), (pod_sender, pods)) =
        (mpsc::channel(4), mpsc::channel(4), mpsc::channel(QUEUED));
    let connection = services.connection.clone();
    let unstarted = Some(Unstarted { identity, responses: received_responses, events: event_sender, pods: pod_sender });
    Ok(Some((ClusterClient { unstarted, responses, events, pods, tasks: JoinSet::new(), connection }, services)))
}

/// Removes the routes and rules of the node's network. Instant if it had none.
pub(crate) fn clean_up(root: &Path) {
    mesolet_network::clean_up(&network_directory(root));
}

fn network_directory(root: &Path) -> PathBuf {
    root.join("network")
}

impl ClusterClient {
    pub(crate) fn join(&mut self, names: Names) {
        if let Some(Unstarted { identity, responses, events, pods }) = self.unstarted.take() {
            self.tasks.spawn(ApiServerSource::new(identity.connection.client(Rate::UNLIMITED), &names.node).run(pods));
            self.tasks.spawn(identity.keep_renewed(names, responses, events));
        }
    }

    /// Has every watch of the node list again.
    pub(crate) fn relist(&self) {
        self.connection.relist();
    }

    /// One that finds the queue full is dropped, as Mesos might have dropped it.
    pub(crate) fn handle_response(&self, response: Verdict) {
        _ = self.responses.try_send(response);
    }

    /// Cancel-safe.
    pub(crate) async fn next(this: &mut Option<Self>) -> ClusterEvent {
        let Some(this) = this else { return std::future::pending().await };
        tokio::select! {
            Some(event) = this.events.recv() => event,
            Some(update) = this.pods.recv() => ClusterEvent::Pods(update),
            else => std::future::pending().await,
        }
    }
}

impl Services {
    /// On every address: behind NAT the node's own is on no interface.
    pub(crate) async fn listen(&self, node: &Node) -> Result<TcpListener, String> {
        let anywhere =
            if node.ip.is_ipv4() { IpAddr::from(Ipv4Addr::UNSPECIFIED) } else { Ipv6Addr::UNSPECIFIED.into() };
        TcpListener::bind((anywhere, self.port)).await.map_err(|error| {
            format!(
                "the kubelet cannot listen on port {}: {error}; free it, or see the scheduler's --kubelet-port",
                self.port
            )
        })
    }

    pub(crate) fn for_kubelet(&self) -> ClusterParts {
        ClusterParts { connection: self.connection.clone(), register_node: false, kubelet_port: self.port }
    }

    /// They run until the result is dropped.
    pub(crate) fn start(
        self,
        kubelet: &Kubelet,
        listener: TcpListener,
        node: &Node,
        runtime: Arc<dyn Runtime>,
    ) -> JoinSet<()> {
        let mut tasks = JoinSet::new();
        tasks.spawn(kubelet.serve(listener, self.tls, Some(self.connection.clone())));
        let (former_ranges, ranges) = watch::channel(Vec::new());
        tasks.spawn(kubelet.replace_sandboxes_in(ranges));
        let plan = mesolet_network::NodeNetwork {
            options: self.network,
            node_name: node.name.clone(),
            node_ip: node.ip,
            state_dir: network_directory(node.root_dir()),
            fetch_dir: Some(self.sandbox),
            runtime,
            api: self.connection,
            proxy_kubeconfig: self.proxy_kubeconfig,
            former_ranges,
        };
        tasks.spawn(async { match mesolet_network::run(plan).await {} });
        tasks
    }
}
