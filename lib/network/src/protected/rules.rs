//! The table that refuses pods' connections to protected endpoints.
//!
//! It judges every packet, after any translation of a Service. So closing an endpoint also ends its open connections.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv6Addr};

use ipnet::{IpNet, Ipv6Net};
use mesolet_config::Endpoints;
use nftables::expr::{BinaryOperation, CTDir, Expression, MetaKey};
use nftables::schema::SetType::InetService;
use nftables::stmt::{Reject, RejectType, Statement};
use nftables::types::{NfFamily, NfHook, RejectCode};

use super::ON_BEHALF_OF_POD;
use crate::nft::rule::{ACCEPT, Field, IpFamily, concat, ct, goto, header, jump, meta};
use crate::nft::{Element, Set, Table};

pub(crate) const PURPOSE: &str = "protected";
/// Before the policies, which drop a packet with no answer.
const PRIORITY: i32 = -20;
/// kube-proxy's default mark for a connection that it will masquerade.
const MASQUERADE_MARK: u16 = 0x4000;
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

pub(crate) fn table(inputs: &Inputs) -> Table {
    let Inputs { endpoints, local_ports, local_pods, exempt, bridge } = inputs;
    let local_pods = Vec::from_iter(local_pods.iter().map(|&address| IpNet::from(address)).chain(*bridge));
    let all_pods = Vec::from_iter(local_pods.iter().chain(&endpoints.pods).copied());
    let mut table = Table::new(NfFamily::INet, PURPOSE);
    let (everywhere, here) = (endpoints.ports.iter().copied(), local_ports.iter().copied());
    let anywhere =
        endpoints.addresses.iter().map(|address| address.port()).chain(everywhere.clone()).chain(here.clone());
    table.add_set("ports", Set::exact(&[InetService], everywhere));
    table.add_set("local-ports", Set::exact(&[InetService], here));
    table.add_set("all-ports", Set::exact(&[InetService], anywhere));

    let (port, original_port) = (|| header("tcp", "dport"), || ct("proto-dst", Some(CTDir::Original)));
    let is_tcp = || meta(MetaKey::L4proto).is("tcp");
    let is_translated = || ct("status", None).has_any(&["dnat"]);
    // A client's own port may be any, so replies are not judged.
    let is_reply = vec![ct("direction", None).is("reply"), ACCEPT];
    let (mut outbound, mut from_pod) = (vec![is_reply.clone()], Vec::new());
    let (mut from_relayed_pod, mut to_node) = (Vec::new(), vec![vec![jump("from-pod")]]);
    for ip in [IpFamily::V4, IpFamily::V6] {
        let (key, name) = (ip.address_type(), |set: &str| format!("{set}-{}", ip.name()));
        let has_family = |address: &IpAddr| IpFamily::of(*address) == ip;
        let networks = |all: &[IpNet]| Set::networks(key, all.iter().copied().filter(|it| has_family(&it.addr())));
        let addresses = endpoints.addresses.iter().filter(|address| has_family(&address.ip()));
        let addresses = addresses.map(|address| Element::from([address.ip().into(), address.port().into()]));
        table.add_set(&name("addresses"), Set::exact(&[key, InetService], addresses));
        table.add_set(&name("local-pods"), networks(&local_pods));
        table.add_set(&name("pods"), networks(&all_pods));
        table.add_set(&name("exempt"), Set::exact(&[key], exempt.iter().copied().filter(has_family)));
        let to_pod_range = || ip.daddr().is_in(&name("pods"));
        outbound.push(vec![concat([ip.daddr(), port()]).is_in(&name("addresses")), goto("closed")]);
        if let Some(range) = bridge.filter(|range| has_family(&range.addr())) {
            let first_two = if ip == IpFamily::V4 { ["0.0.0.0", "0.0.0.1"] } else { ["::", "::1"] };
            outbound.push(vec![
                to_pod_range(),
                masked(ip.daddr(), range.hostmask()).is_one_of(first_two),
                goto("closed"),
            ]);
        }
        outbound.push(vec![to_pod_range(), ACCEPT]);
        from_pod.push(vec![ip.saddr().is_in(&name("exempt")), ACCEPT]);
        from_pod.push(vec![ip.saddr().is_in(&name("local-pods")), goto("refuse")]);
        from_relayed_pod.push(vec![ip.saddr().is_in(&name("pods")), goto("refuse")]);
        // Another node may take this one's address in a pod range for a pod's.
        to_node.push(vec![to_pod_range(), goto("refuse")]);
    }
    let priority = || format!("{:x}:{:x}", ON_BEHALF_OF_POD >> 16, ON_BEHALF_OF_POD & 0xffff);
    let is_for_pod = || meta(MetaKey::Priority).is(&*priority());
    from_pod.push(vec![is_for_pod(), goto("refuse")]);
    table.add_chain("from-pod", from_pod);

    // A NodePort hides who its client is, so one that leads to a protected endpoint is closed to all. If the port was
    // a closed one before its translation too, the client's own node has already judged it.
    let is_relayed = || [is_tcp(), is_translated(), original_port().is_not_in("ports")];
    let relayed = |verdict| Vec::from_iter(is_relayed().into_iter().chain([verdict]));
    table.add_chain("closed", vec![vec![jump("from-pod")], relayed(goto("refuse"))]);
    // Docker also translates ports, to containers that use the same port numbers for something else.
    from_relayed_pod.push(vec![masked(meta(MetaKey::Mark), MASQUERADE_MARK).is_not(0), goto("refuse")]);
    table.add_chain("from-service", from_relayed_pod);
    table.add_chain("closed-port", vec![vec![jump("from-pod")], relayed(goto("from-service"))]);
    outbound.extend([
        vec![port().is_in("ports"), goto("closed-port")],
        // A protected program on this machine may be in a container, behind a published port.
        vec![is_tcp(), is_translated(), original_port().is_in("local-ports"), goto("from-pod")],
        vec![meta(MetaKey::Oifkind).is("bridge"), port().is_in("local-ports"), goto("from-pod")],
    ]);
    table.add_chain("outbound", outbound);
    let forward = vec![
        vec![port().is_in("all-ports"), goto("outbound")],
        vec![is_tcp(), is_translated(), original_port().is_in("local-ports"), goto("outbound")],
    ];
    table.add_filter_chain("forward", NfHook::Forward, PRIORITY, forward);
    table.add_filter_chain(
        "output",
        NfHook::Output,
        PRIORITY,
        vec![vec![is_for_pod(), port().is_in("all-ports"), goto("outbound")]],
    );

    // On another network a pod can also send from its link-local address.
    to_node.extend([vec![IpFamily::V6.saddr().is(IpNet::from(LINK_LOCAL)), goto("refuse")], relayed(goto("refuse"))]);
    let is_from_node = vec![meta(MetaKey::Iifname).is("lo"), meta(MetaKey::Priority).is_not(&*priority()), ACCEPT];
    table.add_chain("inbound", [vec![is_reply, is_from_node], to_node].concat());
    let input = ["ports", "local-ports"].map(|set| vec![port().is_in(set), goto("inbound")]);
    table.add_filter_chain("input", NfHook::Input, PRIORITY, input.into());

    // The kernel sends a reset straight to a bridge's port, without translating its source back.
    let reject = |kind, code| Statement::Reject(Some(Reject::new(Some(kind), code)));
    let unreachable = reject(RejectType::ICMPX, Some(RejectCode::PortUnreach));
    let refuse = vec![
        vec![is_translated(), meta(MetaKey::Iifkind).is("bridge"), unreachable],
        vec![is_tcp(), reject(RejectType::TCPReset, None)],
    ];
    table.add_chain("refuse", refuse);
    table
}

fn masked(field: Field, mask: impl Into<Element>) -> Field {
    Field(Expression::BinaryOperation(Box::new(BinaryOperation::AND(field.0, (&mask.into()).into()))))
}
