//! One route for each other node's pods, through that node. They are set through rtnetlink, so that a node needs no
//! `ip` program.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, UdpSocket};
use std::time::Duration;

use futures::TryStreamExt;
use ipnet::IpNet;
use rtnetlink::RouteMessageBuilder;
use rtnetlink::packet_route::route::{RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteProtocol};
use sha2::{Digest, Sha256};
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

use crate::peers::{PeerWatch, Peers};

/// Routes and rules are checked this often: a link that goes down loses its routes, and a firewall reload drops rules.
pub(crate) const RESYNC_PERIOD: Duration = Duration::from_secs(30);

/// High, so that a route of the operator's to the same pods wins.
const BASE_METRIC: u32 = 10_000;
/// Marks mesolet's routes: `ip route show proto 109`.
const PROTOCOL: RouteProtocol = RouteProtocol::Other(109);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Route {
    to: IpNet,
    via: IpAddr,
}

/// One owner's routes in the main table. Each owner on a machine has a metric of its own.
pub(crate) struct Routes {
    metric: u32,
    /// The routes that could not be added, so that each failure is logged once.
    failing: BTreeSet<Route>,
}

/// Maintains routes to every node's pods on a machine that is not a node, such as the API server's. The routes stay
/// when the future is dropped.
pub async fn keep_routes(client: kube::Client, owner: &str) -> Infallible {
    let (mut peers, mut routes) = (PeerWatch::new(client), Routes::new(owner_tag(owner)));
    loop {
        _ = tokio::time::timeout(RESYNC_PERIOD, peers.changed()).await;
        if let Some(peers) = peers.known() {
            routes.sync(peers).await;
        }
    }
}

/// Distinguishes the routes and rules of two owners on one machine.
pub(crate) fn owner_tag(owner: &str) -> u16 {
    let digest = Sha256::digest(owner);
    u16::from_be_bytes([digest[0], digest[1]])
}

impl Routes {
    pub(crate) fn new(tag: u16) -> Self {
        Self { metric: BASE_METRIC + u32::from(tag), failing: BTreeSet::new() }
    }

    pub(crate) async fn sync(&mut self, peers: &Peers) {
        if let Err(error) = self.try_sync(peers).await {
            warn!("cannot change the routes to other nodes' pods: {error}");
        }
    }

    async fn try_sync(&mut self, peers: &Peers) -> io::Result<()> {
        let (connection, netlink, _) = rtnetlink::new_connection()?;
        let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
        let remote = peers.values().filter(|peer| !is_local(peer.address));
        let wanted: BTreeSet<Route> = remote.map(|peer| Route { to: peer.pods, via: peer.address }).collect();
        let all = netlink.route().get(RouteMessage::default()).execute().map_err(io_error);
        let own = all.try_filter_map(|message| std::future::ready(Ok(self.decode(&message))));
        let present: BTreeSet<Route> = own.try_collect().await?;
        for &route in present.difference(&wanted) {
            netlink.route().del(self.encode(route)?).execute().await.map_err(io_error)?;
        }
        let reported = std::mem::take(&mut self.failing);
        for &route @ Route { to, via } in wanted.difference(&present) {
            let add = async { netlink.route().add(self.encode(route)?).execute().await.map_err(io_error) };
            let Err(error) = add.await else {
                info!("pods in {to} are reached through {via}");
                continue;
            };
            if !reported.contains(&route) {
                warn!(
                    "cannot route to the pods in {to} through {via}: {error}. Nodes must share a link-layer network; \
                     otherwise have the routers carry pods' addresses, or install a CNI network"
                );
            }
            self.failing.insert(route);
        }
        Ok(())
    }

    fn encode(&self, Route { to, via }: Route) -> io::Result<RouteMessage> {
        let message = RouteMessageBuilder::<IpAddr>::new().protocol(PROTOCOL).priority(self.metric);
        let message = message.destination_prefix(to.addr(), to.prefix_len()).and_then(|message| message.gateway(via));
        Ok(message.map_err(io::Error::other)?.build())
    }

    /// `None` for a route of another owner.
    fn decode(&self, RouteMessage { header, attributes, .. }: &RouteMessage) -> Option<Route> {
        let is_own = header.table == RouteHeader::RT_TABLE_MAIN
            && header.protocol == PROTOCOL
            && attributes.contains(&RouteAttribute::Priority(self.metric));
        let (mut to, mut via) = (None, None);
        for attribute in attributes {
            match attribute {
                RouteAttribute::Destination(address) => to = ip_of(address),
                RouteAttribute::Gateway(address) => via = ip_of(address),
                _ => {}
            }
        }
        is_own.then_some(Route { to: IpNet::new(to?, header.destination_prefix_length).ok()?, via: via? })
    }
}

fn ip_of(address: &RouteAddress) -> Option<IpAddr> {
    match *address {
        RouteAddress::Inet(address) => Some(address.into()),
        RouteAddress::Inet6(address) => Some(address.into()),
        _ => None,
    }
}

fn io_error(error: rtnetlink::Error) -> io::Error {
    match error {
        rtnetlink::Error::NetlinkError(message) => message.to_io(),
        error => io::Error::other(error),
    }
}

/// Whether the address belongs to this machine; such a node's pods are on a local bridge and need no route. Connecting
/// sends nothing: the kernel only picks a source address, which for a local destination is that same address.
fn is_local(address: IpAddr) -> bool {
    let any = if address.is_ipv4() { IpAddr::from([0; 4]) } else { IpAddr::from([0_u8; 16]) };
    let source =
        UdpSocket::bind((any, 0)).and_then(|socket| socket.connect((address, 9)).and_then(|()| socket.local_addr()));
    address.is_loopback() || source.is_ok_and(|source| source.ip() == address)
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use nix::sched::{CloneFlags, unshare};

    use super::*;
    use crate::peers::Peer;

    fn ip(args: &str) -> String {
        let output =
            Command::new("ip").env("PATH", crate::programs::search_path()).args(args.split(' ')).output().unwrap();
        assert!(output.status.success(), "ip {args}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    fn ours() -> Vec<String> {
        let listed = ip("-4 route show proto 109") + &ip("-6 route show proto 109");
        listed.lines().map(|line| line.split(" dev ").next().unwrap().to_owned()).collect()
    }

    fn peers(list: &[(&str, &str)]) -> Peers {
        let peer = |pods: &str, address: &str| Peer { pods: pods.parse().unwrap(), address: address.parse().unwrap() };
        list.iter().map(|&(pods, address)| (pods.to_owned(), peer(pods, address))).collect()
    }

    /// Runs in a new network namespace, whose one link has the addresses 10.0.0.1/24 and fd00::1/64.
    fn in_namespace(test: impl Future<Output = ()> + Send + 'static) {
        let run = || {
            unshare(CloneFlags::CLONE_NEWNET).expect("a network namespace needs root");
            ip("link set lo up");
            ip("link add e up type bridge");
            ip("addr add 10.0.0.1/24 dev e");
            ip("addr add fd00::1/64 dev e nodad");
            tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(test);
        };
        std::thread::spawn(run).join().unwrap();
    }

    #[test]
    fn as_root_each_reachable_peer_on_another_machine_gets_a_route() {
        in_namespace(async {
            let mut routes = Routes::new(1);
            let (own, unreachable) = (("10.1.1.0/24", "10.0.0.1"), ("10.1.0.0/24", "192.168.0.1"));
            routes.sync(&peers(&[own, unreachable, ("10.1.2.0/24", "10.0.0.2"), ("fd01::/64", "fd00::2")])).await;
            assert_eq!(ours(), ["10.1.2.0/24 via 10.0.0.2", "fd01::/64 via fd00::2"]);
            assert_eq!(routes.failing.len(), 1);
        });
    }

    #[test]
    fn as_root_a_new_process_replaces_and_removes_its_owners_routes_and_no_others() {
        in_namespace(async {
            Routes::new(2).sync(&peers(&[("10.9.0.0/24", "10.0.0.9")])).await;
            Routes::new(1).sync(&peers(&[("10.1.2.0/24", "10.0.0.2"), ("fd01::/64", "fd00::2")])).await;
            Routes::new(1).sync(&peers(&[("10.1.2.0/24", "10.0.0.3")])).await;
            assert_eq!(ours(), ["10.1.2.0/24 via 10.0.0.3", "10.9.0.0/24 via 10.0.0.9"]);
            Routes::new(1).sync(&Peers::new()).await;
            assert_eq!(ours(), ["10.9.0.0/24 via 10.0.0.9"]);
        });
    }

    #[test]
    fn as_root_an_operators_route_to_the_same_pods_wins_and_stays() {
        in_namespace(async {
            ip("route add 10.1.2.0/24 via 10.0.0.99");
            let mut routes = Routes::new(1);
            routes.sync(&peers(&[("10.1.2.0/24", "10.0.0.2")])).await;
            assert_eq!(ours(), ["10.1.2.0/24 via 10.0.0.2"]);
            assert!(ip("route get 10.1.2.5").contains("via 10.0.0.99"));
            routes.sync(&Peers::new()).await;
            assert!(ip("route").contains("10.1.2.0/24 via 10.0.0.99"));
        });
    }
}
