//! The master's validation of frameworks, resources, operations and launches. The messages are Mesos's, or shortened
//! from them.

use std::collections::BTreeSet;
use std::fmt::Display;

use mesolet_proto::resources::{CPUS, DISK, MEM, Resources, Scalar, validate_role};
use mesolet_proto::v1::command_info::Uri;
use mesolet_proto::v1::environment::variable;
use mesolet_proto::v1::framework_info::capability::Type as Capability;
use mesolet_proto::v1::offer::{Operation, operation};
use mesolet_proto::v1::scheduler::{AttributeConstraint, OfferConstraints};
use mesolet_proto::v1::{
    AgentId, CommandInfo, ContainerInfo, DurationInfo, ExecutorInfo, FrameworkId, FrameworkInfo, HealthCheck, Resource,
    TaskInfo, container_info, executor_info, health_check, volume,
};
use mesolet_proto::validate_id;

use crate::tasks::{has_capability, volume_id};
use crate::wire::{Result, invalid, require};

/// Mesos counts a duration in signed 64-bit nanoseconds.
const MAX_SECONDS: f64 = i64::MAX as f64 / 1e9;

/// Prefixes the message with `context`, which names the part of the call that is invalid.
pub(super) fn within(context: &str, result: Result<(), impl Display>) -> Result {
    result.map_err(|cause| invalid(format!("{context}: {cause}")))
}

pub(super) fn roles(info: &FrameworkInfo) -> Vec<&str> {
    match has_capability(info, Capability::MultiRole) {
        true => info.roles.iter().map(String::as_str).collect(),
        false => vec![info.role.as_deref().unwrap_or("*")],
    }
}

pub(super) fn check_framework(info: &FrameworkInfo, suppressed: &[String], constraints: &OfferConstraints) -> Result {
    if has_capability(info, Capability::MultiRole) {
        require(info.role.is_none(), "'FrameworkInfo.role' must not be set when the framework is MULTI_ROLE capable")?;
    } else {
        let message = "'FrameworkInfo.roles' must not be set when the framework is not MULTI_ROLE capable";
        require(info.roles.is_empty(), message)?;
    }
    let roles = roles(info);
    require(BTreeSet::from_iter(&roles).len() == roles.len(), "'FrameworkInfo.roles' contains duplicate items")?;
    within("'FrameworkInfo' contains invalid role", roles.iter().try_for_each(|role| validate_role(role)))?;
    info.id.iter().filter(|id| !id.value.is_empty()).try_for_each(FrameworkId::validate).map_err(invalid)?;
    let timeout = info.failover_timeout();
    require(timeout.abs() < MAX_SECONDS, format_args!("The framework failover_timeout ({timeout}) is invalid"))?;
    let minimums = info.offer_filters.values().flat_map(|filters| &filters.min_allocatable_resources);
    for minimum in minimums.flat_map(|minimums| &minimums.quantities) {
        require(!minimum.quantities.is_empty(), "Resource quantities must contain at least one quantity")?;
        let is_valid = minimum.quantities.values().all(|amount| amount.value.is_finite() && amount.value >= 0.0);
        require(is_valid, "Invalid resource quantity: it must be finite and not negative")?;
    }
    let is_own_role = |role: &String| roles.contains(&role.as_str());
    require(suppressed.iter().all(is_own_role), "Suppressed roles are not contained in the set of roles")?;
    for (role, constraints) in &constraints.role_constraints {
        let message = format_args!("Offer constraints specify a role '{role}' not contained in the set of roles");
        require(is_own_role(role), message)?;
        let groups = &constraints.groups;
        let filled = !groups.is_empty() && groups.iter().all(|group| !group.attribute_constraints.is_empty());
        require(filled, format_args!("Offer constraints for role '{role}' have no groups, or an empty one"))?;
        groups.iter().flat_map(|group| &group.attribute_constraints).try_for_each(check_constraint)?;
    }
    Ok(())
}

fn check_constraint(AttributeConstraint { selector, predicate: it }: &AttributeConstraint) -> Result {
    let one_selector = selector.attribute_name.is_some() != selector.pseudoattribute_type.is_some();
    require(one_selector, "Exactly one of 'attribute_name' and 'pseudoattribute_type' must be set")?;
    let regex = it.text_matches.is_some() || it.text_not_matches.is_some();
    require(!regex, "The local Mesos does not implement regular expressions in offer constraints")?;
    let set = [it.exists.is_some(), it.not_exists.is_some(), it.text_equals.is_some(), it.text_not_equals.is_some()];
    require(set.contains(&true), "Unknown predicate type")
}

pub(super) fn check_principal(info: &FrameworkInfo, authenticated: &str) -> Result {
    let named = info.principal();
    let message =
        format!("Authenticated principal '{authenticated}' does not match principal '{named}' set in `FrameworkInfo`");
    require(named == authenticated, message)
}

pub(super) fn check_framework_update(old: &FrameworkInfo, new: &FrameworkInfo) -> Result {
    require(old.principal == new.principal, "Changing framework's principal is not allowed.")?;
    require(old.user == new.user, "Updating 'FrameworkInfo.user' is unsupported")?;
    require(old.checkpoint() == new.checkpoint(), "Updating 'FrameworkInfo.checkpoint' is unsupported")
}

/// Validates each resource by itself, upgrades it to the reservation-refinement format, and allocates it to `role`
/// unless it names another.
fn normalize<'a>(resources: impl IntoIterator<Item = &'a mut Resource>, role: Option<&str>) -> Result {
    for resource in resources {
        within(&format!("Resource '{}' is invalid", resource.name), resource.validate())?;
        resource.upgrade();
        if let Some(role) = role {
            resource.allocation_info.get_or_insert_default().role.get_or_insert_with(|| role.to_owned());
        }
    }
    Ok(())
}

fn check_resources(resources: &[Resource]) -> Result {
    let gpus = Resources::from(resources).scalar("gpus");
    require(gpus.milli().is_multiple_of(1000), "The 'gpus' resource must be an unsigned integer")?;
    for resource in resources {
        require(resource.shared.is_none(), "The local Mesos does not implement shared volumes")?;
        let Some(disk) = &resource.disk else { continue };
        let Some(persistence) = &disk.persistence else {
            require(disk.volume.is_none(), "Non-persistent volume not supported")?;
            require(disk.source.is_some(), "DiskInfo is set but empty")?;
            continue;
        };
        require(resource.reserved_role().is_some(), "Persistent volumes cannot be created from unreserved resources")?;
        require(disk.volume.is_some(), "Expecting 'volume' to be set for persistent volume")?;
        let has_host_path = disk.volume.as_ref().is_some_and(|volume| volume.host_path.is_some());
        require(!has_host_path, "Expecting 'host_path' to be unset for persistent volume")?;
        within("Invalid persistence ID for persistent volume", validate_id(&persistence.id))?;
    }
    check_unique_volumes(resources)?;
    let roles: BTreeSet<_> = resources.iter().map(Resource::allocation_role).collect();
    require(roles.len() <= 1, "The resources have multiple allocation roles but only one is allowed")
}

fn check_unique_volumes<'a>(resources: impl IntoIterator<Item = &'a Resource>) -> Result {
    let (mut volumes, mut seen) = (resources.into_iter().filter_map(volume_id), BTreeSet::new());
    volumes.try_for_each(|(role, id)| require(seen.insert((role, id)), format!("Persistence ID '{id}' is not unique")))
}

/// The resources that an operation on reservations or volumes consumes, and those that it produces.
pub(super) struct Conversion {
    pub from: Resources,
    pub to: Resources,
}

/// `role` is the offer's role, or `None` for an operator's call. `total` is all of the agent's resources. If the caller
/// has a `principal`, what it reserves or creates must name it.
pub(super) fn convert(
    operation: Operation,
    role: Option<&str>,
    principal: Option<&str>,
    total: &Resources,
) -> Result<Conversion> {
    use operation::Type;
    let checked = |mut list: Vec<Resource>| -> Result<Resources> {
        require(!list.is_empty(), "The operation names no resources")?;
        within("Invalid resources", normalize(&mut list, role).and_then(|()| check_resources(&list)))?;
        require(list.iter().all(|it| it.allocation_role() == role), "The resources are allocated to another role")?;
        Ok(list.into())
    };
    let kind = operation.r#type();
    let missing = || invalid(format!("A {} operation must have the field of that name set", kind.as_str_name()));
    let (from, to) = match kind {
        Type::Reserve => {
            let reserve = operation.reserve.ok_or_else(missing)?;
            require(reserve.source.is_empty(), "Reservation updates are not implemented")?;
            let to = checked(reserve.resources)?;
            let is_own = role.is_none() || to.iter().all(|it| it.reserved_role() == role);
            require(is_own, "A framework can reserve only for the role that it was offered resources in")?;
            check_owner(&to, reserver, principal)?;
            (unreserved(&to)?, to)
        }
        Type::Unreserve => {
            let from = checked(operation.unreserve.ok_or_else(missing)?.resources)?;
            let has_volume = from.iter().any(|it| it.persistence_id().is_some());
            require(!has_volume, "A persistent volume cannot be unreserved directly. Please destroy it first")?;
            (from.clone(), unreserved(&from)?)
        }
        Type::Create => {
            let to = checked(operation.create.ok_or_else(missing)?.volumes)?;
            check_unique_volumes(total.iter().chain(to.iter()))?;
            check_owner(&to, creator, principal)?;
            (underlying_disk(&to)?, to)
        }
        Type::Destroy => {
            let from = checked(operation.destroy.ok_or_else(missing)?.volumes)?;
            require(total.contains(&from.unallocated()), "Persistent volumes not found")?;
            (from.clone(), underlying_disk(&from)?)
        }
        Type::GrowVolume => {
            let grow = operation.grow_volume.ok_or_else(missing)?;
            let (volume, addition) = (checked(vec![grow.volume])?, checked(vec![grow.addition])?);
            let disk = underlying_disk(&volume)? + &addition;
            require(!addition.is_empty() && disk.iter().count() == 1, "The addition must be more of the same disk")?;
            (volume.clone() + addition, resized(&volume, disk.scalar(DISK)))
        }
        Type::ShrinkVolume => {
            let shrink = operation.shrink_volume.ok_or_else(missing)?;
            let (volume, less) = (checked(vec![shrink.volume])?, Scalar::from_f64(shrink.subtract.value));
            let size = volume.scalar(DISK);
            require(Scalar::ZERO < less && less < size, "'subtract' must be above zero and below the volume's size")?;
            (volume.clone(), resized(&volume, size - less) + resized(&underlying_disk(&volume)?, less))
        }
        _ => return Err(invalid(format!("The local Mesos does not implement {}", kind.as_str_name()))),
    };
    Ok(Conversion { from, to })
}

pub(super) fn reserver(resource: &Resource) -> Option<&str> {
    resource.reservations.last()?.principal.as_deref()
}

pub(super) fn creator(volume: &Resource) -> Option<&str> {
    volume.disk.as_ref()?.persistence.as_ref()?.principal.as_deref()
}

fn check_owner(made: &Resources, owner: fn(&Resource) -> Option<&str>, principal: Option<&str>) -> Result {
    let Some(principal) = principal else { return Ok(()) };
    let message =
        format_args!("The operation was attempted by principal '{principal}', which its resources do not name");
    require(made.iter().all(|resource| owner(resource) == Some(principal)), message)
}

fn unreserved(reserved: &Resources) -> Result<Resources> {
    let is_dynamic = reserved.iter().all(Resource::is_dynamically_reserved);
    require(is_dynamic, format_args!("{reserved} is not dynamically reserved"))?;
    Ok(reserved.map(|resource| _ = resource.reservations.pop()))
}

fn underlying_disk(volumes: &Resources) -> Result<Resources> {
    for resource in volumes.iter() {
        require(resource.persistence_id().is_some(), "Not a persistent volume: 'persistence' is not set in DiskInfo")?;
        let mode = resource.disk.as_ref().and_then(|disk| disk.volume.as_ref()).map(|volume| volume.mode());
        require(mode == Some(volume::Mode::Rw), "Not a persistent volume: Read-only persistent volume not supported")?;
    }
    Ok(volumes.map(|volume| volume.disk = None))
}

fn resized(disk: &Resources, size: Scalar) -> Resources {
    disk.map(|disk| disk.scalar.get_or_insert_default().value = size.to_f64())
}

/// What a launch is validated against.
pub(super) struct LaunchContext<'a> {
    pub framework: &'a FrameworkId,
    pub agent: &'a AgentId,
    /// The executor with the same ID that already runs on the agent.
    pub running: Option<&'a ExecutorInfo>,
    pub offered: &'a Resources,
}

/// Normalizes the resources of the executors and of the tasks.
pub(super) fn normalize_launch(tasks: &mut [TaskInfo], of_group: Option<&mut ExecutorInfo>, role: &str) -> Result {
    let executors = tasks.iter_mut().filter_map(|task| task.executor.as_mut()).chain(of_group);
    normalize(executors.flat_map(|executor| &mut executor.resources), Some(role))?;
    normalize(tasks.iter_mut().flat_map(|task| &mut task.resources), Some(role))
}

/// Returns the resources that the launch takes from the offer.
pub(super) fn check_single(task: &TaskInfo, context: &LaunchContext) -> Result<Resources> {
    check_task(task, context)?;
    let has_one = task.executor.is_some() != task.command.is_some();
    require(has_one, "Task should have at least one (but not both) of CommandInfo or ExecutorInfo present")?;
    if let Some(info) = &task.executor {
        check_executor(info, context)?;
        let custom = info.r#type.is_none() || info.r#type() == executor_info::Type::Custom;
        require(custom, "'ExecutorInfo.type' must be 'CUSTOM'")?;
    }
    require(!has_own_cgroups(task), "Only tasks in a task group may have 'share_cgroups' set to 'false'")?;
    required_resources(std::slice::from_ref(task), context)
}

pub(super) fn check_group(tasks: &[TaskInfo], info: &ExecutorInfo, context: &LaunchContext) -> Result<Resources> {
    for (index, task) in tasks.iter().enumerate() {
        let (id, own_cgroups) = (&task.task_id, has_own_cgroups(task));
        within(&format!("Task '{id}' is invalid"), check_task(task, context))?;
        require(tasks[..index].iter().all(|other| other.task_id != *id), "Task group has a duplicate ID")?;
        let same = task.executor.as_ref().is_some_and(|own| same_executor(own, info));
        require(same, format_args!("The `ExecutorInfo` of task '{id}' is different from the group's"))?;
        require(task.limits.is_empty() || own_cgroups, "Limits in a task group need 'share_cgroups' false")?;
        let like_first = own_cgroups == has_own_cgroups(&tasks[0]);
        require(like_first, "'share_cgroups' must be the same for all tasks in a group")?;
    }
    require(info.r#type() != executor_info::Type::Default, "The local Mesos does not implement the default executor")?;
    check_executor(info, context)?;
    require(info.r#type() == executor_info::Type::Custom, "'ExecutorInfo.type' must be set")?;
    let own = Resources::from(&info.resources[..]);
    require(own.scalar(CPUS) >= Scalar::from_milli(10), "Executor uses less CPUs than the minimum required (0.01)")?;
    require(own.scalar(MEM) >= Scalar::from_whole(32), "Executor uses less memory than the minimum required (32MB)")?;
    require(own.scalar(DISK) > Scalar::ZERO, "Executor uses no disk")?;
    required_resources(tasks, context)
}

fn required_resources(tasks: &[TaskInfo], LaunchContext { running, offered, .. }: &LaunchContext) -> Result<Resources> {
    let executor = tasks.first().and_then(|task| task.executor.as_ref()).map_or(&[][..], |it| &it.resources);
    let parts = || tasks.iter().map(|task| &task.resources[..]).chain([executor]);
    within("Task and its executor use duplicate persistence ID", check_unique_volumes(parts().flatten()))?;
    let mut total = Resources::default();
    for part in parts().map(Resources::from) {
        let ranges_and_sets = part.filter(|resource| resource.scalar.is_none());
        let disjoint = ranges_and_sets.clone() - &total == ranges_and_sets;
        require(disjoint, "There are overlapping resources in the task resources and executor resources")?;
        total += part;
    }
    if running.is_some() {
        total -= Resources::from(executor);
    }
    if offered.contains(&total) {
        return Ok(total);
    }
    Err(invalid(format!("Total resources {total} required by task and its executor is more than available {offered}")))
}

fn check_task(task: &TaskInfo, context: &LaunchContext) -> Result {
    task.task_id.validate().map_err(invalid)?;
    let (named, expected) = (&task.agent_id, context.agent);
    require(named == expected, format_args!("Task uses invalid agent {named} while agent {expected} is expected"))?;
    check_non_negative(task.kill_policy.and_then(|policy| policy.grace_period), "Task's 'kill_policy.grace_period'")?;
    check_non_negative(task.max_completion_time, "Task's `max_completion_time`")?;
    within("Task uses invalid health check", task.health_check.iter().try_for_each(check_health_check))?;
    require(!task.resources.is_empty(), "Task uses no resources")?;
    within("Task uses invalid resources", check_resources(&task.resources))?;
    within("Task's `CommandInfo` is invalid", task.command.iter().try_for_each(check_command))?;
    within("Task's `ContainerInfo` is invalid", task.container.iter().try_for_each(check_container))?;
    for (name, limit) in &task.limits {
        require(name == CPUS || name == MEM, "Only cpus and mem may be included in a task's resource limits")?;
        let request = Resources::from(&task.resources[..]).scalar(name).to_f64();
        require(request > 0.0, format_args!("When a {name} limit is specified, a request must also be specified"))?;
        let message = format_args!("The {name} limit must be greater than or equal to the {name} request");
        require(limit.value >= request, message)?;
    }
    Ok(())
}

fn check_executor(info: &ExecutorInfo, context: &LaunchContext) -> Result {
    require(info.command.is_some(), "'ExecutorInfo.command' must be set")?;
    info.executor_id.validate().map_err(invalid)?;
    check_non_negative(info.shutdown_grace_period, "ExecutorInfo's 'shutdown_grace_period'")?;
    within("Executor's `CommandInfo` is invalid", info.command.iter().try_for_each(check_command))?;
    within("Executor's `ContainerInfo` is invalid", info.container.iter().try_for_each(check_container))?;
    require(info.framework_id.as_ref() == Some(context.framework), "ExecutorInfo has an invalid FrameworkID")?;
    within("Executor uses invalid resources", check_resources(&info.resources))?;
    let compatible = context.running.is_none_or(|running| same_executor(running, info));
    require(compatible, "ExecutorInfo is not compatible with existing ExecutorInfo with same ExecutorID")?;
    let shares = share_cgroups(&info.container) == Some(true);
    require(!shares, "The 'share_cgroups' field cannot be set to 'true' on executor containers")
}

/// Compares as Mesos does: explicit defaults, the order of URIs and variables, labels and the grace period make no
/// difference.
fn same_executor(a: &ExecutorInfo, b: &ExecutorInfo) -> bool {
    let command = |info: &ExecutorInfo| {
        let it = info.command.clone().unwrap_or_default();
        let uri = |uri: &Uri| (uri.value.clone(), uri.executable(), uri.extract(), uri.output_file().to_owned());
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

fn has_own_cgroups(task: &TaskInfo) -> bool {
    share_cgroups(&task.container) == Some(false)
}

fn check_non_negative(duration: Option<DurationInfo>, field: &str) -> Result {
    require(duration.is_none_or(|duration| duration.nanoseconds >= 0), format_args!("{field} must be non-negative"))
}

fn check_command(command: &CommandInfo) -> Result {
    for it in command.environment.iter().flat_map(|environment| &environment.variables) {
        let is_valid = match it.r#type() {
            variable::Type::Value => it.value.is_some() && it.secret.is_none(),
            variable::Type::Secret => it.secret.is_some() && it.value.is_none(),
            variable::Type::Unknown => false,
        };
        let message = format!("Environment variable '{}' must have a value or a secret, as its type says", it.name);
        require(is_valid, message)?;
    }
    Ok(())
}

fn check_container(container: &ContainerInfo) -> Result {
    for volume in &container.volumes {
        let sources = [volume.host_path.is_some(), volume.image.is_some(), volume.source.is_some()];
        let has_one = sources.iter().filter(|set| **set).count() == 1;
        require(has_one, "Invalid volume: Only one of them should be set: 'host_path', 'image' and 'source'")?;
    }
    let complete = container.r#type() != container_info::Type::Docker || container.docker.is_some();
    require(complete, "DockerInfo 'docker' is not set for DOCKER typed ContainerInfo")
}

fn check_health_check(check: &HealthCheck) -> Result {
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
