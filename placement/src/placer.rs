//! The placer: what is known of nodes, pods and volumes, and the search for the best node.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Namespace, PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::api::storage::v1::StorageClass;
use mesolet_pod::selector::NODE_NAME;
use mesolet_pod::{NamespacedName, PodUid};

use crate::cache::ClusterCache;
use crate::filter::{FilterSettings, Filters};
use crate::index::{IndexBucket, set_or_remove};
use crate::node::Node;
use crate::pod::PodInfo;
use crate::score::{self, Scoring, Strategy, Utilization};
use crate::volumes::{StorageObjects, VolumeBinding};

/// The search for one pod stops at this many feasible nodes, and the next search continues from there.
const FEASIBLE_NODES_TO_FIND: usize = 100;

#[derive(Default)]
pub struct Placer<Id> {
    cache: ClusterCache<Id>,
    scoring: Scoring,
    settings: FilterSettings,
    /// Each agent's node, as Mesos describes it.
    agents: BTreeMap<Id, Arc<Node>>,
    /// The API server's Nodes, by name. Each replaces the description of the agent with that name.
    node_objects: BTreeMap<String, Arc<Node>>,
    /// Where the next search begins, like kube-scheduler's `nextStartNodeIndex`.
    search_start: Id,
    /// A search has failed, in part because of other pods. So a change to any pod is worth a retry.
    blocked_by_pods: bool,
    needs_retry: bool,
}

/// The caller's answer for an agent that has the resources for the pod.
pub struct Fit {
    pub utilization: Utilization,
    /// Only the agents with the fewest failed launches are scored, so that a broken agent is the last choice.
    pub failed_launches: u32,
}

impl<Id: Ord + Clone + Default> Placer<Id> {
    /// `max_pods` is the limit for a node that does not state its own.
    pub fn new(scoring: Scoring, max_pods: u64) -> Self {
        Self { scoring, settings: FilterSettings { max_pods, ..FilterSettings::default() }, ..Self::default() }
    }

    pub fn max_pods(&self) -> u64 {
        self.settings.max_pods
    }

    /// From now on an agent takes no pod until [`Self::set_node_object`] has given its Node.
    pub fn require_node_objects(&mut self) {
        self.settings.require_node_objects = true;
    }

    /// Adds or changes an agent, or with `None` removes it.
    pub fn set_agent(&mut self, agent: &Id, node: Option<Arc<Node>>) {
        let was_known = self.agents.contains_key(agent);
        set_or_remove(&mut self.agents, agent.clone(), node);
        // A new agent is offered anyway, but it can also change the topology domains of other agents.
        self.needs_retry |= self.update_cached_node(agent) && (was_known || self.blocked_by_pods);
    }

    /// Adds or changes a Node of the API server, or with `None` removes it.
    pub fn set_node_object(&mut self, name: &str, node: Option<Arc<Node>>) {
        self.require_node_objects();
        if set_or_remove(&mut self.node_objects, name.to_owned(), node) {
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

    /// Keeps a node for the pods of DaemonSets, so that others do not fill it first. This is not a Mesos reservation.
    pub fn reserve_for_daemon_sets(&mut self, name: &str, reserved: bool) {
        if reserved {
            self.settings.reserved_for_daemon_sets.insert(name.to_owned());
        } else {
            self.needs_retry |= self.settings.reserved_for_daemon_sets.remove(name);
        }
    }

    pub fn set_namespace(&mut self, name: &str, namespace: Option<&Namespace>) {
        let labels = namespace.map(|namespace| namespace.metadata.labels.clone().unwrap_or_default());
        self.needs_retry |= self.cache.set_namespace(name, labels);
    }

    pub fn set_claim(&mut self, name: &NamespacedName, claim: Option<PersistentVolumeClaim>) {
        self.needs_retry |= set_or_remove(&mut self.cache.storage.claims, name.clone(), claim);
    }

    pub fn set_volume(&mut self, name: &str, volume: Option<PersistentVolume>) {
        self.needs_retry |= set_or_remove(&mut self.cache.storage.volumes, name.to_owned(), volume);
    }

    pub fn set_class(&mut self, name: &str, class: Option<StorageClass>) {
        self.needs_retry |= set_or_remove(&mut self.cache.storage.classes, name.to_owned(), class);
    }

    /// Takes a binding as done until the API server says otherwise, so that no volume goes to two claims.
    pub fn assume_binding(&mut self, binding: VolumeBinding) {
        self.cache.storage.assume(binding);
    }

    /// Adds a pod to an agent, or updates it there.
    pub fn set_pod(&mut self, uid: &PodUid, agent: &Id, pod: Arc<PodInfo>) {
        self.needs_retry |= self.cache.set_pod(uid, agent, pod) && take(&mut self.blocked_by_pods);
    }

    pub fn mark_terminating(&mut self, uid: &PodUid) {
        if let Some((agent, pod)) = self.cache.pod(uid) {
            let (agent, pod) = (agent.clone(), PodInfo { terminating: true, ..PodInfo::clone(pod) });
            self.set_pod(uid, &agent, Arc::new(pod));
        }
    }

    pub fn remove_pod(&mut self, uid: &PodUid) {
        self.needs_retry |= self.cache.remove_pod(uid).is_some() && take(&mut self.blocked_by_pods);
    }

    /// Whether something has changed since the last call that may make an unschedulable pod schedulable.
    pub fn take_needs_retry(&mut self) -> bool {
        take(&mut self.needs_retry)
    }
}

/// A placer with temporary changes, such as the assumed pods of a gang. All are undone when this is dropped.
pub struct DryRun<'a, Id: Ord + Clone> {
    placer: &'a mut Placer<Id>,
    undo: Vec<Undo<Id>>,
}

/// An object as it was before a change.
enum Undo<Id> {
    Pod(PodUid, Option<(Id, Arc<PodInfo>)>),
    Binding(VolumeBinding),
}

impl<'a, Id: Ord + Clone> DryRun<'a, Id> {
    pub fn new(placer: &'a mut Placer<Id>) -> Self {
        Self { placer, undo: Vec::new() }
    }

    /// A dry run on top of this one, in which these pods are on no node.
    pub fn without<'p>(&mut self, pods: impl IntoIterator<Item = &'p PodUid>) -> DryRun<'_, Id> {
        let mut nested = DryRun::new(self.placer);
        for uid in pods {
            nested.undo.push(Undo::Pod(uid.clone(), nested.placer.cache.remove_pod(uid)));
        }
        nested
    }

    /// Assumes a result of [`Self::find_node`], so that the next search takes the pod and its volumes into account.
    pub fn assume(&mut self, uid: &PodUid, pod: Arc<PodInfo>, agent: &Id, bindings: &[VolumeBinding]) {
        self.undo.push(Undo::Pod(uid.clone(), self.placer.cache.remove_pod(uid)));
        self.placer.cache.set_pod(uid, agent, pod);
        for binding in bindings {
            self.undo.extend(self.placer.cache.storage.assume(binding.clone()).map(Undo::Binding));
        }
    }

    pub fn storage(&self) -> &StorageObjects {
        &self.placer.cache.storage
    }

    pub fn filters<'p>(&'p mut self, pod: &'p PodInfo) -> Filters<'p, Id> {
        Filters::new(&mut self.placer.cache, &self.placer.settings, pod)
    }

    /// The best of the agents in `offers`, or only the one that the pod is `pinned_to`. For each agent that passes the
    /// filters, `fit` says whether its offer has the resources.
    ///
    /// If bindings come with the agent, the pod cannot start before they are written and its claims are bound.
    pub fn find_node<Offer>(
        &mut self,
        pod: &PodInfo,
        pinned_to: Option<&Id>,
        offers: &BTreeMap<Id, Offer>,
        mut fit: impl FnMut(&Id, &Offer) -> Option<Fit>,
    ) -> Option<(Id, Vec<VolumeBinding>)> {
        let placer = &mut *self.placer;
        let filters = Filters::new(&mut placer.cache, &placer.settings, pod);
        let indexed = pinned_to.map(|agent| BTreeSet::from([agent])).or_else(|| filters.indexed_candidates());
        let start = &placer.search_start;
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
        placer.blocked_by_pods |= blocked_by_pods && feasible.is_empty();
        let was_cut_short = feasible.len() == FEASIBLE_NODES_TO_FIND;
        if was_cut_short && let [(first, ..), .., (last, ..)] = &feasible[..] {
            // Packing stays with the same agents until they are full.
            placer.search_start = Id::clone(if placer.scoring.strategy == Strategy::Pack { first } else { last });
        }
        let fewest_failures = feasible.iter().map(|(.., fit)| fit.failed_launches).min()?;
        feasible.retain(|(.., fit)| fit.failed_launches == fewest_failures);
        let nodes: Vec<_> = feasible.iter().map(|(_, node, fit)| (&**node, fit.utilization)).collect();
        let (agent, node, _) = &feasible[score::best(&mut placer.cache, placer.scoring, pod, &nodes)];
        let bindings = if pod.claims.is_empty() { Vec::new() } else { self.filters(pod).volume_bindings(node) };
        Some((Id::clone(agent), bindings))
    }
}

impl<Id: Ord + Clone> Drop for DryRun<'_, Id> {
    fn drop(&mut self) {
        while let Some(undo) = self.undo.pop() {
            match undo {
                Undo::Pod(uid, Some((agent, pod))) => _ = self.placer.cache.set_pod(&uid, &agent, pod),
                Undo::Pod(uid, None) => _ = self.placer.cache.remove_pod(&uid),
                Undo::Binding(before) => _ = self.placer.cache.storage.assume(before),
            }
        }
    }
}
