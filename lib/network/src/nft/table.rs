//! An nftables table as a value.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use nftables::expr::{Expression, NamedExpression, Prefix, Range};
use nftables::schema::SetType;
use nftables::stmt::Statement;
use nftables::types::{NfChainType, NfFamily, NfHook};

pub(crate) type Rule = Vec<Statement<'static>>;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Table {
    pub(crate) family: NfFamily,
    /// The end of its name, `mesolet-TAG-PURPOSE`.
    pub(crate) purpose: &'static str,
    pub(crate) sets: BTreeMap<String, Set>,
    pub(crate) chains: BTreeMap<String, Chain>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Chain {
    /// With its priority. A packet that reaches the end of such a chain is accepted.
    pub(super) hook: Option<(NfChainType, NfHook, i32)>,
    pub(crate) rules: Vec<Rule>,
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub(crate) struct Set {
    /// More than one type makes a concatenation.
    pub(super) key: Vec<SetType>,
    pub(super) kind: SetKind,
    /// Sorted, with no duplicates.
    pub(super) elements: Vec<Element>,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub(super) enum SetKind {
    Exact,
    Intervals,
    /// The kernel removes each interval this long after it was added.
    ExpiringIntervals {
        timeout_seconds: u32,
    },
    /// Rules add its elements.
    Dynamic {
        size: u32,
        timeout_seconds: u32,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Element {
    Address(IpAddr),
    Network(IpNet),
    Number(u32),
    /// Both ends are included.
    Range(u32, u32),
    /// A link's name, a MAC address or a protocol.
    Text(Box<str>),
    Concat(Box<[Element]>),
}

impl Table {
    pub(crate) fn new(family: NfFamily, purpose: &'static str) -> Self {
        Self { family, purpose, sets: BTreeMap::new(), chains: BTreeMap::new() }
    }

    pub(crate) fn add_set(&mut self, name: &str, set: Set) {
        self.sets.insert(name.to_owned(), set);
    }

    /// A chain that rules jump to.
    pub(crate) fn add_chain(&mut self, name: &str, rules: Vec<Rule>) {
        self.chains.insert(name.to_owned(), Chain { hook: None, rules });
    }

    pub(crate) fn add_filter_chain(&mut self, name: &str, hook: NfHook, priority: i32, rules: Vec<Rule>) {
        self.add_base_chain(name, (NfChainType::Filter, hook, priority), rules);
    }

    pub(crate) fn add_base_chain(&mut self, name: &str, hook: (NfChainType, NfHook, i32), rules: Vec<Rule>) {
        self.chains.insert(name.to_owned(), Chain { hook: Some(hook), rules });
    }
}

impl Set {
    pub(crate) fn exact(key: &[SetType], elements: impl IntoIterator<Item = impl Into<Element>>) -> Self {
        let mut elements = Vec::from_iter(elements.into_iter().map(Into::into));
        elements.sort_unstable();
        elements.dedup();
        elements.shrink_to_fit();
        Self { key: key.to_vec(), kind: SetKind::Exact, elements }
    }

    /// The networks may overlap.
    pub(crate) fn networks(key: SetType, networks: impl IntoIterator<Item = IpNet>) -> Self {
        let merged = IpNet::aggregate(&Vec::from_iter(networks));
        Self { kind: SetKind::Intervals, ..Self::exact(&[key], merged) }
    }

    pub(crate) fn expiring_network(key: SetType, network: IpNet, timeout_seconds: u32) -> Self {
        Self { kind: SetKind::ExpiringIntervals { timeout_seconds }, ..Self::exact(&[key], [network]) }
    }

    /// Each range is a first and a last port. They may overlap.
    pub(crate) fn port_ranges(ranges: impl IntoIterator<Item = (u16, u16)>) -> Self {
        let mut ranges = Vec::from_iter(ranges);
        ranges.sort_unstable();
        ranges.dedup_by(|next, kept| {
            let overlaps = next.0 <= kept.1.saturating_add(1);
            if overlaps {
                kept.1 = kept.1.max(next.1);
            }
            overlaps
        });
        let elements = ranges.into_iter().map(|(first, last)| Element::ports(first, last));
        Self { kind: SetKind::Intervals, ..Self::exact(&[SetType::InetService], elements) }
    }

    pub(crate) fn dynamic(key: &[SetType], size: u32, timeout_seconds: u32) -> Self {
        Self { key: key.to_vec(), kind: SetKind::Dynamic { size, timeout_seconds }, elements: Vec::new() }
    }

    pub(crate) fn elements(&self) -> &[Element] {
        &self.elements
    }
}

impl Element {
    pub(crate) fn ports(first: u16, last: u16) -> Self {
        if first == last { first.into() } else { Self::Range(first.into(), last.into()) }
    }
}

impl From<IpAddr> for Element {
    fn from(address: IpAddr) -> Self {
        Self::Address(address)
    }
}

impl From<IpNet> for Element {
    fn from(network: IpNet) -> Self {
        Self::Network(network.trunc())
    }
}

impl From<u16> for Element {
    fn from(number: u16) -> Self {
        Self::Number(number.into())
    }
}

impl From<&str> for Element {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl<const N: usize> From<[Element; N]> for Element {
    fn from(parts: [Element; N]) -> Self {
        Self::Concat(parts.into())
    }
}

impl From<&Element> for Expression<'static> {
    fn from(element: &Element) -> Self {
        match element {
            Element::Address(address) => Self::String(address.to_string().into()),
            Element::Network(network) => {
                let addr = Box::new(Self::String(network.addr().to_string().into()));
                Self::Named(NamedExpression::Prefix(Prefix { addr, len: network.prefix_len().into() }))
            }
            Element::Number(number) => Self::Number(*number),
            Element::Range(first, last) => Self::Range(Box::new(Range { range: [*first, *last].map(Self::Number) })),
            Element::Text(text) => Self::String(text.to_string().into()),
            Element::Concat(parts) => Self::Named(NamedExpression::Concat(parts.iter().map(Self::from).collect())),
        }
    }
}
