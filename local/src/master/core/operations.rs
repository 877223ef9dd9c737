//! Offer operations on reservations and volumes, and the status updates for those that have an ID.

use std::time::Duration;

use mesolet_proto::resources::Resources;
use mesolet_proto::v1::offer::Operation;
use mesolet_proto::v1::scheduler::{Event, call, event};
use mesolet_proto::v1::{self, AgentId, FrameworkId, OperationId, OperationState, OperationStatus};

use super::MasterCore;
use super::allocate::OutstandingOffer;
use super::frameworks::PendingOperation;
use crate::link::ToAgent;
use crate::master::validate::operation::{Conversion, OperationError, convert};

const STATUS_RETRY: Duration = Duration::from_secs(10);

impl MasterCore {
    pub(super) fn apply_operation(&mut self, offer: &mut OutstandingOffer, operation: Operation) {
        let (framework, operation_id) = (offer.framework.clone(), operation.id.clone());
        let total = self.agents.get(&offer.agent).map(|agent| agent.total.clone()).unwrap_or_default();
        let applied = convert(operation, Some(&offer.role), &total).and_then(|conversion| {
            let left = offer.resources.checked_sub(&conversion.from);
            let left = left.ok_or_else(|| OperationError::Insufficient {
                available: offer.resources.clone(),
                needed: conversion.from.clone(),
            })?;
            offer.resources = left + &conversion.to;
            self.apply_conversion(&offer.agent, &conversion);
            Ok(conversion.to)
        });
        match (applied, operation_id) {
            (Ok(converted), Some(operation_id)) => self.finish_operation(offer, operation_id, converted),
            (Ok(_), None) => {}
            (Err(cause), operation_id) => self.drop_operation(&framework, operation_id, cause.to_string()),
        }
    }

    pub(super) fn apply_conversion(&mut self, id: &AgentId, conversion: &Conversion) {
        let Some(agent) = self.agents.get_mut(id) else { return };
        agent.total -= conversion.from.unallocated();
        agent.total += conversion.to.unallocated();
        let total = agent.total.to_vec();
        self.send_to_agent(id, ToAgent::Resources(total));
    }

    /// The framework gets a status only if the operation has an ID.
    pub(super) fn drop_operation(&mut self, framework: &FrameworkId, operation_id: Option<OperationId>, cause: String) {
        tracing::info!(%framework, "dropping an operation: {cause}");
        if operation_id.is_some() {
            let state = OperationState::OperationError.into();
            let status = OperationStatus { operation_id, state, message: Some(cause), ..Default::default() };
            self.send_operation_status(framework, status);
        }
    }

    fn finish_operation(&mut self, offer: &OutstandingOffer, operation_id: OperationId, converted: Resources) {
        let status = OperationStatus {
            operation_id: Some(operation_id.clone()),
            state: OperationState::OperationFinished.into(),
            converted_resources: converted.into(),
            uuid: Some(v1::Uuid { value: self.uuid().into() }),
            agent_id: Some(offer.agent.clone()),
            ..Default::default()
        };
        if let Some(framework) = self.frameworks.get_mut(&offer.framework) {
            framework.pending_operations.insert(operation_id, PendingOperation { status, retry_at: self.now });
        }
    }

    fn send_operation_status(&mut self, framework: &FrameworkId, status: OperationStatus) {
        let event =
            Event { update_operation_status: Some(event::UpdateOperationStatus { status }), ..Default::default() };
        self.send_to_scheduler(framework, event::Type::UpdateOperationStatus, event);
    }

    pub(super) fn resend_operation_statuses(&mut self, id: &FrameworkId) {
        let all =
            self.frameworks.get_mut(id).into_iter().flat_map(|framework| framework.pending_operations.values_mut());
        let due = all.filter(|pending| pending.retry_at <= self.now).map(|pending| {
            pending.retry_at = self.now + STATUS_RETRY;
            pending.status.clone()
        });
        for status in due.collect::<Vec<_>>() {
            self.send_operation_status(id, status);
        }
    }

    pub(super) fn acknowledge_operation(&mut self, id: &FrameworkId, acknowledge: &call::AcknowledgeOperationStatus) {
        if let Some(framework) = self.frameworks.get_mut(id) {
            let other = |status: &OperationStatus| status.uuid.as_ref().is_none_or(|it| it.value != acknowledge.uuid);
            framework
                .pending_operations
                .retain(|operation_id, pending| *operation_id != acknowledge.operation_id || other(&pending.status));
        }
    }

    pub(super) fn reconcile_operations(
        &mut self,
        id: &FrameworkId,
        requested: Vec<call::reconcile_operations::Operation>,
    ) {
        let Some(known) = self.frameworks.get(id).map(|framework| &framework.pending_operations) else { return };
        let latest = |pending: &PendingOperation| OperationStatus { uuid: None, ..pending.status.clone() };
        let answer = |requested: call::reconcile_operations::Operation| {
            known.get(&requested.operation_id).map(latest).unwrap_or_else(|| {
                let state = match &requested.agent_id {
                    Some(agent) if self.is_recovered(agent) => OperationState::OperationRecovering,
                    Some(it) if self.registry.unreachable.contains_key(&it.value) => {
                        OperationState::OperationUnreachable
                    }
                    Some(it) if self.registry.gone.contains(&it.value) => OperationState::OperationGoneByOperator,
                    _ => OperationState::OperationUnknown,
                };
                let (operation_id, agent_id) = (Some(requested.operation_id), requested.agent_id);
                OperationStatus { operation_id, agent_id, state: state.into(), ..Default::default() }
            })
        };
        let statuses: Vec<_> = if requested.is_empty() {
            known.values().map(latest).collect()
        } else {
            requested.into_iter().map(answer).collect()
        };
        statuses.into_iter().for_each(|status| self.send_operation_status(id, status));
    }
}
