//! One route for each other node's pods, through that node.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, UdpSocket};
use std::time::Duration;

use sha2::{Digest, Sha256};
use tracing::{info, warn};

use crate::netlink::{Route, Table};
use crate::peers::{PeerWatch, Peers};

/// A link that goes down takes its routes with it, and a firewall's reload takes its rules.
pub(crate) const RESYNC: Duration = Duration::from_secs(30);

/// High, so that a route of the operator's to the same pods wins.
const FIRST_METRIC: u32 = 10_000;

pub(crate) struct Routes {
    metric: u32,
    /// So that each is reported once.
    failing: BTreeSet<Route>,
}

/// Routes from a machine that is no node, such as the API server's, to every node's pods. They stay when it ends.
pub async fn keep_routes(client: kube::Client, owner: &str) -> Infallible {
    let (mut peers, mut routes) = (PeerWatch::new(client), Routes::new(tag(owner)));
    loop {
        _ = tokio::time::timeout(RESYNC, peers.changed()).await;
        if let Some(peers) = peers.known() {
            routes.sync(peers);
        }
    }
}

/// Tells the routes and rules of two owners on one machine apart.
pub(crate) fn tag(owner: &str) -> u16 {
    let digest = Sha256::digest(owner);
    u16::from_be_bytes([digest[0], digest[1]])
}

impl Routes {
    pub(crate) fn new(tag: u16) -> Self {
        Self { metric: FIRST_METRIC + u32::from(tag), failing: BTreeSet::new() }
    }

    pub(crate) fn sync(&mut self, peers: &Peers) {
        if let Err(error) = self.try_sync(peers) {
            warn!("cannot change the routes to other nodes' pods: {error}");
        }
    }

    fn try_sync(&mut self, peers: &Peers) -> io::Result<()> {
        let table = Table::open(self.metric)?;
        let remote = peers.values().filter(|peer| !is_local(peer.address));
        let wanted: BTreeSet<Route> = remote.map(|peer| Route { to: peer.pods, via: peer.address }).collect();
        let present = table.list()?;
        present.difference(&wanted).try_for_each(|&route| table.remove(route))?;
        let reported = std::mem::take(&mut self.failing);
        for &route @ Route { to, via } in wanted.difference(&present) {
            let Err(error) = table.add(route) else {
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
}

/// A node on this very machine has its pods on a bridge here. Connecting sends nothing: the kernel only picks a source
/// address, which for one of its own is that same one.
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

    #[test]
    fn routes_follow_the_peers_and_leave_those_of_others_alone() {
        let test = || {
            unshare(CloneFlags::CLONE_NEWNET).expect("this test needs root");
            for step in [
                "link set lo up",
                "link add e up type bridge",
                "addr add 10.0.0.1/24 dev e",
                "addr add fd00::1/64 dev e nodad",
            ] {
                ip(step);
            }
            ip("route add 10.1.2.0/24 via 10.0.0.99");
            Routes::new(2).sync(&peers(&[("10.9.0.0/24", "10.0.0.9")]));

            let mut routes = Routes::new(1);
            let (own, afar) = (("10.1.1.0/24", "10.0.0.1"), ("10.1.0.0/24", "192.168.0.1"));
            routes.sync(&peers(&[own, afar, ("10.1.2.0/24", "10.0.0.2"), ("fd01::/64", "fd00::2")]));
            assert_eq!(ours(), ["10.1.2.0/24 via 10.0.0.2", "10.9.0.0/24 via 10.0.0.9", "fd01::/64 via fd00::2"]);
            assert_eq!(routes.failing.len(), 1);
            assert!(ip("route get 10.1.2.5").contains("via 10.0.0.99"));

            Routes::new(1).sync(&peers(&[("10.1.2.0/24", "10.0.0.3")]));
            assert_eq!(ours(), ["10.1.2.0/24 via 10.0.0.3", "10.9.0.0/24 via 10.0.0.9"]);
            routes.sync(&Peers::new());
            assert_eq!(ours(), ["10.9.0.0/24 via 10.0.0.9"]);
            assert!(ip("route").contains("10.1.2.0/24 via 10.0.0.99"));
        };
        std::thread::spawn(test).join().unwrap();
    }
}
