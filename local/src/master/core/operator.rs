//! The operator API's calls.

use http::StatusCode;
use mesolet_proto::v1::AgentId;
use mesolet_proto::v1::master::{Call, Event, Response, call, event};
use mesolet_proto::v1::offer::{Operation, operation};

use super::agents::Loss;
use super::{Action, HEARTBEAT_INTERVAL, Master};
use crate::driver::Connection;
use crate::master::validate::operation::convert;
use crate::wire::{Refusal, present};

pub(in crate::master) enum Answer {
    Status(StatusCode),
    Body(Box<Response>),
}

impl Master {
    pub(in crate::master) fn subscribe_operator(&mut self, connection: Connection) {
        let heartbeat_interval_seconds = Some(HEARTBEAT_INTERVAL.as_secs_f64());
        let subscribed = Some(event::Subscribed { get_state: Some(self.state()), heartbeat_interval_seconds });
        let event = Event { r#type: Some(event::Type::Subscribed.into()), subscribed, ..Default::default() };
        self.actions.push(Action::ToOperator(connection, Box::new(event)));
        self.operators.insert(connection, self.now);
    }

    /// Any call but `SUBSCRIBE`.
    pub(in crate::master) fn operator_call(&mut self, call: Call) -> Result<Answer, Refusal> {
        use call::Type;
        match call.r#type() {
            Type::ReserveResources | Type::UnreserveResources | Type::CreateVolumes | Type::DestroyVolumes => {
                let (agent, operation) = as_operation(call)?;
                self.operate_directly(&agent, operation)?;
                return Ok(Answer::Status(StatusCode::ACCEPTED));
            }
            Type::Teardown => {
                let id = present(call.teardown, "teardown")?.framework_id;
                if !self.frameworks.contains_key(&id) {
                    return Err(Refusal::bad_request("No framework found with specified ID"));
                }
                self.remove_framework(&id);
            }
            Type::MarkAgentGone => {
                let id = present(call.mark_agent_gone, "mark_agent_gone")?.agent_id;
                if self.is_known(&id) {
                    self.lose(&id, Loss::Gone, "Agent has been marked gone");
                } else if !self.registry.gone.contains(&id.value) {
                    return Err(Refusal(StatusCode::NOT_FOUND, format!("Agent '{id}' not found")));
                }
            }
            Type::DeactivateAgent => self.deactivate(&present(call.deactivate_agent, "deactivate_agent")?.agent_id)?,
            Type::ReactivateAgent => self.reactivate(&present(call.reactivate_agent, "reactivate_agent")?.agent_id)?,
            Type::DrainAgent => self.drain(present(call.drain_agent, "drain_agent")?)?,
            Type::UpdateMaintenanceSchedule => {
                self.update_schedule(
                    present(call.update_maintenance_schedule, "update_maintenance_schedule")?.schedule,
                )?;
            }
            Type::StartMaintenance => {
                self.start_maintenance(present(call.start_maintenance, "start_maintenance")?.machines)?
            }
            Type::StopMaintenance => {
                self.stop_maintenance(&present(call.stop_maintenance, "stop_maintenance")?.machines)?
            }
            other => return self.view(other).map(|response| Answer::Body(Box::new(response))),
        }
        Ok(Answer::Status(StatusCode::OK))
    }

    /// Rescinds the offers that are in the way.
    fn operate_directly(&mut self, id: &AgentId, operation: Operation) -> Result<(), Refusal> {
        let total = &self.agents.get(id).ok_or(Refusal::bad_request("No agent found with specified ID"))?.total;
        let conversion = convert(operation, None, total).map_err(Refusal::bad_request)?;
        let used = self.used().into_iter().filter(|((agent, _), _)| *agent == id);
        let unused = used.fold(total.clone(), |unused, (_, used)| unused - used.unallocated());
        let needed = &conversion.from;
        let in_the_way =
            self.take_back_offers(|it| it.agent == *id && needed.clone() - it.resources.unallocated() != *needed, true);
        in_the_way.into_iter().for_each(|offered| self.refuse(offered, None));
        if !unused.contains(needed) {
            return Err(Refusal(StatusCode::CONFLICT, format!("{unused} does not contain {needed}")));
        }
        self.apply_conversion(id, &conversion);
        Ok(())
    }
}

fn as_operation(call: Call) -> Result<(AgentId, Operation), Refusal> {
    let mut it = Operation::default();
    let (agent, kind) = match call.r#type() {
        call::Type::ReserveResources => {
            let call::ReserveResources { agent_id, resources, source } =
                present(call.reserve_resources, "reserve_resources")?;
            it.reserve = Some(operation::Reserve { resources, source });
            (agent_id, operation::Type::Reserve)
        }
        call::Type::UnreserveResources => {
            let call::UnreserveResources { agent_id, resources } =
                present(call.unreserve_resources, "unreserve_resources")?;
            it.unreserve = Some(operation::Unreserve { resources });
            (agent_id, operation::Type::Unreserve)
        }
        call::Type::CreateVolumes => {
            let call::CreateVolumes { agent_id, volumes } = present(call.create_volumes, "create_volumes")?;
            it.create = Some(operation::Create { volumes });
            (agent_id, operation::Type::Create)
        }
        _ => {
            let call::DestroyVolumes { agent_id, volumes } = present(call.destroy_volumes, "destroy_volumes")?;
            it.destroy = Some(operation::Destroy { volumes });
            (agent_id, operation::Type::Destroy)
        }
    };
    it.set_type(kind);
    Ok((agent, it))
}
