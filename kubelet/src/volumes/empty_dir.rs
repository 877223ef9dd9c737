//! A directory that lives as long as the pod, on disk or in memory. The limit of one on disk is kept by eviction.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use k8s_openapi::api::core::v1::EmptyDirVolumeSource;
use mesolet_pod::requests::{self, MEMORY};
use mesolet_pod::{Bytes, Quantity};

use super::{Plugin, Volume, fs_group, mounts};
use crate::pod_context::PodContext;

pub(super) struct EmptyDir<'a>(pub(super) &'a EmptyDirVolumeSource);

#[derive(Clone, Copy)]
pub(super) enum Medium {
    Disk,
    Memory { limit: Option<Bytes> },
}

#[async_trait]
impl Plugin for EmptyDir<'_> {
    fn name(&self) -> &'static str {
        "kubernetes.io~empty-dir"
    }

    async fn set_up(&self, context: &PodContext<'_>, dir: PathBuf) -> io::Result<Volume> {
        let limit = self.0.size_limit.as_ref().map(Quantity::try_from).transpose().map_err(io::Error::other)?;
        let medium = match self.0.medium.as_deref() {
            None | Some("") => Medium::Disk,
            Some("Memory") => Medium::Memory { limit: limit.map(|limit| limit.bytes()) },
            Some(other) => return Err(io::Error::other(format!("unknown storage medium {other:?}"))),
        };
        make(context, &dir, medium)?;
        Ok(Volume::at(dir))
    }
}

/// Leaves one that is already there as its containers have made it.
pub(super) fn make(context: &PodContext<'_>, dir: &Path, medium: Medium) -> io::Result<()> {
    // Volume names have no dots. The mark says that the mode and group were set, which a crash may have prevented.
    let mark = dir.with_extension("ready");
    fs::create_dir_all(dir)?;
    let mut fresh = !mark.exists();
    if let Medium::Memory { limit } = medium {
        let of_pod = requests::pod_limit(context.pod, MEMORY).map(|limit| limit.bytes());
        let limits = [limit, of_pod, Some(context.machine.allocatable.memory)];
        fresh |=
            mounts::tmpfs(dir, limits.into_iter().flatten().filter(|limit| limit.0 > 0).min().unwrap_or_default())?;
    }
    if fresh {
        let group = fs_group(context);
        chown(dir, None, group)?;
        let set_group = if group.is_some() { 0o2000 } else { 0 };
        // Upstream leaves a tmpfs as the kernel makes it.
        let sticky = if matches!(medium, Medium::Memory { .. }) { 0o1000 } else { 0 };
        fs::set_permissions(dir, Permissions::from_mode(0o777 | set_group | sticky))?;
        fs::write(mark, "")?;
    }
    Ok(())
}
