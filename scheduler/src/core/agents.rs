//! The agent registry: what is known of each agent, and of the framework's executor on it.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use mesolet_contract::{fetch_check_failure, sweep};
use mesolet_placement::{ATTRIBUTE_PREFIX, Node, REGION, UnschedulableReason, ZONE};
use mesolet_pod::standard_node_labels;
use mesolet_proto::resources::Resources;
use mesolet_proto::v1::master::response::get_agents;
use mesolet_proto::v1::{AgentId, Attribute, DomainInfo, ExecutorId, ExecutorInfo};

use super::packed::{Packed, SharedTotals};
use super::resources::AgentCapacity;

const NO_KUBELET_PORT: UnschedulableReason =
    UnschedulableReason::Other("offering no port for the kubelet (see --kubelet-port)");

#[derive(Default)]
pub(super) struct AgentRegistry {
    /// Boxed, since a map leaves up to half of its slots empty.
    agents: BTreeMap<AgentId, Box<Agent>>,
    totals: SharedTotals,
}

#[derive(Default)]
pub(super) struct Agent {
    /// As Mesos describes the agent.
    pub(super) node: Arc<Node>,
    /// Present while an API server has a Node for the agent.
    pub(super) node_object: Option<Arc<Node>>,
    pub(super) total: Option<Arc<Resources>>,
    /// Present while the master lists the agent.
    pub(super) listing: Option<AgentListing>,
    pub(super) executor: Option<Box<Executor>>,
    /// Why no pod could use the agent's last offer.
    pub(super) blocked: Option<UnschedulableReason>,
    /// Since a pod last ran there.
    pub(super) failed_launches: u32,
    /// Why the agent did not run the last executor that it fetched.
    fetch_check_failure: Option<&'static str>,
    /// The fetcher's cache may hold a bad download.
    bypass_fetcher_cache: bool,
}

pub(super) struct AgentListing {
    pub(super) hostname: String,
    pub(super) ip: Option<IpAddr>,
    pub(super) port: u16,
    pub(super) active: bool,
    /// The agent has been in a full list, and not only in the event that says it has joined.
    pub(super) executors_known: bool,
}

pub(super) struct Executor {
    pub(super) id: ExecutorId,
    pub(super) info: Packed<ExecutorInfo>,
    /// It only cleans the node up and exits, and takes no pod.
    pub(super) is_sweeper: bool,
    /// It may have created containers.
    pub(super) may_have_run_pods: bool,
    shutdown_sent: bool,
}

/// What a list of executors has changed on one agent.
pub(super) enum ExecutorChange {
    None,
    Gone,
    /// The agent has an executor that was not known. `unblocked` says that this makes its offers usable.
    Found {
        unblocked: bool,
    },
}

/// The node of an agent, with the labels that Mesos's description gives it.
pub(crate) fn agent_node(hostname: &str, port: u16, attributes: &[Attribute], domain: Option<&DomainInfo>) -> Node {
    let name = mesolet_contract::node_name(hostname, port);
    // Mesos does not report an agent's architecture. An agent that runs the scheduler's binary has the scheduler's.
    let mut labels = standard_node_labels(&name);
    if let Some(fault_domain) = domain.and_then(|domain| domain.fault_domain.as_ref()) {
        labels.insert(REGION.to_owned(), fault_domain.region.name.clone());
        labels.insert(ZONE.to_owned(), fault_domain.zone.name.clone());
    }
    for attribute in attributes {
        let value = match (&attribute.text, &attribute.scalar) {
            (Some(text), _) => text.value.clone(),
            (_, Some(scalar)) => scalar.value.to_string(),
            // Ranges and sets cannot be written as a label's value.
            _ => continue,
        };
        labels.insert(format!("{ATTRIBUTE_PREFIX}{}", attribute.name), value);
    }
    Node::unregistered(name, &labels)
}

impl Executor {
    fn new(info: &ExecutorInfo) -> Box<Self> {
        let is_sweeper = info.command.iter().flat_map(|command| &command.arguments).any(|arg| arg == sweep::FLAG);
        let (id, info) = (info.executor_id.clone(), Packed::new(info));
        Box::new(Self { id, info, is_sweeper, may_have_run_pods: false, shutdown_sent: false })
    }
}

impl Agent {
    pub(super) fn capacity(&self) -> AgentCapacity<'_> {
        AgentCapacity { total: self.total.as_deref(), has_executor: self.executor.is_some() }
    }

    /// The agent's executor, unless that is a sweeper.
    pub(super) fn pod_executor(&self) -> Option<&Executor> {
        self.executor.as_deref().filter(|executor| !executor.is_sweeper)
    }

    /// Whether the agent has no executor, and its last offer did not suggest otherwise.
    pub(super) fn can_start_executor(&self) -> bool {
        self.executor.is_none()
            && !matches!(
                self.blocked,
                Some(UnschedulableReason::ExecutorStartingOrEnding | UnschedulableReason::ExecutorUnlisted)
            )
    }

    /// Failed launches count too, since the event with an executor's exit status may be lost.
    pub(super) fn may_use_fetcher_cache(&self) -> bool {
        !self.bypass_fetcher_cache && self.failed_launches == 0
    }

    /// Mesos says of a task only that its executor terminated, and sends the exit status afterwards. So the cause is
    /// known from the second failure in a row.
    pub(super) fn previous_fetch_refusal(&self) -> Option<&'static str> {
        self.fetch_check_failure.filter(|_| self.failed_launches > 1)
    }
}

impl AgentRegistry {
    pub(super) fn get(&self, id: &AgentId) -> Option<&Agent> {
        self.agents.get(id).map(Box::as_ref)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&AgentId, &Agent)> {
        self.only(None)
    }

    /// Every agent, or only the one that is given.
    pub(super) fn only(&self, id: Option<&AgentId>) -> impl Iterator<Item = (&AgentId, &Agent)> {
        let agents = id.map_or_else(|| self.agents.range::<AgentId, _>(..), |id| self.agents.range(id..=id));
        agents.map(|(id, agent)| (id, &**agent))
    }

    pub(super) fn len(&self) -> usize {
        self.agents.len()
    }

    /// Empty if it is unknown.
    pub(super) fn node_name(&self, id: &AgentId) -> &str {
        self.get(id).map_or("", |agent| &agent.node.name)
    }

    pub(super) fn executor(&self, id: &AgentId) -> Option<&Executor> {
        self.get(id)?.executor.as_deref()
    }

    /// Adds an agent of which only the ID is known, unless it is there.
    pub(super) fn insert(&mut self, id: &AgentId) {
        self.agents.entry(id.clone()).or_default();
    }

    pub(super) fn remove(&mut self, id: &AgentId) -> bool {
        self.agents.remove(id).is_some()
    }

    /// Adds the agent if it is new. Returns its node if that has changed.
    pub(super) fn set_node(&mut self, id: &AgentId, node: Node) -> Option<Arc<Node>> {
        let agent = self.agents.entry(id.clone()).or_default();
        (*agent.node != node).then(|| {
            agent.node = Arc::new(node);
            agent.node.clone()
        })
    }

    /// Returns whether anything changed.
    pub(super) fn set_node_object(&mut self, id: &AgentId, node: Option<Arc<Node>>) -> bool {
        self.agents
            .get_mut(id)
            .is_some_and(|agent| std::mem::replace(&mut agent.node_object, node) != agent.node_object)
    }

    /// Returns whether the agent was blocked for want of a Node.
    pub(super) fn unblock_for_node(&mut self, id: &AgentId) -> bool {
        let Some(agent) = self.agents.get_mut(id) else { return false };
        agent.blocked.take_if(|reason| *reason == UnschedulableReason::NoNodeObject).is_some()
    }

    /// Returns whether the agent's total resources have changed.
    pub(super) fn set_listing(&mut self, id: &AgentId, listed: &get_agents::Agent) -> bool {
        let Some(agent) = self.agents.get_mut(id) else { return false };
        let address = listed.pid.as_deref().and_then(|pid| pid.rsplit_once('@')?.1.parse::<SocketAddr>().ok());
        agent.listing = Some(AgentListing {
            hostname: listed.agent_info.hostname.clone(),
            ip: address.map(|address| address.ip()),
            port: u16::try_from(listed.agent_info.port()).unwrap_or_default(),
            active: listed.active,
            executors_known: agent.listing.as_ref().is_some_and(|listing| listing.executors_known),
        });
        agent.total.replace(self.totals.share(listed.total_resources.clone())) != agent.total
    }

    /// Returns whether the agent was listed.
    pub(super) fn clear_listing(&mut self, id: &AgentId) -> bool {
        self.agents.get_mut(id).is_some_and(|agent| agent.listing.take().is_some())
    }

    pub(super) fn free_unused_totals(&mut self) {
        self.totals.free_unused();
    }

    /// `listed` has the framework's executors on the agent. `busy` says that a task is there, or on its way.
    pub(super) fn handle_executor_list(
        &mut self,
        id: &AgentId,
        listed: &[&ExecutorInfo],
        busy: bool,
    ) -> ExecutorChange {
        let Some(agent) = self.agents.get_mut(id) else { return ExecutorChange::None };
        if let Some(listing) = &mut agent.listing {
            listing.executors_known = true;
        }
        if let Some(known) = &mut agent.executor {
            if let Some(info) = listed.iter().find(|info| info.executor_id == known.id) {
                known.info = Packed::new(info);
                return ExecutorChange::None;
            } else if listed.is_empty() && busy {
                // The list may be older than the launch.
                return ExecutorChange::None;
            }
        }
        agent.executor = listed.first().map(|info| Executor::new(info));
        let Some(executor) = &mut agent.executor else { return ExecutorChange::Gone };
        executor.may_have_run_pods = !executor.is_sweeper;
        let unblocked = agent.blocked.take_if(|reason| *reason != UnschedulableReason::NoNodeObject).is_some();
        ExecutorChange::Found { unblocked }
    }

    /// Decides whether pods can use an offer that names the executors `offered`. `busy` says that a task is on the agent,
    /// or on its way.
    pub(super) fn handle_offer(
        &mut self,
        id: &AgentId,
        offered: &[ExecutorId],
        busy: bool,
        needs_node_object: bool,
        has_kubelet_port: bool,
    ) -> Option<&Agent> {
        let agent = self.agents.get_mut(id)?;
        agent.blocked = match agent.executor.as_ref().filter(|executor| offered.contains(&executor.id)) {
            Some(executor) if executor.is_sweeper => Some(UnschedulableReason::ExecutorStartingOrEnding),
            Some(_) => None,
            None if !offered.is_empty() => Some(UnschedulableReason::ExecutorUnlisted),
            None if busy => Some(UnschedulableReason::ExecutorStartingOrEnding),
            // An agent gets a new executor only when Mesos and the core agree that it has none.
            None => {
                agent.executor = None;
                None
            }
        };
        if needs_node_object && agent.node_object.is_none() {
            agent.blocked = Some(UnschedulableReason::NoNodeObject);
        } else if agent.executor.is_none() && !has_kubelet_port {
            agent.blocked.get_or_insert(NO_KUBELET_PORT);
        }
        Some(agent)
    }

    pub(super) fn handle_executor_launched(&mut self, id: &AgentId, info: &ExecutorInfo) {
        self.modify(id, |agent| agent.executor = Some(Executor::new(info)));
    }

    /// Returns why the agent did not run the executor, if its fetched program failed the check.
    pub(super) fn handle_executor_exit(
        &mut self,
        id: &AgentId,
        executor: &ExecutorId,
        wait_status: Option<i32>,
    ) -> Option<&'static str> {
        let agent = self.agents.get_mut(id)?;
        agent.executor.take_if(|known| known.id == *executor);
        agent.fetch_check_failure = wait_status.and_then(fetch_check_failure);
        agent.bypass_fetcher_cache |= agent.fetch_check_failure.is_some();
        agent.fetch_check_failure
    }

    /// If the sweeper still runs, the next offer names it.
    pub(super) fn forget_sweeper(&mut self, id: &AgentId) {
        self.modify(id, |agent| _ = agent.executor.take_if(|executor| executor.is_sweeper));
    }

    pub(super) fn handle_task_running(&mut self, id: &AgentId) {
        let Some(agent) = self.agents.get_mut(id) else { return };
        agent.failed_launches = 0;
        if let Some(executor) = &mut agent.executor {
            executor.may_have_run_pods = !executor.is_sweeper;
        }
    }

    pub(super) fn handle_failed_launch(&mut self, id: &AgentId) {
        self.modify(id, |agent| agent.failed_launches += 1);
    }

    /// Returns the executors on idle agents that have not been told to shut down yet, and counts them as told.
    pub(super) fn take_executors_to_shut_down(
        &mut self,
        is_idle: impl Fn(&AgentId) -> bool,
    ) -> Vec<(AgentId, ExecutorId)> {
        let mut executors = Vec::new();
        for (id, agent) in &mut self.agents {
            if let Some(executor) = agent.executor.as_mut().filter(|executor| !executor.shutdown_sent && is_idle(id)) {
                executor.shutdown_sent = true;
                executors.push((id.clone(), executor.id.clone()));
            }
        }
        executors
    }

    pub(super) fn forget_shutdowns_sent(&mut self) {
        for executor in self.agents.values_mut().filter_map(|agent| agent.executor.as_mut()) {
            executor.shutdown_sent = false;
        }
    }

    fn modify(&mut self, id: &AgentId, change: impl FnOnce(&mut Agent)) {
        if let Some(agent) = self.agents.get_mut(id) {
            change(agent);
        }
    }
}
