//! The operator's settings for scoring: the strategy, and the weight of each score.

use std::fmt;
use std::str::FromStr;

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
pub(crate) enum Score {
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
    pub(crate) fn nonzero(self) -> impl Iterator<Item = (Score, f64)> {
        SCORES
            .into_iter()
            .zip(self.0)
            .filter(|(_, weight)| *weight > 0)
            .map(|((score, ..), weight)| (score, weight.into()))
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
        let parts: Vec<_> =
            SCORES.iter().zip(self.0).map(|((_, name, _), weight)| format!("{name}={weight}")).collect();
        f.write_str(&parts.join(","))
    }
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
