//! The planner's timing: one pass with its next deadline, and the exponential back-off of failed actions.

use std::time::Duration;

use jiff::Timestamp;

use super::Action;

/// One call of `Planner::poll_actions`: its time, and the actions and the next deadline that it collects.
pub(super) struct PlanStep {
    pub(super) now: Timestamp,
    pub(super) actions: Vec<Action>,
    /// The earliest future time that [`Self::reached`] was asked about.
    pub(super) timeout: Option<Timestamp>,
}

impl PlanStep {
    pub(super) fn push(&mut self, action: Action) {
        self.actions.push(action);
    }

    /// Whether `time` has passed. If it has not, the planner is polled again at that time.
    pub(super) fn reached(&mut self, time: Timestamp) -> bool {
        if time > self.now {
            self.timeout = Some(self.timeout.map_or(time, |timeout| timeout.min(time)));
        }
        time <= self.now
    }
}

pub(super) fn after(time: Timestamp, wait: Duration) -> Timestamp {
    time.checked_add(wait).unwrap_or(Timestamp::MAX)
}

/// Zero if `end` is not later than `start`.
pub(super) fn between(start: Timestamp, end: Timestamp) -> Duration {
    Duration::try_from(end.duration_since(start)).unwrap_or_default()
}

/// A delay that doubles after each failure.
#[derive(Clone, Copy)]
pub(super) struct RetryPolicy {
    pub(super) first: Duration,
    pub(super) max: Duration,
}

impl RetryPolicy {
    /// For failures of the node or its runtime. Upstream retries every ten seconds.
    pub(super) const NODE_FAILURE: Self = Self { first: Duration::from_millis(250), max: Duration::from_secs(10) };
    /// For failures that the pod's owner may have to fix. Slower, because each attempt records an event.
    pub(super) const POD_FAILURE: Self = Self { first: Duration::from_secs(1), max: Duration::from_secs(10) };
    pub(super) const PULL: Self = Self { first: Duration::from_secs(10), max: Duration::from_secs(300) };

    pub(super) fn next(self, last: Duration) -> Duration {
        last.saturating_mul(2).max(self.first).min(self.max)
    }
}

/// One operation: whether an attempt is in progress, and when the next may begin.
#[derive(Debug, Default)]
pub(super) struct RetryState {
    pub(super) in_progress: bool,
    not_before: Option<Timestamp>,
    delay: Duration,
}

impl RetryState {
    pub(super) fn has_failed(&self) -> bool {
        !self.delay.is_zero()
    }

    pub(super) fn is_due(&self, step: &mut PlanStep) -> bool {
        !self.in_progress && self.not_before.is_none_or(|time| step.reached(time))
    }

    /// Begins an attempt if one is due, and returns whether it did. The attempt lasts until [`Self::end`].
    pub(super) fn begin(&mut self, step: &mut PlanStep) -> bool {
        let due = self.is_due(step);
        self.in_progress |= due;
        due
    }

    pub(super) fn end(&mut self, succeeded: bool, policy: RetryPolicy, now: Timestamp) {
        let delay = if succeeded { Duration::ZERO } else { policy.next(self.delay) };
        *self = Self { in_progress: false, not_before: (!succeeded).then(|| after(now, delay)), delay };
    }

    /// Allows the next attempt at once, because something has changed that may let it succeed.
    pub(super) fn skip_backoff(&mut self) {
        self.not_before = None;
    }
}
