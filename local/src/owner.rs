//! Which user is at the other end of a loopback connection. Whoever can call a master can run programs as its
//! agent's user, so an embedded one answers only to its own.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;

use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket};
use nix::unistd::Uid;
use tokio::net::TcpStream;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
/// `nlmsghdr` and `inet_diag_req_v2`.
const REQUEST_SIZE: u32 = 16 + 56;
/// Offsets of `idiag_state` and `idiag_uid` in the answer.
const STATE: usize = 16 + 1;
const UID: usize = 16 + 64;
const ESTABLISHED: u8 = 1;

pub(crate) fn is_ours(stream: &TcpStream) -> bool {
    match peer_uid(stream) {
        Ok(uid) => uid == Uid::effective() || uid.is_root(),
        Err(error) => {
            tracing::debug!(%error, "cannot tell whose connection this is");
            false
        }
    }
}

fn peer_uid(stream: &TcpStream) -> io::Result<Uid> {
    let (SocketAddr::V4(peer), SocketAddr::V4(local)) = (stream.peer_addr()?, stream.local_addr()?) else {
        return Err(io::ErrorKind::Unsupported.into());
    };
    let mut request = Vec::new();
    request.extend(REQUEST_SIZE.to_ne_bytes());
    request.extend(SOCK_DIAG_BY_FAMILY.to_ne_bytes());
    request.extend((libc::NLM_F_REQUEST as u16).to_ne_bytes());
    request.extend([0; 8]); // sequence number and port
    request.extend([libc::AF_INET as u8, libc::IPPROTO_TCP as u8, 0, 0]);
    request.extend([0xff; 4]); // any state
    request.extend([peer.port(), local.port()].iter().flat_map(|port| port.to_be_bytes()));
    for ip in [peer.ip(), local.ip()] {
        request.extend(ip.octets().into_iter().chain([0; 12]));
    }
    request.extend([0; 4]); // any interface
    request.extend([0xff; 8]); // no cookie

    let mut answer = [0; 512];
    let asked =
        socket(AddressFamily::Netlink, SockType::Datagram, SockFlag::SOCK_CLOEXEC, SockProtocol::NetlinkSockDiag)
            .and_then(|netlink| {
                send(netlink.as_raw_fd(), &request, MsgFlags::empty())?;
                recv(netlink.as_raw_fd(), &mut answer, MsgFlags::MSG_DONTWAIT)
            });
    // A socket that its owner has closed reads as root's, so only an established one counts.
    if asked.is_ok() && answer[4..6] == SOCK_DIAG_BY_FAMILY.to_ne_bytes() && answer[STATE] == ESTABLISHED {
        let uid = [answer[UID], answer[UID + 1], answer[UID + 2], answer[UID + 3]];
        return Ok(Uid::from_raw(u32::from_ne_bytes(uid)));
    }
    // Kernels without the tcp_diag module have only this table, which takes milliseconds to read.
    let [peer, local] =
        [peer, local].map(|end| format!("{:08X}:{:04X}", u32::from_ne_bytes(end.ip().octets()), end.port()));
    let table = std::fs::read_to_string("/proc/net/tcp")?;
    let uid = table.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, from, to, "01", _, _, _, uid, ..] if from == peer && to == local => uid.parse().ok(),
        _ => None,
    });
    uid.map(Uid::from_raw).ok_or_else(|| io::ErrorKind::NotConnected.into())
}
