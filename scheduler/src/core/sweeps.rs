//! Sweeps: removing the containers that an executor has left on its agent by dying.
//!
//! Usually the executor's warden, a process that outlives it, removes them. If that died too, as in a reboot, the node
//! is *dirty* until the next executor starts there and removes them. If no pod is launched there, the scheduler
//! launches a task with no pod, only to start an executor: the *sweeper*. The same task shows when an agent
//! whose executors kept failing works again.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use mesolet_daemon::Backoff;
use mesolet_proto::v1::task_status::Source;
use mesolet_proto::v1::{AgentId, OfferId, TaskId, TaskState, TaskStatus};
use serde_json::json;

use super::outbox::{Notice, Outbox, Timer};
use super::resources::ResourceRequest;
use super::tasks::{LAUNCH_TIMEOUT, Task};
use crate::policy::Policy;

/// Between attempts. During the first delay a restarted pod may start an executor, which makes the sweep needless.
const BACKOFF: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(300));
/// Enough to outlast a runtime that is slow after a reboot.
const MAX_ATTEMPTS: u32 = 12;
/// How often a postponed sweep is reconsidered, while its agent is unlisted or seems to have an executor.
const RECHECK_INTERVAL: Duration = Duration::from_secs(10);
/// The time for a sweeper to be fetched, wait for any surviving warden, and remove the containers.
const SWEEP_TIMEOUT: Duration = Duration::from_secs(120);
/// Bounded because the list is stored in the journal, which may have to fit a ConfigMap.
const MAX_DIRTY_NODES: usize = 2000;

#[derive(Default)]
pub(super) struct Sweeps {
    /// An agent has an entry from its executor's death until it is known to be clean, or the attempts run out.
    by_agent: BTreeMap<AgentId, Sweep>,
    /// The agents whose sweep only waits for an offer.
    pub(super) due: BTreeSet<AgentId>,
    /// The nodes that may have a dead executor's containers, the latest first. They go by name, since a machine may come
    /// back under another agent ID, and by that ID only if the name is unknown.
    pub(super) dirty_nodes: VecDeque<String>,
    dirty_nodes_changed: bool,
}

struct Sweep {
    backoff: Backoff,
    attempts: u32,
    task: Option<SweepTask>,
}

/// A task in progress, with the offers of its launch. They are declined later, in case the `ACCEPT` was lost.
type SweepTask = (TaskId, Vec<OfferId>);

/// Whether a pod's status shows that its executor died while the pod may have had containers. This is surer than the
/// executor's exit, which Mesos reports only once.
pub(super) fn shows_executor_death(status: &TaskStatus, task: Option<&Task>) -> bool {
    let from_agent = status.source == Some(Source::Agent.into());
    let may_have_run = task.map_or(from_agent, |task| task.launch.started);
    may_have_run
        && match status.state() {
            TaskState::TaskGone | TaskState::TaskLost => status.source != Some(Source::Executor.into()),
            state => from_agent && state == TaskState::TaskFailed,
        }
}

/// The resources of a sweep task or a start task, which are the least that a pod can ask for.
pub(super) fn request(policy: &Policy) -> Option<ResourceRequest> {
    let container = json!({"name": "sweep", "resources": {"requests": {"cpu": "1m", "memory": "1Mi"}}});
    ResourceRequest::new(&serde_json::from_value(json!({"spec": {"containers": [container]}})).ok()?, policy).ok()
}

impl Sweeps {
    pub(super) fn restore_dirty_nodes(&mut self, nodes: Vec<String>) {
        self.dirty_nodes = nodes.into();
    }

    pub(super) fn take_dirty_nodes_changed(&mut self) -> bool {
        std::mem::take(&mut self.dirty_nodes_changed)
    }

    pub(super) fn is_dirty(&self, agent: &AgentId, node: &str) -> bool {
        self.dirty_nodes.iter().any(|dirty| dirty == node || dirty == agent.as_str())
    }

    pub(super) fn is_scheduled(&self, agent: &AgentId) -> bool {
        self.by_agent.contains_key(agent)
    }

    pub(super) fn task_on(&self, agent: &AgentId) -> Option<&TaskId> {
        self.by_agent.get(agent)?.task.as_ref().map(|(id, _)| id)
    }

    fn mark_dirty(&mut self, agent: &AgentId, node: &str) {
        let key = if node.is_empty() { agent.as_str() } else { node };
        if !self.dirty_nodes.iter().any(|dirty| dirty == key) {
            self.dirty_nodes.truncate(MAX_DIRTY_NODES - 1);
            self.dirty_nodes.push_front(key.to_owned());
            self.dirty_nodes_changed = true;
        }
    }

    /// The agent may have a dead executor's containers. `node` is `None` if the agent is not in the registry; it is then
    /// swept when it appears.
    pub(super) fn schedule(&mut self, now: Instant, agent: &AgentId, node: Option<&str>, out: &mut Outbox) {
        self.mark_dirty(agent, node.unwrap_or_default());
        if node.is_some() {
            self.schedule_attempts(now, agent, out);
        }
    }

    /// Starts sweepers on the agent, dirty or not, until one succeeds or the attempts run out.
    pub(super) fn schedule_attempts(&mut self, now: Instant, agent: &AgentId, out: &mut Outbox) {
        if !self.is_scheduled(agent) {
            let mut backoff = BACKOFF;
            out.timers.set(Timer::Sweep(agent.clone()), now + backoff.next_delay());
            self.by_agent.insert(agent.clone(), Sweep { backoff, attempts: 0, task: None });
        }
    }

    /// An executor's kubelet has started on the agent, or an executor has exited cleanly.
    pub(super) fn mark_clean(&mut self, agent: &AgentId, node: &str, out: &mut Outbox) {
        self.dirty_nodes_changed |= self.is_dirty(agent, node);
        self.dirty_nodes.retain(|dirty| dirty != node && dirty != agent.as_str());
        if self.by_agent.remove(agent).is_some() {
            self.due.remove(agent);
            out.timers.cancel(&Timer::Sweep(agent.clone()));
        }
    }

    /// The master has stopped listing the agent. `in_use` says that it had an executor or a task.
    pub(super) fn handle_agent_unlisted(&mut self, agent: &AgentId, node: &str, in_use: bool) {
        self.due.remove(agent);
        if in_use || self.is_scheduled(agent) {
            self.mark_dirty(agent, node);
        }
    }

    pub(super) fn forget_agent(&mut self, agent: &AgentId) {
        self.by_agent.remove(agent);
    }

    /// `can_launch` says that the sweep task needs only an offer. Returns true on a timeout.
    pub(super) fn handle_timer(&mut self, now: Instant, agent: &AgentId, can_launch: bool, out: &mut Outbox) -> bool {
        let Some(sweep) = self.by_agent.get_mut(agent) else { return false };
        match &mut sweep.task {
            Some((_, offers)) if !offers.is_empty() => {
                out.decline(std::mem::take(offers), Duration::ZERO);
                out.timers.set(Timer::Sweep(agent.clone()), now + SWEEP_TIMEOUT);
            }
            Some(_) => return true,
            None if can_launch => _ = self.due.insert(agent.clone()),
            None => self.postpone(now, agent, out),
        }
        false
    }

    /// The agent cannot start a sweeper at present.
    pub(super) fn postpone(&mut self, now: Instant, agent: &AgentId, out: &mut Outbox) {
        self.due.remove(agent);
        out.timers.set(Timer::Sweep(agent.clone()), now + RECHECK_INTERVAL);
    }

    pub(super) fn handle_launched(&mut self, now: Instant, agent: &AgentId, task: SweepTask, out: &mut Outbox) {
        let Some(sweep) = self.by_agent.get_mut(agent) else { return };
        sweep.task = Some(task);
        sweep.attempts += 1;
        self.due.remove(agent);
        out.timers.set(Timer::Sweep(agent.clone()), now + LAUNCH_TIMEOUT);
    }

    pub(super) fn fail(&mut self, now: Instant, agent: &AgentId, node: &str, cause: &str, out: &mut Outbox) {
        let next_step = match self.by_agent.get_mut(agent) {
            Some(sweep) if sweep.attempts < MAX_ATTEMPTS => {
                sweep.task = None;
                out.timers.set(Timer::Sweep(agent.clone()), now + sweep.backoff.next_delay());
                "trying again"
            }
            _ => {
                self.by_agent.remove(agent);
                "it is left to the next executor there"
            }
        };
        if self.is_dirty(agent, node) {
            out.notify(Notice::SweepEnded(node.to_owned(), Some(format!("{cause}; {next_step}"))));
        }
    }
}
