//! The protocol between the three processes: how the supervisor starts the other two, the state and descriptors that it
//! passes, their messages and exit codes, and the limits on hangs and crashes.
//!
//! After an upgrade they are of different versions, and the supervisor is the oldest. So this protocol may only gain
//! optional fields, and messages that a receiver may ignore.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::rc::Rc;
use std::time::Duration;

use mesolet_contract::digest::THIS_PROGRAM;
use nix::errno::Errno;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use crate::Error;

const VARIABLE: &str = "MESOLET_EXECUTOR_HANDOVER";
pub(crate) const VERSION: u32 = 1;

/// Missed heartbeats are counted instead of time, so that a paused machine does not look like a hung child.
pub(crate) const MISSED_HEARTBEATS: u32 = 4;

/// This many crashes of the child within [`CRASH_WINDOW`] are a crash loop, which ends every pod.
pub(crate) const CRASH_LOOP: usize = 6;
pub(crate) const CRASH_WINDOW: Duration = Duration::from_secs(60);

/// The one-byte messages on [`Handover::socket`] and [`Handover::exit_pipe`].
pub(crate) mod message {
    /// From the child or the warden.
    pub(crate) const HEARTBEAT: u8 = b'.';
    /// From the warden, and forwarded to the child: the warden has left Mesos's cgroups, so pods may start.
    pub(crate) const WARDEN_READY: u8 = b'G';
    /// From the child: shutdown has begun. To the child: begin it.
    pub(crate) const SHUTTING_DOWN: u8 = b'L';
    /// To the warden, on the exit pipe: the child has removed every pod, so the warden need not.
    pub(crate) const NODE_CLEAN: u8 = b'C';
    /// From a new child after an upgrade: it has passed its trial.
    pub(crate) const TRIAL_PASSED: u8 = b'U';
    /// From the child: one pod caused the last crash, which therefore does not count towards a crash loop.
    pub(crate) const CRASH_CAUSED_BY_POD: u8 = b'B';
    /// To a warden or the root guard: it is no longer needed, so it exits and cleans nothing up.
    pub(crate) const REPLACED: u8 = b'R';
}

/// The processes that the supervisor starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProcessRole {
    Child,
    Warden,
}

/// How a child exits on purpose. Any other end is a crash.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ChildExit {
    Done = 0,
    /// It could not run pods, and has left nothing to clean up.
    Failed = 3,
    /// Pods may be left, so the warden must remove them.
    NeedsCleanup = 4,
    /// The pods run on, and the checkpoint says what to start next.
    Upgrade = 5,
}

impl ChildExit {
    pub(crate) fn from_code(code: i32) -> Option<Self> {
        [Self::Done, Self::Failed, Self::NeedsCleanup, Self::Upgrade].into_iter().find(|exit| *exit as i32 == code)
    }
}

/// The program and arguments of a child or a warden. By default they are the supervisor's own.
#[derive(Clone, Debug, Default)]
pub(crate) struct Executable {
    pub(crate) file: Option<Rc<File>>,
    /// From the subcommand on.
    pub(crate) args: Option<Vec<String>>,
}

/// An upgrade whose new child is on trial, or the last upgrade if it failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct UpgradeAttempt {
    /// `None` if the upgrade could not be read from the checkpoint.
    pub(crate) generation: Option<u64>,
    /// How the new child failed. It completes a sentence that begins "the new child".
    pub(crate) failure: Option<String>,
}

impl UpgradeAttempt {
    pub(crate) fn is_trial(&self) -> bool {
        self.failure.is_none()
    }
}

/// Passed in an environment variable. It holds descriptors, because their paths need not exist in the runtime's mount
/// namespace.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Handover {
    pub(crate) version: u32,
    /// A socket to the supervisor.
    #[serde(rename = "line")]
    pub(crate) socket: RawFd,
    /// A pipe. The supervisor and the child hold the write end, so the warden reads end-of-file when both have exited.
    #[serde(rename = "lifeline")]
    pub(crate) exit_pipe: RawFd,
    /// The lock on the node's directory, which lasts while any of the three holds it. `None` if the claim failed.
    pub(crate) lock: Option<RawFd>,
    pub(crate) sandbox: RawFd,
    pub(crate) agent_socket_directory: Option<RawFd>,
    /// Why no pod can run. The child fails each task with this message.
    #[serde(rename = "fault")]
    pub(crate) fatal_error: Option<String>,
    pub(crate) upgrade: Option<UpgradeAttempt>,
    /// Whether the supervisor understands [`message::CRASH_CAUSED_BY_POD`]. One of 0.1.0 does not.
    #[serde(default, rename = "hears_blame")]
    pub(crate) discounts_pod_crashes: bool,
}

impl Handover {
    fn descriptors(&self) -> Vec<RawFd> {
        let optional = self.lock.into_iter().chain(self.agent_socket_directory);
        [self.socket, self.exit_pipe, self.sandbox].into_iter().chain(optional).collect()
    }

    /// Starts a child or a warden. The caller reaps the process.
    pub(crate) fn spawn(&self, program: &Executable, role: ProcessRole) -> io::Result<Pid> {
        // The file's name may be gone, replaced or in another mount namespace.
        let path = program.file.as_ref().map_or(THIS_PROGRAM.into(), |file| descriptor_path(file.as_raw_fd()));
        let (mut command, mut own) = (Command::new(path), std::env::args_os());
        command.arg0(own.next().unwrap_or_default());
        command.args(program.args.as_ref().map_or(Vec::from_iter(own), |args| args.iter().map(Into::into).collect()));
        command.arg(if role == ProcessRole::Child { "--role=child" } else { "--role=warden" });
        command.env(VARIABLE, serde_json::to_string(self)?).stdin(Stdio::null());
        let (descriptors, supervisor) = (self.descriptors(), Pid::this());
        let prepare = move || {
            descriptors.iter().try_for_each(|descriptor| set_inherited(*descriptor, true))?;
            if role == ProcessRole::Child {
                nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
                if Pid::parent() != supervisor {
                    return Err(Errno::ESRCH.into());
                }
                SigSet::empty().thread_set_mask()?;
            }
            Ok(())
        };
        #[allow(unsafe_code)]
        // SAFETY: `prepare` makes only system calls, and the supervisor has one thread.
        let process = unsafe { command.pre_exec(prepare) }.spawn()?;
        Ok(Pid::from_raw(process.id() as i32))
    }

    /// The descriptors stay open for as long as this process lives, and pass to no program that it starts.
    pub(crate) fn receive() -> Result<Self, Error> {
        let text = std::env::var(VARIABLE).unwrap_or_default();
        let handover = serde_json::from_str::<Self>(&text).ok().filter(|handover| handover.version == VERSION);
        let handover = handover.ok_or(Error::NoSupervisor)?;
        handover.descriptors().into_iter().try_for_each(|descriptor| set_inherited(descriptor, false))?;
        Ok(handover)
    }
}

fn set_inherited(descriptor: RawFd, inherited: bool) -> io::Result<()> {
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

/// `None` if hang detection is off.
pub(crate) fn heartbeat_interval(hang_timeout: Duration) -> Option<Duration> {
    (!hang_timeout.is_zero())
        .then(|| (hang_timeout / MISSED_HEARTBEATS).clamp(Duration::from_millis(10), Duration::from_secs(3600)))
}
