//! Listing, adding and removing routes through rtnetlink, so that agents need no `ip` program.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, OwnedFd};

use ipnet::IpNet;
use nix::libc;
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket};

/// Marks mesolet's routes: `ip route show proto 109`.
const PROTOCOL: u8 = 109;
const HEADER: usize = 16;
const ROUTE_HEADER: usize = 12;
/// The kernel puts at most 32 KiB in a datagram.
const DATAGRAM: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Route {
    pub(crate) to: IpNet,
    pub(crate) via: IpAddr,
}

/// The main table's routes of one metric, which tells one owner's from another's.
pub(crate) struct Table {
    socket: OwnedFd,
    metric: u32,
}

impl Table {
    pub(crate) fn open(metric: u32) -> io::Result<Self> {
        let socket = socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, SockProtocol::NetlinkRoute)?;
        Ok(Self { socket, metric })
    }

    pub(crate) fn list(&self) -> io::Result<BTreeSet<Route>> {
        let mut routes = BTreeSet::new();
        self.ask(libc::RTM_GETROUTE, libc::NLM_F_DUMP, &[0; ROUTE_HEADER], |body| routes.extend(self.decode(body)))?;
        Ok(routes)
    }

    pub(crate) fn add(&self, route: Route) -> io::Result<()> {
        self.ask(
            libc::RTM_NEWROUTE,
            libc::NLM_F_ACK | libc::NLM_F_CREATE | libc::NLM_F_EXCL,
            &self.encode(route),
            |_| (),
        )
    }

    pub(crate) fn remove(&self, route: Route) -> io::Result<()> {
        self.ask(libc::RTM_DELROUTE, libc::NLM_F_ACK, &self.encode(route), |_| ())
    }

    fn encode(&self, route: Route) -> Vec<u8> {
        let octets = |address| match address {
            IpAddr::V4(address) => address.octets().to_vec(),
            IpAddr::V6(address) => address.octets().to_vec(),
        };
        let family = if route.via.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 } as u8;
        let mut body = vec![family, route.to.prefix_len(), 0, 0];
        body.extend([libc::RT_TABLE_MAIN, PROTOCOL, libc::RT_SCOPE_UNIVERSE, libc::RTN_UNICAST, 0, 0, 0, 0]);
        for (kind, value) in [
            (libc::RTA_DST, octets(route.to.addr())),
            (libc::RTA_GATEWAY, octets(route.via)),
            (libc::RTA_PRIORITY, self.metric.to_ne_bytes().to_vec()),
        ] {
            body.extend((value.len() as u16 + 4).to_ne_bytes().into_iter().chain(kind.to_ne_bytes()).chain(value));
        }
        body
    }

    fn decode(&self, body: &[u8]) -> Option<Route> {
        let (&[_, prefix, _, _, libc::RT_TABLE_MAIN, PROTOCOL, ..], mut rest) =
            body.split_first_chunk::<ROUTE_HEADER>()?
        else {
            return None;
        };
        let address = |bytes: &[u8]| {
            <[u8; 4]>::try_from(bytes).map(IpAddr::from).or(<[u8; 16]>::try_from(bytes).map(IpAddr::from))
        };
        let (mut to, mut via, mut ours) = (None, None, false);
        while let &[a, b, c, d, ..] = rest {
            let length = usize::from(u16::from_ne_bytes([a, b]));
            let value = rest.get(4..length)?;
            match u16::from_ne_bytes([c, d]) {
                libc::RTA_DST => to = address(value).ok(),
                libc::RTA_GATEWAY => via = address(value).ok(),
                libc::RTA_PRIORITY => ours = value == self.metric.to_ne_bytes(),
                _ => {}
            }
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
        ours.then_some(Route { to: IpNet::new(to?, prefix).ok()?, via: via? })
    }

    /// The kernel answers inside `send`, so `recv` does not wait.
    fn ask(&self, kind: u16, flags: libc::c_int, body: &[u8], mut each: impl FnMut(&[u8])) -> io::Result<()> {
        let (length, flags) = ((HEADER + body.len()) as u32, (flags | libc::NLM_F_REQUEST) as u16);
        let request = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], body].concat();
        send(self.socket.as_raw_fd(), &request, MsgFlags::empty())?;
        let mut datagram = vec![0; DATAGRAM];
        loop {
            let received = recv(self.socket.as_raw_fd(), &mut datagram, MsgFlags::empty())?;
            let mut rest = &datagram[..received];
            while let &[a, b, c, d, e, f, ..] = rest {
                let length = u32::from_ne_bytes([a, b, c, d]) as usize;
                let body = rest.get(HEADER..length).ok_or(io::ErrorKind::InvalidData)?;
                if matches!(u16::from_ne_bytes([e, f]).into(), libc::NLMSG_DONE | libc::NLMSG_ERROR) {
                    return match body.first_chunk().map_or(0, |code| i32::from_ne_bytes(*code)) {
                        0 => Ok(()),
                        code => Err(io::Error::from_raw_os_error(-code)),
                    };
                }
                each(body);
                rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}
