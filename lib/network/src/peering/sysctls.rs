//! The kernel settings that pods' traffic needs.

use std::fs;

use ipnet::IpNet;
use tracing::warn;

use crate::bridge_ports::load_bridge_netfilter;
use crate::programs::iptables;

/// A node forwards to other nodes even while it has no pod. And the reply from a Service's pod on the same bridge is
/// translated back only if bridged packets pass through the firewall.
pub(super) async fn enable_forwarding(pods: IpNet) {
    load_bridge_netfilter().await;
    let forwarding = if pods.addr().is_ipv4() { "ipv4/ip_forward" } else { "ipv6/conf/all/forwarding" };
    for setting in [forwarding, &format!("bridge/bridge-nf-call-{}", iptables(pods))] {
        let path = format!("/proc/sys/net/{setting}");
        if !fs::read_to_string(&path).is_ok_and(|value| value.trim() == "1")
            && let Err(error) = fs::write(&path, "1")
        {
            warn!("cannot set {path} to 1: {error}; some Services will be out of reach until it is");
        }
    }
}
