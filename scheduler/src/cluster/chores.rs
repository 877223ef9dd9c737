//! Which objects may need a write to the API server. What to write is decided only when its turn comes, from the state
//! of that moment, so a failed or outdated write needs no undoing.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use mesolet_daemon::Backoff;

use crate::core::Timers;

const MAX_UNDER_WAY: usize = 32;
const RETRY: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(10));

/// At most one write to an object is under way, which keeps them in order.
pub(super) struct Chores<K> {
    queue: VecDeque<K>,
    queued: BTreeSet<K>,
    under_way: BTreeSet<K>,
    failing: BTreeMap<K, Backoff>,
    retries: Timers<K>,
}

impl<K> Default for Chores<K> {
    fn default() -> Self {
        let (queued, under_way) = (BTreeSet::new(), BTreeSet::new());
        Self { queue: VecDeque::new(), queued, under_way, failing: BTreeMap::new(), retries: Timers::default() }
    }
}

impl<K: Clone + Ord> Chores<K> {
    pub(super) fn touch(&mut self, key: &K) {
        if !self.under_way.contains(key) && !self.retries.is_set(key) && self.queued.insert(key.clone()) {
            self.queue.push_back(key.clone());
        }
    }

    pub(super) fn is_under_way(&self, key: &K) -> bool {
        self.under_way.contains(key)
    }

    /// The next write that `decide` finds necessary. The caller reports its end with [`Self::done`].
    pub(super) fn next<W>(&mut self, now: Instant, mut decide: impl FnMut(&K) -> Option<W>) -> Option<(K, W)> {
        while let Some(key) = self.retries.pop_due(now) {
            self.touch(&key);
        }
        while self.under_way.len() < MAX_UNDER_WAY {
            let key = self.queue.pop_front()?;
            self.queued.remove(&key);
            if let Some(write) = decide(&key) {
                self.under_way.insert(key.clone());
                return Some((key, write));
            }
            self.failing.remove(&key);
        }
        None
    }

    pub(super) fn done(&mut self, now: Instant, key: &K, succeeded: bool) {
        self.under_way.remove(key);
        if succeeded {
            self.failing.remove(key);
            self.touch(key);
        } else {
            self.retries.set(key.clone(), now + self.failing.entry(key.clone()).or_insert(RETRY).next_delay());
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.retries.next()
    }
}
