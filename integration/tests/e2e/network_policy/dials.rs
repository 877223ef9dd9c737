//! Pods and Services on two agents, every way of dialling them, and what the model expects of each.

use std::net::SocketAddrV4;
use std::sync::Arc;

use mesolet_integration::{Api, Cluster, NetworkNamespace, pod};
use serde_json::{Value, json};

use super::generate::{HOST_PORTS, NAMESPACES, PORTS};
use super::model::{Connection, End, Model, Protocol};
use super::sockets::Endpoint;
use super::{AGENTS, create, create_namespace, parse_address, wait_until_ready};

/// A port's number and protocol, if the pod has a port of that name.
type Named = Option<(u16, &'static str)>;

/// Each pod's namespace, its agent, and its ports named `web` and `dns`. Red has two pods on each agent.
const PODS: [(usize, usize, Named, Named); 8] = [
    (0, 0, Some((80, "TCP")), Some((81, "UDP"))),
    (0, 1, Some((81, "TCP")), Some((90, "UDP"))),
    (0, 0, Some((90, "TCP")), None),
    (0, 1, None, Some((80, "UDP"))),
    (1, 0, Some((81, "UDP")), Some((81, "TCP"))),
    (1, 1, Some((80, "TCP")), Some((80, "UDP"))),
    (2, 0, None, None),
    (2, 1, Some((90, "TCP")), Some((81, "UDP"))),
];
/// A Service's port is its target port plus this.
const SERVICE_OFFSET: u16 = 1000;
/// The Service of pod number N has this NodePort plus N.
const NODE_PORTS: u16 = 30100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Route {
    Direct,
    ClusterIp,
    HostPort,
    NodePort,
}

/// A pod, a node, or the host that stands for the world outside.
pub(super) struct Party {
    pub(super) name: String,
    /// As last written. The first node has that of a `hostNetwork` pod, which has labels like any other.
    pub(super) object: Option<Value>,
    /// Its index in [`AGENTS`].
    pub(super) agent: Option<usize>,
    pub(super) endpoint: Arc<Endpoint>,
}

impl Party {
    pub(super) fn end(&self) -> End<'_> {
        let pod = self.object.as_ref().filter(|pod| pod["spec"]["hostNetwork"] != true);
        End { address: self.endpoint.address, pod }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Dial {
    /// Indexes among the parties.
    pub(super) client: usize,
    pub(super) server: usize,
    pub(super) route: Route,
    pub(super) protocol: Protocol,
    pub(super) target: SocketAddrV4,
    /// The port on which it arrives.
    pub(super) port: u16,
}

impl Dial {
    /// Where the API leaves translation open, this follows `docs/reference/network-policy.md`.
    pub(super) fn is_allowed(&self, model: &Model, parties: &[Party]) -> bool {
        let (client, server) = (&parties[self.client], &parties[self.server]);
        let real = Connection { client: client.end(), server: server.end(), protocol: self.protocol, port: self.port };
        if matches!(self.route, Route::Direct | Route::ClusterIp) {
            return model.allows(real);
        }
        let node = parties.iter().find(|party| party.endpoint.address == *self.target.ip()).unwrap();
        // The client's own node cannot know what another node will make of that address and port.
        let as_dialled = Connection { server: node.end(), port: self.target.port(), ..real };
        // A NodePort's node gives its own address to a client from elsewhere that it forwards to another node.
        let is_masqueraded = client.agent != node.agent && server.agent != node.agent;
        let masqueraded = Connection { client: node.end(), ..real };
        model.allows_egress(if client.agent == node.agent { real } else { as_dialled })
            && model.allows_ingress(real)
            && (!is_masqueraded || model.allows_ingress(masqueraded))
    }
}

/// Starts the pods and their Services. The pods come first among the parties.
pub(super) fn start(cluster: &Cluster, api: &Api) -> (Vec<Party>, Vec<Dial>) {
    NAMESPACES.into_iter().for_each(|name| create_namespace(api, name));
    let pods = Vec::from_iter((0..PODS.len()).map(|number| create(api, "pods", &manifest(number))));
    let services = Vec::from_iter((0..PODS.len()).map(|number| create(api, "services", &service(number))));
    let ports = [json!({"name": "web", "containerPort": PORTS[0]})];
    let mut on_host =
        pod("host", json!({"nodeName": AGENTS[0], "hostNetwork": true, "containers": [{"ports": ports}]}));
    on_host["metadata"]["namespace"] = NAMESPACES[0].into();
    let on_host = create(api, "pods", &on_host);

    let mut parties = Vec::from_iter(pods.iter().zip(PODS).map(|(pod, (_, agent, ..))| {
        let pod = wait_until_ready(api, pod);
        let endpoint = Endpoint::new(NetworkNamespace::of_pod(&pod), parse_address(&pod["status"]["podIP"]), &PORTS);
        let name = pod["metadata"]["name"].as_str().unwrap().to_owned();
        Party { name, object: Some(pod), agent: Some(agent), endpoint: endpoint.into() }
    }));
    let on_host = Some(wait_until_ready(api, &on_host));
    for (name, agent, object) in [(AGENTS[0], Some(0), on_host), (AGENTS[1], Some(1), None), ("control", None, None)] {
        let host = cluster.host(name);
        let endpoint = Endpoint::new(host.network(), host.address.parse().unwrap(), &PORTS);
        parties.push(Party { name: name.to_owned(), object, agent, endpoint: endpoint.into() });
    }
    let dials = dials(&parties, &services);
    (parties, dials)
}

fn manifest(number: usize) -> Value {
    let (namespace, agent, web, dns) = PODS[number];
    let named = |name, port: Named| {
        port.map(|(port, protocol)| json!({"name": name, "containerPort": port, "protocol": protocol}))
    };
    let on_host = Protocol::BOTH.map(|protocol| {
        json!({"containerPort": forwarded_port(number), "hostPort": HOST_PORTS + number as u16, "protocol": protocol.name()})
    });
    let ports = Vec::from_iter([named("web", web), named("dns", dns)].into_iter().flatten().chain(on_host));
    let mut spec = json!({"nodeName": AGENTS[agent], "containers": [{"ports": ports}]});
    // A name may also be in a later container, or in a sidecar.
    let ports = [named("metrics", Some((PORTS[number % 2 + 1], "TCP")))];
    match number {
        0 => spec["containers"].as_array_mut().unwrap().push(json!({"name": "second", "ports": ports})),
        5 => spec["initContainers"] = json!([{"name": "sidecar", "restartPolicy": "Always", "ports": ports}]),
        _ => {}
    }
    let name = format!("pod-{number}");
    let mut pod = pod(&name, spec);
    pod["metadata"] = json!({"name": name, "namespace": NAMESPACES[namespace], "labels": {"name": name}});
    pod
}

/// The port behind the pod's host port and NodePort.
fn forwarded_port(number: usize) -> u16 {
    PORTS[number % PORTS.len()]
}

/// Whether the pod's Service has `externalTrafficPolicy: Local`.
fn is_local(number: usize) -> bool {
    number % 4 >= 2
}

fn service(number: usize) -> Value {
    let port = |(port, protocol): (u16, Protocol)| {
        json!({
            "name": format!("{}-{port}", protocol.name().to_lowercase()),
            "protocol": protocol.name(),
            "port": port + SERVICE_OFFSET,
            "targetPort": port,
            // Left to the API server, the others might take one that a later Service asks for.
            "nodePort": NODE_PORTS + number as u16 + if port == forwarded_port(number) { 0 } else { (port - 79) * 10 },
        })
    };
    let name = format!("pod-{number}");
    json!({"metadata": {"name": name, "namespace": NAMESPACES[PODS[number].0]}, "spec": {
        "type": "NodePort",
        "externalTrafficPolicy": if is_local(number) { "Local" } else { "Cluster" },
        "selector": {"name": name},
        "ports": Vec::from_iter(PORTS.into_iter().flat_map(|port| Protocol::BOTH.map(|it| (port, it))).map(port)),
    }})
}

/// In order of their clients.
fn dials(parties: &[Party], services: &[Value]) -> Vec<Dial> {
    let nodes = [0, 1].map(|agent| parties[PODS.len() + agent].endpoint.address);
    let mut dials = Vec::new();
    for (client, from) in parties.iter().enumerate() {
        let from_pod = client < PODS.len();
        for (server, to) in parties.iter().enumerate().filter(|(server, _)| from_pod || *server < PODS.len()) {
            let mut add = |route, address, dialled, port| {
                let target = SocketAddrV4::new(address, dialled);
                dials.extend(Protocol::BOTH.map(|protocol| Dial { client, server, route, protocol, target, port }));
            };
            PORTS.into_iter().for_each(|port| add(Route::Direct, to.endpoint.address, port, port));
            let (Some(service), Some(agent)) = (services.get(server), to.agent) else { continue };
            if from.agent.is_some() {
                let address = parse_address(&service["spec"]["clusterIP"]);
                PORTS.into_iter().for_each(|port| add(Route::ClusterIp, address, port + SERVICE_OFFSET, port));
            }
            let (offset, port) = (server as u16, forwarded_port(server));
            add(Route::HostPort, nodes[agent], HOST_PORTS + offset, port);
            if from_pod || from.agent.is_none() {
                add(Route::NodePort, nodes[agent], NODE_PORTS + offset, port);
                if !is_local(server) && client != server {
                    add(Route::NodePort, nodes[1 - agent], NODE_PORTS + offset, port);
                }
            }
        }
    }
    dials
}
