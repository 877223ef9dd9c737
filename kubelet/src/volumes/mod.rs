//! A pod's volumes. Each has upstream's path: `POD_DIR/volumes/PLUGIN/NAME`.
//!
//! - `claim`, `empty_dir`, `host_path`, `projected` (also ConfigMaps, Secrets and the downward API): the plugins. Each
//!   has an idempotent `set_up`. Some can also `recover` the volume as an earlier `set_up` left it, in any process.
//! - `checkpoint`: what a restarted kubelet knows about a volume.
//! - `atomic`: replaces a volume's files all at once, and preserves the mounts among them.
//! - `ownership`: applies `fsGroup`. `sub_path`: mounts a part of a volume. `mounts`: the system calls.
//! - `resolve`: opens a path without leaving its volume.

mod atomic;
mod checkpoint;
mod claim;
mod empty_dir;
mod host_path;
mod mounts;
mod ownership;
mod projected;
pub(crate) mod resolve;
pub(crate) mod sub_path;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use mesolet_pod::{PodExt, PodUid};
use tokio_util::sync::CancellationToken;

use self::projected::Projected;
use crate::downward::DownwardError;
use crate::objects::ObjectError;
use crate::pod_context::PodContext;
use crate::{LocalNode, pod_dirs, trash};

const VOLUMES: &str = "volumes";
const SUB_PATHS: &str = "volume-subpaths";

#[derive(Clone, Debug)]
pub(crate) struct MountedVolume {
    pub(crate) path: PathBuf,
    /// If set, every mount of the volume is read-only.
    pub(crate) read_only: bool,
    /// A supplemental group for all of the pod's containers.
    pub(crate) group: Option<i64>,
    /// Whether its files get the pod's SELinux label. Those of a host path or a read-only claim keep their own.
    pub(crate) selinux_relabel: bool,
    /// Whether the kubelet writes the volume's files.
    projected: bool,
}

impl MountedVolume {
    fn new(path: PathBuf) -> Self {
        Self { path, read_only: false, group: None, selinux_relabel: false, projected: false }
    }

    /// Whether it has mount options that would be lost if the runtime made it read-only, because runc then clears them.
    pub(crate) async fn has_restrictive_mount_options(&self) -> bool {
        if !self.path.parent().is_some_and(|parent| parent.ends_with(claim::PLUGIN)) {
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

type SetUpResult = Result<MountedVolume, VolumeError>;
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
        let (timer, earlier_errors) = (context.events.time_mount(volume), errors.len());
        let mut fail = |cause| errors.push(MountFailure { volume: volume.name.clone(), cause });
        let dir = |plugin| context.node.pod_dir(context.uid).join(VOLUMES).join(plugin).join(&volume.name);
        let usable = if let Some(source) = &volume.empty_dir {
            empty_dir::set_up(context, source, dir("kubernetes.io~empty-dir")).map_err(fail).ok()
        } else if let Some(source) = &volume.host_path {
            let dir = dir("kubernetes.io~host-path");
            host_path::set_up(source, &dir).await.map_err(fail).ok().or_else(|| host_path::recover(source, &dir))
        } else if volume.persistent_volume_claim.is_some() || volume.ephemeral.is_some() {
            claim::set_up(context, volume, dir(claim::PLUGIN), stopping).await.map_err(fail).ok()
        } else if let Some(source) = Projected::new(volume) {
            let dir = dir(source.plugin);
            source.set_up(context, dir.clone()).await.map_err(fail).ok().or_else(|| projected::recover(context, dir))
        } else {
            fail(VolumeError::NoPlugin);
            None
        };
        timer.end(errors.len() == earlier_errors);
        match usable {
            Some(ready) => _ = mounted.insert(volume.name.clone(), ready),
            None => complete = false,
        }
    }
    (complete.then_some(mounted), errors)
}

/// Unmounts and removes a pod's volumes and sub-paths, using only its directory to find them. After a success nothing
/// is mounted below that directory, so it is safe to remove.
pub(crate) async fn tear_down(node: &LocalNode, uid: &PodUid) -> io::Result<()> {
    let (node, uid) = (node.clone(), uid.clone());
    blocking(move || {
        if !pod_dirs::mark_as_own(&node, &uid) {
            return Ok(());
        }
        let pod_dir = node.pod_dir(&uid);
        mounts::unmount_below(&pod_dir)?;
        [SUB_PATHS, VOLUMES].into_iter().try_for_each(|dir| trash::discard(&node, &pod_dir.join(dir)))
    })
    .await
}

/// Runs file system work that may be slow or hang, as on a dead network mount, without blocking other pods.
pub(crate) async fn blocking<T: Send + 'static>(job: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    mesolet_daemon::crash::spawn_blocking(job).await?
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

/// The message of a `FailedMount` event.
#[derive(Debug, thiserror::Error)]
#[error("MountVolume.SetUp failed for volume {volume:?} : {cause}")]
pub(crate) struct MountFailure {
    volume: String,
    cause: VolumeError,
}

#[derive(Debug, thiserror::Error)]
enum VolumeError {
    #[error("no volume plugin matches it")]
    NoPlugin,
    #[error("unknown storage medium {0:?}")]
    UnknownMedium(String),
    #[error("medium {0}: hugePages storage requested, but there is no resource request for huge pages")]
    NoHugePages(String),
    #[error("medium: HugePages can't be used if container requests multiple huge page sizes")]
    SeveralHugePageSizes,
    #[error("invalid path {0:?}: it must be relative, and neither contain nor start with '..'")]
    InvalidPath(String),
    #[error("references non-existent secret key: {0}")]
    MissingSecretKey(String),
    #[error("configmap references non-existent config key: {0}")]
    MissingConfigMapKey(String),
    #[error("it projects a source that mesolet does not supply")]
    UnsupportedProjection,
    #[error("PVC {0} was not created for this pod")]
    ClaimNotOwned(String),
    #[error("persistent volume {0} has volumeMode Block, and mesolet attaches no devices")]
    BlockMode(String),
    #[error("persistent volume {0} is a hostPath, and mount options are not supported for this volume type")]
    HostPathWithOptions(String),
    #[error(
        "persistent volume {0} is not local, hostPath or a Mesos volume of this pod's task, and mesolet runs no \
         storage drivers"
    )]
    UnsupportedSource(String),
    #[error("persistent volume {volume} names {path}, which is not a directory")]
    NotADirectory { volume: String, path: PathBuf },
    #[error(transparent)]
    SizeLimit(#[from] mesolet_pod::InvalidQuantity),
    #[error(transparent)]
    Object(#[from] ObjectError),
    #[error(transparent)]
    Downward(#[from] DownwardError),
    #[error(transparent)]
    Io(#[from] io::Error),
}
