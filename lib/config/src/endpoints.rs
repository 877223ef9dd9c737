//! Sets of TCP ports and addresses.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::num::NonZeroU16;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{InvalidValue, Value};

/// [`Endpoints`] are sent to every node, so a port that more addresses use is listed with none.
const MAX_ADDRESSES_PER_PORT: usize = 64;

/// Written with commas between. It may be empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ports(pub BTreeSet<u16>);

impl Value for Ports {
    const NAME: &str = "PORT,...";

    fn parse(text: &str) -> Result<Self, InvalidValue> {
        let ports = text.split(',').map(str::trim).filter(|port| !port.is_empty());
        let parse = |port: &str| port.parse().map(NonZeroU16::get).map_err(|_| InvalidValue::Port(port.to_owned()));
        Ok(Self(ports.map(parse).collect::<Result<_, _>>()?))
    }

    fn format(&self) -> String {
        Vec::from_iter(self.0.iter().map(u16::to_string)).join(",")
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Endpoints {
    /// At every address outside `pods`.
    pub ports: BTreeSet<u16>,
    /// Those of `ports` that are listed only because too many addresses use them.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub inferred_ports: BTreeSet<u16>,
    pub addresses: BTreeSet<SocketAddr>,
    /// Ranges in which the addresses are pods'.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub pods: BTreeSet<IpNet>,
}

impl Endpoints {
    /// Keeps only the addresses that `ports` do not cover.
    pub fn new(mut ports: BTreeSet<u16>, addresses: impl IntoIterator<Item = SocketAddr>) -> Self {
        let mut by_port = BTreeMap::<u16, BTreeSet<SocketAddr>>::new();
        for address in addresses.into_iter().filter(|address| !ports.contains(&address.port())) {
            by_port.entry(address.port()).or_default().insert((address.ip().to_canonical(), address.port()).into());
        }
        let common = by_port.extract_if(.., |_, it| it.len() > MAX_ADDRESSES_PER_PORT);
        let inferred_ports = BTreeSet::from_iter(common.map(|(port, _)| port));
        ports.extend(&inferred_ports);
        Self { ports, inferred_ports, addresses: by_port.into_values().flatten().collect(), pods: BTreeSet::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.ports.is_empty() && self.addresses.is_empty()
    }

    pub fn contains(&self, address: SocketAddr) -> bool {
        (self.ports.contains(&address.port()) && !self.pods.iter().any(|range| range.contains(&address.ip())))
            || self.addresses.contains(&(address.ip().to_canonical(), address.port()).into())
    }

    pub fn add(&mut self, other: &Self) {
        self.ports.extend(&other.ports);
        self.inferred_ports.extend(&other.inferred_ports);
        self.addresses.extend(&other.addresses);
        self.pods.extend(&other.pods);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_ports_may_be_empty_and_holds_only_ports() {
        assert_eq!(["", "2, 1"].map(|text| Ports::parse(text).unwrap().format()), ["", "1,2"]);
        assert!(["0", "65536", "1-2"].iter().all(|text| Ports::parse(text).is_err()));
    }

    #[test]
    fn a_port_that_many_addresses_use_stands_for_all_of_them() {
        let at = |host, port| SocketAddr::from(([10, 0, 0, host], port));
        let endpoints = Endpoints::new([1].into(), (0..=64).map(|host| at(host, 2)).chain([at(1, 1), at(1, 3)]));
        let (ports, inferred_ports, addresses) = ([1, 2].into(), [2].into(), [at(1, 3)].into());
        assert_eq!(endpoints, Endpoints { ports, inferred_ports, addresses, ..<_>::default() });
        assert_eq!([at(99, 2), at(1, 3), at(2, 3)].map(|it| endpoints.contains(it)), [true, true, false]);
    }
}
