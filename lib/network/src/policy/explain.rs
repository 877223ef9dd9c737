//! Which policies allow or deny one connection.

use std::net::IpAddr;

use super::record::PodRecord;
use super::spec::{Direction, Namespaces, Peer, Policy, Port, Rule};
use crate::host_ports::Protocol;

#[derive(Clone, Copy, Debug)]
pub struct Endpoint<'a> {
    pub address: IpAddr,
    /// `None` for anything outside the pod network, including a `hostNetwork` pod.
    pub pod: Option<&'a PodRecord>,
}

#[derive(Clone, Copy, Debug)]
pub struct Connection<'a> {
    pub client: Endpoint<'a>,
    pub server: Endpoint<'a>,
    /// `None` asks whether any port is allowed.
    pub port: Option<(Protocol, u16)>,
}

/// A policy that isolates the client's egress or the server's ingress.
#[derive(Debug)]
pub struct Isolation<'a> {
    pub policy: &'a Policy,
    /// One for each of its rules in that direction, in order.
    pub rules: Vec<RuleMatch>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RuleMatch {
    pub peer: bool,
    pub port: bool,
}

impl Isolation<'_> {
    /// The index of the first rule that allows the connection.
    pub fn allowing_rule(&self) -> Option<usize> {
        self.rules.iter().position(|rule| rule.peer && rule.port)
    }
}

/// A direction allows the connection if the result is empty, or if any of it has an allowing rule. Policies do not
/// apply to a pod's connections to itself, or to those from its own node; the caller must allow for that.
pub fn explain<'a>(
    policies: impl IntoIterator<Item = &'a Policy>,
    namespaces: &Namespaces,
    connection: Connection<'_>,
    direction: Direction,
) -> Vec<Isolation<'a>> {
    let Connection { client, server, port } = connection;
    let (subject, other) = if direction == Direction::Egress { (client, server) } else { (server, client) };
    let check = |Rule { peers, ports }: &Rule| RuleMatch {
        peer: peers.is_empty() || peers.iter().any(|peer| has_peer(peer, other, namespaces)),
        port: ports.is_empty() || ports.iter().any(|allowed| has_port(allowed, server, port)),
    };
    let selecting = policies.into_iter().filter(|policy| subject.pod.is_some_and(|pod| policy.selects(pod)));
    selecting
        .filter_map(|policy| {
            Some(Isolation { policy, rules: policy.rules.get(&direction)?.iter().map(check).collect() })
        })
        .collect()
}

fn has_peer(peer: &Peer, Endpoint { address, pod }: Endpoint<'_>, namespaces: &Namespaces) -> bool {
    match peer {
        Peer::Block { cidr, except } => cidr.contains(&address) && !except.iter().any(|it| it.contains(&address)),
        Peer::Pods(peer) => pod
            .is_some_and(|pod| peer.namespaces.includes(&pod.namespace, namespaces) && pod.is_selected_by(&peer.pods)),
    }
}

fn has_port(allowed: &Port, server: Endpoint<'_>, wanted: Option<(Protocol, u16)>) -> bool {
    match allowed {
        Port::Range { protocol, first, last } => {
            wanted.is_none_or(|wanted| wanted.0 == *protocol && (*first..=*last).contains(&wanted.1))
        }
        Port::Named { protocol, name } => server.pod.iter().flat_map(|pod| &pod.named_ports).any(|named| {
            (&named.name, named.protocol) == (name, *protocol) && wanted.is_none_or(|it| it == (*protocol, named.port))
        }),
    }
}
