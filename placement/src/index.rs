//! The indexes that keep the cost of placing a pod from growing with the cluster.

use std::collections::{BTreeMap, BTreeSet};

use mesolet_pod::selector::{Labels, Selector};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Delta {
    Add,
    Remove,
}

/// A count for each name, with a fast lookup of the lowest count.
#[derive(Default)]
pub(crate) struct Counter {
    /// A name whose count is zero has no entry.
    counts: BTreeMap<String, u32>,
    /// How many names have each count.
    histogram: BTreeMap<u32, u32>,
}

impl Counter {
    pub(crate) fn apply(&mut self, name: &str, change: Delta) {
        let before = self.get(name);
        let after = if change == Delta::Add { before + 1 } else { before.saturating_sub(1) };
        if let Some(names) = self.histogram.remove(&before).filter(|names| *names > 1) {
            self.histogram.insert(before, names - 1);
        }
        if after == 0 {
            self.counts.remove(name);
        } else {
            self.counts.insert(name.to_owned(), after);
            *self.histogram.entry(after).or_default() += 1;
        }
    }

    pub(crate) fn get(&self, name: &str) -> u32 {
        self.counts.get(name).copied().unwrap_or(0)
    }

    /// How many names have a count above zero.
    pub(crate) fn len(&self) -> usize {
        self.counts.len()
    }

    /// The lowest count above zero, or zero if there is none.
    pub(crate) fn min(&self) -> u32 {
        self.histogram.keys().next().copied().unwrap_or(0)
    }
}

impl<'a> FromIterator<&'a str> for Counter {
    fn from_iter<I: IntoIterator<Item = &'a str>>(names: I) -> Self {
        let mut counter = Self::default();
        names.into_iter().for_each(|name| counter.apply(name, Delta::Add));
        counter
    }
}

/// The items that have one label. `One` saves memory: every node has labels that no other has, and a `BTreeSet`
/// allocates for eleven items at once.
pub(crate) enum IndexBucket<T> {
    One(T),
    Many(BTreeSet<T>),
}

impl<T> IndexBucket<T> {
    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        let (one, many) = match self {
            Self::One(item) => (Some(item), None),
            Self::Many(items) => (None, Some(items)),
        };
        one.into_iter().chain(many.into_iter().flatten())
    }
}

/// Finds items by their labels.
pub(crate) struct LabelIndex<T>(BTreeMap<String, BTreeMap<String, IndexBucket<T>>>);

impl<T> Default for LabelIndex<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T: Ord + Clone> LabelIndex<T> {
    pub(crate) fn apply(&mut self, key: &str, value: &str, item: &T, change: Delta) {
        let values = self.0.entry(key.to_owned()).or_default();
        match (change, values.get_mut(value)) {
            (Delta::Add, Some(IndexBucket::Many(items))) => _ = items.insert(item.clone()),
            (Delta::Add, Some(one)) => *one = IndexBucket::Many(one.iter().chain([item]).cloned().collect()),
            (Delta::Add, None) => _ = values.insert(value.to_owned(), IndexBucket::One(item.clone())),
            (Delta::Remove, Some(IndexBucket::Many(items))) if items.len() > 1 => _ = items.remove(item),
            (Delta::Remove, Some(last)) if last.iter().all(|only| only == item) => _ = values.remove(value),
            (Delta::Remove, _) => {}
        }
        if values.is_empty() {
            self.0.remove(key);
        }
    }

    pub(crate) fn get(&self, key: &str, value: &str) -> Option<&IndexBucket<T>> {
        self.0.get(key)?.get(value)
    }

    /// The smallest buckets that together hold every item that can match. `None` if the selector has no anchor, which
    /// is a key that it requires to have one of some values.
    pub(crate) fn candidates(&self, selector: &Selector) -> Option<Vec<&IndexBucket<T>>> {
        selector.required_values().map(|anchor| self.buckets(anchor)).min_by_key(|buckets| total_len(buckets))
    }

    fn buckets(&self, (key, values): (&str, &BTreeSet<String>)) -> Vec<&IndexBucket<T>> {
        values.iter().filter_map(|value| self.get(key, value)).collect()
    }
}

pub(crate) fn total_len<T>(buckets: &[&IndexBucket<T>]) -> usize {
    buckets.iter().map(|bucket| if let IndexBucket::Many(items) = bucket { items.len() } else { 1 }).sum()
}

/// Finds, among items that each have a selector, the few whose selector may match some labels.
pub(crate) struct SelectorIndex<T> {
    anchored: LabelIndex<T>,
    unanchored: BTreeSet<T>,
}

impl<T> Default for SelectorIndex<T> {
    fn default() -> Self {
        Self { anchored: LabelIndex::default(), unanchored: BTreeSet::new() }
    }
}

impl<T: Ord + Clone> SelectorIndex<T> {
    /// Indexes the item by the anchor that has the fewest items, since many selectors share one such as `tier: web`.
    pub(crate) fn add(&mut self, selector: &Selector, item: &T) {
        match selector.required_values().min_by_key(|anchor| total_len(&self.anchored.buckets(*anchor))) {
            Some((key, values)) => values.iter().for_each(|value| self.anchored.apply(key, value, item, Delta::Add)),
            None => _ = self.unanchored.insert(item.clone()),
        }
    }

    pub(crate) fn remove(&mut self, selector: &Selector, item: &T) {
        self.unanchored.remove(item);
        for (key, values) in selector.required_values() {
            values.iter().for_each(|value| self.anchored.apply(key, value, item, Delta::Remove));
        }
    }

    /// Gives no item twice.
    pub(crate) fn candidates<'a>(&'a self, labels: &'a Labels) -> impl Iterator<Item = &'a T> {
        let buckets = labels.iter().filter_map(|(key, value)| self.anchored.get(key, value));
        buckets.flat_map(IndexBucket::iter).chain(&self.unanchored)
    }
}

/// Sets or removes an entry, and returns whether anything changed.
pub(crate) fn set_or_remove<K: Ord, V: PartialEq>(map: &mut BTreeMap<K, V>, key: K, value: Option<V>) -> bool {
    let changed = map.remove(&key) != value;
    map.extend(value.map(|value| (key, value)));
    changed
}
