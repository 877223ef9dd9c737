//! A model of a master, its agents and their executors, by the rules of real Mesos. It refuses what Mesos would refuse.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use mesolet_contract::{
    Envelope, ExecutorResponse, Request, StatusSummary, StatusUpdate, TaskId, UpgradeState, UpgradeStatus, start, sweep,
};
use mesolet_pod::PodBundle;
use mesolet_proto::resources::Resources;
use mesolet_proto::v1::TaskState::{self, *};
use mesolet_proto::v1::master::response::{get_agents, get_executors};
use mesolet_proto::v1::scheduler::{Call, Event, call, event};
use mesolet_proto::v1::task_status::{Reason, Source};
use mesolet_proto::v1::{AgentId, AgentInfo, ExecutorInfo, FrameworkId, Offer, OfferId, TaskInfo, TaskStatus};

use crate::cluster::past_tasks::PastTask;
use crate::core::AgentList;
use crate::core::tests::{events, resources};

pub(super) const FRAMEWORK: &str = "framework";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum AgentState {
    Up,
    /// It has not reregistered with a new master yet.
    Recovering,
    /// Its pods keep running.
    Unreachable,
    Gone,
}

pub(super) struct FakeTask {
    pub(super) bundle: PodBundle,
    pub(super) bound_by_api: bool,
    pub(super) state: TaskState,
    /// Its containers run.
    pub(super) running: bool,
    pub(super) killed: bool,
    revision: u64,
    resources: Resources,
    /// Only the first is sent, until it is acknowledged.
    pub(super) unacknowledged: VecDeque<TaskStatus>,
}

pub(super) struct FakeAgent {
    pub(super) state: AgentState,
    pub(super) executor: Option<ExecutorInfo>,
    pub(super) tasks: BTreeMap<TaskId, FakeTask>,
    pub(super) offers: BTreeMap<OfferId, Resources>,
    /// The flags that its executor runs with, which differ for each scheduler's generation.
    pub(super) release: Vec<String>,
    total: Resources,
    filter: Option<(Resources, Instant)>,
    /// An executor has exited since the oldest offer. A launch that counts on that executor is then a race, not a bug.
    executor_exited: bool,
}

#[derive(Default)]
pub(super) struct FakeMesos {
    pub(super) agents: BTreeMap<AgentId, FakeAgent>,
    pub(super) subscribed: bool,
    pub(super) suppressed: bool,
    pub(super) events: VecDeque<Event>,
    pub(super) calls: VecDeque<Call>,
    /// The tasks that have run, and where, with the last state of each.
    pub(super) started_tasks: BTreeMap<TaskId, (AgentId, TaskState)>,
    serial: u64,
}

impl FakeAgent {
    fn free(&self) -> Resources {
        let tasks = self.tasks.values().filter(|task| !task.state.is_terminal()).map(|task| &task.resources);
        let executor: Resources = self.executor.iter().flat_map(|info| &info.resources).collect();
        self.total.clone() - executor - tasks.chain(self.offers.values()).sum::<Resources>()
    }
}

impl FakeMesos {
    pub(super) fn add_agent(&mut self) {
        let total = resources("cpus:4;mem:4096;ports:[31000-31009]");
        let (tasks, offers) = (BTreeMap::new(), BTreeMap::new());
        let agent = FakeAgent {
            state: AgentState::Up,
            executor: None,
            tasks,
            offers,
            release: vec![],
            total,
            filter: None,
            executor_exited: false,
        };
        self.agents.insert(AgentId::new(format!("agent{}", self.agents.len())), agent);
    }

    fn send_event(&mut self, event: Event) {
        self.events.extend(self.subscribed.then_some(event));
    }

    pub(super) fn subscribe(&mut self) {
        (self.subscribed, self.suppressed) = (true, false);
        self.send_event(events::subscribed(FRAMEWORK));
    }

    /// Filters are kept, as they are when a scheduler takes over before the master has noticed the last one's end.
    pub(super) fn disconnect(&mut self) {
        self.subscribed = false;
        self.events.clear();
        self.calls.clear();
        self.agents.values_mut().for_each(|agent| agent.offers.clear());
    }

    pub(super) fn allocate(&mut self, now: Instant) {
        let mut offers = Vec::new();
        for (id, agent) in self.agents.iter_mut().filter(|(_, agent)| agent.state == AgentState::Up) {
            let Some(free) = (self.subscribed && !self.suppressed).then(|| agent.free()) else { return };
            if free.is_empty()
                || agent.filter.as_ref().is_some_and(|(refused, end)| now < *end && refused.contains(&free))
            {
                continue;
            }
            self.serial += 1;
            agent.executor_exited &= !agent.offers.is_empty();
            let offer_id = OfferId::new(self.serial.to_string());
            let executor_ids = agent.executor.iter().map(|info| info.executor_id.clone()).collect();
            let (agent_id, hostname, resources) = (id.clone(), id.to_string(), free.to_vec());
            offers.push(Offer {
                id: offer_id.clone(),
                agent_id,
                hostname,
                resources,
                executor_ids,
                ..Offer::default()
            });
            agent.offers.insert(offer_id, free);
        }
        if !offers.is_empty() {
            self.send_event(events::offers(offers));
        }
    }

    pub(super) fn rescind(&mut self, id: &AgentId) {
        for offer_id in std::mem::take(&mut self.agent(id).offers).into_keys() {
            self.send_event(Event { rescind: Some(event::Rescind { offer_id }), ..events::of(event::Type::Rescind) });
        }
    }

    pub(super) fn agent(&mut self, id: &AgentId) -> &mut FakeAgent {
        self.agents.get_mut(id).unwrap()
    }

    pub(super) fn agent_list(&self) -> AgentList {
        let mut agent_list = AgentList::default();
        for (id, agent) in &self.agents {
            agent_list.recovering.extend((agent.state == AgentState::Recovering).then(|| id.clone()));
            if agent.state == AgentState::Up {
                let agent_info = AgentInfo { id: Some(id.clone()), hostname: id.to_string(), ..AgentInfo::default() };
                let total_resources = agent.total.to_vec();
                agent_list.agents.push(get_agents::Agent {
                    agent_info,
                    active: true,
                    total_resources,
                    ..<_>::default()
                });
                let listed = |executor_info| get_executors::Executor { executor_info, agent_id: id.clone() };
                agent_list.executors.extend(agent.executor.clone().map(listed));
            }
        }
        agent_list
    }

    pub(super) fn past_tasks(&self) -> Vec<PastTask> {
        let past = |(task, (agent, state)): (&TaskId, &(AgentId, TaskState))| {
            let is_gone = self.agents[agent].state == AgentState::Gone;
            let end = Some(*state).filter(|state| state.is_terminal()).or(is_gone.then_some(TaskGoneByOperator));
            PastTask {
                task: task.clone(),
                agent: agent.clone(),
                end: end.map(|state| (state, String::new())),
                size: None,
            }
        };
        self.started_tasks.iter().map(past).collect()
    }

    /// A status from the master is sent once, with no UUID.
    fn send_master_status(
        &mut self,
        agent: &AgentId,
        task: mesolet_proto::v1::TaskId,
        state: TaskState,
        reason: Reason,
    ) {
        let (agent_id, source, reason) = (Some(agent.clone()), Some(Source::Master.into()), Some(reason.into()));
        self.send_event(events::update(TaskStatus {
            task_id: task,
            state: state.into(),
            agent_id,
            source,
            reason,
            ..<_>::default()
        }));
    }

    /// A status that the agent repeats until it is acknowledged.
    pub(super) fn send_status(&mut self, agent: &AgentId, id: &TaskId, state: TaskState, source: Source) {
        self.serial += 1;
        if state == TaskRunning || self.started_tasks.contains_key(id) {
            self.started_tasks.insert(id.clone(), (agent.clone(), state));
        }
        let uuid = Some(self.serial.to_string().into_bytes());
        let containers = vec![crate::core::tests::running_container()];
        let summary = (source == Source::Executor && state != TaskStarting)
            .then(|| StatusSummary { containers, ..<_>::default() });
        let status = StatusUpdate { summary, ..StatusUpdate::new(state, "") }.to_status(id.to_mesos());
        let task = self.agent(agent).tasks.get_mut(id).unwrap();
        (task.state, task.running) = (state, state == TaskRunning);
        task.unacknowledged.push_back(TaskStatus {
            uuid,
            agent_id: Some(agent.clone()),
            source: Some(source.into()),
            ..status
        });
        if task.unacknowledged.len() == 1 {
            self.resend_status(agent, id);
        }
    }

    pub(super) fn resend_status(&mut self, agent: &AgentId, id: &TaskId) {
        let agent = &self.agents[agent];
        if let Some(status) = agent.tasks[id].unacknowledged.front().filter(|_| agent.state == AgentState::Up) {
            self.send_event(events::update(status.clone()));
        }
    }

    pub(super) fn live_tasks(&self, agent: &AgentId) -> Vec<TaskId> {
        self.agents[agent]
            .tasks
            .iter()
            .filter(|(_, task)| !task.state.is_terminal())
            .map(|(id, _)| id.clone())
            .collect()
    }

    pub(super) fn end_executor(&mut self, id: &AgentId) {
        let Some(info) = self.agent(id).executor.take() else { return };
        self.agent(id).executor_exited = true;
        self.live_tasks(id).iter().for_each(|task| self.send_status(id, task, TaskFailed, Source::Agent));
        if self.agents[id].state == AgentState::Up {
            self.send_event(events::failure(id, Some(info.executor_id)));
        }
    }

    pub(super) fn set_state(&mut self, id: &AgentId, state: AgentState) {
        let was = std::mem::replace(&mut self.agent(id).state, state);
        self.rescind(id);
        for task in self.live_tasks(id) {
            let (state, reason) = match (was, state) {
                (AgentState::Up, AgentState::Unreachable) => (TaskUnreachable, Reason::AgentRemoved),
                (AgentState::Up, AgentState::Gone) => (TaskGoneByOperator, Reason::AgentRemovedByOperator),
                (AgentState::Unreachable, AgentState::Up) => {
                    (self.agents[id].tasks[&task].state, Reason::AgentReregistered)
                }
                _ => continue,
            };
            self.send_master_status(id, task.to_mesos(), state, reason);
        }
        if matches!(state, AgentState::Unreachable | AgentState::Gone) && was == AgentState::Up {
            self.send_event(events::failure(id, None));
        }
        if state == AgentState::Gone {
            (self.agent(id).tasks, self.agent(id).executor) = (BTreeMap::new(), None);
        }
    }

    pub(super) fn handle_call(&mut self, now: Instant, call: Call) -> Result<(), String> {
        match call.r#type() {
            call::Type::Revive => {
                self.suppressed = false;
                self.agents.values_mut().for_each(|agent| agent.filter = None);
            }
            call::Type::Suppress => self.suppressed = true,
            call::Type::Decline => {
                let call::Decline { offer_ids, filters } = call.decline.unwrap();
                let end = now + Duration::from_secs_f64(filters.unwrap().refuse_seconds());
                for agent in self.agents.values_mut() {
                    let declined: Resources = offer_ids.iter().filter_map(|id| agent.offers.remove(id)).sum();
                    if !declined.is_empty() {
                        agent.filter = Some((declined, end));
                    }
                }
            }
            call::Type::Accept => return self.accept(now, call.accept.unwrap()),
            call::Type::Acknowledge => self.acknowledge(&call.acknowledge.unwrap()),
            call::Type::Kill => {
                let call::Kill { task_id, agent_id, .. } = call.kill.unwrap();
                let agent = self.agent(agent_id.as_ref().unwrap());
                match agent.tasks.get_mut(&task_id.as_str().parse().unwrap()).filter(|_| agent.state == AgentState::Up)
                {
                    Some(task) => task.killed = true,
                    None => self.reconcile(&agent_id.unwrap(), task_id),
                }
            }
            call::Type::Reconcile => {
                let named = call.reconcile.unwrap().tasks;
                let up = self.agents.iter().filter(|(_, agent)| agent.state == AgentState::Up && named.is_empty());
                let all: Vec<_> =
                    up.flat_map(|(id, agent)| agent.tasks.keys().map(|task| (id.clone(), task.to_mesos()))).collect();
                for (agent, task_id) in named.into_iter().map(|task| (task.agent_id, task.task_id)) {
                    match agent {
                        Some(agent) => self.reconcile(&agent, task_id),
                        None if self.agents.values().any(|agent| agent.state == AgentState::Recovering) => {}
                        None => {
                            let state = TaskState::TaskUnknown.into();
                            self.send_event(events::update(TaskStatus { task_id, state, ..<_>::default() }));
                        }
                    }
                }
                all.into_iter().for_each(|(agent, task)| self.reconcile(&agent, task));
            }
            call::Type::Shutdown => {
                let call::Shutdown { agent_id, executor_id } = call.shutdown.unwrap();
                if self.agents[&agent_id].executor.as_ref().is_some_and(|info| info.executor_id == executor_id) {
                    if !self.live_tasks(&agent_id).is_empty() {
                        return Err(format!("the executor on {agent_id} was shut down though it has tasks"));
                    }
                    self.end_executor(&agent_id);
                }
            }
            call::Type::Message => self.message(call.message.unwrap()),
            other => return Err(format!("{other:?} is no call for a service to make")),
        }
        Ok(())
    }

    fn reconcile(&mut self, id: &AgentId, task: mesolet_proto::v1::TaskId) {
        let agent = &self.agents[id];
        let state = match (agent.state, task.as_str().parse().ok().and_then(|id| agent.tasks.get(&id))) {
            (AgentState::Recovering, _) => return,
            (AgentState::Unreachable, _) => TaskUnreachable,
            (AgentState::Gone, _) => TaskGoneByOperator,
            (AgentState::Up, Some(task)) => task.unacknowledged.front().map_or(task.state, TaskStatus::state),
            (AgentState::Up, None) => TaskGone,
        };
        self.send_master_status(id, task, state, Reason::Reconciliation);
    }

    fn acknowledge(&mut self, call::Acknowledge { agent_id, task_id, uuid }: &call::Acknowledge) {
        let (id, agent) = (task_id.as_str().parse().unwrap(), self.agent(agent_id));
        let Some(task) = agent.tasks.get_mut(&id).filter(|_| agent.state == AgentState::Up) else { return };
        match task.unacknowledged.pop_front_if(|status| status.uuid.as_ref() == Some(uuid)) {
            Some(status) if status.state().is_terminal() => drop(agent.tasks.remove(&id)),
            Some(_) => self.resend_status(agent_id, &id),
            None => {}
        }
    }

    fn message(&mut self, call::Message { agent_id, executor_id, data }: call::Message) {
        let agent = self.agent(&agent_id);
        if agent.state != AgentState::Up || agent.executor.as_ref().is_none_or(|info| info.executor_id != executor_id) {
            return;
        }
        let answer = match Request::decode(&data).unwrap() {
            Request::Configure(settings) => {
                ExecutorResponse::Configured { generation: settings.generation, refusal: None }
            }
            Request::Upgrade { release, begin } => {
                let state = match (agent.release == release.args, begin) {
                    (true, _) => UpgradeState::Current,
                    (false, false) => UpgradeState::Outdated,
                    (false, true) => {
                        agent.release = release.args;
                        UpgradeState::Upgrading
                    }
                };
                let (generation, (version, sha256, detail)) = (release.settings.generation, Default::default());
                ExecutorResponse::UpgradeStatus(UpgradeStatus {
                    generation,
                    version,
                    sha256,
                    state,
                    detail,
                    serves_load_balancers: true,
                })
            }
            Request::Update { task, revision, bundle } => {
                if let Some(task) = agent.tasks.get_mut(&task).filter(|task| task.revision < revision) {
                    (task.bundle, task.revision) = (bundle, revision);
                }
                ExecutorResponse::Updated { task, revision, refusal: None }
            }
        };
        let message = Some(event::Message { agent_id, executor_id, data: answer.encode() });
        self.send_event(Event { message, ..events::of(event::Type::Message) });
    }

    fn accept(&mut self, now: Instant, accept: call::Accept) -> Result<(), String> {
        let tasks: Vec<TaskInfo> =
            accept.operations.into_iter().flat_map(|operation| operation.launch.unwrap().task_infos).collect();
        let id = tasks[0].agent_id.clone();
        let offers: Vec<_> = accept.offer_ids.iter().map(|offer| self.agent(&id).offers.remove(offer)).collect();
        let Some(mut offered) = offers.into_iter().sum::<Option<Resources>>() else {
            tasks
                .into_iter()
                .for_each(|task| self.send_master_status(&id, task.task_id, TaskDropped, Reason::InvalidOffers));
            return Ok(());
        };
        for info in tasks {
            let (agent, executor) = (self.agent(&id), info.executor.unwrap());
            let mut needed = Resources::from(info.resources.clone());
            match &agent.executor {
                None => needed.extend(&executor.resources),
                Some(running) if *running == executor => {}
                Some(_) => return Err(format!("a second executor, or another ExecutorInfo, on {id}")),
            }
            let Some(left) = offered.checked_sub(&needed) else {
                if !agent.executor_exited {
                    return Err(format!("{} takes more than was offered", info.task_id));
                }
                self.send_master_status(&id, info.task_id, TaskError, Reason::TaskInvalid);
                continue;
            };
            offered = left;
            assert_eq!(executor.framework_id, Some(FrameworkId::new(FRAMEWORK)));
            if sweep::is_task(&info.task_id) {
                let is_sweeper = executor.command.iter().flat_map(|it| &it.arguments).any(|arg| arg == sweep::FLAG);
                self.send_master_status(&id, info.task_id, TaskFinished, Reason::Reconciliation);
                if is_sweeper {
                    self.send_event(events::failure(&id, Some(executor.executor_id)));
                }
                continue;
            } else if agent.executor.is_none() {
                agent.release = executor.command.as_ref().unwrap().arguments[2..3].to_vec();
            }
            agent.executor = Some(executor);
            if start::is_task(&info.task_id) {
                self.send_master_status(&id, info.task_id, TaskFinished, Reason::Reconciliation);
                continue;
            }
            let Envelope { bundle, bound_by_api, .. } = Envelope::decode(&info.data.unwrap()).unwrap();
            let (resources, unacknowledged) = (info.resources.into(), VecDeque::new());
            let task = FakeTask {
                bundle,
                bound_by_api,
                state: TaskStaging,
                running: false,
                killed: false,
                revision: 0,
                resources,
                unacknowledged,
            };
            if agent.tasks.insert(info.task_id.as_str().parse().unwrap(), task).is_some() {
                return Err(format!("{} was launched twice", info.task_id));
            }
        }
        self.agent(&id).filter =
            Some((offered, now + Duration::from_secs_f64(accept.filters.unwrap().refuse_seconds())));
        Ok(())
    }
}
