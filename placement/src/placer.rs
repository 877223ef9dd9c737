//! The placer: what is known of nodes, pods and volumes, and the search for the best node.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Namespace, PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::api::storage::v1::StorageClass;
use mesolet_pod::selector::NODE_NAME;
use mesolet_pod::{PodName, PodUid};

use crate::cache::ClusterCache;
use crate::filter::{FilterSettings, Filters};
use crate::index::IndexBucket;
use crate::node::Node;
use crate::pod::PodInfo;
use crate::score::{self, Utilization};
use crate::volumes::{StorageObjects, VolumeBinding};
use crate::weights::{Scoring, Strategy};

/// The search for one pod stops at this many feasible nodes, and the next search continues from there.
const FEASIBLE_NODES_TO_FIND: usize = 100;

#[derive(Default)]
pub struct Placer<Id> {
    pub(crate) cache: ClusterCache<Id>,
    pub(crate) storage: StorageObjects,
    scoring: Scoring,
    settings: FilterSettings,
    /// Each agent's node, as Mesos describes it.
    agents: BTreeMap<Id, Arc<Node>>,
    /// The API server's Nodes, by name. Each replaces the description of the agent with that name.
    node_objects: BTreeMap<String, Arc<Node>>,
    search_start: Id,
    /// A search has failed, in part because of other pods. So a change to any pod is worth a retry.
    blocked_by_pods: bool,
    needs_retry: bool,
}

/// The caller's answer for an agent that has the resources for the pod.
pub struct Fit {
    pub utilization: Utilization,
    /// Only the agents with the fewest are scored, so that a broken agent is the last choice.
    pub failed_launches: u32,
}

impl<Id: Ord + Clone + Default> Placer<Id> {
    /// `max_pods` is the limit for a node that does not state its own.
    pub fn new(scoring: Scoring, max_pods: u64) -> Self {
        Self { scoring, settings: FilterSettings { max_pods, ..FilterSettings::default() }, ..Self::default() }
    }
}

impl<Id: Ord + Clone> Placer<Id> {
    pub fn max_pods(&self) -> u64 {
        self.settings.max_pods
    }

    pub fn storage(&self) -> &StorageObjects {
        &self.storage
    }

    /// From now on an agent takes no pod until [`Self::set_node`] has given its Node.
    pub fn require_node_objects(&mut self) {
        self.settings.require_node_objects = true;
    }

    /// Adds or changes an agent, or with `None` removes it.
    pub fn set_agent(&mut self, agent: &Id, node: Option<Arc<Node>>) {
        let was_known = self.agents.contains_key(agent);
        update(&mut self.agents, agent.clone(), node);
        // A new agent is offered anyway, but it can also change the topology domains of other agents.
        self.needs_retry |= self.update_cached_node(agent) && (was_known || self.blocked_by_pods);
    }

    /// Adds or changes a Node of the API server, or with `None` removes it.
    pub fn set_node(&mut self, name: &str, node: Option<Arc<Node>>) {
        self.require_node_objects();
        if update(&mut self.node_objects, name.to_owned(), node) {
            self.needs_retry = true;
            let agents = self.cache.nodes_by_field.get(NODE_NAME, name).into_iter().flat_map(IndexBucket::iter);
            for agent in Vec::from_iter(agents.cloned()) {
                self.update_cached_node(&agent);
            }
        }
    }

    fn update_cached_node(&mut self, agent: &Id) -> bool {
        let node = self.agents.get(agent).map(|node| self.node_objects.get(&node.name).unwrap_or(node));
        self.cache.set_node(agent, node.cloned())
    }

    /// A reserved node takes only pods that can run nowhere else, so that others do not fill it first.
    pub fn reserve_for_daemons(&mut self, name: &str, reserved: bool) {
        if reserved {
            self.settings.reserved_for_daemons.insert(name.to_owned());
        } else {
            self.needs_retry |= self.settings.reserved_for_daemons.remove(name);
        }
    }

    pub fn set_namespace(&mut self, name: &str, namespace: Option<&Namespace>) {
        let labels = namespace.map(|namespace| namespace.metadata.labels.clone().unwrap_or_default());
        self.needs_retry |= self.cache.set_namespace(name, labels);
    }

    pub fn set_claim(&mut self, name: &PodName, claim: Option<PersistentVolumeClaim>) {
        self.needs_retry |= update(&mut self.storage.claims, name.clone(), claim);
    }

    pub fn set_volume(&mut self, name: &str, volume: Option<PersistentVolume>) {
        self.needs_retry |= update(&mut self.storage.volumes, name.to_owned(), volume);
    }

    pub fn set_class(&mut self, name: &str, class: Option<StorageClass>) {
        self.needs_retry |= update(&mut self.storage.classes, name.to_owned(), class);
    }

    /// Takes a binding as done until the API server says otherwise, so that no volume goes to two claims.
    pub fn assume_binding(&mut self, binding: VolumeBinding) {
        self.storage.assume(binding);
    }

    /// Adds a pod to an agent, or updates it there.
    pub fn set_pod(&mut self, uid: &PodUid, agent: &Id, pod: Arc<PodInfo>) {
        if self.cache.set_pod(uid, agent, pod) {
            self.handle_pod_change();
        }
    }

    pub fn mark_terminating(&mut self, uid: &PodUid) {
        if let Some((agent, pod)) = self.cache.pod(uid) {
            let (agent, pod) = (agent.clone(), PodInfo { terminating: true, ..PodInfo::clone(pod) });
            self.set_pod(uid, &agent, Arc::new(pod));
        }
    }

    pub fn remove_pod(&mut self, uid: &PodUid) {
        if self.cache.remove_pod(uid).is_some() {
            self.handle_pod_change();
        }
    }

    fn handle_pod_change(&mut self) {
        self.needs_retry |= std::mem::take(&mut self.blocked_by_pods);
    }

    /// Whether, since the last call, a filter may have come to pass a node that it rejected.
    pub fn take_needs_retry(&mut self) -> bool {
        std::mem::take(&mut self.needs_retry)
    }

    pub(crate) fn filters<'a>(&'a mut self, pod: &'a PodInfo) -> Filters<'a, Id> {
        Filters::new(&mut self.cache, &self.storage, &self.settings, pod)
    }

    /// See `DryRun::find_node`.
    pub(crate) fn find_node<Offer>(
        &mut self,
        pod: &PodInfo,
        pinned_to: Option<&Id>,
        offers: &BTreeMap<Id, Offer>,
        mut fit: impl FnMut(&Id, &Offer) -> Option<Fit>,
    ) -> Option<(Id, Vec<VolumeBinding>)> {
        let filters = Filters::new(&mut self.cache, &self.storage, &self.settings, pod);
        let indexed = pinned_to.map(|agent| BTreeSet::from([agent])).or_else(|| filters.indexed_candidates());
        let start = &self.search_start;
        let candidates: Box<dyn Iterator<Item = (&Id, &Offer)>> = match indexed {
            Some(agents) => {
                let (before, after): (Vec<_>, Vec<_>) = agents.into_iter().partition(|agent| *agent < start);
                Box::new(after.into_iter().chain(before).filter_map(|agent| offers.get_key_value(agent)))
            }
            None => Box::new(offers.range(start..).chain(offers.range(..start))),
        };
        let (mut feasible, mut blocked_by_pods) = (Vec::new(), filters.rejects_every_node());
        for (agent, offer) in candidates {
            match filters.check(agent) {
                Ok(node) => feasible.extend(fit(agent, offer).map(|fit| (agent, node.clone(), fit))),
                Err(reason) => blocked_by_pods |= reason.depends_on_other_pods(),
            }
            if feasible.len() == FEASIBLE_NODES_TO_FIND {
                break;
            }
        }
        self.blocked_by_pods |= blocked_by_pods && feasible.is_empty();
        if let [(first, ..), .., (last, ..)] = &feasible[..]
            && feasible.len() == FEASIBLE_NODES_TO_FIND
        {
            // Packing stays with the same agents until they are full.
            self.search_start = Id::clone(if self.scoring.strategy == Strategy::Pack { first } else { last });
        }
        let fewest_failures = feasible.iter().map(|(.., fit)| fit.failed_launches).min()?;
        feasible.retain(|(.., fit)| fit.failed_launches == fewest_failures);
        let nodes: Vec<_> = feasible.iter().map(|(_, node, fit)| (&**node, fit.utilization)).collect();
        let (agent, node, _) = &feasible[score::best(&mut self.cache, self.scoring, pod, &nodes)];
        let bindings = if pod.claims.is_empty() { Vec::new() } else { self.filters(pod).volume_bindings(node) };
        Some((Id::clone(agent), bindings))
    }
}

/// Sets or removes an entry, and returns whether anything changed.
fn update<K: Ord, V: PartialEq>(map: &mut BTreeMap<K, V>, key: K, value: Option<V>) -> bool {
    let changed = map.get(&key) != value.as_ref();
    match value {
        Some(value) => map.insert(key, value),
        None => map.remove(&key),
    };
    changed
}
