//! The operator API's calls.

use http::StatusCode;
use mesolet_proto::resources::Resources;
use mesolet_proto::v1::agent_info::{Capability, capability};
use mesolet_proto::v1::master::call::Type;
use mesolet_proto::v1::master::response::get_executors::Executor;
use mesolet_proto::v1::master::response::{
    GetAgents, GetExecutors, GetFlags, GetFrameworks, GetHealth, GetMaintenanceSchedule, GetMaster, GetState, GetTasks,
    GetVersion, get_agents, get_frameworks,
};
use mesolet_proto::v1::master::{Call, Event, Response, event, response};
use mesolet_proto::v1::offer::{Operation, operation};
use mesolet_proto::v1::{AgentId, Flag, Resource, VersionInfo};

use super::agents::AgentRemoval;
use super::allocate::UsedResources;
use super::frameworks::Framework;
use super::{Action, HEARTBEAT_INTERVAL, MasterCore, time_info};
use crate::driver::ConnectionId;
use crate::master::validate::convert;
use crate::server::MESOS_VERSION;
use crate::tasks::framework_id_of;
use crate::wire::{CallError, Result, invalid, not_implemented, require, required};

const AGENT_CAPABILITIES: [capability::Type; 8] = [
    capability::Type::MultiRole,
    capability::Type::HierarchicalRole,
    capability::Type::ReservationRefinement,
    capability::Type::ResourceProvider,
    capability::Type::ResizeVolume,
    capability::Type::AgentOperationFeedback,
    capability::Type::AgentDraining,
    capability::Type::TaskResourceLimits,
];

/// As in Mesos's operator API, reservations have both the legacy and the refined format.
fn in_both_formats<'a>(parts: impl IntoIterator<Item = &'a Resources>) -> Vec<Resource> {
    let mut resources = parts.into_iter().sum::<Resources>().to_vec();
    resources.iter_mut().for_each(Resource::add_legacy_fields);
    resources
}

pub(crate) enum OperatorResponse {
    Status(StatusCode),
    Body(Box<Response>),
}

impl MasterCore {
    pub(crate) fn handle_operator_subscribe(&mut self, connection: ConnectionId) {
        let heartbeat_interval_seconds = Some(HEARTBEAT_INTERVAL.as_secs_f64());
        let subscribed = Some(event::Subscribed { get_state: Some(self.state()), heartbeat_interval_seconds });
        let event = Event { r#type: Some(event::Type::Subscribed.into()), subscribed, ..Default::default() };
        self.actions.push(Action::ToOperator(connection, Box::new(event)));
        self.operators.insert(connection, self.now);
    }

    /// Handles any call but `SUBSCRIBE`.
    pub(crate) fn handle_operator_call(&mut self, call: Call) -> Result<OperatorResponse> {
        let of_type = |kind: operation::Type| Operation { r#type: Some(kind.into()), ..Default::default() };
        match call.r#type() {
            Type::ReserveResources => {
                let call = required(call.reserve_resources, "reserve_resources")?;
                let reserve = Some(operation::Reserve { resources: call.resources, source: call.source });
                return self.operate(&call.agent_id, Operation { reserve, ..of_type(operation::Type::Reserve) });
            }
            Type::UnreserveResources => {
                let call = required(call.unreserve_resources, "unreserve_resources")?;
                let unreserve = Some(operation::Unreserve { resources: call.resources });
                return self.operate(&call.agent_id, Operation { unreserve, ..of_type(operation::Type::Unreserve) });
            }
            Type::CreateVolumes => {
                let call = required(call.create_volumes, "create_volumes")?;
                let create = Some(operation::Create { volumes: call.volumes });
                return self.operate(&call.agent_id, Operation { create, ..of_type(operation::Type::Create) });
            }
            Type::DestroyVolumes => {
                let call = required(call.destroy_volumes, "destroy_volumes")?;
                let destroy = Some(operation::Destroy { volumes: call.volumes });
                return self.operate(&call.agent_id, Operation { destroy, ..of_type(operation::Type::Destroy) });
            }
            Type::Teardown => {
                let id = required(call.teardown, "teardown")?.framework_id;
                require(self.frameworks.contains_key(&id), "No framework found with specified ID")?;
                self.remove_framework(&id);
            }
            Type::MarkAgentGone => {
                let id = required(call.mark_agent_gone, "mark_agent_gone")?.agent_id;
                if self.is_in_registry(&id) {
                    self.remove_agent(&id, AgentRemoval::Gone, "Agent has been marked gone");
                } else if !self.registry.gone.contains(&id.value) {
                    return Err(CallError(StatusCode::NOT_FOUND, format!("Agent '{id}' not found")));
                }
            }
            Type::DeactivateAgent => self.deactivate(&required(call.deactivate_agent, "deactivate_agent")?.agent_id)?,
            Type::ReactivateAgent => self.reactivate(&required(call.reactivate_agent, "reactivate_agent")?.agent_id)?,
            Type::DrainAgent => self.drain(required(call.drain_agent, "drain_agent")?)?,
            Type::UpdateMaintenanceSchedule => {
                let update = required(call.update_maintenance_schedule, "update_maintenance_schedule")?;
                self.update_schedule(update.schedule)?;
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

    /// Applies an operator's operation, after rescinding the offers that hold any of its resources.
    fn operate(&mut self, id: &AgentId, operation: Operation) -> Result<OperatorResponse> {
        let total = &self.agents.get(id).ok_or(invalid("No agent found with specified ID"))?.total;
        let conversion = convert(operation, None, total)?;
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

    fn view(&self, kind: Type) -> Result<Response> {
        let r#type = response::Type::from_str_name(kind.as_str_name()).map(Into::into);
        let mut response = Response { r#type, ..Default::default() };
        match kind {
            Type::GetHealth => response.get_health = Some(GetHealth { healthy: true }),
            Type::GetVersion => {
                let version_info = VersionInfo { version: MESOS_VERSION.to_owned(), ..Default::default() };
                response.get_version = Some(GetVersion { version_info });
            }
            Type::GetFlags => {
                // Only the flags about authentication, which are fixed in the local Mesos.
                let flags = [("authenticate_http_frameworks", false), ("root_submissions", true)];
                let flags = flags.map(|(name, on)| Flag { name: name.to_owned(), value: Some(on.to_string()) });
                response.get_flags = Some(GetFlags { flags: flags.into() });
            }
            Type::GetMaster => {
                let (master_info, start_time) = (Some(self.info.clone()), Some(self.started.as_secs_f64()));
                response.get_master = Some(GetMaster { master_info, start_time, elected_time: start_time });
            }
            Type::GetMaintenanceSchedule => {
                let schedule = self.registry.schedule.clone();
                response.get_maintenance_schedule = Some(GetMaintenanceSchedule { schedule });
            }
            Type::GetState => response.get_state = Some(self.state()),
            Type::GetAgents => response.get_agents = Some(self.agents()),
            Type::GetFrameworks => response.get_frameworks = Some(self.frameworks()),
            Type::GetExecutors => response.get_executors = Some(self.executors()),
            Type::GetTasks => response.get_tasks = Some(self.tasks()),
            other => return Err(not_implemented(other.as_str_name())),
        }
        Ok(response)
    }

    fn state(&self) -> GetState {
        GetState {
            get_tasks: Some(self.tasks()),
            get_executors: Some(self.executors()),
            get_frameworks: Some(self.frameworks()),
            get_agents: Some(self.agents()),
        }
    }

    fn agents(&self) -> GetAgents {
        let used = self.used_resources();
        let agents = self.agents.keys().filter_map(|id| self.agent_view(id, &used)).collect();
        GetAgents { agents, recovered_agents: self.recovered_agents().cloned().collect() }
    }

    pub(super) fn agent_view(&self, id: &AgentId, used: &UsedResources) -> Option<get_agents::Agent> {
        let agent = self.agents.get(id)?;
        let allocated = used.iter().filter(|(key, _)| key.0 == id).map(|(_, resources)| resources);
        let offered = self.offers.values().filter(|offer| offer.agent == *id).map(|offer| &offer.resources);
        Some(get_agents::Agent {
            agent_info: agent.info.clone(),
            active: self.is_active(id),
            version: MESOS_VERSION.to_owned(),
            pid: Some(format!("slave(1)@{}", agent.address)),
            registered_time: Some(time_info(agent.registered)),
            reregistered_time: agent.reregistered.map(time_info),
            total_resources: in_both_formats([&agent.total]),
            allocated_resources: in_both_formats(allocated),
            offered_resources: in_both_formats(offered),
            capabilities: AGENT_CAPABILITIES.map(|kind| Capability { r#type: Some(kind.into()) }).into(),
            deactivated: Some(self.registry.deactivated.contains(&id.value)),
            drain_info: self.registry.draining.get(&id.value).copied(),
            estimated_drain_start_time: None,
        })
    }

    fn frameworks(&self) -> GetFrameworks {
        let view = |framework| self.framework_view(framework);
        GetFrameworks {
            frameworks: self.frameworks.values().map(view).collect(),
            completed_frameworks: self.completed_frameworks.iter().map(view).collect(),
        }
    }

    pub(super) fn framework_view(&self, framework: &Framework) -> get_frameworks::Framework {
        let id = framework_id_of(&framework.info);
        let offers = || self.offers.iter().filter(|(_, offered)| offered.framework == id);
        let tasks = framework.tasks.values().filter(|task| !task.state().is_terminal()).map(|task| &task.resources);
        let executors = self.agents.values().flat_map(|agent| &agent.executors).filter(|(key, _)| key.0 == id);
        let used: Resources = tasks.chain(executors.map(|(_, executor)| &executor.resources)).flatten().collect();
        get_frameworks::Framework {
            framework_info: framework.info.clone(),
            active: framework.stream.is_some(),
            connected: framework.stream.is_some(),
            recovered: framework.registered.is_none(),
            registered_time: Some(time_info(framework.registered.unwrap_or_default())),
            reregistered_time: Some(time_info(framework.reregistered)),
            unregistered_time: Some(time_info(framework.unregistered)),
            offers: offers().filter_map(|(id, offered)| self.offer_view(id, offered)).collect(),
            inverse_offers: self.inverse_offers.values().filter(|offer| offer.framework_id == id).cloned().collect(),
            allocated_resources: in_both_formats([&used]),
            offered_resources: in_both_formats(offers().map(|(_, offered)| &offered.resources)),
            offer_constraints: Some(framework.constraints.clone()),
        }
    }

    fn executors(&self) -> GetExecutors {
        let all = self.agents.iter().flat_map(|(id, agent)| agent.executors.values().map(move |info| (id, info)));
        let entries = all.map(|(id, info)| Executor { executor_info: info.clone(), agent_id: id.clone() });
        GetExecutors { executors: entries.collect() }
    }

    fn tasks(&self) -> GetTasks {
        let all = || self.frameworks.values().chain(&self.completed_frameworks);
        GetTasks {
            tasks: all().flat_map(|framework| framework.tasks.values()).cloned().collect(),
            completed_tasks: all().flat_map(|framework| &framework.completed).cloned().collect(),
            unreachable_tasks: all().flat_map(|framework| framework.unreachable.values()).cloned().collect(),
        }
    }
}
