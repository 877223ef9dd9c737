//! Evicts pods when the node is short of a resource, or when a pod exceeds its own disk limits.
//!
//! - `signals`: reads what the node has left, and what each pod uses.
//! - `thresholds`: the default thresholds, and the condition and resource of each signal.
//! - `pressure`: from readings to the node's conditions and shortages. Pure.
//! - `victims`: which pod to evict, by usage and `priority`. Pure.

mod pressure;
mod priority;
mod signals;
mod thresholds;
mod victims;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures::stream::{self, StreamExt};
use k8s_openapi::api::core::v1::Pod;
use mesolet_config::{Choice, KubeletConfig};
use mesolet_pod::requests;
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;

pub(crate) use self::pressure::Pressure;
use self::pressure::Shortage;
pub(crate) use self::signals::SignalReader;
use self::thresholds::Condition;
pub(crate) use self::victims::Eviction;
use crate::gc::{GarbageCollector, Trigger};
use crate::metrics::Metrics;
use crate::pod_error::PodError;
use crate::report::ReportStore;
use crate::stats::{self, DiskQuery};
use crate::sync::{WatchExt, lock};
use crate::{MachineInfo, PodReport, Stage, cgroups, trash};

/// How long after its grace period an evicted pod may take to release its resources, before the next is evicted anyway.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(30);
/// Under disk pressure, how long to wait for the files of removed pods to be deleted before a running pod is evicted.
const TRASH_TIMEOUT: Duration = Duration::from_secs(60);
const CONCURRENT_MEASUREMENTS: usize = 16;

pub(crate) struct Evictor {
    pub(crate) settings: watch::Receiver<Arc<KubeletConfig>>,
    pub(crate) machine: watch::Receiver<MachineInfo>,
    pub(crate) signals: SignalReader,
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
            shortages.retain(|shortage| thresholds::condition(shortage.signal) != Condition::Disk);
            if !self.evict_one(&shortages).await {
                sleep(interval).await;
            }
        }
    }

    async fn watch_disks(&self) {
        let disk_shortages = || {
            let shortages = self.check_node().0.into_iter();
            Vec::from_iter(shortages.filter(|shortage| thresholds::condition(shortage.signal) == Condition::Disk))
        };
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
        let readings = self.signals.read_node(cgroups::memory_ceiling(&self.machine.current(), &settings.cgroups));
        let mut pressure = lock(&self.pressure);
        let before = pressure.conditions().clone();
        let shortages = pressure.handle_readings(Instant::now(), &readings, &settings.eviction);
        for condition in pressure.conditions().difference(&before) {
            let describe = |&Shortage { signal, available, threshold, .. }: &Shortage| {
                format!("; {} {available} left, threshold {threshold}", thresholds::resource(signal))
            };
            let causes = shortages.iter().filter(|shortage| thresholds::condition(shortage.signal) == *condition);
            let causes: String = causes.map(describe).collect();
            tracing::warn!("the node has {}{causes} (see --eviction-hard and --eviction-soft)", condition.name());
        }
        for condition in before.difference(pressure.conditions()) {
            tracing::info!("the node no longer has {}", condition.name());
        }
        (shortages, pressure::check_interval(&readings, settings.eviction.housekeeping_interval))
    }

    /// Evicts a pod for the first shortage that has a victim. Returns false if none has.
    async fn evict_one(&self, shortages: &[Shortage]) -> bool {
        for shortage in shortages {
            let measure = |report: Arc<PodReport>| async move {
                (report.clone(), self.signals.read_pod(&report, shortage.signal).await)
            };
            let pods: Vec<_> =
                stream::iter(self.running()).map(measure).buffered(CONCURRENT_MEASUREMENTS).collect().await;
            if let Some(eviction) = victims::for_shortage(shortage, &pods, &self.settings.current().eviction) {
                self.metrics.count("kubelet_evictions", &[("eviction_signal", shortage.signal.name())]);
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
            while self.reports.all().iter().any(|report| report.uid == uid && report.stage < Stage::Reclaimed) {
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
            self.signals.disk.retain(&running);
            for report in &running {
                let layers = requests::declared_limit(&report.pod, requests::EPHEMERAL_STORAGE).is_some();
                if layers || stats::disk_volumes(&report.pod).any(|(_, limit)| limit.is_some()) {
                    let usage = self.signals.disk.measure(report, DiskQuery { files: true, layers, inodes: false });
                    checks.push(async move { victims::for_own_limit(report, &usage.await) });
                }
            }
            let mut checks = stream::iter(checks).buffer_unordered(CONCURRENT_MEASUREMENTS);
            while let Some(eviction) = checks.next().await {
                if let Some(eviction) = eviction {
                    _ = self.evictions.send(eviction).await;
                }
            }
        }
    }

    fn running(&self) -> Vec<Arc<PodReport>> {
        self.reports.all().into_iter().filter(|report| report.stage == Stage::Running).collect()
    }
}
