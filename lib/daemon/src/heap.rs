//! Keeps a long-running process from holding on to memory that it has freed. Only glibc needs it.

use std::time::{Duration, Instant};

const IDLE_TIME: Duration = Duration::from_secs(2);
const MAX_BURST: Duration = Duration::from_secs(60);

/// Decides when to [`release`] memory: once work has paused for two seconds, or has gone on for a minute.
#[derive(Debug, Default)]
pub struct IdleTimer {
    /// The times of the first and the latest activity in the current burst.
    burst: Option<(Instant, Instant)>,
}

impl IdleTimer {
    pub fn record_activity(&mut self, now: Instant) {
        self.burst = Some((self.burst.map_or(now, |(first, _)| first), now));
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.burst.map(|(first, latest)| (latest + IDLE_TIME).min(first + MAX_BURST))
    }

    /// Returns true once for each burst, when the deadline has passed.
    pub fn poll_due(&mut self, now: Instant) -> bool {
        self.deadline().is_some_and(|time| time <= now) && self.burst.take().is_some()
    }
}

/// Call before any thread starts. By default threads spread over eight arenas per core, each of which keeps its own peak.
pub fn share_between_threads() {
    #[cfg(target_env = "gnu")]
    #[allow(unsafe_code, reason = "the allocator has no safe interface")]
    // SAFETY: it takes no pointer, and no other thread is allocating.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 2);
    }
}

/// Gives free pages back to the system. It walks the heap, so call it after a burst of work and not during one.
pub fn release() {
    #[cfg(target_env = "gnu")]
    #[allow(unsafe_code, reason = "the allocator has no safe interface")]
    // SAFETY: it takes no pointer, and locks each heap while it works.
    unsafe {
        libc::malloc_trim(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_timer_fires_once_after_a_pause_and_also_when_work_never_pauses() {
        let (mut timer, start) = (IdleTimer::default(), Instant::now());
        let second = |number| start + Duration::from_secs(number);
        let fired = (0..100).filter(|&number| {
            timer.record_activity(second(number));
            timer.poll_due(second(number))
        });
        assert_eq!(Vec::from_iter(fired), [60]);
        assert_eq!([100, 101, 102].map(|number| timer.poll_due(second(number))), [false, true, false]);
    }
}
