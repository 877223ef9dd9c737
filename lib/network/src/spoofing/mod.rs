//! The rules by which a pod sends only from its own addresses, and receives only what is addressed to it.
//!
//! Policies know a pod by its IP address, so they hold only with these. The table sees every bridge on the machine, and
//! leaves alone the ports that it does not list.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv6Addr};

use nftables::expr::{MetaKey, PayloadBase};
use nftables::schema::SetType::{EtherAddr, Ifname, InetService};
use nftables::stmt::Statement;
use nftables::types::{NfFamily, NfHook};

use crate::bridge_ports::{Binding, Ports};
use crate::nft::rule::{ACCEPT, DROP, IpFamily, concat, goto, header, meta, raw};
use crate::nft::{Element, Rule, Set, Table};

pub(crate) const PURPOSE: &str = "spoofing";
/// Before `br_netfilter`, so that a forged packet leaves no tracked connection.
const PRIORITY: i32 = -300;
const NEIGHBOUR_DISCOVERY: [&str; 2] = ["nd-neighbor-solicit", "nd-neighbor-advert"];

/// `isolated` has the pods that a policy selects. They take no part in broadcast or multicast, which a rule for a pod's
/// address would not match.
pub(crate) fn table(ip: IpFamily, ports: &Ports, isolated: &BTreeSet<IpAddr>) -> Table {
    let bound = ports.iter().filter_map(|(name, binding)| Some((name.as_str(), (*binding)?)));
    let bound = Vec::from_iter(bound.filter(|(_, binding)| IpFamily::of(binding.address) == ip));
    let senders = bound.iter().map(|&(name, it)| [name.into(), mac(it), it.address.into()]);
    let receivers = bound.iter().map(|&(name, it)| [name.into(), it.address.into()]);
    let not_isolated = bound.iter().filter(|(_, it)| !isolated.contains(&it.address)).map(|&(name, _)| name);
    let mut table = Table::new(NfFamily::Bridge, PURPOSE);
    table.add_set("ports", Set::exact(&[Ifname], ports.keys().map(String::as_str)));
    table.add_set("senders", Set::exact(&[Ifname, EtherAddr, ip.address_type()], senders));
    table.add_set("receivers", Set::exact(&[Ifname, ip.address_type()], receivers));
    table.add_set("not-isolated", Set::exact(&[Ifname], not_isolated));

    // A frame with a VLAN tag has another type, and so matches neither.
    let is_ip = || header("ether", "type").is(ip.name());
    let is_arp = || header("ether", "type").is("arp");
    let is_sender = |mac, address| concat([meta(MetaKey::Iifname), mac, address]).is_in("senders");
    let from_own_address = vec![is_ip(), is_sender(header("ether", "saddr"), ip.saddr()), ACCEPT];
    let (from_pod, resolution) = match ip {
        IpFamily::V4 => {
            let names_itself = vec![
                is_arp(),
                header("arp", "ptype").is("ip"),
                header("arp", "hlen").is(6),
                header("arp", "plen").is(4),
                is_sender(header("ether", "saddr"), header("arp", "saddr ip")),
                is_sender(header("arp", "saddr ether"), header("arp", "saddr ip")),
                ACCEPT,
            ];
            (vec![from_own_address, names_itself, vec![DROP]], vec![is_arp(), ACCEPT])
        }
        IpFamily::V6 => {
            let has_type = |types: &[&str]| header("icmpv6", "type").is_one_of(types.iter().copied());
            let rules = bound.iter().flat_map(|&(name, binding)| neighbour_discovery(name, binding));
            table.add_chain("neighbours", rules.chain([vec![DROP]]).collect());
            let from_pod = vec![
                vec![is_ip(), has_type(&["nd-router-advert", "nd-redirect"]), DROP],
                vec![is_ip(), has_type(&NEIGHBOUR_DISCOVERY), goto("neighbours")],
                from_own_address,
                vec![DROP],
            ];
            (from_pod, vec![is_ip(), has_type(&NEIGHBOUR_DISCOVERY), ACCEPT])
        }
    };
    table.add_chain("from-pod", from_pod);
    let is_receiver = concat([meta(MetaKey::Oifname), ip.daddr()]).is_in("receivers");
    let is_not_isolated = |key| meta(key).is_in("not-isolated");
    let to_group = || meta(MetaKey::Pkttype).is_one_of(["broadcast", "multicast"]);
    let to_pod = vec![
        vec![is_ip(), is_receiver, ACCEPT],
        resolution,
        vec![is_ip(), to_group(), is_not_isolated(MetaKey::Iifname), is_not_isolated(MetaKey::Oifname), ACCEPT],
        vec![DROP],
    ];
    table.add_chain("to-pod", to_pod);
    let to_port = || vec![meta(MetaKey::Oifname).is_in("ports"), goto("to-pod")];
    let from_port = vec![meta(MetaKey::Iifname).is_in("ports"), goto("from-pod")];
    table.add_filter_chain("prerouting", NfHook::Prerouting, PRIORITY, vec![from_port]);
    table.add_filter_chain("forward", NfHook::Forward, PRIORITY, vec![to_port()]);
    table.add_filter_chain(
        "output",
        NfHook::Output,
        PRIORITY,
        vec![vec![is_not_isolated(MetaKey::Oifname), ACCEPT], to_port()],
    );
    table
}

/// For pods on Docker's bridge or a CNI network's, which may let a pod route or hold further addresses. Only what it
/// sends to `tcp_ports` must come from its own address.
pub(crate) fn table_for_other_bridges(ports: &Ports, tcp_ports: impl Iterator<Item = u16>) -> Table {
    let mut table = Table::new(NfFamily::Bridge, PURPOSE);
    table.add_set("ports", Set::exact(&[Ifname], ports.keys().map(String::as_str)));
    table.add_set("tcp-ports", Set::exact(&[InetService], tcp_ports));
    // The kernel takes a frame with VLAN ID 0 as untagged, but the rules below would not match it.
    let vlan_id = raw(PayloadBase::LL, 112, 16).masked(0xfff);
    let is_tagged = header("ether", "type").is_one_of([0x8100, 0x88a8]);
    let mut rules = vec![vec![meta(MetaKey::Iifname).is_in("ports"), is_tagged, vlan_id.is(0), DROP]];
    for ip in [IpFamily::V4, IpFamily::V6] {
        let (names, senders) = (format!("ports-{}", ip.name()), format!("senders-{}", ip.name()));
        let in_family = ports.iter().filter(|(_, binding)| binding.is_none_or(|it| IpFamily::of(it.address) == ip));
        let bound = in_family.clone().filter_map(|(name, it)| Some([name.as_str().into(), (*it)?.address.into()]));
        table.add_set(&names, Set::exact(&[Ifname], in_family.map(|(name, _)| name.as_str())));
        table.add_set(&senders, Set::exact(&[Ifname, ip.address_type()], bound));
        rules.push(vec![
            meta(MetaKey::Iifname).is_in(&names),
            header("ether", "type").is(ip.name()),
            header("tcp", "dport").is_in("tcp-ports"),
            concat([meta(MetaKey::Iifname), ip.saddr()]).is_not_in(&senders),
            DROP,
        ]);
    }
    table.add_filter_chain("prerouting", NfHook::Prerouting, PRIORITY, rules);
    table
}

/// A pod solicits from its own or its link-local address, and advertises only those. nft 1.0.6 has no name for the
/// advertised address, and so cannot look it up in a set.
fn neighbour_discovery(port: &str, binding: Binding) -> Vec<Rule> {
    let IpAddr::V6(address) = binding.address else { return Vec::new() };
    let [a, b, c, d, e, f] = binding.mac;
    let own = [address, Ipv6Addr::from([0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f])];
    let rule = |kind, more: Option<Statement<'static>>| {
        let sender = [
            meta(MetaKey::Iifname).is(port),
            header("ether", "saddr").is(mac(binding)),
            IpFamily::V6.saddr().is_one_of(own.map(IpAddr::from)),
            header("icmpv6", "type").is(kind),
        ];
        sender.into_iter().chain(more).chain([ACCEPT]).collect()
    };
    let advertises = |address: Ipv6Addr| Some(raw(PayloadBase::TH, 64, 128).is(&*format!("{:#x}", address.to_bits())));
    let [solicit, advert] = NEIGHBOUR_DISCOVERY;
    vec![rule(solicit, None), rule(advert, advertises(own[0])), rule(advert, advertises(own[1]))]
}

fn mac(binding: Binding) -> Element {
    binding.mac.map(|byte| format!("{byte:02x}")).join(":").as_str().into()
}

#[cfg(test)]
mod tests;
