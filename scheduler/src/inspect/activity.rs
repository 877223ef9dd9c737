//! Offers and launches over the last ten minutes, counted in buckets of time.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Serialize;

const BUCKET_SECONDS: i64 = 10;
const BUCKETS: i64 = 60;

/// The recent buckets, by their index since 1970.
#[derive(Default)]
pub(super) struct Activity(BTreeMap<i64, Bucket>);

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(super) struct Bucket {
    pub(super) offers: u64,
    pub(super) launches: u64,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ActivitySeries {
    step_seconds: i64,
    /// Oldest first. The last bucket is still filling.
    steps: Vec<Bucket>,
}

impl Activity {
    pub(super) fn bucket_at(&mut self, now: Timestamp) -> &mut Bucket {
        let index = now.as_second() / BUCKET_SECONDS;
        self.0.retain(|old, _| (index - BUCKETS..=index).contains(old));
        self.0.entry(index).or_default()
    }

    pub(super) fn series(&self, now: Timestamp) -> ActivitySeries {
        let last = now.as_second() / BUCKET_SECONDS;
        let bucket = |index| self.0.get(&index).copied().unwrap_or_default();
        ActivitySeries { step_seconds: BUCKET_SECONDS, steps: (last - BUCKETS + 1..=last).map(bucket).collect() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_add_up_within_a_bucket_and_old_buckets_are_dropped() {
        let (mut activity, at) = (Activity::default(), |second| Timestamp::from_second(second).unwrap());
        for second in [0, 1000, 1009, 1020] {
            activity.bucket_at(at(second)).offers += 2;
            activity.bucket_at(at(second)).launches += 1;
        }
        let steps = activity.series(at(1030)).steps;
        assert_eq!(Vec::from_iter(steps.iter().map(|bucket| bucket.offers))[55..], [0, 4, 0, 2, 0]);
        assert_eq!((steps.iter().map(|bucket| bucket.launches).sum::<u64>(), activity.0.len()), (3, 2));
    }
}
