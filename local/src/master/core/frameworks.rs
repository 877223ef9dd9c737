//! Frameworks: subscription, failover and removal, and the dispatch of their calls.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use http::StatusCode;
use mesolet_proto::v1::scheduler::{Call, Event, OfferConstraints, call, event};
use mesolet_proto::v1::task_status::{Reason, Source};
use mesolet_proto::v1::{AgentId, FrameworkId, FrameworkInfo, OperationId, Task, TaskId, TaskState, master};

use super::accept::Feedback;
use super::allocate::Filter;
use super::{Action, HEARTBEAT_INTERVAL, Master};
use crate::driver::{Connection, Time};
use crate::link::ToAgent;
use crate::master::validate::framework::{check, check_update, roles};
use crate::tasks::{Verdict, id_of};
use crate::wire::{Refusal, present, status_uuid};

/// As in Mesos, a framework that was removed longer ago than this many others can subscribe again.
const MAX_REMOVED: usize = 50;

pub(super) struct Stream {
    pub connection: Connection,
    id: String,
    heartbeat_at: Time,
}

#[derive(Default)]
pub(super) struct Framework {
    pub info: FrameworkInfo,
    pub stream: Option<Stream>,
    /// `None` while it is known only from its agents. It then has no failover timeout either.
    pub registered: Option<Time>,
    pub reregistered: Time,
    pub unregistered: Time,
    failover_by: Option<Time>,
    pub suppressed: BTreeSet<String>,
    pub constraints: OfferConstraints,
    pub filters: Vec<Filter>,
    /// Until when it wants no inverse offer for an agent.
    pub inverse_filters: BTreeMap<AgentId, Time>,
    pub offers_received: u64,
    /// Those that are live, or whose end is not yet acknowledged.
    pub tasks: BTreeMap<TaskId, Task>,
    pub killed: BTreeSet<TaskId>,
    pub unreachable: BTreeMap<TaskId, Task>,
    pub completed: VecDeque<Task>,
    pub feedback: BTreeMap<OperationId, Feedback>,
}

impl Framework {
    pub(super) fn deadline(&self) -> Option<Time> {
        let retries = self.feedback.values().map(|feedback| feedback.retry_at);
        retries.chain(self.failover_by).chain(self.stream.as_ref().map(|stream| stream.heartbeat_at)).min()
    }
}

impl Master {
    /// Returns the stream ID. A refusal is an `ERROR` event on a stream that then ends.
    pub(in crate::master) fn subscribe(&mut self, connection: Connection, subscribe: call::Subscribe) -> String {
        let id = self.uuid().to_string();
        if let Err(message) =
            self.admit_framework(Stream { connection, id: id.clone(), heartbeat_at: self.now }, subscribe)
        {
            tracing::info!("refusing a subscription: {message}");
            self.end_stream(connection, message);
        }
        id
    }

    fn end_stream(&mut self, connection: Connection, message: String) {
        let error = Some(event::Error { message });
        let event = Event { r#type: Some(event::Type::Error.into()), error, ..Default::default() };
        self.actions.extend([Action::ToScheduler(connection, Box::new(event)), Action::Close(connection)]);
    }

    fn admit_framework(&mut self, stream: Stream, subscribe: call::Subscribe) -> Result<(), String> {
        let (mut info, constraints) = (subscribe.framework_info, subscribe.offer_constraints.unwrap_or_default());
        check(&info, &subscribe.suppressed_roles, &constraints)?;
        if id_of(&info).value.is_empty() {
            info.id = Some(format!("{}-{:04}", self.info.id, self.serials.framework).into());
            self.serials.framework += 1;
        }
        let id = id_of(&info);
        if self.is_removed(&id) {
            return Err("Framework has been removed".into());
        }
        let known = self.frameworks.get(&id).map(|known| &known.info);
        if let Some(known) = known {
            (info.user, info.checkpoint) = (known.user.clone(), known.checkpoint);
            check_update(known, &info)?;
        }
        let is_new = known.is_none();
        tracing::info!(framework = %id, name = ?info.name, is_new, "subscribed");
        self.take_back_offers(|offered| offered.framework == id, false);
        self.inverse_offers.retain(|_, offer| offer.framework_id != id);
        let framework = self.frameworks.entry(id.clone()).or_default();
        framework.registered.get_or_insert(self.now);
        (framework.reregistered, framework.failover_by) = (self.now, None);
        if let Some(earlier) = framework.stream.replace(stream) {
            self.end_stream(earlier.connection, "Framework failed over".into());
        }
        let subscribed = Some(event::Subscribed {
            framework_id: id.clone(),
            heartbeat_interval_seconds: Some(HEARTBEAT_INTERVAL.as_secs_f64()),
            master_info: Some(self.info.clone()),
        });
        self.tell_scheduler(&id, event::Type::Subscribed, Event { subscribed, ..Default::default() });
        self.configure(info, subscribe.suppressed_roles, constraints);
        self.announce(&id, is_new);
        self.allocate_now = true;
        Ok(())
    }

    fn configure(&mut self, info: FrameworkInfo, suppressed: Vec<String>, constraints: OfferConstraints) {
        let (id, roles) = (id_of(&info), roles(&info));
        self.take_back_offers(|offered| offered.framework == id && !roles.contains(&offered.role.as_str()), true);
        let Some(framework) = self.frameworks.get_mut(&id) else { return };
        let suppressed = BTreeSet::from_iter(suppressed);
        let revived = &framework.suppressed - &suppressed;
        framework.filters.retain(|filter| roles.contains(&filter.role.as_str()) && !revived.contains(&filter.role));
        (framework.info, framework.suppressed, framework.constraints) = (info, suppressed, constraints);
    }

    fn announce(&mut self, id: &FrameworkId, is_new: bool) {
        use master::event::{FrameworkAdded, FrameworkUpdated, Type};
        let Some(info) = self.frameworks.get(id).map(|framework| framework.info.clone()) else { return };
        let view = |master: &Self| master.frameworks.get(id).map(|framework| master.framework_view(framework));
        if is_new {
            return self.tell_operators(Type::FrameworkAdded, |master| master::Event {
                framework_added: view(master).map(|framework| FrameworkAdded { framework }),
                ..Default::default()
            });
        }
        self.tell_operators(Type::FrameworkUpdated, |master| master::Event {
            framework_updated: view(master).map(|framework| FrameworkUpdated { framework }),
            ..Default::default()
        });
        self.tell_all_agents(|| ToAgent::UpdateFramework(Box::new(info.clone())));
    }

    fn tell_all_agents(&mut self, message: impl Fn() -> ToAgent) {
        self.actions.extend(self.agents.values().filter_map(|agent| Some(Action::ToAgent(agent.link?, message()))));
    }

    pub(super) fn is_removed(&self, id: &FrameworkId) -> bool {
        self.removed.iter().any(|framework| framework.info.id.as_ref() == Some(id))
    }

    /// Any call but `SUBSCRIBE`.
    pub(in crate::master) fn call(&mut self, call: Call, stream_id: Option<&str>) -> Result<StatusCode, Refusal> {
        use call::Type;
        let kind = call.r#type();
        let id = &present(call.framework_id, "framework_id")?;
        let framework = self.frameworks.get(id).ok_or(Refusal::bad_request("Framework cannot be found"))?;
        let stream = framework.stream.as_ref().ok_or(Refusal::forbidden("Framework is not subscribed"))?;
        let message = "All non-subscribe calls should include the 'Mesos-Stream-Id' header";
        if stream_id.ok_or(Refusal::bad_request(message))? != stream.id {
            let message = format!("The stream ID didn't match the one currently associated with framework ID {id}");
            return Err(Refusal::bad_request(message));
        }
        match kind {
            Type::Teardown => self.remove_framework(id),
            Type::Accept => self.accept(id, present(call.accept, "accept")?),
            Type::Decline => self.decline(present(call.decline, "decline")?),
            Type::Revive => self.revive(id, call.revive.unwrap_or_default().roles),
            Type::Suppress => self.suppress(id, call.suppress.unwrap_or_default().roles),
            Type::Kill => self.kill(id, present(call.kill, "kill")?),
            Type::Reconcile => self.reconcile(id, present(call.reconcile, "reconcile")?.tasks),
            Type::Acknowledge => {
                let acknowledge = present(call.acknowledge, "acknowledge")?;
                status_uuid(&acknowledge.uuid)?;
                self.acknowledge(id, acknowledge);
            }
            Type::Shutdown => {
                let call::Shutdown { executor_id, agent_id } = present(call.shutdown, "shutdown")?;
                self.tell_agent(&agent_id, ToAgent::ShutdownExecutor { framework: id.clone(), executor: executor_id });
            }
            Type::Message => {
                let message = present(call.message, "message")?;
                self.tell_agent(&message.agent_id.clone(), ToAgent::Message { framework: id.clone(), message });
            }
            // Mesos's allocator ignores it too.
            Type::Request => _ = present(call.request, "request")?,
            Type::AcceptInverseOffers => {
                let answer = present(call.accept_inverse_offers, "accept_inverse_offers")?;
                self.answer_inverse_offers(&answer.inverse_offer_ids, answer.filters);
            }
            Type::DeclineInverseOffers => {
                let answer = present(call.decline_inverse_offers, "decline_inverse_offers")?;
                self.answer_inverse_offers(&answer.inverse_offer_ids, answer.filters);
            }
            Type::AcknowledgeOperationStatus => {
                let acknowledge = present(call.acknowledge_operation_status, "acknowledge_operation_status")?;
                status_uuid(&acknowledge.uuid)?;
                present(acknowledge.agent_id.as_ref(), "agent_id")?;
                self.acknowledge_operation(id, &acknowledge);
            }
            Type::ReconcileOperations => {
                self.reconcile_operations(id, present(call.reconcile_operations, "reconcile_operations")?.operations);
            }
            Type::UpdateFramework => {
                self.update_framework(id, present(call.update_framework, "update_framework")?)?;
                return Ok(StatusCode::OK);
            }
            Type::Subscribe | Type::Unknown => return Err(Refusal::not_implemented(kind.as_str_name())),
        }
        Ok(StatusCode::ACCEPTED)
    }

    fn update_framework(&mut self, id: &FrameworkId, update: call::UpdateFramework) -> Result<(), Refusal> {
        let (info, constraints) = (update.framework_info, update.offer_constraints.unwrap_or_default());
        let Some(old) = self.frameworks.get(id).map(|framework| &framework.info).filter(|old| old.id == info.id) else {
            return Err(Refusal::bad_request("'framework_id' differs from 'update_framework.framework_info.id'"));
        };
        let checked = check(&info, &update.suppressed_roles, &constraints).and_then(|()| check_update(old, &info));
        checked.map_err(|cause| Refusal::bad_request(format!("FrameworkInfo update is not valid: {cause}")))?;
        let changed = *old != info;
        self.configure(info, update.suppressed_roles, constraints);
        if changed {
            self.announce(id, false);
        }
        Ok(())
    }

    pub(super) fn scheduler_left(&mut self, connection: Connection) {
        let left = self.frameworks.iter_mut().find_map(|(id, framework)| {
            framework.stream.take_if(|stream| stream.connection == connection).map(|_| (id.clone(), framework))
        });
        let Some((id, framework)) = left else { return };
        tracing::info!(framework = %id, "disconnected");
        let timeout = Duration::try_from_secs_f64(framework.info.failover_timeout()).unwrap_or_default();
        framework.failover_by = Some(self.now + timeout);
        framework.filters.clear();
        framework.inverse_filters.clear();
        self.take_back_offers(|offered| offered.framework == id, false);
        self.inverse_offers.retain(|_, offer| offer.framework_id != id);
    }

    pub(super) fn watch_frameworks(&mut self) {
        let now = self.now;
        let due = self.frameworks.iter().filter(|(_, framework)| framework.deadline().is_some_and(|at| at <= now));
        for id in due.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            self.retry_feedback(&id);
            let Some(framework) = self.frameworks.get_mut(&id) else { continue };
            if framework.failover_by.is_some_and(|at| at <= now) {
                self.remove_framework(&id);
            } else if let Some(stream) = framework.stream.as_mut().filter(|stream| stream.heartbeat_at <= now) {
                stream.heartbeat_at = now + HEARTBEAT_INTERVAL;
                self.tell_scheduler(&id, event::Type::Heartbeat, Event::default());
            }
        }
    }

    /// Its resources are free at once, although its executors still have their grace period.
    pub(super) fn remove_framework(&mut self, id: &FrameworkId) {
        let Some(framework) = self.frameworks.get_mut(id) else { return };
        tracing::info!(framework = %id, "removed");
        self.actions.extend(framework.stream.take().map(|stream| Action::Close(stream.connection)));
        framework.tasks.append(&mut framework.unreachable);
        let verdict = Verdict(TaskState::TaskKilled, Reason::FrameworkRemoved, format!("Framework {id} removed"));
        for task in framework.tasks.values().cloned().collect::<Vec<_>>() {
            let status = self.status_of(&task, verdict.status(&task.task_id, Source::Master, self.now));
            self.apply_status(id, &status, status.state());
            self.complete(id, &task.task_id);
        }
        self.take_back_offers(|offered| offered.framework == *id, false);
        self.inverse_offers.retain(|_, offer| offer.framework_id != *id);
        self.tell_all_agents(|| ToAgent::ShutdownFramework(id.clone()));
        self.agents.values_mut().for_each(|agent| agent.executors.retain(|key, _| key.0 != *id));
        let Some(framework) = self.frameworks.remove(id) else { return };
        self.tell_operators(master::event::Type::FrameworkRemoved, |_| master::Event {
            framework_removed: Some(master::event::FrameworkRemoved { framework_info: framework.info.clone() }),
            ..Default::default()
        });
        if self.removed.len() == MAX_REMOVED {
            self.removed.pop_front();
        }
        self.removed.push_back(Framework { unregistered: self.now, ..framework });
        self.finish_drains();
    }

    /// Learns of a framework from an agent that runs it.
    pub(super) fn recover_framework(&mut self, info: FrameworkInfo) {
        let id = id_of(&info);
        self.frameworks.entry(id.clone()).or_default().info = info;
        self.announce(&id, true);
    }
}
