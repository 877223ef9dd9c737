//! Giving a volume's files to a pod's `fsGroup`.

use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use mesolet_daemon::tree;
use nix::fcntl::AtFlags;
use nix::unistd::{Gid, fchownat};

fn shared_mode(found: &Metadata) -> u32 {
    found.mode() & 0o7777 | if found.is_dir() { 0o2770 } else { 0o660 }
}

pub(super) fn is_shared(found: &Metadata, group: u32) -> bool {
    found.gid() == group && (found.is_symlink() || found.mode() & 0o7777 == shared_mode(found))
}

/// The root changes last, so `OnRootMismatch` finishes a walk that was cut short. As upstream, a file that refuses the
/// change, as on a read-only file system, is only logged.
pub(super) fn share(root: &Path, group: u32, stop: &dyn Fn() -> bool, visited: &AtomicU64) -> io::Result<()> {
    let mut first_error = None;
    tree::walk(root, stop, |file, found| {
        visited.fetch_add(1, Ordering::Relaxed);
        if !is_shared(found, group)
            && let Err(error) = share_file(file, found, group)
        {
            first_error.get_or_insert(error);
        }
    })?;
    if let Some(error) = first_error {
        tracing::warn!("some files in {} could not be given to group {group}: {error}", root.display());
    }
    Ok(())
}

fn share_file(file: &File, found: &Metadata, group: u32) -> io::Result<()> {
    fchownat(file, "", None, Some(Gid::from_raw(group)), AtFlags::AT_EMPTY_PATH)?;
    if found.is_symlink() {
        return Ok(());
    }
    // `fchmod` refuses a descriptor that was opened with `O_PATH`.
    fs::set_permissions(format!("/proc/self/fd/{}", file.as_raw_fd()), Permissions::from_mode(shared_mode(found)))
}

#[cfg(test)]
mod tests {
    use nix::sys::stat::Mode;

    use super::*;

    #[test]
    fn every_kind_of_file_goes_to_the_group_but_not_what_a_link_leads_to() {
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
        share(&root, 4321, &|| false, &AtomicU64::new(0)).unwrap();
        let state = |name| fs::symlink_metadata(root.join(name)).map(|it| (it.gid(), it.mode() & 0o7777)).unwrap();
        assert_eq!(before.map(|(name, _)| state(name)), [0o2775, 0o4760, 0o660, 0o660, 0o777].map(|mode| (4321, mode)));
        assert_eq!(state("../outside"), (0, 0o600));
    }
}
