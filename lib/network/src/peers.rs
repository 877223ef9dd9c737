//! Each node's pod CIDR, address and announcement, from a watch of the API server.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use futures::StreamExt;
use futures::future::OptionFuture;
use futures::stream::BoxStream;
use ipnet::IpNet;
use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client, ResourceExt};
use mesolet_kubeapi::{Watched, watch};
use tokio::time::{Instant, sleep_until};

use crate::announcement::{Announcement, PEER_ANNOTATION};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Peer {
    pub(crate) pods: IpNet,
    pub(crate) address: IpAddr,
    pub(crate) announcement: Option<Announcement>,
}

/// By node name.
pub(crate) type Peers = BTreeMap<String, Peer>;

/// How long a deleted Node stays a peer. One that was deleted by mistake registers again with the same range. Otherwise
/// Kubernetes deletes its pods in about this time, and until then they receive traffic.
const KEPT_AFTER_DELETION: Duration = Duration::from_secs(60);

pub(crate) struct PeerWatch {
    nodes: BoxStream<'static, Watched<Node>>,
    table: PeerTable,
}

#[derive(Default)]
struct PeerTable {
    /// `None` until the first list, so that routes are not removed before the peers are known.
    known: Option<Peers>,
    /// The known peers that have no Node, or one with no range or address, and when each is dropped.
    expiring: BTreeMap<String, Instant>,
    /// Those of them whose Node is back, and has announced nothing yet. They lose only their announcement.
    returned: BTreeSet<String>,
}

impl PeerWatch {
    pub(crate) fn new(client: Client) -> Self {
        Self { nodes: watch(Api::all(client), ""), table: PeerTable::default() }
    }

    pub(crate) fn known(&self) -> Option<&Peers> {
        self.table.known.as_ref()
    }

    /// Waits until the peers change; most updates of a Node change nothing here. Cancel-safe.
    pub(crate) async fn changed(&mut self) {
        loop {
            let expiry = OptionFuture::from(self.table.expiring.values().min().copied().map(sleep_until));
            let changed = tokio::select! {
                Some(watched) = self.nodes.next() => self.table.handle_event(Instant::now(), watched),
                Some(()) = expiry => self.table.handle_timeout(Instant::now()),
                else => std::future::pending().await,
            };
            if changed {
                return;
            }
        }
    }
}

/// Each method returns whether the peers have changed.
impl PeerTable {
    fn handle_event(&mut self, now: Instant, watched: Watched<Node>) -> bool {
        match watched {
            Watched::Listed(nodes) => {
                let mut changed = self.known.is_none();
                let known = self.known.get_or_insert_default().keys();
                let mut listed = BTreeMap::from_iter(known.map(|name| (name.clone(), None)));
                listed.extend(nodes.iter().map(|node| (node.name_any(), peer(node))));
                let (present, absent): (Vec<_>, Vec<_>) = listed.into_iter().partition(|(_, peer)| peer.is_some());
                for (name, peer) in absent.into_iter().chain(present) {
                    changed |= self.set(now, name, peer);
                }
                changed
            }
            Watched::Applied(node) => self.set(now, node.name_any(), peer(&node)),
            Watched::Deleted(node) => self.set(now, node.name_any(), None),
            Watched::Failed(_) => false,
        }
    }

    fn set(&mut self, now: Instant, name: String, peer: Option<Peer>) -> bool {
        let Some(known) = &mut self.known else { return false };
        self.returned.remove(&name);
        let Some(peer) = peer else {
            if known.contains_key(&name) {
                self.expiring.entry(name).or_insert(now + KEPT_AFTER_DELETION);
            }
            return false;
        };
        let is_same = |old: &Peer| old.announcement.is_some() && Peer { announcement: None, ..old.clone() } == peer;
        if self.expiring.contains_key(&name) && known.get(&name).is_some_and(is_same) {
            self.returned.insert(name);
            return false;
        }
        self.expiring.remove(&name);
        let is_replaced = |old: &Peer| old.pods.contains(&peer.pods) || peer.pods.contains(&old.pods);
        let replaced = Vec::from_iter(self.expiring.extract_if(.., |old, _| known.get(old).is_some_and(is_replaced)));
        for (old, _) in &replaced {
            known.remove(old);
            self.returned.remove(old);
        }
        known.insert(name, peer.clone()) != Some(peer) || !replaced.is_empty()
    }

    fn handle_timeout(&mut self, now: Instant) -> bool {
        let Some(known) = &mut self.known else { return false };
        let expired = Vec::from_iter(self.expiring.extract_if(.., |_, time| *time <= now));
        for (name, _) in &expired {
            match known.get_mut(name) {
                Some(peer) if self.returned.remove(name) => peer.announcement = None,
                _ => _ = known.remove(name),
            }
        }
        !expired.is_empty()
    }
}

pub(crate) fn pod_cidr(node: &Node) -> Option<IpNet> {
    node.spec.as_ref()?.pod_cidr.as_ref()?.parse::<IpNet>().ok().map(|cidr| cidr.trunc())
}

pub(crate) fn announcement(node: &Node) -> Option<Announcement> {
    serde_json::from_str::<Announcement>(node.annotations().get(PEER_ANNOTATION)?).ok()?.checked()
}

/// A range that holds the node's own address is a mistake, and a route to it could cut this machine off.
fn peer(node: &Node) -> Option<Peer> {
    let pods = pod_cidr(node)?;
    let internal = node.status.as_ref()?.addresses.as_ref()?.iter().filter(|address| address.type_ == "InternalIP");
    let mut addresses = internal.filter_map(|address| address.address.parse::<IpAddr>().ok());
    let address = addresses.find(|address| address.is_ipv4() == pods.addr().is_ipv4())?;
    (!pods.contains(&address)).then(|| Peer { pods, address, announcement: announcement(node) })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn node(name: &str, pods: Option<&str>, address: &str) -> Node {
        let addresses = [("Hostname", name), ("InternalIP", "fd00::1"), ("InternalIP", address)];
        let addresses = addresses.map(|(kind, address)| json!({"type": kind, "address": address}));
        let node = json!({"metadata": {"name": name}, "spec": {"podCIDR": pods}, "status": {"addresses": addresses}});
        serde_json::from_value(node).unwrap()
    }

    #[test]
    fn only_a_new_range_or_address_is_a_change() {
        let (mut table, now) = (PeerTable::default(), Instant::now());
        let a = || node("a", Some("10.1.0.0/24"), "10.0.0.1");
        assert!(!table.handle_event(now, Watched::Failed(String::new())) && table.known.is_none());
        let unusable = [node("b", None, "10.0.0.2"), node("c", Some("0.0.0.0/0"), "10.0.0.3")];
        assert!(table.handle_event(now, Watched::Listed([a()].into_iter().chain(unusable).collect())));
        let peer = Peer { pods: "10.1.0.0/24".parse().unwrap(), address: [10, 0, 0, 1].into(), announcement: None };
        assert_eq!(table.known, Some([("a".to_owned(), peer)].into()));

        assert!(!table.handle_event(now, Watched::Applied(a())));
        assert!(!table.handle_event(now, Watched::Listed(vec![a()])));
        assert!(table.handle_event(now, Watched::Applied(node("a", Some("10.1.0.0/24"), "10.0.0.9"))));
    }

    #[test]
    fn a_node_that_is_made_again_keeps_its_announcement_for_a_time_and_any_other_loses_it_at_once() {
        let (mut table, now) = (PeerTable::default(), Instant::now());
        let silent = node("a", Some("10.1.0.0/24"), "10.0.0.1");
        let mut announced = silent.clone();
        let text = json!(Announcement::new(Vec::new(), 1500, None)).to_string();
        announced.annotations_mut().insert(PEER_ANNOTATION.into(), text);
        table.handle_event(now, Watched::Listed(vec![announced.clone()]));
        assert!(table.handle_event(now, Watched::Applied(silent.clone())));
        assert!(table.handle_event(now, Watched::Applied(announced.clone())));
        assert!(!table.handle_event(now, Watched::Deleted(announced)));
        assert!(!table.handle_event(now, Watched::Applied(silent)));
        assert!(table.handle_timeout(now + KEPT_AFTER_DELETION));
        assert_eq!(table.known.unwrap()["a"].announcement, None);
    }

    #[test]
    fn a_deleted_node_is_a_peer_until_its_time_is_up_or_another_has_its_range() {
        let (mut table, now) = (PeerTable::default(), Instant::now());
        let at = |name, range| node(name, Some(range), "10.0.0.1");
        let all = vec![at("back", "10.1.0.0/24"), at("gone", "10.2.0.0/24"), at("replaced", "10.3.0.0/24")];
        table.handle_event(now, Watched::Listed(all.clone()));
        assert!(
            !table.handle_event(now, Watched::Deleted(all[0].clone()))
                && !table.handle_event(now, Watched::Listed(vec![]))
        );
        assert!(!table.handle_event(now, Watched::Applied(all[0].clone())));
        assert!(table.handle_event(now, Watched::Applied(at("new", "10.3.0.0/24"))));
        assert!(table.known.as_ref().unwrap().keys().eq(["back", "gone", "new"]));
        assert!(!table.handle_timeout(now) && table.handle_timeout(now + KEPT_AFTER_DELETION));
        assert!(table.known.unwrap().keys().eq(["back", "new"]));
    }
}
