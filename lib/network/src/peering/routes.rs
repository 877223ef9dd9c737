//! One owner's routes: to the other nodes' pods in the main table, and to the addresses of VXLAN peers in a table of
//! its own, which only pods' marked packets use.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::route::{
    RouteAddress, RouteAttribute, RouteFlags, RouteHeader, RouteMessage, RouteMetric, RouteProtocol, RouteType,
};
use rtnetlink::packet_route::rule::{RuleAction, RuleAttribute, RuleMessage};
use rtnetlink::{IpVersion, RouteMessageBuilder};
use tracing::info;

use crate::netlink::{Netlink, deleted, io_error, list};

/// Marks mesolet's routes and routing rules: `ip route show proto 109`.
const PROTOCOL: RouteProtocol = RouteProtocol::Other(109);
/// The bit of a packet's mark that selects the owner's table. kube-proxy has 0x4000 and 0x8000, and portmap 0x2000.
pub(super) const MARK: u32 = 0x1000;
/// High, so that a route of the operator's to the same pods wins.
const BASE_METRIC: u32 = 10_000;
const BASE_TABLE: u32 = 109 << 16;
const MAIN_TABLE: u32 = RouteHeader::RT_TABLE_MAIN as u32;
const RULE_PRIORITY: u32 = 109;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Destination {
    Pods(IpNet),
    /// For packets with the [`MARK`].
    Peer(IpAddr),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct NextHop {
    pub(super) via: IpAddr,
    /// For the machine's own connections.
    pub(super) source: Option<IpAddr>,
    /// The VXLAN device's index, and the tunnel's MTU.
    pub(super) tunnel: Option<(u32, u32)>,
}

pub(super) type RouteMap = BTreeMap<Destination, NextHop>;

/// Each owner on a machine has a metric and a table of its own.
pub(super) struct Routes {
    metric: u32,
    table: u32,
    /// What the kernel has. `None` if it must be read.
    present: Option<RouteMap>,
    /// These are not tried again until the kernel is read again.
    refused: BTreeMap<Destination, (NextHop, io::Error)>,
}

impl Routes {
    pub(super) fn new(tag: u16) -> Self {
        let tag = u32::from(tag);
        Self { metric: BASE_METRIC + tag, table: BASE_TABLE + tag, present: None, refused: BTreeMap::new() }
    }

    pub(super) fn forget(&mut self) {
        self.present = None;
        self.refused.clear();
    }

    /// Sends only the differences. A route that changes is replaced in one step.
    pub(super) async fn sync(&mut self, netlink: &Netlink, wanted: &RouteMap) -> io::Result<()> {
        let mut present = match self.present.take() {
            Some(present) => present,
            None => all(netlink).await?.iter().filter_map(|message| self.decode(message)).collect(),
        };
        self.refused.retain(|to, (hop, _)| wanted.get(to) == Some(hop));
        for (&to, &hop) in wanted {
            if present.get(&to) == Some(&hop) || self.refused.contains_key(&to) {
                continue;
            }
            if let Err(error) = netlink.route().add(self.encode(to, Some(hop))?).replace().execute().await {
                self.refused.insert(to, (hop, io_error(error)));
                continue;
            }
            present.insert(to, hop);
            match (to, hop.tunnel) {
                (Destination::Pods(pods), None) => info!("pods in {pods} are reached through {}", hop.via),
                (Destination::Pods(pods), Some((_, mtu))) => info!("pods in {pods} are reached by VXLAN, MTU {mtu}"),
                (Destination::Peer(_), _) => {}
            }
        }
        for (to, _) in Vec::from_iter(present.extract_if(.., |to, hop| wanted.get(to) != Some(hop))) {
            deleted(netlink.route().del(self.encode(to, None)?).execute().await)?;
        }
        self.present = Some(present);
        Ok(())
    }

    pub(super) fn refusal(&self, to: Destination) -> Option<&io::Error> {
        self.refused.get(&to).map(|(_, error)| error)
    }

    /// Keeps the rule that sends marked packets from `pods` to the owner's table, or removes it. The rule names the
    /// source too, because an encapsulated packet inherits the mark.
    pub(super) async fn sync_rule(&self, netlink: &Netlink, pods: Option<IpNet>) -> io::Result<()> {
        let mut missing = pods;
        for version in [IpVersion::V4, IpVersion::V6] {
            // A kernel may lack IPv6, or routing rules.
            let rules = list(netlink.rule().get(version).execute()).await.unwrap_or_default();
            for rule in rules.into_iter().filter(|rule| rule.attributes.contains(&RuleAttribute::Table(self.table))) {
                let is_for = |pods: &mut IpNet| {
                    rule.attributes.contains(&RuleAttribute::Source(pods.addr()))
                        && rule.header.src_len == pods.prefix_len()
                };
                if missing.take_if(is_for).is_none() {
                    deleted(netlink.rule().del(rule).execute().await)?;
                }
            }
        }
        let Some(pods) = missing else { return Ok(()) };
        let mut request = netlink.rule().add().table_id(self.table).priority(RULE_PRIORITY).fw_mark(MARK);
        let RuleMessage { header, attributes, .. } = request.message_mut();
        header.family = if pods.addr().is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
        (header.src_len, header.action) = (pods.prefix_len(), RuleAction::ToTable);
        attributes.extend([
            RuleAttribute::Source(pods.addr()),
            RuleAttribute::FwMask(MARK),
            RuleAttribute::Protocol(PROTOCOL),
        ]);
        request.execute().await.map_err(io_error)
    }

    fn encode(&self, to: Destination, hop: Option<NextHop>) -> io::Result<RouteMessage> {
        let (table, to) = match to {
            Destination::Pods(pods) => (MAIN_TABLE, pods),
            Destination::Peer(address) => (self.table, address.into()),
        };
        let route = RouteMessageBuilder::<IpAddr>::new().protocol(PROTOCOL).priority(self.metric).table_id(table);
        let mut route = route.destination_prefix(to.addr(), to.prefix_len()).map_err(io::Error::other)?;
        let Some(NextHop { via, source, tunnel }) = hop else { return Ok(route.build()) };
        route = route.gateway(via).map_err(io::Error::other)?;
        if let Some(source) = source {
            route = route.pref_source(source).map_err(io::Error::other)?;
        }
        if let Some((device, mtu)) = tunnel {
            route = route.output_interface(device).onlink();
            route.get_mut().attributes.push(RouteAttribute::Metrics(vec![RouteMetric::Mtu(mtu)]));
        }
        Ok(route.build())
    }

    /// `None` for a route of another owner.
    fn decode(&self, message: &RouteMessage) -> Option<(Destination, NextHop)> {
        let RouteMessage { header, attributes, .. } = message;
        if header.protocol != PROTOCOL || !attributes.contains(&RouteAttribute::Priority(self.metric)) {
            return None;
        }
        let (mut via, mut source, mut device, mut mtu) = (None, None, None, 0);
        for attribute in attributes {
            match attribute {
                RouteAttribute::Gateway(address) => via = ip_of(address),
                RouteAttribute::PrefSource(address) => source = ip_of(address),
                RouteAttribute::Oif(index) if header.flags.contains(RouteFlags::Onlink) => device = Some(*index),
                RouteAttribute::Metrics(metrics) => {
                    if let [RouteMetric::Mtu(value)] = metrics[..] {
                        mtu = value;
                    }
                }
                _ => {}
            }
        }
        let to = match (header.table, destination(message)?) {
            (RouteHeader::RT_TABLE_MAIN, pods) => Destination::Pods(pods),
            (_, peer) if attributes.contains(&RouteAttribute::Table(self.table)) => Destination::Peer(peer.addr()),
            _ => return None,
        };
        Some((to, NextHop { via: via?, source, tunnel: device.map(|device| (device, mtu)) }))
    }
}

/// The networks that a link reaches with no router. A default route says nothing about who is on the link.
pub(super) async fn on_link(netlink: &Netlink, link: u32) -> io::Result<Vec<IpNet>> {
    let is_on_link = |RouteMessage { header, attributes, .. }: &&RouteMessage| {
        (header.table, header.kind) == (RouteHeader::RT_TABLE_MAIN, RouteType::Unicast)
            && attributes.contains(&RouteAttribute::Oif(link))
            && !attributes.iter().any(|it| matches!(it, RouteAttribute::Gateway(_) | RouteAttribute::Via(_)))
    };
    Ok(all(netlink).await?.iter().filter(is_on_link).filter_map(destination).collect())
}

async fn all(netlink: &Netlink) -> io::Result<Vec<RouteMessage>> {
    list(netlink.route().get(RouteMessage::default()).execute()).await
}

fn destination(message: &RouteMessage) -> Option<IpNet> {
    message.attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Destination(to) => IpNet::new(ip_of(to)?, message.header.destination_prefix_length).ok(),
        _ => None,
    })
}

fn ip_of(address: &RouteAddress) -> Option<IpAddr> {
    match *address {
        RouteAddress::Inet(address) => Some(address.into()),
        RouteAddress::Inet6(address) => Some(address.into()),
        _ => None,
    }
}
