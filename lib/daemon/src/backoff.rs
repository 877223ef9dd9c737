//! Exponential backoff, with or without jitter.

use std::time::Duration;

/// Delays that double up to a ceiling. It holds no clock, so a pure core can own one as long as it uses no jitter.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Backoff {
    initial: Duration,
    ceiling: Duration,
    next: Duration,
}

impl Backoff {
    pub const fn new(initial: Duration, ceiling: Duration) -> Self {
        Self { initial, ceiling, next: initial }
    }

    /// The next delay, exactly: `initial`, twice that, and so on.
    pub fn next_delay(&mut self) -> Duration {
        let delay = self.next.min(self.ceiling);
        self.next = delay.saturating_mul(2);
        delay
    }

    /// The next delay, shortened at random by up to half, so that clients that failed together do not retry together.
    pub fn next_jittered(&mut self) -> Duration {
        const STEPS: u32 = 1021;
        let delay = self.next_delay();
        delay - delay / (2 * STEPS) * fastrand::u32(..STEPS)
    }

    pub fn reset(&mut self) {
        self.next = self.initial;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_ceiling_and_start_over_on_reset() {
        let mut backoff = Backoff::new(Duration::from_secs(10), Duration::from_secs(50));
        assert_eq!([(); 5].map(|()| backoff.next_delay().as_secs()), [10, 20, 40, 50, 50]);
        backoff.reset();
        assert_eq!(backoff.next_delay().as_secs(), 10);
    }

    #[test]
    fn jitter_spreads_over_the_upper_half() {
        let second = Duration::from_secs(1);
        fastrand::seed(1);
        let delays = Vec::from_iter((0..20_000).map(|_| Backoff::new(second, second).next_jittered().as_millis()));
        assert_eq!((delays.iter().min(), delays.iter().max()), (Some(&500), Some(&1000)));
    }

    #[test]
    fn an_unbounded_ceiling_does_not_overflow() {
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::MAX);
        assert!((0..100).map(|_| backoff.next_jittered()).last() >= Some(Duration::MAX / 2));
    }
}
