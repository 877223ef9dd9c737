//! Spreads out the stopping of sandboxes. Given a hundred at once on a busy machine, containerd runs into its own
//! timeouts, and leaves their shims running.

use std::pin::pin;
use std::time::Duration;

use tokio::sync::Semaphore;

const AT_ONCE: usize = 8;
/// After this a call goes on without its turn, so that one that hangs holds up no other pod.
const LONGEST_TURN: Duration = Duration::from_secs(5);

pub(crate) struct Turns(Semaphore);

impl Default for Turns {
    fn default() -> Self {
        Self(Semaphore::new(AT_ONCE))
    }
}

impl Turns {
    pub(super) async fn take<T>(&self, call: impl Future<Output = T>) -> T {
        let (mut call, turn) = (pin!(call), self.0.acquire().await);
        if let Ok(answer) = tokio::time::timeout(LONGEST_TURN, &mut call).await {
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
        let (turns, start) = (Turns::default(), Instant::now());
        let slow_call = |_| {
            turns.take(async {
                let began = start.elapsed();
                sleep(LONGEST_TURN * 100).await;
                began
            })
        };
        let began = futures::future::join_all((0..=AT_ONCE).map(slow_call)).await;
        assert_eq!(began[AT_ONCE - 1..], [Duration::ZERO, LONGEST_TURN]);
    }
}
