//! Which pod has which address, according to the pods' statuses and the Nodes' ranges.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use mesolet_pod::PodExt;

use super::record::Content;
use crate::cluster::pods::status::is_terminal;

/// A pod's report that it has an address.
#[derive(PartialEq)]
pub(super) struct AddressReport {
    uid: Box<str>,
    pub(super) node: Box<str>,
    since: Option<Timestamp>,
    pub(super) content: Content,
}

#[derive(Default)]
pub(super) struct AddressReports {
    /// In the order in which the pods reported the address.
    by_address: BTreeMap<IpAddr, Vec<AddressReport>>,
    by_pod: BTreeMap<Box<str>, Box<[IpAddr]>>,
}

impl AddressReports {
    /// Returns the addresses whose reports have changed.
    pub(super) fn set(&mut self, pod: &Pod) -> Vec<IpAddr> {
        let (uid, addresses) = (pod.metadata.uid.as_deref().unwrap_or_default(), pod_addresses(pod));
        let mut changed = self.release(uid, &addresses);
        for &address in &addresses {
            let node = pod.pod_spec().node_name.as_deref().unwrap_or_default().into();
            let report =
                AddressReport { uid: uid.into(), node, since: sandbox_start(pod), content: Content::new(pod, address) };
            let reports = self.by_address.entry(address).or_insert_with(|| Vec::with_capacity(1));
            match reports.iter_mut().find(|known| known.uid == report.uid) {
                Some(known) if *known == report => continue,
                Some(known) => *known = report,
                None => reports.push(report),
            }
            changed.push(address);
        }
        if !addresses.is_empty() {
            self.by_pod.insert(uid.into(), addresses.into());
        }
        changed
    }

    pub(super) fn remove(&mut self, pod: &Pod) -> Vec<IpAddr> {
        self.release(pod.metadata.uid.as_deref().unwrap_or_default(), &[])
    }

    pub(super) fn replace_all(&mut self, pods: &[Pod]) -> Vec<IpAddr> {
        let listed = BTreeSet::from_iter(pods.iter().filter_map(|pod| pod.metadata.uid.as_deref()));
        let unlisted = Vec::from_iter(self.by_pod.keys().filter(|uid| !listed.contains(&***uid)).cloned());
        let mut changed = Vec::from_iter(unlisted.iter().flat_map(|uid| self.release(uid, &[])));
        // Times are in whole seconds, so a list needs an order to stand for that of the reports.
        let mut pods = Vec::from_iter(pods);
        pods.sort_by_cached_key(|pod| (pod.creation_timestamp(), mesolet_kubeapi::resource_version_number(*pod)));
        changed.extend(pods.into_iter().flat_map(|pod| self.set(pod)));
        changed
    }

    fn release(&mut self, uid: &str, kept: &[IpAddr]) -> Vec<IpAddr> {
        let mut released = Vec::from(self.by_pod.remove(uid).unwrap_or_default());
        released.retain(|address| !kept.contains(address));
        for address in &released {
            let reports = self.by_address.entry(*address).or_default();
            reports.retain(|report| *report.uid != *uid);
            if reports.is_empty() {
                self.by_address.remove(address);
            }
        }
        released
    }

    /// Of the reports that `is_valid` accepts, that of the pod which has the address now. A node gives an address out
    /// again as soon as a sandbox is gone, which may be long before the old pod's status says so.
    pub(super) fn holder(&self, address: IpAddr, is_valid: impl Fn(&AddressReport) -> bool) -> Option<&AddressReport> {
        self.by_address.get(&address)?.iter().filter(|report| is_valid(report)).max_by_key(|report| report.since)
    }

    pub(super) fn addresses_in(&self, range: &IpNet) -> impl Iterator<Item = IpAddr> {
        self.by_address.range(bounds(range)).map(|(address, _)| *address)
    }

    pub(super) fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.by_address.keys().copied()
    }
}

pub(super) fn bounds(range: &IpNet) -> RangeInclusive<IpAddr> {
    range.network()..=range.broadcast()
}

/// The pod's addresses on the cluster's network. A finished pod's status keeps those that it has released.
pub fn pod_addresses(pod: &Pod) -> Vec<IpAddr> {
    let is_attached = pod.pod_spec().host_network != Some(true) && !is_terminal(pod);
    let Some(status) = pod.status.as_ref().filter(|_| is_attached) else { return Vec::new() };
    let listed = status.pod_ip.iter().chain(status.pod_ips.iter().flatten().map(|entry| &entry.ip));
    let mut addresses = Vec::from_iter(listed.filter_map(|text| text.parse().ok()));
    addresses.dedup();
    addresses
}

/// When the pod got its sandbox, by its node's clock. A pod whose sandbox is not ready counts from its own start.
fn sandbox_start(pod: &Pod) -> Option<Timestamp> {
    let status = pod.status.as_ref()?;
    let ready = status.conditions.iter().flatten().find(|it| it.type_ == "PodReadyToStartContainers");
    let since = ready.filter(|it| it.status == "True").and_then(|it| it.last_transition_time.as_ref());
    since.or(status.start_time.as_ref()).or(pod.metadata.creation_timestamp.as_ref()).map(|time| time.0)
}
