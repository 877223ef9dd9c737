//! Task reconciliation: first explicit, for the tasks that the core knows, and then implicit, for any others.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use mesolet_contract::TaskId;
use mesolet_daemon::Backoff;
use mesolet_proto::v1::AgentId;
use mesolet_proto::v1::scheduler::call::{Reconcile, reconcile};

use super::outbox::{Outbox, Timer};
use super::tasks::{Task, TaskTable};

/// An ID that no task has. Reconciling it with an agent's ID makes the master say whether that agent is unreachable or
/// gone. Reconciling it with none marks the end of an implicit reconciliation.
pub(super) const PROBE_TASK: &str = "mesolet-agent-probe";

/// Periodic reconciliation finds tasks that the core does not know, and statuses that the master sent only once.
pub(super) const RECONCILE_INTERVAL: Duration = Duration::from_secs(5 * 60);
const RECONCILE_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(30));
/// How long offers wait for an earlier scheduler's tasks. The master may not answer for minutes while agents
/// reregister.
pub(super) const TASK_LIST_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Reconciler {
    /// The tasks to ask about until the master answers.
    unconfirmed: BTreeMap<TaskId, AgentId>,
    backoff: Backoff,
    implicit_pending: bool,
}

impl Reconciler {
    pub(super) fn new() -> Self {
        Self { unconfirmed: BTreeMap::new(), backoff: RECONCILE_BACKOFF, implicit_pending: false }
    }

    pub(super) fn request_all(&mut self, now: Instant, tasks: &TaskTable, out: &mut Outbox) {
        let unconfirmed = tasks.iter().map(|task| (task.launch.task.clone(), task.launch.agent.clone())).collect();
        *self = Self { unconfirmed, backoff: RECONCILE_BACKOFF, implicit_pending: true };
        out.timers.set(Timer::Reconcile, now);
        out.timers.set(Timer::ReconcileAll, now + RECONCILE_INTERVAL);
    }

    pub(super) fn request<'a>(&mut self, now: Instant, tasks: impl IntoIterator<Item = &'a Task>, out: &mut Outbox) {
        for Task { launch, .. } in tasks {
            if self.unconfirmed.insert(launch.task.clone(), launch.agent.clone()).is_none() {
                self.backoff.reset();
                out.timers.set(Timer::Reconcile, now);
            }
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
            let task = |(id, agent): (TaskId, _)| reconcile::Task { task_id: id.to_mesos(), agent_id: Some(agent) };
            out.call(Reconcile { tasks: self.unconfirmed.clone().into_iter().map(task).collect() });
            out.timers.set(Timer::Reconcile, now + self.backoff.next_delay());
        } else if std::mem::take(&mut self.implicit_pending) {
            out.call(Reconcile { tasks: Vec::new() });
            if out.timers.is_set(&Timer::AwaitTaskList) {
                // Nothing marks the end of the list. The master answers in order, so the probe's answer does.
                send_probe(None, out);
            }
        }
    }
}

/// Reconciles [`PROBE_TASK`].
pub(super) fn send_probe(agent_id: Option<AgentId>, out: &mut Outbox) {
    out.call(Reconcile { tasks: vec![reconcile::Task { task_id: PROBE_TASK.into(), agent_id }] });
}
