//! Clears an agent after an executor that did not exit cleanly. Its warden has most often done so, but if that died
//! too, as in a reboot, only another executor can. Any executor does as it starts; where no pod brings one, a task
//! with no pod does.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use mesolet_contract::{TaskId, sweep};
use mesolet_daemon::Backoff;
use mesolet_proto::v1::task_status::Source;
use mesolet_proto::v1::{self as mesos, AgentId, OfferId, TaskInfo, TaskState, TaskStatus};
use serde_json::json;

use super::agents::Executor;
use super::offers::Lot;
use super::{Core, Notice, Timer, calls};
use crate::place::{Miss, Needs};

/// The first delay lets a pod that is started again bring the executor.
const DELAY: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(300));
/// Enough to outwait a runtime that is slow after a reboot.
const MOST_TRIES: u32 = 12;
/// While the agent is away, or seems to have an executor.
const LOOK_AGAIN: Duration = Duration::from_secs(10);
/// For the fetch, the wait for a warden, and the work.
const PATIENCE: Duration = Duration::from_secs(120);
/// How long an `ACCEPT` that may be lost keeps its offers.
const LAUNCH_PATIENCE: Duration = Duration::from_secs(10);
/// They are stored, in a cluster in a ConfigMap.
const MOST_OWED: usize = 2000;

#[derive(Default)]
pub(super) struct Sweeps {
    /// The agents from which an offer is wanted.
    pub(super) due: BTreeSet<AgentId>,
    /// The nodes that need a sweep, or will when they come back, the latest first. They go by name, since a machine may
    /// come back under another ID, and by their agent's ID only if the name is unknown.
    owed: VecDeque<String>,
    changed: bool,
}

impl Sweeps {
    fn add(&mut self, id: &AgentId, name: &str) {
        let key = if name.is_empty() { id.as_str() } else { name };
        if !self.owed.iter().any(|owed| owed == key) {
            self.owed.truncate(MOST_OWED - 1);
            self.owed.push_front(key.to_owned());
            self.changed = true;
        }
    }

    fn is_owed(&self, id: &AgentId, name: &str) -> bool {
        self.owed.iter().any(|owed| owed == name || owed == id.as_str())
    }

    fn remove(&mut self, id: &AgentId, name: &str) {
        self.changed |= self.is_owed(id, name);
        self.owed.retain(|owed| owed != name && owed != id.as_str());
    }
}

/// An agent has one from its executor's death until it is known to be clear.
pub(super) struct Sweep {
    delay: Backoff,
    tries: u32,
    /// With its offers, until Mesos has answered or they are declined.
    task: Option<(mesos::TaskId, Vec<OfferId>)>,
}

impl Sweep {
    pub(super) fn is_under_way(&self) -> bool {
        self.task.is_some()
    }
}

impl Core {
    /// Takes over what [`Self::owed_sweeps`] gave an earlier scheduler. Each is due once its agent is listed.
    pub(crate) fn recover_sweeps(&mut self, owed: Vec<String>) {
        self.sweeps.owed = owed.into();
    }

    pub(crate) fn owed_sweeps(&self) -> Vec<String> {
        self.sweeps.owed.iter().cloned().collect()
    }

    /// Whether its executor has died, and a sweep is planned or under way.
    pub(crate) fn is_sweeping(&self, id: &AgentId) -> bool {
        self.agents.get(id).is_some_and(|agent| agent.sweep.is_some())
    }

    /// Whether the containers of a dead executor may still run there. That also holds while the agent is away, and after
    /// the last try has failed.
    pub(crate) fn needs_sweep(&self, id: &AgentId, node: &str) -> bool {
        self.sweeps.is_owed(id, node)
    }

    pub(crate) fn take_sweeps_changed(&mut self) -> bool {
        std::mem::take(&mut self.sweeps.changed)
    }

    /// A core that keeps no track of agents is that of `run`, which does not stay for this.
    pub(super) fn suspect(&mut self, now: Instant, id: &AgentId) {
        if !self.surveying.tracks_agents() {
            return;
        }
        self.sweeps.add(id, self.agents.get(id).map_or("", |agent| &agent.node.name));
        if let Some(agent) = self.agents.get_mut(id).filter(|agent| agent.sweep.is_none()) {
            let sweep = agent.sweep.insert(Sweep { delay: DELAY, tries: 0, task: None });
            self.timers.set(Timer::Sweep(id.clone()), now + sweep.delay.next_delay());
        }
    }

    /// An executor's kubelet has started there, or the executor has exited cleanly.
    pub(super) fn acquit(&mut self, id: &AgentId) {
        let Some(agent) = self.agents.get_mut(id) else { return };
        self.sweeps.remove(id, &agent.node.name);
        if agent.sweep.take().is_some() {
            self.sweeps.due.remove(id);
            self.timers.cancel(&Timer::Sweep(id.clone()));
        }
    }

    /// The news of an executor's exit is sent once, but its tasks' statuses until they are acknowledged.
    pub(super) fn suspect_by_status(&mut self, now: Instant, status: &TaskStatus) {
        let (Some(agent), Ok(id)) = (&status.agent_id, status.task_id.as_str().parse::<TaskId>()) else { return };
        let by_agent = status.source == Some(Source::Agent.into());
        let may_have_run = self.tasks.get(&id).map_or(by_agent, |task| task.launch.started);
        let cut_off = match status.state() {
            TaskState::TaskGone | TaskState::TaskLost => status.source != Some(Source::Executor.into()),
            state => by_agent && state == TaskState::TaskFailed,
        };
        if may_have_run && cut_off {
            self.suspect(now, agent);
        }
    }

    pub(super) fn note_departure(&mut self, id: &AgentId) {
        self.sweeps.due.remove(id);
        let used = self.agents.get(id).filter(|it| it.executor.is_some() || it.sweep.is_some() || !it.tasks.is_empty());
        if let Some(agent) = used {
            self.sweeps.add(id, &agent.node.name);
        }
    }

    /// It may take the place of an agent that the master has yet to give up on.
    pub(super) fn note_arrival(&mut self, now: Instant, id: &AgentId) {
        let Some(name) = self.agents.get(id).map(|agent| &agent.node.name) else { return };
        let is_twin =
            |other: &AgentId, agent: &super::Agent| other != id && agent.executor.is_some() && agent.node.name == *name;
        let inherits = self.sweeps.is_owed(id, name)
            || (self.surveying.complete() && self.agents.iter().any(|(other, agent)| is_twin(other, agent)));
        if inherits {
            self.suspect(now, id);
        }
    }

    pub(super) fn sweep_timer(&mut self, now: Instant, id: &AgentId) {
        let Some(agent) = self.agents.get_mut(id) else { return };
        let Some(sweep) = &mut agent.sweep else { return };
        match &mut sweep.task {
            Some((_, offers)) if !offers.is_empty() => {
                let offers = std::mem::take(offers);
                self.timers.set(Timer::Sweep(id.clone()), now + PATIENCE);
                self.call(calls::decline(offers, Duration::ZERO));
            }
            Some(_) => self.sweep_failed(now, id, "Mesos has said nothing of its task".to_owned()),
            None if agent.executor.is_some() || !agent.tasks.is_empty() || agent.listing.is_none() => {
                self.timers.set(Timer::Sweep(id.clone()), now + LOOK_AGAIN);
            }
            None => {
                self.sweeps.due.insert(id.clone());
                self.want_offers(now);
            }
        }
    }

    /// After the pods have had their pick.
    pub(super) fn launch_sweeps(&mut self, now: Instant, lots: &mut BTreeMap<AgentId, Lot>) {
        for id in self.sweeps.due.clone() {
            let Some(lot) = lots.get_mut(&id) else { continue };
            if self.agents.get(&id).is_some_and(|agent| agent.executor.is_none() && !agent.is_in_flux()) {
                self.launch_sweep(now, &id, lot);
            } else {
                self.sweeps.due.remove(&id);
                self.timers.set(Timer::Sweep(id), now + LOOK_AGAIN);
            }
        }
    }

    fn launch_sweep(&mut self, now: Instant, id: &AgentId, lot: &mut Lot) -> Option<()> {
        let (task_id, executor_id) = (sweep::task_id(self.random()), self.random());
        let (agent, framework) = (self.agents.get_mut(id)?, self.framework.as_ref()?);
        let container = json!({"name": "sweep", "resources": {"requests": {"cpu": "1m", "memory": "1Mi"}}});
        let pod = serde_json::from_value(json!({"spec": {"containers": [container]}})).ok()?;
        let claim = Needs::of(&Arc::new(pod), &self.policy).ok()?.claim(&agent.site(), &lot.free, &self.policy).ok()?;
        let mut spec = self.launching.executor.clone();
        spec.program.set_cache(agent.cache_is_usable());
        spec.args.push(sweep::FLAG.to_owned());
        let info = spec.info(framework, executor_id, claim.executor.to_vec());
        let sweep = agent.sweep.as_mut()?;
        (sweep.task, sweep.tries) = (Some((task_id.clone(), lot.ids())), sweep.tries + 1);
        (agent.executor, lot.free) = (Some(Executor::new(&info)), claim.rest.into());
        let (name, agent_id, resources) = (sweep::TASK_NAME.to_owned(), id.clone(), claim.task.into());
        lot.tasks.push(TaskInfo { name, task_id, agent_id, resources, executor: Some(info), ..TaskInfo::default() });
        self.sweeps.due.remove(id);
        self.timers.set(Timer::Sweep(id.clone()), now + LAUNCH_PATIENCE);
        Some(())
    }

    pub(super) fn sweep_status(&mut self, now: Instant, status: &TaskStatus) {
        let Some((id, agent)) = status.agent_id.as_ref().and_then(|id| Some((id, self.agents.get(id)?))) else {
            return;
        };
        let awaited = agent.sweep.iter().flat_map(|sweep| &sweep.task).any(|(task, _)| *task == status.task_id);
        if awaited && status.state() == TaskState::TaskFinished {
            self.notices.push_back(Notice::Swept(agent.node.name.clone(), None));
            self.acquit(id);
        } else if awaited && status.state().is_terminal() {
            self.sweep_failed(now, id, status.message().to_owned());
        }
    }

    fn sweep_failed(&mut self, now: Instant, id: &AgentId, cause: String) {
        let Some(agent) = self.agents.get_mut(id) else { return };
        let Some(sweep) = &mut agent.sweep else { return };
        sweep.task = None;
        // An offer names it if it still runs.
        agent.executor.take_if(|executor| executor.is_sweeper());
        let sequel = if sweep.tries < MOST_TRIES {
            self.timers.set(Timer::Sweep(id.clone()), now + sweep.delay.next_delay());
            "trying again"
        } else {
            agent.sweep = None;
            "it is left to the next executor there"
        };
        self.notices.push_back(Notice::Swept(agent.node.name.clone(), Some(format!("{cause}; {sequel}"))));
    }
}

impl super::Agent {
    fn is_in_flux(&self) -> bool {
        matches!(self.blocked, Some(Miss::ExecutorInFlux | Miss::ExecutorUnlisted))
    }
}
