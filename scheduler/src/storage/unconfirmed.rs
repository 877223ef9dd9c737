//! Reservations that the master has accepted, and has yet to show. One that it hides would be made again and again.

use mesolet_contract::volumes::VOLUME_LABEL;
use mesolet_proto::v1::AgentId;

use super::{AgentDisk, VolumeStep, holds, reservation_label};

#[derive(Default)]
pub(crate) struct UnconfirmedReservations(Vec<Reservation>);

pub(crate) struct Reservation {
    volume: String,
    agent: AgentId,
    agent_registered_at: i64,
}

impl Reservation {
    /// `None` for a step that reserves nothing.
    pub(crate) fn of(step: &VolumeStep, disks: &[AgentDisk]) -> Option<Self> {
        let VolumeStep::Reserve(agent, resource, _) = step else { return None };
        let agent_registered_at = disks.iter().find(|disk| disk.agent == *agent)?.registered_at;
        let volume = reservation_label(resource, VOLUME_LABEL)?.to_owned();
        Some(Self { volume, agent: agent.clone(), agent_registered_at })
    }
}

impl UnconfirmedReservations {
    pub(crate) fn handle_accepted(&mut self, reservation: Reservation) {
        self.0.push(reservation);
    }

    /// Whether `disks` lack any. The master applies an operation before it answers, and loses it only if it or the
    /// agent restarts before the agent has stored it.
    pub(crate) fn any_hidden(&mut self, disks: &[AgentDisk]) -> bool {
        self.0.retain(|Reservation { volume, agent, agent_registered_at }| {
            let disk = disks.iter().find(|disk| disk.agent == *agent && disk.registered_at == *agent_registered_at);
            disk.is_some_and(|disk| !holds(disk, volume))
        });
        !self.0.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use mesolet_proto::resources::Resources;

    use super::*;
    use crate::storage::ReservationOwner;

    #[test]
    fn a_reservation_is_hidden_until_it_shows_or_its_agent_registers_again() {
        let space = "disk:1".parse::<Resources>().unwrap().to_vec().remove(0);
        let reserved = ReservationOwner::default().reserve(space, "v");
        let disk = |registered_at, total: Vec<_>| {
            let (agent, node, free) = ("a".into(), "a".to_owned(), Resources::default());
            [AgentDisk { agent, node, registered_at, total: total.into(), free }]
        };
        let step = VolumeStep::Reserve("a".into(), reserved.clone(), Box::default());
        for later in [disk(1, vec![reserved]), disk(2, vec![])] {
            let mut unconfirmed = UnconfirmedReservations::default();
            unconfirmed.handle_accepted(Reservation::of(&step, &disk(1, vec![])).unwrap());
            assert!(unconfirmed.any_hidden(&disk(1, vec![])));
            assert!(!unconfirmed.any_hidden(&later) && !unconfirmed.any_hidden(&disk(1, vec![])));
        }
    }
}
