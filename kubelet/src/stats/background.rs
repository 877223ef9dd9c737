//! Measures pods' files in background tasks, so that no caller waits long for one pod's large directory tree.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use jiff::Timestamp;
use mesolet_daemon::{crash, tree};
use mesolet_pod::PodUid;
use mesolet_runtime::{ContainerId, Runtime};
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use crate::sync::lock;

/// After this long, a caller gets the last complete result, or the count so far if that is larger.
const MAX_WAIT: Duration = Duration::from_secs(5);
const FILES_BETWEEN_UPDATES: u64 = 4096;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Size {
    pub(super) bytes: u64,
    pub(super) inodes: u64,
    /// Files deeper than [`tree::MAX_DEPTH`] were not counted.
    pub(super) too_deep: bool,
}

/// Keyed by the name of a volume or a container.
pub(super) type Sizes = BTreeMap<String, Size>;

/// Includes the pod's start time, since a pod from a file gets the same UID each time.
pub(super) type PodKey = (PodUid, Option<Timestamp>);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    Trees,
    Layers,
}

/// At most one measurement of each part of a pod runs at a time.
#[derive(Default)]
pub(super) struct Measurements(Mutex<BTreeMap<(PodKey, Part), Measurement>>);

struct Measurement {
    /// The sender is dropped when the measurement ends. The measurement stops early if all receivers are dropped.
    sizes: watch::Receiver<Sizes>,
    deadline: Instant,
    _task: AbortOnDropHandle<()>,
}

impl Measurements {
    pub(super) async fn trees(&self, pod: PodKey, trees: Vec<(String, PathBuf)>) -> Sizes {
        let measure = |sizes: watch::Sender<Sizes>| async move {
            let work = move || trees.iter().for_each(|(name, root)| measure_tree(name, root, &sizes));
            _ = crash::spawn_blocking(work).await;
        };
        self.read((pod, Part::Trees), measure).await
    }

    pub(super) async fn layers(
        &self,
        pod: PodKey,
        runtime: Arc<dyn Runtime>,
        containers: Vec<(String, ContainerId)>,
    ) -> Sizes {
        let measure = |sizes: watch::Sender<Sizes>| async move {
            for (name, id) in containers {
                match runtime.writable_layer(&id).await {
                    Ok(size) => sizes.send_modify(|all| _ = all.insert(name, Size { bytes: size.0, ..<_>::default() })),
                    Err(error) => {
                        tracing::warn!("cannot measure the files of container {id}: {error}");
                        sizes.send_modify(|all| _ = all.remove(&name));
                    }
                }
            }
        };
        self.read((pod, Part::Layers), measure).await
    }

    pub(super) fn retain(&self, is_live: impl Fn(&PodKey) -> bool) {
        lock(&self.0).retain(|(pod, _), _| is_live(pod));
    }

    async fn read<F>(&self, key: (PodKey, Part), measure: impl FnOnce(watch::Sender<Sizes>) -> F) -> Sizes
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
    let too_deep = walked.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::InvalidFilename);
    if let Err(error) = walked
        && !matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::Interrupted)
    {
        tracing::warn!("{error}");
    }
    let size = Size { bytes: rounded(bytes), inodes: rounded(inodes), too_deep };
    sizes.send_modify(|all| _ = all.insert(name.to_owned(), size));
}

#[cfg(test)]
mod tests {
    use std::fs;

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
        let size = Measurements::default().trees(pod("u"), vec![("v".to_owned(), volume)]).await["v"];
        assert_eq!((size.bytes >> 20, size.inodes), (1, 5));
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_measurement_is_waited_for_once_and_its_result_is_kept() {
        let (measurements, start, key) = (Measurements::default(), Instant::now(), (pod("u"), Part::Trees));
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
