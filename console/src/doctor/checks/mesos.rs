//! Whether the master would accept the framework and make it offers, and each agent's flags and ports.

use std::time::Duration;

use mesolet_proto::resources::{CPUS, MEM, PORTS, Ranges, Scalar};
use mesolet_proto::{client, duration};

use super::{RECOMMENDED_MESOS, release};
use crate::doctor::observed::{CollectError, Flags, ObservedAgent, ObservedCluster, ObservedMaster};
use crate::doctor::{ClusterCheck, Findings, PortRange};

const GIVE_CREDENTIALS: &str = "give a --principal and a --secret-file that are in the master's --credentials";
const CHECK_MASTER: &str = "check --master, that a master leads there, and for TLS the https:// and --ca-file";
const ALLOW_VIEWING: &str =
    "let the principal view frameworks, tasks and roles, in the master's --acls; for the local Mesos, run this as root";
const ALLOW_IN_ACLS: &str =
    "let the principal register_frameworks in the role, and run_tasks as root, in the master's --acls";
/// The first release with refined reservations and `share_pid_namespace`.
const OLDEST_MESOS: (u32, u32) = (1, 4);
const DEFAULT_NODE_PORTS: PortRange = PortRange { first: 30000, last: 32767 };
const REACH_AGENTS: &str =
    "let the scheduler reach the agents: a node gets its certificates only if its agent and its kubelet are reached";

/// Each flag, its smallest safe value, and what a smaller one risks.
const TIMEOUTS: [(&str, Duration, &str); 3] = [
    ("executor_reregistration_timeout", Duration::from_secs(15), "a restart of a busy agent can end its pods"),
    ("executor_registration_timeout", Duration::from_secs(60), "a slow fetch of the executor fails its tasks"),
    ("recovery_timeout", Duration::from_secs(300), "pods are stopped if the agent is away for longer"),
];

/// Whether the probe's framework could subscribe. `None` with no probe.
type Subscribed<'a> = Option<Result<(), &'a CollectError>>;

pub(super) fn master(report: &mut Findings, options: &ClusterCheck, observed: &ObservedCluster) {
    match (&observed.master, &options.mesos.client) {
        (Some(Ok(master)), Ok(client)) => {
            let subscribed = observed.probe.as_ref().map(|probe| probe.as_ref().map(drop));
            version(report, "master", &master.version);
            credentials(report, master, client.principal(), subscribed);
            role(report, options, master, subscribed);
        }
        (_, Err(cause)) => report.fail("credentials", cause, "make the file readable, or correct its name"),
        (Some(Err(cause)), _) if cause.status() == Some(401) => report.fail("credentials", cause, GIVE_CREDENTIALS),
        (Some(Err(cause @ CollectError::Mesos(client::Error::Plaintext { .. }))), _) => {
            report.fail("credentials", cause, "turn on TLS at the master, with LIBPROCESS_SSL_ENABLED=1");
        }
        (Some(Err(cause)), _) if cause.status() == Some(403) => report.fail("credentials", cause, ALLOW_VIEWING),
        (Some(Err(cause)), _) => report.fail("master", cause, CHECK_MASTER),
        (None, _) => {
            report.unknown("master", "no scheduler has left its master on record", "give --master or --settings")
        }
    }
}

fn flag<'a>(master: &'a ObservedMaster, name: &str) -> Option<&'a str> {
    master.flags.as_ref().ok()?.get(name).map(String::as_str)
}

fn credentials(report: &mut Findings, master: &ObservedMaster, principal: Option<&str>, subscribed: Subscribed) {
    let authenticates = flag(master, "authenticate_http_frameworks").map(|it| it == "true");
    match (subscribed, authenticates, principal) {
        (Some(Err(cause)), ..) if cause.status() == Some(401) => report.fail("credentials", cause, GIVE_CREDENTIALS),
        (_, Some(true), None) => report.fail("credentials", "the master admits no framework without", GIVE_CREDENTIALS),
        (_, Some(false), _) => report.warn(
            "credentials",
            "the master asks frameworks for none, so whoever reaches it can run programs as root on every agent",
            "start it with --authenticate_http_frameworks, --http_framework_authenticators=basic and --credentials",
        ),
        (Some(Ok(())), ..) => report.ok("credentials", format!("{} may subscribe", principal.unwrap_or("anybody"))),
        (_, _, Some(principal)) if flag(master, "authenticate_http_readwrite") == Some("true") => {
            report.ok("credentials", format!("the master knows {principal}"));
        }
        _ => report.unknown("credentials", "only subscribing would show whether the master takes them", "give --probe"),
    }
}

fn role(report: &mut Findings, options: &ClusterCheck, master: &ObservedMaster, subscribed: Subscribed) {
    let role = options.role.as_str();
    let unlisted = |listed: &&str| role != "*" && !listed.split(',').any(|it| it.trim() == role);
    if let Some(listed) = flag(master, "roles").filter(unlisted) {
        let fix = format!("add it to the master's --roles, or choose a --role among {listed}");
        return report.fail("role", format!("the master knows no role {role}"), fix);
    }
    if flag(master, "root_submissions") == Some("false") {
        let fix = "start it with --root_submissions=true";
        return report.fail("role", "the master lets no framework run as root", fix);
    }
    if let Some(Err(cause)) = subscribed
        && matches!(cause.status(), Some(400 | 403))
    {
        let message = format!("the master refuses a framework in the role {role}: {cause}");
        return report.fail("role", message, ALLOW_IN_ACLS);
    } else if subscribed.is_none() && flag(master, "acls").is_some() {
        report.unknown("role", "only a probe would show what the master's ACLs allow", "give --probe");
    }

    let gpus_filtered = flag(master, "filter_gpu_resources") != Some("false") && !options.use_gpu_agents;
    let (mut cpus, mut memory, mut usable) = (Scalar::ZERO, Scalar::ZERO, 0);
    for agent in master.agents.iter().filter(|agent| agent.active) {
        // A role may use what is reserved for its ancestors.
        let ours = |owner: &str| role.strip_prefix(owner).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'));
        let available = agent.total.filter(|resource| resource.reserved_role().is_none_or(ours));
        if gpus_filtered && agent.total.scalar("gpus") > Scalar::ZERO {
            let message = "it has GPUs, so Mesos keeps it for the frameworks that ask for them";
            let fix = "give --use-gpu-agents, if pods should run there";
            report.for_agent(&agent.name, |report| report.warn("role", message, fix));
        } else if available.scalar(CPUS) == Scalar::ZERO || available.scalar(MEM) == Scalar::ZERO {
            let message = format!("it has no cpus or no memory that the role {role} may use");
            let fix = "give the --role that they are reserved for, or leave the agent out with --agent-selector";
            report.for_agent(&agent.name, |report| report.warn("role", message, fix));
        } else {
            (cpus, memory, usable) = (cpus + available.scalar(CPUS), memory + available.scalar(MEM), usable + 1);
        }
    }
    let (all, excluded) = (master.agents.len(), master.excluded_agents);
    if usable > 0 {
        let (cpus, memory) = (cpus.to_f64(), memory.whole());
        report.ok("role", format!("{role} may use {cpus} cpus and {memory} MiB, on {usable} of {all} agents"));
    } else if all > 0 {
        let fix = "choose another --role, or reserve cpus and memory for this one";
        report.fail("role", format!("no agent has anything to offer the role {role}"), fix);
    } else if excluded > 0 {
        let fix = "compare it with their --attributes";
        report.fail("agent", format!("--agent-selector admits none of the {excluded} agents"), fix);
    } else {
        report.fail("agent", "the master shows no agent", "start one, with this master as its --master");
    }
}

#[derive(Clone, Copy)]
pub(super) struct NodePorts {
    range: PortRange,
    /// The real range is unknown, so this is Kubernetes's default.
    assumed: bool,
}

impl NodePorts {
    pub(super) fn of(named: Option<PortRange>, api_server: Option<&Flags>) -> Self {
        let seen = api_server.and_then(|flags| {
            flags.get("service-node-port-range").map_or(Some(DEFAULT_NODE_PORTS), |range| range.parse().ok())
        });
        Self { range: named.or(seen).unwrap_or(DEFAULT_NODE_PORTS), assumed: named.or(seen).is_none() }
    }
}

pub(super) fn agent(report: &mut Findings, agent: &ObservedAgent, node_ports: Option<NodePorts>) {
    if !agent.active {
        let fix = "start the agent, or end its maintenance with REACTIVATE_AGENT";
        return report.warn("agent", "the master counts it as inactive, and offers nothing of it", fix);
    }
    version(report, "agent", &agent.version);
    match &agent.flags {
        Ok(flags) => {
            containers(report, flags);
            timeouts(report, flags);
        }
        Err(error) if let Some(status) = error.status() => {
            let fix =
                "give --agent-principal and --agent-secret-file of someone with the agent's view_flags permission";
            report.unknown("agent-timeouts", format!("the agent does not show its flags (HTTP {status})"), fix);
        }
        Err(error) => report.warn("agent", error, REACH_AGENTS),
    }
    if let Some(node_ports) = node_ports {
        ports(report, agent, node_ports);
    }
}

fn containers(report: &mut Findings, flags: &Flags) {
    let is = |name: &str, value: &str| flags.get(name).is_some_and(|it| it == value);
    let lists = |name: &str, item: &str| flags.get(name).map(|list| list.split(',').any(|it| it.trim() == item));
    if lists("containerizers", "mesos") == Some(false) {
        let fix = "add mesos to its --containerizers";
        report.fail("agent", "it has no Mesos containerizer, which starts executors", fix);
    }
    if is("disallow_sharing_agent_pid_namespace", "true") && lists("isolation", "namespaces/pid") == Some(true) {
        let message =
            "it refuses executors that share its PID namespace, as mesolet's must, to find the container runtime";
        let fix = "start it without --disallow_sharing_agent_pid_namespace";
        report.fail("agent", message, fix);
    }
    if is("recover", "cleanup") {
        report.warn("agent", "it kills every executor when it restarts", "start it with --recover=reconnect");
    }
}

fn timeouts(report: &mut Findings, flags: &Flags) {
    let mut all_good = true;
    for (name, least, risk) in TIMEOUTS {
        let fix = format!("start the agent with --{name}={} or more", duration::format(least));
        // For this flag, the smallest safe value is also the most that Mesos allows.
        let fix = if name == TIMEOUTS[0].0 { fix.trim_end_matches(" or more") } else { &fix };
        match flags.get(name).and_then(|text| Some((text, duration::parse(text).ok()?))) {
            Some((_, actual)) if actual >= least => continue,
            Some((text, _)) => report.warn("agent-timeouts", format!("--{name} is {text}, so {risk}"), fix),
            None => report.unknown("agent-timeouts", format!("the agent does not show its --{name}"), fix),
        }
        all_good = false;
    }
    if all_good {
        report.ok("agent-timeouts", "executors have time to start, and to rejoin a restarted agent");
    }
}

fn ports(report: &mut Findings, agent: &ObservedAgent, NodePorts { range, assumed }: NodePorts) {
    let offered = agent.total.ranges(PORTS);
    let node_ports = Ranges::from(u64::from(range.first)..=u64::from(range.last));
    let overlap = offered.intersection(&node_ports);
    let widest = node_ports.difference(&offered).spans().max_by_key(|span| span.end() - span.start());
    let narrower = widest.map_or("a range outside those ports".to_owned(), |it| format!("{}-{}", it.start(), it.end()));
    let fix =
        format!("give kube-apiserver --service-node-port-range={narrower}, or the agent other ports in --resources");
    let shared = format!("Mesos hands out {overlap}, which are NodePorts too");
    if overlap.is_empty() {
        let default = if assumed { "default " } else { "" };
        report.ok("node-ports", format!("the agent's ports are clear of the {default}NodePorts, {range}"));
    } else if assumed {
        let fix = format!("{fix}; if that is done, say so with `doctor --service-node-port-range`");
        report.warn("node-ports", format!("{shared} if the API server has its default, {range}"), fix);
    } else {
        report.fail("node-ports", format!("{shared}, so a Service can take a task's traffic"), fix);
    }
}

fn version(report: &mut Findings, check: &str, version: &str) {
    const FIX: &str = "upgrade to Mesos 1.11, or to Clusterd";
    match release(version) {
        Some(release) if release >= RECOMMENDED_MESOS => report.ok(check, format!("Mesos {version}")),
        Some(release) if release >= OLDEST_MESOS => {
            report.warn(check, format!("Mesos {version} is older than 1.11, which mesolet is written for"), FIX);
        }
        Some(_) => report.fail(check, format!("Mesos {version} lacks what mesolet asks for on subscribing"), FIX),
        None => report.unknown(check, format!("{version:?} is not a version"), "make sure that it is 1.11 or later"),
    }
}
