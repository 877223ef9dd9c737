//! The agent registry: what is known of each agent, and of the framework's executor on it.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mesolet_contract::{fetch_check_failure, sweep};
use mesolet_placement::UnschedulableReason::{ExecutorStartingOrEnding, ExecutorUnlisted, NoNodeObject};
use mesolet_placement::{ATTRIBUTE_PREFIX, Node, REGION, UnschedulableReason, ZONE};
use mesolet_pod::standard_node_labels;
use mesolet_proto::resources::{CPUS, Resources, Scalar};
use mesolet_proto::v1::master::response::get_agents;
use mesolet_proto::v1::scheduler::call;
use mesolet_proto::v1::{AgentId, Attribute, DomainInfo, ExecutorId, ExecutorInfo};

use super::offers::AgentOffers;
use super::outbox::{Notice, Outbox, Timer};
use super::packed::{Packed, ResourceList};
use super::readiness::{NotReady, Readiness};
use super::resources::{AgentCapacity, KubeletPort};
use crate::policy::Policy;

const SHUTDOWN_REPEAT_INTERVAL: Duration = Duration::from_secs(1);
const NO_KUBELET_PORT: &str = "offering no port for the kubelet (see --kubelet-port)";

#[derive(Default)]
pub(super) struct AgentRegistry {
    /// Boxed, since a map leaves up to half of its slots empty.
    agents: BTreeMap<AgentId, Box<Agent>>,
    /// Agents' total resources, keyed by their encoding so that equal ones share a copy. They are read for every pod,
    /// so they are kept decoded.
    totals: BTreeMap<Box<[u8]>, Arc<Resources>>,
}

#[derive(Default)]
pub(super) struct Agent {
    /// As Mesos describes the agent.
    pub(super) node: Arc<Node>,
    /// Present while an API server has a Node for the agent.
    pub(super) node_object: Option<Arc<Node>>,
    pub(super) total: Option<Arc<Resources>>,
    /// Present while the master's operator API lists the agent.
    pub(super) listing: Option<AgentListing>,
    pub(super) executor: Option<Box<Executor>>,
    pub(super) readiness: Readiness,
    /// Why no pod could use the agent's last offer.
    pub(super) blocked: Option<UnschedulableReason>,
    /// Counted since a task last reached `TASK_RUNNING` there, or a start task finished.
    pub(super) failed_launches: u32,
    /// Why the last executor that the agent fetched failed the check before its start, going by its exit status.
    fetch_check_failure: Option<&'static str>,
    /// The fetcher's cache may hold a bad download.
    bypass_fetcher_cache: bool,
}

pub(super) struct AgentListing {
    pub(super) hostname: String,
    pub(super) ip: Option<IpAddr>,
    pub(super) port: u16,
    pub(super) active: bool,
    /// An operator has deactivated or drained the agent. It is then not `active` either.
    pub(super) deactivated: bool,
    /// The agent has been in an `AgentList`, which has the executors, and not only in an `AGENT_ADDED` event.
    pub(super) executors_known: bool,
}

pub(super) struct Executor {
    pub(super) id: ExecutorId,
    pub(super) info: Packed<ExecutorInfo>,
    /// It only cleans the node up and exits, and takes no pod.
    pub(super) is_sweeper: bool,
    /// It may have created containers.
    pub(super) may_have_run_pods: bool,
    /// Its agent has been drained, and runs no task until this executor has exited.
    pub(super) draining: bool,
    /// It has been told to exit, though it may have pods.
    pub(super) exiting: bool,
    /// Why its last request for certificates was refused.
    certificate_refusal: Option<Box<str>>,
    shutdown_sent: bool,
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
    Node::without_object(name, &labels)
}

impl Executor {
    fn new(info: &ExecutorInfo) -> Box<Self> {
        let is_sweeper = info.command.iter().flat_map(|command| &command.arguments).any(|arg| arg == sweep::FLAG);
        let (id, info) = (info.executor_id.clone(), Packed::new(info));
        Box::new(Self {
            id,
            info,
            is_sweeper,
            may_have_run_pods: false,
            draining: false,
            exiting: false,
            certificate_refusal: None,
            shutdown_sent: false,
        })
    }
}

impl Agent {
    pub(super) fn capacity(&self) -> AgentCapacity<'_> {
        AgentCapacity {
            total: self.total.as_deref(),
            has_executor: self.executor.is_some(),
            node_object: self.node_object.as_deref(),
            port: self.listing.as_ref().map(|listing| listing.port),
        }
    }

    /// The most cpus that the executor may hold with its tasks, if the agent may have more.
    pub(super) fn max_cpus(&self) -> Option<Scalar> {
        self.readiness.max_cpus().filter(|max| self.total.as_ref().is_none_or(|total| total.scalar(CPUS) > *max))
    }

    /// `None` for an agent with an executor, since its kubelet says whether the Node is ready.
    pub(super) fn not_ready(&self, policy: &Policy, master_region: Option<&str>) -> Option<NotReady> {
        let total = self.total.as_deref().filter(|_| self.pod_executor().is_none())?;
        self.readiness.not_ready(&self.node, total, policy, master_region)
    }

    /// Why the Node is not ready for as long as its kubelet has not reported, if every Node is to have one.
    pub(super) fn why_no_kubelet(&self, policy: &Policy, master_region: Option<&str>) -> NotReady {
        let executor = self.pod_executor();
        if let Some(refusal) = executor.and_then(|executor| executor.certificate_refusal.as_deref()) {
            return NotReady::no_certificate(refusal);
        } else if executor.is_none() && self.listing.as_ref().is_some_and(|listing| listing.deactivated) {
            return NotReady::deactivated();
        }
        let known_cause =
            self.total.as_deref().and_then(|it| self.readiness.not_ready(&self.node, it, policy, master_region));
        known_cause.unwrap_or_else(|| self.readiness.starting())
    }

    /// Whether the master shows no executor there, but for a sweeper. An ACL may hide one from its list, but not from
    /// an offer.
    pub(super) fn is_known_to_have_no_executor(&self) -> bool {
        self.listing.as_ref().is_some_and(|listing| listing.executors_known)
            && self.pod_executor().is_none()
            && self.blocked != Some(ExecutorUnlisted)
    }

    /// The agent's executor, unless that is a sweeper.
    pub(super) fn pod_executor(&self) -> Option<&Executor> {
        self.executor.as_deref().filter(|executor| !executor.is_sweeper)
    }

    /// Whether the agent has no executor, and its last offer did not suggest otherwise.
    pub(super) fn can_start_executor(&self) -> bool {
        self.executor.is_none() && !matches!(self.blocked, Some(ExecutorStartingOrEnding | ExecutorUnlisted))
    }

    /// Any failed launch bypasses the cache, since the `FAILURE` event that would show a bad download may be lost.
    pub(super) fn may_use_fetcher_cache(&self) -> bool {
        !self.bypass_fetcher_cache && self.failed_launches == 0
    }

    /// Why the previous executor failed. Its exit status arrives after its task's failure, so the cause can be reported
    /// only with the next failed launch.
    pub(super) fn previous_fetch_check_failure(&self) -> Option<&'static str> {
        self.fetch_check_failure.filter(|_| self.failed_launches > 1)
    }
}

impl AgentRegistry {
    pub(super) fn get(&self, id: &AgentId) -> Option<&Agent> {
        self.agents.get(id).map(Box::as_ref)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&AgentId, &Agent)> {
        self.one_or_all(None)
    }

    /// Only the agent `id` if it is given, and otherwise all agents.
    pub(super) fn one_or_all(&self, id: Option<&AgentId>) -> impl Iterator<Item = (&AgentId, &Agent)> {
        let agents = id.map_or_else(|| self.agents.range::<AgentId, _>(..), |id| self.agents.range(id..=id));
        agents.map(|(id, agent)| (id, &**agent))
    }

    pub(super) fn len(&self) -> usize {
        self.agents.len()
    }

    /// Empty for an unknown agent.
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

    /// Returns whether this unblocks the agent.
    pub(super) fn set_node_object(&mut self, id: &AgentId, node: Option<Arc<Node>>, out: &mut Outbox) -> bool {
        let Some(agent) = self.agents.get_mut(id) else { return false };
        if std::mem::replace(&mut agent.node_object, node.clone()) == node {
            return false;
        }
        out.notify(node.map_or(Notice::AgentRemoved(id.clone()), |node| Notice::AgentAvailable(id.clone(), node)));
        agent.node_object.is_some() && agent.blocked.take_if(|reason| *reason == NoNodeObject).is_some()
    }

    /// Returns whether the agent's total resources have changed.
    pub(super) fn set_listing(&mut self, id: &AgentId, listed: &get_agents::Agent) -> bool {
        let Some(agent) = self.agents.get_mut(id) else { return false };
        agent.listing = Some(AgentListing {
            hostname: listed.agent_info.hostname.clone(),
            ip: listed.address().map(|address| address.ip()),
            port: u16::try_from(listed.agent_info.port()).unwrap_or_default(),
            active: listed.active,
            deactivated: listed.deactivated() || listed.drain_info.is_some(),
            executors_known: agent.listing.as_ref().is_some_and(|listing| listing.executors_known),
        });
        let key = Packed::new(&ResourceList { resources: listed.total_resources.clone() }).0;
        let total = self.totals.entry(key).or_insert_with(|| Arc::new(Resources::from_iter(&listed.total_resources)));
        agent.total.replace(total.clone()) != agent.total
    }

    /// Returns whether the agent was listed.
    pub(super) fn clear_listing(&mut self, id: &AgentId) -> bool {
        self.agents.get_mut(id).is_some_and(|agent| agent.listing.take().is_some())
    }

    pub(super) fn free_unused_totals(&mut self) {
        self.totals.retain(|_, total| Arc::strong_count(total) > 1);
    }

    pub(super) fn readiness_mut(&mut self, id: &AgentId) -> Option<&mut Readiness> {
        Some(&mut self.agents.get_mut(id)?.readiness)
    }

    pub(super) fn mark_draining(&mut self, id: &AgentId) {
        if let Some(executor) = self.agents.get_mut(id).and_then(|agent| agent.executor.as_mut()) {
            executor.draining = true;
        }
    }

    /// Returns whether this is the first call for the executor, or `None` if the agent has no such executor.
    pub(super) fn mark_exiting(&mut self, id: &AgentId, executor: &ExecutorId) -> Option<bool> {
        Some(!std::mem::replace(&mut self.executor_mut(id, executor)?.exiting, true))
    }

    pub(super) fn set_certificate_refusal(&mut self, id: &AgentId, executor: &ExecutorId, refusal: Option<&str>) {
        if let Some(executor) = self.executor_mut(id, executor) {
            executor.certificate_refusal = refusal.map(Box::from);
        }
    }

    fn executor_mut(&mut self, id: &AgentId, executor: &ExecutorId) -> Option<&mut Executor> {
        self.agents.get_mut(id)?.executor.as_deref_mut().filter(|known| known.id == *executor)
    }

    /// `listed` has the framework's executors on the agent. `may_be_incomplete` keeps a known one that it lacks.
    /// Returns `None` if the known executor stays, and otherwise whether a newly found one unblocks the agent.
    pub(super) fn replace_executor(
        &mut self,
        id: &AgentId,
        listed: &[&ExecutorInfo],
        may_be_incomplete: bool,
    ) -> Option<bool> {
        let agent = self.agents.get_mut(id)?;
        if let Some(listing) = &mut agent.listing {
            listing.executors_known = true;
        }
        if let Some(known) = &mut agent.executor {
            if let Some(info) = listed.iter().find(|info| info.executor_id == known.id) {
                known.info = Packed::new(info);
                return None;
            } else if listed.is_empty() && may_be_incomplete {
                return None;
            }
        }
        agent.executor = listed.first().map(|info| Executor::new(info));
        let Some(executor) = &mut agent.executor else { return Some(false) };
        executor.may_have_run_pods = !executor.is_sweeper;
        agent.readiness.clear_no_room();
        Some(agent.blocked.take_if(|reason| *reason != NoNodeObject).is_some())
    }

    /// Decides whether pods can use the agent's offers. `busy` says that a task is there, or on its way.
    pub(super) fn handle_offers(&mut self, id: &AgentId, offers: &AgentOffers, busy: bool, kubelet_port: KubeletPort) {
        let Some(agent) = self.agents.get_mut(id) else { return };
        if let Some(listing) = &mut agent.listing {
            (listing.active, listing.deactivated) = (true, false);
        }
        agent.blocked = match agent.executor.as_ref().filter(|executor| offers.executors().contains(&executor.id)) {
            Some(it) => (it.is_sweeper || it.draining || it.exiting).then_some(ExecutorStartingOrEnding),
            None if !offers.executors().is_empty() => Some(ExecutorUnlisted),
            None if busy => Some(ExecutorStartingOrEnding),
            // An agent gets a new executor only when Mesos and the core agree that it has none.
            None => {
                agent.executor = None;
                None
            }
        };
        if let Some(problem) = agent.readiness.flag_problem().filter(|_| agent.executor.is_none()) {
            agent.blocked = Some(UnschedulableReason::NodeNotReady(problem));
        } else if kubelet_port != KubeletPort::NoApiServer && agent.node_object.is_none() {
            agent.blocked = Some(NoNodeObject);
        } else if agent.executor.is_none() && !kubelet_port.is_available_in(&offers.free) {
            agent.blocked.get_or_insert(UnschedulableReason::Other(NO_KUBELET_PORT));
        }
    }

    pub(super) fn handle_executor_launched(&mut self, id: &AgentId, info: &ExecutorInfo) {
        let Some(agent) = self.agents.get_mut(id) else { return };
        agent.executor = Some(Executor::new(info));
        agent.readiness.clear_no_room();
    }

    /// `status` is the executor's wait status.
    pub(super) fn handle_exit(&mut self, id: &AgentId, executor: &ExecutorId, status: Option<i32>, out: &mut Outbox) {
        let Some(agent) = self.agents.get_mut(id) else { return };
        agent.executor.take_if(|known| known.id == *executor);
        agent.blocked.take_if(|reason| *reason == ExecutorUnlisted);
        agent.fetch_check_failure = status.and_then(fetch_check_failure);
        if let Some(cause) = agent.fetch_check_failure {
            agent.bypass_fetcher_cache = true;
            out.notify(Notice::FetchCheckFailed(agent.node.name.clone(), cause));
        }
    }

    /// If the sweeper still runs, the next offer names it.
    pub(super) fn forget_sweeper(&mut self, id: &AgentId) {
        self.agents.entry(id.clone()).and_modify(|agent| _ = agent.executor.take_if(|executor| executor.is_sweeper));
    }

    pub(super) fn handle_task_running(&mut self, id: &AgentId) {
        let Some(agent) = self.agents.get_mut(id) else { return };
        agent.failed_launches = 0;
        if let Some(executor) = &mut agent.executor {
            executor.may_have_run_pods = !executor.is_sweeper;
        }
    }

    /// For a kubelet that has started with no pod.
    pub(super) fn handle_kubelet_started(&mut self, id: &AgentId) {
        self.agents.entry(id.clone()).and_modify(|agent| agent.failed_launches = 0);
    }

    pub(super) fn handle_failed_launch(&mut self, id: &AgentId) {
        self.agents.entry(id.clone()).and_modify(|agent| agent.failed_launches += 1);
    }

    /// Shuts down the executors on idle agents, unless they have been told already.
    pub(super) fn shut_down_executors(&mut self, now: Instant, is_idle: impl Fn(&AgentId) -> bool, out: &mut Outbox) {
        for (id, agent) in &mut self.agents {
            if let Some(executor) = agent.executor.as_mut().filter(|executor| !executor.shutdown_sent && is_idle(id)) {
                executor.shutdown_sent = true;
                out.call(call::Shutdown { executor_id: executor.id.clone(), agent_id: id.clone() });
                out.timers.set_no_later_than(Timer::RepeatShutdown, now + SHUTDOWN_REPEAT_INTERVAL);
            }
        }
    }

    pub(super) fn forget_shutdowns_sent(&mut self) {
        for executor in self.agents.values_mut().filter_map(|agent| agent.executor.as_mut()) {
            executor.shutdown_sent = false;
        }
    }
}
