//! Decides which records to write, from the pods, the Nodes and the records that exist. It does no I/O.
//!
//! Several frameworks may share an API server, so each record names its owner. A framework publishes for its own Nodes,
//! and never for another framework's. For Nodes that no framework made, the first to publish a record keeps it for as
//! long as it has Nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Instant;

use ipnet::IpNet;
use k8s_openapi::api::core::v1::Pod;
use mesolet_kubeapi::{Watched, is_older_version};

use super::addresses::{AddressReport, AddressReports, bounds};
use super::ranges::{NodeRanges, Ranges};
use super::record::{Published, RecordWrite, WriteOutcome};
use crate::cluster::nodes::object::ObservedNode;
use crate::cluster::work_queue::WorkQueue;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct RecordCounts {
    pub(crate) published: usize,
    /// Addresses whose record may be missing or out of date.
    pub(crate) pending: usize,
}

#[derive(Default)]
pub(crate) struct RecordController {
    /// The framework's ConfigMap, as `NAMESPACE/NAME`.
    owner: String,
    /// If false, it only removes the records that it owns.
    publishes: bool,
    /// Policies have been turned off. It publishes only for executors that still enforce them.
    is_winding_down: bool,
    ranges: Ranges,
    reports: AddressReports,
    published: BTreeMap<IpAddr, Published>,
    /// Nothing is written until the Nodes, the pods and the records have all been listed.
    has_nodes: bool,
    has_pods: bool,
    has_records: bool,
    queue: WorkQueue<IpAddr>,
    /// The watch reported on these while a write was in flight, so that write's answer may be out of date.
    overtaken: BTreeSet<IpAddr>,
    /// The API server refuses to update these. A stale record would let a relabelled pod in, so they are deleted.
    refused: BTreeSet<IpAddr>,
}

impl RecordController {
    pub(super) fn new(owner: String, is_enforced: bool) -> Self {
        Self { owner, publishes: true, is_winding_down: !is_enforced, ..Self::default() }
    }

    /// Stops publishing if policies are off and no executor has an earlier scheduler's settings.
    pub(crate) fn wind_down(&mut self, are_executors_current: impl FnOnce() -> bool) {
        if self.is_winding_down && are_executors_current() {
            (self.publishes, self.is_winding_down, self.reports) = (false, false, AddressReports::default());
            self.check_all();
        }
    }

    /// The ranges of the framework's own Nodes.
    pub(crate) fn own_ranges(&self) -> impl Iterator<Item = IpNet> {
        self.ranges.of_owner(&self.owner)
    }

    pub(super) fn owner(&self) -> &str {
        &self.owner
    }

    pub(crate) fn handle_pods(&mut self, event: &Watched<Pod>) {
        let changed = match event {
            Watched::Listed(pods) if self.publishes => self.reports.replace_all(pods),
            Watched::Applied(pod) if self.publishes => self.reports.set(pod),
            Watched::Deleted(pod) => self.reports.remove(pod),
            _ => Vec::new(),
        };
        for address in &changed {
            if self.has_pods { self.queue.add_first(address) } else { self.queue.add(address) }
        }
        self.has_pods |= matches!(event, Watched::Listed(_));
    }

    /// Returns whether a Node's ranges have changed.
    pub(crate) fn handle_nodes(&mut self, event: &Watched<Box<ObservedNode>>) -> bool {
        let ranges_of = |node: &ObservedNode| {
            let owner = node.config_map.clone().or(node.framework.clone());
            (node.node.name.to_string(), Some(NodeRanges { ranges: node.settings.pod_ranges(), owner }))
        };
        let changes = match event {
            Watched::Listed(nodes) => {
                self.has_nodes = true;
                let unlisted = self.ranges.names().map(|name| (name.clone(), None));
                BTreeMap::from_iter(unlisted.chain(nodes.iter().map(|node| ranges_of(node))))
            }
            Watched::Applied(node) => BTreeMap::from([ranges_of(node)]),
            Watched::Deleted(node) => BTreeMap::from([(node.node.name.to_string(), None)]),
            Watched::Failed(_) => return false,
        };
        let (owners, mut is_changed) = (Vec::from_iter(self.ranges.owners().cloned()), false);
        for (name, node) in changes {
            for range in self.ranges.set(&name, node) {
                is_changed = true;
                let published = self.published.range(bounds(&range)).map(|(address, _)| *address);
                self.reports.addresses_in(&range).chain(published).for_each(|address| self.queue.add(&address));
            }
        }
        if !self.ranges.owners().eq(&owners) {
            self.check_all();
        }
        is_changed
    }

    /// A ConfigMap that is no record comes as `None`.
    pub(super) fn handle_records(&mut self, event: Watched<Option<Published>>) {
        let (record, exists) = match event {
            Watched::Listed(records) => {
                self.published = records.into_iter().flatten().map(|record| (record.address, record)).collect();
                // If the framework has no records, its last scheduler published none, and no executor needs any.
                if !std::mem::replace(&mut self.has_records, true) && self.counts().published == 0 {
                    self.wind_down(|| true);
                }
                self.overtaken.extend(self.queue.in_flight());
                return self.check_all();
            }
            Watched::Applied(Some(record)) => (record, true),
            Watched::Deleted(Some(record)) => (record, false),
            _ => return,
        };
        let address = record.address;
        if is_older_version(Some(&record.version), self.published.get(&address).map(|known| &*known.version)) {
            return;
        }
        if self.queue.is_in_flight(&address) {
            self.overtaken.insert(address);
        }
        self.store(address, exists.then_some(record));
        self.queue.add(&address);
    }

    fn store(&mut self, address: IpAddr, record: Option<Published>) {
        self.refused.remove(&address);
        match record {
            Some(record) => self.published.insert(address, record),
            None => self.published.remove(&address),
        };
    }

    fn check_all(&mut self) {
        self.reports.addresses().chain(self.published.keys().copied()).for_each(|address| self.queue.add(&address));
    }

    pub(super) fn handle_written(&mut self, now: Instant, address: IpAddr, outcome: WriteOutcome) {
        let (is_overtaken, succeeded) = (self.overtaken.remove(&address), outcome.is_success());
        match outcome {
            WriteOutcome::Stored(record) if !is_overtaken => self.store(address, Some(record)),
            WriteOutcome::Deleted if !is_overtaken => self.store(address, None),
            // If the deletion is refused too, the update is tried again.
            WriteOutcome::Refused if !self.refused.remove(&address) && self.published.contains_key(&address) => {
                self.refused.insert(address);
            }
            _ => {}
        }
        self.queue.done(now, &address, succeeded);
        if succeeded {
            // The pod may have changed during the write.
            self.queue.add_first(&address);
        }
    }

    /// The caller reports the end of each write with [`Self::handle_written`].
    pub(super) fn poll_write(&mut self, now: Instant) -> Option<(IpAddr, RecordWrite)> {
        if !(self.has_nodes && self.has_pods && self.has_records) {
            return None;
        }
        let mut queue = std::mem::take(&mut self.queue);
        let write = queue.next(now, |address| self.decide(*address));
        self.queue = queue;
        write
    }

    fn decide(&self, address: IpAddr) -> Option<RecordWrite> {
        // A node writes its pods' statuses, so it could name any address.
        let is_in_range = |report: &AddressReport| {
            self.ranges.get(&report.node).is_some_and(|node| node.ranges.iter().any(|range| range.contains(&address)))
        };
        let holder = self.reports.holder(address, is_in_range);
        let wanted = holder.filter(|report| self.publishes_for(&report.node)).map(|report| &report.content);
        let Some(record) = self.published.get(&address) else {
            return wanted.map(|content| RecordWrite::Put { content: content.clone(), version: None });
        };
        if !self.may_change(record) || holder.is_none() && self.awaits_node(record) {
            return None;
        }
        let version = record.version.clone();
        match wanted {
            Some(content) if record.content == *content && self.owns(record) => None,
            Some(content) if !record.is_immutable && !self.refused.contains(&address) => {
                Some(RecordWrite::Put { content: content.clone(), version: Some(version) })
            }
            _ => Some(RecordWrite::Delete { version, has_finalizers: record.has_finalizers }),
        }
    }

    fn publishes_for(&self, node: &str) -> bool {
        match self.ranges.get(node).and_then(|node| node.owner.as_ref()) {
            Some(owner) => *owner == self.owner,
            None => self.ranges.has_nodes(&self.owner),
        }
    }

    fn owns(&self, record: &Published) -> bool {
        record.owner.as_deref() == Some(&self.owner)
    }

    fn may_change(&self, record: &Published) -> bool {
        let is_abandoned = || {
            let is_in_a_range = self.ranges.owners().any(|owner| self.ranges.is_in_range_of(owner, record.address));
            !is_in_a_range && !record.owner.as_deref().is_some_and(|owner| self.ranges.has_nodes(owner))
        };
        self.owns(record)
            || self.publishes
                && self.ranges.has_nodes(&self.owner)
                && (self.ranges.is_in_range_of(&self.owner, record.address) || is_abandoned())
    }

    /// Whether the record still describes a pod whose Node has been deleted. Such a pod keeps running, and the
    /// scheduler creates its Node again with the same range, so the record is kept.
    fn awaits_node(&self, record: &Published) -> bool {
        let holder = self.reports.holder(record.address, |report| self.ranges.get(&report.node).is_none());
        holder.is_some_and(|report| report.content == record.content)
    }

    pub(crate) fn poll_timeout(&self) -> Option<Instant> {
        self.queue.next_retry()
    }

    pub(crate) fn counts(&self) -> RecordCounts {
        let published = self.published.values().filter(|record| self.owns(record)).count();
        RecordCounts { published, pending: self.queue.len() }
    }
}

#[cfg(test)]
mod tests;
