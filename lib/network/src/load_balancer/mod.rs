//! Forwards ports of the node's address to the endpoints of LoadBalancer Services.
//!
//! Only the ports in a [`Request`] are forwarded, whatever the Service has come to say, and never one on which a program
//! of the host listens. `watches` follows a Service, `backends` reads its endpoints, `rules` makes the table, and
//! `forwarder` applies it.

mod backends;
mod forwarder;
mod rules;
#[cfg(test)]
mod tests;
mod watches;

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::future::poll_fn;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::path::PathBuf;
use std::task::{Context, Poll};
use std::time::Duration;

use kube::Client;
use mesolet_pod::NamespacedName;
use tokio::sync::watch;
use tokio::time::{MissedTickBehavior, interval};

use self::forwarder::Forwarder;
pub(crate) use self::rules::PURPOSE;
use self::rules::ServiceRules;
use self::watches::ServiceWatches;
use crate::changes::Changes;
use crate::error_log::ErrorLog;
use crate::host_ports::{PortMapping, Protocol};
use crate::peering::node_tag;

/// How soon a program of the host that begins to listen on a forwarded port gets it, and how often a refusal is checked.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);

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
    /// It has no rules, for this cause. It is forwarded once the cause has ended.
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

/// What [`run`] needs.
pub struct LoadBalancerInputs {
    pub node_name: String,
    /// As in [`crate::NodeNetwork`].
    pub state_dir: PathBuf,
    pub client: Client,
    pub requests: watch::Receiver<Requests>,
    /// Gets each request's outcome once the kernel's rules agree with it.
    pub outcomes: watch::Sender<BTreeMap<u64, Outcome>>,
}

/// The rules that the requests need, and the outcomes once the kernel has those.
#[derive(Debug, Default)]
struct Plan {
    services: Vec<ServiceRules>,
    outcomes: BTreeMap<u64, Outcome>,
    /// The endpoints of an established request are unknown. The earlier process's table then stays as it is.
    is_incomplete: bool,
}

/// Dropping the future leaves the rules as they are.
pub async fn run(inputs: LoadBalancerInputs) -> Infallible {
    let LoadBalancerInputs { node_name, state_dir, client, requests: mut receiver, outcomes: sender } = inputs;
    let tag = node_tag(&node_name, &state_dir);
    let (mut forwarder, mut watches, mut errors) = (Forwarder::new(tag), BTreeMap::new(), ErrorLog::default());
    let mut checks = interval(CHECK_INTERVAL);
    checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let requests = receiver.borrow_and_update().clone();
        watches.retain(|id, _| requests.get(id).is_some_and(Option::is_some));
        for (id, request) in requests.iter().filter_map(|(id, request)| Some((id, request.as_ref()?))) {
            watches.entry(*id).or_insert_with(|| ServiceWatches::new(&client, &request.service));
        }
        let Plan { services, mut outcomes, is_incomplete } = Plan::of(&requests, &mut watches, &node_name);
        let is_new = |id: &u64| requests[id].as_ref().is_some_and(|request| !request.is_established);
        if is_incomplete {
            outcomes.retain(|id, outcome| is_new(id) && *outcome != Outcome::Forwarded);
        } else {
            let applied = async {
                if !services.is_empty() {
                    Changes::update(&state_dir, |changes| changes.tables = Some(tag))?;
                }
                forwarder.apply(services).await
            };
            let applied = applied.await;
            errors.check("cannot forward the ports of LoadBalancer Services", applied.as_ref());
            let refusals = applied.unwrap_or_else(|error| {
                // The kernel has the table that it had, so only a new request is known to have no rules.
                outcomes.retain(|id, _| is_new(id));
                outcomes.keys().map(|id| (*id, error.to_string())).collect()
            });
            outcomes.extend(refusals.into_iter().map(|(id, cause)| (id, Outcome::Refused(cause))));
        }
        sender.send_if_modified(|known| std::mem::replace(known, outcomes) != *known);
        let any_changed = |cx: &mut Context| {
            let changed = watches.values_mut().fold(false, |changed, watches| watches.poll(cx) | changed);
            if changed { Poll::Ready(()) } else { Poll::Pending }
        };
        tokio::select! {
            Ok(()) = receiver.changed() => {}
            () = poll_fn(any_changed) => {}
            () = forwarder.lost() => {}
            _ = checks.tick(), if !requests.is_empty() => {}
        }
    }
}

impl Plan {
    fn of(requests: &Requests, watches: &mut BTreeMap<u64, ServiceWatches>, node: &str) -> Self {
        let mut plan = Self::default();
        for (&id, request) in requests {
            let Some((request, watches)) = request.as_ref().zip(watches.get_mut(&id)) else {
                plan.outcomes.insert(id, Outcome::Released);
                continue;
            };
            match service_rules(id, request, watches, node) {
                Ok(Some(service)) => {
                    plan.services.push(service);
                    plan.outcomes.insert(id, Outcome::Forwarded);
                }
                Ok(None) => plan.is_incomplete |= request.is_established,
                Err(refusal) => _ = plan.outcomes.insert(id, Outcome::Refused(refusal.to_string())),
            }
        }
        plan
    }
}

/// `None` until the Service's endpoints are known.
fn service_rules(
    id: u64,
    request: &Request,
    watches: &mut ServiceWatches,
    node: &str,
) -> Result<Option<ServiceRules>, Refusal> {
    let address = match local_address(request.address) {
        Err(_) if request.is_established => request.address,
        found => found?,
    };
    for &(protocol, port) in &request.ports {
        if (PortMapping { protocol, container_port: port, host_port: port, host_ip: Some(address) }).has_listener() {
            return Err(Refusal::Listener(protocol, port));
        }
    }
    if let Some(backends) = watches.backends(request, node, address) {
        return Ok(Some(ServiceRules { id, address, backends: backends.clone() }));
    }
    match watches.lasting_failure() {
        Some(cause) if !request.is_established => Err(Refusal::Watch(cause.clone())),
        _ => Ok(None),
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
