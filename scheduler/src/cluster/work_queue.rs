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
    in_flight: BTreeSet<K>,
    backoffs: BTreeMap<K, Backoff>,
    retries: Timers<K>,
}

impl<K> Default for WorkQueue<K> {
    fn default() -> Self {
        let (queued, in_flight) = (BTreeSet::new(), BTreeSet::new());
        Self { queue: VecDeque::new(), queued, in_flight, backoffs: BTreeMap::new(), retries: Timers::default() }
    }
}

impl<K: Clone + Ord> WorkQueue<K> {
    /// A key that is in flight or backing off is queued again afterwards anyway.
    pub(super) fn add(&mut self, key: &K) {
        if !self.in_flight.contains(key) && !self.retries.is_set(key) && self.queued.insert(key.clone()) {
            self.queue.push_back(key.clone());
        }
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
            let key = self.queue.pop_front()?;
            self.queued.remove(&key);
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
