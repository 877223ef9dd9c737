//! A NetworkPolicy, checked and with its defaults applied.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use k8s_openapi::api::networking::v1::{IPBlock, NetworkPolicy, NetworkPolicyPeer, NetworkPolicyPort};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;
use mesolet_pod::selector::{Labels, Selector};

use super::record::PodRecord;
use crate::host_ports::Protocol;

/// The most rules, peers, exceptions and ports that one policy may have in all.
const MAX_ENTRIES: usize = 5_000;

/// Each namespace's labels, by its name.
pub type Namespaces = BTreeMap<String, Labels>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Direction {
    Egress,
    Ingress,
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Policy {
    pub namespace: String,
    pub name: String,
    pub pod_selector: Selector,
    /// The directions in which it isolates its pods, each with the rules that allow traffic.
    pub rules: BTreeMap<Direction, Vec<Rule>>,
    /// Why it cannot be applied. It then isolates its pods, and has no rules.
    pub error: Option<PolicyError>,
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub struct Rule {
    /// Empty for every peer.
    pub peers: Vec<Peer>,
    /// Empty for every port and protocol.
    pub ports: Vec<Port>,
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub enum Peer {
    Pods(PodPeer),
    Block { cidr: IpNet, except: Vec<IpNet> },
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub struct PodPeer {
    pub namespaces: NamespaceScope,
    pub pods: Selector,
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub enum NamespaceScope {
    /// The policy's own.
    Named(String),
    Selected(Selector),
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub enum Port {
    Range {
        protocol: Protocol,
        first: u16,
        last: u16,
    },
    /// The port to which the server's pod gives this name.
    Named {
        protocol: Protocol,
        name: String,
    },
}

#[derive(Clone, Debug, PartialEq, Hash, thiserror::Error)]
pub enum PolicyError {
    #[error("it has {0} rules, peers and ports, and the limit is {MAX_ENTRIES}; split it")]
    TooLarge(usize),
    #[error("{0:?} is not a CIDR of plain IPv4 or IPv6; write it as in 10.0.0.0/8 or fd00::/8")]
    Cidr(String),
    #[error("{0} is not a port or a range of ports")]
    Port(String),
    #[error("this release of mesolet does not know the {kind} {value:?}")]
    Unknown { kind: &'static str, value: String },
    #[error("a peer needs either an ipBlock or selectors; this release of mesolet knows no other kind")]
    Peer,
}

impl Policy {
    /// What cannot be read of a policy is taken to isolate more, and to allow nothing.
    pub fn new(object: &NetworkPolicy) -> Self {
        let (namespace, spec) = (object.namespace().unwrap_or_default(), object.spec.clone().unwrap_or_default());
        let ingress = Vec::from_iter(spec.ingress.into_iter().flatten().map(|rule| (rule.from, rule.ports)));
        let egress = Vec::from_iter(spec.egress.into_iter().flatten().map(|rule| (rule.to, rule.ports)));
        let directions = directions(spec.policy_types.unwrap_or_default(), !egress.is_empty());
        let pod_selector = spec.pod_selector.as_ref().map_or(Ok(Selector::default()), selector);
        let parse = || {
            pod_selector.clone()?;
            let mut rules = BTreeMap::new();
            for direction in directions.clone()? {
                let listed = if direction == Direction::Ingress { &ingress } else { &egress };
                let each = listed.iter().map(|(peers, ports)| {
                    let peers = peers.iter().flatten().map(|peer| Peer::new(&namespace, peer));
                    let ports = ports.iter().flatten().map(Port::new);
                    Ok(Rule { peers: peers.collect::<Result<_, _>>()?, ports: ports.collect::<Result<_, _>>()? })
                });
                rules.insert(direction, each.collect::<Result<Vec<_>, _>>()?);
            }
            let entries = rules.values().flatten().map(Rule::entries).sum();
            if entries > MAX_ENTRIES { Err(PolicyError::TooLarge(entries)) } else { Ok(rules) }
        };
        let (rules, error) = match parse() {
            Ok(rules) => (rules, None),
            Err(error) => {
                let directions = directions.unwrap_or_else(|_| Direction::BOTH.into());
                (directions.into_iter().map(|direction| (direction, Vec::new())).collect(), Some(error))
            }
        };
        Self { namespace, name: object.name_any(), pod_selector: pod_selector.unwrap_or_default(), rules, error }
    }

    pub fn selects(&self, pod: &PodRecord) -> bool {
        pod.namespace == self.namespace && pod.is_selected_by(&self.pod_selector)
    }
}

impl Direction {
    pub const BOTH: [Self; 2] = [Self::Egress, Self::Ingress];

    pub fn name(self) -> &'static str {
        if self == Self::Egress { "egress" } else { "ingress" }
    }
}

fn directions(policy_types: Vec<String>, has_egress_rules: bool) -> Result<Vec<Direction>, PolicyError> {
    if policy_types.is_empty() {
        return Ok(if has_egress_rules { Direction::BOTH.into() } else { vec![Direction::Ingress] });
    }
    let each = policy_types.into_iter().map(|value| match value.as_str() {
        "Ingress" => Ok(Direction::Ingress),
        "Egress" => Ok(Direction::Egress),
        _ => Err(PolicyError::Unknown { kind: "policy type", value }),
    });
    each.collect()
}

fn selector(selector: &LabelSelector) -> Result<Selector, PolicyError> {
    let mut operators = selector.match_expressions.iter().flatten().map(|expression| &expression.operator);
    match operators.find(|operator| !matches!(operator.as_str(), "In" | "NotIn" | "Exists" | "DoesNotExist")) {
        Some(unknown) => Err(PolicyError::Unknown { kind: "operator", value: unknown.clone() }),
        None => Ok(Selector::new(Some(selector))),
    }
}

impl Rule {
    fn entries(&self) -> usize {
        let exceptions = |peer: &Peer| if let Peer::Block { except, .. } = peer { except.len() } else { 0 };
        1 + self.ports.len() + self.peers.iter().map(|peer| 1 + exceptions(peer)).sum::<usize>()
    }
}

impl Peer {
    fn new(namespace: &str, peer: &NetworkPolicyPeer) -> Result<Self, PolicyError> {
        match (&peer.ip_block, &peer.namespace_selector, &peer.pod_selector) {
            (Some(IPBlock { cidr, except }), None, None) => {
                let except = except.iter().flatten().map(|text| parse_cidr(text));
                Ok(Self::Block { cidr: parse_cidr(cidr)?, except: except.collect::<Result<_, _>>()? })
            }
            (Some(_), ..) | (None, None, None) => Err(PolicyError::Peer),
            (None, namespaces, pods) => {
                let namespaces = match namespaces {
                    Some(namespaces) => NamespaceScope::Selected(selector(namespaces)?),
                    None => NamespaceScope::Named(namespace.to_owned()),
                };
                Ok(Self::Pods(PodPeer { namespaces, pods: pods.as_ref().map_or(Ok(Selector::default()), selector)? }))
            }
        }
    }
}

/// The API server still accepts an IPv4 range in IPv6's notation, which programs read in different ways.
fn parse_cidr(text: &str) -> Result<IpNet, PolicyError> {
    let is_mapped = |cidr: &IpNet| matches!(cidr.addr(), IpAddr::V6(address) if address.to_ipv4_mapped().is_some());
    let cidr = text.parse::<IpNet>().ok().filter(|cidr| !is_mapped(cidr));
    cidr.map(|cidr| cidr.trunc()).ok_or_else(|| PolicyError::Cidr(text.to_owned()))
}

impl NamespaceScope {
    /// A namespace whose labels are not known yet matches only an empty selector.
    pub fn includes(&self, namespace: &str, namespaces: &Namespaces) -> bool {
        match self {
            Self::Named(name) => name == namespace,
            Self::Selected(selector) => {
                selector.is_empty() || namespaces.get(namespace).is_some_and(|labels| selector.matches(labels))
            }
        }
    }
}

impl Port {
    fn new(port: &NetworkPolicyPort) -> Result<Self, PolicyError> {
        let unknown = || PolicyError::Unknown { kind: "protocol", value: port.protocol.clone().unwrap_or_default() };
        let protocol = Protocol::from_api(port.protocol.as_deref()).ok_or_else(unknown)?;
        match (&port.port, port.end_port) {
            (None, None) => Ok(Self::Range { protocol, first: 0, last: u16::MAX }),
            (Some(IntOrString::String(name)), None) => Ok(Self::Named { protocol, name: name.clone() }),
            (Some(IntOrString::Int(first)), last) => match (u16::try_from(*first), last.unwrap_or(*first).try_into()) {
                (Ok(first), Ok(last)) if first <= last => Ok(Self::Range { protocol, first, last }),
                _ => Err(PolicyError::Port(serde_json::json!(port).to_string())),
            },
            (_, Some(_)) => Err(PolicyError::Port(serde_json::json!(port).to_string())),
        }
    }
}
