//! Task reconciliation: first explicit, for the tasks that the core knows, and then implicit, for any others.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use mesolet_contract::TaskId;
use mesolet_daemon::Backoff;
use mesolet_proto::v1::AgentId;
use mesolet_proto::v1::scheduler::call::reconcile;

use super::calls;
use super::outbox::{Outbox, Timer};

/// No task has this ID. So the master's answer for it is about the agent that the request names, if any.
pub(super) const PROBE_TASK: &str = "mesolet-agent-probe";

/// Periodic reconciliation finds tasks that the core does not know, and statuses that the master sent only once.
pub(super) const INTERVAL: Duration = Duration::from_secs(5 * 60);
const BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(30));
/// The master does not answer for an agent that has yet to reregister, which can take minutes.
const TASK_LIST_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Reconciler {
    /// The tasks to ask about until the master answers.
    unconfirmed: BTreeMap<TaskId, AgentId>,
    backoff: Backoff,
    implicit_pending: bool,
}

impl Reconciler {
    pub(super) fn new() -> Self {
        Self { unconfirmed: BTreeMap::new(), backoff: BACKOFF, implicit_pending: false }
    }

    pub(super) fn request_all(&mut self, now: Instant, tasks: BTreeMap<TaskId, AgentId>, out: &mut Outbox) {
        *self = Self { unconfirmed: tasks, backoff: BACKOFF, implicit_pending: true };
        out.timers.set(Timer::Reconcile, now);
    }

    pub(super) fn request(&mut self, now: Instant, id: &TaskId, agent: &AgentId, out: &mut Outbox) {
        if self.unconfirmed.insert(id.clone(), agent.clone()).is_none() {
            self.backoff.reset();
            out.timers.set(Timer::Reconcile, now);
        }
    }

    pub(super) fn confirm(&mut self, now: Instant, id: &TaskId, out: &mut Outbox) {
        if self.unconfirmed.remove(id).is_some() && self.unconfirmed.is_empty() {
            out.timers.set(Timer::Reconcile, now);
        }
    }

    pub(super) fn handle_timer(&mut self, now: Instant, out: &mut Outbox) {
        if !out.connected {
            return;
        }
        if !self.unconfirmed.is_empty() {
            let tasks = self.unconfirmed.iter();
            let tasks =
                tasks.map(|(id, agent)| reconcile::Task { task_id: id.to_mesos(), agent_id: Some(agent.clone()) });
            out.call(calls::reconcile(tasks.collect()));
            out.timers.set(Timer::Reconcile, now + self.backoff.next_delay());
        } else if std::mem::take(&mut self.implicit_pending) {
            out.call(calls::reconcile(Vec::new()));
            if out.timers.is_set(&Timer::AwaitTaskList) {
                // Nothing marks the end of the list. The master answers in order, so the probe's answer does.
                probe(None, out);
            }
        }
    }
}

/// Holds offers back until the master has listed its tasks. A waiting pod may already have a task, from a scheduler that
/// died before the bind, and must not get a second one.
pub(super) fn await_task_list(now: Instant, out: &mut Outbox) {
    out.timers.set(Timer::AwaitTaskList, now + TASK_LIST_TIMEOUT);
}

pub(super) fn probe(agent_id: Option<AgentId>, out: &mut Outbox) {
    out.call(calls::reconcile(vec![reconcile::Task { task_id: PROBE_TASK.into(), agent_id }]));
}
