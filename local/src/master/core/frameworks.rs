//! Frameworks: subscription, failover and removal, and the dispatch of their calls.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use http::StatusCode;
use mesolet_proto::resources::Resources;
use mesolet_proto::v1::maintenance::inverse_offer_status::Status;
use mesolet_proto::v1::master::event::{FrameworkAdded, FrameworkRemoved, FrameworkUpdated};
use mesolet_proto::v1::scheduler::{Call, Event, OfferConstraints, call, event};
use mesolet_proto::v1::task_status::Reason;
use mesolet_proto::v1::{
    AgentId, FrameworkId, FrameworkInfo, OperationId, OperationStatus, Task, TaskId, TaskState, master,
};

use super::{Action, HEARTBEAT_INTERVAL, MasterCore};
use crate::driver::{ConnectionId, Time};
use crate::link::ToAgent;
use crate::master::validate::{check_framework, check_framework_update, check_principal, roles, within};
use crate::tasks::{StatusTemplate, framework_id_of, push_bounded};
use crate::wire::{Result, check_uuid, forbidden, invalid, not_implemented, require, required};

/// As in Mesos, a framework that was removed longer ago than this many others can subscribe again.
const MAX_COMPLETED_FRAMEWORKS: usize = 50;

pub(super) struct SchedulerStream {
    pub connection: ConnectionId,
    id: String,
    heartbeat_at: Time,
}

/// The status of a finished operation. It is sent again until it is acknowledged.
pub(super) struct PendingOperation {
    pub status: OperationStatus,
    pub retry_at: Time,
}

/// Blocks offers of `agent` that hold no more than was refused.
pub(super) struct OfferFilter {
    pub role: String,
    pub agent: AgentId,
    pub refused: Resources,
    pub until: Time,
}

#[derive(Default)]
pub(super) struct Framework {
    pub info: FrameworkInfo,
    pub stream: Option<SchedulerStream>,
    /// `None` for a recovered framework, which the master knows only from its agents. Such a framework has no failover
    /// timeout.
    pub registered: Option<Time>,
    pub reregistered: Time,
    pub unregistered: Time,
    failover_deadline: Option<Time>,
    pub suppressed: BTreeSet<String>,
    pub constraints: OfferConstraints,
    pub filters: Vec<OfferFilter>,
    /// For each agent, the time until which the framework gets no inverse offer.
    pub inverse_filters: BTreeMap<AgentId, Time>,
    pub offers_received: u64,
    /// The tasks that are live, or whose terminal status is not yet acknowledged.
    pub tasks: BTreeMap<TaskId, Task>,
    pub killed: BTreeSet<TaskId>,
    pub unreachable: BTreeMap<TaskId, Task>,
    pub completed: VecDeque<Task>,
    pub pending_operations: BTreeMap<OperationId, PendingOperation>,
}

impl Framework {
    pub(super) fn deadline(&self) -> Option<Time> {
        let retries = self.pending_operations.values().map(|operation| operation.retry_at);
        retries.chain(self.failover_deadline).chain(self.stream.as_ref().map(|stream| stream.heartbeat_at)).min()
    }
}

impl MasterCore {
    /// Returns the stream ID. A refused subscription gets an `ERROR` event, and its stream is closed.
    pub(crate) fn handle_subscribe(&mut self, connection: ConnectionId, subscribe: call::Subscribe) -> String {
        let id = self.uuid().to_string();
        let stream = SchedulerStream { connection, id: id.clone(), heartbeat_at: self.now };
        if let Err(error) = self.add_framework(stream, subscribe) {
            tracing::info!("refusing a subscription: {error}");
            self.close_with_error(connection, error.to_string());
        }
        id
    }

    fn close_with_error(&mut self, connection: ConnectionId, message: String) {
        let error = Some(event::Error { message });
        let event = Event { r#type: Some(event::Type::Error.into()), error, ..Default::default() };
        self.actions.extend([Action::ToScheduler(connection, Box::new(event)), Action::Close(connection)]);
    }

    fn add_framework(&mut self, stream: SchedulerStream, subscribe: call::Subscribe) -> Result {
        let (mut info, constraints) = (subscribe.framework_info, subscribe.offer_constraints.unwrap_or_default());
        check_framework(&info, &subscribe.suppressed_roles, &constraints)?;
        require(!self.is_removed(&framework_id_of(&info)), "Framework has been removed")?;
        self.authorize_framework(&info)?;
        if framework_id_of(&info).value.is_empty() {
            info.id = Some(format!("{}-{:04}", self.info.id, self.next_framework).into());
            self.next_framework += 1;
        }
        let id = framework_id_of(&info);
        let known = self.frameworks.get(&id).map(|known| &known.info);
        if let Some(known) = known {
            (info.user, info.checkpoint) = (known.user.clone(), known.checkpoint);
            check_framework_update(known, &info)?;
        }
        let is_new = known.is_none();
        tracing::info!(framework = %id, name = ?info.name, is_new, "subscribed");
        self.discard_offers(&id);
        let framework = self.frameworks.entry(id.clone()).or_default();
        framework.registered.get_or_insert(self.now);
        (framework.reregistered, framework.failover_deadline) = (self.now, None);
        if let Some(earlier) = framework.stream.replace(stream) {
            self.close_with_error(earlier.connection, "Framework failed over".into());
        }
        let subscribed = Some(event::Subscribed {
            framework_id: id.clone(),
            heartbeat_interval_seconds: Some(HEARTBEAT_INTERVAL.as_secs_f64()),
            master_info: Some(self.info.clone()),
        });
        self.send_to_scheduler(&id, event::Type::Subscribed, Event { subscribed, ..Default::default() });
        self.set_framework_info(info, subscribe.suppressed_roles, constraints);
        self.broadcast_framework(&id, is_new);
        self.allocate_now = true;
        Ok(())
    }

    fn set_framework_info(&mut self, info: FrameworkInfo, suppressed: Vec<String>, constraints: OfferConstraints) {
        let (id, roles) = (framework_id_of(&info), roles(&info));
        self.rescind_offers(|offered| offered.framework == id && !roles.contains(&offered.role.as_str()));
        let Some(framework) = self.frameworks.get_mut(&id) else { return };
        let suppressed = BTreeSet::from_iter(suppressed);
        let revived = &framework.suppressed - &suppressed;
        framework.filters.retain(|filter| roles.contains(&filter.role.as_str()) && !revived.contains(&filter.role));
        (framework.info, framework.suppressed, framework.constraints) = (info, suppressed, constraints);
    }

    /// Tells operators that the framework was added or updated, and agents that it was updated.
    pub(super) fn broadcast_framework(&mut self, id: &FrameworkId, is_new: bool) {
        use master::event::Type;
        let Some(framework) = self.frameworks.get(id).map(|framework| self.framework_view(framework)) else { return };
        if is_new {
            let event = master::Event { framework_added: Some(FrameworkAdded { framework }), ..Default::default() };
            return self.send_to_operators(Type::FrameworkAdded, event);
        }
        let (info, framework_updated) = (framework.framework_info.clone(), Some(FrameworkUpdated { framework }));
        self.send_to_operators(Type::FrameworkUpdated, master::Event { framework_updated, ..Default::default() });
        self.send_to_all_agents(|| ToAgent::UpdateFramework(Box::new(info.clone())));
    }

    fn send_to_all_agents(&mut self, message: impl Fn() -> ToAgent) {
        self.actions.extend(self.agents.values().filter_map(|agent| Some(Action::ToAgent(agent.link?, message()))));
    }

    pub(super) fn is_removed(&self, id: &FrameworkId) -> bool {
        self.completed_frameworks.iter().any(|framework| framework.info.id.as_ref() == Some(id))
    }

    /// Handles any of a scheduler's calls but `SUBSCRIBE`.
    pub(crate) fn handle_call(
        &mut self,
        call: Call,
        stream_id: Option<&str>,
        principal: Option<&str>,
    ) -> Result<StatusCode> {
        use call::Type;
        let kind = call.r#type();
        let id = &required(call.framework_id, "framework_id")?;
        let framework = self.frameworks.get(id).ok_or(invalid("Framework cannot be found"))?;
        principal.into_iter().try_for_each(|principal| check_principal(&framework.info, principal))?;
        let stream = framework.stream.as_ref().ok_or(forbidden("Framework is not subscribed"))?;
        require(stream_id.is_some(), "All non-subscribe calls should include the 'Mesos-Stream-Id' header")?;
        let message = format_args!("The stream ID didn't match the one currently associated with framework ID {id}");
        require(stream_id == Some(stream.id.as_str()), message)?;
        match kind {
            Type::Teardown => self.remove_framework(id),
            Type::Accept => self.accept(id, required(call.accept, "accept")?),
            Type::Decline => self.decline(required(call.decline, "decline")?),
            Type::Revive => self.revive(id, call.revive.unwrap_or_default().roles),
            Type::Suppress => self.suppress(id, call.suppress.unwrap_or_default().roles),
            Type::Kill => self.kill(id, required(call.kill, "kill")?),
            Type::Reconcile => self.reconcile(id, required(call.reconcile, "reconcile")?.tasks),
            Type::Acknowledge => {
                let acknowledge = required(call.acknowledge, "acknowledge")?;
                check_uuid(&acknowledge.uuid)?;
                self.acknowledge(id, acknowledge);
            }
            Type::Shutdown => {
                let call::Shutdown { executor_id: executor, agent_id } = required(call.shutdown, "shutdown")?;
                self.send_to_agent(&agent_id, ToAgent::ShutdownExecutor { framework: id.clone(), executor });
            }
            Type::Message => {
                let message = required(call.message, "message")?;
                self.send_to_agent(&message.agent_id.clone(), ToAgent::Message { framework: id.clone(), message });
            }
            // Mesos's allocator ignores it too.
            Type::Request => _ = required(call.request, "request")?,
            Type::AcceptInverseOffers => {
                let answer = required(call.accept_inverse_offers, "accept_inverse_offers")?;
                self.resolve_inverse_offers(&answer.inverse_offer_ids, Status::Accept, answer.filters);
            }
            Type::DeclineInverseOffers => {
                let answer = required(call.decline_inverse_offers, "decline_inverse_offers")?;
                self.resolve_inverse_offers(&answer.inverse_offer_ids, Status::Decline, answer.filters);
            }
            Type::AcknowledgeOperationStatus => {
                let acknowledge = required(call.acknowledge_operation_status, "acknowledge_operation_status")?;
                check_uuid(&acknowledge.uuid)?;
                let agent = required(acknowledge.agent_id.as_ref(), "agent_id")?;
                self.acknowledge_operation(id, &acknowledge);
                self.finish_drain(agent);
            }
            Type::ReconcileOperations => {
                self.reconcile_operations(id, required(call.reconcile_operations, "reconcile_operations")?.operations);
            }
            Type::UpdateFramework => {
                self.update_framework(id, required(call.update_framework, "update_framework")?)?;
                return Ok(StatusCode::OK);
            }
            Type::Subscribe | Type::Unknown => return Err(not_implemented(kind.as_str_name())),
        }
        Ok(StatusCode::ACCEPTED)
    }

    fn update_framework(&mut self, id: &FrameworkId, update: call::UpdateFramework) -> Result {
        let (info, constraints) = (update.framework_info, update.offer_constraints.unwrap_or_default());
        let Some(old) = self.frameworks.get(id).map(|framework| &framework.info).filter(|old| old.id == info.id) else {
            return Err(invalid("'framework_id' differs from 'update_framework.framework_info.id'"));
        };
        let checked = check_framework(&info, &update.suppressed_roles, &constraints);
        within("FrameworkInfo update is not valid", checked.and_then(|()| check_framework_update(old, &info)))?;
        self.authorize_framework(&info)?;
        let changed = *old != info;
        self.set_framework_info(info, update.suppressed_roles, constraints);
        if changed {
            self.broadcast_framework(id, false);
        }
        Ok(())
    }

    pub(super) fn handle_scheduler_disconnected(&mut self, connection: ConnectionId) {
        let disconnected = self.frameworks.iter_mut().find_map(|(id, framework)| {
            framework.stream.take_if(|stream| stream.connection == connection).map(|_| (id.clone(), framework))
        });
        let Some((id, framework)) = disconnected else { return };
        tracing::info!(framework = %id, "disconnected");
        let timeout = Duration::try_from_secs_f64(framework.info.failover_timeout()).unwrap_or_default();
        framework.failover_deadline = Some(self.now + timeout);
        framework.filters.clear();
        framework.inverse_filters.clear();
        self.discard_offers(&id);
    }

    pub(super) fn check_framework_timeouts(&mut self) {
        let now = self.now;
        let due = self.frameworks.iter().filter(|(_, framework)| framework.deadline().is_some_and(|at| at <= now));
        for id in due.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            self.resend_operation_statuses(&id);
            let Some(framework) = self.frameworks.get_mut(&id) else { continue };
            if framework.failover_deadline.is_some_and(|at| at <= now) {
                self.remove_framework(&id);
            } else if let Some(stream) = framework.stream.as_mut().filter(|stream| stream.heartbeat_at <= now) {
                stream.heartbeat_at = now + HEARTBEAT_INTERVAL;
                self.send_to_scheduler(&id, event::Type::Heartbeat, Event::default());
            }
        }
    }

    /// The framework's resources are free at once, although its executors still have their grace period.
    pub(super) fn remove_framework(&mut self, id: &FrameworkId) {
        let Some(framework) = self.frameworks.get_mut(id) else { return };
        tracing::info!(framework = %id, "removed");
        self.actions.extend(framework.stream.take().map(|stream| Action::Close(stream.connection)));
        framework.tasks.append(&mut framework.unreachable);
        let message = format!("Framework {id} removed");
        let template = StatusTemplate::new(TaskState::TaskKilled, Reason::FrameworkRemoved, message);
        for task in framework.tasks.values().cloned().collect::<Vec<_>>() {
            self.apply_status(id, &self.master_status(&task, &template), TaskState::TaskKilled);
            self.complete_task(id, &task.task_id);
        }
        self.discard_offers(id);
        self.send_to_all_agents(|| ToAgent::ShutdownFramework(id.clone()));
        self.agents.values_mut().for_each(|agent| agent.executors.retain(|key, _| key.0 != *id));
        let Some(framework) = self.frameworks.remove(id) else { return };
        let framework_removed = Some(FrameworkRemoved { framework_info: framework.info.clone() });
        let event = master::Event { framework_removed, ..Default::default() };
        self.send_to_operators(master::event::Type::FrameworkRemoved, event);
        let framework = Framework { unregistered: self.now, ..framework };
        push_bounded(&mut self.completed_frameworks, framework, MAX_COMPLETED_FRAMEWORKS);
    }
}
