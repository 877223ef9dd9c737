//! Measures the node's disks and process IDs, and how much disk each pod uses.
//!
//! - `pod_disk`: which files count towards a pod's usage.
//! - `background`: measures them without making a caller wait long.

mod background;
mod pod_disk;

use std::fs;
use std::path::Path;

use nix::sys::statvfs::statvfs;

pub(crate) use self::pod_disk::{DiskQuery, DiskStats, PodUsage, disk_volumes};

/// How much is left of one resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Availability {
    pub(crate) available: u64,
    pub(crate) capacity: u64,
}

/// The bytes and the inodes of the file system that holds `dir`.
pub(crate) fn file_system(dir: &Path) -> Option<(Availability, Availability)> {
    let stats = statvfs(dir).ok()?;
    let bytes = |blocks: u64| blocks.saturating_mul(stats.fragment_size());
    Some((
        Availability { available: bytes(stats.blocks_available()), capacity: bytes(stats.blocks()) },
        Availability { available: stats.files_free(), capacity: stats.files() },
    ))
}

pub(crate) fn process_ids() -> Option<Availability> {
    let limit = |name| fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?.trim().parse::<u64>().ok();
    let capacity = ["pid_max", "threads-max"].into_iter().filter_map(limit).min()?;
    let load = fs::read_to_string("/proc/loadavg").ok()?;
    let tasks: u64 = load.split_once('/')?.1.split(' ').next()?.parse().ok()?;
    Some(Availability { available: capacity.saturating_sub(tasks), capacity })
}
