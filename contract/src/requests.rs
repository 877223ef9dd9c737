//! The Mesos resources that a pod needs, and the host ports whose numbers are assigned from the offer.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{ContainerPort, EnvVar, Pod};
use mesolet_pod::requests::{CPU, MEMORY, host_ports, pod_request};
use mesolet_pod::{Bytes, Mebibytes, Millicpus, PodBundle, PodExt};
use mesolet_proto::resources::{PORTS, Resources};
use mesolet_proto::v1::Resource;
use serde::{Deserialize, Serialize};

use crate::annotations::OFFER_PORTS;

/// The resources of a pod that requests none. Mesos would otherwise put any number of them on an agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DefaultRequests {
    pub cpu: Millicpus,
    pub memory: Bytes,
}

impl Default for DefaultRequests {
    fn default() -> Self {
        Self { cpu: Millicpus(10), memory: Mebibytes(64).into() }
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

/// Host ports whose numbers are taken from the offer, by the name of the container port.
///
/// The assignment follows from the task's resources, so it is not sent: the ports that the pod does not ask for by
/// number go, lowest first, to the names in the annotation's order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct OfferedPorts(pub BTreeMap<String, u16>);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the annotation {OFFER_PORTS} names {name:?}, {cause}")]
pub struct BadOfferPort {
    name: String,
    cause: &'static str,
}

impl OfferedPorts {
    /// The names of the ports that the pod wants from the offer.
    pub fn wanted(pod: &Pod) -> Result<Vec<&str>, BadOfferPort> {
        let list = pod.metadata.annotations.as_ref().and_then(|all| all.get(OFFER_PORTS));
        let mut names = Vec::new();
        for name in list.iter().flat_map(|list| list.split(',')).map(str::trim).filter(|name| !name.is_empty()) {
            let ports = pod.containers().iter().flat_map(|container| container.ports.iter().flatten());
            let named: Vec<&ContainerPort> = ports.filter(|port| port.name.as_deref() == Some(name)).collect();
            let cause = match named[..] {
                _ if names.contains(&name) => "more than once",
                [] => "but no container has a port of that name",
                // Kubernetes sets hostPort to containerPort in such a pod, so a port from the offer would be unused.
                _ if pod.uses_host_network() => "but with hostNetwork a port's number is fixed; drop one of the two",
                [port] if port.host_port.is_some_and(|port| port != 0) => "which has a hostPort; drop one of the two",
                [_] => {
                    names.push(name);
                    continue;
                }
                _ => "which is the name of ports in several containers; rename all but one",
            };
            return Err(BadOfferPort { name: name.to_owned(), cause });
        }
        Ok(names)
    }

    /// The ports assigned to the pod, in a task with these resources.
    pub fn of(pod: &Pod, resources: &[Resource]) -> Result<Self, BadOfferPort> {
        let (held, fixed) = (Resources::from(resources).ranges(PORTS), host_ports(pod));
        let numbers = held.numbers().map_while(|number| u16::try_from(number).ok());
        let mut spare = numbers.filter(|number| fixed.iter().all(|port| port.port != *number));
        let assign = |name: &str| match spare.next() {
            Some(number) => Ok((name.to_owned(), number)),
            None => Err(BadOfferPort { name: name.to_owned(), cause: "but the task has no port for it" }),
        };
        Self::wanted(pod)?.into_iter().map(assign).collect::<Result<_, _>>().map(Self)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The pod as it runs: each port has its `hostPort`, and every container has that in `MESOS_PORT_NAME`.
    pub fn apply(&self, bundle: &PodBundle) -> PodBundle {
        if self.is_empty() {
            return bundle.clone();
        }
        let mut pod = Pod::clone(bundle.pod());
        let spec = pod.spec.get_or_insert_default();
        for port in spec.containers.iter_mut().flat_map(|container| container.ports.iter_mut().flatten()) {
            let number = port.name.as_ref().and_then(|name| self.0.get(name));
            port.host_port = number.map(|number| i32::from(*number)).or(port.host_port);
        }
        let variable = |(name, number): (&String, &u16)| EnvVar {
            name: format!("MESOS_PORT_{}", name.to_uppercase().replace('-', "_")),
            value: Some(number.to_string()),
            ..EnvVar::default()
        };
        for container in spec.init_containers.iter_mut().flatten().chain(&mut spec.containers) {
            // First, so that the pod's own variables can refer to them.
            container.env.get_or_insert_default().splice(..0, self.0.iter().map(variable));
        }
        PodBundle::new(bundle.uid().clone(), pod, (**bundle.referenced_objects()).clone())
    }
}

#[cfg(test)]
mod tests {
    use mesolet_pod::PodUid;
    use mesolet_proto::resources::parse_resources;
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

    fn pod(wanted: &str) -> Pod {
        let port = |name, host| json!({"name": name, "containerPort": 80, "hostPort": host});
        let ports = [port("web-ui", None), port("fixed", Some(31001)), port("admin", None)];
        let metadata = json!({"annotations": {OFFER_PORTS: wanted}});
        serde_json::from_value(
            json!({"metadata": metadata, "spec": {"containers": [{"name": "main", "ports": ports}]}}),
        )
        .unwrap()
    }

    #[test]
    fn spare_ports_go_to_the_names_in_order_and_into_the_environment() {
        let pod = pod("web-ui, admin");
        let ports = OfferedPorts::of(&pod, &parse_resources("ports:[31000-31002]").unwrap()).unwrap();
        let running = ports.apply(&PodBundle::new(PodUid::new("u").unwrap(), pod, <_>::default()));
        assert_eq!(host_ports(running.pod()).iter().map(|port| port.port).collect::<Vec<_>>(), [31000, 31001, 31002]);
        let env =
            json!([{"name": "MESOS_PORT_ADMIN", "value": "31002"}, {"name": "MESOS_PORT_WEB_UI", "value": "31000"}]);
        assert_eq!(json!(running.pod().containers()[0].env), env);
    }

    #[test]
    fn a_name_that_cannot_be_served_is_refused_with_the_cause() {
        for (wanted, cause) in [
            ("other", "no container has"),
            ("fixed", "has a hostPort"),
            ("admin,admin", "more than once"),
            ("admin", "no port for it"),
        ] {
            let refusal = OfferedPorts::of(&pod(wanted), &[]).unwrap_err().to_string();
            assert!(refusal.contains(cause), "{refusal}");
        }
    }
}
