//! What is known of each agent and of the executor on it. Offers show only what is free and name executors without
//! describing them, so the rest comes from surveys of the master's operator API.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use mesolet_contract::{TaskId, sweep};
use mesolet_daemon::Backoff;
use mesolet_pod::requests::HostPort;
use mesolet_proto::resources::Resources;
use mesolet_proto::v1::master::response::{get_agents, get_executors};
use mesolet_proto::v1::scheduler::event::Failure;
use mesolet_proto::v1::{AgentId, ExecutorId, ExecutorInfo};

use super::fetches::Fetches;
use super::packed::{Packed, PackedResources};
use super::preempt::Promise;
use super::requests::Unanswered;
use super::rollout::Track;
use super::sweeps::Sweep;
use super::{Action, Core, Life, Notice, Timer, calls};
use crate::place::{Miss, Node, Site};

/// How long offers wait for the first survey of a subscription.
const HOLD: Duration = Duration::from_secs(1);
const SURVEY_FRESHNESS: Duration = Duration::from_secs(30);
const SHUTDOWN_REPEAT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Agent {
    pub(super) node: Arc<Node>,
    pub(super) total: Option<Arc<Resources>>,
    /// What was left of its last offer, unless a task has ended there since.
    pub(super) free: Option<PackedResources>,
    pub(super) last_offered: Option<Instant>,
    /// Why its last offer was of no use to any pod.
    pub(super) blocked: Option<Miss>,
    pub(super) executor: Option<Box<Executor>>,
    pub(super) tasks: BTreeMap<TaskId, Vec<HostPort>>,
    /// Since a pod last ran there. It puts a broken agent last in line.
    pub(super) false_starts: u32,
    pub(super) fetches: Fetches,
    /// Present while the master lists it.
    pub(super) listing: Option<Listing>,
    /// Present while an API server has a Node for it.
    pub(super) registered: Option<Arc<Node>>,
    pub(super) promise: Option<Promise>,
    pub(super) sweep: Option<Sweep>,
}

#[derive(Clone, PartialEq, Eq)]
pub(super) struct Listing {
    pub(super) hostname: String,
    pub(super) ip: Option<IpAddr>,
    pub(super) port: u16,
    pub(super) active: bool,
    /// A survey has covered it, and not just the news that it has joined.
    pub(super) executors_known: bool,
}

pub(super) struct Executor {
    pub(super) id: ExecutorId,
    pub(super) info: Packed<ExecutorInfo>,
    sweeps: bool,
    pub(super) settings: Option<Box<Unanswered>>,
    pub(super) track: Track,
    /// It may have made something on its machine.
    pub(super) has_worked: bool,
    told_to_shut_down: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Survey {
    pub(crate) agents: Vec<get_agents::Agent>,
    /// Those that a new master expects back.
    pub(crate) recovering: Vec<AgentId>,
    /// Of every framework.
    pub(crate) executors: Vec<get_executors::Executor>,
}

pub(super) struct Surveying {
    interval: Option<Duration>,
    under_way: bool,
    /// The one under way may be too old already.
    again: bool,
    /// When the last one ended, and whether it listed every agent.
    last: Option<(Instant, bool)>,
    gap: Backoff,
}

impl Surveying {
    pub(super) fn new(interval: Option<Duration>) -> Self {
        let gap = Backoff::new(Duration::from_millis(500), SURVEY_FRESHNESS);
        Self { interval, under_way: false, again: false, last: None, gap }
    }

    pub(super) fn tracks_agents(&self) -> bool {
        self.interval.is_some()
    }

    pub(super) fn complete(&self) -> bool {
        self.last.is_some_and(|(_, complete)| complete)
    }
}

impl Executor {
    pub(super) fn new(info: &ExecutorInfo) -> Box<Self> {
        let sweeps = info.command.iter().flat_map(|command| &command.arguments).any(|argument| argument == sweep::FLAG);
        let (id, info, track) = (info.executor_id.clone(), Packed::new(info), Track::default());
        Box::new(Self { id, info, sweeps, settings: None, track, has_worked: false, told_to_shut_down: false })
    }

    /// It clears the node and exits, and takes no pod.
    pub(super) fn is_sweeper(&self) -> bool {
        self.sweeps
    }
}

impl Agent {
    /// Whether a task is there, or on its way.
    pub(super) fn is_occupied(&self) -> bool {
        !self.tasks.is_empty() || self.sweep.as_ref().is_some_and(Sweep::is_under_way)
    }

    pub(super) fn site(&self) -> Site<'_> {
        Site { total: self.total.as_deref(), tasks: &self.tasks, has_executor: self.executor.is_some() }
    }
}

impl Core {
    /// A pod with no host port, in a new framework, needs nothing that an offer lacks.
    pub(super) fn restart_surveys(&mut self, now: Instant, returning: bool) {
        let wants_ports = self.pods.values().flat_map(|pod| &pod.prepared).any(|it| !it.needs.ports.is_empty());
        if returning || wants_ports || self.surveying.interval.is_some() {
            self.surveying.gap.reset();
            self.timers.set(Timer::Survey, now);
            self.timers.set(Timer::Hold, now + HOLD);
        }
    }

    /// An agent that has joined may be one that comes back with an executor.
    pub(crate) fn agent_added(&mut self, now: Instant, listed: &get_agents::Agent) {
        self.agent_listed(now, listed);
        self.surveying.gap.reset();
        self.surveying.again = self.surveying.under_way;
        self.want_survey(now);
    }

    pub(crate) fn want_survey(&mut self, now: Instant) {
        if !self.surveying.under_way {
            let gap = self.surveying.gap.clone().next_delay();
            self.timers.set_by(Timer::Survey, self.surveying.last.map_or(now, |(last, _)| last + gap));
        }
    }

    /// Asks for one if not.
    pub(super) fn survey_is_recent(&mut self, now: Instant) -> bool {
        let recent = self.surveying.last.is_some_and(|(last, _)| now < last + SURVEY_FRESHNESS);
        if !recent {
            self.want_survey(now);
        }
        recent
    }

    pub(super) fn survey(&mut self) {
        if self.connected && !std::mem::replace(&mut self.surveying.under_way, true) {
            self.surveying.gap.next_delay();
            self.actions.push(Action::Survey);
        }
    }

    /// `None` if the master did not answer.
    pub(crate) fn surveyed(&mut self, now: Instant, survey: Option<Survey>) {
        self.surveying.under_way = false;
        self.surveying.last = Some((now, survey.as_ref().is_some_and(|survey| survey.recovering.is_empty())));
        self.timers.cancel(&Timer::Hold);
        if let Some(interval) = self.surveying.interval {
            self.timers.set_by(Timer::Survey, now + interval);
            if std::mem::take(&mut self.surveying.again) || survey.is_none() {
                self.want_survey(now);
            }
        }
        if let Some(survey) = survey {
            self.take_in(now, survey);
        }
        self.explain_soon(now);
    }

    fn take_in(&mut self, now: Instant, survey: Survey) {
        let mut listed: BTreeSet<_> = survey.recovering.into_iter().collect();
        let mut executors: BTreeMap<&AgentId, Vec<&ExecutorInfo>> = BTreeMap::new();
        for executor in survey.executors.iter().filter(|it| it.executor_info.framework_id == self.framework) {
            executors.entry(&executor.agent_id).or_default().push(&executor.executor_info);
        }
        // Borrowed: were it freed bit by bit, what is kept would fill its gaps and hold all of its pages.
        for agent in &survey.agents {
            if let Some(id) = self.agent_listed(now, agent) {
                let before = self.agent_facts(&id);
                self.executors_listed(now, &id, executors.remove(&id).unwrap_or_default());
                if agent.drain_info.is_some() {
                    self.shut_down_if_idle(&id);
                }
                if before != self.agent_facts(&id) {
                    self.notices.push_back(Notice::AgentChanged(id.clone()));
                }
                listed.insert(id);
            }
        }
        for id in self.agents.keys().filter(|id| !listed.contains(id)).cloned().collect::<Vec<_>>() {
            self.agent_removed(&id);
        }
        self.totals.forget_unused();
    }

    pub(super) fn agent_listed(&mut self, now: Instant, listed: &get_agents::Agent) -> Option<AgentId> {
        let info = &listed.agent_info;
        let id = info.id.clone()?;
        let (port, before) = (u16::try_from(info.port()).unwrap_or_default(), self.agent_facts(&id));
        self.name_agent(&id, Node::new(&info.hostname, port, &info.attributes, info.domain.as_ref()));
        let agent = self.agents.get_mut(&id)?;
        let address = listed.pid.as_deref().and_then(|pid| pid.rsplit_once('@')?.1.parse::<SocketAddr>().ok());
        let executors_known = agent.listing.as_ref().is_some_and(|listing| listing.executors_known);
        let (hostname, ip) = (info.hostname.clone(), address.map(|address| address.ip()));
        let arrived =
            agent.listing.replace(Listing { hostname, ip, port, active: listed.active, executors_known }).is_none();
        let total = Some(self.totals.share(listed.total_resources.clone()));
        // An offer that was declined because only this tells an undeclared port from a taken one is filtered by now.
        let is_news = std::mem::replace(&mut agent.total, total) != agent.total && agent.free.is_some();
        let mut waiting = self.queue.values().filter_map(|uid| self.pods.get(uid)?.prepared.as_ref().ok());
        if is_news && waiting.any(|it| !it.needs.ports.is_empty()) {
            self.want_offers(now);
        }
        if arrived {
            self.note_arrival(now, &id);
        }
        if before != self.agent_facts(&id) {
            self.notices.push_back(Notice::AgentChanged(id.clone()));
        }
        Some(id)
    }

    fn executors_listed(&mut self, now: Instant, id: &AgentId, listed: Vec<&ExecutorInfo>) {
        let Some(agent) = self.agents.get_mut(id) else { return };
        agent.listing.iter_mut().for_each(|listing| listing.executors_known = true);
        let occupied = agent.is_occupied();
        if let Some(known) = &mut agent.executor {
            if let Some(info) = listed.iter().find(|info| info.executor_id == known.id) {
                return known.info = Packed::new(info);
            } else if listed.is_empty() && occupied {
                // The survey may be older than the launch.
                return;
            }
        }
        agent.executor = listed.into_iter().next().map(Executor::new);
        if let Some(executor) = &mut agent.executor {
            executor.has_worked = !executor.is_sweeper();
            self.surveying.gap.reset();
            if agent.blocked.take_if(|miss| *miss != Miss::NoNode).is_some() {
                self.want_offers(now);
            }
            self.executor_found(now, id);
        }
    }

    pub(super) fn name_agent(&mut self, id: &AgentId, node: Node) {
        let agent = self.agents.entry(id.clone()).or_default();
        if *agent.node != node {
            let node = Arc::new(node);
            agent.node = node.clone();
            self.placer.set_agent(id, Some(node.clone()));
            self.notices.extend(self.membership.is_none().then(|| Notice::Agent(id.clone(), node)));
        }
    }

    /// One with tasks stays until they end: silence is not death.
    pub(crate) fn agent_removed(&mut self, id: &AgentId) {
        if self.agents.get_mut(id).is_some_and(|agent| agent.listing.take().is_some()) {
            self.note_departure(id);
            self.notices.push_back(Notice::AgentChanged(id.clone()));
        }
        if self.agents.get(id).is_some_and(|agent| agent.tasks.is_empty()) && !self.offers.holds(id) {
            self.agents.remove(id);
            self.placer.set_agent(id, None);
            self.notices.push_back(Notice::AgentRemoved(id.clone()));
        }
    }

    pub(super) fn failed(&mut self, now: Instant, failure: Failure) {
        let Some(id) = failure.agent_id else { return };
        let Some(agent) = self.agents.get_mut(&id) else { return };
        agent.free = None;
        if let Some(ended) = failure.executor_id {
            let known = agent.executor.as_ref().filter(|executor| executor.id == ended);
            let (is_known, has_worked) = (known.is_some(), known.is_some_and(|executor| executor.has_worked));
            self.handle_executor_exit(&id, failure.status);
            if has_worked && failure.status == Some(0) {
                self.acquit(&id);
            } else if has_worked {
                self.executor_died(now, &id);
                self.suspect(now, &id);
            }
            self.agents.entry(id.clone()).and_modify(|agent| _ = agent.executor.take_if(|_| is_known));
            self.notices.push_back(Notice::AgentChanged(id));
        } else {
            for task in agent.tasks.keys().cloned().collect::<Vec<_>>() {
                self.doubt(now, &task);
            }
            self.agent_removed(&id);
        }
    }

    /// On a drained agent. The executor would stay for the logs of its finished pods.
    fn shut_down_if_idle(&mut self, id: &AgentId) {
        let idle = self.agents.get(id).filter(|agent| self.membership.is_some() && !agent.is_occupied());
        if let Some(executor) = idle.and_then(|agent| agent.executor.as_ref()) {
            self.call(calls::shutdown(executor.id.clone(), id.clone()));
        }
    }

    pub(super) fn shut_idle_executors_down(&mut self, now: Instant) {
        let mut shutdowns = Vec::new();
        for (id, agent) in self.agents.iter_mut().filter(|(_, agent)| agent.tasks.is_empty()) {
            if let Some(executor) = agent.executor.as_mut().filter(|executor| !executor.told_to_shut_down) {
                executor.told_to_shut_down = true;
                shutdowns.push(calls::shutdown(executor.id.clone(), id.clone()));
                self.timers.set_by(Timer::Retire, now + SHUTDOWN_REPEAT);
            }
        }
        shutdowns.into_iter().for_each(|call| self.call(call));
        if self.pods.is_empty() && self.tasks.is_empty() && self.agents.values().all(|agent| agent.executor.is_none()) {
            self.life = Life::Retired;
            self.notices.push_back(Notice::Retired);
        }
    }

    /// The news of an executor's exit is sent once, and not at all for one that never began: hence the survey.
    pub(super) fn repeat_shutdowns(&mut self, now: Instant) {
        for executor in self.agents.values_mut().filter_map(|agent| agent.executor.as_mut()) {
            executor.told_to_shut_down = false;
        }
        self.want_survey(now);
    }
}
