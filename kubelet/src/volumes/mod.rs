//! A pod's volumes. Each kind is a [`Plugin`], and lives where upstream's does: `POD_DIR/volumes/PLUGIN/NAME`.
//!
//! - `claim` (with `local`), `empty_dir`, `host_path`, `projected` (ConfigMaps, Secrets and the downward API too): the
//!   plugins; `record`: what a restarted kubelet knows of their work.
//! - `atomic`: replacing a volume's files all at once; `nested`: keeping what is mounted among them.
//! - `ownership`: `fsGroup`; `sub_path`: mounting a part of a volume; `mounts`: the system calls.

mod atomic;
mod claim;
mod empty_dir;
mod host_path;
mod local;
mod mounts;
mod nested;
mod ownership;
mod projected;
mod record;
mod sub_path;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use k8s_openapi::api::core::v1 as api;
use mesolet_pod::{PodExt, PodUid};
use tokio_util::sync::CancellationToken;

pub(crate) use self::sub_path::SubPath;
use crate::pod_context::PodContext;
use crate::{Node, pod_dirs, trash};

const VOLUMES: &str = "volumes";
const SUB_PATHS: &str = "volume-subpaths";

#[async_trait]
trait Plugin: Send + Sync {
    fn name(&self) -> &'static str;
    /// May be called any number of times. `dir` is the plugin's to make, if it needs one.
    async fn set_up(&self, context: &PodContext<'_>, dir: PathBuf) -> io::Result<Volume>;
    /// The volume as an earlier `set_up` left it, perhaps in an earlier process.
    fn recover(&self, _context: &PodContext<'_>, _dir: &Path) -> Option<Volume> {
        None
    }
}

fn plugin<'v>(volume: &'v api::Volume, stopping: &'v CancellationToken) -> Option<Box<dyn Plugin + 'v>> {
    fn boxed<'a>(plugin: impl Plugin + 'a) -> Box<dyn Plugin + 'a> {
        Box::new(plugin)
    }
    (volume.empty_dir.as_ref().map(empty_dir::EmptyDir).map(boxed))
        .or_else(|| volume.host_path.as_ref().map(host_path::HostPath).map(boxed))
        .or_else(|| claim::Claimed::of(volume, stopping).map(boxed))
        .or_else(|| projected::Projected::of(volume).map(boxed))
}

#[derive(Clone, Debug)]
pub(crate) struct Volume {
    pub(crate) path: PathBuf,
    /// Whatever its mounts say.
    pub(crate) read_only: bool,
    /// A supplemental group for all of the pod's containers.
    pub(crate) group: Option<i64>,
    /// The kubelet writes its files.
    projected: bool,
}

impl Volume {
    fn at(path: PathBuf) -> Self {
        Self { path, read_only: false, group: None, projected: false }
    }

    /// Whether it has mount options that would be lost if the runtime made it read-only: runc then clears all others.
    pub(crate) fn has_restrictions(&self) -> bool {
        let restricts = |option: &str| ["nosuid", "nodev", "noexec", "nosymfollow"].contains(&option);
        self.path.parent().is_some_and(|parent| parent.ends_with(local::PLUGIN))
            && mounts::options_at(&self.path).ok().flatten().is_some_and(|options| options.split(',').any(restricts))
    }

    /// A runtime cannot make a mount point inside a read-only mount. If this fails, the runtime says why.
    pub(crate) fn make_mount_point(&self, below: &Path, like: &Path) {
        let point = self.path.join(below);
        if self.projected && !point.exists() {
            _ = mounts::make_point(&point, like.is_dir());
        }
    }
}

/// Where each volume is on the host.
pub(crate) type Mounted = BTreeMap<String, Volume>;

/// Sets up every volume that a container mounts, in the pod's directory, which exists. Called again after a restart,
/// or a change of the pod or its objects: it then rewrites only what differs.
///
/// Returns the volumes if all can be used, and the message of a `FailedMount` event for each that failed. One that
/// was set up before, and now only fails to be refreshed, can be used as it is.
pub(crate) async fn set_up(context: &PodContext<'_>, stopping: &CancellationToken) -> (Option<Mounted>, Vec<String>) {
    let visitors = context.pod.pod_spec().ephemeral_containers.iter().flatten().map(|c| &c.volume_mounts);
    let mounts: Vec<_> =
        context.pod.all_containers().map(|c| &c.volume_mounts).chain(visitors).flatten().flatten().collect();
    let (mut mounted, mut errors, mut complete) = (Mounted::new(), Vec::new(), true);
    for volume in context.pod.pod_spec().volumes.iter().flatten() {
        if mounts.iter().all(|mount| mount.name != volume.name) {
            continue;
        }
        let mut fail = |error| errors.push(format!("MountVolume.SetUp failed for volume {:?} : {error}", volume.name));
        let Some(plugin) = plugin(volume, stopping) else {
            fail(io::Error::other("no volume plugin matches it"));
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

/// Unmounts and removes the volumes and sub-paths of a pod, going by its directory alone. Once this succeeds, nothing
/// is mounted below that directory, and it is safe to remove.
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

/// For what can take long or hang, such as a large directory or a dead network mount, so that no other pod waits.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    mesolet_daemon::crash::spawn_blocking(work).await?
}

/// A path in a container: absolute, and with no `.` or `..`.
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
