//! Garbage collection of dead containers and unused images.
//!
//! The newest run of each container is kept, since it holds the restart count, unless its pod was evicted. A pod's
//! worker removes its old sandboxes, and everything else once the pod is removed.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use mesolet_config::{GcConfig, KubeletConfig};
use mesolet_pod::{PodExt, PodUid};
use mesolet_runtime::{ContainerId, Runtime};
use tokio::sync::watch;

use crate::images::{Images, UnusedImage};
use crate::labels::{self, ContainerLabels};
use crate::metrics::Metrics;
use crate::metrics::families::IMAGES_COLLECTED;
use crate::pod_error::Reason;
use crate::report::ReportStore;
use crate::stats::{self, Availability};
use crate::sync::WatchExt;
use crate::{ContainerLog, LocalNode, PodReport, Stage, logs};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Trigger {
    Periodic,
    /// A disk is nearly full, so everything that may be removed is.
    DiskPressure,
}

pub(crate) struct GarbageCollector {
    pub(crate) node: Arc<LocalNode>,
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) settings: watch::Receiver<Arc<KubeletConfig>>,
    pub(crate) reports: Arc<ReportStore>,
    pub(crate) images: Arc<Images>,
    pub(crate) metrics: Arc<Metrics>,
}

/// One run of a container of a known pod.
struct ListedRun {
    id: ContainerId,
    uid: PodUid,
    name: String,
    attempt: u32,
    age: Duration,
    /// Running, or about to start.
    running: bool,
    /// The pod was evicted and has stopped. Its containers must go, or the eviction frees no disk.
    evicted: bool,
}

impl GarbageCollector {
    /// Collects periodically until it is dropped.
    pub(crate) async fn run(&self) {
        loop {
            tokio::time::sleep(self.settings.current().sync_period()).await;
            self.collect(Trigger::Periodic).await;
        }
    }

    pub(crate) async fn collect(&self, trigger: Trigger) {
        let config = &self.settings.current().gc;
        // Containers first, since a dead one keeps its image in use.
        if let Err(error) = self.collect_containers(trigger, config).await {
            tracing::warn!("cannot collect dead containers: {error}");
        }
        if let Err(error) = self.collect_images(trigger, config).await {
            tracing::warn!("cannot collect unused images: {error}");
        }
    }

    async fn collect_containers(&self, trigger: Trigger, config: &GcConfig) -> mesolet_runtime::Result<()> {
        let (node, runtime, mut reports) = (&self.node, &self.runtime, self.reports.all());
        // A node with no dead container need not call the runtime.
        let has_dead = |report: &PodReport| report.logs.iter().any(|log| log.attempt > 0 || log.ended);
        reports.retain(|report| report.removal.is_none() && (has_dead(report) || is_evicted(report)));
        if reports.is_empty() {
            return Ok(());
        }
        let reports: BTreeMap<_, _> = reports.iter().map(|report| (&report.uid, report)).collect();
        let listed = runtime.list(&labels::node_selector(node)).await?.containers;
        let runs = listed.into_iter().filter_map(|listed| {
            let ContainerLabels { uid, attempt, run, .. } = ContainerLabels::parse(&listed.labels)?;
            let age = Timestamp::now().duration_since(listed.created).try_into().unwrap_or_default();
            let (report, name) = (reports.get(&uid)?, run?.container);
            // A container that is created but not yet started must not count as the latest dead one.
            let has_ended = |log: &ContainerLog| log.attempt > attempt || log.attempt == attempt && log.ended;
            let running = listed.running || !report.logs.iter().any(|log| log.container == name && has_ended(log));
            Some(ListedRun { id: listed.id, uid, name, attempt, age, running, evicted: is_evicted(report) })
        });
        let runs: Vec<_> = runs.collect();
        let mut result = Ok(());
        for run in runs_to_remove(&runs, trigger, config) {
            if let Err(error) = runtime.remove_container(&run.id).await {
                result = Err(error);
                continue;
            }
            _ = tokio::fs::remove_file(node.termination_log(&run.uid, &run.name, run.attempt)).await;
            // A container's last log stays: for an evicted pod, it may be all that explains the usage.
            let has_newer = runs.iter().any(|it| it.uid == run.uid && it.name == run.name && it.attempt > run.attempt);
            let log = logs::path(node, &reports[&run.uid].pod.full_name(), &run.uid, &run.name, run.attempt);
            if has_newer && let Err(error) = logs::remove(node, &log) {
                tracing::warn!("cannot remove {}: {error}", log.display());
            }
        }
        result
    }

    async fn collect_images(&self, trigger: Trigger, config: &GcConfig) -> mesolet_runtime::Result<()> {
        let disk = self.runtime.info().image_dir.as_deref().and_then(stats::file_system);
        let over_threshold = disk.map_or(0, |(bytes, _)| bytes_to_free(bytes, config));
        let mut to_free = if trigger == Trigger::DiskPressure { u64::MAX } else { over_threshold };
        for unused in self.images.unused().await? {
            if !should_remove(&unused, to_free, config) {
                continue;
            }
            let name = unused.image.tags.first().unwrap_or(&unused.image.id);
            match self.images.remove(&unused).await {
                Ok(()) => {
                    tracing::info!("removed the unused image {name}");
                    self.metrics.increment(&IMAGES_COLLECTED, &[("reason", if to_free > 0 { "space" } else { "age" })]);
                    to_free = to_free.saturating_sub(unused.image.size.0);
                }
                Err(mesolet_runtime::Error::Failed(cause)) => tracing::debug!("keeping the image {name}: {cause}"),
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

fn is_evicted(report: &PodReport) -> bool {
    report.stage == Stage::Released && report.status.reason.as_deref() == Some(Reason::Evicted.as_str())
}

/// Applies the limit for each container, and then the limit for the node.
fn runs_to_remove<'a>(runs: &'a [ListedRun], trigger: Trigger, config: &GcConfig) -> Vec<&'a ListedRun> {
    let max = |limit: i64| if trigger == Trigger::Periodic { usize::try_from(limit).unwrap_or(usize::MAX) } else { 0 };
    let mut by_container = BTreeMap::<_, Vec<&ListedRun>>::new();
    for run in runs {
        by_container.entry((&run.uid, &run.name)).or_default().push(run);
    }
    let (mut to_remove, mut candidates, mut dead) = (Vec::new(), Vec::new(), 0_usize);
    for mut runs in by_container.into_values() {
        runs.sort_by_key(|run| (Reverse(run.attempt), run.age));
        let newest = &runs[0].id;
        for (rank, run) in runs.iter().copied().filter(|run| !run.running).enumerate() {
            let removable = run.id != *newest && run.age >= config.minimum_container_ttl_duration;
            if run.evicted || removable && rank >= max(config.maximum_dead_containers_per_container) {
                to_remove.push(run);
            } else {
                dead += 1;
                candidates.extend(removable.then_some(run));
            }
        }
    }
    candidates.sort_by_key(|run| Reverse(run.age));
    to_remove.extend(candidates.into_iter().take(dead.saturating_sub(max(config.maximum_dead_containers))));
    to_remove
}

/// Zero below the high threshold. From there on, enough to get down to the low threshold.
fn bytes_to_free(disk: Availability, config: &GcConfig) -> u64 {
    let share = |percent: u8| (u128::from(disk.capacity) * u128::from(percent) / 100) as u64;
    let (used, high) = (disk.capacity.saturating_sub(disk.available), config.image_gc_high_threshold);
    if high < 100 && used >= share(high) { used - share(config.image_gc_low_threshold.min(high)) } else { 0 }
}

fn should_remove(image: &UnusedImage, to_free: u64, config: &GcConfig) -> bool {
    let expired = !config.image_maximum_gc_age.is_zero() && image.idle >= config.image_maximum_gc_age;
    image.idle >= config.minimum_image_ttl_duration && (expired || to_free > 0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::settings;

    const EACH: &str = "maximum-dead-containers-per-container";
    const TOTAL: &str = "maximum-dead-containers";

    /// `a` runs after three exits; `b` has exited twice; `e` was evicted. Each later run is a minute younger.
    fn removed(trigger: Trigger, flags: &[(&str, &str)]) -> String {
        let runs = ["a0", "a1", "a2", "a3", "b0", "b1", "e0"].map(|id| {
            let (name, attempt): (_, u32) = (id[..1].to_owned(), id[1..].parse().unwrap());
            let age = Duration::from_secs(60 * u64::from(4 - attempt));
            let uid = PodUid::new(&name).unwrap();
            ListedRun {
                id: ContainerId(id.to_owned()),
                uid,
                name,
                attempt,
                age,
                running: id == "a3",
                evicted: id == "e0",
            }
        });
        let mut ids: Vec<_> =
            runs_to_remove(&runs, trigger, &settings(flags)).iter().map(|run| &run.id.0[..]).collect();
        ids.sort();
        ids.join(" ")
    }

    #[test]
    fn the_oldest_dead_runs_are_removed_and_the_newest_run_stays_unless_evicted() {
        assert_eq!(removed(Trigger::Periodic, &[]), "a0 a1 b0 e0");
        assert_eq!(removed(Trigger::Periodic, &[(EACH, "2")]), "a0 e0");
        assert_eq!(removed(Trigger::Periodic, &[(EACH, "0")]), "a0 a1 a2 b0 e0");
        assert_eq!(removed(Trigger::Periodic, &[(EACH, "-1")]), "e0");
    }

    #[test]
    fn the_limit_for_the_node_removes_the_oldest_runs_of_any_container() {
        assert_eq!(removed(Trigger::Periodic, &[(EACH, "-1"), (TOTAL, "3")]), "a0 b0 e0");
    }

    #[test]
    fn a_run_younger_than_the_minimum_age_stays() {
        assert_eq!(removed(Trigger::Periodic, &[(TOTAL, "0"), ("minimum-container-ttl-duration", "200s")]), "a0 b0 e0");
    }

    #[test]
    fn disk_pressure_overrides_the_limits() {
        assert_eq!(removed(Trigger::DiskPressure, &[(EACH, "-1")]), "a0 a1 a2 b0 e0");
    }

    #[test]
    fn images_are_removed_from_the_high_threshold_down_to_the_low_one() {
        let to_free = |available, flags| bytes_to_free(Availability { available, capacity: 1000 }, &settings(flags));
        assert_eq!([to_free(151, &[]), to_free(150, &[]), to_free(0, &[])], [0, 50, 200]);
        assert_eq!(to_free(0, &[("image-gc-high-threshold", "100")]), 0);
        assert_eq!(to_free(400, &[("image-gc-high-threshold", "50")]), 100);
    }

    #[test]
    fn a_recently_used_image_stays_and_an_expired_one_is_removed_even_with_free_disk() {
        let config = settings(&[("image-maximum-gc-age", "1h")]);
        let is_removed = |(seconds, to_free)| {
            should_remove(
                &UnusedImage { image: Default::default(), idle: Duration::from_secs(seconds) },
                to_free,
                &config,
            )
        };
        assert_eq!([(119, 1), (120, 1), (120, 0), (3600, 0)].map(is_removed), [false, true, false, true]);
    }
}
