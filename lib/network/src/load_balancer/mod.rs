//! Forwards ports of the node's address to the endpoints of LoadBalancer Services.
//!
//! Only the ports in a [`Request`] are forwarded, whatever the Service has come to say, and never one on which a program
//! of the host listens. `backends` reads a Service's endpoints, and `rules` makes the table.

mod backends;
mod rules;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::future::poll_fn;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::path::PathBuf;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::{Api, Client, ResourceExt};
use mesolet_kubeapi::{Watched, watch_labelled};
use mesolet_pod::NamespacedName;
use tokio::sync::watch;
use tokio::time::{MissedTickBehavior, interval};
use tracing::warn;

use self::backends::Backends;
use self::rules::{Forwarding, PURPOSE, protocol_number};
use crate::changes::Changes;
use crate::host_ports::{PortMapping, Protocol};
use crate::nft::Tables;
use crate::peering::owner_tag;
use crate::{conntrack, nft};

/// How soon a program of the host that begins to listen on a forwarded port gets it, and how often a failure is retried.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// A new request fails once its watches have failed this often.
const MAX_WATCH_FAILURES: u32 = 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    pub service: NamespacedName,
    pub uid: String,
    pub address: IpAddr,
    pub ports: BTreeSet<(Protocol, u16)>,
    /// It has been reported as forwarded, perhaps by an earlier process, so a passing failure does not end it.
    pub is_established: bool,
}

/// By an ID of the caller's. `None` asks for confirmation that the request's rules are gone.
pub type Requests = BTreeMap<u64, Option<Request>>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Forwarded,
    /// For good, with the cause. Its rules are gone.
    Refused(String),
    Released,
}

#[derive(Debug, thiserror::Error)]
enum Refusal {
    #[error("a program of the host listens on port {1}/{name}", name = .0.to_string().to_uppercase())]
    Listener(Protocol, u16),
    #[error("the node has no route to its own address: {0}")]
    Address(#[from] io::Error),
    #[error("the node cannot watch the Service and its EndpointSlices, for which it needs kube-proxy's rights: {0}")]
    Watch(String),
}

/// What [`LoadBalancers::run`] needs.
pub struct LoadBalancers {
    pub node_name: String,
    /// As in [`crate::NodeNetwork`].
    pub state_dir: PathBuf,
    pub client: Client,
    pub requests: watch::Receiver<Requests>,
    /// Gets each request's outcome once the kernel's rules agree with it.
    pub outcomes: watch::Sender<BTreeMap<u64, Outcome>>,
}

/// One request's Service and EndpointSlices.
struct Followed {
    services: WatchedObjects<Service>,
    slices: WatchedObjects<EndpointSlice>,
}

struct WatchedObjects<K> {
    events: BoxStream<'static, Watched<K>>,
    /// `None` until the first list.
    objects: Option<BTreeMap<String, K>>,
    failures: u32,
    last_failure: String,
}

/// The rules in the kernel.
struct Forwarder {
    tables: Tables,
    /// The endpoints of each UDP port, as of the last deletion of stale flows.
    flows: BTreeMap<(u8, SocketAddr), BTreeSet<SocketAddr>>,
}

impl LoadBalancers {
    /// Dropping the future leaves the rules as they are.
    pub async fn run(mut self) -> Infallible {
        let tag = owner_tag(&format!("{} {}", self.node_name, self.state_dir.display()));
        let (mut forwarder, mut followed) = (Forwarder::new(tag), BTreeMap::<u64, Followed>::new());
        let (mut refused, mut last_error) = (BTreeMap::<u64, String>::new(), None);
        let mut checks = interval(CHECK_INTERVAL);
        checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let requests = self.requests.borrow_and_update().clone();
            refused.retain(|id, _| requests.contains_key(id));
            followed.retain(|id, _| requests.get(id).is_some_and(Option::is_some));
            let (mut services, mut outcomes, mut awaits_list) = (Vec::new(), BTreeMap::new(), false);
            for (&id, request) in &requests {
                let Some(request) = request.as_ref().filter(|_| !refused.contains_key(&id)) else {
                    outcomes.insert(id, refused.get(&id).cloned().map_or(Outcome::Released, Outcome::Refused));
                    continue;
                };
                let followed = followed.entry(id).or_insert_with(|| Followed::new(&self.client, &request.service));
                match followed.forwarding(id, request, &self.node_name) {
                    Ok(Some(forwarding)) => {
                        services.push(forwarding);
                        outcomes.insert(id, Outcome::Forwarded);
                    }
                    Ok(None) => awaits_list |= request.is_established,
                    Err(refusal) => {
                        refused.insert(id, refusal.to_string());
                        outcomes.insert(id, Outcome::Refused(refusal.to_string()));
                    }
                }
            }
            // An earlier process's rules stay until they can be replaced, unless a port must be given up.
            let must_release = outcomes.values().any(|outcome| *outcome != Outcome::Forwarded);
            if must_release || !awaits_list {
                let applied = async {
                    if !services.is_empty() {
                        Changes::update(&self.state_dir, |changes| changes.tables = Some(tag))?;
                    }
                    forwarder.apply(&services).await
                };
                let error = applied.await.err().map(|error| error.to_string());
                if let Some(error) = &error {
                    if last_error.as_ref() != Some(error) {
                        warn!("cannot forward the ports of LoadBalancer Services: {error}");
                    }
                    // A failure changes nothing, so a new request has no rules.
                    outcomes.retain(|id, _| requests[id].as_ref().is_some_and(|request| !request.is_established));
                    for (id, outcome) in &mut outcomes {
                        *outcome = Outcome::Refused(refused.entry(*id).or_insert_with(|| error.clone()).clone());
                    }
                }
                last_error = error;
                self.outcomes.send_if_modified(|known| std::mem::replace(known, outcomes) != *known);
            }
            let any_changed = |cx: &mut Context| {
                let changed = followed.values_mut().map(|it| it.services.poll(cx) | it.slices.poll(cx));
                if changed.filter(|changed| *changed).count() > 0 { Poll::Ready(()) } else { Poll::Pending }
            };
            tokio::select! {
                Ok(()) = self.requests.changed() => {}
                () = poll_fn(any_changed) => {}
                () = forwarder.tables.lost() => {}
                _ = checks.tick(), if !requests.is_empty() => {}
            }
        }
    }
}

impl Followed {
    fn new(client: &Client, NamespacedName { namespace, name }: &NamespacedName) -> Self {
        let (services, slices) =
            (Api::namespaced(client.clone(), namespace), Api::namespaced(client.clone(), namespace));
        Self {
            services: WatchedObjects::new(mesolet_kubeapi::watch(services, &format!("metadata.name={name}"))),
            slices: WatchedObjects::new(watch_labelled(slices, &format!("kubernetes.io/service-name={name}"))),
        }
    }

    /// `None` until both watches have listed.
    fn forwarding(&self, id: u64, request: &Request, node: &str) -> Result<Option<Forwarding>, Refusal> {
        let address = match local_address(request.address) {
            Err(_) if request.is_established => request.address,
            found => found?,
        };
        for &(protocol, port) in &request.ports {
            if (PortMapping { protocol, container_port: port, host_port: port, host_ip: Some(address) }).has_listener()
            {
                return Err(Refusal::Listener(protocol, port));
            }
        }
        let Some((services, slices)) = self.services.objects.as_ref().zip(self.slices.objects.as_ref()) else {
            let failure = self.services.lasting_failure().or(self.slices.lasting_failure());
            return failure.filter(|_| !request.is_established).map_or(Ok(None), |it| Err(Refusal::Watch(it.clone())));
        };
        let service = services.values().find(|service| service.metadata.uid.as_ref() == Some(&request.uid));
        let slices = Vec::from_iter(slices.values());
        let mut backends = service.map(|service| Backends::of(service, &slices, node, address)).unwrap_or_default();
        backends.endpoints.retain(|port, _| request.ports.contains(port));
        Ok(Some(Forwarding { id, address, backends }))
    }
}

/// The address that packets for the node's `address` arrive with. It differs behind NAT. No packet is sent.
fn local_address(address: IpAddr) -> io::Result<IpAddr> {
    let any = if address.is_ipv4() { IpAddr::from(Ipv4Addr::UNSPECIFIED) } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    if UdpSocket::bind((address, 0)).is_ok() {
        return Ok(address);
    }
    socket.connect((address, 9))?;
    Ok(socket.local_addr()?.ip())
}

impl<K: ResourceExt> WatchedObjects<K> {
    fn new(events: BoxStream<'static, Watched<K>>) -> Self {
        Self { events, objects: None, failures: 0, last_failure: String::new() }
    }

    /// Takes in the events that are ready, and returns whether there were any.
    fn poll(&mut self, cx: &mut Context) -> bool {
        let mut has_changed = false;
        while let Poll::Ready(Some(event)) = self.events.poll_next_unpin(cx) {
            has_changed = true;
            match (event, &mut self.objects) {
                (Watched::Listed(all), known) => *known = Some(all.into_iter().map(|it| (it.name_any(), it)).collect()),
                (Watched::Applied(object), Some(known)) => _ = known.insert(object.name_any(), object),
                (Watched::Deleted(object), Some(known)) => _ = known.remove(&object.name_any()),
                (Watched::Failed(cause), None) => (self.failures, self.last_failure) = (self.failures + 1, cause),
                _ => {}
            }
        }
        has_changed
    }

    fn lasting_failure(&self) -> Option<&String> {
        (self.failures >= MAX_WATCH_FAILURES).then_some(&self.last_failure)
    }
}

impl Forwarder {
    fn new(tag: u16) -> Self {
        Self { tables: Tables::new(tag, &[PURPOSE]), flows: BTreeMap::new() }
    }

    /// Also deletes the tracked flows that lead to no endpoint. A UDP client that keeps sending would keep its own alive.
    async fn apply(&mut self, services: &[Forwarding]) -> Result<(), nft::Error> {
        self.tables.apply(rules::tables(services)).await?;
        let mut flows = BTreeMap::new();
        for Forwarding { address, backends, .. } in services {
            for ((protocol, port), endpoints) in backends.endpoints.iter().filter(|((it, _), _)| *it == Protocol::Udp) {
                flows.insert((protocol_number(*protocol), SocketAddr::new(*address, *port)), endpoints.clone());
            }
        }
        if flows == self.flows {
            return Ok(());
        }
        let is_stale = |flow: &conntrack::Flow| {
            let key = (flow.protocol, flow.original.destination);
            flows.get(&key).map_or(self.flows.contains_key(&key), |endpoints| !endpoints.contains(&flow.reply.source))
        };
        match conntrack::delete(is_stale).await {
            Ok(()) => self.flows = flows,
            Err(error) => warn!("UDP clients may keep sending to a Service's former endpoints: {error}"),
        }
        Ok(())
    }
}
