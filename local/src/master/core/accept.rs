//! `ACCEPT`: launches, reservations and volumes, and the feedback on operations that ask for it.

use std::time::Duration;

use mesolet_proto::resources::Resources;
use mesolet_proto::v1::offer::Operation;
use mesolet_proto::v1::offer::operation::Type;
use mesolet_proto::v1::scheduler::{Event, call, event};
use mesolet_proto::v1::task_status::{Reason, Source};
use mesolet_proto::v1::{
    self, AgentId, ExecutorInfo, FrameworkId, OfferId, OperationId, OperationState, OperationStatus, TaskInfo,
    TaskState, TaskStatus,
};

use super::Master;
use super::allocate::Offered;
use crate::driver::Time;
use crate::link::{Launch, ToAgent};
use crate::master::validate::operation::{Conversion, convert};
use crate::master::validate::task::{Site, check, check_group};
use crate::master::validate::{Checked, normalize};
use crate::tasks::{Verdict, or_lost, staging};

const FEEDBACK_RETRY: Duration = Duration::from_secs(10);

/// An operation's result, repeated until it is acknowledged.
pub(super) struct Feedback {
    status: OperationStatus,
    pub retry_at: Time,
}

impl Master {
    pub(super) fn accept(&mut self, id: &FrameworkId, accept: call::Accept) {
        let mut offer = match self.combine(id, &accept.offer_ids) {
            Ok(offer) => offer,
            Err(cause) => return self.reject_all(id, accept.operations, &cause),
        };
        for operation in accept.operations {
            if !matches!(operation.r#type(), Type::Launch | Type::LaunchGroup) {
                self.operate(&mut offer, operation);
                continue;
            }
            let named = operation.id.is_some();
            let (mut tasks, mut group) = launches(operation);
            let executors = tasks.iter_mut().filter_map(|task| task.executor.as_mut()).chain(&mut group);
            let mut checked = normalize(executors.flat_map(|executor| &mut executor.resources), Some(&offer.role));
            checked = checked.and(normalize(tasks.iter_mut().flat_map(|task| &mut task.resources), Some(&offer.role)));
            if named {
                checked = checked.and(Err("The `id` field cannot be set on a launch".into()));
            }
            let batches: Vec<Vec<TaskInfo>> =
                if group.is_some() { vec![tasks] } else { tasks.into_iter().map(|task| vec![task]).collect() };
            for mut tasks in batches.into_iter().filter(|tasks| !tasks.is_empty()) {
                if let Err(cause) = checked.clone().and_then(|()| self.launch(&mut offer, &mut tasks, group.as_ref())) {
                    let reason = if group.is_some() { Reason::TaskGroupInvalid } else { Reason::TaskInvalid };
                    self.reject(id, &tasks, &Verdict(TaskState::TaskError, reason, cause));
                }
            }
        }
        self.refuse(offer, accept.filters);
    }

    /// Every offer that is named is spent, even if the call then fails.
    fn combine(&mut self, framework: &FrameworkId, ids: &[OfferId]) -> Result<Offered, String> {
        let spent: Vec<_> = ids.iter().map(|id| self.offers.remove(id).ok_or(id)).collect();
        let mut combined: Option<Offered> = None;
        for offered in spent {
            let offered = offered.map_err(|id| format!("Offer {id} is no longer valid"))?;
            match &mut combined {
                _ if offered.framework != *framework => return Err("An offer belongs to another framework".into()),
                Some(all) if all.role != offered.role => return Err("Aggregated offers must have one role".into()),
                Some(all) if all.agent != offered.agent => return Err("Aggregated offers must have one agent".into()),
                Some(all) => all.resources += offered.resources,
                None => combined = Some(offered),
            }
        }
        combined.ok_or_else(|| "No offers specified".into())
    }

    fn reject_all(&mut self, id: &FrameworkId, operations: Vec<Operation>, cause: &str) {
        let Some(state) = self.frameworks.get(id).map(|it| or_lost(&it.info, TaskState::TaskDropped)) else { return };
        let verdict = Verdict(state, Reason::InvalidOffers, format!("Task launched with invalid offers: {cause}"));
        for operation in operations {
            match operation.r#type() {
                Type::Launch | Type::LaunchGroup => self.reject(id, &launches(operation).0, &verdict),
                _ => self.drop_operation(id, operation.id, format!("Operation attempted with invalid offers: {cause}")),
            }
        }
    }

    fn reject(&mut self, framework: &FrameworkId, tasks: &[TaskInfo], verdict: &Verdict) {
        for task in tasks {
            tracing::info!(%framework, task = ?task.task_id.value, "refusing a launch: {}", verdict.2);
            let status = verdict.status(&task.task_id, Source::Master, self.now);
            self.forward(framework, TaskStatus { agent_id: Some(task.agent_id.clone()), ..status });
        }
    }

    /// One task, or with `group` all of them together.
    fn launch(&mut self, offer: &mut Offered, tasks: &mut Vec<TaskInfo>, group: Option<&ExecutorInfo>) -> Checked {
        let id = &offer.framework;
        let (Some(framework), Some(agent)) = (self.frameworks.get(id), self.agents.get_mut(&offer.agent)) else {
            return Err("The agent is gone".into());
        };
        for task in tasks.iter_mut() {
            if framework.tasks.contains_key(&task.task_id) {
                return Err(format!("Task has duplicate ID: {}", task.task_id));
            }
            if framework.unreachable.contains_key(&task.task_id) {
                return Err(format!("Task reuses the ID of an unreachable task: {}", task.task_id));
            }
            match (&mut task.executor, group) {
                (Some(executor), None) => _ = executor.framework_id.get_or_insert_with(|| id.clone()),
                (executor @ None, _) => *executor = group.cloned(),
                _ => {}
            }
        }
        let executor = group.or(tasks[0].executor.as_ref());
        let key = executor.map(|executor| (id.clone(), executor.executor_id.clone()));
        let running = key.as_ref().and_then(|key| agent.executors.get(key));
        let site = Site { framework: id, agent: &offer.agent, running, offered: &offer.resources };
        let cost = match group {
            Some(executor) => check_group(tasks, executor, &site)?,
            None => check(&tasks[0], &site)?,
        };
        let new_executor = running.is_none();
        offer.resources -= cost;
        if let Some((key, executor)) = key.zip(executor).filter(|_| new_executor) {
            agent.executors.insert(key, executor.clone());
        }
        let (framework, grouped) = (framework.info.clone(), group.is_some());
        tasks.iter().for_each(|task| self.add_task(staging(task, id)));
        let launch = Launch { framework, tasks: std::mem::take(tasks), grouped, new_executor };
        self.tell_agent(&offer.agent, ToAgent::Launch(Box::new(launch)));
        Ok(())
    }

    fn operate(&mut self, offer: &mut Offered, operation: Operation) {
        let (framework, name) = (offer.framework.clone(), operation.id.clone());
        let total = self.agents.get(&offer.agent).map(|agent| agent.total.clone()).unwrap_or_default();
        let applied = convert(operation, Some(&offer.role), &total).and_then(|conversion| {
            let left = offer.resources.checked_sub(&conversion.from);
            let left = left.ok_or_else(|| format!("{} does not contain {}", offer.resources, conversion.from))?;
            offer.resources = left + &conversion.to;
            self.apply_conversion(&offer.agent, &conversion);
            Ok(conversion.to)
        });
        match (applied, name) {
            (Ok(converted), Some(name)) => self.finish_operation(offer, name, converted),
            (Ok(_), None) => {}
            (Err(cause), name) => self.drop_operation(&framework, name, cause),
        }
    }

    pub(super) fn apply_conversion(&mut self, id: &AgentId, conversion: &Conversion) {
        let Some(agent) = self.agents.get_mut(id) else { return };
        agent.total -= conversion.from.unallocated();
        agent.total += conversion.to.unallocated();
        let total = agent.total.to_vec();
        self.tell_agent(id, ToAgent::Resources(total));
    }

    /// Only an operation with an ID hears that it failed.
    fn drop_operation(&mut self, framework: &FrameworkId, operation_id: Option<OperationId>, cause: String) {
        tracing::info!(%framework, "dropping an operation: {cause}");
        if operation_id.is_some() {
            let state = OperationState::OperationError.into();
            let status = OperationStatus { operation_id, state, message: Some(cause), ..Default::default() };
            self.report_operation(framework, status);
        }
    }

    fn finish_operation(&mut self, offer: &Offered, name: OperationId, converted: Resources) {
        let status = OperationStatus {
            operation_id: Some(name.clone()),
            state: OperationState::OperationFinished.into(),
            converted_resources: converted.into(),
            uuid: Some(v1::Uuid { value: self.uuid().into() }),
            agent_id: Some(offer.agent.clone()),
            ..Default::default()
        };
        if let Some(framework) = self.frameworks.get_mut(&offer.framework) {
            framework.feedback.insert(name, Feedback { status, retry_at: self.now });
        }
    }

    fn report_operation(&mut self, framework: &FrameworkId, status: OperationStatus) {
        let event =
            Event { update_operation_status: Some(event::UpdateOperationStatus { status }), ..Default::default() };
        self.tell_scheduler(framework, event::Type::UpdateOperationStatus, event);
    }

    pub(super) fn retry_feedback(&mut self, id: &FrameworkId) {
        let all = self.frameworks.get_mut(id).into_iter().flat_map(|framework| framework.feedback.values_mut());
        let due = all.filter(|feedback| feedback.retry_at <= self.now).map(|feedback| {
            feedback.retry_at = self.now + FEEDBACK_RETRY;
            feedback.status.clone()
        });
        for status in due.collect::<Vec<_>>() {
            self.report_operation(id, status);
        }
    }

    pub(super) fn acknowledge_operation(&mut self, id: &FrameworkId, acknowledge: &call::AcknowledgeOperationStatus) {
        if let Some(framework) = self.frameworks.get_mut(id) {
            let other = |status: &OperationStatus| status.uuid.as_ref().is_none_or(|it| it.value != acknowledge.uuid);
            framework.feedback.retain(|name, feedback| *name != acknowledge.operation_id || other(&feedback.status));
        }
    }

    pub(super) fn reconcile_operations(&mut self, id: &FrameworkId, asked: Vec<call::reconcile_operations::Operation>) {
        let Some(known) = self.frameworks.get(id).map(|framework| &framework.feedback) else { return };
        let latest = |feedback: &Feedback| OperationStatus { uuid: None, ..feedback.status.clone() };
        let answer = |asked: call::reconcile_operations::Operation| {
            known.get(&asked.operation_id).map(latest).unwrap_or_else(|| {
                let state = match &asked.agent_id {
                    Some(agent) if self.is_awaited(agent) => OperationState::OperationRecovering,
                    Some(it) if self.registry.unreachable.contains_key(&it.value) => {
                        OperationState::OperationUnreachable
                    }
                    Some(it) if self.registry.gone.contains(&it.value) => OperationState::OperationGoneByOperator,
                    _ => OperationState::OperationUnknown,
                };
                let (operation_id, agent_id) = (Some(asked.operation_id), asked.agent_id);
                OperationStatus { operation_id, agent_id, state: state.into(), ..Default::default() }
            })
        };
        let statuses: Vec<_> = if asked.is_empty() {
            known.values().map(latest).collect()
        } else {
            asked.into_iter().map(answer).collect()
        };
        statuses.into_iter().for_each(|status| self.report_operation(id, status));
    }
}

/// A launch's tasks, and their executor if they are a group.
fn launches(operation: Operation) -> (Vec<TaskInfo>, Option<ExecutorInfo>) {
    match (operation.r#type(), operation.launch_group) {
        (Type::LaunchGroup, Some(group)) => (group.task_group.tasks, Some(group.executor)),
        (Type::Launch, _) => (operation.launch.unwrap_or_default().task_infos, None),
        _ => (Vec::new(), None),
    }
}
