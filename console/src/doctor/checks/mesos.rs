//! Whether the master would accept the framework and make it offers.

use mesolet_proto::acl::Acl;
use mesolet_proto::client::{self, Settings};
use mesolet_proto::resources::{CPUS, MEM, Scalar};

use super::acls::MasterAcls;
use super::version;
use crate::doctor::observed::{CollectError, ObservedCluster, ObservedMaster, Withheld};
use crate::doctor::{ClusterCheck, Findings};

const GIVE_CREDENTIALS: &str = "give a --principal and a --secret-file that are in the master's --credentials, or a \
                                --token-file that its authenticator takes";
const CHECK_MASTER: &str = "check --master, that a master leads there, and for TLS the https:// and --ca-file";
/// No ACL refuses a query; it only filters the answer.
const BE_TRUSTED: &str = "give a token that names a principal; for the local Mesos, run this as root";

/// Whether the probe's framework could subscribe. `None` with no probe.
type Subscribed<'a> = Option<Result<(), &'a CollectError>>;

/// `acls` is given if the master has answered.
pub(super) fn master(
    report: &mut Findings,
    options: &ClusterCheck,
    observed: &ObservedCluster,
    acls: Option<&MasterAcls>,
) {
    match (&observed.master, &options.mesos.client) {
        (Some(Ok(master)), Ok(client)) => {
            let subscribed = observed.probe.as_ref().map(|probe| probe.as_ref().map(drop));
            version::master(report, &master.version, master.flags.as_ref().ok());
            credentials(report, master, client, subscribed);
            reservation_principal(report, options, master, client);
            if let Some(acls) = acls {
                acls.check(report);
                if accepts_role(report, &options.role, master, acls, subscribed) {
                    offers(report, options, master, acls);
                }
            }
        }
        (_, Err(cause)) => {
            report.fail("credentials", cause, "correct the name, the permissions or the contents of that file")
        }
        (Some(Err(cause)), _) if cause.status() == Some(401) => report.fail("credentials", cause, GIVE_CREDENTIALS),
        (Some(Err(cause @ CollectError::Mesos(client::Error::Plaintext { .. }))), _) => {
            let fix = "write https:// in --master, and if the master has no TLS, give it LIBPROCESS_SSL_ENABLED=1";
            report.fail("credentials", cause, fix);
        }
        (Some(Err(cause)), _) if cause.status() == Some(403) => report.fail("credentials", cause, BE_TRUSTED),
        (Some(Err(cause)), _) => report.fail("master", cause, CHECK_MASTER),
        (None, _) => {
            report.unknown("master", "no scheduler has left its master on record", "give --master or --settings")
        }
    }
}

fn credentials(report: &mut Findings, master: &ObservedMaster, client: &Settings, subscribed: Subscribed) {
    let authenticates = master.flag("authenticate_http_frameworks").map(|it| it == "true");
    let caller = client.auth.as_ref().map(|auth| auth.principal().unwrap_or("the token's principal"));
    match (subscribed, authenticates, caller) {
        (Some(Err(cause)), ..) if cause.status() == Some(401) => report.fail("credentials", cause, GIVE_CREDENTIALS),
        (_, Some(true), None) => report.fail("credentials", "the master admits no framework without", GIVE_CREDENTIALS),
        (_, Some(false), _) => report.warn(
            "credentials",
            "the master asks frameworks for none, so whoever reaches it can run programs as root on every agent",
            "start it with --authenticate_http_frameworks, --http_framework_authenticators=basic and --credentials; \
             and with --authenticate_http_readwrite, which guards all of /api/v1",
        ),
        (Some(Ok(())), ..) => report.ok("credentials", format!("{} may subscribe", caller.unwrap_or("anybody"))),
        (_, _, Some(caller)) if master.authenticates_operators == Some(true) => {
            report.ok("credentials", format!("the master knows {caller}"));
        }
        _ => report.unknown("credentials", "only subscribing would show whether the master takes them", "give --probe"),
    }
}

fn reservation_principal(report: &mut Findings, options: &ClusterCheck, master: &ObservedMaster, client: &Settings) {
    let is_unnamed = client.auth.is_some() && client.principal().is_none();
    if is_unnamed && options.role != "*" && master.authenticates_operators == Some(true) {
        let message = "the master refuses a reservation that does not name its principal, so no claim gets a volume";
        report.warn("credentials", message, "give the token's --principal");
    }
}

fn accepts_role(
    report: &mut Findings,
    role: &str,
    master: &ObservedMaster,
    acls: &MasterAcls,
    subscribed: Subscribed,
) -> bool {
    let unlisted = |listed: &&str| role != "*" && !listed.split(',').any(|it| it.trim() == role);
    if let Some(listed) = master.flag("roles").filter(unlisted) {
        let fix = format!("add it to the master's --roles, or choose a --role among {listed}");
        report.fail("role", format!("the master knows no role {role}"), fix);
    } else if master.flag("root_submissions") == Some("false") {
        report.fail("role", "the master lets no framework run as root", "start it with --root_submissions=true");
    } else if acls.grants(Acl::RegisterFrameworks) == Some(false) {
        // That is a finding about the ACLs.
    } else if let Some(Err(cause)) = subscribed
        && matches!(cause.status(), Some(400 | 403))
    {
        let fix = "correct --role or --principal, or the flag of the master that it names";
        report.fail("role", format!("the master refuses a framework in the role {role}: {cause}"), fix);
    } else {
        return true;
    }
    false
}

fn offers(report: &mut Findings, options: &ClusterCheck, master: &ObservedMaster, acls: &MasterAcls) {
    let role = options.role.as_str();
    // Only reservations can be hidden, and `*` has none.
    let may_be_hidden = role != "*" && acls.grants(Acl::ViewRoles) != Some(true);
    let (mut cpus, mut memory, mut usable, mut withheld) = (Scalar::ZERO, Scalar::ZERO, 0, 0);
    for agent in master.agents.iter().filter(|agent| agent.active) {
        // A role may use what is reserved for its ancestors.
        let ours = |owner: &str| role.strip_prefix(owner).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'));
        let available = agent.total.filter(|resource| resource.reserved_role().is_none_or(ours));
        if let Some(cause) = master.withholds(agent, options) {
            let (cause, flag) = match cause {
                Withheld::Gpus => ("it has GPUs".to_owned(), "--use-gpu-agents"),
                Withheld::Region(name) => {
                    (format!("it is in the region {name}, not the master's"), "--use-remote-agents")
                }
            };
            let message = format!("{cause}, so Mesos keeps it for the frameworks that ask");
            let fix = format!("give {flag}, if pods should run there");
            report.for_agent(&agent.name, |report| report.warn("role", message, fix));
            withheld += 1;
        } else if available.scalar(CPUS) > Scalar::ZERO && available.scalar(MEM) > Scalar::ZERO {
            (cpus, memory, usable) = (cpus + available.scalar(CPUS), memory + available.scalar(MEM), usable + 1);
        } else if !may_be_hidden {
            let message = format!("it has no cpus or no memory that the role {role} may use");
            let fix = "give the --role that they are reserved for, or leave the agent out with --agent-selector";
            report.for_agent(&agent.name, |report| report.warn("role", message, fix));
        }
    }
    let (all, excluded) = (master.agents.len(), master.excluded_agents);
    let active = master.agents.iter().filter(|agent| agent.active).count();
    if all > 0 && active == 0 {
        report.fail("agent", "no agent is active", "start or reactivate one");
    } else if all > 0 && withheld == active {
        report.fail("role", "Mesos offers the framework none of the agents", "give the flags that those agents need");
    } else if all > 0 && may_be_hidden {
        report.unknown("role", format!("the master may hide what is reserved for {role}"), Acl::ViewRoles.advice());
    } else if usable > 0 {
        let (cpus, memory) = (cpus.to_f64(), memory.whole());
        report.ok("role", format!("{role} may use {cpus} cpus and {memory} MiB, on {usable} of {all} agents"));
    } else if all > 0 {
        let fix = "choose another --role, or reserve cpus and memory for this one";
        report.fail("role", format!("no agent has anything to offer the role {role}"), fix);
    } else if excluded > 0 {
        let fix = "compare it with their --attributes";
        report.fail("agent", format!("--agent-selector admits none of the {excluded} agents"), fix);
    } else if !acls.refuses_every_agent() {
        let principal = " and a principal that has register_agents, and for any static reservation reserve_resources";
        let and_acl = if acls.may_filter() { principal } else { "" };
        let fix = format!("start one, with this master as its --master{and_acl}");
        report.fail("agent", "the master shows no agent", fix);
    }
}
