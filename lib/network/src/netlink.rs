//! Lists, adds and removes routes through rtnetlink, so that a node needs no `ip` program.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;

use futures::TryStreamExt;
use ipnet::IpNet;
use rtnetlink::packet_route::route::{RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteProtocol};
use rtnetlink::{Handle, RouteMessageBuilder};
use tokio_util::task::AbortOnDropHandle;

/// Marks mesolet's routes: `ip route show proto 109`.
const PROTOCOL: RouteProtocol = RouteProtocol::Other(109);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Route {
    pub(crate) to: IpNet,
    pub(crate) via: IpAddr,
}

/// mesolet's routes in the main table that have one metric. Each owner on a machine has a metric of its own.
pub(crate) struct RouteTable {
    handle: Handle,
    metric: u32,
    _connection: AbortOnDropHandle<()>,
}

impl RouteTable {
    pub(crate) fn open(metric: u32) -> io::Result<Self> {
        let (connection, handle, _) = rtnetlink::new_connection()?;
        Ok(Self { handle, metric, _connection: AbortOnDropHandle::new(tokio::spawn(connection)) })
    }

    pub(crate) async fn list(&self) -> io::Result<BTreeSet<Route>> {
        let all = self.handle.route().get(RouteMessage::default()).execute();
        all.try_filter_map(async |message| Ok(self.decode(&message))).try_collect().await.map_err(io_error)
    }

    pub(crate) async fn add(&self, route: Route) -> io::Result<()> {
        self.handle.route().add(self.encode(route)?).execute().await.map_err(io_error)
    }

    pub(crate) async fn remove(&self, route: Route) -> io::Result<()> {
        self.handle.route().del(self.encode(route)?).execute().await.map_err(io_error)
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
                RouteAttribute::Destination(address) => to = ip(address),
                RouteAttribute::Gateway(address) => via = ip(address),
                _ => {}
            }
        }
        is_own.then_some(Route { to: IpNet::new(to?, header.destination_prefix_length).ok()?, via: via? })
    }
}

fn ip(address: &RouteAddress) -> Option<IpAddr> {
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
