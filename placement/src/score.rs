//! The scores, which rank the feasible nodes, and the operator's weights for them. Each score runs from 0 to 1, by
//! kube-scheduler's formula where it has one.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use crate::cache::{ClusterCache, DomainCounts};
use crate::node::{Node, Taint, TaintEffect};
use crate::pod::{AffinityKind, PodInfo};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Scoring {
    pub strategy: Strategy,
    pub weights: Weights,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Strategy {
    /// Prefers the emptiest agents.
    #[default]
    Spread,
    /// Prefers the fullest agents, and those that already run an executor.
    Pack,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Score {
    Taints,
    NodeAffinity,
    PodAffinity,
    TopologySpread,
    Resources,
    Balance,
    Images,
    Reservations,
    Executor,
}

/// Each score with its name and default weight. The first seven have kube-scheduler's default weights.
const SCORES: [(Score, &str, u16); 9] = [
    (Score::Taints, "taints", 3),
    (Score::NodeAffinity, "node-affinity", 2),
    (Score::PodAffinity, "pod-affinity", 2),
    (Score::TopologySpread, "topology-spread", 2),
    (Score::Resources, "resources", 1),
    (Score::Balance, "balance", 1),
    (Score::Images, "images", 1),
    (Score::Reservations, "reservations", 2),
    (Score::Executor, "executor", 1),
];

/// Written as `taints=3,images=0`. A score that is not named keeps its default.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Weights([u16; SCORES.len()]);

impl Default for Weights {
    fn default() -> Self {
        Self(SCORES.map(|(_, _, weight)| weight))
    }
}

impl Weights {
    fn nonzero(self) -> impl Iterator<Item = (Score, f64)> {
        let weights = SCORES.map(|(score, ..)| score).into_iter().zip(self.0.map(f64::from));
        weights.filter(|(_, weight)| *weight > 0.0)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum InvalidScoring {
    #[error("{0:?} is not a strategy; say spread or pack")]
    Strategy(String),
    #[error("{0:?} is not a score with a weight from 0 to 65535; the defaults are {all}", all = Weights::default())]
    Weight(String),
}

impl FromStr for Strategy {
    type Err = InvalidScoring;

    fn from_str(text: &str) -> Result<Self, InvalidScoring> {
        match text {
            "spread" => Ok(Self::Spread),
            "pack" => Ok(Self::Pack),
            _ => Err(InvalidScoring::Strategy(text.to_owned())),
        }
    }
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Pack { "pack" } else { "spread" })
    }
}

impl FromStr for Weights {
    type Err = InvalidScoring;

    fn from_str(text: &str) -> Result<Self, InvalidScoring> {
        let mut weights = Self::default();
        for part in text.split(',').map(str::trim).filter(|part| !part.is_empty()) {
            let parsed = part.split_once('=').and_then(|(name, weight)| {
                SCORES.iter().position(|(_, known, _)| *known == name.trim()).zip(weight.trim().parse().ok())
            });
            let (position, weight) = parsed.ok_or_else(|| InvalidScoring::Weight(part.to_owned()))?;
            weights.0[position] = weight;
        }
        Ok(weights)
    }
}

impl fmt::Display for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = SCORES.iter().zip(self.0).map(|((_, name, _), weight)| format!("{name}={weight}"));
        f.write_str(&Vec::from_iter(parts).join(","))
    }
}

/// A node with fewer bytes of the pod's images than this scores 0.
const MIN_IMAGE_BYTES: f64 = 23.0 * 1048576.0;
/// A node with this many bytes of them for each container scores 1.
const MAX_IMAGE_BYTES: f64 = 1000.0 * 1048576.0;
/// When spreading, an executor that is already running only breaks a tie.
const TIE_BREAKER: f64 = 1e-6;

/// An agent's utilization once it has the pod. Each fraction runs from 0 to 1.
#[derive(Clone, Copy, Debug, Default)]
pub struct Utilization {
    /// The fractions of the agent that are in use, by any framework.
    pub cpus: f64,
    pub memory: f64,
    /// The fraction of the pod's request that reservations cover.
    pub reserved: f64,
    pub has_executor: bool,
}

/// The index of the first node with the highest weighted sum of scores.
pub(crate) fn best<Id: Ord + Clone>(
    cache: &mut ClusterCache<Id>,
    scoring: Scoring,
    pod: &PodInfo,
    feasible: &[(&Node, Utilization)],
) -> usize {
    if feasible.len() == 1 {
        return 0;
    }
    let preferred = pod.affinity_terms.iter().filter(|term| matches!(term.kind, AffinityKind::Preferred(_)));
    let spreads = pod.spreads.iter().filter(|spread| !spread.is_required).map(|spread| &spread.query);
    cache.prepare(preferred.map(|term| &term.query).chain(spreads), false);

    let nodes: Vec<_> = feasible.iter().map(|(node, _)| *node).collect();
    let by_node = |score: &dyn Fn(&Node) -> f64| nodes.iter().map(|node| score(node)).collect::<Vec<_>>();
    let by_usage = |score: &dyn Fn(&Utilization) -> f64| Vec::from_iter(feasible.iter().map(|(_, it)| score(it)));
    let packs = scoring.strategy == Strategy::Pack;
    let mut totals = vec![0.0; feasible.len()];
    for (score, weight) in scoring.weights.nonzero() {
        let scores = match score {
            Score::Taints => {
                let is_soft = |taint: &&Taint| taint.effect == TaintEffect::PreferNoSchedule;
                let counts = by_node(&|node| pod.tolerations.untolerated(node).filter(is_soft).count() as f64);
                normalize(counts).into_iter().map(|fraction| 1.0 - fraction).collect()
            }
            Score::NodeAffinity => normalize(by_node(&|node| {
                let matching = pod.preferred_nodes.iter().filter(|(_, term)| node.matches_term(term));
                matching.map(|(weight, _)| f64::from(*weight)).sum()
            })),
            Score::PodAffinity => pod_affinity(cache, pod, &nodes),
            Score::TopologySpread => topology_spread(cache, pod, &nodes),
            Score::Resources if packs => by_usage(&|utilization| (utilization.cpus + utilization.memory) / 2.0),
            Score::Resources => by_usage(&|utilization| 1.0 - (utilization.cpus + utilization.memory) / 2.0),
            Score::Balance => by_usage(&|utilization| 1.0 - (utilization.cpus - utilization.memory).abs() / 2.0),
            Score::Images => by_node(&|node| image_locality(cache, pod, node)),
            Score::Reservations => by_usage(&|utilization| utilization.reserved),
            Score::Executor => by_usage(&|it| f64::from(it.has_executor) * if packs { 1.0 } else { TIE_BREAKER }),
        };
        totals.iter_mut().zip(scores).for_each(|(total, score)| *total += weight * score);
    }
    // `min_by` with the order reversed, since `max_by` would give the last of equals.
    totals.iter().enumerate().min_by(|(_, a), (_, b)| b.total_cmp(a)).map_or(0, |(index, _)| index)
}

fn min_and_max(values: impl Iterator<Item = f64>) -> (f64, f64) {
    values.fold((f64::INFINITY, f64::NEG_INFINITY), |(min, max), value| (min.min(value), max.max(value)))
}

/// Scales the values so that the highest is 1.
fn normalize(values: Vec<f64>) -> Vec<f64> {
    let (_, max) = min_and_max(values.iter().copied());
    values.into_iter().map(|value| if max > 0.0 { value / max } else { 0.0 }).collect()
}

/// Counts the pod's own preferred terms, and the terms of existing pods that select it.
fn pod_affinity<Id: Ord + Clone>(cache: &ClusterCache<Id>, pod: &PodInfo, nodes: &[&Node]) -> Vec<f64> {
    let own = pod.affinity_terms.iter().filter_map(|term| match term.kind {
        AffinityKind::Preferred(weight) => Some((cache.matching_pods(&term.query), weight)),
        _ => None,
    });
    let existing = cache.terms_selecting(pod).filter_map(|(counts, kind)| match kind {
        AffinityKind::Preferred(weight) => Some((counts, weight)),
        AffinityKind::Required => Some((counts, 1)),
        AffinityKind::RequiredAnti => None,
    });
    let terms: Vec<(DomainCounts, i32)> = own.chain(existing).collect();
    let weighted_sum = |node: &&Node| {
        terms.iter().map(|(counts, weight)| f64::from(counts.at(node).unwrap_or(0)) * f64::from(*weight)).sum()
    };
    let sums: Vec<f64> = nodes.iter().map(weighted_sum).collect();
    let (min, _) = min_and_max(sums.iter().copied());
    normalize(sums.into_iter().map(|sum| sum - min).collect())
}

fn topology_spread<Id: Ord + Clone>(cache: &ClusterCache<Id>, pod: &PodInfo, nodes: &[&Node]) -> Vec<f64> {
    let spreads = || pod.spreads.iter().filter(|spread| !spread.is_required);
    let has_keys = |node: &Node| {
        let mut keys = spreads().flat_map(|spread| &spread.query.eligible_nodes).flat_map(|set| &set.topology_keys);
        keys.all(|key| node.labels.contains_key(key))
    };
    // A node that lacks a topology label has no penalty to compare, and scores 0.
    let mut penalties: Vec<_> = nodes.iter().map(|node| has_keys(node).then_some(0.0)).collect();
    for spread in spreads() {
        let counts = cache.matching_pods(&spread.query);
        let domains: BTreeSet<_> =
            nodes.iter().filter(|node| has_keys(node)).map(|node| node.labels.get(counts.topology_key)).collect();
        // One more pod in a domain matters more where there are many domains to choose from.
        let weight = (domains.len() as f64 + 2.0).ln();
        for (penalty, node) in penalties.iter_mut().zip(nodes) {
            if let (Some(penalty), Some(count)) = (penalty, counts.at(node)) {
                *penalty += f64::from(count) * weight + f64::from(spread.max_skew) - 1.0;
            }
        }
    }
    let (min, max) = min_and_max(penalties.iter().flatten().copied());
    let score = |penalty: f64| if max > 0.0 { (max + min - penalty) / max } else { 1.0 };
    penalties.into_iter().map(|penalty| penalty.map_or(0.0, score)).collect()
}

/// An image that few nodes have counts for less, so that its pods do not all go to those nodes.
fn image_locality<Id>(cache: &ClusterCache<Id>, pod: &PodInfo, node: &Node) -> f64 {
    let share = |image: &str| f64::from(cache.images.get(image)) / cache.nodes.len() as f64;
    let bytes: f64 = pod.images.iter().filter_map(|image| Some(*node.images.get(image)? as f64 * share(image))).sum();
    let max = MAX_IMAGE_BYTES * pod.images.len().max(1) as f64;
    (bytes.clamp(MIN_IMAGE_BYTES, max) - MIN_IMAGE_BYTES) / (max - MIN_IMAGE_BYTES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn named_weights_replace_their_defaults() {
        let weights: Weights = "images=0, taints=9".parse().unwrap();
        assert!(weights.to_string().starts_with("taints=9,node-affinity=2,"));
        assert!(weights.nonzero().all(|(score, _)| score != Score::Images));
    }

    #[test]
    fn an_unknown_score_is_refused_with_the_list_of_scores() {
        assert!("image=1".parse::<Weights>().unwrap_err().to_string().contains("images=1"));
    }
}
