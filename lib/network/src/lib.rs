//! A node's network: its pods' bridge and CNI calls, routes to the other nodes' pods, and kube-proxy.
//!
//! | module | job |
//! |---|---|
//! | [`cni`] | Connects the node's own pods. The container runtime calls it. |
//! | [`host_ports`] | Port mappings, and the check that a host port is free. |
//! | [`load_balancer`] | Forwards the ports of LoadBalancer Services. |
//! | `node` | [`run`]: the parts below, for one node of a cluster. |
//! | `peers` | Each node's pod CIDR and address, from the API server. |
//! | `announcement` | What a machine tells its peers about its link. |
//! | `peering` | Routes and VXLAN to the other nodes' pods, and the source address that they see. |
//! | `mtu` | The MTU of pods' links and of tunnels. |
//! | `netlink` | A connection to rtnetlink. |
//! | `location` | Whether the node's pods are on mesolet's bridge. |
//! | `firewall` | Keeps the rules for the node's pods up to date, and holds each new pod at the [`PodGate`]. |
//! | [`policy`] | NetworkPolicy, as pure functions. |
//! | `nft` | mesolet's own nftables tables. |
//! | `bridge_ports` | The port and the MAC address of each pod on the bridge. |
//! | `spoofing` | The rules by which a pod sends only from its own address. |
//! | [`protected`] | The endpoints outside the pod network that are closed to pods. |
//! | `conntrack` | Deletes tracked connections. |
//! | `proxy` | Supervises kube-proxy, and rotates its log. |
//! | `proxy_rules`, `iptables_save` | Remove kube-proxy's rules; remove any from an iptables table. |
//! | `readiness` | [`Readiness`]: why the Node is not ready. |
//! | `changes`, `removal` | A record of the changes to the machine; [`clean_up`], which undoes them. |
//! | `error_log` | Logs an error once. |
//! | `programs` | Finds and runs programs, installed on the node or fetched from the scheduler. |
//!
//! Routes and rules outlive the process, so that its restart breaks no connection.

mod announcement;
mod bridge_ports;
mod changes;
pub mod cni;
mod conntrack;
mod error_log;
mod firewall;
pub mod host_ports;
mod iptables_save;
pub mod load_balancer;
mod location;
mod mtu;
mod netlink;
mod nft;
mod node;
mod peering;
mod peers;
pub mod policy;
mod programs;
pub mod protected;
mod proxy;
mod proxy_rules;
mod readiness;
mod removal;
mod spoofing;
#[cfg(test)]
mod test_bridge;

pub use announcement::PEER_ANNOTATION;
pub use firewall::{LocalPod, NotCovered, PodGate, PoliciesSynced, check_firewall_support, remove_firewall};
pub use node::{NodeNetwork, run, run_firewall_alone};
pub use peering::keep_routes;
pub use programs::{
    BRIDGE_PLUGINS, find_program, plugins_to_serve, proxy_to_serve, use_fetched_plugins, wants_plugins,
};
pub use readiness::Readiness;
pub use removal::{clean_up, remove_forwarding};
