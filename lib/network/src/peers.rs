//! Which pods are behind which node.

use std::collections::BTreeMap;
use std::net::IpAddr;

use futures::StreamExt;
use futures::stream::BoxStream;
use ipnet::IpNet;
use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client, ResourceExt};
use mesolet_kubeapi::{Watched, watch};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Peer {
    pub(crate) pods: IpNet,
    pub(crate) address: IpAddr,
}

/// By node name.
pub(crate) type Peers = BTreeMap<String, Peer>;

pub(crate) struct PeerWatch {
    nodes: BoxStream<'static, Watched<Node>>,
    /// `None` until the first list: no news must not be taken for no peers.
    known: Option<Peers>,
}

impl PeerWatch {
    pub(crate) fn new(client: Client) -> Self {
        Self { nodes: watch(Api::all(client), ""), known: None }
    }

    pub(crate) fn known(&self) -> Option<&Peers> {
        self.known.as_ref()
    }

    /// Most changes to a Node are to its status, and pass unseen. Cancel-safe.
    pub(crate) async fn changed(&mut self) {
        while let Some(watched) = self.nodes.next().await {
            if apply(&mut self.known, watched) {
                return;
            }
        }
        std::future::pending().await
    }
}

fn apply(known: &mut Option<Peers>, watched: Watched<Node>) -> bool {
    match (watched, known) {
        (Watched::Listed(nodes), known) => {
            let listed = Some(nodes.iter().filter_map(|node| Some((node.name_any(), peer(node)?))).collect());
            std::mem::replace(known, listed) != *known
        }
        (Watched::Applied(node), Some(peers)) => match peer(&node) {
            Some(peer) => peers.insert(node.name_any(), peer) != Some(peer),
            None => peers.remove(&node.name_any()).is_some(),
        },
        (Watched::Deleted(node), Some(peers)) => peers.remove(&node.name_any()).is_some(),
        _ => false,
    }
}

pub(crate) fn pod_cidr(node: &Node) -> Option<IpNet> {
    node.spec.as_ref()?.pod_cidr.as_ref()?.parse::<IpNet>().ok().map(|cidr| cidr.trunc())
}

/// A range that holds the node's own address is a mistake, and a route to it could cut this machine off.
fn peer(node: &Node) -> Option<Peer> {
    let pods = pod_cidr(node)?;
    let internal = node.status.as_ref()?.addresses.as_ref()?.iter().filter(|address| address.type_ == "InternalIP");
    let mut addresses = internal.filter_map(|address| address.address.parse::<IpAddr>().ok());
    let address = addresses.find(|address| address.is_ipv4() == pods.addr().is_ipv4())?;
    (!pods.contains(&address)).then_some(Peer { pods, address })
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
    fn only_a_change_of_range_or_address_is_news() {
        let mut known = None;
        let a = || node("a", Some("10.1.0.0/24"), "10.0.0.1");
        assert!(!apply(&mut known, Watched::Failed(String::new())) && known.is_none());
        let unusable = [node("b", None, "10.0.0.2"), node("c", Some("0.0.0.0/0"), "10.0.0.3")];
        assert!(apply(&mut known, Watched::Listed([a()].into_iter().chain(unusable).collect())));
        let peer = Peer { pods: "10.1.0.0/24".parse().unwrap(), address: [10, 0, 0, 1].into() };
        assert_eq!(known, Some([("a".to_owned(), peer)].into()));

        assert!(!apply(&mut known, Watched::Applied(a())));
        assert!(!apply(&mut known, Watched::Listed(vec![a()])));
        assert!(apply(&mut known, Watched::Applied(node("a", Some("10.1.0.0/24"), "10.0.0.9"))));
        assert!(apply(&mut known, Watched::Deleted(a())));
        assert_eq!(known, Some(Peers::new()));
    }
}
