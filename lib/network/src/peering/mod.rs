//! The paths between machines: direct routes on one link, and VXLAN between the rest.
//!
//! - `paths`: the choice for each peer; `underlay`: what this machine has to choose from.
//! - `annotation`, `control_plane`: where Nodes, and other machines, announce that to each other.
//! - `machine`: carries the choices out, with `routes`, `vxlan`, `table`, `iptables` and `sysctls`.

mod annotation;
mod control_plane;
mod iptables;
mod machine;
mod paths;
mod routes;
mod sysctls;
mod table;
#[cfg(test)]
mod tests;
mod underlay;
mod vxlan;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use futures::FutureExt;
use ipnet::IpNet;
use kube::Client;
use mesolet_config::ClusterNetworkOptions;
use sha2::{Digest, Sha256};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use self::control_plane::{AnnouncedMachine, ControlPlaneWatch};
use self::machine::LocalMachine;
pub(crate) use self::machine::remove;
use crate::error_log::ErrorLog;
use crate::peers::{PeerWatch, Peers};

/// Routes and rules are checked this often: a link that goes down loses its routes, and a firewall reload drops rules.
pub(crate) const RESYNC_PERIOD: Duration = Duration::from_secs(30);
const RETRY_PERIOD: Duration = Duration::from_secs(3);

/// What [`run_node`] needs.
pub(crate) struct NodePeering<'a> {
    pub(crate) tag: u16,
    pub(crate) options: &'a ClusterNetworkOptions,
    pub(crate) name: &'a str,
    pub(crate) address: IpAddr,
    pub(crate) pods: IpNet,
    /// With the node's own rights.
    pub(crate) client: Client,
    /// With the right to watch every Node.
    pub(crate) proxier: Client,
}

/// Everything stays in place when the future is dropped.
pub(crate) async fn run_node(node: NodePeering<'_>) -> Infallible {
    let NodePeering { tag, options, name, address, pods, client, proxier } = node;
    sysctls::enable_forwarding(pods).await;
    let (announced, own) = watch::channel(None);
    // Peers use the Node's address in the pods' family, which on a machine with both may not be its first.
    let find_address = |nodes: &Peers| {
        let listed = || nodes.get(name).map(|own| own.address);
        Some(address).filter(|address| address.is_ipv4() == pods.addr().is_ipv4()).or_else(listed)
    };
    let (machine, control_plane) =
        (LocalMachine::new(tag, options, Some(pods)), ControlPlaneWatch::new(client.clone()));
    tokio::select! {
        never = follow_peers(machine, PeerWatch::new(proxier), control_plane, find_address, announced) => never,
        never = annotation::publish(client, name, own) => never,
    }
}

/// Maintains routes to every node's pods on a machine that is not a node, such as the API server's. They stay when the
/// future is dropped. `annotations` are for the ConfigMap that lists such machines, if this call creates it.
pub async fn keep_routes(
    client: Client,
    owner: &str,
    options: &ClusterNetworkOptions,
    annotations: BTreeMap<String, String>,
) -> Infallible {
    let (tag, (announced, own)) = (owner_tag(owner), watch::channel(None));
    let find_address = |nodes: &Peers| nodes.values().find_map(|node| underlay::source_for(node.address));
    let (nodes, control_plane) = (PeerWatch::new(client.clone()), ControlPlaneWatch::new(client.clone()));
    tokio::select! {
        never = follow_peers(LocalMachine::new(tag, options, None), nodes, control_plane, find_address, announced) => never,
        never = control_plane::publish(client, tag, annotations, own) => never,
    }
}

/// Distinguishes the routes and rules of two owners on one machine.
fn owner_tag(owner: &str) -> u16 {
    let digest = Sha256::digest(owner);
    u16::from_be_bytes([digest[0], digest[1]])
}

pub(crate) fn node_tag(node_name: &str, state_dir: &Path) -> u16 {
    owner_tag(&format!("{node_name} {}", state_dir.display()))
}

async fn follow_peers(
    mut machine: LocalMachine<'_>,
    mut nodes: PeerWatch,
    mut control_plane: ControlPlaneWatch,
    find_address: impl Fn(&Peers) -> Option<IpAddr>,
    announced: watch::Sender<Option<AnnouncedMachine>>,
) -> Infallible {
    let (mut resync, mut address, mut errors) = (Instant::now() + RESYNC_PERIOD, None, ErrorLog::default());
    loop {
        tokio::select! {
            () = nodes.changed() => while nodes.changed().now_or_never().is_some() {},
            () = control_plane.changed() => {}
            () = machine.table_lost() => machine.forget(),
            () = sleep_until(resync) => {
                machine.forget();
                resync = Instant::now() + RESYNC_PERIOD;
            }
        }
        let Some((nodes, control_plane)) = nodes.known().zip(control_plane.known()) else { continue };
        address = find_address(nodes).or(address);
        let Some(address) = address else { continue };
        let had_tunnels = machine.has_tunnels();
        let synced =
            errors.check("other nodes' pods may be out of reach", machine.sync(address, nodes, &control_plane).await);
        // udev gives a new device the machine's default settings a moment after it appears.
        if synced.is_none() || (machine.has_tunnels() && !had_tunnels) {
            resync = resync.min(Instant::now() + RETRY_PERIOD);
        }
        announced.send_if_modified(|known| std::mem::replace(known, machine.announced.clone()) != *known);
    }
}
