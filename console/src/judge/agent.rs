//! One Mesos agent's flags and ports.

use std::time::Duration;

use mesolet_proto::duration;
use mesolet_proto::resources::{PORTS, Ranges};

use super::mesos_version;
use crate::PortRange;
use crate::facts::{Agent, Flags};
use crate::report::Notes;

const DEFAULT_NODE_PORTS: PortRange = PortRange { first: 30000, last: 32767 };

/// Each flag, its least good value, and what a smaller one risks.
const TIMEOUTS: [(&str, Duration, &str); 3] = [
    ("executor_reregistration_timeout", Duration::from_secs(15), "a restart of a busy agent can end its pods"),
    ("executor_registration_timeout", Duration::from_secs(60), "a slow fetch of the executor fails its tasks"),
    ("recovery_timeout", Duration::from_secs(300), "pods are stopped if the agent is away for longer"),
];

#[derive(Clone, Copy)]
pub(super) struct NodePorts {
    range: PortRange,
    /// Nobody said, so this is Kubernetes's default.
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

pub(super) fn judge(notes: &mut Notes, agent: &Agent, node_ports: Option<NodePorts>) {
    if !agent.active {
        return notes.warn(
            "agent",
            "the master counts it as inactive, and offers nothing of it",
            "start the agent, or end its maintenance with REACTIVATE_AGENT",
        );
    }
    mesos_version(notes, "agent", &agent.version);
    match &agent.flags {
        Ok(flags) => {
            containers(notes, flags);
            timeouts(notes, flags);
        }
        Err(trouble) if trouble.status.is_some() => notes.unknown(
            "agent-timeouts",
            format_args!("the agent does not show its flags (HTTP {})", trouble.status.unwrap_or_default()),
            "give --agent-principal and --agent-secret-file of someone with the agent's view_flags permission",
        ),
        Err(trouble) => notes.warn(
            "agent",
            &trouble.cause,
            "open the way from the scheduler to the agents: a node gets its certificates only if its agent and its kubelet are reached",
        ),
    }
    node_ports.into_iter().for_each(|node_ports| ports(notes, agent, node_ports));
}

fn containers(notes: &mut Notes, flags: &Flags) {
    let is = |name: &str, value: &str| flags.get(name).is_some_and(|it| it == value);
    let lists = |name: &str, item: &str| flags.get(name).map(|list| list.split(',').any(|it| it.trim() == item));
    if lists("containerizers", "mesos") == Some(false) {
        notes.fail(
            "agent",
            "it has no Mesos containerizer, which starts executors",
            "add mesos to its --containerizers",
        );
    }
    if is("disallow_sharing_agent_pid_namespace", "true") && lists("isolation", "namespaces/pid") == Some(true) {
        notes.fail(
            "agent",
            "it refuses executors that share its PID namespace, as mesolet's must, to find the container runtime",
            "start it without --disallow_sharing_agent_pid_namespace",
        );
    }
    if is("recover", "cleanup") {
        notes.warn("agent", "it kills every executor when it restarts", "start it with --recover=reconnect");
    }
}

fn timeouts(notes: &mut Notes, flags: &Flags) {
    let mut all_good = true;
    for (name, least, risk) in TIMEOUTS {
        let fix = format!("start the agent with --{name}={} or more", duration::format(least));
        // Mesos allows this one no more.
        let fix = if name == TIMEOUTS[0].0 { fix.trim_end_matches(" or more") } else { &fix };
        match flags.get(name).and_then(|text| Some((text, duration::parse(text).ok()?))) {
            Some((_, actual)) if actual >= least => continue,
            Some((text, _)) => notes.warn("agent-timeouts", format_args!("--{name} is {text}, so {risk}"), fix),
            None => notes.unknown("agent-timeouts", format_args!("the agent does not show its --{name}"), fix),
        }
        all_good = false;
    }
    if all_good {
        notes.ok("agent-timeouts", "executors have time to start, and to rejoin a restarted agent");
    }
}

fn ports(notes: &mut Notes, agent: &Agent, NodePorts { range, assumed }: NodePorts) {
    let offered = agent.total.ranges(PORTS);
    let node_ports = Ranges::from(u64::from(range.first)..=u64::from(range.last));
    let both = offered.intersection(&node_ports);
    let widest = node_ports.difference(&offered).spans().max_by_key(|span| span.end() - span.start());
    let narrower = widest.map_or("a range outside those ports".to_owned(), |it| format!("{}-{}", it.start(), it.end()));
    let fix =
        format!("give kube-apiserver --service-node-port-range={narrower}, or the agent other ports in --resources");
    match (both.is_empty(), assumed) {
        (true, _) => {
            let default = if assumed { "default " } else { "" };
            notes.ok("node-ports", format_args!("the agent's ports are clear of the {default}NodePorts, {range}"));
        }
        (false, false) => notes.fail(
            "node-ports",
            format_args!("Mesos hands out {both}, which are NodePorts too, so a Service can take a task's traffic"),
            fix,
        ),
        (false, true) => notes.warn(
            "node-ports",
            format_args!("Mesos hands out {both}, which are NodePorts too if the API server has its default, {range}"),
            format_args!("{fix}; if that is done, say so with `doctor --service-node-port-range`"),
        ),
    }
}
