//! The protocol between the three processes: the state and descriptors that the supervisor passes to the other two,
//! their messages and exit codes, and the limits on hangs and crashes.
//!
//! After an upgrade they are of different versions, and the supervisor is the oldest. So this protocol may only gain
//! optional fields, and messages that a receiver may ignore.

use std::os::fd::RawFd;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::descriptors::set_inherited;

pub(crate) const ENV_VARIABLE: &str = "MESOLET_EXECUTOR_HANDOVER";
pub(crate) const VERSION: u32 = 1;

/// A process that misses this many heartbeats in a row is hung. Heartbeats are counted, and not elapsed time, so that a
/// paused machine does not look like a hang.
pub(crate) const MAX_MISSED_HEARTBEATS: u32 = 4;

/// This many crashes of the child within [`CRASH_WINDOW`] are a crash loop, which ends every pod.
pub(crate) const CRASH_LOOP_THRESHOLD: usize = 6;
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
    /// The pods keep running, and the supervisor starts the upgrade that is in the checkpoint.
    Upgrade = 5,
}

impl ChildExit {
    pub(crate) fn from_code(code: i32) -> Option<Self> {
        [Self::Done, Self::Failed, Self::NeedsCleanup, Self::Upgrade].into_iter().find(|exit| *exit as i32 == code)
    }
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

/// What the supervisor passes to a child or a warden, as JSON in [`ENV_VARIABLE`]. Files are passed as descriptors,
/// because their paths need not exist in the runtime's mount namespace.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Handover {
    pub(crate) version: u32,
    /// A socket to the supervisor.
    #[serde(rename = "line")]
    pub(crate) socket: RawFd,
    /// A pipe. The supervisor and the child hold the write end, so the warden reads end-of-file when both have exited.
    #[serde(rename = "lifeline")]
    pub(crate) exit_pipe: RawFd,
    /// The lock on the node's directory, which lasts while any of the three holds it. `None` if locking failed.
    pub(crate) lock: Option<RawFd>,
    pub(crate) sandbox: RawFd,
    pub(crate) agent_socket_directory: Option<RawFd>,
    /// Why no pod can run. The child fails each task with this message.
    #[serde(rename = "fault")]
    pub(crate) fatal_error: Option<String>,
    pub(crate) upgrade: Option<UpgradeAttempt>,
    /// Whether the supervisor understands [`message::CRASH_CAUSED_BY_POD`]. That of mesolet 0.1.0 does not.
    #[serde(default, rename = "hears_blame")]
    pub(crate) supports_crash_attribution: bool,
}

impl Handover {
    pub(crate) fn descriptors(&self) -> Vec<RawFd> {
        let optional = self.lock.into_iter().chain(self.agent_socket_directory);
        [self.socket, self.exit_pipe, self.sandbox].into_iter().chain(optional).collect()
    }

    /// Reads the handover from the environment. Its descriptors stay open, and are marked close-on-exec.
    pub(crate) fn receive() -> Result<Self, Error> {
        let text = std::env::var(ENV_VARIABLE).unwrap_or_default();
        let handover = serde_json::from_str::<Self>(&text).ok().filter(|handover| handover.version == VERSION);
        let handover = handover.ok_or(Error::NoSupervisor)?;
        handover.descriptors().into_iter().try_for_each(|descriptor| set_inherited(descriptor, false))?;
        Ok(handover)
    }
}

/// `None` if hang detection is off.
pub(crate) fn heartbeat_interval(hang_timeout: Duration) -> Option<Duration> {
    (!hang_timeout.is_zero())
        .then(|| (hang_timeout / MAX_MISSED_HEARTBEATS).clamp(Duration::from_millis(10), Duration::from_secs(3600)))
}
