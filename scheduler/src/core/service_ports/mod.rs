//! The ports of LoadBalancer Services on each agent, and the [tasks](mesolet_contract::service) that hold them.
//!
//! A task keeps its ports against every later request, and outlives the scheduler. So nothing here is stored.
//!
//! - `agent` decides on the requests for one agent, with what `conflicts` says of each port.
//! - `tasks` follows the tasks, and `reconciliation` finds those that an earlier scheduler launched.

mod agent;
mod conflicts;
mod reconciliation;
mod tasks;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use mesolet_contract::service::{Fingerprint, Port, ServicePorts};
use mesolet_placement::UnschedulableReason;
use mesolet_pod::requests::HostPort;
use mesolet_proto::resources::{Resources, Scalar};
use mesolet_proto::v1::{AgentId, OfferId, TaskId, TaskStatus};

use self::agent::AgentPorts;
use self::conflicts::PortRefusal;
pub(super) use self::conflicts::{AgentInput, ExecutorSupport};
pub(super) use self::reconciliation::PROBE_TASK;
use super::outbox::{Notice, Outbox, Timer};

/// A Service that should be served on an agent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct PortRequest {
    pub(crate) ports: ServicePorts,
    /// The ports that the Service's status has at the agent's address.
    pub(crate) published: Vec<Port>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct PortStatus {
    pub(crate) state: PortState,
    /// The requested ports that a running task forwards. Unless the state is `Served`, it is that of an earlier request.
    pub(crate) forwarded: Vec<Port>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum PortState {
    /// The first task is on its way, or an earlier scheduler's task may have the ports.
    #[default]
    Undecided,
    Served,
    /// The task has gone with its executor or agent, and another will follow.
    Interrupted,
    Refused(PortRefusal),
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

impl ServicePortTable {
    /// An agent that `requests` lacks is to serve nothing.
    pub(super) fn set_requests(&mut self, mut requests: BTreeMap<AgentId, Vec<PortRequest>>) {
        requests.keys().for_each(|id| _ = self.agents.entry(id.clone()).or_default());
        for (id, agent) in &mut self.agents {
            if agent.set_requests(requests.remove(id).unwrap_or_default()) {
                self.changed.insert(id.clone());
            }
        }
    }

    pub(super) fn status(&self, agent: &AgentId, uid: &str) -> Option<&PortStatus> {
        self.agents.get(agent)?.status(uid)
    }

    /// Fails if a Service has one of a pod's host ports.
    pub(super) fn check(&self, agent: &AgentId, wanted: &[HostPort]) -> Result<(), UnschedulableReason> {
        let Some(agent) = self.agents.get(agent).filter(|_| !wanted.is_empty()) else { return Ok(()) };
        for (holder, ports) in agent.held_ports() {
            let is_held = |it: &&HostPort| {
                ports.contains(&Port { number: it.port, protocol: it.protocol })
                    && it.host_ip.is_none_or(|ip| ip == holder.address)
            };
            if let Some(HostPort { port, .. }) = wanted.iter().find(is_held) {
                return Err(UnschedulableReason::PortServed { port: *port, service: holder.service.to_string() });
            }
        }
        Ok(())
    }

    pub(super) fn reserved(&self, agent: &AgentId, uid: &str) -> &[Port] {
        self.agents.get(agent).map_or(&[], |ports| ports.reserved(uid))
    }

    /// The memory that the agent's service tasks take of Mesos.
    pub(super) fn memory_on(&self, agent: &AgentId) -> Scalar {
        let count = self.agents.get(agent).map_or(0, |ports| ports.tasks.by_id.len());
        Scalar::from_whole(tasks::TASK_MEBIBYTES * count as u64)
    }

    pub(super) fn due(&self) -> &BTreeSet<AgentId> {
        &self.due
    }

    pub(super) fn mark_changed(&mut self, agent: &AgentId) {
        if self.agents.contains_key(agent) {
            self.changed.insert(agent.clone());
        }
    }

    pub(super) fn take_changed(&mut self) -> BTreeSet<AgentId> {
        std::mem::take(&mut self.changed)
    }

    /// Decides on each request for the agent, and kills its needless tasks. Returns whether a Service has begun to wait
    /// for an offer.
    pub(super) fn sync(&mut self, now: Instant, id: &AgentId, input: &AgentInput, out: &mut Outbox) -> bool {
        let Some(agent) = self.agents.get_mut(id) else { return false };
        let needs_offer = agent.sync(now, input, out);
        agent.tasks.send_due_calls(now, id, out);
        if agent.is_due() {
            self.due.insert(id.clone());
        } else {
            self.due.remove(id);
        }
        if let Some(time) = agent.next_sync(now, input) {
            out.timers.set(Timer::ServicePorts(id.clone()), time);
        } else if agent.is_empty() {
            self.agents.remove(id);
        }
        needs_offer
    }

    /// The tasks to launch from `free`, each with its resources. The caller reports each launch, and then syncs.
    pub(super) fn allocate(
        &mut self,
        now: Instant,
        id: &AgentId,
        input: &AgentInput,
        free: &Resources,
        out: &mut Outbox,
    ) -> Vec<(ServicePorts, Resources)> {
        self.sync(now, id, input, out);
        self.agents.get_mut(id).map(|agent| agent.allocate(now, input, free, out)).unwrap_or_default()
    }

    pub(super) fn handle_launched(
        &mut self,
        now: Instant,
        (agent, id): (&AgentId, TaskId),
        ports: ServicePorts,
        offers: Vec<OfferId>,
    ) {
        self.agents.entry(agent.clone()).or_default().tasks.handle_launched(now, id, ports, offers);
    }

    /// Returns whether a task has gone, which may have freed ports.
    pub(super) fn handle_status(
        &mut self,
        now: Instant,
        fingerprint: Fingerprint,
        status: &TaskStatus,
        out: &mut Outbox,
    ) -> bool {
        let Some(id) = &status.agent_id else { return false };
        self.changed.insert(id.clone());
        let agent = self.agents.entry(id.clone()).or_default();
        let Some(task) = agent.tasks.handle_status(now, fingerprint, status) else { return false };
        agent.handle_task_gone(now, &task, status);
        out.notify(Notice::ServicePortsChanged);
        true
    }
}
