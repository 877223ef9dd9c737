//! The conversation with the agent. The client resubscribes and retries by itself; this says what is unacknowledged.

use std::collections::BTreeMap;

use mesolet_contract::node_name;
use mesolet_proto::client::{self, ExecutorClient, Notice};
use mesolet_proto::v1::executor::event::{Subscribed, Type};
use mesolet_proto::v1::executor::{self, call};
use mesolet_proto::v1::framework_info::capability;
use mesolet_proto::v1::{AgentId, ExecutorId, TaskId, TaskInfo, TaskStatus};
use serde::{Deserialize, Serialize};
use tracing::{debug, error, info, warn};

use crate::cadvisor::{Cadvisor, amounts};
use crate::environment::Environment;
use crate::tasks::{Cause, Dialect, Event, Task};

/// What `SUBSCRIBED` says of the node. It is checkpointed, so that a restarted child need not wait for the agent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Placement {
    pub(crate) node_name: String,
    pub(crate) hostname: String,
    pub(crate) cadvisor: Cadvisor,
}

pub(crate) enum News {
    Subscribed(Placement, Dialect),
    Launch(Box<TaskInfo>),
    LaunchGroup(Vec<TaskInfo>),
    Message(Vec<u8>),
    /// What only the table needs to hear.
    Plain(Event),
}

pub(crate) struct Agent {
    client: ExecutorClient,
    executor: ExecutorId,
    agent: AgentId,
    /// One line in the log for each outage, and not one for each attempt.
    complained: bool,
}

impl Agent {
    pub(crate) fn new(environment: &Environment) -> Result<Self, client::Error> {
        let Environment { framework, executor, agent, endpoint, client, .. } = environment.clone();
        let client = ExecutorClient::new(endpoint, framework, executor.clone(), &client)?;
        Ok(Self { client, executor, agent, complained: false })
    }

    /// Cancel-safe.
    pub(crate) async fn next(&mut self, tasks: &BTreeMap<TaskId, Task>) -> News {
        loop {
            let news = match self.client.next(|| unacknowledged(tasks, &self.executor, &self.agent)).await {
                Notice::Event(event) => self.read(event),
                Notice::Disconnected(error) => Some(self.lost(&error)),
                Notice::Rejected { call, error } => {
                    error!("{error}");
                    // A malformed status would be refused for ever, and would spoil every later SUBSCRIBE.
                    let malformed = call.update.filter(|_| error.status().is_some_and(|status| status == 400));
                    malformed.map(|call::Update { status }| {
                        News::Plain(Event::Acknowledged(status.task_id, status.uuid.unwrap_or_default()))
                    })
                }
            };
            if let Some(news) = news {
                return news;
            }
        }
    }

    fn read(&mut self, event: executor::Event) -> Option<News> {
        Some(match event.r#type() {
            Type::Subscribed => {
                info!("subscribed to the agent");
                self.complained = false;
                subscribed(&event.subscribed?)
            }
            Type::Launch => News::Launch(Box::new(event.launch?.task)),
            Type::LaunchGroup => News::LaunchGroup(event.launch_group?.task_group.tasks),
            Type::Message => News::Message(event.message?.data),
            Type::Kill => {
                let kill = event.kill?;
                let grace = kill.kill_policy.and_then(|policy| policy.grace_period);
                News::Plain(Event::Kill(kill.task_id, grace.map(|grace| grace.to_duration())))
            }
            Type::Acknowledged => event.acknowledged.map(|it| News::Plain(Event::Acknowledged(it.task_id, it.uuid)))?,
            Type::Shutdown => News::Plain(Event::Leave(Cause::Shutdown)),
            Type::Error => {
                self.client.disconnect();
                self.lost(&format_args!("the agent reports an error: {:?}", event.error?.message))
            }
            Type::Heartbeat | Type::Unknown => return None,
        })
    }

    fn lost(&mut self, cause: &dyn std::fmt::Display) -> News {
        match std::mem::replace(&mut self.complained, true) {
            false => warn!("{cause}"),
            true => debug!("{cause}"),
        }
        News::Plain(Event::Disconnected)
    }

    pub(crate) fn update(&mut self, status: TaskStatus) {
        info!(task = %status.task_id, "{} {:?}", status.state().as_str_name(), status.message());
        self.client.send(signed(status, &self.executor));
    }

    pub(crate) fn tell_scheduler(&mut self, data: Vec<u8>) {
        self.client.send(call::Message { data });
    }
}

fn subscribed(Subscribed { executor_info, framework_info, agent_info, .. }: &Subscribed) -> News {
    let has = |wanted| framework_info.capabilities.iter().any(|capability| capability.r#type() == wanted);
    let placement = Placement {
        node_name: node_name(&agent_info.hostname, agent_info.port().try_into().unwrap_or_default()),
        hostname: agent_info.hostname.clone(),
        cadvisor: Cadvisor { agent: amounts(&agent_info.resources), executor: amounts(&executor_info.resources) },
    };
    let dialect =
        Dialect { killing: has(capability::Type::TaskKillingState), dropped: has(capability::Type::PartitionAware) };
    News::Subscribed(placement, dialect)
}

/// The agent drops a staging task that is not listed. It reads only the ID, so the pod is not sent back.
fn unacknowledged(tasks: &BTreeMap<TaskId, Task>, executor: &ExecutorId, agent: &AgentId) -> call::Subscribe {
    let info = |id: &TaskId| TaskInfo { task_id: id.clone(), agent_id: agent.clone(), ..TaskInfo::default() };
    let statuses = tasks.values().flat_map(|task| &task.unacknowledged);
    call::Subscribe {
        unacknowledged_tasks: tasks.iter().filter(|(_, task)| !task.arrived).map(|(id, _)| info(id)).collect(),
        unacknowledged_updates: statuses.map(|status| signed(status.clone(), executor)).collect(),
    }
}

/// The agent does not fill the executor in, and the scheduler needs it to find the sandbox.
fn signed(status: TaskStatus, executor: &ExecutorId) -> call::Update {
    call::Update { status: TaskStatus { executor_id: Some(executor.clone()), ..status } }
}
