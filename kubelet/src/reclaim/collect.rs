//! Removing dead containers and unused images.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use mesolet_config::GcConfig;
use mesolet_pod::{PodExt, PodUid};
use mesolet_runtime::ContainerId;

use super::measure;
use super::pressure::Reading;
use crate::host::Host;
use crate::images::{Images, Unused};
use crate::labels::{self, Mark};
use crate::{ContainerLog, Report, Stage, logs};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Urgency {
    Routine,
    /// A disk is short: all that can go, goes.
    Pressure,
}

/// One run of a container of a known pod.
#[derive(Clone, Debug)]
struct Run {
    id: ContainerId,
    uid: PodUid,
    name: String,
    attempt: u32,
    age: Duration,
    /// Or about to be.
    running: bool,
    /// Its pod was evicted and is over, so its files must go, or the eviction freed nothing.
    evicted: bool,
}

fn doomed_runs<'a>(runs: &'a [Run], urgency: Urgency, settings: &GcConfig) -> Vec<&'a Run> {
    let most = |limit: i64| if urgency == Urgency::Pressure { 0 } else { usize::try_from(limit).unwrap_or(usize::MAX) };
    let mut by_container = BTreeMap::<_, Vec<&Run>>::new();
    runs.iter().for_each(|run| by_container.entry((&run.uid, &run.name)).or_default().push(run));
    let (mut doomed, mut spare, mut dead) = (Vec::new(), Vec::new(), 0_usize);
    for mut runs in by_container.into_values() {
        runs.sort_by_key(|run| (Reverse(run.attempt), run.age));
        let newest = &runs[0].id;
        for (rank, run) in runs.iter().copied().filter(|run| !run.running).enumerate() {
            let removable = run.id != *newest && run.age >= settings.minimum_container_ttl_duration;
            if run.evicted || removable && rank >= most(settings.maximum_dead_containers_per_container) {
                doomed.push(run);
            } else {
                dead += 1;
                spare.extend(removable.then_some(run));
            }
        }
    }
    spare.sort_by_key(|run| Reverse(run.age));
    doomed.extend(spare.into_iter().take(dead.saturating_sub(most(settings.maximum_dead_containers))));
    doomed
}

pub(super) async fn containers(host: &Host, urgency: Urgency) -> mesolet_runtime::Result<()> {
    let evicted =
        |report: &Report| report.stage == Stage::Reclaimed && report.status.reason.as_deref() == Some("Evicted");
    let mut reports = host.reports.all();
    // Spares a healthy node the call to the runtime.
    let has_dead = |report: &Report| report.logs.iter().any(|log| log.attempt > 0 || log.ended);
    reports.retain(|report| report.removal.is_none() && (has_dead(report) || evicted(report)));
    if reports.is_empty() {
        return Ok(());
    }
    let reports: BTreeMap<_, _> = reports.iter().map(|report| (&report.uid, report)).collect();
    let listed = host.runtime.list(&labels::node_selector(&host.node)).await?.containers;
    let runs = listed.into_iter().filter_map(|listed| {
        let Mark { uid, attempt, container, .. } = Mark::read(&listed.labels)?;
        let age = Timestamp::now().duration_since(listed.created).try_into().unwrap_or_default();
        let (report, name) = (reports.get(&uid)?, container?.name);
        // A run that is only just being started must not take the place of the last dead one.
        let is_over = |log: &ContainerLog| log.attempt > attempt || log.attempt == attempt && log.ended;
        let running = listed.running || !report.logs.iter().any(|log| log.container == name && is_over(log));
        Some(Run { id: listed.id, uid, name, attempt, age, running, evicted: evicted(report) })
    });
    let runs: Vec<_> = runs.collect();
    let mut result = Ok(());
    for run in doomed_runs(&runs, urgency, &host.settings().gc) {
        if let Err(error) = host.runtime.remove_container(&run.id).await {
            result = Err(error);
            continue;
        }
        _ = tokio::fs::remove_file(host.node.termination_log(&run.uid, &run.name, run.attempt)).await;
        // The last log of an evicted pod may be all that tells why it grew.
        let is_last =
            !runs.iter().any(|other| (&other.uid, &other.name) == (&run.uid, &run.name) && other.attempt > run.attempt);
        let pod = reports[&run.uid].pod.full_name();
        let log = logs::path(&host.node, &pod, &run.uid, &run.name, run.attempt);
        if !is_last && let Err(error) = logs::remove(&host.node, &log) {
            tracing::warn!("cannot remove {}: {error}", log.display());
        }
    }
    result
}

/// Nothing below the high threshold; from there, enough to come down to the low one.
fn bytes_to_free(disk: Reading, settings: &GcConfig) -> u64 {
    let share = |percent: u8| (u128::from(disk.capacity) * u128::from(percent) / 100) as u64;
    let (used, high) = (disk.capacity.saturating_sub(disk.available), settings.image_gc_high_threshold);
    if high < 100 && used >= share(high) { used - share(settings.image_gc_low_threshold.min(high)) } else { 0 }
}

fn is_doomed(image: &Unused, to_free: u64, settings: &GcConfig) -> bool {
    let expired = !settings.image_maximum_gc_age.is_zero() && image.idle >= settings.image_maximum_gc_age;
    image.idle >= settings.minimum_image_ttl_duration && (expired || to_free > 0)
}

pub(super) async fn images(host: &Host, images: &Images, urgency: Urgency) -> mesolet_runtime::Result<()> {
    let settings = &host.settings().gc;
    let disk = host.runtime.info().image_dir.as_deref().and_then(measure::file_system);
    let mut to_free = match urgency {
        Urgency::Pressure => u64::MAX,
        Urgency::Routine => disk.map_or(0, |(bytes, _)| bytes_to_free(bytes, settings)),
    };
    for unused in images.unused().await? {
        if !is_doomed(&unused, to_free, settings) {
            continue;
        }
        let name = unused.image.tags.first().unwrap_or(&unused.image.id);
        match images.remove(&unused).await {
            Ok(()) => {
                tracing::info!("removed the unused image {name}");
                to_free = to_free.saturating_sub(unused.image.size.0);
            }
            Err(mesolet_runtime::Error::Failed(cause)) => tracing::debug!("keeping the image {name}: {cause}"),
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::reclaim::tests::settings;

    /// `a` runs after three deaths; `b` has died twice; `e` was evicted. Each later run is a minute younger.
    fn doomed(urgency: Urgency, flags: &[(&str, &str)]) -> String {
        let runs = ["a0", "a1", "a2", "a3", "b0", "b1", "e0"].map(|id| {
            let (name, attempt): (_, u32) = (id[..1].to_owned(), id[1..].parse().unwrap());
            let age = Duration::from_secs(60 * u64::from(4 - attempt));
            let uid = PodUid::new(&name).unwrap();
            Run { id: ContainerId(id.to_owned()), uid, name, attempt, age, running: id == "a3", evicted: id == "e0" }
        });
        let mut ids: Vec<_> = doomed_runs(&runs, urgency, &settings(flags)).iter().map(|run| &run.id.0[..]).collect();
        ids.sort();
        ids.join(" ")
    }

    #[test]
    fn the_oldest_dead_runs_go_and_the_newest_run_stays_unless_evicted() {
        let (each, total) = ("maximum-dead-containers-per-container", "maximum-dead-containers");
        assert_eq!(doomed(Urgency::Routine, &[]), "a0 a1 b0 e0");
        assert_eq!(doomed(Urgency::Routine, &[(each, "2")]), "a0 e0");
        assert_eq!(doomed(Urgency::Routine, &[(each, "0")]), "a0 a1 a2 b0 e0");
        assert_eq!(doomed(Urgency::Routine, &[(each, "-1")]), "e0");
        assert_eq!(doomed(Urgency::Routine, &[(each, "-1"), (total, "3")]), "a0 b0 e0");
        assert_eq!(doomed(Urgency::Routine, &[(total, "0"), ("minimum-container-ttl-duration", "200s")]), "a0 b0 e0");
        assert_eq!(doomed(Urgency::Pressure, &[(each, "-1")]), "a0 a1 a2 b0 e0");
    }

    #[test]
    fn images_go_from_the_high_threshold_down_to_the_low_one() {
        let to_free = |available, flags| bytes_to_free(Reading { available, capacity: 1000 }, &settings(flags));
        assert_eq!([to_free(151, &[]), to_free(150, &[]), to_free(0, &[])], [0, 50, 200]);
        assert_eq!(to_free(0, &[("image-gc-high-threshold", "100")]), 0);
        assert_eq!(to_free(400, &[("image-gc-high-threshold", "50")]), 100);
    }

    #[test]
    fn an_image_is_safe_while_young_and_goes_when_too_old_even_with_room() {
        let settings = settings(&[("image-maximum-gc-age", "1h")]);
        let goes = |(seconds, to_free)| {
            is_doomed(&Unused { image: Default::default(), idle: Duration::from_secs(seconds) }, to_free, &settings)
        };
        assert_eq!([(119, 1), (120, 1), (120, 0), (3600, 0)].map(goes), [false, true, false, true]);
    }
}
