//! What each release of Mesos lacks of what mesolet uses, and what that costs.

use mesolet_contract::agent_flags::is_clusterd;

use super::release;
use crate::doctor::Findings;
use crate::doctor::observed::Flags;

/// The first release with offer constraints, and Apache's last.
pub(super) const LAST_APACHE: (u32, u32) = (1, 11);
/// The first release that drains agents.
const OLDEST_SUPPORTED: (u32, u32) = (1, 9);
/// The first release with refined reservations and `share_pid_namespace`.
const OLDEST_USABLE: (u32, u32) = (1, 4);
const UPGRADE: &str = "upgrade to Mesos 1.11, or to Clusterd";
const NO_CONSTRAINTS: &str =
    "has no offer constraints, so the scheduler is offered the agents that --agent-selector leaves out, and declines";

pub(super) fn master(report: &mut Findings, version: &str, flags: Option<&Flags>) {
    let Some((name, release)) = supported(report, "master", version, flags) else { return };
    match release {
        OLDEST_SUPPORTED => {
            report.ok("master", format!("{name}, which {NO_CONSTRAINTS}"));
            let message = format!("{name} takes REACTIVATE_AGENT during a drain, and the agent then drops new pods");
            report.warn("master", message, format!("reactivate an agent only once it is DRAINED; or {UPGRADE}"));
            let message = format!("{name} does nothing else while it answers the scheduler's queries for its state");
            report.warn("master", message, format!("with thousands of tasks, {UPGRADE}"));
        }
        _ if release < LAST_APACHE => report.ok("master", format!("{name}, which {NO_CONSTRAINTS}")),
        _ => report.ok("master", name),
    }
}

pub(super) fn agent(report: &mut Findings, version: &str, flags: Option<&Flags>) {
    let Some((name, release)) = supported(report, "agent", version, flags) else { return };
    if release == OLDEST_SUPPORTED {
        report.ok("agent", format!("{name}, which has no domain socket, so executors reach it over TCP"));
        let message = format!(
            "{name}, if drained while it runs nothing, drops the first task after its reactivation, and that pod is \
             launched again"
        );
        report.warn("agent", message, UPGRADE);
    } else {
        report.ok("agent", name);
    }
}

/// The name and release of a supported Mesos. Any other is reported.
fn supported(report: &mut Findings, check: &str, version: &str, flags: Option<&Flags>) -> Option<(String, (u32, u32))> {
    let name =
        if flags.is_some_and(is_clusterd) { format!("Clusterd (Mesos {version})") } else { format!("Mesos {version}") };
    match release(version) {
        Some(release) if release >= OLDEST_SUPPORTED => return Some((name, release)),
        Some(release) if release >= OLDEST_USABLE => {
            let message =
                format!("{name} cannot drain agents, and is older than 1.9, the oldest that mesolet supports");
            report.warn(check, message, UPGRADE);
        }
        Some(_) => report.fail(check, format!("{name} lacks what mesolet asks for on subscribing"), UPGRADE),
        None => report.unknown(check, format!("{version:?} is not a version"), "make sure that it is 1.9 or later"),
    }
    None
}
