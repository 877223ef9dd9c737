//! Starting an executor on each Node that has none, with a [start task](mesolet_contract::start).
//!
//! Nothing here is stored. A new scheduler finds the executors in the master's list.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use mesolet_daemon::Backoff;
use mesolet_proto::v1::scheduler::call::{Kill, Reconcile, reconcile};
use mesolet_proto::v1::{AgentId, OfferId, TaskId};

use super::outbox::{Outbox, Timer};
use super::tasks::LAUNCH_TIMEOUT;

/// Between the end of an executor and the next launch.
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(300));
/// After an executor that lasted this long, the next is launched at once.
const BACKOFF_RESET_AFTER: Duration = Duration::from_secs(120);
/// An agent that is not offered for this long is taken to be full.
const OFFER_TIMEOUT: Duration = Duration::from_secs(10);
/// The time for an executor to be fetched, wait for the last one's warden, and remove its containers.
const TASK_TIMEOUT: Duration = Duration::from_secs(300);
/// Each new executor downloads its programs from the scheduler, and asks it for certificates.
const MAX_IN_PROGRESS: usize = 64;

#[derive(Default)]
pub(super) struct Starts {
    /// The agents on which a start task has been launched.
    by_agent: BTreeMap<AgentId, Start>,
    /// The agents whose start only waits for an offer.
    due: BTreeSet<AgentId>,
    in_progress: BTreeMap<AgentId, StartTask>,
    /// An offer was passed over because of [`MAX_IN_PROGRESS`].
    throttled: bool,
}

struct Start {
    backoff: Backoff,
    backing_off: bool,
    /// When the last start task finished, for as long as its executor is thought to run.
    started_at: Option<Instant>,
}

struct StartTask {
    id: TaskId,
    /// The offers of its launch. They are declined later, in case the `ACCEPT` was lost.
    offers: Vec<OfferId>,
    deadline: Instant,
}

/// What has become of a start when its timer fires.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum StartTimeout {
    BackoffOver,
    NotOffered,
    /// The task has been killed, and counts as failed.
    TaskOverdue(TaskId),
}

impl Starts {
    pub(super) fn due(&self) -> &BTreeSet<AgentId> {
        &self.due
    }

    pub(super) fn task_on(&self, agent: &AgentId) -> Option<&TaskId> {
        self.in_progress.get(agent).map(|task| &task.id)
    }

    /// The agent needs an executor. Returns whether its start has just become due.
    pub(super) fn request(&mut self, now: Instant, agent: &AgentId, out: &mut Outbox) -> bool {
        if self.due.contains(agent) || self.in_progress.contains_key(agent) {
            return false;
        }
        let has_lasted = |start: &Start| start.started_at.is_some_and(|time| now >= time + BACKOFF_RESET_AFTER);
        let Some(start) = self.by_agent.get_mut(agent).filter(|start| !has_lasted(start)) else {
            self.by_agent.remove(agent);
            self.make_due(now, agent, out);
            return true;
        };
        if !start.backing_off {
            (start.backing_off, start.started_at) = (true, None);
            out.timers.set(Timer::Start(agent.clone()), now + start.backoff.next_delay());
        }
        false
    }

    pub(super) fn make_due(&mut self, now: Instant, agent: &AgentId, out: &mut Outbox) {
        self.due.insert(agent.clone());
        out.timers.set(Timer::Start(agent.clone()), now + OFFER_TIMEOUT);
    }

    /// The agent needs no executor at present, or can have none.
    pub(super) fn cancel(&mut self, agent: &AgentId, out: &mut Outbox) {
        if self.due.remove(agent) {
            out.timers.cancel(&Timer::Start(agent.clone()));
        }
    }

    /// Returns whether the agent's start may be launched now.
    pub(super) fn handle_offer(&mut self, agent: &AgentId, out: &mut Outbox) -> bool {
        out.timers.cancel(&Timer::Start(agent.clone()));
        let is_full = self.in_progress.len() >= MAX_IN_PROGRESS;
        self.throttled |= is_full;
        !is_full
    }

    pub(super) fn handle_launched(
        &mut self,
        now: Instant,
        agent: &AgentId,
        (id, offers): (TaskId, Vec<OfferId>),
        out: &mut Outbox,
    ) {
        self.due.remove(agent);
        self.by_agent.entry(agent.clone()).or_insert(Start { backoff: BACKOFF, backing_off: false, started_at: None });
        self.in_progress.insert(agent.clone(), StartTask { id, offers, deadline: now + TASK_TIMEOUT });
        out.timers.set(Timer::Start(agent.clone()), now + LAUNCH_TIMEOUT);
    }

    /// Returns whether offers that were passed over are now worth asking for again.
    pub(super) fn handle_ended(&mut self, now: Instant, agent: &AgentId, has_started: bool, out: &mut Outbox) -> bool {
        self.in_progress.remove(agent);
        out.timers.cancel(&Timer::Start(agent.clone()));
        if let Some(start) = self.by_agent.get_mut(agent) {
            start.started_at = has_started.then_some(now);
        }
        std::mem::take(&mut self.throttled)
    }

    pub(super) fn handle_timer(&mut self, now: Instant, agent: &AgentId, out: &mut Outbox) -> Option<StartTimeout> {
        if let Some(StartTask { id, offers, deadline }) = self.in_progress.get_mut(agent) {
            if now >= *deadline && out.connected {
                out.call(Kill { task_id: id.clone(), agent_id: Some(agent.clone()), kill_policy: None });
                return Some(StartTimeout::TaskOverdue(id.clone()));
            }
            if !offers.is_empty() {
                out.decline(std::mem::take(offers), Duration::ZERO);
            }
            out.call(Reconcile { tasks: vec![reconcile::Task { task_id: id.clone(), agent_id: Some(agent.clone()) }] });
            out.timers.set(Timer::Start(agent.clone()), now + LAUNCH_TIMEOUT);
            None
        } else if self.by_agent.get_mut(agent).is_some_and(|start| std::mem::take(&mut start.backing_off)) {
            Some(StartTimeout::BackoffOver)
        } else if self.due.contains(agent) && out.connected {
            Some(StartTimeout::NotOffered)
        } else {
            None
        }
    }

    /// The agent has restarted, and may have been put right.
    pub(super) fn reset_backoff(&mut self, agent: &AgentId) {
        self.by_agent.remove(agent);
    }

    /// A start task in progress is left to its reconciliation, which ends it.
    pub(super) fn handle_agent_unlisted(&mut self, agent: &AgentId, out: &mut Outbox) {
        self.by_agent.remove(agent);
        self.cancel(agent, out);
    }
}
