//! An executor's calls, and its life from launch to exit.

use std::collections::BTreeSet;
use std::time::Duration;

use mesolet_proto::duration;
use mesolet_proto::v1::executor::{Event, call, event};
use mesolet_proto::v1::task_status::Reason;
use mesolet_proto::v1::{
    ContainerId, ExecutorInfo, FrameworkInfo, Resource, Task, TaskGroupInfo, TaskId, TaskState, TaskStatus,
};
use serde::{Deserialize, Serialize};

use super::{Action, Agent, Changed, ExecutorKey, Phase};
use crate::agent::process::{Identity, UNKNOWN_STATUS};
use crate::driver::{Connection, Time};
use crate::link::{Launch, ToMaster};
use crate::tasks::{Verdict, archive, id_of, or_lost};
use crate::volumes::{container_path, volume_id};
use crate::wire::Refusal;

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(30 * 60);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Stage {
    /// Until it subscribes, for the first time or after the agent's restart.
    #[default]
    Registering,
    /// Until it is shut down or exits. Losing the connection changes nothing.
    Running,
    /// Until it exits.
    Terminating,
    /// Until its tasks' last updates are acknowledged.
    Terminated,
}

/// What is not skipped is its record on disk.
#[derive(Deserialize, Serialize)]
pub(in crate::agent) struct Executor {
    pub info: ExecutorInfo,
    pub framework: FrameworkInfo,
    pub container: ContainerId,
    pub process: Option<Identity>,
    /// Set if the process is that task's own command, for which the agent speaks.
    pub command_task: Option<TaskId>,
    #[serde(skip)]
    pub(super) stage: Stage,
    /// Its framework is gone.
    #[serde(skip)]
    pub(super) disowned: bool,
    #[serde(skip)]
    pub(super) given_a_task: bool,
    #[serde(skip)]
    pub(super) queued: Vec<Launch>,
    /// With the time of the next heartbeat.
    #[serde(skip)]
    stream: Option<(Connection, Time)>,
    #[serde(skip)]
    pub(super) destroy_at: Option<Time>,
    /// What its tasks are told once it has exited, if the agent ended it for a reason.
    #[serde(skip)]
    verdict: Option<Verdict>,
}

impl Executor {
    pub(super) fn new(
        info: ExecutorInfo,
        framework: FrameworkInfo,
        container: ContainerId,
        command_task: Option<TaskId>,
    ) -> Self {
        Self {
            info,
            framework,
            container,
            process: None,
            command_task,
            stage: Stage::Registering,
            disowned: false,
            given_a_task: false,
            queued: Vec::new(),
            stream: None,
            destroy_at: None,
            verdict: None,
        }
    }

    pub(in crate::agent) fn key(&self) -> ExecutorKey {
        (id_of(&self.framework), self.info.executor_id.clone())
    }

    pub(in crate::agent) fn grace_period(&self, default: Duration) -> Duration {
        self.info.shutdown_grace_period.map_or(default, |grace| grace.to_duration())
    }

    pub(super) fn deadline(&self) -> Option<Time> {
        self.destroy_at.into_iter().chain(self.stream.map(|(_, heartbeat)| heartbeat)).min()
    }
}

impl Agent {
    fn caller(&mut self, key: &ExecutorKey) -> Result<&mut Executor, Refusal> {
        let known = self.executors.keys().any(|other| other.0 == key.0);
        let missing = if known { "Executor cannot be found" } else { "Framework cannot be found" };
        self.executors.get_mut(key).ok_or_else(|| Refusal::bad_request(missing))
    }

    fn subscribed_caller(&mut self, key: &ExecutorKey) -> Result<&mut Executor, Refusal> {
        if matches!(self.phase, Phase::Recovering(_)) {
            return Err(Refusal::unavailable("Agent has not finished recovery"));
        }
        match self.caller(key)? {
            executor if executor.stage == Stage::Registering => Err(Refusal::forbidden("Executor is not subscribed")),
            executor => Ok(executor),
        }
    }

    pub(in crate::agent) fn subscribe(
        &mut self,
        key: &ExecutorKey,
        connection: Connection,
        subscribe: call::Subscribe,
    ) -> Result<(), Refusal> {
        let (heartbeat, agent_info) = (self.now + HEARTBEAT_INTERVAL, self.info.clone());
        let executor = self.caller(key)?;
        if matches!(executor.stage, Stage::Terminating | Stage::Terminated) {
            let shutdown = Event { r#type: Some(event::Type::Shutdown.into()), ..Default::default() };
            self.actions.extend([Action::ToExecutor(connection, Box::new(shutdown)), Action::Close(connection)]);
            return Ok(());
        }
        (executor.stage, executor.destroy_at) = (Stage::Running, None);
        let earlier = executor.stream.replace((connection, heartbeat));
        let wanted = executor.given_a_task || !executor.queued.is_empty();
        let queued = executor.queued.iter().flat_map(|launch| &launch.tasks);
        let spared: BTreeSet<_> = queued.chain(&subscribe.unacknowledged_tasks).map(|it| it.task_id.clone()).collect();
        let framework = executor.framework.clone();
        let subscribed = Some(event::Subscribed {
            executor_info: executor.info.clone(),
            framework_info: framework.clone(),
            agent_info,
            container_id: Some(executor.container.clone()),
        });
        self.actions.extend(earlier.map(|(earlier, _)| Action::Close(earlier)));
        if !wanted {
            self.shut_down(key);
            return Ok(());
        }
        self.tell_executor(key, event::Type::Subscribed, Event { subscribed, ..Default::default() });
        for update in subscribe.unacknowledged_updates {
            self.executor_said(key, update.status);
        }
        let unseen =
            self.tasks_of(key).filter(|it| it.state() == TaskState::TaskStaging && !spared.contains(&it.task_id));
        let state = or_lost(&framework, TaskState::TaskDropped);
        let verdict = Verdict(state, Reason::AgentRestarted, "Task launched during agent restart".into());
        for task in unseen.map(|task| task.task_id.clone()).collect::<Vec<_>>() {
            self.rule(&framework, &task, &verdict);
        }
        self.deliver(key);
        Ok(())
    }

    pub(in crate::agent) fn stream_closed(&mut self, key: &ExecutorKey, connection: Connection) {
        if let Some(executor) = self.executors.get_mut(key) {
            executor.stream.take_if(|(current, _)| *current == connection);
        }
    }

    pub(in crate::agent) fn update(&mut self, key: &ExecutorKey, status: TaskStatus) -> Result<(), Refusal> {
        self.subscribed_caller(key)?;
        self.executor_said(key, status);
        Ok(())
    }

    pub(in crate::agent) fn message(&mut self, key: &ExecutorKey, message: call::Message) -> Result<(), Refusal> {
        if !self.subscribed_caller(key)?.disowned {
            self.tell_master(ToMaster::Message { framework: key.0.clone(), executor: key.1.clone(), message });
        }
        Ok(())
    }

    /// Lost if no one is listening, as in Mesos.
    pub(super) fn tell_executor(&mut self, key: &ExecutorKey, kind: event::Type, event: Event) {
        if let Some((connection, _)) = self.executors.get(key).and_then(|executor| executor.stream) {
            let event = Event { r#type: Some(kind.into()), ..event };
            self.actions.push_back(Action::ToExecutor(connection, Box::new(event)));
        }
    }

    pub(super) fn deliver(&mut self, key: &ExecutorKey) {
        if !self.attach_volumes(key) {
            return;
        }
        let Some(executor) = self.executors.get_mut(key) else { return };
        executor.given_a_task |= !executor.queued.is_empty();
        for Launch { mut tasks, grouped, .. } in std::mem::take(&mut executor.queued) {
            if grouped {
                let launch_group = Some(event::LaunchGroup { task_group: TaskGroupInfo { tasks } });
                self.tell_executor(key, event::Type::LaunchGroup, Event { launch_group, ..Default::default() });
            } else {
                let launch = tasks.pop().map(|task| event::Launch { task });
                self.tell_executor(key, event::Type::Launch, Event { launch, ..Default::default() });
            }
        }
    }

    pub(in crate::agent) fn volumes_of(&self, key: &ExecutorKey) -> Vec<Resource> {
        let own = self.executors.get(key).into_iter().flat_map(|executor| &executor.info.resources);
        let tasks = self.tasks_of(key).filter(|task| !task.state().is_terminal()).flat_map(|task| &task.resources);
        own.chain(tasks).filter(|resource| volume_id(resource).is_some()).cloned().collect()
    }

    /// Returns false if the executor is destroyed because they cannot be.
    pub(super) fn attach_volumes(&mut self, key: &ExecutorKey) -> bool {
        let volumes = self.volumes_of(key);
        let mut paths = BTreeSet::new();
        if let Some(path) = volumes.iter().map(container_path).find(|path| !paths.insert(*path)) {
            self.update_failed(key, format!("Two persistent volumes have the container path '{path}'"));
            return false;
        }
        self.actions.extend(self.executors.get(key).map(|it| Action::Attach(it.container.clone(), volumes)));
        true
    }

    pub(in crate::agent) fn update_failed(&mut self, key: &ExecutorKey, message: String) {
        if let Some(state) = self.executors.get(key).map(|it| or_lost(&it.framework, TaskState::TaskGone)) {
            self.destroy(key, Some(Verdict(state, Reason::ContainerUpdateFailed, message)));
        }
    }

    pub(super) fn tasks_of(&self, key: &ExecutorKey) -> impl Iterator<Item = &Task> {
        let owned = self.tasks.values().filter(move |it| it.framework == key.0 && it.executor.as_ref() == Some(&key.1));
        owned.filter_map(|tracked| tracked.task.as_ref())
    }

    pub(super) fn shut_down(&mut self, key: &ExecutorKey) {
        let Some(executor) = self.executors.get_mut(key) else { return };
        if matches!(executor.stage, Stage::Terminating | Stage::Terminated) {
            return;
        }
        executor.stage = Stage::Terminating;
        executor.destroy_at = Some(self.now + executor.grace_period(self.timeouts.executor_shutdown_grace_period));
        if executor.command_task.is_some() {
            self.actions.push_back(Action::Terminate(executor.container.clone()));
        }
        self.tell_executor(key, event::Type::Shutdown, Event::default());
    }

    pub(super) fn destroy(&mut self, key: &ExecutorKey, verdict: Option<Verdict>) {
        if let Some(executor) = self.executors.get_mut(key).filter(|executor| executor.stage != Stage::Terminated) {
            (executor.stage, executor.destroy_at) = (Stage::Terminating, None);
            executor.verdict = executor.verdict.take().or(verdict);
            self.actions.push_back(Action::Destroy(executor.container.clone()));
        }
    }

    pub(super) fn destroy_absentees(&mut self) {
        let limit = duration::format(self.timeouts.executor_reregistration);
        let absent = self.executors.iter().filter(|(_, executor)| executor.stage == Stage::Registering);
        let absent = absent.map(|(key, executor)| (key.clone(), or_lost(&executor.framework, TaskState::TaskGone)));
        for (key, state) in absent.collect::<Vec<_>>() {
            let message = format!("Executor did not reregister within {limit}");
            self.destroy(&key, Some(Verdict(state, Reason::ExecutorReregistrationTimeout, message)));
        }
    }

    pub(super) fn expire_executors(&mut self) {
        let now = self.now;
        let due = self.executors.iter().filter(|(_, executor)| executor.deadline().is_some_and(|at| at <= now));
        for key in due.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            let Some(executor) = self.executors.get_mut(&key) else { continue };
            if executor.destroy_at.is_some_and(|at| at <= now) {
                let limit = duration::format(self.timeouts.executor_registration);
                let message = format!("Executor did not register within {limit}");
                let verdict = Verdict(TaskState::TaskFailed, Reason::ExecutorRegistrationTimeout, message);
                let late = executor.stage == Stage::Registering;
                self.destroy(&key, late.then_some(verdict));
            } else if let Some((_, heartbeat)) = &mut executor.stream {
                *heartbeat = now + HEARTBEAT_INTERVAL;
                self.tell_executor(&key, event::Type::Heartbeat, Event::default());
            }
        }
    }

    pub(in crate::agent) fn started(&mut self, key: &ExecutorKey, process: Identity) {
        let Some(executor) = self.executors.get_mut(key) else { return };
        executor.process = Some(process);
        self.changed.insert(Changed::Executor(key.clone(), executor.container.clone()));
        if executor.command_task.is_some() && executor.stage == Stage::Registering {
            self.command_started(key);
        }
    }

    /// The executor has no sandbox, so its tasks never came near running.
    pub(in crate::agent) fn sandbox_failed(&mut self, key: &ExecutorKey, message: String) {
        if let Some(state) = self.executors.get(key).map(|it| or_lost(&it.framework, TaskState::TaskDropped)) {
            self.destroy(key, Some(Verdict(state, Reason::ExecutorTerminated, message)));
            self.exited(key, UNKNOWN_STATUS);
        }
    }

    pub(in crate::agent) fn launch_failed(&mut self, key: &ExecutorKey, cause: &str) {
        let message = format!("Failed to launch container: {cause}");
        self.destroy(key, Some(Verdict(TaskState::TaskFailed, Reason::ContainerLaunchFailed, message)));
        self.exited(key, UNKNOWN_STATUS);
    }

    /// None of the executor's processes is left. `status` is the first one's wait status.
    pub(in crate::agent) fn exited(&mut self, key: &ExecutorKey, status: i32) {
        if self.executors.get(key).is_some_and(|it| it.command_task.is_some() && it.verdict.is_none()) {
            self.command_exited(key, status);
        }
        let Some(executor) = self.executors.get_mut(key) else { return };
        let verdict = executor.verdict.take();
        tracing::info!(framework = %key.0, executor = %key.1, status, why = verdict.as_ref().map(|it| &it.2), "exited");
        (executor.stage, executor.destroy_at) = (Stage::Terminated, None);
        executor.queued.clear();
        let (framework, known_to_master) = (executor.framework.clone(), executor.command_task.is_none());
        let verdict = verdict.unwrap_or_else(|| {
            Verdict(TaskState::TaskFailed, Reason::ExecutorTerminated, "Executor terminated".into())
        });
        let live = self.tasks_of(key).filter(|task| !task.state().is_terminal());
        for task in live.map(|task| task.task_id.clone()).collect::<Vec<_>>() {
            self.rule(&framework, &task, &verdict);
        }
        if known_to_master {
            self.tell_master(ToMaster::Exited { framework: key.0.clone(), executor: key.1.clone(), status });
        }
        self.retire_if_done(key);
    }

    pub(super) fn retire_if_done(&mut self, key: &ExecutorKey) {
        let done = self.executors.get(key).is_some_and(|it| it.stage == Stage::Terminated);
        if done
            && self.tasks_of(key).next().is_none()
            && let Some(executor) = self.executors.remove(key)
        {
            self.actions.extend(executor.stream.map(|(connection, _)| Action::Close(connection)));
            self.changed.insert(Changed::Executor(key.clone(), executor.container));
            archive(&mut self.completed_executors, executor.info);
            self.draining.take_if(|_| self.executors.is_empty());
        }
    }
}
