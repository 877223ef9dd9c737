//! One owner's VXLAN device. It learns nothing and floods nothing: each peer has a fixed neighbour entry and a fixed
//! forwarding entry.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::{fs, io};

use ipnet::IpNet;
use rtnetlink::LinkVxlan;
use rtnetlink::packet_route::AddressFamily;
use rtnetlink::packet_route::address::AddressHeaderFlags;
use rtnetlink::packet_route::link::LinkAttribute;
use rtnetlink::packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState,
};

use super::paths::{Endpoint, Mac, Tunnel};
use crate::netlink::{Netlink, deleted, io_error, list};

pub(super) const PREFIX: &str = "mesolet-vx";

pub(super) struct Device {
    index: u32,
    neighbours: BTreeMap<IpAddr, Mac>,
    /// A MAC address stands for its whole entry, since it is derived from the rest.
    forwarded: BTreeSet<Mac>,
}

pub(super) fn name(tag: u16) -> String {
    format!("{PREFIX}{tag:04x}")
}

/// Its entries and the routes through it go with it.
pub(super) async fn remove(netlink: &Netlink, tag: u16) -> io::Result<()> {
    let Some(link) = netlink.link_named(&name(tag)).await? else { return Ok(()) };
    deleted(netlink.link().del(link.header.index).execute().await)
}

impl Device {
    /// Adopts the device if it is the right one, and otherwise makes it.
    pub(super) async fn open(netlink: &Netlink, tag: u16, own: Endpoint, mtu: u16) -> io::Result<Self> {
        let (name, mac) = (name(tag), own.mac().to_vec());
        let found = netlink.link_named(&name).await?;
        if !found.is_some_and(|link| link.attributes.contains(&LinkAttribute::Address(mac.clone()))) {
            remove(netlink, tag).await?;
            let link = LinkVxlan::new(&name, own.listener.vni).port(own.listener.port).learning(false).address(mac);
            let link = match own.address {
                IpAddr::V4(address) => link.local(address),
                IpAddr::V6(address) => link.local6(address),
            };
            netlink.link().add(link.build()).execute().await.map_err(io_error)?;
        }
        let index = netlink.link_named(&name).await?.ok_or(io::ErrorKind::NotFound)?.header.index;
        let settings = rtnetlink::LinkUnspec::new_with_index(index).mtu(mtu.into()).up();
        netlink.link().set(settings.build()).execute().await.map_err(io_error)?;
        // Masquerading takes its address from the outgoing link, and peers accept only this one.
        let mut address = netlink.address().add(index, own.address, IpNet::from(own.address).prefix_len()).replace();
        address.message_mut().header.flags = AddressHeaderFlags::Nodad;
        address.execute().await.map_err(io_error)?;

        let mut device = Self { index, neighbours: BTreeMap::new(), forwarded: BTreeSet::new() };
        let family = if own.address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
        for family in [family, AddressFamily::Bridge] {
            for entry in list(netlink.neighbours().get().set_address_family(family).execute()).await? {
                device.adopt(&entry);
            }
        }
        Ok(device)
    }

    fn adopt(&mut self, NeighbourMessage { header, attributes, .. }: &NeighbourMessage) {
        if header.ifindex != self.index || u16::from(header.state) & u16::from(NeighbourState::Permanent) == 0 {
            return;
        }
        let (mut mac, mut gateway) = (None, None);
        for attribute in attributes {
            match attribute {
                NeighbourAttribute::LinkLayerAddress(bytes) => mac = Mac::try_from(&bytes[..]).ok(),
                NeighbourAttribute::Destination(NeighbourAddress::Inet(it)) => gateway = Some(IpAddr::from(*it)),
                NeighbourAttribute::Destination(NeighbourAddress::Inet6(it)) => gateway = Some(IpAddr::from(*it)),
                _ => {}
            }
        }
        match header.family {
            AddressFamily::Bridge => self.forwarded.extend(mac),
            _ => self.neighbours.extend(gateway.zip(mac)),
        }
    }

    pub(super) fn index(&self) -> u32 {
        self.index
    }

    /// Sends only the differences.
    pub(super) async fn sync(&mut self, netlink: &Netlink, tunnels: &[Tunnel]) -> io::Result<()> {
        let (entries, index) = (netlink.neighbours(), self.index);
        let forwarding = |mac: &Mac| entries.add_bridge(index, mac).flags(NeighbourFlags::Own);
        let endpoints = BTreeMap::from_iter(tunnels.iter().map(|tunnel| (tunnel.to.mac(), tunnel.to)));
        let neighbours = BTreeMap::from_iter(tunnels.iter().map(|tunnel| (tunnel.gateway, tunnel.to.mac())));
        for (mac, Endpoint { address, listener }) in endpoints.iter().filter(|it| !self.forwarded.contains(it.0)) {
            let mut entry = forwarding(mac).destination(*address).replace();
            let listener = [NeighbourAttribute::Port(listener.port), NeighbourAttribute::Vni(listener.vni)];
            entry.message_mut().attributes.extend(listener);
            entry.execute().await.map_err(io_error)?;
        }
        for (&gateway, mac) in neighbours.iter().filter(|&(gateway, mac)| self.neighbours.get(gateway) != Some(mac)) {
            entries.add(index, gateway).link_layer_address(mac).replace().execute().await.map_err(io_error)?;
        }
        for &gateway in self.neighbours.keys().filter(|gateway| !neighbours.contains_key(gateway)) {
            deleted(entries.del(entries.add(index, gateway).message_mut().clone()).execute().await)?;
        }
        for mac in self.forwarded.iter().filter(|mac| !endpoints.contains_key(*mac)) {
            deleted(entries.del(forwarding(mac).message_mut().clone()).execute().await)?;
        }
        (self.neighbours, self.forwarded) = (neighbours, endpoints.into_keys().collect());
        Ok(())
    }
}

/// A peer's own packets to pods arrive by VXLAN, while the route back to the peer does not use it, so a strict reverse
/// path filter would drop them. The firewall checks their source instead. This changes no other link.
pub(super) fn loosen_reverse_path_filter(tag: u16) -> io::Result<()> {
    let path = format!("/proc/sys/net/ipv4/conf/{}/rp_filter", name(tag));
    fs::write(&path, "2").map_err(|error| io::Error::new(error.kind(), format!("cannot set {path} to 2: {error}")))
}
