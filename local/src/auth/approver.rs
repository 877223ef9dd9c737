//! What the ACLs allow one principal, in terms of frameworks, tasks, executors and resources.

use std::sync::Arc;

use mesolet_proto::v1::{ExecutorInfo, FrameworkInfo, Resource, Task, TaskInfo};

use super::acls::{Acls, Permission};
use crate::wire::{Result, permission_denied};

#[derive(Clone)]
pub(crate) struct Approver {
    acls: Arc<Acls>,
    pub principal: Option<String>,
}

/// The user by which rules select an executor and its sandbox.
pub(crate) fn executor_user<'a>(executor: &'a ExecutorInfo, framework_user: &'a str) -> &'a str {
    executor.command.as_ref().and_then(|command| command.user.as_deref()).unwrap_or(framework_user)
}

/// The user that the task would run as.
pub(crate) fn task_user<'a>(task: &'a TaskInfo, framework_user: &'a str) -> &'a str {
    let inherited = task.executor.as_ref().map_or(framework_user, |it| executor_user(it, framework_user));
    task.command.as_ref().and_then(|command| command.user.as_deref()).unwrap_or(inherited)
}

impl Approver {
    pub(crate) fn new(acls: &Arc<Acls>, principal: Option<String>) -> Self {
        Self { acls: acls.clone(), principal }
    }

    /// A framework acts as the principal that it names, whether or not it authenticated.
    pub(crate) fn of_framework(acls: &Arc<Acls>, framework: &FrameworkInfo) -> Self {
        Self::new(acls, framework.principal.clone())
    }

    /// An `object` of `None` asks for the permission on every object.
    pub(crate) fn allows(&self, permission: Permission, object: Option<&str>) -> bool {
        self.acls.allow(permission, self.principal.as_deref(), object)
    }

    pub(crate) fn require(&self, permission: Permission, object: Option<&str>) -> Result {
        if self.allows(permission, object) { Ok(()) } else { Err(permission_denied()) }
    }

    pub(crate) fn can_subscribe_with(&self, roles: &[&str]) -> bool {
        let allows_each = roles.iter().all(|role| self.allows(Permission::RegisterFrameworks, Some(role)));
        if roles.is_empty() { self.acls.is_permissive() } else { allows_each }
    }

    pub(crate) fn can_view_framework(&self, framework_user: &str) -> bool {
        self.allows(Permission::ViewFrameworks, Some(framework_user))
    }

    pub(crate) fn can_view_executor(&self, executor: &ExecutorInfo, framework_user: &str) -> bool {
        let user = executor_user(executor, framework_user);
        self.can_view_framework(framework_user) && self.allows(Permission::ViewExecutors, Some(user))
    }

    pub(crate) fn can_view_task(&self, task: &Task, framework_user: &str) -> bool {
        let user = task.user.as_deref().unwrap_or(framework_user);
        self.can_view_framework(framework_user) && self.allows(Permission::ViewTasks, Some(user))
    }

    /// Removes the resources that are reserved for, or allocated to, a role that the principal may not see.
    pub(crate) fn retain_visible(&self, resources: &mut Vec<Resource>) {
        resources.retain(|resource| {
            let reserved = resource.reservations.iter().map(|it| it.role()).chain(resource.reserved_role());
            reserved.chain(resource.allocation_role()).all(|role| self.allows(Permission::ViewRoles, Some(role)))
        });
    }
}
