//! What a pod asks of its node and of its neighbours, read once from its spec.

use std::collections::BTreeSet;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Pod, PodAffinityTerm, TopologySpreadConstraint, WeightedPodAffinityTerm};
use mesolet_pod::selector::{Labels, NodeTerm, Selector};
use mesolet_pod::{PodExt, PodName};

use super::constraints::{Selection, Tolerations};
use super::node::{HOSTNAME, Node, ZONE, full_image_name};

/// Stands among a pod's labels for its controller. No real label has this key.
const OWNER: &str = " owner";

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Profile {
    pub(super) namespace: String,
    pub(super) labels: Labels,
    /// It still repels and attracts, but no longer counts towards a spread.
    pub(super) leaving: bool,
    pub(super) node_name: Option<String>,
    pub(super) selection: Selection,
    pub(super) tolerations: Tolerations,
    pub(super) preferred_nodes: Vec<(i32, NodeTerm)>,
    /// Required affinity: each asks for pods that match all of the terms.
    pub(super) beside: Vec<Arc<Query>>,
    /// Its terms about other pods, one by one.
    pub(super) feelings: Vec<(Arc<Query>, Feeling)>,
    pub(super) spreads: Vec<Spread>,
    pub(super) images: Vec<String>,
    pub(super) claims: Vec<ClaimUse>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Feeling {
    Requires,
    Forbids,
    /// Negative for anti-affinity.
    Prefers(i32),
}

/// How many of some pods each value of a node label has.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Query {
    /// A pod must be in every one, and there is at least one.
    pub(super) sets: Vec<PodSet>,
    pub(super) key: String,
    /// Set for a spread, which counts on some nodes only, and only pods that stay.
    pub(super) among: Option<NodeSet>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct PodSet {
    pub(super) selector: Selector,
    namespaces: BTreeSet<String>,
    namespace_selector: Option<Selector>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct NodeSet {
    pub(super) keys: BTreeSet<String>,
    selection: Option<Selection>,
    tolerations: Option<Tolerations>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Spread {
    pub(super) query: Arc<Query>,
    pub(super) is_required: bool,
    pub(super) max_skew: u32,
    pub(super) min_domains: usize,
    pub(super) counts_itself: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct ClaimUse {
    pub(super) name: PodName,
    /// For an ephemeral volume, the UID of the pod that the claim must belong to.
    pub(super) owner: Option<String>,
}

impl Profile {
    pub(super) fn of(pod: &Pod) -> Self {
        let (spec, PodName { namespace, name }) = (pod.pod_spec(), pod.full_name());
        let affinity = spec.affinity.as_ref();
        let preferred_nodes = affinity
            .and_then(|it| it.node_affinity.as_ref()?.preferred_during_scheduling_ignored_during_execution.as_ref());
        let claims = spec.volumes.iter().flatten().filter_map(|volume| {
            let (name, owner) = match (&volume.persistent_volume_claim, &volume.ephemeral) {
                (Some(claim), _) => (claim.claim_name.clone(), None),
                (_, Some(_)) => (format!("{name}-{}", volume.name), pod.metadata.uid.clone()),
                _ => return None,
            };
            Some(ClaimUse { name: PodName { namespace: namespace.clone(), name }, owner })
        });
        let mut profile = Self {
            claims: claims.collect(),
            namespace,
            labels: pod.metadata.labels.clone().unwrap_or_default(),
            leaving: pod.metadata.deletion_timestamp.is_some(),
            node_name: spec.node_name.clone().filter(|name| !name.is_empty()),
            selection: Selection::of(spec),
            tolerations: Tolerations::of(spec),
            preferred_nodes: preferred_nodes
                .into_iter()
                .flatten()
                .map(|it| (it.weight, NodeTerm::new(&it.preference)))
                .collect(),
            beside: Vec::new(),
            feelings: Vec::new(),
            spreads: Vec::new(),
            images: pod
                .all_containers()
                .filter_map(|container| container.image.as_deref())
                .map(full_image_name)
                .collect(),
        };
        if let Some(near) = affinity.and_then(|it| it.pod_affinity.as_ref()) {
            let required = near.required_during_scheduling_ignored_during_execution.as_deref().unwrap_or_default();
            let sets: Vec<_> = required.iter().map(|term| profile.pod_set(term)).collect();
            let query =
                |term: &PodAffinityTerm| Query { sets: sets.clone(), key: term.topology_key.clone(), among: None };
            profile.beside = required.iter().map(query).map(Arc::new).collect();
            profile.feel(required, Feeling::Requires, &near.preferred_during_scheduling_ignored_during_execution, 1);
        }
        if let Some(far) = affinity.and_then(|it| it.pod_anti_affinity.as_ref()) {
            let required = far.required_during_scheduling_ignored_during_execution.as_deref().unwrap_or_default();
            profile.feel(required, Feeling::Forbids, &far.preferred_during_scheduling_ignored_during_execution, -1);
        }
        let constraints = spec.topology_spread_constraints.as_deref().unwrap_or_default();
        profile.spreads = constraints.iter().map(|constraint| profile.spread(constraint, constraints)).collect();
        profile.spread_replicas(pod);
        profile
    }

    fn pod_set(&self, term: &PodAffinityTerm) -> PodSet {
        let selector = Selector::new(term.label_selector.as_ref())
            .with_keys(term.match_label_keys.as_deref(), &self.labels, true)
            .with_keys(term.mismatch_label_keys.as_deref(), &self.labels, false);
        let mut namespaces: BTreeSet<_> = term.namespaces.iter().flatten().cloned().collect();
        if namespaces.is_empty() && term.namespace_selector.is_none() {
            namespaces.insert(self.namespace.clone());
        }
        PodSet {
            selector,
            namespaces,
            namespace_selector: term.namespace_selector.as_ref().map(|it| Selector::new(Some(it))),
        }
    }

    fn feel(
        &mut self,
        required: &[PodAffinityTerm],
        feeling: Feeling,
        preferred: &Option<Vec<WeightedPodAffinityTerm>>,
        sign: i32,
    ) {
        let preferred =
            preferred.iter().flatten().map(|it| (&it.pod_affinity_term, Feeling::Prefers(sign * it.weight)));
        for (term, feeling) in required.iter().map(|term| (term, feeling)).chain(preferred) {
            let query = Query { sets: vec![self.pod_set(term)], key: term.topology_key.clone(), among: None };
            self.feelings.push((Arc::new(query), feeling));
        }
    }

    fn spread(&self, constraint: &TopologySpreadConstraint, all: &[TopologySpreadConstraint]) -> Spread {
        let selector = Selector::new(constraint.label_selector.as_ref());
        let selector = selector.with_keys(constraint.match_label_keys.as_deref(), &self.labels, true);
        let alike = all.iter().filter(|other| other.when_unsatisfiable == constraint.when_unsatisfiable);
        let among = NodeSet {
            keys: alike.map(|other| other.topology_key.clone()).collect(),
            selection: (constraint.node_affinity_policy.as_deref() != Some("Ignore")).then(|| self.selection.clone()),
            tolerations: (constraint.node_taints_policy.as_deref() == Some("Honor")).then(|| self.tolerations.clone()),
        };
        let counts_itself = selector.matches(&self.labels);
        // kube-scheduler counts no pod for an empty selector.
        let selector = if selector.is_empty() { Selector::new(None) } else { selector };
        Spread {
            query: self.spread_query(selector, &constraint.topology_key, among),
            is_required: constraint.when_unsatisfiable == "DoNotSchedule",
            max_skew: constraint.max_skew.unsigned_abs(),
            min_domains: constraint.min_domains.and_then(|least| least.try_into().ok()).unwrap_or(1),
            counts_itself,
        }
    }

    fn spread_query(&self, selector: Selector, key: &str, among: NodeSet) -> Arc<Query> {
        let set = PodSet { selector, namespaces: [self.namespace.clone()].into(), namespace_selector: None };
        Arc::new(Query { sets: vec![set], key: key.to_owned(), among: Some(among) })
    }

    /// The replicas of one controller prefer different hosts and zones, unless the pod has constraints of its own.
    fn spread_replicas(&mut self, pod: &Pod) {
        let mut owners = pod.metadata.owner_references.iter().flatten().filter(|owner| owner.controller == Some(true));
        let replicated = ["ReplicaSet", "ReplicationController", "StatefulSet"];
        let Some(owner) = owners.find(|owner| replicated.contains(&owner.kind.as_str())) else { return };
        self.labels.insert(OWNER.to_owned(), owner.uid.clone());
        if self.spreads.is_empty() {
            let selector = Selector::equal_to(self.labels.get_key_value(OWNER));
            let among = NodeSet { keys: BTreeSet::new(), selection: Some(self.selection.clone()), tolerations: None };
            let spreads = [(HOSTNAME, 3), (ZONE, 5)].map(|(key, max_skew)| {
                let query = self.spread_query(selector.clone(), key, among.clone());
                Spread { query, is_required: false, max_skew, min_domains: 1, counts_itself: true }
            });
            self.spreads = spreads.into();
        }
    }

    /// Whether only one node can have it, as with the pod of a DaemonSet.
    pub(super) fn is_tied(&self) -> bool {
        let names_one = |term: &NodeTerm| term.fields.anchors().any(|(_, names)| names.len() == 1);
        self.node_name.is_some() || matches!(&self.selection.affinity.0[..], [term] if names_one(term))
    }
}

impl Query {
    pub(super) fn matches(&self, pod: &Profile, namespace_labels: &Labels) -> bool {
        self.sets.iter().all(|set| {
            let by_labels =
                || set.namespace_selector.as_ref().is_some_and(|selector| selector.matches(namespace_labels));
            set.selector.matches(&pod.labels) && (set.namespaces.contains(&pod.namespace) || by_labels())
        })
    }

    /// The domain in which a matching pod on this node counts.
    pub(super) fn domain<'a>(&self, pod: &Profile, node: &'a Node) -> Option<&'a str> {
        node.labels.get(&self.key).filter(|_| self.among.as_ref().is_none_or(|among| !pod.leaving && among.has(node)))
    }
}

impl NodeSet {
    pub(super) fn has(&self, node: &Node) -> bool {
        self.keys.iter().all(|key| node.labels.contains_key(key))
            && self.selection.as_ref().is_none_or(|selection| selection.check(node).is_ok())
            && self.tolerations.as_ref().is_none_or(|tolerations| tolerations.check_taints(node).is_ok())
    }
}
