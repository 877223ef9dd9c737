//! The machine's capacity. The kubelet is given the resources that the agent declares, and not those in `/proc`.

use mesolet_contract::{CpuAndMemory, NodeResources};
use mesolet_kubelet::{Capacity, MachineInfo};
use mesolet_pod::{Bytes, Millicpus};
use mesolet_proto::resources::{CPUS, MEM, Resources};
use mesolet_proto::v1::Resource;
use serde::{Deserialize, Serialize};

/// The agent's total resources, and the executor's own, without its tasks'.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct AgentResources {
    pub(crate) agent: CpuAndMemory,
    pub(crate) executor: CpuAndMemory,
}

/// Sums the resources of all roles and reservations, and keeps fractions.
pub(crate) fn cpu_and_memory(resources: &[Resource]) -> CpuAndMemory {
    let resources = Resources::from(resources);
    let bytes = u128::from(resources.scalar(MEM).milli()) * (1 << 20) / 1000;
    let memory = Bytes(bytes.try_into().unwrap_or(u64::MAX));
    CpuAndMemory { cpus: Millicpus(resources.scalar(CPUS).milli()), memory }
}

impl AgentResources {
    pub(crate) fn node_resources(&self, tasks: impl Iterator<Item = CpuAndMemory>) -> NodeResources {
        let combine = |a: CpuAndMemory, b: CpuAndMemory, by: fn(u64, u64) -> u64| CpuAndMemory {
            cpus: Millicpus(by(a.cpus.0, b.cpus.0)),
            memory: Bytes(by(a.memory.0, b.memory.0)),
        };
        NodeResources {
            capacity: self.agent,
            allocatable: combine(self.agent, self.executor, u64::saturating_sub),
            allocated: tasks.fold(self.executor, |sum, task| combine(sum, task, u64::saturating_add)),
        }
    }
}

pub(crate) fn capacity(CpuAndMemory { cpus, memory }: CpuAndMemory) -> Capacity {
    Capacity { cpus, memory }
}

pub(crate) fn for_kubelet(machine: NodeResources) -> MachineInfo {
    MachineInfo {
        capacity: capacity(machine.capacity),
        allocatable: capacity(machine.allocatable),
        allocated: Some(capacity(machine.allocated)),
    }
}

#[cfg(test)]
mod tests {
    use mesolet_proto::resources::parse_resources;

    use super::*;

    #[test]
    fn the_machine_is_the_agents_declaration_with_its_fractions_and_reservations() {
        let of = |text| cpu_and_memory(&parse_resources(text).unwrap());
        let resources =
            AgentResources { agent: of("cpus:1;cpus(web):0.5;mem:700.5;disk:9"), executor: of("cpus:0.1;mem:100") };
        let machine = resources.node_resources([of("cpus:0.25;mem:64"), of("cpus:0.25;mem:64")].into_iter());
        assert_eq!(machine.capacity, CpuAndMemory { cpus: Millicpus(1500), memory: Bytes(1401 << 19) });
        assert_eq!((machine.allocatable, machine.allocated), (of("cpus:1.4;mem:600.5"), of("cpus:0.6;mem:228")));
    }
}
