//! Agents: registration, health checks and removal.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use mesolet_proto::resources::Resources;
use mesolet_proto::v1::maintenance::InverseOfferStatus;
use mesolet_proto::v1::master::event::{AgentAdded, AgentRemoved, Type};
use mesolet_proto::v1::scheduler::event::Failure;
use mesolet_proto::v1::scheduler::{Event, event};
use mesolet_proto::v1::task_status::Reason;
use mesolet_proto::v1::{
    Address, AgentId, AgentInfo, ExecutorId, ExecutorInfo, FrameworkId, FrameworkInfo, Task, TaskState, TaskStatus,
    Url, executor, master,
};

use super::{Action, MasterCore, time_info};
use crate::driver::{ConnectionId, Time};
use crate::link::{MissingTasks, Registered, Registration, ToAgent, ToMaster};
use crate::tasks::{StatusTemplate, framework_id_of, state_or_lost};

pub(super) struct RegisteredAgent {
    pub info: AgentInfo,
    pub address: SocketAddr,
    pub link: Option<ConnectionId>,
    /// All of the agent's resources, with reservations and volumes, and with no allocation role.
    pub total: Resources,
    pub executors: BTreeMap<(FrameworkId, ExecutorId), ExecutorInfo>,
    /// Each framework's latest answer to an inverse offer.
    pub inverse_offer_statuses: BTreeMap<FrameworkId, InverseOfferStatus>,
    pub registered: Time,
    pub reregistered: Option<Time>,
    pub ping_at: Time,
    unanswered_pings: u32,
}

impl RegisteredAgent {
    pub(super) fn url(&self) -> Url {
        let (hostname, ip) = (Some(self.info.hostname.clone()), Some(self.address.ip().to_string()));
        let address = Address { hostname, ip, port: self.address.port().into() };
        Url { scheme: "http".into(), address, path: Some("/slave(1)".into()), ..Default::default() }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum AgentRemoval {
    /// The agent may reregister, with its tasks.
    Unreachable,
    /// An operator has marked the agent gone.
    Gone,
    /// The agent unregistered, its machine is down, or a new agent took its address.
    Removed,
}

impl MasterCore {
    pub(super) fn is_active(&self, id: &AgentId) -> bool {
        self.agents.get(id).is_some_and(|agent| agent.link.is_some()) && !self.registry.deactivated.contains(&id.value)
    }

    /// Whether the agent is in the registry, but has not yet reregistered with this master.
    pub(super) fn is_recovered(&self, id: &AgentId) -> bool {
        self.registry.admitted.contains_key(&id.value) && !self.agents.contains_key(id)
    }

    pub(super) fn recovered_agents(&self) -> impl Iterator<Item = &AgentInfo> {
        self.registry.admitted.values().filter(|info| info.id.as_ref().is_some_and(|id| self.is_recovered(id)))
    }

    fn agent_on_link(&self, link: ConnectionId) -> Option<AgentId> {
        self.agents.iter().find(|(_, agent)| agent.link == Some(link)).map(|(id, _)| id.clone())
    }

    pub(crate) fn handle_agent_message(&mut self, link: ConnectionId, message: ToMaster) {
        match (message, self.agent_on_link(link)) {
            (ToMaster::Register(registration), _) => self.register(link, *registration),
            (_, None) => {}
            (ToMaster::Pong, Some(id)) => _ = self.agents.entry(id).and_modify(|agent| agent.unanswered_pings = 0),
            (ToMaster::Unregister, Some(id)) => self.remove_agent(&id, AgentRemoval::Removed, "the agent unregistered"),
            (ToMaster::Update(update), Some(id)) => self.handle_status_update(&id, *update),
            (ToMaster::Message { framework, executor, message }, Some(agent_id)) => {
                let message = Some(event::Message { agent_id, executor_id: executor, data: message.data });
                self.send_to_scheduler(&framework, event::Type::Message, Event { message, ..Default::default() });
            }
            (ToMaster::Exited { framework, executor, status }, Some(id)) => {
                let key = (framework, executor);
                if self.agents.get_mut(&id).and_then(|agent| agent.executors.remove(&key)).is_some() {
                    let failure = Some(Failure { agent_id: Some(id), executor_id: Some(key.1), status: Some(status) });
                    self.send_to_scheduler(&key.0, event::Type::Failure, Event { failure, ..Default::default() });
                }
            }
        }
    }

    fn register(&mut self, link: ConnectionId, mut registration: Registration) {
        if let Err(refusal) = self.authorize_agent(&registration) {
            return tracing::warn!(address = %registration.address, "ignoring an agent's registration: {refusal}");
        }
        let shutdown_reason = match &registration.info.id {
            Some(id) if self.registry.gone.contains(&id.value) => Some("Agent has been marked gone"),
            _ if self.is_down(&registration.info, registration.address) => Some("Machine is `DOWN`"),
            _ => None,
        };
        if let Some(reason) = shutdown_reason {
            return self.actions.push(Action::ToAgent(link, ToAgent::Shutdown(reason.into())));
        }
        let is_reregistration = registration.info.id.is_some();
        let id = registration.info.id.clone().or_else(|| self.agent_on_link(link)).unwrap_or_else(|| {
            let replaced = self.agents.iter().find(|(_, it)| it.address == registration.address && it.link.is_none());
            if let Some(replaced) = replaced.map(|(id, _)| id.clone()) {
                self.remove_agent(&replaced, AgentRemoval::Removed, "a new agent registered at the same address");
            }
            self.next_agent += 1;
            format!("{}-S{}", self.info.id, self.next_agent - 1).into()
        });
        tracing::info!(agent = %id, address = %registration.address, is_reregistration, "registered");
        registration.info.id = Some(id.clone());
        // The end of the earlier link has not been noticed yet, so handle it first.
        if let Some(earlier) = self.agents.get(&id).and_then(|agent| agent.link).filter(|earlier| *earlier != link) {
            self.actions.push(Action::Close(earlier));
            self.handle_agent_disconnected(earlier);
        }

        let mut messages = self.recover_frameworks(registration.frameworks);
        let (known, was_recovered) = (self.agents.remove(&id), self.is_recovered(&id));
        let keyed = |it: ExecutorInfo| Some(((it.framework_id.clone()?, it.executor_id.clone()), it));
        let executors = registration.executors.into_iter().filter_map(keyed);
        let agent = RegisteredAgent {
            address: registration.address,
            link: Some(link),
            total: registration.resources.into(),
            executors: executors.filter(|(key, _)| self.frameworks.contains_key(&key.0)).collect(),
            inverse_offer_statuses: known.as_ref().map(|it| it.inverse_offer_statuses.clone()).unwrap_or_default(),
            registered: known.as_ref().map_or(self.now, |known| known.registered),
            reregistered: is_reregistration.then_some(self.now),
            ping_at: self.now,
            unanswered_pings: 0,
            info: registration.info,
        };
        if self.registry.admitted.get(&id.value) != Some(&agent.info) {
            self.registry_mut().unreachable.remove(&id.value);
            self.registry_mut().admitted.insert(id.value.clone(), agent.info.clone());
        }
        self.agents.insert(id.clone(), agent);
        let missing = self.reconcile_agent_tasks(&id, &registration.tasks, &mut messages);
        self.recover_tasks(&id, registration.tasks, known.is_none() && !was_recovered, &mut messages);
        if known.is_none() {
            let agent_added = self.agent_view(&id, &self.used_resources()).map(|agent| AgentAdded { agent });
            self.send_to_operators(Type::AgentAdded, master::Event { agent_added, ..Default::default() });
            self.allocate_now = true;
        }
        let silence_limit = self.timeouts.agent_ping.saturating_mul(self.timeouts.max_agent_pings);
        self.send_to_agent(&id, ToAgent::Registered(Registered { id: id.clone(), silence_limit, missing }));
        messages.extend(self.registry.draining.get(&id.value).map(|drain| ToAgent::Drain(drain.config)));
        messages.into_iter().for_each(|message| self.send_to_agent(&id, message));
        self.finish_drain(&id);
    }

    /// Returns the messages that bring the agent up to date about these frameworks.
    fn recover_frameworks(&mut self, frameworks: Vec<FrameworkInfo>) -> Vec<ToAgent> {
        let mut messages = Vec::new();
        for info in frameworks {
            let id = framework_id_of(&info);
            match self.frameworks.get(&id) {
                Some(known) if known.info != info => messages.push(ToAgent::UpdateFramework(known.info.clone().into())),
                Some(_) => {}
                None if self.is_removed(&id) => messages.push(ToAgent::ShutdownFramework(id)),
                None => {
                    self.frameworks.entry(id.clone()).or_default().info = info;
                    self.broadcast_framework(&id, true);
                }
            }
        }
        messages
    }

    /// Repeats the kills that the agent may have missed, and returns the tasks that it did not list.
    fn reconcile_agent_tasks(&self, id: &AgentId, listed: &[Task], messages: &mut Vec<ToAgent>) -> MissingTasks {
        let listed: BTreeSet<_> = listed.iter().map(|task| (&task.framework_id, &task.task_id)).collect();
        let mut missing = Vec::new();
        for task in self.tasks_on(id) {
            let Some(framework) = self.frameworks.get(&task.framework_id) else { continue };
            if !listed.contains(&(&task.framework_id, &task.task_id)) {
                missing.push((framework.info.clone(), task.task_id.clone()));
            } else if framework.killed.contains(&task.task_id) && !task.state().is_terminal() {
                let kill = executor::event::Kill { task_id: task.task_id.clone(), kill_policy: None };
                messages.push(ToAgent::Kill { framework: Box::new(framework.info.clone()), kill });
            }
        }
        missing
    }

    fn recover_tasks(&mut self, id: &AgentId, tasks: Vec<Task>, was_lost: bool, messages: &mut Vec<ToAgent>) {
        self.frameworks.values_mut().for_each(|it| it.unreachable.retain(|_, task| task.agent_id != *id));
        for task in tasks {
            let Some(framework) = self.frameworks.get_mut(&task.framework_id) else { continue };
            if framework.tasks.contains_key(&task.task_id) {
                continue;
            }
            // The task was reported lost when the link broke, so it must not keep running.
            let reported_lost = framework.completed.iter().any(|it| it.task_id == task.task_id && it.agent_id == *id);
            if reported_lost && !framework.info.checkpoint() && !was_lost && !task.state().is_terminal() {
                let executor = task.executor_id.clone().unwrap_or_else(|| task.task_id.as_str().into());
                messages.push(ToAgent::ShutdownExecutor { framework: task.framework_id.clone(), executor });
            }
            if was_lost {
                let message = "Unreachable agent reregistered";
                let template = StatusTemplate::new(task.state(), Reason::AgentReregistered, message);
                self.forward_status(&task.framework_id, self.status_with_health(&task, &template));
            }
            self.add_task(task);
        }
    }

    /// The tasks of frameworks that do not checkpoint are lost at once. The others wait for the agent.
    pub(super) fn handle_agent_disconnected(&mut self, link: ConnectionId) {
        let Some(id) = self.agent_on_link(link) else { return };
        let Some(agent) = self.agents.get_mut(&id) else { return };
        tracing::info!(agent = %id, "disconnected");
        let checkpoints = |id: &FrameworkId| self.frameworks.get(id).is_some_and(|it| it.info.checkpoint());
        agent.link = None;
        agent.executors.retain(|key, _| checkpoints(&key.0));
        let message = format!("Agent {} disconnected", agent.info.hostname);
        let template = StatusTemplate::new(TaskState::TaskLost, Reason::AgentDisconnected, message);
        for task in self.tasks_on(&id).filter(|task| !checkpoints(&task.framework_id)).cloned().collect::<Vec<_>>() {
            self.mark_task_lost(&task, self.master_status(&task, &template), false);
        }
        self.rescind_agent_offers(&id);
    }

    fn mark_task_lost(&mut self, task: &Task, status: TaskStatus, list_as_unreachable: bool) {
        let id = &task.framework_id;
        self.apply_status(id, &status, status.state());
        self.forward_status(id, status);
        match self.frameworks.get_mut(id) {
            Some(framework) if list_as_unreachable => {
                framework.killed.remove(&task.task_id);
                framework.unreachable.extend(framework.tasks.remove_entry(&task.task_id));
            }
            _ => self.complete_task(id, &task.task_id),
        }
    }

    pub(super) fn check_agent_timeouts(&mut self) {
        if self.reregistration_deadline.take_if(|by| *by <= self.now).is_some() {
            for id in self.recovered_agents().filter_map(|info| info.id.clone()).collect::<Vec<_>>() {
                self.remove_agent(&id, AgentRemoval::Unreachable, "did not reregister after master failover");
            }
        }
        let mut timed_out = Vec::new();
        for (id, agent) in self.agents.iter_mut().filter(|(_, agent)| agent.ping_at <= self.now) {
            if agent.unanswered_pings >= self.timeouts.max_agent_pings {
                timed_out.push(id.clone());
                continue;
            }
            agent.unanswered_pings += 1;
            agent.ping_at = self.now + self.timeouts.agent_ping;
            self.actions.extend(agent.link.map(|link| Action::ToAgent(link, ToAgent::Ping)));
        }
        timed_out.iter().for_each(|id| self.remove_agent(id, AgentRemoval::Unreachable, "health check timed out"));
    }

    pub(super) fn remove_agent(&mut self, id: &AgentId, removal: AgentRemoval, message: &str) {
        tracing::info!(agent = %id, "removing: {message}");
        let now = time_info(self.now);
        let registry = self.registry_mut();
        let was_admitted = registry.admitted.remove(&id.value).is_some();
        if removal == AgentRemoval::Unreachable {
            registry.unreachable.insert(id.value.clone(), now);
        } else {
            registry.unreachable.remove(&id.value);
            registry.deactivated.remove(&id.value);
            registry.draining.remove(&id.value);
            registry.gone.extend((removal == AgentRemoval::Gone).then(|| id.value.clone()));
        }
        for framework in self.frameworks.values_mut() {
            framework.tasks.extend(framework.unreachable.extract_if(.., |_, task| task.agent_id == *id));
        }
        for task in self.tasks_on(id).cloned().collect::<Vec<_>>() {
            let Some(framework) = self.frameworks.get(&task.framework_id) else { continue };
            let (state, reason) = match (removal, state_or_lost(&framework.info, TaskState::TaskUnreachable)) {
                (AgentRemoval::Removed, _) | (_, TaskState::TaskLost) => (TaskState::TaskLost, Reason::AgentRemoved),
                (AgentRemoval::Unreachable, state) => (state, Reason::AgentRemoved),
                (AgentRemoval::Gone, _) => (TaskState::TaskGoneByOperator, Reason::AgentRemovedByOperator),
            };
            let mut status = self.master_status(&task, &StatusTemplate::new(state, reason, message));
            status.unreachable_time = (removal == AgentRemoval::Unreachable).then_some(now);
            // When a registered agent is marked gone, Mesos lists as unreachable the tasks that it reports as lost.
            let gone_as_lost = removal == AgentRemoval::Gone && was_admitted && state == TaskState::TaskLost;
            self.mark_task_lost(&task, status, removal == AgentRemoval::Unreachable || gone_as_lost);
        }
        self.rescind_agent_offers(id);
        if removal != AgentRemoval::Unreachable {
            self.send_to_agent(id, ToAgent::Shutdown(message.to_owned()));
        }
        self.actions.extend(self.agents.remove(id).and_then(|agent| agent.link).map(Action::Close));
        for framework in self.frameworks.keys().filter(|_| was_admitted).cloned().collect::<Vec<_>>() {
            let failure = Some(Failure { agent_id: Some(id.clone()), ..Default::default() });
            self.send_to_scheduler(&framework, event::Type::Failure, Event { failure, ..Default::default() });
        }
        // Mesos sends operators nothing when an agent becomes unreachable or gone.
        if removal == AgentRemoval::Removed {
            let agent_removed = Some(AgentRemoved { agent_id: id.clone() });
            self.send_to_operators(Type::AgentRemoved, master::Event { agent_removed, ..Default::default() });
        }
    }
}
