//! Opens paths in a volume, where a container can put a link at any moment. Each result is an `O_PATH` descriptor, so
//! opening it has no effect on a pipe or a device.

use std::io;
use std::os::fd::OwnedFd;
use std::path::{Component, Path};

use rustix::fs::{Mode, OFlags, ResolveFlags, open, openat, openat2};
use rustix::io::Errno;

const PATH_ONLY: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// Follows links as if `root` were `/`, and crosses no mount, so it never looks outside the volume.
pub(crate) fn open_in_root(root: &Path, path: &Path) -> io::Result<OwnedFd> {
    let confined = ResolveFlags::IN_ROOT | ResolveFlags::NO_XDEV | ResolveFlags::NO_MAGICLINKS;
    match openat2(open(root, PATH_ONLY, Mode::empty())?, path, PATH_ONLY, Mode::empty(), confined) {
        // Linux has had `openat2` since 5.6, and older seccomp profiles forbid it.
        Err(Errno::NOSYS | Errno::PERM) => open_without_links(root, path),
        opened => Ok(opened?),
    }
}

/// If the last component is a link, the link itself is opened. Nothing can be opened below one.
pub(super) fn open_without_links(root: &Path, path: &Path) -> io::Result<OwnedFd> {
    let mut current = open(root, PATH_ONLY, Mode::empty())?;
    for component in path.components() {
        match component {
            Component::Normal(name) => current = openat(&current, name, PATH_ONLY | OFlags::NOFOLLOW, Mode::empty())?,
            Component::ParentDir => return Err(io::Error::other("it leads out of the volume")),
            _ => {}
        }
    }
    Ok(current)
}
