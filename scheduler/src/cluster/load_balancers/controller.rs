//! Picks each Service's agents, has the core claim the ports there, and lists the addresses on which they are served.
//! No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use mesolet_contract::service::{Port, ServicePorts};
use mesolet_kubeapi::events::{Event, InvolvedObject};
use mesolet_kubeapi::{Watched, is_older_version};
use mesolet_pod::NamespacedName;
use serde_json::Value;

use super::object::{LoadBalancerSpec, ObservedService, ObservedSlice, SELECTOR, Status};
use crate::cluster::nodes::ServingNode;
use crate::cluster::nodes::object::NO_LOAD_BALANCERS;
use crate::cluster::selector::{AgentSelector, InvalidSelector};
use crate::cluster::work_queue::{WorkQueue, WriteResult};
use crate::core::{Core, PortRequest, PortState, Timers};

const CLASS: &str = "k8s.mesosphere.io/mesolet";
/// Changes are gathered for this long, since a sync looks at every Service and Node.
const SYNC_DELAY: Duration = Duration::from_millis(100);
/// A status that another controller has cleared is left alone for this long, so that the two do not write in a loop.
const CLEARED_DELAY: Duration = Duration::from_secs(60);
const MAX_PORTS: usize = 100;
const MAX_CAUSES: usize = 8;

#[derive(Clone, Debug, Default)]
pub struct LoadBalancerOptions {
    pub selector: AgentSelector,
    /// Whether a Service with no `loadBalancerClass` is served.
    pub is_default: bool,
    pub api_server_port: Option<u16>,
}

/// Why a Service is served on no agent.
#[derive(Debug, thiserror::Error)]
enum Refusal {
    #[error("its annotation {SELECTOR} is wrong: {0}")]
    Selector(#[from] InvalidSelector),
    #[error("it has more than {MAX_PORTS} ports")]
    TooManyPorts,
    #[error("port {0} is reserved for the API server")]
    ApiServerPort(u16),
    #[error("port {0} is a node port of the Service {1}")]
    NodePort(Port, NamespacedName),
    #[error("port {0} of {1} is among the externalIPs of the Service {2}")]
    ExternalIp(Port, IpAddr, NamespacedName),
    #[error(
        "no Node matches --load-balancer-selector and the annotation {SELECTOR}, and lacks the label {NO_LOAD_BALANCERS}"
    )]
    NoNode,
    #[error("its loadBalancerIP, {0:?}, is not the address of a Node that may serve it")]
    Address(String),
    #[error("no Node that may serve it has an address in its ipFamilies")]
    Family,
}

/// The ports that kube-proxy serves, each with the address if it is not a node port, and the Service.
type ProxiedPorts<'a> = BTreeMap<Port, Vec<(Option<IpAddr>, &'a NamespacedName)>>;

pub(crate) type ServiceWritten = (NamespacedName, WriteResult<Box<ObservedService>>);

pub(super) struct LoadBalancerController {
    options: LoadBalancerOptions,
    /// The type of the condition that marks a Service's status as this controller's.
    condition: String,
    services: BTreeMap<NamespacedName, Box<ObservedService>>,
    slices: BTreeMap<NamespacedName, ObservedSlice>,
    /// The status patches that the last sync found to be needed.
    patches: BTreeMap<NamespacedName, Value>,
    queue: WorkQueue<NamespacedName>,
    cleared: Timers<NamespacedName>,
    /// By the Service's UID, the causes for which it has had an event, while they last.
    reported: BTreeMap<String, BTreeSet<String>>,
    events: Vec<Event>,
    sync_at: Option<Instant>,
}

impl LoadBalancerController {
    pub(super) fn new(options: LoadBalancerOptions, condition: String) -> Self {
        let (services, slices, patches, queue, cleared, reported, events) = Default::default();
        Self { options, condition, services, slices, patches, queue, cleared, reported, events, sync_at: None }
    }

    /// A Node, or the state of a Service's ports, may have changed.
    pub(super) fn request_sync(&mut self, now: Instant) {
        self.sync_at.get_or_insert(now + SYNC_DELAY);
    }

    pub(super) fn handle_service(&mut self, now: Instant, event: Watched<Box<ObservedService>>) {
        match event {
            Watched::Listed(all) => self.services = all.into_iter().map(|it| (it.name.clone(), it)).collect(),
            Watched::Applied(service) => {
                // The answer to a write can overtake the watch.
                let known = self.services.get(&service.name);
                if known.is_some_and(|known| is_older_version(service.version.as_deref(), known.version.as_deref())) {
                    return;
                }
                if service.was_cleared(&self.condition) && known.is_some_and(|known| known.load_balancer.is_some()) {
                    self.cleared.set_no_later_than(service.name.clone(), now + CLEARED_DELAY);
                }
                self.services.insert(service.name.clone(), service);
            }
            Watched::Deleted(service) => _ = self.services.remove(&service.name),
            Watched::Failed(_) => return,
        }
        self.request_sync(now);
    }

    pub(super) fn handle_slice(&mut self, now: Instant, event: Watched<ObservedSlice>) {
        let service = match event {
            Watched::Listed(all) => {
                self.slices = all.into_iter().map(|slice| (slice.name.clone(), slice)).collect();
                return self.request_sync(now);
            }
            Watched::Applied(slice) => {
                let service = slice.service.clone();
                self.slices.insert(slice.name.clone(), slice);
                service
            }
            Watched::Deleted(slice) => self.slices.remove(&slice.name).and_then(|slice| slice.service),
            Watched::Failed(_) => None,
        };
        if service.and_then(|name| self.services.get(&name)).is_some_and(|it| it.load_balancer.is_some()) {
            self.request_sync(now);
        }
    }

    pub(super) fn handle_written(&mut self, now: Instant, (name, result): ServiceWritten) {
        self.queue.done(now, &name, result.is_ok());
        if let Ok(Some(service)) = result
            && self.services.get(&name).is_some_and(|known| known.uid == service.uid)
        {
            self.patches.remove(&name);
            self.handle_service(now, Watched::Applied(service));
        }
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        [self.sync_at, self.queue.next_retry(), self.cleared.next()].into_iter().flatten().min()
    }

    pub(super) fn handle_timeout(&mut self, now: Instant, core: &mut Core, nodes: impl Iterator<Item = ServingNode>) {
        if self.sync_at.take_if(|time| *time <= now).is_some() || self.cleared.pop_due(now).is_some() {
            self.sync(core, nodes);
        }
    }

    pub(super) fn poll_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }

    /// The caller sends the status patch, and then calls [`Self::handle_written`].
    pub(super) fn poll_write(&mut self, now: Instant) -> Option<(NamespacedName, Value)> {
        self.queue.next(now, |name| self.patches.get(name).cloned())
    }

    pub(super) fn sync(&mut self, core: &mut Core, nodes: impl Iterator<Item = ServingNode>) {
        let (mut own, mut patches) = (Vec::new(), BTreeMap::new());
        for service in self.services.values() {
            let is_own_class =
                |spec: &&LoadBalancerSpec| spec.class.as_ref().map_or(self.options.is_default, |class| class == CLASS);
            match service.load_balancer.as_ref().filter(is_own_class).zip(service.own_addresses(&self.condition)) {
                Some((spec, listed)) => own.push((service, spec, listed)),
                None => {
                    patches.extend(service.status_patch(&self.condition, None).map(|it| (service.name.clone(), it)))
                }
            }
        }
        // A Service that is being served comes first, and then the older.
        own.sort_by_key(|(service, _, listed)| (listed.is_empty(), &service.created));
        let (mut proxied, mut serving) = (ProxiedPorts::new(), Vec::new());
        if !own.is_empty() {
            serving.extend(nodes);
            for service in self.services.values() {
                service
                    .proxied
                    .iter()
                    .for_each(|(ip, port)| proxied.entry(*port).or_default().push((*ip, &service.name)));
            }
        }
        let (mut requests, mut reported) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
        let selected = own.iter().map(|(service, spec, _)| self.select(&service.name, spec, &serving, &proxied));
        let selected = Vec::from_iter(selected);
        for ((service, spec, listed), nodes) in own.iter().zip(&selected) {
            for &ServingNode { agent, address, .. } in nodes.iter().flatten() {
                let (name, uid, ports) = (service.name.clone(), service.uid.clone(), spec.ports.clone());
                let ports = ServicePorts { service: name, uid, address: *address, ports };
                requests
                    .entry(agent.clone())
                    .or_default()
                    .push(PortRequest { ports, is_listed: listed.contains(address) });
            }
        }
        core.request_service_ports(requests);

        for ((service, spec, listed), nodes) in own.into_iter().zip(selected) {
            let outcome = match nodes {
                Ok(nodes) => {
                    let states =
                        nodes.into_iter().map(|node| (node, core.service_port_state(&node.agent, &service.uid)));
                    Outcome::of(states, &listed, spec.is_local.then(|| self.nodes_with_endpoints(&service.name)))
                }
                Err(refusal) => Outcome { refusals: [(refusal.to_string(), Vec::new())].into(), ..Outcome::default() },
            };
            let about = InvolvedObject::Service { name: service.name.clone(), uid: service.uid.clone() };
            let mut causes = self.reported.remove(&service.uid).unwrap_or_default();
            causes.retain(|cause| outcome.refusals.contains_key(cause));
            for (_, message) in outcome.messages().filter(|(cause, _)| causes.insert((*cause).clone())) {
                self.events.push(Event {
                    about: about.clone(),
                    warning: true,
                    reason: "LoadBalancerRefused".into(),
                    message,
                });
            }
            reported.insert(service.uid.clone(), causes);
            // A new scheduler leaves the last one's status until it knows better.
            let is_provisional =
                outcome.is_undecided && outcome.addresses == listed && service.condition(&self.condition).is_some();
            if !is_provisional && !self.cleared.is_set(&service.name) {
                let patch = service.status_patch(&self.condition, Some(&outcome.status()));
                patches.extend(patch.map(|patch| (service.name.clone(), patch)));
            }
        }
        patches.keys().for_each(|name| self.queue.add(name));
        (self.patches, self.reported) = (patches, reported);
    }

    /// The Nodes on which to claim the Service's ports, ready or not.
    fn select<'a>(
        &self,
        name: &NamespacedName,
        spec: &LoadBalancerSpec,
        nodes: &'a [ServingNode],
        proxied: &ProxiedPorts,
    ) -> Result<Vec<&'a ServingNode>, Refusal> {
        let selector: AgentSelector = spec.selector.parse()?;
        if spec.ports.len() > MAX_PORTS {
            return Err(Refusal::TooManyPorts);
        }
        let mut nodes = Vec::from_iter(nodes);
        let mut narrow = |keep: &dyn Fn(&ServingNode) -> bool, refusal| {
            nodes.retain(|node| keep(node));
            if nodes.is_empty() { Err(refusal) } else { Ok(()) }
        };
        let is_selected = |ServingNode { node, .. }: &ServingNode| {
            self.options.selector.admits(&node.labels)
                && selector.admits(&node.labels)
                && !node.labels.contains_key(NO_LOAD_BALANCERS)
        };
        narrow(&is_selected, Refusal::NoNode)?;
        if let Some(wanted) = &spec.address {
            narrow(&|node| wanted.parse() == Ok(node.address), Refusal::Address(wanted.clone()))?;
        }
        let family = |node: &ServingNode| if node.address.is_ipv4() { "IPv4" } else { "IPv6" };
        narrow(&|node| spec.families.iter().any(|it| it == family(node)), Refusal::Family)?;
        for &port in &spec.ports {
            // An ingress controller needs 443. If an API server listens on it, that node refuses it.
            if self.options.api_server_port == Some(port.number) && port.number != 443 {
                return Err(Refusal::ApiServerPort(port.number));
            }
            for &(address, owner) in proxied.get(&port).into_iter().flatten().filter(|(_, owner)| *owner != name) {
                let Some(address) = address else { return Err(Refusal::NodePort(port, owner.clone())) };
                narrow(&|node| node.address != address, Refusal::ExternalIp(port, address, owner.clone()))?;
            }
        }
        Ok(nodes)
    }

    fn nodes_with_endpoints(&self, service: &NamespacedName) -> BTreeSet<&str> {
        let first = NamespacedName { namespace: service.namespace.clone(), name: String::new() };
        let slices = self.slices.range(first..).take_while(|(name, _)| name.namespace == service.namespace);
        let slices = slices.filter(|(_, slice)| slice.service.as_ref() == Some(service));
        slices.flat_map(|(_, slice)| &slice.nodes).map(String::as_str).collect()
    }
}

/// How a Service fares on its Nodes.
#[derive(Debug, Default)]
pub(super) struct Outcome<'a> {
    addresses: BTreeSet<IpAddr>,
    /// Each cause with its Nodes, or with none if it holds everywhere.
    refusals: BTreeMap<String, Vec<&'a str>>,
    is_undecided: bool,
    lacks_endpoints: bool,
}

impl<'a> Outcome<'a> {
    /// `listed` has the addresses in the status. `endpoints` has the Nodes with a ready one, under the policy `Local`.
    pub(super) fn of<'s>(
        states: impl Iterator<Item = (&'a ServingNode, Option<&'s PortState>)>,
        listed: &BTreeSet<IpAddr>,
        endpoints: Option<BTreeSet<&str>>,
    ) -> Self {
        let (mut outcome, mut serving) = (Self::default(), Vec::new());
        for (node, state) in states.filter(|(node, _)| node.is_ready) {
            match state {
                Some(PortState::Served) => serving.push(node),
                Some(PortState::Refused(cause)) => {
                    outcome.refusals.entry(cause.to_string()).or_default().push(&node.node.name)
                }
                Some(PortState::Undecided) | None => {
                    outcome.is_undecided = true;
                    serving.extend(listed.contains(&node.address).then_some(node));
                }
            }
        }
        if let Some(endpoints) = endpoints.filter(|_| !serving.is_empty()) {
            serving.retain(|node| endpoints.contains(node.node.name.as_str()));
            outcome.lacks_endpoints = serving.is_empty();
        }
        // A cordon announces a drain, but the Node still serves, which is better than no address.
        if serving.iter().any(|node| !node.node.is_cordoned()) {
            serving.retain(|node| !node.node.is_cordoned());
        }
        Self { addresses: serving.iter().map(|node| node.address).collect(), ..outcome }
    }

    /// Each cause with its message.
    fn messages(&self) -> impl Iterator<Item = (&String, String)> {
        self.refusals.iter().take(MAX_CAUSES).map(|(cause, nodes)| {
            let message = match nodes[..] {
                [] => format!("not served: {cause}"),
                [node] => format!("not served on {node}: {cause}"),
                [first, ..] => format!("not served on {first} and {} more: {cause}", nodes.len() - 1),
            };
            (cause, message)
        })
    }

    pub(super) fn status(&self) -> Status {
        let (reason, summary) = if !self.addresses.is_empty() {
            ("Served", None)
        } else if self.lacks_endpoints {
            ("NoEndpoints", Some("no Node that serves it has a ready endpoint, and externalTrafficPolicy is Local"))
        } else if self.is_undecided {
            ("Pending", Some("its ports are being claimed"))
        } else if self.refusals.is_empty() {
            ("Pending", Some("no Node that may serve it is ready"))
        } else {
            ("Refused", None)
        };
        let messages = summary.map(str::to_owned).into_iter().chain(self.messages().map(|(_, message)| message));
        let mut message = Vec::from_iter(messages).join("; ");
        // The API server's limit is 32,768 bytes, and a cause may quote an annotation.
        message.truncate(message.floor_char_boundary(4096));
        Status { addresses: self.addresses.clone(), reason, message }
    }
}
