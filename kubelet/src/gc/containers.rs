//! Removes dead containers, with their logs.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use mesolet_config::GcConfig;
use mesolet_pod::{PodExt, PodUid};
use mesolet_runtime::{ContainerId, Runtime};

use super::Trigger;
use crate::labels::{self, ContainerLabels};
use crate::pod_error::Reason;
use crate::{ContainerLog, Node, PodReport, Stage, logs};

/// One run of a container of a known pod.
#[derive(Clone, Debug)]
struct Run {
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

pub(super) async fn collect(
    node: &Node,
    runtime: &dyn Runtime,
    mut reports: Vec<Arc<PodReport>>,
    trigger: Trigger,
    config: &GcConfig,
) -> mesolet_runtime::Result<()> {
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
        Some(Run { id: listed.id, uid, name, attempt, age, running, evicted: is_evicted(report) })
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

fn is_evicted(report: &PodReport) -> bool {
    report.stage == Stage::Reclaimed && report.status.reason.as_deref() == Some(Reason::Evicted.as_str())
}

/// Applies the limit for each container, and then the limit for the node.
fn runs_to_remove<'a>(runs: &'a [Run], trigger: Trigger, config: &GcConfig) -> Vec<&'a Run> {
    let max = |limit: i64| if trigger == Trigger::Periodic { usize::try_from(limit).unwrap_or(usize::MAX) } else { 0 };
    let mut by_container = BTreeMap::<_, Vec<&Run>>::new();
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
            Run { id: ContainerId(id.to_owned()), uid, name, attempt, age, running: id == "a3", evicted: id == "e0" }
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
}
