//! When to list agents and executors through the master's operator API. Offers are not enough: they show only what is
//! free, and name executors without describing them.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use mesolet_daemon::Backoff;
use mesolet_proto::v1::AgentId;
use mesolet_proto::v1::master::response::{get_agents, get_executors};

use super::outbox::{Action, Outbox, Timer};

/// How long offers wait for the first list of a subscription.
const FIRST_LIST_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_LIST_AGE: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub(crate) struct AgentList {
    pub(crate) agents: Vec<get_agents::Agent>,
    /// The agents that a new master expects to reregister.
    pub(crate) recovering: Vec<AgentId>,
    /// The executors of every framework.
    pub(crate) executors: Vec<get_executors::Executor>,
    /// The master's ACLs are known to leave this framework's executors out.
    pub(crate) executors_hidden: bool,
}

pub(super) struct ListingSchedule {
    interval: Option<Duration>,
    in_flight: bool,
    /// The request in flight is to be repeated, since it may have missed a change.
    outdated: bool,
    /// The agents whose executor was launched or exited while the last request was in flight.
    changed_executors: BTreeSet<AgentId>,
    last_finished: Option<Instant>,
    /// The last list had every agent.
    pub(super) complete: bool,
    /// The least time between two requests.
    backoff: Backoff,
}

impl ListingSchedule {
    pub(super) fn new(interval: Option<Duration>) -> Self {
        let backoff = Backoff::new(Duration::from_millis(500), MAX_LIST_AGE);
        let changed_executors = BTreeSet::new();
        Self {
            interval,
            in_flight: false,
            outdated: false,
            changed_executors,
            last_finished: None,
            complete: false,
            backoff,
        }
    }

    /// Whether agents are listed periodically, and not only on demand.
    pub(super) fn is_periodic(&self) -> bool {
        self.interval.is_some()
    }

    pub(super) fn is_fresh(&self, now: Instant) -> bool {
        self.last_finished.is_some_and(|last| now < last + MAX_LIST_AGE)
    }

    pub(super) fn request(&self, now: Instant, out: &mut Outbox) {
        if !self.in_flight {
            let delay = self.backoff.clone().next_delay();
            out.timers.set_no_later_than(Timer::ListAgents, self.last_finished.map_or(now, |last| last + delay));
        }
    }

    pub(super) fn reset_backoff(&mut self) {
        self.backoff.reset();
    }

    pub(super) fn handle_subscribed(&mut self, now: Instant, out: &mut Outbox) {
        self.backoff.reset();
        out.timers.set(Timer::ListAgents, now);
        out.timers.set(Timer::AwaitAgentList, now + FIRST_LIST_TIMEOUT);
    }

    pub(super) fn handle_executor_changed(&mut self, agent: &AgentId) {
        if self.in_flight {
            self.changed_executors.insert(agent.clone());
        }
    }

    /// Whether the last list may be older than the launch or the exit of the agent's executor.
    pub(super) fn may_miss_executor_change(&self, agent: &AgentId) -> bool {
        self.changed_executors.contains(agent)
    }

    /// Asks, soon, for a list that is newer than this call.
    pub(super) fn refresh(&mut self, now: Instant, out: &mut Outbox) {
        self.backoff.reset();
        self.outdated = self.in_flight;
        self.request(now, out);
    }

    pub(super) fn handle_timer(&mut self, out: &mut Outbox) {
        if out.connected && !self.in_flight {
            self.in_flight = true;
            self.changed_executors.clear();
            self.backoff.next_delay();
            out.actions.push(Action::ListAgents);
        }
    }

    /// `list` is `None` if the master did not answer.
    pub(super) fn handle_list(&mut self, now: Instant, list: Option<&AgentList>, out: &mut Outbox) {
        self.in_flight = false;
        self.last_finished = Some(now);
        self.complete = list.is_some_and(|list| list.recovering.is_empty());
        out.timers.cancel(&Timer::AwaitAgentList);
        if let Some(interval) = self.interval {
            out.timers.set_no_later_than(Timer::ListAgents, now + interval);
            if std::mem::take(&mut self.outdated) || list.is_none() {
                self.request(now, out);
            }
        }
    }
}
