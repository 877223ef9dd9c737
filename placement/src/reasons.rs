//! Why a pod is pending: each agent's reason, and a summary that counts the agents by cause.

use std::collections::BTreeMap;

use mesolet_pod::Bytes;
use mesolet_pod::admission::is_huge_pages;
use serde::Serialize;

use crate::resources::{DISK, MEM, ResourceAmount};

/// Why one agent does not take one pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum UnschedulableReason {
    /// The pod's `nodeName` is this other name.
    NodeName(String),
    /// The node lacks this `key=value` of the pod's `nodeSelector`.
    NodeSelector(String),
    NodeAffinity,
    Cordoned,
    Taint(String),
    /// The API server has no Node for the agent yet.
    NoNodeObject,
    /// The node is new, and the pods of DaemonSets go first.
    ReservedForDaemonSets,
    /// The node is at its limit of this many pods.
    TooManyPods(u64),
    /// The Node's allocatable huge pages, in bytes, or extended resource would be too little even with no pods.
    NodeTooSmall {
        resource: String,
        need: u64,
        has: u64,
    },
    /// The Node's pods leave too little of its allocatable huge pages, in bytes, or of an extended resource.
    NotAllocatable {
        resource: String,
        need: u64,
        free: u64,
    },
    /// The node lacks this topology key of a spread constraint or an affinity term.
    NoTopologyLabel(String),
    /// The pod would exceed the `maxSkew` of its spread over this topology key.
    MaxSkew(String),
    PodAffinity,
    PodAntiAffinity,
    /// The anti-affinity of a pod that is already there forbids this one.
    ExistingPodAntiAffinity,
    Claim {
        name: String,
        problem: ClaimProblem,
    },
    /// The volume of this claim cannot be reached from the node.
    VolumeNodeConflict(String),
    /// No volume for this claim is free, or can be provisioned, on the node.
    NoVolume(String),
    /// The claim's Mesos volume is reserved for a role that the framework does not have.
    VolumeOfOtherRole {
        claim: String,
        role: String,
    },
    /// The agent can run no pod at all, for this cause.
    NodeNotReady(String),
    /// A reason of the caller's own. The text completes "every agent is".
    Other(&'static str),
    /// The pod would not fit even if the agent were idle.
    TooSmall {
        resource: String,
        need: ResourceAmount,
        /// The executor's share, if the pod would fit without it.
        executor: Option<ResourceAmount>,
        has: ResourceAmount,
        /// The agent has more, under roles that the pod may not use.
        limited_by_role: bool,
    },
    /// Neither `--unmanaged-ports` nor the agent's usable `ports` include this host port. `declared` lists the latter.
    PortUndeclared {
        port: u16,
        declared: String,
    },
    /// The host port belongs to one of the cluster's own programs.
    PortReserved {
        port: u16,
        owner: &'static str,
    },
    PortTaken(u16),
    /// This LoadBalancer Service is served on the host port.
    PortServed {
        port: u16,
        service: String,
    },
    /// The node has rejected a pod because a program on the host listened on this port, and is not tried for a while.
    PortUsedByHost(u16),
    /// The agent's last offer had too little.
    Insufficient {
        resource: String,
        need: ResourceAmount,
        offered: ResourceAmount,
    },
    /// The agent passes every filter, but Mesos has not offered it.
    NotOffered,
    /// `GET_AGENTS` has not listed the agent. Without its total resources, an undeclared port looks like a taken one.
    AgentUnlisted,
    /// `GET_EXECUTORS` has not listed the agent's executor, and no task can join one without its exact `ExecutorInfo`.
    ExecutorUnlisted,
    /// The offer was made before the executor's launch, or after its end.
    ExecutorStartingOrEnding,
}

/// Why a pod cannot use a PersistentVolumeClaim. The text follows the claim's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ClaimProblem {
    #[error("does not exist")]
    NotFound,
    #[error("is being deleted")]
    Terminating,
    #[error("has lost its volume")]
    Lost,
    #[error("belongs to another pod")]
    NotOwned,
    #[error("is ReadWriteOncePod, and another pod uses it")]
    InUse,
    #[error("is not bound to a volume")]
    Unbound,
    #[error("waits for its volume to be provisioned")]
    Provisioning,
    #[error("is being bound")]
    BeingBound,
    #[error("has a Mesos volume that is in use, not offered, or destroyed")]
    VolumeNotOffered,
}

/// Whether waiting can help a pending pod. The variants run from the worst case to the best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Outlook {
    /// The pod's spec does not match any present agent's name, labels or size. `mesolet run` gives up at once, and the
    /// scheduler tries no preemption.
    Never,
    /// On every agent that could run the pod, one of its host ports is in use.
    PortTaken,
    /// The obstacle is a state that is expected to pass, such as a cordon, a taint or resources in use.
    Waiting,
}

/// Why a pod is pending.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Explanation {
    pub message: String,
    pub outlook: Outlook,
    /// How many agents gave each cause.
    pub causes: BTreeMap<String, usize>,
    /// The same counts, each with the reason of the agent that came closest to fitting.
    #[serde(skip)]
    pub reasons: Vec<(usize, UnschedulableReason)>,
    #[serde(skip)]
    pub blocker: Option<Blocker>,
}

/// A cause that does not come from any one agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blocker {
    NoAgents,
    /// The pod's gang is incomplete, or does not fit as a whole.
    Gang,
}

impl Explanation {
    /// For a pod that is invalid, whatever the agent.
    pub fn refused(message: String) -> Self {
        Self { message, outlook: Outlook::Never, causes: BTreeMap::new(), reasons: Vec::new(), blocker: None }
    }

    /// For a pod that waits for something other than an agent.
    pub fn waiting(message: String) -> Self {
        Self { message, outlook: Outlook::Waiting, causes: BTreeMap::new(), reasons: Vec::new(), blocker: None }
    }
}

/// Summarizes `reasons`, one for each known agent. `all_agents_known` says that the master has no other agents.
pub fn explain(reasons: impl Iterator<Item = UnschedulableReason>, all_agents_known: bool) -> Explanation {
    let mut by_cause: BTreeMap<String, (usize, UnschedulableReason)> = BTreeMap::new();
    for reason in reasons {
        let (count, closest) = by_cause.entry(reason.cause()).or_insert_with(|| (0, reason.clone()));
        *count += 1;
        if reason.available_amount() > closest.available_amount() {
            *closest = reason;
        }
    }
    let mut by_count: Vec<_> = by_cause.values().collect();
    by_count.sort_by_key(|(count, _)| std::cmp::Reverse(*count));
    let message = match by_count.as_slice() {
        [] if all_agents_known => "the master has no agents".to_owned(),
        [] => "no offers are coming, and the master does not list its agents".to_owned(),
        [(_, only)] => only.sentence(),
        several => {
            let parts: Vec<_> = several.iter().map(|(count, reason)| format!("{count} {}", reason.clause())).collect();
            format!("0/{} agents fit: {}", several.iter().map(|(count, _)| count).sum::<usize>(), parts.join(", "))
        }
    };
    let outlook = by_count.iter().map(|(_, reason)| reason.outlook()).max();
    let outlook = outlook.filter(|_| all_agents_known).unwrap_or(Outlook::Waiting);
    let causes = by_cause.iter().map(|(cause, (count, _))| (cause.clone(), *count)).collect();
    let blocker = by_cause.is_empty().then_some(Blocker::NoAgents);
    Explanation { message, outlook, causes, reasons: by_cause.into_values().collect(), blocker }
}

fn unit(resource: &str) -> &str {
    match resource {
        MEM => "MiB of memory",
        DISK => "MiB of disk",
        other => other,
    }
}

fn node_amount(resource: &str, amount: u64) -> String {
    if is_huge_pages(resource) { Bytes(amount).to_string() } else { amount.to_string() }
}

impl UnschedulableReason {
    /// Whether adding or removing a pod can make the agent feasible, even if that frees no resource on it.
    pub fn depends_on_other_pods(&self) -> bool {
        matches!(self, Self::TooManyPods(_) | Self::NotAllocatable { .. } | Self::MaxSkew(_))
            || matches!(self, Self::PodAffinity | Self::PodAntiAffinity | Self::ExistingPodAntiAffinity)
    }

    /// The key under which agents are counted in [`Explanation::causes`].
    fn cause(&self) -> String {
        match self {
            Self::NodeName(_) => "nodeName".to_owned(),
            Self::NodeSelector(label) => format!("label {label}"),
            Self::NodeAffinity => "nodeAffinity".to_owned(),
            Self::Cordoned => "cordoned".to_owned(),
            Self::Taint(taint) => format!("taint {taint}"),
            Self::NoNodeObject => "no Node".to_owned(),
            Self::ReservedForDaemonSets => "new".to_owned(),
            Self::TooManyPods(_) => "pod limit".to_owned(),
            Self::NoTopologyLabel(key) => format!("label {key}"),
            Self::MaxSkew(key) => format!("spread over {key}"),
            Self::PodAffinity => "podAffinity".to_owned(),
            Self::PodAntiAffinity => "podAntiAffinity".to_owned(),
            Self::ExistingPodAntiAffinity => "podAntiAffinity of others".to_owned(),
            Self::Claim { name, .. } => format!("claim {name}"),
            Self::VolumeNodeConflict(claim) => format!("volume of {claim} elsewhere"),
            Self::NoVolume(claim) => format!("no volume for {claim}"),
            Self::VolumeOfOtherRole { claim, .. } => format!("volume of {claim} under another role"),
            Self::NodeNotReady(_) => "not ready".to_owned(),
            Self::Other(clause) => (*clause).to_owned(),
            Self::TooSmall { resource, .. } | Self::NodeTooSmall { resource, .. } => format!("too few {resource}"),
            Self::PortUndeclared { port, .. } => format!("port {port} undeclared"),
            Self::PortReserved { port, .. } => format!("port {port} reserved"),
            Self::PortTaken(port) => format!("port {port} taken"),
            Self::PortServed { port, service } => format!("port {port} held by {service}"),
            Self::PortUsedByHost(port) => format!("port {port} used by the host"),
            Self::Insufficient { resource, .. } | Self::NotAllocatable { resource, .. } => {
                format!("short of {resource}")
            }
            Self::NotOffered => "not offered".to_owned(),
            Self::AgentUnlisted => "not listed".to_owned(),
            Self::ExecutorUnlisted => "executor not listed".to_owned(),
            Self::ExecutorStartingOrEnding => "executor starting or ending".to_owned(),
        }
    }

    fn available_amount(&self) -> Option<ResourceAmount> {
        match self {
            Self::TooSmall { has, .. } => Some(*has),
            Self::Insufficient { offered, .. } => Some(*offered),
            Self::NodeTooSmall { has, .. } => Some(ResourceAmount::from_whole(*has)),
            Self::NotAllocatable { free, .. } => Some(ResourceAmount::from_whole(*free)),
            _ => None,
        }
    }

    fn outlook(&self) -> Outlook {
        match self {
            Self::NodeName(_) | Self::NodeSelector(_) | Self::NodeAffinity | Self::NoTopologyLabel(_) => Outlook::Never,
            Self::TooSmall { .. } | Self::PortUndeclared { .. } | Self::PortReserved { .. } => Outlook::Never,
            Self::NodeTooSmall { .. } => Outlook::Never,
            Self::PortTaken(_) | Self::PortUsedByHost(_) | Self::PortServed { .. } => Outlook::PortTaken,
            _ => Outlook::Waiting,
        }
    }

    /// The whole message, when every agent has this reason.
    pub fn sentence(&self) -> String {
        match self {
            Self::NodeName(name) => format!("needs the node {name:?} (nodeName); no agent has that name"),
            Self::NodeSelector(label) => format!("needs the label {label} (nodeSelector); no agent has it"),
            Self::NodeAffinity => "no agent matches its required node affinity".to_owned(),
            Self::TooSmall { resource, need, executor, has, limited_by_role } => {
                let executor = executor.map(|share| format!(" and {share} for the executor")).unwrap_or_default();
                let limited_by_role = if *limited_by_role { " under the roles that the pod may use" } else { "" };
                format!("needs {need} {}{executor}; the largest agent has {has}{limited_by_role}", unit(resource))
            }
            Self::PortUndeclared { port, declared } => {
                let declared = if declared.is_empty() { "none" } else { declared };
                format!("needs host port {port}; agents offer {declared}, and --unmanaged-ports does not allow it")
            }
            Self::PortReserved { port, owner } => format!("needs host port {port}, which is reserved for {owner}"),
            Self::NotAllocatable { resource, need, free } => {
                let [need, free] = [need, free].map(|amount| node_amount(resource, *amount));
                format!("needs {need} of {resource}; the most that a Node has left is {free}")
            }
            Self::NodeTooSmall { resource, need, has } => {
                let [need, has] = [need, has].map(|amount| node_amount(resource, *amount));
                format!("needs {need} of {resource}; the largest Node has {has}")
            }
            Self::PortUsedByHost(port) => format!(
                "needs host port {port}, on which a program on the host was listening; each agent is tried again later"
            ),
            Self::Claim { name, problem } => format!("its claim {name} {problem}"),
            Self::PortServed { port, service } => format!("needs host port {port}, which the Service {service} holds"),
            Self::PortTaken(port) => format!("needs host port {port}, which is taken on every agent"),
            Self::Insufficient { resource, need, offered } => {
                format!("needs {need} {}; the most on offer is {offered}", unit(resource))
            }
            Self::NotOffered => "no offers are coming: the agents are busy, or offered to other frameworks".to_owned(),
            _ => format!("every agent is {}", self.clause()),
        }
    }

    /// The words after a number of agents, as in "3 cordoned".
    fn clause(&self) -> String {
        match self {
            Self::NodeName(name) => format!("not named {name:?}"),
            Self::NodeSelector(label) => format!("without the label {label}"),
            Self::NodeAffinity => "outside its node affinity".to_owned(),
            Self::Cordoned => "cordoned".to_owned(),
            Self::Taint(taint) => format!("tainted {taint}, which it does not tolerate"),
            Self::NoNodeObject => "without a Node so far".to_owned(),
            Self::ReservedForDaemonSets => "new, and taking the pods of DaemonSets first".to_owned(),
            Self::TooManyPods(most) => format!("at the limit of {most} pods"),
            Self::NoTopologyLabel(key) => format!("without the topology label {key}"),
            Self::MaxSkew(key) => format!("past the skew that its spread over {key} allows"),
            Self::PodAffinity => "away from the pods that its affinity requires".to_owned(),
            Self::PodAntiAffinity => "near a pod that its anti-affinity forbids".to_owned(),
            Self::ExistingPodAntiAffinity => "near a pod whose anti-affinity forbids it".to_owned(),
            Self::Claim { name, problem } => format!("of no use while the claim {name} {problem}"),
            Self::VolumeNodeConflict(claim) => format!("out of reach of the volume of the claim {claim}"),
            Self::NoVolume(claim) => format!("without a volume for the claim {claim}"),
            Self::VolumeOfOtherRole { claim, role } => {
                format!("holding the volume of the claim {claim} for the role {role}, which is not the scheduler's")
            }
            Self::NodeNotReady(cause) => format!("not ready ({cause})"),
            Self::Other(clause) => (*clause).to_owned(),
            Self::TooSmall { resource, need, executor, has, .. } => {
                let need = *need + executor.unwrap_or_default();
                format!("too small (needs {need} {}; the largest has {has})", unit(resource))
            }
            Self::PortUndeclared { port, declared } if declared.is_empty() => format!("not offering port {port}"),
            Self::PortUndeclared { port, declared } => format!("not offering port {port} (they offer {declared})"),
            Self::PortReserved { port, owner } => format!("keeping port {port} for {owner}"),
            Self::NotAllocatable { resource, need, free } => {
                let [need, free] = [need, free].map(|amount| node_amount(resource, *amount));
                format!("short of {resource} (needs {need}; the most left is {free})")
            }
            Self::NodeTooSmall { resource, need, has } => {
                let [need, has] = [need, has].map(|amount| node_amount(resource, *amount));
                format!("too small (needs {need} of {resource}; the largest has {has})")
            }
            Self::PortServed { port, service } => format!("serving the Service {service} on port {port}"),
            Self::PortTaken(port) => format!("with port {port} taken"),
            Self::PortUsedByHost(port) => {
                format!("to be tried again later (a program on the host was listening on port {port})")
            }
            Self::Insufficient { resource, need, offered } => {
                format!("short of {resource} (needs {need}; the most on offer is {offered})")
            }
            Self::NotOffered => "not on offer".to_owned(),
            Self::AgentUnlisted => "not listed by the master, so its ports are unknown".to_owned(),
            Self::ExecutorUnlisted => {
                "running an executor that the master does not list (see its view_executors ACL)".to_owned()
            }
            Self::ExecutorStartingOrEnding => "waiting for its executor to start or end".to_owned(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::resources::CPUS;

    fn small(has: u64) -> UnschedulableReason {
        let (need, has) = (ResourceAmount::from_whole(64), ResourceAmount::from_whole(has));
        UnschedulableReason::TooSmall { resource: CPUS.to_owned(), need, executor: None, has, limited_by_role: false }
    }

    #[test]
    fn one_cause_gives_a_sentence_about_the_closest_agent() {
        let explanation = explain([small(1), small(2), small(1)].into_iter(), true);
        assert_eq!(explanation.message, "needs 64 cpus; the largest agent has 2");
        assert_eq!(explanation.outlook, Outlook::Never);
    }

    #[test]
    fn several_causes_are_counted_and_the_best_outlook_wins() {
        let explanation = explain([UnschedulableReason::NotOffered, small(1), small(2)].into_iter(), true);
        assert_eq!(
            explanation.message,
            "0/3 agents fit: 2 too small (needs 64 cpus; the largest has 2), 1 not on offer"
        );
        assert_eq!(explanation.causes, BTreeMap::from([("too few cpus".into(), 2), ("not offered".into(), 1)]));
        assert_eq!(explanation.outlook, Outlook::Waiting);
    }

    #[test]
    fn the_outlook_is_waiting_until_every_agent_is_known() {
        assert_eq!(explain([small(1)].into_iter(), false).outlook, Outlook::Waiting);
        assert_eq!(explain([].into_iter(), true).outlook, Outlook::Waiting);
    }
}
