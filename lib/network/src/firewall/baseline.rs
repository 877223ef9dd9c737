//! The firewall's tables that hold with or without policies: against spoofing, and for the protected endpoints.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, UdpSocket};

use ipnet::IpNet;
use mesolet_config::Endpoints;

use super::gate::{LocalPods, SandboxNumber};
use super::view::Policies;
use crate::bridge_ports::{BridgePorts, Ports};
use crate::cni::bridge_name;
use crate::nft::Table;
use crate::nft::rule::IpFamily;
use crate::policy::{Namespaces, PodRecord};
use crate::protected::{Protection, rules};
use crate::spoofing;

/// The pods' ports on mesolet's bridge, or else on whichever bridge their network uses.
pub(super) struct BoundPorts {
    /// `None` on another network, where a pod may have no port.
    pub(super) pod_cidr: Option<IpNet>,
    /// Some pod on mesolet's bridge has no port.
    pub(super) is_incomplete: bool,
    scanner: BridgePorts,
    ports: Ports,
    /// The sandboxes that were bound at the last scan. `None` before the first.
    bound: Option<BTreeMap<IpAddr, SandboxNumber>>,
}

impl BoundPorts {
    pub(super) fn new(pod_cidr: Option<IpNet>) -> Self {
        Self {
            pod_cidr,
            is_incomplete: false,
            scanner: pod_cidr.map_or_else(BridgePorts::of_any_bridge, |it| BridgePorts::new(bridge_name(it))),
            ports: Ports::new(),
            bound: None,
        }
    }

    /// Returns the sandboxes that have a port. The links are read only if the pods have changed, or one has no port.
    pub(super) async fn bind(&mut self, pods: &LocalPods) -> io::Result<BTreeSet<SandboxNumber>> {
        let mut wanted =
            BTreeMap::from_iter(pods.by_address().into_iter().map(|(address, (number, _))| (address, number)));
        wanted.retain(|address, _| self.pod_cidr.is_none_or(|pod_cidr| pod_cidr.contains(address)));
        if self.bound.as_ref() != Some(&wanted) {
            self.ports = self.scanner.scan(&wanted.keys().copied().collect()).await?;
            let found = BTreeSet::from_iter(self.ports.values().flatten().map(|binding| binding.address));
            let is_missing = |address: &IpAddr| self.pod_cidr.is_some() && !found.contains(address);
            self.is_incomplete = wanted.extract_if(.., |address, _| is_missing(address)).count() > 0;
            self.bound = Some(wanted.clone());
        }
        Ok(wanted.into_values().collect())
    }

    pub(super) fn table(
        &self,
        pods: &LocalPods,
        policies: Option<&Policies>,
        protected: Option<&rules::Inputs>,
    ) -> Option<Table> {
        let Some(pod_cidr) = self.pod_cidr else {
            let protected = protected.filter(|_| !self.ports.is_empty())?;
            return Some(spoofing::table_for_other_bridges(&self.ports, protected.all_ports()));
        };
        let mut isolated = BTreeSet::new();
        if let Some(policies) = policies.filter(|policies| !policies.is_empty()) {
            for (address, (_, local)) in pods.by_address() {
                let record = PodRecord::of(&local.pod);
                isolated.extend(policies.values().any(|stored| stored.policy.selects(&record)).then_some(address));
            }
        }
        Some(spoofing::table(IpFamily::of(pod_cidr.addr()), &self.ports, &isolated))
    }
}

/// `published` and `namespaces` are empty with no API server.
pub(super) fn protection_inputs(
    protection: &mut Protection,
    published: Option<&Endpoints>,
    namespaces: &Namespaces,
    bridge: Option<IpNet>,
    pods: &LocalPods,
) -> rules::Inputs {
    let (mut endpoints, mut local_ports) =
        (protection.endpoints.borrow_and_update().clone(), protection.local_ports.clone());
    endpoints.ports.extend(&protection.ports);
    published.into_iter().for_each(|more| endpoints.add(more));
    // A program on this machine probably listens at all of its addresses.
    let is_local = |address: IpAddr| UdpSocket::bind((address, 0)).is_ok();
    local_ports.extend(endpoints.addresses.iter().filter(|it| is_local(it.ip())).map(|it| it.port()));
    let by_address = pods.by_address();
    let exempt = by_address.iter().filter(|(_, (_, local))| {
        let namespace = local.pod.metadata.namespace.as_deref().unwrap_or_default();
        protection.exempts(namespace, namespaces.get(namespace))
    });
    let exempt = exempt.map(|(&address, _)| address).collect();
    rules::Inputs { endpoints, local_ports, local_pods: by_address.into_keys().collect(), exempt, bridge }
}
