//! What a task, a group of tasks and an executor must be, wherever they are launched.

use mesolet_proto::resources::{CPUS, DISK, MEM, Resources, Scalar};
use mesolet_proto::v1::environment::variable;
use mesolet_proto::v1::{
    AgentId, CommandInfo, ContainerInfo, DurationInfo, ExecutorInfo, FrameworkId, HealthCheck, TaskInfo,
    container_info, executor_info, health_check,
};

use super::{Checked, require, resources, unique_volumes, within};

/// What the master knows of the place where a launch is to happen.
pub(in crate::master) struct Site<'a> {
    pub framework: &'a FrameworkId,
    pub agent: &'a AgentId,
    /// The executor of that ID which runs there already.
    pub running: Option<&'a ExecutorInfo>,
    pub offered: &'a Resources,
}

/// Returns what the launch takes from the offer.
pub(in crate::master) fn check(info: &TaskInfo, site: &Site<'_>) -> Result<Resources, String> {
    task(info, site)?;
    let message = "Task should have at least one (but not both) of CommandInfo or ExecutorInfo present";
    require(info.executor.is_some() != info.command.is_some(), message)?;
    if let Some(info) = &info.executor {
        executor(info, site)?;
        let custom = info.r#type.is_none() || info.r#type() == executor_info::Type::Custom;
        require(custom, "'ExecutorInfo.type' must be 'CUSTOM'")?;
    }
    let message = "Only tasks in a task group may have 'share_cgroups' set to 'false'";
    require(share_cgroups(&info.container) != Some(false), message)?;
    cost(std::slice::from_ref(info), site)
}

pub(in crate::master) fn check_group(
    tasks: &[TaskInfo],
    info: &ExecutorInfo,
    site: &Site<'_>,
) -> Result<Resources, String> {
    for (index, member) in tasks.iter().enumerate() {
        within(&format!("Task '{}' is invalid", member.task_id), task(member, site))?;
        require(tasks[..index].iter().all(|other| other.task_id != member.task_id), "Task group has a duplicate ID")?;
        let same = member.executor.as_ref().is_some_and(|own| same_executor(own, info));
        require(same, format!("The `ExecutorInfo` of task '{}' is different from the group's", member.task_id))?;
        let apart = |task: &TaskInfo| share_cgroups(&task.container) == Some(false);
        require(member.limits.is_empty() || apart(member), "Limits in a task group need 'share_cgroups' false")?;
        require(apart(member) == apart(&tasks[0]), "'share_cgroups' must be the same for all tasks in a group")?;
    }
    require(info.r#type() != executor_info::Type::Default, "The local Mesos does not implement the default executor")?;
    executor(info, site)?;
    require(info.r#type() == executor_info::Type::Custom, "'ExecutorInfo.type' must be set")?;
    let own = Resources::from(&info.resources[..]);
    require(own.scalar(CPUS) >= Scalar::from_milli(10), "Executor uses less CPUs than the minimum required (0.01)")?;
    require(own.scalar(MEM) >= Scalar::from_whole(32), "Executor uses less memory than the minimum required (32MB)")?;
    require(own.scalar(DISK) > Scalar::ZERO, "Executor uses no disk")?;
    cost(tasks, site)
}

fn cost(tasks: &[TaskInfo], site: &Site<'_>) -> Result<Resources, String> {
    let executor = tasks.first().and_then(|task| task.executor.as_ref()).map_or(&[][..], |it| &it.resources);
    let parts = || tasks.iter().map(|task| &task.resources[..]).chain([executor]);
    within("Task and its executor use duplicate persistence ID", unique_volumes(parts().flatten()))?;
    let mut total = Resources::default();
    for part in parts().map(Resources::from) {
        let countable = part.filter(|resource| resource.scalar.is_none());
        let disjoint = countable.clone() - &total == countable;
        require(disjoint, "There are overlapping resources in the task resources and executor resources")?;
        total += part;
    }
    if site.running.is_some() {
        total -= Resources::from(executor);
    }
    let offered = site.offered;
    let message = format!("Total resources {total} required by task and its executor is more than available {offered}");
    require(offered.contains(&total), message).map(|()| total)
}

fn task(task: &TaskInfo, site: &Site<'_>) -> Checked {
    task.task_id.validate().map_err(|cause| cause.to_string())?;
    let (named, expected) = (&task.agent_id, site.agent);
    require(named == expected, format!("Task uses invalid agent {named} while agent {expected} is expected"))?;
    not_negative(task.kill_policy.and_then(|policy| policy.grace_period), "Task's 'kill_policy.grace_period'")?;
    not_negative(task.max_completion_time, "Task's `max_completion_time`")?;
    within("Task uses invalid health check", task.health_check.iter().try_for_each(health))?;
    require(!task.resources.is_empty(), "Task uses no resources")?;
    within("Task uses invalid resources", resources(&task.resources))?;
    within("Task's `CommandInfo` is invalid", task.command.iter().try_for_each(command))?;
    within("Task's `ContainerInfo` is invalid", task.container.iter().try_for_each(container))?;
    for (name, limit) in &task.limits {
        require(name == CPUS || name == MEM, "Only cpus and mem may be included in a task's resource limits")?;
        let request = Resources::from(&task.resources[..]).scalar(name);
        require(request > Scalar::ZERO, format!("When a {name} limit is specified, a request must also be specified"))?;
        let message = format!("The {name} limit must be greater than or equal to the {name} request");
        require(limit.value >= request.to_f64(), message)?;
    }
    Ok(())
}

fn executor(info: &ExecutorInfo, site: &Site<'_>) -> Checked {
    require(info.command.is_some(), "'ExecutorInfo.command' must be set")?;
    info.executor_id.validate().map_err(|cause| cause.to_string())?;
    not_negative(info.shutdown_grace_period, "ExecutorInfo's 'shutdown_grace_period'")?;
    within("Executor's `CommandInfo` is invalid", info.command.iter().try_for_each(command))?;
    within("Executor's `ContainerInfo` is invalid", info.container.iter().try_for_each(container))?;
    require(info.framework_id.as_ref() == Some(site.framework), "ExecutorInfo has an invalid FrameworkID")?;
    within("Executor uses invalid resources", resources(&info.resources))?;
    let message = "ExecutorInfo is not compatible with existing ExecutorInfo with same ExecutorID";
    require(site.running.is_none_or(|running| same_executor(running, info)), message)?;
    let message = "The 'share_cgroups' field cannot be set to 'true' on executor containers";
    require(share_cgroups(&info.container) != Some(true), message)
}

/// Mesos's equality, in which a default that is spelt out, some orders, the labels and the grace period do not count.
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

fn not_negative(duration: Option<DurationInfo>, what: &str) -> Checked {
    require(duration.is_none_or(|duration| duration.nanoseconds >= 0), format!("{what} must be non-negative"))
}

fn command(command: &CommandInfo) -> Checked {
    for it in command.environment.iter().flat_map(|environment| &environment.variables) {
        let sound = match it.r#type() {
            variable::Type::Value => it.value.is_some() && it.secret.is_none(),
            variable::Type::Secret => it.secret.is_some() && it.value.is_none(),
            variable::Type::Unknown => false,
        };
        require(sound, format!("Environment variable '{}' must have a value or a secret, as its type says", it.name))?;
    }
    Ok(())
}

fn container(container: &ContainerInfo) -> Checked {
    for volume in &container.volumes {
        let sources = [volume.host_path.is_some(), volume.image.is_some(), volume.source.is_some()];
        let message = "Invalid volume: Only one of them should be set: 'host_path', 'image' and 'source'";
        require(sources.iter().filter(|set| **set).count() == 1, message)?;
    }
    let complete = container.r#type() != container_info::Type::Docker || container.docker.is_some();
    require(complete, "DockerInfo 'docker' is not set for DOCKER typed ContainerInfo")
}

fn health(check: &HealthCheck) -> Checked {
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
    require(complete, "HealthCheck must specify 'type', and a valid check of that type")?;
    let times = [check.delay_seconds, check.grace_period_seconds, check.interval_seconds, check.timeout_seconds];
    require(times.into_iter().flatten().all(|seconds| seconds >= 0.0), "Expecting its times to be non-negative")
}
