//! Keeps a Node for every agent that `--agent-selector` admits, and its status while it has no kubelet. No I/O.
//!
//! `object` reads and builds Node objects, and `saved` keeps their settings in case they are deleted.

pub(super) mod object;
pub(super) mod saved;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kube::api::Preconditions;
use mesolet_kubeapi::lease::RENEWAL_PERIOD;
use mesolet_kubeapi::{Watched, is_older_version};
use mesolet_pod::printable;
use mesolet_proto::v1::AgentId;
use serde_json::Value;

use self::object::{NodeOwner, ObservedNode};
use self::saved::{NodeSettings, SavedNode, SavedNodes};
use super::selector::AgentSelector;
use super::work_queue::{WorkQueue, WriteResult};
use crate::core::{AgentDescription, Core, NotReadyReason, Notice, Timers};

/// Mesos sends no event when an unreachable agent is marked gone, so the master is asked about it this often.
const PROBE_INTERVAL: Duration = Duration::from_secs(10);
/// How long a new Node stays reserved for the pods of DaemonSets after it has become ready.
const DAEMON_HEAD_START: Duration = Duration::from_secs(1);
const CREATE_RETRY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum NodeWrite {
    Create(Value),
    Patch(Value),
    PatchStatus(Value),
    /// With the UID of the Node, which owns the Lease.
    RenewLease(String),
    /// The preconditions keep a Node that another agent has since taken over from being deleted.
    Delete(Preconditions),
}

/// A write to the named Node, and how it ended.
pub(crate) type NodeWritten = (String, NodeWrite, WriteResult<Box<ObservedNode>>);

/// One of the framework's Nodes, as LoadBalancer Services need it.
#[derive(Clone, Debug)]
pub(super) struct ServingNode {
    pub(super) agent: AgentId,
    pub(super) node: Arc<mesolet_placement::Node>,
    pub(super) address: IpAddr,
    pub(super) is_ready: bool,
}

/// The state for one Node name.
#[derive(Default)]
struct TrackedNode {
    /// `None` while the API server has no such Node.
    object: Option<Box<ObservedNode>>,
    /// The registered, admitted agent whose host name gives this Node name. It differs from `agent` until the Node is
    /// created or taken over.
    candidate: Option<AgentId>,
    /// The agent in the Node's annotations, if the Node is this framework's.
    agent: Option<AgentId>,
    /// Mesos has said that `agent` will not come back.
    agent_gone: bool,
    /// A new Node is reserved for the pods of DaemonSets, which are created only once it is ready.
    reserved_until: Option<Instant>,
    lease_renewed: Option<Instant>,
    /// When the master was last asked about `agent`.
    probed: Option<Instant>,
    conflict_logged: bool,
}

#[derive(Default)]
pub(crate) struct NodeController {
    selector: AgentSelector,
    max_pods: u64,
    owner: NodeOwner,
    saved: SavedNodes,
    nodes: BTreeMap<String, TrackedNode>,
    name_of: BTreeMap<AgentId, String>,
    queue: WorkQueue<String>,
    /// When to sync each Node again.
    timers: Timers<String>,
    agent_changes: BTreeSet<String>,
    /// The cordoned Nodes whose executor needs a restart, since [`Self::restart_drained`].
    cordoned_to_restart: BTreeSet<String>,
}

/// Whether the agent is inactive for another reason than an operator's deactivation. The scheduler then lets the Lease
/// expire, so that the node lifecycle controller marks the Node as unreachable.
fn may_be_disconnected(info: &AgentDescription) -> bool {
    !info.active && info.not_ready.as_ref().is_none_or(|it| it.reason != NotReadyReason::AgentDeactivated)
}

impl NodeController {
    pub(super) fn new(selector: AgentSelector, max_pods: u64, owner: NodeOwner, saved: Vec<SavedNode>) -> Self {
        Self { selector, max_pods, owner, saved: SavedNodes::new(saved), ..Self::default() }
    }

    /// The names of the Nodes whose agent has changed since the last call.
    pub(super) fn poll_agent_changes(&mut self) -> BTreeSet<String> {
        std::mem::take(&mut self.agent_changes)
    }

    /// Shuts down each executor that needs a restart, if its Node is cordoned and drained.
    pub(super) fn restart_drained(&mut self, core: &mut Core, is_drained: impl Fn(&str) -> bool) {
        for name in std::mem::take(&mut self.cordoned_to_restart) {
            if self.object(&name).is_some_and(|node| node.node.is_cordoned())
                && is_drained(&name)
                && let Some(agent) = self.agent(&name)
                && let Some(executor) = core.executor_needing_restart(agent).cloned()
            {
                core.shut_down_executor(agent, &executor);
            }
        }
    }

    /// The agent of a Node that this framework created.
    pub(super) fn agent(&self, name: &str) -> Option<&AgentId> {
        self.nodes.get(name)?.agent.as_ref()
    }

    /// The agents of this framework's Nodes, also those that are unreachable.
    pub(super) fn agents(&self) -> impl Iterator<Item = &AgentId> {
        self.nodes.values().filter_map(|tracked| tracked.agent.as_ref())
    }

    pub(super) fn object(&self, name: &str) -> Option<&ObservedNode> {
        self.nodes.get(name)?.object.as_deref()
    }

    pub(super) fn serving(&self) -> impl Iterator<Item = ServingNode> {
        self.nodes.values().filter_map(|tracked| {
            let (object, agent) = (tracked.object.as_ref().filter(|it| !it.deleting)?, tracked.agent.clone()?);
            let (node, is_ready) = (object.node.clone(), object.has_ready_kubelet());
            Some(ServingNode { agent, node, address: object.address?, is_ready })
        })
    }

    /// Why the agent's Node is not ready, if it has one that is not.
    pub(crate) fn why_not_ready(&self, agent: &AgentId) -> Option<&str> {
        self.object(self.name(agent)?)?.why_not_ready()
    }

    /// The agent of a deleted Node of this framework.
    pub(super) fn former_agent(&self, name: &str) -> Option<AgentId> {
        self.saved.get(name).filter(|_| self.object(name).is_none()).map(|saved| AgentId::new(&saved.agent))
    }

    /// A Node that has lost its annotations is still recognized by its saved UID.
    fn agent_of(&self, node: &ObservedNode) -> Option<AgentId> {
        let framework = self.owner.framework.as_ref()?;
        let named = [framework].into_iter().chain(&self.owner.removed_frameworks).find_map(|id| node.agent_of(id));
        named.cloned().or_else(|| {
            let is_not_foreign = node.framework.as_ref().is_none_or(|named| named == framework);
            let saved = self.saved.get(&node.node.name).filter(|saved| is_not_foreign && saved.uid == node.uid)?;
            Some(AgentId::new(&saved.agent))
        })
    }

    /// The Nodes to store in the ConfigMap, if any has changed. The caller stores them before it polls for writes.
    pub(super) fn poll_save(&mut self, now: Instant) -> Option<Vec<SavedNode>> {
        let (nodes, changed) = self.saved.take_unsaved(now)?;
        changed.iter().for_each(|name| self.queue.add(name));
        Some(nodes)
    }

    /// The name of the agent's Node, if this framework has made one for it.
    pub(super) fn name(&self, agent: &AgentId) -> Option<&str> {
        self.name_of.get(agent).map(String::as_str).filter(|name| self.agent(name) == Some(agent))
    }

    pub(super) fn handle_watch(&mut self, now: Instant, core: &mut Core, event: Watched<Box<ObservedNode>>) {
        let name = |node: &ObservedNode| node.node.name.clone();
        match event {
            Watched::Listed(nodes) => {
                let mut listed: BTreeMap<_, _> = nodes.into_iter().map(|node| (name(&node), node)).collect();
                for name in self.nodes.keys().chain(listed.keys()).cloned().collect::<BTreeSet<_>>() {
                    self.store(now, core, &name, listed.remove(&name));
                }
            }
            Watched::Applied(node) => self.store_if_newer(now, core, &name(&node), node),
            Watched::Deleted(node) => {
                if self.object(&name(&node)).is_some_and(|known| known.uid == node.uid) {
                    self.store(now, core, &name(&node), None);
                }
            }
            Watched::Failed(_) => {}
        }
    }

    /// The answer to a write can overtake the watch, so an older version may arrive after a newer one.
    fn store_if_newer(&mut self, now: Instant, core: &mut Core, name: &str, node: Box<ObservedNode>) {
        if self.object(name).is_none_or(|known| !is_older_version(node.version.as_deref(), known.version.as_deref())) {
            self.store(now, core, name, Some(node));
        }
    }

    fn store(&mut self, now: Instant, core: &mut Core, name: &str, object: Option<Box<ObservedNode>>) {
        self.nodes.entry(name.to_owned()).or_default().object = object;
        self.sync(now, core, name);
    }

    pub(super) fn handle_notice(&mut self, now: Instant, core: &mut Core, notice: &Notice) {
        let agent = match notice {
            Notice::Subscribed(id) => {
                let is_new = self.owner.framework.replace(id.to_string()).is_none();
                let to_sync = self.nodes.iter().filter(|(_, tracked)| is_new || tracked.object.is_none());
                for name in Vec::from_iter(to_sync.map(|(name, _)| name.clone())) {
                    self.sync(now, core, &name);
                }
                return;
            }
            Notice::AgentChanged(agent) | Notice::AgentAbsent { agent, .. } => agent,
            Notice::Launched(launch, _) => &launch.agent,
            _ => return,
        };
        if let Some(info) = self.admitted(core, agent) {
            self.name_of.insert(agent.clone(), info.node.name.clone());
            self.nodes.entry(info.node.name.clone()).or_default().candidate = Some(agent.clone());
        }
        let Some(name) = self.name_of.get(agent).cloned() else { return };
        if let Some(tracked) = self.nodes.get_mut(&name).filter(|tracked| tracked.agent.as_ref() == Some(agent)) {
            match notice {
                Notice::AgentAbsent { gone, .. } => tracked.agent_gone = *gone,
                _ => (tracked.agent_gone, tracked.probed) = (false, None),
            }
        }
        self.sync(now, core, &name);
    }

    /// `None` unless the master lists the agent and the selector admits it.
    fn admitted(&self, core: &Core, agent: &AgentId) -> Option<AgentDescription> {
        core.agent_description(agent).filter(|info| self.selector.admits(&info.node.labels))
    }

    pub(super) fn handle_timeout(&mut self, now: Instant, core: &mut Core) {
        while let Some(name) = self.timers.pop_due(now) {
            self.sync(now, core, &name);
        }
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        self.timers.next().into_iter().chain(self.queue.next_retry()).chain(self.saved.deadline()).min()
    }

    /// Tells the core whether it may place pods on the Node's agent, and queues the Node in case it needs a write.
    fn sync(&mut self, now: Instant, core: &mut Core, name: &str) {
        let Some(mut tracked) = self.nodes.remove(name) else { return };
        let agent = tracked.object.as_ref().and_then(|node| self.agent_of(node));
        match tracked.object.as_ref().zip(agent.as_ref()) {
            Some((node, agent)) => {
                let (uid, agent, settings) = (node.uid.clone(), agent.to_string(), node.settings.clone());
                self.saved.set_present(SavedNode { name: name.to_owned(), uid, agent, settings });
            }
            None => self.saved.set_absent(name),
        }
        if tracked.agent != agent {
            if let Some(former) = std::mem::replace(&mut tracked.agent, agent.clone()) {
                core.remove_node_object(&former, name);
                if tracked.candidate.as_ref() != Some(&former) {
                    self.name_of.remove(&former);
                }
            }
            self.name_of.extend(agent.clone().map(|agent| (agent, name.to_owned())));
            (tracked.agent_gone, tracked.lease_renewed, tracked.probed) = (false, None, None);
            self.agent_changes.insert(name.to_owned());
        }
        if let Some(departed) = tracked.candidate.take_if(|candidate| self.admitted(core, candidate).is_none())
            && agent.as_ref() != Some(&departed)
        {
            self.name_of.remove(&departed);
        }
        match (&tracked.object, &agent) {
            (Some(node), Some(agent)) if self.admitted(core, agent).is_some() => {
                core.set_node_object(now, agent, &node.node);
                if node.node.is_cordoned() {
                    node.executor_to_restart.iter().for_each(|executor| core.shut_down_executor(agent, executor));
                    self.cordoned_to_restart.extend(core.executor_needing_restart(agent).map(|_| name.to_owned()));
                }
                if !node.has_ready_kubelet() {
                    core.request_kubelet(now, agent);
                }
                if let Some(until) = &mut tracked.reserved_until {
                    let soon = now + DAEMON_HEAD_START;
                    *until = if node.has_not_ready_taint { soon + RENEWAL_PERIOD } else { soon.min(*until) };
                }
                tracked.reserved_until.take_if(|until| now >= *until);
                // The pod that makes the Node ready, such as a CNI network's operator, need not be a DaemonSet's. The taint
                // keeps all others away meanwhile.
                let is_stuck = node.has_not_ready_taint && node.has_unready_kubelet();
                core.placer().reserve_for_daemon_sets(name, tracked.reserved_until.is_some() && !is_stuck);
                if let Some(until) = tracked.reserved_until {
                    self.timers.set_no_later_than(name.to_owned(), until);
                }
                self.timers.set_no_later_than(name.to_owned(), now + RENEWAL_PERIOD);
            }
            (_, Some(agent)) => {
                core.remove_node_object(agent, name);
                if tracked.probed.is_none_or(|probed| now >= probed + PROBE_INTERVAL) && core.probe_agent(agent) {
                    tracked.probed = Some(now);
                }
                // A probe that could not be sent is tried again soon.
                let delay = if tracked.probed.is_some() { PROBE_INTERVAL } else { PROBE_INTERVAL / 10 };
                self.timers.set_no_later_than(name.to_owned(), now + delay);
            }
            // The Node's creation may have to wait until deleted Nodes have their pod CIDRs back.
            (None, None) if tracked.candidate.is_some() => {
                self.timers.set_no_later_than(name.to_owned(), now + CREATE_RETRY_INTERVAL)
            }
            (_, None) => {}
        }
        self.log_conflict(core, name, &mut tracked);
        if tracked.object.is_some() || tracked.candidate.is_some() {
            self.nodes.insert(name.to_owned(), tracked);
            self.queue.add(&name.to_owned());
        }
    }

    /// Warns, once, if an agent cannot have its Node because the name is taken.
    fn log_conflict(&self, core: &Core, name: &str, tracked: &mut TrackedNode) {
        let cause = match (&tracked.candidate, &tracked.object, &tracked.agent) {
            (Some(candidate), Some(node), None) => {
                let advice = match &node.framework {
                    Some(other) => format!(
                        "the framework {} did, and may run pods there. To take that one back, stop the scheduler, \
                         delete the ConfigMap {} and start it again; to share the cluster with it, give each its own \
                         agents with --agent-selector",
                        printable(other),
                        self.owner.config_map
                    ),
                    None => "leave the agent out with --agent-selector, or give it another --hostname".to_owned(),
                };
                format!("agent {candidate} gets no pods: this framework did not make the Node {name}; {advice}")
            }
            (Some(candidate), _, Some(current)) if candidate != current && core.has_tasks_on(current) => format!(
                "agent {candidate} gets no pods: the Node {name} belongs to agent {current}, which may still run some; \
                 if its machine is off for good, mark that agent gone in Mesos"
            ),
            _ => return tracked.conflict_logged = false,
        };
        if !std::mem::replace(&mut tracked.conflict_logged, true) {
            tracing::warn!("{cause}");
        }
    }

    /// The caller sends the write, and then calls [`Self::handle_written`].
    pub(super) fn poll_write(&mut self, now: Instant, core: &Core) -> Option<(String, NodeWrite)> {
        let mut queue = std::mem::take(&mut self.queue);
        let next = queue.next(now, |name| self.needed_write(now, core, name));
        if let Some((name, NodeWrite::Create(_))) = &next {
            self.nodes.entry(name.clone()).or_default().reserved_until = Some(now + RENEWAL_PERIOD);
        }
        self.queue = queue;
        next
    }

    fn needed_write(&self, now: Instant, core: &Core, name: &str) -> Option<NodeWrite> {
        let tracked = self.nodes.get(name).filter(|_| self.owner.framework.is_some())?;
        let candidate = tracked.candidate.as_ref();
        let admitted_candidate = || candidate.and_then(|agent| Some((agent, self.admitted(core, agent)?)));
        let Some(node) = &tracked.object else {
            // A teardown ends the subscription and then deletes the Nodes, which must not be created again.
            let (agent, info) = admitted_candidate().filter(|_| core.is_subscribed())?;
            let settings = self.settings_for_new_node(core, name)?;
            return Some(NodeWrite::Create(object::new_node(agent, &info, &self.owner, settings, self.max_pods)));
        };
        let current = tracked.agent.as_ref()?;
        let (agent, info) = match self.admitted(core, current) {
            Some(info) => (current, info),
            // Deleting the Node would get its pods deleted by force, and their replacements would run beside them.
            None if core.has_tasks_on(current) => return None,
            // An agent that comes back under a new ID keeps its Node, with the operator's labels and taints.
            None if admitted_candidate().is_some() => admitted_candidate()?,
            None => {
                let unchanged = Preconditions { uid: node.uid.clone(), resource_version: node.version.clone() };
                // An agent that the master still lists has stopped matching the selector.
                let departed = tracked.agent_gone || core.agent_description(current).is_some();
                return (departed && !node.deleting && self.saved.is_saved(name))
                    .then_some(NodeWrite::Delete(unchanged));
            }
        };
        let restart_patch = || node.abandoned_restart_patch().or_else(|| node.ping_answer_patch());
        if let Some(patch) = node.metadata_patch(agent, &info, &self.owner).or_else(restart_patch) {
            return Some(NodeWrite::Patch(patch));
        } else if !node.lacks_kubelet(&info) || may_be_disconnected(&info) {
            return None;
        }
        if tracked.lease_renewed.is_none_or(|last| now >= last + RENEWAL_PERIOD) {
            return Some(NodeWrite::RenewLease(node.uid.clone()?));
        }
        node.status_patch(&info, self.max_pods).or_else(|| node.extended_resources_patch()).map(NodeWrite::PatchStatus)
    }

    /// `None` while another deleted Node waits to get its pod CIDR back, since the controller manager might give that
    /// CIDR to this Node.
    fn settings_for_new_node(&self, core: &Core, name: &str) -> Option<NodeSettings> {
        let saved = self.saved.get(name);
        let mut settings = saved.map(|saved| saved.settings.clone()).unwrap_or_default();
        if !saved.is_some_and(|saved| self.reclaims_pod_cidr(core, saved)) {
            if self.saved.absent().any(|other| self.reclaims_pod_cidr(core, other)) {
                return None;
            }
            settings.pod_cidrs.clear();
        }
        Some(settings)
    }

    /// Only if running pods have addresses in the CIDR: deleting a drained Node is how an operator gives it a new one.
    fn reclaims_pod_cidr(&self, core: &Core, saved: &SavedNode) -> bool {
        let missing = self.nodes.get(&saved.name).filter(|tracked| tracked.object.is_none());
        let candidate = missing.and_then(|tracked| tracked.candidate.as_ref());
        let cidrs = &saved.settings.pod_cidrs;
        let mut nodes = self.nodes.values().flat_map(|tracked| &tracked.object);
        candidate.is_some_and(|agent| agent.as_str() == saved.agent && core.has_tasks_on(agent))
            && !cidrs.is_empty()
            && !nodes.any(|node| node.settings.pod_cidrs.iter().any(|cidr| cidrs.contains(cidr)))
    }

    pub(super) fn handle_written(&mut self, now: Instant, core: &mut Core, (name, write, result): NodeWritten) {
        self.queue.done(now, &name, result.is_ok());
        match (write, result) {
            (_, Err(_)) => {}
            (_, Ok(Some(node))) => self.store_if_newer(now, core, &name, node),
            (NodeWrite::Delete(_), _) => {
                self.store(now, core, &name, None);
                self.saved.drop_unless_customized(&name);
            }
            // The Lease was renewed: every other write returns the Node.
            _ => {
                if let Some(tracked) = self.nodes.get_mut(&name) {
                    tracked.lease_renewed = Some(now);
                }
                self.timers.set(name, now + RENEWAL_PERIOD);
            }
        }
    }
}
