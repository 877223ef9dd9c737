//! Waiting for a condition, and saying what was still wrong if it never comes.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::Error;

const PATIENCE: Duration = Duration::from_secs(180);

/// An outer error ends the wait. An inner one says why it goes on.
pub(super) async fn until<T>(
    what: &str,
    mut look: impl AsyncFnMut() -> Result<Result<T, String>, Error>,
) -> Result<T, Error> {
    let start = Instant::now();
    loop {
        match look().await? {
            Ok(found) => return Ok(found),
            Err(last) if start.elapsed() > PATIENCE => {
                let last = if last.is_empty() { last } else { format!(" ({last})") };
                return Err(Error::Timeout { what: what.to_owned(), seconds: PATIENCE.as_secs(), last });
            }
            Err(_) => sleep((start.elapsed() / 4).clamp(Duration::from_millis(5), Duration::from_millis(200))).await,
        }
    }
}
