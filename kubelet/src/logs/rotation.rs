//! Keeping each running container's log within its size and number of files.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::StreamExt;
use jiff::Timestamp;
use mesolet_config::KubeletConfig;
use mesolet_daemon::{crash, unless_absent};
use mesolet_pod::PodUid;
use mesolet_runtime::Runtime;
use tokio::sync::watch;

use crate::Node;
use crate::labels::{self, ContainerLabels};
use crate::report::{ContainerLog, ReportStore};
use crate::sync::WatchExt;

const AT_ONCE: usize = 4;
/// For one interval after a rotation, logs are checked this many times as often.
const HASTE: u32 = 10;
/// The most that is kept of one log, beyond its number of files, for a follower that has fallen behind.
const KEPT_FOR_FOLLOWER: u64 = 256 << 20;

/// Rotates the logs of running containers until it is dropped.
pub(crate) async fn rotate(
    node: &Node,
    runtime: &dyn Runtime,
    settings: &watch::Receiver<Arc<KubeletConfig>>,
    reports: &ReportStore,
) {
    // The logs that may have too many files.
    let (mut quick_checks, mut untrimmed) = (0, BTreeSet::new());
    loop {
        let interval = settings.current().logs.container_log_monitor_interval;
        tokio::time::sleep(if quick_checks > 0 { interval / HASTE } else { interval }).await;
        quick_checks = u32::saturating_sub(quick_checks, 1);
        let largest = settings.current().logs.container_log_max_size.0;
        let mut due = Vec::new();
        for report in reports.all() {
            // A log is missing if a kubelet died between renaming it and telling the runtime.
            let is_due =
                |log: &Path| fs::metadata(log).map_or_else(|_| !rotated(log).is_empty(), |log| log.len() >= largest);
            let logs = report.logs.iter().filter(|log| !log.ended && is_due(&log.path));
            due.extend(logs.map(|log| (report.uid.clone(), log.clone())));
        }
        untrimmed.extend(due.iter().map(|(_, log)| log.path.clone()));
        let rotations = due.into_iter().map(|(uid, log)| async move {
            let rotation = crash::scope(uid.as_str(), rotate_one(node, runtime, &uid, &log)).await;
            rotation.inspect_err(|error| tracing::warn!("cannot rotate {}: {error}", log.path.display())).is_ok()
        });
        let rotations = futures::stream::iter(Vec::from_iter(rotations));
        if rotations.buffer_unordered(AT_ONCE).collect::<Vec<_>>().await.contains(&true) {
            quick_checks = HASTE;
        }
        if !untrimmed.is_empty() {
            let kept = usize::from(settings.current().logs.container_log_max_files) - 1;
            let trim = move || untrimmed.into_iter().filter(|log: &PathBuf| !remove_oldest(log, kept)).collect();
            untrimmed = tokio::task::spawn_blocking(trim).await.unwrap_or_default();
        }
    }
}

async fn rotate_one(node: &Node, runtime: &dyn Runtime, uid: &PodUid, log: &ContainerLog) -> io::Result<()> {
    let listing = runtime.list(&labels::pod_selector(node, uid)).await.map_err(io::Error::other)?;
    let writes_it = |labels: ContainerLabels| {
        labels.attempt == log.attempt && labels.run.is_some_and(|run| run.container == log.container)
    };
    let mut running = listing.containers.iter().filter(|container| container.running);
    let Some(writer) = running.find(|container| ContainerLabels::parse(&container.labels).is_some_and(writes_it))
    else {
        return Ok(());
    };
    let aside = next_name(&log.path, Timestamp::now());
    unless_absent(fs::rename(&log.path, &aside))?;
    if let Err(error) = runtime.reopen_log(&writer.id).await {
        // A link never replaces the new file, which the runtime may have made after all.
        if fs::hard_link(&aside, &log.path).is_ok() {
            fs::remove_file(&aside)?;
        }
        return Err(io::Error::other(error));
    }
    Ok(())
}

/// Readers go by the order of names. After a rotation in the same second, or a clock set back, the name is the newest
/// one with a higher count.
fn next_name(log: &Path, now: Timestamp) -> PathBuf {
    let timed = log.with_added_extension(now.strftime("%Y%m%d-%H%M%S").to_string());
    let Some(newest) = rotated(log).pop().filter(|newest| *newest >= timed) else { return timed };
    let ending = newest.extension().unwrap_or_default().to_string_lossy();
    let (time, count) = ending.split_once('_').unwrap_or((&ending, "0"));
    log.with_added_extension(format!("{time}_{:06}", count.parse::<u64>().unwrap_or(0) + 1))
}

/// Returns false if files are left for a follower.
fn remove_oldest(log: &Path, kept: usize) -> bool {
    let old = rotated(log);
    let excess = &old[..old.len().saturating_sub(kept)];
    let size = |file: &PathBuf| fs::metadata(file).map_or(0, |file| file.len());
    let is_held = |file| File::open(file).is_ok_and(|file| matches!(file.try_lock(), Err(TryLockError::WouldBlock)));
    for (index, file) in excess.iter().enumerate() {
        if is_held(file) && excess[index..].iter().map(size).sum::<u64>() <= KEPT_FOR_FOLLOWER {
            return false;
        }
        if let Err(error) = unless_absent(fs::remove_file(file)) {
            tracing::warn!("cannot remove {}: {error}", file.display());
        }
    }
    true
}

/// The earlier files of a log, the oldest first.
pub(super) fn rotated(log: &Path) -> Vec<PathBuf> {
    let (Some(dir), Some(name)) = (log.parent(), log.file_name()) else { return Vec::new() };
    let entries = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut files: Vec<_> = entries.filter(|file| file.file_stem() == Some(name)).collect();
    files.sort();
    files
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_keep_their_order_within_one_second_and_when_the_clock_is_set_back() {
        let dir = tempfile::tempdir().unwrap();
        let log = dir.path().join("0.log");
        let names = [100, 100, 100, 50, 101].map(|second| {
            let name = next_name(&log, Timestamp::from_second(second).unwrap());
            File::create_new(&name).unwrap();
            name
        });
        assert_eq!(rotated(&log), names);
        assert!(names[4].ends_with("0.log.19700101-000141"));
    }

    #[tokio::test]
    async fn files_that_a_follower_has_yet_to_read_stay_until_they_are_too_large() {
        let dir = tempfile::tempdir().unwrap();
        let log = dir.path().join("0.log");
        let files = [1, 2, 3, 4].map(|number| log.with_added_extension(number.to_string()));
        files.iter().for_each(|file| fs::write(file, "2026-01-02T03:04:05Z stdout F line\n").unwrap());
        let mut follower = crate::logs::follow(log.clone(), Default::default());
        for _ in 0..2 {
            follower.next().await.unwrap().unwrap();
        }
        assert!(!remove_oldest(&log, 1));
        assert_eq!(rotated(&log), files[1..]);
        File::create(&files[2]).unwrap().set_len(KEPT_FOR_FOLLOWER).unwrap();
        assert!(remove_oldest(&log, 1));
        assert_eq!(rotated(&log), files[3..]);
    }
}
