//! `emptyDir`: a directory on disk, in memory or in huge pages that lives as long as the pod. On disk, eviction
//! enforces its limit.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use k8s_openapi::api::core::v1::{EmptyDirVolumeSource, Pod};
use mesolet_pod::requests::{self, MEMORY};
use mesolet_pod::{Bytes, Quantity};

use super::{MountedVolume, SetUpResult, VolumeError, fs_group, mounts};
use crate::huge_pages;
use crate::pod_context::PodContext;

#[derive(Clone, Copy)]
pub(super) enum Medium {
    Disk,
    Memory { limit: Option<Bytes> },
    HugePages { page_size: Bytes },
}

pub(super) fn set_up(context: &PodContext<'_>, source: &EmptyDirVolumeSource, dir: PathBuf) -> SetUpResult {
    let limit = source.size_limit.as_ref().map(Quantity::try_from).transpose()?;
    let medium = match source.medium.as_deref() {
        None | Some("") => Medium::Disk,
        Some("Memory") => Medium::Memory { limit: limit.map(|limit| limit.bytes()) },
        Some(other) => Medium::HugePages { page_size: page_size(context.pod, other)? },
    };
    create(context, &dir, medium)?;
    Ok(MountedVolume { selinux_relabel: true, ..MountedVolume::new(dir) })
}

/// The medium is `HugePages-SIZE`, or `HugePages` in a pod that requests only one size.
fn page_size(pod: &Pod, medium: &str) -> Result<Bytes, VolumeError> {
    let mut sizes = huge_pages::requested_sizes(pod).into_keys();
    let found = match medium.strip_prefix("HugePages-").map(str::parse::<Bytes>) {
        Some(Ok(named)) => sizes.find(|size| *size == named),
        _ if medium != "HugePages" => return Err(VolumeError::UnknownMedium(medium.to_owned())),
        _ if sizes.len() > 1 => return Err(VolumeError::SeveralHugePageSizes),
        _ => sizes.next(),
    };
    found.ok_or_else(|| VolumeError::NoHugePages(medium.to_owned()))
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
    if let Medium::HugePages { page_size } = medium {
        is_new |= mounts::ensure_hugetlbfs(dir, page_size)?;
    }
    if is_new {
        let group = fs_group(context);
        chown(dir, None, group)?;
        let for_group = if group.is_some() { 0o2770 } else { 0 };
        // Upstream keeps the mode that a new tmpfs or hugetlbfs has.
        let mode = match medium {
            Medium::Disk => 0o777,
            Medium::Memory { .. } => 0o1777,
            Medium::HugePages { .. } => 0o755,
        };
        fs::set_permissions(dir, Permissions::from_mode(mode | for_group))?;
        fs::write(marker, "")?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_huge_page_medium_needs_a_request_for_its_size() {
        let size = |requests: Value, medium| {
            let pod = json!({"spec": {"containers": [{"resources": {"requests": requests}}]}});
            page_size(&serde_json::from_value(pod).unwrap(), medium)
        };
        let (one, two) = (json!({"hugepages-2Mi": "4Mi"}), json!({"hugepages-2Mi": "4Mi", "hugepages-1Gi": "1Gi"}));
        assert_eq!(size(one.clone(), "HugePages").unwrap(), Bytes(2 << 20));
        assert_eq!(size(two.clone(), "HugePages-1024Mi").unwrap(), Bytes(1 << 30));
        assert!(matches!(size(two, "HugePages"), Err(VolumeError::SeveralHugePageSizes)));
        assert!(matches!(size(one.clone(), "HugePages-1Gi"), Err(VolumeError::NoHugePages(_))));
        assert!(matches!(size(json!({}), "HugePages"), Err(VolumeError::NoHugePages(_))));
        assert!(matches!(size(one, "Tape"), Err(VolumeError::UnknownMedium(_))));
    }
}
