//! Finds the bridge's port and the MAC address of each pod, whichever runtime connected it.
//!
//! They are read from the pod's network namespace before its first container runs. A container with `NET_ADMIN` can
//! change what is in there, so the binding is then kept in the alias of the host's end of the link.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;

use futures::TryStreamExt;
use rtnetlink::packet_route::address::AddressAttribute;
use rtnetlink::packet_route::link::{LinkAttribute, LinkExtentMask, LinkMessage};
use rtnetlink::{Handle, LinkBridge, LinkUnspec};

use crate::netlink::Netlink;

/// The alias is this, the address and the MAC address. The number is the version of that format.
const ALIAS_PREFIX: &str = "mesolet/1";

/// The only addresses that a port may send from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Binding {
    pub(crate) address: IpAddr,
    pub(crate) mac: [u8; 6],
}

/// By the name of the link. A port with no binding is closed.
pub(crate) type Ports = BTreeMap<String, Option<Binding>>;

struct Port {
    name: String,
    /// The ID of the namespace that holds the other end, and that end's index.
    peer: Option<(i32, u32)>,
    binding: Option<Binding>,
}

pub(crate) struct BridgePorts {
    /// `None` for all of the machine's bridges.
    bridge: Option<String>,
    /// The index of the bridge, once it passes its traffic to the firewall.
    prepared: Option<u32>,
    /// By index.
    ports: BTreeMap<u32, Port>,
    /// The ports that the first scan found. They may have running containers; a later port has none until it is bound.
    inherited: Option<BTreeSet<u32>>,
}

impl BridgePorts {
    pub(crate) fn new(bridge: String) -> Self {
        Self { bridge: Some(bridge), prepared: None, ports: BTreeMap::new(), inherited: None }
    }

    /// For pods on another network. Its bridges are shared, so a port that no pod has had is never listed.
    pub(crate) fn of_any_bridge() -> Self {
        Self { bridge: None, prepared: None, ports: BTreeMap::new(), inherited: Some(BTreeSet::new()) }
    }

    /// Binds the ports of the pods that have `addresses`. A port stays bound for as long as it exists, since its
    /// containers may outlive the pod's object.
    pub(crate) async fn scan(&mut self, addresses: &BTreeSet<IpAddr>) -> io::Result<Ports> {
        self.update(addresses).await?;
        // A new port is left alone until it is bound: its plugin announces the address, which may be a reused one.
        let listed = self.ports.iter().filter(|(index, port)| port.binding.is_some() || self.is_inherited(**index));
        Ok(listed.map(|(_, port)| (port.name.clone(), port.binding)).collect())
    }

    fn is_inherited(&self, index: u32) -> bool {
        self.inherited.as_ref().is_some_and(|inherited| inherited.contains(&index))
    }

    async fn update(&mut self, addresses: &BTreeSet<IpAddr>) -> io::Result<()> {
        // Otherwise the kernel ignores the namespace in a request for addresses.
        let netlink = Netlink::connect_strict()?;
        self.list(&netlink).await?;
        self.inherited.get_or_insert_with(|| self.ports.keys().copied().collect());

        let mut claims = BTreeMap::new();
        for (&index, port) in self.ports.iter().filter(|(_, port)| port.binding.is_none()) {
            let Some(peer) = port.peer else { continue };
            claims.insert(index, ignore_gone(read_peer(&netlink, peer, addresses).await)?.unwrap_or_default());
        }
        while let Some((index, binding)) = self.next_trusted_claim(&claims) {
            claims.remove(&index);
            // The link of the address's last holder may linger.
            let holders =
                self.ports.iter().filter(|(_, port)| port.binding.is_some_and(|it| it.address == binding.address));
            let changes = Vec::from_iter(holders.map(|(&old, _)| (old, None)).chain([(index, Some(binding))]));
            for (index, binding) in changes {
                let message = LinkUnspec::new_with_index(index).alias(alias(binding)).build();
                ignore_gone(netlink.link().set(message).execute().await)?;
                self.ports.entry(index).and_modify(|port| port.binding = binding);
                if binding.is_none() {
                    self.inherited.get_or_insert_default().insert(index);
                }
            }
        }
        Ok(())
    }

    /// The claim of a new port is trusted, and the newest port comes last. An inherited port may have a running container
    /// that has changed its addresses, so it is trusted only with an address that no other port has or claims.
    fn next_trusted_claim(&self, claims: &BTreeMap<u32, Vec<Binding>>) -> Option<(u32, Binding)> {
        let all = || claims.iter().flat_map(|(&index, claimed)| claimed.iter().map(move |&binding| (index, binding)));
        let is_undisputed = |&(index, binding): &(u32, Binding)| {
            let others = all().filter(|&(other, _)| other != index).map(|(_, binding)| binding);
            !others.chain(self.ports.values().filter_map(|port| port.binding)).any(|it| it.address == binding.address)
        };
        all().find(|&(index, _)| !self.is_inherited(index)).or_else(|| all().find(is_undisputed))
    }

    /// Returns the bridge's index, or `None` if it does not exist.
    async fn prepare(&mut self, netlink: &Handle, name: &str) -> io::Result<Option<u32>> {
        let link = ignore_gone(netlink.link().get().match_name(name).execute().try_next().await)?;
        let index = link.flatten().map(|link| link.header.index);
        if let Some(index) = index.filter(|_| index != self.prepared) {
            // Unlike the sysctls, these do not depend on what another program on the machine wants.
            let message = LinkBridge::new(name).index(index).nf_call_iptables(true).nf_call_ip6tables(true);
            ignore_gone(netlink.link().change(message.build()).execute().await)?;
        }
        self.prepared = index;
        Ok(index)
    }

    async fn list(&mut self, netlink: &Handle) -> io::Result<()> {
        if let Some(name) = self.bridge.clone()
            && self.prepare(netlink, &name).await?.is_none()
        {
            self.ports.clear();
            return Ok(());
        }
        let (bridge, mut request) = (self.prepared, netlink.link().get());
        let skip_stats = LinkAttribute::ExtMask(vec![LinkExtentMask::SkipStats]);
        request.message_mut().attributes.extend(bridge.map(LinkAttribute::Controller).into_iter().chain([skip_stats]));
        let listed = request.execute().try_filter_map(|link| std::future::ready(Ok(decode(link, bridge))));
        let mut ports: BTreeMap<u32, Port> = ignore_gone(listed.try_collect().await)?.unwrap_or_default();
        // Older kernels may skip a link if another is removed during the listing.
        for index in Vec::from_iter(self.ports.keys().copied().filter(|index| !ports.contains_key(index))) {
            let link = ignore_gone(netlink.link().get().match_index(index).execute().try_next().await)?;
            ports.extend(link.flatten().and_then(|link| decode(link, bridge)));
        }
        self.inherited.iter_mut().for_each(|inherited| inherited.retain(|index| ports.contains_key(index)));
        self.ports = ports;
        Ok(())
    }
}

/// Returns whether the kernel has `br_netfilter` now. Without it, traffic between two pods on a bridge passes no policy.
pub(crate) async fn load_bridge_netfilter() -> bool {
    let is_loaded = || std::path::Path::new("/proc/sys/net/bridge").exists();
    is_loaded() || (crate::programs::run("modprobe", &["br_netfilter"], "").await.is_ok() && is_loaded())
}

/// `None` unless the link is a port of `bridge`, or of any bridge if that is `None`.
fn decode(link: LinkMessage, bridge: Option<u32>) -> Option<(u32, Port)> {
    let (mut name, mut namespace, mut peer, mut binding, mut is_port) = (None, None, None, None, false);
    for attribute in link.attributes {
        match attribute {
            LinkAttribute::IfName(value) => name = Some(value),
            LinkAttribute::LinkNetNsId(id) => namespace = Some(id),
            LinkAttribute::Link(index) => peer = Some(index),
            LinkAttribute::IfAlias(text) => binding = parse_alias(&text),
            LinkAttribute::Controller(index) => is_port = bridge.is_none_or(|bridge| index == bridge),
            _ => {}
        }
    }
    is_port.then_some((link.header.index, Port { name: name?, peer: namespace.zip(peer), binding }))
}

/// A binding for each of `addresses` that the other end of a port has.
async fn read_peer(
    netlink: &Handle,
    (namespace, index): (i32, u32),
    addresses: &BTreeSet<IpAddr>,
) -> Result<Vec<Binding>, rtnetlink::Error> {
    let mut request = netlink.link().get().match_index(index);
    request.message_mut().attributes.push(LinkAttribute::IfNetnsId(namespace));
    let attributes = request.execute().try_next().await?.map(|link| link.attributes).unwrap_or_default();
    let mac = attributes.into_iter().find_map(|attribute| match attribute {
        LinkAttribute::Address(bytes) => <[u8; 6]>::try_from(bytes).ok(),
        _ => None,
    });
    let Some(mac) = mac else { return Ok(Vec::new()) };
    let mut request = netlink.address().get().set_link_index_filter(index);
    request.message_mut().attributes.push(AddressAttribute::TargetNetNsId(namespace));
    let (mut messages, mut found) = (request.execute(), BTreeSet::new());
    while let Some(message) = messages.try_next().await? {
        for attribute in message.attributes {
            if let AddressAttribute::Address(address) = attribute {
                found.extend(addresses.get(&address));
            }
        }
    }
    Ok(found.into_iter().map(|address| Binding { address, mac }).collect())
}

/// `None` if the link or its namespace has gone, which the kernel reports as an invalid argument.
fn ignore_gone<T>(result: Result<T, rtnetlink::Error>) -> io::Result<Option<T>> {
    use nix::errno::Errno;
    match result {
        Ok(value) => Ok(Some(value)),
        Err(rtnetlink::Error::NetlinkError(error)) => match Errno::from_raw(-error.raw_code()) {
            Errno::ENODEV | Errno::EINVAL => Ok(None),
            _ => Err(error.to_io()),
        },
        Err(error) => Err(io::Error::other(error)),
    }
}

fn alias(binding: Option<Binding>) -> String {
    binding.map_or(ALIAS_PREFIX.into(), |Binding { address, mac }| {
        format!("{ALIAS_PREFIX} {address} {}", hex::encode(mac))
    })
}

fn parse_alias(text: &str) -> Option<Binding> {
    let [ALIAS_PREFIX, address, mac] = text.split(' ').collect::<Vec<_>>()[..] else { return None };
    Some(Binding { address: address.parse().ok()?, mac: hex::decode(mac).ok()?.try_into().ok()? })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_bridge::{BRIDGE, Pod, add_bridge, in_namespace, sh};

    /// Each port, with the last byte of its address.
    async fn scan(ports: &mut BridgePorts, pods: &[u8]) -> String {
        let ports = ports.scan(&pods.iter().map(|&last| IpAddr::from([10, 1, 0, last])).collect()).await.unwrap();
        let show = |(name, binding): (String, Option<Binding>)| match binding {
            Some(binding) => format!("{name}={}", binding.address.to_string().trim_start_matches("10.1.0.")),
            None => format!("{name}=closed"),
        };
        Vec::from_iter(ports.into_iter().map(show)).join(" ")
    }

    #[test]
    fn as_root_a_binding_outlasts_the_process_the_pods_object_and_changes_inside_the_pod() {
        in_namespace(async {
            let mut ports = BridgePorts::new(BRIDGE.into());
            assert_eq!(scan(&mut ports, &[]).await, "");
            add_bridge("10.1.0.1/24");
            let (a, b) = (Pod::new("a", "10.1.0.2/24"), Pod::new("b", "10.1.0.3/24"));
            assert_eq!(scan(&mut ports, &[2]).await, "a=2");
            assert!(sh(&format!("ip -d link show {BRIDGE}")).contains("nf_call_iptables 1"));
            let before = ports.scan(&[b.address].into()).await.unwrap();
            assert_eq!(before["a"], Some(Binding { address: a.address, mac: a.mac }));
            a.sh("ip addr flush eth0; ip addr add 10.1.0.4/24 dev eth0; ip link set eth0 address 02:00:00:00:00:99");
            let restarted = BridgePorts::new(BRIDGE.into()).scan(&["10.1.0.4".parse().unwrap()].into()).await;
            assert_eq!(restarted.unwrap(), before);
            sh("ip link del dev a");
            assert_eq!(scan(&mut ports, &[3]).await, "b=3");
        });
    }

    #[test]
    fn as_root_running_pods_are_taken_over_and_none_gets_anothers_address() {
        in_namespace(async {
            add_bridge("10.1.0.1/24");
            let pods = [("a", 2), ("b", 3), ("c", 9)].map(|(name, last)| Pod::new(name, &format!("10.1.0.{last}/24")));
            pods[1].sh("ip addr add 10.1.0.2/24 dev eth0");
            let mut ports = BridgePorts::new(BRIDGE.into());
            assert_eq!(scan(&mut ports, &[2, 3, 4]).await, "a=2 b=3 c=closed");
            pods[2].sh("ip addr add 10.1.0.2/24 dev eth0");
            assert_eq!(scan(&mut ports, &[2, 3, 4]).await, "a=2 b=3 c=closed");
        });
    }

    #[test]
    fn as_root_a_reused_address_goes_to_the_new_port_and_closes_the_old() {
        in_namespace(async {
            add_bridge("10.1.0.1/24");
            let mut ports = BridgePorts::new(BRIDGE.into());
            scan(&mut ports, &[]).await;
            let _old = Pod::new("old", "10.1.0.2/24");
            assert_eq!(scan(&mut ports, &[2]).await, "old=2");
            let _new = Pod::new("new", "10.1.0.2/24");
            for mut ports in [ports, BridgePorts::new(BRIDGE.into())] {
                for _ in 0..2 {
                    assert_eq!(scan(&mut ports, &[2]).await, "new=2 old=closed");
                }
            }
        });
    }
}
