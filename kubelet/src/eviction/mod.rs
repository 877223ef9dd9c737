//! Evicts pods when the node is short of a resource, or when a pod exceeds its own disk limits.
//!
//! - `pressure`: from readings and thresholds to the node's conditions and shortages. Pure.
//! - `victims`: which pod to evict. Pure.

mod pressure;
mod victims;

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures::stream::{self, StreamExt};
use k8s_openapi::api::core::v1::Pod;
use mesolet_config::{KubeletConfig, Signal};
use mesolet_pod::requests;
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;

use self::pressure::{Pressure, PressureCondition, Readings, Shortage};
pub(crate) use self::victims::Eviction;
use crate::cgroups::{self, CgroupTree, Usage};
use crate::gc::{GarbageCollector, Trigger};
use crate::machine::HostMemory;
use crate::metrics::Metrics;
use crate::metrics::families::EVICTIONS;
use crate::pod_error::PodError;
use crate::report::ReportStore;
use crate::stats::{self, Availability, DiskQuery, DiskStats, PodUsage};
use crate::sync::{WatchExt, lock};
use crate::{MachineInfo, PodReport, Stage, trash};

/// How long after its grace period an evicted pod may take to release its resources, before the next is evicted anyway.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(30);
/// Under disk pressure, how long to wait for the files of removed pods to be deleted before a running pod is evicted.
const TRASH_TIMEOUT: Duration = Duration::from_secs(60);
const CONCURRENT_MEASUREMENTS: usize = 16;

pub(crate) struct Evictor {
    pub(crate) settings: watch::Receiver<Arc<KubeletConfig>>,
    pub(crate) machine: watch::Receiver<MachineInfo>,
    pub(crate) cgroups: Arc<CgroupTree>,
    pub(crate) disk: Arc<DiskStats>,
    pub(crate) pressure: Mutex<Pressure>,
    pub(crate) gc: GarbageCollector,
    pub(crate) reports: Arc<ReportStore>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) evictions: mpsc::Sender<Eviction>,
}

impl Evictor {
    /// The names of the node's pressure conditions that are true.
    pub(crate) fn conditions(&self) -> Vec<&'static str> {
        lock(&self.pressure).conditions().iter().map(|condition| condition.name()).collect()
    }

    /// Rejects a new pod while the node is under pressure.
    pub(crate) fn admit(&self, pod: &Pod) -> Result<(), PodError> {
        self.check_node();
        lock(&self.pressure).admit(pod)
    }

    /// Runs until it is dropped. Start it only once every source has sent its pods.
    pub(crate) async fn run(&self) {
        // Separate loops, so that a slow disk or runtime never delays an eviction for memory.
        tokio::join!(self.watch_memory_and_pids(), self.watch_disks(), self.enforce_pod_limits());
    }

    async fn watch_memory_and_pids(&self) {
        loop {
            let (mut shortages, interval) = self.check_node();
            shortages.retain(|shortage| pressure::condition(shortage.signal) != PressureCondition::Disk);
            if !self.evict_one(&shortages).await {
                sleep(interval).await;
            }
        }
    }

    async fn watch_disks(&self) {
        let is_disk = |shortage: &Shortage| pressure::condition(shortage.signal) == PressureCondition::Disk;
        let disk_shortages = || Vec::from_iter(self.check_node().0.into_iter().filter(is_disk));
        loop {
            let mut shortages = disk_shortages();
            if !shortages.is_empty() {
                self.gc.collect(Trigger::DiskPressure).await;
                shortages = disk_shortages();
                let start = Instant::now();
                while !shortages.is_empty() && trash::is_being_emptied() && start.elapsed() < TRASH_TIMEOUT {
                    sleep(Duration::from_millis(250)).await;
                    shortages = disk_shortages();
                }
            }
            if !self.evict_one(&shortages).await {
                sleep(self.settings.current().eviction.housekeeping_interval).await;
            }
        }
    }

    /// Updates the node's conditions. Returns the shortages that call for an eviction, and when to check memory again.
    fn check_node(&self) -> (Vec<Shortage>, Duration) {
        let settings = self.settings.current();
        let readings = self.read_node(&settings);
        let mut pressure = lock(&self.pressure);
        let before = pressure.conditions();
        let shortages = pressure.update(Instant::now(), &readings, &settings.eviction);
        for condition in pressure.conditions().difference(&before) {
            let causes = shortages.iter().filter(|shortage| pressure::condition(shortage.signal) == *condition);
            let causes = String::from_iter(causes.map(|&Shortage { signal, available, threshold, .. }| {
                format!("; {} {available} left, threshold {threshold}", pressure::resource(signal))
            }));
            tracing::warn!("the node has {}{causes} (see --eviction-hard and --eviction-soft)", condition.name());
        }
        for condition in before.difference(&pressure.conditions()) {
            tracing::info!("the node no longer has {}", condition.name());
        }
        (shortages, pressure::check_interval(&readings, settings.eviction.housekeeping_interval))
    }

    /// Evicts a pod for the first shortage that has a victim. Returns false if none has.
    async fn evict_one(&self, shortages: &[Shortage]) -> bool {
        for shortage in shortages {
            let pods = stream::iter(self.running()).map(|report| self.read_pod(report, shortage.signal));
            let pods: Vec<_> = pods.buffered(CONCURRENT_MEASUREMENTS).collect().await;
            if let Some(eviction) = victims::for_shortage(shortage, &pods, &self.settings.current().eviction) {
                self.metrics.increment(&EVICTIONS, &[("eviction_signal", eviction.signal)]);
                self.evict_and_wait(eviction).await;
                return true;
            }
        }
        false
    }

    async fn evict_and_wait(&self, eviction: Eviction) {
        let (uid, timeout) = (eviction.uid.clone(), eviction.grace + RELEASE_TIMEOUT);
        let mut reports = self.reports.subscribe();
        _ = self.evictions.send(eviction).await;
        let released = async {
            while self.reports.all().iter().any(|report| report.uid == uid && report.stage < Stage::Released) {
                while reports.next().await.uid != uid {}
            }
        };
        _ = tokio::time::timeout(timeout, released).await;
    }

    /// Evicts pods that exceed their `ephemeral-storage` limits, or the `sizeLimit` of an `emptyDir`.
    async fn enforce_pod_limits(&self) {
        loop {
            sleep(self.settings.current().eviction.volume_stats_agg_period).await;
            let (running, mut checks) = (self.running(), Vec::new());
            self.disk.retain(&running);
            for report in &running {
                let layers = requests::declared_limit(&report.pod, requests::EPHEMERAL_STORAGE).is_some();
                if layers || stats::disk_volumes(&report.pod).any(|(_, limit)| limit.is_some()) {
                    let usage = self.disk.measure(report, DiskQuery { files: true, layers, inodes: false });
                    checks.push(async move { victims::for_own_limit(report, &usage.await) });
                }
            }
            let mut checks = stream::iter(checks).buffer_unordered(CONCURRENT_MEASUREMENTS);
            while let Some(check) = checks.next().await {
                let Some(eviction) = check else { continue };
                self.metrics.increment(&EVICTIONS, &[("eviction_signal", eviction.signal)]);
                _ = self.evictions.send(eviction).await;
            }
        }
    }

    fn running(&self) -> Vec<Arc<PodReport>> {
        self.reports.all().into_iter().filter(|report| report.stage == Stage::Running).collect()
    }

    /// Leaves out a signal that cannot be read, such as the inodes of a file system that does not count them.
    fn read_node(&self, settings: &KubeletConfig) -> Readings {
        let memory = HostMemory::read().ok().map(|it| Availability { available: it.available.0, capacity: it.total.0 });
        let pods = cgroups::memory_ceiling(&self.machine.current(), &settings.cgroups).and_then(|ceiling| {
            let used = self.cgroups.all_pods().memory()?.working_set;
            Some(Availability { available: ceiling.0.saturating_sub(used.0), capacity: ceiling.0 })
        });
        let image_dir = self.disk.runtime.info().image_dir.as_deref();
        let (node_fs, node_inodes) = stats::file_system(self.disk.node.root_dir()).unzip();
        let (image_fs, image_inodes) = image_dir.and_then(stats::file_system).unzip();
        let all = [
            (Signal::Memory, memory),
            (Signal::PodsMemory, pods),
            (Signal::NodeFs, node_fs),
            (Signal::NodeInodes, node_inodes),
            (Signal::ImageFs, image_fs),
            (Signal::ImageInodes, image_inodes),
            (Signal::Pids, stats::process_ids()),
        ];
        all.into_iter().filter_map(|(signal, reading)| Some((signal, reading.filter(|it| it.capacity > 0)?))).collect()
    }

    /// The pod, with its use of the resource behind the signal.
    async fn read_pod(&self, report: Arc<PodReport>, signal: Signal) -> (Arc<PodReport>, PodUsage) {
        let device = |dir: &Path| dir.metadata().ok().map(|dir| dir.dev());
        let image_dir = self.disk.runtime.info().image_dir.as_deref();
        let same_disk = || image_dir.and_then(device) == device(self.disk.node.root_dir());
        let measure = |query| self.disk.measure(&report, query);
        let usage = match signal {
            Signal::Memory | Signal::PodsMemory => self.read_cgroup(&report, |usage| usage.working_set.0),
            Signal::Pids => self.read_cgroup(&report, |usage| usage.processes),
            Signal::NodeFs => measure(DiskQuery { files: true, layers: same_disk(), inodes: false }).await,
            Signal::ImageFs => measure(DiskQuery { files: same_disk(), layers: true, inodes: false }).await,
            // No runtime reports the inodes of a writable layer.
            Signal::NodeInodes => measure(DiskQuery { files: true, layers: false, inodes: true }).await,
            Signal::ImageInodes => measure(DiskQuery { files: same_disk(), layers: false, inodes: true }).await,
        };
        (report, usage)
    }

    fn read_cgroup(&self, report: &PodReport, amount: fn(Usage) -> u64) -> PodUsage {
        let cgroup = self.cgroups.pod(&report.uid, &report.pod);
        let containers =
            report.container_ids().filter_map(|(name, id)| Some((name, amount(cgroup.container(&id.0)?.usage()?))));
        PodUsage { total: cgroup.usage().map_or(0, amount), containers: containers.collect(), ..PodUsage::default() }
    }
}
