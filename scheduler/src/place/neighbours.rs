//! The filters that look at other pods: required affinity, anti-affinity and topology spread.

use super::census::{Census, Counts};
use super::profile::{Feeling, Profile};
use super::{Miss, Node};

/// One pod's rules, with the counts that they need at hand.
#[derive(Default)]
pub(super) struct Neighbours<'a> {
    beside: Vec<Counts<'a>>,
    /// The first of a group that seeks its own kind may go anywhere.
    is_pioneer: bool,
    away_from: Vec<Counts<'a>>,
    repelled_by: Vec<Counts<'a>>,
    /// Each with the most that a domain may have before the pod joins it.
    spreads: Vec<(Counts<'a>, i64)>,
}

impl<'a> Neighbours<'a> {
    pub(super) fn prepare(census: &mut Census, pod: &Profile) {
        let forbidden = pod.feelings.iter().filter(|(_, feeling)| *feeling == Feeling::Forbids).map(|(query, _)| query);
        let spreads = pod.spreads.iter().filter(|spread| spread.is_required).map(|spread| &spread.query);
        census.prepare(pod.beside.iter().chain(forbidden).chain(spreads), true);
    }

    /// After [`Self::prepare`].
    pub(super) fn of(census: &'a Census, pod: &'a Profile) -> Self {
        let beside: Vec<_> = pod.beside.iter().map(|query| census.matched(query)).collect();
        let is_pioneer = beside.iter().all(|counts| counts.tally.len() == 0)
            && pod.beside.first().is_some_and(|query| census.is_match(query, pod));
        let forbidden = pod.feelings.iter().filter(|(_, feeling)| *feeling == Feeling::Forbids);
        let repelling = census.feelings_about(pod).filter(|(_, feeling)| *feeling == Feeling::Forbids);
        let spreads = pod.spreads.iter().filter(|spread| spread.is_required).map(|spread| {
            let (counts, domains) = (census.matched(&spread.query), census.domains(&spread.query));
            let has_empty_domain = counts.tally.len() < domains || domains < spread.min_domains;
            let least = if has_empty_domain { 0 } else { counts.tally.least() };
            (counts, i64::from(least) + i64::from(spread.max_skew) - i64::from(spread.counts_itself))
        });
        Self {
            beside,
            is_pioneer,
            away_from: forbidden.map(|(query, _)| census.matched(query)).collect(),
            repelled_by: repelling.map(|(counts, _)| counts).collect(),
            spreads: spreads.collect(),
        }
    }

    pub(super) fn check(&self, node: &Node) -> Result<(), Miss> {
        let mut keyed = self.spreads.iter().map(|(counts, _)| counts).chain(&self.beside);
        if let Some(counts) = keyed.find(|counts| counts.at(node).is_none()) {
            return Err(Miss::NoTopology(counts.key.to_owned()));
        }
        let is_there = |counts: &&Counts| counts.at(node).is_some_and(|count| count > 0);
        if let Some((counts, _)) =
            self.spreads.iter().find(|(counts, most)| counts.at(node).map(i64::from) > Some(*most))
        {
            Err(Miss::Skew(counts.key.to_owned()))
        } else if !self.is_pioneer && !self.beside.iter().all(|counts| is_there(&counts)) {
            Err(Miss::PodAffinity)
        } else if self.away_from.iter().any(|counts| is_there(&counts)) {
            Err(Miss::PodAntiAffinity)
        } else if self.repelled_by.iter().any(|counts| is_there(&counts)) {
            Err(Miss::Repelled)
        } else {
            Ok(())
        }
    }
}
