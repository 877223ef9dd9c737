//! An explanation in kube-scheduler's words, which people and programs search a pod's events for.

use std::collections::BTreeMap;

use crate::reasons::{ClaimProblem, Explanation, UnschedulableReason};
use crate::resources::{CPUS, DISK, MEM};

impl Explanation {
    /// The message for the `FailedScheduling` event and the `PodScheduled` condition. It begins as kube-scheduler's
    /// would, unless only Mesos is in the way.
    pub fn for_api_server(&self) -> String {
        if self.reasons.iter().all(|(_, reason)| upstream_text(reason).is_none()) {
            return self.message.clone();
        }
        let mut counts = BTreeMap::<String, usize>::new();
        for (count, reason) in &self.reasons {
            let text = upstream_text(reason).unwrap_or_else(|| "node(s) had no usable offer".to_owned());
            *counts.entry(text).or_default() += count;
        }
        let mut parts = Vec::from_iter(counts.iter().map(|(text, count)| format!("{count} {text}")));
        parts.sort();
        let nodes: usize = counts.values().sum();
        format!("0/{nodes} nodes are available: {}. mesolet: {}", parts.join(", "), self.message)
    }
}

fn upstream_text(reason: &UnschedulableReason) -> Option<String> {
    use UnschedulableReason::*;
    let about_nodes = match reason {
        TooSmall { resource, .. }
        | Insufficient { resource, .. }
        | NotAllocatable { resource, .. }
        | NodeTooSmall { resource, .. } => {
            let name = match resource.as_str() {
                CPUS => "cpu",
                MEM => "memory",
                DISK => "ephemeral-storage",
                other => other,
            };
            return Some(format!("Insufficient {name}"));
        }
        TooManyPods(_) => return Some("Too many pods".to_owned()),
        Claim { name, problem: ClaimProblem::NotFound } => {
            return Some(format!("persistentvolumeclaim {name:?} not found"));
        }
        Claim { problem: ClaimProblem::Unbound, .. } => {
            return Some("pod has unbound immediate PersistentVolumeClaims".to_owned());
        }
        NodeName(_) => "didn't match the requested node name",
        NodeSelector(_) | NodeAffinity => "didn't match Pod's node affinity/selector",
        Cordoned => "were unschedulable",
        Taint(_) => "had untolerated taint(s)",
        PortUndeclared { .. } | PortReserved { .. } | PortTaken(_) | PortUsedByHost(_) => {
            "didn't have free ports for the requested pod ports"
        }
        NoTopologyLabel(_) => "didn't match pod topology spread constraints (missing required label)",
        MaxSkew(_) => "didn't match pod topology spread constraints",
        PodAffinity => "didn't match pod affinity rules",
        PodAntiAffinity => "didn't match pod anti-affinity rules",
        ExistingPodAntiAffinity => "didn't satisfy existing pods anti-affinity rules",
        VolumeNodeConflict(_) => "didn't match PersistentVolume's node affinity",
        NoVolume(_) => "didn't find available persistent volumes to bind",
        _ => return None,
    };
    Some(format!("node(s) {about_nodes}"))
}

#[cfg(test)]
mod tests {
    use super::UnschedulableReason::{NodeAffinity, NodeSelector, NotOffered};
    use crate::explain;

    #[test]
    fn reasons_with_the_same_words_upstream_are_counted_together() {
        let message =
            explain([NodeAffinity, NotOffered, NodeSelector("a=b".into())].into_iter(), true).for_api_server();
        let expected = "0/3 nodes are available: 1 node(s) had no usable offer, 2 node(s) didn't match Pod's node \
                        affinity/selector. mesolet: 0/3 agents fit: ";
        assert!(message.starts_with(expected), "{message}");
    }

    #[test]
    fn a_wait_for_offers_has_only_its_own_message() {
        let explanation = explain([NotOffered].into_iter(), true);
        assert_eq!(explanation.for_api_server(), explanation.message);
    }
}
