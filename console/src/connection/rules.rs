//! Puts into words what each policy's rules make of a connection, and finds the ports that they leave open.

use std::collections::BTreeSet;

use mesolet_network::host_ports::Protocol;
use mesolet_network::policy::{Connection, Direction, Isolation, NamespaceScope, Peer, Port, Rule, RuleMatch, explain};

use super::observed::Observed;
use super::report::{PolicyReport, RuleReport};

const MAX_LISTED: usize = 5;

/// Joins the first few.
pub(super) fn list(items: impl IntoIterator<Item = String>, separator: &str) -> String {
    let mut items = Vec::from_iter(items);
    let more = items.drain(MAX_LISTED.min(items.len())..).count();
    items.join(separator) + &if more > 0 { format!("{separator}{more} more") } else { String::new() }
}

impl Observed {
    fn isolations(&self, connection: Connection<'_>, direction: Direction) -> Vec<Isolation<'_>> {
        explain(&self.policies, &self.namespaces, connection, direction)
    }

    pub(super) fn allows(&self, connection: Connection<'_>) -> bool {
        Direction::BOTH.into_iter().all(|direction| {
            let isolations = self.isolations(connection, direction);
            isolations.is_empty() || isolations.iter().any(|it| it.allowing_rule().is_some())
        })
    }

    pub(super) fn policy_reports(&self, connection: Connection<'_>) -> Vec<PolicyReport> {
        let report = |direction: Direction, Isolation { policy, rules }| PolicyReport {
            name: format!("{}/{}", policy.namespace, policy.name),
            direction: direction.name(),
            error: policy.error.as_ref().map(ToString::to_string),
            rules: policy.rules[&direction].iter().zip(rules).map(|(rule, found)| rule_report(rule, found)).collect(),
        };
        let each = |direction| self.isolations(connection, direction).into_iter().map(move |it| report(direction, it));
        Direction::BOTH.into_iter().flat_map(each).collect()
    }

    /// The ports that both directions allow. Between the bounds of the rules' ports, all are treated alike.
    pub(super) fn open_ports(&self, connection: Connection<'_>) -> Vec<Port> {
        let rules = self.policies.iter().flat_map(|policy| policy.rules.values().flatten());
        let ranges = rules.flat_map(|rule| &rule.ports).filter_map(|port| match *port {
            Port::Range { protocol, first, last } => Some((protocol, first, last)),
            Port::Named { .. } => None,
        });
        let named = connection.server.pod.iter().flat_map(|pod| &pod.named_ports);
        let whole = [Protocol::Tcp, Protocol::Udp, Protocol::Sctp].map(|protocol| (protocol, 1, u16::MAX));
        let ranges = ranges.chain(named.map(|it| (it.protocol, it.port, it.port))).chain(whole);
        let starts =
            ranges.flat_map(|(protocol, first, last)| [(protocol, first.max(1)), (protocol, last.saturating_add(1))]);
        let (mut open, mut was_open) = (Vec::new(), false);
        for (protocol, start) in BTreeSet::from_iter(starts) {
            let is_open = self.allows(Connection { port: Some((protocol, start)), ..connection });
            was_open &= start > 1;
            match open.last_mut() {
                Some(Port::Range { last, .. }) if was_open && !is_open => *last = start - 1,
                _ if is_open && !was_open => open.push(Port::Range { protocol, first: start, last: u16::MAX }),
                _ => {}
            }
            was_open = is_open;
        }
        open
    }
}

fn rule_report(rule: &Rule, RuleMatch { peer, port }: RuleMatch) -> RuleReport {
    let peers =
        if rule.peers.is_empty() { "any peer".to_owned() } else { list(rule.peers.iter().map(peer_text), ", or ") };
    let ports =
        if rule.ports.is_empty() { "any port".to_owned() } else { list(rule.ports.iter().map(port_text), ", ") };
    let message = match (peer, port) {
        (true, true) => format!("allows {peers}, on {ports}"),
        (true, false) => format!("the peer matches, but the rule is for {ports}"),
        (false, true) => format!("the port matches, but the rule is for {peers}"),
        (false, false) => format!("the rule is for {peers}, on {ports}"),
    };
    RuleReport { peer_matches: peer, port_matches: port, message }
}

fn peer_text(peer: &Peer) -> String {
    match peer {
        Peer::Block { cidr, except } if except.is_empty() => cidr.to_string(),
        Peer::Block { cidr, except } => {
            format!("{cidr} except {}", list(except.iter().map(ToString::to_string), " and "))
        }
        Peer::Pods(peer) => {
            let pods = if peer.pods.is_empty() { "all pods".to_owned() } else { format!("pods with {}", peer.pods) };
            match &peer.namespaces {
                NamespaceScope::Named(name) => format!("{pods} in the namespace {name}"),
                NamespaceScope::Selected(selector) if selector.is_empty() => format!("{pods} in any namespace"),
                NamespaceScope::Selected(selector) => format!("{pods} in namespaces with {selector}"),
            }
        }
    }
}

pub(super) fn is_whole_protocol(port: &Port) -> bool {
    matches!(port, Port::Range { first: ..=1, last: u16::MAX, .. })
}

pub(super) fn port_text(port: &Port) -> String {
    match port {
        Port::Range { protocol, .. } if is_whole_protocol(port) => format!("any {protocol} port"),
        Port::Range { protocol, first, last } if first == last => format!("{first}/{protocol}"),
        Port::Range { protocol, first, last } => format!("{first}-{last}/{protocol}"),
        Port::Named { protocol, name } => format!("the server's {protocol} port named {name}"),
    }
}
