//! Whether the master would let the framework in, and have something to offer it.

use mesolet_proto::resources::{CPUS, MEM, Scalar};

use super::mesos_version;
use crate::SchedulerPlan;
use crate::facts::{Agent, Cluster, Master, Trouble};
use crate::report::Notes;

const GIVE_CREDENTIALS: &str = "give a --principal and a --secret-file that are in the master's --credentials";
const ALLOW: &str = "let the principal register_frameworks in the role, and run_tasks as root, in the master's --acls";

/// Returns the master if it answered.
pub(super) fn judge<'a>(notes: &mut Notes, plan: &SchedulerPlan, facts: &'a Cluster) -> Option<&'a Master> {
    match (&facts.master, &plan.mesos.client) {
        (Some(Ok(master)), Ok(client)) => {
            let principal = client.principal();
            let subscribed = facts.probe.as_ref().map(|probe| probe.as_ref().map(drop));
            mesos_version(notes, "master", &master.version);
            credentials(notes, master, principal, subscribed);
            role(notes, plan, master, subscribed);
            return Some(master);
        }
        (_, Err(cause)) => notes.fail("credentials", cause, "make the file readable, or correct its name"),
        (Some(Err(Trouble { status: Some(401), cause, .. })), _) => notes.fail("credentials", cause, GIVE_CREDENTIALS),
        (Some(Err(Trouble { plaintext: true, cause, .. })), _) => {
            notes.fail("credentials", cause, "turn on TLS at the master, with LIBPROCESS_SSL_ENABLED=1");
        }
        (Some(Err(Trouble { status: Some(403), cause, .. })), _) => {
            notes.fail(
                "credentials",
                cause,
                "let the principal view frameworks, tasks and roles, in the master's --acls; for the local Mesos, run this as root",
            );
        }
        (Some(Err(trouble)), _) => notes.fail(
            "master",
            &trouble.cause,
            "check --master, that a master leads there, and for TLS the https:// and --ca-file",
        ),
        (None, _) => {
            notes.unknown("master", "no scheduler has left its master on record", "give --master or --settings")
        }
    }
    None
}

fn flag<'a>(master: &'a Master, name: &str) -> Option<&'a str> {
    master.flags.as_ref().ok()?.get(name).map(String::as_str)
}

fn credentials(notes: &mut Notes, master: &Master, principal: Option<&str>, subscribed: Option<Result<(), &Trouble>>) {
    let asks = flag(master, "authenticate_http_frameworks").map(|it| it == "true");
    match (subscribed, asks, principal) {
        (Some(Err(Trouble { status: Some(401), cause, .. })), ..) => notes.fail("credentials", cause, GIVE_CREDENTIALS),
        (_, Some(true), None) => notes.fail("credentials", "the master admits no framework without", GIVE_CREDENTIALS),
        (_, Some(false), _) => notes.warn(
            "credentials",
            "the master asks frameworks for none, so whoever reaches it can run programs as root on every agent",
            "start it with --authenticate_http_frameworks, --http_framework_authenticators=basic and --credentials",
        ),
        (Some(Ok(())), ..) => notes.ok("credentials", format_args!("{} may subscribe", principal.unwrap_or("anybody"))),
        (_, _, Some(principal)) if flag(master, "authenticate_http_readwrite") == Some("true") => {
            notes.ok("credentials", format_args!("the master knows {principal}"));
        }
        _ => notes.unknown("credentials", "only subscribing would show whether the master takes them", "give --probe"),
    }
}

fn role(notes: &mut Notes, plan: &SchedulerPlan, master: &Master, subscribed: Option<Result<(), &Trouble>>) {
    let role = plan.role.as_str();
    let unlisted = |listed: &&str| role != "*" && !listed.split(',').any(|it| it.trim() == role);
    if let Some(listed) = flag(master, "roles").filter(unlisted) {
        let fix = format!("add it to the master's --roles, or choose a --role among {listed}");
        return notes.fail("role", format_args!("the master knows no role {role}"), fix);
    }
    if flag(master, "root_submissions") == Some("false") {
        return notes.fail("role", "the master lets no framework run as root", "start it with --root_submissions=true");
    }
    match subscribed {
        Some(Err(Trouble { status: Some(400 | 403), cause, .. })) => {
            return notes.fail(
                "role",
                format_args!("the master refuses a framework in the role {role}: {cause}"),
                ALLOW,
            );
        }
        None if flag(master, "acls").is_some() => {
            notes.unknown("role", "only a trial would show what the master's ACLs allow", "give --probe");
        }
        _ => {}
    }

    let kept_for_gpus = |agent: &Agent| {
        let filtered = flag(master, "filter_gpu_resources") != Some("false");
        filtered && !plan.use_gpu_agents && agent.total.scalar("gpus") > Scalar::ZERO
    };
    let (mut cpus, mut memory, mut usable) = (Scalar::ZERO, Scalar::ZERO, 0);
    for agent in master.agents.iter().filter(|agent| agent.active) {
        // A role may use what is reserved for those above it.
        let ours = |owner: &str| role.strip_prefix(owner).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'));
        let open = agent.total.filter(|resource| resource.reserved_role().is_none_or(ours));
        if kept_for_gpus(agent) {
            let message = "it has GPUs, so Mesos keeps it for the frameworks that ask for them";
            notes.about(&agent.name, |notes| {
                notes.warn("role", message, "give --use-gpu-agents, if pods should run there")
            });
        } else if open.scalar(CPUS) == Scalar::ZERO || open.scalar(MEM) == Scalar::ZERO {
            let message = format!("it has no cpus or no memory that the role {role} may use");
            let fix = "give the --role that they are reserved for, or leave the agent out with --agent-selector";
            notes.about(&agent.name, |notes| notes.warn("role", message, fix));
        } else {
            (cpus, memory, usable) = (cpus + open.scalar(CPUS), memory + open.scalar(MEM), usable + 1);
        }
    }
    match (usable, master.agents.len(), master.passed_over) {
        (0, 0, 0) => notes.fail("agent", "the master shows no agent", "start one, with this master as its --master"),
        (0, 0, all) => notes.fail(
            "agent",
            format_args!("--agent-selector admits none of the {all} agents"),
            "compare it with their --attributes",
        ),
        (0, ..) => notes.fail(
            "role",
            format_args!("no agent has anything to offer the role {role}"),
            "choose another --role, or reserve cpus and memory for this one",
        ),
        (_, all, _) => notes.ok(
            "role",
            format_args!(
                "{role} may use {} cpus and {} MiB, on {usable} of {all} agents",
                cpus.to_f64(),
                memory.whole()
            ),
        ),
    }
}
