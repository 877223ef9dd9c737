//! Keeping each running container's log within its size and number of files.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::StreamExt;
use mesolet_daemon::unless_absent;
use mesolet_pod::PodUid;

use crate::host::Host;
use crate::labels::{self, Mark};
use crate::report::ContainerLog;

const AT_ONCE: usize = 4;

/// Rotates the logs of running containers until it is dropped.
pub(crate) async fn rotate(host: Arc<Host>) {
    loop {
        tokio::time::sleep(host.settings().logs.container_log_monitor_interval).await;
        let largest = host.settings().logs.container_log_max_size.0;
        let mut due = Vec::new();
        for report in host.reports.all() {
            // A log is missing if a kubelet died between renaming it and telling the runtime.
            let is_due =
                |log: &Path| fs::metadata(log).map_or_else(|_| !rotated(log).is_empty(), |log| log.len() >= largest);
            let logs = report.logs.iter().filter(|log| !log.ended && is_due(&log.path));
            due.extend(logs.map(|log| (report.uid.clone(), log.clone())));
        }
        let host = &host;
        futures::stream::iter(due)
            .for_each_concurrent(AT_ONCE, |(uid, log)| async move {
                if let Err(error) = rotate_one(host, &uid, &log).await {
                    tracing::warn!("cannot rotate {}: {error}", log.path.display());
                }
            })
            .await;
    }
}

async fn rotate_one(host: &Host, uid: &PodUid, log: &ContainerLog) -> io::Result<()> {
    let listing = host.runtime.list(&labels::pod_selector(&host.node, uid)).await.map_err(io::Error::other)?;
    let writes_it = |mark: Mark| mark.attempt == log.attempt && mark.container.is_some_and(|c| c.name == log.container);
    let mut running = listing.containers.iter().filter(|container| container.running);
    let Some(writer) = running.find(|container| Mark::read(&container.labels).is_some_and(writes_it)) else {
        return Ok(());
    };
    let mut aside = log.path.clone().into_os_string();
    aside.push(jiff::Timestamp::now().strftime(".%Y%m%d-%H%M%S").to_string());
    let aside = PathBuf::from(aside);
    // Readers go by the order of names, which a second rotation in one second, or a clock set back, would break.
    if rotated(&log.path).last().is_some_and(|newest| *newest >= aside) {
        return Ok(());
    }
    unless_absent(fs::rename(&log.path, &aside))?;
    if let Err(error) = host.runtime.reopen_log(&writer.id).await {
        // A link never replaces the new file, which the runtime may have made after all.
        if fs::hard_link(&aside, &log.path).is_ok() {
            fs::remove_file(&aside)?;
        }
        return Err(io::Error::other(error));
    }
    let old = rotated(&log.path);
    let excess = old.len().saturating_sub(usize::from(host.settings().logs.container_log_max_files) - 1);
    old[..excess].iter().try_for_each(|file| unless_absent(fs::remove_file(file)).map(drop))
}

/// The earlier files of a log, the oldest first.
pub(super) fn rotated(log: &Path) -> Vec<PathBuf> {
    let (Some(dir), Some(name)) = (log.parent(), log.file_name()) else { return Vec::new() };
    let entries = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut files: Vec<_> = entries.filter(|file| file.file_stem() == Some(name)).collect();
    files.sort();
    files
}
