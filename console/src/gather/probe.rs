//! The trial that no reading of flags can replace: a framework with the scheduler's role and credentials, which runs
//! one short task as root on each agent. The task fetches mesolet as an executor would, and examines its node.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use futures::{StreamExt, stream};
use mesolet_contract::{ExecutorSpec, Program, fetch_refusal, sandbox_path};
use mesolet_proto::client::{AgentClient, Notice, SchedulerClient, Settings};
use mesolet_proto::detect::Masters;
use mesolet_proto::resources::{CPUS, MEM, Resources, Scalar};
use mesolet_proto::v1::framework_info::{Capability, capability};
use mesolet_proto::v1::offer::{Operation, operation};
use mesolet_proto::v1::scheduler::call;
use mesolet_proto::v1::{AgentId, FrameworkId, FrameworkInfo, Offer, TaskId, TaskInfo, TaskState, TaskStatus};
use mesolet_scheduler::{Error, Serving, Supply};
use tokio::time::{Instant, timeout_at};

use super::in_time;
use super::mesos::{AGENTS_AT_A_TIME, Agents};
use crate::facts::{Probe, Probed, Trouble};
use crate::{Finding, NodePlan, Report, SchedulerPlan};

const NAME: &str = "mesolet-doctor";
/// The fetched program's pages count against it.
const TASK_MEMORY: Scalar = Scalar::from_whole(128);
const TASK_CPUS: Scalar = Scalar::from_milli(100);

struct Trial<'a> {
    client: SchedulerClient,
    agents: &'a Agents,
    /// The task, less its ID, agent and resources.
    template: TaskInfo,
    /// `None` while it is under way.
    endings: BTreeMap<AgentId, Option<TaskStatus>>,
}

pub(super) async fn run(
    plan: &SchedulerPlan,
    (masters, settings): (&Masters, &Settings),
    agents: &Agents,
    node: &NodePlan,
    patience: Duration,
) -> Result<Probe, Trouble> {
    let mut serving = serve(plan.supply.clone()).await.map_err(Trouble::unanswered)?;
    let client = SchedulerClient::new(masters.clone(), settings)?;
    let mut trial = Trial { client, agents, template: TaskInfo::default(), endings: BTreeMap::new() };
    let subscribe = call::Subscribe { framework_info: framework_info(plan, settings), ..Default::default() };
    let (deadline, mut subscribed) = (Instant::now() + patience, None);
    while subscribed.is_none() || trial.endings.values().flatten().count() < agents.len() {
        let event = match timeout_at(deadline, trial.client.next(|| subscribe.clone())).await {
            Ok(Notice::Event(event)) => event,
            Ok(Notice::Disconnected(error) | Notice::Rejected { error, .. }) => return Err(error.into()),
            Err(_) => break,
        };
        if let Some(error) = event.error {
            return Err(Trouble { status: Some(403), plaintext: false, cause: error.message });
        }
        if let Some(welcome) = event.subscribed {
            let program = serving.program(welcome.master_info.as_ref()).map_err(Trouble::unanswered)?;
            trial.template = template(program.clone(), &welcome.framework_id, node);
            subscribed = Some((welcome.framework_id, program));
        }
        event.offers.into_iter().flat_map(|it| it.offers).for_each(|offer| trial.answer(offer));
        event.update.into_iter().for_each(|update| trial.hear(update.status));
    }
    let (framework, program) = subscribed.ok_or_else(|| Trouble::unanswered("the master did not answer in time"))?;
    trial.client.send(call::Suppress::default());
    _ = tokio::time::timeout(super::PATIENCE, trial.client.flush()).await;

    // An agent forgets the short name of a sandbox with the framework, which ends when `trial` closes its connection.
    let outcome = async |(agent, ending): (&AgentId, &Option<TaskStatus>)| {
        let (name, client) = &agents[agent];
        let probed = match ending {
            None => Probed::Unfinished,
            Some(status) if status.state() != TaskState::TaskFinished => Probed::Failed(failure(status)),
            Some(status) => Probed::Ran(findings(client.as_ref(), &framework, &status.task_id).await),
        };
        (name.clone(), probed)
    };
    let tasks = stream::iter(&trial.endings).map(outcome).buffer_unordered(AGENTS_AT_A_TIME).collect().await;
    let source = match program {
        Program::Installed(path) => path,
        Program::Fetched { executor, .. } => executor.url.split("/sha256/").next().unwrap_or_default().to_owned(),
    };
    Ok(Probe { source, tasks })
}

/// From the scheduler's address if that is free, else from another port of it, else from wherever the master is reached.
async fn serve(supply: Supply) -> Result<Serving, Error> {
    let served = |listen| Supply::Served { listen, advertise: None, helpers: Vec::new() };
    let Supply::Served { listen: Some(address), .. } = supply else { return Serving::start(supply).await };
    for supply in [supply, served(Some(SocketAddr::new(address.ip(), 0)))] {
        match Serving::start(supply).await {
            Err(Error::Listen { .. }) => {}
            other => return other,
        }
    }
    Serving::start(served(None)).await
}

/// With no failover timeout, Mesos removes it and its tasks as soon as this process is gone.
fn framework_info(plan: &SchedulerPlan, settings: &Settings) -> FrameworkInfo {
    use capability::Type::{GpuResources, MultiRole, ReservationRefinement};
    let kinds = [MultiRole, ReservationRefinement].into_iter().chain(plan.use_gpu_agents.then_some(GpuResources));
    FrameworkInfo {
        name: NAME.to_owned(),
        user: "root".to_owned(),
        roles: vec![plan.role.clone()],
        principal: settings.principal().map(str::to_owned),
        capabilities: kinds.map(|kind| Capability { r#type: Some(kind.into()) }).collect(),
        ..FrameworkInfo::default()
    }
}

/// A command task with an executor's program and container.
fn template(mut program: Program, framework: &FrameworkId, node: &NodePlan) -> TaskInfo {
    program.set_cache(false);
    let plan = serde_json::to_string(node).unwrap_or_default();
    let command = program.command(["doctor", "--as-task", &plan].map(str::to_owned));
    let executor =
        ExecutorSpec { program, args: Vec::new(), shutdown_grace: Duration::ZERO }.info(framework, 0, Vec::new());
    TaskInfo { name: NAME.to_owned(), command: Some(command), container: executor.container, ..TaskInfo::default() }
}

impl Trial<'_> {
    fn answer(&mut self, offer: Offer) {
        let (offer_ids, agent_id) = (vec![offer.id], offer.agent_id);
        let wanted = self.agents.contains_key(&agent_id) && !self.endings.contains_key(&agent_id);
        let mut offered = Resources::from(offer.resources);
        let taken = offered.take_scalar(CPUS, TASK_CPUS).zip(offered.take_scalar(MEM, TASK_MEMORY));
        let Some((cpus, memory)) = taken.filter(|_| wanted) else {
            return self.client.send(call::Decline { offer_ids, filters: None });
        };
        let task = TaskInfo {
            task_id: TaskId::new(format!("{NAME}-{}", self.endings.len())),
            agent_id: agent_id.clone(),
            resources: [cpus.to_vec(), memory.to_vec()].concat(),
            ..self.template.clone()
        };
        self.endings.insert(agent_id, None);
        let launch = Some(operation::Launch { task_infos: vec![task] });
        let operations = vec![Operation { r#type: Some(operation::Type::Launch.into()), launch, ..Default::default() }];
        self.client.send(call::Accept { offer_ids, operations, filters: None });
    }

    fn hear(&mut self, status: TaskStatus) {
        let Some(agent_id) = status.agent_id.clone() else { return };
        if status.state().is_terminal() {
            // Unacknowledged, it keeps the agent from forgetting the framework before the task's output is read.
            self.endings.entry(agent_id).and_modify(|ending| *ending = Some(status));
        } else if let Some(uuid) = status.uuid {
            self.client.send(call::Acknowledge { agent_id, task_id: status.task_id, uuid });
        }
    }
}

/// Mesos gives a command's exit code only in words.
fn failure(status: &TaskStatus) -> String {
    let code = status.message().strip_prefix("Command exited with status ").and_then(|code| code.parse::<u8>().ok());
    code.and_then(|code| fetch_refusal(i32::from(code) << 8)).unwrap_or(status.message()).to_owned()
}

/// Mesos's command executor has the task's ID, and may write lines of its own to the same file.
async fn findings(agent: Option<&AgentClient>, framework: &FrameworkId, task: &TaskId) -> Result<Vec<Finding>, String> {
    let path = sandbox_path(framework.as_str(), task.as_str(), "stdout");
    let file = in_time(agent.ok_or("its agent has no address")?.read_file(&path, 0, None)).await;
    let output = file.map_err(|trouble| trouble.cause)?.ok_or("its agent has no such sandbox")?.data;
    let report = output.split(|&byte| byte == b'\n').find_map(|line| serde_json::from_slice::<Report>(line).ok());
    Ok(report.ok_or("it printed no report")?.findings)
}
