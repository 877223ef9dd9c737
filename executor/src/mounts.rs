//! Joins the container runtime's mount namespace. With the `filesystem/linux` isolator an executor's mounts are its
//! own, and the runtime would see empty volumes.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;

use nix::sched::{CloneFlags, setns};
use tracing::warn;

const OWN_NAMESPACE: &str = "/proc/self/ns/mnt";

/// The runtime's mount namespace, if it can be seen and is not this process's.
fn runtime_namespace_if_different(runtime: &mesolet_runtime::RuntimeOptions) -> io::Result<Option<File>> {
    let Some(daemon) = mesolet_runtime::daemon_pid(runtime) else { return Ok(None) };
    let theirs = File::open(format!("/proc/{daemon}/ns/mnt"))?;
    Ok((theirs.metadata()?.ino() != fs::metadata(OWN_NAMESPACE)?.ino()).then_some(theirs))
}

/// `setns` requires that the process has one thread. The process keeps its own namespace if the runtime's lacks `/proc`
/// or the runtime's socket, as when the runtime runs in a container with another file system.
pub(crate) fn join_runtime(runtime: &mesolet_runtime::RuntimeOptions) -> io::Result<()> {
    let Some(theirs) = runtime_namespace_if_different(runtime)? else { return Ok(()) };
    let (own, directory) = (File::open(OWN_NAMESPACE)?, std::env::current_dir());
    setns(theirs, CloneFlags::CLONE_NEWNS)?;
    let usable = fs::metadata(OWN_NAMESPACE).is_ok() && mesolet_runtime::daemon_pid(runtime).is_some();
    if !usable {
        setns(own, CloneFlags::CLONE_NEWNS)?;
    }
    _ = directory.and_then(std::env::set_current_dir);
    if usable { Ok(()) } else { Err(io::Error::other("its socket or /proc is not at the same path there")) }
}

/// Warns if the runtime may not see this process's mounts. That is no error, since many pods need none of them.
pub(crate) fn warn_unless_shared(runtime: &mesolet_runtime::RuntimeOptions) {
    let cause = match runtime_namespace_if_different(runtime) {
        Ok(None) if mesolet_runtime::daemon_pid(runtime).is_some() => return,
        Ok(None) => "its process cannot be seen from here".to_owned(),
        Ok(Some(_)) => "it is in another mount namespace".to_owned(),
        Err(error) => error.to_string(),
    };
    warn!("the container runtime may not see Secret, memory and subPath volumes: {cause}");
}
