//! The responses to the operator API's `GET_*` calls.

use std::collections::BTreeMap;

use mesolet_proto::duration;
use mesolet_proto::v1::agent::response::{
    GetAgent, GetContainers, GetExecutors, GetFlags, GetFrameworks, GetHealth, GetState, GetTasks, GetVersion,
    get_containers, get_executors, get_frameworks,
};
use mesolet_proto::v1::agent::{Response, call};
use mesolet_proto::v1::{ContainerStatus, ExecutorInfo, Flag, VersionInfo};

use super::AgentCore;
use super::executors::ExecutorState;
use crate::server::MESOS_VERSION;
use crate::wire::{Result, not_implemented};

impl AgentCore {
    /// The caller sets the response's `type`.
    pub(crate) fn view(&self, kind: call::Type) -> Result<Response> {
        let mut response = Response::default();
        match kind {
            call::Type::GetHealth => response.get_health = Some(GetHealth { healthy: true }),
            call::Type::GetVersion => {
                let version_info = VersionInfo { version: MESOS_VERSION.to_owned(), ..Default::default() };
                response.get_version = Some(GetVersion { version_info });
            }
            call::Type::GetFlags => response.get_flags = Some(self.flags()),
            call::Type::GetAgent => {
                let agent_info = Some(self.info.clone());
                response.get_agent = Some(GetAgent { agent_info, drain_config: self.draining, ..Default::default() });
            }
            call::Type::GetContainers => response.get_containers = Some(self.containers()),
            call::Type::GetFrameworks => response.get_frameworks = Some(self.frameworks()),
            call::Type::GetExecutors => response.get_executors = Some(self.executors()),
            call::Type::GetTasks => response.get_tasks = Some(self.tasks()),
            call::Type::GetState => response.get_state = Some(self.state()),
            other => return Err(not_implemented(other.as_str_name())),
        }
        Ok(response)
    }

    fn state(&self) -> GetState {
        let (get_tasks, get_executors) = (Some(self.tasks()), Some(self.executors()));
        GetState { get_tasks, get_executors, get_frameworks: Some(self.frameworks()) }
    }

    /// Reports only the timeouts.
    fn flags(&self) -> GetFlags {
        let timeouts = [
            ("executor_registration_timeout", self.timeouts.executor_registration),
            ("executor_reregistration_timeout", self.timeouts.executor_reregistration),
            ("executor_shutdown_grace_period", self.timeouts.executor_shutdown_grace_period),
            ("recovery_timeout", self.timeouts.recovery),
        ];
        let flag = |(name, time): (&str, _)| Flag { name: name.to_owned(), value: Some(duration::format(time)) };
        GetFlags { flags: timeouts.map(flag).into() }
    }

    fn containers(&self) -> GetContainers {
        let live = self.executors.iter().filter(|(_, executor)| executor.state != ExecutorState::Terminated);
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

    fn frameworks(&self) -> GetFrameworks {
        let infos: BTreeMap<_, _> = self.executors.iter().map(|(key, it)| (&key.0, &it.framework)).collect();
        let frameworks = infos.into_values().map(|info| get_frameworks::Framework { framework_info: info.clone() });
        GetFrameworks { frameworks: frameworks.collect(), ..Default::default() }
    }

    fn executors(&self) -> GetExecutors {
        let entry = |info: &ExecutorInfo| get_executors::Executor { executor_info: info.clone() };
        GetExecutors {
            executors: self.executors.values().map(|executor| entry(&executor.info)).collect(),
            completed_executors: self.completed_executors.iter().map(entry).collect(),
        }
    }

    fn tasks(&self) -> GetTasks {
        let mut tasks = GetTasks { completed_tasks: self.completed_tasks.clone().into(), ..Default::default() };
        for (key, executor) in &self.executors {
            for task in self.tasks_of(key) {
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
