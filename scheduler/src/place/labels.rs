//! A node's labels, in one piece of text. As a map they would be half of all that is kept of a node.

use mesolet_pod::selector::Labels;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct NodeLabels {
    text: Box<str>,
    /// In the order of the keys: where each begins, where its value begins, and where that ends.
    places: Box<[[usize; 3]]>,
}

impl NodeLabels {
    pub(crate) fn new(labels: &Labels) -> Self {
        let mut text = String::with_capacity(labels.iter().map(|(key, value)| key.len() + value.len()).sum());
        let places = labels.iter().map(|(key, value)| {
            let start = text.len();
            text.extend([key.as_str(), value]);
            [start, start + key.len(), text.len()]
        });
        Self { places: places.collect(), text: text.into() }
    }

    pub(crate) fn get(&self, key: &str) -> Option<&str> {
        let found = self.places.binary_search_by_key(&key, |place| self.at(place).0).ok()?;
        Some(self.at(&self.places[found]).1)
    }

    pub(crate) fn contains_key(&self, key: &str) -> bool {
        self.get(key).is_some()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.places.iter().map(|place| self.at(place))
    }

    fn at(&self, &[key, value, end]: &[usize; 3]) -> (&str, &str) {
        (&self.text[key..value], &self.text[value..end])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_and_values_stay_apart_whatever_they_hold() {
        let pairs = [("a", "b"), ("ab", ""), ("b", "a=\0"), ("é", "ü")];
        let labels = NodeLabels::new(&pairs.map(|(key, value)| (key.to_owned(), value.to_owned())).into());
        assert_eq!(Vec::from_iter(labels.iter()), pairs);
        assert!(pairs.iter().all(|(key, value)| labels.get(key) == Some(value)));
        assert_eq!(["", "aba", "ü"].map(|key| labels.get(key)), [None; 3]);
    }
}
