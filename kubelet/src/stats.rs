//! Measures the node's disks and process IDs, and each pod's ephemeral storage: its `emptyDir` volumes, logs and
//! writable layers. Files are counted in background tasks, so that no caller waits long for one pod's large tree.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use mesolet_daemon::{crash, tree};
use mesolet_pod::{PodExt, PodUid, Quantity};
use mesolet_runtime::{ContainerId, Runtime};
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use crate::sync::lock;
use crate::{LocalNode, PodReport, logs};

/// After this long, a caller gets the last complete result, or the count so far if that is larger.
const MAX_WAIT: Duration = Duration::from_secs(5);
const FILES_BETWEEN_UPDATES: u64 = 4096;
/// The termination logs are measured like a volume, under a name that no volume can have.
const TERMINATION_LOGS: &str = ".termination-logs";

/// How much is left of one resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Availability {
    pub(crate) available: u64,
    pub(crate) capacity: u64,
}

/// The bytes and the inodes of the file system that holds `dir`.
pub(crate) fn file_system(dir: &Path) -> Option<(Availability, Availability)> {
    let stats = nix::sys::statvfs::statvfs(dir).ok()?;
    let bytes = |blocks: u64| blocks.saturating_mul(stats.fragment_size());
    let inodes = Availability { available: stats.files_free(), capacity: stats.files() };
    Some((Availability { available: bytes(stats.blocks_available()), capacity: bytes(stats.blocks()) }, inodes))
}

pub(crate) fn process_ids() -> Option<Availability> {
    let limit = |name| fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?.trim().parse::<u64>().ok();
    let capacity = ["pid_max", "threads-max"].into_iter().filter_map(limit).min()?;
    let load = fs::read_to_string("/proc/loadavg").ok()?;
    let tasks: u64 = load.split_once('/')?.1.split(' ').next()?.parse().ok()?;
    Some(Availability { available: capacity.saturating_sub(tasks), capacity })
}

/// How much a pod uses of one resource.
#[derive(Default)]
pub(crate) struct PodUsage {
    pub(crate) total: u64,
    pub(crate) containers: BTreeMap<String, u64>,
    pub(crate) volumes: BTreeMap<String, u64>,
    /// Volumes that are nested too deeply to measure. They count as exceeding any limit or request.
    pub(crate) too_deep: BTreeSet<String>,
}

/// Which part of a pod's disk usage to count.
#[derive(Clone, Copy)]
pub(crate) struct DiskQuery {
    /// Volumes and logs.
    pub(crate) files: bool,
    /// The containers' writable layers.
    pub(crate) layers: bool,
    /// Count inodes instead of bytes.
    pub(crate) inodes: bool,
}

pub(crate) struct DiskStats {
    pub(crate) node: Arc<LocalNode>,
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) measurements: Measurements,
}

impl DiskStats {
    /// Takes a few seconds at most. A pod whose files take longer to count may use more than this returns.
    pub(crate) async fn measure(&self, report: &PodReport, query: DiskQuery) -> PodUsage {
        let mut usage = PodUsage::default();
        if query.files {
            let pod_dir = self.node.pod_dir(&report.uid);
            let volume = |name: &str| (name.to_owned(), pod_dir.join("volumes/kubernetes.io~empty-dir").join(name));
            let mut trees = vec![(TERMINATION_LOGS.to_owned(), pod_dir.join("containers"))];
            trees.extend(disk_volumes(&report.pod).map(|(name, _)| volume(name)));
            let measure = |sizes| measure_trees(trees, sizes);
            for (name, size) in self.measurements.read((key(report), StoragePart::Directories), measure).await {
                usage.too_deep.extend(size.too_deep.then(|| name.clone()));
                usage.volumes.insert(name, if query.inodes { size.inodes } else { size.bytes });
            }
            // Containers can write to their termination logs and their hosts file, so those count too.
            usage.total = usage.volumes.remove(TERMINATION_LOGS).unwrap_or_default();
            if !query.inodes {
                usage.total += fs::metadata(pod_dir.join("etc-hosts")).map_or(0, |file| file.blocks() * 512);
                // Only the log of each container's latest run counts. The logs are oldest first, so it overwrites the
                // others.
                usage.containers.extend(report.logs.iter().map(|log| (log.container.clone(), logs::size(&log.path).0)));
            }
        }
        if query.layers {
            let measure = |sizes| measure_layers(self.runtime.clone(), report.container_ids().collect(), sizes);
            for (name, size) in self.measurements.read((key(report), StoragePart::Layers), measure).await {
                *usage.containers.entry(name).or_default() += size.bytes;
            }
        }
        usage.total += usage.volumes.values().chain(usage.containers.values()).sum::<u64>();
        usage
    }

    /// Forgets all other pods, and cancels their measurements.
    pub(crate) fn retain(&self, pods: &[Arc<PodReport>]) {
        lock(&self.measurements.0).retain(|(pod, _), _| pods.iter().any(|report| key(report) == *pod));
    }
}

/// The pod's `emptyDir` volumes on disk, with their size limits. The kernel enforces the limits of those in memory.
pub(crate) fn disk_volumes(pod: &Pod) -> impl Iterator<Item = (&str, Option<Quantity>)> {
    pod.pod_spec().volumes.iter().flatten().filter_map(|volume| {
        let dir = volume.empty_dir.as_ref().filter(|dir| dir.medium.as_deref().unwrap_or_default().is_empty())?;
        let limit = dir.size_limit.as_ref().and_then(|limit| Quantity::try_from(limit).ok());
        Some((volume.name.as_str(), limit.filter(|limit| !limit.is_zero())))
    })
}

fn key(report: &PodReport) -> PodKey {
    (report.uid.clone(), report.status.start_time.as_ref().map(|time| time.0))
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Size {
    bytes: u64,
    inodes: u64,
    /// Files deeper than [`tree::MAX_DEPTH`] were not counted.
    too_deep: bool,
}

/// Keyed by the name of a volume or a container.
type Sizes = BTreeMap<String, Size>;

/// Includes the pod's start time, since a pod from a file gets the same UID each time.
type PodKey = (PodUid, Option<jiff::Timestamp>);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum StoragePart {
    Directories,
    Layers,
}

/// At most one measurement of each part of a pod runs at a time.
#[derive(Default)]
pub(crate) struct Measurements(Mutex<BTreeMap<(PodKey, StoragePart), Measurement>>);

struct Measurement {
    /// The sender is dropped when the measurement ends. The measurement stops early if all receivers are dropped.
    sizes: watch::Receiver<Sizes>,
    deadline: Instant,
    _task: AbortOnDropHandle<()>,
}

impl Measurements {
    async fn read<F>(&self, key: (PodKey, StoragePart), measure: impl FnOnce(watch::Sender<Sizes>) -> F) -> Sizes
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let (mut sizes, deadline) = {
            let mut all = lock(&self.0);
            let measurement = match all.remove(&key) {
                Some(running) if running.sizes.has_changed().is_ok() => running,
                ended => {
                    let (sender, sizes) = watch::channel(ended.map(|it| it.sizes.borrow().clone()).unwrap_or_default());
                    let ((uid, _), _) = &key;
                    let task = AbortOnDropHandle::new(tokio::spawn(crash::scope(uid.as_str(), measure(sender))));
                    Measurement { sizes, deadline: Instant::now() + MAX_WAIT, _task: task }
                }
            };
            let shared = (measurement.sizes.clone(), measurement.deadline);
            all.insert(key, measurement);
            shared
        };
        _ = timeout_at(deadline, async { while sizes.changed().await.is_ok() {} }).await;
        sizes.borrow().clone()
    }
}

async fn measure_layers(runtime: Arc<dyn Runtime>, ids: Vec<(String, ContainerId)>, sizes: watch::Sender<Sizes>) {
    for (name, id) in ids {
        match runtime.writable_layer(&id).await {
            Ok(size) => sizes.send_modify(|all| _ = all.insert(name, Size { bytes: size.0, ..Size::default() })),
            Err(error) => {
                tracing::warn!("cannot measure the files of container {id}: {error}");
                sizes.send_modify(|all| _ = all.remove(&name));
            }
        }
    }
}

async fn measure_trees(trees: Vec<(String, PathBuf)>, sizes: watch::Sender<Sizes>) {
    _ = crash::spawn_blocking(move || trees.iter().for_each(|(name, root)| measure_tree(name, root, &sizes))).await;
}

fn measure_tree(name: &str, root: &Path, sizes: &watch::Sender<Sizes>) {
    let (mut bytes, mut inodes, mut visited) = (0.0, 0.0, 0);
    let rounded = |amount: f64| amount.round() as u64;
    let walked = tree::walk(root, &|| sizes.is_closed(), |_, file| {
        // A file with several hard links counts as a fraction for each, so no inode need be remembered. All of the
        // links are in this tree, because a hard link cannot cross a mount.
        let share = if file.is_dir() { 1.0 } else { 1.0 / file.nlink().max(1) as f64 };
        (bytes, inodes, visited) = (bytes + share * (file.blocks() * 512) as f64, inodes + share, visited + 1);
        if visited % FILES_BETWEEN_UPDATES == 0 {
            sizes.send_modify(|all| {
                let size = all.entry(name.to_owned()).or_default();
                (size.bytes, size.inodes) = (size.bytes.max(rounded(bytes)), size.inodes.max(rounded(inodes)));
            });
        }
    });
    let too_deep = walked.as_ref().is_err_and(|error| error.kind() == ErrorKind::InvalidFilename);
    if let Some(error) = walked.err().filter(|it| !matches!(it.kind(), ErrorKind::NotFound | ErrorKind::Interrupted)) {
        tracing::warn!("{error}");
    }
    let size = Size { bytes: rounded(bytes), inodes: rounded(inodes), too_deep };
    sizes.send_modify(|all| _ = all.insert(name.to_owned(), size));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(uid: &str) -> PodKey {
        (PodUid::new(uid).unwrap(), None)
    }

    #[tokio::test]
    async fn a_tree_counts_hard_links_once_and_skips_symlink_targets_and_holes() {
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
        let measure = |sizes| measure_trees(vec![("v".to_owned(), volume)], sizes);
        let size = Measurements::default().read((pod("u"), StoragePart::Directories), measure).await["v"];
        assert_eq!((size.bytes >> 20, size.inodes), (1, 5));
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_measurement_is_waited_for_once_and_its_result_is_kept() {
        let (measurements, start, key) =
            (Measurements::default(), Instant::now(), (pod("u"), StoragePart::Directories));
        let slow = |sizes: watch::Sender<Sizes>| async move {
            tokio::time::sleep(MAX_WAIT * 10).await;
            sizes.send_modify(|all| all.entry("v".to_owned()).or_default().bytes += 1);
        };
        for _ in 0..2 {
            assert_eq!((measurements.read(key.clone(), slow).await.len(), start.elapsed()), (0, MAX_WAIT));
        }
        tokio::time::sleep(MAX_WAIT * 20).await;
        assert_eq!(measurements.read(key, slow).await["v"].bytes, 1);
    }
}
