//! One agent's version, flags and ports.

use std::time::Duration;

use mesolet_contract::agent_flags::{self, CapabilityLimit, MAX_CGROUP_V2_CPUS, has_isolator, is_on};
use mesolet_proto::client::Auth;
use mesolet_proto::duration;
use mesolet_proto::resources::{CPUS, PORTS, Ranges, Scalar};

use super::{acls, version};
use crate::doctor::observed::{Flags, ObservedAgent};
use crate::doctor::{Findings, PortRange};

pub(super) const GIVE_CREDENTIALS: &str =
    "give --agent-principal and --agent-secret-file from the agent's --http_credentials, or --agent-token-file";
const DEFAULT_NODE_PORTS: PortRange = PortRange { first: 30000, last: 32767 };
const REACH_AGENTS: &str =
    "let the scheduler reach the agents: a node gets its certificates only if its agent and its kubelet are reached";

/// Each flag, its smallest safe value, and what a smaller one risks.
const TIMEOUTS: [(&str, Duration, &str); 3] = [
    (
        "executor_reregistration_timeout",
        Duration::from_secs(15),
        "a restart of the agent ends its pods if the machine stalls for that long",
    ),
    ("executor_registration_timeout", Duration::from_secs(60), "a slow fetch of the executor fails its tasks"),
    ("recovery_timeout", Duration::from_secs(300), "pods are stopped if the agent is away for longer"),
];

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

/// `master_may_filter` is whether the master's ACLs may hide some of the agent's resources.
pub(super) fn check(
    report: &mut Findings,
    agent: &ObservedAgent,
    node_ports: Option<NodePorts>,
    master_may_filter: bool,
    credentials: Option<&Auth>,
) {
    if !agent.active {
        let fix = "start the agent, or end its maintenance with REACTIVATE_AGENT";
        return report.warn("agent", "the master counts it as inactive, and offers nothing of it", fix);
    }
    version::agent(report, &agent.version, agent.flags.as_ref().ok());
    match &agent.flags {
        Ok(flags) => {
            for problem in agent_flags::problems(flags) {
                report.fail("agent", problem.cause, problem.fix);
            }
            confinement(report, flags);
            limits(report, flags, agent.resources().scalar(CPUS));
            connection(report, flags, agent.refuses_plain_executors);
            timeouts(report, flags);
        }
        Err(error) if error.refused_acl().is_some() => acls::agent_refuses_flags(report),
        Err(error) if credentials.is_some() && error.status() == Some(401) => {
            let fix =
                "compare --agent-principal and its secret with the agent's --http_credentials, or renew the token";
            report.warn("agent", "it refuses the credentials that were given for agents", fix);
        }
        Err(error) if let Some(status) = error.status() => {
            report.unknown("agent", format!("it does not show its flags (HTTP {status})"), GIVE_CREDENTIALS);
        }
        Err(error) => report.warn("agent", error, REACH_AGENTS),
    }
    if let Some(node_ports) = node_ports {
        ports(report, agent, node_ports, master_may_filter && agent.declared.is_none());
    }
}

/// What may stop some pods, but is not sure to.
fn confinement(report: &mut Findings, flags: &Flags) {
    if let Some(limit) = CapabilityLimit::of(flags).filter(|it| it.allows("SYS_ADMIN") && !it.lacking().is_empty()) {
        let lacking = limit.lacking().join(", ");
        let message =
            format!("its --{} lacks {lacking}, which the executor uses for pods and their network", limit.flag);
        report.warn("agent", message, limit.fix());
    }
    if let Some(profile) = flags.get("seccomp_profile_name").filter(|_| has_isolator(flags, "linux/seccomp")) {
        let message =
            format!("it runs the executor under the seccomp profile {profile}, which cannot be read from here");
        report.unknown("agent", message, "make sure that it allows mount, umount2, setns and unshare to root");
    }
    if has_isolator(flags, "network/port_mapping") {
        let message =
            "it gives the executor a network of its own, so Services and routes are not set up on the machine";
        report.warn("agent", message, "take network/port_mapping out of its --isolation");
    }
    if flags.get("recover").is_some_and(|mode| mode == "cleanup") {
        report.warn("agent", "it kills every executor when it restarts", "start it with --recover=reconnect");
    }
}

fn limits(report: &mut Findings, flags: &Flags, cpus: Scalar) {
    if is_on(flags, "cgroups_enable_cfs") && agent_flags::isolates_cpu(flags) {
        let message = "its --cgroups_enable_cfs does not limit pods, which are outside Mesos's cgroups; it only slows \
                       the check and the start of a fetched executor";
        let fix = "give pods CPU limits, or the scheduler --contain-pods, which makes each request a limit";
        report.warn("agent", message, fix);
    }
    if agent_flags::may_limit_cpus(flags) && cpus > Scalar::from_whole(MAX_CGROUP_V2_CPUS) {
        let message = format!(
            "on cgroup v2 Clusterd destroys an executor that holds more than {MAX_CGROUP_V2_CPUS} cpus, so the \
             scheduler keeps this agent's pods within that"
        );
        report.warn("agent", message, "leave the rest to other frameworks, or take cgroups/cpu out of its --isolation");
    }
    if agent_flags::kills_for_full_volumes(flags) {
        let message = "it destroys the executor when one volume is overfull, so it gets no pods with Mesos volumes";
        report.warn("agent", message, "start it without --xfs_kill_containers, so that the write fails instead");
    }
}

/// How the executor reaches the agent.
fn connection(report: &mut Findings, flags: &Flags, refuses_plain_executors: bool) {
    if refuses_plain_executors {
        let message = "it takes only TLS, and its --executor_environment_variables does not turn TLS on for executors";
        let fix = "put LIBPROCESS_SSL_ENABLED, LIBPROCESS_SSL_CERT_FILE and LIBPROCESS_SSL_KEY_FILE there, as the agent \
                   has them; or from Mesos 1.10 on, start it with --http_executor_domain_sockets";
        match flags.contains_key("hooks") {
            true => report.unknown("agent-tls", format!("{message}, though one of its --hooks may"), fix),
            false => report.fail("agent-tls", message, fix),
        }
    }
    let lists_jwt = flags.get("http_authenticators").is_some_and(|names| names.split(',').any(|name| name == "jwt"));
    let takes_token = is_on(flags, "authenticate_http_executors") || lists_jwt && flags.contains_key("jwt_secret_key");
    if is_on(flags, "authenticate_http_readwrite") && !takes_token {
        let message = "it asks for credentials on /api/v1 and gives executors none, so only the scheduler notices a \
                       drain, up to a minute later";
        let fix = "drain it, then start it with --authenticate_http_executors and --jwt_secret_key, which end an \
                   executor that has no token";
        report.warn("agent", message, fix);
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

fn ports(report: &mut Findings, agent: &ObservedAgent, NodePorts { range, assumed }: NodePorts, may_be_filtered: bool) {
    let offered = agent.resources().ranges(PORTS);
    let node_ports = Ranges::from(u64::from(range.first)..=u64::from(range.last));
    let overlap = offered.intersection(&node_ports);
    let widest = node_ports.difference(&offered).spans().max_by_key(|span| span.end() - span.start());
    let narrower = widest.map_or("a range outside those ports".to_owned(), |it| format!("{}-{}", it.start(), it.end()));
    let fix =
        format!("give kube-apiserver --service-node-port-range={narrower}, or the agent other ports in --resources");
    let shared = format!("Mesos hands out {overlap}, which are NodePorts too");
    if overlap.is_empty() && may_be_filtered {
        let message = "the agent does not list its ports, and the master's ACLs may hide those of other roles";
        report.unknown("node-ports", message, "let this machine ask the agent, with its credentials");
    } else if overlap.is_empty() {
        let default = if assumed { "default " } else { "" };
        report.ok("node-ports", format!("the agent's ports are clear of the {default}NodePorts, {range}"));
    } else if assumed {
        let fix = format!("{fix}; if that is done, say so with `doctor --service-node-port-range`");
        report.warn("node-ports", format!("{shared} if the API server has its default, {range}"), fix);
    } else {
        report.fail("node-ports", format!("{shared}, so a Service can take a task's traffic"), fix);
    }
}
