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
use super::report::{Report, ReportBuilder};

/// In seconds. A smaller skew has no visible effect.
const NOTICEABLE_SKEW: u64 = 5;
/// The cluster's signer backdates certificates by this much.
const FATAL_SKEW: u64 = 300;

pub(super) fn node(options: &NodeCheck, observed: &ObservedMachine) -> Report {
    let mut report = ReportBuilder::default();
    machine::check(&mut report, options, observed);
    match &observed.agent {
        Some(Ok(own)) => {
            agent::check(&mut report, own, options.cluster.then(|| agent::NodePorts::of(observed.node_ports, None)))
        }
        Some(Err(error)) if error.status().is_some() => {
            report.unknown("agent", error, "give --agent-principal and --agent-secret-file of someone who may view it");
        }
        Some(Err(error)) => report.warn(
            "agent",
            format_args!("no Mesos agent answers on this machine: {error}"),
            "start mesos-agent, or give its address with --agent; `mesolet run` and `mesolet local` need none",
        ),
        None => {}
    }
    match &observed.master_skew {
        Some(Ok(skew)) => clock(&mut report, "the master's", *skew),
        Some(Err(error)) => report.unknown("clock", error, "check --master, and the credentials for it"),
        None => {}
    }
    report.finish()
}

pub(super) fn cluster(options: &ClusterCheck, observed: &ObservedCluster) -> Report {
    let mut report = ReportBuilder::default();
    let master = master::check(&mut report, options, observed);
    let agents = master.map_or(&[][..], |master| &master.agents);
    let api_server = observed.kubernetes.iter().flatten().next();
    let api_server_flags = api_server.and_then(|it| it.api_server_flags.as_ref());
    let node_ports = options.node.cluster.then(|| agent::NodePorts::of(options.mesos.node_ports, api_server_flags));
    for listed in agents {
        report.for_agent(&listed.name, |report| agent::check(report, listed, node_ports));
    }
    if master.is_some() {
        executor::check(&mut report, options, observed, agents);
    }
    kubernetes::check(&mut report, options, observed.kubernetes.as_ref(), agents);

    if let Some(master) = master {
        clock(&mut report, "the master's", master.skew);
    }
    if let Some(api_server) = api_server {
        clock(&mut report, "the API server's", api_server.skew);
    }
    for listed in agents.iter().filter(|agent| agent.skew.is_some()) {
        report.for_agent(&listed.name, |report| clock(report, "the agent's", listed.skew));
    }
    report.finish()
}

fn clock(report: &mut ReportBuilder, whose: &str, skew: Option<Skew>) {
    const FIX: &str = "keep every machine's clock with NTP, as by chrony or systemd-timesyncd";
    let Some(skew) = skew else {
        return report.unknown("clock", format_args!("{whose} answers carry no date"), "compare `date -u` on both");
    };
    let (seconds, side) = (skew.unsigned_abs(), if skew > 0 { "ahead of" } else { "behind" });
    let apart = format!("{whose} clock is {seconds} s {side} this machine's");
    match seconds {
        ..NOTICEABLE_SKEW => report.ok("clock", format_args!("{whose} clock agrees with this machine's")),
        NOTICEABLE_SKEW..FATAL_SKEW => report.warn("clock", format_args!("{apart}, so events seem out of order"), FIX),
        FATAL_SKEW.. => {
            report.fail("clock", format_args!("{apart}, so new certificates and tokens may be refused"), FIX)
        }
    }
}
