//! Named deadlines, in order of time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

#[derive(Debug)]
pub(crate) struct Timers<K> {
    by_key: BTreeMap<Arc<K>, Instant>,
    by_time: BTreeSet<(Instant, Arc<K>)>,
}

impl<K> Default for Timers<K> {
    fn default() -> Self {
        Self { by_key: BTreeMap::new(), by_time: BTreeSet::new() }
    }
}

impl<K: Clone + Ord> Timers<K> {
    pub(crate) fn set(&mut self, key: K, time: Instant) {
        self.cancel(&key);
        let key = Arc::new(key);
        self.by_key.insert(key.clone(), time);
        self.by_time.insert((time, key));
    }

    /// Sets the timer, unless it is already set to an earlier time.
    pub(crate) fn set_no_later_than(&mut self, key: K, time: Instant) {
        if self.by_key.get(&key).is_none_or(|set| time < *set) {
            self.set(key, time);
        }
    }

    pub(crate) fn cancel(&mut self, key: &K) {
        if let Some((key, time)) = self.by_key.remove_entry(key) {
            self.by_time.remove(&(time, key));
        }
    }

    pub(crate) fn is_set(&self, key: &K) -> bool {
        self.by_key.contains_key(key)
    }

    pub(crate) fn len(&self) -> usize {
        self.by_key.len()
    }

    pub(crate) fn next(&self) -> Option<Instant> {
        self.by_time.first().map(|(time, _)| *time)
    }

    pub(crate) fn pop_due(&mut self, now: Instant) -> Option<K> {
        self.next().filter(|time| *time <= now)?;
        let (_, key) = self.by_time.pop_first()?;
        self.by_key.remove(&key);
        Some(Arc::unwrap_or_clone(key))
    }
}
