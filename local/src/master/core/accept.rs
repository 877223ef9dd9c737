//! The `ACCEPT` call: launches, operations on reservations and volumes, and the statuses of operations with an ID.

use std::time::Duration;

use http::StatusCode;
use mesolet_proto::v1::offer::Operation;
use mesolet_proto::v1::offer::operation::Type;
use mesolet_proto::v1::scheduler::call::reconcile_operations;
use mesolet_proto::v1::scheduler::{Event, call, event};
use mesolet_proto::v1::task_status::{Reason, Source};
use mesolet_proto::v1::{
    self, AgentId, ExecutorInfo, FrameworkId, OfferId, OperationId, OperationState, OperationStatus, TaskInfo,
    TaskState, TaskStatus,
};

use super::allocate::OutstandingOffer;
use super::authorize::authorize_operation;
use super::frameworks::PendingOperation;
use super::{Action, MasterCore};
use crate::auth::Approver;
use crate::link::{Launch, ToAgent};
use crate::master::validate::{Conversion, LaunchContext, check_group, check_single, convert, normalize_launch};
use crate::tasks::{StatusTemplate, staging_task};
use crate::wire::{CallError, Result, invalid, require};

const STATUS_RETRY: Duration = Duration::from_secs(10);

impl MasterCore {
    pub(super) fn accept(&mut self, id: &FrameworkId, accept: call::Accept) {
        let mut offer = match self.aggregate_offers(id, &accept.offer_ids) {
            Ok(offer) => offer,
            Err(cause) => return self.reject_operations(id, accept.operations, &cause),
        };
        for operation in accept.operations {
            if !matches!(operation.r#type(), Type::Launch | Type::LaunchGroup) {
                self.apply_operation(&mut offer, operation);
                continue;
            }
            let has_id = operation.id.is_some();
            let (mut tasks, mut group) = tasks_and_executor(operation);
            // An error in the operation as a whole fails each of its tasks.
            let checked = normalize_launch(&mut tasks, group.as_mut(), &offer.role)
                .and_then(|()| require(!has_id, "The `id` field cannot be set on a launch"));
            let batches = if group.is_some() { vec![tasks] } else { tasks.into_iter().map(|it| vec![it]).collect() };
            for mut tasks in batches.into_iter().filter(|tasks| !tasks.is_empty()) {
                let authorize =
                    |()| self.frameworks.get(id).map_or(Ok(()), |it| self.authorize_launch(&it.info, &tasks));
                let allowed = checked.clone().and_then(authorize);
                if let Err(error) = allowed.and_then(|()| self.launch(&mut offer, &mut tasks, group.as_ref())) {
                    let reason = match (error.0, &group) {
                        (StatusCode::FORBIDDEN, Some(_)) => Reason::TaskGroupUnauthorized,
                        (StatusCode::FORBIDDEN, None) => Reason::TaskUnauthorized,
                        (_, Some(_)) => Reason::TaskGroupInvalid,
                        (_, None) => Reason::TaskInvalid,
                    };
                    let template = StatusTemplate::new(TaskState::TaskError, reason, error.to_string());
                    self.reject_tasks(id, &tasks, &template);
                }
            }
        }
        self.add_filter(offer, accept.filters);
    }

    /// Removes every offer that is named, even if the call then fails.
    fn aggregate_offers(&mut self, framework: &FrameworkId, ids: &[OfferId]) -> Result<OutstandingOffer> {
        let removed: Vec<_> = ids.iter().map(|id| self.offers.remove(id).ok_or(id)).collect();
        let mut combined: Option<OutstandingOffer> = None;
        for offered in removed {
            let offered = offered.map_err(|id| invalid(format!("Offer {id} is no longer valid")))?;
            require(offered.framework == *framework, "An offer belongs to another framework")?;
            if let Some(all) = &mut combined {
                require(all.role == offered.role, "Aggregated offers must have one role")?;
                require(all.agent == offered.agent, "Aggregated offers must have one agent")?;
                all.resources += offered.resources;
            } else {
                combined = Some(offered);
            }
        }
        combined.ok_or_else(|| invalid("No offers specified"))
    }

    fn reject_operations(&mut self, id: &FrameworkId, operations: Vec<Operation>, cause: &CallError) {
        let Some(framework) = self.frameworks.get(id) else { return };
        let message = format!("Task launched with invalid offers: {cause}");
        let template = StatusTemplate::dropped(&framework.info, Reason::InvalidOffers, message);
        for operation in operations {
            match operation.r#type() {
                Type::Launch | Type::LaunchGroup => self.reject_tasks(id, &tasks_and_executor(operation).0, &template),
                _ => self.drop_operation(id, operation.id, format!("Operation attempted with invalid offers: {cause}")),
            }
        }
    }

    fn reject_tasks(&mut self, framework: &FrameworkId, tasks: &[TaskInfo], template: &StatusTemplate) {
        for task in tasks {
            tracing::info!(%framework, task = ?task.task_id.value, "refusing a launch: {}", template.message);
            let status = template.status(&task.task_id, Source::Master, self.now);
            self.forward_status(framework, TaskStatus { agent_id: Some(task.agent_id.clone()), ..status });
        }
    }

    /// Launches one task or, if `group` holds their executor, a task group.
    fn launch(&mut self, offer: &mut OutstandingOffer, tasks: &mut [TaskInfo], group: Option<&ExecutorInfo>) -> Result {
        let id = &offer.framework;
        let (Some(framework), Some(agent)) = (self.frameworks.get(id), self.agents.get_mut(&offer.agent)) else {
            return Err(invalid("The agent is gone"));
        };
        for task in tasks.iter_mut() {
            let task_id = &task.task_id;
            require(!framework.tasks.contains_key(task_id), format_args!("Task has duplicate ID: {task_id}"))?;
            let is_unreachable = framework.unreachable.contains_key(task_id);
            require(!is_unreachable, format_args!("Task reuses the ID of an unreachable task: {task_id}"))?;
            match (&mut task.executor, group) {
                (Some(executor), None) => _ = executor.framework_id.get_or_insert_with(|| id.clone()),
                (executor @ None, _) => *executor = group.cloned(),
                _ => {}
            }
        }
        let executor = group.or(tasks[0].executor.as_ref());
        let key = executor.map(|executor| (id.clone(), executor.executor_id.clone()));
        let running = key.as_ref().and_then(|key| agent.executors.get(key));
        let context = LaunchContext { framework: id, agent: &offer.agent, running, offered: &offer.resources };
        let required = match group {
            Some(executor) => check_group(tasks, executor, &context)?,
            None => check_single(&tasks[0], &context)?,
        };
        let new_executor = running.is_none();
        offer.resources -= required;
        if let Some((key, executor)) = key.zip(executor).filter(|_| new_executor) {
            agent.executors.insert(key, executor.clone());
        }
        let (framework, grouped) = (framework.info.clone(), group.is_some());
        tasks.iter().for_each(|task| self.add_task(staging_task(task, id)));
        let launch = Launch { framework, tasks: tasks.to_vec(), grouped, new_executor };
        self.send_to_agent(&offer.agent, ToAgent::Launch(Box::new(launch)));
        Ok(())
    }

    fn apply_operation(&mut self, offer: &mut OutstandingOffer, operation: Operation) {
        let Some(framework) = self.frameworks.get(&offer.framework) else { return };
        let approver = Approver::of_framework(&self.policy.acls, &framework.info);
        let (operation_id, kind) = (operation.id.clone(), operation.r#type());
        let total = self.agents.get(&offer.agent).map(|agent| agent.total.clone()).unwrap_or_default();
        let converted = convert(operation, Some(&offer.role), approver.principal.as_deref(), &total);
        let conversion = match converted.and_then(|it| authorize_operation(&approver, kind, &it).map(|()| it)) {
            Ok(conversion) => conversion,
            Err(cause) => return self.drop_operation(&offer.framework, operation_id, cause.to_string()),
        };
        let Some(left) = offer.resources.checked_sub(&conversion.from) else {
            let cause = format!("{} does not contain {}", offer.resources, conversion.from);
            return self.drop_operation(&offer.framework, operation_id, cause);
        };
        offer.resources = left + &conversion.to;
        self.apply_conversion(&offer.agent, &conversion);
        let Some(operation_id) = operation_id else { return };
        let status = OperationStatus {
            operation_id: Some(operation_id.clone()),
            state: OperationState::OperationFinished.into(),
            converted_resources: conversion.to.into(),
            uuid: Some(v1::Uuid { value: self.uuid().into() }),
            agent_id: Some(offer.agent.clone()),
            ..Default::default()
        };
        if let Some(framework) = self.frameworks.get_mut(&offer.framework) {
            framework.pending_operations.insert(operation_id, PendingOperation { status, retry_at: self.now });
        }
    }

    pub(super) fn apply_conversion(&mut self, id: &AgentId, conversion: &Conversion) {
        let Some(agent) = self.agents.get_mut(id) else { return };
        agent.total -= conversion.from.unallocated();
        agent.total += conversion.to.unallocated();
        self.actions.extend(agent.link.map(|link| Action::ToAgent(link, ToAgent::Resources(agent.total.to_vec()))));
    }

    /// The framework gets a status only if the operation has an ID.
    fn drop_operation(&mut self, framework: &FrameworkId, operation_id: Option<OperationId>, cause: String) {
        tracing::info!(%framework, "dropping an operation: {cause}");
        if operation_id.is_some() {
            let state = OperationState::OperationError.into();
            let status = OperationStatus { operation_id, state, message: Some(cause), ..Default::default() };
            self.send_operation_status(framework, status);
        }
    }

    fn send_operation_status(&mut self, framework: &FrameworkId, status: OperationStatus) {
        let update_operation_status = Some(event::UpdateOperationStatus { status });
        let event = Event { update_operation_status, ..Default::default() };
        self.send_to_scheduler(framework, event::Type::UpdateOperationStatus, event);
    }

    pub(super) fn resend_operation_statuses(&mut self, id: &FrameworkId) {
        let Some(framework) = self.frameworks.get_mut(id) else { return };
        let mut due = Vec::new();
        for pending in framework.pending_operations.values_mut().filter(|pending| pending.retry_at <= self.now) {
            pending.retry_at = self.now + STATUS_RETRY;
            due.push(pending.status.clone());
        }
        due.into_iter().for_each(|status| self.send_operation_status(id, status));
    }

    pub(super) fn acknowledge_operation(&mut self, id: &FrameworkId, acknowledge: &call::AcknowledgeOperationStatus) {
        let Some(pending) = self.frameworks.get_mut(id).map(|it| &mut it.pending_operations) else { return };
        let uuid = pending.get(&acknowledge.operation_id).and_then(|pending| pending.status.uuid.as_ref());
        if uuid.is_some_and(|uuid| uuid.value == acknowledge.uuid) {
            pending.remove(&acknowledge.operation_id);
        }
    }

    pub(super) fn reconcile_operations(&mut self, id: &FrameworkId, requested: Vec<reconcile_operations::Operation>) {
        let Some(known) = self.frameworks.get(id).map(|framework| &framework.pending_operations) else { return };
        let latest = |pending: &PendingOperation| OperationStatus { uuid: None, ..pending.status.clone() };
        let answer = |reconcile_operations::Operation { operation_id, agent_id, .. }| {
            let state = match &agent_id {
                _ if let Some(pending) = known.get(&operation_id) => return latest(pending),
                Some(it) if self.is_recovered(it) => OperationState::OperationRecovering,
                Some(it) if self.registry.unreachable.contains_key(&it.value) => OperationState::OperationUnreachable,
                Some(it) if self.registry.gone.contains(&it.value) => OperationState::OperationGoneByOperator,
                _ => OperationState::OperationUnknown,
            };
            OperationStatus { operation_id: Some(operation_id), agent_id, state: state.into(), ..Default::default() }
        };
        let statuses: Vec<_> = match requested.is_empty() {
            true => known.values().map(latest).collect(),
            false => requested.into_iter().map(answer).collect(),
        };
        statuses.into_iter().for_each(|status| self.send_operation_status(id, status));
    }
}

/// A launch's tasks, and their executor if they are a group.
fn tasks_and_executor(operation: Operation) -> (Vec<TaskInfo>, Option<ExecutorInfo>) {
    match (operation.r#type(), operation.launch_group) {
        (Type::LaunchGroup, Some(group)) => (group.task_group.tasks, Some(group.executor)),
        (Type::Launch, _) => (operation.launch.unwrap_or_default().task_infos, None),
        _ => (Vec::new(), None),
    }
}
