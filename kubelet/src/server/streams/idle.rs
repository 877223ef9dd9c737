//! When a connection has been silent for too long. Only data counts: kubectl pings for as long as it runs.

use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

use crate::sync::lock;

pub(super) struct Idle {
    /// Zero for none.
    limit: Duration,
    last: Mutex<Instant>,
}

impl Idle {
    pub(super) fn new(limit: Duration) -> Self {
        Self { limit, last: Mutex::new(Instant::now()) }
    }

    pub(super) fn touch(&self) {
        *lock(&self.last) = Instant::now();
    }

    /// Completes once the limit, and `grace` beyond it, have passed since the last touch.
    pub(super) async fn expired(&self, grace: Duration) {
        if self.limit.is_zero() {
            return std::future::pending().await;
        }
        loop {
            let silent = lock(&self.last).elapsed();
            match self.limit.saturating_add(grace).saturating_sub(silent) {
                Duration::ZERO => return,
                left => tokio::time::sleep(left).await,
            }
        }
    }

    pub(super) fn message(&self) -> String {
        let limit = mesolet_daemon::duration::format(self.limit);
        format!("nothing was sent for {limit}, the node's --streaming-connection-idle-timeout")
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{sleep, timeout};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_limit_counts_from_the_last_touch_and_zero_is_none() {
        const HOUR: Duration = Duration::from_secs(3600);
        let (idle, start) = (Idle::new(4 * HOUR), Instant::now());
        tokio::join!(idle.expired(Duration::ZERO), async {
            sleep(3 * HOUR).await;
            idle.touch();
        });
        assert_eq!(start.elapsed().as_secs(), 7 * 3600);
        assert!(timeout(1000 * HOUR, Idle::new(Duration::ZERO).expired(Duration::ZERO)).await.is_err());
    }
}
