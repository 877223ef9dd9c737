//! What the node has left, and what each pod uses.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use mesolet_runtime::ContainerId;
use nix::sys::statvfs::statvfs;

use super::pressure::{Reading, Readings};
use super::thresholds::Signal;
use super::victims::{Consumer, disk_volumes};
use crate::cgroups::{PodTree, Usage};
use crate::host::Host;
use crate::machine::HostMemory;
use crate::{Report, logs};

/// A signal that cannot be read is left out: a file system that does not count inodes, say.
pub(super) fn node(host: &Host, tree: &PodTree) -> Readings {
    let memory =
        HostMemory::read().ok().map(|memory| Reading { available: memory.available.0, capacity: memory.total.0 });
    let ceiling = host.settings().cgroups.ceiling(&host.machine()).zip(tree.whole().working_set());
    let pods = ceiling.map(|(most, used)| Reading { available: most.0.saturating_sub(used.0), capacity: most.0 });
    let (node_fs, node_inodes) = file_system(host.node.root_dir()).unzip();
    let (image_fs, image_inodes) = host.runtime.info().image_dir.as_deref().and_then(file_system).unzip();
    let all = [
        (Signal::Memory, memory),
        (Signal::PodsMemory, pods),
        (Signal::NodeFs, node_fs),
        (Signal::NodeInodes, node_inodes),
        (Signal::ImageFs, image_fs),
        (Signal::ImageInodes, image_inodes),
        (Signal::Pids, process_ids()),
    ];
    all.into_iter()
        .filter_map(|(signal, reading)| Some((signal, reading.filter(|reading| reading.capacity > 0)?)))
        .collect()
}

/// Bytes, and inodes.
pub(crate) fn file_system(dir: &Path) -> Option<(Reading, Reading)> {
    let found = statvfs(dir).ok()?;
    let bytes = |blocks: u64| blocks.saturating_mul(found.fragment_size());
    Some((
        Reading { available: bytes(found.blocks_available()), capacity: bytes(found.blocks()) },
        Reading { available: found.files_free(), capacity: found.files() },
    ))
}

pub(crate) fn process_ids() -> Option<Reading> {
    let limit = |name| fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?.trim().parse::<u64>().ok();
    let capacity = ["pid_max", "threads-max"].into_iter().filter_map(limit).min()?;
    let load = fs::read_to_string("/proc/loadavg").ok()?;
    let tasks: u64 = load.split_once('/')?.1.split(' ').next()?.parse().ok()?;
    Some(Reading { available: capacity.saturating_sub(tasks), capacity })
}

/// What the pod uses of the resource behind `signal`.
pub(super) async fn pod(host: &Host, tree: &PodTree, report: &Report, signal: Signal) -> Consumer {
    let device = |dir: &Path| fs::metadata(dir).ok().map(|dir| dir.dev());
    let one_disk = || host.runtime.info().image_dir.as_deref().and_then(device) == device(host.node.root_dir());
    let count: fn(Usage) -> u64 = match signal {
        Signal::Memory | Signal::PodsMemory => |usage| usage.working_set.0,
        Signal::Pids => |usage| usage.processes,
        Signal::NodeFs => return disk(host, report, Parts { files: true, layers: one_disk(), inodes: false }).await,
        Signal::ImageFs => return disk(host, report, Parts { files: one_disk(), layers: true, inodes: false }).await,
        // No runtime counts the inodes of a layer for us.
        Signal::NodeInodes => return disk(host, report, Parts { files: true, layers: false, inodes: true }).await,
        Signal::ImageInodes => {
            return disk(host, report, Parts { files: one_disk(), layers: false, inodes: true }).await;
        }
    };
    let (uid, pod) = (report.uid.clone(), report.pod.clone());
    let cgroup = tree.pod(&uid, &pod);
    let used = |(name, id): (String, ContainerId)| Some((name, count(cgroup.container(&id.0)?.usage()?)));
    let containers = containers(report).into_iter().filter_map(used).collect();
    Consumer { total: cgroup.usage().map_or(0, count), containers, volumes: BTreeMap::new(), uid, pod }
}

/// What to count of a pod's use of disks.
#[derive(Clone, Copy)]
pub(crate) struct Parts {
    /// Volumes and logs.
    pub(crate) files: bool,
    /// What containers wrote to their own root file systems.
    pub(crate) layers: bool,
    /// Rather than bytes.
    pub(crate) inodes: bool,
}

pub(crate) async fn disk(host: &Host, report: &Report, parts: Parts) -> Consumer {
    let (mut volumes, mut used) = (BTreeMap::new(), BTreeMap::<String, u64>::new());
    if parts.files {
        let dir = host.node.pod_dir(&report.uid).join("volumes/kubernetes.io~empty-dir");
        for (name, _) in disk_volumes(&report.pod) {
            let dir = dir.join(name);
            let (bytes, inodes) = tokio::task::spawn_blocking(|| tree_size(dir)).await.unwrap_or_default();
            volumes.insert(name.to_owned(), if parts.inodes { inodes } else { bytes });
        }
        // Each container's latest run comes last, and is the one that counts.
        let logs = report.logs.iter().filter(|_| !parts.inodes);
        used.extend(logs.map(|log| (log.container.clone(), logs::size(&log.path).0)));
    }
    if parts.layers {
        for (name, id) in containers(report) {
            match host.runtime.writable_layer(&id).await {
                Ok(size) => *used.entry(name).or_default() += size.0,
                Err(error) => tracing::warn!("cannot measure the files of container {id}: {error}"),
            }
        }
    }
    let total = volumes.values().chain(used.values()).sum();
    Consumer { uid: report.uid.clone(), pod: report.pod.clone(), total, containers: used, volumes }
}

fn containers(report: &Report) -> Vec<(String, ContainerId)> {
    let statuses = report.container_statuses();
    let ids = statuses.filter_map(|status| Some((&status.name, status.container_id.as_deref()?.split_once("://")?.1)));
    ids.map(|(name, id)| (name.clone(), ContainerId(id.to_owned()))).collect()
}

/// The bytes on disk and the inodes below `root`. It follows no link and enters no mount.
fn tree_size(root: PathBuf) -> (u64, u64) {
    let Ok(device) = fs::symlink_metadata(&root).map(|root| root.dev()) else { return (0, 0) };
    let (mut bytes, mut inodes, mut linked) = (0, 0, BTreeSet::new());
    let mut unread = vec![root];
    while let Some(dir) = unread.pop() {
        for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
            let Some(file) = entry.metadata().ok().filter(|file| file.dev() == device) else { continue };
            if file.is_dir() {
                unread.push(entry.path());
            } else if file.nlink() > 1 && !linked.insert(file.ino()) {
                continue;
            }
            (bytes, inodes) = (bytes + file.blocks() * 512, inodes + 1);
        }
    }
    (bytes, inodes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tree_counts_each_file_once_and_nothing_behind_a_link_or_in_a_hole() {
        let dir = tempfile::tempdir().unwrap();
        let (volume, outside) = (dir.path().join("volume"), dir.path().join("outside"));
        fs::create_dir_all(volume.join("deep")).unwrap();
        fs::create_dir(&outside).unwrap();
        let data: Vec<u8> = (0..1 << 20).map(|n: u32| (n.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
        fs::write(volume.join("deep/file"), &data).unwrap();
        fs::write(outside.join("file"), &data).unwrap();
        fs::hard_link(volume.join("deep/file"), volume.join("again")).unwrap();
        std::os::unix::fs::symlink(&outside, volume.join("link")).unwrap();
        fs::File::create(volume.join("sparse")).unwrap().set_len(1 << 30).unwrap();
        let (bytes, inodes) = tree_size(volume);
        assert_eq!((bytes >> 20, inodes), (1, 4));
    }
}
