//! `doctor --probe`: a framework with the scheduler's role and credentials, which runs one short task as root on each
//! agent. The task fetches mesolet as an executor would, and checks its node.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use futures::{StreamExt, stream};
use mesolet_contract::{ExecutorSpec, Program, fetch_check_failure, sandbox_path};
use mesolet_proto::client::{AgentClient, ClientEvent, MasterClient, SchedulerClient, Settings};
use mesolet_proto::detect::Masters;
use mesolet_proto::resources::{CPUS, MEM, PORTS, Resources, Scalar};
use mesolet_proto::v1::environment::Variable;
use mesolet_proto::v1::framework_info::{Capability, capability};
use mesolet_proto::v1::offer::{Operation, operation};
use mesolet_proto::v1::scheduler::call;
use mesolet_proto::v1::task_status::{Reason, Source};
use mesolet_proto::v1::{AgentId, FrameworkId, FrameworkInfo, Offer, TaskId, TaskInfo, TaskState, TaskStatus};
use mesolet_scheduler::{Error, ExecutorProvider, ExecutorSource};
use tokio::time::{Instant, timeout_at};

use super::mesos::{Agents, MAX_CONCURRENT_AGENTS, OfferedAgent};
use super::{TIMEOUT, acls, with_timeout};
use crate::doctor::observed::{CollectError, ProbeResults, ProbeTask};
use crate::doctor::{ClusterCheck, Finding, NodeCheck, Report};

const NAME: &str = "mesolet-doctor";
/// The fetched program's pages count against the task's memory.
const TASK_MEMORY: Scalar = Scalar::from_whole(128);
const TASK_CPUS: Scalar = Scalar::from_milli(100);

struct ProbeFramework<'a> {
    client: SchedulerClient,
    agents: &'a Agents,
    /// The task, without its ID, agent and resources.
    template: TaskInfo,
    /// The terminal status of each agent's task. `None` while the task runs.
    final_statuses: BTreeMap<AgentId, Option<TaskStatus>>,
}

pub(super) async fn run(
    options: &ClusterCheck,
    (masters, settings): (&Masters, &Settings),
    agents: &Agents,
    node: &NodeCheck,
    timeout: Duration,
) -> Result<ProbeResults, CollectError> {
    let mut provider = serve(options.executor_source.clone()).await.map_err(CollectError::other)?;
    let client = SchedulerClient::new(masters.clone(), settings)?;
    let mut prober = ProbeFramework { client, agents, template: TaskInfo::default(), final_statuses: BTreeMap::new() };
    let subscribe = call::Subscribe { framework_info: framework_info(options, settings), ..Default::default() };
    let (deadline, mut subscribed) = (Instant::now() + timeout, None);
    while subscribed.is_none() || prober.final_statuses.values().flatten().count() < agents.len() {
        let event = match timeout_at(deadline, prober.client.next(|| subscribe.clone())).await {
            Ok(ClientEvent::Event(event)) => event,
            Ok(ClientEvent::Disconnected(error) | ClientEvent::Rejected { error, .. }) => return Err(error.into()),
            Err(_) => break,
        };
        if let Some(error) = event.error {
            return Err(CollectError::Dismissed { message: error.message });
        }
        if let Some(subscription) = event.subscribed {
            let program = provider.program(subscription.master_info.as_ref()).map_err(CollectError::other)?;
            prober.template = template(program.clone(), &subscription.framework_id, node);
            subscribed = Some((subscription.framework_id, program));
        }
        event.offers.into_iter().flat_map(|it| it.offers).for_each(|offer| prober.handle_offer(offer));
        if let Some(update) = event.update {
            prober.handle_status(update.status);
        }
    }
    let (framework, program) = subscribed.ok_or(CollectError::Missing("the master did not answer in time"))?;
    prober.client.send(call::Suppress::default());
    _ = tokio::time::timeout(TIMEOUT, prober.client.flush()).await;

    // Read the output while `prober` is still connected: an agent forgets a sandbox's virtual path with its framework.
    let outcome = async |(agent, final_status): (&AgentId, &Option<TaskStatus>)| {
        let OfferedAgent { name, client, .. } = &agents[agent];
        let probed = match final_status {
            None => ProbeTask::Unfinished,
            Some(status) if status.reason == Some(Reason::TaskUnauthorized.into()) => {
                ProbeTask::Unauthorized { by_agent: status.source() != Source::Master }
            }
            Some(status) if status.state() != TaskState::TaskFinished => {
                let known = status.command_exit_code().and_then(|code| fetch_check_failure(i32::from(code) << 8));
                known.map_or_else(|| ProbeTask::Failed(status.message().to_owned()), ProbeTask::NotRun)
            }
            Some(status) => {
                ProbeTask::Ran(findings(client.as_ref(), framework.as_str(), status.task_id.as_str()).await)
            }
        };
        (name.clone(), probed)
    };
    let tasks =
        stream::iter(&prober.final_statuses).map(outcome).buffer_unordered(MAX_CONCURRENT_AGENTS).collect().await;
    let (master, statuses) = (MasterClient::new(masters.clone(), settings)?, prober.final_statuses.values().flatten());
    let acl_answers = acls::of_probe(&master, &framework, &options.role, &Vec::from_iter(statuses)).await;
    let source = match program {
        Program::Installed(path) => path,
        Program::Fetched { executor, .. } => executor.url.split("/sha256/").next().unwrap_or_default().to_owned(),
    };
    Ok(ProbeResults { source, tasks, acl_answers })
}

/// Serves the executor on the scheduler's address if that is free, else on another port of that address, else on the
/// address that routes to the master.
async fn serve(executor_source: ExecutorSource) -> Result<ExecutorProvider, Error> {
    let served = |listen| ExecutorSource::Served { listen, advertise: None, helpers: Vec::new() };
    let ExecutorSource::Served { listen: Some(address), .. } = executor_source else {
        return ExecutorProvider::new(executor_source).await;
    };
    for executor_source in [executor_source, served(Some(SocketAddr::new(address.ip(), 0)))] {
        match ExecutorProvider::new(executor_source).await {
            Err(Error::FetchListen { .. }) => {}
            other => return other,
        }
    }
    ExecutorProvider::new(served(None)).await
}

/// With no failover timeout, Mesos removes the framework and its tasks as soon as this process is gone.
fn framework_info(options: &ClusterCheck, settings: &Settings) -> FrameworkInfo {
    use capability::Type::{GpuResources, MultiRole, RegionAware, ReservationRefinement};
    let asked = [options.use_gpu_agents.then_some(GpuResources), options.use_remote_agents.then_some(RegionAware)];
    let kinds = [MultiRole, ReservationRefinement].into_iter().chain(asked.into_iter().flatten());
    FrameworkInfo {
        name: NAME.to_owned(),
        user: "root".to_owned(),
        roles: vec![options.role.clone()],
        principal: settings.principal().map(str::to_owned),
        capabilities: kinds.map(|kind| Capability { r#type: Some(kind.into()) }).collect(),
        ..FrameworkInfo::default()
    }
}

/// A command task with an executor's program and container.
fn template(mut program: Program, framework: &FrameworkId, node: &NodeCheck) -> TaskInfo {
    program.set_cache(false);
    let options = serde_json::to_string(node).unwrap_or_default();
    let command = program.command(["doctor", "--as-task", &options].map(str::to_owned));
    let executor =
        ExecutorSpec { program, args: Vec::new(), shutdown_grace: Duration::ZERO }.info(framework, 0, Vec::new());
    TaskInfo { name: NAME.to_owned(), command: Some(command), container: executor.container, ..TaskInfo::default() }
}

impl ProbeFramework<'_> {
    fn handle_offer(&mut self, offer: Offer) {
        let (offer_ids, agent_id) = (vec![offer.id], offer.agent_id);
        let wanted = self.agents.contains_key(&agent_id) && !self.final_statuses.contains_key(&agent_id);
        let mut offered = Resources::from(offer.resources);
        let taken = offered.take_scalar(CPUS, TASK_CPUS).zip(offered.take_scalar(MEM, TASK_MEMORY));
        let Some((cpus, memory)) = taken.filter(|_| wanted) else {
            return self.client.send(call::Decline { offer_ids, filters: None });
        };
        let mut task = TaskInfo {
            task_id: TaskId::new(format!("{NAME}-{}", self.final_statuses.len())),
            agent_id: agent_id.clone(),
            resources: [cpus.to_vec(), memory.to_vec()].concat(),
            ..self.template.clone()
        };
        if let OfferedAgent { may_watch_ports: true, ip, .. } = self.agents[&agent_id] {
            give_executor_an_address(&mut task, ip, &mut offered);
        }
        self.final_statuses.insert(agent_id, None);
        let launch = Some(operation::Launch { task_infos: vec![task] });
        let operations = vec![Operation { r#type: Some(operation::Type::Launch.into()), launch, ..Default::default() }];
        self.client.send(call::Accept { offer_ids, operations, filters: None });
    }

    fn handle_status(&mut self, status: TaskStatus) {
        let Some(agent_id) = status.agent_id.clone() else { return };
        if status.state().is_terminal() {
            // Left unacknowledged, the status keeps the agent from forgetting the framework before the task's output is read.
            self.final_statuses.entry(agent_id).and_modify(|final_status| *final_status = Some(status));
        } else if let Some(uuid) = status.uuid {
            self.client.send(call::Acknowledge { agent_id, task_id: status.task_id, uuid });
        }
    }
}

/// Mesos's command executor listens, by default on any free port of every address. `network/ports` kills the task for
/// such a port, and in Clusterd it aborts the agent for such an address.
fn give_executor_an_address(task: &mut TaskInfo, ip: Option<IpAddr>, offered: &mut Resources) {
    let port = offered.ranges(PORTS).numbers().next();
    let taken = port.and_then(|port| offered.take_ranges(PORTS, &(port..=port).into()));
    task.resources.extend(taken.unwrap_or_default().to_vec());
    let variables = &mut task.command.get_or_insert_default().environment.get_or_insert_default().variables;
    for (name, value) in
        [("LIBPROCESS_IP", ip.map(|it| it.to_string())), ("LIBPROCESS_PORT", port.map(|it| it.to_string()))]
    {
        if value.is_some() {
            variables.push(Variable { name: name.to_owned(), value, ..Variable::default() });
        }
    }
}

/// Mesos's command executor has the task's ID, and may write lines of its own to the same file.
async fn findings(agent: Option<&AgentClient>, framework: &str, task: &str) -> Result<Vec<Finding>, CollectError> {
    let agent = agent.ok_or(CollectError::Missing("its agent has no address"))?;
    let file = with_timeout(agent.read_file(&sandbox_path(framework, task, "stdout"), 0, None)).await;
    let output = file?.ok_or(CollectError::Missing("its agent has no such sandbox"))?.data;
    let report = output.split(|&byte| byte == b'\n').find_map(|line| serde_json::from_slice::<Report>(line).ok());
    Ok(report.ok_or(CollectError::Missing("it printed no report"))?.findings)
}
