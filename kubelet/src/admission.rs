//! Decides whether a new pod may run on this node: whether it is allowed, and whether it fits.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use mesolet_config::KubeletConfig;
use mesolet_pod::requests::{self, CPU, MEMORY};
use mesolet_pod::{PodExt, is_sidecar, selector, standard_node_labels, support};
use mesolet_podsource::Source;
use mesolet_runtime::Runtime;
use tokio::sync::watch;

use crate::pod_error::{PodError, Reason};
use crate::sync::WatchExt;
use crate::{MachineInfo, NodePolicy, api_pod, spec};

/// Each container costs memory in the kubelet and threads in the runtime, and none of its pod's limits covers those.
const MAX_CONTAINERS: usize = 100;

/// Rejects a pod while the node is short of memory, disk or process IDs.
pub(crate) type PressureCheck = Box<dyn Fn(&Pod) -> Result<(), PodError> + Send + Sync>;

pub(crate) struct Admitter {
    pub(crate) node_name: String,
    pub(crate) policy: NodePolicy,
    pub(crate) settings: watch::Receiver<Arc<KubeletConfig>>,
    pub(crate) machine: watch::Receiver<MachineInfo>,
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) check_pressure: PressureCheck,
}

/// The other pods on the node, against whose requests and host ports a new pod must fit.
#[derive(Default)]
pub(crate) struct OtherPods<'a> {
    pub(crate) running: Vec<&'a Pod>,
    pub(crate) stopping: Vec<&'a Pod>,
    /// Orphans are still being stopped. Their specs are unknown, so they may hold any resource.
    pub(crate) has_running_orphans: bool,
}

pub(crate) struct Admission {
    pub(crate) result: Result<(), PodError>,
    /// One message for each field of the pod that has no effect.
    pub(crate) ignored_fields: Vec<String>,
}

impl Admitter {
    /// `None` if the pod must wait for another to stop. An `adopted` pod was running before this kubelet started.
    pub(crate) fn decide(&self, pod: &Pod, source: Source, adopted: bool, others: &OtherPods<'_>) -> Option<Admission> {
        let from_api_server = source == Source::ApiServer;
        let review = if from_api_server { support::review_from_api_server(pod) } else { support::review(pod) };
        let decided = |result| Some(Admission { result, ignored_fields: Vec::new() });
        let reject = |reason, message: &str| decided(Err(PodError::new(reason, message)));
        // An earlier release may have started a pod without seeing a field that is now refused.
        let was_started = adopted && from_api_server;
        if !review.refusals.is_empty() && !was_started {
            let causes: Vec<_> = review.refusals.iter().map(ToString::to_string).collect();
            return reject(Reason::UnsupportedField, &causes.join("; "));
        }
        if adopted && !self.policy.readmit_adopted_pods {
            return decided(Ok(()));
        }
        let (settings, machine) = (self.settings.current(), self.machine.current());
        let is_scheduled = from_api_server || self.policy.scheduled_source == Some(source);
        let allowed = spec::admit(pod, source, is_scheduled, &settings.admission);
        if allowed.is_err() || adopted || from_api_server && api_pod::is_terminal(pod) {
            return decided(allowed);
        }
        if let Err(error) = spec::check_runtime_features(pod, &self.runtime.features()) {
            return decided(Err(error));
        }
        // Init containers that are not sidecars run one at a time, so they do not count.
        let count = pod.containers().len() + pod.init_containers().iter().filter(|init| is_sidecar(init)).count();
        if count > MAX_CONTAINERS {
            let cause = format!("the pod has {count} containers and sidecars, and at most {MAX_CONTAINERS} may run");
            return reject(Reason::TooManyContainers, &format!("{cause}; split it"));
        }
        let node_name = &self.node_name;
        if !is_scheduled && !selector::admits_node(pod.pod_spec(), node_name, &standard_node_labels(node_name)) {
            let cause = "Predicate NodeAffinity failed: node(s) didn't match Pod's node affinity/selector";
            return reject(Reason::NodeAffinity, cause);
        }
        let name = pod.full_name();
        if others.has_running_orphans || others.stopping.iter().any(|other| other.full_name() == name) {
            return None;
        }
        if check_fit(pod, &[&others.running[..], &others.stopping].concat(), &machine, &settings).is_err() {
            // If the pod will fit once the stopping pods are gone, the `?` returns `None`, and it waits.
            return decided(Err(check_fit(pod, &others.running, &machine, &settings).err()?));
        }
        let ignored_fields = review.warnings.iter().map(ToString::to_string).collect();
        Some(Admission { result: (self.check_pressure)(pod), ignored_fields })
    }
}

/// The messages are the upstream kubelet's.
fn check_fit(pod: &Pod, others: &[&Pod], machine: &MachineInfo, settings: &KubeletConfig) -> Result<(), PodError> {
    let check = |reason, resource: &str, requested: u64, used: u64, capacity: u64| {
        if requested == 0 || used.saturating_add(requested) <= capacity {
            return Ok(());
        }
        let amounts = format!("requested: {requested}, used: {used}, capacity: {capacity}");
        Err(PodError::new(reason, format!("Node didn't have enough resource: {resource}, {amounts}")))
    };
    check(Reason::OutOfpods, "pods", 1, others.len() as u64, pod_capacity(machine, settings))?;

    let cpus = |pod: &Pod| requests::pod_request(pod, CPU).millicpus().0;
    let memory = |pod: &Pod| requests::pod_request(pod, MEMORY).bytes().0;
    let used = |amount: &dyn Fn(&Pod) -> u64| others.iter().map(|pod| amount(pod)).fold(0, u64::saturating_add);
    check(Reason::OutOfcpu, CPU, cpus(pod), used(&cpus), machine.allocatable.cpus.0)?;
    check(Reason::OutOfmemory, MEMORY, memory(pod), used(&memory), machine.allocatable.memory.0)?;

    let taken: Vec<_> = others.iter().flat_map(|pod| requests::host_ports(pod)).collect();
    if let Some(port) = requests::host_ports(pod).iter().find(|port| taken.iter().any(|it| it.conflicts_with(port))) {
        let cause = "Predicate NodePorts failed: node(s) didn't have free ports for the requested pod ports";
        return Err(PodError::new(Reason::NodePorts, format!("{cause}: another pod has host port {}", port.port)));
    }
    Ok(())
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
    use crate::{Capacity, testing};

    fn pod(container: serde_json::Value) -> Pod {
        serde_json::from_value(json!({"spec": {"containers": [container]}})).unwrap()
    }

    fn rejection(pod: &Pod, others: &[&Pod], flags: &[(&str, &str)]) -> Option<Reason> {
        let capacity = Capacity { cpus: Millicpus(1500), memory: Bytes(1 << 30) };
        let machine = MachineInfo { capacity, allocatable: capacity, allocated: None };
        check_fit(pod, others, &machine, &testing::settings(flags)).err().map(|error| error.reason)
    }

    #[test]
    fn requests_must_fit_beside_the_others_exactly() {
        let requesting = |requests| pod(json!({"resources": {"requests": requests}}));
        let half = requesting(json!({"cpu": "750m", "memory": "512Mi"}));
        assert_eq!(rejection(&half, &[&half], &[]), None);
        assert_eq!(rejection(&requesting(json!({"cpu": "751m"})), &[&half], &[]), Some(Reason::OutOfcpu));
        assert_eq!(rejection(&requesting(json!({"memory": "513Mi"})), &[&half], &[]), Some(Reason::OutOfmemory));
    }

    #[test]
    fn the_lower_of_max_pods_and_pods_per_core_applies() {
        let idle = pod(json!({}));
        assert_eq!(rejection(&idle, &[&idle], &[("max-pods", "1"), ("pods-per-core", "9")]), Some(Reason::OutOfpods));
        assert_eq!(rejection(&idle, &[&idle], &[("pods-per-core", "1")]), None);
        assert_eq!(rejection(&idle, &[&idle, &idle], &[("pods-per-core", "1")]), Some(Reason::OutOfpods));
    }

    #[test]
    fn a_host_port_has_one_owner_for_each_protocol() {
        let on = |protocol| pod(json!({"ports": [{"containerPort": 80, "hostPort": 8080, "protocol": protocol}]}));
        assert_eq!(rejection(&on("TCP"), &[&on("TCP")], &[]), Some(Reason::NodePorts));
        assert_eq!(rejection(&on("UDP"), &[&on("TCP")], &[]), None);
    }
}
