//! The responses to the operator API's `GET_*` calls. What the caller may not see is left out.

use std::collections::BTreeMap;

use mesolet_proto::v1::agent::response::{
    GetAgent, GetContainers, GetExecutors, GetFlags, GetFrameworks, GetHealth, GetState, GetTasks, GetVersion,
    get_containers, get_executors, get_frameworks,
};
use mesolet_proto::v1::agent::{Response, call};
use mesolet_proto::v1::{ContainerStatus, ExecutorInfo, Task, VersionInfo};

use super::AgentCore;
use super::executors::ExecutorState;
use crate::auth::{Approver, Permission, executor_user};
use crate::server::MESOS_VERSION;
use crate::wire::{Result, not_implemented};

impl AgentCore {
    /// The caller sets the response's `type`.
    pub(crate) fn view(&self, kind: call::Type, approver: &Approver) -> Result<Response> {
        let mut response = Response::default();
        match kind {
            call::Type::GetHealth => response.get_health = Some(GetHealth { healthy: true }),
            call::Type::GetVersion => {
                let version_info = VersionInfo { version: MESOS_VERSION.to_owned(), ..Default::default() };
                response.get_version = Some(GetVersion { version_info });
            }
            call::Type::GetFlags => {
                approver.require(Permission::ViewFlags, None)?;
                response.get_flags = Some(GetFlags { flags: self.policy.flags.0.clone() });
            }
            call::Type::GetAgent => {
                let agent_info = Some(self.info.clone());
                response.get_agent = Some(GetAgent { agent_info, drain_config: self.draining, ..Default::default() });
            }
            call::Type::GetContainers => response.get_containers = Some(self.containers(approver)),
            call::Type::GetFrameworks => response.get_frameworks = Some(self.frameworks(approver)),
            call::Type::GetExecutors => response.get_executors = Some(self.executors(approver)),
            call::Type::GetTasks => response.get_tasks = Some(self.tasks(approver)),
            call::Type::GetState => response.get_state = Some(self.state(approver)),
            other => return Err(not_implemented(other.as_str_name())),
        }
        Ok(response)
    }

    fn state(&self, approver: &Approver) -> GetState {
        let (get_tasks, get_executors) = (Some(self.tasks(approver)), Some(self.executors(approver)));
        GetState { get_tasks, get_executors, get_frameworks: Some(self.frameworks(approver)) }
    }

    fn containers(&self, approver: &Approver) -> GetContainers {
        let live = self.executors.iter().filter(|(_, executor)| {
            let user = executor_user(&executor.info, &executor.framework.user);
            executor.state != ExecutorState::Terminated && approver.allows(Permission::ViewContainers, Some(user))
        });
        let containers = live.map(|(key, executor)| get_containers::Container {
            framework_id: Some(key.0.clone()),
            executor_id: Some(key.1.clone()),
            executor_name: Some(executor.info.name().to_owned()),
            container_id: executor.container.clone(),
            container_status: Some(ContainerStatus {
                container_id: Some(executor.container.clone()),
                executor_pid: executor.process.as_ref().map(|process| process.pid),
                ..Default::default()
            }),
        });
        GetContainers { containers: containers.collect() }
    }

    fn frameworks(&self, approver: &Approver) -> GetFrameworks {
        let infos: BTreeMap<_, _> = self.executors.iter().map(|(key, it)| (&key.0, &it.framework)).collect();
        let visible = infos.into_values().filter(|info| approver.can_view_framework(&info.user));
        let frameworks = visible.map(|info| get_frameworks::Framework { framework_info: info.clone() });
        GetFrameworks { frameworks: frameworks.collect(), ..Default::default() }
    }

    fn executors(&self, approver: &Approver) -> GetExecutors {
        let entry = |info: &ExecutorInfo, framework_user: &str| {
            let is_visible = approver.can_view_executor(info, framework_user);
            is_visible.then(|| get_executors::Executor { executor_info: info.clone() })
        };
        GetExecutors {
            executors: self.executors.values().filter_map(|it| entry(&it.info, &it.framework.user)).collect(),
            completed_executors: self
                .completed_executors
                .iter()
                .filter_map(|it| entry(&it.item, &it.framework_user))
                .collect(),
        }
    }

    fn tasks(&self, approver: &Approver) -> GetTasks {
        // Unlike the master, an agent shows a task only to those who may see its executor, which has the task's user.
        let is_visible = |task: &Task, framework_user: &str| {
            let user = task.user.as_deref().unwrap_or(framework_user);
            approver.can_view_task(task, framework_user) && approver.allows(Permission::ViewExecutors, Some(user))
        };
        let completed = self.completed_tasks.iter().filter(|it| is_visible(&it.item, &it.framework_user));
        let mut tasks =
            GetTasks { completed_tasks: completed.map(|it| it.item.clone()).collect(), ..Default::default() };
        for (key, executor) in &self.executors {
            for task in self.tasks_of(key).filter(|task| is_visible(task, &executor.framework.user)) {
                let mut queued = executor.queued.iter().flat_map(|launch| &launch.tasks);
                let list = match task.state().is_terminal() {
                    true => &mut tasks.terminated_tasks,
                    false if queued.any(|queued| queued.task_id == task.task_id) => &mut tasks.queued_tasks,
                    false => &mut tasks.launched_tasks,
                };
                list.push(task.clone());
            }
        }
        tasks
    }
}
