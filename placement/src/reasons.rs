//! Why a pod is pending: each agent's reason, counted by cause.

use std::collections::BTreeMap;

use mesolet_proto::resources::{DISK, MEM, Ranges, Scalar};
use serde::Serialize;

/// Why one agent does not take one pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Miss {
    Name(String),
    Label(String),
    Affinity,
    Cordoned,
    Taint(String),
    /// The API server has no Node for it yet.
    NoNode,
    /// The pods of DaemonSets have not had their turn.
    New,
    /// It has this many pods.
    Full(u64),
    /// It lacks the label that a spread or an affinity goes by.
    NoTopology(String),
    Skew(String),
    PodAffinity,
    PodAntiAffinity,
    /// By the anti-affinity of a pod that is there.
    Repelled,
    /// The same for every agent. `state` completes a sentence about the claim.
    Claim {
        name: String,
        state: &'static str,
    },
    VolumeElsewhere(String),
    NoVolume(String),
    /// For a reason of the core's own, which reads as a clause.
    Closed(&'static str),
    /// `executor` is set if the pod alone would fit, and `narrowed` if the agent has more, under other roles.
    TooSmall {
        resource: String,
        need: Scalar,
        executor: Option<Scalar>,
        has: Scalar,
        narrowed: bool,
    },
    PortUndeclared {
        port: u16,
        declared: Ranges,
    },
    PortTaken(u16),
    Short {
        resource: String,
        need: Scalar,
        offered: Scalar,
    },
    NotOffered,
    /// Only the agent's total tells an undeclared port from a taken one.
    Unsurveyed,
    /// A task cannot join an executor without its exact description.
    ExecutorUnlisted,
    /// The offer was made before the executor's launch or after its end.
    ExecutorInFlux,
}

/// In order of hope.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Outlook {
    /// No agent of today's cluster will ever take the pod.
    Never,
    /// Wherever it could run, one of its ports is in use.
    PortTaken,
    Waiting,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Explanation {
    pub message: String,
    pub outlook: Outlook,
    /// How many agents gave each cause.
    pub causes: BTreeMap<String, usize>,
    /// The same counts, each with the miss of the agent that came nearest.
    #[serde(skip)]
    pub misses: Vec<(usize, Miss)>,
}

impl Explanation {
    pub fn refused(message: String) -> Self {
        Self { message, outlook: Outlook::Never, causes: BTreeMap::new(), misses: Vec::new() }
    }

    pub fn passing(message: String) -> Self {
        Self { message, outlook: Outlook::Waiting, causes: BTreeMap::new(), misses: Vec::new() }
    }
}

/// `misses` has one for each known agent, and `complete` says that the master has no others.
pub fn explain(misses: impl Iterator<Item = Miss>, complete: bool) -> Explanation {
    let mut counted: BTreeMap<String, (usize, Miss)> = BTreeMap::new();
    for miss in misses {
        let (count, nearest) = counted.entry(miss.cause()).or_insert_with(|| (0, miss.clone()));
        *count += 1;
        if miss.amount() > nearest.amount() {
            *nearest = miss;
        }
    }
    let mut by_count: Vec<_> = counted.values().collect();
    by_count.sort_by_key(|(count, _)| std::cmp::Reverse(*count));
    let message = match by_count.as_slice() {
        [] if complete => "the master has no agents".to_owned(),
        [] => "no offers are coming, and the master does not list its agents".to_owned(),
        [(_, only)] => only.sentence(),
        several => {
            let parts: Vec<_> = several.iter().map(|(count, miss)| format!("{count} {}", miss.clause())).collect();
            format!("0/{} agents fit: {}", several.iter().map(|(count, _)| count).sum::<usize>(), parts.join(", "))
        }
    };
    let outlook = by_count.iter().map(|(_, miss)| miss.outlook()).max().filter(|_| complete);
    let causes = counted.iter().map(|(cause, (count, _))| (cause.clone(), *count)).collect();
    Explanation {
        message,
        outlook: outlook.unwrap_or(Outlook::Waiting),
        causes,
        misses: counted.into_values().collect(),
    }
}

fn unit(resource: &str) -> &str {
    match resource {
        MEM => "MiB of memory",
        DISK => "MiB of disk",
        other => other,
    }
}

impl Miss {
    /// Whether another pod's coming or going may end it, though no resource is freed there.
    pub fn is_about_pods(&self) -> bool {
        matches!(self, Self::Full(_) | Self::Skew(_) | Self::PodAffinity | Self::PodAntiAffinity | Self::Repelled)
    }

    fn cause(&self) -> String {
        match self {
            Self::Name(_) => "nodeName".to_owned(),
            Self::Label(label) => format!("label {label}"),
            Self::Affinity => "nodeAffinity".to_owned(),
            Self::Cordoned => "cordoned".to_owned(),
            Self::Taint(taint) => format!("taint {taint}"),
            Self::NoNode => "no Node".to_owned(),
            Self::New => "new".to_owned(),
            Self::Full(_) => "pod limit".to_owned(),
            Self::NoTopology(key) => format!("label {key}"),
            Self::Skew(key) => format!("spread over {key}"),
            Self::PodAffinity => "podAffinity".to_owned(),
            Self::PodAntiAffinity => "podAntiAffinity".to_owned(),
            Self::Repelled => "podAntiAffinity of others".to_owned(),
            Self::Claim { name, .. } => format!("claim {name}"),
            Self::VolumeElsewhere(claim) => format!("volume of {claim} elsewhere"),
            Self::NoVolume(claim) => format!("no volume for {claim}"),
            Self::Closed(clause) => (*clause).to_owned(),
            Self::TooSmall { resource, .. } => format!("too few {resource}"),
            Self::PortUndeclared { port, .. } => format!("port {port} undeclared"),
            Self::PortTaken(port) => format!("port {port} taken"),
            Self::Short { resource, .. } => format!("short of {resource}"),
            Self::NotOffered => "not offered".to_owned(),
            Self::Unsurveyed => "not listed".to_owned(),
            Self::ExecutorUnlisted => "executor not listed".to_owned(),
            Self::ExecutorInFlux => "executor starting or ending".to_owned(),
        }
    }

    fn amount(&self) -> Option<Scalar> {
        match self {
            Self::TooSmall { has, .. } => Some(*has),
            Self::Short { offered, .. } => Some(*offered),
            _ => None,
        }
    }

    fn outlook(&self) -> Outlook {
        match self {
            Self::Name(_)
            | Self::Label(_)
            | Self::Affinity
            | Self::NoTopology(_)
            | Self::TooSmall { .. }
            | Self::PortUndeclared { .. } => Outlook::Never,
            Self::PortTaken(_) => Outlook::PortTaken,
            _ => Outlook::Waiting,
        }
    }

    /// When it holds for every agent.
    fn sentence(&self) -> String {
        match self {
            Self::Name(name) => format!("needs the node {name:?} (nodeName); no agent has that name"),
            Self::Label(label) => format!("needs the label {label} (nodeSelector); no agent has it"),
            Self::Affinity => "no agent matches its required node affinity".to_owned(),
            Self::TooSmall { resource, need, executor, has, narrowed } => {
                let executor = executor.map(|share| format!(" and {share} for the executor")).unwrap_or_default();
                let narrowed = if *narrowed { " under the roles that the pod may use" } else { "" };
                format!("needs {need} {}{executor}; the largest agent has {has}{narrowed}", unit(resource))
            }
            Self::PortUndeclared { port, declared } => {
                let declared = if declared.is_empty() { "none".to_owned() } else { declared.to_string() };
                format!("needs host port {port}; agents offer {declared}, and --unmanaged-ports does not allow it")
            }
            Self::Claim { name, state } => format!("its claim {name} {state}"),
            Self::PortTaken(port) => format!("needs host port {port}, which is taken on every agent"),
            Self::Short { resource, need, offered } => {
                format!("needs {need} {}; the most on offer is {offered}", unit(resource))
            }
            Self::NotOffered => "no offers are coming: the agents are busy, or offered to other frameworks".to_owned(),
            _ => format!("every agent is {}", self.clause()),
        }
    }

    /// After a count of agents.
    fn clause(&self) -> String {
        match self {
            Self::Name(name) => format!("not named {name:?}"),
            Self::Label(label) => format!("without the label {label}"),
            Self::Affinity => "outside its node affinity".to_owned(),
            Self::Cordoned => "cordoned".to_owned(),
            Self::Taint(taint) => format!("tainted {taint}, which it does not tolerate"),
            Self::NoNode => "without a Node so far".to_owned(),
            Self::New => "new, and taking the pods of DaemonSets first".to_owned(),
            Self::Full(most) => format!("at the limit of {most} pods"),
            Self::NoTopology(key) => format!("without the topology label {key}"),
            Self::Skew(key) => format!("past the skew that its spread over {key} allows"),
            Self::PodAffinity => "away from the pods that its affinity requires".to_owned(),
            Self::PodAntiAffinity => "near a pod that its anti-affinity forbids".to_owned(),
            Self::Repelled => "near a pod whose anti-affinity forbids it".to_owned(),
            Self::Claim { name, state } => format!("of no use while the claim {name} {state}"),
            Self::VolumeElsewhere(claim) => format!("out of reach of the volume of the claim {claim}"),
            Self::NoVolume(claim) => format!("without a volume for the claim {claim}"),
            Self::Closed(clause) => (*clause).to_owned(),
            Self::TooSmall { resource, need, executor, has, .. } => {
                let need = *need + executor.unwrap_or_default();
                format!("too small (needs {need} {}; the largest has {has})", unit(resource))
            }
            Self::PortUndeclared { port, declared } if declared.is_empty() => format!("not offering port {port}"),
            Self::PortUndeclared { port, declared } => format!("not offering port {port} (they offer {declared})"),
            Self::PortTaken(port) => format!("with port {port} taken"),
            Self::Short { resource, need, offered } => {
                format!("short of {resource} (needs {need}; the most on offer is {offered})")
            }
            Self::NotOffered => "not on offer".to_owned(),
            Self::Unsurveyed => "not listed by the master, so its ports are unknown".to_owned(),
            Self::ExecutorUnlisted => "running an executor that the master does not list".to_owned(),
            Self::ExecutorInFlux => "waiting for its executor to start or end".to_owned(),
        }
    }
}

#[cfg(test)]
mod tests {
    use mesolet_proto::resources::CPUS;

    use super::*;

    fn small(has: u64) -> Miss {
        let (need, has) = (Scalar::from_whole(64), Scalar::from_whole(has));
        Miss::TooSmall { resource: CPUS.to_owned(), need, executor: None, has, narrowed: false }
    }

    #[test]
    fn one_cause_is_a_sentence_about_the_nearest_agent() {
        let explanation = explain([small(1), small(2), small(1)].into_iter(), true);
        assert_eq!(explanation.message, "needs 64 cpus; the largest agent has 2");
        assert_eq!(explanation.outlook, Outlook::Never);
    }

    #[test]
    fn several_causes_are_counted_and_one_hopeful_agent_is_enough_to_wait() {
        let explanation = explain([Miss::NotOffered, small(1), small(2)].into_iter(), true);
        assert_eq!(
            explanation.message,
            "0/3 agents fit: 2 too small (needs 64 cpus; the largest has 2), 1 not on offer"
        );
        assert_eq!(explanation.causes, BTreeMap::from([("too few cpus".into(), 2), ("not offered".into(), 1)]));
        assert_eq!(explanation.outlook, Outlook::Waiting);
    }

    #[test]
    fn nothing_is_hopeless_until_every_agent_is_known() {
        assert_eq!(explain([small(1)].into_iter(), false).outlook, Outlook::Waiting);
        assert_eq!(explain([].into_iter(), true).outlook, Outlook::Waiting);
    }
}
