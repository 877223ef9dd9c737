//! Runs a state machine: gives it the time, carries out its actions in order, and wakes it at its deadline.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use tokio::sync::Notify;

/// Time since the Unix epoch. It is read from the wall clock once, and never goes back.
pub(crate) type Time = Duration;

/// Names one connection for as long as the process lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Connection(pub u64);

/// A state machine together with what carries out its actions.
pub(crate) trait Shell: Send + 'static {
    /// Sets the time, and does what has fallen due.
    fn advance(&mut self, now: Time);
    fn carry_out(&mut self);
    fn deadline(&self) -> Option<Time>;
}

pub(crate) struct Driver<S> {
    shell: Mutex<S>,
    origin: (Instant, Time),
    stirred: Notify,
}

pub(crate) fn wall_clock() -> Time {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

impl<S: Shell> Driver<S> {
    pub(crate) fn new(shell: S) -> Self {
        Self { shell: Mutex::new(shell), origin: (Instant::now(), wall_clock()), stirred: Notify::new() }
    }

    fn now(&self) -> Time {
        self.origin.1 + self.origin.0.elapsed()
    }

    fn step<T>(&self, act: impl FnOnce(&mut S) -> T) -> T {
        let mut shell = self.shell.lock().unwrap_or_else(PoisonError::into_inner);
        shell.advance(self.now());
        let result = act(&mut shell);
        shell.carry_out();
        result
    }

    pub(crate) fn with<T>(&self, act: impl FnOnce(&mut S) -> T) -> T {
        let result = self.step(act);
        self.stirred.notify_one();
        result
    }

    /// Never returns.
    pub(crate) async fn keep_time(self: Arc<Self>) {
        loop {
            let wait = self.step(|shell| shell.deadline()).map_or(Duration::MAX, |at| at.saturating_sub(self.now()));
            _ = tokio::time::timeout(wait.min(Duration::from_secs(3600)), self.stirred.notified()).await;
        }
    }
}
