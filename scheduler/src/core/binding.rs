//! What the core does differently beside an API server: there a pod is bound to one task for good, its end must be
//! stored before it is acknowledged, and an agent is of use only while it has a Node.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use mesolet_contract::TaskId;
use mesolet_pod::{Mebibytes, Millicpus, PodUid};
use mesolet_proto::resources::{CPUS, DISK, MEM, PORTS, Resources};
use mesolet_proto::v1::scheduler::Call;
use mesolet_proto::v1::scheduler::call::reconcile;
use mesolet_proto::v1::{self as mesos, AgentId, ExecutorId, TaskState, TaskStatus};

use super::{Core, Launch, Notice, Timer, calls};
use crate::place::{Miss, Node};

/// No task has this ID, so what the master says of it is about the agent that the question names, if any.
pub(super) const PROBE: &str = "mesolet-agent-probe";
const KUBELET_PORT_FLAG: &str = "--kubelet-port=";

pub(super) struct Membership {
    /// With none, each executor takes a port from its offer.
    kubelet_port: Option<u16>,
    /// Terminal statuses that wait for their pod's phase to be stored.
    owed: BTreeMap<PodUid, (TaskId, Option<Call>)>,
}

/// An agent that the master lists.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct AgentFacts {
    pub(crate) node: Arc<Node>,
    pub(crate) ip: Option<IpAddr>,
    pub(crate) capacity: (Millicpus, Mebibytes),
    pub(crate) allocatable: (Millicpus, Mebibytes),
    pub(crate) disk: Mebibytes,
    pub(crate) active: bool,
    /// It is known to run no executor.
    pub(crate) idle: bool,
}

/// An executor, by Mesos's word rather than its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Peer {
    pub(crate) node: String,
    pub(crate) hostname: String,
    pub(crate) ip: Option<IpAddr>,
    pub(crate) agent_port: u16,
    pub(crate) framework: mesos::FrameworkId,
    pub(crate) executor: ExecutorId,
    pub(crate) kubelet_port: u16,
}

impl Membership {
    /// Whether a new executor would find a port in `free`.
    pub(super) fn has_port(&self, free: &Resources) -> bool {
        self.kubelet_port.is_some() || !free.ranges(PORTS).is_empty()
    }

    /// Moves the kubelet's port from `free` to `executor`, and returns the flag that names it. Pods tend to ask for the
    /// low ones, so it is the highest.
    pub(super) fn take_port(&self, free: &mut Resources, executor: &mut Resources) -> Option<String> {
        let highest = || free.ranges(PORTS).spans().last().map(|span| *span.end());
        let port = self.kubelet_port.map(u64::from).or_else(highest)?;
        *executor += free.take_ranges(PORTS, &(port..=port).into()).unwrap_or_default();
        Some(format!("{KUBELET_PORT_FLAG}{port}"))
    }

    /// Keeps the acknowledgement of a status that ended a pod, and gives any other back.
    pub(super) fn withhold(&mut self, id: &TaskId, acknowledgement: Call) -> Option<Call> {
        match self.owed.get_mut(id.uid()) {
            Some((task, owed)) if task == id => owed.replace(acknowledgement).and(None),
            _ => Some(acknowledgement),
        }
    }

    pub(super) fn owe(&mut self, id: &TaskId) {
        self.owed.insert(id.uid().clone(), (id.clone(), None));
    }
}

impl Core {
    /// Before anything else.
    pub(crate) fn join_cluster(&mut self, kubelet_port: Option<u16>) {
        self.membership = Some(Membership { kubelet_port, owed: BTreeMap::new() });
        self.placer.require_nodes();
    }

    /// Takes back the task that a pod is bound to. Any other task of the pod is killed.
    pub(crate) fn recover_bound(&mut self, now: Instant, launch: Launch) {
        let id = launch.task.clone();
        if let Some(other) = self.task_of.remove(id.uid()) {
            self.kill(now, &other, None);
        }
        // Found as a stray a moment ago, it may be on its way out already.
        self.untrack(now, &id);
        self.forget_pod(id.uid());
        self.recover(launch);
        self.tasks.entry(id.clone()).and_modify(|task| task.from_api = true);
        self.doubt(now, &id);
    }

    /// The end of the pod's task is stored, or need not be.
    pub(crate) fn release(&mut self, uid: &PodUid) {
        if let Some((_, Some(acknowledgement))) = self.membership.as_mut().and_then(|it| it.owed.remove(uid)) {
            self.call(acknowledgement);
        }
    }

    pub(crate) fn open_agent(&mut self, now: Instant, id: &AgentId, node: &Arc<Node>) {
        let Some(agent) = self.agents.get_mut(id) else { return };
        self.placer.set_node(&node.name, Some(node.clone()));
        if agent.registered.replace(node.clone()).as_ref() != Some(node) {
            self.notices.push_back(Notice::Agent(id.clone(), node.clone()));
            if agent.blocked.take_if(|miss| *miss == Miss::NoNode).is_some() {
                self.want_offers(now);
            }
        }
    }

    /// `name` is that of the Node that it had.
    pub(crate) fn close_agent(&mut self, id: &AgentId, name: &str) {
        self.placer.set_node(name, None);
        if self.agents.get_mut(id).is_some_and(|agent| agent.registered.take().is_some()) {
            self.notices.push_back(Notice::AgentRemoved(id.clone()));
        }
    }

    pub(crate) fn agent_facts(&self, id: &AgentId) -> Option<AgentFacts> {
        let agent = self.agents.get(id)?;
        let (listing, total) = (agent.listing.as_ref()?, agent.total.as_ref()?);
        let (cpus, mem) = (total.scalar(CPUS).milli(), total.scalar(MEM).whole());
        let (own_cpus, own_mem) = (self.policy.executor_cpus.0, self.policy.executor_mem.0);
        Some(AgentFacts {
            node: agent.node.clone(),
            ip: listing.ip,
            capacity: (Millicpus(cpus), Mebibytes(mem)),
            allocatable: (Millicpus(cpus.saturating_sub(own_cpus)), Mebibytes(mem.saturating_sub(own_mem))),
            disk: Mebibytes(total.scalar(DISK).whole()),
            active: listing.active,
            idle: listing.executors_known && agent.executor.is_none() && agent.tasks.is_empty(),
        })
    }

    pub(crate) fn has_tasks_on(&self, id: &AgentId) -> bool {
        self.agents.get(id).is_some_and(|agent| !agent.tasks.is_empty())
    }

    pub(crate) fn has_executor_on(&self, id: &AgentId) -> bool {
        self.agents.get(id).is_some_and(|agent| agent.executor.is_some())
    }

    /// The operator API lists neither unreachable agents nor those that are gone, and only reconciliation tells the
    /// two apart. Returns whether the question could be asked; the answer is a [`Notice::AgentAbsent`].
    pub(crate) fn ask_about(&mut self, agent: &AgentId) -> bool {
        let probe = reconcile::Task { task_id: mesos::TaskId::new(PROBE), agent_id: Some(agent.clone()) };
        self.call(calls::reconcile(vec![probe]));
        self.connected
    }

    pub(super) fn probed(&mut self, now: Instant, status: &TaskStatus) {
        let Some(agent) = status.agent_id.clone() else { return self.timers.cancel(&Timer::Strays) };
        match status.state() {
            TaskState::TaskUnreachable => self.notices.push_back(Notice::AgentAbsent { agent, gone: false }),
            TaskState::TaskGoneByOperator | TaskState::TaskUnknown => {
                self.notices.push_back(Notice::AgentAbsent { agent, gone: true });
            }
            _ if self.agent_facts(&agent).is_none() => self.want_survey(now),
            _ => {}
        }
    }

    pub(crate) fn peer(&self, id: &AgentId) -> Option<Peer> {
        let agent = self.agents.get(id).filter(|agent| agent.registered.is_some())?;
        let (listing, info) = (agent.listing.as_ref()?, agent.executor.as_ref()?.info.unpack());
        let mut arguments = info.command.iter().flat_map(|command| &command.arguments);
        Some(Peer {
            node: agent.node.name.clone(),
            hostname: listing.hostname.clone(),
            ip: listing.ip,
            agent_port: listing.port,
            framework: self.framework.clone()?,
            executor: info.executor_id.clone(),
            kubelet_port: arguments.find_map(|argument| argument.strip_prefix(KUBELET_PORT_FLAG)?.parse().ok())?,
        })
    }

    /// Mesos may drop it.
    pub(crate) fn send_message(&mut self, agent: &AgentId, executor: &ExecutorId, data: Vec<u8>) {
        self.call(calls::message(agent.clone(), executor.clone(), data));
    }
}
