//! The executor's own life: the two suicide timers, and the steps of leaving. Times count from boot.

use std::fmt;
use std::time::Duration;

/// For the first subscription, and for that of a restarted child, however short the disconnect timeout is.
const FIRST_SUBSCRIPTION: Duration = Duration::from_secs(30);
/// An executor that cannot run pods waits this long for a task through which to say why.
const FAULT_LINGER: Duration = Duration::from_secs(10);
/// What the kubelet gets beyond the pods' grace, before the warden takes over.
pub(super) const CLEAN_UP_ALLOWANCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Timeouts {
    /// Zero with no checkpointing.
    pub(crate) disconnect: Duration,
    pub(crate) idle: Option<Duration>,
    /// How long after `SHUTDOWN` Mesos destroys the executor.
    pub(crate) shutdown: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    Shutdown,
    Signal,
    Idle,
    Disconnected,
    Fault,
    Swept,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Link {
    /// This process has not subscribed yet.
    Connecting(Duration),
    Up,
    Down(Duration),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Course {
    Serving,
    /// Left when every task has ended.
    Draining {
        cause: Cause,
        until: Duration,
    },
    /// Left when the kubelet has removed what the node made.
    Clearing {
        cause: Cause,
        until: Duration,
    },
    /// Left when the last status is acknowledged.
    Flushing {
        until: Duration,
    },
    Over,
}

impl Timeouts {
    /// When a serving executor leaves, if nothing happens before.
    pub(super) fn suicide(&self, link: Link, idle_since: Option<Duration>, faulted: bool) -> Option<(Duration, Cause)> {
        let disconnected = match link {
            Link::Up => None,
            Link::Connecting(since) => Some(since.saturating_add(self.disconnect.max(FIRST_SUBSCRIPTION))),
            Link::Down(since) => Some(since.saturating_add(self.disconnect)),
        };
        let patience = if faulted { Some((FAULT_LINGER, Cause::Fault)) } else { self.idle.zip(Some(Cause::Idle)) };
        let idle = idle_since.zip(patience).map(|(since, (wait, cause))| (since.saturating_add(wait), cause));
        disconnected.zip(Some(Cause::Disconnected)).into_iter().chain(idle).min_by_key(|(time, _)| *time)
    }

    /// The most that a pod gets to stop. After `SHUTDOWN` some of Mesos's period is kept for cleaning up.
    pub(super) fn longest_grace(&self, cause: Cause) -> Duration {
        match cause {
            Cause::Shutdown => self.shutdown - (self.shutdown / 2).min(Duration::from_secs(3)),
            _ => Duration::MAX,
        }
    }
}

impl Cause {
    /// How long the last acknowledgements are waited for. An agent sends none for a framework that is torn down.
    pub(super) fn patience(self) -> Duration {
        match self {
            Self::Disconnected | Self::Shutdown => Duration::from_millis(500),
            Self::Signal | Self::Idle | Self::Fault | Self::Swept => Duration::from_secs(10),
        }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Shutdown => "Mesos shut the executor down",
            Self::Signal => "the executor was told to stop",
            Self::Idle => "the executor had no task for as long as --suicide-timeout",
            Self::Disconnected => "the executor lost its agent",
            Self::Fault => "the executor cannot run pods",
            Self::Swept => "the executor was started only to clear the node",
        })
    }
}
