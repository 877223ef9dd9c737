//! The operator API's calls that only read. What the caller may not see is left out, and nothing shows that it was.

use std::collections::BTreeMap;

use mesolet_proto::acl::role_and_ancestors;
use mesolet_proto::resources::Resources;
use mesolet_proto::v1::agent_info::{Capability, capability};
use mesolet_proto::v1::master::call::Type;
use mesolet_proto::v1::master::response::get_executors::Executor;
use mesolet_proto::v1::master::response::{
    GetAgents, GetExecutors, GetFlags, GetFrameworks, GetHealth, GetMaintenanceSchedule, GetMaintenanceStatus,
    GetMaster, GetRoles, GetState, GetTasks, GetVersion, get_agents, get_frameworks,
};
use mesolet_proto::v1::master::{Response, response};
use mesolet_proto::v1::{AgentId, Resource, Role, Task, VersionInfo};

use super::allocate::UsedResources;
use super::frameworks::Framework;
use super::{MasterCore, time_info};
use crate::auth::{Approver, Permission};
use crate::master::validate;
use crate::server::MESOS_VERSION;
use crate::tasks::framework_id_of;
use crate::wire::{Result, not_implemented};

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
    pub(super) fn view(&self, kind: Type, approver: &Approver) -> Result<Response> {
        let r#type = response::Type::from_str_name(kind.as_str_name()).map(Into::into);
        let mut response = Response { r#type, ..Default::default() };
        match kind {
            Type::GetHealth => response.get_health = Some(GetHealth { healthy: true }),
            Type::GetVersion => {
                let version_info = VersionInfo { version: MESOS_VERSION.to_owned(), ..Default::default() };
                response.get_version = Some(GetVersion { version_info });
            }
            Type::GetFlags => {
                approver.require(Permission::ViewFlags, None)?;
                response.get_flags = Some(GetFlags { flags: self.policy.flags.0.clone() });
            }
            Type::GetMaster => {
                let (master_info, start_time) = (Some(self.info.clone()), Some(self.started.as_secs_f64()));
                response.get_master = Some(GetMaster { master_info, start_time, elected_time: start_time });
            }
            Type::GetMaintenanceSchedule => {
                let is_visible = approver.allows(Permission::GetMaintenanceSchedules, None);
                let schedule = if is_visible { self.registry.schedule.clone() } else { Default::default() };
                response.get_maintenance_schedule = Some(GetMaintenanceSchedule { schedule });
            }
            Type::GetMaintenanceStatus => {
                let is_visible = approver.allows(Permission::GetMaintenanceStatuses, None);
                let status = if is_visible { self.maintenance_status() } else { Default::default() };
                response.get_maintenance_status = Some(GetMaintenanceStatus { status });
            }
            Type::GetState => response.get_state = Some(self.state(approver)),
            Type::GetAgents => response.get_agents = Some(self.agents(approver)),
            Type::GetFrameworks => response.get_frameworks = Some(self.frameworks(approver)),
            Type::GetExecutors => response.get_executors = Some(self.executors(approver)),
            Type::GetTasks => response.get_tasks = Some(self.tasks(approver)),
            Type::GetRoles => response.get_roles = Some(self.roles(approver)),
            other => return Err(not_implemented(other.as_str_name())),
        }
        Ok(response)
    }

    pub(super) fn state(&self, approver: &Approver) -> GetState {
        GetState {
            get_tasks: Some(self.tasks(approver)),
            get_executors: Some(self.executors(approver)),
            get_frameworks: Some(self.frameworks(approver)),
            get_agents: Some(self.agents(approver)),
        }
    }

    fn agents(&self, approver: &Approver) -> GetAgents {
        let used = self.used_resources();
        let agents = self.agents.keys().filter_map(|id| self.agent_view(id, &used)).collect();
        let mut all = GetAgents { agents, recovered_agents: self.recovered_agents().cloned().collect() };
        for agent in &mut all.agents {
            approver.retain_visible(&mut agent.agent_info.resources);
            approver.retain_visible(&mut agent.total_resources);
            approver.retain_visible(&mut agent.allocated_resources);
            approver.retain_visible(&mut agent.offered_resources);
        }
        all.recovered_agents.iter_mut().for_each(|info| approver.retain_visible(&mut info.resources));
        all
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

    fn frameworks(&self, approver: &Approver) -> GetFrameworks {
        let view = |it: &Framework| approver.can_view_framework(&it.info.user).then(|| self.framework_view(it));
        GetFrameworks {
            frameworks: self.frameworks.values().filter_map(view).collect(),
            completed_frameworks: self.completed_frameworks.iter().filter_map(view).collect(),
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

    /// The roles that have a framework or a reservation, and their ancestors. Each names all of its frameworks, whoever may view those.
    fn roles(&self, approver: &Approver) -> GetRoles {
        let resources = self.agents.values().flat_map(|agent| agent.total.iter());
        let mut all = BTreeMap::from_iter(resources.filter_map(Resource::reserved_role).map(|role| (role, Vec::new())));
        for (id, framework) in &self.frameworks {
            validate::roles(&framework.info).into_iter().for_each(|role| all.entry(role).or_default().push(id.clone()));
        }
        for role in Vec::from_iter(all.keys().copied().flat_map(role_and_ancestors)) {
            all.entry(role).or_default();
        }
        all.retain(|role, _| approver.allows(Permission::ViewRoles, Some(role)));
        let role = |(name, frameworks): (&str, _)| Role { name: name.to_owned(), weight: 1.0, frameworks };
        GetRoles { roles: all.into_iter().map(role).collect() }
    }

    fn executors(&self, approver: &Approver) -> GetExecutors {
        let mut executors = Vec::new();
        for (id, agent) in &self.agents {
            for ((framework, _), info) in &agent.executors {
                if self.frameworks.get(framework).is_some_and(|it| approver.can_view_executor(info, &it.info.user)) {
                    executors.push(Executor { executor_info: info.clone(), agent_id: id.clone() });
                }
            }
        }
        GetExecutors { executors }
    }

    fn tasks(&self, approver: &Approver) -> GetTasks {
        let mut all = GetTasks::default();
        for framework in self.frameworks.values().chain(&self.completed_frameworks) {
            let is_visible = |task: &&Task| approver.can_view_task(task, &framework.info.user);
            all.tasks.extend(framework.tasks.values().filter(is_visible).cloned());
            all.completed_tasks.extend(framework.completed.iter().filter(is_visible).cloned());
            all.unreachable_tasks.extend(framework.unreachable.values().filter(is_visible).cloned());
        }
        all
    }
}
