//! Shorthands for `Mutex` and `watch::Receiver`.

use std::sync::{Mutex, MutexGuard, PoisonError};

use tokio::sync::watch;

/// Locks the mutex even if an earlier holder panicked.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) trait WatchExt<T> {
    /// A clone of the latest value. Unlike `borrow`, it holds no lock.
    fn current(&self) -> T;
}

impl<T: Clone> WatchExt<T> for watch::Receiver<T> {
    fn current(&self) -> T {
        self.borrow().clone()
    }
}
