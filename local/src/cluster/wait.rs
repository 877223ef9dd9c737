//! Polling for a condition, with a timeout.

use std::fmt::Display;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::Error;

const TIMEOUT: Duration = Duration::from_secs(180);

pub(super) enum WaitState {
    Met,
    /// With a detail for the message of a timeout. It may be empty.
    Unmet(String),
}

impl From<bool> for WaitState {
    fn from(met: bool) -> Self {
        if met { Self::Met } else { Self::Unmet(String::new()) }
    }
}

impl<T, E: Display> From<Result<T, E>> for WaitState {
    fn from(result: Result<T, E>) -> Self {
        result.map_or_else(|error| Self::Unmet(error.to_string()), |_| Self::Met)
    }
}

/// An error from `check` ends the wait at once.
pub(super) async fn until(what: &str, mut check: impl AsyncFnMut() -> Result<WaitState, Error>) -> Result<(), Error> {
    let start = Instant::now();
    while let WaitState::Unmet(detail) = check().await? {
        if start.elapsed() > TIMEOUT {
            let detail = if detail.is_empty() { detail } else { format!(" ({detail})") };
            return Err(Error::Timeout { what: what.to_owned(), seconds: TIMEOUT.as_secs(), detail });
        }
        sleep((start.elapsed() / 4).clamp(Duration::from_millis(5), Duration::from_millis(200))).await;
    }
    Ok(())
}
