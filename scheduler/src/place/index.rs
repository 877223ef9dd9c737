//! The indexes that keep the cost of placing a pod from growing with the cluster.

use std::collections::{BTreeMap, BTreeSet};

use mesolet_pod::selector::{Labels, Selector};

/// Whether something comes or goes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Change {
    Add,
    Remove,
}

/// Counts by name, and knows its lowest count.
#[derive(Default, PartialEq, Debug)]
pub(super) struct Tally {
    /// None is zero.
    counts: BTreeMap<String, u32>,
    /// How many names have each count.
    histogram: BTreeMap<u32, u32>,
}

impl Tally {
    pub(super) fn apply(&mut self, name: &str, change: Change) {
        let before = self.get(name);
        let after = if change == Change::Add { before + 1 } else { before.saturating_sub(1) };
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

    pub(super) fn get(&self, name: &str) -> u32 {
        self.counts.get(name).copied().unwrap_or(0)
    }

    /// How many names have a count.
    pub(super) fn len(&self) -> usize {
        self.counts.len()
    }

    /// Of the names that have a count.
    pub(super) fn least(&self) -> u32 {
        self.histogram.keys().next().copied().unwrap_or(0)
    }
}

/// The things under one label. Every node has labels of its own, and a set of one takes the room of eleven.
pub(super) enum Filed<T> {
    One(T),
    Many(BTreeSet<T>),
}

impl<T> Filed<T> {
    pub(super) fn iter(&self) -> impl Iterator<Item = &T> {
        let (one, many) = match self {
            Self::One(thing) => (Some(thing), None),
            Self::Many(things) => (None, Some(things)),
        };
        one.into_iter().chain(many.into_iter().flatten())
    }

    fn len(&self) -> usize {
        if let Self::Many(things) = self { things.len() } else { 1 }
    }
}

/// From a label to the things filed under it.
pub(super) struct ByLabel<T>(BTreeMap<String, BTreeMap<String, Filed<T>>>);

impl<T> Default for ByLabel<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T: Ord + Clone> ByLabel<T> {
    pub(super) fn apply(&mut self, key: &str, value: &str, thing: &T, change: Change) {
        let values = self.0.entry(key.to_owned()).or_default();
        match (change, values.get_mut(value)) {
            (Change::Add, Some(Filed::Many(things))) => _ = things.insert(thing.clone()),
            (Change::Add, Some(one)) => *one = Filed::Many(one.iter().chain([thing]).cloned().collect()),
            (Change::Add, None) => _ = values.insert(value.to_owned(), Filed::One(thing.clone())),
            (Change::Remove, Some(Filed::Many(things))) if things.len() > 1 => _ = things.remove(thing),
            (Change::Remove, Some(last)) if last.iter().all(|only| only == thing) => _ = values.remove(value),
            (Change::Remove, _) => {}
        }
        if values.is_empty() {
            self.0.remove(key);
        }
    }

    pub(super) fn get(&self, key: &str, value: &str) -> Option<&Filed<T>> {
        self.0.get(key)?.get(value)
    }

    /// The smallest sets that between them hold all that can match, if the selector has an anchor at all.
    pub(super) fn narrow(&self, selector: &Selector) -> Option<Vec<&Filed<T>>> {
        let sets =
            |(key, values): (&str, &BTreeSet<String>)| values.iter().filter_map(|value| self.get(key, value)).collect();
        selector.anchors().map(sets).min_by_key(|sets: &Vec<_>| size(sets))
    }
}

pub(super) fn size<T>(sets: &[&Filed<T>]) -> usize {
    sets.iter().map(|set| set.len()).sum()
}

/// From a pod's labels to the few selectors that it may match.
pub(super) struct BySelector<T> {
    anchored: ByLabel<T>,
    unanchored: BTreeSet<T>,
}

impl<T> Default for BySelector<T> {
    fn default() -> Self {
        Self { anchored: ByLabel::default(), unanchored: BTreeSet::new() }
    }
}

impl<T: Ord + Clone> BySelector<T> {
    /// Files it under the anchor that is least crowded now, since many selectors share one such as `tier: web`.
    pub(super) fn add(&mut self, selector: &Selector, thing: &T) {
        let crowd = |(key, values): &(&str, &BTreeSet<String>)| -> usize {
            values.iter().filter_map(|value| self.anchored.get(key, value)).map(Filed::len).sum()
        };
        match selector.anchors().min_by_key(crowd) {
            Some((key, values)) => values.iter().for_each(|value| self.anchored.apply(key, value, thing, Change::Add)),
            None => _ = self.unanchored.insert(thing.clone()),
        }
    }

    pub(super) fn remove(&mut self, selector: &Selector, thing: &T) {
        self.unanchored.remove(thing);
        for (key, values) in selector.anchors() {
            values.iter().for_each(|value| self.anchored.apply(key, value, thing, Change::Remove));
        }
    }

    /// Each at most once.
    pub(super) fn candidates<'a>(&'a self, labels: &'a Labels) -> impl Iterator<Item = &'a T> {
        labels
            .iter()
            .filter_map(|(key, value)| self.anchored.get(key, value))
            .flat_map(Filed::iter)
            .chain(&self.unanchored)
    }
}
