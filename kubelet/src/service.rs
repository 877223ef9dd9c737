//! The running kubelet: it wires the pod loop to eviction, garbage collection and the API server.

use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, FutureExt, Shared};
use mesolet_config::KubeletConfig;
use mesolet_network::PodGate;
use mesolet_podsource::{Source, Update};
use mesolet_runtime::Runtime;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::sync::{broadcast, mpsc, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::admission::Admitter;
use crate::cgroups::{self, CgroupTree};
use crate::cluster::{self, Cluster, ClusterParts, NodeStatusInputs};
use crate::events::{EventLog, KubeletNotice, PodEvent};
use crate::eviction::Evictor;
use crate::gc::GarbageCollector;
use crate::images::Images;
use crate::metrics::{MeasuredRuntime, Metrics};
use crate::pods::{Inputs, Mode, PodLoop};
use crate::report::ReportStore;
use crate::server::{self, ServerState};
use crate::stats::DiskStats;
use crate::sync::WatchExt;
use crate::throttle::Throttle;
use crate::worker::Dependencies;
use crate::{Crashes, Error, Grants, LocalNode, MachineInfo, NodePolicy, PodReport, PodReports, cleanup, logs};

/// How long a kubelet that is shutting down waits for the API server to accept the last statuses.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);

/// What the caller supplies to the kubelet itself.
pub struct KubeletParts {
    /// The caller holds the lock on its directory.
    pub node: LocalNode,
    pub runtime: Arc<dyn Runtime>,
    pub settings: watch::Receiver<Arc<KubeletConfig>>,
    pub machine: watch::Receiver<MachineInfo>,
    /// No orphaned pod is removed until each of these has sent a snapshot.
    pub sources: Vec<Source>,
    pub policy: NodePolicy,
    /// Makes the kubelet a node of a Kubernetes cluster.
    pub cluster: Option<ClusterParts>,
}

/// A running kubelet. Dropping it has the effect of [`Self::detach`].
pub struct Kubelet {
    pub(crate) deps: Arc<Dependencies>,
    pub(crate) server: Arc<ServerState>,
    mode: watch::Sender<Mode>,
    grants: watch::Sender<Grants>,
    orphans_removed: CancellationToken,
    result: Shared<BoxFuture<'static, Result<(), Error>>>,
}

impl Kubelet {
    /// Removes the containers of any other [`LocalNode::incarnation`]. The rest are adopted as sources name their pods.
    pub(crate) async fn start(
        parts: KubeletParts,
        updates: mpsc::Receiver<(Source, Update)>,
        gate: Option<PodGate>,
    ) -> Result<Self, Error> {
        let KubeletParts { node, runtime, settings, machine, sources, cluster, policy } = parts;
        configure_process(node.options.oom_score_adj);
        let crashes = Arc::new(Crashes::open(node.root_dir()));
        let metrics = Arc::<Metrics>::default();
        let runtime: Arc<dyn Runtime> = Arc::new(MeasuredRuntime { inner: runtime, metrics: metrics.clone() });
        if let Some(cluster) = &cluster {
            let metrics = metrics.clone();
            cluster.connection.observe(move |call| metrics.record_api_call(call));
        }
        cleanup::remove_other_incarnations(&node, runtime.as_ref()).await?;
        let cgroups = Arc::new(CgroupTree::open(&node, runtime.info().cgroup_driver, metrics.clone()).await?);
        let (node, reports) = (Arc::new(node), Arc::<ReportStore>::default());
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
            cluster: cluster
                .clone()
                .map(|parts| Arc::new(Cluster::new(parts, &settings.current().api_client, gate.clone()))),
            gate,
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
                metrics: metrics.clone(),
            },
            reports: reports.clone(),
            metrics: metrics.clone(),
            evictions: evict,
        });
        let router = deps.router.clone();
        let server = Arc::new(ServerState {
            node,
            runtime,
            settings,
            machine,
            reports,
            metrics,
            cgroups,
            disk,
            router,
            cluster,
        });
        let (settings, machine, shared_evictor) = (deps.settings.clone(), deps.machine.clone(), evictor.clone());
        let check_pressure = Box::new(move |pod: &_| shared_evictor.admit(pod));
        let admitter = Admitter {
            node_name: deps.node.name.clone(),
            policy,
            settings,
            machine,
            runtime: deps.runtime.clone(),
            check_pressure,
            node_cache: deps.cluster.as_ref().map(|cluster| cluster.node_cache.clone()),
        };
        let pods = PodLoop::new(deps.clone(), admitter, sources).await?;
        let (mode, orphans_removed) = (watch::Sender::new(Mode::Run), pods.orphans_removed.clone());
        let grants = watch::Sender::default();
        let inputs = Inputs { updates, evictions, mode: mode.subscribe(), grants: grants.subscribe() };
        let task = tokio::spawn(run(pods, inputs, server.clone(), evictor));
        let result = task.map(|joined| joined.unwrap_or_else(|error| Err(Error::Crashed(error.into()))));
        Ok(Self { deps, server, mode, grants, orphans_removed, result: result.boxed().shared() })
    }

    /// They apply to every update that is sent afterwards.
    pub fn set_grants(&self, grants: Grants) {
        self.grants.send_if_modified(|known| std::mem::replace(known, grants) != *known);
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

    pub(crate) async fn shut_down(&self) -> Result<(), Error> {
        self.mode.send_replace(Mode::ShutDown(Duration::ZERO));
        self.result.clone().await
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
        let state = NodeStatusInputs { node, policy, runtime, settings, machine, evictor: evictor.clone() };
        let (notices, orphans_removed) = (deps.events.notices.subscribe(), pods.orphans_removed.clone());
        let writer = cluster::run(cluster, state, deps.reports.clone(), notices, orphans_removed, flush.clone());
        AbortOnDropHandle::new(tokio::spawn(writer))
    });
    let background = async {
        tokio::join!(
            logs::rotate(&deps.node, deps.runtime.as_ref(), &deps.settings, &deps.reports).boxed(),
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
