//! The agent's own checks of executors, launches and readers of sandboxes. It does not rely on the master's.

use mesolet_proto::v1::task_status::Reason;
use mesolet_proto::v1::{ContainerId, FrameworkId, TaskState};

use super::{AgentCore, ExecutorKey};
use crate::auth::{Approver, Permission, executor_user, task_user};
use crate::link::Launch;
use crate::tasks::StatusTemplate;
use crate::wire::{Result, forbidden, unauthenticated};

impl AgentCore {
    /// The container that an executor's bearer token is for, or `None` if executors need no token.
    pub(crate) fn authenticate_executor(&self, token: Option<&str>) -> Result<Option<ContainerId>> {
        let Some(key) = self.policy.token_key.as_ref().filter(|_| self.policy.authenticate_executors) else {
            return Ok(None);
        };
        token.and_then(|token| key.verify(token)).map(Some).ok_or_else(unauthenticated)
    }

    /// A token is good for one run of one executor.
    pub(crate) fn authorize_executor(&self, key: &ExecutorKey, authenticated: Option<&ContainerId>) -> Result {
        match self.executors.get(key).zip(authenticated) {
            Some((executor, container)) if executor.container != *container => {
                Err(forbidden("The token is not that of this executor's container"))
            }
            _ => Ok(()),
        }
    }

    /// The status of all of the launch's tasks, if the framework may not run one of them as its user.
    pub(super) fn launch_denial(&self, Launch { framework, tasks, grouped, .. }: &Launch) -> Option<StatusTemplate> {
        let approver = Approver::of_framework(&self.policy.acls, framework);
        let denied =
            tasks.iter().find(|it| !approver.allows(Permission::RunTasks, Some(task_user(it, &framework.user))))?;
        let reason = if *grouped { Reason::TaskGroupUnauthorized } else { Reason::TaskUnauthorized };
        let message = format!("The framework is not authorized to launch task {}", denied.task_id);
        Some(StatusTemplate::new(TaskState::TaskError, reason, message))
    }

    /// Once the framework has left the agent, its sandboxes have no user, and only a rule for any user opens them.
    pub(crate) fn authorize_sandbox(&self, approver: &Approver, key: &ExecutorKey) -> Result {
        let own = self.executors.get(key).map(|executor| executor_user(&executor.info, &executor.framework.user));
        approver.require(Permission::AccessSandboxes, own.or_else(|| self.framework_user(&key.0)))
    }

    pub(super) fn framework_user(&self, id: &FrameworkId) -> Option<&str> {
        self.executors.iter().find(|(key, _)| key.0 == *id).map(|(_, executor)| executor.framework.user.as_str())
    }
}
