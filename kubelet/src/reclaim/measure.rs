//! What the node has left, and what each pod uses.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use mesolet_runtime::ContainerId;
use nix::sys::statvfs::statvfs;

use super::disk_use::PodKey;
use super::pressure::{Reading, Readings};
use super::thresholds::Signal;
use super::victims::{Consumer, disk_volumes};
use crate::cgroups::{PodTree, Usage};
use crate::host::Host;
use crate::machine::HostMemory;
use crate::{Report, logs};

/// Measured among the volumes, under a name that none can have.
const TERMINATION_LOGS: &str = ".termination-logs";

/// A signal that cannot be read is left out: a file system that does not count inodes, say.
pub(super) fn node(host: &Host, tree: &PodTree) -> Readings {
    let memory =
        HostMemory::read().ok().map(|memory| Reading { available: memory.available.0, capacity: memory.total.0 });
    let ceiling =
        crate::cgroups::memory_ceiling(&host.machine(), &host.settings().cgroups).zip(tree.whole().working_set());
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
    Consumer {
        total: cgroup.usage().map_or(0, count),
        containers,
        volumes: BTreeMap::new(),
        too_deep: BTreeSet::new(),
        uid,
        pod,
    }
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

/// It takes a few seconds at most. A pod whose files take longer to count may use more than this says.
pub(crate) async fn disk(host: &Host, report: &Report, parts: Parts) -> Consumer {
    let (uid, pod) = (report.uid.clone(), report.pod.clone());
    let (mut volumes, mut used) = (BTreeMap::new(), BTreeMap::<String, u64>::new());
    let (mut own_files, mut too_deep) = (0, BTreeSet::new());
    if parts.files {
        let pod_dir = host.node.pod_dir(&uid);
        let volume = |name: &str| (name.to_owned(), pod_dir.join("volumes/kubernetes.io~empty-dir").join(name));
        let mut trees = vec![(TERMINATION_LOGS.to_owned(), pod_dir.join("containers"))];
        trees.extend(disk_volumes(&pod).map(|(name, _)| volume(name)));
        for (name, size) in host.disk_use.trees(key(report), trees).await {
            too_deep.extend(size.too_deep.then(|| name.clone()));
            volumes.insert(name, if parts.inodes { size.inodes } else { size.bytes });
        }
        // Containers can write to these and to their hosts file.
        own_files = volumes.remove(TERMINATION_LOGS).unwrap_or_default();
        if !parts.inodes {
            own_files += fs::metadata(pod_dir.join("etc-hosts")).map_or(0, |file| file.blocks() * 512);
        }
        // Each container's latest run comes last, and is the one that counts.
        let logs = report.logs.iter().filter(|_| !parts.inodes);
        used.extend(logs.map(|log| (log.container.clone(), logs::size(&log.path).0)));
    }
    if parts.layers {
        for (name, size) in host.disk_use.layers(key(report), host.runtime.clone(), containers(report)).await {
            *used.entry(name).or_default() += size.bytes;
        }
    }
    let total = own_files + volumes.values().chain(used.values()).sum::<u64>();
    Consumer { uid, pod, total, containers: used, volumes, too_deep }
}

pub(super) fn key(report: &Report) -> PodKey {
    (report.uid.clone(), report.status.start_time.as_ref().map(|time| time.0))
}

fn containers(report: &Report) -> Vec<(String, ContainerId)> {
    let statuses = report.container_statuses();
    let ids = statuses.filter_map(|status| Some((&status.name, status.container_id.as_deref()?.split_once("://")?.1)));
    ids.map(|(name, id)| (name.clone(), ContainerId(id.to_owned()))).collect()
}
