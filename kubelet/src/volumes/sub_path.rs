//! `subPath`: mounts a part of a volume.
//!
//! Containers can change the volume at any moment, and the runtime would follow any link that they put in the path. So
//! the sub-path is opened here one component at a time, following no link. That open file is then bind-mounted in the
//! pod's directory, and the runtime gets that path.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};

use mesolet_daemon::ignore_not_found;
use nix::errno::Errno;
use nix::fcntl::{OFlag, openat};
use nix::sys::stat::{Mode, fchmod, mkdirat};

use super::{SUB_PATHS, blocking, mounts, resolve};

/// Where a sub-path is bind-mounted for the runtime. `index` is its position among the container's mounts.
pub(crate) fn target(pod_dir: &Path, volume: &str, container: &str, index: usize) -> PathBuf {
    pod_dir.join(SUB_PATHS).join(volume).join(container).join(index.to_string())
}

/// Returns `target`. An empty `path` is the whole volume, and a missing one is created as a directory.
pub(crate) async fn bind(root: PathBuf, path: PathBuf, target: PathBuf, read_only: bool) -> io::Result<PathBuf> {
    let options = if read_only { vec!["ro".to_owned()] } else { Vec::new() };
    blocking(move || {
        let part = open_within(&root, &path)?;
        mounts::unmount_below(&target)?;
        ignore_not_found(if target.is_dir() { fs::remove_dir(&target) } else { fs::remove_file(&target) })?;
        mounts::create_mount_point(&target, part.metadata()?.is_dir())?;
        mounts::bind(Path::new(&format!("/proc/self/fd/{}", part.as_raw_fd())), &target, &options)?;
        Ok(target)
    })
    .await
}

/// The inodes of the volume's directories that are mounted as sub-paths.
pub(super) fn bound_directories(pod_dir: &Path, volume: &str) -> BTreeSet<u64> {
    let entries = |dir: PathBuf| fs::read_dir(dir).into_iter().flatten().flatten();
    let bound = entries(pod_dir.join(SUB_PATHS).join(volume)).flat_map(|container| entries(container.path()));
    bound.filter_map(|target| target.metadata().ok()).filter(fs::Metadata::is_dir).map(|dir| dir.ino()).collect()
}

fn open_within(root: &Path, path: &Path) -> io::Result<File> {
    // A `subPathExpr` can expand to a megabyte.
    if path.as_os_str().len() >= libc::PATH_MAX as usize {
        return Err(Errno::ENAMETOOLONG.into());
    }
    let outside = || io::Error::other("it leads out of the volume");
    if !path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err(outside());
    }
    // A hostPath with no type may not exist yet.
    if !root.exists() {
        fs::create_dir_all(root)?;
    }
    let root = root.canonicalize()?;
    let existing =
        path.ancestors().find(|ancestor| root.join(ancestor).symlink_metadata().is_ok()).ok_or_else(outside)?;
    let resolved = root.join(existing).canonicalize()?;
    let found = resolved.strip_prefix(&root).map_err(|_| outside())?;
    let missing = path.strip_prefix(existing).map_err(|_| outside())?;

    let mode = Mode::from_bits_truncate(fs::metadata(&root)?.permissions().mode());
    let mut current = resolve::open_without_links(&root, found)?;
    for name in missing {
        current = make_dir(&current, Path::new(name), mode)?;
    }
    let part = File::from(current);
    if part.metadata()?.is_symlink() { Err(outside()) } else { Ok(part) }
}

fn make_dir(parent: &OwnedFd, name: &Path, mode: Mode) -> io::Result<OwnedFd> {
    let created = match mkdirat(parent, name, mode) {
        Err(Errno::EEXIST) => false,
        created => created.map(|()| true)?,
    };
    let dir = openat(parent, name, OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC, Mode::empty())?;
    if created {
        fchmod(&dir, mode)?;
    }
    Ok(dir)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    /// A volume with a directory, a link to it, and three links that lead out of the volume.
    fn volume_with_links(dir: &Path) -> PathBuf {
        let root = dir.join("volume");
        fs::create_dir_all(root.join("real")).unwrap();
        fs::set_permissions(&root, fs::Permissions::from_mode(0o777)).unwrap();
        for (link, to) in [("in", "real"), ("out", ".."), ("absolute", "/etc"), ("dangling", "../new")] {
            symlink(to, root.join(link)).unwrap();
        }
        root
    }

    #[test]
    fn a_missing_sub_path_is_created_through_links_inside_the_volume() {
        let dir = tempfile::tempdir().unwrap();
        let root = volume_with_links(dir.path());
        let opened = open_within(&root, Path::new("in/new/dir")).unwrap().metadata().unwrap();
        assert_eq!(opened.ino(), fs::metadata(root.join("real/new/dir")).unwrap().ino());
        assert_eq!(opened.mode() & 0o777, 0o777);
    }

    #[test]
    fn a_sub_path_cannot_leave_the_volume() {
        let dir = tempfile::tempdir().unwrap();
        let root = volume_with_links(dir.path());
        for path in ["out", "out/new", "absolute/passwd", "dangling", "dangling/x", "../new", "/etc", "real/../.."] {
            assert!(open_within(&root, Path::new(path)).is_err(), "{path}");
        }
        assert!(!dir.path().join("new").exists());
    }

    #[test]
    fn special_files_and_overlong_paths_never_block() {
        let dir = tempfile::tempdir().unwrap();
        symlink("loop", dir.path().join("loop")).unwrap();
        nix::unistd::mkfifo(&dir.path().join("pipe"), Mode::S_IRWXU).unwrap();
        std::os::unix::net::UnixListener::bind(dir.path().join("socket")).unwrap();
        for path in ["loop", "loop/x", "pipe/x", "socket/x", &"x/".repeat(3000)] {
            assert!(open_within(dir.path(), Path::new(path)).is_err(), "{path}");
        }
        for name in ["pipe", "socket"] {
            let opened = open_within(dir.path(), Path::new(name)).unwrap().metadata().unwrap();
            assert_eq!(opened.ino(), fs::metadata(dir.path().join(name)).unwrap().ino());
        }
    }
}
