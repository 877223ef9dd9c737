//! The operator API's calls.

use http::StatusCode;
use mesolet_proto::v1::AgentId;
use mesolet_proto::v1::master::{Call, Event, Response, call, event};
use mesolet_proto::v1::offer::{Operation, operation};

use super::agents::AgentRemoval;
use super::{Action, HEARTBEAT_INTERVAL, MasterCore};
use crate::driver::ConnectionId;
use crate::master::validate::operation::convert;
use crate::wire::{HttpError, required};

pub(in crate::master) enum OperatorResponse {
    Status(StatusCode),
    Body(Box<Response>),
}

impl MasterCore {
    pub(in crate::master) fn handle_operator_subscribe(&mut self, connection: ConnectionId) {
        let heartbeat_interval_seconds = Some(HEARTBEAT_INTERVAL.as_secs_f64());
        let subscribed = Some(event::Subscribed { get_state: Some(self.state()), heartbeat_interval_seconds });
        let event = Event { r#type: Some(event::Type::Subscribed.into()), subscribed, ..Default::default() };
        self.actions.push(Action::ToOperator(connection, Box::new(event)));
        self.operators.insert(connection, self.now);
    }

    /// Handles any call but `SUBSCRIBE`.
    pub(in crate::master) fn handle_operator_call(&mut self, call: Call) -> Result<OperatorResponse, HttpError> {
        use call::Type;
        match call.r#type() {
            Type::ReserveResources | Type::UnreserveResources | Type::CreateVolumes | Type::DestroyVolumes => {
                let (agent, operation) = as_operation(call)?;
                self.apply_operator_operation(&agent, operation)?;
                return Ok(OperatorResponse::Status(StatusCode::ACCEPTED));
            }
            Type::Teardown => {
                let id = required(call.teardown, "teardown")?.framework_id;
                if !self.frameworks.contains_key(&id) {
                    return Err(HttpError::bad_request("No framework found with specified ID"));
                }
                self.remove_framework(&id);
            }
            Type::MarkAgentGone => {
                let id = required(call.mark_agent_gone, "mark_agent_gone")?.agent_id;
                if self.is_in_registry(&id) {
                    self.remove_agent(&id, AgentRemoval::Gone, "Agent has been marked gone");
                } else if !self.registry.gone.contains(&id.value) {
                    return Err(HttpError(StatusCode::NOT_FOUND, format!("Agent '{id}' not found")));
                }
            }
            Type::DeactivateAgent => self.deactivate(&required(call.deactivate_agent, "deactivate_agent")?.agent_id)?,
            Type::ReactivateAgent => self.reactivate(&required(call.reactivate_agent, "reactivate_agent")?.agent_id)?,
            Type::DrainAgent => self.drain(required(call.drain_agent, "drain_agent")?)?,
            Type::UpdateMaintenanceSchedule => {
                self.update_schedule(
                    required(call.update_maintenance_schedule, "update_maintenance_schedule")?.schedule,
                )?;
            }
            Type::StartMaintenance => {
                self.start_maintenance(required(call.start_maintenance, "start_maintenance")?.machines)?
            }
            Type::StopMaintenance => {
                self.stop_maintenance(&required(call.stop_maintenance, "stop_maintenance")?.machines)?
            }
            other => return self.view(other).map(|response| OperatorResponse::Body(Box::new(response))),
        }
        Ok(OperatorResponse::Status(StatusCode::OK))
    }

    /// First rescinds the offers that hold any of the resources.
    fn apply_operator_operation(&mut self, id: &AgentId, operation: Operation) -> Result<(), HttpError> {
        let total = &self.agents.get(id).ok_or(HttpError::bad_request("No agent found with specified ID"))?.total;
        let conversion = convert(operation, None, total).map_err(|error| HttpError::bad_request(error.to_string()))?;
        let used = self.used_resources().into_iter().filter(|((agent, _), _)| *agent == id);
        let unused = used.fold(total.clone(), |unused, (_, used)| unused - used.unallocated());
        let needed = &conversion.from;
        let rescinded =
            self.remove_offers(|it| it.agent == *id && needed.clone() - it.resources.unallocated() != *needed, true);
        rescinded.into_iter().for_each(|offered| self.add_filter(offered, None));
        if !unused.contains(needed) {
            return Err(HttpError(StatusCode::CONFLICT, format!("{unused} does not contain {needed}")));
        }
        self.apply_conversion(id, &conversion);
        Ok(())
    }
}

fn as_operation(call: Call) -> Result<(AgentId, Operation), HttpError> {
    let mut converted = Operation::default();
    let (agent, kind) = match call.r#type() {
        call::Type::ReserveResources => {
            let call::ReserveResources { agent_id, resources, source } =
                required(call.reserve_resources, "reserve_resources")?;
            converted.reserve = Some(operation::Reserve { resources, source });
            (agent_id, operation::Type::Reserve)
        }
        call::Type::UnreserveResources => {
            let call::UnreserveResources { agent_id, resources } =
                required(call.unreserve_resources, "unreserve_resources")?;
            converted.unreserve = Some(operation::Unreserve { resources });
            (agent_id, operation::Type::Unreserve)
        }
        call::Type::CreateVolumes => {
            let call::CreateVolumes { agent_id, volumes } = required(call.create_volumes, "create_volumes")?;
            converted.create = Some(operation::Create { volumes });
            (agent_id, operation::Type::Create)
        }
        _ => {
            let call::DestroyVolumes { agent_id, volumes } = required(call.destroy_volumes, "destroy_volumes")?;
            converted.destroy = Some(operation::Destroy { volumes });
            (agent_id, operation::Type::Destroy)
        }
    };
    converted.set_type(kind);
    Ok((agent, converted))
}
