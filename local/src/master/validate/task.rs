//! Validation of a task or a task group, and of its executor.

use mesolet_proto::InvalidId;
use mesolet_proto::resources::{CPUS, DISK, MEM, Resources, Scalar};
use mesolet_proto::v1::environment::variable;
use mesolet_proto::v1::{
    AgentId, CommandInfo, ContainerInfo, DurationInfo, ExecutorInfo, FrameworkId, HealthCheck, TaskId, TaskInfo,
    container_info, executor_info, health_check,
};

use super::require;
use super::resources::{ResourceError, check_resources, check_unique_volumes, normalize};

#[derive(Debug, thiserror::Error)]
pub(in crate::master) enum LaunchError {
    #[error("Task should have at least one (but not both) of CommandInfo or ExecutorInfo present")]
    CommandOrExecutor,
    #[error("'ExecutorInfo.type' must be 'CUSTOM'")]
    ExecutorNotCustom,
    #[error("Only tasks in a task group may have 'share_cgroups' set to 'false'")]
    OwnCgroupsOutsideGroup,
    #[error("Task group has a duplicate ID")]
    DuplicateIdInGroup,
    #[error("Limits in a task group need 'share_cgroups' false")]
    LimitsWithSharedCgroups,
    #[error("'share_cgroups' must be the same for all tasks in a group")]
    MixedShareCgroups,
    #[error("The local Mesos does not implement the default executor")]
    DefaultExecutor,
    #[error("'ExecutorInfo.type' must be set")]
    NoExecutorType,
    #[error("Executor uses less CPUs than the minimum required (0.01)")]
    ExecutorCpus,
    #[error("Executor uses less memory than the minimum required (32MB)")]
    ExecutorMemory,
    #[error("Executor uses no disk")]
    ExecutorDisk,
    #[error("There are overlapping resources in the task resources and executor resources")]
    OverlappingResources,
    #[error("Task uses no resources")]
    NoResources,
    #[error("Only cpus and mem may be included in a task's resource limits")]
    UnsupportedLimit,
    #[error("'ExecutorInfo.command' must be set")]
    NoExecutorCommand,
    #[error("ExecutorInfo has an invalid FrameworkID")]
    WrongFrameworkId,
    #[error("ExecutorInfo is not compatible with existing ExecutorInfo with same ExecutorID")]
    IncompatibleExecutor,
    #[error("The 'share_cgroups' field cannot be set to 'true' on executor containers")]
    ExecutorSharesCgroups,
    #[error("Invalid volume: Only one of them should be set: 'host_path', 'image' and 'source'")]
    VolumeSource,
    #[error("DockerInfo 'docker' is not set for DOCKER typed ContainerInfo")]
    NoDockerInfo,
    #[error("HealthCheck must specify 'type', and a valid check of that type")]
    IncompleteHealthCheck,
    #[error("Expecting its times to be non-negative")]
    NegativeHealthCheckTime,
    #[error("The `id` field cannot be set on a launch")]
    OperationId,
    #[error("The agent is gone")]
    AgentGone,
    #[error("Task has duplicate ID: {0}")]
    DuplicateId(TaskId),
    #[error("Task reuses the ID of an unreachable task: {0}")]
    UnreachableId(TaskId),
    #[error("Task uses invalid agent {named} while agent {expected} is expected")]
    WrongAgent { named: AgentId, expected: AgentId },
    #[error("The `ExecutorInfo` of task '{0}' is different from the group's")]
    ExecutorDiffersFromGroup(TaskId),
    #[error("Total resources {total} required by task and its executor is more than available {offered}")]
    Insufficient { total: Resources, offered: Resources },
    #[error("When a {0} limit is specified, a request must also be specified")]
    LimitWithoutRequest(String),
    #[error("The {0} limit must be greater than or equal to the {0} request")]
    LimitBelowRequest(String),
    #[error("{field} must be non-negative")]
    NegativeDuration { field: &'static str },
    #[error("Environment variable '{0}' must have a value or a secret, as its type says")]
    Variable(String),
    #[error(transparent)]
    Id(#[from] InvalidId),
    #[error(transparent)]
    Resources(#[from] ResourceError),
    #[error("Task '{task}' is invalid: {cause}")]
    InGroup { task: TaskId, cause: Box<Self> },
    /// `context` names the part of the task or executor that is invalid.
    #[error("{context}: {cause}")]
    Nested { context: &'static str, cause: Box<Self> },
}

/// What a launch is validated against.
pub(in crate::master) struct LaunchContext<'a> {
    pub framework: &'a FrameworkId,
    pub agent: &'a AgentId,
    /// The executor with the same ID that already runs on the agent.
    pub running: Option<&'a ExecutorInfo>,
    pub offered: &'a Resources,
}

/// Normalizes the resources of the executors and of the tasks.
pub(in crate::master) fn normalize_launch(
    tasks: &mut [TaskInfo],
    group_executor: Option<&mut ExecutorInfo>,
    role: &str,
) -> Result<(), LaunchError> {
    let executors = tasks.iter_mut().filter_map(|task| task.executor.as_mut()).chain(group_executor);
    normalize(executors.flat_map(|executor| &mut executor.resources), Some(role))?;
    Ok(normalize(tasks.iter_mut().flat_map(|task| &mut task.resources), Some(role))?)
}

/// Returns the resources that the launch takes from the offer.
pub(in crate::master) fn check_single(info: &TaskInfo, context: &LaunchContext<'_>) -> Result<Resources, LaunchError> {
    check_task(info, context)?;
    require(info.executor.is_some() != info.command.is_some(), LaunchError::CommandOrExecutor)?;
    if let Some(info) = &info.executor {
        check_executor(info, context)?;
        let custom = info.r#type.is_none() || info.r#type() == executor_info::Type::Custom;
        require(custom, LaunchError::ExecutorNotCustom)?;
    }
    require(share_cgroups(&info.container) != Some(false), LaunchError::OwnCgroupsOutsideGroup)?;
    required_resources(std::slice::from_ref(info), context)
}

pub(in crate::master) fn check_group(
    tasks: &[TaskInfo],
    info: &ExecutorInfo,
    context: &LaunchContext<'_>,
) -> Result<Resources, LaunchError> {
    for (index, member) in tasks.iter().enumerate() {
        check_task(member, context)
            .map_err(|cause| LaunchError::InGroup { task: member.task_id.clone(), cause: cause.into() })?;
        require(tasks[..index].iter().all(|other| other.task_id != member.task_id), LaunchError::DuplicateIdInGroup)?;
        let same = member.executor.as_ref().is_some_and(|own| same_executor(own, info));
        require(same, LaunchError::ExecutorDiffersFromGroup(member.task_id.clone()))?;
        let has_own_cgroups = |task: &TaskInfo| share_cgroups(&task.container) == Some(false);
        require(member.limits.is_empty() || has_own_cgroups(member), LaunchError::LimitsWithSharedCgroups)?;
        require(has_own_cgroups(member) == has_own_cgroups(&tasks[0]), LaunchError::MixedShareCgroups)?;
    }
    require(info.r#type() != executor_info::Type::Default, LaunchError::DefaultExecutor)?;
    check_executor(info, context)?;
    require(info.r#type() == executor_info::Type::Custom, LaunchError::NoExecutorType)?;
    let own = Resources::from(&info.resources[..]);
    require(own.scalar(CPUS) >= Scalar::from_milli(10), LaunchError::ExecutorCpus)?;
    require(own.scalar(MEM) >= Scalar::from_whole(32), LaunchError::ExecutorMemory)?;
    require(own.scalar(DISK) > Scalar::ZERO, LaunchError::ExecutorDisk)?;
    required_resources(tasks, context)
}

fn required_resources(tasks: &[TaskInfo], context: &LaunchContext<'_>) -> Result<Resources, LaunchError> {
    let executor = tasks.first().and_then(|task| task.executor.as_ref()).map_or(&[][..], |it| &it.resources);
    let parts = || tasks.iter().map(|task| &task.resources[..]).chain([executor]);
    within("Task and its executor use duplicate persistence ID", check_unique_volumes(parts().flatten()))?;
    let mut total = Resources::default();
    for part in parts().map(Resources::from) {
        let ranges_and_sets = part.filter(|resource| resource.scalar.is_none());
        let disjoint = ranges_and_sets.clone() - &total == ranges_and_sets;
        require(disjoint, LaunchError::OverlappingResources)?;
        total += part;
    }
    if context.running.is_some() {
        total -= Resources::from(executor);
    }
    if !context.offered.contains(&total) {
        return Err(LaunchError::Insufficient { total, offered: context.offered.clone() });
    }
    Ok(total)
}

fn within(context: &'static str, result: Result<(), impl Into<LaunchError>>) -> Result<(), LaunchError> {
    result.map_err(|cause| LaunchError::Nested { context, cause: Box::new(cause.into()) })
}

fn check_task(task: &TaskInfo, context: &LaunchContext<'_>) -> Result<(), LaunchError> {
    task.task_id.validate()?;
    let (named, expected) = (&task.agent_id, context.agent);
    require(named == expected, LaunchError::WrongAgent { named: named.clone(), expected: expected.clone() })?;
    check_non_negative(task.kill_policy.and_then(|policy| policy.grace_period), "Task's 'kill_policy.grace_period'")?;
    check_non_negative(task.max_completion_time, "Task's `max_completion_time`")?;
    within("Task uses invalid health check", task.health_check.iter().try_for_each(check_health_check))?;
    require(!task.resources.is_empty(), LaunchError::NoResources)?;
    within("Task uses invalid resources", check_resources(&task.resources))?;
    within("Task's `CommandInfo` is invalid", task.command.iter().try_for_each(check_command))?;
    within("Task's `ContainerInfo` is invalid", task.container.iter().try_for_each(check_container))?;
    for (name, limit) in &task.limits {
        require(name == CPUS || name == MEM, LaunchError::UnsupportedLimit)?;
        let request = Resources::from(&task.resources[..]).scalar(name);
        require(request > Scalar::ZERO, LaunchError::LimitWithoutRequest(name.clone()))?;
        require(limit.value >= request.to_f64(), LaunchError::LimitBelowRequest(name.clone()))?;
    }
    Ok(())
}

fn check_executor(info: &ExecutorInfo, context: &LaunchContext<'_>) -> Result<(), LaunchError> {
    require(info.command.is_some(), LaunchError::NoExecutorCommand)?;
    info.executor_id.validate()?;
    check_non_negative(info.shutdown_grace_period, "ExecutorInfo's 'shutdown_grace_period'")?;
    within("Executor's `CommandInfo` is invalid", info.command.iter().try_for_each(check_command))?;
    within("Executor's `ContainerInfo` is invalid", info.container.iter().try_for_each(check_container))?;
    require(info.framework_id.as_ref() == Some(context.framework), LaunchError::WrongFrameworkId)?;
    within("Executor uses invalid resources", check_resources(&info.resources))?;
    require(context.running.is_none_or(|running| same_executor(running, info)), LaunchError::IncompatibleExecutor)?;
    require(share_cgroups(&info.container) != Some(true), LaunchError::ExecutorSharesCgroups)
}

/// Compares as Mesos does: explicit defaults, the order of URIs and variables, labels and the grace period make no
/// difference.
fn same_executor(a: &ExecutorInfo, b: &ExecutorInfo) -> bool {
    let command = |info: &ExecutorInfo| {
        let it = info.command.clone().unwrap_or_default();
        let uri = |uri: &mesolet_proto::v1::command_info::Uri| {
            (uri.value.clone(), uri.executable(), uri.extract(), uri.output_file().to_owned())
        };
        let mut uris: Vec<_> = it.uris.iter().map(uri).collect();
        let variables = it.environment.iter().flat_map(|environment| &environment.variables);
        let mut variables: Vec<_> = variables.map(|it| (it.name.clone(), it.value().to_owned())).collect();
        uris.sort();
        variables.sort();
        (uris, variables, it.value().to_owned(), it.user().to_owned(), it.shell(), it.arguments)
    };
    (a.r#type, &a.executor_id, &a.framework_id) == (b.r#type, &b.executor_id, &b.framework_id)
        && (a.data(), a.name(), a.source()) == (b.data(), b.name(), b.source())
        && (&a.container, &a.discovery) == (&b.container, &b.discovery)
        && Resources::from(&a.resources[..]) == Resources::from(&b.resources[..])
        && command(a) == command(b)
}

fn share_cgroups(container: &Option<ContainerInfo>) -> Option<bool> {
    container.as_ref()?.linux_info.as_ref()?.share_cgroups
}

fn check_non_negative(duration: Option<DurationInfo>, field: &'static str) -> Result<(), LaunchError> {
    require(duration.is_none_or(|duration| duration.nanoseconds >= 0), LaunchError::NegativeDuration { field })
}

fn check_command(command: &CommandInfo) -> Result<(), LaunchError> {
    for it in command.environment.iter().flat_map(|environment| &environment.variables) {
        let is_valid = match it.r#type() {
            variable::Type::Value => it.value.is_some() && it.secret.is_none(),
            variable::Type::Secret => it.secret.is_some() && it.value.is_none(),
            variable::Type::Unknown => false,
        };
        require(is_valid, LaunchError::Variable(it.name.clone()))?;
    }
    Ok(())
}

fn check_container(container: &ContainerInfo) -> Result<(), LaunchError> {
    for volume in &container.volumes {
        let sources = [volume.host_path.is_some(), volume.image.is_some(), volume.source.is_some()];
        require(sources.iter().filter(|set| **set).count() == 1, LaunchError::VolumeSource)?;
    }
    let complete = container.r#type() != container_info::Type::Docker || container.docker.is_some();
    require(complete, LaunchError::NoDockerInfo)
}

fn check_health_check(check: &HealthCheck) -> Result<(), LaunchError> {
    let http = |http: &health_check::HttpCheckInfo| {
        matches!(http.scheme.as_deref(), None | Some("http" | "https"))
            && http.path.as_ref().is_none_or(|path| path.starts_with('/'))
    };
    let has_command = check.command.as_ref().is_some_and(|command| command.value.is_some());
    let complete = match check.r#type.map(|_| check.r#type()) {
        Some(health_check::Type::Command) => has_command,
        Some(health_check::Type::Http) => check.http.as_ref().is_some_and(http),
        Some(health_check::Type::Tcp) => check.tcp.is_some(),
        Some(health_check::Type::Unknown) => false,
        None => has_command != check.http.as_ref().is_some_and(http),
    };
    require(complete, LaunchError::IncompleteHealthCheck)?;
    let times = [check.delay_seconds, check.grace_period_seconds, check.interval_seconds, check.timeout_seconds];
    require(times.into_iter().flatten().all(|seconds| seconds >= 0.0), LaunchError::NegativeHealthCheckTime)
}
