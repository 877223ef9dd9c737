//! The idle timeout of a streaming connection. Only data resets it, because kubectl pings for as long as it runs.

use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

use crate::server::error::RequestError;
use crate::sync::lock;

pub(super) struct IdleTimer {
    /// Zero disables the timeout.
    limit: Duration,
    last_reset: Mutex<Instant>,
}

impl IdleTimer {
    pub(super) fn new(limit: Duration) -> Self {
        Self { limit, last_reset: Mutex::new(Instant::now()) }
    }

    pub(super) fn reset(&self) {
        *lock(&self.last_reset) = Instant::now();
    }

    /// Completes once the limit plus `grace` has passed since the last reset.
    pub(super) async fn expired(&self, grace: Duration) {
        if self.limit.is_zero() {
            return std::future::pending().await;
        }
        loop {
            let elapsed = lock(&self.last_reset).elapsed();
            match self.limit.saturating_add(grace).saturating_sub(elapsed) {
                Duration::ZERO => return,
                remaining => tokio::time::sleep(remaining).await,
            }
        }
    }

    pub(super) fn error(&self) -> RequestError {
        RequestError::IdleTimeout(self.limit)
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{sleep, timeout};

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    #[tokio::test(start_paused = true)]
    async fn the_limit_counts_from_the_last_reset() {
        let (idle, start) = (IdleTimer::new(4 * HOUR), Instant::now());
        tokio::join!(idle.expired(Duration::ZERO), async {
            sleep(3 * HOUR).await;
            idle.reset();
        });
        assert_eq!(start.elapsed().as_secs(), 7 * 3600);
    }

    #[tokio::test(start_paused = true)]
    async fn a_limit_of_zero_never_expires() {
        assert!(timeout(1000 * HOUR, IdleTimer::new(Duration::ZERO).expired(Duration::ZERO)).await.is_err());
    }
}
