//! A pod's volumes. Each type is a [`Plugin`], and has upstream's path: `POD_DIR/volumes/PLUGIN/NAME`.
//!
//! - `claim` (with `local`), `empty_dir`, `host_path`, `projected` (also ConfigMaps, Secrets and the downward API): the
//!   plugins.
//! - `checkpoint`: what a restarted kubelet knows about a volume. `error`: why a volume could not be set up.
//! - `atomic`: replaces a volume's files all at once. `nested`: preserves the mounts among those files.
//! - `ownership`: applies `fsGroup`. `sub_path`: mounts a part of a volume. `mounts`: the system calls.

mod atomic;
mod checkpoint;
mod claim;
mod empty_dir;
mod error;
mod host_path;
mod local;
mod mounts;
mod nested;
mod ownership;
mod projected;
mod sub_path;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use k8s_openapi::api::core::v1 as api;
use mesolet_pod::{PodExt, PodUid};
use tokio_util::sync::CancellationToken;

use self::error::{MountFailure, VolumeError};
pub(crate) use self::sub_path::SubPath;
use crate::pod_context::PodContext;
use crate::{Node, pod_dirs, trash};

const VOLUMES: &str = "volumes";
const SUB_PATHS: &str = "volume-subpaths";

#[async_trait]
trait Plugin: Send + Sync {
    fn name(&self) -> &'static str;
    /// Idempotent. The plugin creates `dir` if it needs a directory.
    async fn set_up(&self, context: &PodContext<'_>, dir: PathBuf) -> Result<MountedVolume, VolumeError>;
    /// The volume as an earlier `set_up` left it, perhaps in an earlier process.
    fn recover(&self, _context: &PodContext<'_>, _dir: &Path) -> Option<MountedVolume> {
        None
    }
}

fn plugin<'v>(volume: &'v api::Volume, stopping: &'v CancellationToken) -> Option<Box<dyn Plugin + 'v>> {
    if let Some(source) = &volume.empty_dir {
        Some(Box::new(empty_dir::EmptyDir(source)))
    } else if let Some(source) = &volume.host_path {
        Some(Box::new(host_path::HostPath(source)))
    } else if let Some(plugin) = claim::ClaimPlugin::new(volume, stopping) {
        Some(Box::new(plugin))
    } else {
        Some(Box::new(projected::Projected::new(volume)?))
    }
}

#[derive(Clone, Debug)]
pub(crate) struct MountedVolume {
    pub(crate) path: PathBuf,
    /// If set, every mount of the volume is read-only.
    pub(crate) read_only: bool,
    /// A supplemental group for all of the pod's containers.
    pub(crate) group: Option<i64>,
    /// Whether the kubelet writes the volume's files.
    projected: bool,
}

impl MountedVolume {
    fn new(path: PathBuf) -> Self {
        Self { path, read_only: false, group: None, projected: false }
    }

    /// Whether it has mount options that would be lost if the runtime made it read-only, because runc then clears them.
    pub(crate) async fn has_restrictions(&self) -> bool {
        if !self.path.parent().is_some_and(|parent| parent.ends_with(local::PLUGIN)) {
            return false;
        }
        let path = self.path.clone();
        let Ok(Some(options)) = blocking(move || mounts::options_at(&path)).await else { return false };
        options.split(',').any(|option| ["nosuid", "nodev", "noexec", "nosymfollow"].contains(&option))
    }

    /// Creates a mount point for `source`, which a runtime cannot do inside a read-only mount. A failure is ignored,
    /// because the runtime then reports it.
    pub(crate) fn create_nested_mount_point(&self, relative: &Path, source: &Path) {
        let point = self.path.join(relative);
        if self.projected && !point.exists() {
            _ = mounts::create_mount_point(&point, source.is_dir());
        }
    }
}

/// A pod's volumes, by name.
pub(crate) type MountedVolumes = BTreeMap<String, MountedVolume>;

/// Sets up every volume that a container mounts. The pod's directory must exist. After a restart, or a change to the
/// pod or its objects, another call rewrites only what differs.
///
/// Returns the volumes if all are usable, and every failure. A volume that was set up before, and only failed to be
/// refreshed, is still usable.
pub(crate) async fn set_up(
    context: &PodContext<'_>,
    stopping: &CancellationToken,
) -> (Option<MountedVolumes>, Vec<MountFailure>) {
    let ephemeral = context.pod.pod_spec().ephemeral_containers.iter().flatten().map(|c| &c.volume_mounts);
    let mounts: Vec<_> =
        context.pod.all_containers().map(|c| &c.volume_mounts).chain(ephemeral).flatten().flatten().collect();
    let (mut mounted, mut errors, mut complete) = (MountedVolumes::new(), Vec::new(), true);
    for volume in context.pod.pod_spec().volumes.iter().flatten() {
        if mounts.iter().all(|mount| mount.name != volume.name) {
            continue;
        }
        let mut fail = |cause| errors.push(MountFailure { volume: volume.name.clone(), cause });
        let Some(plugin) = plugin(volume, stopping) else {
            fail(VolumeError::NoPlugin);
            complete = false;
            continue;
        };
        let dir = context.node.pod_dir(context.uid).join(VOLUMES).join(plugin.name()).join(&volume.name);
        match plugin.set_up(context, dir.clone()).await.map_err(fail).ok().or_else(|| plugin.recover(context, &dir)) {
            Some(ready) => _ = mounted.insert(volume.name.clone(), ready),
            None => complete = false,
        }
    }
    (complete.then_some(mounted), errors)
}

/// Unmounts and removes a pod's volumes and sub-paths, using only its directory to find them. After a success nothing
/// is mounted below that directory, so it is safe to remove.
pub(crate) async fn tear_down(node: &Node, uid: &PodUid) -> io::Result<()> {
    let (node, uid) = (node.clone(), uid.clone());
    blocking(move || {
        if !pod_dirs::adopt(&node, &uid) {
            return Ok(());
        }
        let pod_dir = node.pod_dir(&uid);
        mounts::unmount_below(&pod_dir)?;
        [SUB_PATHS, VOLUMES].into_iter().try_for_each(|dir| trash::discard(&node, &pod_dir.join(dir)))
    })
    .await
}

/// Runs file system work that may be slow or hang, as on a dead network mount, without blocking other pods.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    mesolet_daemon::crash::spawn_blocking(work).await?
}

/// Normalizes a path in a container: absolute, with no `.` or `..`.
pub(crate) fn clean_path(path: &str) -> String {
    let mut parts = Vec::new();
    for part in path.split('/') {
        match part {
            "" | "." => {}
            ".." => _ = parts.pop(),
            part => parts.push(part),
        }
    }
    format!("/{}", parts.join("/"))
}

fn fs_group(context: &PodContext<'_>) -> Option<u32> {
    u32::try_from(context.pod.pod_spec().security_context.as_ref()?.fs_group?).ok()
}
