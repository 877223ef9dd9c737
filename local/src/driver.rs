//! Runs a state machine: gives it the time, carries out its actions in order, and wakes it at its deadline.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use tokio::sync::Notify;

/// Time since the Unix epoch. It is read from the wall clock once, and never goes back.
pub(crate) type Time = Duration;

/// Never reused while the process lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ConnectionId(pub u64);

/// A state machine, with the I/O that carries out its actions.
pub(crate) trait Shell: Send + 'static {
    /// Sets the state machine's time, and handles the deadlines that have passed.
    fn handle_timeout(&mut self, now: Time);
    fn perform_actions(&mut self);
    fn poll_timeout(&self) -> Option<Time>;
}

pub(crate) struct Driver<S> {
    shell: Mutex<S>,
    origin: (Instant, Time),
    deadline_changed: Notify,
}

pub(crate) fn wall_clock() -> Time {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

impl<S: Shell> Driver<S> {
    pub(crate) fn new(shell: S) -> Self {
        Self { shell: Mutex::new(shell), origin: (Instant::now(), wall_clock()), deadline_changed: Notify::new() }
    }

    fn now(&self) -> Time {
        self.origin.1 + self.origin.0.elapsed()
    }

    fn step<T>(&self, act: impl FnOnce(&mut S) -> T) -> T {
        let mut shell = self.shell.lock().unwrap_or_else(PoisonError::into_inner);
        shell.handle_timeout(self.now());
        let result = act(&mut shell);
        shell.perform_actions();
        result
    }

    /// Gives the state machine an input, and carries out the actions that follow.
    pub(crate) fn with<T>(&self, act: impl FnOnce(&mut S) -> T) -> T {
        let result = self.step(act);
        self.deadline_changed.notify_one();
        result
    }

    /// Wakes the state machine at each of its deadlines. Never returns.
    pub(crate) async fn run_timer(self: Arc<Self>) {
        loop {
            let wait =
                self.step(|shell| shell.poll_timeout()).map_or(Duration::MAX, |at| at.saturating_sub(self.now()));
            _ = tokio::time::timeout(wait.min(Duration::from_secs(3600)), self.deadline_changed.notified()).await;
        }
    }
}
