//! The nftables table of the paths between machines: who may send VXLAN, which packets take it, and which keep their
//! source address. It is a pure function of the peers.

use std::net::IpAddr;

use ipnet::IpNet;
use nftables::expr::{Expression, MetaKey, NamedExpression, PayloadBase, RT, RTKey, TcpOption};
use nftables::schema::SetType;
use nftables::stmt::{NAT, Statement};
use nftables::types::{NfChainType, NfHook};

use super::paths::{Endpoint, Tunnel};
use super::routes::MARK;
use crate::announcement::VxlanListener;
use crate::nft::rule::{ACCEPT, DROP, Field, IpFamily, concat, ct, header, meta, raw, set_mark_bits};
use crate::nft::{Element, Rule, Set, Table};

pub(super) const PURPOSE: &str = "peers";
/// Pods' bridges and VXLAN devices, of any owner.
const POD_LINKS: &str = "mesolet*";
/// netfilter's priorities for connection tracking and for address translation.
const CONNTRACK: i32 = -200;
const DSTNAT: i32 = -100;
const SRCNAT: i32 = 100;

pub(super) struct Inputs<'a> {
    pub(super) own: Endpoint,
    pub(super) device: &'a str,
    pub(super) own_pods: Option<IpNet>,
    /// Every Node's range.
    pub(super) pods: Vec<IpNet>,
    /// The Nodes that pods dial under their own address.
    pub(super) nodes: Vec<IpAddr>,
    /// Every other machine that takes VXLAN, from this one or not.
    pub(super) endpoints: Vec<Endpoint>,
    /// With the pods behind each.
    pub(super) tunnels: Vec<(Tunnel, Option<IpNet>)>,
}

pub(super) fn build(inputs: &Inputs<'_>) -> Table {
    let Inputs { own, own_pods, pods, nodes, endpoints, tunnels, .. } = inputs;
    let ip = IpFamily::of(own.address);
    let (mut table, address) = (Table::new(ip.table_family(), PURPOSE), ip.address_type());
    let ports = endpoints.iter().chain([own]).map(|endpoint| endpoint.listener.port);
    table.add_set("vxlan_ports", Set::exact(&[SetType::InetService], ports));
    table.add_set("vxlan_senders", Set::exact(&[address], endpoints.iter().map(|endpoint| endpoint.address)));
    table.add_set("tunnel_peers", Set::exact(&[address], tunnels.iter().map(|(tunnel, _)| tunnel.to.address)));
    table.add_set("tunnel_pods", Set::networks(address, tunnels.iter().filter_map(|(_, pods)| *pods)));
    filter_vxlan(&mut table, ip, inputs);
    if let Some(own_pods) = *own_pods {
        table.add_set("pods", Set::networks(address, pods.iter().copied().chain([own_pods])));
        table.add_set("nodes", Set::exact(&[address], nodes.iter().copied()));
        keep_sources(&mut table, ip, own_pods);
        mark_packets(&mut table, ip, own_pods);
    }
    clamp_mss(&mut table, inputs.device);
    table
}

/// A pod's packet leaves its node under the node's address, so only the sending node can tell it from the node's own.
fn filter_vxlan(table: &mut Table, ip: IpFamily, &Inputs { own, device, own_pods, .. }: &Inputs<'_>) {
    let vni = |len| raw(PayloadBase::TH, 96, len);
    let from_pods = || meta(MetaKey::Iifname).is(POD_LINKS);
    let dropped = |common: &Rule, condition| [common.clone(), vec![condition, DROP]].concat();

    let any = vec![header("udp", "dport").is_in("vxlan_ports"), vni(8).is(u16::from(VxlanListener::VNI_PREFIX))];
    // A machine may be the router or the bridge between two others. But what a Service relays may be a pod's.
    let forged = [from_pods(), ct("status", None).has_any(&["dnat"]), ip.saddr().is_not_in("vxlan_senders")];
    table.add_filter_chain("vxlan_forward", NfHook::Forward, -20, forged.map(|it| dropped(&any, it)).into());

    let ours = vec![header("udp", "dport").is(own.listener.port), vni(24).is(Element::Number(own.listener.vni))];
    let forged = [
        from_pods(),
        ct("status", None).has_any(&["dnat"]),
        ip.daddr().is_not(own.address),
        ip.saddr().is_not_in("tunnel_peers"),
    ];
    table.add_filter_chain("vxlan_input", NfHook::Input, -20, forged.map(|it| dropped(&ours, it)).into());

    // Otherwise a host port or a Service with that port would receive the other nodes' traffic.
    let untranslated = [any, vec![Statement::DNAT(Some(translate_to(ip.daddr())))]].concat();
    for (name, hook) in [("vxlan_prerouting", NfHook::Prerouting), ("vxlan_output", NfHook::Output)] {
        table.add_base_chain(name, (NfChainType::NAT, hook, DSTNAT - 20), vec![untranslated.clone()]);
    }

    let mut elsewhere = vec![ip.daddr().is_not(own.address)];
    elsewhere.extend(own_pods.map(|pods| ip.daddr().is_not(pods)));
    let inner = vec![
        vec![meta(MetaKey::Iifname).is_not(device), ACCEPT],
        vec![ip.saddr().is_not_in("tunnel_pods"), ip.saddr().is_not_in("tunnel_peers"), DROP],
        [elsewhere, vec![DROP]].concat(),
    ];
    table.add_filter_chain("decapsulated", NfHook::Prerouting, CONNTRACK - 10, inner);

    // The outer packet inherits the mark, and kube-proxy's would have it masqueraded, with a wrong checksum.
    let unmark = vec![meta(MetaKey::Oifname).is(device), meta(MetaKey::Mark).set_to(Expression::Number(0))];
    table.add_filter_chain("encapsulated", NfHook::Postrouting, SRCNAT + 10, vec![unmark]);
}

/// The bridge masquerades all that leaves it, and kube-proxy and portmap much of what they translate. A connection
/// takes the first translation that it meets, so one to its own address overrides them, and changes no rule of theirs.
fn keep_sources(table: &mut Table, ip: IpFamily, own_pods: IpNet) {
    // nftables cannot compare two fields, but it can look one pair up after adding another.
    table.add_set("hairpin", Set::dynamic(&[ip.address_type(); 2], 65536, 3600));
    let keep = || Statement::SNAT(Some(translate_to(ip.saddr())));
    let rules = vec![
        vec![ip.saddr().is(own_pods), concat([ip.saddr(), ip.saddr()]).add_to("hairpin")],
        vec![concat([ip.saddr(), ip.daddr()]).is_in("hairpin"), ACCEPT],
        vec![ip.saddr().is(own_pods), ip.daddr().is_in("pods"), keep()],
        vec![ip.saddr().is_in("pods"), ip.daddr().is(own_pods), keep()],
        // A Service's endpoint on a Node, such as the API server, is reached as any other host is.
        vec![ct("status", None).has_any(&["dnat"]), ACCEPT],
        vec![ip.saddr().is(own_pods), ip.daddr().is_in("nodes"), keep()],
    ];
    table.add_base_chain("keep_source", (NfChainType::NAT, NfHook::Postrouting, SRCNAT - 10), rules);
}

fn mark_packets(table: &mut Table, ip: IpFamily, own_pods: IpNet) {
    let mark = set_mark_bits(MARK);
    // A packet that will leave with a pod's address takes the tunnel. One that will have the node's needs none.
    let rules = vec![
        vec![ip.saddr().is_not(own_pods), ACCEPT],
        vec![ip.daddr().is_not_in("tunnel_peers"), ACCEPT],
        vec![ct("status", None).has_any(&["snat", "dnat"]), ACCEPT],
        vec![ip.daddr().is_in("nodes"), mark.clone()],
        vec![ct("direction", None).is("reply"), mark.clone()],
    ];
    table.add_filter_chain("mark_for_tunnel", NfHook::Prerouting, DSTNAT + 10, rules);
    // Routing is over by now, so the same bit can tell iptables which connections go to pods through a Service.
    let to_pods = vec![ct("status", None).has_any(&["dnat"]), ip.server().is_in("pods"), mark];
    table.add_filter_chain("mark_for_iptables", NfHook::Forward, -10, vec![to_pods]);
}

/// A tunnel's MTU may be below a pod's: the other end's link may be smaller, or the pod may be older than the tunnel.
/// And a client outside the cluster may never hear that its packet was too big.
fn clamp_mss(table: &mut Table, device: &str) {
    let size = TcpOption { name: "maxseg".into(), field: Some("size".into()) };
    let size = Field(Expression::Named(NamedExpression::TcpOption(size)));
    let route_mtu = Expression::Named(NamedExpression::RT(RT { key: RTKey::MTU, family: None }));
    let clamp =
        vec![meta(MetaKey::Oifname).is(device), header("tcp", "flags").has_any(&["syn"]), size.set_to(route_mtu)];
    table.add_filter_chain("clamp_mss", NfHook::Forward, -10, vec![clamp]);
}

fn translate_to(address: Field) -> NAT<'static> {
    NAT { addr: Some(address.0), family: None, port: None, flags: None }
}
