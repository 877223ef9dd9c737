//! A PersistentVolumeClaim, bound to a `local` or `hostPath` volume or to one that the kubelet's caller provides. The
//! volume's data outlives the pod.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;
use std::{fs, io};

use k8s_openapi::api::core::v1 as api;
use mesolet_pod::PodExt;
use tokio_util::sync::CancellationToken;

use super::{
    MountedVolume, SetUpResult, VOLUMES, VolumeError, blocking, checkpoint, fs_group, host_path, mounts, ownership,
};
use crate::LocalNode;
use crate::objects::Claim;
use crate::pod_context::PodContext;
use crate::sync::lock;

/// The predecessor of `spec.mountOptions`, which it overrides.
const MOUNT_OPTIONS_ANNOTATION: &str = "volume.beta.kubernetes.io/mount-options";
const GROUP_ANNOTATION: &str = "pv.beta.kubernetes.io/gid";
pub(super) const PLUGIN: &str = "kubernetes.io~local-volume";
const FIRST_PROGRESS_EVENT_DELAY: Duration = Duration::from_secs(30);
const PROGRESS_EVENT_INTERVAL: Duration = Duration::from_secs(60);

async fn read_claim(context: &PodContext<'_>, source: &api::Volume) -> Result<Claim, VolumeError> {
    if let Some(claim) = &source.persistent_volume_claim {
        return Ok(context.objects.claim(&claim.claim_name).await?);
    }
    let name = format!("{}-{}", context.pod.full_name().name, source.name);
    let bound = context.objects.claim(&name).await?;
    let mut owners = bound.claim.metadata.owner_references.iter().flatten();
    let is_owned = owners.any(|owner| owner.controller == Some(true) && owner.uid == context.uid.as_str());
    if is_owned { Ok(bound) } else { Err(VolumeError::ClaimNotOwned(name)) }
}

/// The claim is read once for each pod, so later changes to it or to its PersistentVolume have no effect.
pub(super) async fn set_up(
    context: &PodContext<'_>,
    source: &api::Volume,
    dir: PathBuf,
    stopping: &CancellationToken,
) -> SetUpResult {
    let saved_dir = dir.clone();
    if let Some(volume) = blocking(move || Ok(checkpoint::load(&saved_dir))).await? {
        return Ok(volume);
    }
    let bound = read_claim(context, source).await?;
    let (metadata, spec) = (&bound.volume.metadata, bound.volume.spec.clone().unwrap_or_default());
    let name = metadata.name.as_deref().unwrap_or_default();
    let annotation = |key: &str| metadata.annotations.as_ref()?.get(key);
    if spec.volume_mode.as_deref() == Some("Block") {
        return Err(VolumeError::BlockMode(name.to_owned()));
    }
    let lists = annotation(MOUNT_OPTIONS_ANNOTATION).map(|text| vec![text.clone()]).or(spec.mount_options);
    let split = |list: &String| Vec::from_iter(list.split(',').filter(|it| !it.is_empty()).map(str::to_owned));
    let mut options: Vec<_> = lists.iter().flatten().flat_map(split).collect();
    let claim = source.persistent_volume_claim.as_ref();
    let read_only = claim.is_some_and(|claim| claim.read_only == Some(true));
    let mut volume = if let Some(host_path) = &spec.host_path {
        if !options.is_empty() {
            return Err(VolumeError::HostPathWithOptions(name.to_owned()));
        }
        MountedVolume { read_only, ..host_path::check(host_path).await? }
    } else {
        let provided = || fs::read_link(LocalNode::volume_links_dir(context.node.root_dir()).join(name)).ok();
        let source = spec.local.map(|local| Path::new("/").join(local.path));
        let source = source.or_else(|| spec.csi.and_then(|_| provided()));
        let source = source.ok_or_else(|| VolumeError::UnsupportedSource(name.to_owned()))?;
        options.extend(read_only.then(|| "ro".to_owned()));
        LocalVolume { name, source, options, stopping }.set_up(context, &dir).await?
    };
    volume.group = annotation(GROUP_ANNOTATION).and_then(|text| text.parse().ok());
    checkpoint::save(&dir, &volume);
    Ok(volume)
}

/// A device and an inode.
type FileId = (u64, u64);

/// A PersistentVolume that is a directory on the node. It is bind-mounted into the directory of each pod that uses it.
/// The bind mount applies the volume's mount options, and shows which pods use the volume.
struct LocalVolume<'a> {
    /// The name of the PersistentVolume.
    name: &'a str,
    source: PathBuf,
    options: Vec<String>,
    stopping: &'a CancellationToken,
}

impl LocalVolume<'_> {
    async fn set_up(self, context: &PodContext<'_>, dir: &Path) -> SetUpResult {
        let (name, read_only) = (self.name, self.options.iter().any(|option| option == "ro"));
        let id = file_id(&self.root_metadata().await?);
        let mutex = volume_mutex(id);
        let guard = self.stopping.run_until_cancelled(mutex.lock()).await;
        let _guard = guard.ok_or_else(|| io::Error::from(io::ErrorKind::Interrupted))?;
        // Read again, because another pod may have changed the ownership while this one waited for the lock.
        let root = self.root_metadata().await?;
        if let Some(group) = fs_group(context) {
            let (pods, own_dir) = (context.node.pods_dir(), context.node.pod_dir(context.uid));
            let policy = context.pod.pod_spec().security_context.as_ref().map(|it| &it.fs_group_change_policy);
            let on_root_mismatch = policy.and_then(Option::as_deref) == Some("OnRootMismatch");
            // `dir` is created after the group is changed, so it shows that the change is done. But a checkpoint that
            // exists here is from before a reboot, and then the group is changed again.
            let is_done =
                dir.exists() && !checkpoint::exists(dir) || on_root_mismatch && ownership::has_fs_group(&root, group);
            if blocking(move || is_used_by_other_pod(&pods, &own_dir, id)).await? {
                if root.gid() != group {
                    let gid = root.gid();
                    let message = format!("The requested fsGroup is {group}, but the volume {name} has GID {gid}.");
                    context.events.warning("AlreadyMountedVolume", message + " The volume may not be shareable.");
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
        Ok(MountedVolume { read_only, selinux_relabel: !read_only, ..MountedVolume::new(path) })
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
            let (name, files) = (self.name, visited.load(Ordering::Relaxed));
            let message = format!(
                "Setting volume ownership for {name} is taking longer than expected: {files} files so far. \
                 With fsGroupChangePolicy OnRootMismatch it is done only once."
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
