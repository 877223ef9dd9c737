//! Diagnoses a pod with no task, by giving a fix for each of placement's reasons.

use std::cmp::Reverse;

use mesolet_placement::UnschedulableReason as Reason;
use mesolet_placement::{ATTRIBUTE_PREFIX, Blocker, CPUS, DISK, Explanation, MEM, Outlook, ResourceAmount};
use mesolet_pod::Bytes;
use mesolet_pod::admission::is_huge_pages;

use crate::report::{Diagnosis, PodHealth};

/// Fixes are given for at most this many of the reasons why agents reject a pod.
const MAX_REASONS: usize = 3;
const WAIT_ON_ITS_NODE: &str = "Wait for tasks on its node to end, or stop some.";

/// The state of Mesos, which distinguishes a full cluster from a role that gets no offers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct OfferConditions<'a> {
    pub(crate) role: &'a str,
    pub(crate) subscribed: bool,
    /// Whether some agent has the pod's cpus and memory unallocated, if the master says.
    pub(crate) has_room: Option<bool>,
    /// Whether any resources are on offer to other frameworks.
    pub(crate) offered_to_others: bool,
}

/// `is_daemon` says that the pod is a DaemonSet's, and so can go to one node only.
pub(crate) fn diagnose(explanation: Option<&Explanation>, conditions: OfferConditions, is_daemon: bool) -> Diagnosis {
    let pending = |cause, message: &str| Diagnosis::new(PodHealth::Pending, cause, message);
    if let Some(refused) = explanation.filter(|it| it.reasons.is_empty() && it.outlook == Outlook::Never) {
        return pending("refused", &refused.message).fix("No agent can ever take it as it is: change what is named.");
    } else if !conditions.subscribed {
        return pending("no-master", "the scheduler is not subscribed to a Mesos master")
            .fix("Check that the master runs and that --master names it. The scheduler's log says what it answers.");
    }
    let Some(explanation) = explanation else { return pending("waiting", "it waits for its first offers") };
    // The cause comes from the agents that came closest to fitting. Selectors are meant to exclude agents.
    let mut reasons = Vec::from_iter(&explanation.reasons);
    if is_daemon && reasons.len() > 1 {
        // The DaemonSet's controller keeps the pod off all other nodes with a node affinity.
        reasons.retain(|(_, reason)| *reason != Reason::NodeAffinity);
    }
    reasons.sort_by_key(|(count, reason)| Reverse((closeness_to_fitting(reason), *count)));
    let Some((_, closest)) = reasons.first() else { return without_reasons(explanation) };
    let (cause, mut fixes) = cause_and_fixes(closest, conditions, is_daemon);
    let message = match (cause, &*reasons) {
        ("no-offers", [(_, Reason::NotOffered)]) if conditions.has_room == Some(true) => {
            format!("agents have room, but Mesos offers none of it to the role {}", conditions.role)
        }
        ("cluster-full", [(_, Reason::NotOffered)]) => "no agent has enough that is not allocated".to_owned(),
        _ => explanation.message.clone(),
    };
    for (_, reason) in reasons.iter().take(MAX_REASONS).skip(1) {
        let first = cause_and_fixes(reason, conditions, is_daemon).1.into_iter().next();
        let Some(fix) = first.filter(|fix| !fixes.contains(fix)) else { continue };
        let is_remark = matches!(reason, Reason::NoNodeObject | Reason::NotOffered);
        fixes.push(if is_remark || fixes.is_empty() { fix } else { as_alternative(&fix) });
    }
    fixes.into_iter().fold(pending(cause, &message), Diagnosis::fix)
}

/// Turns "Do this." into "Or do this."
fn as_alternative(fix: &str) -> String {
    let (initial, rest) = fix.split_at_checked(1).unwrap_or(("", fix));
    format!("Or {}{rest}", initial.to_lowercase())
}

/// For an explanation with no per-agent reasons.
fn without_reasons(explanation: &Explanation) -> Diagnosis {
    let pending = |cause| Diagnosis::new(PodHealth::Pending, cause, &explanation.message);
    match explanation.blocker {
        Some(Blocker::Gang) => pending("gang")
            .fix("Create the group's other pods or make room for all of them, or lower its minimum size."),
        Some(Blocker::NoAgents) => pending("no-agents")
            .fix("Start a Mesos agent, or see in its log and the master's why it does not register.")
            .fix("If the master has --acls, they must give the agents' principal register_agents.")
            .fix("If there are agents, see in the scheduler's log why it cannot list them."),
        None => pending("waiting"),
    }
}

/// How close an agent came to taking the pod, from 0 (it is the wrong node) to 3 (a temporary condition).
fn closeness_to_fitting(reason: &Reason) -> u8 {
    match reason {
        Reason::NodeName(_) | Reason::NodeSelector(_) | Reason::NodeAffinity => 0,
        Reason::NoTopologyLabel(_) | Reason::VolumeNodeConflict(_) => 0,
        Reason::Cordoned | Reason::Taint(_) | Reason::NoNodeObject | Reason::NodeNotReady(_) => 1,
        Reason::TooSmall { .. } | Reason::PortUndeclared { .. } | Reason::PortReserved { .. } => 2,
        Reason::NodeTooSmall { .. } => 2,
        _ => 3,
    }
}

fn request_field(resource: &str) -> String {
    let name = match resource {
        CPUS => "cpu",
        MEM => "memory",
        DISK => "ephemeral-storage",
        // The request for huge pages or an extended resource must equal the limit, and is usually left out.
        other => return format!("resources.limits.{other}"),
    };
    format!("resources.requests.{name}")
}

/// An amount as a manifest spells it.
fn quantity(resource: &str, amount: ResourceAmount) -> String {
    if matches!(resource, MEM | DISK) { format!("{}Mi", amount.whole()) } else { amount.to_string() }
}

/// For a pod that needs more huge pages, in bytes, or more of an extended resource than any node has.
fn scalar_too_large_fixes(resource: &str, need: u64, has: u64) -> Vec<String> {
    let field = request_field(resource);
    let spell = |amount| if is_huge_pages(resource) { Bytes(amount).to_string() } else { format!("{amount}") };
    let (need, most) = (spell(need), spell(has));
    let lower = match has {
        0 => format!("Correct or remove {field}."),
        _ => format!("Lower {field} to at most {most}."),
    };
    let provide = if is_huge_pages(resource) {
        format!("Or reserve at least {need} of {resource} on a node, as with `sysctl vm.nr_hugepages=COUNT`.")
    } else {
        format!(
            "Or give a node at least {need} of {resource}, in its Node's status.capacity or its agent's --resources."
        )
    };
    vec![lower, provide]
}

/// The cause to report for a reason, and its fixes.
fn cause_and_fixes(reason: &Reason, conditions: OfferConditions, is_daemon: bool) -> (&'static str, Vec<String>) {
    let role = conditions.role;
    let one = |cause, fix: &str| (cause, vec![fix.to_owned()]);
    let reserve = format!(
        "Reserve resources for the role {role} or leave some unreserved, or give the scheduler the --role that holds \
         them. If the pod has the annotation k8s.mesosphere.io/roles, widen it."
    );
    match reason {
        Reason::NodeName(name) => {
            one("selector", &format!("Correct or remove nodeName {name}; `mesolet status` lists the nodes."))
        }
        Reason::NodeSelector(label) => {
            ("selector", vec![format!("Correct or remove {label} in its nodeSelector."), add_label_fix(label)])
        }
        Reason::NodeAffinity => {
            one("selector", "Loosen its required node affinity, or give an agent the labels that it asks for.")
        }
        Reason::NoTopologyLabel(key) => ("selector", vec![add_label_fix(key), "Or use another topologyKey.".into()]),
        Reason::Cordoned => {
            one("cordoned", "Run `kubectl uncordon NODE`, or wait for the end of its drain or maintenance in Mesos.")
        }
        Reason::Taint(taint) => one("taint", &format!("Give the pod a toleration for {taint}, or remove that taint.")),
        Reason::NoNodeObject => one(
            "no-node",
            "An agent has no Node while it is unreachable, outside --agent-selector, or its name is taken.",
        ),
        Reason::TooManyPods(most) => {
            let add_agents = if is_daemon { "" } else { ", or add agents" };
            one("cluster-full", &format!("Raise the scheduler's --max-pods above {most}{add_agents}."))
        }
        Reason::MaxSkew(key) => one(
            "spread",
            &format!("Make room in the emptiest {key}, raise maxSkew, or use whenUnsatisfiable: ScheduleAnyway."),
        ),
        Reason::PodAffinity => {
            one("affinity", "Start a pod that its required podAffinity selects, or make the affinity preferred.")
        }
        Reason::PodAntiAffinity | Reason::ExistingPodAntiAffinity => {
            one("affinity", "Add agents, run fewer replicas, or make the podAntiAffinity preferred.")
        }
        Reason::Claim { name, .. } | Reason::NoVolume(name) => one(
            "claim",
            &format!("Create the claim, or a volume or StorageClass for it: see `kubectl describe pvc {name}`."),
        ),
        Reason::VolumeOfOtherRole { role: reserved_for, .. } => {
            one("claim", &format!("Start the scheduler with --role {reserved_for} again, and not {role}."))
        }
        Reason::NodeNotReady(_) => one(
            "node-not-ready",
            "Correct what is named. `kubectl describe nodes` gives each Node's cause, and `mesolet doctor` checks more.",
        ),
        Reason::VolumeNodeConflict(claim) => one(
            "claim",
            &format!("Bring back the agent that has the volume of the claim {claim}, or use another claim."),
        ),
        Reason::TooSmall { has: ResourceAmount::ZERO, limited_by_role: true, .. } => one("no-offers", &reserve),
        Reason::NodeTooSmall { resource, need, has } => ("too-large", scalar_too_large_fixes(resource, *need, *has)),
        Reason::TooSmall { resource, need, has, limited_by_role, .. } if resource.contains('/') => {
            let mut fixes = scalar_too_large_fixes(resource, need.whole(), has.whole());
            fixes.extend(limited_by_role.then(|| as_alternative(&reserve)));
            ("too-large", fixes)
        }
        Reason::TooSmall { resource, need, executor, has, limited_by_role } => {
            let share = executor.unwrap_or_default();
            let most = ResourceAmount::from_milli(has.milli().saturating_sub(share.milli()));
            let exact = executor.is_some() || !matches!(resource.as_str(), CPUS | MEM);
            let (bound, rest) = if exact { ("to at most", "") } else { ("below", ", leaving room for the executor") };
            let lower = match most {
                ResourceAmount::ZERO => format!("Remove {}.", request_field(resource)),
                _ => format!("Lower {} {bound} {}{rest}.", request_field(resource), quantity(resource, most)),
            };
            let (bound, need) = (if exact { "at least" } else { "more than" }, quantity(resource, *need + share));
            let larger = (!is_daemon).then(|| format!("Or add an agent with {bound} {need} {resource}."));
            let reserve = limited_by_role.then(|| as_alternative(&reserve));
            ("too-large", [Some(lower), larger, reserve].into_iter().flatten().collect())
        }
        Reason::PortUndeclared { port, declared } => {
            let within =
                if declared.is_empty() { String::new() } else { format!(", or choose a hostPort in {declared}") };
            let service = format!("Reach the pod through a Service and drop hostPort {port}{within}.");
            let unmanaged =
                format!("Or give the scheduler --unmanaged-ports {port} too, if nothing else on the agents uses it.");
            let declare = format!("Or add {port} to the ports in the agents' --resources.");
            ("port-not-offered", vec![service, unmanaged, declare])
        }
        Reason::PortReserved { port, .. } => {
            one("port-reserved", &format!("Choose another hostPort than {port}, or reach the pod through a Service."))
        }
        Reason::NotAllocatable { resource, .. } => (
            "cluster-full",
            vec![
                format!("Wait for pods that use {resource} to end, or give a Node more: see `kubectl describe nodes`."),
                format!("Or lower {}, or give the pod a higher priority.", request_field(resource)),
            ],
        ),
        Reason::PortTaken(port) if is_daemon => one(
            "port-taken",
            &format!("Stop what holds port {port} on its node, or give the DaemonSet another hostPort."),
        ),
        Reason::PortTaken(port) => {
            one("port-taken", &format!("Choose another hostPort than {port}, stop what holds it, or add agents."))
        }
        Reason::PortServed { port, service } => one(
            "port-taken",
            &format!("Choose another hostPort than {port}, or change the port or the Nodes of the Service {service}."),
        ),
        Reason::PortUsedByHost(port) => (
            "port-taken",
            vec![
                format!(
                    "Stop the program on the host that listens on port {port}. The agent is tried again within 5 minutes."
                ),
                format!("Or choose another hostPort than {port}."),
            ],
        ),
        Reason::Insufficient { resource, offered, .. } => {
            let (field, offered) = (request_field(resource), quantity(resource, *offered));
            let lower = format!("Or lower {field} to {offered}, or give the pod a higher priority.");
            let wait = if is_daemon { WAIT_ON_ITS_NODE } else { "Wait for tasks to end, stop some, or add agents." };
            ("cluster-full", vec![wait.to_owned(), lower])
        }
        Reason::NotOffered if conditions.has_room == Some(false) && is_daemon => one("cluster-full", WAIT_ON_ITS_NODE),
        Reason::NotOffered if conditions.has_room == Some(false) => {
            one("cluster-full", "Wait for tasks to end, stop some, add agents, or lower the pod's requests.")
        }
        Reason::NotOffered => {
            let unanswered = "Other frameworks hold offers that they have not answered: find them on the Offers page \
                           of the Mesos UI, and give the master an --offer_timeout.";
            let share =
                format!("Check the quota limit and the weight of the role {role}, and other roles' quota guarantees.");
            let gpus = "Agents with GPUs are offered only with the scheduler's --use-gpu-agents.".to_owned();
            let unanswered = conditions.offered_to_others.then(|| unanswered.to_owned());
            ("no-offers", unanswered.into_iter().chain([share, gpus]).collect())
        }
        Reason::AgentUnlisted => one("waiting", "If that lasts, see in the scheduler's log why it cannot list agents."),
        Reason::ExecutorUnlisted => one(
            "waiting",
            "If that lasts, allow view_frameworks and view_executors for mesolet's principal in the master's --acls.",
        ),
        Reason::ReservedForDaemonSets | Reason::Other(_) | Reason::ExecutorStartingOrEnding => ("waiting", Vec::new()),
    }
}

fn add_label_fix(label: &str) -> String {
    match label.strip_prefix(ATTRIBUTE_PREFIX) {
        Some(attribute) => format!("Or start an agent with --attributes={}.", attribute.replacen('=', ":", 1)),
        None => format!(
            "Or give a node the label {label}. A Mesos attribute NAME is the label k8s.mesosphere.io/attribute-NAME."
        ),
    }
}

#[cfg(test)]
mod tests {
    use mesolet_placement::explain;

    use super::*;

    fn pending(reasons: &[Reason], has_room: Option<bool>) -> Diagnosis {
        let conditions = OfferConditions { role: "web", subscribed: true, has_room, offered_to_others: false };
        diagnose(Some(&explain(reasons.iter().cloned(), true)), conditions, false)
    }

    fn too_small(has: u64, limited_by_role: bool) -> Reason {
        let (need, has) = (ResourceAmount::from_whole(4096), ResourceAmount::from_whole(has));
        Reason::TooSmall {
            resource: MEM.to_owned(),
            need,
            executor: Some(ResourceAmount::from_whole(128)),
            has,
            limited_by_role,
        }
    }

    #[test]
    fn the_agents_that_pass_the_most_filters_give_the_cause_however_few_they_are() {
        let label = Reason::NodeSelector("gpu=true".to_owned());
        let short = Reason::Insufficient {
            resource: CPUS.to_owned(),
            need: ResourceAmount::from_whole(2),
            offered: ResourceAmount::from_whole(1),
        };
        let diagnosis = pending(&[label.clone(), label.clone(), short], None);
        assert_eq!(diagnosis.cause, "cluster-full");
        assert!(diagnosis.fixes.last().unwrap().contains("gpu=true"), "{diagnosis:?}");
        let diagnosis = pending(&[label.clone(), label, too_small(4100, false)], None);
        assert_eq!(
            (&*diagnosis.cause, &*diagnosis.fixes[0]),
            ("too-large", "Lower resources.requests.memory to at most 3972Mi.")
        );
    }

    #[test]
    fn a_resource_that_no_node_has_is_too_large_and_the_fix_says_where_it_comes_from() {
        let pages = pending(&[Reason::NodeTooSmall { resource: "hugepages-2Mi".into(), need: 4 << 20, has: 0 }], None);
        assert_eq!(
            (&*pages.cause, &*pages.fixes[0]),
            ("too-large", "Correct or remove resources.limits.hugepages-2Mi.")
        );
        assert!(pages.fixes[1].contains("at least 4Mi") && pages.fixes[1].contains("vm.nr_hugepages"), "{pages:?}");

        let (resource, need, has) = (|| "a.b/c".to_owned(), ResourceAmount::from_whole(1), ResourceAmount::ZERO);
        let unlisted = Reason::TooSmall { resource: resource(), need, executor: None, has, limited_by_role: false };
        for reason in [unlisted.clone(), Reason::NodeTooSmall { resource: resource(), need: 1, has: 0 }] {
            let Diagnosis { cause, fixes, .. } = pending(&[reason], None);
            assert_eq!(cause, "too-large");
            assert!(fixes[1].contains("at least 1 of a.b/c, in its Node's status.capacity"), "{fixes:?}");
        }
        let mixed = pending(&[unlisted, Reason::NotAllocatable { resource: resource(), need: 1, free: 0 }], None);
        assert_eq!((&*mixed.cause, &*mixed.fixes[2]), ("cluster-full", "Or correct or remove resources.limits.a.b/c."));
    }

    #[test]
    fn the_pod_of_a_daemon_set_gets_fixes_only_for_its_own_node() {
        let conditions = OfferConditions { role: "*", subscribed: true, has_room: None, offered_to_others: false };
        for reason in [Reason::PortTaken(9100), Reason::PortUsedByHost(9100), too_small(64, false)] {
            let explanation = explain([Reason::NodeAffinity, reason].into_iter(), true);
            let fixes = diagnose(Some(&explanation), conditions, true).fixes.join(" ");
            assert!(!fixes.is_empty() && !fixes.contains("affinity") && !fixes.contains("add a"), "{fixes}");
            assert!(diagnose(Some(&explanation), conditions, false).fixes.last().unwrap().starts_with("Or loosen"));
        }
    }

    #[test]
    fn a_full_cluster_is_distinguished_from_a_role_that_gets_no_offers() {
        assert_eq!(pending(&[Reason::NotOffered], Some(false)).cause, "cluster-full");
        assert_eq!(pending(&[Reason::NotOffered], Some(true)).cause, "no-offers");
        assert_eq!(pending(&[too_small(0, true)], Some(true)).cause, "no-offers");
        assert_eq!(pending(&[], None).cause, "no-agents");
    }
}
