//! Builds the calls of the scheduler API. The driver adds the framework's ID.

use std::time::Duration;

use mesolet_proto::v1::offer::{Operation, operation};
use mesolet_proto::v1::scheduler::{Call, call};
use mesolet_proto::v1::{AgentId, ExecutorId, Filters, KillPolicy, OfferId, TaskId, TaskInfo};

fn filters(refuse: Duration) -> Option<Filters> {
    Some(Filters { refuse_seconds: Some(refuse.as_secs_f64()) })
}

pub(super) fn accept(offer_ids: Vec<OfferId>, task_infos: Vec<TaskInfo>, refuse: Duration) -> Call {
    let launch = Some(operation::Launch { task_infos });
    let operations = vec![Operation { r#type: Some(operation::Type::Launch.into()), launch, ..Operation::default() }];
    call::Accept { offer_ids, operations, filters: filters(refuse) }.into()
}

pub(super) fn decline(offer_ids: Vec<OfferId>, refuse: Duration) -> Call {
    call::Decline { offer_ids, filters: filters(refuse) }.into()
}

pub(super) fn revive() -> Call {
    call::Revive::default().into()
}

pub(super) fn suppress() -> Call {
    call::Suppress::default().into()
}

pub(super) fn kill(task_id: TaskId, agent: AgentId, grace: Option<Duration>) -> Call {
    let kill_policy = grace.map(|grace| KillPolicy { grace_period: Some(grace.into()) });
    call::Kill { task_id, agent_id: Some(agent), kill_policy }.into()
}

pub(super) fn shutdown(executor_id: ExecutorId, agent_id: AgentId) -> Call {
    call::Shutdown { executor_id, agent_id }.into()
}

pub(super) fn acknowledge(agent_id: AgentId, task_id: TaskId, uuid: Vec<u8>) -> Call {
    call::Acknowledge { agent_id, task_id, uuid }.into()
}

/// With no tasks, this is an implicit reconciliation.
pub(super) fn reconcile(tasks: Vec<call::reconcile::Task>) -> Call {
    call::Reconcile { tasks }.into()
}

pub(super) fn message(agent_id: AgentId, executor_id: ExecutorId, data: Vec<u8>) -> Call {
    call::Message { agent_id, executor_id, data }.into()
}
