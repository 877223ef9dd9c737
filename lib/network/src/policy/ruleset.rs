//! Turns policies and pods into a node's nftables table.
//!
//! Every node checks both the client's egress and the server's ingress, wherever the two are. So while one node has old
//! labels for an address, because it lags or its process is down, the node that has the pod still applies the right
//! ones.
//!
//! Each packet is judged by its connection's client, server and port, so that a change also ends open connections.
//! Rules refer to pods only through sets. A pod that comes, goes or is relabelled thus changes no rule.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::IpAddr;

use ipnet::IpNet;
use nftables::expr::{CTDir, MetaKey};
use nftables::schema::SetType;
use nftables::types::NfHook;
use sha2::{Digest, Sha256};

use super::index::PodIndex;
use super::record::PodRecord;
use super::spec::{Direction, NamespaceScope, Namespaces, Peer, PodPeer, Policy, Port, Rule};
use crate::host_ports::Protocol;
use crate::nft::rule::{ACCEPT, DROP, Field, IpFamily, RETURN, concat, ct, goto, header, jump, meta};
use crate::nft::{self, Element, Set, Table};

pub(crate) const PURPOSE: &str = "policy";
/// What one namespace's policies may add to a node's table, so that they cannot slow or exhaust the node.
pub(crate) const NAMESPACE_LIMITS: Size = Size { rules: 10_000, elements: 500_000 };
/// Before the host's filters. A drop is final at any priority, and an accept never is.
const PRIORITY: i32 = -10;
const CACHE_SIZE: u32 = 16_384;
const CACHE_SECONDS: u32 = 30;

/// The addresses in the node's pod CIDR that belong to a known pod.
const LOCAL: &str = "local";
/// Each of those addresses, paired with itself.
const HAIRPIN: &str = "hairpin";
const CHECK: &str = "check";

pub(crate) struct RulesetInputs<'a> {
    pub(crate) pod_cidr: IpNet,
    pub(crate) expiry: Expiry,
    /// Oldest first. Those that take their namespace past `limits` are refused.
    pub(crate) policies: &'a [&'a Policy],
    pub(crate) limits: Size,
    pub(crate) namespaces: &'a Namespaces,
    /// Every other address in `pod_cidr` is closed, until `expiry`.
    pub(crate) local_pods: &'a BTreeMap<IpAddr, &'a PodRecord>,
    /// The records of addresses in `pod_cidr` are ignored.
    pub(crate) records: &'a BTreeMap<IpAddr, PodRecord>,
}

/// How long the unused addresses stay closed. After a rollback to a release with no firewall the table is never updated
/// again, and would cut off every new pod. Pods that a policy isolates stay so regardless.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Expiry {
    /// The time starts again whenever this changes.
    pub(crate) renewals: u64,
    pub(crate) seconds: u32,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Size {
    /// A selector counts as a rule.
    pub(crate) rules: usize,
    pub(crate) elements: usize,
}

pub(crate) struct Ruleset<'a> {
    pub(crate) table: Table,
    /// These isolate their pods, and allow nothing.
    pub(crate) refused: Vec<&'a Policy>,
}

pub(crate) fn ruleset<'a>(inputs: &RulesetInputs<'a>) -> Ruleset<'a> {
    let RulesetInputs { pod_cidr, expiry, policies, limits, namespaces, local_pods, records } = *inputs;
    let ip = IpFamily::of(pod_cidr.addr());
    let is_remote = |address: &IpAddr| !pod_cidr.contains(address) && !local_pods.contains_key(address);
    let remote = records.iter().filter(|(address, _)| is_remote(address));
    let pods = remote.chain(local_pods.iter().map(|(address, &pod)| (address, pod)));
    let pods = pods.map(|(&address, pod)| (address, pod)).filter(|&(address, _)| IpFamily::of(address) == ip);
    let index = PodIndex::new(namespaces, pods);

    let mut by_namespace = BTreeMap::<&str, Vec<&Policy>>::new();
    policies.iter().for_each(|policy| by_namespace.entry(&policy.namespace).or_default().push(policy));
    let (mut table, mut refused) = (Table::new(ip.table_family(), PURPOSE), Vec::new());
    let mut isolated = BTreeMap::from(Direction::BOTH.map(|direction| (direction, BTreeMap::new())));
    for (namespace, policies) in by_namespace {
        let mut builder = NamespaceBuilder::new(ip, &index, limits);
        refused.extend(policies.into_iter().filter(|policy| !builder.add(policy)));
        table.sets.extend(builder.sets);
        for (direction, (pods, rules)) in builder.directions {
            let name = format!("{}-{namespace}", direction.name());
            table.add_chain(&name, [rules, vec![vec![DROP]]].concat());
            isolated.entry(direction).or_default().insert(name, pods);
        }
    }
    for (direction, chains) in isolated {
        add_dispatch(&mut table, ip, direction, chains);
    }
    // The cache holds the results of the other rules, so it gets a new name, and is empty, whenever they change.
    let mut hasher = DefaultHasher::new();
    (&table.sets, policies, &refused).hash(&mut hasher);
    add_hooks(&mut table, ip, &format!("allowed-{:016x}", hasher.finish()), (pod_cidr, expiry), local_pods);
    Ruleset { table, refused }
}

/// Of one namespace's policies, oldest first, those that nodes refuse whatever pods exist. `address` gives the family.
pub fn over_namespace_limit(policies: &[Policy], address: IpAddr) -> Vec<&Policy> {
    let namespaces = Namespaces::new();
    let index = PodIndex::new(&namespaces, std::iter::empty());
    let mut builder = NamespaceBuilder::new(IpFamily::of(address), &index, NAMESPACE_LIMITS);
    policies.iter().filter(|policy| !builder.add(policy)).collect()
}

/// The end of a connection that a policy selects, and the end that its peers match.
fn subject_and_peer(ip: IpFamily, direction: Direction) -> (Field, Field) {
    if direction == Direction::Egress { (ip.client(), ip.server()) } else { (ip.server(), ip.client()) }
}

/// nft needs an earlier match on the protocol to know this field's type.
fn server_port() -> Field {
    ct("proto-src", Some(CTDir::Reply))
}

/// Adds a direction's set of isolated pods, and its chain, which sends each to the chain of its namespace.
fn add_dispatch(table: &mut Table, ip: IpFamily, direction: Direction, chains: BTreeMap<String, BTreeSet<IpAddr>>) {
    let subject = || subject_and_peer(ip, direction).0;
    let mut rules = vec![vec![subject().is_not_in(direction.name()), RETURN]];
    table.add_set(direction.name(), Set::exact(&[ip.address_type()], chains.values().flatten().copied()));
    for (name, pods) in chains {
        table.add_set(&name, Set::exact(&[ip.address_type()], pods));
        rules.push(vec![subject().is_in(&name), goto(&name)]);
    }
    table.add_chain(direction.name(), rules);
}

fn add_hooks(
    table: &mut Table,
    ip: IpFamily,
    cache: &str,
    (pod_cidr, expiry): (IpNet, Expiry),
    pods: &BTreeMap<IpAddr, &PodRecord>,
) {
    let (egress, ingress, address) = (Direction::Egress.name(), Direction::Ingress.name(), ip.address_type());
    let local = Vec::from_iter(pods.keys().copied().filter(|&address| IpFamily::of(address) == ip));
    table.add_set(HAIRPIN, Set::exact(&[address; 2], local.iter().map(|&it| [it.into(), it.into()])));
    table.add_set(LOCAL, Set::exact(&[address], local.into_iter().chain([pod_cidr.broadcast()])));
    let range = format!("range-{}", expiry.renewals);
    table.add_set(&range, Set::expiring_network(address, pod_cidr, expiry.seconds));
    let key = [address, address, SetType::InetProto, SetType::InetService];
    table.add_set(cache, Set::dynamic(&key, CACHE_SIZE, CACHE_SECONDS));

    let key = || concat([ip.client(), ip.server(), ct("protocol", None), server_port()]);
    let has_ports = || meta(MetaKey::L4proto).is_one_of(["tcp", "udp", "sctp"]);
    let state = |states| ct("state", None).has_any(states);
    let icmp = if ip == IpFamily::V4 { "icmp" } else { "ipv6-icmp" };
    let check = vec![
        vec![has_ports(), key().is_in(cache), ACCEPT],
        vec![state(&["related"]), meta(MetaKey::L4proto).is(icmp), ACCEPT],
        vec![concat([ip.client(), ip.server()]).is_in(HAIRPIN), ACCEPT],
        // Another node's pod has dialled a port of this node. Its own node has checked its egress to that port.
        vec![
            ct("status", None).has_any(&["dnat"]),
            ip.client().is_in(egress),
            ip.client().is_not_in(LOCAL),
            goto(ingress),
        ],
        vec![jump(egress)],
        vec![jump(ingress)],
        // Not at a connection's first packet, so that a port scan does not fill the cache.
        vec![ct("status", None).has_any(&["confirmed"]), has_ports(), key().add_to(cache)],
    ];
    table.add_chain(CHECK, check);

    // A packet that belongs to no connection has no client and no server, so no rule allows it.
    let stray = |address: Field, set| vec![state(&["invalid", "untracked"]), address.is_in(set), DROP];
    let neighbour_discovery = (ip == IpFamily::V6)
        .then(|| vec![header("icmpv6", "type").is_one_of(["nd-neighbor-solicit", "nd-neighbor-advert"]), ACCEPT]);
    let forward = neighbour_discovery.clone().into_iter().chain([
        vec![ip.saddr().is_in(&range), ip.saddr().is_not_in(LOCAL), DROP],
        vec![ip.daddr().is_in(&range), ip.daddr().is_not_in(LOCAL), DROP],
        stray(ip.saddr(), egress),
        stray(ip.daddr(), ingress),
        vec![ip.server().is_in(ingress), goto(CHECK)],
        vec![ip.client().is_in(egress), goto(CHECK)],
    ]);
    table.add_filter_chain("forward", NfHook::Forward, PRIORITY, forward.collect());
    // The node's own connections to pods, probes among them, pass no check here. Pods' connections to the node do.
    let to_node = || vec![ip.client().is_in(egress), goto(CHECK)];
    let input = neighbour_discovery.into_iter().chain([stray(ip.saddr(), egress), to_node()]);
    table.add_filter_chain("input", NfHook::Input, PRIORITY, input.collect());
    table.add_filter_chain("output", NfHook::Output, PRIORITY, vec![to_node()]);
}

/// The sets and rules of one namespace's policies. A set is named for its definition, so policies share it.
struct NamespaceBuilder<'a> {
    ip: IpFamily,
    index: &'a PodIndex<'a>,
    limits: Size,
    size: Size,
    sets: BTreeMap<String, Set>,
    /// The sets that the current policy has added.
    new_sets: Vec<String>,
    /// The isolated pods, and the rules that allow their traffic.
    directions: BTreeMap<Direction, (BTreeSet<IpAddr>, Vec<nft::Rule>)>,
}

impl<'a> NamespaceBuilder<'a> {
    fn new(ip: IpFamily, index: &'a PodIndex<'a>, limits: Size) -> Self {
        let (size, sets, new_sets, directions) = Default::default();
        Self { ip, index, limits, size, sets, new_sets, directions }
    }

    /// Returns false if the policy is refused. It isolates its pods in any case.
    fn add(&mut self, policy: &Policy) -> bool {
        let namespaces = NamespaceScope::Named(policy.namespace.clone());
        let selector = PodPeer { namespaces, pods: policy.pod_selector.clone() };
        let selected = self.index.matching(&selector);
        for &direction in policy.rules.keys() {
            self.directions.entry(direction).or_default().0.extend(&selected);
        }
        self.new_sets.clear();
        let Some(allowing) = self.allowing_rules(policy, &selector) else {
            self.new_sets.iter().for_each(|name| _ = self.sets.remove(name));
            return false;
        };
        for (direction, rule) in allowing {
            self.directions.entry(direction).or_default().1.push(rule);
        }
        true
    }

    /// `None` past the namespace's limits, as are the results of the methods below.
    fn allowing_rules(&mut self, policy: &Policy, selector: &PodPeer) -> Option<Vec<(Direction, nft::Rule)>> {
        let mut allowing = Vec::new();
        for (&direction, rules) in &policy.rules {
            for Rule { peers, ports } in rules {
                let is_selected = subject_and_peer(self.ip, direction).0.is_in(&self.pod_set(&[selector])?);
                let (peers, ports) = (self.peer_matches(direction, peers)?, self.port_matches(ports)?);
                self.grow(Size { rules: peers.len() * ports.len(), elements: 0 })?;
                for (peer, port) in peers.iter().flat_map(|peer| ports.iter().map(move |port| (peer, port))) {
                    allowing.push((direction, [&[is_selected.clone()][..], peer, port, &[RETURN]].concat()));
                }
            }
        }
        Some(allowing)
    }

    /// Alternatives, of which one must match.
    fn peer_matches(&mut self, direction: Direction, peers: &[Peer]) -> Option<Vec<nft::Rule>> {
        let (ip, mut selectors, mut blocks) = (self.ip, Vec::new(), Vec::new());
        for peer in peers {
            match peer {
                Peer::Pods(selector) => selectors.push(selector),
                Peer::Block { cidr, except } if IpFamily::of(cidr.addr()) == ip => blocks.push((*cidr, except)),
                Peer::Block { .. } => {}
            }
        }
        let mut sets = Vec::new();
        if !selectors.is_empty() {
            sets.push(self.pod_set(&selectors)?);
        }
        if !blocks.is_empty() {
            let networks = blocks.iter().flat_map(|(cidr, except)| subtract(*cidr, except));
            sets.push(self.set("blocks", &blocks, 0, || Set::networks(ip.address_type(), networks))?);
        }
        let matches = sets.iter().map(|set| vec![subject_and_peer(ip, direction).1.is_in(set)]);
        Some(matches.chain(peers.is_empty().then(Vec::new)).collect())
    }

    /// Alternatives, of which one must match.
    fn port_matches(&mut self, ports: &[Port]) -> Option<Vec<nft::Rule>> {
        let (ip, index) = (self.ip, self.index);
        let has_protocol = |protocol: Protocol| meta(MetaKey::L4proto).is(protocol.to_string().as_str());
        let mut matches = Vec::from_iter(ports.is_empty().then(Vec::new));
        let mut ranges = BTreeMap::<Protocol, Vec<(u16, u16)>>::new();
        for port in ports {
            match port {
                Port::Range { protocol, first, last } => ranges.entry(*protocol).or_default().push((*first, *last)),
                Port::Named { protocol, name } => {
                    let named = index.named_ports(name, *protocol).iter();
                    let elements = named.map(|&(address, port)| [Element::from(address), port.into()]);
                    let key = [ip.address_type(), SetType::InetService];
                    let set = self.set("port", port, 0, || Set::exact(&key, elements))?;
                    matches.push(vec![has_protocol(*protocol), concat([ip.server(), server_port()]).is_in(&set)]);
                }
            }
        }
        for (protocol, ranges) in ranges {
            let has_port = match ranges[..] {
                [(first, last)] => server_port().is(Element::ports(first, last)),
                _ => server_port().is_in(&self.set("ports", &ranges, 0, || Set::port_ranges(ranges.clone()))?),
            };
            matches.push(vec![has_protocol(protocol), has_port]);
        }
        Some(matches)
    }

    fn pod_set(&mut self, selectors: &[&PodPeer]) -> Option<String> {
        let (key, index) = ([self.ip.address_type()], self.index);
        let pods = || BTreeSet::from_iter(selectors.iter().flat_map(|selector| index.matching(selector)));
        self.set("pods", &selectors, selectors.len(), || Set::exact(&key, pods()))
    }

    /// Returns the name of the set with this definition, and makes the set if it is new.
    fn set(
        &mut self,
        kind: &str,
        definition: &impl Debug,
        selectors: usize,
        make: impl FnOnce() -> Set,
    ) -> Option<String> {
        let name = format!("{kind}-{}", hex::encode(&Sha256::digest(format!("{definition:?}"))[..12]));
        if !self.sets.contains_key(&name) {
            self.grow(Size { rules: selectors, elements: 0 })?;
            let set = make();
            self.grow(Size { rules: 0, elements: set.elements().len() })?;
            self.sets.insert(name.clone(), set);
            self.new_sets.push(name.clone());
        }
        Some(name)
    }

    /// A refused policy's size still counts, so that no time is spent on those after it.
    fn grow(&mut self, added: Size) -> Option<()> {
        self.size = Size { rules: self.size.rules + added.rules, elements: self.size.elements + added.elements };
        (self.size.rules <= self.limits.rules && self.size.elements <= self.limits.elements).then_some(())
    }
}

/// The parts of `cidr` that are in none of `except`.
fn subtract(cidr: IpNet, except: &[IpNet]) -> Vec<IpNet> {
    let inside = Vec::from_iter(except.iter().copied().filter(|hole| cidr.contains(hole)));
    if except.iter().any(|hole| hole.contains(&cidr)) {
        Vec::new()
    } else if inside.is_empty() {
        vec![cidr]
    } else {
        cidr.subnets(cidr.prefix_len() + 1).into_iter().flatten().flat_map(|half| subtract(half, &inside)).collect()
    }
}
