//! The master and the agents that it lists.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use futures::{StreamExt, stream};
use mesolet_contract::agent_flags::has_isolator;
use mesolet_proto::client::{AgentClient, MasterClient, Settings};
use mesolet_proto::detect::{Endpoint, Masters};
use mesolet_proto::v1::master::response::{GetState, get_agents};
use mesolet_proto::v1::task_status::Reason;
use mesolet_proto::v1::{self, AgentId, Flag, TaskState, TaskStatus, master};

use super::{acls, agent, skew, with_timeout};
use crate::doctor::ClusterCheck;
use crate::doctor::observed::{CollectError, Flags, LaunchResult, ObservedAgent, ObservedMaster};

pub(super) const MAX_CONCURRENT_AGENTS: usize = 64;

/// The agents that the master would offer.
pub(super) type Agents = BTreeMap<AgentId, OfferedAgent>;

pub(super) struct OfferedAgent {
    /// The name of its Node.
    pub name: String,
    pub client: Option<AgentClient>,
    /// The address that it listens on, or else the one that it advertises.
    pub ip: Option<IpAddr>,
    /// Whether it may have the `network/ports` isolator.
    pub may_watch_ports: bool,
}

pub(super) async fn master(
    options: &ClusterCheck,
    (masters, settings): (&Masters, &Settings),
) -> Result<(ObservedMaster, Agents), CollectError> {
    let client = MasterClient::new(masters.clone(), settings)?;
    let version = with_timeout(client.call(master::call::Type::GetVersion)).await?.get_version;
    let version = version.ok_or_else(|| CollectError::NotAMaster(masters.clone()))?;
    // This call has a longer timeout of its own, for a large cluster.
    let mut state = client.state().await?;
    let flags = with_timeout(client.call(master::call::Type::GetFlags)).await;
    let acl_answers = acls::of_master(&client, options, &state, flags.as_ref().err()).await;
    let info = with_timeout(client.call(master::call::Type::GetMaster)).await?.get_master.and_then(|it| it.master_info);
    let mut listed = state.get_agents.take().unwrap_or_default().agents;
    let all = listed.len();
    listed.retain(|agent| options.agent_selector.admits_agent(&agent.agent_info));
    listed.sort_by_cached_key(|agent| agent::name(&agent.agent_info));

    let launches = last_launches(state, &options.framework_name);
    let tls = settings.uses_tls(masters);
    let ask = async |listed: get_agents::Agent| {
        let asked = async { agent::ask(&listed.agent_info, endpoint(&listed, tls)?, settings).await };
        let (observed, client) = match asked.await {
            Ok((observed, client)) => (observed, Some(client)),
            Err(error) => (agent::observed(&listed.agent_info, Err(error)), None),
        };
        let id = listed.agent_info.id.clone().unwrap_or_default();
        let agent = ObservedAgent {
            ip: address(&listed).map(|address| address.ip()),
            active: listed.active,
            version: listed.version,
            total: listed.total_resources.into(),
            last_launch: launches.get(&id).cloned(),
            ..observed
        };
        (agent, (id, client))
    };
    let (agents, clients): (Vec<_>, Vec<_>) =
        stream::iter(listed).map(ask).buffered(MAX_CONCURRENT_AGENTS).unzip().await;
    let master = ObservedMaster {
        version: version.version_info.version,
        flags: flags.map(|answer| by_name(answer.get_flags.unwrap_or_default().flags)),
        skew: with_timeout(skew(client.date())).await.ok().flatten(),
        excluded_agents: all - agents.len(),
        agents,
        region: agent::region(info.and_then(|info| info.domain).as_ref()),
        authenticates_operators: authenticates_operators(masters, settings).await,
        acl_answers,
    };
    let offered =
        master.agents.iter().zip(clients).filter(|(it, _)| it.active && master.withholds(it, options).is_none());
    let offered = Agents::from_iter(offered.map(|(agent, (id, client))| {
        let flags = agent.flags.as_ref().ok();
        let may_watch_ports = flags.is_none_or(|flags| has_isolator(flags, "network/ports"));
        let bound = flags.and_then(|flags| flags.get("ip")?.parse::<IpAddr>().ok()).filter(|ip| !ip.is_unspecified());
        (id, OfferedAgent { name: agent.name.clone(), client, ip: bound.or(agent.ip), may_watch_ports })
    }));
    Ok((master, offered))
}

/// Asks with no credentials.
async fn authenticates_operators(masters: &Masters, settings: &Settings) -> Option<bool> {
    let anonymous = MasterClient::new(masters.clone(), &Settings { auth: None, ..settings.clone() }).ok()?;
    match with_timeout(anonymous.call(master::call::Type::GetHealth)).await {
        Ok(_) => Some(false),
        Err(error) => (error.status() == Some(401)).then_some(true),
    }
}

fn address(agent: &get_agents::Agent) -> Option<SocketAddr> {
    agent.pid.as_ref()?.rsplit_once('@')?.1.parse().ok()
}

fn endpoint(agent: &get_agents::Agent, tls: bool) -> Result<Endpoint, CollectError> {
    let (info, ip) = (&agent.agent_info, address(agent).map(|address| address.ip().to_string()));
    let address = v1::Address { hostname: Some(info.hostname.clone()), ip, port: info.port() };
    Endpoint::new(if tls { "https" } else { "http" }, &address).map_err(CollectError::other)
}

fn by_name(flags: Vec<Flag>) -> Flags {
    flags.into_iter().filter_map(|flag| Some((flag.name, flag.value?))).collect()
}

/// For each agent, the newest status of the framework's tasks that shows whether an executor could start.
fn last_launches(state: GetState, framework: &str) -> BTreeMap<AgentId, LaunchResult> {
    let frameworks = state.get_frameworks.unwrap_or_default().frameworks.into_iter().map(|it| it.framework_info);
    let ours = BTreeSet::from_iter(frameworks.filter(|info| info.name == framework).filter_map(|info| info.id));
    let tasks = state.get_tasks.unwrap_or_default();
    let tasks = tasks.tasks.iter().chain(&tasks.completed_tasks).filter(|task| ours.contains(&task.framework_id));
    let mut statuses = Vec::from_iter(tasks.flat_map(|task| task.statuses.iter().map(move |it| (task, it))));
    statuses.sort_by(|(_, one), (_, other)| one.timestamp().total_cmp(&other.timestamp()));
    let outcome = |task: &v1::Task, status: &TaskStatus| match (
        status.state(),
        status.reason.and_then(|it| it.try_into().ok()),
    ) {
        // A task with no pod has only its last status.
        (TaskState::TaskStarting | TaskState::TaskRunning | TaskState::TaskFinished, _) => Some(LaunchResult::Started),
        (_, Some(Reason::ContainerLaunchFailed | Reason::ExecutorRegistrationTimeout)) => {
            Some(LaunchResult::Failed { message: status.message_without_quoted_task().to_owned() })
        }
        (TaskState::TaskFailed, Some(Reason::ExecutorTerminated)) if task.statuses.len() == 1 => {
            Some(LaunchResult::Exited)
        }
        _ => None,
    };
    statuses.into_iter().filter_map(|(task, status)| Some((task.agent_id.clone(), outcome(task, status)?))).collect()
}
