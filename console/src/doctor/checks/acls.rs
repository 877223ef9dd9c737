//! Which of Mesos's ACLs the principal lacks: by the `acls` flag where that can be read, else by what answers show.

use mesolet_contract::agent_flags::is_on;
use mesolet_proto::acl::Acl;
use mesolet_proto::acl_rules::{AclRules, Authorizer};
use mesolet_proto::client::{Auth, Settings};

use crate::doctor::observed::{CollectError, ObservedAgent, ObservedMaster, ProbeResults, ProbeTask};
use crate::doctor::{ClusterCheck, Findings, Severity};

const CHECK: &str = "acls";
const ROOT: Option<&str> = Some("root");
/// Not the framework's, but with none there is no cluster.
const REGISTER_AGENTS: &str = "register_agents";
const TURN_ON_REALM: &str = "--authenticate_http_readwrite, without which every call to /api/v1 is anonymous";

/// Each ACL on the master, and what follows without it.
const NEEDS: [(Acl, Severity, &str); 13] = [
    (Acl::RegisterFrameworks, Severity::Failure, "the scheduler cannot subscribe in its role"),
    (Acl::RunTasks, Severity::Failure, "no executor can start as root"),
    (Acl::ViewFrameworks, Severity::Failure, "the master hides the framework, with its executors and tasks"),
    (Acl::ViewExecutors, Severity::Failure, "a restarted scheduler cannot find its executors"),
    (Acl::ViewTasks, Severity::Failure, "a restarted scheduler cannot find its tasks"),
    (Acl::ViewRoles, Severity::Failure, "the master hides what is reserved for the role, and allocated to it"),
    (Acl::GetMaintenanceSchedules, Severity::Warning, "the master hides maintenance windows"),
    (Acl::TeardownFrameworks, Severity::Warning, "`mesolet teardown` is refused"),
    (Acl::ReserveResources, Severity::Warning, "no claim gets disk for a Mesos volume"),
    (Acl::CreateVolumes, Severity::Warning, "no claim gets a Mesos volume"),
    (Acl::DestroyVolumes, Severity::Warning, "a deleted claim's Mesos volume stays"),
    (Acl::UnreserveResources, Severity::Warning, "a deleted claim's disk stays reserved"),
    (Acl::ViewFlags, Severity::Warning, "the master's settings and ACLs cannot be checked"),
];

/// Who Mesos takes a caller for.
#[derive(Clone, Copy)]
enum Caller<'a> {
    Anonymous,
    Named(&'a str),
    /// By a token, whose principal was not given.
    Unnamed,
}

impl<'a> Caller<'a> {
    /// A caller of the operator API, whose credentials count only if Mesos asks for them.
    fn operator(auth: Option<&'a Auth>, authenticates: bool) -> Self {
        let auth = auth.filter(|_| authenticates);
        auth.map_or(Self::Anonymous, |auth| auth.principal().map_or(Self::Unnamed, Self::Named))
    }

    /// A framework is the principal that it names, whether or not it has to prove that.
    fn framework(settings: &'a Settings, master: &ObservedMaster) -> Self {
        let authenticates = master.flag("authenticate_http_frameworks") != Some("false");
        settings.principal().map_or(Self::operator(settings.auth.as_ref(), authenticates), Self::Named)
    }

    /// `None` if that depends on a name that is not known.
    fn has(self, rules: &AclRules, acl: Acl, object: Option<&str>) -> Option<bool> {
        match self {
            Self::Anonymous => Some(rules.allows(acl.name(), None, object)),
            Self::Named(name) => Some(rules.allows(acl.name(), Some(name), object)),
            Self::Unnamed => (!rules.allows_someone(acl.name(), object)).then_some(false),
        }
    }
}

/// What is known of the principal's rights on the master.
pub(super) struct MasterAcls<'a> {
    master: &'a ObservedMaster,
    authorizer: Authorizer,
    probe: Option<&'a Result<ProbeResults, CollectError>>,
    settings: &'a Settings,
    role: &'a str,
}

impl<'a> MasterAcls<'a> {
    pub(super) fn new(
        master: &'a ObservedMaster,
        probe: Option<&'a Result<ProbeResults, CollectError>>,
        settings: &'a Settings,
        role: &'a str,
    ) -> Self {
        let authorizer = master.flags.as_ref().map_or(Authorizer::Unknown, Authorizer::of);
        Self { master, authorizer, probe, settings, role }
    }

    /// Whether any answer of the master may be incomplete.
    pub(super) fn may_filter(&self) -> bool {
        self.authorizer != Authorizer::None
    }

    pub(super) fn refuses_every_agent(&self) -> bool {
        matches!(&self.authorizer, Authorizer::Local(rules) if !rules.allows_someone(REGISTER_AGENTS, None))
    }

    /// `None` if nothing shows it either way.
    pub(super) fn grants(&self, acl: Acl) -> Option<bool> {
        match &self.authorizer {
            Authorizer::None => Some(true),
            Authorizer::Local(rules) => self.by_rules(rules, acl).or_else(|| self.by_answers(acl)),
            Authorizer::Unknown => self.by_answers(acl),
        }
    }

    fn by_rules(&self, rules: &AclRules, acl: Acl) -> Option<bool> {
        let framework = Caller::framework(self.settings, self.master);
        let authenticates = self.master.flag("authenticate_http_readwrite") == Some("true");
        let operator = Caller::operator(self.settings.auth.as_ref(), authenticates);
        match acl {
            Acl::RegisterFrameworks => framework.has(rules, acl, Some(self.role)),
            Acl::RunTasks => framework.has(rules, acl, ROOT),
            Acl::ViewFrameworks | Acl::ViewExecutors | Acl::ViewTasks | Acl::AccessSandboxes => {
                operator.has(rules, acl, ROOT)
            }
            // A role may use what is reserved for its ancestors.
            Acl::ViewRoles => {
                let mut roles = self.role.match_indices('/').map(|(end, _)| &self.role[..end]).chain([self.role]);
                roles.try_fold(true, |all, role| Some(all && operator.has(rules, acl, Some(role))?))
            }
            Acl::ReserveResources | Acl::CreateVolumes => operator.has(rules, acl, Some(self.role)),
            Acl::GetMaintenanceSchedules | Acl::ViewFlags => operator.has(rules, acl, None),
            // These go by the principal that made the framework, the reservation or the volume.
            Acl::TeardownFrameworks | Acl::UnreserveResources | Acl::DestroyVolumes => match framework {
                Caller::Named(owner) => operator.has(rules, acl, Some(owner)),
                Caller::Anonymous => operator.has(rules, acl, None),
                Caller::Unnamed => None,
            },
        }
    }

    fn by_answers(&self, acl: Acl) -> Option<bool> {
        let by_probe = self.probe.and_then(|probe| match probe {
            Ok(results) => results.acl_answers.get(&acl).copied(),
            Err(error) => (error.refused_acl() == Some(acl)).then_some(false),
        });
        by_probe.or(self.master.acl_answers.get(&acl).copied())
    }

    pub(super) fn check(&self, report: &mut Findings) {
        if self.authorizer == Authorizer::None {
            return report.ok(CHECK, "the master has none, so it allows everything");
        }
        if self.refuses_every_agent() {
            let fix = "allow register_agents for the agents' principal in --acls, as deploy/mesos-acls.json does";
            report.fail(CHECK, "the master gives nobody register_agents, so no agent can join", fix);
        }
        // Only a role can have volumes.
        let is_for_volumes = |acl| {
            matches!(acl, Acl::ReserveResources | Acl::UnreserveResources | Acl::CreateVolumes | Acl::DestroyVolumes)
        };
        let (mut open, mut has_all) = (Vec::new(), !self.refuses_every_agent());
        for (acl, severity, cost) in NEEDS.into_iter().filter(|(acl, ..)| self.role != "*" || !is_for_volumes(*acl)) {
            match self.grants(acl) {
                Some(true) => continue,
                Some(false) => {
                    report.add(CHECK, severity, format!("the master refuses {acl}, so {cost}"), Some(self.fix(acl)))
                }
                None => open.push(acl.name()),
            }
            has_all = false;
        }
        if has_all {
            report.ok(CHECK, "the master allows all that the scheduler does");
        } else if !open.is_empty() {
            let way = match self.authorizer {
                Authorizer::Local(_) => "name the token's principal with --principal",
                _ => "compare the master's authorizer with deploy/mesos-acls.json",
            };
            let or_probe = if self.probe.is_none() { "; --probe tries some of them" } else { "" };
            let message = format!("no answer shows whether the master allows {}", open.join(", "));
            report.unknown(CHECK, message, format!("{way}{or_probe}"));
        }
    }

    fn fix(&self, acl: Acl) -> String {
        let rule = self.rule(acl);
        if acl.is_for_operators() && self.master.authenticates_operators == Some(false) {
            format!("start the master with {TURN_ON_REALM}; and {rule}")
        } else if self.settings.auth.is_none() {
            format!("give a --principal and its --secret-file; and {rule}")
        } else {
            rule
        }
    }

    fn rule(&self, acl: Acl) -> String {
        let name = self.settings.principal();
        let caller = name.map_or("mesolet's principal".to_owned(), |name| format!("the principal {name}"));
        match acl {
            Acl::RegisterFrameworks | Acl::ViewRoles | Acl::ReserveResources | Acl::CreateVolumes => {
                acl.advice_for(&format!("{caller} and the role {}", self.role))
            }
            _ => acl.advice_for(&caller),
        }
    }

    /// An agent has ACLs of its own.
    pub(super) fn check_agent(&self, report: &mut Findings, options: &ClusterCheck, agent: &ObservedAgent) {
        let flags = agent.flags.as_ref().ok();
        let has = |flag| flags.is_some_and(|flags| is_on(flags, flag));
        let probed = self.probe.iter().copied().flatten().find_map(|results| results.tasks.get(&agent.name));
        let (mut runs, mut reads) = match probed {
            Some(ProbeTask::Unauthorized { by_agent: true }) => (Some(false), None),
            Some(ProbeTask::Ran(Ok(_))) => (Some(true), Some(true)),
            Some(ProbeTask::Ran(Err(error))) => (Some(true), error.refused_acl().map(|_| false)),
            _ => (None, None),
        };
        match flags.map_or(Authorizer::Unknown, Authorizer::of) {
            Authorizer::None => return,
            // That is among the agent's problems already.
            Authorizer::Local(rules) if !rules.allows_someone(Acl::RunTasks.name(), ROOT) => return,
            Authorizer::Local(rules) => {
                let reader = Caller::operator(self.settings.agent_auth.as_ref(), has("authenticate_http_readwrite"));
                runs = Caller::framework(self.settings, self.master).has(&rules, Acl::RunTasks, ROOT).or(runs);
                reads = reader.has(&rules, Acl::AccessSandboxes, ROOT).or(reads);
            }
            Authorizer::Unknown => {}
        }
        if runs == Some(false) {
            let message = "its own ACLs refuse run_tasks, so no executor can start as root";
            report.fail(CHECK, message, self.rule(Acl::RunTasks));
        }
        if reads == Some(false) {
            let message = "its own ACLs refuse access_sandboxes, so `mesolet run` and --probe cannot read output there";
            let fix = agent_fix(Acl::AccessSandboxes, has("authenticate_http_readwrite"));
            // The scheduler's other way to verify a node's key needs authenticated executors.
            if options.node.cluster && flags.is_some() && !has("authenticate_http_executors") {
                let message = format!("{message}, and its Node gets no certificate");
                report.fail(CHECK, message, fix);
            } else {
                report.warn(CHECK, message, fix);
            }
        }
        match (runs, reads) {
            (Some(true), Some(true)) => report.ok(CHECK, "it allows run_tasks and access_sandboxes"),
            // An agent whose flags cannot be read has a finding about that.
            (None, _) | (Some(true), None) if flags.is_some() => {
                let message = "no answer shows whether it allows both run_tasks and access_sandboxes";
                report.unknown(CHECK, message, "give --probe");
            }
            _ => {}
        }
    }
}

pub(super) fn agent_refuses_flags(report: &mut Findings) {
    let message =
        "its own ACLs refuse view_flags, so neither this check nor the scheduler can tell if its settings work";
    report.warn(CHECK, message, agent_fix(Acl::ViewFlags, false));
}

fn agent_fix(acl: Acl, is_known_to_authenticate: bool) -> String {
    let rule = format!("allow {acl} for the --agent-principal in the agent's --acls, as deploy/mesos-acls.json does");
    if is_known_to_authenticate { rule } else { format!("{rule}; that needs {TURN_ON_REALM}") }
}
