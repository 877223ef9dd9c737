//! The firewall's NetworkPolicy table: which local pods are open, and the rules for them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use mesolet_kubeapi::events::{Event, InvolvedObject};
use mesolet_pod::NamespacedName;

use super::gate::{LocalPods, PolicyVersions, SandboxNumber};
use super::view::PolicySnapshot;
use crate::nft::Table;
use crate::policy::ruleset::{NAMESPACE_LIMITS, RulesetInputs, Size, ruleset};
use crate::policy::{FAILED_TO_APPLY, PodRecord};

/// The local pods that may send and receive.
pub(super) type OpenPods = BTreeMap<IpAddr, (SandboxNumber, PodRecord)>;

impl PolicySnapshot {
    /// The local pods that are, or may now be, open.
    ///
    /// With `awaits_records`, a new pod is opened once the watch has brought its own record. All records come through
    /// that one watch, in order. So of any two pods, the node of the later one knows both, and a node that still has the
    /// record of an address's last owner cannot let a connection through by itself.
    pub(super) fn open_pods(&self, pods: &LocalPods, open: &BTreeSet<SandboxNumber>, awaits_records: bool) -> OpenPods {
        let each = pods.by_address().into_iter().filter_map(|(address, (number, local))| {
            let record = PodRecord::of(&local.pod);
            let is_published = || self.records.get(&address) == Some(&record.clone().within_limit());
            let is_open = !awaits_records || local.has_containers || open.contains(&number) || is_published();
            is_open.then_some((address, (number, record)))
        });
        each.collect()
    }

    /// Also returns an event for each policy that selects a local pod and has no rules in the table. With an `error`
    /// from nft, the table only isolates pods.
    pub(super) fn table(&self, pods: &OpenPods, error: Option<&str>) -> (Table, BTreeSet<Event>) {
        let mut stored = Vec::from_iter(self.policies.values());
        stored.sort_by_key(|stored| &stored.created);
        let policies = Vec::from_iter(stored.iter().map(|stored| &stored.policy));
        let local_pods = pods.iter().map(|(&address, (_, record))| (address, record)).collect();
        let ruleset = ruleset(&RulesetInputs {
            pod_cidr: self.pod_cidr,
            policies: &policies,
            limits: if error.is_some() { Size::default() } else { NAMESPACE_LIMITS },
            namespaces: &self.namespaces,
            local_pods: &local_pods,
            records: &self.records,
        });
        let Size { rules, elements } = NAMESPACE_LIMITS;
        let too_large = format!(
            "with the older policies of its namespace it needs more than {rules} rules or {elements} addresses; \
             merge policies, or narrow their peers"
        );
        let cause = error.unwrap_or(&too_large);
        let relevant = ruleset.refused.iter().filter(|policy| local_pods.values().any(|pod| policy.selects(pod)));
        let events = relevant.filter_map(|policy| {
            let (namespace, name) = (policy.namespace.clone(), policy.name.clone());
            let uid = self.policies.get(&(namespace.clone(), name.clone()))?.uid.clone();
            let about = InvolvedObject::NetworkPolicy { name: NamespacedName { namespace, name }, uid };
            let message = format!("The policy isolates the pods that it selects and allows nothing: {cause}");
            Some(Event { about, warning: true, reason: FAILED_TO_APPLY.into(), message })
        });
        let events = events.collect();
        (ruleset.table, events)
    }

    pub(super) fn versions(&self) -> BTreeMap<String, PolicyVersions> {
        let mut versions = BTreeMap::<String, PolicyVersions>::new();
        for ((namespace, name), stored) in self.policies.iter() {
            versions.entry(namespace.clone()).or_default().insert(name.clone(), stored.version.clone());
        }
        versions
    }
}
