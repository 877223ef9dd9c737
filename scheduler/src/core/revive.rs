//! When to send `REVIVE` and `SUPPRESS`, so that offers come only while something needs them.

use std::time::{Duration, Instant};

use super::calls;
use super::outbox::{Outbox, Timer};

/// Each `REVIVE` has every agent offered again. So while new pods keep coming, the gap between two doubles from a tenth
/// of its maximum. That maximum grows with the cluster, so that the master's work and the scheduler's do not.
const MAX_GAP: Duration = Duration::from_millis(500);
const MAX_GAP_PER_AGENT: Duration = Duration::from_millis(1);
/// A `REVIVE` is repeated, since one that brought no offer may have been lost, though a full cluster is likelier.
const FIRST_REPEAT: Duration = Duration::from_secs(30);
const LONGEST_REPEAT: Duration = Duration::from_secs(300);

#[derive(Default)]
pub(super) struct Reviver {
    suppressed: bool,
    last_revive: Option<Instant>,
    gap: Duration,
    /// Nothing new needs offers, so the next `REVIVE` only repeats the last.
    repeat_only: bool,
}

impl Reviver {
    /// When a `REVIVE` that is requested now will be sent.
    pub(super) fn next_revive(&self, now: Instant) -> Instant {
        self.last_revive.map_or(now, |last| now.max(last + self.gap))
    }

    pub(super) fn request(&mut self, now: Instant, out: &mut Outbox) {
        self.repeat_only = false;
        out.timers.set_no_later_than(Timer::Revive, self.next_revive(now));
    }

    pub(super) fn revive(&mut self, now: Instant, agent_count: usize, out: &mut Outbox) {
        let since_last = self.last_revive.replace(now).map(|last| now - last);
        let repeat_after = match since_last {
            Some(waited) if self.repeat_only => (waited * 2).min(LONGEST_REPEAT),
            _ => FIRST_REPEAT,
        };
        let max_gap = MAX_GAP.max(MAX_GAP_PER_AGENT * agent_count as u32);
        let in_a_row = since_last.is_some_and(|waited| waited <= 2 * self.gap.max(MAX_GAP));
        self.gap = if in_a_row { max_gap.min(2 * self.gap) } else { max_gap / 10 };
        (self.suppressed, self.repeat_only) = (false, true);
        out.call(calls::revive());
        out.timers.set(Timer::Revive, now + repeat_after);
    }

    pub(super) fn suppress(&mut self, out: &mut Outbox) {
        if !self.suppressed {
            self.suppressed = true;
            out.call(calls::suppress());
        }
    }

    pub(super) fn handle_offer(&mut self, now: Instant, offers_needed: bool, out: &mut Outbox) {
        // The offer may have been sent before a `REVIVE` that was lost, so the repeat is only postponed.
        if self.repeat_only {
            out.timers.set(Timer::Revive, now + LONGEST_REPEAT);
        }
        // An offer that nothing needs means that `SUPPRESS` was lost or is still on its way. Repeating it costs little.
        self.suppressed &= offers_needed;
    }
}
