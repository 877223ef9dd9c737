//! Operations that the planner retries, with exponential back-off, until they succeed.

use std::time::Duration;

use jiff::Timestamp;

use super::step::{PlanStep, after};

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
    in_progress: bool,
    not_before: Option<Timestamp>,
    delay: Duration,
}

impl RetryState {
    pub(super) fn begun() -> Self {
        Self { in_progress: true, ..Self::default() }
    }

    pub(super) fn in_progress(&self) -> bool {
        self.in_progress
    }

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
