//! `NAME.json` beside a volume's directory: the result of its set-up, for a restarted kubelet that cannot repeat it.

use std::path::{Path, PathBuf};
use std::{fs, io};

use mesolet_daemon::atomic_file;
use serde::{Deserialize, Serialize};

use super::{MountedVolume, mounts};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct VolumeCheckpoint {
    version: u32,
    /// After a reboot the volume's disk may be missing, so it must be checked again.
    boot_id: String,
    path: PathBuf,
    read_only: bool,
    group: Option<i64>,
    #[serde(default)]
    selinux_relabel: bool,
}

/// Cannot collide with a volume's directory, because volume names have no dots.
fn path(dir: &Path) -> PathBuf {
    dir.with_extension("json")
}

fn boot_id() -> io::Result<String> {
    Ok(fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned())
}

/// A failure is only logged, because the volume works without its checkpoint.
pub(super) fn save(dir: &Path, volume: &MountedVolume) {
    let write = || {
        let MountedVolume { read_only, group, selinux_relabel, .. } = *volume;
        let stored = VolumeCheckpoint {
            version: VERSION,
            boot_id: boot_id()?,
            path: volume.path.clone(),
            read_only,
            group,
            selinux_relabel,
        };
        dir.parent().map_or(Ok(()), fs::create_dir_all)?;
        atomic_file::write_unsynced(&path(dir), &serde_json::to_vec(&stored)?, 0o600)
    };
    if let Err(error) = write() {
        tracing::warn!("cannot checkpoint the volume {}: {error}", dir.display());
    }
}

/// `None` unless the volume is still as it was set up.
pub(super) fn load(dir: &Path) -> Option<MountedVolume> {
    let stored: VolumeCheckpoint = serde_json::from_slice(&fs::read(path(dir)).ok()?).ok()?;
    let is_current = stored.version == VERSION && stored.boot_id == boot_id().ok()?;
    let is_mounted = stored.path != dir || mounts::options_at(dir).ok()?.is_some();
    let volume = MountedVolume {
        read_only: stored.read_only,
        group: stored.group,
        selinux_relabel: stored.selinux_relabel,
        ..MountedVolume::new(stored.path)
    };
    (is_current && is_mounted).then_some(volume)
}

/// True even for a stale checkpoint, which [`load`] ignores.
pub(super) fn exists(dir: &Path) -> bool {
    path(dir).exists()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_volume_outside_the_pods_directory_is_still_relabelled_after_a_restart() {
        let parent = tempfile::tempdir().unwrap();
        let dir = parent.path().join("v");
        save(&dir, &MountedVolume { selinux_relabel: true, ..MountedVolume::new("/mnt/disk".into()) });
        assert!(load(&dir).unwrap().selinux_relabel);
    }

    #[test]
    fn version_1_is_valid_until_a_reboot_or_an_unmount() {
        let parent = tempfile::tempdir().unwrap();
        let dir = parent.path().join("v");
        let load_with = |boot: &str, volume: &Path| {
            let stored = json!({"version": 1, "bootId": boot, "path": volume, "readOnly": true, "group": 7});
            fs::write(parent.path().join("v.json"), stored.to_string()).unwrap();
            load(&dir).map(|volume| (volume.path, volume.read_only, volume.group))
        };
        let (boot, disk) = (boot_id().unwrap(), Path::new("/mnt/disk"));
        assert_eq!(load_with(&boot, disk), Some((disk.to_owned(), true, Some(7))));
        assert_eq!([load_with("earlier", disk), load_with(&boot, &dir)], [None, None]);
    }
}
