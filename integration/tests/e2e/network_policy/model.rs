//! The NetworkPolicy v1 API, from its reference documentation alone. It shares no code with mesolet, and reads
//! policies as they were written, before the API server adds defaults.

use std::net::Ipv4Addr;

use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Protocol {
    Tcp,
    Udp,
}

impl Protocol {
    pub(super) const BOTH: [Self; 2] = [Self::Tcp, Self::Udp];

    pub(super) fn name(self) -> &'static str {
        if self == Self::Tcp { "TCP" } else { "UDP" }
    }
}

/// One end of a connection.
#[derive(Clone, Copy)]
pub(super) struct End<'a> {
    pub(super) address: Ipv4Addr,
    /// The Pod object, unless this is a node, a `hostNetwork` pod, or outside the cluster.
    pub(super) pod: Option<&'a Value>,
}

/// A connection, with its destination as it is after any translation.
#[derive(Clone, Copy)]
pub(super) struct Connection<'a> {
    pub(super) client: End<'a>,
    pub(super) server: End<'a>,
    pub(super) protocol: Protocol,
    pub(super) port: u16,
}

#[derive(Default)]
pub(super) struct Model {
    pub(super) namespaces: Vec<Value>,
    pub(super) policies: Vec<Value>,
}

impl Model {
    pub(super) fn allows(&self, connection: Connection) -> bool {
        self.allows_egress(connection) && self.allows_ingress(connection)
    }

    pub(super) fn allows_egress(&self, connection: Connection) -> bool {
        let Connection { client, server, .. } = connection;
        client.address == server.address || self.judge(connection, client, server, ["Egress", "egress", "to"])
    }

    pub(super) fn allows_ingress(&self, connection: Connection) -> bool {
        let Connection { client, server, .. } = connection;
        let own_node = server.pod.is_some_and(|pod| pod["status"]["hostIP"] == client.address.to_string());
        own_node
            || client.address == server.address
            || self.judge(connection, server, client, ["Ingress", "ingress", "from"])
    }

    pub(super) fn selecting<'a>(&'a self, pod: &'a Value) -> impl Iterator<Item = &'a Value> {
        self.policies.iter().filter(|it| namespace(it) == namespace(pod) && selects(&it["spec"]["podSelector"], pod))
    }

    /// A pod is open in a direction until a policy of that type selects it. Then any rule of any such policy opens it.
    fn judge(&self, connection: Connection, subject: End, other: End, [kind, rules, peers]: [&str; 3]) -> bool {
        let Some(pod) = subject.pod else { return true };
        let isolating = Vec::from_iter(self.selecting(pod).filter(|policy| has_type(&policy["spec"], kind)));
        isolating.is_empty()
            || isolating.iter().flat_map(|policy| list(&policy["spec"][rules])).any(|rule| {
                empty_or_any(&rule[peers], |peer| self.is_peer(peer, namespace(pod), other))
                    && empty_or_any(&rule["ports"], |port| is_port(port, connection))
            })
    }

    fn is_peer(&self, peer: &Value, own_namespace: &Value, end: End) -> bool {
        if let Some(block) = peer.get("ipBlock") {
            let contains = |cidr| contains(cidr, end.address);
            return contains(&block["cidr"]) && !list(&block["except"]).iter().any(contains);
        }
        let Some(pod) = end.pod else { return false };
        let in_namespace = match peer.get("namespaceSelector") {
            Some(selector) => {
                self.namespaces.iter().any(|it| it["metadata"]["name"] == *namespace(pod) && selects(selector, it))
            }
            None => namespace(pod) == own_namespace,
        };
        in_namespace && selects(&peer["podSelector"], pod)
    }
}

fn has_type(spec: &Value, kind: &str) -> bool {
    match list(&spec["policyTypes"]) {
        [] => kind == "Ingress" || !list(&spec["egress"]).is_empty(),
        given => given.iter().any(|it| it == kind),
    }
}

fn is_port(port: &Value, connection: Connection) -> bool {
    let has_protocol = |port: &Value| port["protocol"].as_str().unwrap_or("TCP") == connection.protocol.name();
    has_protocol(port)
        && match &port["port"] {
            Value::Null => true,
            Value::String(name) => connection.server.pod.is_some_and(|pod| {
                let containers = list(&pod["spec"]["containers"]).iter().chain(list(&pod["spec"]["initContainers"]));
                let mut declared = containers.flat_map(|container| list(&container["ports"]));
                declared.any(|it| it["name"] == **name && has_protocol(it) && it["containerPort"] == connection.port)
            }),
            first => {
                let last = port.get("endPort").unwrap_or(first);
                (first.as_u64().unwrap()..=last.as_u64().unwrap()).contains(&connection.port.into())
            }
        }
}

/// An empty or missing selector selects everything.
fn selects(selector: &Value, object: &Value) -> bool {
    let labels = &object["metadata"]["labels"];
    selector["matchLabels"].as_object().into_iter().flatten().all(|(key, value)| labels[key] == *value)
        && list(&selector["matchExpressions"]).iter().all(|expression| {
            let value = &labels[expression["key"].as_str().unwrap()];
            match expression["operator"].as_str().unwrap() {
                "In" => list(&expression["values"]).contains(value),
                "NotIn" => !list(&expression["values"]).contains(value),
                "Exists" => !value.is_null(),
                "DoesNotExist" => value.is_null(),
                other => panic!("{other} is not an operator"),
            }
        })
}

/// The pods have only IPv4 addresses, which no IPv6 block contains.
fn contains(cidr: &Value, address: Ipv4Addr) -> bool {
    let (base, length) = cidr.as_str().unwrap().split_once('/').unwrap();
    let length: u32 = length.parse().unwrap();
    base.parse::<Ipv4Addr>().is_ok_and(|base| (base.to_bits() ^ address.to_bits()).leading_zeros() >= length)
}

fn namespace(object: &Value) -> &Value {
    &object["metadata"]["namespace"]
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn empty_or_any(items: &Value, matches: impl FnMut(&Value) -> bool) -> bool {
    list(items).is_empty() || list(items).iter().any(matches)
}
