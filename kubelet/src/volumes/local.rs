//! A PersistentVolume that is a directory on the node. It is bind-mounted into the directory of each pod that uses it.
//! The bind mount applies the volume's mount options, and shows which pods use the volume.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;
use std::{fs, io};

use mesolet_pod::PodExt;
use tokio_util::sync::CancellationToken;

use super::error::VolumeError;
use super::{MountedVolume, VOLUMES, blocking, checkpoint, fs_group, mounts, ownership};
use crate::pod_context::PodContext;
use crate::sync::lock;

pub(super) const PLUGIN: &str = "kubernetes.io~local-volume";
const FIRST_PROGRESS_EVENT_DELAY: Duration = Duration::from_secs(30);
const PROGRESS_EVENT_INTERVAL: Duration = Duration::from_secs(60);

/// A device and an inode.
type FileId = (u64, u64);

pub(super) struct Local<'a> {
    /// The name of the PersistentVolume.
    pub(super) name: &'a str,
    pub(super) source: PathBuf,
    pub(super) options: Vec<String>,
    pub(super) stopping: &'a CancellationToken,
}

impl Local<'_> {
    pub(super) async fn set_up(self, context: &PodContext<'_>, dir: &Path) -> Result<MountedVolume, VolumeError> {
        let (name, read_only) = (self.name, self.options.iter().any(|option| option == "ro"));
        let root = self.root_metadata().await?;
        let (id, mutex) = (file_id(&root), volume_mutex(file_id(&root)));
        let guard = self.stopping.run_until_cancelled(mutex.lock()).await;
        let _guard = guard.ok_or_else(|| io::Error::from(io::ErrorKind::Interrupted))?;
        // Read again, because another pod may have changed the ownership while this one waited for the lock.
        let root = self.root_metadata().await?;
        if let Some(group) = fs_group(context) {
            let (pods, own_dir) = (context.node.pods_dir(), context.node.pod_dir(context.uid));
            let security = context.pod.pod_spec().security_context.as_ref();
            let on_root_mismatch =
                security.and_then(|it| it.fs_group_change_policy.as_deref()) == Some("OnRootMismatch");
            // `dir` is created after the group is changed. A stale checkpoint means a reboot, so the group is changed
            // again.
            let is_done =
                dir.exists() && !checkpoint::exists(dir) || on_root_mismatch && ownership::has_fs_group(&root, group);
            if blocking(move || is_used_by_other_pod(&pods, &own_dir, id)).await? {
                if root.gid() != group {
                    let message = format!(
                        "The requested fsGroup is {group}, but the volume {name} has GID {}. The volume may not be shareable.",
                        root.gid()
                    );
                    context.events.warning("AlreadyMountedVolume", message);
                }
            } else if !read_only && !is_done {
                self.apply_fs_group(context, group).await?;
            }
        }
        for option in self.options.iter().filter(|option| mounts::option_flags(option).is_none()) {
            let message = format!("mount option {option:?} of persistent volume {name} has no effect on a directory");
            context.events.warning("IgnoredField", message);
        }
        // With no options to apply, the runtime gets the source itself. A runtime that cannot see the kubelet's mounts
        // would otherwise give the pod an empty directory, which is deleted with the pod.
        let path = if self.options.is_empty() { self.source.clone() } else { dir.to_owned() };
        let (source, options, dir) = (self.source, self.options, dir.to_owned());
        blocking(move || {
            mounts::unmount_below(&dir)?;
            fs::create_dir_all(&dir)?;
            mounts::bind(&source, &dir, &options)
        })
        .await?;
        Ok(MountedVolume { read_only, ..MountedVolume::new(path) })
    }

    async fn root_metadata(&self) -> Result<fs::Metadata, VolumeError> {
        let metadata = tokio::fs::metadata(&self.source).await.ok().filter(fs::Metadata::is_dir);
        metadata.ok_or_else(|| VolumeError::NotADirectory { volume: self.name.to_owned(), path: self.source.clone() })
    }

    /// Stops early if the pod or the kubelet stops.
    async fn apply_fs_group(&self, context: &PodContext<'_>, group: u32) -> io::Result<()> {
        let (stop, visited) = (self.stopping.child_token(), Arc::new(AtomicU64::new(0)));
        let (_stop_on_drop, source, count) = (stop.clone().drop_guard(), self.source.clone(), visited.clone());
        let mut walk =
            pin!(blocking(move || ownership::apply_fs_group(&source, group, &|| stop.is_cancelled(), &count)));
        let mut wait = FIRST_PROGRESS_EVENT_DELAY;
        loop {
            if let Ok(result) = tokio::time::timeout(wait, &mut walk).await {
                return result;
            }
            let message = format!(
                "Setting volume ownership for {} is taking longer than expected: {} files so far. \
                 With fsGroupChangePolicy OnRootMismatch it is done only once.",
                self.name,
                visited.load(Ordering::Relaxed)
            );
            context.events.warning("VolumePermissionChangeInProgress", message);
            wait = PROGRESS_EVENT_INTERVAL;
        }
    }
}

fn file_id(file: &fs::Metadata) -> FileId {
    (file.dev(), file.ino())
}

/// Serializes the set-up of a volume, so that two pods that start together cannot both find it unused.
fn volume_mutex(volume: FileId) -> Arc<tokio::sync::Mutex<()>> {
    static LOCKS: Mutex<BTreeMap<FileId, Weak<tokio::sync::Mutex<()>>>> = Mutex::new(BTreeMap::new());
    let mut locks = lock(&LOCKS);
    locks.retain(|_, it| it.strong_count() > 0);
    let found = locks.get(&volume).and_then(Weak::upgrade).unwrap_or_default();
    locks.insert(volume, Arc::downgrade(&found));
    found
}

fn is_used_by_other_pod(pods_dir: &Path, own_dir: &Path, volume: FileId) -> io::Result<bool> {
    let others = fs::read_dir(pods_dir)?.flatten().map(|pod| pod.path()).filter(|pod| pod != own_dir);
    let mut bound = others.flat_map(|pod| fs::read_dir(pod.join(VOLUMES).join(PLUGIN))).flatten().flatten();
    Ok(bound.any(|dir| dir.metadata().is_ok_and(|dir| file_id(&dir) == volume)))
}
