//! Mesos's ACLs, by their names in `--acls`, and how to tell that one is missing.
//!
//! Mesos refuses a change that its ACLs do not allow, but answers every query: it only leaves out what the principal
//! may not see. So a missing `view_*` ACL has to be worked out from answers that contradict each other.

use std::collections::BTreeSet;
use std::fmt;

use crate::resources::{CPUS, MEM, Resources, Scalar};
use crate::v1::master::call::Type;
use crate::v1::master::response::GetState;
use crate::v1::{FrameworkId, Resource, Role};

/// An ACL that a framework's principal needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Acl {
    RegisterFrameworks,
    RunTasks,
    TeardownFrameworks,
    ViewFrameworks,
    ViewExecutors,
    ViewTasks,
    ViewRoles,
    GetMaintenanceSchedules,
    ReserveResources,
    UnreserveResources,
    CreateVolumes,
    DestroyVolumes,
    ViewFlags,
    AccessSandboxes,
}

impl Acl {
    pub fn name(self) -> &'static str {
        match self {
            Self::RegisterFrameworks => "register_frameworks",
            Self::RunTasks => "run_tasks",
            Self::TeardownFrameworks => "teardown_frameworks",
            Self::ViewFrameworks => "view_frameworks",
            Self::ViewExecutors => "view_executors",
            Self::ViewTasks => "view_tasks",
            Self::ViewRoles => "view_roles",
            Self::GetMaintenanceSchedules => "get_maintenance_schedules",
            Self::ReserveResources => "reserve_resources",
            Self::UnreserveResources => "unreserve_resources",
            Self::CreateVolumes => "create_volumes",
            Self::DestroyVolumes => "destroy_volumes",
            Self::ViewFlags => "view_flags",
            Self::AccessSandboxes => "access_sandboxes",
        }
    }

    /// The ACL without which the master answers this operator call with 403.
    pub(crate) fn of_master_call(call: Type) -> Option<Self> {
        Some(match call {
            Type::Teardown => Self::TeardownFrameworks,
            Type::ReserveResources => Self::ReserveResources,
            Type::UnreserveResources => Self::UnreserveResources,
            Type::CreateVolumes => Self::CreateVolumes,
            Type::DestroyVolumes => Self::DestroyVolumes,
            Type::GetFlags => Self::ViewFlags,
            _ => return None,
        })
    }

    /// Whether it applies to calls of the operator API, which are anonymous without `--authenticate_http_readwrite`.
    pub fn is_for_operators(self) -> bool {
        !matches!(self, Self::RegisterFrameworks | Self::RunTasks)
    }

    /// The way out, for the end of an error message.
    pub fn advice(self) -> String {
        let realm = if self.is_for_operators() { ", and see that --authenticate_http_readwrite is on" } else { "" };
        format!("{}{realm}", self.advice_for("mesolet's principal"))
    }

    /// The rule to add, where more is known of who needs it.
    pub fn advice_for(self, caller: &str) -> String {
        format!("allow {self} for {caller} in --acls, as deploy/mesos-acls.json does")
    }
}

impl fmt::Display for Acl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Whether `roles` has this role and its ancestors, whose reservations it may use. Mesos hides those of a role that it
/// leaves out.
pub fn shows_reservations_of(roles: &[Role], name: &str) -> bool {
    role_and_ancestors(name).all(|wanted| roles.iter().any(|role| role.name == wanted))
}

/// `a` and `a/b`, for `a/b`.
pub fn role_and_ancestors(role: &str) -> impl Iterator<Item = &str> {
    role.match_indices('/').map(|(slash, _)| &role[..slash]).chain([role])
}

/// What the master's answers show of one framework.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Visibility {
    pub missing: BTreeSet<Acl>,
    /// A task of the framework is shown. Until one is, `view_tasks` and `view_executors` may be missing unnoticed.
    pub shows_tasks: bool,
}

impl Visibility {
    /// `subscribed_role` is given by a caller that knows the framework to be subscribed, under that role.
    pub fn of(framework: &FrameworkId, subscribed_role: Option<&str>, state: &GetState, roles: &[Role]) -> Self {
        let mut frameworks = state.get_frameworks.iter().flat_map(|all| &all.frameworks);
        let shown = frameworks.find(|it| it.framework_info.id.as_ref() == Some(framework));
        let mut missing = BTreeSet::new();

        let own_roles = shown.iter().flat_map(|it| &it.framework_info.roles).map(String::as_str);
        if !own_roles.chain(subscribed_role).all(|name| shows_reservations_of(roles, name)) {
            missing.insert(Acl::ViewRoles);
        }
        let Some(shown) = shown else {
            // A role names its frameworks whether or not they may be viewed.
            let exists = subscribed_role.is_some() || roles.iter().any(|role| role.frameworks.contains(framework));
            missing.extend(exists.then_some(Acl::ViewFrameworks));
            return Self { missing, shows_tasks: false };
        };

        // The framework's allocation is never filtered, and is the sum of its executors and its live tasks.
        // Either may have no cpus, or no memory, so only the two together are sure to show it.
        let size =
            |resources: &[Resource]| [CPUS, MEM].into_iter().map(|name| Resources::from(resources).scalar(name)).sum();
        let executors = state.get_executors.iter().flat_map(|all| &all.executors).map(|it| &it.executor_info);
        let executors = executors.filter(|info| info.framework_id.as_ref() == Some(framework));
        let of_executors: Scalar = executors.map(|info| size(&info.resources)).sum();
        let mut tasks = state.get_tasks.iter().flat_map(|all| &all.tasks);
        let shows_tasks = tasks.any(|task| task.framework_id == *framework && task.executor_id.is_some());
        let allocated: Scalar = size(&shown.allocated_resources);
        if of_executors == Scalar::ZERO && allocated > Scalar::ZERO {
            missing.insert(Acl::ViewExecutors);
        } else if allocated > of_executors && !shows_tasks {
            missing.insert(Acl::ViewTasks);
        }
        Self { missing, shows_tasks }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    /// A framework with an executor and a task, of which the master shows the parts that are not `hidden`.
    fn missing(hidden: &[&str], allocated_cpus: f64, subscribed_role: Option<&str>) -> Vec<Acl> {
        let cpus = |value: f64| json!([{"name": "cpus", "type": "SCALAR", "scalar": {"value": value}}]);
        let shown = |part: &str, value: Value| if hidden.contains(&part) { json!([]) } else { json!([value]) };
        let id = json!({"value": "f"});
        let framework = json!({
            "framework_info": {"id": id, "name": "f", "user": "root", "roles": ["web"]},
            "active": true, "connected": true, "recovered": false, "allocated_resources": cpus(allocated_cpus),
        });
        let executor =
            json!({"agent_id": id, "executor_info": {"executor_id": id, "framework_id": id, "resources": cpus(0.1)}});
        let task = json!({
            "name": "t", "task_id": id, "framework_id": id, "executor_id": id, "agent_id": id, "state": "TASK_RUNNING",
        });
        let state = json!({
            "get_frameworks": {"frameworks": shown("framework", framework)},
            "get_executors": {"executors": shown("executor", executor)},
            "get_tasks": {"tasks": shown("task", task)},
        });
        let roles: Vec<Role> =
            from_value(shown("role", json!({"name": "web", "weight": 1, "frameworks": [id]}))).unwrap();
        Vec::from_iter(Visibility::of(&"f".into(), subscribed_role, &from_value(state).unwrap(), &roles).missing)
    }

    #[test]
    fn each_hidden_part_names_its_acl() {
        assert_eq!(missing(&[], 1.1, None), []);
        assert_eq!(missing(&["role"], 1.1, None), [Acl::ViewRoles]);
        assert_eq!(missing(&["executor"], 1.1, None), [Acl::ViewExecutors]);
        assert_eq!(missing(&["task"], 1.1, None), [Acl::ViewTasks]);
        assert_eq!(missing(&["framework", "executor", "task"], 1.1, None), [Acl::ViewFrameworks]);
    }

    #[test]
    fn a_framework_that_runs_nothing_is_not_taken_for_hidden() {
        assert_eq!(missing(&["task"], 0.1, None), []);
        assert_eq!(missing(&["task", "executor"], 0.0, None), []);
    }

    #[test]
    fn only_its_scheduler_can_tell_a_wholly_hidden_framework_from_a_removed_one() {
        let all = ["framework", "executor", "task", "role"];
        assert_eq!(missing(&all, 1.1, None), []);
        assert_eq!(missing(&all, 1.1, Some("web")), [Acl::ViewFrameworks, Acl::ViewRoles]);
    }
}
