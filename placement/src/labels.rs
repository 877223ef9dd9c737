//! A node's labels, packed into one string. As a map they would take half of the memory that a node does.

use mesolet_pod::selector::Labels;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeLabels {
    text: Box<str>,
    /// For each label, sorted by key: the offsets in `text` of its key, of its value, and of its end.
    offsets: Box<[[usize; 3]]>,
}

impl NodeLabels {
    pub fn new(labels: &Labels) -> Self {
        let mut text = String::with_capacity(labels.iter().map(|(key, value)| key.len() + value.len()).sum());
        let offsets = labels.iter().map(|(key, value)| {
            let start = text.len();
            text.extend([key.as_str(), value]);
            [start, start + key.len(), text.len()]
        });
        Self { offsets: offsets.collect(), text: text.into() }
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        let found = self.offsets.binary_search_by_key(&key, |offsets| self.label_at(offsets).0).ok()?;
        Some(self.label_at(&self.offsets[found]).1)
    }

    pub fn contains_key(&self, key: &str) -> bool {
        self.get(key).is_some()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.offsets.iter().map(|offsets| self.label_at(offsets))
    }

    fn label_at(&self, &[key, value, end]: &[usize; 3]) -> (&str, &str) {
        (&self.text[key..value], &self.text[value..end])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_and_values_are_read_back_whatever_characters_they_hold() {
        let pairs = [("a", "b"), ("ab", ""), ("b", "a=\0"), ("é", "ü")];
        let labels = NodeLabels::new(&pairs.map(|(key, value)| (key.to_owned(), value.to_owned())).into());
        assert_eq!(Vec::from_iter(labels.iter()), pairs);
        assert!(pairs.iter().all(|(key, value)| labels.get(key) == Some(value)));
        assert_eq!(["", "aba", "ü"].map(|key| labels.get(key)), [None; 3]);
    }
}
