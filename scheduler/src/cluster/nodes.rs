//! A Node for every admitted agent, alive even while no executor runs there. Pure.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use mesolet_kubeapi::Watched;
use mesolet_kubeapi::lease::RENEWAL_PERIOD;
use mesolet_pod::printable;
use mesolet_proto::v1::AgentId;
use serde_json::Value;

use super::chores::Chores;
use super::node_object::{self, NodeOwner, Seen};
use super::saved_nodes::{NodeSettings, SavedNode, SavedNodes};
use super::{AgentSelector, is_older};
use crate::core::{AgentFacts, Core, Notice, Timers};

/// Nothing announces that an unreachable agent has been marked gone.
const ASK_AGAIN: Duration = Duration::from_secs(10);
const DAEMONS_FIRST: Duration = Duration::from_secs(1);
const CREATE_AGAIN: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq)]
pub(super) enum NodeWrite {
    Create(Value),
    Patch(Value),
    PatchStatus(Value),
    RenewLease {
        uid: String,
    },
    /// Only if it is still the version that names the departed agent.
    Delete {
        uid: Option<String>,
        version: Option<String>,
    },
}

#[derive(Default)]
struct Entry {
    object: Option<Box<Seen>>,
    /// The listed agent that has this name.
    claimant: Option<AgentId>,
    /// The agent that the object names, if the object is this framework's.
    agent: Option<AgentId>,
    gone: bool,
    /// A new Node is kept for the pods of DaemonSets, which are made only once it is ready.
    young_until: Option<Instant>,
    renewed: Option<Instant>,
    asked: Option<Instant>,
    warned: bool,
}

pub(crate) struct Nodes {
    selector: AgentSelector,
    max_pods: u64,
    owner: NodeOwner,
    saved: SavedNodes,
    entries: BTreeMap<String, Entry>,
    name_of: BTreeMap<AgentId, String>,
    chores: Chores<String>,
    timers: Timers<String>,
    /// Those whose agent has changed since the pods last heard.
    pub(super) rehomed: BTreeSet<String>,
    pub(super) warnings: Vec<String>,
}

impl Nodes {
    pub(super) fn new(selector: AgentSelector, max_pods: u64, owner: NodeOwner, saved: Vec<SavedNode>) -> Self {
        Self {
            selector,
            max_pods,
            owner,
            saved: SavedNodes::new(saved),
            entries: BTreeMap::new(),
            name_of: BTreeMap::new(),
            chores: Chores::default(),
            timers: Timers::default(),
            rehomed: BTreeSet::new(),
            warnings: Vec::new(),
        }
    }

    /// The agent behind a Node that this framework made.
    pub(super) fn agent(&self, name: &str) -> Option<&AgentId> {
        self.entries.get(name)?.agent.as_ref()
    }

    pub(super) fn exists(&self, name: &str) -> bool {
        self.entries.get(name).is_some_and(|entry| entry.object.is_some())
    }

    /// The agent behind a Node of this framework's that has been deleted.
    pub(super) fn former_agent(&self, name: &str) -> Option<AgentId> {
        self.saved.get(name).filter(|_| !self.exists(name)).map(|saved| AgentId::new(&saved.agent))
    }

    /// A Node that has lost its annotations is still known by its UID.
    fn agent_of(&self, node: &Seen) -> Option<AgentId> {
        let framework = self.owner.framework.as_ref()?;
        let named = [framework].into_iter().chain(&self.owner.removed_frameworks).find_map(|id| node.agent_of(id));
        named.cloned().or_else(|| {
            let is_unclaimed = node.framework.as_ref().is_none_or(|named| named == framework);
            let saved = self.saved.get(&node.node.name).filter(|saved| is_unclaimed && saved.uid == node.uid)?;
            Some(AgentId::new(&saved.agent))
        })
    }

    /// What the ConfigMap should hold, if that has changed. The caller stores it before it takes the next writes.
    pub(super) fn unsaved(&mut self, now: Instant) -> Option<Vec<SavedNode>> {
        let (nodes, changed) = self.saved.take_unsaved(now)?;
        changed.iter().for_each(|name| self.chores.touch(name));
        Some(nodes)
    }

    /// The name of the agent's Node, if this framework has made one for it.
    pub(super) fn name(&self, agent: &AgentId) -> Option<&str> {
        self.name_of.get(agent).map(String::as_str).filter(|name| self.agent(name) == Some(agent))
    }

    pub(super) fn watched(&mut self, now: Instant, core: &mut Core, watched: Watched<Box<Seen>>) {
        let name = |seen: &Seen| seen.node.name.clone();
        match watched {
            Watched::Listed(nodes) => {
                let mut listed: BTreeMap<_, _> = nodes.into_iter().map(|node| (name(&node), node)).collect();
                for name in self.entries.keys().chain(listed.keys()).cloned().collect::<BTreeSet<_>>() {
                    self.store(now, core, &name, listed.remove(&name));
                }
            }
            Watched::Applied(node) => self.store_if_newer(now, core, &name(&node), node),
            Watched::Deleted(node) => {
                let known = self.entries.get(&name(&node)).and_then(|entry| entry.object.as_ref());
                if known.is_some_and(|known| known.uid == node.uid) {
                    self.store(now, core, &name(&node), None);
                }
            }
            Watched::Failed(_) => {}
        }
    }

    fn store_if_newer(&mut self, now: Instant, core: &mut Core, name: &str, node: Box<Seen>) {
        let known = self.entries.get(name).and_then(|entry| entry.object.as_ref());
        if known.is_none_or(|known| !is_older(&node.version, &known.version)) {
            self.store(now, core, name, Some(node));
        }
    }

    fn store(&mut self, now: Instant, core: &mut Core, name: &str, object: Option<Box<Seen>>) {
        self.entries.entry(name.to_owned()).or_default().object = object;
        self.sync(now, core, name);
    }

    pub(super) fn observe(&mut self, now: Instant, core: &mut Core, notice: &Notice) {
        let agent = match notice {
            Notice::Subscribed(id) => {
                let is_new = self.owner.framework.replace(id.to_string()).is_none();
                let due = self.entries.iter().filter(|(_, entry)| is_new || entry.object.is_none());
                for name in Vec::from_iter(due.map(|(name, _)| name.clone())) {
                    self.sync(now, core, &name);
                }
                return;
            }
            Notice::AgentChanged(agent) | Notice::AgentAbsent { agent, .. } => agent,
            Notice::Launched(launch, _) => &launch.agent,
            _ => return,
        };
        if let Some(facts) = self.admitted(core, agent) {
            self.name_of.insert(agent.clone(), facts.node.name.clone());
            self.entries.entry(facts.node.name.clone()).or_default().claimant = Some(agent.clone());
        }
        let Some(name) = self.name_of.get(agent).cloned() else { return };
        if let Some(entry) = self.entries.get_mut(&name).filter(|entry| entry.agent.as_ref() == Some(agent)) {
            match notice {
                Notice::AgentAbsent { gone, .. } => entry.gone = *gone,
                _ => (entry.gone, entry.asked) = (false, None),
            }
        }
        self.sync(now, core, &name);
    }

    fn admitted(&self, core: &Core, agent: &AgentId) -> Option<AgentFacts> {
        core.agent_facts(agent).filter(|facts| self.selector.admits(&facts.node.labels))
    }

    pub(super) fn advance(&mut self, now: Instant, core: &mut Core) {
        while let Some(name) = self.timers.pop_due(now) {
            self.sync(now, core, &name);
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.timers.next().into_iter().chain(self.chores.deadline()).chain(self.saved.deadline()).min()
    }

    fn sync(&mut self, now: Instant, core: &mut Core, name: &str) {
        let Some(mut entry) = self.entries.remove(name) else { return };
        let agent = entry.object.as_ref().and_then(|node| self.agent_of(node));
        match entry.object.as_ref().zip(agent.as_ref()) {
            Some((node, agent)) => {
                let (uid, agent, settings) = (node.uid.clone(), agent.to_string(), node.settings.clone());
                self.saved.set_present(SavedNode { name: name.to_owned(), uid, agent, settings });
            }
            None => self.saved.set_absent(name),
        }
        if entry.agent != agent {
            if let Some(former) = std::mem::replace(&mut entry.agent, agent.clone()) {
                core.close_agent(&former, name);
                if entry.claimant.as_ref() != Some(&former) {
                    self.name_of.remove(&former);
                }
            }
            self.name_of.extend(agent.clone().map(|agent| (agent, name.to_owned())));
            (entry.gone, entry.renewed, entry.asked) = (false, None, None);
            self.rehomed.insert(name.to_owned());
        }
        if let Some(left) = entry.claimant.take_if(|claimant| self.admitted(core, claimant).is_none())
            && agent.as_ref() != Some(&left)
        {
            self.name_of.remove(&left);
        }
        match (&entry.object, &agent) {
            (Some(node), Some(agent)) if self.admitted(core, agent).is_some() => {
                core.open_agent(now, agent, &node.node);
                if node.unready {
                    entry.young_until.iter_mut().for_each(|until| *until = now + RENEWAL_PERIOD + DAEMONS_FIRST);
                } else {
                    entry.young_until = entry.young_until.map(|until| until.min(now + DAEMONS_FIRST));
                }
                entry.young_until.take_if(|until| now >= *until);
                core.placer().reserve_for_daemons(name, entry.young_until.is_some());
                entry.young_until.into_iter().for_each(|until| self.timers.set_by(name.to_owned(), until));
                self.timers.set_by(name.to_owned(), now + RENEWAL_PERIOD);
            }
            (_, Some(agent)) => {
                core.close_agent(agent, name);
                if entry.asked.is_none_or(|asked| now >= asked + ASK_AGAIN) && core.ask_about(agent) {
                    entry.asked = Some(now);
                }
                self.timers.set_by(name.to_owned(), now + entry.asked.map_or(ASK_AGAIN / 10, |_| ASK_AGAIN));
            }
            // Its creation waits until deleted Nodes have taken their pod CIDRs back.
            (None, None) if entry.claimant.is_some() => self.timers.set_by(name.to_owned(), now + CREATE_AGAIN),
            (_, None) => {}
        }
        self.warn_of_conflict(core, name, &mut entry);
        if entry.object.is_some() || entry.claimant.is_some() {
            self.entries.insert(name.to_owned(), entry);
            self.chores.touch(&name.to_owned());
        }
    }

    fn warn_of_conflict(&mut self, core: &Core, name: &str, entry: &mut Entry) {
        let cause = match (&entry.claimant, &entry.object, &entry.agent) {
            (Some(claimant), Some(node), None) => {
                let advice = match &node.framework {
                    Some(other) => format!(
                        "the framework {} did, and may run pods there. To take that one back, stop the scheduler, \
                         delete the ConfigMap {} and start it again; to share the cluster with it, give each its own \
                         agents with --agent-selector",
                        printable(other),
                        self.owner.record
                    ),
                    None => "leave the agent out with --agent-selector, or give it another --hostname".to_owned(),
                };
                format!("agent {claimant} gets no pods: this framework did not make the Node {name}; {advice}")
            }
            (Some(claimant), _, Some(holder)) if claimant != holder && core.has_tasks_on(holder) => format!(
                "agent {claimant} gets no pods: the Node {name} belongs to agent {holder}, which may still run some; \
                 if its machine is off for good, mark that agent gone in Mesos"
            ),
            _ => return entry.warned = false,
        };
        if !std::mem::replace(&mut entry.warned, true) {
            self.warnings.push(cause);
        }
    }

    pub(super) fn next_write(&mut self, now: Instant, core: &Core) -> Option<(String, NodeWrite)> {
        let mut chores = std::mem::take(&mut self.chores);
        let next = chores.next(now, |name| self.write(now, core, name));
        if let Some((name, NodeWrite::Create(_))) = &next {
            self.entries.entry(name.clone()).or_default().young_until = Some(now + RENEWAL_PERIOD);
        }
        self.chores = chores;
        next
    }

    fn write(&self, now: Instant, core: &Core, name: &str) -> Option<NodeWrite> {
        let entry = self.entries.get(name).filter(|_| self.owner.framework.is_some())?;
        let claim = || entry.claimant.as_ref().and_then(|agent| Some((agent, self.admitted(core, agent)?)));
        let Some(node) = &entry.object else {
            // A teardown ends the subscription, and then deletes the Nodes.
            let (agent, facts) = claim().filter(|_| core.is_subscribed())?;
            let settings = self.settings_for_new(core, name)?;
            return Some(NodeWrite::Create(node_object::new(agent, &facts, &self.owner, settings, self.max_pods)));
        };
        let holder = entry.agent.as_ref()?;
        let (agent, facts) = match self.admitted(core, holder) {
            Some(facts) => (holder, facts),
            // Deleting the Node would have its pods deleted by force, and so run elsewhere too.
            None if core.has_tasks_on(holder) => return None,
            // An agent that comes back under a new ID keeps its Node, with the operator's labels and taints.
            None if claim().is_some() => claim()?,
            None => {
                let (uid, version) = (node.uid.clone(), node.version.clone());
                let departed = entry.gone || core.agent_facts(holder).is_some();
                return (departed && !node.deleting && self.saved.is_saved(name))
                    .then_some(NodeWrite::Delete { uid, version });
            }
        };
        if let Some(patch) = node_object::metadata_patch(node, agent, &facts, &self.owner) {
            return Some(NodeWrite::Patch(patch));
        } else if !facts.idle || !facts.active {
            return None;
        }
        if entry.renewed.is_none_or(|last| now >= last + RENEWAL_PERIOD) {
            return Some(NodeWrite::RenewLease { uid: node.uid.clone()? });
        }
        node_object::idle_status_patch(node, &facts, self.max_pods).map(NodeWrite::PatchStatus)
    }

    /// `None` while another Node has yet to take its range back, which the controller manager might give to this one.
    fn settings_for_new(&self, core: &Core, name: &str) -> Option<NodeSettings> {
        let saved = self.saved.get(name);
        let mut settings = saved.map(|saved| saved.settings.clone()).unwrap_or_default();
        if !saved.is_some_and(|saved| self.takes_range_back(core, saved)) {
            if self.saved.absent().any(|other| self.takes_range_back(core, other)) {
                return None;
            }
            settings.pod_cidrs.clear();
        }
        Some(settings)
    }

    /// Only for the sake of pods that have addresses in it: deleting a drained Node is how it gets another range.
    fn takes_range_back(&self, core: &Core, saved: &SavedNode) -> bool {
        let missing = self.entries.get(&saved.name).filter(|entry| entry.object.is_none());
        let claimant = missing.and_then(|entry| entry.claimant.as_ref()).filter(|it| it.as_str() == saved.agent);
        let ranges = &saved.settings.pod_cidrs;
        let mut taken = self.entries.values().flat_map(|entry| &entry.object).flat_map(|it| &it.settings.pod_cidrs);
        claimant.is_some_and(|agent| core.has_tasks_on(agent))
            && !ranges.is_empty()
            && !taken.any(|range| ranges.contains(range))
    }

    /// `result` holds the Node as it now is, if the write tells.
    pub(super) fn written(
        &mut self,
        now: Instant,
        core: &mut Core,
        name: &str,
        write: &NodeWrite,
        result: Result<Option<Box<Seen>>, ()>,
    ) {
        self.chores.done(now, &name.to_owned(), result.is_ok());
        match (write, result) {
            (_, Err(())) => {}
            (_, Ok(Some(node))) => self.store_if_newer(now, core, name, node),
            (NodeWrite::Delete { .. }, _) => {
                self.store(now, core, name, None);
                self.saved.retire(name);
            }
            _ => {
                self.entries.get_mut(name).into_iter().for_each(|entry| entry.renewed = Some(now));
                self.timers.set(name.to_owned(), now + RENEWAL_PERIOD);
            }
        }
    }
}
