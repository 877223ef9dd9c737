//! When the executor shuts down (the idle and disconnect timers), and the steps of shutting down. Times count from
//! boot.

use std::fmt;
use std::time::Duration;

/// A child gets at least this long to subscribe, however short the disconnect timeout is.
const MIN_SUBSCRIBE_TIMEOUT: Duration = Duration::from_secs(30);
/// An executor that cannot run pods waits this long for a task, so that its `TASK_FAILED` can carry the error.
const FATAL_ERROR_WAIT: Duration = Duration::from_secs(10);
/// How long the kubelet gets beyond the pods' grace periods, before the warden takes over.
pub(super) const CLEAN_UP_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Timeouts {
    /// How long pods run with no agent. Zero if the framework does not checkpoint.
    pub(crate) disconnect: Duration,
    pub(crate) idle: Option<Duration>,
    /// How long after `SHUTDOWN` Mesos destroys the executor.
    pub(crate) shutdown: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ShutdownCause {
    /// The agent's `SHUTDOWN` event.
    Mesos,
    Signal,
    Idle,
    /// The agent is draining, and every task has ended.
    Drained,
    Disconnected,
    FatalError,
    /// The executor was started with `--sweep`, and has received a task.
    Swept,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum AgentConnection {
    /// This process has not subscribed yet. This and `Down` hold the time at which the state began.
    Connecting(Duration),
    Up,
    Down(Duration),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ExecutorState {
    /// Lasts until there is a [`ShutdownCause`].
    Serving,
    /// Lasts until every task has ended.
    Draining { cause: ShutdownCause, until: Duration },
    /// Lasts until the kubelet has removed the node's containers, cgroups and files.
    CleaningUp { cause: ShutdownCause, until: Duration },
    /// Lasts until the last status is acknowledged.
    Flushing { until: Duration },
    /// The table has asked the child to exit.
    Exited,
}

impl Timeouts {
    /// When and why a serving executor will shut down, if nothing changes.
    pub(super) fn shutdown_timer(
        &self,
        connection: AgentConnection,
        idle_since: Option<Duration>,
        has_failed: bool,
    ) -> Option<(Duration, ShutdownCause)> {
        let disconnected = match connection {
            AgentConnection::Up => None,
            AgentConnection::Connecting(since) => Some((since, self.disconnect.max(MIN_SUBSCRIBE_TIMEOUT))),
            AgentConnection::Down(since) => Some((since, self.disconnect)),
        };
        let idle = match has_failed {
            true => (idle_since.zip(Some(FATAL_ERROR_WAIT)), ShutdownCause::FatalError),
            false => (idle_since.zip(self.idle), ShutdownCause::Idle),
        };
        let timers = [(disconnected, ShutdownCause::Disconnected), idle].into_iter();
        let due = timers.filter_map(|(timer, cause)| timer.map(|(since, wait)| (since.saturating_add(wait), cause)));
        due.min_by_key(|(time, _)| *time)
    }

    /// The longest grace period that a pod gets. After `SHUTDOWN` some of Mesos's period is kept for cleaning up.
    pub(super) fn longest_grace(&self, cause: ShutdownCause) -> Duration {
        match cause {
            ShutdownCause::Mesos => self.shutdown - (self.shutdown / 2).min(Duration::from_secs(3)),
            _ => Duration::MAX,
        }
    }
}

impl ShutdownCause {
    /// How long the last acknowledgements are waited for. An agent sends none for a framework that is torn down.
    pub(super) fn acknowledgement_timeout(self) -> Duration {
        match self {
            Self::Disconnected | Self::Mesos => Duration::from_millis(500),
            Self::Signal | Self::Idle | Self::Drained | Self::FatalError | Self::Swept => Duration::from_secs(10),
        }
    }
}

impl fmt::Display for ShutdownCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Mesos => "Mesos shut the executor down",
            Self::Signal => "the executor was told to stop",
            Self::Idle => "the executor had no task for as long as --suicide-timeout",
            Self::Drained => "the agent is being drained",
            Self::Disconnected => "the executor lost its agent",
            Self::FatalError => "the executor cannot run pods",
            Self::Swept => "the executor was started only to clear the node",
        })
    }
}
