//! What a pod asks of Mesos.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Pod;
use mesolet_pod::requests::{CPU, MEMORY, host_ports, pod_request};
use mesolet_pod::{Bytes, Mebibytes, Millicpus};

/// The resources of a pod that requests none. Mesos would otherwise put any number of them on an agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DefaultRequests {
    pub cpu: Millicpus,
    pub memory: Bytes,
}

impl Default for DefaultRequests {
    fn default() -> Self {
        Self { cpu: Millicpus(100), memory: Mebibytes(64).into() }
    }
}

/// A task's resources: its pod's effective requests, rounded up to Mesos's units, and its host ports.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TaskRequests {
    pub cpus: Millicpus,
    pub mem: Mebibytes,
    /// Mesos's ports have no protocol or address.
    pub ports: BTreeSet<u16>,
}

impl TaskRequests {
    pub fn of(pod: &Pod, defaults: DefaultRequests) -> Self {
        let (cpu, memory) = (pod_request(pod, CPU), pod_request(pod, MEMORY));
        Self {
            cpus: if cpu.is_zero() { defaults.cpu } else { cpu.millicpus() },
            mem: if memory.is_zero() { defaults.memory } else { memory.bytes() }.round_up(),
            ports: host_ports(pod).iter().map(|port| port.port).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn demand(container: serde_json::Value) -> TaskRequests {
        let pod = serde_json::from_value(json!({"metadata": {}, "spec": {"containers": [container]}})).unwrap();
        TaskRequests::of(&pod, DefaultRequests::default())
    }

    #[test]
    fn requests_round_up_and_a_port_counts_once_for_both_protocols() {
        let ports = json!([{"containerPort": 53, "hostPort": 5353, "protocol": "UDP"}, {"containerPort": 53, "hostPort": 5353}]);
        let found =
            demand(json!({"name": "a", "ports": ports, "resources": {"requests": {"cpu": "1.5", "memory": "1G"}}}));
        assert_eq!(found, TaskRequests { cpus: Millicpus(1500), mem: Mebibytes(954), ports: [5353].into() });
    }

    #[test]
    fn only_what_is_not_requested_gets_the_default() {
        let found = demand(json!({"name": "a", "resources": {"requests": {"cpu": "1m"}}}));
        assert_eq!((found.cpus, found.mem), (Millicpus(1), Mebibytes(64)));
    }
}
