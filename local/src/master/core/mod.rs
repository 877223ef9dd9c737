//! The master as a state machine: messages and the time go in, actions and the next deadline come out.
//!
//! | module | job |
//! |---|---|
//! | `frameworks` | Subscription, failover and removal, and the dispatch of calls. |
//! | `allocate` | Offers and filters. |
//! | `accept` | The `ACCEPT` call: launches, reservations and volumes. |
//! | `statuses` | Updates, acknowledgements, kills and reconciliation. |
//! | `agents` | Registration, health checks and removal. |
//! | `maintenance` | Schedules, inverse offers and draining. |
//! | `operator` | The operator API's calls that change something. |
//! | `views` | Those that only read. |
//! | `subscribers` | Its stream of events. |
//! | `authorize` | The permissions that subscriptions, registrations and operations need. |

mod accept;
mod agents;
mod allocate;
mod authorize;
mod frameworks;
mod maintenance;
mod operator;
mod statuses;
mod subscribers;
mod views;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use mesolet_proto::v1::maintenance::Schedule;
use mesolet_proto::v1::{
    AgentId, AgentInfo, DrainInfo, FrameworkId, InverseOffer, MachineId, MasterInfo, OfferId, TimeInfo, master,
    scheduler,
};
use serde::{Deserialize, Serialize};

use self::agents::RegisteredAgent;
use self::allocate::OutstandingOffer;
use self::frameworks::Framework;
use self::subscribers::Subscriber;
use super::settings::{MasterPolicy, MasterTimeouts};
use crate::driver::{ConnectionId, Time};
use crate::link::ToAgent;

pub(super) use self::operator::OperatorResponse;

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(15);

pub(super) enum Action {
    ToScheduler(ConnectionId, Box<scheduler::Event>),
    ToOperator(ConnectionId, Box<master::Event>),
    ToAgent(ConnectionId, ToAgent),
    Close(ConnectionId),
}

/// The state that a master keeps across a restart. Frameworks and tasks are recovered from schedulers and agents.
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
pub(super) struct MasterCore {
    now: Time,
    started: Time,
    random: fastrand::Rng,
    timeouts: MasterTimeouts,
    policy: MasterPolicy,
    info: MasterInfo,
    next_agent: u64,
    next_framework: u64,
    next_offer: u64,
    registry: Registry,
    registry_changed: bool,
    agents: BTreeMap<AgentId, RegisteredAgent>,
    frameworks: BTreeMap<FrameworkId, Framework>,
    completed_frameworks: VecDeque<Framework>,
    offers: BTreeMap<OfferId, OutstandingOffer>,
    inverse_offers: BTreeMap<OfferId, InverseOffer>,
    /// The operator API's subscribers, the oldest first.
    subscribers: BTreeMap<ConnectionId, Subscriber>,
    allocate_at: Time,
    /// An allocation is wanted before the next regular one.
    allocate_now: bool,
    /// When recovered agents that have not reregistered are marked unreachable.
    reregistration_deadline: Option<Time>,
    actions: Vec<Action>,
}

impl MasterCore {
    pub(super) fn new(
        info: MasterInfo,
        timeouts: MasterTimeouts,
        policy: MasterPolicy,
        registry: Registry,
        now: Time,
        seed: u64,
    ) -> Self {
        Self {
            now,
            started: now,
            random: fastrand::Rng::with_seed(seed),
            timeouts,
            policy,
            info,
            registry,
            allocate_at: now + timeouts.allocation_interval,
            reregistration_deadline: Some(now + timeouts.agent_reregister),
            ..Self::default()
        }
    }

    pub(super) fn handle_timeout(&mut self, now: Time) {
        self.now = now;
        self.check_agent_timeouts();
        self.check_framework_timeouts();
        self.rescind_offers(|offered| offered.expires.is_some_and(|at| at <= now));
        self.send_operator_heartbeats();
        let regular = self.allocate_at <= now;
        if regular {
            self.allocate_at = now + self.timeouts.allocation_interval;
        }
        if std::mem::take(&mut self.allocate_now) || regular {
            self.allocate();
            self.make_inverse_offers();
        }
    }

    pub(super) fn poll_timeout(&self) -> Time {
        let agents = self.agents.values().map(|agent| agent.ping_at);
        let frameworks = self.frameworks.values().filter_map(Framework::deadline);
        let offers = self.offers.values().filter_map(|offered| offered.expires);
        let heartbeats = self.subscribers.values().map(|subscriber| subscriber.heartbeat_at);
        let others = [self.reregistration_deadline, self.allocate_now.then_some(self.now)].into_iter().flatten();
        agents.chain(frameworks).chain(offers).chain(heartbeats).chain(others).fold(self.allocate_at, Time::min)
    }

    /// The registry, if it has changed. It must be on disk before any action is carried out.
    pub(super) fn poll_registry(&mut self) -> Option<&Registry> {
        std::mem::take(&mut self.registry_changed).then_some(&self.registry)
    }

    pub(super) fn poll_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    /// The connection of a scheduler, an agent or an operator has closed.
    pub(super) fn handle_closed(&mut self, connection: ConnectionId) {
        self.subscribers.remove(&connection);
        self.handle_scheduler_disconnected(connection);
        self.handle_agent_disconnected(connection);
    }

    /// Dropped if the scheduler is not connected, as in Mesos.
    fn send_to_scheduler(&mut self, framework: &FrameworkId, kind: scheduler::event::Type, event: scheduler::Event) {
        if let Some(stream) = self.frameworks.get(framework).and_then(|framework| framework.stream.as_ref()) {
            let event = scheduler::Event { r#type: Some(kind.into()), ..event };
            self.actions.push(Action::ToScheduler(stream.connection, Box::new(event)));
        }
    }

    /// Dropped if the agent is not connected, as in Mesos.
    fn send_to_agent(&mut self, agent: &AgentId, message: ToAgent) {
        if let Some(link) = self.agents.get(agent).and_then(|agent| agent.link) {
            self.actions.push(Action::ToAgent(link, message));
        }
    }

    fn registry_mut(&mut self) -> &mut Registry {
        self.registry_changed = true;
        &mut self.registry
    }

    fn uuid(&mut self) -> uuid::Uuid {
        uuid::Builder::from_random_bytes(self.random.u128(..).to_le_bytes()).into_uuid()
    }

    fn next_offer_id(&mut self) -> OfferId {
        self.next_offer += 1;
        format!("{}-O{}", self.info.id, self.next_offer - 1).into()
    }
}

fn time_info(time: Time) -> TimeInfo {
    TimeInfo { nanoseconds: time.as_nanos().try_into().unwrap_or(i64::MAX) }
}
