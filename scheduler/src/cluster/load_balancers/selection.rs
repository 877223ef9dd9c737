//! The Nodes on which a Service's ports are requested, and the refusals that need no knowledge of an agent.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use mesolet_contract::service::{Port, ServicePorts};
use mesolet_pod::NamespacedName;
use mesolet_proto::v1::AgentId;

use super::object::{Addresses, LoadBalancerSpec, ObservedService, SELECTOR};
use crate::cluster::nodes::ServingNode;
use crate::cluster::nodes::object::{IDLE_LABEL_VALUE, NO_LOAD_BALANCERS};
use crate::cluster::selector::{AgentSelector, InvalidSelector};
use crate::core::{Core, PortRequest};

const MAX_PORTS: usize = 100;
/// These two count refused Services too, since they bound the work of a sync.
const MAX_SERVICES: usize = 1000;
const MAX_SERVICES_PER_AGENT: usize = 250;

#[derive(Clone, Debug, Default)]
pub struct LoadBalancerOptions {
    pub selector: AgentSelector,
    /// Whether a Service with no `loadBalancerClass` is served.
    pub is_default: bool,
    pub api_server_port: Option<u16>,
}

/// Why a Service is not served on a Node, or on any.
#[derive(Debug, thiserror::Error)]
pub(super) enum Refusal {
    #[error("its annotation {SELECTOR} is wrong: {0}")]
    Selector(#[from] InvalidSelector),
    #[error("it has more than {MAX_PORTS} ports")]
    TooManyPorts,
    #[error("the cluster has {MAX_SERVICES} LoadBalancer Services that come before it")]
    TooManyServices,
    #[error("the agent has {MAX_SERVICES_PER_AGENT} LoadBalancer Services that come before it")]
    AgentIsFull,
    #[error("port {0} is reserved for the API server")]
    ApiServerPort(u16),
    #[error("port {0} is a node port of the Service {1}")]
    NodePort(Port, NamespacedName),
    #[error("port {0} of the Node's address is among the externalIPs of the Service {1}")]
    ExternalIp(Port, NamespacedName),
    #[error("its annotation {0} is unknown; did you mean {SELECTOR}?")]
    UnknownAnnotation(String),
    #[error("no Node matches the scheduler's --load-balancer-selector")]
    NoNodeForScheduler,
    #[error("no Node matches {0:?}, of its annotation {SELECTOR}")]
    NoNodeForAnnotation(String),
    #[error("every Node that may serve it has the label {NO_LOAD_BALANCERS}")]
    Excluded,
    #[error("the framework has no Node")]
    NoNode,
    #[error("its loadBalancerIP, {0:?}, is not the address of a Node that may serve it")]
    Address(String),
    #[error("no Node that may serve it has an address in its ipFamilies")]
    Family,
}

/// A Service's Nodes, ready or not, each with its refusal if it has one.
pub(super) type Selected<'a> = Result<Vec<(&'a ServingNode, Option<Refusal>)>, Refusal>;

/// Takes the Services in the order of precedence.
pub(super) struct Selection<'a> {
    options: &'a LoadBalancerOptions,
    nodes: &'a [ServingNode],
    /// The oldest Service for which kube-proxy serves each port: as a node port, or at one of its `externalIPs`.
    proxied: BTreeMap<(Option<IpAddr>, Port), &'a ObservedService>,
    count: usize,
    pub(super) requests: BTreeMap<AgentId, Vec<PortRequest>>,
}

impl<'a> Selection<'a> {
    pub(super) fn new(
        options: &'a LoadBalancerOptions,
        nodes: &'a [ServingNode],
        services: impl Iterator<Item = &'a ObservedService>,
    ) -> Self {
        let mut proxied = BTreeMap::<_, &ObservedService>::new();
        for service in services {
            for key in &service.proxied {
                let owner = proxied.entry(*key).or_insert(service);
                if service.created < owner.created {
                    *owner = service;
                }
            }
        }
        Self { options, nodes, proxied, count: 0, requests: BTreeMap::new() }
    }

    /// Adds the Service's requests. `published` is what its status has.
    pub(super) fn add(
        &mut self,
        service: &ObservedService,
        spec: &LoadBalancerSpec,
        published: &Addresses,
        core: &Core,
    ) -> Selected<'a> {
        self.count += 1;
        if self.count > MAX_SERVICES {
            return Err(Refusal::TooManyServices);
        }
        let mut selected = Vec::new();
        for node in self.nodes_of(spec)? {
            if self.requests.get(&node.agent).is_some_and(|requests| requests.len() >= MAX_SERVICES_PER_AGENT) {
                selected.push((node, Some(Refusal::AgentIsFull)));
                continue;
            }
            let published = published.get(&node.address).cloned().unwrap_or_default();
            // The status leaves out a Node that is not ready, is cordoned or has no endpoint, though it holds the ports.
            let reserved = core.reserved_service_ports(&node.agent, &service.uid);
            let served = Vec::from_iter(BTreeSet::from_iter(published.iter().chain(reserved).copied()));
            let check = |ports: &[Port]| self.check_ports(service, ports, node.address, &served);
            let refusal = check(&spec.ports).err();
            // A port that is added and refused does not cost the Service those that it has.
            let keeps_ports = || served.iter().all(|port| spec.ports.contains(port)) && check(&served).is_ok();
            let ports = match refusal {
                None => spec.ports.clone(),
                Some(_) if keeps_ports() => served.clone(),
                Some(_) => Vec::new(),
            };
            if !ports.is_empty() {
                let (service, uid) = (service.name.clone(), service.uid.clone());
                let ports = ServicePorts { service, uid, address: node.address, ports };
                self.requests.entry(node.agent.clone()).or_default().push(PortRequest { ports, published });
            }
            selected.push((node, refusal));
        }
        Ok(selected)
    }

    fn nodes_of(&self, spec: &LoadBalancerSpec) -> Result<Vec<&'a ServingNode>, Refusal> {
        // Otherwise a Service that was meant for a few agents would open on all.
        if let Some(key) = &spec.unknown_annotation {
            return Err(Refusal::UnknownAnnotation(key.clone()));
        }
        let selector: AgentSelector = spec.selector.parse()?;
        let mut nodes = Vec::from_iter(self.nodes);
        let mut narrow = |keep: &dyn Fn(&ServingNode) -> bool, refusal| {
            nodes.retain(|node| keep(node));
            if nodes.is_empty() { Err(refusal) } else { Ok(()) }
        };
        narrow(&|_| true, Refusal::NoNode)?;
        narrow(&|it| self.options.selector.admits(&it.node.labels), Refusal::NoNodeForScheduler)?;
        narrow(&|it| selector.admits(&it.node.labels), Refusal::NoNodeForAnnotation(spec.selector.clone()))?;
        // The scheduler itself sets the label between two executors, when the Service must keep its ports.
        let is_included =
            |it: &ServingNode| it.node.labels.get(NO_LOAD_BALANCERS).is_none_or(|it| it == IDLE_LABEL_VALUE);
        narrow(&is_included, Refusal::Excluded)?;
        if let Some(wanted) = &spec.address {
            narrow(&|node| wanted.parse() == Ok(node.address), Refusal::Address(wanted.clone()))?;
        }
        let family = |node: &ServingNode| if node.address.is_ipv4() { "IPv4" } else { "IPv6" };
        narrow(&|node| spec.families.iter().any(|it| it == family(node)), Refusal::Family)?;
        Ok(nodes)
    }

    /// `served` has the ports on which the Service is served at `address`. No other Service takes those from it.
    fn check_ports(
        &self,
        service: &ObservedService,
        ports: &[Port],
        address: IpAddr,
        served: &[Port],
    ) -> Result<(), Refusal> {
        if ports.len() > MAX_PORTS {
            return Err(Refusal::TooManyPorts);
        }
        for &port in ports {
            let owner = |address| {
                self.proxied.get(&(address, port)).filter(|it| it.uid != service.uid && !served.contains(&port))
            };
            // An ingress controller needs 443. If an API server listens on it, that node refuses it.
            if self.options.api_server_port == Some(port.number) && port.number != 443 {
                return Err(Refusal::ApiServerPort(port.number));
            } else if let Some(owner) = owner(None) {
                return Err(Refusal::NodePort(port, owner.name.clone()));
            } else if let Some(owner) = owner(Some(address)).filter(|owner| owner.created <= service.created) {
                return Err(Refusal::ExternalIp(port, owner.name.clone()));
            }
        }
        Ok(())
    }
}
