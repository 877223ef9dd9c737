//! Which pod is on which node, with the counts that pod affinity and topology spread need.
//!
//! A count is computed when a pod first needs it, and from then on is updated as pods and nodes come and go.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use mesolet_pod::PodUid;
use mesolet_pod::selector::{Labels, NODE_NAME};

use crate::index::{Counter, Delta, IndexBucket, LabelIndex, SelectorIndex, set_or_remove};
use crate::node::Node;
use crate::pod::{AffinityKind, AffinityTerm, NodeSet, PodInfo, PodQuery};
use crate::volumes::StorageObjects;

/// Past either limit the counts are dropped, and computed again as they are needed.
const MAX_QUERIES: usize = 8192;
const MAX_NODE_SETS: usize = 256;

/// A node with its pods.
#[derive(Default)]
pub(crate) struct NodeInfo {
    pub(crate) node: Arc<Node>,
    pub(crate) pods: BTreeMap<PodUid, Arc<PodInfo>>,
}

#[derive(Default)]
pub(crate) struct ClusterCache<Id> {
    pub(crate) nodes: BTreeMap<Id, NodeInfo>,
    pub(crate) nodes_by_label: LabelIndex<Id>,
    /// For node affinity's `matchFields`. Has only the key [`NODE_NAME`].
    pub(crate) nodes_by_field: LabelIndex<Id>,
    /// How many nodes have each image.
    pub(crate) images: Counter,
    pub(crate) storage: StorageObjects,
    agent_of_pod: BTreeMap<PodUid, Id>,
    pods_by_label: LabelIndex<PodUid>,
    namespaces: BTreeMap<String, Labels>,
    /// How many pods each query matches, by domain.
    query_counts: BTreeMap<Arc<PodQuery>, Counter>,
    query_index: SelectorIndex<Arc<PodQuery>>,
    /// How many pods have each affinity term, by domain.
    term_counts: BTreeMap<AffinityTerm, Counter>,
    term_index: SelectorIndex<AffinityTerm>,
    /// How many nodes of a set each domain has, by topology key.
    domains: BTreeMap<NodeSet, BTreeMap<String, Counter>>,
}

/// Numbers of pods by topology domain.
#[derive(Clone, Copy)]
pub(crate) struct DomainCounts<'a> {
    pub(crate) topology_key: &'a str,
    pub(crate) counter: &'a Counter,
}

type ExistingTerm<'a> = (DomainCounts<'a>, AffinityKind);

impl DomainCounts<'_> {
    /// The count in the node's domain. `None` if the node lacks the topology label.
    pub(crate) fn at(&self, node: &Node) -> Option<u32> {
        node.labels.get(self.topology_key).map(|domain| self.counter.get(domain))
    }
}

impl<Id: Ord + Clone> ClusterCache<Id> {
    /// Returns whether anything changed. Removing a node removes its pods.
    pub(crate) fn set_node(&mut self, agent: &Id, node: Option<Arc<Node>>) -> bool {
        if self.nodes.get(agent).map(|info| &info.node) == node.as_ref() {
            return false;
        }
        // The pods are counted again, since the node's domains may have changed.
        let pods = self.nodes.get(agent).map(|info| info.pods.clone()).unwrap_or_default();
        for uid in pods.keys() {
            self.remove_pod(uid);
        }
        if let Some(old) = self.nodes.remove(agent) {
            self.count_node(agent, &old.node, Delta::Remove);
        }
        if let Some(node) = node {
            self.count_node(agent, &node, Delta::Add);
            self.nodes.insert(agent.clone(), NodeInfo { node, pods: BTreeMap::new() });
            for (uid, pod) in pods {
                self.set_pod(&uid, agent, pod);
            }
        }
        true
    }

    fn count_node(&mut self, agent: &Id, node: &Node, change: Delta) {
        node.labels.iter().for_each(|(key, value)| self.nodes_by_label.apply(key, value, agent, change));
        self.nodes_by_field.apply(NODE_NAME, &node.name, agent, change);
        node.images.keys().for_each(|image| self.images.apply(image, change));
        let sets = self.domains.iter_mut().filter(|(set, _)| set.contains(node));
        for (key, counter) in sets.flat_map(|(_, by_key)| by_key) {
            if let Some(domain) = node.labels.get(key) {
                counter.apply(domain, change);
            }
        }
    }

    /// Returns whether anything changed.
    pub(crate) fn set_namespace(&mut self, name: &str, labels: Option<Labels>) -> bool {
        let changed = set_or_remove(&mut self.namespaces, name.to_owned(), labels);
        if changed {
            (self.query_counts, self.query_index) = Default::default();
        }
        changed
    }

    pub(crate) fn pod(&self, uid: &PodUid) -> Option<(&Id, &Arc<PodInfo>)> {
        let agent = self.agent_of_pod.get(uid)?;
        Some((agent, self.nodes.get(agent)?.pods.get(uid)?))
    }

    /// Returns whether anything changed.
    pub(crate) fn set_pod(&mut self, uid: &PodUid, agent: &Id, pod: Arc<PodInfo>) -> bool {
        if self.pod(uid) == Some((agent, &pod)) {
            return false;
        }
        self.remove_pod(uid);
        if !self.nodes.contains_key(agent) {
            self.set_node(agent, Some(Arc::default()));
        }
        self.count_pod(uid, agent, &pod, Delta::Add);
        self.agent_of_pod.insert(uid.clone(), agent.clone());
        self.nodes.entry(agent.clone()).or_default().pods.insert(uid.clone(), pod);
        true
    }

    pub(crate) fn remove_pod(&mut self, uid: &PodUid) -> Option<(Id, Arc<PodInfo>)> {
        let agent = self.agent_of_pod.remove(uid)?;
        let pod = self.nodes.get_mut(&agent)?.pods.remove(uid)?;
        self.count_pod(uid, &agent, &pod, Delta::Remove);
        Some((agent, pod))
    }

    fn count_pod(&mut self, uid: &PodUid, agent: &Id, pod: &PodInfo, change: Delta) {
        let Some(NodeInfo { node, .. }) = self.nodes.get(agent) else { return };
        pod.labels.iter().for_each(|(key, value)| self.pods_by_label.apply(key, value, uid, change));
        pod.claim_names().for_each(|name| self.storage.claim_users.apply(&name.to_string(), change));
        let namespace_labels = namespace_labels(&self.namespaces, pod);
        for query in self.query_index.candidates(&pod.labels) {
            if query.matches(pod, &namespace_labels)
                && let Some(domain) = query.domain(node, pod.terminating)
                && let Some(counter) = self.query_counts.get_mut(query)
            {
                counter.apply(domain, change);
            }
        }
        for term in &pod.affinity_terms {
            let Some(domain) = node.labels.get(&term.query.topology_key) else { continue };
            let counter = self.term_counts.entry(term.clone()).or_insert_with(|| {
                self.term_index.add(term.query.selector(), term);
                Counter::default()
            });
            counter.apply(domain, change);
            if counter.len() == 0 {
                self.term_counts.remove(term);
                self.term_index.remove(term.query.selector(), term);
            }
        }
    }

    /// Computes the queries' counts for [`Self::matching_pods`] and, if `with_domains`, for [`Self::domain_count`].
    pub(crate) fn prepare<'a>(&mut self, queries: impl Iterator<Item = &'a Arc<PodQuery>>, with_domains: bool) {
        if self.query_counts.len() > MAX_QUERIES || self.domains.len() > MAX_NODE_SETS {
            (self.query_counts, self.query_index, self.domains) = Default::default();
        }
        for query in queries {
            if !self.query_counts.contains_key(query) {
                self.query_counts.insert(query.clone(), self.count_matches(query));
                self.query_index.add(query.selector(), query);
            }
            if with_domains && let Some(set) = &query.eligible_nodes {
                self.domains.entry(set.clone()).or_default().entry(query.topology_key.clone()).or_insert_with(|| {
                    let nodes = self.nodes.values().map(|info| &info.node).filter(|node| set.contains(node));
                    nodes.filter_map(|node| node.labels.get(&query.topology_key)).collect()
                });
            }
        }
    }

    fn count_matches(&self, query: &PodQuery) -> Counter {
        let uids: Box<dyn Iterator<Item = &PodUid>> = match self.pods_by_label.candidates(query.selector()) {
            Some(buckets) => Box::new(buckets.into_iter().flat_map(IndexBucket::iter)),
            None => Box::new(self.agent_of_pod.keys()),
        };
        let pods = uids.filter_map(|uid| self.pod(uid)).filter(|(_, pod)| self.matches(query, pod));
        pods.filter_map(|(agent, pod)| query.domain(&self.nodes[agent].node, pod.terminating)).collect()
    }

    pub(crate) fn matches(&self, query: &PodQuery, pod: &PodInfo) -> bool {
        query.matches(pod, &namespace_labels(&self.namespaces, pod))
    }

    /// Panics unless the query has been prepared.
    pub(crate) fn matching_pods<'a>(&'a self, query: &'a PodQuery) -> DomainCounts<'a> {
        DomainCounts { topology_key: &query.topology_key, counter: &self.query_counts[query] }
    }

    /// How many domains a topology spread has. Panics unless the query has been prepared with its domains.
    pub(crate) fn domain_count(&self, query: &PodQuery) -> usize {
        query.eligible_nodes.as_ref().map_or(0, |set| self.domains[set][&query.topology_key].len())
    }

    /// The affinity terms of existing pods that select this pod, each with where those pods are.
    pub(crate) fn terms_selecting<'a>(&'a self, pod: &'a PodInfo) -> impl Iterator<Item = ExistingTerm<'a>> {
        let terms = self.term_index.candidates(&pod.labels).filter(|term| self.matches(&term.query, pod));
        terms.map(|term| {
            (DomainCounts { topology_key: &term.query.topology_key, counter: &self.term_counts[term] }, term.kind)
        })
    }
}

/// With no API server, a namespace has only the label that Kubernetes gives every namespace.
fn namespace_labels<'a>(namespaces: &'a BTreeMap<String, Labels>, pod: &PodInfo) -> Cow<'a, Labels> {
    match namespaces.get(&pod.namespace) {
        Some(labels) => Cow::Borrowed(labels),
        None => Cow::Owned([("kubernetes.io/metadata.name".to_owned(), pod.namespace.clone())].into()),
    }
}
