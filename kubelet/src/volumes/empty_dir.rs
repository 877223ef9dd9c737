//! `emptyDir`: a directory on disk or in memory that lives as long as the pod. On disk, eviction enforces its limit.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use k8s_openapi::api::core::v1::EmptyDirVolumeSource;
use mesolet_pod::requests::{self, MEMORY};
use mesolet_pod::{Bytes, Quantity};

use super::{MountedVolume, SetUpResult, VolumeError, fs_group, mounts};
use crate::pod_context::PodContext;

#[derive(Clone, Copy)]
pub(super) enum Medium {
    Disk,
    Memory { limit: Option<Bytes> },
}

pub(super) fn set_up(context: &PodContext<'_>, source: &EmptyDirVolumeSource, dir: PathBuf) -> SetUpResult {
    let limit = source.size_limit.as_ref().map(Quantity::try_from).transpose()?;
    let medium = match source.medium.as_deref() {
        None | Some("") => Medium::Disk,
        Some("Memory") => Medium::Memory { limit: limit.map(|limit| limit.bytes()) },
        Some(other) => return Err(VolumeError::UnknownMedium(other.to_owned())),
    };
    create(context, &dir, medium)?;
    Ok(MountedVolume::new(dir))
}

/// A directory that is already set up keeps the mode and group that its containers gave it.
pub(super) fn create(context: &PodContext<'_>, dir: &Path, medium: Medium) -> io::Result<()> {
    // The marker shows that the mode and group were set, which a crash may have prevented. Its name cannot collide with
    // a volume's, which has no dots.
    let marker = dir.with_extension("ready");
    fs::create_dir_all(dir)?;
    let mut is_new = !marker.exists();
    if let Medium::Memory { limit } = medium {
        let pod_limit = requests::pod_limit(context.pod, MEMORY).map(|limit| limit.bytes());
        let limits = [limit, pod_limit, Some(context.machine.allocatable.memory)];
        let size = limits.into_iter().flatten().filter(|limit| limit.0 > 0).min().unwrap_or_default();
        is_new |= mounts::ensure_tmpfs(dir, size)?;
    }
    if is_new {
        let group = fs_group(context);
        chown(dir, None, group)?;
        let set_group = if group.is_some() { 0o2000 } else { 0 };
        // Upstream keeps the sticky bit that a new tmpfs has.
        let sticky = if matches!(medium, Medium::Memory { .. }) { 0o1000 } else { 0 };
        fs::set_permissions(dir, Permissions::from_mode(0o777 | set_group | sticky))?;
        fs::write(marker, "")?;
    }
    Ok(())
}
