//! Agents: registration, pings, and the ways one is lost.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use mesolet_proto::resources::Resources;
use mesolet_proto::v1::scheduler::{Event, event};
use mesolet_proto::v1::task_status::{Reason, Source};
use mesolet_proto::v1::{
    Address, AgentId, AgentInfo, ExecutorId, ExecutorInfo, FrameworkId, FrameworkInfo, Task, TaskId, TaskState,
    TaskStatus, TimeInfo, Url, executor, master,
};

use super::{Action, Master, time_info};
use crate::driver::{Connection, Time};
use crate::link::{Registration, ToAgent, ToMaster};
use crate::tasks::{Verdict, id_of, or_lost};

pub(super) struct Agent {
    pub info: AgentInfo,
    pub address: SocketAddr,
    pub link: Option<Connection>,
    /// Unallocated, with reservations and volumes.
    pub total: Resources,
    pub executors: BTreeMap<(FrameworkId, ExecutorId), ExecutorInfo>,
    pub registered: Time,
    pub reregistered: Option<Time>,
    pub ping_at: Time,
    unanswered_pings: u32,
}

impl Agent {
    pub(super) fn url(&self) -> Url {
        let (hostname, ip) = (Some(self.info.hostname.clone()), Some(self.address.ip().to_string()));
        let address = Address { hostname, ip, port: self.address.port().into() };
        Url { scheme: "http".into(), address, path: Some("/slave(1)".into()), ..Default::default() }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Loss {
    /// It may return, with its tasks.
    Unreachable,
    /// An operator says that it will not.
    Gone,
    /// It left, or another took its address.
    Removed,
}

impl Master {
    pub(super) fn is_active(&self, id: &AgentId) -> bool {
        self.agents.get(id).is_some_and(|agent| agent.link.is_some()) && !self.registry.deactivated.contains(&id.value)
    }

    /// Whether an earlier master admitted the agent, and it has not yet joined this one.
    pub(super) fn is_awaited(&self, id: &AgentId) -> bool {
        self.registry.admitted.contains_key(&id.value) && !self.agents.contains_key(id)
    }

    pub(super) fn awaited(&self) -> impl Iterator<Item = &AgentInfo> {
        self.registry.admitted.values().filter(|info| info.id.as_ref().is_some_and(|id| self.is_awaited(id)))
    }

    fn linked(&self, link: Connection) -> Option<AgentId> {
        self.agents.iter().find(|(_, agent)| agent.link == Some(link)).map(|(id, _)| id.clone())
    }

    pub(in crate::master) fn agent_said(&mut self, link: Connection, message: ToMaster) {
        match (message, self.linked(link)) {
            (ToMaster::Register(registration), _) => self.register(link, *registration),
            (_, None) => {}
            (ToMaster::Pong, Some(id)) => _ = self.agents.entry(id).and_modify(|agent| agent.unanswered_pings = 0),
            (ToMaster::Unregister, Some(id)) => self.lose(&id, Loss::Removed, "the agent unregistered"),
            (ToMaster::Update(update), Some(id)) => self.update(&id, *update),
            (ToMaster::Message { framework, executor, message }, Some(agent_id)) => {
                let message = Some(event::Message { agent_id, executor_id: executor, data: message.data });
                self.tell_scheduler(&framework, event::Type::Message, Event { message, ..Default::default() });
            }
            (ToMaster::Exited { framework, executor, status }, Some(id)) => {
                let key = (framework, executor);
                if self.agents.get_mut(&id).and_then(|agent| agent.executors.remove(&key)).is_some() {
                    let failure =
                        Some(event::Failure { agent_id: Some(id), executor_id: Some(key.1), status: Some(status) });
                    self.tell_scheduler(&key.0, event::Type::Failure, Event { failure, ..Default::default() });
                }
            }
        }
    }

    fn register(&mut self, link: Connection, mut registration: Registration) {
        let refusal = match &registration.info.id {
            Some(id) if self.registry.gone.contains(&id.value) => Some("Agent has been marked gone"),
            _ if self.is_down(&registration.info, registration.address) => Some("Machine is `DOWN`"),
            _ => None,
        };
        if let Some(reason) = refusal {
            return self.actions.push(Action::ToAgent(link, ToAgent::Shutdown(reason.into())));
        }
        let returning = registration.info.id.is_some();
        let id = registration.info.id.clone().or_else(|| self.linked(link)).unwrap_or_else(|| {
            let replaced = self.agents.iter().find(|(_, it)| it.address == registration.address && it.link.is_none());
            if let Some(replaced) = replaced.map(|(id, _)| id.clone()) {
                self.lose(&replaced, Loss::Removed, "a new agent registered at the same address");
            }
            self.serials.agent += 1;
            format!("{}-S{}", self.info.id, self.serials.agent - 1).into()
        });
        tracing::info!(agent = %id, address = %registration.address, returning, "registered");
        registration.info.id = Some(id.clone());
        // If the old link's end has not been noticed yet, it has the same effects now.
        if let Some(earlier) = self.agents.get(&id).and_then(|agent| agent.link).filter(|earlier| *earlier != link) {
            self.actions.push(Action::Close(earlier));
            self.agent_left(earlier);
        }

        let mut orders = self.learn_frameworks(registration.frameworks);
        let (known, was_awaited) = (self.agents.remove(&id), self.is_awaited(&id));
        let executors = registration.executors.into_iter();
        let mut executors: BTreeMap<_, _> =
            executors.filter_map(|it| Some(((it.framework_id.clone()?, it.executor_id.clone()), it))).collect();
        executors.retain(|key, _| self.frameworks.contains_key(&key.0));
        let agent = Agent {
            address: registration.address,
            link: Some(link),
            total: registration.resources.into(),
            executors,
            registered: known.as_ref().map_or(self.now, |known| known.registered),
            reregistered: returning.then_some(self.now),
            ping_at: self.now,
            unanswered_pings: 0,
            info: registration.info,
        };
        if self.registry.admitted.get(&id.value) != Some(&agent.info) {
            self.registry_mut().unreachable.remove(&id.value);
            self.registry_mut().admitted.insert(id.value.clone(), agent.info.clone());
        }
        self.agents.insert(id.clone(), agent);
        let missing = self.compare_tasks(&id, &registration.tasks, &mut orders);
        self.adopt_tasks(&id, registration.tasks, known.is_none() && !was_awaited, &mut orders);
        if known.is_none() {
            self.tell_operators(master::event::Type::AgentAdded, |master| master::Event {
                agent_added: master.agent_view(&id, &master.used()).map(|agent| master::event::AgentAdded { agent }),
                ..Default::default()
            });
            self.allocate_now = true;
        }
        let silence_limit = self.timeouts.agent_ping.saturating_mul(self.timeouts.max_agent_pings);
        self.tell_agent(&id, ToAgent::Registered { id: id.clone(), silence_limit, missing });
        orders.extend(self.registry.draining.get(&id.value).map(|drain| ToAgent::Drain(drain.config)));
        orders.into_iter().for_each(|order| self.tell_agent(&id, order));
    }

    /// Returns what the agent must be told in turn about them.
    fn learn_frameworks(&mut self, frameworks: Vec<FrameworkInfo>) -> Vec<ToAgent> {
        let mut orders = Vec::new();
        for info in frameworks {
            match self.frameworks.get(&id_of(&info)) {
                Some(known) if known.info != info => {
                    orders.push(ToAgent::UpdateFramework(Box::new(known.info.clone())))
                }
                Some(_) => {}
                None if self.is_removed(&id_of(&info)) => orders.push(ToAgent::ShutdownFramework(id_of(&info))),
                None => self.recover_framework(info),
            }
        }
        orders
    }

    /// Repeats the kills that the agent may have missed, and returns the tasks that it did not list.
    fn compare_tasks(&self, id: &AgentId, listed: &[Task], orders: &mut Vec<ToAgent>) -> Vec<(FrameworkInfo, TaskId)> {
        let listed: BTreeSet<_> = listed.iter().map(|task| (&task.framework_id, &task.task_id)).collect();
        let mut missing = Vec::new();
        for task in self.tasks_on(id) {
            let Some(framework) = self.frameworks.get(&task.framework_id) else { continue };
            if !listed.contains(&(&task.framework_id, &task.task_id)) {
                missing.push((framework.info.clone(), task.task_id.clone()));
            } else if framework.killed.contains(&task.task_id) && !task.state().is_terminal() {
                let kill = executor::event::Kill { task_id: task.task_id.clone(), kill_policy: None };
                orders.push(ToAgent::Kill { framework: Box::new(framework.info.clone()), kill });
            }
        }
        missing
    }

    fn adopt_tasks(&mut self, id: &AgentId, tasks: Vec<Task>, was_lost: bool, orders: &mut Vec<ToAgent>) {
        self.frameworks.values_mut().for_each(|it| it.unreachable.retain(|_, task| task.agent_id != *id));
        for task in tasks {
            let Some(framework) = self.frameworks.get_mut(&task.framework_id) else { continue };
            if framework.tasks.contains_key(&task.task_id) {
                continue;
            }
            // Reported lost when the link broke, so it must not run on.
            let written_off = framework.completed.iter().any(|it| it.task_id == task.task_id && it.agent_id == *id);
            if written_off && !framework.info.checkpoint() && !was_lost && !task.state().is_terminal() {
                let executor = task.executor_id.clone().unwrap_or_else(|| task.task_id.as_str().into());
                orders.push(ToAgent::ShutdownExecutor { framework: task.framework_id.clone(), executor });
            }
            if was_lost {
                let verdict = Verdict(task.state(), Reason::AgentReregistered, "Unreachable agent reregistered".into());
                self.forward(&task.framework_id, self.restate(&task, &verdict));
            }
            self.add_task(task);
        }
    }

    /// The tasks of frameworks that do not checkpoint are lost at once. The others wait for the agent.
    pub(super) fn agent_left(&mut self, link: Connection) {
        let Some(id) = self.linked(link) else { return };
        let Some(agent) = self.agents.get_mut(&id) else { return };
        tracing::info!(agent = %id, "disconnected");
        let checkpoints = |id: &FrameworkId| self.frameworks.get(id).is_some_and(|it| it.info.checkpoint());
        agent.link = None;
        agent.executors.retain(|key, _| checkpoints(&key.0));
        let message = format!("Agent {} disconnected", agent.info.hostname);
        let verdict = Verdict(TaskState::TaskLost, Reason::AgentDisconnected, message);
        for task in self.tasks_on(&id).filter(|task| !checkpoints(&task.framework_id)).cloned().collect::<Vec<_>>() {
            self.write_off(&task, &verdict, None, false);
        }
        self.withdraw_offers(&id);
    }

    fn write_off(&mut self, task: &Task, verdict: &Verdict, unreachable_time: Option<TimeInfo>, may_return: bool) {
        let id = &task.framework_id;
        let status = TaskStatus { unreachable_time, ..verdict.status(&task.task_id, Source::Master, self.now) };
        let status = self.status_of(task, status);
        self.apply_status(id, &status, status.state());
        self.forward(id, status);
        match self.frameworks.get_mut(id) {
            Some(framework) if may_return => {
                framework.killed.remove(&task.task_id);
                framework.unreachable.extend(framework.tasks.remove_entry(&task.task_id));
            }
            _ => self.complete(id, &task.task_id),
        }
    }

    pub(super) fn watch_agents(&mut self) {
        if self.rejoin_by.take_if(|by| *by <= self.now).is_some() {
            for id in self.awaited().filter_map(|info| info.id.clone()).collect::<Vec<_>>() {
                self.lose(&id, Loss::Unreachable, "did not reregister after master failover");
            }
        }
        let mut silent = Vec::new();
        for (id, agent) in self.agents.iter_mut().filter(|(_, agent)| agent.ping_at <= self.now) {
            if agent.unanswered_pings >= self.timeouts.max_agent_pings {
                silent.push(id.clone());
                continue;
            }
            agent.unanswered_pings += 1;
            agent.ping_at = self.now + self.timeouts.agent_ping;
            self.actions.extend(agent.link.map(|link| Action::ToAgent(link, ToAgent::Ping)));
        }
        silent.iter().for_each(|id| self.lose(id, Loss::Unreachable, "health check timed out"));
    }

    pub(super) fn lose(&mut self, id: &AgentId, loss: Loss, message: &str) {
        tracing::info!(agent = %id, "removing: {message}");
        let now = time_info(self.now);
        let registry = self.registry_mut();
        let was_admitted = registry.admitted.remove(&id.value).is_some();
        if loss == Loss::Unreachable {
            registry.unreachable.insert(id.value.clone(), now);
        } else {
            registry.unreachable.remove(&id.value);
            registry.deactivated.remove(&id.value);
            registry.draining.remove(&id.value);
            registry.gone.extend((loss == Loss::Gone).then(|| id.value.clone()));
        }
        for framework in self.frameworks.values_mut() {
            framework.tasks.extend(framework.unreachable.extract_if(.., |_, task| task.agent_id == *id));
        }
        for task in self.tasks_on(id).cloned().collect::<Vec<_>>() {
            let Some(framework) = self.frameworks.get(&task.framework_id) else { continue };
            let (state, reason) = match (loss, or_lost(&framework.info, TaskState::TaskUnreachable)) {
                (Loss::Removed, _) | (_, TaskState::TaskLost) => (TaskState::TaskLost, Reason::AgentRemoved),
                (Loss::Unreachable, state) => (state, Reason::AgentRemoved),
                (Loss::Gone, _) => (TaskState::TaskGoneByOperator, Reason::AgentRemovedByOperator),
            };
            let since = (loss == Loss::Unreachable).then_some(now);
            // Mesos also lists as unreachable what it reports as lost when a registered agent is marked gone.
            let may_return = since.is_some() || (loss == Loss::Gone && was_admitted && state == TaskState::TaskLost);
            self.write_off(&task, &Verdict(state, reason, message.to_owned()), since, may_return);
        }
        self.withdraw_offers(id);
        if loss != Loss::Unreachable {
            self.tell_agent(id, ToAgent::Shutdown(message.to_owned()));
        }
        self.actions.extend(self.agents.remove(id).and_then(|agent| agent.link).map(Action::Close));
        for framework in self.frameworks.keys().filter(|_| was_admitted).cloned().collect::<Vec<_>>() {
            let failure = Some(event::Failure { agent_id: Some(id.clone()), ..Default::default() });
            self.tell_scheduler(&framework, event::Type::Failure, Event { failure, ..Default::default() });
        }
        // Mesos sends operators nothing when an agent becomes unreachable or gone.
        if loss == Loss::Removed {
            self.tell_operators(master::event::Type::AgentRemoved, |_| master::Event {
                agent_removed: Some(master::event::AgentRemoved { agent_id: id.clone() }),
                ..Default::default()
            });
        }
    }
}
