//! The service tasks on one agent, as their statuses show them.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use mesolet_contract::service::{Fingerprint, ServicePorts};
use mesolet_proto::v1::scheduler::call::{Kill, Reconcile, reconcile};
use mesolet_proto::v1::task_status::Source;
use mesolet_proto::v1::{AgentId, OfferId, TaskId, TaskState, TaskStatus};

use crate::core::outbox::Outbox;
use crate::core::tasks::{LAUNCH_TIMEOUT, is_out_of_contact};

/// Mesos refuses a task with no resources.
pub(super) const TASK_MEBIBYTES: u64 = 1;
/// Between the repeats of a kill or a reconciliation.
pub(super) const REPEAT_INTERVAL: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(super) struct ServiceTasks {
    pub(super) by_id: BTreeMap<TaskId, ServiceTask>,
    /// The master has reported all of them since the agent was last in reach.
    pub(super) are_known: bool,
}

pub(super) struct ServiceTask {
    pub(super) fingerprint: Fingerprint,
    /// `None` for an earlier scheduler's task that matches no request.
    pub(super) ports: Option<ServicePorts>,
    pub(super) phase: TaskPhase,
    /// The offers of its launch, until it has a status. They are declined later, in case the `ACCEPT` was lost.
    offers: Vec<OfferId>,
    /// When to repeat its kill, or to ask about its launch.
    repeat_at: Instant,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum TaskPhase {
    Starting,
    /// The node cannot forward the ports, for this cause. The task runs once it can.
    Waiting(String),
    Running,
    Killed,
}

impl ServiceTask {
    fn new(now: Instant, fingerprint: Fingerprint) -> Self {
        let repeat_at = now + LAUNCH_TIMEOUT;
        Self { fingerprint, ports: None, phase: TaskPhase::Starting, offers: Vec::new(), repeat_at }
    }

    /// [`ServiceTasks::send_due_calls`] then kills it.
    pub(super) fn mark_killed(&mut self, now: Instant) {
        if self.phase != TaskPhase::Killed {
            (self.phase, self.repeat_at) = (TaskPhase::Killed, now);
        }
    }

    pub(super) fn is_settled(&self) -> bool {
        matches!(self.phase, TaskPhase::Waiting(_) | TaskPhase::Running)
    }
}

impl ServiceTasks {
    pub(super) fn handle_launched(&mut self, now: Instant, id: TaskId, ports: ServicePorts, offers: Vec<OfferId>) {
        let task = ServiceTask::new(now, ports.fingerprint());
        self.by_id.insert(id, ServiceTask { ports: Some(ports), offers, ..task });
    }

    /// Returns the task if it has ended, or is out of reach.
    pub(super) fn handle_status(
        &mut self,
        now: Instant,
        fingerprint: Fingerprint,
        status: &TaskStatus,
    ) -> Option<ServiceTask> {
        let state = status.state();
        if state.is_terminal() || is_out_of_contact(state) {
            // An unreachable agent may come back with the task.
            self.are_known &= state.is_terminal() && state != TaskState::TaskLost;
            return self.by_id.remove(&status.task_id);
        }
        let is_new = !self.by_id.contains_key(&status.task_id);
        let task = self.by_id.entry(status.task_id.clone()).or_insert_with(|| ServiceTask::new(now, fingerprint));
        task.offers.clear();
        match (&task.phase, state, status.source()) {
            (TaskPhase::Running | TaskPhase::Killed, ..) => {}
            (_, TaskState::TaskRunning, _) => task.phase = TaskPhase::Running,
            (_, TaskState::TaskStarting, Source::Executor) if !status.message().is_empty() => {
                task.phase = TaskPhase::Waiting(status.message().to_owned());
            }
            // Reconciliation does not say why a task waits, so it is replaced by one that will.
            (_, TaskState::TaskStarting, Source::Master) if is_new => task.mark_killed(now),
            _ => {}
        }
        None
    }

    /// Sends kills, and asks about the launches that are overdue.
    pub(super) fn send_due_calls(&mut self, now: Instant, agent: &AgentId, out: &mut Outbox) {
        for (id, task) in self.by_id.iter_mut().filter(|(_, task)| !task.is_settled() && now >= task.repeat_at) {
            task.repeat_at = now + REPEAT_INTERVAL;
            if !task.offers.is_empty() {
                out.decline(std::mem::take(&mut task.offers), Duration::ZERO);
            }
            if task.phase == TaskPhase::Killed {
                out.call(Kill { task_id: id.clone(), agent_id: Some(agent.clone()), kill_policy: None });
            } else {
                out.call(reconcile_call([(id, agent)]));
            }
        }
    }
}

pub(super) fn reconcile_call<'a>(tasks: impl IntoIterator<Item = (&'a TaskId, &'a AgentId)>) -> Reconcile {
    let task =
        |(id, agent): (&TaskId, &AgentId)| reconcile::Task { task_id: id.clone(), agent_id: Some(agent.clone()) };
    Reconcile { tasks: tasks.into_iter().map(task).collect() }
}
