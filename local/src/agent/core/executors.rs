//! An executor's calls, and its life from launch to exit. A task with a command and no executor counts as one too.

use std::collections::BTreeSet;
use std::time::Duration;

use http::StatusCode;
use mesolet_proto::duration;
use mesolet_proto::v1::executor::call::Subscribe;
use mesolet_proto::v1::executor::{Call, Event, call, event};
use mesolet_proto::v1::framework_info::capability::Type as Capability;
use mesolet_proto::v1::task_status::{Reason, Source};
use mesolet_proto::v1::{
    ContainerId, ExecutorId, ExecutorInfo, FrameworkInfo, KillPolicy, Resource, Task, TaskGroupInfo, TaskId, TaskState,
    TaskStatus,
};
use serde::{Deserialize, Serialize};

use super::{Action, AgentCore, AgentState, Completed, DirtyRecord, ExecutorKey};
use crate::agent::process::{ProcessIdentity, UNKNOWN_STATUS};
use crate::driver::{ConnectionId, Time};
use crate::link::{Launch, ToMaster};
use crate::tasks::{
    MAX_COMPLETED, StatusTemplate, container_path, framework_id_of, has_capability, push_bounded, state_or_lost,
    volume_id,
};
use crate::wire::{CallError, Result, check_uuid, forbidden, invalid, not_implemented, require, required};

const HEARTBEAT_INTERVAL: Duration = Duration::from_mins(30);
const KILL_GRACE_PERIOD: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum ExecutorState {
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

/// The fields that are not skipped are checkpointed.
#[derive(Default, Deserialize, Serialize)]
pub(crate) struct Executor {
    pub info: ExecutorInfo,
    pub framework: FrameworkInfo,
    pub container: ContainerId,
    pub process: Option<ProcessIdentity>,
    /// Set if the process is this task's own command. Mesos would run its command executor; here the agent itself sends
    /// the task's statuses.
    pub command_task: Option<TaskId>,
    #[serde(skip)]
    pub(super) state: ExecutorState,
    #[serde(skip)]
    pub(super) framework_removed: bool,
    #[serde(skip)]
    pub(super) has_received_task: bool,
    #[serde(skip)]
    pub(super) queued: Vec<Launch>,
    /// The executor's subscription, with the time of its next heartbeat.
    #[serde(skip)]
    pub(super) stream: Option<(ConnectionId, Time)>,
    #[serde(skip)]
    pub(super) destroy_at: Option<Time>,
    /// The status that the executor's live tasks get when it has exited, if the agent is destroying it for a known
    /// reason.
    #[serde(skip)]
    pub(super) pending_termination: Option<StatusTemplate>,
}

impl Executor {
    pub(crate) fn key(&self) -> ExecutorKey {
        (framework_id_of(&self.framework), self.info.executor_id.clone())
    }

    pub(crate) fn grace_period(&self, default: Duration) -> Duration {
        self.info.shutdown_grace_period.map_or(default, |grace| grace.to_duration())
    }

    pub(super) fn deadline(&self) -> Option<Time> {
        self.destroy_at.into_iter().chain(self.stream.map(|(_, heartbeat)| heartbeat)).min()
    }
}

fn check_status(status: &TaskStatus, caller: &ExecutorId) -> Result {
    check_uuid(required(status.uuid.as_ref(), "uuid")?)?;
    let check = |holds, problem| require(holds, format_args!("Failed to validate Call: {problem}"));
    let is_own = status.executor_id.as_ref().is_none_or(|named| named == caller);
    check(is_own, "ExecutorID in Call does not match ExecutorID in TaskStatus")?;
    check(status.source() == Source::Executor, "Received Call with invalid source, expecting 'SOURCE_EXECUTOR'")?;
    check(status.state() != TaskState::TaskStaging, "Received TASK_STAGING from an executor, which is not allowed")
}

impl AgentCore {
    fn executor_mut(&mut self, key: &ExecutorKey) -> Result<&mut Executor> {
        let known = self.executors.keys().any(|other| other.0 == key.0);
        let missing = if known { "Executor cannot be found" } else { "Framework cannot be found" };
        self.executors.get_mut(key).ok_or_else(|| invalid(missing))
    }

    pub(crate) fn check_recovered(&self) -> Result {
        let AgentState::Recovering(_) = self.state else { return Ok(()) };
        Err(CallError(StatusCode::SERVICE_UNAVAILABLE, "Agent has not finished recovery".into()))
    }

    fn subscribed_executor_mut(&mut self, key: &ExecutorKey) -> Result<&mut Executor> {
        self.check_recovered()?;
        let subscribed = Some(self.executor_mut(key)?).filter(|executor| executor.state != ExecutorState::Registering);
        subscribed.ok_or_else(|| forbidden("Executor is not subscribed"))
    }

    pub(crate) fn handle_subscribe(&mut self, key: &ExecutorKey, connection: ConnectionId, call: Subscribe) -> Result {
        let (heartbeat, agent_info) = (self.now + HEARTBEAT_INTERVAL, self.info.clone());
        let executor = self.executor_mut(key)?;
        if matches!(executor.state, ExecutorState::Terminating | ExecutorState::Terminated) {
            let shutdown = Event { r#type: Some(event::Type::Shutdown.into()), ..Default::default() };
            self.actions.extend([Action::ToExecutor(connection, Box::new(shutdown)), Action::Close(connection)]);
            return Ok(());
        }
        (executor.state, executor.destroy_at) = (ExecutorState::Running, None);
        let earlier = executor.stream.replace((connection, heartbeat));
        let has_work = executor.has_received_task || !executor.queued.is_empty();
        let queued = executor.queued.iter().flat_map(|launch| &launch.tasks);
        let known = BTreeSet::from_iter(queued.chain(&call.unacknowledged_tasks).map(|it| it.task_id.clone()));
        let framework = executor.framework.clone();
        let subscribed = Some(event::Subscribed {
            executor_info: executor.info.clone(),
            framework_info: framework.clone(),
            agent_info,
            container_id: Some(executor.container.clone()),
        });
        self.actions.extend(earlier.map(|(earlier, _)| Action::Close(earlier)));
        if !has_work {
            self.shut_down_executor(key);
            return Ok(());
        }
        self.send_to_executor(key, event::Type::Subscribed, Event { subscribed, ..Default::default() });
        for update in call.unacknowledged_updates {
            self.handle_executor_status(key, update.status);
        }
        let staging = self.tasks_of(key).filter(|task| task.state() == TaskState::TaskStaging);
        let undelivered: Vec<_> = staging.map(|it| it.task_id.clone()).filter(|id| !known.contains(id)).collect();
        let message = "Task launched during agent restart";
        let template = StatusTemplate::dropped(&framework, Reason::AgentRestarted, message);
        undelivered.iter().for_each(|task| self.generate_update(&framework, task, &template));
        self.send_queued_tasks(key);
        Ok(())
    }

    /// Handles any call but `SUBSCRIBE`.
    pub(crate) fn handle_call(&mut self, call: Call) -> Result {
        let (kind, key) = (call.r#type(), (call.framework_id, call.executor_id));
        match kind {
            call::Type::Update => {
                let status = required(call.update, "update")?.status;
                check_status(&status, &key.1)?;
                self.subscribed_executor_mut(&key)?;
                self.handle_executor_status(&key, status);
            }
            call::Type::Message => {
                let message = required(call.message, "message")?;
                if !self.subscribed_executor_mut(&key)?.framework_removed {
                    self.send_to_master(ToMaster::Message { framework: key.0, executor: key.1, message });
                }
            }
            call::Type::Heartbeat => {}
            call::Type::Subscribe | call::Type::Unknown => return Err(not_implemented(kind.as_str_name())),
        }
        Ok(())
    }

    /// Dropped if the executor is not connected, as in Mesos.
    pub(super) fn send_to_executor(&mut self, key: &ExecutorKey, kind: event::Type, event: Event) {
        if let Some((connection, _)) = self.executors.get(key).and_then(|executor| executor.stream) {
            let event = Event { r#type: Some(kind.into()), ..event };
            self.actions.push_back(Action::ToExecutor(connection, Box::new(event)));
        }
    }

    pub(super) fn send_queued_tasks(&mut self, key: &ExecutorKey) {
        if !self.attach_volumes(key) {
            return;
        }
        let Some(executor) = self.executors.get_mut(key) else { return };
        executor.has_received_task |= !executor.queued.is_empty();
        for Launch { mut tasks, grouped, .. } in std::mem::take(&mut executor.queued) {
            if grouped {
                let launch_group = Some(event::LaunchGroup { task_group: TaskGroupInfo { tasks } });
                self.send_to_executor(key, event::Type::LaunchGroup, Event { launch_group, ..Default::default() });
            } else {
                let launch = tasks.pop().map(|task| event::Launch { task });
                self.send_to_executor(key, event::Type::Launch, Event { launch, ..Default::default() });
            }
        }
    }

    /// What the executor's container holds: the executor's own resources, and those of its live tasks.
    pub(super) fn resources_of(&self, key: &ExecutorKey) -> impl Iterator<Item = &Resource> {
        let own = self.executors.get(key).into_iter().flat_map(|executor| &executor.info.resources);
        let tasks = self.tasks_of(key).filter(|task| !task.state().is_terminal()).flat_map(|task| &task.resources);
        own.chain(tasks)
    }

    pub(crate) fn volumes_of(&self, key: &ExecutorKey) -> Vec<Resource> {
        self.resources_of(key).filter(|resource| volume_id(resource).is_some()).cloned().collect()
    }

    /// If two volumes conflict, destroys the executor and returns false.
    pub(super) fn attach_volumes(&mut self, key: &ExecutorKey) -> bool {
        let volumes = self.volumes_of(key);
        let mut paths = BTreeSet::new();
        if let Some(path) = volumes.iter().map(container_path).find(|path| !paths.insert(*path)) {
            let message = format!("Two persistent volumes have the container path '{path}'");
            self.handle_container_update_failed(key, message);
            return false;
        }
        self.actions.extend(self.executors.get(key).map(|it| Action::Attach(it.container.clone(), volumes)));
        true
    }

    pub(crate) fn handle_container_update_failed(&mut self, key: &ExecutorKey, message: String) {
        if let Some(state) = self.executors.get(key).map(|it| state_or_lost(&it.framework, TaskState::TaskGone)) {
            self.destroy_executor(key, Some(StatusTemplate::new(state, Reason::ContainerUpdateFailed, message)));
        }
    }

    pub(super) fn tasks_of(&self, key: &ExecutorKey) -> impl Iterator<Item = &Task> {
        let owned = self.tasks.values().filter(move |it| it.framework == key.0 && it.executor.as_ref() == Some(&key.1));
        owned.filter_map(|tracked| tracked.task.as_ref())
    }

    pub(super) fn shut_down_executor(&mut self, key: &ExecutorKey) {
        let Some(executor) = self.executors.get_mut(key) else { return };
        if matches!(executor.state, ExecutorState::Terminating | ExecutorState::Terminated) {
            return;
        }
        executor.state = ExecutorState::Terminating;
        executor.destroy_at = Some(self.now + executor.grace_period(self.timeouts.executor_shutdown_grace_period));
        if executor.command_task.is_some() {
            self.actions.push_back(Action::Terminate(executor.container.clone()));
        }
        self.send_to_executor(key, event::Type::Shutdown, Event::default());
    }

    pub(super) fn destroy_executor(&mut self, key: &ExecutorKey, template: Option<StatusTemplate>) {
        if let Some(executor) = self.executors.get_mut(key).filter(|it| it.state != ExecutorState::Terminated) {
            (executor.state, executor.destroy_at) = (ExecutorState::Terminating, None);
            executor.pending_termination = executor.pending_termination.take().or(template);
            self.actions.push_back(Action::Destroy(executor.container.clone()));
        }
    }

    pub(super) fn destroy_unregistered_executors(&mut self) {
        let limit = duration::format(self.timeouts.executor_reregistration);
        let absent = self.executors.iter().filter(|(_, executor)| executor.state == ExecutorState::Registering);
        let absent = absent.map(|(key, it)| (key.clone(), state_or_lost(&it.framework, TaskState::TaskGone)));
        for (key, state) in absent.collect::<Vec<_>>() {
            let message = format!("Executor did not reregister within {limit}");
            let template = StatusTemplate::new(state, Reason::ExecutorReregistrationTimeout, message);
            self.destroy_executor(&key, Some(template));
        }
    }

    pub(super) fn check_executor_timeouts(&mut self) {
        let now = self.now;
        let due = self.executors.iter().filter(|(_, executor)| executor.deadline().is_some_and(|at| at <= now));
        for key in due.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            let Some(executor) = self.executors.get_mut(&key) else { continue };
            if executor.destroy_at.is_some_and(|at| at <= now) {
                let limit = duration::format(self.timeouts.executor_registration);
                let message = format!("Executor did not register within {limit}");
                let template = StatusTemplate::new(TaskState::TaskFailed, Reason::ExecutorRegistrationTimeout, message);
                let never_registered = executor.state == ExecutorState::Registering;
                self.destroy_executor(&key, never_registered.then_some(template));
            } else if let Some((_, heartbeat)) = &mut executor.stream {
                *heartbeat = now + HEARTBEAT_INTERVAL;
                self.send_to_executor(&key, event::Type::Heartbeat, Event::default());
            }
        }
    }

    pub(crate) fn handle_started(&mut self, key: &ExecutorKey, process: ProcessIdentity) {
        let Some(executor) = self.executors.get_mut(key) else { return };
        executor.process = Some(process);
        self.dirty.insert(DirtyRecord::Executor(key.clone(), executor.container.clone()));
        if executor.command_task.is_some() && executor.state == ExecutorState::Registering {
            (executor.state, executor.destroy_at) = (ExecutorState::Running, None);
            executor.queued.clear();
            self.send_command_status(key, TaskState::TaskStarting, None);
            self.send_command_status(key, TaskState::TaskRunning, None);
        }
    }

    /// The sandbox could not be created, so the executor was never started.
    pub(crate) fn handle_sandbox_failed(&mut self, key: &ExecutorKey, message: String) {
        let Some(executor) = self.executors.get(key) else { return };
        let template = StatusTemplate::dropped(&executor.framework, Reason::ExecutorTerminated, message);
        self.destroy_executor(key, Some(template));
        self.handle_exited(key, UNKNOWN_STATUS);
    }

    pub(crate) fn handle_launch_failed(&mut self, key: &ExecutorKey, cause: &str) {
        let message = format!("Failed to launch container: {cause}");
        let template = StatusTemplate::new(TaskState::TaskFailed, Reason::ContainerLaunchFailed, message);
        self.destroy_executor(key, Some(template));
        self.handle_exited(key, UNKNOWN_STATUS);
    }

    /// None of the executor's processes is left. `status` is the wait status of its main process.
    pub(crate) fn handle_exited(&mut self, key: &ExecutorKey, status: i32) {
        if self.executors.get(key).is_some_and(|it| it.command_task.is_some() && it.pending_termination.is_none()) {
            self.command_exited(key, status);
        }
        let Some(executor) = self.executors.get_mut(key) else { return };
        let template = executor.pending_termination.take();
        tracing::info!(framework = %key.0, executor = %key.1, status, reason = template.as_ref().map(|it| &it.message), "exited");
        (executor.state, executor.destroy_at) = (ExecutorState::Terminated, None);
        executor.queued.clear();
        let (framework, known_to_master) = (executor.framework.clone(), executor.command_task.is_none());
        let unexplained = StatusTemplate::new(TaskState::TaskFailed, Reason::ExecutorTerminated, "Executor terminated");
        let template = template.unwrap_or(unexplained);
        let live = self.tasks_of(key).filter(|task| !task.state().is_terminal());
        for task in live.map(|task| task.task_id.clone()).collect::<Vec<_>>() {
            self.generate_update(&framework, &task, &template);
        }
        if known_to_master {
            self.send_to_master(ToMaster::Exited { framework: key.0.clone(), executor: key.1.clone(), status });
        }
        self.remove_executor_if_done(key);
    }

    pub(super) fn remove_executor_if_done(&mut self, key: &ExecutorKey) {
        let is_terminated = self.executors.get(key).is_some_and(|it| it.state == ExecutorState::Terminated);
        let done = is_terminated && self.tasks_of(key).next().is_none();
        if done && let Some(executor) = self.executors.remove(key) {
            self.actions.extend(executor.stream.map(|(connection, _)| Action::Close(connection)));
            self.dirty.insert(DirtyRecord::Executor(key.clone(), executor.container));
            let completed = Completed { item: executor.info, framework_user: executor.framework.user };
            push_bounded(&mut self.completed_executors, completed, MAX_COMPLETED);
            self.finish_drain();
        }
    }

    pub(super) fn kill_command(&mut self, key: &ExecutorKey, policy: Option<KillPolicy>) {
        let policy = policy.or_else(|| self.tasks_of(key).next()?.kill_policy);
        let grace = policy.and_then(|policy| policy.grace_period).map_or(KILL_GRACE_PERIOD, |it| it.to_duration());
        let Some(executor) = self.executors.get_mut(key) else { return };
        (executor.state, executor.destroy_at) = (ExecutorState::Terminating, Some(self.now + grace));
        self.actions.push_back(Action::Terminate(executor.container.clone()));
        if has_capability(&executor.framework, Capability::TaskKillingState) {
            self.send_command_status(key, TaskState::TaskKilling, None);
        }
    }

    fn command_exited(&mut self, key: &ExecutorKey, status: i32) {
        let Some(executor) = self.executors.get_mut(key) else { return };
        executor.queued.clear();
        let state = match (executor.state, status) {
            (ExecutorState::Terminating, _) => TaskState::TaskKilled,
            (_, 0) => TaskState::TaskFinished,
            _ => TaskState::TaskFailed,
        };
        let message = match status {
            UNKNOWN_STATUS => "Command ended with a status that was lost in the agent's restart".to_owned(),
            _ if libc::WIFEXITED(status) => format!("Command exited with status {}", libc::WEXITSTATUS(status)),
            _ => format!("Command terminated with signal {}", libc::WTERMSIG(status)),
        };
        self.send_command_status(key, state, Some(message));
    }

    fn send_command_status(&mut self, key: &ExecutorKey, state: TaskState, message: Option<String>) {
        let Some(task_id) = self.tasks_of(key).next().map(|task| task.task_id.clone()) else { return };
        let status = TaskStatus {
            task_id,
            state: state.into(),
            message,
            executor_id: Some(key.1.clone()),
            timestamp: Some(self.now.as_secs_f64()),
            uuid: Some(self.uuid().into()),
            ..Default::default()
        };
        self.handle_executor_status(key, status);
    }
}
