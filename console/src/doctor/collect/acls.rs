//! What the master's answers show of its ACLs, for when its `acls` flag does not decide.

use mesolet_proto::acl::{Acl, Visibility};
use mesolet_proto::client::MasterClient;
use mesolet_proto::v1::master::response::GetState;
use mesolet_proto::v1::master::{Call, call};
use mesolet_proto::v1::task_status::{Reason, Source};
use mesolet_proto::v1::{FrameworkId, TaskStatus};

use super::with_timeout;
use crate::doctor::ClusterCheck;
use crate::doctor::observed::{AclAnswers, CollectError};

/// What is shown proves an ACL. What is not shown disproves one only if other answers say that it exists.
pub(super) async fn of_master(
    master: &MasterClient,
    options: &ClusterCheck,
    state: &GetState,
    flags_error: Option<&CollectError>,
) -> AclAnswers {
    let mut answers = AclAnswers::new();
    answers
        .extend(flags_error.map_or(Some(true), |it| it.refused_acl().map(|_| false)).map(|has| (Acl::ViewFlags, has)));
    let schedule = with_timeout(master.call(call::Type::GetMaintenanceSchedule)).await;
    if schedule.is_ok_and(|it| it.get_maintenance_schedule.is_some_and(|it| !it.schedule.windows.is_empty())) {
        answers.insert(Acl::GetMaintenanceSchedules, true);
    }
    let Ok(roles) = with_timeout(master.roles()).await else { return answers };
    if roles.iter().any(|role| role.name == options.role) {
        answers.insert(Acl::ViewRoles, true);
    }
    let mut frameworks = state.get_frameworks.iter().flat_map(|all| &all.frameworks).map(|it| &it.framework_info);
    let shown = frameworks.find(|info| match &options.framework_id {
        Some(id) => info.id.as_ref() == Some(id),
        None => info.name == options.framework_name && info.user == "root",
    });
    let Some(id) = options.framework_id.as_ref().or(shown.and_then(|info| info.id.as_ref())) else { return answers };
    let visibility = Visibility::of(id, None, state, &roles);
    let mut executors = state.get_executors.iter().flat_map(|all| &all.executors);
    let shows_executors = executors.any(|it| it.executor_info.framework_id.as_ref() == Some(id));
    let seen = [
        (Acl::ViewFrameworks, shown.is_some()),
        (Acl::ViewExecutors, shows_executors),
        (Acl::ViewTasks, visibility.shows_tasks),
    ];
    answers.extend(seen.into_iter().filter(|(_, is_seen)| *is_seen));
    // The framework may be in another role than the one that is checked.
    let is_in_role = shown.is_some_and(|info| info.roles.contains(&options.role));
    let missing = visibility.missing.into_iter().filter(|acl| *acl != Acl::ViewRoles || is_in_role);
    answers.extend(missing.map(|acl| (acl, false)));
    answers
}

/// `statuses` are the terminal ones of the probe's tasks. It ends by tearing the probe's own framework down.
pub(super) async fn of_probe(
    master: &MasterClient,
    framework: &FrameworkId,
    role: &str,
    statuses: &[&TaskStatus],
) -> AclAnswers {
    let mut answers = AclAnswers::from([(Acl::RegisterFrameworks, true)]);
    let reached_agent = statuses.iter().any(|status| status.source() != Source::Master);
    if reached_agent || statuses.iter().any(|status| status.reason == Some(Reason::TaskUnauthorized.into())) {
        answers.insert(Acl::RunTasks, reached_agent);
    }
    // The master keeps no executor for a command task, so the probe shows nothing about `view_executors`.
    if let Ok((state, visibility)) = master.state_of(framework, Some(role)).await {
        answers.extend([Acl::ViewFrameworks, Acl::ViewRoles].map(|acl| (acl, !visibility.missing.contains(&acl))));
        if reached_agent && !visibility.missing.contains(&Acl::ViewFrameworks) {
            let mut tasks = state.get_tasks.iter().flat_map(|all| all.tasks.iter().chain(&all.completed_tasks));
            answers.insert(Acl::ViewTasks, tasks.any(|task| task.framework_id == *framework));
        }
    }
    let teardown = Some(call::Teardown { framework_id: framework.clone() });
    let answer = with_timeout(master.call(Call { teardown, ..call::Type::Teardown.into() })).await;
    let allowed = answer.map_or_else(|error| error.refused_acl().map(|_| false), |_| Some(true));
    answers.extend(allowed.map(|allowed| (Acl::TeardownFrameworks, allowed)));
    answers
}
