//! Chooses an agent for a pod, from what it is told of nodes, pods and volumes.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Included, Unbounded};
use std::sync::Arc;

use k8s_openapi::api::core::v1::{Namespace, PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::api::storage::v1::StorageClass;
use mesolet_pod::selector::{NODE_NAME, NodeAffinity, Selector};
use mesolet_pod::{Bundle, PodName, PodUid};
use mesolet_proto::v1::AgentId;

use super::census::Census;
use super::claims::{Binding, Storage, Wants};
use super::disks::Disks;
use super::fit::Usage;
use super::index::{Filed, size};
use super::neighbours::Neighbours;
use super::profile::Profile;
use super::weights::{Placement, Strategy};
use super::{Claim, Miss, Needs, Node, score};

/// The search for one pod ends when this many agents fit. The next pod's goes on from there.
const ENOUGH: usize = 100;
/// A selector that leaves no more agents than this is worth following through the index.
const FEW: usize = 1000;

pub(crate) struct Placer {
    placement: Placement,
    /// For a node that does not state its own.
    max_pods: u64,
    census: Census,
    storage: Storage,
    /// As Mesos describes them.
    agents: BTreeMap<AgentId, Arc<Node>>,
    /// By name, as the API server describes them, if there is one.
    nodes: Option<BTreeMap<String, Arc<Node>>>,
    for_daemons: BTreeSet<String>,
    next: AgentId,
    /// Some pod found no agent, and other pods were among the reasons.
    hindered: bool,
    stirred: bool,
}

/// How an agent that has room would be with the pod.
pub(crate) struct Fit {
    pub(crate) usage: Usage,
    /// Only the agents with the fewest are scored.
    pub(crate) demerits: u32,
}

pub(crate) enum Choice {
    Launch(AgentId, Claim),
    /// The pod waits until its claims are bound, and their volumes then draw it to the agent that was chosen.
    Bind(AgentId, Claim, Vec<Binding>),
}

/// All the filters for one pod but those on resources and ports, which are [`Needs::claim`].
pub(crate) struct Judge<'a> {
    placer: &'a Placer,
    pod: &'a Profile,
    neighbours: Neighbours<'a>,
    wants: Result<Wants<'a>, Miss>,
}

impl Placer {
    pub(crate) fn new(placement: Placement, max_pods: u64) -> Self {
        Self {
            placement,
            max_pods,
            census: Census::default(),
            storage: Storage::default(),
            agents: BTreeMap::new(),
            nodes: None,
            for_daemons: BTreeSet::new(),
            next: AgentId::default(),
            hindered: false,
            stirred: false,
        }
    }

    /// The kubelets' limit, as the scheduler's settings have it.
    pub(crate) fn max_pods(&self) -> u64 {
        self.max_pods
    }

    /// From now on an agent takes no pod until [`Self::set_node`] has told of its Node.
    pub(crate) fn require_nodes(&mut self) {
        self.nodes.get_or_insert_default();
    }

    pub(crate) fn set_agent(&mut self, agent: &AgentId, node: Option<Arc<Node>>) {
        let was_known = self.agents.contains_key(agent);
        set(&mut self.agents, agent, node);
        // A new agent's offers come unasked.
        self.stirred |= self.refresh(agent) && (was_known || self.hindered);
    }

    pub(crate) fn set_node(&mut self, name: &str, node: Option<Arc<Node>>) {
        if set(self.nodes.get_or_insert_default(), &name.to_owned(), node) {
            self.stirred = true;
            let named = self.census.nodes_by_field.get(NODE_NAME, name).into_iter().flat_map(Filed::iter);
            for agent in Vec::from_iter(named.cloned()) {
                self.refresh(&agent);
            }
        }
    }

    fn refresh(&mut self, agent: &AgentId) -> bool {
        let node =
            self.agents.get(agent).map(|own| self.nodes.as_ref().and_then(|all| all.get(&own.name)).unwrap_or(own));
        self.census.set_node(agent, node.cloned())
    }

    /// While it holds, the node takes only pods that can go nowhere else.
    pub(crate) fn reserve_for_daemons(&mut self, name: &str, reserved: bool) {
        if reserved {
            self.for_daemons.insert(name.to_owned());
        } else {
            self.stirred |= self.for_daemons.remove(name);
        }
    }

    pub(crate) fn set_namespace(&mut self, name: &str, namespace: Option<&Namespace>) {
        self.stirred |=
            self.census.set_namespace(name, namespace.map(|it| it.metadata.labels.clone().unwrap_or_default()));
    }

    pub(crate) fn set_claim(&mut self, name: &PodName, claim: Option<PersistentVolumeClaim>) {
        self.stirred |= set(&mut self.storage.claims, name, claim);
    }

    pub(crate) fn set_volume(&mut self, name: &str, volume: Option<PersistentVolume>) {
        self.stirred |= set(&mut self.storage.volumes, &name.to_owned(), volume);
    }

    pub(crate) fn set_class(&mut self, name: &str, class: Option<StorageClass>) {
        self.stirred |= set(&mut self.storage.classes, &name.to_owned(), class);
    }

    /// The pod is on the agent, or has changed there.
    pub(crate) fn put_pod(&mut self, agent: &AgentId, bundle: &Bundle) {
        let changed = self.census.put_pod(bundle.uid(), agent, Arc::new(Profile::of(bundle.pod())));
        self.residents_changed(changed);
    }

    /// The pod is being stopped.
    pub(crate) fn mark_leaving(&mut self, uid: &PodUid) {
        if let Some((agent, profile)) = self.census.resident(uid) {
            let (agent, profile) = (agent.clone(), Profile { leaving: true, ..(**profile).clone() });
            let changed = self.census.put_pod(uid, &agent, Arc::new(profile));
            self.residents_changed(changed);
        }
    }

    pub(crate) fn remove_pod(&mut self, uid: &PodUid) {
        let changed = self.census.remove_pod(uid).is_some();
        self.residents_changed(changed);
    }

    fn residents_changed(&mut self, changed: bool) {
        self.stirred |= changed && std::mem::take(&mut self.hindered);
    }

    /// Whether a pod may now fit an agent that it did not, for a reason that Mesos cannot see.
    pub(crate) fn take_stirred(&mut self) -> bool {
        std::mem::take(&mut self.stirred)
    }

    /// Runs `trial` as if these pods were gone.
    pub(crate) fn without<T>(&mut self, pods: &[PodUid], trial: impl FnOnce(&mut Self) -> T) -> T {
        let removed: Vec<_> = pods.iter().filter_map(|uid| Some((uid, self.census.remove_pod(uid)?))).collect();
        let result = trial(self);
        removed.into_iter().for_each(|(uid, (agent, profile))| _ = self.census.put_pod(uid, &agent, profile));
        result
    }

    pub(crate) fn check(&mut self, needs: &Needs, agent: &AgentId) -> Result<(), Miss> {
        self.judge(needs).check(agent)
    }

    pub(crate) fn judge<'a>(&'a mut self, needs: &'a Needs) -> Judge<'a> {
        let pod = &needs.profile;
        // A pod that names its node has had its scheduler's say already.
        if pod.node_name.is_some() {
            return Judge { placer: self, pod, neighbours: Neighbours::default(), wants: Ok(Wants::default()) };
        }
        Neighbours::prepare(&mut self.census, pod);
        let wants = self.storage.wants(&pod.claims, &self.census.claims);
        Judge { placer: self, pod, neighbours: Neighbours::of(&self.census, pod), wants }
    }

    /// The best of the agents in `lots`, or just the one that the pod is `pinned_to`. `fit` tries the pod's amounts, and
    /// `claim` takes all that it needs. That is costly, so for most pods it is asked only of the best.
    pub(crate) fn choose<Lot>(
        &mut self,
        needs: &Needs,
        pinned_to: Option<&AgentId>,
        lots: &BTreeMap<AgentId, Lot>,
        mut fit: impl FnMut(&AgentId, &Lot) -> Option<Fit>,
        claim: impl Fn(&AgentId, &Lot) -> Option<Claim>,
    ) -> Option<Choice> {
        let judge = self.judge(needs);
        let few = pinned_to.map(|agent| BTreeSet::from([agent])).or_else(|| judge.narrow());
        let next = &judge.placer.next;
        let candidates: Box<dyn Iterator<Item = (&AgentId, &Lot)>> = match &few {
            Some(few) => {
                let in_turn =
                    few.iter().filter(|agent| **agent >= next).chain(few.iter().filter(|agent| **agent < next));
                Box::new(in_turn.filter_map(|agent| lots.get_key_value(*agent)))
            }
            None => Box::new(lots.range((Included(next), Unbounded)).chain(lots.range((Unbounded, Excluded(next))))),
        };
        let mut hindered = judge.wants.is_err();
        let fitting = candidates.filter_map(|(agent, lot)| {
            let node = judge.admitting(agent).inspect_err(|miss| hindered |= miss.is_about_pods()).ok()?;
            let fit = fit(agent, lot)?;
            let has_the_rest = needs.are_only_amounts() || judge.take_disks(claim(agent, lot)?).is_ok();
            has_the_rest.then(|| (agent, node.clone(), fit))
        });
        let mut fits: Vec<_> = fitting.take(ENOUGH).collect();
        self.hindered |= hindered && fits.is_empty();
        if fits.len() == ENOUGH {
            // Packing stays with the same agents until they are full.
            self.next = fits[if self.placement.strategy == Strategy::Pack { 0 } else { ENOUGH - 1 }].0.clone();
        }
        let fewest = fits.iter().map(|(.., fit)| fit.demerits).min()?;
        fits.retain(|(.., fit)| fit.demerits == fewest);
        let agent = fits[self.best(&needs.profile, &fits)].0.clone();
        let claim = self.take_disks(&needs.profile, claim(&agent, lots.get(&agent)?)?).ok()?;
        let bindings = self.bindings(&needs.profile, &agent);
        bindings.iter().for_each(|binding| self.storage.assume(binding));
        Some(if bindings.is_empty() { Choice::Launch(agent, claim) } else { Choice::Bind(agent, claim, bindings) })
    }

    /// The first of the highest.
    fn best(&mut self, pod: &Profile, fits: &[(&AgentId, Arc<Node>, Fit)]) -> usize {
        if fits.len() == 1 {
            return 0;
        }
        score::prepare(&mut self.census, pod);
        let fits: Vec<_> = fits.iter().map(|(_, node, fit)| (&**node, fit.usage)).collect();
        let totals = score::totals(&self.census, self.placement, pod, &fits);
        totals.iter().enumerate().min_by(|(_, a), (_, b)| b.total_cmp(a)).map_or(0, |(position, _)| position)
    }

    fn take_disks(&self, pod: &Profile, claim: Claim) -> Result<Claim, Miss> {
        Disks::of(&self.storage, &pod.claims).take(claim)
    }

    fn bindings(&self, pod: &Profile, agent: &AgentId) -> Vec<Binding> {
        let wants = self.storage.wants(&pod.claims, &self.census.claims).ok().filter(|_| pod.node_name.is_none());
        wants.map(|wants| wants.bindings(&self.census.hosts[agent].node)).unwrap_or_default()
    }
}

impl Judge<'_> {
    pub(crate) fn check(&self, agent: &AgentId) -> Result<(), Miss> {
        self.admitting(agent).map(drop)
    }

    /// The agent's node, if it passes.
    fn admitting(&self, agent: &AgentId) -> Result<&Arc<Node>, Miss> {
        let (placer, pod) = (self.placer, self.pod);
        let wants = self.wants.as_ref().map_err(Miss::clone)?;
        let host = placer.census.hosts.get(agent).ok_or(Miss::Unsurveyed)?;
        let node = &host.node;
        match &pod.node_name {
            Some(name) if *name != node.name => return Err(Miss::Name(name.clone())),
            Some(_) => pod.selection.check(node)?,
            None if placer.nodes.is_some() && !node.registered => return Err(Miss::NoNode),
            None => {
                pod.selection.check(node)?;
                pod.tolerations.check_cordon(node)?;
                pod.tolerations.check_taints(node)?;
            }
        }
        let max_pods = node.max_pods.unwrap_or(placer.max_pods);
        if host.residents.len() as u64 >= max_pods {
            return Err(Miss::Full(max_pods));
        } else if placer.for_daemons.contains(&node.name) && !pod.is_tied() {
            return Err(Miss::New);
        }
        wants.check(node)?;
        self.neighbours.check(node).map(|()| node)
    }

    /// Adds the pod's persistent volumes to what it takes from an offer.
    pub(crate) fn take_disks(&self, claim: Claim) -> Result<Claim, Miss> {
        self.placer.take_disks(self.pod, claim)
    }

    /// The only agents that can pass, if they are few.
    fn narrow(&self) -> Option<BTreeSet<&AgentId>> {
        let Census { nodes_by_label, nodes_by_field, .. } = &self.placer.census;
        let Ok(wants) = &self.wants else { return Some(BTreeSet::new()) };
        let by_name = self.pod.node_name.as_ref().map(|name| nodes_by_field.get(NODE_NAME, name).into_iter().collect());
        let by_selector = nodes_by_label.narrow(&Selector::equal_to(&self.pod.selection.labels));
        let by_affinity = |affinity: &NodeAffinity| {
            let terms = affinity
                .0
                .iter()
                .map(|it| nodes_by_field.narrow(&it.fields).or_else(|| nodes_by_label.narrow(&it.labels)));
            Some(terms.collect::<Option<Vec<_>>>()?.concat())
        };
        let affinities = wants.bound.iter().map(|(_, volume)| &volume.affinity).chain([&self.pod.selection.affinity]);
        let ways = affinities.filter_map(by_affinity).chain(by_name).chain(by_selector);
        let sets = ways.min_by_key(|sets| size(sets)).filter(|sets| size(sets) <= FEW)?;
        Some(sets.into_iter().flat_map(Filed::iter).collect())
    }
}

/// Returns whether anything changed.
fn set<K: Ord + Clone, V: PartialEq>(map: &mut BTreeMap<K, V>, key: &K, value: Option<V>) -> bool {
    let changed = map.get(key) != value.as_ref();
    match value {
        Some(value) => map.insert(key.clone(), value),
        None => map.remove(key),
    };
    changed
}
