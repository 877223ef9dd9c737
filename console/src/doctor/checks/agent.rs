//! One Mesos agent's flags and ports.

use std::time::Duration;

use mesolet_proto::duration;
use mesolet_proto::resources::{PORTS, Ranges};

use super::version::mesos_version;
use crate::doctor::observed::{Flags, ObservedAgent};
use crate::doctor::options::PortRange;
use crate::doctor::report::ReportBuilder;

const DEFAULT_NODE_PORTS: PortRange = PortRange { first: 30000, last: 32767 };

/// Each flag, its smallest safe value, and what a smaller one risks.
const TIMEOUTS: [(&str, Duration, &str); 3] = [
    ("executor_reregistration_timeout", Duration::from_secs(15), "a restart of a busy agent can end its pods"),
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

pub(super) fn check(report: &mut ReportBuilder, agent: &ObservedAgent, node_ports: Option<NodePorts>) {
    if !agent.active {
        return report.warn(
            "agent",
            "the master counts it as inactive, and offers nothing of it",
            "start the agent, or end its maintenance with REACTIVATE_AGENT",
        );
    }
    mesos_version(report, "agent", &agent.version);
    match &agent.flags {
        Ok(flags) => {
            containers(report, flags);
            timeouts(report, flags);
        }
        Err(error) if error.status().is_some() => report.unknown(
            "agent-timeouts",
            format_args!("the agent does not show its flags (HTTP {})", error.status().unwrap_or_default()),
            "give --agent-principal and --agent-secret-file of someone with the agent's view_flags permission",
        ),
        Err(error) => report.warn(
            "agent",
            error,
            "let the scheduler reach the agents: a node gets its certificates only if its agent and its kubelet are reached",
        ),
    }
    if let Some(node_ports) = node_ports {
        ports(report, agent, node_ports);
    }
}

fn containers(report: &mut ReportBuilder, flags: &Flags) {
    let is = |name: &str, value: &str| flags.get(name).is_some_and(|it| it == value);
    let lists = |name: &str, item: &str| flags.get(name).map(|list| list.split(',').any(|it| it.trim() == item));
    if lists("containerizers", "mesos") == Some(false) {
        report.fail(
            "agent",
            "it has no Mesos containerizer, which starts executors",
            "add mesos to its --containerizers",
        );
    }
    if is("disallow_sharing_agent_pid_namespace", "true") && lists("isolation", "namespaces/pid") == Some(true) {
        report.fail(
            "agent",
            "it refuses executors that share its PID namespace, as mesolet's must, to find the container runtime",
            "start it without --disallow_sharing_agent_pid_namespace",
        );
    }
    if is("recover", "cleanup") {
        report.warn("agent", "it kills every executor when it restarts", "start it with --recover=reconnect");
    }
}

fn timeouts(report: &mut ReportBuilder, flags: &Flags) {
    let mut all_good = true;
    for (name, least, risk) in TIMEOUTS {
        let fix = format!("start the agent with --{name}={} or more", duration::format(least));
        // For this flag, the smallest safe value is also the most that Mesos allows.
        let fix = if name == TIMEOUTS[0].0 { fix.trim_end_matches(" or more") } else { &fix };
        match flags.get(name).and_then(|text| Some((text, duration::parse(text).ok()?))) {
            Some((_, actual)) if actual >= least => continue,
            Some((text, _)) => report.warn("agent-timeouts", format_args!("--{name} is {text}, so {risk}"), fix),
            None => report.unknown("agent-timeouts", format_args!("the agent does not show its --{name}"), fix),
        }
        all_good = false;
    }
    if all_good {
        report.ok("agent-timeouts", "executors have time to start, and to rejoin a restarted agent");
    }
}

fn ports(report: &mut ReportBuilder, agent: &ObservedAgent, NodePorts { range, assumed }: NodePorts) {
    let offered = agent.total.ranges(PORTS);
    let node_ports = Ranges::from(u64::from(range.first)..=u64::from(range.last));
    let overlap = offered.intersection(&node_ports);
    let widest = node_ports.difference(&offered).spans().max_by_key(|span| span.end() - span.start());
    let narrower = widest.map_or("a range outside those ports".to_owned(), |it| format!("{}-{}", it.start(), it.end()));
    let fix =
        format!("give kube-apiserver --service-node-port-range={narrower}, or the agent other ports in --resources");
    match (overlap.is_empty(), assumed) {
        (true, _) => {
            let default = if assumed { "default " } else { "" };
            report.ok("node-ports", format_args!("the agent's ports are clear of the {default}NodePorts, {range}"));
        }
        (false, false) => report.fail(
            "node-ports",
            format_args!("Mesos hands out {overlap}, which are NodePorts too, so a Service can take a task's traffic"),
            fix,
        ),
        (false, true) => report.warn(
            "node-ports",
            format_args!(
                "Mesos hands out {overlap}, which are NodePorts too if the API server has its default, {range}"
            ),
            format_args!("{fix}; if that is done, say so with `doctor --service-node-port-range`"),
        ),
    }
}
