//! The agent as a state machine: messages and the time go in, actions and the next deadline come out.
//!
//! | module | job |
//! |---|---|
//! | `orders` | What the master asks for. |
//! | `executors` | An executor's calls, and its life from launch to exit. |
//! | `commands` | Tasks with no executor of their own. |
//! | `updates` | Status updates, retried in order until acknowledged. |
//! | `views` | The operator API's answers. |

mod commands;
mod executors;
mod orders;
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

pub(super) use self::executors::Executor;
use self::executors::Stage;
pub(super) use self::updates::Tracked;
use super::settings::AgentTimeouts;
use crate::driver::{Connection, Time};
use crate::link::{Registration, ToMaster};
use crate::tasks::id_of;

const REGISTRATION_RETRY: Duration = Duration::from_secs(1);

pub(super) type ExecutorKey = (FrameworkId, ExecutorId);
type TaskKey = (FrameworkId, TaskId);

pub(super) enum Action {
    ToMaster(Connection, ToMaster),
    ToExecutor(Connection, Box<executor::Event>),
    Close(Connection),
    Start(ExecutorKey),
    /// Makes exactly these persistent volumes appear in the container's sandbox.
    Attach(ContainerId, Vec<Resource>),
    /// SIGTERM.
    Terminate(ContainerId),
    /// SIGKILL.
    Destroy(ContainerId),
    RemoveVolume(Box<Resource>),
}

/// A record that must reach the disk before any action is carried out.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Changed {
    Agent,
    Executor(ExecutorKey, ContainerId),
    Task(TaskKey, Uuid),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// Executors may subscribe again; ends at the given time, whether or not all have.
    Recovering(Time),
    /// Until the shell connects.
    Disconnected,
    /// Asks again at the given time, until the master answers.
    Registering(Connection, Time),
    /// Until the link breaks, or the master is silent up to the given time.
    Running(Connection, Time),
    /// For good. The agent exits after its last executor.
    Leaving,
}

pub(super) struct Agent {
    now: Time,
    random: fastrand::Rng,
    pub timeouts: AgentTimeouts,
    pub info: AgentInfo,
    pub address: SocketAddr,
    /// The declared resources, with dynamic reservations and volumes.
    pub resources: Vec<Resource>,
    pub phase: Phase,
    /// Why the master told it to leave.
    pub dismissal: Option<String>,
    silence_limit: Duration,
    /// Until its last executor is gone, whatever the master says meanwhile.
    draining: Option<DrainConfig>,
    pub executors: BTreeMap<ExecutorKey, Executor>,
    pub tasks: BTreeMap<TaskKey, Tracked>,
    completed_executors: VecDeque<ExecutorInfo>,
    completed_tasks: VecDeque<Task>,
    pub changed: BTreeSet<Changed>,
    pub actions: VecDeque<Action>,
}

impl Agent {
    pub(super) fn new(info: AgentInfo, address: SocketAddr, timeouts: AgentTimeouts, now: Time, seed: u64) -> Self {
        Self {
            now,
            random: fastrand::Rng::with_seed(seed),
            timeouts,
            resources: info.resources.clone(),
            info,
            address,
            phase: Phase::Disconnected,
            dismissal: None,
            silence_limit: Duration::ZERO,
            draining: None,
            executors: BTreeMap::new(),
            tasks: BTreeMap::new(),
            completed_executors: VecDeque::new(),
            completed_tasks: VecDeque::new(),
            changed: BTreeSet::new(),
            actions: VecDeque::new(),
        }
    }

    /// Takes back what an earlier agent recorded. The shell reports each of these containers' exits.
    pub(super) fn recover(&mut self, executors: Vec<Executor>, tasks: Vec<Tracked>) {
        self.tasks = tasks.into_iter().map(|tracked| (tracked.key(), tracked)).collect();
        for mut executor in executors {
            let key = executor.key();
            // With no ID, the earlier agent was killed while it was leaving.
            if !executor.framework.checkpoint() || self.info.id.is_none() {
                executor.disowned = true;
                executor.stage = Stage::Terminating;
                self.actions.push_back(Action::Destroy(executor.container.clone()));
            } else {
                executor.stage = if executor.command_task.is_some() { Stage::Running } else { Stage::Registering };
                executor.given_a_task = true;
                self.phase = Phase::Recovering(self.now + self.timeouts.executor_reregistration);
            }
            self.executors.insert(key, executor);
        }
    }

    pub(super) fn advance(&mut self, now: Time) {
        self.now = now;
        match self.phase {
            Phase::Recovering(until) if until <= now => {
                self.phase = Phase::Disconnected;
                self.destroy_absentees();
            }
            Phase::Registering(link, again) if again <= now => self.linked(link),
            Phase::Running(link, silent) if silent <= now => {
                tracing::warn!("the master has gone silent");
                self.actions.push_back(Action::Close(link));
                self.phase = Phase::Disconnected;
            }
            _ => {}
        }
        self.expire_executors();
        self.retry_updates();
    }

    pub(super) fn deadline(&self) -> Option<Time> {
        let phase = match self.phase {
            Phase::Recovering(at) | Phase::Registering(_, at) | Phase::Running(_, at) => Some(at),
            Phase::Disconnected | Phase::Leaving => None,
        };
        let executors = self.executors.values().filter_map(Executor::deadline);
        executors.chain(self.tasks.values().filter_map(|tracked| tracked.retry_at)).chain(phase).min()
    }

    pub(super) fn linked(&mut self, link: Connection) {
        if self.phase == Phase::Leaving {
            return self.actions.push_back(Action::Close(link));
        }
        self.phase = Phase::Registering(link, self.now + REGISTRATION_RETRY);
        let owned = || self.executors.values().filter(|executor| !executor.disowned);
        let frameworks: BTreeMap<_, _> = owned().map(|it| (id_of(&it.framework), it.framework.clone())).collect();
        let running = owned().filter(|it| it.stage != Stage::Terminated && it.command_task.is_none());
        let registration = Registration {
            info: self.info.clone(),
            address: self.address,
            resources: self.resources.clone(),
            frameworks: frameworks.into_values().collect(),
            executors: running.map(|executor| executor.info.clone()).collect(),
            tasks: self.tasks.values().filter_map(Tracked::for_master).collect(),
        };
        self.actions.push_back(Action::ToMaster(link, ToMaster::Register(Box::new(registration))));
    }

    pub(super) fn unlinked(&mut self, link: Connection) {
        if matches!(self.phase, Phase::Registering(current, _) | Phase::Running(current, _) if current == link) {
            tracing::info!("lost the master");
            self.phase = Phase::Disconnected;
        }
    }

    /// Shuts every executor down and gives up the agent's ID.
    pub(super) fn leave(&mut self) {
        self.tell_master(ToMaster::Unregister);
        if let Phase::Registering(link, _) | Phase::Running(link, _) = self.phase {
            self.actions.push_back(Action::Close(link));
        }
        self.phase = Phase::Leaving;
        let frameworks = self.executors.keys().map(|key| &key.0).chain(self.tasks.keys().map(|key| &key.0));
        for framework in frameworks.cloned().collect::<BTreeSet<_>>() {
            self.shut_framework_down(&framework);
        }
        self.changed.insert(Changed::Agent);
    }

    /// Leaves with no grace period.
    pub(super) fn abort(&mut self) {
        self.leave();
        self.actions.extend(self.executors.values().map(|executor| Action::Destroy(executor.container.clone())));
    }

    pub(super) fn id(&self) -> AgentId {
        self.info.id.clone().unwrap_or_default()
    }

    /// Lost if the master is not there, as in Mesos.
    fn tell_master(&mut self, message: ToMaster) {
        if let Phase::Running(link, _) = self.phase {
            self.actions.push_back(Action::ToMaster(link, message));
        }
    }

    fn uuid(&mut self) -> Uuid {
        uuid::Builder::from_random_bytes(self.random.u128(..).to_le_bytes()).into_uuid()
    }
}
