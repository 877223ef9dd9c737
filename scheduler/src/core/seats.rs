//! A pod whose claims are being bound counts on its agent already. A volume cannot move, so the next pod must not be
//! given one where there is room, or tolerance, for only one of the two.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use mesolet_pod::PodUid;
use mesolet_proto::resources::{CPUS, MEM, Resources, Scalar};
use mesolet_proto::v1::AgentId;

use super::{Core, Timer};

/// A provisioner that never answers keeps other pods out for no longer.
const LONGEST: Duration = Duration::from_secs(120);

/// With what each pod will take.
#[derive(Default)]
pub(super) struct Seats(BTreeMap<PodUid, (AgentId, Resources)>);

impl Seats {
    pub(super) fn agent_of(&self, uid: &PodUid) -> Option<&AgentId> {
        self.0.get(uid).map(|(agent, _)| agent)
    }

    pub(super) fn has_any_on(&self, agent: &AgentId) -> bool {
        self.0.values().any(|(at, _)| at == agent)
    }

    /// Whether what the pod would leave of an offer is enough for those that were seated there before it.
    pub(super) fn allow(&self, uid: &PodUid, agent: &AgentId, rest: &Resources) -> bool {
        let seated = || self.0.values().filter(|(at, _)| at == agent).map(|(_, takes)| takes);
        let is_left = |name| seated().fold(Scalar::ZERO, |sum, takes| sum + takes.scalar(name)) <= rest.scalar(name);
        self.agent_of(uid) == Some(agent) || is_left(CPUS) && is_left(MEM)
    }
}

impl Core {
    pub(super) fn seat(&mut self, now: Instant, uid: &PodUid, agent: AgentId, takes: Resources) {
        self.seats.0.insert(uid.clone(), (agent, takes));
        self.timers.set(Timer::Seat(uid.clone()), now + LONGEST);
        self.count_resident(uid);
    }

    pub(super) fn unseat(&mut self, uid: &PodUid) {
        if self.seats.0.remove(uid).is_some() {
            self.timers.cancel(&Timer::Seat(uid.clone()));
        }
    }

    pub(super) fn seat_expired(&mut self, now: Instant, uid: &PodUid) {
        self.unseat(uid);
        self.count_resident(uid);
        self.want_offers(now);
    }
}
