//! The ports of LoadBalancer Services on each agent, and the [tasks](mesolet_contract::service) that hold them.
//!
//! A task keeps its ports against every later claim, and outlives the scheduler. So nothing here is stored.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use mesolet_contract::service::{Fingerprint, Port, ServicePorts};
use mesolet_daemon::Backoff;
use mesolet_placement::UnschedulableReason;
use mesolet_pod::NamespacedName;
use mesolet_pod::requests::HostPort;
use mesolet_proto::resources::{MEM, PORTS, Ranges, Resources, Scalar};
use mesolet_proto::v1::scheduler::call::{Kill, Reconcile, reconcile};
use mesolet_proto::v1::{AgentId, OfferId, TaskId, TaskState, TaskStatus};

use super::outbox::{Notice, Outbox, Timer};
use super::resources::{AgentCapacity, check_unreserved};
use super::tasks::{LAUNCH_TIMEOUT, is_out_of_contact};
use crate::policy::Policy;

/// An ID that no task has. The master answers in order, so the answer for it marks the end of a reconciliation.
pub(super) const PROBE_TASK: &str = "mesolet-service-probe";
/// An agent is looked at this often until all of its Services are served.
const SYNC_INTERVAL: Duration = Duration::from_secs(1);
/// Between the repeats of a kill or a reconciliation.
const REPEAT_INTERVAL: Duration = Duration::from_secs(3);
const RETRY_BACKOFF: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(60));
/// An offer may lack a port for this long after the port's last task has ended.
const RELEASE_DELAY: Duration = Duration::from_secs(3);
const OFFER_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_SERVICES_PER_AGENT: usize = 250;
/// Mesos refuses a task with no resources.
const TASK_MEBIBYTES: u64 = 1;

/// A Service that should be served on an agent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct PortRequest {
    pub(crate) ports: ServicePorts,
    /// The Service's status has the agent's address, so no pod may take the ports while they are between two tasks.
    pub(crate) is_listed: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum PortState {
    /// The ports are being claimed, or an earlier scheduler's task may have them.
    Undecided,
    Served,
    Refused(PortRefusal),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum PortRefusal {
    #[error("port {0} is reserved for {1}")]
    Reserved(u16, &'static str),
    #[error("port {0} is not among the agent's ports, and --unmanaged-ports does not allow it")]
    Undeclared(u16),
    #[error("port {0} is held by the Service {1}")]
    HeldByService(Port, NamespacedName),
    #[error("port {0} is a host port of the pod {1}")]
    HeldByPod(Port, String),
    #[error("Mesos does not offer port {0}: another framework's task or an executor holds it, or another role has it")]
    NotOffered(u16),
    #[error("Mesos offers none of the agent's memory, and the task that holds the ports takes {TASK_MEBIBYTES} MiB")]
    NoRoom,
    #[error("the agent already serves {MAX_SERVICES_PER_AGENT} Services")]
    TooMany,
    /// With the message of the task's last status.
    #[error("{0}")]
    TaskEnded(String),
}

/// What must be known of an agent to decide on its ports.
pub(super) struct AgentInput<'a> {
    pub(super) capacity: AgentCapacity<'a>,
    /// It is active, and has an executor.
    pub(super) takes_tasks: bool,
    /// The host ports of its pods, each with the pod's name.
    pub(super) host_ports: Vec<(&'a HostPort, String)>,
    pub(super) policy: &'a Policy,
}

#[derive(Default)]
pub(super) struct ServicePortTable {
    agents: BTreeMap<AgentId, AgentPorts>,
    /// The agents to sync.
    changed: BTreeSet<AgentId>,
    /// The agents on which a Service only waits for an offer.
    due: BTreeSet<AgentId>,
    last_reconciliation: Option<Instant>,
}

#[derive(Default)]
struct AgentPorts {
    /// In the order of precedence.
    claims: Vec<Claim>,
    tasks: BTreeMap<TaskId, ServiceTask>,
    /// The master has listed the tasks since the agent was last in reach.
    tasks_known: bool,
}

struct Claim {
    request: PortRequest,
    fingerprint: Fingerprint,
    state: PortState,
    /// Since when it has only waited for an offer.
    due_since: Option<Instant>,
    retry_at: Option<Instant>,
    backoff: Backoff,
}

struct ServiceTask {
    fingerprint: Fingerprint,
    /// `None` for an earlier scheduler's task that matches no claim.
    ports: Option<ServicePorts>,
    is_running: bool,
    is_killed: bool,
    /// The offers of its launch, until it has a status. They are declined later, in case the `ACCEPT` was lost.
    offers: Vec<OfferId>,
    /// When to repeat its kill, or to ask about its launch.
    repeat_at: Instant,
}

impl AgentInput<'_> {
    fn declares(&self, port: Port) -> bool {
        self.capacity.total.is_some_and(|total| total.ranges(PORTS).contains(port.number.into()))
    }

    /// Mesos knows a port only by its number, so a declared one is not shared between protocols.
    fn conflicts(&self, port: Port, other: Port) -> bool {
        port == other || (port.number == other.number && self.declares(port))
    }

    fn check(&self, wanted: &ServicePorts) -> Result<(), PortRefusal> {
        for &port in &wanted.ports {
            if let Err(UnschedulableReason::PortReserved { port, owner }) =
                check_unreserved(port.number, self.capacity, self.policy)
            {
                return Err(PortRefusal::Reserved(port, owner));
            } else if !self.policy.unmanaged_ports.contains(port.number) && !self.declares(port) {
                return Err(PortRefusal::Undeclared(port.number));
            }
            for (used, pod) in &self.host_ports {
                let is_on_address = used.host_ip.is_none_or(|ip| ip == wanted.address) || self.declares(port);
                if self.conflicts(port, Port { number: used.port, protocol: used.protocol }) && is_on_address {
                    return Err(PortRefusal::HeldByPod(port, pod.clone()));
                }
            }
        }
        Ok(())
    }
}

impl Claim {
    fn fail(&mut self, now: Instant, refusal: PortRefusal) {
        (self.state, self.due_since) = (PortState::Refused(refusal), None);
        self.retry_at = Some(now + self.backoff.next_delay());
    }
}

impl AgentPorts {
    /// The claim's new state, if it has one, and whether its task may be launched.
    fn decide(&self, now: Instant, claim: &Claim, agent: &AgentInput) -> (Option<PortState>, bool) {
        let refused = |refusal| (Some(PortState::Refused(refusal)), false);
        let own = self.tasks.values().find(|task| task.fingerprint == claim.fingerprint && !task.is_killed);
        if own.is_none() && !(self.tasks_known && agent.takes_tasks) {
            return (None, false);
        }
        // Also for a running task, since a new scheduler may have other flags.
        if let Some(refusal) = agent.capacity.total.and_then(|_| agent.check(&claim.request.ports).err()) {
            return refused(refusal);
        } else if let Some(task) = own {
            return (task.is_running.then_some(PortState::Served), false);
        }
        for task in self.tasks.values() {
            let Some(held) = &task.ports else { return (None, false) };
            let mut wanted = claim.request.ports.ports.iter().copied();
            let Some(port) = wanted.find(|port| held.ports.iter().any(|it| agent.conflicts(*port, *it))) else {
                continue;
            };
            if task.is_killed || !task.is_running {
                return (None, false);
            } else if task.fingerprint.service != claim.fingerprint.service {
                return refused(PortRefusal::HeldByService(port, held.service.clone()));
            }
        }
        if self.tasks.values().filter(|it| it.fingerprint.service != claim.fingerprint.service).count()
            >= MAX_SERVICES_PER_AGENT
        {
            return refused(PortRefusal::TooMany);
        }
        let is_overdue = claim.due_since.is_some_and(|since| now >= since + OFFER_TIMEOUT);
        let state = is_overdue.then_some(PortState::Refused(PortRefusal::NoRoom));
        (state, claim.retry_at.is_none_or(|time| now >= time))
    }

    /// Marks the tasks that no claim needs. A task stays until its Service's next one runs, unless that needs a port
    /// from Mesos.
    fn kill_needless_tasks(&mut self, now: Instant, agent: &AgentInput) {
        let mut kept = Vec::new();
        for task in self.tasks.values_mut().filter(|task| !task.is_killed) {
            let is_needed = |claim: &Claim| {
                if claim.fingerprint == task.fingerprint {
                    let is_refused = task.is_running && claim.state != PortState::Served;
                    return !is_refused && !kept.contains(&task.fingerprint);
                }
                claim.fingerprint.service == task.fingerprint.service
                    && claim.state == PortState::Undecided
                    && task.ports.is_some()
                    && !claim.request.ports.ports.iter().any(|port| agent.declares(*port))
            };
            if self.claims.iter().any(is_needed) {
                kept.push(task.fingerprint);
            } else {
                (task.is_killed, task.repeat_at) = (true, now);
            }
        }
    }
}

impl ServicePortTable {
    /// An agent that `requests` lacks is to serve nothing.
    pub(super) fn set_requests(&mut self, mut requests: BTreeMap<AgentId, Vec<PortRequest>>) {
        requests.keys().for_each(|id| _ = self.agents.entry(id.clone()).or_default());
        for (id, agent) in &mut self.agents {
            let requests = requests.remove(id).unwrap_or_default();
            if agent.claims.iter().map(|claim| &claim.request).eq(&requests) {
                continue;
            }
            let mut earlier = std::mem::take(&mut agent.claims);
            for request in requests {
                agent.claims.push(match earlier.iter().position(|claim| claim.request.ports == request.ports) {
                    Some(index) => Claim { request, ..earlier.swap_remove(index) },
                    None => {
                        let (fingerprint, state) = (request.ports.fingerprint(), PortState::Undecided);
                        Claim { request, fingerprint, state, due_since: None, retry_at: None, backoff: RETRY_BACKOFF }
                    }
                });
            }
            self.changed.insert(id.clone());
        }
    }

    pub(super) fn state(&self, agent: &AgentId, uid: &str) -> Option<&PortState> {
        let claim = self.agents.get(agent)?.claims.iter().find(|claim| claim.request.ports.uid == uid)?;
        Some(&claim.state)
    }

    /// Fails if a Service has one of a pod's host ports.
    pub(super) fn check(&self, agent: &AgentId, wanted: &[HostPort]) -> Result<(), UnschedulableReason> {
        let Some(agent) = self.agents.get(agent).filter(|_| !wanted.is_empty()) else { return Ok(()) };
        let listed = agent.claims.iter().filter(|it| it.request.is_listed && it.state == PortState::Undecided);
        for held in agent.tasks.values().flat_map(|task| &task.ports).chain(listed.map(|it| &it.request.ports)) {
            let is_held = |it: &&HostPort| {
                held.ports.contains(&Port { number: it.port, protocol: it.protocol })
                    && it.host_ip.is_none_or(|ip| ip == held.address)
            };
            if let Some(HostPort { port, .. }) = wanted.iter().find(is_held) {
                return Err(UnschedulableReason::PortServed { port: *port, service: held.service.to_string() });
            }
        }
        Ok(())
    }

    pub(super) fn due(&self) -> &BTreeSet<AgentId> {
        &self.due
    }

    pub(super) fn mark_changed(&mut self, agent: &AgentId) {
        self.changed.insert(agent.clone());
    }

    pub(super) fn take_changed(&mut self) -> BTreeSet<AgentId> {
        std::mem::take(&mut self.changed)
    }

    /// Decides on each claim of the agent, and kills its needless tasks. Returns whether a claim has begun to wait for
    /// an offer.
    pub(super) fn sync(&mut self, now: Instant, id: &AgentId, input: &AgentInput, out: &mut Outbox) -> bool {
        let Some(agent) = self.agents.get_mut(id) else { return false };
        for task in agent.tasks.values_mut().filter(|task| task.ports.is_none()) {
            let claim = agent.claims.iter().find(|claim| claim.fingerprint == task.fingerprint);
            task.ports = claim.map(|claim| claim.request.ports.clone());
        }
        let (mut needs_offer, mut has_changed) = (false, false);
        for index in 0..agent.claims.len() {
            let (state, is_due) = agent.decide(now, &agent.claims[index], input);
            let claim = &mut agent.claims[index];
            needs_offer |= is_due && claim.due_since.is_none();
            claim.due_since = is_due.then(|| claim.due_since.unwrap_or(now));
            if let Some(state) = state.filter(|state| *state != claim.state) {
                (claim.state, has_changed) = (state, true);
            }
        }
        if has_changed {
            out.notify(Notice::ServicePortsChanged);
        }
        agent.kill_needless_tasks(now, input);
        let unsettled = agent.tasks.iter_mut().filter(|(_, task)| task.is_killed || !task.is_running);
        for (task_id, task) in unsettled.filter(|(_, task)| now >= task.repeat_at) {
            task.repeat_at = now + REPEAT_INTERVAL;
            if !task.offers.is_empty() {
                out.decline(std::mem::take(&mut task.offers), Duration::ZERO);
            }
            if task.is_killed {
                out.call(Kill { task_id: task_id.clone(), agent_id: Some(id.clone()), kill_policy: None });
            } else {
                out.call(reconcile([(task_id, id)]));
            }
        }
        if agent.claims.iter().any(|claim| claim.due_since.is_some()) {
            self.due.insert(id.clone());
        } else {
            self.due.remove(id);
        }
        if agent.claims.iter().any(|it| it.state != PortState::Served) || agent.tasks.values().any(|it| it.is_killed) {
            out.timers.set(Timer::ServicePorts(id.clone()), now + SYNC_INTERVAL);
        } else if agent.claims.is_empty() {
            self.agents.remove(id);
        }
        needs_offer
    }

    /// Asks for the tasks of those `agents` that may have some that the core does not know: an agent that was away at
    /// the last reconciliation comes back with its own.
    pub(super) fn find_tasks(&mut self, now: Instant, agents: &[AgentId], out: &mut Outbox) {
        let is_unsure = |it: &AgentPorts| !it.tasks_known && it.claims.iter().any(|it| it.state != PortState::Served);
        let mut unsure = agents.iter().filter(|id| self.agents.get(id).is_some_and(is_unsure)).peekable();
        if unsure.peek().is_some() && self.last_reconciliation.is_none_or(|last| now >= last + REPEAT_INTERVAL) {
            self.last_reconciliation = Some(now);
            let probe = TaskId::new(PROBE_TASK);
            out.call(Reconcile { tasks: Vec::new() });
            out.call(reconcile(unsure.map(|id| (&probe, id))));
        }
    }

    pub(super) fn handle_probe_answer(&mut self, status: &TaskStatus) {
        if let Some(id) = status.agent_id.as_ref().filter(|_| status.state() != TaskState::TaskUnreachable) {
            self.agents.entry(id.clone()).and_modify(|agent| agent.tasks_known = true);
            self.mark_changed(id);
        }
    }

    /// The master sends its own statuses only once.
    pub(super) fn reconcile_all(&self, out: &mut Outbox) {
        let call = reconcile(self.agents.iter().flat_map(|(id, it)| it.tasks.keys().map(move |task| (task, id))));
        if !call.tasks.is_empty() {
            out.call(call);
        }
    }

    /// The agent's first claim that `free` has the resources for, with those. Each must be launched before the next call.
    pub(super) fn allocate(
        &mut self,
        now: Instant,
        id: &AgentId,
        input: &AgentInput,
        free: &Resources,
        out: &mut Outbox,
    ) -> Option<(ServicePorts, Resources)> {
        self.sync(now, id, input, out);
        for claim in &mut self.agents.get_mut(id)?.claims {
            let Some(due_since) = claim.due_since else { continue };
            let declared = claim.request.ports.ports.iter().filter(|port| input.declares(**port));
            let declared: Ranges = declared.map(|port| u64::from(port.number)).collect();
            let mut free = free.filter(|resource| resource.revocable.is_none());
            if let Some(missing) = declared.difference(&free.ranges(PORTS)).numbers().next() {
                if now >= due_since + RELEASE_DELAY || claim.retry_at.is_some() {
                    claim.fail(now, PortRefusal::NotOffered(missing as u16));
                    self.changed.insert(id.clone());
                    out.notify(Notice::ServicePortsChanged);
                }
            } else if let Some(memory) = free.take_scalar(MEM, Scalar::from_whole(TASK_MEBIBYTES)) {
                let ports = free.take_ranges(PORTS, &declared).unwrap_or_default();
                return Some((claim.request.ports.clone(), memory + ports));
            }
        }
        None
    }

    pub(super) fn handle_launched(
        &mut self,
        now: Instant,
        (agent, id): (&AgentId, TaskId),
        ports: ServicePorts,
        offers: Vec<OfferId>,
    ) {
        let (fingerprint, ports, repeat_at) = (ports.fingerprint(), Some(ports), now + LAUNCH_TIMEOUT);
        let task = ServiceTask { fingerprint, ports, is_running: false, is_killed: false, offers, repeat_at };
        self.agents.entry(agent.clone()).or_default().tasks.insert(id, task);
    }

    /// Returns whether ports have been freed.
    pub(super) fn handle_status(
        &mut self,
        now: Instant,
        fingerprint: Fingerprint,
        status: &TaskStatus,
        out: &mut Outbox,
    ) -> bool {
        let Some(id) = &status.agent_id else { return false };
        self.mark_changed(id);
        let (agent, state) = (self.agents.entry(id.clone()).or_default(), status.state());
        if !state.is_terminal() && !is_out_of_contact(state) {
            let (ports, offers, repeat_at) = (None, Vec::new(), now + LAUNCH_TIMEOUT);
            let found = ServiceTask { fingerprint, ports, is_running: false, is_killed: false, offers, repeat_at };
            let task = agent.tasks.entry(status.task_id.clone()).or_insert(found);
            task.is_running |= state == TaskState::TaskRunning;
            task.offers.clear();
            return false;
        }
        // An unreachable agent may come back with the task.
        agent.tasks_known &= state.is_terminal() && state != TaskState::TaskLost;
        let Some(task) = agent.tasks.remove(&status.task_id) else { return false };
        if let Some(claim) = agent.claims.iter_mut().find(|it| it.fingerprint == fingerprint && !task.is_killed) {
            if task.is_running {
                claim.backoff.reset();
            }
            let cause = status.message.clone().unwrap_or_else(|| format!("its task is {}", state.as_str_name()));
            claim.fail(now, PortRefusal::TaskEnded(cause));
            out.notify(Notice::ServicePortsChanged);
        }
        true
    }
}

fn reconcile<'a>(tasks: impl IntoIterator<Item = (&'a TaskId, &'a AgentId)>) -> Reconcile {
    let task =
        |(id, agent): (&TaskId, &AgentId)| reconcile::Task { task_id: id.clone(), agent_id: Some(agent.clone()) };
    Reconcile { tasks: tasks.into_iter().map(task).collect() }
}
