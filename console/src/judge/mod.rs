//! Facts in, findings out. Nothing here asks or changes anything.

mod agent;
mod executor;
mod kubernetes;
mod machine;
mod master;
#[cfg(test)]
mod tests;

use crate::facts::{Cluster, Machine, Skew};
use crate::report::Notes;
use crate::{NodePlan, Report, SchedulerPlan};

/// Below this nobody notices.
const NOTICEABLE_SKEW: u64 = 5;
/// The cluster's signer backdates certificates by this much.
const FATAL_SKEW: u64 = 300;

pub(crate) fn node(plan: &NodePlan, facts: &Machine) -> Report {
    let mut notes = Notes::default();
    machine::judge(&mut notes, plan, facts);
    match &facts.agent {
        Some(Ok(own)) => {
            agent::judge(&mut notes, own, plan.cluster.then(|| agent::NodePorts::of(facts.node_ports, None)))
        }
        Some(Err(trouble)) if trouble.status.is_some() => {
            notes.unknown(
                "agent",
                &trouble.cause,
                "give --agent-principal and --agent-secret-file of someone who may view it",
            );
        }
        Some(Err(trouble)) => notes.warn(
            "agent",
            format_args!("no Mesos agent answers on this machine: {}", trouble.cause),
            "start mesos-agent, or give its address with --agent; `mesolet run` and `mesolet local` need none",
        ),
        None => {}
    }
    match &facts.master_skew {
        Some(Ok(skew)) => clock(&mut notes, "the master's", *skew),
        Some(Err(trouble)) => notes.unknown("clock", &trouble.cause, "check --master, and the credentials for it"),
        None => {}
    }
    notes.finish()
}

pub(crate) fn scheduler(plan: &SchedulerPlan, facts: &Cluster) -> Report {
    let mut notes = Notes::default();
    let master = master::judge(&mut notes, plan, facts);
    let agents = master.map_or(&[][..], |master| &master.agents);
    let api_server = facts.kubernetes.iter().flatten().next();
    let api_server_flags = api_server.and_then(|it| it.api_server_flags.as_ref());
    let node_ports = plan.node.cluster.then(|| agent::NodePorts::of(plan.mesos.node_ports, api_server_flags));
    for listed in agents {
        notes.about(&listed.name, |notes| agent::judge(notes, listed, node_ports));
    }
    if master.is_some() {
        executor::judge(&mut notes, plan, facts, agents);
    }
    kubernetes::judge(&mut notes, plan, facts.kubernetes.as_ref(), agents);

    master.into_iter().for_each(|master| clock(&mut notes, "the master's", master.skew));
    api_server.into_iter().for_each(|api_server| clock(&mut notes, "the API server's", api_server.skew));
    for listed in agents.iter().filter(|agent| agent.skew.is_some()) {
        notes.about(&listed.name, |notes| clock(notes, "the agent's", listed.skew));
    }
    notes.finish()
}

fn clock(notes: &mut Notes, whose: &str, skew: Option<Skew>) {
    const FIX: &str = "keep every machine's clock with NTP, as by chrony or systemd-timesyncd";
    let Some(skew) = skew else {
        return notes.unknown("clock", format_args!("{whose} answers carry no date"), "compare `date -u` on both");
    };
    let (seconds, side) = (skew.unsigned_abs(), if skew > 0 { "ahead of" } else { "behind" });
    let apart = format!("{whose} clock is {seconds} s {side} this machine's");
    match seconds {
        ..NOTICEABLE_SKEW => notes.ok("clock", format_args!("{whose} clock agrees with this machine's")),
        NOTICEABLE_SKEW..FATAL_SKEW => notes.warn("clock", format_args!("{apart}, so events seem out of order"), FIX),
        FATAL_SKEW.. => {
            notes.fail("clock", format_args!("{apart}, so new certificates and tokens may be refused"), FIX)
        }
    }
}

/// Major and minor, of `1.11.0`, `v1.34.3+x` or `1.12.0-rc1`.
fn release(version: &str) -> Option<(u32, u32)> {
    let mut numbers = version.trim_start_matches('v').split(|it: char| !it.is_ascii_digit()).map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

/// Offer constraints came with it, and it is Apache's last.
const GOOD_MESOS: (u32, u32) = (1, 11);
/// Refined reservations and `share_pid_namespace` came with it.
const OLDEST_MESOS: (u32, u32) = (1, 4);

fn mesos_version(notes: &mut Notes, check: &str, version: &str) {
    const FIX: &str = "upgrade to Mesos 1.11, or to Clusterd";
    match release(version) {
        Some(release) if release >= GOOD_MESOS => notes.ok(check, format_args!("Mesos {version}")),
        Some(release) if release >= OLDEST_MESOS => {
            notes.warn(check, format_args!("Mesos {version} is older than 1.11, which mesolet is written for"), FIX);
        }
        Some(_) => notes.fail(check, format_args!("Mesos {version} lacks what mesolet asks for on subscribing"), FIX),
        None => {
            notes.unknown(check, format_args!("{version:?} is not a version"), "make sure that it is 1.11 or later")
        }
    }
}
