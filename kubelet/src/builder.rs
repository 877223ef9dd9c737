//! Starts a kubelet, and around it a node: the kubelet with its HTTPS server and its part of the cluster network.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, FutureExt, Shared};
use mesolet_config::{ClusterNetworkOptions, KubeletConfig};
use mesolet_network::NodeNetwork;
use mesolet_podsource::{Source, Update};
use mesolet_runtime::Runtime;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::sync::{broadcast, mpsc, watch};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::admission::Admitter;
use crate::cgroups::{self, PodTree};
use crate::cluster::{self, Cluster, ClusterParts, NodeState};
use crate::events::{EventLog, KubeletNotice, PodEvent};
use crate::eviction::Evictor;
use crate::gc::GarbageCollector;
use crate::images::Images;
use crate::metrics::{self, Metrics};
use crate::pods::{Inputs, Mode, PodLoop};
use crate::report::ReportStore;
use crate::server::{self, ServerState, ServerTls};
use crate::stats::DiskStats;
use crate::sync::WatchExt;
use crate::throttle::Throttle;
use crate::worker::{Dependencies, Message};
use crate::{Crashes, Error, MachineInfo, Node, NodePolicy, PodReport, PodReports, cleanup, logs};

const QUEUED_UPDATES: usize = 64;
/// How long a kubelet that is shutting down waits for the API server to accept the last statuses.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);

pub struct NodeBuilder {
    pub kubelet: Parts,
    pub server: Option<ServerParts>,
    /// Ignored unless the kubelet has an API server.
    pub network: Option<NetworkParts>,
}

/// What the caller supplies to the kubelet itself.
pub struct Parts {
    /// The caller holds the lock on its directory.
    pub node: Node,
    pub runtime: Arc<dyn Runtime>,
    pub settings: watch::Receiver<Arc<KubeletConfig>>,
    pub machine: watch::Receiver<MachineInfo>,
    /// No orphaned pod is removed until each of these has sent a snapshot.
    pub sources: Vec<Source>,
    pub policy: NodePolicy,
    /// Makes the kubelet a node of a Kubernetes cluster.
    pub cluster: Option<ClusterParts>,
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
        let kubelet = Arc::new(Kubelet::start(self.kubelet, queued).await?);
        let mut services = JoinSet::new();
        if let Some(ServerParts { listener, tls }) = self.server {
            services.spawn(server::serve(kubelet.server.clone(), listener, tls, api.clone()));
        }
        if let Some((NetworkParts { options, proxy_kubeconfig, fetch_dir }, api)) = self.network.zip(api) {
            let (former_ranges, ranges) = watch::channel(Vec::new());
            let deps = kubelet.deps.clone();
            let (node, runtime) = (deps.node.clone(), deps.runtime.clone());
            // A pod whose address is in one of the node's former pod CIDRs gets a new sandbox.
            services.spawn(cluster::addresses::watch_for_lost(deps.reports.clone(), ranges, move |uid, ip| {
                deps.router.send_if_running(uid, Message::AddressLost(ip));
            }));
            let network = NodeNetwork {
                options,
                state_dir: Node::network_dir(node.root_dir()),
                node_name: node.name.clone(),
                node_ip: node.ip,
                fetch_dir,
                runtime,
                api,
                proxy_kubeconfig,
                former_ranges,
            };
            services.spawn(async { match mesolet_network::run(network).await {} });
        }
        Ok(RunningNode { kubelet, updates, services })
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
        self.kubelet.mode.send_replace(Mode::ShutDown(Duration::ZERO));
        let result = self.kubelet.result.clone().await;
        self.services.shutdown().await;
        result
    }

    /// Stops the node and leaves its pods running, for the next start to adopt.
    pub async fn detach(mut self) {
        self.services.shutdown().await;
        self.kubelet.detach().await;
    }
}

/// A running kubelet. Dropping it has the effect of [`Self::detach`].
pub struct Kubelet {
    deps: Arc<Dependencies>,
    server: Arc<ServerState>,
    mode: watch::Sender<Mode>,
    orphans_removed: CancellationToken,
    result: Shared<BoxFuture<'static, Result<(), Error>>>,
}

impl Kubelet {
    /// Removes the containers of any other [`Node::incarnation`]. The rest are adopted as the sources name their pods.
    async fn start(parts: Parts, updates: mpsc::Receiver<(Source, Update)>) -> Result<Self, Error> {
        let Parts { node, runtime, settings, machine, sources, cluster, policy } = parts;
        configure_process(node.options.oom_score_adj);
        let crashes = Arc::new(Crashes::open(node.root_dir()));
        cleanup::remove_other_incarnations(&node, runtime.as_ref()).await?;
        let cgroups = Arc::new(PodTree::open(&node, runtime.info().cgroup_driver).await?);
        let (node, reports, metrics) = (Arc::new(node), Arc::<ReportStore>::default(), Arc::<Metrics>::default());
        let images = Images::new(node.clone(), runtime.clone(), settings.clone(), reports.clone(), metrics.clone());
        let deps = Arc::new(Dependencies {
            node: node.clone(),
            policy,
            settings: settings.clone(),
            machine: machine.clone(),
            clock: Box::new(jiff::Timestamp::now),
            runtime: runtime.clone(),
            cgroups: cgroups.clone(),
            images: Arc::new(images),
            cluster: cluster.map(|parts| Arc::new(Cluster::new(parts, &settings.current().api_client))),
            reports: reports.clone(),
            events: Arc::new(EventLog::new(metrics.clone(), policy.redact_log)),
            router: Default::default(),
            sandbox_starts: Throttle::for_starts(),
            sandbox_stops: Throttle::for_stops(),
            crashes,
        });
        let disk = Arc::new(DiskStats { node: node.clone(), runtime: runtime.clone(), measurements: <_>::default() });
        let (evict, evictions) = mpsc::channel(1);
        let evictor = Arc::new(Evictor {
            settings: settings.clone(),
            machine: machine.clone(),
            cgroups: cgroups.clone(),
            disk: disk.clone(),
            pressure: Default::default(),
            gc: GarbageCollector {
                node: node.clone(),
                runtime: runtime.clone(),
                settings: settings.clone(),
                reports: reports.clone(),
                images: deps.images.clone(),
            },
            reports: reports.clone(),
            metrics: metrics.clone(),
            evictions: evict,
        });
        let server = Arc::new(ServerState { node, runtime, settings, machine, reports, metrics, cgroups, disk });
        let (settings, machine, shared_evictor) = (deps.settings.clone(), deps.machine.clone(), evictor.clone());
        let check_pressure = Box::new(move |pod: &_| shared_evictor.admit(pod));
        let admitter = Admitter { node_name: deps.node.name.clone(), policy, settings, machine, check_pressure };
        let pods = PodLoop::new(deps.clone(), admitter, sources).await?;
        let (mode, orphans_removed) = (watch::Sender::new(Mode::Run), pods.orphans_removed.clone());
        let inputs = Inputs { updates, evictions, mode: mode.subscribe() };
        let task = tokio::spawn(run(pods, inputs, server.clone(), evictor));
        let result = task.map(|joined| joined.unwrap_or_else(|error| Err(Error::Crashed(error.into()))));
        Ok(Self { deps, server, mode, orphans_removed, result: result.boxed().shared() })
    }

    pub fn reports(&self) -> PodReports {
        self.deps.reports.subscribe()
    }

    /// The latest report on every pod.
    pub fn pods(&self) -> Vec<Arc<PodReport>> {
        self.deps.reports.all()
    }

    /// Subscribe before sending the first update, to miss nothing.
    pub fn notices(&self) -> broadcast::Receiver<KubeletNotice> {
        self.deps.events.notices.subscribe()
    }

    pub fn recent_events(&self) -> Vec<Arc<PodEvent>> {
        self.deps.events.recent()
    }

    /// Returns once every source has sent its pods, and the pods that none of them named have been removed.
    pub async fn orphans_removed(&self) {
        self.orphans_removed.cancelled().await;
    }

    /// Returns only if the kubelet fails. Its pods keep running, so the process should exit and be started again.
    pub async fn failure(&self) -> Error {
        match self.result.clone().await {
            Ok(()) => std::future::pending().await,
            Err(error) => error,
        }
    }

    /// Ends the kubelet and leaves its pods running, for the next kubelet to adopt.
    pub async fn detach(&self) {
        self.mode.send_replace(Mode::Detach);
        _ = self.result.clone().await;
    }
}

/// Runs the pod loop, and beside it everything that runs for as long as the kubelet does.
async fn run(pods: PodLoop, inputs: Inputs, server: Arc<ServerState>, evictor: Arc<Evictor>) -> Result<(), Error> {
    let (deps, sources_ready, flush) = (pods.deps.clone(), pods.sources_ready.clone(), CancellationToken::new());
    let api_writer = deps.cluster.clone().map(|cluster| {
        let (node, runtime, settings) = (deps.node.clone(), deps.runtime.clone(), deps.settings.clone());
        let (policy, machine) = (deps.policy, deps.machine.clone());
        let state = NodeState { node, policy, runtime, settings, machine, evictor: evictor.clone() };
        let (notices, orphans_removed) = (deps.events.notices.subscribe(), pods.orphans_removed.clone());
        let writer = cluster::run(cluster, state, deps.reports.clone(), notices, orphans_removed, flush.clone());
        AbortOnDropHandle::new(tokio::spawn(writer))
    });
    let background = async {
        tokio::join!(
            logs::rotate(&deps.node, deps.runtime.as_ref(), &deps.settings, &deps.reports).boxed(),
            metrics::count_starts(&server.metrics, deps.reports.subscribe()),
            server::cadvisor::serve(server.clone()),
            sources_ready.cancelled().then(|()| async { tokio::join!(evictor.gc.run(), evictor.run()) }).boxed(),
        )
    };
    let has_shut_down = tokio::select! {
        result = pods.run(inputs).boxed() => result?,
        _ = background => unreachable!("these loops never end"),
    };
    if !has_shut_down {
        return Ok(());
    }
    flush.cancel();
    if let Some(writer) = api_writer {
        _ = tokio::time::timeout(FLUSH_TIMEOUT, writer).await;
    }
    Ok(cgroups::destroy(&deps.node).await?)
}

fn configure_process(oom_score_adj: i32) {
    if let Err(error) = std::fs::write("/proc/self/oom_score_adj", oom_score_adj.to_string()) {
        tracing::warn!("--oom-score-adj {oom_score_adj} has no effect, because this machine forbids it: {error}");
    }
    // Logs and probes take several descriptors for each container, and the usual soft limit is 1,024.
    const MAX_OPEN_FILES: u64 = 1_000_000;
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        _ = setrlimit(Resource::RLIMIT_NOFILE, hard.min(MAX_OPEN_FILES).max(soft), hard);
    }
}
