//! Limits how many sandboxes are started or stopped at once.

use std::pin::pin;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::machine::host_cores;

pub(crate) struct Throttle {
    permits: Semaphore,
    /// After this long a call releases its permit and continues, so that a call that hangs delays no other pod.
    max_hold: Duration,
}

impl Throttle {
    /// Starting more sandboxes than keep the processors busy slows all of them down, and the first ones the most.
    pub(crate) fn for_starts() -> Self {
        let cpus = host_cores().unwrap_or(0);
        Self { permits: Semaphore::new((2 * cpus).max(4) as usize), max_hold: Duration::from_secs(2) }
    }

    /// With a hundred stops at once on a busy machine, containerd hits its own timeouts and leaves shims running.
    pub(crate) fn for_stops() -> Self {
        Self { permits: Semaphore::new(8), max_hold: Duration::from_secs(5) }
    }

    pub(crate) async fn run<T>(&self, call: impl Future<Output = T>) -> T {
        self.run_with_permit(self.permits.acquire().await, call).await
    }

    /// `None` if it is cancelled while it waits for a permit. A call that has begun always runs to its end.
    pub(crate) async fn run_or_cancel<F: Future>(&self, cancel: &CancellationToken, call: F) -> Option<F::Output> {
        Some(self.run_with_permit(cancel.run_until_cancelled(self.permits.acquire()).await?, call).await)
    }

    async fn run_with_permit<T>(&self, permit: impl Sized, call: impl Future<Output = T>) -> T {
        let mut call = pin!(call);
        if let Ok(result) = tokio::time::timeout(self.max_hold, &mut call).await {
            return result;
        }
        drop(permit);
        call.await
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{Instant, sleep};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_call_waits_for_a_permit_but_not_for_calls_that_hang() {
        let (throttle, start) = (Throttle::for_stops(), Instant::now());
        let at_once = throttle.permits.available_permits();
        let slow_call = |_| {
            throttle.run(async {
                let began = start.elapsed();
                sleep(throttle.max_hold * 100).await;
                began
            })
        };
        let began = futures::future::join_all((0..=at_once).map(slow_call)).await;
        assert_eq!(began[at_once - 1..], [Duration::ZERO, throttle.max_hold]);
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_call_that_still_waits_can_be_cancelled() {
        let (throttle, cancel) = (Throttle::for_starts(), CancellationToken::new());
        let at_once = throttle.permits.available_permits();
        let calls =
            futures::future::join_all((0..=at_once).map(|_| throttle.run_or_cancel(&cancel, sleep(throttle.max_hold))));
        let (results, ()) = tokio::join!(calls, async {
            sleep(throttle.max_hold / 2).await;
            cancel.cancel();
        });
        assert_eq!(results[at_once - 1..], [Some(()), None]);
    }
}
