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

use crate::nft::rule::{ACCEPT, Field, IpFamily, concat, ct, goto, header, jump, meta};
use crate::nft::{Element, Set, Table};

pub(crate) const PURPOSE: &str = "protected";
/// Before the policies, which drop a packet with no answer.
const PRIORITY: i32 = -20;
/// kube-proxy's default mark for a connection that it will masquerade.
const MASQUERADE_MARK: u32 = 0x4000;
const LINK_LOCAL: Ipv6Net = Ipv6Net::new_assert(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0), 10);

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Inputs {
    pub(crate) endpoints: Endpoints,
    /// Closed at every address of this machine.
    pub(crate) local_ports: BTreeSet<u16>,
    /// The range of this node's bridge, or else the addresses of its pods.
    pub(crate) local_pods: Vec<IpNet>,
    /// The local pods to which nothing is closed.
    pub(crate) exempt: BTreeSet<IpAddr>,
    /// The ranges or addresses of other nodes' pods.
    pub(crate) remote_pods: Vec<IpNet>,
    /// The addresses in pod ranges that belong to nodes.
    pub(crate) gateways: BTreeSet<IpAddr>,
}

pub(crate) fn table(inputs: &Inputs) -> Table {
    let Inputs { endpoints, local_ports, local_pods, exempt, remote_pods, gateways } = inputs;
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
        table.add_set(&name("local-pods"), networks(local_pods));
        table.add_set(&name("pods"), networks(&[&local_pods[..], remote_pods].concat()));
        table.add_set(&name("exempt"), Set::exact(&[key], exempt.iter().copied().filter(has_family)));
        table.add_set(&name("gateways"), Set::exact(&[key], gateways.iter().copied().filter(has_family)));
        outbound.extend([
            vec![concat([ip.daddr(), port()]).is_in(&name("addresses")), goto("closed")],
            vec![ip.daddr().is_in(&name("gateways")), goto("closed")],
            vec![ip.daddr().is_in(&name("pods")), ACCEPT],
        ]);
        from_pod.push(vec![ip.saddr().is_in(&name("exempt")), ACCEPT]);
        from_pod.push(vec![ip.saddr().is_in(&name("local-pods")), goto("refuse")]);
        from_relayed_pod.push(vec![ip.saddr().is_in(&name("pods")), goto("refuse")]);
        // Another node may take this one's address in a pod range for a pod's.
        to_node.push(vec![ip.daddr().is_in(&name("pods")), goto("refuse")]);
    }
    table.add_chain("from-pod", from_pod);

    // A NodePort hides who its client is, so one that leads to a protected endpoint is closed to all. If the port was
    // a closed one before its translation too, the client's own node has already judged it.
    let is_relayed = || [is_tcp(), is_translated(), original_port().is_not_in("ports")];
    let relayed = |verdict| Vec::from_iter(is_relayed().into_iter().chain([verdict]));
    table.add_chain("closed", vec![vec![jump("from-pod")], relayed(goto("refuse"))]);
    // Docker also translates ports, to containers that use the same port numbers for something else.
    let mark = BinaryOperation::AND(meta(MetaKey::Mark).0, Expression::Number(MASQUERADE_MARK));
    from_relayed_pod.push(vec![Field(Expression::BinaryOperation(Box::new(mark))).is_not(0), goto("refuse")]);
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

    // On another network a pod can also send from its link-local address.
    to_node.extend([vec![IpFamily::V6.saddr().is(IpNet::from(LINK_LOCAL)), goto("refuse")], relayed(goto("refuse"))]);
    table.add_chain("inbound", [vec![is_reply, vec![meta(MetaKey::Iifname).is("lo"), ACCEPT]], to_node].concat());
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
