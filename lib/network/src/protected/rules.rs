//! The table that refuses pods' connections to protected endpoints.
//!
//! It judges every packet, after any translation of a Service. So closing an endpoint also ends its open connections.
//!
//! A packet to one of the ports passes two steps. `outbound` (for another machine or a container) or `inbound` (for
//! this machine) decides whether its destination is protected. Then `from-pod` and `from-service` decide whether its
//! source must be refused.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv6Addr};

use ipnet::{IpNet, Ipv6Net};
use mesolet_config::Endpoints;
use nftables::expr::{CTDir, MetaKey};
use nftables::schema::SetType::InetService;
use nftables::stmt::{Reject, RejectType, Statement};
use nftables::types::{NfFamily, NfHook, RejectCode};

use super::ON_BEHALF_OF_POD;
use crate::nft::rule::{ACCEPT, Field, IpFamily, concat, ct, goto, header, jump, meta};
use crate::nft::{Element, Rule, Set, Table};

pub(crate) const PURPOSE: &str = "protected";
/// Before the policies, which drop a packet with no answer.
pub(crate) const PRIORITY: i32 = -20;
/// kube-proxy's default mark for a connection that it will masquerade.
pub(crate) const MASQUERADE_MARK: u16 = 0x4000;
const FAMILIES: [IpFamily; 2] = [IpFamily::V4, IpFamily::V6];
const LINK_LOCAL: Ipv6Net = Ipv6Net::new_assert(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0), 10);

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Inputs {
    pub(crate) endpoints: Endpoints,
    /// Closed at every address of this machine.
    pub(crate) local_ports: BTreeSet<u16>,
    pub(crate) local_pods: BTreeSet<IpAddr>,
    /// The local pods to which nothing is closed.
    pub(crate) exempt: BTreeSet<IpAddr>,
    /// The range of this node's bridge. The first two addresses in each range of that size are a node's.
    pub(crate) bridge: Option<IpNet>,
}

impl Inputs {
    /// The ports that are closed at any address.
    pub(crate) fn all_ports(&self) -> impl Iterator<Item = u16> {
        let at_addresses = self.endpoints.addresses.iter().map(|address| address.port());
        at_addresses.chain(self.endpoints.ports.iter().chain(&self.local_ports).copied())
    }
}

pub(crate) fn table(inputs: &Inputs) -> Table {
    let mut table = Table::new(NfFamily::INet, PURPOSE);
    add_sets(&mut table, inputs);
    let forward = vec![vec![port().is_in("all-ports"), goto("outbound")], to_published_local_port(goto("outbound"))];
    table.add_filter_chain("forward", NfHook::Forward, PRIORITY, forward);
    let output = vec![meta(MetaKey::Priority).is(on_behalf_of_pod()), port().is_in("all-ports"), goto("outbound")];
    table.add_filter_chain("output", NfHook::Output, PRIORITY, vec![output]);
    let input = ["ports", "local-ports"].map(|set| vec![port().is_in(set), goto("inbound")]);
    table.add_filter_chain("input", NfHook::Input, PRIORITY, input.into());

    table.add_chain("outbound", outbound(inputs.bridge));
    table.add_chain("inbound", inbound());
    // A NodePort hides its client's address, so one that leads to a protected address is refused for every client.
    table.add_chain("closed", vec![vec![jump("from-pod")], relayed(goto("refuse"))]);
    // Where only the port matches, the translation may be Docker's, to a container that uses that port for other work.
    table.add_chain("closed-port", vec![vec![jump("from-pod")], relayed(goto("from-service"))]);
    table.add_chain("from-pod", from_pod());
    table.add_chain("from-service", from_service());
    table.add_chain("refuse", refuse());
    table
}

fn add_sets(table: &mut Table, inputs: &Inputs) {
    let Inputs { endpoints, local_ports, local_pods, exempt, bridge } = inputs;
    table.add_set("ports", Set::exact(&[InetService], endpoints.ports.iter().copied()));
    table.add_set("local-ports", Set::exact(&[InetService], local_ports.iter().copied()));
    table.add_set("all-ports", Set::exact(&[InetService], inputs.all_ports()));
    let local_pods = Vec::from_iter(local_pods.iter().map(|&address| IpNet::from(address)).chain(*bridge));
    let all_pods = Vec::from_iter(local_pods.iter().chain(&endpoints.pods).copied());
    for ip in FAMILIES {
        let (key, has_family) = (ip.address_type(), |address: &IpAddr| IpFamily::of(*address) == ip);
        let networks = |all: &[IpNet]| Set::networks(key, all.iter().copied().filter(|it| has_family(&it.addr())));
        let addresses = endpoints.addresses.iter().filter(|address| has_family(&address.ip()));
        let addresses = addresses.map(|address| Element::from([address.ip().into(), address.port().into()]));
        table.add_set(&set("addresses", ip), Set::exact(&[key, InetService], addresses));
        table.add_set(&set("local-pods", ip), networks(&local_pods));
        table.add_set(&set("pods", ip), networks(&all_pods));
        table.add_set(&set("exempt", ip), Set::exact(&[key], exempt.iter().copied().filter(has_family)));
    }
}

fn outbound(bridge: Option<IpNet>) -> Vec<Rule> {
    let mut rules = vec![accept_replies()];
    for ip in FAMILIES {
        let to_pod_range = || ip.daddr().is_in(&set("pods", ip));
        rules.push(vec![concat([ip.daddr(), port()]).is_in(&set("addresses", ip)), goto("closed")]);
        if let Some(range) = bridge.filter(|range| IpFamily::of(range.addr()) == ip) {
            let first_two = if ip == IpFamily::V4 { ["0.0.0.0", "0.0.0.1"] } else { ["::", "::1"] };
            rules.push(vec![to_pod_range(), ip.daddr().masked(range.hostmask()).is_one_of(first_two), goto("closed")]);
        }
        rules.push(vec![to_pod_range(), ACCEPT]);
    }
    rules.extend([
        vec![port().is_in("ports"), goto("closed-port")],
        // A protected program on this machine may be in a container, behind a published port.
        to_published_local_port(goto("from-pod")),
        vec![meta(MetaKey::Oifkind).is("bridge"), port().is_in("local-ports"), goto("from-pod")],
    ]);
    rules
}

fn inbound() -> Vec<Rule> {
    let from_node = vec![meta(MetaKey::Iifname).is("lo"), meta(MetaKey::Priority).is_not(on_behalf_of_pod()), ACCEPT];
    let mut rules = vec![accept_replies(), from_node, vec![jump("from-pod")]];
    // The client's node lets connections to pod ranges through, and this node's bridge has an address in one.
    rules.extend(FAMILIES.map(|ip| vec![ip.daddr().is_in(&set("pods", ip)), goto("refuse")]));
    // On another network a pod can also send from its link-local address.
    rules.push(vec![IpFamily::V6.saddr().is(IpNet::from(LINK_LOCAL)), goto("refuse")]);
    rules.push(relayed(goto("refuse")));
    rules
}

fn from_pod() -> Vec<Rule> {
    let mut rules = Vec::new();
    for ip in FAMILIES {
        rules.push(vec![ip.saddr().is_in(&set("exempt", ip)), ACCEPT]);
        rules.push(vec![ip.saddr().is_in(&set("local-pods", ip)), goto("refuse")]);
    }
    rules.push(vec![meta(MetaKey::Priority).is(on_behalf_of_pod()), goto("refuse")]);
    rules
}

fn from_service() -> Vec<Rule> {
    let from_any_pod = FAMILIES.map(|ip| vec![ip.saddr().is_in(&set("pods", ip)), goto("refuse")]);
    let masqueraded = vec![meta(MetaKey::Mark).masked(MASQUERADE_MARK).is_not(0), goto("refuse")];
    from_any_pod.into_iter().chain([masqueraded]).collect()
}

fn refuse() -> Vec<Rule> {
    let reject = |kind, code| Statement::Reject(Some(Reject::new(Some(kind), code)));
    let unreachable = reject(RejectType::ICMPX, Some(RejectCode::PortUnreach));
    vec![
        // The kernel would send a reset straight to the bridge's port, without translating its source back.
        vec![is_translated(), meta(MetaKey::Iifkind).is("bridge"), unreachable],
        vec![is_tcp(), reject(RejectType::TCPReset, None)],
    ]
}

/// A client's own port may be any, so replies are not judged.
fn accept_replies() -> Rule {
    vec![ct("direction", None).is("reply"), ACCEPT]
}

/// For a connection that was translated from a port that is open. If it dialled a closed port, the client's own node
/// has already judged it.
fn relayed(verdict: Statement<'static>) -> Rule {
    vec![is_tcp(), is_translated(), original_port().is_not_in("ports"), verdict]
}

fn to_published_local_port(verdict: Statement<'static>) -> Rule {
    vec![is_tcp(), is_translated(), original_port().is_in("local-ports"), verdict]
}

fn set(name: &str, ip: IpFamily) -> String {
    format!("{name}-{}", ip.name())
}

fn port() -> Field {
    header("tcp", "dport")
}

fn original_port() -> Field {
    ct("proto-dst", Some(CTDir::Original))
}

fn is_tcp() -> Statement<'static> {
    meta(MetaKey::L4proto).is("tcp")
}

fn is_translated() -> Statement<'static> {
    ct("status", None).has_any(&["dnat"])
}

/// nft writes a priority as a traffic class.
fn on_behalf_of_pod() -> Element {
    format!("{:x}:{:x}", ON_BEHALF_OF_POD >> 16, ON_BEHALF_OF_POD & 0xffff).as_str().into()
}
