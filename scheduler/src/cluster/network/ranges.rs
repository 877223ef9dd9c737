//! The Nodes' pod ranges, and which framework each Node belongs to.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct NodeRanges {
    pub(super) ranges: Vec<IpNet>,
    /// The framework's ConfigMap. `None` for a Node that no mesolet made.
    pub(super) owner: Option<String>,
}

#[derive(Default)]
pub(super) struct Ranges {
    nodes: BTreeMap<String, NodeRanges>,
    by_owner: BTreeMap<String, BTreeSet<IpNet>>,
}

impl Ranges {
    /// `None` removes the Node. Returns the ranges that are affected.
    pub(super) fn set(&mut self, name: &str, node: Option<NodeRanges>) -> Vec<IpNet> {
        let node = node.filter(|node| !node.ranges.is_empty());
        if self.nodes.get(name) == node.as_ref() {
            return Vec::new();
        }
        let mut affected = Vec::new();
        if let Some(NodeRanges { ranges, owner }) = self.nodes.remove(name) {
            if let Some(owned) = owner.and_then(|owner| self.by_owner.get_mut(&owner)) {
                ranges.iter().for_each(|range| _ = owned.remove(range));
            }
            self.by_owner.retain(|_, owned| !owned.is_empty());
            affected.extend(ranges);
        }
        if let Some(node) = node {
            if let Some(owner) = &node.owner {
                self.by_owner.entry(owner.clone()).or_default().extend(&node.ranges);
            }
            affected.extend(&node.ranges);
            self.nodes.insert(name.to_owned(), node);
        }
        affected
    }

    /// `None` if the Node does not exist, or has no range.
    pub(super) fn get(&self, node: &str) -> Option<&NodeRanges> {
        self.nodes.get(node)
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &String> {
        self.nodes.keys()
    }

    /// The frameworks that have a Node with a range.
    pub(super) fn owners(&self) -> impl Iterator<Item = &String> {
        self.by_owner.keys()
    }

    pub(super) fn of_owner(&self, owner: &str) -> impl Iterator<Item = IpNet> {
        self.by_owner.get(owner).into_iter().flatten().copied()
    }

    pub(super) fn has_nodes(&self, owner: &str) -> bool {
        self.by_owner.contains_key(owner)
    }

    pub(super) fn is_in_range_of(&self, owner: &str, address: IpAddr) -> bool {
        let nearest = self.by_owner.get(owner).and_then(|owned| owned.range(..=IpNet::from(address)).next_back());
        nearest.is_some_and(|range| range.contains(&address))
    }
}
