//! A pod's effective requests, limits, QoS class and host ports, by Kubernetes's rules. Resources have their names in
//! the manifest.
//!
//! The pod is assumed to be defaulted and valid: a quantity that does not parse counts as absent.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;

use k8s_openapi::api::core::v1::{Container, Pod, ResourceRequirements};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity as ApiQuantity;
use serde::{Deserialize, Serialize};

use crate::{PodExt, Quantity, is_sidecar};

pub const CPU: &str = "cpu";
pub const MEMORY: &str = "memory";
pub const EPHEMERAL_STORAGE: &str = "ephemeral-storage";

pub(crate) type ResourceList = BTreeMap<String, ApiQuantity>;

pub fn container_request(container: &Container, resource: &str) -> Option<Quantity> {
    request_in(container.resources.as_ref(), resource)
}

pub fn container_limit(container: &Container, resource: &str) -> Option<Quantity> {
    limit_in(container.resources.as_ref(), resource)
}

/// The request in `spec.resources`.
pub fn pod_level_request(pod: &Pod, resource: &str) -> Option<Quantity> {
    request_in(pod.pod_spec().resources.as_ref(), resource)
}

/// The limit in `spec.resources`.
pub fn pod_level_limit(pod: &Pod, resource: &str) -> Option<Quantity> {
    limit_in(pod.pod_spec().resources.as_ref(), resource)
}

/// The effective request, overhead included. Zero if nothing asks for the resource.
pub fn pod_request(pod: &Pod, resource: &str) -> Quantity {
    let amount = pod_level_request(pod, resource);
    amount.unwrap_or_else(|| peak(pod, |container| container_request(container, resource))) + overhead(pod, resource)
}

/// The effective limit, overhead included. `None` if the pod as a whole has no bound: it has no limit of its own, and
/// some container has none.
pub fn pod_limit(pod: &Pod, resource: &str) -> Option<Quantity> {
    let bound = |limit: Option<Quantity>| limit.filter(|limit| !limit.is_zero());
    let amount = bound(pod_level_limit(pod, resource)).or_else(|| {
        let limit = |container: &Container| bound(container_limit(container, resource));
        pod.all_containers().all(|container| limit(container).is_some()).then(|| peak(pod, limit))
    });
    amount.map(|limit| limit + overhead(pod, resource))
}

/// The effective limit if containers without a limit count as zero, which is how ephemeral-storage eviction computes
/// it.
pub fn declared_limit(pod: &Pod, resource: &str) -> Option<Quantity> {
    let amount = pod_level_limit(pod, resource);
    let amount = amount.unwrap_or_else(|| peak(pod, |container| container_limit(container, resource)));
    (!amount.is_zero()).then(|| amount + overhead(pod, resource))
}

/// The most that the containers need at any one time.
pub(crate) fn peak(pod: &Pod, amount: impl Fn(&Container) -> Option<Quantity>) -> Quantity {
    let init = pod.init_containers().iter().map(|each| (amount(each).unwrap_or_default(), is_sidecar(each)));
    peak_of(init, pod.containers().iter().filter_map(&amount).sum())
}

/// An init container runs beside the sidecars declared before it, and the regular ones beside them all.
pub(crate) fn peak_of(init: impl Iterator<Item = (Quantity, bool)>, regular: Quantity) -> Quantity {
    let (mut sidecars, mut starting) = (Quantity::default(), Quantity::default());
    for (amount, is_sidecar) in init {
        starting = starting.max(sidecars + amount);
        if is_sidecar {
            sidecars = sidecars + amount;
        }
    }
    starting.max(regular + sidecars)
}

/// What the pod's RuntimeClass adds to its containers' needs.
pub fn overhead(pod: &Pod, resource: &str) -> Quantity {
    amount_in(pod.pod_spec().overhead.as_ref(), resource).unwrap_or_default()
}

fn request_in(resources: Option<&ResourceRequirements>, resource: &str) -> Option<Quantity> {
    amount_in(resources?.requests.as_ref(), resource)
}

fn limit_in(resources: Option<&ResourceRequirements>, resource: &str) -> Option<Quantity> {
    amount_in(resources?.limits.as_ref(), resource)
}

fn amount_in(list: Option<&ResourceList>, resource: &str) -> Option<Quantity> {
    list?.get(resource)?.try_into().ok()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Protocol {
    Tcp,
    Udp,
    Sctp,
}

impl Protocol {
    /// From a `protocol` field of the Kubernetes API, where the default is TCP.
    pub fn from_api(name: Option<&str>) -> Self {
        match name {
            Some("UDP") => Self::Udp,
            Some("SCTP") => Self::Sctp,
            _ => Self::Tcp,
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
            Self::Sctp => "SCTP",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HostPort {
    pub port: u16,
    pub protocol: Protocol,
    /// `None` stands for every address of the host.
    pub host_ip: Option<IpAddr>,
    pub container_port: u16,
}

impl HostPort {
    pub fn conflicts_with(&self, other: &Self) -> bool {
        let same_address = self.host_ip.zip(other.host_ip).is_none_or(|(a, b)| a == b);
        self.port == other.port && self.protocol == other.protocol && same_address
    }
}

/// The host ports of the regular containers and the sidecars, in order of port. On the host's network every declared
/// port is one.
pub fn host_ports(pod: &Pod) -> Vec<HostPort> {
    let long_running = pod.init_containers().iter().filter(|container| is_sidecar(container)).chain(pod.containers());
    let ports = long_running.flat_map(|container| container.ports.iter().flatten()).filter_map(|port| {
        let implied = pod.uses_host_network().then_some(port.container_port);
        let host_ip = port.host_ip.as_deref().and_then(|text| text.parse::<IpAddr>().ok());
        Some(HostPort {
            port: port.host_port.filter(|port| *port != 0).or(implied)?.try_into().ok()?,
            protocol: Protocol::from_api(port.protocol.as_deref()),
            host_ip: host_ip.filter(|address| *address != IpAddr::from([0; 4])),
            container_port: port.container_port.try_into().ok()?,
        })
    });
    ports.collect::<BTreeSet<_>>().into_iter().collect()
}

/// Ordered from the first to be evicted to the last. Prints as `status.qosClass` does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum QosClass {
    BestEffort,
    Burstable,
    Guaranteed,
}

impl QosClass {
    /// If the pod has pod-level resources, only they count.
    pub fn of(pod: &Pod) -> Self {
        let pod_level = pod.pod_spec().resources.as_ref();
        let is_set = |name| request_in(pod_level, name).or(limit_in(pod_level, name)).is_some();
        let of_containers = || pod.all_containers().map(|container| container.resources.as_ref()).collect();
        let deciding = if is_set(CPU) || is_set(MEMORY) { vec![pod_level] } else { of_containers() };
        let pair = |it, name| (request_in(it, name).unwrap_or_default(), limit_in(it, name).unwrap_or_default());
        let amounts = Vec::from_iter(deciding.into_iter().flat_map(|it| [pair(it, CPU), pair(it, MEMORY)]));
        if amounts.iter().all(|(request, limit)| request.is_zero() && limit.is_zero()) {
            Self::BestEffort
        } else if amounts.iter().all(|(request, limit)| request == limit && !limit.is_zero()) {
            Self::Guaranteed
        } else {
            Self::Burstable
        }
    }
}

impl fmt::Display for QosClass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {

    use serde_json::{Value, json};

    use super::*;

    fn pod(spec: Value) -> Pod {
        serde_json::from_value(json!({"spec": spec})).unwrap()
    }

    fn requesting(cpu: &str, restart: Option<&str>) -> Value {
        json!({"restartPolicy": restart, "resources": {"requests": {"cpu": cpu}, "limits": {"cpu": cpu}}})
    }

    #[test]
    fn an_init_container_runs_beside_earlier_sidecars_only() {
        let init = [requesting("100m", Some("Always")), requesting("1", None), requesting("50m", Some("Always"))];
        let with_main = |cpu| pod(json!({"initContainers": init, "containers": [requesting(cpu, None)]}));
        assert_eq!(pod_request(&with_main("200m"), CPU).milli(), 1100);
        assert_eq!(pod_request(&with_main("2"), CPU).milli(), 2150);
    }

    #[test]
    fn pod_level_resources_replace_the_sum_and_overhead_is_added() {
        let resources = json!({"requests": {"cpu": "2"}, "limits": {"cpu": "3"}});
        let pod =
            pod(json!({"resources": resources, "overhead": {"cpu": "5m"}, "containers": [requesting("1", None), {}]}));
        assert_eq!(pod_request(&pod, CPU).milli(), 2005);
        assert_eq!(pod_limit(&pod, CPU).map(Quantity::milli), Some(3005));
    }

    #[test]
    fn one_container_without_a_limit_leaves_the_pod_unbounded() {
        let pod = pod(json!({"initContainers": [{}], "containers": [requesting("1", None)]}));
        assert_eq!(pod_limit(&pod, CPU), None);
        assert_eq!(declared_limit(&pod, CPU).map(Quantity::milli), Some(1000));
    }

    #[test]
    fn host_ports_conflict_on_port_protocol_and_address() {
        let ports = host_ports(&pod(json!({
            "initContainers": [{"ports": [{"containerPort": 1, "hostPort": 1}]}],
            "containers": [{"ports": [
                {"containerPort": 2},
                {"containerPort": 3, "hostPort": 53, "hostIP": "0.0.0.0"},
                {"containerPort": 4, "hostPort": 53, "hostIP": "10.0.0.1"},
                {"containerPort": 5, "hostPort": 53, "hostIP": "10.0.0.2"},
                {"containerPort": 6, "hostPort": 53, "protocol": "UDP"},
            ]}],
        })));
        let [any, first, second, udp] = &ports[..] else { panic!("{ports:?}") };
        assert!(any.conflicts_with(first) && !first.conflicts_with(second) && !any.conflicts_with(udp));
    }

    #[test]
    fn the_class_follows_cpu_and_memory_of_every_container() {
        let both = json!({"cpu": "1", "memory": "1Gi"});
        let exact = json!({"requests": both, "limits": both});
        let disk = json!({"requests": {"cpu": "0", "ephemeral-storage": "1Gi"}});
        for (spec, class) in [
            (json!({"containers": [{"resources": disk}]}), QosClass::BestEffort),
            (json!({"containers": [{"resources": exact}]}), QosClass::Guaranteed),
            (json!({"containers": [{"resources": exact}], "initContainers": [{}]}), QosClass::Burstable),
            (json!({"containers": [{}], "resources": exact}), QosClass::Guaranteed),
        ] {
            assert_eq!(QosClass::of(&serde_json::from_value(json!({"spec": spec})).unwrap()), class, "{spec}");
        }
    }
}
