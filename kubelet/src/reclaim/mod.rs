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
use mesolet_config::Choice;
use mesolet_pod::{PodUid, requests};
use tokio::sync::mpsc;
use tokio::time::sleep;

use self::collect::Urgency;
pub(crate) use self::disk_use::DiskUse;
use self::pressure::{Pressure, Shortage};
use self::thresholds::Condition;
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
        let (readings, settings) = (measure::node(&self.host, &self.tree), &self.host.settings().eviction);
        let mut pressure = lock(&self.pressure);
        let before = pressure.conditions().clone();
        let shortages = pressure.observe(Instant::now(), &readings, settings);
        for condition in pressure.conditions().difference(&before) {
            let short = shortages.iter().filter(|shortage| thresholds::condition(shortage.signal) == *condition);
            let figures: String = short
                .map(|short| {
                    format!(
                        "; {} {} left, threshold {}",
                        thresholds::resource(short.signal),
                        short.available,
                        short.threshold
                    )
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
            shortages.retain(|shortage| (thresholds::condition(shortage.signal) == Condition::Disk) == of_disk);
            (shortages, if of_disk { self.host.settings().eviction.housekeeping_interval } else { soon })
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
            if let Some(eviction) = victims::for_shortage(shortage, &consumers, &self.host.settings().eviction) {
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
            sleep(self.host.settings().eviction.volume_stats_agg_period).await;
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
    pub(super) fn settings<T: mesolet_config::Settings>(flags: &[(&str, &str)]) -> T {
        mesolet_config::Settings::with_flags(flags)
    }
}
