//! Whether the master would let the framework in, and have something to offer it.

use mesolet_proto::client;
use mesolet_proto::resources::{CPUS, MEM, Scalar};

use super::version::mesos_version;
use crate::doctor::error::CollectError;
use crate::doctor::observed::{ObservedAgent, ObservedCluster, ObservedMaster};
use crate::doctor::options::ClusterCheck;
use crate::doctor::report::ReportBuilder;

const GIVE_CREDENTIALS: &str = "give a --principal and a --secret-file that are in the master's --credentials";
const ALLOW_IN_ACLS: &str =
    "let the principal register_frameworks in the role, and run_tasks as root, in the master's --acls";

/// Returns the master if it answered.
pub(super) fn check<'a>(
    report: &mut ReportBuilder,
    options: &ClusterCheck,
    observed: &'a ObservedCluster,
) -> Option<&'a ObservedMaster> {
    match (&observed.master, &options.mesos.client) {
        (Some(Ok(master)), Ok(client)) => {
            let principal = client.principal();
            let subscribed = observed.probe.as_ref().map(|probe| probe.as_ref().map(drop));
            mesos_version(report, "master", &master.version);
            credentials(report, master, principal, subscribed);
            role(report, options, master, subscribed);
            return Some(master);
        }
        (_, Err(cause)) => report.fail("credentials", cause, "make the file readable, or correct its name"),
        (Some(Err(cause)), _) if cause.status() == Some(401) => report.fail("credentials", cause, GIVE_CREDENTIALS),
        (Some(Err(cause @ CollectError::Mesos(client::Error::Plaintext { .. }))), _) => {
            report.fail("credentials", cause, "turn on TLS at the master, with LIBPROCESS_SSL_ENABLED=1");
        }
        (Some(Err(cause)), _) if cause.status() == Some(403) => {
            report.fail(
                "credentials",
                cause,
                "let the principal view frameworks, tasks and roles, in the master's --acls; for the local Mesos, run this as root",
            );
        }
        (Some(Err(cause)), _) => report.fail(
            "master",
            cause,
            "check --master, that a master leads there, and for TLS the https:// and --ca-file",
        ),
        (None, _) => {
            report.unknown("master", "no scheduler has left its master on record", "give --master or --settings")
        }
    }
    None
}

fn flag<'a>(master: &'a ObservedMaster, name: &str) -> Option<&'a str> {
    master.flags.as_ref().ok()?.get(name).map(String::as_str)
}

fn credentials(
    report: &mut ReportBuilder,
    master: &ObservedMaster,
    principal: Option<&str>,
    subscribed: Option<Result<(), &CollectError>>,
) {
    let authenticates = flag(master, "authenticate_http_frameworks").map(|it| it == "true");
    match (subscribed, authenticates, principal) {
        (Some(Err(cause)), ..) if cause.status() == Some(401) => report.fail("credentials", cause, GIVE_CREDENTIALS),
        (_, Some(true), None) => report.fail("credentials", "the master admits no framework without", GIVE_CREDENTIALS),
        (_, Some(false), _) => report.warn(
            "credentials",
            "the master asks frameworks for none, so whoever reaches it can run programs as root on every agent",
            "start it with --authenticate_http_frameworks, --http_framework_authenticators=basic and --credentials",
        ),
        (Some(Ok(())), ..) => {
            report.ok("credentials", format_args!("{} may subscribe", principal.unwrap_or("anybody")))
        }
        (_, _, Some(principal)) if flag(master, "authenticate_http_readwrite") == Some("true") => {
            report.ok("credentials", format_args!("the master knows {principal}"));
        }
        _ => report.unknown("credentials", "only subscribing would show whether the master takes them", "give --probe"),
    }
}

fn role(
    report: &mut ReportBuilder,
    options: &ClusterCheck,
    master: &ObservedMaster,
    subscribed: Option<Result<(), &CollectError>>,
) {
    let role = options.role.as_str();
    let unlisted = |listed: &&str| role != "*" && !listed.split(',').any(|it| it.trim() == role);
    if let Some(listed) = flag(master, "roles").filter(unlisted) {
        let fix = format!("add it to the master's --roles, or choose a --role among {listed}");
        return report.fail("role", format_args!("the master knows no role {role}"), fix);
    }
    if flag(master, "root_submissions") == Some("false") {
        return report.fail(
            "role",
            "the master lets no framework run as root",
            "start it with --root_submissions=true",
        );
    }
    match subscribed {
        Some(Err(cause)) if matches!(cause.status(), Some(400 | 403)) => {
            return report.fail(
                "role",
                format_args!("the master refuses a framework in the role {role}: {cause}"),
                ALLOW_IN_ACLS,
            );
        }
        None if flag(master, "acls").is_some() => {
            report.unknown("role", "only a probe would show what the master's ACLs allow", "give --probe");
        }
        _ => {}
    }

    let kept_for_gpus = |agent: &ObservedAgent| {
        let filtered = flag(master, "filter_gpu_resources") != Some("false");
        filtered && !options.use_gpu_agents && agent.total.scalar("gpus") > Scalar::ZERO
    };
    let (mut cpus, mut memory, mut usable) = (Scalar::ZERO, Scalar::ZERO, 0);
    for agent in master.agents.iter().filter(|agent| agent.active) {
        // A role may use what is reserved for its ancestors.
        let ours = |owner: &str| role.strip_prefix(owner).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'));
        let available = agent.total.filter(|resource| resource.reserved_role().is_none_or(ours));
        if kept_for_gpus(agent) {
            let message = "it has GPUs, so Mesos keeps it for the frameworks that ask for them";
            report.for_agent(&agent.name, |report| {
                report.warn("role", message, "give --use-gpu-agents, if pods should run there")
            });
        } else if available.scalar(CPUS) == Scalar::ZERO || available.scalar(MEM) == Scalar::ZERO {
            let message = format!("it has no cpus or no memory that the role {role} may use");
            let fix = "give the --role that they are reserved for, or leave the agent out with --agent-selector";
            report.for_agent(&agent.name, |report| report.warn("role", message, fix));
        } else {
            (cpus, memory, usable) = (cpus + available.scalar(CPUS), memory + available.scalar(MEM), usable + 1);
        }
    }
    match (usable, master.agents.len(), master.excluded_agents) {
        (0, 0, 0) => report.fail("agent", "the master shows no agent", "start one, with this master as its --master"),
        (0, 0, all) => report.fail(
            "agent",
            format_args!("--agent-selector admits none of the {all} agents"),
            "compare it with their --attributes",
        ),
        (0, ..) => report.fail(
            "role",
            format_args!("no agent has anything to offer the role {role}"),
            "choose another --role, or reserve cpus and memory for this one",
        ),
        (_, all, _) => report.ok(
            "role",
            format_args!(
                "{role} may use {} cpus and {} MiB, on {usable} of {all} agents",
                cpus.to_f64(),
                memory.whole()
            ),
        ),
    }
}
