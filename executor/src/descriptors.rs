//! File descriptors that are inherited across `exec`.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::path::PathBuf;

use nix::errno::Errno;

pub(crate) fn set_inherited(descriptor: RawFd, inherited: bool) -> io::Result<()> {
    #[allow(unsafe_code)]
    // SAFETY: F_SETFD takes no pointer, and fails on a number that is not open.
    let result = unsafe { libc::fcntl(descriptor, libc::F_SETFD, if inherited { 0 } else { libc::FD_CLOEXEC }) };
    Ok(Errno::result(result).map(drop)?)
}

/// Takes ownership of an inherited descriptor. Call it only once for each.
pub(crate) fn take_descriptor(descriptor: RawFd) -> io::Result<OwnedFd> {
    set_inherited(descriptor, false)?;
    #[allow(unsafe_code)]
    // SAFETY: it is open, and nothing else in this process knows its number.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
}

pub(crate) fn descriptor_path(descriptor: RawFd) -> PathBuf {
    format!("/proc/self/fd/{descriptor}").into()
}
