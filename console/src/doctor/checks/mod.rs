//! Turns observations into findings. Pure.

mod agent;
mod executor;
mod kubernetes;
mod machine;
mod master;
#[cfg(test)]
mod tests;
mod version;

use super::observed::{ObservedCluster, ObservedMachine, Skew};
use super::options::{ClusterCheck, NodeCheck};
use super::report::{Findings, Report};

/// In seconds. A smaller skew has no visible effect.
const NOTICEABLE_SKEW: u64 = 5;
/// The cluster's signer backdates certificates by this much.
const FATAL_SKEW: u64 = 300;

pub(super) fn node(options: &NodeCheck, observed: &ObservedMachine) -> Report {
    let mut findings = Findings::default();
    machine::check(&mut findings, options, observed);
    match &observed.agent {
        Some(Ok(own)) => {
            agent::check(&mut findings, own, options.cluster.then(|| agent::NodePorts::of(observed.node_ports, None)))
        }
        Some(Err(error)) if error.status().is_some() => {
            findings.unknown(
                "agent",
                error,
                "give --agent-principal and --agent-secret-file of someone who may view it",
            );
        }
        Some(Err(error)) => findings.warn(
            "agent",
            format_args!("no Mesos agent answers on this machine: {error}"),
            "start mesos-agent, or give its address with --agent; `mesolet run` and `mesolet local` need none",
        ),
        None => {}
    }
    match &observed.master_skew {
        Some(Ok(skew)) => clock(&mut findings, "the master's", *skew),
        Some(Err(error)) => findings.unknown("clock", error, "check --master, and the credentials for it"),
        None => {}
    }
    findings.finish()
}

pub(super) fn cluster(options: &ClusterCheck, observed: &ObservedCluster) -> Report {
    let mut findings = Findings::default();
    let master = master::check(&mut findings, options, observed);
    let agents = master.map_or(&[][..], |master| &master.agents);
    let api_server = observed.kubernetes.iter().flatten().next();
    let api_server_flags = api_server.and_then(|it| it.api_server_flags.as_ref());
    let node_ports = options.node.cluster.then(|| agent::NodePorts::of(options.mesos.node_ports, api_server_flags));
    for listed in agents {
        findings.for_agent(&listed.name, |findings| agent::check(findings, listed, node_ports));
    }
    if master.is_some() {
        executor::check(&mut findings, options, observed, agents);
    }
    kubernetes::check(&mut findings, options, observed.kubernetes.as_ref(), agents);

    if let Some(master) = master {
        clock(&mut findings, "the master's", master.skew);
    }
    if let Some(api_server) = api_server {
        clock(&mut findings, "the API server's", api_server.skew);
    }
    for listed in agents.iter().filter(|agent| agent.skew.is_some()) {
        findings.for_agent(&listed.name, |findings| clock(findings, "the agent's", listed.skew));
    }
    findings.finish()
}

fn clock(findings: &mut Findings, whose: &str, skew: Option<Skew>) {
    const FIX: &str = "keep every machine's clock with NTP, as by chrony or systemd-timesyncd";
    let Some(skew) = skew else {
        return findings.unknown("clock", format_args!("{whose} answers carry no date"), "compare `date -u` on both");
    };
    let (seconds, side) = (skew.unsigned_abs(), if skew > 0 { "ahead of" } else { "behind" });
    let apart = format!("{whose} clock is {seconds} s {side} this machine's");
    match seconds {
        ..NOTICEABLE_SKEW => findings.ok("clock", format_args!("{whose} clock agrees with this machine's")),
        NOTICEABLE_SKEW..FATAL_SKEW => {
            findings.warn("clock", format_args!("{apart}, so events seem out of order"), FIX)
        }
        FATAL_SKEW.. => {
            findings.fail("clock", format_args!("{apart}, so new certificates and tokens may be refused"), FIX)
        }
    }
}
