//! Whether a new pod fits beside those that the node has.

use k8s_openapi::api::core::v1::Pod;
use mesolet_config::KubeletConfig;
use mesolet_pod::requests::{self, CPU, MEMORY};
use mesolet_pod::{PodExt, is_sidecar, selector, standard_node_labels};

use crate::MachineInfo;
use crate::host::Refusal;

/// Each container costs memory in the executor and threads in the runtime, which no limit of its pod's covers.
const MOST_CONTAINERS: usize = 100;

/// Other init containers run one at a time, and do not count.
pub(crate) fn is_small_enough(pod: &Pod) -> Result<(), Refusal> {
    let count = pod.containers().len() + pod.init_containers().iter().filter(|init| is_sidecar(init)).count();
    let cause = format!("the pod has {count} containers and sidecars, and at most {MOST_CONTAINERS} may run; split it");
    if count <= MOST_CONTAINERS { Ok(()) } else { Err(Refusal::new("TooManyContainers", cause)) }
}

/// For a static pod, which no scheduler has matched against the node's labels.
pub(crate) fn selects(pod: &Pod, node_name: &str) -> Result<(), Refusal> {
    let cause = "Predicate NodeAffinity failed: node(s) didn't match Pod's node affinity/selector";
    let matches = selector::admits_node(pod.pod_spec(), node_name, &standard_node_labels(node_name));
    if matches { Ok(()) } else { Err(Refusal::new("NodeAffinity", cause)) }
}

/// Words its refusals as the upstream kubelet does.
pub(crate) fn fits(pod: &Pod, others: &[&Pod], machine: &MachineInfo, settings: &KubeletConfig) -> Result<(), Refusal> {
    let short = |reason, resource: &str, requested: u64, used: u64, capacity: u64| {
        if requested == 0 || used.saturating_add(requested) <= capacity {
            return Ok(());
        }
        let figures = format!("requested: {requested}, used: {used}, capacity: {capacity}");
        Err(Refusal::new(reason, format!("Node didn't have enough resource: {resource}, {figures}")))
    };
    short("OutOfpods", "pods", 1, others.len() as u64, pod_capacity(machine, settings))?;

    let cpus = |pod: &Pod| requests::pod_request(pod, CPU).millicpus().0;
    let memory = |pod: &Pod| requests::pod_request(pod, MEMORY).bytes().0;
    let used = |amount: &dyn Fn(&Pod) -> u64| others.iter().map(|pod| amount(pod)).fold(0, u64::saturating_add);
    short("OutOfcpu", CPU, cpus(pod), used(&cpus), machine.allocatable.cpus.0)?;
    short("OutOfmemory", MEMORY, memory(pod), used(&memory), machine.allocatable.memory.0)?;

    let taken: Vec<_> = others.iter().flat_map(|pod| requests::host_ports(pod)).collect();
    match requests::host_ports(pod).iter().find(|port| taken.iter().any(|taken| taken.conflicts_with(port))) {
        None => Ok(()),
        Some(port) => {
            let cause = "Predicate NodePorts failed: node(s) didn't have free ports for the requested pod ports";
            Err(Refusal::new("NodePorts", format!("{cause}: another pod has host port {}", port.port)))
        }
    }
}

pub(crate) fn pod_capacity(machine: &MachineInfo, settings: &KubeletConfig) -> u64 {
    match settings.pods_per_core {
        0 => settings.max_pods,
        per_core => settings.max_pods.min(per_core.saturating_mul(machine.capacity.cpus.0.div_ceil(1000))),
    }
}

#[cfg(test)]
mod tests {
    use mesolet_pod::{Bytes, Millicpus};
    use serde_json::json;

    use super::*;
    use crate::Capacity;

    fn pod(container: serde_json::Value) -> Pod {
        serde_json::from_value(json!({"spec": {"containers": [container]}})).unwrap()
    }

    fn verdict(pod: &Pod, others: &[&Pod], flags: &[(&str, &str)]) -> Option<&'static str> {
        let capacity = Capacity { cpus: Millicpus(1500), memory: Bytes(1 << 30) };
        let machine = MachineInfo { capacity, allocatable: capacity, allocated: None };
        fits(pod, others, &machine, &mesolet_config::Settings::with_flags(flags)).err().map(|refusal| refusal.reason)
    }

    #[test]
    fn requests_must_fit_beside_the_others_exactly() {
        let half = pod(json!({"resources": {"requests": {"cpu": "750m", "memory": "512Mi"}}}));
        assert_eq!(verdict(&half, &[&half], &[]), None);
        assert_eq!(verdict(&pod(json!({"resources": {"requests": {"cpu": "751m"}}})), &[&half], &[]), Some("OutOfcpu"));
        let large = pod(json!({"resources": {"requests": {"memory": "513Mi"}}}));
        assert_eq!(verdict(&large, &[&half], &[]), Some("OutOfmemory"));
    }

    #[test]
    fn the_lower_of_the_two_pod_limits_holds() {
        let idle = pod(json!({}));
        assert_eq!(verdict(&idle, &[&idle], &[("max-pods", "1"), ("pods-per-core", "9")]), Some("OutOfpods"));
        assert_eq!(verdict(&idle, &[&idle], &[("pods-per-core", "1")]), None);
        assert_eq!(verdict(&idle, &[&idle, &idle], &[("pods-per-core", "1")]), Some("OutOfpods"));
    }

    #[test]
    fn a_host_port_has_one_owner_for_each_protocol() {
        let on = |protocol| pod(json!({"ports": [{"containerPort": 80, "hostPort": 8080, "protocol": protocol}]}));
        assert_eq!(verdict(&on("TCP"), &[&on("TCP")], &[]), Some("NodePorts"));
        assert_eq!(verdict(&on("UDP"), &[&on("TCP")], &[]), None);
    }
}
