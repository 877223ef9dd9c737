//! The filters, which decide whether a node is feasible for a pod. The crate's documentation has the steps for
//! adding one.

use std::collections::BTreeSet;
use std::sync::Arc;

use mesolet_pod::admission::PODS;
use mesolet_pod::selector::{NODE_NAME, NodeAffinity, NodeTerm, Selector};

use crate::cache::{ClusterCache, DomainCounts, NodeInfo};
use crate::index::{IndexBucket, total_len};
use crate::node::{Node, TaintEffect};
use crate::pod::{AffinityKind, PodInfo};
use crate::reasons::UnschedulableReason;
use crate::volumes::{PodVolumes, VolumeBinding};

/// Gives the reason why the node cannot take the pod, if there is one.
type Filter = fn(&FilterInput, &NodeInfo) -> Option<UnschedulableReason>;

/// They run in this order, and the first rejection is the node's reason. Later filters' reasons are not reported.
const FILTERS: &[Filter] = &[
    node_name,
    node_object_exists,
    node_affinity,
    node_unschedulable,
    taint_toleration,
    pod_limit,
    scalar_resources,
    reserved_for_daemon_sets,
    |input, info| input.volumes.check(&info.node),
    topology_labels,
    topology_spread,
    pod_affinity,
];

/// What a filter may read beside the node. It is computed once for a pod, like the state of kube-scheduler's PreFilter.
struct FilterInput<'a> {
    pod: &'a PodInfo,
    settings: &'a FilterSettings,
    volumes: PodVolumes<'a>,
    inter_pod: InterPodRules<'a>,
}

#[derive(Default)]
pub(crate) struct FilterSettings {
    /// The limit for a node that does not state its own.
    pub(crate) max_pods: u64,
    /// There is an API server, so an agent needs a Node object.
    pub(crate) require_node_objects: bool,
    /// The names of the nodes that take only pods that can run nowhere else, such as those of DaemonSets.
    pub(crate) reserved_for_daemon_sets: BTreeSet<String>,
}

fn node_name(input: &FilterInput, info: &NodeInfo) -> Option<UnschedulableReason> {
    let name = input.pod.node_name.as_ref().filter(|name| **name != info.node.name)?;
    Some(UnschedulableReason::NodeName(name.clone()))
}

fn node_object_exists(input: &FilterInput, info: &NodeInfo) -> Option<UnschedulableReason> {
    let needs_node_object = input.settings.require_node_objects && !bypasses_scheduler(input.pod);
    (needs_node_object && !info.node.from_node_object).then_some(UnschedulableReason::NoNodeObject)
}

fn node_affinity(input: &FilterInput, info: &NodeInfo) -> Option<UnschedulableReason> {
    if let Some((key, value)) = input.pod.selection.missing_label(&info.node) {
        return Some(UnschedulableReason::NodeSelector(format!("{key}={value}")));
    }
    (!info.node.matches_affinity(&input.pod.selection.affinity)).then_some(UnschedulableReason::NodeAffinity)
}

fn node_unschedulable(input: &FilterInput, info: &NodeInfo) -> Option<UnschedulableReason> {
    let tolerated = || input.pod.tolerations.tolerate("node.kubernetes.io/unschedulable", "", TaintEffect::NoSchedule);
    (info.node.cordoned && !bypasses_scheduler(input.pod) && !tolerated()).then_some(UnschedulableReason::Cordoned)
}

fn taint_toleration(input: &FilterInput, info: &NodeInfo) -> Option<UnschedulableReason> {
    let taint = input.pod.tolerations.blocking_taint(&info.node).filter(|_| !bypasses_scheduler(input.pod))?;
    Some(UnschedulableReason::Taint(taint.to_string()))
}

fn pod_limit(input: &FilterInput, info: &NodeInfo) -> Option<UnschedulableReason> {
    let max_pods = info.node.allocatable.get(PODS).unwrap_or(input.settings.max_pods);
    (info.pods.len() as u64 >= max_pods).then_some(UnschedulableReason::TooManyPods(max_pods))
}

/// An extended resource that the Node does not list is left to the caller, since Mesos may offer it.
fn scalar_resources(input: &FilterInput, info: &NodeInfo) -> Option<UnschedulableReason> {
    input.pod.scalar_requests.iter().find_map(|(resource, &need)| {
        let has = info.node.allocatable.get(resource)?;
        if need > has {
            return Some(UnschedulableReason::NodeTooSmall { resource: resource.clone(), need, has });
        }
        let used = info.pods.values().filter_map(|other| other.scalar_requests.get(resource));
        let free = used.fold(has, |free, used| free.saturating_sub(*used));
        (need > free).then(|| UnschedulableReason::NotAllocatable { resource: resource.clone(), need, free })
    })
}

fn reserved_for_daemon_sets(input: &FilterInput, info: &NodeInfo) -> Option<UnschedulableReason> {
    let is_reserved = input.settings.reserved_for_daemon_sets.contains(&info.node.name);
    (is_reserved && !input.pod.targets_one_node()).then_some(UnschedulableReason::ReservedForDaemonSets)
}

fn topology_labels(FilterInput { inter_pod, .. }: &FilterInput, info: &NodeInfo) -> Option<UnschedulableReason> {
    let mut rules = inter_pod.spreads.iter().map(|(counts, _)| counts).chain(&inter_pod.affinity);
    let lacking = rules.find(|counts| counts.at(&info.node).is_none())?;
    Some(UnschedulableReason::NoTopologyLabel(lacking.topology_key.to_owned()))
}

fn topology_spread(FilterInput { inter_pod, .. }: &FilterInput, info: &NodeInfo) -> Option<UnschedulableReason> {
    let (full, _) = inter_pod.spreads.iter().find(|(counts, max)| counts.at(&info.node).map(i64::from) > Some(*max))?;
    Some(UnschedulableReason::MaxSkew(full.topology_key.to_owned()))
}

fn pod_affinity(FilterInput { inter_pod, .. }: &FilterInput, info: &NodeInfo) -> Option<UnschedulableReason> {
    let in_domain = |counts: &DomainCounts| counts.at(&info.node).is_some_and(|count| count > 0);
    if !inter_pod.is_first_matching_pod && !inter_pod.affinity.iter().all(in_domain) {
        Some(UnschedulableReason::PodAffinity)
    } else if inter_pod.anti_affinity.iter().any(in_domain) {
        Some(UnschedulableReason::PodAntiAffinity)
    } else {
        inter_pod.existing_anti_affinity.iter().any(in_domain).then_some(UnschedulableReason::ExistingPodAntiAffinity)
    }
}

/// In Kubernetes a pod with `nodeName` never passes through the scheduler, so only the kubelet's checks apply to it.
fn bypasses_scheduler(pod: &PodInfo) -> bool {
    pod.node_name.is_some()
}

/// A pod's required affinity, anti-affinity and topology spread, each with the counts of the pods that it is about.
#[derive(Default)]
struct InterPodRules<'a> {
    affinity: Vec<DomainCounts<'a>>,
    /// The pod matches its own affinity, and no other pod does yet. It may go anywhere, or its group could never start.
    is_first_matching_pod: bool,
    anti_affinity: Vec<DomainCounts<'a>>,
    /// The pods whose own anti-affinity selects this pod.
    existing_anti_affinity: Vec<DomainCounts<'a>>,
    /// Each with the most pods that a domain may have before this pod joins it.
    spreads: Vec<(DomainCounts<'a>, i64)>,
}

impl<'a> InterPodRules<'a> {
    /// Fills the cache with the pod's counts. The rules borrow them, so the cache is returned as a shared borrow.
    fn new<Id: Ord + Clone>(cache: &'a mut ClusterCache<Id>, pod: &'a PodInfo) -> (Self, &'a ClusterCache<Id>) {
        let required_anti = pod.affinity_terms.iter().filter(|term| term.kind == AffinityKind::RequiredAnti);
        let required_anti = required_anti.map(|term| &term.query);
        let spreads = pod.spreads.iter().filter(|spread| spread.is_required);
        let queries =
            pod.required_affinity.iter().chain(required_anti.clone()).chain(spreads.clone().map(|it| &it.query));
        cache.prepare(queries, true);
        let cache = &*cache;

        let affinity: Vec<_> = pod.required_affinity.iter().map(|query| cache.matching_pods(query)).collect();
        let is_first_matching_pod = affinity.iter().all(|counts| counts.counter.len() == 0)
            && pod.required_affinity.first().is_some_and(|query| cache.matches(query, pod));
        let anti_affinity = required_anti.map(|query| cache.matching_pods(query)).collect();
        let existing = cache.terms_selecting(pod).filter(|(_, kind)| *kind == AffinityKind::RequiredAnti);
        let existing_anti_affinity = existing.map(|(counts, _)| counts).collect();
        let spreads = spreads.map(|spread| {
            let (counts, domains) = (cache.matching_pods(&spread.query), cache.domain_count(&spread.query));
            let has_empty_domain = counts.counter.len() < domains || domains < spread.min_domains;
            let minimum = if has_empty_domain { 0 } else { counts.counter.min() };
            (counts, i64::from(minimum) + i64::from(spread.max_skew) - i64::from(spread.counts_itself))
        });
        (
            Self { affinity, is_first_matching_pod, anti_affinity, existing_anti_affinity, spreads: spreads.collect() },
            cache,
        )
    }
}

/// All filters, prepared for one pod.
pub struct Filters<'a, Id> {
    cache: &'a ClusterCache<Id>,
    /// An error keeps the pod off every node.
    input: Result<FilterInput<'a>, UnschedulableReason>,
}

/// Looking candidates up in the label index pays only if it leaves no more nodes than this.
const MAX_INDEXED_CANDIDATES: usize = 1000;

impl<'a, Id: Ord + Clone> Filters<'a, Id> {
    pub(crate) fn new(cache: &'a mut ClusterCache<Id>, settings: &'a FilterSettings, pod: &'a PodInfo) -> Self {
        let input = |volumes, inter_pod| FilterInput { pod, settings, volumes, inter_pod };
        if bypasses_scheduler(pod) {
            return Self { cache, input: Ok(input(PodVolumes::default(), InterPodRules::default())) };
        }
        let (inter_pod, cache) = InterPodRules::new(cache, pod);
        Self { cache, input: PodVolumes::new(&cache.storage, &pod.claims).map(|volumes| input(volumes, inter_pod)) }
    }

    /// Gives the agent's node if it passes every filter.
    pub fn check(&self, agent: &Id) -> Result<&'a Arc<Node>, UnschedulableReason> {
        let input = self.input.as_ref().map_err(Clone::clone)?;
        let info = self.cache.nodes.get(agent).ok_or(UnschedulableReason::AgentUnlisted)?;
        FILTERS.iter().find_map(|filter| filter(input, info)).map_or(Ok(&info.node), Err)
    }

    pub(crate) fn rejects_every_node(&self) -> bool {
        self.input.is_err()
    }

    /// The bindings that the pod's unbound claims need on a node that has passed.
    pub(crate) fn volume_bindings(&self, node: &Node) -> Vec<VolumeBinding> {
        self.input.as_ref().map(|input| input.volumes.bindings(node)).unwrap_or_default()
    }

    /// The only agents that can pass, by the label indexes. `None` if that rules out too few, so all must be checked.
    pub(crate) fn indexed_candidates(&self) -> Option<BTreeSet<&'a Id>> {
        let ClusterCache { nodes_by_label, nodes_by_field, .. } = self.cache;
        let Ok(FilterInput { pod, volumes, .. }) = &self.input else { return Some(BTreeSet::new()) };
        let by_name = pod.node_name.as_ref().map(|name| nodes_by_field.get(NODE_NAME, name).into_iter().collect());
        let by_selector = nodes_by_label.candidates(&Selector::equal_to(&pod.selection.labels));
        let by_affinity = |affinity: &NodeAffinity| {
            let mut buckets = Vec::new();
            for NodeTerm { fields, labels } in &affinity.0 {
                buckets.extend(nodes_by_field.candidates(fields).or_else(|| nodes_by_label.candidates(labels))?);
            }
            Some(buckets)
        };
        let affinities = volumes.node_affinities().chain([&pod.selection.affinity]);
        let alternatives = affinities.filter_map(by_affinity).chain(by_name).chain(by_selector);
        let smallest = alternatives.min_by_key(|buckets| total_len(buckets))?;
        (total_len(&smallest) <= MAX_INDEXED_CANDIDATES)
            .then(|| smallest.into_iter().flat_map(IndexBucket::iter).collect())
    }
}
