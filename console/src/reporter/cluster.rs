//! The reports on all pods and agents at one moment, with their totals.

use std::collections::BTreeMap;

use jiff::Timestamp;
use mesolet_scheduler::ConsoleAddress;
use mesolet_scheduler::inspect::{ActivitySeries, AgentSnapshot, ClusterSnapshot, LeaderInfo, PodSnapshot};

use super::allocation::{Amount, FreeCapacity, ListError, MasterListing, Usage};
use super::pod::{self, ReportContext};
use crate::report::{
    AgentReport, AgentState, FrameworkReport, LeaderReport, Overview, PodReport, StatusReport, VERSION, count_by_key,
};

const MAX_TROUBLED_PODS: usize = 10;

/// Where the dashboard's links to sandboxes lead.
#[derive(Clone, Debug)]
pub enum MesosUi {
    /// To the leading master, by the name that it gives itself.
    Leader,
    At(String),
    None,
}

pub(crate) struct ClusterReport {
    pub(crate) overview: Overview,
    pub(crate) activity: ActivitySeries,
    /// Sorted by node name.
    pub(crate) agents: Vec<AgentReport>,
    /// Sorted by state, then by name.
    pub(crate) pods: Vec<PodReport>,
}

/// By agent ID.
type Agents = BTreeMap<String, (AgentReport, Usage)>;

impl ClusterReport {
    pub(super) fn new(
        snapshot: ClusterSnapshot,
        listing: &mut Result<MasterListing, ListError>,
        leader: &LeaderInfo,
        console: &ConsoleAddress,
        mesos_ui: &MesosUi,
    ) -> Self {
        let ClusterSnapshot { framework_id, subscribed, activity, agents, pods } = snapshot;
        let pods = Vec::from_iter(pods.into_iter().map(|pod| (pod::demand(&pod, leader.default_requests), pod)));
        let agents = all_agents(agents, &pods, listing.as_mut().ok());
        let (listing, problem) = (listing.as_ref().ok(), listing.as_ref().err());
        let mut context = ReportContext::new(Timestamp::now(), leader);
        context.offers.subscribed = subscribed;
        context.offers.offered_to_others =
            listing.is_some_and(|it| it.agents.values().any(|agent| agent.offered != Amount::default()));
        let active = agents.values().filter(|(agent, _)| agent.state == AgentState::Active);
        let free = listing.map(|_| FreeCapacity::new(active.map(|(_, usage)| usage.free()).collect()));
        let mut pods = Vec::from_iter(pods.into_iter().map(|(demand, pod)| {
            let agent = pod.live_task().and_then(|task| agents.get(&task.agent)).map(|(agent, _)| agent);
            context.agent_state = agent.map(|agent| agent.state);
            context.offers.has_room = free.as_ref().map(|free| free.fits(demand));
            let mut report = pod::report(pod, demand, &context);
            // An adopted task does not name its executor.
            if let Some((task, agent)) = report.task.as_mut().zip(agent) {
                task.executor = task.executor.take().or_else(|| agent.executor.clone());
            }
            report
        }));
        pods.sort_by(|a, b| (a.diagnosis.state, &a.name).cmp(&(b.diagnosis.state, &b.name)));

        let listed = agents.values().filter(|(agent, _)| agent.state != AgentState::Unreachable);
        let resources = listed.fold(Usage::default(), |sum, (_, usage)| sum.plus(*usage)).report();
        let mut agents = Vec::from_iter(agents.into_values().map(|(agent, _)| agent));
        agents.sort_by(|a, b| a.node.cmp(&b.node));
        let with_executor = agents.iter().filter(|agent| agent.executor.is_some());
        let versions = with_executor.map(|agent| agent.executor_version.as_deref().unwrap_or("unknown").to_owned());

        let master = listing.and_then(|listing| listing.master.as_ref());
        let address = master.and_then(|info| Some(format!("{}:{}", info.hostname.as_ref()?, info.port)));
        let scheme = if leader.mesos_uses_tls { "https" } else { "http" };
        let framework = FrameworkReport {
            name: leader.framework_name.clone(),
            id: framework_id,
            role: leader.role.clone(),
            subscribed,
            mesos_ui: match mesos_ui {
                MesosUi::Leader => address.as_ref().map(|address| format!("{scheme}://{address}")),
                MesosUi::At(url) => Some(url.trim_end_matches('/').to_owned()),
                MesosUi::None => None,
            },
            master: address.unwrap_or_else(|| leader.masters.clone()),
            mesos_version: master.and_then(|info| info.version.clone()),
        };
        let (host, dashboard, since) = (console.host.clone(), console.url.clone(), leader.since);
        let mut problems = leader.missing_acls.messages();
        if let Some(cause) = problem {
            problems.push(format!("the master cannot be asked, so what other frameworks hold counts as free: {cause}"));
        }
        let overview = Overview {
            version: VERSION,
            time: context.now,
            framework,
            leader: LeaderReport { host, version: env!("CARGO_PKG_VERSION").to_owned(), since, dashboard },
            pods: count_by_key(pods.iter().map(|pod| pod.diagnosis.state)),
            agent_states: count_by_key(agents.iter().map(|agent| agent.state)),
            executors: count_by_key(versions),
            resources,
            problem: (!problems.is_empty()).then(|| problems.join(". Also, ")),
        };
        Self { overview, activity, agents, pods }
    }

    pub(crate) fn status(&self) -> StatusReport {
        let troubled = self.pods.iter().take(MAX_TROUBLED_PODS).filter(|pod| pod.diagnosis.state.needs_attention());
        let (overview, agents) = (self.overview.clone(), self.agents.clone());
        StatusReport { overview, agents, troubled: troubled.cloned().collect() }
    }
}

/// The agents that the scheduler knows, and those that the master lists.
fn all_agents(known: Vec<AgentSnapshot>, pods: &[(Amount, PodSnapshot)], master: Option<&mut MasterListing>) -> Agents {
    let blank = |id: &String, node, state| {
        let (id, resources) = (id.clone(), <_>::default());
        AgentReport { id, node, state, pods: 0, executor: None, executor_version: None, not_ready: None, resources }
    };
    let mut agents = BTreeMap::from_iter(known.into_iter().map(|agent| {
        let state = match (agent.listed, &master) {
            (true, _) => AgentState::Active,
            (false, None) => AgentState::Unknown,
            (false, Some(_)) => AgentState::Unreachable,
        };
        let (executor, ours) = agent.executor.map(|(id, share)| (id, Amount::of(&share))).unzip();
        let ours = ours.unwrap_or_default() + Amount { mem: agent.service_memory, ..Amount::default() };
        let usage = Usage { total: Amount::of(&agent.total), ours, ..Usage::default() };
        let report = AgentReport {
            executor,
            executor_version: agent.executor_version,
            not_ready: agent.not_ready,
            ..blank(&agent.id, agent.node, state)
        };
        (agent.id, (report, usage))
    }));
    for (demand, pod) in pods {
        if let Some(task) = pod.live_task()
            && let Some((agent, usage)) = agents.get_mut(&task.agent)
        {
            (agent.pods, usage.ours) = (agent.pods + 1, usage.ours + pod::held(task, *demand));
        }
    }
    for (id, listed) in master.into_iter().flat_map(|master| &mut master.agents) {
        let new = || (blank(id, String::new(), listed.state), Usage::default());
        let (agent, usage) = agents.entry(id.clone()).or_insert_with(new);
        (agent.node, agent.state, *usage) = (listed.node.clone(), listed.state, listed.usage(usage.ours));
    }
    agents.values_mut().for_each(|(agent, usage)| agent.resources = usage.report());
    agents
}

#[cfg(test)]
mod tests {
    use mesolet_contract::TaskId;
    use mesolet_proto::resources::Scalar;
    use mesolet_proto::v1::TaskState;
    use mesolet_scheduler::inspect::{PodStage, TaskSize, TaskSnapshot};

    use super::*;

    #[test]
    fn a_resized_pod_counts_with_the_larger_of_its_task_and_its_requests() {
        let id: TaskId = "default.db-0.5d1040cd-ad59-4404-906b-f64535aac6c4.a483276d.v1".parse().unwrap();
        let (name, state, node) = (id.name().clone(), TaskState::TaskRunning, String::new);
        let size = Some(TaskSize { cpus: Scalar::from_milli(1500), mem: Scalar::from_whole(64) });
        let task = TaskSnapshot {
            id,
            state,
            unreachable: false,
            killing: false,
            agent: "a".into(),
            node: node(),
            executor: String::new(),
            size,
        };
        let pod = PodSnapshot { name, uid: None, pod: None, history: None, stage: PodStage::Launched(task.into()) };
        let agent = AgentSnapshot {
            id: "a".into(),
            node: node(),
            listed: true,
            total: <_>::default(),
            executor: None,
            executor_version: None,
            service_memory: Scalar::from_whole(2),
            not_ready: None,
        };
        let requests = Amount { cpus: Scalar::from_milli(100), mem: Scalar::from_whole(128) };
        let (_, usage) = &all_agents(vec![agent], &[(requests, pod)], None)["a"];
        assert_eq!(usage.ours, Amount { cpus: Scalar::from_milli(1500), mem: Scalar::from_whole(130) });
    }
}
