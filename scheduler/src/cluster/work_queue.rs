//! The objects that may need a write to the API server, like client-go's work queue.
//!
//! The queue holds only keys. The write is decided when its key comes up, from the state at that moment, so a failed or
//! outdated write never has to be undone. At most one write per object is in flight, which keeps them in order.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use mesolet_daemon::Backoff;

use crate::core::Timers;

const MAX_IN_FLIGHT: usize = 32;
const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(10));

/// Holds the object as written, if the API server's answer includes it.
pub(super) type WriteResult<T> = Result<Option<T>, WriteFailed>;

/// The write may or may not have taken effect. Its cause has been logged.
pub(crate) struct WriteFailed;

pub(super) struct WorkQueue<K> {
    queue: VecDeque<K>,
    queued: BTreeSet<K>,
    /// These go before `queue`. One that is in both is decided twice, which is harmless.
    urgent: VecDeque<K>,
    queued_urgent: BTreeSet<K>,
    in_flight: BTreeSet<K>,
    backoffs: BTreeMap<K, Backoff>,
    retries: Timers<K>,
}

impl<K> Default for WorkQueue<K> {
    fn default() -> Self {
        let (queue, queued, urgent, queued_urgent, in_flight, backoffs, retries) = Default::default();
        Self { queue, queued, urgent, queued_urgent, in_flight, backoffs, retries }
    }
}

impl<K: Clone + Ord> WorkQueue<K> {
    /// A key that is in flight or backing off is queued again afterwards anyway.
    pub(super) fn add(&mut self, key: &K) {
        if !self.in_flight.contains(key) && !self.retries.is_set(key) && self.queued.insert(key.clone()) {
            self.queue.push_back(key.clone());
        }
    }

    /// As [`Self::add`], but ahead of the keys added by that, and without waiting for a back-off to end.
    pub(super) fn add_first(&mut self, key: &K) {
        self.retries.cancel(key);
        if !self.in_flight.contains(key) && self.queued_urgent.insert(key.clone()) {
            self.urgent.push_back(key.clone());
        }
    }

    /// How many keys wait, are in flight, or have failed.
    pub(super) fn len(&self) -> usize {
        self.queued.len() + self.queued_urgent.len() + self.in_flight.len() + self.retries.len()
    }

    pub(super) fn in_flight(&self) -> impl Iterator<Item = &K> {
        self.in_flight.iter()
    }

    pub(super) fn is_in_flight(&self, key: &K) -> bool {
        self.in_flight.contains(key)
    }

    /// The next key for which `decide` returns a write. The caller reports the write's end with [`Self::done`].
    pub(super) fn next<W>(&mut self, now: Instant, mut decide: impl FnMut(&K) -> Option<W>) -> Option<(K, W)> {
        while let Some(key) = self.retries.pop_due(now) {
            self.add(&key);
        }
        while self.in_flight.len() < MAX_IN_FLIGHT {
            let key = match self.urgent.pop_front() {
                Some(key) => self.queued_urgent.take(&key)?,
                None => self.queued.take(&self.queue.pop_front()?)?,
            };
            if self.in_flight.contains(&key) || self.retries.is_set(&key) {
                continue;
            }
            if let Some(write) = decide(&key) {
                self.in_flight.insert(key.clone());
                return Some((key, write));
            }
            self.backoffs.remove(&key);
        }
        None
    }

    pub(super) fn done(&mut self, now: Instant, key: &K, succeeded: bool) {
        self.in_flight.remove(key);
        if succeeded {
            self.backoffs.remove(key);
            self.add(key);
        } else {
            self.retries.set(key.clone(), now + self.backoffs.entry(key.clone()).or_insert(RETRY_BACKOFF).next_delay());
        }
    }

    pub(super) fn next_retry(&self) -> Option<Instant> {
        self.retries.next()
    }
}
