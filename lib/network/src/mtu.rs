//! The MTU of pods' links on mesolet's bridge, and of VXLAN tunnels.

use std::fs;
use std::net::IpAddr;

use ipnet::IpNet;
use mesolet_config::NetworkOptions;

pub(crate) const ETHERNET_MTU: u16 = 1500;

/// What is left of a link's MTU after the IP, UDP, VXLAN and Ethernet headers, but no less than IP allows.
pub(crate) fn inner_mtu(address: IpAddr, mtu: u16) -> u16 {
    let (headers, least) = if address.is_ipv4() { (50, 68) } else { (70, 1280) };
    mtu.saturating_sub(headers).max(least)
}

/// In a cluster it leaves room for VXLAN, which a node may come to need after its pods have started.
pub(crate) fn for_pods(cidr: IpNet, bridge_with_pods: Option<&str>, options: &NetworkOptions) -> u16 {
    // A bridge silently drops what one pod sends to another with a smaller MTU, so all of its pods have the same.
    options.network_plugin_mtu.or_else(|| of_link(bridge_with_pods?)).unwrap_or_else(|| {
        let mtu = of_default_route().unwrap_or(ETHERNET_MTU);
        let is_in_cluster = options.await_pod_cidr || options.pod_network.is_some();
        if is_in_cluster { inner_mtu(cidr.addr(), mtu) } else { mtu }
    })
}

fn of_default_route() -> Option<u16> {
    let routes = fs::read_to_string("/proc/thread-self/net/route").ok()?;
    of_link(routes.lines().find_map(|line| match line.split('\t').collect::<Vec<_>>()[..] {
        [interface, "00000000", _, _, _, _, _, "00000000", ..] => Some(interface),
        _ => None,
    })?)
}

fn of_link(name: &str) -> Option<u16> {
    // /sys shows the network namespace of whoever mounted it, so it is the fallback for a kernel with no IPv6.
    let sources = [format!("/proc/sys/net/ipv6/conf/{name}/mtu"), format!("/sys/class/net/{name}/mtu")];
    sources.iter().find_map(|source| fs::read_to_string(source).ok()?.trim().parse().ok())
}
