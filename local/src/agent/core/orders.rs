//! What the master asks of the agent.

use mesolet_proto::v1::executor::{Event, event};
use mesolet_proto::v1::task_status::Reason;
use mesolet_proto::v1::{
    DrainConfig, ExecutorInfo, FrameworkId, FrameworkInfo, KillPolicy, Resource, TaskId, TaskInfo, TaskState,
};

use super::executors::Stage;
use super::{Action, Agent, Changed, Executor, ExecutorKey, Phase};
use crate::driver::Connection;
use crate::link::{Launch, ToAgent, ToMaster};
use crate::tasks::{Verdict, archive, id_of, or_lost};
use crate::volumes::volume_id;

impl Agent {
    pub(in crate::agent) fn order(&mut self, link: Connection, order: ToAgent) {
        let registered = match self.phase {
            Phase::Running(current, _) if current == link => true,
            Phase::Registering(current, _) if current == link => false,
            _ => return,
        };
        match order {
            ToAgent::Shutdown(reason) => {
                self.dismissal = Some(reason);
                self.leave();
            }
            ToAgent::Registered { id, silence_limit, missing } => {
                tracing::info!(agent = %id, "registered");
                if self.info.id.replace(id).is_none() {
                    self.changed.insert(Changed::Agent);
                }
                self.silence_limit = silence_limit;
                self.phase = Phase::Running(link, self.now + silence_limit);
                self.resend_updates();
                for (framework, task) in missing {
                    self.report_missing(&framework, &task);
                }
            }
            _ if !registered => {}
            ToAgent::Ping => {
                self.phase = Phase::Running(link, self.now + self.silence_limit);
                self.tell_master(ToMaster::Pong);
            }
            ToAgent::Launch(launch) => self.launch(*launch),
            ToAgent::Kill { framework, kill } => self.kill(&framework, kill),
            ToAgent::Acknowledge { framework, acknowledge } => {
                self.acknowledged(&(framework, acknowledge.task_id), &acknowledge.uuid);
            }
            ToAgent::Message { framework, message } => {
                let key = (framework, message.executor_id);
                if self.executors.get(&key).is_some_and(|executor| executor.stage == Stage::Running) {
                    let message = Some(event::Message { data: message.data });
                    self.tell_executor(&key, event::Type::Message, Event { message, ..Default::default() });
                }
            }
            ToAgent::ShutdownExecutor { framework, executor } => self.shut_down(&(framework, executor)),
            ToAgent::ShutdownFramework(framework) => self.shut_framework_down(&framework),
            ToAgent::UpdateFramework(info) => {
                for (key, executor) in self.executors.iter_mut().filter(|(key, _)| info.id.as_ref() == Some(&key.0)) {
                    executor.framework = (*info).clone();
                    self.changed.insert(Changed::Executor(key.clone(), executor.container.clone()));
                }
                self.resend_updates();
            }
            ToAgent::Resources(resources) => self.replace_resources(resources),
            ToAgent::Drain(config) => self.drain(config),
        }
    }

    fn report_missing(&mut self, framework: &FrameworkInfo, task: &TaskId) {
        if !self.tasks.contains_key(&(id_of(framework), task.clone())) {
            let message = "Reconciliation: task unknown to the agent".to_owned();
            self.rule(
                framework,
                task,
                &Verdict(or_lost(framework, TaskState::TaskDropped), Reason::Reconciliation, message),
            );
        }
    }

    fn launch(&mut self, launch: Launch) {
        let Some(first) = launch.tasks.first() else { return };
        let framework = &launch.framework;
        let info = first.executor.clone().unwrap_or_else(|| command_executor(first, framework));
        let key = (id_of(framework), info.executor_id.clone());
        let stage = self.executors.get(&key).map(|executor| executor.stage);
        let obstacle = match (stage, launch.new_executor) {
            _ if self.draining.is_some() => Some("Task was received while agent was already draining"),
            (None, true) | (Some(Stage::Registering | Stage::Running), false) => None,
            (None, false) => Some("No executor is expected to launch and there is none running"),
            (Some(_), true) => Some("Master wants to launch executor, but one already exists"),
            (Some(_), false) => Some("Executor terminating"),
        };
        if let Some(obstacle) = obstacle {
            let reason = self.draining.map_or(Reason::ExecutorTerminated, |_| Reason::AgentDraining);
            let verdict = Verdict(or_lost(framework, TaskState::TaskDropped), reason, obstacle.into());
            launch.tasks.iter().for_each(|task| self.rule(framework, &task.task_id, &verdict));
            if matches!(stage, None | Some(Stage::Terminated)) {
                self.tell_master(ToMaster::Exited { framework: key.0, executor: key.1, status: -1 });
            }
            return;
        }
        if stage.is_none() {
            let command_task = first.executor.is_none().then(|| first.task_id.clone());
            let mut executor = Executor::new(info, framework.clone(), self.uuid().to_string().into(), command_task);
            executor.destroy_at = Some(self.now + self.timeouts.executor_registration);
            tracing::info!(framework = %key.0, executor = %key.1, container = %executor.container, "launching");
            self.changed.insert(Changed::Executor(key.clone(), executor.container.clone()));
            self.executors.insert(key.clone(), executor);
            self.actions.push_back(Action::Start(key.clone()));
        }
        launch.tasks.iter().for_each(|task| self.track(&key, framework, task));
        if let Some(executor) = self.executors.get_mut(&key) {
            executor.queued.push(launch);
        }
        if stage == Some(Stage::Running) {
            self.deliver(&key);
        }
    }

    fn kill(&mut self, framework: &FrameworkInfo, kill: event::Kill) {
        let owner = self.tasks.get(&(id_of(framework), kill.task_id.clone())).and_then(|tracked| tracked.owner());
        let Some((key, executor)) = owner.and_then(|key| Some((key.clone(), self.executors.get_mut(&key)?))) else {
            if self.executors.iter().any(|(key, it)| framework.id.as_ref() == Some(&key.0) && !it.disowned) {
                let state = or_lost(framework, TaskState::TaskDropped);
                self.rule(
                    framework,
                    &kill.task_id,
                    &Verdict(state, Reason::ExecutorTerminated, "Cannot find executor".into()),
                );
            }
            return;
        };
        if matches!(executor.stage, Stage::Terminating | Stage::Terminated) {
            return;
        }
        let queued = executor.queued.iter().position(|it| it.tasks.iter().any(|task| task.task_id == kill.task_id));
        let doomed = match queued {
            Some(index) => executor.queued.remove(index).tasks.into_iter().map(|task| task.task_id).collect(),
            None if executor.command_task.is_some() => return self.kill_command(&key, kill.kill_policy),
            None if executor.stage == Stage::Registering => vec![kill.task_id],
            None => {
                return self.tell_executor(&key, event::Type::Kill, Event { kill: Some(kill), ..Default::default() });
            }
        };
        if executor.command_task.is_some() {
            self.destroy(&key, None);
        }
        let message = "Killed before delivery to the executor".to_owned();
        let verdict = Verdict(TaskState::TaskKilled, Reason::TaskKilledDuringLaunch, message);
        doomed.iter().for_each(|task| self.rule(framework, task, &verdict));
    }

    /// Nobody is left to hear of the framework's tasks, so they get no more updates.
    pub(super) fn shut_framework_down(&mut self, framework: &FrameworkId) {
        for (key, tracked) in self.tasks.extract_if(.., |key, _| key.0 == *framework) {
            self.changed.insert(Changed::Task(key, tracked.record));
            if let Some(task) = tracked.task {
                archive(&mut self.completed_tasks, task);
            }
        }
        let keys: Vec<ExecutorKey> = self.executors.keys().filter(|key| key.0 == *framework).cloned().collect();
        for key in keys {
            self.executors.entry(key.clone()).and_modify(|executor| executor.disowned = true);
            self.shut_down(&key);
            self.retire_if_done(&key);
        }
    }

    fn replace_resources(&mut self, resources: Vec<Resource>) {
        for old in std::mem::replace(&mut self.resources, resources) {
            if volume_id(&old).is_some_and(|id| self.resources.iter().all(|new| volume_id(new) != Some(id))) {
                self.actions.push_back(Action::RemoveVolume(Box::new(old)));
            }
        }
        self.changed.insert(Changed::Agent);
    }

    fn drain(&mut self, config: DrainConfig) {
        let live = self.tasks.values().filter_map(|tracked| {
            let task = tracked.task.as_ref().filter(|task| !task.state().is_terminal())?;
            let asked = task.kill_policy.and_then(|policy| policy.grace_period);
            let grace_period = asked.into_iter().chain(config.max_grace_period).min_by_key(|grace| grace.nanoseconds);
            let kill_policy = config.max_grace_period.map(|_| KillPolicy { grace_period });
            let framework = self.executors.get(&tracked.owner()?)?.framework.clone();
            Some((framework, event::Kill { task_id: task.task_id.clone(), kill_policy }))
        });
        let kills: Vec<_> = live.collect();
        self.draining = (!self.executors.is_empty()).then_some(config);
        for (framework, kill) in kills {
            self.kill(&framework, kill);
        }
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
