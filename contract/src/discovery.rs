//! What the Mesos UI and Mesos-DNS learn of a task's pod. Mesos serves it to all, so it holds no annotation or
//! environment.

use k8s_openapi::api::core::v1::{ContainerPort, Pod};
use mesolet_pod::PodExt;
use mesolet_proto::v1::discovery_info::Visibility;
use mesolet_proto::v1::{DiscoveryInfo, Port, Ports, TaskInfo};

use crate::OfferedPorts;

/// The first of these that a pod has is the name that its replicas share.
const NAME_LABELS: [&str; 3] = ["app.kubernetes.io/name", "app", "k8s-app"];

/// Gives a task, which has its resources, its pod's labels and `DiscoveryInfo`.
pub fn with_discovery_info(task: TaskInfo, pod: &Pod) -> TaskInfo {
    let (name, mut labels) = (pod.full_name(), pod.metadata.labels.clone().unwrap_or_default());
    let offered = OfferedPorts::of(pod, &task.resources).unwrap_or_default();
    let describe = |port: &ContainerPort| {
        let from_offer = port.name.as_ref().and_then(|name| offered.0.get(name)).map(|number| i32::from(*number));
        let on_host = from_offer.or(port.host_port).filter(|number| *number > 0);
        let scope = if on_host.is_some() { "host" } else { "container" };
        Port {
            number: on_host.unwrap_or(port.container_port).unsigned_abs(),
            name: port.name.clone(),
            protocol: Some(port.protocol.as_deref().unwrap_or("TCP").to_lowercase()),
            // Marathon's label, by which load balancers choose between the agent's address and the pod's.
            labels: Some([("network-scope", scope)].into_iter().collect()),
            ..Port::default()
        }
    };
    let ports = Vec::from_iter(pod.containers().iter().flat_map(|it| it.ports.iter().flatten()).map(describe));
    let service =
        NAME_LABELS.iter().find_map(|key| labels.get(*key).filter(|value| !value.is_empty())).unwrap_or(&name.name);
    let discovery = DiscoveryInfo {
        visibility: Visibility::Cluster.into(),
        name: Some(format!("{service}.{}", name.namespace)),
        environment: Some(name.namespace.clone()),
        version: labels.get("app.kubernetes.io/version").cloned(),
        ports: (!ports.is_empty()).then_some(Ports { ports }),
        ..DiscoveryInfo::default()
    };
    let identity =
        [("name", name.name), ("namespace", name.namespace), ("uid", pod.metadata.uid.clone().unwrap_or_default())];
    labels.extend(identity.map(|(key, value)| (format!("io.kubernetes.pod.{key}"), value)));
    TaskInfo { labels: Some(labels.into_iter().collect()), discovery: Some(discovery), ..task }
}

#[cfg(test)]
mod tests {
    use mesolet_proto::resources::parse_resources;
    use serde_json::json;

    use super::*;
    use crate::annotations::OFFER_PORTS;

    #[test]
    fn replicas_share_a_name_and_each_port_is_given_where_it_is_reached() {
        let labels = json!({"app": "web", "io.kubernetes.pod.name": "forged"});
        let metadata =
            json!({"name": "web-x1", "namespace": "shop", "labels": labels, "annotations": {OFFER_PORTS: "http"}});
        let ports = json!([{"name": "http", "containerPort": 80}, {"containerPort": 53, "protocol": "UDP"}]);
        let pod = serde_json::from_value(
            json!({"metadata": metadata, "spec": {"containers": [{"name": "c", "ports": ports}]}}),
        );
        let task = TaskInfo { resources: parse_resources("ports:[31007-31007]").unwrap(), ..TaskInfo::default() };
        let TaskInfo { labels: Some(labels), discovery: Some(found), .. } = with_discovery_info(task, &pod.unwrap())
        else {
            panic!("bare")
        };
        assert_eq!(
            ["app", "io.kubernetes.pod.name", OFFER_PORTS].map(|key| labels.get(key)),
            [Some("web"), Some("web-x1"), None]
        );
        assert_eq!(found.name(), "web.shop");
        let ports = found.ports.unwrap().ports;
        let ports = ports
            .iter()
            .map(|port| (port.number, port.protocol(), port.labels.as_ref().unwrap().get("network-scope").unwrap()));
        assert_eq!(ports.collect::<Vec<_>>(), [(31007, "tcp", "host"), (53, "udp", "container")]);
    }
}
