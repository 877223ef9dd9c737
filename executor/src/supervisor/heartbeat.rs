//! Detects that the child or the warden has stopped sending heartbeats.

use std::time::{Duration, Instant};

use crate::handover::MAX_MISSED_HEARTBEATS;

pub(super) struct Heartbeat {
    /// `None` if hang detection is off.
    interval: Option<Duration>,
    last_check: Instant,
    missed: u32,
}

impl Heartbeat {
    pub(super) fn new(interval: Option<Duration>, now: Instant) -> Self {
        Self { interval, last_check: now, missed: 0 }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.interval.map(|interval| self.last_check + interval)
    }

    /// Returns true once for each `--hang-timeout` in which no message was `received`.
    pub(super) fn has_stopped(&mut self, received: bool, now: Instant) -> bool {
        if !received && self.deadline().is_none_or(|due| now < due) {
            return false;
        }
        self.last_check = now;
        self.missed = if received { 0 } else { (self.missed + 1) % MAX_MISSED_HEARTBEATS };
        !received && self.missed == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn four_missed_beats_in_a_row_are_a_hang_and_one_long_pause_of_the_machine_is_not() {
        let start = Instant::now();
        let mut heartbeat = Heartbeat::new(Some(Duration::from_secs(10)), start);
        let checks = [1000, 1001, 1005, 1011, 1021, 1031, 1041, 1042];
        let stopped = checks.map(|second| heartbeat.has_stopped(second == 1001, start + Duration::from_secs(second)));
        assert_eq!(stopped, [false, false, false, false, false, false, true, false]);
    }
}
