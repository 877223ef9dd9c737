//! The host's block devices, and the file systems that the node uses. Every call blocks.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::sys::stat::{major, minor};
use procfs::DiskStat;

use crate::cgroups::{DeviceIo, DeviceNumber, MAX_DEVICES};

/// The unit of `/proc/diskstats`, whatever the device's own.
const SECTOR_BYTES: u64 = 512;

pub(super) struct Disks(BTreeMap<DeviceNumber, DiskStat>);

pub(super) struct FileSystem {
    number: DeviceNumber,
    /// Such as `/dev/sda1`; or the directory, if the file system is not on one block device.
    pub(super) device: String,
    pub(super) capacity: u64,
    pub(super) used: u64,
    pub(super) inodes: u64,
    pub(super) free_inodes: u64,
    pub(super) disk: Option<DiskStat>,
}

impl Disks {
    pub(super) fn read() -> Self {
        let number = |disk: &DiskStat| (disk.major.unsigned_abs().into(), disk.minor.unsigned_abs().into());
        Self(procfs::diskstats().into_iter().flatten().map(|disk| (number(&disk), disk)).collect())
    }

    pub(super) fn names(&self) -> BTreeMap<DeviceNumber, String> {
        self.0.iter().map(|(number, disk)| (*number, device_name(disk))).collect()
    }

    /// The file systems that hold these directories, each once. Other mounts are left alone, since a dead one would
    /// hang the scrape.
    pub(super) fn file_systems<'a>(&self, dirs: impl Iterator<Item = &'a Path>) -> Vec<FileSystem> {
        let mut found = BTreeMap::new();
        for dir in dirs {
            let (Ok(metadata), Ok(stats)) = (dir.metadata(), nix::sys::statvfs::statvfs(dir)) else { continue };
            let number = (major(metadata.dev()), minor(metadata.dev()));
            let (disk, bytes) = (self.0.get(&number), |blocks: u64| blocks.saturating_mul(stats.fragment_size()));
            found.entry(number).or_insert_with(|| FileSystem {
                number,
                device: disk.map_or_else(|| dir.display().to_string(), device_name),
                capacity: bytes(stats.blocks()),
                used: bytes(stats.blocks().saturating_sub(stats.blocks_free())),
                inodes: stats.files(),
                free_inodes: stats.files_free(),
                disk: disk.cloned(),
            });
        }
        found.into_values().collect()
    }

    /// The traffic of each whole disk that has had any, and of the partitions that hold these file systems.
    pub(super) fn traffic(&self, file_systems: &[FileSystem]) -> BTreeMap<DeviceNumber, DeviceIo> {
        let is_active_disk =
            |disk: &DiskStat| (disk.reads > 0 || disk.writes > 0) && Path::new("/sys/block").join(&disk.name).exists();
        let disks = self.0.iter().filter(|(_, disk)| is_active_disk(disk)).take(MAX_DEVICES);
        let partitions = file_systems.iter().filter_map(|it| Some((&it.number, it.disk.as_ref()?)));
        let io = |disk: &DiskStat| DeviceIo {
            reads: disk.reads,
            writes: disk.writes,
            read_bytes: disk.sectors_read.saturating_mul(SECTOR_BYTES),
            written_bytes: disk.sectors_written.saturating_mul(SECTOR_BYTES),
        };
        disks.chain(partitions).map(|(number, disk)| (*number, io(disk))).collect()
    }
}

fn device_name(disk: &DiskStat) -> String {
    format!("/dev/{}", disk.name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_system_is_listed_once_and_named_after_its_directory_if_it_has_no_device() {
        let dir = tempfile::tempdir().unwrap();
        let dirs = [dir.path(), &dir.path().join("."), &dir.path().join("missing")];
        let found = Disks(BTreeMap::new()).file_systems(dirs.into_iter());
        assert_eq!(Vec::from_iter(found.iter().map(|it| Path::new(&it.device))), [dir.path()]);
        assert!(found[0].used <= found[0].capacity && found[0].capacity > 0);
    }
}
