//! The kubelet as a node of a Kubernetes cluster. A running pod depends on nothing here: while the API server is
//! unreachable, reads fail or come from a cache, and writes are retried.
//!
//! - `node`: the Node's status and Lease.
//! - `pods`: each pod's status and final deletion. `mirror`: the same for pods from other sources. Both use `status`
//!   and `patch`.
//! - `objects`: what a pod reads, through `cache`, `tokens` and `lookup`.
//! - `addresses`: finds pods in a pod CIDR that the Node has lost.

pub(crate) mod addresses;
mod cache;
mod lookup;
mod mirror;
mod node;
mod objects;
mod patch;
mod pods;
mod status;
mod tokens;

use std::sync::{Arc, OnceLock};

use k8s_openapi::api::core::v1::{ConfigMap, Secret, Service};
use mesolet_config::ApiClientConfig;
use mesolet_kubeapi::events::{Event, InvolvedObject, Recorder};
use mesolet_kubeapi::{Connection, Rate};
use tokio::sync::broadcast::{self, error::RecvError};
use tokio_util::sync::CancellationToken;

use self::cache::{ObjectCache, SharedCaches};
pub(crate) use self::node::NodeState;
pub(crate) use self::objects::ApiObjects;
use crate::report::ReportStore;
use crate::sync::WatchExt;
use crate::{KubeletNotice, PodEvent, Severity};

#[derive(Clone)]
pub struct ClusterParts {
    pub connection: Connection,
    /// Whether to create the Node if it is missing. Otherwise the kubelet waits for someone else to create it.
    pub register_node: bool,
    /// The port on which the API server reaches the kubelet.
    pub kubelet_port: u16,
}

pub(crate) struct Cluster {
    pub(crate) client: kube::Client,
    parts: ClusterParts,
    config_maps: SharedCaches<ConfigMap>,
    secrets: SharedCaches<Secret>,
    /// Started for the first pod and never stopped, because every pod reads Services.
    services: OnceLock<ObjectCache<Service>>,
}

impl Cluster {
    pub(crate) fn new(parts: ClusterParts, settings: &ApiClientConfig) -> Self {
        let client =
            parts.connection.client(Rate { per_second: settings.kube_api_qps.into(), burst: settings.kube_api_burst });
        Self { client, parts, config_maps: <_>::default(), secrets: <_>::default(), services: <_>::default() }
    }
}

/// Writes the Node, pod statuses and events to the API server. Stale mirror pods are deleted once `orphans_removed` is
/// cancelled. Once `finish` is cancelled, it writes the last statuses and returns.
pub(crate) async fn run(
    cluster: Arc<Cluster>,
    state: NodeState,
    reports: Arc<ReportStore>,
    notices: broadcast::Receiver<KubeletNotice>,
    orphans_removed: CancellationToken,
    finish: CancellationToken,
) {
    let (node, settings) = (&state.node, &state.settings.current().api_client);
    // Events have a client of their own, so that a flood of them never delays a status.
    let rate = Rate { per_second: settings.event_qps.into(), burst: settings.event_burst };
    let (recorder, writer) = Recorder::new(cluster.parts.connection.client(rate), "kubelet", Some(&node.name));
    let background = async {
        let mirrors = mirror::remove_orphans(node, &reports, &cluster.client, &orphans_removed);
        tokio::join!(node::sync(&state, &cluster, &recorder), mirrors, forward_events(notices, &recorder), writer);
    };
    tokio::select! {
        () = pods::sync(&node.name, reports.subscribe(), &cluster.client, &finish) => {}
        () = background => {}
    }
}

async fn forward_events(mut notices: broadcast::Receiver<KubeletNotice>, recorder: &Recorder) {
    loop {
        match notices.recv().await {
            Ok(KubeletNotice::Event(event)) => {
                let PodEvent { uid, pod, field_path, severity, reason, message, .. } = PodEvent::clone(&event);
                let about = InvolvedObject::Pod { name: pod, uid, field_path };
                recorder.record(Event { about, warning: severity == Severity::Warning, reason, message });
            }
            Ok(KubeletNotice::Pull { .. }) | Err(RecvError::Lagged(_)) => {}
            Err(RecvError::Closed) => return,
        }
    }
}
