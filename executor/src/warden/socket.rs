//! The warden's end of its socket to the supervisor.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::unistd::Pid;

use crate::handover::message;

/// The libc crate lacks it.
const F_SETSIG: libc::c_int = 10;

pub(super) struct SupervisorSocket(UnixStream);

impl SupervisorSocket {
    /// Asks the kernel for SIGCONT whenever the supervisor writes or dies. A stopped warden thus wakes when it is
    /// needed, although no process may be left to wake it.
    pub(super) fn open(socket: OwnedFd) -> io::Result<Self> {
        for (command, value) in [(libc::F_SETOWN, Pid::this().as_raw()), (F_SETSIG, libc::SIGCONT)] {
            #[allow(unsafe_code)]
            // SAFETY: both commands take a number, and the descriptor is open.
            Errno::result(unsafe { libc::fcntl(socket.as_raw_fd(), command, value) })?;
        }
        fcntl(&socket, FcntlArg::F_SETFL(OFlag::O_ASYNC | OFlag::O_NONBLOCK))?;
        Ok(Self(socket.into()))
    }

    /// Reports that the warden is ready, and then sends heartbeats. Returns true if the supervisor replaces the warden,
    /// and false if the supervisor has gone or is exiting.
    pub(super) fn wait_for_supervisor(&mut self, heartbeat: Option<Duration>) -> bool {
        // In one write, since the supervisor expects heartbeats only if the first comes with `WARDEN_READY`.
        _ = self.0.write_all(&[message::WARDEN_READY, message::HEARTBEAT]);
        let timeout = heartbeat.map_or(PollTimeout::NONE, |interval| interval.try_into().unwrap_or(PollTimeout::MAX));
        loop {
            // The kernel sends no signal to a process that waits in `read`.
            _ = poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], timeout);
            let mut received = [0];
            match self.0.read(&mut received) {
                Ok(1) if received == [message::REPLACED] => return true,
                Ok(1) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => _ = self.0.write_all(&[message::HEARTBEAT]),
                _ => return false,
            }
        }
    }
}
