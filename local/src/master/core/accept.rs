//! The `ACCEPT` call, and the launching of tasks.

use mesolet_proto::v1::offer::Operation;
use mesolet_proto::v1::offer::operation::Type;
use mesolet_proto::v1::scheduler::call;
use mesolet_proto::v1::task_status::{Reason, Source};
use mesolet_proto::v1::{ExecutorInfo, FrameworkId, OfferId, TaskInfo, TaskState, TaskStatus};

use super::MasterCore;
use super::allocate::OutstandingOffer;
use crate::link::{Launch, ToAgent};
use crate::master::validate::task::{LaunchContext, LaunchError, check_group, check_single, normalize_launch};
use crate::tasks::{StatusTemplate, staging_task, state_or_lost};

#[derive(Debug, thiserror::Error)]
enum OfferError {
    #[error("Offer {0} is no longer valid")]
    Unknown(OfferId),
    #[error("An offer belongs to another framework")]
    WrongFramework,
    #[error("Aggregated offers must have one role")]
    MixedRoles,
    #[error("Aggregated offers must have one agent")]
    MixedAgents,
    #[error("No offers specified")]
    Empty,
}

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
            let operation_error = normalize_launch(&mut tasks, group.as_mut(), &offer.role).err();
            let operation_error = operation_error.or(has_id.then_some(LaunchError::OperationId));
            let batches: Vec<Vec<TaskInfo>> =
                if group.is_some() { vec![tasks] } else { tasks.into_iter().map(|task| vec![task]).collect() };
            for mut tasks in batches.into_iter().filter(|tasks| !tasks.is_empty()) {
                let message = match &operation_error {
                    Some(error) => error.to_string(),
                    None => match self.launch(&mut offer, &mut tasks, group.as_ref()) {
                        Ok(()) => continue,
                        Err(error) => error.to_string(),
                    },
                };
                let reason = if group.is_some() { Reason::TaskGroupInvalid } else { Reason::TaskInvalid };
                self.reject_tasks(id, &tasks, &StatusTemplate::new(TaskState::TaskError, reason, message));
            }
        }
        self.add_filter(offer, accept.filters);
    }

    /// Removes every offer that is named, even if the call then fails.
    fn aggregate_offers(&mut self, framework: &FrameworkId, ids: &[OfferId]) -> Result<OutstandingOffer, OfferError> {
        let removed: Vec<_> = ids.iter().map(|id| self.offers.remove(id).ok_or(id)).collect();
        let mut combined: Option<OutstandingOffer> = None;
        for offered in removed {
            let offered = offered.map_err(|id| OfferError::Unknown(id.clone()))?;
            match &mut combined {
                _ if offered.framework != *framework => return Err(OfferError::WrongFramework),
                Some(all) if all.role != offered.role => return Err(OfferError::MixedRoles),
                Some(all) if all.agent != offered.agent => return Err(OfferError::MixedAgents),
                Some(all) => all.resources += offered.resources,
                None => combined = Some(offered),
            }
        }
        combined.ok_or(OfferError::Empty)
    }

    fn reject_operations(&mut self, id: &FrameworkId, operations: Vec<Operation>, cause: &OfferError) {
        let Some(state) = self.frameworks.get(id).map(|it| state_or_lost(&it.info, TaskState::TaskDropped)) else {
            return;
        };
        let template =
            StatusTemplate::new(state, Reason::InvalidOffers, format!("Task launched with invalid offers: {cause}"));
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
    fn launch(
        &mut self,
        offer: &mut OutstandingOffer,
        tasks: &mut Vec<TaskInfo>,
        group: Option<&ExecutorInfo>,
    ) -> Result<(), LaunchError> {
        let id = &offer.framework;
        let (Some(framework), Some(agent)) = (self.frameworks.get(id), self.agents.get_mut(&offer.agent)) else {
            return Err(LaunchError::AgentGone);
        };
        for task in tasks.iter_mut() {
            if framework.tasks.contains_key(&task.task_id) {
                return Err(LaunchError::DuplicateId(task.task_id.clone()));
            }
            if framework.unreachable.contains_key(&task.task_id) {
                return Err(LaunchError::UnreachableId(task.task_id.clone()));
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
        let launch = Launch { framework, tasks: std::mem::take(tasks), grouped, new_executor };
        self.send_to_agent(&offer.agent, ToAgent::Launch(Box::new(launch)));
        Ok(())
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
