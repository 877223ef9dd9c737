//! Spreads out the starting and stopping of sandboxes.

use std::pin::pin;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::machine::host_cores;

pub(crate) struct Turns {
    free: Semaphore,
    /// After this a call goes on without its turn, so that one that hangs holds up no other pod.
    longest: Duration,
}

impl Turns {
    /// More at once than keeps the processors busy makes the whole crowd slower, and the first of it much slower.
    pub(crate) fn for_starts() -> Self {
        let cpus = host_cores().unwrap_or(0);
        Self { free: Semaphore::new((2 * cpus).max(4) as usize), longest: Duration::from_secs(2) }
    }

    /// Given a hundred at once on a busy machine, containerd runs into its own timeouts, and leaves their shims running.
    pub(crate) fn for_stops() -> Self {
        Self { free: Semaphore::new(8), longest: Duration::from_secs(5) }
    }

    pub(crate) async fn take<T>(&self, call: impl Future<Output = T>) -> T {
        self.use_turn(self.free.acquire().await, call).await
    }

    /// `None` if it is called off while it waits. A call that has begun is always seen to its end.
    pub(super) async fn take_unless<T>(&self, off: &CancellationToken, call: impl Future<Output = T>) -> Option<T> {
        Some(self.use_turn(off.run_until_cancelled(self.free.acquire()).await?, call).await)
    }

    async fn use_turn<T>(&self, turn: impl Sized, call: impl Future<Output = T>) -> T {
        let mut call = pin!(call);
        if let Ok(answer) = tokio::time::timeout(self.longest, &mut call).await {
            return answer;
        }
        drop(turn);
        call.await
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{Instant, sleep};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_call_waits_for_a_turn_but_not_for_calls_that_hang() {
        let (turns, start) = (Turns::for_stops(), Instant::now());
        let at_once = turns.free.available_permits();
        let slow_call = |_| {
            turns.take(async {
                let began = start.elapsed();
                sleep(turns.longest * 100).await;
                began
            })
        };
        let began = futures::future::join_all((0..=at_once).map(slow_call)).await;
        assert_eq!(began[at_once - 1..], [Duration::ZERO, turns.longest]);
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_call_that_still_waits_can_be_called_off() {
        let (turns, off) = (Turns::for_starts(), CancellationToken::new());
        let at_once = turns.free.available_permits();
        let calls = futures::future::join_all((0..=at_once).map(|_| turns.take_unless(&off, sleep(turns.longest))));
        let (answers, ()) = tokio::join!(calls, async {
            sleep(turns.longest / 2).await;
            off.cancel();
        });
        assert_eq!(answers[at_once - 1..], [Some(()), None]);
    }
}
