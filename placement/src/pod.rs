//! A pod as filters and scores read it, parsed once from its spec: what it asks of a node, and the queries over other pods
//! that are behind pod affinity and topology spread.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Pod, PodAffinityTerm, PodSpec, TopologySpreadConstraint};
use mesolet_pod::admission::scalar_requests;
use mesolet_pod::selector::{Labels, NodeAffinity, NodeTerm, Selector};
use mesolet_pod::toleration::Toleration;
use mesolet_pod::{NamespacedName, PodExt};

use crate::node::{HOSTNAME, Node, Taint, TaintEffect, ZONE, full_image_name};

/// A pseudo-label that holds the UID of a pod's controller, so that a selector can match its replicas. The space keeps
/// it apart from every real label.
const CONTROLLER_LABEL: &str = " owner";

#[derive(Clone, Debug, PartialEq)]
pub struct PodInfo {
    pub(crate) namespace: String,
    pub(crate) labels: Labels,
    /// A terminating pod counts for affinity and anti-affinity, but not for topology spread.
    pub(crate) terminating: bool,
    pub(crate) node_name: Option<String>,
    pub(crate) selection: NodeSelection,
    pub(crate) tolerations: Tolerations,
    /// Preferred node affinity, with each term's weight.
    pub(crate) preferred_nodes: Vec<(i32, NodeTerm)>,
    /// One query for each term of required pod affinity. As in kube-scheduler, each counts the pods that match all terms.
    pub(crate) required_affinity: Vec<Arc<PodQuery>>,
    /// Every term of pod affinity and anti-affinity, required or preferred, each with a query of its own.
    pub(crate) affinity_terms: Vec<AffinityTerm>,
    pub(crate) spreads: Vec<SpreadConstraint>,
    pub(crate) images: Vec<String>,
    pub(crate) claims: Vec<ClaimRef>,
    /// Extended resources and huge pages.
    pub(crate) scalar_requests: BTreeMap<String, u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct AffinityTerm {
    pub(crate) query: Arc<PodQuery>,
    pub(crate) kind: AffinityKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum AffinityKind {
    Required,
    /// Required anti-affinity.
    RequiredAnti,
    /// With its weight, which is negative for anti-affinity.
    Preferred(i32),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct SpreadConstraint {
    pub(crate) query: Arc<PodQuery>,
    /// `whenUnsatisfiable: DoNotSchedule`.
    pub(crate) is_required: bool,
    pub(crate) max_skew: u32,
    pub(crate) min_domains: usize,
    /// The pod matches the constraint's selector.
    pub(crate) counts_itself: bool,
}

/// A PersistentVolumeClaim that the pod mounts.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ClaimRef {
    pub(crate) name: NamespacedName,
    /// For an ephemeral volume, the UID of the pod that must own the claim.
    pub(crate) owner: Option<String>,
}

/// Whether `nodeName`, `nodeSelector` and required node affinity all allow the node.
pub fn matches_node(spec: &PodSpec, node: &Node) -> bool {
    spec.node_name.as_ref().is_none_or(|name| name.is_empty() || *name == node.name)
        && NodeSelection::of(spec).matches(node)
}

impl PodInfo {
    pub fn new(pod: &Pod) -> Self {
        let (spec, NamespacedName { namespace, name }) = (pod.pod_spec(), pod.full_name());
        let node_affinity = spec.affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
        let preferred = node_affinity.and_then(|it| it.preferred_during_scheduling_ignored_during_execution.as_ref());
        let preferred_nodes = preferred.into_iter().flatten().map(|it| (it.weight, NodeTerm::new(&it.preference)));
        let claims = spec.volumes.iter().flatten().filter_map(|volume| {
            let (name, owner) = match (&volume.persistent_volume_claim, &volume.ephemeral) {
                (Some(claim), _) => (claim.claim_name.clone(), None),
                (_, Some(_)) => (format!("{name}-{}", volume.name), pod.metadata.uid.clone()),
                _ => return None,
            };
            Some(ClaimRef { name: NamespacedName { namespace: namespace.clone(), name }, owner })
        });
        let images = pod.all_containers().filter_map(|container| container.image.as_deref());
        let mut info = Self {
            claims: claims.collect(),
            scalar_requests: scalar_requests(pod).into_iter().map(|(name, amount)| (name.to_owned(), amount)).collect(),
            namespace,
            labels: pod.metadata.labels.clone().unwrap_or_default(),
            terminating: pod.metadata.deletion_timestamp.is_some(),
            node_name: spec.node_name.clone().filter(|name| !name.is_empty()),
            selection: NodeSelection::of(spec),
            tolerations: Tolerations::of(spec),
            preferred_nodes: preferred_nodes.collect(),
            required_affinity: Vec::new(),
            affinity_terms: Vec::new(),
            spreads: Vec::new(),
            images: images.map(full_image_name).collect(),
        };
        info.add_pod_affinity(spec);
        let constraints = spec.topology_spread_constraints.as_deref().unwrap_or_default();
        info.spreads = constraints.iter().map(|constraint| info.parse_spread(constraint, constraints)).collect();
        info.add_default_spreads(pod);
        info
    }

    /// Whether only one node can run the pod, as with the pod of a DaemonSet.
    pub fn targets_one_node(&self) -> bool {
        let names_one = |term: &NodeTerm| term.fields.required_values().any(|(_, names)| names.len() == 1);
        self.node_name.is_some() || matches!(&self.selection.affinity.0[..], [term] if names_one(term))
    }

    /// Whether the node satisfies the `nodeSelector` and required node affinity.
    pub fn selects(&self, node: &Node) -> bool {
        self.selection.matches(node)
    }

    pub fn tolerates_no_execute_taints(&self, node: &Node) -> bool {
        self.tolerations.untolerated(node).all(|taint| taint.effect != TaintEffect::NoExecute)
    }

    pub fn claim_names(&self) -> impl Iterator<Item = &NamespacedName> {
        self.claims.iter().map(|claim| &claim.name)
    }

    fn add_pod_affinity(&mut self, spec: &PodSpec) {
        let Some(affinity) = &spec.affinity else { return };
        if let Some(affinity) = &affinity.pod_affinity {
            let required = affinity.required_during_scheduling_ignored_during_execution.as_deref().unwrap_or_default();
            let sets: Vec<_> = required.iter().map(|term| self.pod_set(term)).collect();
            for term in required {
                self.required_affinity.push(affinity_query(sets.clone(), term));
                self.add_term(term, AffinityKind::Required);
            }
            for term in affinity.preferred_during_scheduling_ignored_during_execution.iter().flatten() {
                self.add_term(&term.pod_affinity_term, AffinityKind::Preferred(term.weight));
            }
        }
        if let Some(anti_affinity) = &affinity.pod_anti_affinity {
            for term in anti_affinity.required_during_scheduling_ignored_during_execution.iter().flatten() {
                self.add_term(term, AffinityKind::RequiredAnti);
            }
            for term in anti_affinity.preferred_during_scheduling_ignored_during_execution.iter().flatten() {
                self.add_term(&term.pod_affinity_term, AffinityKind::Preferred(-term.weight));
            }
        }
    }

    fn add_term(&mut self, term: &PodAffinityTerm, kind: AffinityKind) {
        self.affinity_terms.push(AffinityTerm { query: affinity_query(vec![self.pod_set(term)], term), kind });
    }

    fn pod_set(&self, term: &PodAffinityTerm) -> PodSet {
        let selector = Selector::new(term.label_selector.as_ref())
            .with_label_keys(term.match_label_keys.as_deref(), &self.labels, true)
            .with_label_keys(term.mismatch_label_keys.as_deref(), &self.labels, false);
        let namespace_selector = term.namespace_selector.as_ref().map(|it| Selector::new(Some(it)));
        let mut namespaces: BTreeSet<_> = term.namespaces.iter().flatten().cloned().collect();
        if namespaces.is_empty() && namespace_selector.is_none() {
            namespaces.insert(self.namespace.clone());
        }
        PodSet { selector, namespaces, namespace_selector }
    }

    fn parse_spread(&self, spread: &TopologySpreadConstraint, all: &[TopologySpreadConstraint]) -> SpreadConstraint {
        let selector = Selector::new(spread.label_selector.as_ref());
        let selector = selector.with_label_keys(spread.match_label_keys.as_deref(), &self.labels, true);
        let same_kind = all.iter().filter(|other| other.when_unsatisfiable == spread.when_unsatisfiable);
        let nodes = NodeSet {
            topology_keys: same_kind.map(|other| other.topology_key.clone()).collect(),
            selection: (spread.node_affinity_policy.as_deref() != Some("Ignore")).then(|| self.selection.clone()),
            tolerations: (spread.node_taints_policy.as_deref() == Some("Honor")).then(|| self.tolerations.clone()),
        };
        let counts_itself = selector.matches(&self.labels);
        // kube-scheduler counts no pod for an empty selector.
        let selector = if selector.is_empty() { Selector::new(None) } else { selector };
        SpreadConstraint {
            query: self.spread_query(selector, &spread.topology_key, nodes),
            is_required: spread.when_unsatisfiable == "DoNotSchedule",
            max_skew: spread.max_skew.unsigned_abs(),
            min_domains: spread.min_domains.and_then(|count| count.try_into().ok()).unwrap_or(1),
            counts_itself,
        }
    }

    fn spread_query(&self, selector: Selector, topology_key: &str, nodes: NodeSet) -> Arc<PodQuery> {
        let set = PodSet { selector, namespaces: [self.namespace.clone()].into(), namespace_selector: None };
        Arc::new(PodQuery { sets: vec![set], topology_key: topology_key.to_owned(), eligible_nodes: Some(nodes) })
    }

    /// The replicas of one controller prefer different hosts and zones, unless the pod has constraints of its own.
    fn add_default_spreads(&mut self, pod: &Pod) {
        let mut owners = pod.metadata.owner_references.iter().flatten().filter(|owner| owner.controller == Some(true));
        let replicated = ["ReplicaSet", "ReplicationController", "StatefulSet"];
        let Some(owner) = owners.find(|owner| replicated.contains(&owner.kind.as_str())) else { return };
        self.labels.insert(CONTROLLER_LABEL.to_owned(), owner.uid.clone());
        if self.spreads.is_empty() {
            let selector = Selector::equal_to(self.labels.get_key_value(CONTROLLER_LABEL));
            let selection = Some(self.selection.clone());
            let nodes = NodeSet { topology_keys: BTreeSet::new(), selection, tolerations: None };
            self.spreads.extend([(HOSTNAME, 3), (ZONE, 5)].map(|(key, max_skew)| {
                let query = self.spread_query(selector.clone(), key, nodes.clone());
                SpreadConstraint { query, is_required: false, max_skew, min_domains: 1, counts_itself: true }
            }));
        }
    }
}

fn affinity_query(sets: Vec<PodSet>, term: &PodAffinityTerm) -> Arc<PodQuery> {
    Arc::new(PodQuery { sets, topology_key: term.topology_key.clone(), eligible_nodes: None })
}

/// `nodeSelector` and required node affinity.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct NodeSelection {
    pub(crate) labels: Labels,
    pub(crate) affinity: NodeAffinity,
}

impl NodeSelection {
    fn of(spec: &PodSpec) -> Self {
        Self { labels: spec.node_selector.clone().unwrap_or_default(), affinity: NodeAffinity::required_by(spec) }
    }

    /// The first label of the `nodeSelector` that the node does not have.
    pub(crate) fn missing_label(&self, node: &Node) -> Option<(&String, &String)> {
        self.labels.iter().find(|(key, value)| node.labels.get(key) != Some(value.as_str()))
    }

    fn matches(&self, node: &Node) -> bool {
        self.missing_label(node).is_none() && node.matches_affinity(&self.affinity)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Tolerations(Vec<Toleration>);

impl Tolerations {
    fn of(spec: &PodSpec) -> Self {
        Self(spec.tolerations.iter().flatten().map(Toleration::new).collect())
    }

    pub(crate) fn tolerate(&self, key: &str, value: &str, effect: TaintEffect) -> bool {
        self.0.iter().any(|it| it.tolerates(key, value, effect.name()))
    }

    pub(crate) fn untolerated<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = &'a Taint> {
        node.taints.iter().filter(|taint| !self.tolerate(&taint.key, &taint.value, taint.effect))
    }

    /// The first taint that keeps the pod off the node.
    pub(crate) fn blocking_taint<'a>(&'a self, node: &'a Node) -> Option<&'a Taint> {
        self.untolerated(node).find(|taint| taint.effect != TaintEffect::PreferNoSchedule)
    }
}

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

    pub(crate) fn matches(&self, pod: &PodInfo, namespace_labels: &Labels) -> bool {
        self.sets.iter().all(|set| {
            let selects_namespace = || set.namespace_selector.as_ref().is_some_and(|it| it.matches(namespace_labels));
            set.selector.matches(&pod.labels) && (set.namespaces.contains(&pod.namespace) || selects_namespace())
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
