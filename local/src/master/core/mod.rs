//! The master as a state machine: messages and the time go in, actions and the next deadline come out.
//!
//! | module | job |
//! |---|---|
//! | `frameworks` | Subscription, failover and removal, and the dispatch of calls. |
//! | `allocate` | Who is offered what, and when. |
//! | `accept` | Launches, reservations and volumes. |
//! | `statuses` | Updates, acknowledgements, kills and reconciliation. |
//! | `agents` | Registration, pings, and the ways an agent is lost. |
//! | `maintenance` | Schedules, inverse offers and draining. |
//! | `operator`, `views` | The operator API: what it changes and what it shows. |

mod accept;
mod agents;
mod allocate;
mod frameworks;
mod maintenance;
mod operator;
mod statuses;
mod views;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use mesolet_proto::v1::maintenance::Schedule;
use mesolet_proto::v1::{
    AgentId, AgentInfo, DrainInfo, FrameworkId, InverseOffer, MachineId, MasterInfo, OfferId, TimeInfo, master,
    scheduler,
};
use serde::{Deserialize, Serialize};

use self::agents::Agent;
use self::allocate::Offered;
use self::frameworks::Framework;
pub(super) use self::operator::Answer;
use super::MasterTimeouts;
use crate::driver::{Connection, Time};
use crate::link::ToAgent;

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(15);

pub(super) enum Action {
    ToScheduler(Connection, Box<scheduler::Event>),
    ToOperator(Connection, Box<master::Event>),
    ToAgent(Connection, ToAgent),
    Close(Connection),
}

/// All that a master remembers across a restart. It learns of frameworks and tasks anew, from them and the agents.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Registry {
    admitted: BTreeMap<String, AgentInfo>,
    unreachable: BTreeMap<String, TimeInfo>,
    gone: BTreeSet<String>,
    deactivated: BTreeSet<String>,
    draining: BTreeMap<String, DrainInfo>,
    schedule: Schedule,
    down: Vec<MachineId>,
}

#[derive(Default)]
struct Serials {
    agent: u64,
    framework: u64,
    offer: u64,
}

pub(super) struct Master {
    now: Time,
    started: Time,
    random: fastrand::Rng,
    timeouts: MasterTimeouts,
    info: MasterInfo,
    serials: Serials,
    pub registry: Registry,
    /// The registry must reach the disk before any action is carried out.
    pub registry_changed: bool,
    agents: BTreeMap<AgentId, Agent>,
    frameworks: BTreeMap<FrameworkId, Framework>,
    removed: VecDeque<Framework>,
    offers: BTreeMap<OfferId, Offered>,
    inverse_offers: BTreeMap<OfferId, InverseOffer>,
    /// With the time of each one's next heartbeat.
    operators: BTreeMap<Connection, Time>,
    allocate_at: Time,
    /// An allocation is wanted before the next regular one.
    allocate_now: bool,
    /// When admitted agents that have not rejoined this master count as unreachable.
    rejoin_by: Option<Time>,
    pub actions: Vec<Action>,
}

impl Master {
    pub(super) fn new(info: MasterInfo, timeouts: MasterTimeouts, registry: Registry, now: Time, seed: u64) -> Self {
        Self {
            now,
            started: now,
            random: fastrand::Rng::with_seed(seed),
            timeouts,
            info,
            serials: Serials::default(),
            registry,
            registry_changed: false,
            agents: BTreeMap::new(),
            frameworks: BTreeMap::new(),
            removed: VecDeque::new(),
            offers: BTreeMap::new(),
            inverse_offers: BTreeMap::new(),
            operators: BTreeMap::new(),
            allocate_at: now + timeouts.allocation_interval,
            allocate_now: false,
            rejoin_by: Some(now + timeouts.agent_reregister),
            actions: Vec::new(),
        }
    }

    pub(super) fn advance(&mut self, now: Time) {
        self.now = now;
        self.watch_agents();
        self.watch_frameworks();
        self.expire_offers();
        for (operator, heartbeat) in self.operators.iter_mut().filter(|(_, heartbeat)| **heartbeat <= now) {
            *heartbeat = now + HEARTBEAT_INTERVAL;
            let event = master::Event { r#type: Some(master::event::Type::Heartbeat.into()), ..Default::default() };
            self.actions.push(Action::ToOperator(*operator, Box::new(event)));
        }
        let regular = self.allocate_at <= now;
        if regular {
            self.allocate_at = now + self.timeouts.allocation_interval;
        }
        if std::mem::take(&mut self.allocate_now) || regular {
            self.allocate();
            self.make_inverse_offers();
        }
    }

    pub(super) fn deadline(&self) -> Time {
        let agents = self.agents.values().map(|agent| agent.ping_at);
        let frameworks = self.frameworks.values().filter_map(Framework::deadline);
        let offers = self.offers.values().filter_map(|offered| offered.expires);
        let others =
            self.operators.values().copied().chain(self.rejoin_by).chain(self.allocate_now.then_some(self.now));
        agents.chain(frameworks).chain(offers).chain(others).fold(self.allocate_at, Time::min)
    }

    /// A scheduler, an agent or an operator is no longer there.
    pub(super) fn closed(&mut self, connection: Connection) {
        self.operators.remove(&connection);
        self.scheduler_left(connection);
        self.agent_left(connection);
    }

    /// Lost if the scheduler is not connected, as in Mesos.
    fn tell_scheduler(&mut self, framework: &FrameworkId, kind: scheduler::event::Type, event: scheduler::Event) {
        if let Some(stream) = self.frameworks.get(framework).and_then(|framework| framework.stream.as_ref()) {
            let event = scheduler::Event { r#type: Some(kind.into()), ..event };
            self.actions.push(Action::ToScheduler(stream.connection, Box::new(event)));
        }
    }

    /// Lost if the agent is not connected, as in Mesos.
    fn tell_agent(&mut self, agent: &AgentId, message: ToAgent) {
        if let Some(link) = self.agents.get(agent).and_then(|agent| agent.link) {
            self.actions.push(Action::ToAgent(link, message));
        }
    }

    fn tell_operators(&mut self, kind: master::event::Type, event: impl FnOnce(&Self) -> master::Event) {
        if !self.operators.is_empty() {
            let event = Box::new(master::Event { r#type: Some(kind.into()), ..event(self) });
            self.actions.extend(self.operators.keys().map(|operator| Action::ToOperator(*operator, event.clone())));
        }
    }

    fn registry_mut(&mut self) -> &mut Registry {
        self.registry_changed = true;
        &mut self.registry
    }

    fn uuid(&mut self) -> uuid::Uuid {
        uuid::Builder::from_random_bytes(self.random.u128(..).to_le_bytes()).into_uuid()
    }

    fn offer_id(&mut self) -> OfferId {
        self.serials.offer += 1;
        format!("{}-O{}", self.info.id, self.serials.offer - 1).into()
    }
}

fn time_info(time: Time) -> TimeInfo {
    TimeInfo { nanoseconds: time.as_nanos().try_into().unwrap_or(i64::MAX) }
}
