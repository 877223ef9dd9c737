//! A node as filters and scores read it.

use std::collections::BTreeMap;
use std::fmt;

use k8s_openapi::api::core::v1;
use mesolet_pod::admission::Allocatable;
use mesolet_pod::selector::{Labels, NodeAffinity, NodeTerm};

/// An agent's attribute `NAME` is the node label with this prefix and that name.
pub const ATTRIBUTE_PREFIX: &str = "k8s.mesosphere.io/attribute-";
pub(crate) const HOSTNAME: &str = "kubernetes.io/hostname";
pub const REGION: &str = "topology.kubernetes.io/region";
pub const ZONE: &str = "topology.kubernetes.io/zone";

/// Mesos gives only the name and the labels. The other fields come from a Node object of an API server.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node {
    pub name: String,
    pub labels: NodeLabels,
    pub(crate) from_node_object: bool,
    pub(crate) taints: Vec<Taint>,
    pub(crate) cordoned: bool,
    pub allocatable: Allocatable,
    /// The images on the node, with their sizes in bytes.
    pub(crate) images: BTreeMap<String, u64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Taint {
    pub(crate) key: String,
    pub(crate) value: String,
    pub(crate) effect: TaintEffect,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum TaintEffect {
    PreferNoSchedule,
    NoSchedule,
    NoExecute,
}

impl TaintEffect {
    pub(crate) fn parse(name: &str) -> Option<Self> {
        match name {
            "PreferNoSchedule" => Some(Self::PreferNoSchedule),
            "NoSchedule" => Some(Self::NoSchedule),
            "NoExecute" => Some(Self::NoExecute),
            _ => None,
        }
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::PreferNoSchedule => "PreferNoSchedule",
            Self::NoSchedule => "NoSchedule",
            Self::NoExecute => "NoExecute",
        }
    }
}

impl fmt::Display for Taint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let equals = if self.value.is_empty() { "" } else { "=" };
        write!(f, "{}{equals}{}:{}", self.key, self.value, self.effect.name())
    }
}

impl Node {
    pub fn is_cordoned(&self) -> bool {
        self.cordoned
    }

    /// The node of an agent for which there is no Node object.
    pub fn without_object(name: String, labels: &Labels) -> Self {
        Self { name, labels: NodeLabels::new(labels), ..Self::default() }
    }

    pub fn from_api(node: &v1::Node) -> Self {
        let (spec, status) = (node.spec.as_ref(), node.status.as_ref());
        let taints = spec.iter().flat_map(|spec| spec.taints.iter().flatten()).filter_map(|taint| {
            let value = taint.value.clone().unwrap_or_default();
            Some(Taint { key: taint.key.clone(), value, effect: TaintEffect::parse(&taint.effect)? })
        });
        let images = status.iter().flat_map(|status| status.images.iter().flatten()).flat_map(|image| {
            let size = image.size_bytes.and_then(|size| size.try_into().ok()).unwrap_or(0);
            image.names.iter().flatten().map(move |name| (full_image_name(name), size))
        });
        Self {
            name: node.metadata.name.clone().unwrap_or_default(),
            from_node_object: true,
            labels: node.metadata.labels.as_ref().map(NodeLabels::new).unwrap_or_default(),
            taints: taints.collect(),
            cordoned: spec.is_some_and(|spec| spec.unschedulable == Some(true)),
            allocatable: Allocatable::of(node),
            images: images.collect(),
        }
    }

    pub(crate) fn matches_term(&self, term: &NodeTerm) -> bool {
        term.matches_by(&self.name, |key| self.labels.get(key))
    }

    pub(crate) fn matches_affinity(&self, affinity: &NodeAffinity) -> bool {
        affinity.0.iter().any(|term| self.matches_term(term))
    }
}

/// Normalizes an image's name, so that `nginx` and `docker.io/library/nginx:latest` are equal.
pub(crate) fn full_image_name(name: &str) -> String {
    let name = name.strip_prefix("docker.io/").unwrap_or(name);
    let name = name.strip_prefix("library/").unwrap_or(name);
    if name.rfind(':') > name.rfind('/') { name.to_owned() } else { format!("{name}:latest") }
}

/// A node's labels, packed into one string. As a map they would take half of the memory that a node does.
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
