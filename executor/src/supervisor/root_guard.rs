//! Removes a temporary node directory if the executor is killed before its first warden is ready.
//!
//! The warden needs the directory's lock, so it cannot start before the directory exists. The guard starts before
//! that, and exits as soon as the warden can take over. No pod has started by then.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

use mesolet_contract::ExecutorOptions;
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, fork};
use tracing::warn;

use crate::environment::Environment;
use crate::handover::message;
use crate::{root, warden};

pub(super) struct RootGuard(UnixStream);

impl RootGuard {
    /// Returns once the forked process has left Mesos's cgroups. The calling process must have one thread.
    pub(super) fn start(options: &ExecutorOptions, environment: &Environment) -> io::Result<Self> {
        let (mut ours, theirs) = UnixStream::pair()?;
        #[allow(unsafe_code)]
        // SAFETY: this process has one thread.
        let ForkResult::Parent { child } = unsafe { fork() }? else {
            drop(ours);
            if let Err(error) = serve(theirs, options, environment) {
                warn!("{} may be left behind: {error}", options.node.root_dir.display());
            }
            std::process::exit(0);
        };
        drop(theirs);
        waitpid(child, None)?;
        ours.read_exact(&mut [0])?;
        Ok(Self(ours))
    }

    pub(super) fn dismiss(mut self) {
        _ = self.0.write_all(&[message::REPLACED]);
    }
}

fn serve(mut supervisor: UnixStream, options: &ExecutorOptions, environment: &Environment) -> io::Result<()> {
    if !warden::detach(environment).map_err(io::Error::other)? {
        return Ok(());
    }
    supervisor.write_all(&[message::WARDEN_READY])?;
    if supervisor.read_exact(&mut [0]).is_ok() || !options.node.root_dir.exists() {
        return Ok(());
    }
    // Waits for the child, and for a warden that detached before the supervisor heard from it.
    let _lock = root::acquire(options, &environment.sandbox).map_err(io::Error::other)?;
    root::clean_up(options)
}
