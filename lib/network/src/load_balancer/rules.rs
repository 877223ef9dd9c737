//! The table that translates a node's address and a Service's ports into the Service's endpoints.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use nftables::expr::{CTDir, Expression, MetaKey, NamedExpression, NgMode, Numgen};
use nftables::stmt::{self, NAT, SetOp, Statement};
use nftables::types::{NfChainType, NfHook};

use super::backends::Backends;
use crate::host_ports::Protocol;
use crate::nft::rule::{DROP, Field, IpFamily, ct, goto, header, jump, meta, set_mark_bits};
use crate::nft::{Element, Rule, Set, Table};
use crate::protected::rules::{self as protected, MASQUERADE_MARK};

pub(crate) const PURPOSE: &str = "load-balancers";
/// Before the rules of kube-proxy and of host ports, at -100.
const DNAT_PRIORITY: i32 = -110;
/// Before the rules that keep the source address between pods: the reply must come back through this node.
const MASQUERADE_PRIORITY: i32 = 80;
/// Before the table that closes Mesos's ports, which knows a Service's connection by kube-proxy's mark. With that
/// mark kube-proxy also accepts a packet in the chain `FORWARD`, which Docker sets to drop.
const MARK_PRIORITY: i32 = protected::PRIORITY - 1;
/// After `FORWARD`, since kube-proxy would masquerade a packet that kept the mark.
const UNMARK_PRIORITY: i32 = 1;

type PortsByAddress = BTreeMap<(IpAddr, Protocol), BTreeSet<u16>>;

/// What the node does for one Service.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct ServiceRules {
    /// Names its chains and sets.
    pub(super) id: u64,
    pub(super) address: IpAddr,
    pub(super) backends: Backends,
}

/// A port with no endpoint is not translated, so the node itself refuses the connection.
pub(super) fn tables(services: &[ServiceRules]) -> Vec<Table> {
    let in_family = |family| Vec::from_iter(services.iter().filter(|it| IpFamily::of(it.address) == family));
    let families = [IpFamily::V4, IpFamily::V6].map(|family| (family, in_family(family)));
    families.into_iter().filter(|(_, it)| !it.is_empty()).map(|(family, services)| table(family, &services)).collect()
}

fn table(family: IpFamily, services: &[&ServiceRules]) -> Table {
    let mut table = Table::new(family.table_family(), PURPOSE);
    let (mut dispatch, mut hairpins) = (Vec::new(), BTreeSet::new());
    let (mut forwarded, mut masqueraded) = (PortsByAddress::new(), PortsByAddress::new());
    for &ServiceRules { id, address, backends } in services {
        let sources = backends.source_ranges.as_ref().map(|ranges| {
            let name = format!("sources-{id:x}");
            table.add_set(&name, Set::networks(family.address_type(), ranges.iter().copied()));
            vec![family.saddr().is_not_in(&name), DROP]
        });
        for (&(protocol, port), endpoints) in &backends.endpoints {
            let chain = format!("{protocol}-{port}-{id:x}");
            let choice = choose_endpoint(&mut table, family, &chain, protocol, endpoints, backends.affinity_seconds);
            table.add_chain(&chain, sources.iter().cloned().chain(choice).collect());
            let is_port = header("th", "dport").is(port);
            dispatch.push(vec![family.daddr().is(*address), is_protocol(protocol), is_port, goto(&chain)]);
            forwarded.entry((*address, protocol)).or_default().insert(port);
            if backends.is_local {
                hairpins.extend(endpoints.iter().map(|endpoint| (*address, endpoint.ip())));
            } else {
                masqueraded.entry((*address, protocol)).or_default().insert(port);
            }
        }
    }
    let was_for = |address: IpAddr| {
        let destination = ct(&format!("{} daddr", family.name()), Some(CTDir::Original));
        vec![ct("status", None).has_any(&["dnat"]), destination.is(address)]
    };
    let for_ports = |ports: &PortsByAddress, action: Statement<'static>| {
        let rule = |(&(address, protocol), ports): (&(IpAddr, Protocol), &BTreeSet<u16>)| {
            let is_port = ct("proto-dst", Some(CTDir::Original)).is_one_of(ports.iter().copied());
            [was_for(address), vec![is_protocol(protocol), is_port, action.clone()]].concat()
        };
        Vec::from_iter(ports.iter().map(rule))
    };
    let bit = u32::from(MASQUERADE_MARK);
    let without_bit = meta(MetaKey::Mark).masked(Element::Number(!bit));
    let mark = for_ports(&forwarded, set_mark_bits(bit));
    let unmark = for_ports(&forwarded, meta(MetaKey::Mark).set_to(without_bit.0));
    let mut masquerade = for_ports(&masqueraded, Statement::Masquerade(None));
    // A pod would drop a packet that comes from its own address.
    for (address, pod) in hairpins {
        let to_itself = vec![family.saddr().is(pod), family.daddr().is(pod), Statement::Masquerade(None)];
        masquerade.push([was_for(address), to_itself].concat());
    }
    table.add_chain("services", dispatch);
    for (name, hook) in [("prerouting", NfHook::Prerouting), ("output", NfHook::Output)] {
        table.add_base_chain(name, (NfChainType::NAT, hook, DNAT_PRIORITY), vec![vec![jump("services")]]);
    }
    table.add_base_chain("postrouting", (NfChainType::NAT, NfHook::Postrouting, MASQUERADE_PRIORITY), masquerade);
    table.add_filter_chain("before-forward", NfHook::Forward, MARK_PRIORITY, mark);
    table.add_filter_chain("after-forward", NfHook::Forward, UNMARK_PRIORITY, unmark);
    table
}

/// The rules that pick an endpoint at random, or the client's last one.
fn choose_endpoint(
    table: &mut Table,
    family: IpFamily,
    chain: &str,
    protocol: Protocol,
    endpoints: &BTreeSet<SocketAddr>,
    affinity_seconds: Option<u32>,
) -> Vec<Rule> {
    let (mut returning, mut random) = (Vec::new(), Vec::new());
    for (index, endpoint) in endpoints.iter().enumerate() {
        let addr = Some(Expression::String(endpoint.ip().to_string().into()));
        let nat = NAT { addr, family: None, port: Some(Expression::Number(endpoint.port().into())), flags: None };
        let mut action = vec![is_protocol(protocol), Statement::DNAT(Some(nat))];
        if let Some(seconds) = affinity_seconds {
            let name = format!("{chain}-{}-{}-{seconds}", endpoint.ip(), endpoint.port()).replace(':', ".");
            // With no size the kernel lets the set grow to 65,535 clients, and allocates nothing in advance.
            table.add_set(&name, Set::dynamic(&[family.address_type()], 0, seconds));
            let remember = stmt::Set { op: SetOp::Update, elem: family.saddr().0, set: format!("@{name}").into() };
            table.add_chain(&name, vec![vec![Statement::Set(remember)], action]);
            action = vec![goto(&name)];
            returning.push(vec![family.saddr().is_in(&name), goto(&name)]);
        }
        let one_in = Numgen { mode: NgMode::Random, ng_mod: (endpoints.len() - index) as u32, offset: None };
        action.insert(0, Field(Expression::Named(NamedExpression::Numgen(one_in))).is(0));
        random.push(action);
    }
    [returning, random].concat()
}

fn is_protocol(protocol: Protocol) -> Statement<'static> {
    meta(MetaKey::L4proto).is(u16::from(protocol_number(protocol)))
}

pub(super) fn protocol_number(protocol: Protocol) -> u8 {
    match protocol {
        Protocol::Tcp => 6,
        Protocol::Udp => 17,
        Protocol::Sctp => 132,
    }
}
