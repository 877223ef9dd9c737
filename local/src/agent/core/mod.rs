//! The agent as a state machine: messages and the time go in, actions and the next deadline come out.
//!
//! | module | job |
//! |---|---|
//! | `master_messages` | Launches, kills and the master's other messages. |
//! | `executors` | An executor's calls, and its life from launch to exit; tasks with no executor of their own. |
//! | `updates` | Status updates, retried in order until acknowledged. |
//! | `drain` | Draining. |
//! | `limits` | The limits on disk and ports. |
//! | `authorize` | Who may act as an executor, launch a task or read a sandbox. |
//! | `views` | The operator API's responses. |

mod authorize;
mod drain;
mod executors;
mod limits;
mod master_messages;
mod updates;
mod views;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::time::Duration;

use mesolet_proto::v1::{
    AgentId, AgentInfo, ContainerId, DrainConfig, ExecutorId, ExecutorInfo, FrameworkId, Resource, Task, TaskId,
    executor,
};
use uuid::Uuid;

use self::executors::ExecutorState;
use super::settings::{AgentPolicy, AgentSettings, AgentTimeouts};
use crate::driver::{ConnectionId, Time};
use crate::link::{Registration, ToMaster};
use crate::tasks::{MAX_COMPLETED, framework_id_of, push_bounded};

pub(super) use self::executors::Executor;
pub(super) use self::updates::TrackedTask;

const REGISTRATION_RETRY: Duration = Duration::from_secs(1);

pub(super) type ExecutorKey = (FrameworkId, ExecutorId);
type TaskKey = (FrameworkId, TaskId);

pub(super) enum Action {
    ToMaster(ConnectionId, ToMaster),
    ToExecutor(ConnectionId, Box<executor::Event>),
    Close(ConnectionId),
    Start(ExecutorKey),
    /// Makes exactly these persistent volumes appear in the container's sandbox.
    Attach(ContainerId, Vec<Resource>),
    /// SIGTERM.
    Terminate(ContainerId),
    /// SIGKILL.
    Destroy(ContainerId),
    CreateVolume(Box<Resource>),
    RemoveVolume(Box<Resource>),
}

/// A checkpoint record that has changed.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum DirtyRecord {
    Agent,
    Executor(ExecutorKey, ContainerId),
    Task(TaskKey, Uuid),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum AgentState {
    /// Executors may resubscribe. The state ends at the given time, whether or not all have.
    Recovering(Time),
    /// Until the shell connects to the master.
    Disconnected,
    /// Until the master answers. The registration is sent again at the given time.
    Registering(ConnectionId, Time),
    /// Until the link breaks, or no ping has come by the given time.
    Running(ConnectionId, Time),
    /// The agent has given up its ID, and exits after its last executor.
    Terminating,
}

/// An executor or a task that has ended, with what decides who may see it.
struct Completed<T> {
    item: T,
    framework_user: String,
}

pub(super) struct AgentCore {
    now: Time,
    random: fastrand::Rng,
    pub timeouts: AgentTimeouts,
    pub policy: AgentPolicy,
    pub executor_environment: BTreeMap<String, String>,
    pub info: AgentInfo,
    pub address: SocketAddr,
    /// The declared resources, with dynamic reservations and volumes.
    pub resources: Vec<Resource>,
    pub state: AgentState,
    /// Why the master told the agent to shut down.
    pub shutdown_reason: Option<String>,
    ping_timeout: Duration,
    /// Set until the last executor is gone, even if the master reactivates the agent meanwhile.
    pub draining: Option<DrainConfig>,
    pub executors: BTreeMap<ExecutorKey, Executor>,
    pub tasks: BTreeMap<TaskKey, TrackedTask>,
    completed_executors: VecDeque<Completed<ExecutorInfo>>,
    completed_tasks: VecDeque<Completed<Task>>,
    dirty: BTreeSet<DirtyRecord>,
    actions: VecDeque<Action>,
}

impl AgentCore {
    pub(super) fn new(
        info: AgentInfo,
        address: SocketAddr,
        settings: &AgentSettings,
        policy: AgentPolicy,
        now: Time,
        seed: u64,
    ) -> Self {
        Self {
            now,
            random: fastrand::Rng::with_seed(seed),
            timeouts: settings.timeouts,
            policy,
            executor_environment: settings.executor_environment.clone(),
            resources: info.resources.clone(),
            info,
            address,
            state: AgentState::Disconnected,
            shutdown_reason: None,
            ping_timeout: Duration::ZERO,
            draining: None,
            executors: BTreeMap::new(),
            tasks: BTreeMap::new(),
            completed_executors: VecDeque::new(),
            completed_tasks: VecDeque::new(),
            dirty: BTreeSet::new(),
            actions: VecDeque::new(),
        }
    }

    /// Restores checkpointed executors and tasks. The shell must report the exit of each of their containers.
    pub(super) fn recover(&mut self, executors: Vec<Executor>, tasks: Vec<TrackedTask>, rebooted: bool) {
        if rebooted {
            // The record holds the boot ID.
            self.dirty.insert(DirtyRecord::Agent);
        }
        self.tasks = tasks.into_iter().map(|it| ((it.framework.clone(), it.task_id.clone()), it)).collect();
        for mut executor in executors {
            let key = executor.key();
            // With no ID, the earlier agent process was killed while it was shutting down.
            if !executor.framework.checkpoint() || self.info.id.is_none() {
                executor.framework_removed = true;
                executor.state = ExecutorState::Terminating;
                self.actions.push_back(Action::Destroy(executor.container.clone()));
            } else {
                let subscribes = executor.command_task.is_none();
                executor.state = if subscribes { ExecutorState::Registering } else { ExecutorState::Running };
                executor.has_received_task = true;
                self.state = AgentState::Recovering(self.now + self.timeouts.executor_reregistration);
            }
            self.executors.insert(key, executor);
        }
        self.finish_drain();
    }

    pub(super) fn handle_timeout(&mut self, now: Time) {
        self.now = now;
        match self.state {
            AgentState::Recovering(until) if until <= now => {
                self.state = AgentState::Disconnected;
                self.destroy_unregistered_executors();
                // The kills of a drain may have been lost with the earlier agent process.
                if let Some(config) = self.draining {
                    self.drain(config);
                }
            }
            AgentState::Registering(link, again) if again <= now => self.handle_connected(link),
            AgentState::Running(link, ping_deadline) if ping_deadline <= now => {
                tracing::warn!("no ping from the master; reconnecting");
                self.actions.push_back(Action::Close(link));
                self.state = AgentState::Disconnected;
            }
            _ => {}
        }
        self.check_executor_timeouts();
        self.retry_updates();
    }

    pub(super) fn poll_timeout(&self) -> Option<Time> {
        let state = match self.state {
            AgentState::Recovering(at) | AgentState::Registering(_, at) | AgentState::Running(_, at) => Some(at),
            AgentState::Disconnected | AgentState::Terminating => None,
        };
        let executors = self.executors.values().filter_map(Executor::deadline);
        executors.chain(self.tasks.values().filter_map(|tracked| tracked.retry_at)).chain(state).min()
    }

    /// The records that must be written before the next action is carried out.
    pub(super) fn poll_dirty_records(&mut self) -> BTreeSet<DirtyRecord> {
        std::mem::take(&mut self.dirty)
    }

    pub(super) fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub(super) fn handle_connected(&mut self, link: ConnectionId) {
        if self.state == AgentState::Terminating {
            return self.actions.push_back(Action::Close(link));
        }
        self.state = AgentState::Registering(link, self.now + REGISTRATION_RETRY);
        let owned = || self.executors.values().filter(|executor| !executor.framework_removed);
        let frameworks = BTreeMap::from_iter(owned().map(|it| (framework_id_of(&it.framework), it.framework.clone())));
        let running = owned().filter(|it| it.state != ExecutorState::Terminated && it.command_task.is_none());
        let registration = Registration {
            info: self.info.clone(),
            address: self.address,
            credential: self.policy.credential.clone(),
            resources: self.resources.clone(),
            frameworks: frameworks.into_values().collect(),
            executors: running.map(|executor| executor.info.clone()).collect(),
            tasks: self.tasks.values().filter_map(TrackedTask::for_registration).collect(),
        };
        self.actions.push_back(Action::ToMaster(link, ToMaster::Register(Box::new(registration))));
    }

    /// The link to the master, or an executor's subscription, has closed.
    pub(super) fn handle_closed(&mut self, connection: ConnectionId) {
        for executor in self.executors.values_mut() {
            executor.stream.take_if(|(current, _)| *current == connection);
        }
        if self.link() == Some(connection) {
            tracing::info!("disconnected from the master");
            self.state = AgentState::Disconnected;
        }
    }

    /// Shuts every executor down and gives up the agent's ID.
    pub(super) fn shut_down(&mut self) {
        self.send_to_master(ToMaster::Unregister);
        self.actions.extend(self.link().map(Action::Close));
        self.state = AgentState::Terminating;
        let frameworks = self.executors.keys().map(|key| &key.0).chain(self.tasks.keys().map(|key| &key.0));
        for framework in frameworks.cloned().collect::<BTreeSet<_>>() {
            self.shut_down_framework(&framework);
        }
        self.dirty.insert(DirtyRecord::Agent);
    }

    /// Like [`Self::shut_down`], with no grace period.
    pub(super) fn abort(&mut self) {
        self.shut_down();
        self.actions.extend(self.executors.values().map(|executor| Action::Destroy(executor.container.clone())));
    }

    pub(super) fn id(&self) -> AgentId {
        self.info.id.clone().unwrap_or_default()
    }

    fn link(&self) -> Option<ConnectionId> {
        match self.state {
            AgentState::Registering(link, _) | AgentState::Running(link, _) => Some(link),
            _ => None,
        }
    }

    /// Dropped unless the agent is registered, as in Mesos.
    fn send_to_master(&mut self, message: ToMaster) {
        if let AgentState::Running(link, _) = self.state {
            self.actions.push_back(Action::ToMaster(link, message));
        }
    }

    fn add_completed_task(&mut self, task: Task) {
        let framework_user = self.framework_user(&task.framework_id).unwrap_or_default().to_owned();
        push_bounded(&mut self.completed_tasks, Completed { item: task, framework_user }, MAX_COMPLETED);
    }

    fn uuid(&mut self) -> Uuid {
        uuid::Builder::from_random_bytes(self.random.u128(..).to_le_bytes()).into_uuid()
    }
}
