//! Collection and eviction. `pressure`, `victims` and the rules in `collect` decide; `measure` gives them figures,
//! those of disks from `disk_use`. `thresholds` parses the flags.

mod collect;
mod disk_use;
pub(crate) mod measure;
mod pressure;
mod thresholds;
mod victims;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures::stream::{self, StreamExt};
use k8s_openapi::api::core::v1::Pod;
use mesolet_daemon::duration;
use mesolet_pod::{PodUid, requests};
use tokio::sync::mpsc;
use tokio::time::sleep;

use self::collect::Urgency;
pub(crate) use self::disk_use::DiskUse;
use self::pressure::{Pressure, Shortage};
use self::thresholds::{Amounts, Condition, GracePeriods};
use crate::cgroups::PodTree;
use crate::host::{Host, Refusal};
use crate::images::Images;
use crate::mutex::lock;
use crate::{Report, Stage, trash};

/// How long after its grace an evicted pod may take to give its resources back, before the next is evicted anyway.
const CLEAN_UP: Duration = Duration::from_secs(30);
/// How long a disk that is short may wait for the files of removed pods to go, before a running pod is evicted.
const WAIT_FOR_TRASH: Duration = Duration::from_secs(60);
const PODS_MEASURED_AT_ONCE: usize = 16;

#[derive(Clone, Debug, clap::Args)]
#[group(id = "reclaim")]
pub(crate) struct Settings {
    /// Evict at once below these, as in memory.available<100Mi,nodefs.available<10%; empty for never [default: 100Mi
    /// of memory, 5% of inodes, and 10% of nodefs or 15% of imagefs but at most 2Gi]
    #[arg(long, value_name = "THRESHOLDS", value_parser = thresholds::hard)]
    eviction_hard: Option<Amounts>,
    /// Evict when below these for their grace periods
    #[arg(long, value_name = "THRESHOLDS", value_parser = thresholds::soft, requires = "eviction_soft_grace_period")]
    eviction_soft: Option<Amounts>,
    /// How long each soft threshold may stay crossed, as in memory.available=90s
    #[arg(long, value_name = "PERIODS", value_parser = thresholds::grace_periods)]
    eviction_soft_grace_period: Option<GracePeriods>,
    /// The most seconds that a pod gets to stop in a soft eviction; negative for its own grace period
    #[arg(long, value_name = "SECONDS", default_value_t = 0, allow_negative_numbers = true)]
    eviction_max_pod_grace_period: i64,
    /// How far beyond its threshold eviction frees a resource, as in nodefs.available=1Gi
    #[arg(long, value_name = "AMOUNTS", value_parser = thresholds::minimum_reclaim)]
    eviction_minimum_reclaim: Option<Amounts>,
    /// How long pods are still refused after a shortage has ended
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = duration::parse)]
    eviction_pressure_transition_period: Duration,
    /// The longest time between two checks of the eviction thresholds
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = duration::parse_period)]
    housekeeping_interval: Duration,
    /// How often the disk use of pods with a limit on it is measured
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = duration::parse_period)]
    volume_stats_agg_period: Duration,
    /// The least age of a dead container that is collected
    #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = duration::parse)]
    minimum_container_ttl_duration: Duration,
    /// The most dead runs kept of each container; negative for all
    #[arg(long, value_name = "N", default_value_t = 1, allow_negative_numbers = true)]
    maximum_dead_containers_per_container: i64,
    /// The most dead containers kept on the node; negative for no such limit
    #[arg(long, value_name = "N", default_value_t = -1, allow_negative_numbers = true)]
    maximum_dead_containers: i64,
    /// How full the disk of images is when unused ones are collected; 100 for never
    #[arg(long, value_name = "PERCENT", default_value_t = 85, value_parser = clap::value_parser!(u8).range(..=100))]
    image_gc_high_threshold: u8,
    /// How full the disk of images is when collection stops
    #[arg(long, value_name = "PERCENT", default_value_t = 80, value_parser = clap::value_parser!(u8).range(..=100))]
    image_gc_low_threshold: u8,
    /// How long an image must have been unused to be collected
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = duration::parse)]
    minimum_image_ttl_duration: Duration,
    /// Collect an image that has been unused for this long even if there is room; 0 for never
    #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = duration::parse)]
    image_maximum_gc_age: Duration,
}

/// Fails a pod with the reason `Evicted`, and records that event.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Eviction {
    pub(crate) uid: PodUid,
    pub(crate) message: String,
    pub(crate) grace: Duration,
    /// For node pressure, as against the pod's own limit: the pod gets the `DisruptionTarget` condition.
    pub(crate) disruption: bool,
}

pub(crate) struct Reclaimer {
    host: Arc<Host>,
    tree: Arc<PodTree>,
    images: Arc<Images>,
    pressure: Mutex<Pressure>,
}

impl Reclaimer {
    pub(crate) fn new(host: Arc<Host>, tree: Arc<PodTree>, images: Arc<Images>) -> Self {
        Self { host, tree, images, pressure: Mutex::default() }
    }

    /// The names of the node's conditions that hold now.
    pub(crate) fn pressure(&self) -> Vec<&'static str> {
        lock(&self.pressure).conditions().iter().map(|condition| condition.name()).collect()
    }

    /// Refuses a new pod while the node is under pressure.
    pub(crate) fn admit(&self, pod: &Pod) -> Result<(), Refusal> {
        self.look();
        lock(&self.pressure).admit(pod)
    }

    /// Collects and evicts until it is dropped. Started once every source has reported. The newest run of each
    /// container of a known pod is not collected, since it holds the restart count, unless the pod was evicted. The
    /// pod's worker removes sandboxes, and all of a pod that is gone.
    pub(crate) async fn run(&self, evictions: mpsc::Sender<Eviction>) {
        let routine = async {
            loop {
                sleep(self.host.settings().sync_period()).await;
                self.collect(Urgency::Routine).await;
            }
        };
        // Apart, so that a slow disk or runtime never delays an eviction for memory.
        let (memory, disk) = (self.relieve(false, &evictions), self.relieve(true, &evictions));
        tokio::join!(routine, memory, disk, self.enforce_own_limits(&evictions));
    }

    /// The shortages that call for an eviction now, and when to look again.
    fn look(&self) -> (Vec<Shortage>, Duration) {
        let (readings, settings) = (measure::node(&self.host, &self.tree), &self.host.settings().reclaim);
        let mut pressure = lock(&self.pressure);
        let before = pressure.conditions().clone();
        let shortages = pressure.observe(Instant::now(), &readings, settings);
        for condition in pressure.conditions().difference(&before) {
            let short = shortages.iter().filter(|shortage| shortage.signal.condition() == *condition);
            let figures: String = short
                .map(|short| {
                    format!("; {} {} left, threshold {}", short.signal.resource(), short.available, short.threshold)
                })
                .collect();
            tracing::warn!("the node has {}{figures} (see --eviction-hard and --eviction-soft)", condition.name());
        }
        for condition in before.difference(pressure.conditions()) {
            tracing::info!("the node no longer has {}", condition.name());
        }
        (shortages, pressure::next_look(&readings, settings.housekeeping_interval))
    }

    /// Evicts for shortages of disk, or for all others: one pod at a time, and only while it is still needed.
    async fn relieve(&self, of_disk: bool, evictions: &mpsc::Sender<Eviction>) {
        let look = || {
            let (mut shortages, soon) = self.look();
            shortages.retain(|shortage| (shortage.signal.condition() == Condition::Disk) == of_disk);
            (shortages, if of_disk { self.host.settings().reclaim.housekeeping_interval } else { soon })
        };
        loop {
            let (mut shortages, pause) = look();
            if of_disk && !shortages.is_empty() {
                self.collect(Urgency::Pressure).await;
                shortages = look().0;
                let start = Instant::now();
                while !shortages.is_empty() && trash::is_being_emptied() && start.elapsed() < WAIT_FOR_TRASH {
                    sleep(Duration::from_millis(250)).await;
                    shortages = look().0;
                }
            }
            match self.choose(&shortages).await {
                Some(eviction) => self.evict(eviction, evictions).await,
                None => sleep(pause).await,
            }
        }
    }

    async fn choose(&self, shortages: &[Shortage]) -> Option<Eviction> {
        for shortage in shortages {
            let running = self.running();
            let measurements = Vec::from_iter(
                running.iter().map(|report| measure::pod(&self.host, &self.tree, report, shortage.signal)),
            );
            let consumers: Vec<_> = stream::iter(measurements).buffered(PODS_MEASURED_AT_ONCE).collect().await;
            if let Some(eviction) = victims::for_shortage(shortage, &consumers, &self.host.settings().reclaim) {
                self.host.events.metrics.count("kubelet_evictions", &[("eviction_signal", shortage.signal.name())]);
                return Some(eviction);
            }
        }
        None
    }

    async fn evict(&self, eviction: Eviction, evictions: &mpsc::Sender<Eviction>) {
        let (uid, patience) = (eviction.uid.clone(), eviction.grace + CLEAN_UP);
        let mut reports = self.host.reports.subscribe();
        _ = evictions.send(eviction).await;
        let holds_resources = |report: &Arc<Report>| report.uid == uid && report.stage < Stage::Reclaimed;
        let reclaimed = async {
            while self.host.reports.all().iter().any(holds_resources) {
                while reports.next().await.uid != uid {}
            }
        };
        _ = tokio::time::timeout(patience, reclaimed).await;
    }

    async fn enforce_own_limits(&self, evictions: &mpsc::Sender<Eviction>) {
        loop {
            sleep(self.host.settings().reclaim.volume_stats_agg_period).await;
            let (running, mut measurements) = (self.running(), Vec::new());
            self.host.disk_use.retain(|pod| running.iter().any(|report| measure::key(report) == *pod));
            for report in &running {
                let layers = requests::declared_limit(&report.pod, requests::EPHEMERAL_STORAGE).is_some();
                if layers || victims::disk_volumes(&report.pod).any(|(_, limit)| limit.is_some()) {
                    let parts = measure::Parts { files: true, layers, inodes: false };
                    measurements.push(measure::disk(&self.host, report, parts));
                }
            }
            let mut consumers = stream::iter(measurements).buffer_unordered(PODS_MEASURED_AT_ONCE);
            while let Some(consumer) = consumers.next().await {
                if let Some(eviction) = victims::for_own_limit(&consumer) {
                    _ = evictions.send(eviction).await;
                }
            }
        }
    }

    async fn collect(&self, urgency: Urgency) {
        // Containers first, since a dead one holds on to its image.
        if let Err(error) = collect::containers(&self.host, urgency).await {
            tracing::warn!("cannot collect dead containers: {error}");
        }
        if let Err(error) = collect::images(&self.host, &self.images, urgency).await {
            tracing::warn!("cannot collect unused images: {error}");
        }
    }

    fn running(&self) -> Vec<Arc<Report>> {
        self.host.reports.all().into_iter().filter(|report| report.stage == Stage::Running).collect()
    }
}

#[cfg(test)]
mod tests {
    pub(super) fn settings(flags: &[(&str, &str)]) -> super::Settings {
        let flags = flags.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        crate::Settings::from_flags(&flags).unwrap().reclaim
    }
}
