//! A pod with no task: the scheduler's reasons, each with its way out.

use std::cmp::Reverse;

use mesolet_proto::resources::{CPUS, DISK, MEM, Scalar};

use crate::operator::{Diagnosis, State};
use crate::place::{ATTRIBUTE_PREFIX, Explanation, Miss, Outlook};

/// Of a pod that many kinds of agent turn down.
const MISSES_ADVISED: usize = 3;

/// What the master says of its agents, which tells a full cluster from a role that is passed over.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Market<'a> {
    pub(crate) role: &'a str,
    pub(crate) subscribed: bool,
    /// Whether some agent has the pod's cpus and memory unallocated, if the master says.
    pub(crate) has_room: Option<bool>,
    /// Something is on offer to other frameworks.
    pub(crate) offered_to_others: bool,
}

pub(crate) fn diagnose(explanation: Option<&Explanation>, market: Market) -> Diagnosis {
    let pending = |cause, message: &str| Diagnosis::new(State::Pending, cause, message);
    let refused = explanation.filter(|it| it.misses.is_empty() && it.outlook == Outlook::Never);
    if let Some(refused) = refused {
        return pending("refused", &refused.message).fix("No agent can ever take it as it is: change what is named.");
    } else if !market.subscribed {
        return pending("no-master", "the scheduler is not subscribed to a Mesos master")
            .fix("Check that the master runs and that --master names it. The scheduler's log says what it answers.");
    }
    let Some(explanation) = explanation else { return pending("waiting", "it waits for its first offers") };
    // The agents that come nearest to taking it decide: those that its selectors rule out are no news.
    let mut misses = Vec::from_iter(&explanation.misses);
    misses.sort_by_key(|(count, miss)| Reverse((nearness(miss), *count)));
    let mut advice = misses.iter().take(MISSES_ADVISED).map(|(_, miss)| advise(miss, market));
    let Some((cause, fixes)) = advice.next() else { return unplaced(&explanation.message) };
    let message = match (cause, &*misses) {
        ("no-offers", [(_, Miss::NotOffered)]) if market.has_room == Some(true) => {
            format!("agents have room, but Mesos offers none of it to the role {}", market.role)
        }
        ("cluster-full", [(_, Miss::NotOffered)]) => "no agent has enough that is not allocated".to_owned(),
        _ => explanation.message.clone(),
    };
    let fixes = fixes.into_iter().chain(advice.flat_map(|(_, fixes)| fixes.into_iter().take(1)));
    fixes.fold(pending(cause, &message), Diagnosis::fix)
}

/// No agent has given a reason.
fn unplaced(message: &str) -> Diagnosis {
    let pending = |cause| Diagnosis::new(State::Pending, cause, message);
    if message.starts_with("its group") {
        pending("gang").fix("Create the group's other pods or make room for all of them, or lower its minimum size.")
    } else if message.contains("agents") {
        pending("no-agents")
            .fix("Start a Mesos agent, or see in its log why it does not register.")
            .fix("If there are agents, let the scheduler's principal view them in the master's ACLs.")
    } else {
        pending("waiting")
    }
}

/// Placement checks the pod's own rules first, then an agent's size, then what may pass.
fn nearness(miss: &Miss) -> u8 {
    match miss {
        Miss::Name(_) | Miss::Label(_) | Miss::Affinity | Miss::NoTopology(_) | Miss::VolumeElsewhere(_) => 0,
        Miss::Cordoned | Miss::Taint(_) | Miss::NoNode => 1,
        Miss::TooSmall { .. } | Miss::PortUndeclared { .. } => 2,
        _ => 3,
    }
}

fn request(resource: &str) -> String {
    let name = match resource {
        CPUS => "cpu",
        MEM => "memory",
        DISK => "ephemeral-storage",
        other => other,
    };
    format!("resources.requests.{name}")
}

/// As a manifest spells it.
fn quantity(resource: &str, amount: Scalar) -> String {
    if matches!(resource, MEM | DISK) { format!("{}Mi", amount.whole()) } else { amount.to_string() }
}

fn advise(miss: &Miss, market: Market) -> (&'static str, Vec<String>) {
    let role = market.role;
    let one = |cause, fix: String| (cause, vec![fix]);
    let reserve = || {
        format!(
            "Reserve resources for the role {role} or leave some unreserved, or give the scheduler the --role that \
             holds them. If the pod has the annotation k8s.mesosphere.io/roles, widen it."
        )
    };
    match miss {
        Miss::Name(name) => {
            one("selector", format!("Correct or remove nodeName {name}; `mesolet status` lists the nodes."))
        }
        Miss::Label(label) => {
            ("selector", vec![format!("Correct or remove {label} in its nodeSelector."), labelling(label)])
        }
        Miss::Affinity => {
            one("selector", "Loosen its required node affinity, or give an agent the labels that it asks for.".into())
        }
        Miss::NoTopology(key) => ("selector", vec![labelling(key), "Or use another topologyKey.".into()]),
        Miss::Cordoned => one(
            "cordoned",
            "Run `kubectl uncordon NODE`, or wait for the end of its drain or maintenance in Mesos.".into(),
        ),
        Miss::Taint(taint) => one("taint", format!("Give the pod a toleration for {taint}, or remove that taint.")),
        Miss::NoNode => one(
            "no-node",
            "An agent has no Node while it is unreachable, outside --agent-selector, or its name is taken.".into(),
        ),
        Miss::Full(most) => {
            one("cluster-full", format!("Raise the scheduler's --max-pods above {most}, or add agents."))
        }
        Miss::Skew(key) => one(
            "spread",
            format!("Make room in the emptiest {key}, raise maxSkew, or use whenUnsatisfiable: ScheduleAnyway."),
        ),
        Miss::PodAffinity => {
            one("affinity", "Start a pod that its required podAffinity selects, or make the affinity preferred.".into())
        }
        Miss::PodAntiAffinity | Miss::Repelled => {
            one("affinity", "Add agents, run fewer replicas, or make the podAntiAffinity preferred.".into())
        }
        Miss::Claim { name, .. } | Miss::NoVolume(name) => one(
            "claim",
            format!("Create the claim, or a volume or StorageClass for it: see `kubectl describe pvc {name}`."),
        ),
        Miss::VolumeElsewhere(claim) => one(
            "claim",
            format!("Bring back the agent that has the volume of the claim {claim}, or use another claim."),
        ),
        Miss::TooSmall { has: Scalar::ZERO, narrowed: true, .. } => one("no-offers", reserve()),
        Miss::TooSmall { resource, need, executor, has, narrowed } => {
            let share = executor.unwrap_or_default();
            let most = Scalar::from_milli(has.milli().saturating_sub(share.milli()));
            let exact = executor.is_some() || !matches!(resource.as_str(), CPUS | MEM);
            let (bound, rest) = if exact { ("to at most", "") } else { ("below", ", leaving room for the executor") };
            let lower = match most {
                Scalar::ZERO => format!("Remove {}.", request(resource)),
                _ => format!("Lower {} {bound} {}{rest}.", request(resource), quantity(resource, most)),
            };
            let larger = format!("Or add an agent with more than {} {resource}.", quantity(resource, *need + share));
            ("too-large", [lower, larger].into_iter().chain(narrowed.then(reserve)).collect())
        }
        Miss::PortUndeclared { port, declared } => {
            let within =
                if declared.is_empty() { String::new() } else { format!(", or choose a hostPort in {declared}") };
            let fixes = vec![
                format!("Reach the pod through a Service and drop hostPort {port}{within}."),
                format!("Or start the scheduler with --unmanaged-ports {port}, if nothing else on the agents uses it."),
                format!("Or add {port} to the ports in the agents' --resources."),
            ];
            ("port-not-offered", fixes)
        }
        Miss::PortTaken(port) => {
            one("port-taken", format!("Choose another hostPort than {port}, stop what holds it, or add agents."))
        }
        Miss::Short { resource, offered, .. } => {
            let fixes = vec![
                "Wait for tasks to end, stop some, or add agents.".to_owned(),
                format!(
                    "Or lower {} to {}, or give the pod a higher priority.",
                    request(resource),
                    quantity(resource, *offered)
                ),
            ];
            ("cluster-full", fixes)
        }
        Miss::NotOffered if market.has_room == Some(false) => {
            one("cluster-full", "Wait for tasks to end, stop some, add agents, or lower the pod's requests.".into())
        }
        Miss::NotOffered => {
            let hoarded = "Other frameworks hold offers that they have not answered: find them on the Offers page \
                           of the Mesos UI, and give the master an --offer_timeout.";
            let share =
                format!("Check the quota limit and the weight of the role {role}, and other roles' quota guarantees.");
            let gpus = "Agents with GPUs are offered only with the scheduler's --use-gpu-agents.".to_owned();
            (
                "no-offers",
                market.offered_to_others.then(|| hoarded.to_owned()).into_iter().chain([share, gpus]).collect(),
            )
        }
        Miss::Unsurveyed | Miss::ExecutorUnlisted => one(
            "waiting",
            "If that lasts, have the master's ACLs show the scheduler agents and its own executors.".into(),
        ),
        Miss::New | Miss::Closed(_) | Miss::ExecutorInFlux => ("waiting", Vec::new()),
    }
}

fn labelling(label: &str) -> String {
    match label.strip_prefix(ATTRIBUTE_PREFIX) {
        Some(attribute) => format!("Or start an agent with --attributes={}.", attribute.replacen('=', ":", 1)),
        None => format!(
            "Or give a node the label {label}. A Mesos attribute NAME is the label k8s.mesosphere.io/attribute-NAME."
        ),
    }
}
