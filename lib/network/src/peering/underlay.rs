//! What this machine's own network looks like.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, UdpSocket};

use ipnet::IpNet;
use rtnetlink::packet_route::address::AddressAttribute;
use rtnetlink::packet_route::link::{LinkAttribute, LinkFlags};

use super::{routes, vxlan};
use crate::announcement::MAX_SUBNETS;
use crate::mtu::ETHERNET_MTU;
use crate::netlink::{Netlink, list};

pub(super) struct Underlay {
    /// The address by which peers know this machine.
    pub(super) address: IpAddr,
    /// False behind a NAT.
    pub(super) has_address: bool,
    /// What the link with that address reaches with no router.
    pub(super) subnets: Vec<IpNet>,
    pub(super) mtu: u16,
    local_addresses: BTreeSet<IpAddr>,
}

impl Underlay {
    pub(super) async fn read(netlink: &Netlink, address: IpAddr) -> io::Result<Self> {
        let (subnets, local_addresses) = (Vec::new(), BTreeSet::new());
        let mut underlay = Self { address, has_address: false, subnets, mtu: ETHERNET_MTU, local_addresses };
        let mut holders = Vec::new();
        for message in list(netlink.address().get().execute()).await? {
            // On a point-to-point link, `Address` is the other end's.
            let own = message.attributes.iter().fold(None, |own, attribute| match *attribute {
                AddressAttribute::Local(local) => Some(local),
                AddressAttribute::Address(local) => own.or(Some(local)),
                _ => own,
            });
            underlay.local_addresses.extend(own);
            if own == Some(address) {
                holders.extend(list(netlink.link().get().match_index(message.header.index).execute()).await?);
            }
        }
        let is_vxlan =
            |it: &LinkAttribute| matches!(it, LinkAttribute::IfName(name) if name.starts_with(vxlan::PREFIX));
        let Some(link) = holders.iter().find(|link| !link.attributes.iter().any(is_vxlan)) else { return Ok(underlay) };
        underlay.has_address = true;
        if link.header.flags.contains(LinkFlags::Loopback) {
            return Ok(underlay);
        }
        for attribute in &link.attributes {
            if let LinkAttribute::Mtu(mtu) = *attribute {
                underlay.mtu = mtu.try_into().unwrap_or(u16::MAX);
            }
        }
        // A VPN's link has no neighbours, and picks the receiver by the packet's own destination.
        if !link.header.flags.intersects(LinkFlags::Noarp | LinkFlags::Pointopoint) {
            underlay.subnets = IpNet::aggregate(&routes::on_link(netlink, link.header.index).await?);
            underlay.subnets.retain(|subnet| subnet.addr().is_ipv4() == address.is_ipv4());
            underlay.subnets.sort_by_key(|subnet| !subnet.contains(&address));
            underlay.subnets.truncate(MAX_SUBNETS);
        }
        Ok(underlay)
    }

    /// A node with such an address has its pods on a bridge of this machine, and needs no route.
    pub(super) fn is_local(&self, address: IpAddr) -> bool {
        address.is_loopback() || self.local_addresses.contains(&address)
    }
}

/// The address from which this machine sends to `to`. Connecting a UDP socket sends nothing.
pub(super) fn source_for(to: IpAddr) -> Option<IpAddr> {
    let any = if to.is_ipv4() { IpAddr::from([0; 4]) } else { IpAddr::from([0_u8; 16]) };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect((to, 9)).ok()?;
    Some(socket.local_addr().ok()?.ip()).filter(|source| !source.is_loopback())
}
