//! The test's own sockets, inside pods and hosts.
//!
//! A packet that must not arrive is marked in its IP header, and every receiver watches for the mark on raw sockets.
//! So a leak shows even if it is one SYN that gets no answer, and a denied connection needs no timeout.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddrV4, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use mesolet_integration::NetworkNamespace;
use nix::libc::linger;
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, SockaddrIn, connect, recv, setsockopt, socket, sockopt,
};

use super::model::Protocol;

/// A type of service that nothing else in the cluster uses.
const MARK: u8 = 0x2c;
/// Only a connection that fails waits this long.
const TIMEOUT: Duration = Duration::from_secs(3);

/// A pod or a host, listening on some ports with both protocols.
pub(super) struct Endpoint {
    pub(super) network: NetworkNamespace,
    pub(super) address: Ipv4Addr,
    listeners: Vec<(u16, TcpListener, UdpSocket)>,
    raw: [OwnedFd; 2],
}

/// A marked packet that has arrived.
pub(super) struct Leak {
    pub(super) protocol: Protocol,
    pub(super) source: SocketAddrV4,
    pub(super) port: u16,
}

/// Both ends of a connection: the client's, then the server's.
pub(super) enum Open<'a> {
    Tcp(TcpStream, TcpStream),
    Udp(UdpSocket, &'a UdpSocket, std::net::SocketAddr),
}

impl Endpoint {
    pub(super) fn new(network: NetworkNamespace, address: Ipv4Addr, ports: &[u16]) -> Self {
        let listen = |&port| {
            let (tcp, udp) = (TcpListener::bind((address, port)).unwrap(), UdpSocket::bind((address, port)).unwrap());
            setsockopt(&tcp, sockopt::ReceiveTimeout, &nix::sys::time::TimeVal::new(TIMEOUT.as_secs() as _, 0))
                .unwrap();
            udp.set_read_timeout(Some(TIMEOUT)).unwrap();
            (port, tcp, udp)
        };
        let raw = |protocol| {
            let raw = new_socket(SockType::Raw, protocol);
            setsockopt(&raw, sockopt::RcvBufForce, &(32 << 20)).unwrap();
            raw
        };
        let (listeners, raw) =
            network.enter(|| (ports.iter().map(listen).collect(), [SockProtocol::Tcp, SockProtocol::Udp].map(raw)));
        Self { network, address, listeners, raw }
    }

    /// Dials `target` from the calling thread's namespace, accepts it on `port` here, and sends data both ways.
    pub(super) fn open(
        &self,
        protocol: Protocol,
        target: SocketAddrV4,
        port: u16,
        timeout: Option<Duration>,
    ) -> io::Result<Open<'_>> {
        let (_, tcp, udp) = self.listeners.iter().find(|(own, ..)| *own == port).unwrap();
        let token = token();
        let open = if protocol == Protocol::Tcp {
            let mut client = prepare(TcpStream::connect_timeout(&target.into(), timeout.unwrap_or(TIMEOUT))?)?;
            client.write_all(&token)?;
            // Leaked and abandoned connections may be ahead in the queue.
            loop {
                let mut server = prepare(tcp.accept()?.0)?;
                if expect(token, |bytes| server.read_exact(bytes)).is_ok() {
                    break Open::Tcp(client, server);
                }
            }
        } else {
            let client = udp_to(target);
            client.send(&token)?;
            let from = receive(udp, token)?;
            Open::Udp(client, udp, from)
        };
        open.exchange().map(|()| open)
    }

    /// The marked packets since the last call.
    pub(super) fn leaks(&self) -> Vec<Leak> {
        let (mut leaks, mut packet) = (Vec::new(), [0; 24]);
        for (raw, protocol) in self.raw.iter().zip(Protocol::BOTH) {
            while recv(raw.as_raw_fd(), &mut packet, MsgFlags::empty()).is_ok() {
                let port = |at: usize| u16::from_be_bytes([packet[at], packet[at + 1]]);
                let address = Ipv4Addr::new(packet[12], packet[13], packet[14], packet[15]);
                if packet[1] == MARK {
                    leaks.push(Leak { protocol, source: SocketAddrV4::new(address, port(20)), port: port(22) });
                }
            }
        }
        leaks
    }
}

impl Open<'_> {
    /// Sends data from the server to the client, and then the other way.
    pub(super) fn exchange(&self) -> io::Result<()> {
        let token = token();
        match self {
            Self::Tcp(client, server) => {
                [(server, client), (client, server)].into_iter().try_for_each(|(mut from, mut to)| {
                    from.write_all(&token)?;
                    expect(token, |bytes| to.read_exact(bytes))
                })
            }
            Self::Udp(client, server, client_address) => {
                server.send_to(&token, client_address)?;
                receive(client, token)?;
                client.send(&token)?;
                receive(server, token).map(drop)
            }
        }
    }

    /// Sends a marked packet from each end. Returns the client's port.
    pub(super) fn send_marked(self) -> u16 {
        // The sender's own node may refuse the packet at once.
        match &self {
            Self::Tcp(client, server) => {
                for mut end in [server, client] {
                    marked(end, || _ = end.write(b"leak"));
                }
                client.local_addr().unwrap().port()
            }
            Self::Udp(client, server, client_address) => {
                marked(server, || _ = server.send_to(b"leak", client_address));
                marked(client, || _ = client.send(b"leak"));
                client.local_addr().unwrap().port()
            }
        }
    }
}

/// Sends the marked first packet of a connection from the calling thread's namespace. Returns its source port.
pub(super) fn dial_marked(protocol: Protocol, target: SocketAddrV4) -> u16 {
    if protocol == Protocol::Udp {
        let client = udp_to(target);
        marked(&client, || _ = client.send(b"leak").unwrap());
        return client.local_addr().unwrap().port();
    }
    let client = TcpStream::from(new_socket(SockType::Stream, SockProtocol::Tcp));
    let mut result = Ok(());
    marked(&client, || result = connect(client.as_raw_fd(), &SockaddrIn::from(target)));
    assert_eq!(result, Err(nix::Error::EINPROGRESS), "{target}");
    client.local_addr().unwrap().port()
}

fn marked(socket: &impl AsFd, send: impl FnOnce()) {
    setsockopt(socket, sockopt::Ipv4Tos, &MARK.into()).unwrap();
    send();
    setsockopt(socket, sockopt::Ipv4Tos, &0).unwrap();
}

fn new_socket(kind: SockType, protocol: SockProtocol) -> OwnedFd {
    socket(AddressFamily::Inet, kind, SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC, protocol).unwrap()
}

fn udp_to(target: SocketAddrV4) -> UdpSocket {
    let client = UdpSocket::bind("0.0.0.0:0").unwrap();
    client.connect(target).unwrap();
    client.set_read_timeout(Some(TIMEOUT)).unwrap();
    client
}

/// The stream is reset when dropped, so that it sends nothing later and soon leaves the table of tracked connections.
fn prepare(stream: TcpStream) -> io::Result<TcpStream> {
    setsockopt(&stream, sockopt::Linger, &linger { l_onoff: 1, l_linger: 0 })?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    Ok(stream)
}

fn token() -> [u8; 8] {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed).to_be_bytes()
}

fn expect(token: [u8; 8], read: impl FnOnce(&mut [u8]) -> io::Result<()>) -> io::Result<()> {
    let mut bytes = [0; 8];
    read(&mut bytes)?;
    if bytes == token { Ok(()) } else { Err(io::Error::other("another connection's data")) }
}

/// Skips leaked datagrams, and returns the sender of the token.
fn receive(socket: &UdpSocket, token: [u8; 8]) -> io::Result<std::net::SocketAddr> {
    loop {
        let mut bytes = [0; 8];
        let (_, from) = socket.recv_from(&mut bytes)?;
        if bytes == token {
            return Ok(from);
        }
    }
}
