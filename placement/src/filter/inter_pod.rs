//! The filters that depend on other pods: required pod affinity, anti-affinity and topology spread.

use std::sync::Arc;

use crate::cache::{ClusterCache, DomainCounts};
use crate::node::Node;
use crate::pod::{AffinityKind, PodInfo};
use crate::query::PodQuery;
use crate::reasons::UnschedulableReason;

/// One pod's rules, each with the counts of the pods that it is about.
#[derive(Default)]
pub(super) struct InterPodRules<'a> {
    affinity: Vec<DomainCounts<'a>>,
    /// The pod matches its own affinity, and no other pod does yet. It may go anywhere, or its group could never start.
    is_first_of_group: bool,
    anti_affinity: Vec<DomainCounts<'a>>,
    /// The pods whose own anti-affinity selects this pod.
    existing_anti_affinity: Vec<DomainCounts<'a>>,
    /// Each with the most pods that a domain may have before this pod joins it.
    spreads: Vec<(DomainCounts<'a>, i64)>,
}

fn anti_affinity_queries(pod: &PodInfo) -> impl Iterator<Item = &Arc<PodQuery>> {
    pod.affinity_terms.iter().filter(|term| term.kind == AffinityKind::Forbidden).map(|term| &term.query)
}

impl<'a> InterPodRules<'a> {
    /// Has the cache compute the counts that [`Self::new`] reads.
    pub(super) fn prepare<Id: Ord + Clone>(cache: &mut ClusterCache<Id>, pod: &PodInfo) {
        let spreads = pod.spreads.iter().filter(|spread| spread.is_required).map(|spread| &spread.query);
        cache.prepare(pod.required_affinity.iter().chain(anti_affinity_queries(pod)).chain(spreads), true);
    }

    pub(super) fn new<Id: Ord + Clone>(cache: &'a ClusterCache<Id>, pod: &'a PodInfo) -> Self {
        let affinity: Vec<_> = pod.required_affinity.iter().map(|query| cache.matching_pods(query)).collect();
        let is_first_of_group = affinity.iter().all(|counts| counts.counter.len() == 0)
            && pod.required_affinity.first().is_some_and(|query| cache.matches(query, pod));
        let existing = cache.terms_selecting(pod).filter(|(_, kind)| *kind == AffinityKind::Forbidden);
        let spreads = pod.spreads.iter().filter(|spread| spread.is_required).map(|spread| {
            let (counts, domains) = (cache.matching_pods(&spread.query), cache.domain_count(&spread.query));
            let has_empty_domain = counts.counter.len() < domains || domains < spread.min_domains;
            let minimum = if has_empty_domain { 0 } else { counts.counter.min() };
            (counts, i64::from(minimum) + i64::from(spread.max_skew) - i64::from(spread.counts_itself))
        });
        Self {
            affinity,
            is_first_of_group,
            anti_affinity: anti_affinity_queries(pod).map(|query| cache.matching_pods(query)).collect(),
            existing_anti_affinity: existing.map(|(counts, _)| counts).collect(),
            spreads: spreads.collect(),
        }
    }

    pub(super) fn check_topology_labels(&self, node: &Node) -> Result<(), UnschedulableReason> {
        let mut rules = self.spreads.iter().map(|(counts, _)| counts).chain(&self.affinity);
        match rules.find(|counts| counts.at(node).is_none()) {
            Some(counts) => Err(UnschedulableReason::NoTopologyLabel(counts.topology_key.to_owned())),
            None => Ok(()),
        }
    }

    pub(super) fn check_topology_spread(&self, node: &Node) -> Result<(), UnschedulableReason> {
        match self.spreads.iter().find(|(counts, limit)| counts.at(node).map(i64::from) > Some(*limit)) {
            Some((counts, _)) => Err(UnschedulableReason::MaxSkew(counts.topology_key.to_owned())),
            None => Ok(()),
        }
    }

    pub(super) fn check_affinity(&self, node: &Node) -> Result<(), UnschedulableReason> {
        let in_domain = |counts: &DomainCounts| counts.at(node).is_some_and(|count| count > 0);
        if !self.is_first_of_group && !self.affinity.iter().all(in_domain) {
            Err(UnschedulableReason::PodAffinity)
        } else if self.anti_affinity.iter().any(in_domain) {
            Err(UnschedulableReason::PodAntiAffinity)
        } else if self.existing_anti_affinity.iter().any(in_domain) {
            Err(UnschedulableReason::ExistingPodAntiAffinity)
        } else {
            Ok(())
        }
    }
}
