//! Changes the group and mode of a volume's files for a pod's `fsGroup`.

use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use mesolet_daemon::tree;
use nix::fcntl::AtFlags;
use nix::unistd::{Gid, fchownat};

fn group_writable_mode(metadata: &Metadata) -> u32 {
    metadata.mode() & 0o7777 | if metadata.is_dir() { 0o2770 } else { 0o660 }
}

pub(super) fn has_fs_group(metadata: &Metadata, group: u32) -> bool {
    metadata.gid() == group && (metadata.is_symlink() || metadata.mode() & 0o7777 == group_writable_mode(metadata))
}

/// The root changes last, so that `OnRootMismatch` repeats an interrupted walk. As upstream, a file that cannot be
/// changed, as on a read-only file system, is only logged.
pub(super) fn apply_fs_group(root: &Path, group: u32, stop: &dyn Fn() -> bool, visited: &AtomicU64) -> io::Result<()> {
    let mut first_error = None;
    tree::walk(root, stop, |file, metadata| {
        visited.fetch_add(1, Ordering::Relaxed);
        if !has_fs_group(metadata, group)
            && let Err(error) = apply_to_file(file, metadata, group)
        {
            first_error.get_or_insert(error);
        }
    })?;
    if let Some(error) = first_error {
        tracing::warn!("cannot change the group of some files in {} to {group}: {error}", root.display());
    }
    Ok(())
}

fn apply_to_file(file: &File, metadata: &Metadata, group: u32) -> io::Result<()> {
    fchownat(file, "", None, Some(Gid::from_raw(group)), AtFlags::AT_EMPTY_PATH)?;
    if metadata.is_symlink() {
        return Ok(());
    }
    // `fchmod` refuses a descriptor that was opened with `O_PATH`.
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    fs::set_permissions(path, Permissions::from_mode(group_writable_mode(metadata)))
}

#[cfg(test)]
mod tests {
    use nix::sys::stat::Mode;

    use super::*;

    #[test]
    fn every_type_of_file_gets_the_group_and_links_are_not_followed() {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path().join("volume");
        fs::create_dir_all(root.join("sub")).unwrap();
        fs::write(root.join("sub/program"), "").unwrap();
        fs::write(root.join("../outside"), "").unwrap();
        nix::unistd::mkfifo(&root.join("pipe"), Mode::empty()).unwrap();
        std::os::unix::net::UnixListener::bind(root.join("socket")).unwrap();
        std::os::unix::fs::symlink("../outside", root.join("link")).unwrap();
        let before = [("", 0o705), ("sub/program", 0o4500), ("pipe", 0o600), ("socket", 0o600), ("link", 0o600)];
        for (name, mode) in before {
            fs::set_permissions(root.join(name), Permissions::from_mode(mode)).unwrap();
        }
        // Only root can give a file to a group that it does not belong to.
        let own_group = Gid::effective().as_raw();
        let group = if nix::unistd::geteuid().is_root() { 4321 } else { own_group };
        apply_fs_group(&root, group, &|| false, &AtomicU64::new(0)).unwrap();
        let state = |name| fs::symlink_metadata(root.join(name)).map(|it| (it.gid(), it.mode() & 0o7777)).unwrap();
        assert_eq!(
            before.map(|(name, _)| state(name)),
            [0o2775, 0o4760, 0o660, 0o660, 0o777].map(|mode| (group, mode))
        );
        assert_eq!(state("../outside"), (own_group, 0o600));
    }
}
