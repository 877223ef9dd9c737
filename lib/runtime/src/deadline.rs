//! Deadlines for calls to a runtime.

use std::time::Duration;

use crate::{Error, Result};

/// The deadline of a call that has no reason to take long; upstream's `--runtime-request-timeout`.
pub(crate) const DEADLINE: Duration = Duration::from_secs(120);

/// The pause before a call to a daemon on this machine is repeated.
pub(crate) const RETRY_PERIOD: Duration = Duration::from_millis(250);

/// Fails `call` with `Unavailable` after `limit`. `verb` completes "did not answer when asked to".
pub(crate) async fn with_deadline<T>(limit: Duration, verb: &str, call: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(limit, call).await.unwrap_or_else(|_| {
        let seconds = limit.as_secs();
        Err(Error::Unavailable(format!("the container runtime did not answer in {seconds} s when asked to {verb}")))
    })
}

/// Rounds up: runtimes count in whole seconds, and a process must get its full grace period.
pub(crate) fn whole_seconds(duration: Duration) -> i32 {
    duration.as_nanos().div_ceil(1_000_000_000).try_into().unwrap_or(i32::MAX)
}
