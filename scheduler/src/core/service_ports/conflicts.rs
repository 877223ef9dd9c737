//! Why a Service cannot have a port on an agent.

use std::collections::BTreeMap;

use mesolet_contract::service::{Port, ServicePorts};
use mesolet_placement::UnschedulableReason;
use mesolet_pod::NamespacedName;
use mesolet_pod::requests::HostPort;
use mesolet_proto::resources::PORTS;

use super::tasks::TASK_MEBIBYTES;
use crate::core::resources::{AgentCapacity, check_unreserved};
use crate::policy::Policy;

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
    #[error("the executor is too old to serve load balancers, so the Service waits for its upgrade")]
    OldExecutor,
    /// With the message of the task's last status.
    #[error("{0}")]
    Task(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::core) enum ExecutorSupport {
    TakesTasks,
    /// There is no executor in reach, or it is starting, upgrading or exiting. Its tasks stay.
    NotNow,
    /// Its program knows no service tasks. After a rollback it may still have some, whose rules nothing updates.
    TooOld,
}

/// What must be known of an agent to decide on its ports.
pub(in crate::core) struct AgentInput<'a> {
    pub(in crate::core) capacity: AgentCapacity<'a>,
    pub(in crate::core) executor: ExecutorSupport,
    /// The host ports of its pods, each with the pod's name.
    pub(in crate::core) host_ports: Vec<(&'a HostPort, String)>,
    pub(in crate::core) policy: &'a Policy,
}

impl AgentInput<'_> {
    pub(super) fn declares(&self, port: Port) -> bool {
        self.capacity.total.is_some_and(|total| total.ranges(PORTS).contains(port.number.into()))
    }

    /// Mesos knows a port only by its number, so a declared one is not shared between protocols.
    fn conflicts(&self, port: Port, other: Port) -> bool {
        port == other || (port.number == other.number && self.declares(port))
    }

    /// Looks at everything but other Services. It passes while the agent's resources are unknown.
    pub(super) fn check(&self, wanted: &ServicePorts) -> Result<(), PortRefusal> {
        if self.executor == ExecutorSupport::TooOld {
            return Err(PortRefusal::OldExecutor);
        } else if self.capacity.total.is_none() {
            return Ok(());
        }
        for &port in &wanted.ports {
            if let Err(UnschedulableReason::PortReserved { port, owner }) =
                check_unreserved(port.number, self.capacity, self.policy)
            {
                return Err(PortRefusal::Reserved(port, owner));
            } else if !self.policy.unmanaged_ports.contains(port.number) && !self.declares(port) {
                return Err(PortRefusal::Undeclared(port.number));
            }
            for (used, pod) in &self.host_ports {
                if self.conflicts(port, Port { number: used.port, protocol: used.protocol })
                    && (used.host_ip.is_none_or(|ip| ip == wanted.address) || self.declares(port))
                {
                    return Err(PortRefusal::HeldByPod(port, pod.clone()));
                }
            }
        }
        Ok(())
    }
}

/// How a Service has a port.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Hold {
    /// By a task that is starting, or about to be launched.
    Starting,
    Task,
    /// By a task that is being killed.
    Ending,
    /// It has been served on the port, and keeps it between two tasks.
    Reserved,
}

/// The Services that have each port number of an agent.
#[derive(Default)]
pub(super) struct PortHolders<'a>(BTreeMap<u16, Vec<(Port, &'a ServicePorts, Hold)>>);

impl<'a> PortHolders<'a> {
    pub(super) fn add(&mut self, holder: &'a ServicePorts, ports: &[Port], hold: Hold) {
        for &port in ports {
            self.0.entry(port.number).or_default().push((port, holder, hold));
        }
    }

    pub(super) fn of(&self, port: Port, agent: &AgentInput) -> impl Iterator<Item = (&'a ServicePorts, Hold)> {
        let holders = self.0.get(&port.number).into_iter().flatten();
        holders.filter(move |(held, ..)| agent.conflicts(port, *held)).map(|&(_, holder, hold)| (holder, hold))
    }
}
