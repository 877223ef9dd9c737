//! Which pod is on which node, with the counts that affinity and spread need kept up to date.
//!
//! A count is made when a pod first asks for it, and from then on follows each pod and node that comes or goes.

use std::collections::BTreeMap;
use std::sync::Arc;

use mesolet_pod::PodUid;
use mesolet_pod::selector::{Labels, NODE_NAME};
use mesolet_proto::v1::AgentId;

use super::Node;
use super::index::{ByLabel, BySelector, Change, Filed, Tally};
use super::profile::{Feeling, NodeSet, Profile, Query};

/// Past these the counts are dropped, and made again as they are asked for.
const MAX_QUERIES: usize = 8192;
const MAX_NODE_SETS: usize = 256;

#[derive(Default)]
pub(super) struct Host {
    pub(super) node: Arc<Node>,
    pub(super) residents: BTreeMap<PodUid, Arc<Profile>>,
}

type Felt = (Arc<Query>, Feeling);

#[derive(Default)]
pub(super) struct Census {
    pub(super) hosts: BTreeMap<AgentId, Host>,
    homes: BTreeMap<PodUid, AgentId>,
    namespaces: BTreeMap<String, Labels>,
    pub(super) nodes_by_label: ByLabel<AgentId>,
    /// Under the one key [`NODE_NAME`].
    pub(super) nodes_by_field: ByLabel<AgentId>,
    pods_by_label: ByLabel<PodUid>,
    /// The pods that each query matches, by domain.
    matched: BTreeMap<Arc<Query>, Tally>,
    matched_index: BySelector<Arc<Query>>,
    /// The residents that have each term, by domain.
    felt: BTreeMap<Felt, Tally>,
    felt_index: BySelector<Felt>,
    /// The nodes of a set, by their value of a key.
    domains: BTreeMap<NodeSet, BTreeMap<String, Tally>>,
    /// The nodes that have each image.
    pub(super) images: Tally,
    /// The residents that use each claim.
    pub(super) claims: Tally,
}

impl Census {
    /// Returns whether anything changed. A node that goes takes its residents with it.
    pub(super) fn set_node(&mut self, agent: &AgentId, node: Option<Arc<Node>>) -> bool {
        if self.hosts.get(agent).map(|host| &host.node) == node.as_ref() {
            return false;
        }
        let residents = self.hosts.get(agent).map(|host| host.residents.clone()).unwrap_or_default();
        residents.keys().for_each(|uid| _ = self.remove_pod(uid));
        if let Some(old) = self.hosts.remove(agent) {
            self.count_node(agent, &old.node, Change::Remove);
        }
        if let Some(node) = node {
            self.count_node(agent, &node, Change::Add);
            self.hosts.insert(agent.clone(), Host { node, residents: BTreeMap::new() });
            residents.into_iter().for_each(|(uid, profile)| _ = self.put_pod(&uid, agent, profile));
        }
        true
    }

    fn count_node(&mut self, agent: &AgentId, node: &Node, change: Change) {
        node.labels.iter().for_each(|(key, value)| self.nodes_by_label.apply(key, value, agent, change));
        self.nodes_by_field.apply(NODE_NAME, &node.name, agent, change);
        node.images.keys().for_each(|image| self.images.apply(image, change));
        for (key, tally) in self.domains.iter_mut().filter(|(set, _)| set.has(node)).flat_map(|(_, by_key)| by_key) {
            node.labels.get(key).into_iter().for_each(|domain| tally.apply(domain, change));
        }
    }

    pub(super) fn set_namespace(&mut self, name: &str, labels: Option<Labels>) -> bool {
        let changed = self.namespaces.get(name) != labels.as_ref();
        if changed {
            self.namespaces.remove(name);
            self.namespaces.extend(labels.map(|labels| (name.to_owned(), labels)));
            (self.matched, self.matched_index) = Default::default();
        }
        changed
    }

    pub(super) fn resident(&self, uid: &PodUid) -> Option<(&AgentId, &Arc<Profile>)> {
        let agent = self.homes.get(uid)?;
        Some((agent, self.hosts.get(agent)?.residents.get(uid)?))
    }

    /// Returns whether anything changed.
    pub(super) fn put_pod(&mut self, uid: &PodUid, agent: &AgentId, profile: Arc<Profile>) -> bool {
        if self.resident(uid) == Some((agent, &profile)) {
            return false;
        }
        self.remove_pod(uid);
        if !self.hosts.contains_key(agent) {
            self.set_node(agent, Some(Arc::default()));
        }
        self.count_pod(uid, agent, &profile, Change::Add);
        self.homes.insert(uid.clone(), agent.clone());
        self.hosts.entry(agent.clone()).or_default().residents.insert(uid.clone(), profile);
        true
    }

    pub(super) fn remove_pod(&mut self, uid: &PodUid) -> Option<(AgentId, Arc<Profile>)> {
        let agent = self.homes.remove(uid)?;
        let profile = self.hosts.get_mut(&agent)?.residents.remove(uid)?;
        self.count_pod(uid, &agent, &profile, Change::Remove);
        Some((agent, profile))
    }

    fn count_pod(&mut self, uid: &PodUid, agent: &AgentId, pod: &Profile, change: Change) {
        let Some(Host { node, .. }) = self.hosts.get(agent) else { return };
        pod.labels.iter().for_each(|(key, value)| self.pods_by_label.apply(key, value, uid, change));
        pod.claims.iter().for_each(|claim| self.claims.apply(&claim.name.to_string(), change));
        let namespace = labels_of(&self.namespaces, pod);
        for query in self.matched_index.candidates(&pod.labels).filter(|query| query.matches(pod, &namespace)) {
            if let (Some(domain), Some(tally)) = (query.domain(pod, node), self.matched.get_mut(query)) {
                tally.apply(domain, change);
            }
        }
        for felt @ (query, _) in &pod.feelings {
            let Some(domain) = node.labels.get(&query.key) else { continue };
            let tally = self.felt.entry(felt.clone()).or_insert_with(|| {
                self.felt_index.add(&query.sets[0].selector, felt);
                Tally::default()
            });
            tally.apply(domain, change);
            if tally.len() == 0 {
                self.felt.remove(felt);
                self.felt_index.remove(&query.sets[0].selector, felt);
            }
        }
    }

    /// Makes the counts that [`Self::matched`] gives, and for required spreads [`Self::domains`].
    pub(super) fn prepare<'a>(&mut self, queries: impl Iterator<Item = &'a Arc<Query>>, with_domains: bool) {
        if self.matched.len() > MAX_QUERIES || self.domains.len() > MAX_NODE_SETS {
            (self.matched, self.matched_index, self.domains) = Default::default();
        }
        for query in queries {
            if !self.matched.contains_key(query) {
                self.matched.insert(query.clone(), self.count(query));
                self.matched_index.add(&query.sets[0].selector, query);
            }
            let Some(among) = query.among.as_ref().filter(|_| with_domains) else { continue };
            self.domains.entry(among.clone()).or_default().entry(query.key.clone()).or_insert_with(|| {
                let mut tally = Tally::default();
                let nodes = self.hosts.values().map(|host| &host.node).filter(|node| among.has(node));
                nodes
                    .filter_map(|node| node.labels.get(&query.key))
                    .for_each(|domain| tally.apply(domain, Change::Add));
                tally
            });
        }
    }

    fn count(&self, query: &Query) -> Tally {
        let uids: Box<dyn Iterator<Item = &PodUid>> = match self.pods_by_label.narrow(&query.sets[0].selector) {
            Some(sets) => Box::new(sets.into_iter().flat_map(Filed::iter)),
            None => Box::new(self.homes.keys()),
        };
        let mut tally = Tally::default();
        for (agent, pod) in uids.filter_map(|uid| self.resident(uid)).filter(|(_, pod)| self.is_match(query, pod)) {
            query.domain(pod, &self.hosts[agent].node).into_iter().for_each(|domain| tally.apply(domain, Change::Add));
        }
        tally
    }

    pub(super) fn is_match(&self, query: &Query, pod: &Profile) -> bool {
        query.matches(pod, &labels_of(&self.namespaces, pod))
    }

    /// The query must have been prepared.
    pub(super) fn matched<'a>(&'a self, query: &'a Arc<Query>) -> Counts<'a> {
        Counts { key: &query.key, tally: &self.matched[query] }
    }

    /// How many domains a spread has. It must have been prepared.
    pub(super) fn domains(&self, query: &Query) -> usize {
        query.among.as_ref().map_or(0, |among| self.domains[among][&query.key].len())
    }

    /// The terms of residents that are about this pod.
    pub(super) fn feelings_about<'a>(&'a self, pod: &'a Profile) -> impl Iterator<Item = (Counts<'a>, Feeling)> {
        let terms = self.felt_index.candidates(&pod.labels).filter(|(query, _)| self.is_match(query, pod));
        terms.map(|felt| (Counts { key: &felt.0.key, tally: &self.felt[felt] }, felt.1))
    }
}

/// With no API server a namespace has just the label that every namespace has.
fn labels_of<'a>(namespaces: &'a BTreeMap<String, Labels>, pod: &Profile) -> std::borrow::Cow<'a, Labels> {
    let implied = || Labels::from([("kubernetes.io/metadata.name".to_owned(), pod.namespace.clone())]);
    namespaces.get(&pod.namespace).map_or_else(|| std::borrow::Cow::Owned(implied()), std::borrow::Cow::Borrowed)
}

#[derive(Clone, Copy)]
pub(super) struct Counts<'a> {
    pub(super) key: &'a str,
    pub(super) tally: &'a Tally,
}

impl Counts<'_> {
    /// `None` if the node is in no domain.
    pub(super) fn at(&self, node: &Node) -> Option<u32> {
        node.labels.get(self.key).map(|domain| self.tally.get(domain))
    }
}
