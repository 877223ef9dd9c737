//! The whole cluster at one moment, as reports. All who look within a short time share one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use mesolet_contract::DefaultRequests;
use mesolet_pod::{PodExt, PodName};
use mesolet_proto::client::MasterClient;
use tokio::sync::Mutex;

use super::activity::Series;
use super::console::{Refusal, Shared, unavailable};
use super::holdings::{Amount, Holdings, Room, Split};
use super::sighting::{self, Setting, Sighting};
use super::{Inside, MesosUi};
use crate::core::AgentSighting;
use crate::operator::{
    AgentReport, AgentState, FrameworkReport, Leader, Overview, PodReport, State, Status, VERSION, Why,
};
use crate::why::placement::Market;

const SCENE_LIFE: Duration = Duration::from_millis(250);
const HOLDINGS_LIFE: Duration = Duration::from_secs(2);
/// What was slow to get is kept this many times as long, so that onlookers take a bounded share of the scheduler's time
/// and of the master's.
const REST_FACTOR: u32 = 10;
const LONGEST_LIFE: Duration = Duration::from_secs(20);
const TROUBLED_SHOWN: usize = 10;

/// Makes scenes. But for what it keeps of them, nothing in it changes while a scheduler leads.
pub(super) struct Lookout {
    pub(super) framework: String,
    pub(super) role: String,
    pub(super) masters: String,
    pub(super) leader: Leader,
    pub(super) mesos_ui: MesosUi,
    pub(super) defaults: DefaultRequests,
    pub(super) has_api: bool,
    pub(super) tls: bool,
    pub(super) master: MasterClient,
    pub(super) kept: Mutex<Kept>,
}

/// Each with the time until which it serves.
#[derive(Default)]
pub(super) struct Kept {
    scene: Option<(Arc<Scene>, Instant)>,
    holdings: Option<(Result<Holdings, String>, Instant)>,
}

pub(super) struct Scene {
    pub(super) overview: Overview,
    pub(super) activity: Series,
    /// By name.
    pub(super) agents: Vec<AgentReport>,
    /// By state, then by name.
    pub(super) pods: Vec<PodReport>,
}

/// What the loop hands out.
struct Glance {
    id: Option<String>,
    subscribed: bool,
    activity: Series,
    agents: Vec<AgentSighting>,
    pods: Vec<Sighting>,
}

fn until(began: Instant, least: Duration) -> Instant {
    Instant::now() + (began.elapsed() * REST_FACTOR).clamp(least, LONGEST_LIFE)
}

impl Lookout {
    /// The work goes on if the reader leaves, as one who is typing does, so that the next need not begin it again.
    pub(super) async fn scene(self: &Arc<Self>, shared: &Arc<Shared>) -> Result<Arc<Scene>, Refusal> {
        tokio::spawn(self.clone().look(shared.clone())).await.map_err(|error| unavailable(&error.to_string()))?
    }

    async fn look(self: Arc<Self>, shared: Arc<Shared>) -> Result<Arc<Scene>, Refusal> {
        let mut kept = self.kept.lock().await;
        if let Some((scene, _)) = kept.scene.as_ref().filter(|(_, until)| Instant::now() < *until) {
            return Ok(scene.clone());
        }
        let subscribed = shared.ask(|inside| inside.roster.core.is_subscribed()).await?;
        let began = Instant::now();
        let mut holdings = match kept.holdings.take().filter(|(_, until)| began < *until) {
            _ if !subscribed => (Err("the scheduler is not subscribed to it".to_owned()), began),
            Some(holdings) => holdings,
            None => (Holdings::ask(&self.master).await, until(began, HOLDINGS_LIFE)),
        };
        let (began, lookout) = (Instant::now(), self.clone());
        let glance = shared.ask(Glance::of).await?;
        let built = tokio::task::spawn_blocking(move || (lookout.build(glance, &mut holdings.0), holdings)).await;
        let (scene, holdings) = built.map_err(|error| unavailable(&error.to_string()))?;
        let scene = Arc::new(scene);
        *kept = Kept { scene: Some((scene.clone(), until(began, SCENE_LIFE))), holdings: Some(holdings) };
        Ok(scene)
    }

    /// With an API server an earlier pod of the same name is another pod. With none it is an earlier run.
    pub(super) async fn why(self: &Arc<Self>, shared: &Arc<Shared>, name: PodName) -> Result<Option<Why>, Refusal> {
        let scene = self.scene(shared).await?;
        let named = scene.pods.iter().filter(|pod| pod.name == name);
        let live = named.max_by_key(|pod| (pod.diagnosis.state != State::Stopping, pod.since)).cloned();
        let lookout = self.clone();
        let question = move |Inside { history, .. }: &Inside| {
            let gone = || {
                let (uid, course) = history.ended().filter(|(_, it)| it.pod.full_name() == name).last()?;
                let pod = Sighting::gone(uid.clone(), course.clone());
                let demand = pod.demand(lookout.defaults);
                Some(pod.report(demand, &lookout.setting(true, false)))
            };
            let pod = live.or_else(gone)?;
            let timeline = history.timeline(&name, pod.uid.as_ref().filter(|_| lookout.has_api));
            Some(Why { version: VERSION, pod, timeline, notes: Vec::new() })
        };
        shared.ask(question).await
    }

    fn setting(&self, subscribed: bool, offered_to_others: bool) -> Setting<'_> {
        let market = Market { role: &self.role, subscribed, has_room: None, offered_to_others };
        Setting { now: Timestamp::now(), has_api: self.has_api, market, agent: None }
    }

    fn build(&self, glance: Glance, holdings: &mut Result<Holdings, String>) -> Scene {
        let Glance { id, subscribed, activity, agents, pods } = glance;
        let pods = Vec::from_iter(pods.into_iter().map(|pod| (pod.demand(self.defaults), pod)));
        let agents = survey(agents, &pods, holdings.as_mut().ok());
        let listed = || agents.values().filter(|(agent, _)| agent.state != AgentState::Unreachable);
        let active = listed().filter(|(agent, _)| agent.state == AgentState::Active);
        let room = holdings.is_ok().then(|| Room::new(active.map(|(_, split)| split.free()).collect()));
        let on_offer = holdings.iter().flat_map(|it| it.agents.values()).any(|it| it.offered != Amount::default());
        let mut setting = self.setting(subscribed, on_offer);
        let mut pods = Vec::from_iter(pods.into_iter().map(|(demand, pod)| {
            let agent = pod.live_task().and_then(|task| agents.get(&task.agent)).map(|(agent, _)| agent);
            (setting.agent, setting.market.has_room) =
                (agent.map(|it| it.state), room.as_ref().map(|it| it.holds(demand)));
            let mut report = pod.report(demand, &setting);
            // A task that was taken over does not name its executor.
            if let Some((task, agent)) = report.task.as_mut().zip(agent) {
                task.executor = task.executor.take().or_else(|| agent.executor.clone());
            }
            report
        }));
        pods.sort_by(|a, b| (a.diagnosis.state, &a.name).cmp(&(b.diagnosis.state, &b.name)));
        let resources = listed().fold(Split::default(), |sum, (_, split)| sum + *split).report();
        let mut agents = Vec::from_iter(agents.into_values().map(|(agent, _)| agent));
        agents.sort_by(|a, b| a.node.cmp(&b.node));

        let info = holdings.as_ref().ok().and_then(|it| it.master.as_ref());
        let master = info.and_then(|info| Some(format!("{}:{}", info.hostname.as_ref()?, info.port)));
        let scheme = if self.tls { "https" } else { "http" };
        let mesos_ui = match &self.mesos_ui {
            MesosUi::Leader => master.as_ref().map(|master| format!("{scheme}://{master}")),
            MesosUi::At(url) => Some(url.trim_end_matches('/').to_owned()),
            MesosUi::None => None,
        };
        let framework = FrameworkReport {
            name: self.framework.clone(),
            id,
            role: self.role.clone(),
            subscribed,
            master: master.unwrap_or_else(|| self.masters.clone()),
            mesos_version: info.and_then(|info| info.version.clone()),
            mesos_ui,
        };
        let executors = agents.iter().filter(|agent| agent.executor.is_some());
        let overview = Overview {
            version: VERSION,
            time: setting.now,
            framework,
            leader: self.leader.clone(),
            pods: count(pods.iter().map(|pod| pod.diagnosis.state)),
            agent_states: count(agents.iter().map(|agent| agent.state)),
            executors: count(executors.map(|it| it.executor_version.clone().unwrap_or_else(|| "unknown".to_owned()))),
            resources,
            problem: holdings.as_ref().err().map(|cause| {
                format!("the master cannot be asked, so what other frameworks hold counts as free: {cause}")
            }),
        };
        Scene { overview, activity, agents, pods }
    }
}

/// The agents that the core knows and those that the master lists, by ID.
fn survey(
    known: Vec<AgentSighting>,
    pods: &[(Amount, Sighting)],
    holdings: Option<&mut Holdings>,
) -> BTreeMap<String, (AgentReport, Split)> {
    let blank = |id: &String, node, state| {
        let (id, resources) = (id.clone(), <_>::default());
        AgentReport { id, node, state, pods: 0, executor: None, executor_version: None, resources }
    };
    let mut agents = BTreeMap::from_iter(known.into_iter().map(|agent| {
        let state = match (agent.listed, &holdings) {
            (true, _) => AgentState::Active,
            (false, None) => AgentState::Unknown,
            (false, Some(_)) => AgentState::Unreachable,
        };
        let (executor, ours) = agent.executor.map(|(id, share)| (id, Amount::of(&share))).unzip();
        let split =
            Split { total: Amount::of(&agent.total), ours: ours.unwrap_or_default(), others: Amount::default() };
        let report =
            AgentReport { executor, executor_version: agent.executor_version, ..blank(&agent.id, agent.node, state) };
        (agent.id, (report, split))
    }));
    for (demand, pod) in pods {
        if let Some((agent, split)) = pod.live_task().and_then(|task| agents.get_mut(&task.agent)) {
            (agent.pods, split.ours) = (agent.pods + 1, split.ours + *demand);
        }
    }
    for (id, listed) in holdings.into_iter().flat_map(|holdings| &mut holdings.agents) {
        let new = || (blank(id, String::new(), listed.state), Split::default());
        let (agent, split) = agents.entry(id.clone()).or_insert_with(new);
        (agent.node, agent.state, *split) = (listed.node.clone(), listed.state, listed.split(split.ours));
    }
    agents.values_mut().for_each(|(agent, split)| agent.resources = split.report());
    agents
}

pub(super) fn count<K: Ord>(keys: impl Iterator<Item = K>) -> BTreeMap<K, usize> {
    let mut counts = BTreeMap::new();
    keys.for_each(|key| *counts.entry(key).or_default() += 1);
    counts
}

impl Glance {
    fn of(inside: &Inside) -> Self {
        let core = &inside.roster.core;
        Self {
            id: core.framework_id(),
            subscribed: core.is_subscribed(),
            activity: inside.activity.series(Timestamp::now()),
            agents: core.agent_sightings(),
            pods: sighting::all(inside),
        }
    }
}

impl Scene {
    pub(super) fn status(&self) -> Status {
        let troubled = self.pods.iter().take(TROUBLED_SHOWN).filter(|pod| pod.diagnosis.state.needs_attention());
        Status { overview: self.overview.clone(), agents: self.agents.clone(), troubled: troubled.cloned().collect() }
    }
}
