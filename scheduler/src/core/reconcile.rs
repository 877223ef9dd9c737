//! Reconciliation: first the tasks that the core knows, by name, then whatever else the master has.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use mesolet_contract::TaskId;
use mesolet_daemon::Backoff;
use mesolet_proto::v1::scheduler::call::reconcile;

use super::binding::PROBE;
use super::{Core, Timer, calls};

/// Finds what no event told of: strays, and statuses that the master sent only once.
const INTERVAL: Duration = Duration::from_secs(5 * 60);

/// The master says nothing while an agent has yet to rejoin it, which can take minutes.
const STRAY_PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct Reconciling {
    /// Asked about until the master answers, which it does not for an agent that has yet to rejoin it.
    doubted: BTreeSet<TaskId>,
    backoff: Backoff,
    implicit_owed: bool,
}

impl Default for Reconciling {
    fn default() -> Self {
        let backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(30));
        Self { doubted: BTreeSet::new(), backoff, implicit_owed: false }
    }
}

impl Core {
    pub(super) fn restart_reconciliation(&mut self, now: Instant, may_have_tasks: bool) {
        self.timers.set(Timer::ReconcileAll, now + INTERVAL);
        if may_have_tasks {
            let doubted = self.tasks.keys().cloned().collect();
            self.reconciling = Reconciling { doubted, implicit_owed: true, ..Reconciling::default() };
            self.timers.set(Timer::Reconcile, now);
        }
    }

    /// A pod that waits may have a task already, from a scheduler that died before the bind. Offers are not used
    /// until the master has listed its tasks, or the pod would get a second one.
    pub(super) fn await_strays(&mut self, now: Instant) {
        self.timers.set(Timer::Strays, now + STRAY_PATIENCE);
    }

    pub(super) fn doubt(&mut self, now: Instant, id: &TaskId) {
        if self.reconciling.doubted.insert(id.clone()) {
            self.reconciling.backoff.reset();
            self.timers.set(Timer::Reconcile, now);
        }
    }

    pub(super) fn confirm(&mut self, now: Instant, id: &TaskId) {
        if self.reconciling.doubted.remove(id) && self.reconciling.doubted.is_empty() {
            self.timers.set(Timer::Reconcile, now);
        }
    }

    pub(super) fn reconcile(&mut self, now: Instant) {
        if !self.connected {
            return;
        }
        let doubted = self.reconciling.doubted.iter().filter_map(|id| {
            let agent_id = Some(self.tasks.get(id)?.launch.agent.clone());
            Some(reconcile::Task { task_id: id.to_mesos(), agent_id })
        });
        let doubted: Vec<_> = doubted.collect();
        if !doubted.is_empty() {
            self.timers.set(Timer::Reconcile, now + self.reconciling.backoff.next_delay());
            self.call(calls::reconcile(doubted));
        } else if std::mem::take(&mut self.reconciling.implicit_owed) {
            self.call(calls::reconcile(Vec::new()));
            if self.timers.is_set(&Timer::Strays) {
                // The list has no end of its own. The master answers in order, so this marks it.
                self.call(calls::reconcile(vec![reconcile::Task { task_id: PROBE.into(), agent_id: None }]));
            }
        }
    }
}
