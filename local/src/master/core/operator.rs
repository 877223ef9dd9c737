//! The operator API's calls that change something.

use http::StatusCode;
use mesolet_proto::resources::Resources;
use mesolet_proto::v1::AgentId;
use mesolet_proto::v1::master::call::Type;
use mesolet_proto::v1::master::{Call, Response};
use mesolet_proto::v1::offer::{Operation, operation};

use super::MasterCore;
use super::agents::AgentRemoval;
use super::authorize::authorize_operation;
use crate::auth::{Approver, Permission};
use crate::master::validate::convert;
use crate::wire::{CallError, Result, invalid, permission_denied, required};

pub(crate) enum OperatorResponse {
    Status(StatusCode),
    Body(Box<Response>),
}

impl MasterCore {
    /// Handles any call but `SUBSCRIBE`.
    pub(crate) fn handle_operator_call(&mut self, call: Call, principal: Option<String>) -> Result<OperatorResponse> {
        let approver = &Approver::new(&self.policy.acls, principal);
        let of_type = |kind: operation::Type| Operation { r#type: Some(kind.into()), ..Default::default() };
        match call.r#type() {
            Type::ReserveResources => {
                let call = required(call.reserve_resources, "reserve_resources")?;
                let reserve = Some(operation::Reserve { resources: call.resources, source: call.source });
                return self.operate(
                    approver,
                    &call.agent_id,
                    Operation { reserve, ..of_type(operation::Type::Reserve) },
                );
            }
            Type::UnreserveResources => {
                let call = required(call.unreserve_resources, "unreserve_resources")?;
                let unreserve = Some(operation::Unreserve { resources: call.resources });
                return self.operate(
                    approver,
                    &call.agent_id,
                    Operation { unreserve, ..of_type(operation::Type::Unreserve) },
                );
            }
            Type::CreateVolumes => {
                let call = required(call.create_volumes, "create_volumes")?;
                let create = Some(operation::Create { volumes: call.volumes });
                return self.operate(
                    approver,
                    &call.agent_id,
                    Operation { create, ..of_type(operation::Type::Create) },
                );
            }
            Type::DestroyVolumes => {
                let call = required(call.destroy_volumes, "destroy_volumes")?;
                let destroy = Some(operation::Destroy { volumes: call.volumes });
                return self.operate(
                    approver,
                    &call.agent_id,
                    Operation { destroy, ..of_type(operation::Type::Destroy) },
                );
            }
            Type::Teardown => {
                let id = required(call.teardown, "teardown")?.framework_id;
                let framework = self.frameworks.get(&id).ok_or(invalid("No framework found with specified ID"))?;
                approver.require(Permission::TeardownFrameworks, framework.info.principal.as_deref())?;
                self.remove_framework(&id);
            }
            Type::MarkAgentGone => {
                let id = required(call.mark_agent_gone, "mark_agent_gone")?.agent_id;
                approver.require(Permission::MarkAgentsGone, None)?;
                if self.is_in_registry(&id) {
                    self.remove_agent(&id, AgentRemoval::Gone, "Agent has been marked gone");
                } else if !self.registry.gone.contains(&id.value) {
                    return Err(CallError(StatusCode::NOT_FOUND, format!("Agent '{id}' not found")));
                }
            }
            Type::DeactivateAgent => {
                let id = required(call.deactivate_agent, "deactivate_agent")?.agent_id;
                approver.require(Permission::DeactivateAgents, None)?;
                self.deactivate(&id)?;
            }
            Type::ReactivateAgent => {
                let id = required(call.reactivate_agent, "reactivate_agent")?.agent_id;
                approver.require(Permission::ReactivateAgents, None)?;
                self.reactivate(&id)?;
            }
            Type::DrainAgent => self.drain(approver, required(call.drain_agent, "drain_agent")?)?,
            Type::UpdateMaintenanceSchedule => {
                let update = required(call.update_maintenance_schedule, "update_maintenance_schedule")?;
                self.update_schedule(approver, update.schedule)?;
            }
            Type::StartMaintenance => {
                self.start_maintenance(approver, required(call.start_maintenance, "start_maintenance")?.machines)?
            }
            Type::StopMaintenance => {
                self.stop_maintenance(approver, &required(call.stop_maintenance, "stop_maintenance")?.machines)?
            }
            other => return self.view(other, approver).map(|response| OperatorResponse::Body(Box::new(response))),
        }
        Ok(OperatorResponse::Status(StatusCode::OK))
    }

    /// Applies an operator's operation, after rescinding the offers that hold any of its resources.
    fn operate(&mut self, approver: &Approver, id: &AgentId, operation: Operation) -> Result<OperatorResponse> {
        let total = &self.agents.get(id).ok_or(invalid("No agent found with specified ID"))?.total;
        let (kind, principal) = (operation.r#type(), approver.principal.as_deref());
        let conversion = convert(operation, None, principal, total)?;
        authorize_operation(approver, kind, &conversion).map_err(|_| permission_denied())?;
        let used = self.used_resources().into_iter().filter(|((agent, _), _)| *agent == id);
        let unused = used.fold(total.clone(), |unused, (_, used)| unused - used.unallocated());
        let needed = &conversion.from;
        let is_needed = |resources: &Resources| needed.clone() - resources.unallocated() != *needed;
        let rescinded = self.rescind_offers(|offered| offered.agent == *id && is_needed(&offered.resources));
        rescinded.into_iter().for_each(|offered| self.add_filter(offered, None));
        if !unused.contains(needed) {
            return Err(CallError(StatusCode::CONFLICT, format!("{unused} does not contain {needed}")));
        }
        self.apply_conversion(id, &conversion);
        Ok(OperatorResponse::Status(StatusCode::ACCEPTED))
    }
}
