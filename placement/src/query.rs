//! The question behind pod affinity and topology spread: how many matching pods does each topology domain have?

use std::collections::BTreeSet;

use mesolet_pod::selector::{Labels, Selector};

use crate::constraints::{NodeSelection, Tolerations};
use crate::node::Node;

/// Counts pods by topology domain, which is their node's value of `topology_key`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PodQuery {
    /// A pod counts if it is in all of these. Never empty.
    pub(crate) sets: Vec<PodSet>,
    pub(crate) topology_key: String,
    /// Set for a topology spread, which counts only on these nodes, and leaves out terminating pods.
    pub(crate) eligible_nodes: Option<NodeSet>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PodSet {
    pub(crate) selector: Selector,
    pub(crate) namespaces: BTreeSet<String>,
    pub(crate) namespace_selector: Option<Selector>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct NodeSet {
    /// The labels that a node must have.
    pub(crate) topology_keys: BTreeSet<String>,
    pub(crate) selection: Option<NodeSelection>,
    pub(crate) tolerations: Option<Tolerations>,
}

impl PodQuery {
    /// A selector that every matching pod satisfies, by which the query is indexed.
    pub(crate) fn selector(&self) -> &Selector {
        &self.sets[0].selector
    }

    pub(crate) fn matches(&self, labels: &Labels, namespace: &str, namespace_labels: &Labels) -> bool {
        self.sets.iter().all(|set| {
            let selects_namespace = || set.namespace_selector.as_ref().is_some_and(|it| it.matches(namespace_labels));
            set.selector.matches(labels) && (set.namespaces.contains(namespace) || selects_namespace())
        })
    }

    /// The domain in which a matching pod on this node counts, if it counts at all.
    pub(crate) fn domain<'a>(&self, node: &'a Node, terminating: bool) -> Option<&'a str> {
        let domain = node.labels.get(&self.topology_key)?;
        self.eligible_nodes.as_ref().is_none_or(|nodes| !terminating && nodes.contains(node)).then_some(domain)
    }
}

impl NodeSet {
    pub(crate) fn contains(&self, node: &Node) -> bool {
        self.topology_keys.iter().all(|key| node.labels.contains_key(key))
            && self.selection.as_ref().is_none_or(|selection| selection.matches(node))
            && self.tolerations.as_ref().is_none_or(|tolerations| tolerations.blocking_taint(node).is_none())
    }
}
