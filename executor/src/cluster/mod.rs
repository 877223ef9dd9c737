//! The executor as a node of a Kubernetes cluster: its certificates, and the watch of the pods that are bound to it.

mod identity;

use std::io;
use std::path::{Path, PathBuf};

use identity::Identity;
use mesolet_contract::ExecutorOptions;
use mesolet_contract::identity::{CertificateResponse, NodeNames};
use mesolet_kubeapi::{Connection, Rate};
use mesolet_kubelet::{ClusterParts, NetworkParts, Node, ServerTls};
use mesolet_podsource::{ApiServerSource, Update};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

const QUEUED: usize = 64;

/// From the tasks that [`ClusterClient::join`] starts.
pub(crate) enum ClusterEvent {
    /// A framework message for the scheduler.
    Send(Vec<u8>),
    /// Why the node cannot see whether a pod is bound to it.
    BindBlocked(Option<String>),
    Pods(Update),
}

/// The child's connection to the API server.
pub(crate) struct ClusterClient {
    /// `None` after [`Self::join`].
    unstarted: Option<Unstarted>,
    responses: mpsc::Sender<CertificateResponse>,
    events: mpsc::Receiver<ClusterEvent>,
    pods: mpsc::Receiver<Update>,
    tasks: JoinSet<()>,
    connection: Connection,
}

struct Unstarted {
    identity: Identity,
    responses: mpsc::Receiver<CertificateResponse>,
    events: mpsc::Sender<ClusterEvent>,
    pods: mpsc::Sender<Update>,
}

/// What a kubelet needs to be a node of the cluster.
#[derive(Clone)]
pub(crate) struct Services {
    pub(crate) api: ClusterParts,
    pub(crate) tls: watch::Receiver<ServerTls>,
    pub(crate) network: NetworkParts,
}

/// `None` with no API server.
pub(crate) fn open(
    options: &ExecutorOptions,
    root: &Path,
    sandbox: PathBuf,
) -> io::Result<Option<(ClusterClient, Services)>> {
    let Some(api_server) = &options.api_server else { return Ok(None) };
    let identity = Identity::open(root, &sandbox, api_server, options.network.needs_proxy_rights())?;
    let connection = identity.connection.clone();
    let services = Services {
        api: ClusterParts { connection: connection.clone(), register_node: false, kubelet_port: options.kubelet_port },
        tls: identity.tls.subscribe(),
        network: NetworkParts {
            options: options.network.clone(),
            proxy_kubeconfig: identity.proxy_kubeconfig.subscribe(),
            fetch_dir: Some(sandbox),
        },
    };
    let ((responses, received_responses), (event_sender, events), (pod_sender, pods)) =
        (mpsc::channel(4), mpsc::channel(4), mpsc::channel(QUEUED));
    let unstarted = Some(Unstarted { identity, responses: received_responses, events: event_sender, pods: pod_sender });
    Ok(Some((ClusterClient { unstarted, responses, events, pods, tasks: JoinSet::new(), connection }, services)))
}

/// Removes the routes and rules of the node's network. Instant if it had none.
pub(crate) fn clean_up(root: &Path) {
    mesolet_network::clean_up(&Node::network_dir(root));
}

impl ClusterClient {
    pub(crate) fn join(&mut self, names: NodeNames) {
        if let Some(Unstarted { identity, responses, events, pods }) = self.unstarted.take() {
            self.tasks.spawn(ApiServerSource::new(identity.connection.client(Rate::UNLIMITED), &names.node).run(pods));
            self.tasks.spawn(identity.keep_renewed(names, responses, events));
        }
    }

    /// Has every watch of the node list again.
    pub(crate) fn relist(&self) {
        self.connection.relist();
    }

    /// If the queue is full the response is dropped, which Mesos may do to any framework message.
    pub(crate) fn handle_response(&self, response: CertificateResponse) {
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
