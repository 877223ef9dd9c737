//! The executor as a node of a Kubernetes cluster: its certificates, and the watch of the pods that are bound to it.

mod identity;

use std::io;
use std::path::{Path, PathBuf};

use identity::Identity;
use mesolet_contract::ExecutorOptions;
use mesolet_contract::identity::{CertificateResponse, NodeNames};
use mesolet_kubeapi::{Connection, Rate};
use mesolet_kubelet::{ClusterParts, NetworkParts, ServerTls};
use mesolet_podsource::{ApiServerSource, Update};
use tokio::sync::{mpsc, watch};
use tokio_util::task::AbortOnDropHandle;

const QUEUED_UPDATES: usize = 64;

pub(crate) enum ClusterEvent {
    /// A framework message for the scheduler.
    Send(Vec<u8>),
    /// Why the node cannot see whether a pod is bound to it, or `None` once it can.
    BindBlocked(Option<String>),
    Pods(Update),
}

/// The child's connection to the API server.
pub(crate) struct ClusterClient {
    responses: mpsc::Sender<CertificateResponse>,
    events: mpsc::Receiver<ClusterEvent>,
    pods: mpsc::Receiver<Update>,
    pub(crate) connection: Connection,
    _task: AbortOnDropHandle<()>,
}

/// What a kubelet needs to be a node of the cluster.
#[derive(Clone)]
pub(crate) struct ClusterInputs {
    pub(crate) api: ClusterParts,
    pub(crate) tls: watch::Receiver<ServerTls>,
    pub(crate) network: NetworkParts,
}

/// `None` with no API server. The node joins the cluster once `start_gate` holds its names.
pub(crate) fn open(
    options: &ExecutorOptions,
    root: &Path,
    sandbox: PathBuf,
    is_first_child: bool,
    mut start_gate: watch::Receiver<Option<NodeNames>>,
) -> io::Result<Option<(ClusterClient, ClusterInputs)>> {
    let Some(api_server) = &options.api_server else { return Ok(None) };
    let identity = Identity::open(root, &sandbox, api_server, options.network.needs_kube_proxy_permissions())?;
    let connection = identity.connection.clone();
    let certificates = Some(identity.status.subscribe());
    let api = ClusterParts {
        connection: connection.clone(),
        certificates,
        register_node: false,
        kubelet_port: options.kubelet_port,
    };
    let proxy_kubeconfig = identity.proxy_kubeconfig.subscribe();
    let network = NetworkParts {
        options: options.network.clone(),
        proxy_kubeconfig,
        fetch_dir: Some(sandbox),
        undo_earlier_changes: is_first_child,
        has_scheduler: true,
    };
    let inputs = ClusterInputs { api, tls: identity.tls.subscribe(), network };
    let ((responses, received), (event_sender, events)) = (mpsc::channel(4), mpsc::channel(4));
    let (pod_sender, pods) = mpsc::channel(QUEUED_UPDATES);
    let _task = AbortOnDropHandle::new(tokio::spawn(async move {
        let Ok(Some(names)) = start_gate.wait_for(Option::is_some).await.map(|names| names.clone()) else { return };
        let source = ApiServerSource::new(identity.connection.client(Rate::UNLIMITED), &names.node);
        tokio::join!(source.run(pod_sender), identity.keep_renewed(names, received, event_sender));
    }));
    Ok(Some((ClusterClient { responses, events, pods, connection, _task }, inputs)))
}

impl ClusterClient {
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
