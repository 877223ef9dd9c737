//! Brings this machine's table, VXLAN device and routes into line with its peers.

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use mesolet_config::{ClusterNetworkOptions, ProxyMode, VxlanMode};

use super::control_plane::AnnouncedMachine;
use super::paths::{Endpoint, Machine, Path};
use super::routes::{Destination, NextHop, RouteMap, Routes};
use super::underlay::Underlay;
use super::vxlan::{self, Device};
use super::{iptables, table};
use crate::announcement::{Announcement, VxlanListener};
use crate::mtu::inner_mtu;
use crate::netlink::Netlink;
use crate::nft::{self, Table, Tables};
use crate::peers::Peers;

#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error("cannot change routes: {0}")]
    Routes(#[from] io::Error),
    #[error("cannot change the firewall, without which only agents on this link are reached: {0}")]
    Nft(nft::Error),
    #[error("cannot change the firewall: {0}")]
    Iptables(io::Error),
    #[error(
        "cannot set up VXLAN on UDP port {port}: {cause}; the kernel needs the module vxlan, and the port must be free \
         (see --vxlan-port)"
    )]
    Vxlan { port: u16, cause: io::Error },
    #[error(
        "cannot route to the pods in {pods} through {via}: {cause}. VXLAN needs nft, --install-routes, and the Node's \
         address on a link, at both ends"
    )]
    Unreachable { pods: IpNet, via: IpAddr, cause: String },
}

/// Between two calls of [`Self::forget`] it trusts what it has set, so a change of one peer costs a few calls.
pub(super) struct LocalMachine<'a> {
    tag: u16,
    options: &'a ClusterNetworkOptions,
    /// `None` on a machine that is no Node.
    own_pods: Option<IpNet>,
    tables: Tables,
    /// Whether the kernel is known to have the table.
    is_filtered: bool,
    /// `None` until the chain has been made or removed.
    has_iptables_chain: Option<bool>,
    underlay: Option<Underlay>,
    device: Option<Device>,
    has_tunnels: bool,
    /// Whether the device and the routing rule are known to match `has_tunnels`.
    is_device_checked: bool,
    routes: Routes,
    /// What peers may be told. The table is in place first.
    pub(super) announced: Option<AnnouncedMachine>,
}

impl<'a> LocalMachine<'a> {
    pub(super) fn new(tag: u16, options: &'a ClusterNetworkOptions, own_pods: Option<IpNet>) -> Self {
        Self {
            tag,
            options,
            own_pods,
            tables: Tables::new(tag, &[table::PURPOSE]),
            is_filtered: false,
            has_iptables_chain: None,
            underlay: None,
            device: None,
            has_tunnels: false,
            is_device_checked: false,
            routes: Routes::new(tag),
            announced: None,
        }
    }

    /// Has the next [`Self::sync`] read everything from the kernel again.
    pub(super) fn forget(&mut self) {
        (self.underlay, self.device, self.is_device_checked) = (None, None, false);
        self.routes.forget();
    }

    /// Returns once someone has removed the table. Cancel-safe.
    pub(super) async fn table_lost(&mut self) {
        self.tables.lost().await;
        self.is_filtered = false;
    }

    pub(super) fn has_tunnels(&self) -> bool {
        self.has_tunnels
    }

    /// Does all that it can, and returns the first failure.
    pub(super) async fn sync(
        &mut self,
        address: IpAddr,
        nodes: &Peers,
        control_plane: &[AnnouncedMachine],
    ) -> Result<(), Error> {
        let netlink = Netlink::connect()?;
        let (underlay, is_resync) = match self.underlay.take().filter(|known| known.address == address) {
            Some(known) => (known, false),
            None => {
                self.forget();
                (Underlay::read(&netlink, address).await?, true)
            }
        };
        let control_plane = control_plane.iter().map(|it| Machine {
            address: it.address,
            pods: None,
            announcement: Some(&it.announcement),
        });
        let nodes = nodes.values().map(|it| Machine {
            address: it.address,
            pods: Some(it.pods),
            announcement: it.announcement.as_ref(),
        });
        let mut peers =
            Vec::from_iter(control_plane.chain(nodes).filter(|peer| peer.address.is_ipv4() == address.is_ipv4()));
        let pods = Vec::from_iter(peers.iter().filter_map(|peer| peer.pods));
        peers.retain(|peer| peer.address != address && !underlay.is_local(peer.address));

        let (mut own, mut paths) = self.choose_paths(&underlay, &peers, true);
        // The table comes before the device, which it guards, and before the routes: a connection opened in between
        // would stay masqueraded until it closed.
        let filtered = self.tables.apply(vec![self.table(address, &pods, &paths)]).await.map_err(Error::Nft);
        match filtered {
            Ok(()) => self.is_filtered = true,
            // The earlier table is still there, and matches the routes.
            Err(error) if self.is_filtered => return Err(error),
            Err(_) => (own, paths) = self.choose_paths(&underlay, &peers, false),
        }
        self.announced = Some(AnnouncedMachine { address, announcement: own });
        let opened = self.sync_iptables(&pods, is_resync).await.map_err(Error::Iptables);
        let routed = if self.installs_routes() { self.sync_routes(&netlink, &underlay, &paths).await } else { Ok(()) };
        self.underlay = Some(underlay);
        filtered.and(routed).and(opened)
    }

    fn installs_routes(&self) -> bool {
        self.options.install_routes || self.own_pods.is_none()
    }

    fn endpoint(&self, address: IpAddr) -> Endpoint {
        Endpoint { address, listener: VxlanListener::new(self.tag, self.options.vxlan_port) }
    }

    fn choose_paths<'p>(
        &self,
        underlay: &Underlay,
        peers: &[Machine<'p>],
        is_filtered: bool,
    ) -> (Announcement, Vec<(Machine<'p>, Path)>) {
        let takes_vxlan = is_filtered && underlay.has_address && self.installs_routes();
        let subnets = if self.options.vxlan == VxlanMode::Always { Vec::new() } else { underlay.subnets.clone() };
        let own =
            Announcement::new(subnets, underlay.mtu, takes_vxlan.then(|| self.endpoint(underlay.address).listener));
        let paths = peers.iter().map(|&peer| (peer, Path::between(underlay.address, &own, peer))).collect();
        (own, paths)
    }

    fn table(&self, address: IpAddr, pods: &[IpNet], paths: &[(Machine<'_>, Path)]) -> Table {
        // A Node that has announced nothing may have no route back to pods. Only policies need the pod's address.
        let sees_pods = |(peer, path): &&(Machine<'_>, Path)| {
            let has_route = *path != Path::Unknown || (peer.announcement.is_some() && !self.installs_routes());
            has_route && peer.pods.is_some() && self.options.network_policy
        };
        let endpoint =
            |peer: &Machine<'_>| Some(Endpoint { address: peer.address, listener: peer.announcement?.vxlan? });
        table::build(&table::Inputs {
            own: self.endpoint(address),
            device: &vxlan::name(self.tag),
            own_pods: self.own_pods,
            pods: pods.to_vec(),
            nodes: paths.iter().filter(sees_pods).map(|(peer, _)| peer.address).collect(),
            endpoints: paths.iter().filter_map(|(peer, _)| endpoint(peer)).collect(),
            tunnels: paths.iter().filter_map(|(peer, path)| Some((path.tunnel()?, peer.pods))).collect(),
        })
    }

    async fn sync_iptables(&mut self, pods: &[IpNet], is_resync: bool) -> io::Result<()> {
        let (tag, Some(own_pods)) = (self.tag, self.own_pods) else { return Ok(()) };
        let had_chain = self.has_iptables_chain.replace(!self.is_filtered);
        if !self.is_filtered {
            let others = Vec::from_iter(pods.iter().copied().filter(|pods| *pods != own_pods));
            return iptables::keep_sources(tag, own_pods, &others).await;
        }
        if had_chain != Some(false) {
            iptables::stop_keeping_sources(tag, own_pods).await;
        }
        if is_resync && self.options.proxy_mode == ProxyMode::Nftables {
            iptables::forward_services(tag, own_pods).await?;
        }
        Ok(())
    }

    async fn sync_routes(
        &mut self,
        netlink: &Netlink,
        underlay: &Underlay,
        paths: &[(Machine<'_>, Path)],
    ) -> Result<(), Error> {
        let port = self.options.vxlan_port;
        let tunnelled = self.sync_device(netlink, underlay, paths).await.map_err(|cause| Error::Vxlan { port, cause });
        // A Node's own connections to pods come from its address, which is what a policy's `ipBlock` names.
        let source = (underlay.has_address && self.own_pods.is_some()).then_some(underlay.address);
        let mut wanted = RouteMap::new();
        for (peer, path) in paths {
            let hop = match (path.tunnel(), &self.device) {
                (None, _) => NextHop { via: peer.address, source, tunnel: None },
                (Some(tunnel), Some(device)) => {
                    let (via, source) = (tunnel.gateway, Some(underlay.address));
                    NextHop { via, source, tunnel: Some((device.index(), tunnel.mtu.into())) }
                }
                (Some(_), None) => continue,
            };
            wanted.extend(peer.pods.map(|pods| (Destination::Pods(pods), hop)));
            if hop.tunnel.is_some() && self.own_pods.is_some() {
                wanted.insert(Destination::Peer(peer.address), hop);
            }
        }
        self.routes.sync(netlink, &wanted).await?;
        tunnelled?;
        // A Node that has announced nothing has no pods, or runs a release that has no VXLAN.
        for (peer, _) in paths.iter().filter(|(peer, _)| peer.announcement.is_some()) {
            if let Some(pods) = peer.pods
                && let Some(cause) = self.routes.refusal(Destination::Pods(pods))
            {
                return Err(Error::Unreachable { pods, via: peer.address, cause: cause.to_string() });
            }
        }
        Ok(())
    }

    /// The device exists only while a peer needs it, so that a cluster on one link opens no port.
    async fn sync_device(
        &mut self,
        netlink: &Netlink,
        underlay: &Underlay,
        paths: &[(Machine<'_>, Path)],
    ) -> io::Result<()> {
        let tunnels = Vec::from_iter(paths.iter().filter_map(|(_, path)| path.tunnel()));
        let has_tunnels = !tunnels.is_empty();
        let is_stale = !std::mem::take(&mut self.is_device_checked) || self.has_tunnels != has_tunnels;
        self.has_tunnels = has_tunnels;
        if is_stale {
            self.device = None;
            if has_tunnels {
                let (own, mtu) = (self.endpoint(underlay.address), inner_mtu(underlay.address, underlay.mtu));
                self.device = Some(Device::open(netlink, self.tag, own, mtu).await?);
            } else {
                vxlan::remove(netlink, self.tag).await?;
            }
        }
        if let Some(device) = &mut self.device {
            device.sync(netlink, &tunnels).await?;
        }
        if is_stale {
            let pods = self.own_pods.filter(|_| has_tunnels);
            self.routes.sync_rule(netlink, pods).await?;
            if pods.is_some_and(|pods| pods.addr().is_ipv4()) {
                vxlan::loosen_reverse_path_filter(self.tag)?;
            }
        }
        self.is_device_checked = true;
        Ok(())
    }
}

/// Removes all that a [`LocalMachine`] with this tag has made, except its nftables table.
pub(crate) async fn remove(tag: u16, pods: IpNet) -> io::Result<()> {
    iptables::stop_keeping_sources(tag, pods).await;
    iptables::stop_forwarding_services(tag, pods).await;
    let (netlink, mut routes) = (Netlink::connect()?, Routes::new(tag));
    vxlan::remove(&netlink, tag).await?;
    routes.sync(&netlink, &RouteMap::new()).await?;
    routes.sync_rule(&netlink, None).await
}
