//! The firewall's NetworkPolicy table: which local pods it covers, and the rules for them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use mesolet_kubeapi::events::{Event, InvolvedObject};
use mesolet_pod::NamespacedName;

use super::gate::{LocalPods, PolicyVersions, SandboxNumber};
use super::view::PolicySnapshot;
use crate::nft::Table;
use crate::policy::ruleset::{Expiry, NAMESPACE_LIMITS, RulesetInputs, Size, ruleset};
use crate::policy::{FAILED_TO_APPLY, PodRecord};

/// The local pods that the table has rules for. All other addresses of the bridge are closed.
pub(super) type CoveredPods = BTreeMap<IpAddr, (SandboxNumber, PodRecord)>;

/// nft has refused the table, so a smaller one stands in for it.
#[derive(Clone)]
pub(super) struct Refusal {
    pub(super) cause: String,
    /// For each namespace. Those that fit keep their rules.
    pub(super) limits: Size,
}

impl PolicySnapshot {
    /// The pods in `covered`, and the new ones that may join them because their policies are known.
    ///
    /// With `awaits_records`, a new pod joins once its own record has come back through the watch. The watch delivers
    /// records in order, so the node then also knows every older pod. For any connection, the newer pod's node therefore
    /// has the right labels of both ends, even if the other node still has those of an address's previous owner.
    pub(super) fn pods_to_cover(
        &self,
        pods: &LocalPods,
        covered: &BTreeSet<SandboxNumber>,
        awaits_records: bool,
    ) -> CoveredPods {
        let each = pods.by_address().into_iter().filter_map(|(address, (number, local))| {
            let record = PodRecord::of(&local.pod);
            let is_published = || self.records.get(&address) == Some(&record.clone().within_limit());
            let joins = || local.policies_synced.get() && (!awaits_records || is_published());
            (local.has_containers || covered.contains(&number) || joins()).then_some((address, (number, record)))
        });
        each.collect()
    }

    /// Also returns an event for each policy that selects a local pod and has no rules in the table.
    pub(super) fn table(
        &self,
        pods: &CoveredPods,
        expiry: Expiry,
        refusal: Option<&Refusal>,
    ) -> (Table, BTreeSet<Event>) {
        let mut stored = Vec::from_iter(self.policies.values());
        stored.sort_by_key(|stored| &stored.created);
        let policies = Vec::from_iter(stored.iter().map(|stored| &stored.policy));
        let local_pods = pods.iter().map(|(&address, (_, record))| (address, record)).collect();
        let ruleset = ruleset(&RulesetInputs {
            pod_cidr: self.pod_cidr,
            expiry,
            policies: &policies,
            limits: refusal.map_or(NAMESPACE_LIMITS, |refusal| refusal.limits),
            namespaces: &self.namespaces,
            local_pods: &local_pods,
            records: &self.records,
        });
        let Size { rules, elements } = NAMESPACE_LIMITS;
        let too_large = format!(
            "with the older policies of its namespace it needs more than {rules} rules or {elements} addresses; \
             merge policies, or narrow their peers"
        );
        let cause = refusal.map_or(&too_large, |refusal| &refusal.cause);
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
