//! Turns observations into findings. Pure.

mod acls;
mod agent;
mod executor;
mod kubernetes;
mod machine;
mod mesos;
#[cfg(test)]
mod tests;
mod version;

use self::acls::MasterAcls;
use self::agent::NodePorts;
use super::observed::{ObservedCluster, ObservedMachine, Skew};
use super::{ClusterCheck, Findings, NodeCheck, Report};

/// In seconds. A smaller skew has no visible effect.
const NOTICEABLE_SKEW: u64 = 5;
/// The cluster's signer backdates certificates by this much.
const FATAL_SKEW: u64 = 300;

pub(super) fn node(options: &NodeCheck, observed: &ObservedMachine) -> Report {
    let mut report = Findings::default();
    machine::check(&mut report, options, observed);
    let node_ports = options.cluster.then(|| NodePorts::of(observed.node_ports, None));
    match &observed.agent {
        Some(Ok(own)) => agent::check(&mut report, own, node_ports, false, None),
        Some(Err(error)) if error.status().is_some() => report.unknown("agent", error, agent::GIVE_CREDENTIALS),
        Some(Err(error)) => {
            let fix =
                "start mesos-agent, or give its address with --agent; `mesolet run` and `mesolet local` need none";
            report.warn("agent", format!("no Mesos agent answers on this machine: {error}"), fix);
        }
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
    let mut report = Findings::default();
    let master = observed.master.iter().flatten().next().filter(|_| options.mesos.client.is_ok());
    let access = master.zip(options.mesos.client.as_ref().ok());
    let acls = access.map(|(master, client)| MasterAcls::new(master, observed.probe.as_ref(), client, &options.role));
    mesos::master(&mut report, options, observed, acls.as_ref());
    let agents = master.map_or(&[][..], |master| &master.agents);
    let api_server = observed.kubernetes.iter().flatten().next();
    let api_server_flags = api_server.and_then(|it| it.api_server_flags.as_ref());
    let node_ports = options.node.cluster.then(|| NodePorts::of(options.mesos.node_ports, api_server_flags));
    let credentials = options.mesos.client.as_ref().ok().and_then(|client| client.agent_auth.as_ref());
    if let Some(acls) = &acls {
        for listed in agents {
            report.for_agent(&listed.name, |report| {
                agent::check(report, listed, node_ports, acls.may_filter(), credentials);
                if listed.active {
                    acls.check_agent(report, options, listed);
                }
            });
        }
        executor::check(&mut report, options, observed, acls);
    }
    let fix = "give the scheduler's --kubeconfig; KUBECONFIG is read only when no cluster is named";
    match &observed.kubernetes {
        Some(Ok(api_server)) => kubernetes::check(&mut report, options, api_server, agents),
        Some(Err(cause)) => report.fail("api-server", cause, "correct --kubeconfig, or start the API server"),
        None if options.node.cluster => report.unknown("api-server", "there is no kubeconfig", fix),
        None => {}
    }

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

fn clock(report: &mut Findings, whose: &str, skew: Option<Skew>) {
    const FIX: &str = "keep every machine's clock with NTP, as by chrony or systemd-timesyncd";
    let Some(skew) = skew else {
        return report.unknown("clock", format!("{whose} answers carry no date"), "compare `date -u` on both");
    };
    let (seconds, side) = (skew.unsigned_abs(), if skew > 0 { "ahead of" } else { "behind" });
    let apart = format!("{whose} clock is {seconds} s {side} this machine's");
    match seconds {
        ..NOTICEABLE_SKEW => report.ok("clock", format!("{whose} clock agrees with this machine's")),
        NOTICEABLE_SKEW..FATAL_SKEW => report.warn("clock", format!("{apart}, so events seem out of order"), FIX),
        FATAL_SKEW.. => report.fail("clock", format!("{apart}, so new certificates and tokens may be refused"), FIX),
    }
}

/// The major and minor number of `1.11.0`, `v1.34.3+x` or `1.12.0-rc1`.
fn release(version: &str) -> Option<(u32, u32)> {
    let mut numbers = version.trim_start_matches('v').split(|it: char| !it.is_ascii_digit()).map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}
