//! Taking agents out of service: schedules with their inverse offers, machines that are down, and draining.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr};

use mesolet_proto::v1::maintenance::Schedule;
use mesolet_proto::v1::master::call;
use mesolet_proto::v1::scheduler::{Event, event};
use mesolet_proto::v1::{
    AgentId, AgentInfo, DrainConfig, DrainInfo, DrainState, DurationInfo, Filters, InverseOffer, MachineId, OfferId,
    Unavailability,
};

use super::MasterCore;
use super::agents::{AgentRemoval, RegisteredAgent};
use super::allocate::filter_duration;
use crate::link::ToAgent;
use crate::wire::HttpError;

/// A machine is its host name and its address together: naming only one matches no agent.
type Machine = (String, String);

fn machine(id: &MachineId) -> Machine {
    (id.hostname().to_lowercase(), id.ip().to_owned())
}

fn machine_of(info: &AgentInfo, address: SocketAddr) -> Machine {
    (info.hostname.to_lowercase(), address.ip().to_string())
}

fn machines<'a>(ids: impl IntoIterator<Item = &'a MachineId>) -> Result<BTreeSet<Machine>, HttpError> {
    let mut all = BTreeSet::new();
    for (hostname, ip) in ids.into_iter().map(machine) {
        let is_valid = if ip.is_empty() { !hostname.is_empty() } else { ip.parse::<Ipv4Addr>().is_ok() };
        if !is_valid {
            return Err(HttpError::bad_request("A machine needs a 'hostname' or a valid 'ip'"));
        }
        if !all.insert((hostname, ip)) {
            return Err(HttpError::bad_request("A machine appears more than once"));
        }
    }
    Ok(all)
}

impl MasterCore {
    pub(super) fn unavailability(&self, agent: &RegisteredAgent) -> Option<Unavailability> {
        let own = machine_of(&agent.info, agent.address);
        let mut windows = self.registry.schedule.windows.iter();
        windows
            .find(|window| window.machine_ids.iter().any(|id| machine(id) == own))
            .map(|window| window.unavailability)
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
        self.remove_offers(|offered| offered.agent == *agent, true);
        let inverse = self.inverse_offers.extract_if(.., |_, offer| offer.agent_id.as_ref() == Some(agent));
        for (inverse_offer_id, offer) in inverse.collect::<Vec<_>>() {
            let rescind_inverse_offer = Some(event::RescindInverseOffer { inverse_offer_id });
            let event = Event { rescind_inverse_offer, ..Default::default() };
            self.send_to_scheduler(&offer.framework_id, event::Type::RescindInverseOffer, event);
        }
    }

    pub(super) fn update_schedule(&mut self, schedule: Schedule) -> Result<(), HttpError> {
        let scheduled = machines(schedule.windows.iter().flat_map(|window| &window.machine_ids))?;
        for window in &schedule.windows {
            if window.machine_ids.is_empty() || window.unavailability.duration.is_some_and(|it| it.nanoseconds < 0) {
                return Err(HttpError::bad_request("A window needs machines, and a duration that is not negative"));
            }
        }
        if self.registry.down.iter().any(|id| !scheduled.contains(&machine(id))) {
            return Err(HttpError::bad_request("A machine is deactivated and cannot be removed from the schedule"));
        }
        let affected = &self.scheduled() | &scheduled;
        self.registry_mut().schedule = schedule;
        for agent in self.agents_on(&affected) {
            self.rescind_agent_offers(&agent);
            self.frameworks.values_mut().for_each(|framework| _ = framework.inverse_filters.remove(&agent));
            self.allocate_now = true;
        }
        Ok(())
    }

    pub(super) fn start_maintenance(&mut self, ids: Vec<MachineId>) -> Result<(), HttpError> {
        let named = machines(&ids)?;
        if named.is_empty()
            || !named.is_subset(&self.scheduled())
            || !named.is_disjoint(&machines(&self.registry.down)?)
        {
            return Err(HttpError::bad_request(
                "Only machines that are in the schedule and not DOWN can be brought down",
            ));
        }
        self.registry_mut().down.extend(ids);
        for agent in self.agents_on(&named) {
            self.remove_agent(&agent, AgentRemoval::Removed, "Operator initiated 'Machine DOWN'");
        }
        Ok(())
    }

    pub(super) fn stop_maintenance(&mut self, ids: &[MachineId]) -> Result<(), HttpError> {
        let named = machines(ids)?;
        if named.is_empty() || !named.is_subset(&machines(&self.registry.down)?) {
            return Err(HttpError::bad_request("Only machines in DOWN mode can be brought up"));
        }
        let (registry, other) = (self.registry_mut(), |id: &MachineId| !named.contains(&machine(id)));
        registry.down.retain(other);
        registry.schedule.windows.iter_mut().for_each(|window| window.machine_ids.retain(other));
        registry.schedule.windows.retain(|window| !window.machine_ids.is_empty());
        Ok(())
    }

    /// Sends one to each framework that uses or is offered an agent with scheduled maintenance.
    pub(super) fn make_inverse_offers(&mut self) {
        if self.registry.schedule.windows.is_empty() {
            return;
        }
        let holders =
            self.used_resources().into_keys().chain(self.offers.values().map(|it| (&it.agent, &it.framework)));
        let holders: BTreeSet<_> = holders.map(|(agent, framework)| (agent.clone(), framework.clone())).collect();
        for (agent_id, framework_id) in holders {
            let (Some(agent), Some(framework)) = (self.agents.get(&agent_id), self.frameworks.get(&framework_id))
            else {
                continue;
            };
            let Some(unavailability) = self.unavailability(agent).filter(|_| self.is_active(&agent_id)) else {
                continue;
            };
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
    pub(super) fn resolve_inverse_offers(&mut self, ids: &[OfferId], filters: Option<Filters>) {
        for offer in ids.iter().filter_map(|id| self.inverse_offers.remove(id)) {
            if let Some(framework) = self.frameworks.get_mut(&offer.framework_id) {
                let until = filter_duration(filters).map(|duration| self.now + duration);
                framework.inverse_filters.extend(offer.agent_id.zip(until));
            }
        }
    }

    pub(super) fn is_in_registry(&self, agent: &AgentId) -> bool {
        self.registry.admitted.contains_key(&agent.value) || self.registry.unreachable.contains_key(&agent.value)
    }

    pub(super) fn deactivate(&mut self, agent: &AgentId) -> Result<(), HttpError> {
        if !self.is_in_registry(agent) {
            return Err(HttpError::bad_request("Unknown agent"));
        }
        self.registry_mut().deactivated.insert(agent.value.clone());
        self.rescind_agent_offers(agent);
        Ok(())
    }

    pub(super) fn reactivate(&mut self, agent: &AgentId) -> Result<(), HttpError> {
        if self.registry.draining.get(&agent.value).is_some_and(|drain| drain.state() == DrainState::Draining) {
            return Err(HttpError::bad_request("Agent is still in the DRAINING state"));
        }
        self.registry_mut().draining.remove(&agent.value);
        let was_deactivated = self.registry_mut().deactivated.remove(&agent.value);
        was_deactivated.then_some(()).ok_or(HttpError::bad_request("Agent is not deactivated"))
    }

    pub(super) fn drain(&mut self, drain: call::DrainAgent) -> Result<(), HttpError> {
        let id = &drain.agent_id;
        if self.agents.get(id).is_some_and(|agent| self.unavailability(agent).is_some()) {
            return Err(HttpError::bad_request("Agent is part of a maintenance schedule"));
        }
        self.deactivate(id)?;
        let max_grace_period = drain.max_grace_period.map(|grace| DurationInfo {
            nanoseconds: grace.seconds().saturating_mul(1_000_000_000).saturating_add(grace.nanos().into()),
        });
        let config = DrainConfig { max_grace_period, mark_gone: Some(drain.mark_gone()) };
        self.registry_mut().draining.insert(id.value.clone(), DrainInfo { state: DrainState::Draining.into(), config });
        self.send_to_agent(id, ToAgent::Drain(config));
        self.finish_drains();
        Ok(())
    }

    pub(super) fn finish_drains(&mut self) {
        let draining = self.registry.draining.iter().filter(|(_, drain)| drain.state() == DrainState::Draining);
        for (id, mut drain) in draining.map(|(id, drain)| (AgentId::new(id), *drain)).collect::<Vec<_>>() {
            if !self.agents.contains_key(&id) || self.tasks_on(&id).next().is_some() {
                continue;
            }
            drain.set_state(DrainState::Drained);
            self.registry_mut().draining.insert(id.value.clone(), drain);
            if drain.config.mark_gone() {
                self.remove_agent(&id, AgentRemoval::Gone, "Agent has been marked gone");
            }
        }
    }
}
