//! The subscription to the Mesos agent. The client resubscribes and retries by itself; this module tells it which tasks
//! and updates are unacknowledged.

use std::collections::BTreeMap;

use mesolet_contract::{DEFAULT_KUBELET_PORT, node_name};
use mesolet_proto::client::{self, ClientEvent, ExecutorClient};
use mesolet_proto::resources::{PORTS, Resources};
use mesolet_proto::v1::executor::event::{Subscribed, Type};
use mesolet_proto::v1::executor::{self, call};
use mesolet_proto::v1::framework_info::capability;
use mesolet_proto::v1::{AgentId, ExecutorId, TaskId, TaskInfo, TaskStatus};
use tracing::{debug, error, info, warn};

use crate::checkpoint::NodeInfo;
use crate::environment::Environment;
use crate::machine::{AgentResources, cpu_and_memory};
use crate::tasks::{Event, FrameworkCapabilities, ShutdownCause, Task};

pub(crate) enum AgentEvent {
    Subscribed(NodeInfo, FrameworkCapabilities),
    Launch(Box<TaskInfo>),
    LaunchGroup(Vec<TaskInfo>),
    Message(Vec<u8>),
    /// An event that goes to the task table unchanged.
    ForTable(Event),
}

pub(crate) struct Agent {
    client: ExecutorClient,
    executor: ExecutorId,
    agent: AgentId,
    /// Only the first failure of an outage is logged as a warning.
    warned_of_outage: bool,
    warned_of_token: bool,
}

impl Agent {
    pub(crate) fn new(environment: &Environment) -> Result<Self, client::Error> {
        let Environment { framework, executor, agent, endpoint, client, .. } = environment.clone();
        let client = ExecutorClient::new(endpoint, framework, executor.clone(), &client)?;
        Ok(Self { client, executor, agent, warned_of_outage: false, warned_of_token: false })
    }

    /// Cancel-safe.
    pub(crate) async fn next(&mut self, tasks: &BTreeMap<TaskId, Task>) -> AgentEvent {
        loop {
            let event = match self.client.next(|| subscribe_call(tasks, &self.executor, &self.agent)).await {
                ClientEvent::Event(event) => self.translate(event),
                ClientEvent::Disconnected(error) => {
                    let is_unauthorized = error.status().is_some_and(|status| status == 401);
                    if is_unauthorized && !std::mem::replace(&mut self.warned_of_token, true) {
                        error!(
                            "the agent refuses the executor: it has another --jwt_secret_key now, or had none before"
                        );
                    }
                    Some(self.handle_disconnect(&error))
                }
                ClientEvent::Rejected { call, error } => {
                    error!("{error}");
                    // A malformed status would be rejected for ever, and fail every SUBSCRIBE, so it is dropped, by
                    // telling the task table that it was acknowledged.
                    let malformed = call.update.filter(|_| error.status().is_some_and(|status| status == 400));
                    let status = malformed.map(|update| update.status);
                    status.map(|it| AgentEvent::ForTable(Event::Acknowledged(it.task_id, it.uuid.unwrap_or_default())))
                }
            };
            if let Some(event) = event {
                return event;
            }
        }
    }

    fn translate(&mut self, event: executor::Event) -> Option<AgentEvent> {
        Some(match event.r#type() {
            Type::Subscribed => {
                info!("subscribed to the agent");
                self.warned_of_outage = false;
                subscribed(&event.subscribed?)
            }
            Type::Launch => AgentEvent::Launch(Box::new(event.launch?.task)),
            Type::LaunchGroup => AgentEvent::LaunchGroup(event.launch_group?.task_group.tasks),
            Type::Message => AgentEvent::Message(event.message?.data),
            Type::Kill => {
                let kill = event.kill?;
                let grace = kill.kill_policy.and_then(|policy| policy.grace_period);
                AgentEvent::ForTable(Event::Kill(kill.task_id, grace.map(|grace| grace.to_duration())))
            }
            Type::Acknowledged => {
                event.acknowledged.map(|it| AgentEvent::ForTable(Event::Acknowledged(it.task_id, it.uuid)))?
            }
            Type::Shutdown => AgentEvent::ForTable(Event::ShutDown(ShutdownCause::Mesos)),
            Type::Error => {
                self.client.disconnect();
                self.handle_disconnect(&format_args!("the agent reports an error: {:?}", event.error?.message))
            }
            Type::Heartbeat | Type::Unknown => return None,
        })
    }

    fn handle_disconnect(&mut self, cause: &dyn std::fmt::Display) -> AgentEvent {
        if std::mem::replace(&mut self.warned_of_outage, true) {
            debug!("{cause}")
        } else {
            warn!("{cause}")
        }
        AgentEvent::ForTable(Event::Disconnected)
    }

    pub(crate) fn send_status(&mut self, status: TaskStatus) {
        info!(task = %status.task_id, "{} {:?}", status.state().as_str_name(), status.message());
        self.client.send(with_executor_id(status, &self.executor));
    }

    pub(crate) fn send_framework_message(&mut self, data: Vec<u8>) {
        self.client.send(call::Message { data });
    }
}

fn subscribed(Subscribed { executor_info, framework_info, agent_info, .. }: &Subscribed) -> AgentEvent {
    let has = |wanted| framework_info.capabilities.iter().any(|capability| capability.r#type() == wanted);
    let node_name = node_name(&agent_info.hostname, agent_info.port().try_into().unwrap_or_default());
    let (agent, executor) = (cpu_and_memory(&agent_info.resources), cpu_and_memory(&executor_info.resources));
    let (hostname, resources) = (agent_info.hostname.clone(), AgentResources { agent, executor });
    let capabilities = FrameworkCapabilities { partition_aware: has(capability::Type::PartitionAware) };
    let ports = Resources::from(&agent_info.resources[..]).ranges(PORTS);
    let declares_kubelet_port = Some(ports.contains(DEFAULT_KUBELET_PORT.into()));
    AgentEvent::Subscribed(NodeInfo { node_name, hostname, resources, declares_kubelet_port }, capabilities)
}

/// The agent drops a staging task that SUBSCRIBE does not list. It reads only the ID, so the pod is not sent back.
fn subscribe_call(tasks: &BTreeMap<TaskId, Task>, executor: &ExecutorId, agent: &AgentId) -> call::Subscribe {
    let info = |id: &TaskId| TaskInfo { task_id: id.clone(), agent_id: agent.clone(), ..TaskInfo::default() };
    let launches = tasks.iter().filter(|(_, task)| !task.launch_acknowledged);
    let statuses = tasks.values().flat_map(|task| &task.unacknowledged);
    call::Subscribe {
        unacknowledged_tasks: launches.map(|(id, _)| info(id)).collect(),
        unacknowledged_updates: statuses.map(|status| with_executor_id(status.clone(), executor)).collect(),
    }
}

/// The agent does not set `executor_id`, and the scheduler needs it to find the sandbox.
fn with_executor_id(status: TaskStatus, executor: &ExecutorId) -> call::Update {
    call::Update { status: TaskStatus { executor_id: Some(executor.clone()), ..status } }
}
