//! One pass of the planner: the current time, the actions decided so far, and the next deadline.

use std::time::Duration;

use jiff::Timestamp;

use super::Action;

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
