//! A persistent volume that is a directory of the node. It is bound into the directory of each pod that uses it, which
//! applies its mount options and shows who its users are.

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

use super::{VOLUMES, Volume, blocking, fs_group, mounts, ownership, record};
use crate::pod_context::PodContext;
use crate::sync::lock;

pub(super) const PLUGIN: &str = "kubernetes.io~local-volume";
const FIRST_PROGRESS_EVENT: Duration = Duration::from_secs(30);
const BETWEEN_PROGRESS_EVENTS: Duration = Duration::from_secs(60);

/// A device and an inode.
type FileId = (u64, u64);

pub(super) struct Local<'a> {
    /// The PersistentVolume's.
    pub(super) name: &'a str,
    pub(super) source: PathBuf,
    pub(super) options: Vec<String>,
    pub(super) stopping: &'a CancellationToken,
}

impl Local<'_> {
    pub(super) async fn set_up(self, context: &PodContext<'_>, dir: &Path) -> io::Result<Volume> {
        let (name, read_only) = (self.name, self.options.iter().any(|option| option == "ro"));
        let root = self.root().await?;
        let (id, turn) = (file_id(&root), lock_of(file_id(&root)));
        let _turn = self.stopping.run_until_cancelled(turn.lock()).await.ok_or(io::ErrorKind::Interrupted)?;
        // Read again, since another pod may have had its turn meanwhile.
        let root = self.root().await?;
        if let Some(group) = fs_group(context) {
            let (pods, own) = (context.node.pods_dir(), context.node.pod_dir(context.uid));
            let security = context.pod.pod_spec().security_context.as_ref();
            let by_root = security.and_then(|it| it.fs_group_change_policy.as_deref()) == Some("OnRootMismatch");
            // `dir` is made once the group has been changed. A record that is out of date means a reboot, so do it again.
            let is_done = dir.exists() && !record::exists(dir) || by_root && ownership::is_shared(&root, group);
            if blocking(move || has_other_user(&pods, &own, id)).await? {
                if root.gid() != group {
                    let message = format!(
                        "The requested fsGroup is {group}, but the volume {name} has GID {}. The volume may not be shareable.",
                        root.gid()
                    );
                    context.events.warning("AlreadyMountedVolume", message);
                }
            } else if !read_only && !is_done {
                self.share(context, group).await?;
            }
        }
        for option in self.options.iter().filter(|option| mounts::flags_of(option).is_none()) {
            let message = format!("mount option {option:?} of persistent volume {name} has no effect on a directory");
            context.events.warning("IgnoredField", message);
        }
        // Where it makes no difference the runtime gets the source: one that cannot see the kubelet's mounts would
        // otherwise give the pod an empty directory, which goes with the pod.
        let path = if self.options.is_empty() { self.source.clone() } else { dir.to_owned() };
        let (source, options, dir) = (self.source, self.options, dir.to_owned());
        blocking(move || {
            mounts::unmount_below(&dir)?;
            fs::create_dir_all(&dir)?;
            mounts::bind_with(&source, &dir, &options)
        })
        .await?;
        Ok(Volume { read_only, ..Volume::at(path) })
    }

    async fn root(&self) -> io::Result<fs::Metadata> {
        tokio::fs::metadata(&self.source).await.ok().filter(fs::Metadata::is_dir).ok_or_else(|| {
            let (name, path) = (self.name, self.source.display());
            io::Error::other(format!("persistent volume {name} names {path}, which is not a directory"))
        })
    }

    /// The walk ends early if the pod is stopped, or the kubelet.
    async fn share(&self, context: &PodContext<'_>, group: u32) -> io::Result<()> {
        let (stop, visited) = (self.stopping.child_token(), Arc::new(AtomicU64::new(0)));
        let (_abandoned, source, count) = (stop.clone().drop_guard(), self.source.clone(), visited.clone());
        let mut walk = pin!(blocking(move || ownership::share(&source, group, &|| stop.is_cancelled(), &count)));
        let mut wait = FIRST_PROGRESS_EVENT;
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
            wait = BETWEEN_PROGRESS_EVENTS;
        }
    }
}

fn file_id(file: &fs::Metadata) -> FileId {
    (file.dev(), file.ino())
}

/// Of two pods that start together, only one may find the volume unused.
fn lock_of(volume: FileId) -> Arc<tokio::sync::Mutex<()>> {
    static LOCKS: Mutex<BTreeMap<FileId, Weak<tokio::sync::Mutex<()>>>> = Mutex::new(BTreeMap::new());
    let mut locks = lock(&LOCKS);
    locks.retain(|_, it| it.strong_count() > 0);
    let found = locks.get(&volume).and_then(Weak::upgrade).unwrap_or_default();
    locks.insert(volume, Arc::downgrade(&found));
    found
}

fn has_other_user(pods_dir: &Path, own_dir: &Path, volume: FileId) -> io::Result<bool> {
    let others = fs::read_dir(pods_dir)?.flatten().map(|pod| pod.path()).filter(|pod| pod != own_dir);
    let mut bound = others.flat_map(|pod| fs::read_dir(pod.join(VOLUMES).join(PLUGIN))).flatten().flatten();
    Ok(bound.any(|dir| dir.metadata().is_ok_and(|dir| file_id(&dir) == volume)))
}
