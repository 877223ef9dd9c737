//! The master's messages to the agent.

use mesolet_proto::v1::executor::{Event, event};
use mesolet_proto::v1::task_status::Reason;
use mesolet_proto::v1::{ExecutorInfo, FrameworkId, FrameworkInfo, Resource, TaskInfo, TaskState};

use super::executors::ExecutorState;
use super::{Action, AgentCore, AgentState, DirtyRecord, Executor, ExecutorKey, TrackedTask};
use crate::driver::ConnectionId;
use crate::link::{Launch, Registered, ToAgent, ToMaster};
use crate::tasks::{StatusTemplate, framework_id_of, volume_id};

impl AgentCore {
    pub(crate) fn handle_master_message(&mut self, link: ConnectionId, message: ToAgent) {
        match message {
            _ if self.link() != Some(link) => {}
            ToAgent::Shutdown(reason) => {
                self.shutdown_reason = Some(reason);
                self.shut_down();
            }
            ToAgent::Registered(Registered { id, silence_limit, missing }) => {
                tracing::info!(agent = %id, "registered");
                if self.info.id.replace(id).is_none() {
                    self.dirty.insert(DirtyRecord::Agent);
                }
                self.ping_timeout = silence_limit;
                self.state = AgentState::Running(link, self.now + silence_limit);
                self.resend_updates();
                for (framework, task) in missing {
                    if !self.tasks.contains_key(&(framework_id_of(&framework), task.clone())) {
                        let message = "Reconciliation: task unknown to the agent";
                        let template = StatusTemplate::dropped(&framework, Reason::Reconciliation, message);
                        self.generate_update(&framework, &task, &template);
                    }
                }
            }
            _ if !matches!(self.state, AgentState::Running(..)) => {}
            ToAgent::Ping => {
                self.state = AgentState::Running(link, self.now + self.ping_timeout);
                self.send_to_master(ToMaster::Pong);
            }
            ToAgent::Launch(launch) => self.launch(*launch),
            ToAgent::Kill { framework, kill } => self.kill(&framework, kill),
            ToAgent::Acknowledge { framework, acknowledge } => {
                self.handle_acknowledgement(&(framework, acknowledge.task_id), &acknowledge.uuid);
            }
            ToAgent::Message { framework, message } => {
                let key = (framework, message.executor_id);
                if self.executors.get(&key).is_some_and(|executor| executor.state == ExecutorState::Running) {
                    let message = Some(event::Message { data: message.data });
                    self.send_to_executor(&key, event::Type::Message, Event { message, ..Default::default() });
                }
            }
            ToAgent::ShutdownExecutor { framework, executor } => self.shut_down_executor(&(framework, executor)),
            ToAgent::ShutdownFramework(framework) => self.shut_down_framework(&framework),
            ToAgent::UpdateFramework(info) => {
                for (key, executor) in self.executors.iter_mut().filter(|(key, _)| info.id.as_ref() == Some(&key.0)) {
                    executor.framework = (*info).clone();
                    self.dirty.insert(DirtyRecord::Executor(key.clone(), executor.container.clone()));
                }
                self.resend_updates();
            }
            ToAgent::Resources(resources) => self.replace_resources(resources),
            ToAgent::Drain(config) => self.drain(config),
        }
    }

    fn launch(&mut self, launch: Launch) {
        let Some(first) = launch.tasks.first() else { return };
        let framework = &launch.framework;
        let info = first.executor.clone().unwrap_or_else(|| command_executor(first, framework));
        let key = (framework_id_of(framework), info.executor_id.clone());
        let executor_state = self.executors.get(&key).map(|executor| executor.state);
        let drop_message = match (executor_state, launch.new_executor) {
            _ if self.draining.is_some() => Some("Task was received while agent was already draining"),
            (None, true) | (Some(ExecutorState::Registering | ExecutorState::Running), false) => None,
            (None, false) => Some("No executor is expected to launch and there is none running"),
            (Some(_), true) => Some("Master wants to launch executor, but one already exists"),
            (Some(_), false) => Some("Executor terminating"),
        };
        let reason = self.draining.map_or(Reason::ExecutorTerminated, |_| Reason::AgentDraining);
        let dropped = drop_message.map(|message| StatusTemplate::dropped(framework, reason, message));
        if let Some(template) = self.launch_denial(&launch).or(dropped) {
            launch.tasks.iter().for_each(|task| self.generate_update(framework, &task.task_id, &template));
            if matches!(executor_state, None | Some(ExecutorState::Terminated)) {
                self.send_to_master(ToMaster::Exited { framework: key.0, executor: key.1, status: -1 });
            }
            return;
        }
        if executor_state.is_none() {
            let executor = Executor {
                info,
                framework: framework.clone(),
                container: self.uuid().to_string().into(),
                command_task: first.executor.is_none().then(|| first.task_id.clone()),
                destroy_at: Some(self.now + self.timeouts.executor_registration),
                ..Default::default()
            };
            tracing::info!(framework = %key.0, executor = %key.1, container = %executor.container, "launching");
            self.dirty.insert(DirtyRecord::Executor(key.clone(), executor.container.clone()));
            self.executors.insert(key.clone(), executor);
            self.actions.push_back(Action::Start(key.clone()));
        }
        launch.tasks.iter().for_each(|task| self.add_task(&key, framework, task));
        if let Some(executor) = self.executors.get_mut(&key) {
            executor.queued.push(launch);
        }
        if executor_state == Some(ExecutorState::Running) {
            self.send_queued_tasks(&key);
        }
    }

    pub(super) fn kill(&mut self, framework: &FrameworkInfo, kill: event::Kill) {
        let tracked = self.tasks.get(&(framework_id_of(framework), kill.task_id.clone()));
        let owner = tracked.and_then(TrackedTask::executor_key);
        let Some((key, executor)) = owner.and_then(|key| Some((key.clone(), self.executors.get_mut(&key)?))) else {
            if self.executors.iter().any(|(key, it)| framework.id.as_ref() == Some(&key.0) && !it.framework_removed) {
                let template = StatusTemplate::dropped(framework, Reason::ExecutorTerminated, "Cannot find executor");
                self.generate_update(framework, &kill.task_id, &template);
            }
            return;
        };
        if matches!(executor.state, ExecutorState::Terminating | ExecutorState::Terminated) {
            return;
        }
        let queued = executor.queued.iter().position(|it| it.tasks.iter().any(|task| task.task_id == kill.task_id));
        let killed_tasks = match queued {
            Some(index) => executor.queued.remove(index).tasks.into_iter().map(|task| task.task_id).collect(),
            None if executor.command_task.is_some() => return self.kill_command(&key, kill.kill_policy),
            None if executor.state == ExecutorState::Registering => vec![kill.task_id],
            None => {
                let event = Event { kill: Some(kill), ..Default::default() };
                return self.send_to_executor(&key, event::Type::Kill, event);
            }
        };
        if executor.command_task.is_some() {
            self.destroy_executor(&key, None);
        }
        let message = "Killed before delivery to the executor";
        let template = StatusTemplate::new(TaskState::TaskKilled, Reason::TaskKilledDuringLaunch, message);
        killed_tasks.iter().for_each(|task| self.generate_update(framework, task, &template));
    }

    /// The framework's tasks get no more status updates, since no scheduler is left to receive them.
    pub(super) fn shut_down_framework(&mut self, framework: &FrameworkId) {
        for (key, tracked) in self.tasks.extract_if(.., |key, _| key.0 == *framework).collect::<Vec<_>>() {
            self.dirty.insert(DirtyRecord::Task(key, tracked.record));
            if let Some(task) = tracked.task {
                self.add_completed_task(task);
            }
        }
        let keys: Vec<ExecutorKey> = self.executors.keys().filter(|key| key.0 == *framework).cloned().collect();
        for key in keys {
            self.executors.entry(key.clone()).and_modify(|executor| executor.framework_removed = true);
            self.shut_down_executor(&key);
            self.remove_executor_if_done(&key);
        }
    }

    fn replace_resources(&mut self, resources: Vec<Resource>) {
        let volumes = resources.iter().filter(|resource| volume_id(resource).is_some());
        self.actions.extend(volumes.map(|volume| Action::CreateVolume(Box::new(volume.clone()))));
        for old in std::mem::replace(&mut self.resources, resources) {
            if volume_id(&old).is_some_and(|id| self.resources.iter().all(|new| volume_id(new) != Some(id))) {
                self.actions.push_back(Action::RemoveVolume(Box::new(old)));
            }
        }
        self.dirty.insert(DirtyRecord::Agent);
    }
}

fn command_executor(task: &TaskInfo, framework: &FrameworkInfo) -> ExecutorInfo {
    ExecutorInfo {
        executor_id: task.task_id.as_str().into(),
        framework_id: framework.id.clone(),
        name: Some(format!("Command Executor (Task: {})", task.task_id)),
        command: task.command.clone(),
        container: task.container.clone(),
        ..Default::default()
    }
}
