//! The filters, which decide whether a node is feasible for a pod. To add one, write a function and list it in
//! [`FILTERS`].

mod inter_pod;

use std::collections::BTreeSet;
use std::sync::Arc;

use mesolet_pod::selector::{NODE_NAME, NodeAffinity, Selector};

use self::inter_pod::InterPodRules;
use crate::cache::{ClusterCache, NodeInfo};
use crate::index::{IndexBucket, total_len};
use crate::node::{Node, TaintEffect};
use crate::pod::PodInfo;
use crate::reasons::UnschedulableReason;
use crate::volumes::{PodVolumes, StorageObjects, VolumeBinding};

type Filter = fn(&FilterInput, &NodeInfo) -> FilterResult;
type FilterResult = Result<(), UnschedulableReason>;

/// They run in this order, and the first failure is the node's reason. So permanent reasons come first.
const FILTERS: &[Filter] = &[
    node_name,
    node_registered,
    node_affinity,
    node_unschedulable,
    taint_toleration,
    pod_limit,
    daemons_first,
    |input, info| input.volumes.check(&info.node),
    |input, info| input.inter_pod.check_topology_labels(&info.node),
    |input, info| input.inter_pod.check_topology_spread(&info.node),
    |input, info| input.inter_pod.check_affinity(&info.node),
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
    /// The names of the nodes that take only pods that can run nowhere else.
    pub(crate) reserved_for_daemons: BTreeSet<String>,
}

fn node_name(input: &FilterInput, info: &NodeInfo) -> FilterResult {
    match &input.pod.node_name {
        Some(name) if *name != info.node.name => Err(UnschedulableReason::NodeName(name.clone())),
        _ => Ok(()),
    }
}

fn node_registered(input: &FilterInput, info: &NodeInfo) -> FilterResult {
    if input.settings.require_node_objects && !info.node.registered && !bypasses_scheduler(input.pod) {
        return Err(UnschedulableReason::NoNodeObject);
    }
    Ok(())
}

fn node_affinity(input: &FilterInput, info: &NodeInfo) -> FilterResult {
    let selection = &input.pod.selection;
    if let Some((key, value)) = selection.missing_label(&info.node) {
        return Err(UnschedulableReason::NodeSelector(format!("{key}={value}")));
    }
    if !info.node.matches_affinity(&selection.affinity) {
        return Err(UnschedulableReason::NodeAffinity);
    }
    Ok(())
}

fn node_unschedulable(input: &FilterInput, info: &NodeInfo) -> FilterResult {
    let tolerated = || input.pod.tolerations.tolerate("node.kubernetes.io/unschedulable", "", TaintEffect::NoSchedule);
    if info.node.cordoned && !bypasses_scheduler(input.pod) && !tolerated() {
        return Err(UnschedulableReason::Cordoned);
    }
    Ok(())
}

fn taint_toleration(input: &FilterInput, info: &NodeInfo) -> FilterResult {
    match input.pod.tolerations.blocking_taint(&info.node) {
        Some(taint) if !bypasses_scheduler(input.pod) => Err(UnschedulableReason::Taint(taint.to_string())),
        _ => Ok(()),
    }
}

fn pod_limit(input: &FilterInput, info: &NodeInfo) -> FilterResult {
    let max_pods = info.node.max_pods.unwrap_or(input.settings.max_pods);
    if info.pods.len() as u64 >= max_pods {
        return Err(UnschedulableReason::TooManyPods(max_pods));
    }
    Ok(())
}

fn daemons_first(input: &FilterInput, info: &NodeInfo) -> FilterResult {
    if input.settings.reserved_for_daemons.contains(&info.node.name) && !input.pod.targets_one_node() {
        return Err(UnschedulableReason::ReservedForDaemons);
    }
    Ok(())
}

/// In Kubernetes a pod with `nodeName` never passes through the scheduler, so only the kubelet's checks apply to it.
fn bypasses_scheduler(pod: &PodInfo) -> bool {
    pod.node_name.is_some()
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
    pub(crate) fn new(
        cache: &'a mut ClusterCache<Id>,
        storage: &'a StorageObjects,
        settings: &'a FilterSettings,
        pod: &'a PodInfo,
    ) -> Self {
        if bypasses_scheduler(pod) {
            let input =
                FilterInput { pod, settings, volumes: PodVolumes::default(), inter_pod: InterPodRules::default() };
            return Self { cache, input: Ok(input) };
        }
        InterPodRules::prepare(cache, pod);
        let cache = &*cache;
        let volumes = storage.pod_volumes(&pod.claims, &cache.claims);
        let input =
            volumes.map(|volumes| FilterInput { pod, settings, volumes, inter_pod: InterPodRules::new(cache, pod) });
        Self { cache, input }
    }

    /// Gives the agent's node if it passes every filter.
    pub fn check(&self, agent: &Id) -> Result<&'a Arc<Node>, UnschedulableReason> {
        let input = self.input.as_ref().map_err(Clone::clone)?;
        let info = self.cache.nodes.get(agent).ok_or(UnschedulableReason::AgentUnlisted)?;
        FILTERS.iter().try_for_each(|filter| filter(input, info))?;
        Ok(&info.node)
    }

    pub(crate) fn rejects_every_node(&self) -> bool {
        self.input.is_err()
    }

    /// The bindings that the pod's unbound claims need on a node that has passed.
    pub(crate) fn volume_bindings(&self, node: &Node) -> Vec<VolumeBinding> {
        self.input.as_ref().map(|input| input.volumes.bindings(node)).unwrap_or_default()
    }

    /// The only agents that can pass, if the label indexes leave few enough.
    pub(crate) fn indexed_candidates(&self) -> Option<BTreeSet<&'a Id>> {
        let ClusterCache { nodes_by_label, nodes_by_field, .. } = self.cache;
        let Ok(FilterInput { pod, volumes, .. }) = &self.input else { return Some(BTreeSet::new()) };
        let by_name = pod.node_name.as_ref().map(|name| nodes_by_field.get(NODE_NAME, name).into_iter().collect());
        let by_selector = nodes_by_label.candidates(&Selector::equal_to(&pod.selection.labels));
        let by_affinity = |affinity: &NodeAffinity| {
            let mut buckets = Vec::new();
            for term in &affinity.0 {
                buckets.extend(
                    nodes_by_field.candidates(&term.fields).or_else(|| nodes_by_label.candidates(&term.labels))?,
                );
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
