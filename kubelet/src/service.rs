//! The running kubelet.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, FutureExt, Shared};
use futures::stream::{FuturesUnordered, StreamExt};
use mesolet_config::KubeletConfig;
use mesolet_daemon::heap;
use mesolet_podsource::{Merge, Source, Update};
use mesolet_runtime::{Event, Runtime};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::sync::{broadcast, mpsc, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::cgroups::{self, PodTree};
use crate::cluster::{self, Cluster, ClusterParts, Cues};
use crate::host::Host;
use crate::images::Images;
use crate::pods::Pods;
use crate::reclaim::Reclaimer;
use crate::worker::{Tools, Turns};
use crate::{Crashes, MachineInfo, Node, Notice, PodEvent, Report, Reports, leftovers, logs};

/// How long a kubelet that shuts down waits for an API server to take the last statuses.
const LAST_WRITES: Duration = Duration::from_secs(3);
/// A runtime lists an exit some time after its event, so one from just before a subscription is in neither the events
/// nor the first survey. The next survey comes this soon, and the pause doubles up to `--sync-frequency`.
const FIRST_SURVEY_PAUSE: Duration = Duration::from_millis(500);

pub struct Parts {
    /// With its directory locked.
    pub node: Node,
    pub runtime: Arc<dyn Runtime>,
    pub settings: watch::Receiver<Arc<KubeletConfig>>,
    pub machine: watch::Receiver<MachineInfo>,
    /// Nothing left over is removed until each of these has sent a snapshot.
    pub sources: Vec<Source>,
    pub updates: mpsc::Receiver<(Source, Update)>,
    /// Makes the kubelet a node of a Kubernetes cluster.
    pub cluster: Option<ClusterParts>,
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self(error.to_string())
    }
}

impl From<mesolet_runtime::Error> for Error {
    fn from(error: mesolet_runtime::Error) -> Self {
        Self(error.to_string())
    }
}

#[derive(Clone, Copy)]
enum Order {
    Run,
    ShutDown(Duration),
    Detach,
}

/// Dropping it detaches it.
pub struct Kubelet {
    host: Arc<Host>,
    tree: Arc<PodTree>,
    tools: Arc<Tools>,
    orders: watch::Sender<Order>,
    tidy: CancellationToken,
    ended: Shared<BoxFuture<'static, Result<(), Error>>>,
}

impl Kubelet {
    /// Removes what other incarnations left. The containers of this one are adopted as their pods arrive.
    pub async fn start(parts: Parts) -> Result<Self, Error> {
        let Parts { node, runtime, settings, machine, sources, updates, cluster } = parts;
        let cluster = cluster.map(|parts| Arc::new(Cluster::new(parts, &settings.borrow().api_client)));
        adjust_oom_score(node.options.oom_score_adj);
        raise_file_limit();
        let crashes = Crashes::open(node.root_dir());
        leftovers::remove_other_incarnations(&node, runtime.as_ref()).await?;
        let tree = Arc::new(PodTree::open(&node, runtime.info().cgroup_driver).await?);
        let events = Arc::new(crate::events::Recorder::new(!node.framework.is_empty()));
        let (reports, disk_use) = Default::default();
        let host = Arc::new(Host { node, runtime, settings, machine, cluster, reports, events, disk_use, crashes });
        let images = Arc::new(Images::new(host.clone()));
        let reclaimer = Arc::new(Reclaimer::new(host.clone(), tree.clone(), images.clone()));
        let (exits, sandbox_starts, sandbox_stops) = (Default::default(), Turns::for_starts(), Turns::for_stops());
        let tools =
            Arc::new(Tools { host: host.clone(), tree: tree.clone(), images, exits, sandbox_starts, sandbox_stops });
        let (found, mut merge) = (leftovers::survey(&tools).await?, Merge::new(sources));
        for (name, source) in found.values().filter_map(|remains| remains.name.clone().zip(remains.source)) {
            merge.reserve(name, source);
        }
        let pods = Pods::new(tools.clone(), reclaimer.clone(), found);
        let tidy = pods.tidy.clone();
        let (orders, ordered) = watch::channel(Order::Run);
        let task = tokio::spawn(serve(tools.clone(), reclaimer, pods, merge, updates, ordered));
        let ended = task.map(|ended| ended.unwrap_or_else(|crash| Err(Error(format!("the kubelet crashed: {crash}")))));
        Ok(Self { host, tree, tools, orders, tidy, ended: ended.boxed().shared() })
    }

    pub fn reports(&self) -> Reports {
        self.host.reports.subscribe()
    }

    /// The latest report on every pod.
    pub fn pods(&self) -> Vec<Arc<Report>> {
        self.host.reports.all()
    }

    /// Subscribe before sending the first update, to miss nothing.
    pub fn notices(&self) -> broadcast::Receiver<Notice> {
        self.host.events.subscribe()
    }

    pub fn recent_events(&self) -> Vec<Arc<PodEvent>> {
        self.host.events.recent()
    }

    /// Serves the kubelet's HTTPS API until it is dropped. With no API server, a trusted client certificate is enough.
    pub fn serve(
        &self,
        listener: tokio::net::TcpListener,
        tls: watch::Receiver<crate::ServerTls>,
        api: Option<mesolet_kubeapi::Connection>,
    ) -> impl Future<Output = ()> + Send + use<> {
        crate::server::serve(self.host.clone(), self.tree.clone(), listener, tls, api)
    }

    /// Until it is dropped, replaces the sandbox of each pod that has an address in one of these ranges.
    pub fn leave_ranges(&self, ranges: watch::Receiver<Vec<ipnet::IpNet>>) -> impl Future<Output = ()> + Send + use<> {
        cluster::addresses::leave_ranges(self.tools.clone(), ranges)
    }

    /// Returns once every source has reported, and the pods that none of them named have been removed.
    pub async fn tidied(&self) {
        self.tidy.cancelled().await;
    }

    /// Returns only if the kubelet fails. Its pods keep running, so the process should exit and be started again.
    pub async fn failure(&self) -> Error {
        match self.ended.clone().await {
            Ok(()) => std::future::pending().await,
            Err(error) => error,
        }
    }

    /// Removes every pod, giving none longer than `grace` to stop, and then all that the node made. Reports go on
    /// until it returns. It may be called again with less grace.
    pub async fn shut_down(&self, grace: Option<Duration>) -> Result<(), Error> {
        self.orders.send_replace(Order::ShutDown(grace.unwrap_or(Duration::MAX)));
        self.ended.clone().await
    }

    /// Ends the kubelet and leaves its pods running, for the next one to adopt.
    pub async fn detach(&self) {
        self.orders.send_replace(Order::Detach);
        _ = self.ended.clone().await;
    }
}

fn adjust_oom_score(score: i32) {
    if let Err(error) = std::fs::write("/proc/self/oom_score_adj", score.to_string()) {
        tracing::warn!("--oom-score-adj {score} has no effect, because this machine forbids it: {error}");
    }
}

/// Logs and probes take several descriptors for each container, and the usual soft limit is 1,024.
fn raise_file_limit() {
    const MOST_OPEN_FILES: u64 = 1_000_000;
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        _ = setrlimit(Resource::RLIMIT_NOFILE, hard.min(MOST_OPEN_FILES).max(soft), hard);
    }
}

async fn serve(
    tools: Arc<Tools>,
    reclaimer: Arc<Reclaimer>,
    mut pods: Pods,
    mut merge: Merge,
    mut updates: mpsc::Receiver<(Source, Update)>,
    mut orders: watch::Receiver<Order>,
) -> Result<(), Error> {
    let host = &tools.host;
    let (mut settings, mut machine) = (host.settings.clone(), host.machine.clone());
    let mut reports = host.reports.subscribe();
    let mut events = host.runtime.events(&crate::labels::node_selector(&host.node));
    let cues = Cues::default();
    let writing = AbortOnDropHandle::new(tokio::spawn(cluster::run(host.clone(), reclaimer.clone(), cues.clone())));
    let (evict, mut evictions) = mpsc::channel(1);
    let mut rotation = logs::rotate(host.clone()).boxed().fuse();
    let mut counting = crate::metrics::follow_pods(host.clone()).boxed().fuse();
    let mut cadvisor = crate::server::cadvisor::serve(host.clone(), tools.tree.clone()).boxed().fuse();
    let mut reclaiming = reclaimer.run(evict).boxed().fuse();
    // At most one. Events tell of every exit; a survey is the safety net under them.
    let mut surveys = FuturesUnordered::new();
    let mut survey_pause = host.settings().sync_period();
    let mut next_survey = Instant::now() + survey_pause;
    let mut lull = heap::Lull::default();
    while !pods.is_closed() {
        let tidy_at = lull.deadline().map(Instant::from_std);
        tokio::select! {
            () = tokio::time::sleep_until(tidy_at.unwrap_or(next_survey)), if tidy_at.is_some() => {
                if lull.has_come(Instant::now().into_std()) {
                    heap::release();
                }
                continue;
            }
            Some((source, update)) = updates.recv() => {
                merge.apply(source, update).into_iter().for_each(|change| pods.apply(change));
            }
            report = reports.next() => if !pods.heard(&report) { continue },
            reaped = pods.reap() => reaped.map_err(|crash| Error(format!("a pod's worker crashed: {crash}")))?,
            Some(event) = events.next() => {
                match event {
                    Event::Changed { id } => tools.exits.deliver(id),
                    Event::Connected => (next_survey, survey_pause) = (Instant::now(), FIRST_SURVEY_PAUSE),
                }
                continue;
            }
            () = tokio::time::sleep_until(next_survey), if surveys.is_empty() => {
                let pause = survey_pause.min(host.settings().sync_period());
                (next_survey, survey_pause) = (Instant::now() + pause, pause * 2);
                surveys.push(tools.tree.confine_all().then(|()| leftovers::survey(&tools)));
            }
            Some(found) = surveys.next() => match found {
                Ok(found) => pods.compare(found),
                Err(error) => {
                    tracing::warn!("could not list the node's containers: {error}");
                    next_survey = next_survey.min(Instant::now() + Duration::from_secs(2));
                }
            },
            Some(eviction) = evictions.recv() => pods.evict(eviction),
            () = &mut rotation => {}
            () = &mut counting => {}
            () = &mut cadvisor => {}
            () = &mut reclaiming, if pods.gate_is_open() => {}
            Ok(()) = settings.changed() => {}
            Ok(()) = machine.changed() => {}
            ordered = orders.changed() => {
                let order = ordered.map_or(Order::Detach, |()| *orders.borrow_and_update());
                match order {
                    Order::Run => {}
                    Order::ShutDown(grace) => pods.close(grace),
                    Order::Detach => {
                        pods.abandon().await;
                        return Ok(());
                    }
                }
            }
        }
        pods.settle().await;
        lull.put_off(Instant::now().into_std());
        if pods.tidy.is_cancelled() {
            cues.tidy.cancel();
        }
    }
    cues.finish.cancel();
    _ = tokio::time::timeout(LAST_WRITES, writing).await;
    Ok(cgroups::destroy(&host.node).await?)
}
