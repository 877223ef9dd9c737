//! The responses to the operator API's `GET_*` calls.

use std::collections::BTreeMap;

use mesolet_proto::resources::Resources;
use mesolet_proto::v1::agent_info::{Capability, capability};
use mesolet_proto::v1::master::response::{
    GetAgents, GetExecutors, GetFlags, GetFrameworks, GetHealth, GetMaintenanceSchedule, GetMaster, GetState, GetTasks,
    GetVersion, Type, get_agents, get_executors, get_frameworks,
};
use mesolet_proto::v1::master::{Response, call};
use mesolet_proto::v1::{AgentId, Flag, FrameworkId, Resource, VersionInfo};

use super::frameworks::Framework;
use super::{MasterCore, time_info};
use crate::server::MESOS_VERSION;
use crate::tasks::framework_id_of;
use crate::wire::HttpError;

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

impl MasterCore {
    pub(super) fn view(&self, kind: call::Type) -> Result<Response, HttpError> {
        let mut response =
            Response { r#type: Type::from_str_name(kind.as_str_name()).map(Into::into), ..Default::default() };
        match kind {
            call::Type::GetHealth => response.get_health = Some(GetHealth { healthy: true }),
            call::Type::GetVersion => {
                let version_info = VersionInfo { version: MESOS_VERSION.to_owned(), ..Default::default() };
                response.get_version = Some(GetVersion { version_info });
            }
            call::Type::GetFlags => {
                // Only the flags about authentication, which are fixed in the local Mesos.
                let flags = [("authenticate_http_frameworks", false), ("root_submissions", true)];
                let flags = flags.map(|(name, on)| Flag { name: name.to_owned(), value: Some(on.to_string()) });
                response.get_flags = Some(GetFlags { flags: flags.into() });
            }
            call::Type::GetMaster => {
                let (master_info, start_time) = (Some(self.info.clone()), Some(self.started.as_secs_f64()));
                response.get_master = Some(GetMaster { master_info, start_time, elected_time: start_time });
            }
            call::Type::GetMaintenanceSchedule => {
                let schedule = self.registry.schedule.clone();
                response.get_maintenance_schedule = Some(GetMaintenanceSchedule { schedule });
            }
            call::Type::GetState => response.get_state = Some(self.state()),
            call::Type::GetAgents => response.get_agents = Some(self.agents()),
            call::Type::GetFrameworks => response.get_frameworks = Some(self.frameworks()),
            call::Type::GetExecutors => response.get_executors = Some(self.executors()),
            call::Type::GetTasks => response.get_tasks = Some(self.tasks()),
            other => return Err(HttpError::not_implemented(other.as_str_name())),
        }
        Ok(response)
    }

    pub(super) fn state(&self) -> GetState {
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

    pub(super) fn agent_view(
        &self,
        id: &AgentId,
        used: &BTreeMap<(&AgentId, &FrameworkId), Resources>,
    ) -> Option<get_agents::Agent> {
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
        let tasks =
            framework.tasks.values().filter(|task| !task.state().is_terminal()).flat_map(|task| &task.resources);
        let executors = self.agents.values().flat_map(|agent| &agent.executors).filter(|(key, _)| key.0 == id);
        let used: Resources = tasks.chain(executors.flat_map(|(_, executor)| &executor.resources)).collect();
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
        let entries =
            all.map(|(id, info)| get_executors::Executor { executor_info: info.clone(), agent_id: id.clone() });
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
