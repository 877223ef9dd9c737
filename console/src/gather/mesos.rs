//! The master and the agents, through their operator APIs.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use futures::{StreamExt, stream};
use mesolet_proto::client::{AgentClient, MasterClient, Settings};
use mesolet_proto::detect::{Endpoint, Masters};
use mesolet_proto::v1::master::response::{GetState, get_agents};
use mesolet_proto::v1::task_status::Reason;
use mesolet_proto::v1::{self, AgentId, AgentInfo, Flag, TaskState, TaskStatus, agent, master};

use super::{in_time, skew};
use crate::SchedulerPlan;
use crate::facts::{Agent, Flags, Master, Trouble};

pub(super) const AGENTS_AT_A_TIME: usize = 64;
const AGENT_PORT: u16 = 5051;

/// The active agents, with the names of their Nodes.
pub(super) type Agents = BTreeMap<AgentId, (String, Option<AgentClient>)>;

pub(super) async fn master(
    plan: &SchedulerPlan,
    (masters, settings): (&Masters, &Settings),
) -> Result<(Master, Agents), Trouble> {
    let client = MasterClient::new(masters.clone(), settings)?;
    let version = in_time(client.call(master::call::Type::GetVersion)).await?.get_version;
    let version = version.ok_or_else(|| Trouble::unanswered(format_args!("{masters} is no Mesos master")))?;
    // It has a longer deadline of its own, for a large cluster.
    let mut state = client.state().await?;
    let flags = in_time(client.call(master::call::Type::GetFlags)).await;
    let mut listed = state.get_agents.take().unwrap_or_default().agents;
    let all = listed.len();
    listed.retain(|agent| plan.agent_selector.admits_agent(&agent.agent_info));
    listed.sort_by_cached_key(|agent| name(&agent.agent_info));

    let launches = last_launches(state, &plan.framework_name);
    let tls = masters.to_string().starts_with("https://") || settings.tls != Default::default();
    let ask = async |listed: get_agents::Agent| {
        let client = agent_client(&listed, tls, settings);
        let id = listed.agent_info.id.clone().unwrap_or_default();
        let agent = Agent {
            ip: address(&listed).map(|address| address.ip()),
            active: listed.active,
            version: listed.version,
            total: listed.total_resources.into(),
            last_launch: launches.get(&id).cloned(),
            ..ask_agent(&listed.agent_info, client.as_ref()).await
        };
        let reached = agent.active.then(|| (id, (agent.name.clone(), client.ok())));
        (agent, reached)
    };
    let (agents, reached): (Vec<_>, Vec<_>) = stream::iter(listed).map(ask).buffered(AGENTS_AT_A_TIME).unzip().await;
    let master = Master {
        version: version.version_info.version,
        flags: flags.map(|answer| by_name(answer.get_flags.unwrap_or_default().flags)),
        skew: in_time(skew(client.date())).await.ok().flatten(),
        passed_over: all - agents.len(),
        agents,
    };
    Ok((master, reached.into_iter().flatten().collect()))
}

/// An agent listens on every address, or else on the one that the machine's name has.
pub(super) async fn own_agent(named: Option<&Endpoint>, settings: &Settings) -> Result<Agent, Trouble> {
    let host = nix::unistd::gethostname().unwrap_or_default().display().to_string();
    let scheme = if settings.tls == Default::default() { "http" } else { "https" };
    let usual = ["127.0.0.1", &host].map(|host| format!("{scheme}://{host}:{AGENT_PORT}").parse().ok());
    let mut trouble = Trouble::unanswered("there is no address to try");
    for endpoint in named.map_or(usual.into(), |named| vec![Some(named.clone())]).into_iter().flatten() {
        let client = AgentClient::new(endpoint, settings)?;
        match in_time(client.call(agent::call::Type::GetAgent)).await {
            Ok(answer) => {
                let info = answer.get_agent.and_then(|it| it.agent_info).unwrap_or_default();
                let version = in_time(client.call(agent::call::Type::GetVersion)).await?.get_version;
                let version = version.unwrap_or_default().version_info.version;
                return Ok(Agent { version, ..ask_agent(&info, Ok(&client)).await });
            }
            Err(refusal) if refusal.status.is_some() => return Err(refusal),
            Err(silence) => trouble = silence,
        }
    }
    Err(trouble)
}

async fn ask_agent(info: &AgentInfo, client: Result<&AgentClient, &Trouble>) -> Agent {
    let (flags, skew) = match client {
        Ok(client) => {
            let (flags, skew) =
                tokio::join!(in_time(client.call(agent::call::Type::GetFlags)), in_time(skew(client.date())));
            (flags.map(|answer| by_name(answer.get_flags.unwrap_or_default().flags)), skew.ok().flatten())
        }
        Err(trouble) => (Err(trouble.clone()), None),
    };
    let total = info.resources.clone().into();
    Agent { name: name(info), ip: None, active: true, version: String::new(), total, flags, skew, last_launch: None }
}

fn name(info: &AgentInfo) -> String {
    mesolet_contract::node_name(&info.hostname, info.port().try_into().unwrap_or_default())
}

fn address(agent: &get_agents::Agent) -> Option<SocketAddr> {
    agent.pid.as_ref()?.rsplit_once('@')?.1.parse().ok()
}

fn agent_client(agent: &get_agents::Agent, tls: bool, settings: &Settings) -> Result<AgentClient, Trouble> {
    let address = v1::Address {
        hostname: Some(agent.agent_info.hostname.clone()),
        ip: address(agent).map(|address| address.ip().to_string()),
        port: agent.agent_info.port(),
    };
    let url = v1::Url { scheme: if tls { "https" } else { "http" }.to_owned(), address, ..v1::Url::default() };
    Ok(AgentClient::new(Endpoint::try_from(&url).map_err(Trouble::unanswered)?, settings)?)
}

fn by_name(flags: Vec<Flag>) -> Flags {
    flags.into_iter().filter_map(|flag| Some((flag.name, flag.value?))).collect()
}

/// For each agent, the newest status of the framework's tasks that shows whether an executor could start.
fn last_launches(state: GetState, framework: &str) -> BTreeMap<AgentId, Result<(), String>> {
    let frameworks = state.get_frameworks.unwrap_or_default().frameworks.into_iter().map(|it| it.framework_info);
    let ours = BTreeSet::from_iter(frameworks.filter(|info| info.name == framework).filter_map(|info| info.id));
    let tasks = state.get_tasks.unwrap_or_default();
    let tasks = tasks.tasks.iter().chain(&tasks.completed_tasks).filter(|task| ours.contains(&task.framework_id));
    let mut statuses: Vec<(&AgentId, &TaskStatus)> =
        tasks.flat_map(|task| task.statuses.iter().map(|status| (&task.agent_id, status))).collect();
    statuses.sort_by(|(_, one), (_, other)| one.timestamp().total_cmp(&other.timestamp()));
    let outcome = |status: &TaskStatus| match (status.state(), status.reason.and_then(|it| it.try_into().ok())) {
        (TaskState::TaskStarting | TaskState::TaskRunning, _) => Some(Ok(())),
        (_, Some(Reason::ContainerLaunchFailed | Reason::ExecutorRegistrationTimeout)) => {
            Some(Err(status.message().to_owned()))
        }
        _ => None,
    };
    statuses.into_iter().filter_map(|(agent, status)| Some((agent.clone(), outcome(status)?))).collect()
}
