//! The kubelet as a node of a Kubernetes cluster. A running pod depends on nothing here: while the API server is
//! unreachable, reads fail or come from a cache, and writes are retried.
//!
//! - `node`: the Node's status and Lease. `node_cache`: the Node, for admission. `csi_node`: its CSINode.
//! - `status`: each pod's status and final deletion. `mirror`: the same for pods from other sources.
//! - `objects`: a pod's ConfigMaps, Secrets, Services and claims. `cache`: the watches behind the first three.
//! - `tokens`: a pod's service-account tokens.
//! - `addresses`: finds pods in a pod CIDR that the Node has lost.

pub(crate) mod addresses;
mod cache;
mod csi_node;
mod mirror;
mod node;
mod node_cache;
mod objects;
mod status;
mod tokens;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::stream::{FuturesUnordered, StreamExt};
use k8s_openapi::api::core::v1::{ConfigMap, Secret, Service};
use kube::Client;
use mesolet_config::ApiClientConfig;
use mesolet_daemon::Backoff;
use mesolet_kubeapi::events::{Event, InvolvedObject, Recorder};
use mesolet_kubeapi::{Connection, Rate, status_code};
use mesolet_network::PodGate;
use mesolet_pod::PodUid;
use mesolet_podsource::Source;
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::{broadcast, watch};
use tokio_util::sync::CancellationToken;

use self::cache::{ObjectCache, SharedCaches};
pub(crate) use self::node::NodeStatusInputs;
pub(crate) use self::node_cache::NodeCache;
pub(crate) use self::objects::ApiObjects;
use crate::metrics::Metrics;
use crate::report::ReportStore;
use crate::sync::WatchExt;
use crate::{CertificateStatus, KubeletNotice, PodEvent, PodReport, PodReports, Severity, Stage};

#[derive(Clone)]
pub struct ClusterParts {
    pub connection: Connection,
    /// Whether to create the Node if it is missing. Otherwise the kubelet waits for someone else to create it.
    pub register_node: bool,
    /// The port on which the API server reaches the kubelet.
    pub kubelet_port: u16,
    /// `None` unless the caller renews the node's certificates.
    pub certificates: Option<watch::Receiver<CertificateStatus>>,
}

pub(crate) struct Cluster {
    client: Client,
    parts: ClusterParts,
    gate: Option<PodGate>,
    pub(crate) node_cache: Arc<NodeCache>,
    pub(crate) network_readiness: mesolet_network::Readiness,
    config_maps: SharedCaches<ConfigMap>,
    secrets: SharedCaches<Secret>,
    /// Started for the first pod and never stopped, because every pod reads Services.
    services: OnceLock<ObjectCache<Service>>,
}

impl Cluster {
    pub(crate) fn new(parts: ClusterParts, settings: &ApiClientConfig, gate: Option<PodGate>) -> Self {
        let client =
            parts.connection.client(Rate { per_second: settings.kube_api_qps.into(), burst: settings.kube_api_burst });
        Self {
            client,
            parts,
            gate,
            node_cache: <_>::default(),
            network_readiness: <_>::default(),
            config_maps: <_>::default(),
            secrets: <_>::default(),
            services: <_>::default(),
        }
    }
}

/// Writes the Node, pod statuses and events to the API server. Stale mirror pods are deleted once `orphans_removed` is
/// cancelled. Once `finish` is cancelled, it writes the last statuses and returns.
pub(crate) async fn run(
    cluster: Arc<Cluster>,
    state: NodeStatusInputs,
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
        let mirrors = async {
            orphans_removed.cancelled().await;
            mirror::remove_orphans(node, &reports, &cluster.client).await;
        };
        tokio::join!(node::sync(&state, &cluster, &recorder), mirrors, forward_events(notices, &recorder), writer);
    };
    tokio::select! {
        () = sync_pods(&node.name, reports.subscribe(), &cluster, &state.evictor.metrics, &finish) => {}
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

/// Runs one writer for each pod. Once `finish` is cancelled, it waits for their last writes and returns.
async fn sync_pods(
    node_name: &str,
    mut reports: PodReports,
    cluster: &Cluster,
    metrics: &Metrics,
    finish: &CancellationToken,
) {
    let (client, gate) = (&cluster.client, cluster.gate.as_ref());
    let mut senders: BTreeMap<PodUid, watch::Sender<Arc<PodReport>>> = BTreeMap::new();
    let mut writers = FuturesUnordered::new();
    loop {
        let report = tokio::select! {
            biased;
            report = reports.next() => report,
            Some(()) = writers.next() => continue,
            () = finish.cancelled() => break,
        };
        let sender = senders.entry(report.uid.clone()).or_insert_with(|| {
            let (sender, latest) = watch::channel(report.clone());
            let source = report.source;
            writers.push(async move {
                match source {
                    Source::ApiServer => status::sync(client, metrics, gate, latest).await,
                    _ => mirror::sync(node_name, client, latest).await,
                }
            });
            sender
        });
        sender.send_replace(report.clone());
        if report.stage == Stage::Gone {
            senders.remove(&report.uid);
        }
    }
    drop(senders);
    writers.count().await;
}

/// Retries a call that gets a 403, because the Node authorizer sees a pod's binding slightly later than the node does.
async fn retry_forbidden<T, F: Future<Output = kube::Result<T>>>(call: impl Fn() -> F) -> kube::Result<T> {
    let mut backoff = Backoff::new(Duration::from_millis(5), Duration::from_millis(250));
    for _ in 0..8 {
        match call().await {
            Err(error) if status_code(&error) == Some(403) => tokio::time::sleep(backoff.next_delay()).await,
            result => return result,
        }
    }
    call().await
}
