//! Keeps each running container's log within its size and number of files.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::StreamExt;
use jiff::Timestamp;
use mesolet_config::KubeletConfig;
use mesolet_daemon::{crash, ignore_not_found};
use mesolet_pod::PodUid;
use mesolet_runtime::Runtime;
use tokio::sync::watch;

use crate::LocalNode;
use crate::labels::{self, ContainerLabels};
use crate::report::{ContainerLog, ReportStore};
use crate::sync::WatchExt;

const MAX_CONCURRENT_ROTATIONS: usize = 4;
/// For one interval after a rotation, logs are checked this many times as often.
const QUICK_CHECKS_PER_INTERVAL: u32 = 10;
/// How many bytes of excess files are kept for a follower that has fallen behind.
const MAX_KEPT_FOR_FOLLOWER: u64 = 256 << 20;

/// Rotates the logs of running containers until it is dropped.
pub(crate) async fn rotate(
    node: &LocalNode,
    runtime: &dyn Runtime,
    settings: &watch::Receiver<Arc<KubeletConfig>>,
    reports: &ReportStore,
) {
    // `untrimmed` holds the logs that may have too many files.
    let (mut quick_checks, mut untrimmed) = (0, BTreeSet::new());
    loop {
        let interval = settings.current().logs.container_log_monitor_interval;
        tokio::time::sleep(if quick_checks > 0 { interval / QUICK_CHECKS_PER_INTERVAL } else { interval }).await;
        quick_checks = u32::saturating_sub(quick_checks, 1);
        let max_size = settings.current().logs.container_log_max_size.0;
        let mut due = Vec::new();
        for report in reports.all() {
            // A log is missing if a kubelet died after renaming it and before asking the runtime to reopen it.
            let is_due =
                |log: &Path| fs::metadata(log).map_or_else(|_| !rotated(log).is_empty(), |log| log.len() >= max_size);
            let logs = report.logs.iter().filter(|log| !log.ended && is_due(&log.path));
            due.extend(logs.map(|log| (report.uid.clone(), log.clone())));
        }
        untrimmed.extend(due.iter().map(|(_, log)| log.path.clone()));
        let rotations = due.into_iter().map(|(uid, log)| async move {
            let rotation = crash::scope(uid.as_str(), rotate_one(node, runtime, &uid, &log)).await;
            rotation.inspect_err(|error| tracing::warn!("cannot rotate {}: {error}", log.path.display())).is_ok()
        });
        let rotations = futures::stream::iter(Vec::from_iter(rotations));
        if rotations.buffer_unordered(MAX_CONCURRENT_ROTATIONS).collect::<Vec<_>>().await.contains(&true) {
            quick_checks = QUICK_CHECKS_PER_INTERVAL;
        }
        if !untrimmed.is_empty() {
            let kept = usize::from(settings.current().logs.container_log_max_files) - 1;
            let trim = move || untrimmed.into_iter().filter(|log: &PathBuf| !remove_oldest(log, kept)).collect();
            untrimmed = tokio::task::spawn_blocking(trim).await.unwrap_or_default();
        }
    }
}

async fn rotate_one(node: &LocalNode, runtime: &dyn Runtime, uid: &PodUid, log: &ContainerLog) -> io::Result<()> {
    let listing = runtime.list(&labels::pod_selector(node, uid)).await.map_err(io::Error::other)?;
    let is_writer = |labels: ContainerLabels| {
        labels.attempt == log.attempt && labels.run.is_some_and(|run| run.container == log.container)
    };
    let writes_log = |labels| ContainerLabels::parse(labels).is_some_and(is_writer);
    let Some(writer) = listing.containers.iter().find(|it| it.running && writes_log(&it.labels)) else { return Ok(()) };
    let rotated_path = next_name(&log.path, Timestamp::now());
    ignore_not_found(fs::rename(&log.path, &rotated_path))?;
    if let Err(error) = runtime.reopen_log(&writer.id).await {
        // Restore the name with a hard link: unlike a rename, it cannot replace a new file that the runtime did create.
        if fs::hard_link(&rotated_path, &log.path).is_ok() {
            fs::remove_file(&rotated_path)?;
        }
        return Err(io::Error::other(error));
    }
    Ok(())
}

/// The name for the next rotated file, which must sort last because readers order files by name. After a rotation in
/// the same second, or if the clock was set back, it is the newest name with a higher counter.
fn next_name(log: &Path, now: Timestamp) -> PathBuf {
    let timestamped = log.with_added_extension(now.strftime("%Y%m%d-%H%M%S").to_string());
    let Some(newest) = rotated(log).pop().filter(|newest| *newest >= timestamped) else { return timestamped };
    let suffix = newest.extension().unwrap_or_default().to_string_lossy();
    let (time, count) = suffix.split_once('_').unwrap_or((&suffix, "0"));
    log.with_added_extension(format!("{time}_{:06}", count.parse::<u64>().unwrap_or(0) + 1))
}

/// Removes all but `kept` rotated files. Returns false if more had to be kept for a follower.
fn remove_oldest(log: &Path, kept: usize) -> bool {
    let old = rotated(log);
    let excess = &old[..old.len().saturating_sub(kept)];
    let size = |file: &PathBuf| fs::metadata(file).map_or(0, |file| file.len());
    let is_locked = |file| File::open(file).is_ok_and(|file| matches!(file.try_lock(), Err(TryLockError::WouldBlock)));
    for (index, file) in excess.iter().enumerate() {
        if is_locked(file) && excess[index..].iter().map(size).sum::<u64>() <= MAX_KEPT_FOR_FOLLOWER {
            return false;
        }
        if let Err(error) = ignore_not_found(fs::remove_file(file)) {
            tracing::warn!("cannot remove {}: {error}", file.display());
        }
    }
    true
}

/// The rotated files of a log, oldest first, and then the log itself.
pub(super) fn all_files(log: &Path) -> impl DoubleEndedIterator<Item = PathBuf> {
    rotated(log).into_iter().chain([log.to_owned()])
}

/// The rotated files of a log, oldest first.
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
        File::create(&files[2]).unwrap().set_len(MAX_KEPT_FOR_FOLLOWER).unwrap();
        assert!(remove_oldest(&log, 1));
        assert_eq!(rotated(&log), files[3..]);
    }
}
