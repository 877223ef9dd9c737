//! Taking agents out of service: schedules with their inverse offers, machines that are down, and draining.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr};

use mesolet_proto::v1::maintenance::cluster_status::DrainingMachine;
use mesolet_proto::v1::maintenance::inverse_offer_status::Status;
use mesolet_proto::v1::maintenance::{ClusterStatus, InverseOfferStatus, Schedule, Window};
use mesolet_proto::v1::master::call;
use mesolet_proto::v1::scheduler::{Event, event};
use mesolet_proto::v1::{
    AgentId, AgentInfo, DrainConfig, DrainInfo, DrainState, DurationInfo, Filters, InverseOffer, MachineId, OfferId,
    Unavailability,
};

use super::agents::{AgentRemoval, RegisteredAgent};
use super::allocate::filter_duration;
use super::{MasterCore, time_info};
use crate::auth::{Approver, Permission};
use crate::link::ToAgent;
use crate::wire::{Result, require};

/// A machine is its host name and its address together: naming only one matches no agent.
type Machine = (String, String);

fn machine(id: &MachineId) -> Machine {
    (id.hostname().to_lowercase(), id.ip().to_owned())
}

fn machine_of(info: &AgentInfo, address: SocketAddr) -> Machine {
    (info.hostname.to_lowercase(), address.ip().to_string())
}

fn machines<'a>(ids: impl IntoIterator<Item = &'a MachineId>) -> Result<BTreeSet<Machine>> {
    let mut all = BTreeSet::new();
    for (hostname, ip) in ids.into_iter().map(machine) {
        let is_valid = if ip.is_empty() { !hostname.is_empty() } else { ip.parse::<Ipv4Addr>().is_ok() };
        require(is_valid, "A machine needs a 'hostname' or a valid 'ip'")?;
        require(all.insert((hostname, ip)), "A machine appears more than once")?;
    }
    Ok(all)
}

impl MasterCore {
    pub(super) fn unavailability(&self, agent: &RegisteredAgent) -> Option<Unavailability> {
        let own = machine_of(&agent.info, agent.address);
        let has_machine = |window: &&Window| window.machine_ids.iter().any(|id| machine(id) == own);
        self.registry.schedule.windows.iter().find(has_machine).map(|window| window.unavailability)
    }

    pub(super) fn is_down(&self, info: &AgentInfo, address: SocketAddr) -> bool {
        self.registry.down.iter().any(|id| machine(id) == machine_of(info, address))
    }

    fn agents_on(&self, machines: &BTreeSet<Machine>) -> Vec<AgentId> {
        let on = self.agents.iter().filter(|(_, agent)| machines.contains(&machine_of(&agent.info, agent.address)));
        on.map(|(id, _)| id.clone()).collect()
    }

    fn scheduled(&self) -> BTreeSet<Machine> {
        self.registry.schedule.windows.iter().flat_map(|window| &window.machine_ids).map(machine).collect()
    }

    /// Rescinds the agent's offers of both kinds.
    pub(super) fn rescind_agent_offers(&mut self, agent: &AgentId) {
        self.rescind_offers(|offered| offered.agent == *agent);
        let inverse = self.inverse_offers.extract_if(.., |_, offer| offer.agent_id.as_ref() == Some(agent));
        for (inverse_offer_id, offer) in inverse.collect::<Vec<_>>() {
            let rescind_inverse_offer = Some(event::RescindInverseOffer { inverse_offer_id });
            let event = Event { rescind_inverse_offer, ..Default::default() };
            self.send_to_scheduler(&offer.framework_id, event::Type::RescindInverseOffer, event);
        }
    }

    pub(super) fn update_schedule(&mut self, approver: &Approver, schedule: Schedule) -> Result {
        let scheduled = machines(schedule.windows.iter().flat_map(|window| &window.machine_ids))?;
        for window in &schedule.windows {
            let is_negative = window.unavailability.duration.is_some_and(|it| it.nanoseconds < 0);
            let is_valid = !window.machine_ids.is_empty() && !is_negative;
            require(is_valid, "A window needs machines, and a duration that is not negative")?;
        }
        let keeps_down = self.registry.down.iter().all(|id| scheduled.contains(&machine(id)));
        require(keeps_down, "A machine is deactivated and cannot be removed from the schedule")?;
        // Mesos asks about each machine of the new schedule, so anyone may replace the schedule with an empty one.
        if !scheduled.is_empty() {
            approver.require(Permission::UpdateMaintenanceSchedules, None)?;
        }
        let affected = &self.scheduled() | &scheduled;
        self.registry_mut().schedule = schedule;
        for agent in self.agents_on(&affected) {
            self.rescind_agent_offers(&agent);
            self.frameworks.values_mut().for_each(|framework| _ = framework.inverse_filters.remove(&agent));
            self.agents.entry(agent).and_modify(|agent| agent.inverse_offer_statuses.clear());
            self.allocate_now = true;
        }
        Ok(())
    }

    pub(super) fn start_maintenance(&mut self, approver: &Approver, ids: Vec<MachineId>) -> Result {
        let named = machines(&ids)?;
        let is_scheduled = !named.is_empty() && named.is_subset(&self.scheduled());
        let is_up = is_scheduled && named.is_disjoint(&machines(&self.registry.down)?);
        require(is_up, "Only machines that are in the schedule and not DOWN can be brought down")?;
        approver.require(Permission::StartMaintenances, None)?;
        self.registry_mut().down.extend(ids);
        for agent in self.agents_on(&named) {
            self.remove_agent(&agent, AgentRemoval::Removed, "Operator initiated 'Machine DOWN'");
        }
        Ok(())
    }

    pub(super) fn stop_maintenance(&mut self, approver: &Approver, ids: &[MachineId]) -> Result {
        let named = machines(ids)?;
        let is_down = !named.is_empty() && named.is_subset(&machines(&self.registry.down)?);
        require(is_down, "Only machines in DOWN mode can be brought up")?;
        approver.require(Permission::StopMaintenances, None)?;
        let (registry, other) = (self.registry_mut(), |id: &MachineId| !named.contains(&machine(id)));
        registry.down.retain(other);
        registry.schedule.windows.iter_mut().for_each(|window| window.machine_ids.retain(other));
        registry.schedule.windows.retain(|window| !window.machine_ids.is_empty());
        Ok(())
    }

    pub(super) fn maintenance_status(&self) -> ClusterStatus {
        let scheduled = self.registry.schedule.windows.iter().flat_map(|window| &window.machine_ids);
        let up = scheduled.filter(|id| self.registry.down.iter().all(|down| machine(down) != machine(id)));
        let draining = up.map(|id| {
            let agents = self.agents.values().filter(|agent| machine_of(&agent.info, agent.address) == machine(id));
            let statuses = agents.flat_map(|agent| agent.inverse_offer_statuses.values()).cloned().collect();
            DrainingMachine { id: id.clone(), statuses }
        });
        ClusterStatus { draining_machines: draining.collect(), down_machines: self.registry.down.clone() }
    }

    /// Sends one to each framework that uses or is offered an agent with scheduled maintenance.
    pub(super) fn make_inverse_offers(&mut self) {
        if self.registry.schedule.windows.is_empty() {
            return;
        }
        let offered = self.offers.values().map(|it| (&it.agent, &it.framework));
        let holders = self.used_resources().into_keys().chain(offered);
        let holders: BTreeSet<_> = holders.map(|(agent, framework)| (agent.clone(), framework.clone())).collect();
        for (agent_id, framework_id) in holders {
            let Some(agent) = self.agents.get(&agent_id).filter(|_| self.is_active(&agent_id)) else { continue };
            let Some(framework) = self.frameworks.get(&framework_id) else { continue };
            let Some(unavailability) = self.unavailability(agent) else { continue };
            let filtered = framework.inverse_filters.get(&agent_id).is_some_and(|until| *until > self.now);
            let same = |it: &InverseOffer| it.framework_id == framework_id && it.agent_id.as_ref() == Some(&agent_id);
            if filtered || framework.stream.is_none() || self.inverse_offers.values().any(same) {
                continue;
            }
            let (url, agent_id, id) = (Some(agent.url()), Some(agent_id), self.next_offer_id());
            let offer = InverseOffer { id, url, framework_id, agent_id, unavailability, resources: Vec::new() };
            let inverse_offers = Some(event::InverseOffers { inverse_offers: vec![offer.clone()] });
            let event = Event { inverse_offers, ..Default::default() };
            self.send_to_scheduler(&offer.framework_id, event::Type::InverseOffers, event);
            self.inverse_offers.insert(offer.id.clone(), offer);
        }
    }

    /// Accepting and declining have the same effect: the response is only advice to the operator.
    pub(super) fn resolve_inverse_offers(&mut self, ids: &[OfferId], answer: Status, filters: Option<Filters>) {
        for offer in ids.iter().filter_map(|id| self.inverse_offers.remove(id)) {
            if let Some(agent) = offer.agent_id.as_ref().and_then(|id| self.agents.get_mut(id)) {
                let (framework_id, timestamp) = (offer.framework_id.clone(), time_info(self.now));
                let status = InverseOfferStatus { status: answer.into(), framework_id, timestamp };
                agent.inverse_offer_statuses.insert(offer.framework_id.clone(), status);
            }
            if let Some(framework) = self.frameworks.get_mut(&offer.framework_id) {
                let until = filter_duration(filters).map(|duration| self.now + duration);
                framework.inverse_filters.extend(offer.agent_id.zip(until));
            }
        }
    }

    pub(super) fn is_in_registry(&self, agent: &AgentId) -> bool {
        self.registry.admitted.contains_key(&agent.value) || self.registry.unreachable.contains_key(&agent.value)
    }

    pub(super) fn deactivate(&mut self, agent: &AgentId) -> Result {
        require(self.is_in_registry(agent), "Unknown agent")?;
        self.registry_mut().deactivated.insert(agent.value.clone());
        self.rescind_agent_offers(agent);
        Ok(())
    }

    pub(super) fn reactivate(&mut self, agent: &AgentId) -> Result {
        let state = self.registry.draining.get(&agent.value).map(|drain| drain.state());
        require(state != Some(DrainState::Draining), "Agent is still in the DRAINING state")?;
        self.registry_mut().draining.remove(&agent.value);
        require(self.registry_mut().deactivated.remove(&agent.value), "Agent is not deactivated")
    }

    pub(super) fn drain(&mut self, approver: &Approver, drain: call::DrainAgent) -> Result {
        let id = &drain.agent_id;
        let unavailability = self.agents.get(id).and_then(|agent| self.unavailability(agent));
        require(unavailability.is_none(), "Agent is part of a maintenance schedule")?;
        approver.require(Permission::DrainAgents, None)?;
        if drain.mark_gone() {
            approver.require(Permission::MarkAgentsGone, None)?;
        }
        self.deactivate(id)?;
        let max_grace_period = drain.max_grace_period.map(|grace| DurationInfo {
            nanoseconds: grace.seconds().saturating_mul(1_000_000_000).saturating_add(grace.nanos().into()),
        });
        let config = DrainConfig { max_grace_period, mark_gone: Some(drain.mark_gone()) };
        self.registry_mut().draining.insert(id.value.clone(), DrainInfo { state: DrainState::Draining.into(), config });
        self.send_to_agent(id, ToAgent::Drain(config));
        self.finish_drain(id);
        Ok(())
    }

    /// Ends the agent's drain if no task or operation is left on it. Executors do not count here, though they do on the
    /// agent. Mesos checks only at `DRAIN_AGENT`, an acknowledgement or a registration, and so not after a teardown.
    pub(super) fn finish_drain(&mut self, id: &AgentId) {
        let Some(mut drain) = self.registry.draining.get(&id.value).copied() else { return };
        let mut operations = self.frameworks.values().flat_map(|framework| framework.pending_operations.values());
        let is_busy =
            self.tasks_on(id).next().is_some() || operations.any(|it| it.status.agent_id.as_ref() == Some(id));
        if drain.state() != DrainState::Draining || !self.agents.contains_key(id) || is_busy {
            return;
        }
        drain.set_state(DrainState::Drained);
        self.registry_mut().draining.insert(id.value.clone(), drain);
        if drain.config.mark_gone() {
            self.remove_agent(id, AgentRemoval::Gone, "Agent has been marked gone");
        }
    }
}
