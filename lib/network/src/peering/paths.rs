//! Chooses the path to each peer. Both ends choose from the same two announcements, so they agree.

use std::net::{IpAddr, Ipv6Addr};

use ipnet::IpNet;
use sha2::{Digest, Sha256};

use crate::announcement::{Announcement, VxlanListener};
use crate::mtu::inner_mtu;

pub(super) type Mac = [u8; 6];

/// Another machine: a Node, or one that has no pods and must reach them.
#[derive(Clone, Copy)]
pub(super) struct Machine<'a> {
    pub(super) address: IpAddr,
    pub(super) pods: Option<IpNet>,
    pub(super) announcement: Option<&'a Announcement>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Path {
    Direct,
    Vxlan(Tunnel),
    /// The peer has announced nothing, or one end takes no VXLAN. A direct route is tried.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Tunnel {
    pub(super) to: Endpoint,
    /// The next hop of its routes. It only selects a neighbour entry, and no packet holds it.
    pub(super) gateway: IpAddr,
    pub(super) mtu: u16,
}

/// A machine's VXLAN device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Endpoint {
    pub(super) address: IpAddr,
    pub(super) listener: VxlanListener,
}

impl Path {
    pub(super) fn between(address: IpAddr, own: &Announcement, peer: Machine<'_>) -> Self {
        let Some(other) = peer.announcement else { return Self::Unknown };
        if own.is_on_link(peer.address) && other.is_on_link(address) {
            return Self::Direct;
        }
        let (Some(_), Some(listener)) = (own.vxlan, other.vxlan) else { return Self::Unknown };
        let to = Endpoint { address: peer.address, listener };
        let gateway = match peer.address {
            // Two nodes on one machine have one address, and two ranges.
            IpAddr::V4(_) => peer.pods.map_or(peer.address, |pods| pods.network()),
            // IPv6 refuses a gateway that a route on another link covers.
            IpAddr::V6(_) => {
                let suffix = to.mac().into_iter().fold(0, |bits, byte| bits << 8 | u128::from(byte));
                Ipv6Addr::from_bits(0xfe80 << 112 | suffix).into()
            }
        };
        Self::Vxlan(Tunnel { to, gateway, mtu: inner_mtu(address, own.mtu.min(other.mtu)) })
    }

    pub(super) fn tunnel(self) -> Option<Tunnel> {
        if let Self::Vxlan(tunnel) = self { Some(tunnel) } else { None }
    }
}

impl Endpoint {
    /// Derived from the rest, so that it need not be announced or learnt.
    pub(super) fn mac(self) -> Mac {
        let VxlanListener { port, vni } = self.listener;
        let digest = Sha256::digest(format!("{} {port} {vni}", self.address));
        // Unicast, and locally administered.
        [digest[0] & !1 | 2, digest[1], digest[2], digest[3], digest[4], digest[5]]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The MTU of the tunnel between 10.0.0.1 and 10.0.1.1 in each direction, or `None` for a direct route.
    fn mtus(ends: [(&[&str], u16); 2]) -> [Option<u16>; 2] {
        let addresses = [[10, 0, 0, 1], [10, 0, 1, 1]].map(IpAddr::from);
        let announced = ends.map(|(subnets, mtu)| {
            let subnets = subnets.iter().map(|subnet| subnet.parse().unwrap()).collect();
            Announcement::new(subnets, mtu, Some(VxlanListener::new(1, 8473)))
        });
        [(0, 1), (1, 0)].map(|(own, other)| {
            let peer = Machine { address: addresses[other], pods: None, announcement: Some(&announced[other]) };
            Path::between(addresses[own], &announced[own], peer).tunnel().map(|tunnel| tunnel.mtu)
        })
    }

    #[test]
    fn a_route_is_direct_only_if_each_end_has_the_other_on_its_link() {
        let both: (&[&str], u16) = (&["10.0.0.0/16"], 1500);
        assert_eq!(mtus([both, both]), [None; 2]);
        for narrower in [&["10.0.1.0/24"][..], &["10.0.1.254/32"], &[]] {
            assert_eq!(mtus([both, (narrower, 1500)]), [Some(1450); 2]);
        }
    }

    #[test]
    fn a_tunnel_fits_the_smaller_link() {
        assert_eq!(mtus([(&[], 9000), (&[], 1460)]), [Some(1410); 2]);
    }
}
