//! The kubelet as a node of a Kubernetes cluster. Nothing here is on the path of a running pod: while the API server
//! is away, reads fail or are answered from what was last seen, and writes catch up later.
//!
//! - `node`: the Node's status and Lease.
//! - `pods`: each pod's status and final deletion; `patch`: what to write; `mirror`: pods from other sources.
//! - `objects`: what a pod reads, with `watched` ConfigMaps and Secrets, and `tokens`.
//! - `addresses`: pods whose range the Node has lost.

pub(crate) mod addresses;
mod mirror;
mod node;
mod objects;
mod patch;
mod pods;
mod tokens;
mod watched;

use std::sync::{Arc, OnceLock};

use k8s_openapi::api::core::v1::{ConfigMap, Secret, Service};
use mesolet_config::ApiClientConfig;
use mesolet_kubeapi::events::{About, Event, Recorder};
use mesolet_kubeapi::{Connection, Rate};
use tokio::sync::broadcast::{self, error::RecvError};
use tokio_util::sync::CancellationToken;

pub(crate) use self::node::NodeState;
pub(crate) use self::objects::ApiObjects;
use self::watched::{Watched, Watches};
use crate::report::ReportStore;
use crate::sync::WatchExt;
use crate::{Notice, PodEvent, Severity};

#[derive(Clone)]
pub struct ClusterParts {
    pub connection: Connection,
    /// Make the Node if it is missing. Otherwise the kubelet waits for someone else to.
    pub register_node: bool,
    /// Where the API server reaches the kubelet.
    pub kubelet_port: u16,
}

pub(crate) struct Cluster {
    pub(crate) client: kube::Client,
    parts: ClusterParts,
    config_maps: Watches<ConfigMap>,
    secrets: Watches<Secret>,
    /// Begun for the first pod and kept, since every pod reads them.
    services: OnceLock<Watched<Service>>,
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
    notices: broadcast::Receiver<Notice>,
    orphans_removed: CancellationToken,
    finish: CancellationToken,
) {
    let (node, settings) = (&state.node, &state.settings.current().api_client);
    // A client of their own, so that a flood of events never delays a status.
    let rate = Rate { per_second: settings.event_qps.into(), burst: settings.event_burst };
    let (recorder, writer) = Recorder::new(cluster.parts.connection.client(rate), "kubelet", Some(&node.name));
    let background = async {
        let mirrors = mirror::remove_orphans(node, &reports, &cluster, &orphans_removed);
        tokio::join!(node::keep(&state, &cluster, &recorder), mirrors, forward_events(notices, &recorder), writer);
    };
    tokio::select! {
        () = pods::keep(&node.name, reports.subscribe(), &cluster, &finish) => {}
        () = background => {}
    }
}

async fn forward_events(mut notices: broadcast::Receiver<Notice>, recorder: &Recorder) {
    loop {
        match notices.recv().await {
            Ok(Notice::Event(event)) => {
                let PodEvent { uid, pod, field_path, severity, reason, message, .. } = PodEvent::clone(&event);
                let about = About::Pod { name: pod, uid, field_path };
                recorder.record(Event { about, warning: severity == Severity::Warning, reason, message });
            }
            Ok(Notice::Pull { .. }) | Err(RecvError::Lagged(_)) => {}
            Err(RecvError::Closed) => return,
        }
    }
}
