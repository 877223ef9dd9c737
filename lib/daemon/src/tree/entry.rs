//! One name in an open directory. The file behind the name may change or vanish between any two calls.

use std::ffi::CStr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::{fs, io};

use rustix::fs::{AtFlags, Mode, OFlags, ResolveFlags, openat, openat2, unlinkat};
use rustix::io::Errno;

pub(super) struct Entry<'a> {
    pub(super) parent: BorrowedFd<'a>,
    pub(super) name: &'a CStr,
}

impl Entry<'_> {
    /// `None` if the entry is gone, is a mount point, or is not a directory though `flags` ask for one.
    pub(super) fn open(&self, flags: OFlags) -> io::Result<Option<OwnedFd>> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        match openat2(self.parent, self.name, flags, Mode::empty(), ResolveFlags::NO_XDEV) {
            // Linux has had `openat2` since 5.6, and older seccomp profiles forbid it.
            Err(Errno::NOSYS | Errno::PERM) => self.open_and_compare_mounts(flags),
            opened => self.skip_expected_errors(opened),
        }
    }

    pub(super) fn open_and_compare_mounts(&self, flags: OFlags) -> io::Result<Option<OwnedFd>> {
        let opened = openat(self.parent, self.name, flags, Mode::empty());
        let Some(file) = self.skip_expected_errors(opened)? else { return Ok(None) };
        Ok((mount_id(file.as_fd())? == mount_id(self.parent)?).then_some(file))
    }

    /// Removes anything but a directory that has entries.
    pub(super) fn unlink(&self) -> io::Result<()> {
        let unlinked = match unlinkat(self.parent, self.name, AtFlags::empty()) {
            Err(Errno::ISDIR) => unlinkat(self.parent, self.name, AtFlags::REMOVEDIR),
            unlinked => unlinked,
        };
        match unlinked {
            Ok(()) | Err(Errno::NOENT) => Ok(()),
            Err(Errno::BUSY) => {
                Err(io::Error::new(io::ErrorKind::ResourceBusy, format!("{:?} is a mount point", self.name)))
            }
            Err(errno) => Err(self.with_name(errno)),
        }
    }

    fn skip_expected_errors(&self, opened: Result<OwnedFd, Errno>) -> io::Result<Option<OwnedFd>> {
        match opened {
            Ok(file) => Ok(Some(file)),
            Err(Errno::NOENT | Errno::XDEV | Errno::NOTDIR | Errno::LOOP) => Ok(None),
            Err(errno) => Err(self.with_name(errno)),
        }
    }

    fn with_name(&self, errno: Errno) -> io::Error {
        io::Error::new(errno.kind(), format!("{:?}: {errno}", self.name))
    }
}

/// Unlike the device number, the mount ID distinguishes a bind mount from the file system around it.
fn mount_id(file: BorrowedFd<'_>) -> io::Result<u64> {
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", file.as_raw_fd()))?;
    let id = info.lines().find_map(|line| line.strip_prefix("mnt_id:")?.trim().parse().ok());
    id.ok_or_else(|| io::Error::other("this kernel does not say which mount a file is on"))
}
