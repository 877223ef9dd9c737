//! Time, for the planner: deadlines, and things that are tried until they work.

use std::time::Duration;

use jiff::Timestamp;

use super::{Action, Plan};
use crate::Severity;

/// One run of the planner.
pub(super) struct Step {
    pub(super) now: Timestamp,
    pub(super) plan: Plan,
}

impl Step {
    pub(super) fn act(&mut self, action: Action) {
        self.plan.actions.push(action);
    }

    /// Whether `time` has come. If not, the planner runs again when it does.
    pub(super) fn reached(&mut self, time: Timestamp) -> bool {
        if time > self.now {
            self.plan.wake = Some(self.plan.wake.map_or(time, |wake| wake.min(time)));
        }
        time <= self.now
    }
}

pub(super) fn after(time: Timestamp, wait: Duration) -> Timestamp {
    time.checked_add(wait).unwrap_or(Timestamp::MAX)
}

/// Zero if `end` is not later.
pub(super) fn between(start: Timestamp, end: Timestamp) -> Duration {
    Duration::try_from(end.duration_since(start)).unwrap_or_default()
}

pub(super) fn normal(container: Option<&str>, reason: &'static str, message: impl Into<String>) -> Action {
    let container = container.map(str::to_owned);
    Action::Record { container, severity: Severity::Normal, reason, message: message.into() }
}

pub(super) fn warning(container: Option<&str>, reason: &'static str, message: impl Into<String>) -> Action {
    let container = container.map(str::to_owned);
    Action::Record { container, severity: Severity::Warning, reason, message: message.into() }
}

/// Waits that double.
#[derive(Clone, Copy)]
pub(super) struct Pace {
    pub(super) first: Duration,
    pub(super) longest: Duration,
}

impl Pace {
    /// For what the node itself failed to do. Upstream tries again every ten seconds.
    pub(super) const RETRY: Self = Self { first: Duration::from_millis(250), longest: Duration::from_secs(10) };
    /// For what the pod's owner must put right. Each try records an event.
    pub(super) const PATIENT: Self = Self { first: Duration::from_secs(1), longest: Duration::from_secs(10) };
    pub(super) const PULL: Self = Self { first: Duration::from_secs(10), longest: Duration::from_secs(300) };

    pub(super) fn next(self, last: Duration) -> Duration {
        last.saturating_mul(2).max(self.first).min(self.longest)
    }
}

#[derive(Debug, Default)]
pub(super) struct Effort {
    busy: bool,
    not_before: Option<Timestamp>,
    wait: Duration,
}

impl Effort {
    pub(super) fn under_way() -> Self {
        Self { busy: true, ..Self::default() }
    }

    pub(super) fn busy(&self) -> bool {
        self.busy
    }

    pub(super) fn has_failed(&self) -> bool {
        !self.wait.is_zero()
    }

    pub(super) fn is_due(&self, step: &mut Step) -> bool {
        !self.busy && self.not_before.is_none_or(|time| step.reached(time))
    }

    /// Whether to try now; if so, it is busy until it ends.
    pub(super) fn begin(&mut self, step: &mut Step) -> bool {
        let due = self.is_due(step);
        self.busy |= due;
        due
    }

    pub(super) fn end(&mut self, worked: bool, pace: Pace, now: Timestamp) {
        let wait = if worked { Duration::ZERO } else { pace.next(self.wait) };
        *self = Self { busy: false, not_before: (!worked).then(|| after(now, wait)), wait };
    }

    /// Something has changed that may make it work.
    pub(super) fn hurry(&mut self) {
        self.not_before = None;
    }
}
