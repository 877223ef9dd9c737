//! Offers and launches over the last minutes.

use std::collections::VecDeque;

use jiff::Timestamp;
use serde::Serialize;

const STEP_SECONDS: i64 = 10;
const STEPS: i64 = 60;

/// Only the steps in which something happened, by their number since 1970.
#[derive(Default)]
pub(super) struct Activity(VecDeque<(i64, Step)>);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub(super) struct Step {
    pub(super) offers: u64,
    pub(super) launches: u64,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Series {
    step_seconds: i64,
    /// The last is the present one.
    steps: Vec<Step>,
}

impl Activity {
    pub(super) fn add(&mut self, now: Timestamp, more: Step) {
        let number = now.as_second() / STEP_SECONDS;
        match self.0.back_mut() {
            _ if more == Step::default() => {}
            Some((last, step)) if *last == number => {
                *step = Step { offers: step.offers + more.offers, launches: step.launches + more.launches };
            }
            _ => {
                self.0.retain(|(old, _)| (number - STEPS..number).contains(old));
                self.0.push_back((number, more));
            }
        }
    }

    pub(super) fn series(&self, now: Timestamp) -> Series {
        let last = now.as_second() / STEP_SECONDS;
        let step = |number| self.0.iter().find(|(it, _)| *it == number).map(|(_, step)| *step).unwrap_or_default();
        Series { step_seconds: STEP_SECONDS, steps: (last - STEPS + 1..=last).map(step).collect() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_add_up_leave_gaps_and_age_out() {
        let (mut activity, at) = (Activity::default(), |second| Timestamp::from_second(second).unwrap());
        for second in [0, 1000, 1009, 1020] {
            activity.add(at(second), Step { offers: 2, launches: 1 });
        }
        let steps = activity.series(at(1030)).steps;
        assert_eq!(Vec::from_iter(steps.iter().map(|step| step.offers))[55..], [0, 4, 0, 2, 0]);
        assert_eq!((steps.iter().map(|step| step.launches).sum::<u64>(), activity.0.len()), (3, 2));
    }
}
