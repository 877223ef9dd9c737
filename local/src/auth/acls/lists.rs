//! The lists of rules that Mesos knows.

/// What a list's rules may say of their objects.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Objects {
    /// They may name them.
    Named,
    /// Only `ANY` or `NONE`.
    AnyOrNone,
    /// They may name those of [`ENDPOINTS`].
    Endpoints,
}

pub(super) const ENDPOINTS: [&str; 6] = [
    "/containers",
    "/containerizer/debug",
    "/files/debug",
    "/logging/toggle",
    "/metrics/snapshot",
    "/monitor/statistics",
];

/// Each list's name, and the field of its rules that holds their objects. The order is that of Mesos's field numbers.
pub(super) const LISTS: [(&str, &str, Objects); 54] = [
    ("register_frameworks", "roles", Objects::Named),
    ("run_tasks", "users", Objects::Named),
    ("reserve_resources", "roles", Objects::Named),
    ("unreserve_resources", "reserver_principals", Objects::Named),
    ("create_volumes", "roles", Objects::Named),
    ("destroy_volumes", "creator_principals", Objects::Named),
    ("teardown_frameworks", "framework_principals", Objects::Named),
    ("update_weights", "roles", Objects::Named),
    ("get_endpoints", "paths", Objects::Endpoints),
    ("get_quotas", "roles", Objects::Named),
    ("update_quotas", "roles", Objects::Named),
    ("view_frameworks", "users", Objects::Named),
    ("view_tasks", "users", Objects::Named),
    ("view_executors", "users", Objects::Named),
    ("access_sandboxes", "users", Objects::Named),
    ("access_mesos_logs", "logs", Objects::AnyOrNone),
    ("view_roles", "roles", Objects::Named),
    ("view_flags", "flags", Objects::AnyOrNone),
    ("launch_nested_containers_as_user", "users", Objects::Named),
    ("launch_nested_containers_under_parent_with_user", "users", Objects::Named),
    ("kill_nested_containers", "users", Objects::Named),
    ("wait_nested_containers", "users", Objects::Named),
    ("launch_nested_container_sessions_as_user", "users", Objects::Named),
    ("launch_nested_container_sessions_under_parent_with_user", "users", Objects::Named),
    ("attach_containers_input", "users", Objects::Named),
    ("attach_containers_output", "users", Objects::Named),
    ("view_containers", "users", Objects::Named),
    ("set_log_level", "level", Objects::AnyOrNone),
    ("remove_nested_containers", "users", Objects::Named),
    ("register_agents", "agents", Objects::AnyOrNone),
    ("update_maintenance_schedules", "machines", Objects::AnyOrNone),
    ("get_maintenance_schedules", "machines", Objects::AnyOrNone),
    ("start_maintenances", "machines", Objects::AnyOrNone),
    ("stop_maintenances", "machines", Objects::AnyOrNone),
    ("get_maintenance_statuses", "machines", Objects::AnyOrNone),
    ("mark_agents_gone", "agents", Objects::Named),
    ("launch_standalone_containers", "users", Objects::AnyOrNone),
    ("kill_standalone_containers", "users", Objects::AnyOrNone),
    ("wait_standalone_containers", "users", Objects::AnyOrNone),
    ("remove_standalone_containers", "users", Objects::AnyOrNone),
    ("modify_resource_provider_configs", "resource_providers", Objects::AnyOrNone),
    ("view_standalone_containers", "users", Objects::AnyOrNone),
    ("prune_images", "images", Objects::AnyOrNone),
    ("resize_volumes", "roles", Objects::Named),
    ("create_block_disks", "roles", Objects::Named),
    ("destroy_block_disks", "roles", Objects::Named),
    ("create_mount_disks", "roles", Objects::Named),
    ("destroy_mount_disks", "roles", Objects::Named),
    ("view_resource_providers", "resource_providers", Objects::AnyOrNone),
    ("mark_resource_providers_gone", "resource_providers", Objects::AnyOrNone),
    ("destroy_raw_disks", "roles", Objects::Named),
    ("drain_agents", "agents", Objects::AnyOrNone),
    ("deactivate_agents", "agents", Objects::AnyOrNone),
    ("reactivate_agents", "agents", Objects::AnyOrNone),
];

/// The lists that the local Mesos has a use for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Permission {
    AccessSandboxes,
    CreateVolumes,
    DeactivateAgents,
    DestroyVolumes,
    DrainAgents,
    GetMaintenanceSchedules,
    GetMaintenanceStatuses,
    MarkAgentsGone,
    ReactivateAgents,
    RegisterAgents,
    RegisterFrameworks,
    ReserveResources,
    ResizeVolumes,
    RunTasks,
    StartMaintenances,
    StopMaintenances,
    TeardownFrameworks,
    UnreserveResources,
    UpdateMaintenanceSchedules,
    ViewContainers,
    ViewExecutors,
    ViewFlags,
    ViewFrameworks,
    ViewRoles,
    ViewTasks,
}

impl Permission {
    pub(crate) fn list_name(self) -> &'static str {
        match self {
            Self::AccessSandboxes => "access_sandboxes",
            Self::CreateVolumes => "create_volumes",
            Self::DeactivateAgents => "deactivate_agents",
            Self::DestroyVolumes => "destroy_volumes",
            Self::DrainAgents => "drain_agents",
            Self::GetMaintenanceSchedules => "get_maintenance_schedules",
            Self::GetMaintenanceStatuses => "get_maintenance_statuses",
            Self::MarkAgentsGone => "mark_agents_gone",
            Self::ReactivateAgents => "reactivate_agents",
            Self::RegisterAgents => "register_agents",
            Self::RegisterFrameworks => "register_frameworks",
            Self::ReserveResources => "reserve_resources",
            Self::ResizeVolumes => "resize_volumes",
            Self::RunTasks => "run_tasks",
            Self::StartMaintenances => "start_maintenances",
            Self::StopMaintenances => "stop_maintenances",
            Self::TeardownFrameworks => "teardown_frameworks",
            Self::UnreserveResources => "unreserve_resources",
            Self::UpdateMaintenanceSchedules => "update_maintenance_schedules",
            Self::ViewContainers => "view_containers",
            Self::ViewExecutors => "view_executors",
            Self::ViewFlags => "view_flags",
            Self::ViewFrameworks => "view_frameworks",
            Self::ViewRoles => "view_roles",
            Self::ViewTasks => "view_tasks",
        }
    }
}
