//! How good each of the agents that fit is. Every score runs from 0 to 1, by kube-scheduler's formula where it has one.

use std::collections::BTreeSet;

use super::Node;
use super::census::{Census, Counts};
use super::fit::Usage;
use super::profile::{Feeling, Profile};
use super::weights::{Placement, Score, Strategy};

/// Below the first, images count for nothing; at the second, a container's count in full.
const IMAGE_BYTES: (f64, f64) = (23.0 * 1048576.0, 1000.0 * 1048576.0);

/// When spreading, an executor that is already there only settles a tie.
const TIE_BREAKER: f64 = 1e-6;

pub(super) fn prepare(census: &mut Census, pod: &Profile) {
    let preferred =
        pod.feelings.iter().filter(|(_, feeling)| matches!(feeling, Feeling::Prefers(_))).map(|(query, _)| query);
    let spreads = pod.spreads.iter().filter(|spread| !spread.is_required).map(|spread| &spread.query);
    census.prepare(preferred.chain(spreads), false);
}

/// After [`prepare`]. The weighted sum for each node, with the usage that it would have.
pub(super) fn totals(census: &Census, placement: Placement, pod: &Profile, fits: &[(&Node, Usage)]) -> Vec<f64> {
    let nodes: Vec<_> = fits.iter().map(|(node, _)| *node).collect();
    let by_node = |score: &dyn Fn(&Node) -> f64| nodes.iter().map(|node| score(node)).collect::<Vec<_>>();
    let by_usage = |score: &dyn Fn(&Usage) -> f64| fits.iter().map(|(_, usage)| score(usage)).collect::<Vec<_>>();
    let packs = placement.strategy == Strategy::Pack;
    let mut totals = vec![0.0; fits.len()];
    for (score, weight) in placement.weights.iter() {
        let scores = match score {
            Score::Taints => {
                let reluctance = of_highest(by_node(&|node| pod.tolerations.reluctance(node) as f64));
                reluctance.into_iter().map(|share| 1.0 - share).collect()
            }
            Score::NodeAffinity => of_highest(by_node(&|node| {
                let met = pod.preferred_nodes.iter().filter(|(_, term)| node.meets(term));
                met.map(|(weight, _)| f64::from(*weight)).sum()
            })),
            Score::PodAffinity => pod_affinity(census, pod, &nodes),
            Score::TopologySpread => spread(census, pod, &nodes),
            Score::Resources if packs => by_usage(&|usage| (usage.cpus + usage.memory) / 2.0),
            Score::Resources => by_usage(&|usage| 1.0 - (usage.cpus + usage.memory) / 2.0),
            Score::Balance => by_usage(&|usage| 1.0 - (usage.cpus - usage.memory).abs() / 2.0),
            Score::Images => by_node(&|node| images(census, pod, node)),
            Score::Reservations => by_usage(&|usage| usage.reserved),
            Score::Executor => by_usage(&|usage| f64::from(usage.has_executor) * if packs { 1.0 } else { TIE_BREAKER }),
        };
        totals.iter_mut().zip(scores).for_each(|(total, score)| *total += weight * score);
    }
    totals
}

fn bounds(values: impl Iterator<Item = f64>) -> (f64, f64) {
    values.fold((f64::INFINITY, f64::NEG_INFINITY), |(least, most), value| (least.min(value), most.max(value)))
}

fn of_highest(values: Vec<f64>) -> Vec<f64> {
    let (_, most) = bounds(values.iter().copied());
    values.into_iter().map(|value| if most > 0.0 { value / most } else { 0.0 }).collect()
}

/// The pod's own preferences, and what the residents' terms say about it.
fn pod_affinity(census: &Census, pod: &Profile, nodes: &[&Node]) -> Vec<f64> {
    let own = pod.feelings.iter().filter_map(|(query, feeling)| match feeling {
        Feeling::Prefers(weight) => Some((census.matched(query), *weight)),
        _ => None,
    });
    let theirs = census.feelings_about(pod).filter_map(|(counts, feeling)| match feeling {
        Feeling::Prefers(weight) => Some((counts, weight)),
        Feeling::Requires => Some((counts, 1)),
        Feeling::Forbids => None,
    });
    let pulls: Vec<(Counts, i32)> = own.chain(theirs).collect();
    let pull = |node: &&Node| {
        pulls.iter().map(|(counts, weight)| f64::from(counts.at(node).unwrap_or(0)) * f64::from(*weight)).sum()
    };
    let sums: Vec<f64> = nodes.iter().map(pull).collect();
    let (least, _) = bounds(sums.iter().copied());
    of_highest(sums.into_iter().map(|sum| sum - least).collect())
}

fn spread(census: &Census, pod: &Profile, nodes: &[&Node]) -> Vec<f64> {
    let spreads = || pod.spreads.iter().filter(|spread| !spread.is_required);
    let has_keys = |node: &Node| {
        spreads().flat_map(|it| &it.query.among).flat_map(|among| &among.keys).all(|key| node.labels.contains_key(key))
    };
    let mut crowding: Vec<_> = nodes.iter().map(|node| has_keys(node).then_some(0.0)).collect();
    for spread in spreads() {
        let counts = census.matched(&spread.query);
        let domains: BTreeSet<_> =
            nodes.iter().filter(|node| has_keys(node)).map(|node| node.labels.get(counts.key)).collect();
        // A pod too many matters more where there are many domains to choose from.
        let weight = (domains.len() as f64 + 2.0).ln();
        for (sum, count) in crowding.iter_mut().zip(nodes).filter_map(|(sum, node)| sum.as_mut().zip(counts.at(node))) {
            *sum += f64::from(count) * weight + f64::from(spread.max_skew) - 1.0;
        }
    }
    let (least, most) = bounds(crowding.iter().flatten().copied());
    let score = |sum: f64| if most > 0.0 { (most + least - sum) / most } else { 1.0 };
    crowding.into_iter().map(|sum| sum.map_or(0.0, score)).collect()
}

/// An image that few nodes have counts for less, or its pods would all crowd onto those.
fn images(census: &Census, pod: &Profile, node: &Node) -> f64 {
    let share = |image: &str| f64::from(census.images.get(image)) / census.hosts.len() as f64;
    let bytes: f64 = pod.images.iter().filter_map(|image| Some(*node.images.get(image)? as f64 * share(image))).sum();
    let (least, most) = (IMAGE_BYTES.0, IMAGE_BYTES.1 * pod.images.len().max(1) as f64);
    (bytes.clamp(least, most) - least) / (most - least)
}
