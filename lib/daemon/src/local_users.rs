//! Which of this machine's users is at the other end of a TCP connection. The kernel reports who owns the client's
//! socket, so a client on another machine, or behind address translation as a pod is, has no user.

use std::fs::{self, File};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use nix::sched::{CloneFlags, setns};
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket};
use nix::unistd::Uid;
use tokio::net::TcpStream;
use tracing::warn;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
/// `nlmsghdr` and `inet_diag_req_v2`.
const REQUEST_SIZE: u32 = 16 + 56;
/// Offsets of `idiag_state`, `idiag_uid` and `idiag_inode` in the response.
const STATE: usize = 16 + 1;
const UID: usize = 16 + 64;
const INODE: usize = 16 + 68;
/// `ESTABLISHED`, and the two states of a client that has shut its writing half down.
const CONNECTED: [u8; 3] = [1, 4, 5];

/// The users who may connect to a port: root, this process's user, and `others`.
#[derive(Clone, Debug, Default)]
pub struct LocalUsers {
    pub others: Vec<u32>,
    /// The file of a second network namespace in which their clients may also run.
    pub netns: Option<PathBuf>,
}

struct SocketOwner {
    uid: u32,
    inode: u32,
}

impl LocalUsers {
    /// Whether one of these users opened this accepted connection.
    pub fn opened(&self, stream: &TcpStream) -> bool {
        self.opened_if(stream, |_| true)
    }

    /// Like `opened`, but in this network namespace the client must share this process's PID namespace. A pod with
    /// `hostNetwork` has the machine's addresses, and may run as any user. Only root may read the namespaces of other
    /// users' processes, so without root their clients are judged by uid alone.
    pub fn opened_outside_containers(&self, stream: &TcpStream) -> bool {
        let own = Uid::effective();
        let can_inspect = |uid| own.is_root() || own.as_raw() == uid;
        self.opened_if(stream, |owner| !can_inspect(owner.uid) || is_in_own_pid_namespace(owner.inode))
    }

    fn opened_if(&self, stream: &TcpStream, extra_check: impl Fn(&SocketOwner) -> bool) -> bool {
        let (Ok(client), Ok(server)) = (stream.peer_addr(), stream.local_addr()) else { return false };
        let ends = [client, server].map(|end| SocketAddr::new(end.ip().to_canonical(), end.port()));
        let allowed = |uid| uid == 0 || uid == Uid::effective().as_raw() || self.others.contains(&uid);
        match owner(ends) {
            Some(owner) => allowed(owner.uid) && extra_check(&owner),
            None => self.netns.as_ref().and_then(|netns| owner_in(netns, ends)).is_some_and(|it| allowed(it.uid)),
        }
    }
}

fn owner_in(netns: &Path, ends: [SocketAddr; 2]) -> Option<SocketOwner> {
    let lookup = || {
        let entered = File::open(netns).and_then(|file| Ok(setns(file, CloneFlags::CLONE_NEWNET)?));
        entered.inspect_err(|error| warn!("cannot enter the network namespace {}: {error}", netns.display())).ok()?;
        owner(ends)
    };
    // On a thread of its own, so that this one keeps its namespace.
    std::thread::scope(|scope| std::thread::Builder::new().spawn_scoped(scope, lookup).ok()?.join().ok()?)
}

/// `ends` are the addresses of the client and of the server.
fn owner(ends: [SocketAddr; 2]) -> Option<SocketOwner> {
    let (state, owner) = query_sock_diag(ends).or_else(|| read_proc_net(ends))?;
    // A socket that its owner has closed has no inode, and reads as root's.
    (CONNECTED.contains(&state) && owner.inode != 0).then_some(owner)
}

fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

/// Returns the TCP state and the owner of the client's socket.
fn query_sock_diag(ends: [SocketAddr; 2]) -> Option<(u8, SocketOwner)> {
    let family = if ends[0].is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let mut request = Vec::new();
    request.extend(REQUEST_SIZE.to_ne_bytes());
    request.extend(SOCK_DIAG_BY_FAMILY.to_ne_bytes());
    request.extend((libc::NLM_F_REQUEST as u16).to_ne_bytes());
    request.extend([0; 8]); // sequence number and port
    request.extend([family as u8, libc::IPPROTO_TCP as u8, 0, 0]);
    request.extend([0xff; 4]); // any state
    request.extend(ends.iter().flat_map(|end| end.port().to_be_bytes()));
    for end in ends {
        request.extend(octets(end.ip()).into_iter().chain([0; 12]).take(16));
    }
    request.extend([0; 4]); // any interface
    request.extend([0xff; 8]); // no cookie

    let protocol = SockProtocol::NetlinkSockDiag;
    let netlink = socket(AddressFamily::Netlink, SockType::Datagram, SockFlag::SOCK_CLOEXEC, protocol).ok()?;
    let mut response = [0; 512];
    send(netlink.as_raw_fd(), &request, MsgFlags::empty()).ok()?;
    recv(netlink.as_raw_fd(), &mut response, MsgFlags::MSG_DONTWAIT).ok()?;
    let number = |at: usize| u32::from_ne_bytes([response[at], response[at + 1], response[at + 2], response[at + 3]]);
    (response[4..6] == SOCK_DIAG_BY_FAMILY.to_ne_bytes())
        .then(|| (response[STATE], SocketOwner { uid: number(UID), inode: number(INODE) }))
}

/// Kernels without the tcp_diag module have only these tables, which take milliseconds to read.
fn read_proc_net(ends: [SocketAddr; 2]) -> Option<(u8, SocketOwner)> {
    let as_v6 = |end: SocketAddr| match end.ip() {
        IpAddr::V4(ip) => SocketAddr::new(ip.to_ipv6_mapped().into(), end.port()),
        IpAddr::V6(_) => end,
    };
    let encode = |end: SocketAddr| {
        let octets = octets(end.ip());
        let words = octets.as_chunks::<4>().0.iter().map(|word| format!("{:08X}", u32::from_ne_bytes(*word)));
        format!("{}:{:04X}", String::from_iter(words), end.port())
    };
    [("tcp", ends), ("tcp6", ends.map(as_v6))].into_iter().find_map(|(name, ends)| {
        let [client, server] = ends.map(encode);
        let table = fs::read_to_string(format!("/proc/thread-self/net/{name}")).ok()?;
        table.lines().find_map(|line| match Vec::from_iter(line.split_whitespace())[..] {
            [_, from, to, state, _, _, _, uid, _, inode, ..] if from == client && to == server => Some((
                u8::from_str_radix(state, 16).ok()?,
                SocketOwner { uid: uid.parse().ok()?, inode: inode.parse().ok()? },
            )),
            _ => None,
        })
    })
}

fn is_in_own_pid_namespace(inode: u32) -> bool {
    let Ok(own) = fs::read_link("/proc/self/ns/pid") else { return false };
    let socket = PathBuf::from(format!("socket:[{inode}]"));
    let entries = |dir: &Path| fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    let points_to = |link: &Path, target: &Path| fs::read_link(link).is_ok_and(|found| found == target);
    // Search this process first, then from the highest PID down: the client has usually just started.
    let processes = Vec::from_iter(entries(Path::new("/proc")).chain([PathBuf::from("/proc/self")]));
    let mut own_processes = processes.iter().rev().filter(|process| points_to(&process.join("ns/pid"), &own));
    own_processes.any(|process| entries(&process.join("fd")).any(|descriptor| points_to(&descriptor, &socket)))
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn a_client_has_a_user_until_it_closes_its_socket() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let (accepted, _) = listener.accept().await.unwrap();
        let users = LocalUsers::default();
        assert!(users.opened_outside_containers(&accepted));
        let ends = [client.local_addr().unwrap(), client.peer_addr().unwrap()];
        assert_eq!(read_proc_net(ends).unwrap().1.uid, Uid::effective().as_raw());
        client.shutdown().await.unwrap();
        assert!(users.opened(&accepted));
        drop(client);
        assert!(!users.opened(&accepted));
    }
}
