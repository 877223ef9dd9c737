//! What the core tells its caller.

use std::sync::Arc;

use mesolet_contract::{StatusSummary, StatusUpdate, TaskId};
use mesolet_placement::{Explanation, Node, VolumeBinding};
use mesolet_pod::requests::HostPort;
use mesolet_pod::{PodName, PodUid};
use mesolet_proto::v1::{AgentId, ExecutorId, FrameworkId, TaskState, Url};
use serde::Serialize;

/// Something that the caller may have to store or show. It must do so before it carries out the actions of the same
/// step, so that a launch is on record before Mesos gets it, and a task's end before it is acknowledged.
#[derive(Debug)]
pub(crate) enum Notice {
    Subscribed(FrameworkId),
    /// An agent can take pods, or its node has changed. With an API server this is its Node object.
    AgentAvailable(AgentId, Arc<Node>),
    AgentRemoved(AgentId),
    /// `Core::agent_description` may have changed.
    AgentChanged(AgentId),
    /// The answer to `Core::probe_agent`: the agent is unreachable, or else gone for good.
    AgentAbsent {
        agent: AgentId,
        gone: bool,
    },
    /// A framework message that is no answer to the core. Its sender is not authenticated.
    Message(AgentId, ExecutorId, Vec<u8>),
    /// The pod's nominated node has been set or cleared.
    Nominated(PodUid, Option<AgentId>),
    /// The caller must delete the victim.
    Preempted {
        victim: PodUid,
        by: PodUid,
        agent: AgentId,
    },
    /// An earlier scheduler launched this task, and died before it bound the pod.
    Adopted(Launch),
    /// The reason why a pod has no task has changed.
    Pending(PodUid, PodName, Explanation),
    /// The caller must write these. Their pod is launched once its claims are bound.
    BindVolumes(Vec<VolumeBinding>),
    Launched(Launch, Box<LaunchDetails>),
    StatusUpdate(TaskId, Box<StatusUpdate>),
    /// A task ended before any of its pod ran. The pod will be placed again.
    LaunchFailed {
        task: TaskId,
        message: String,
        /// The cause is not a race, so the same launch would fail again.
        executor_at_fault: bool,
        executor_died: bool,
    },
    /// The pod keeps running, without its latest change.
    UpdateRefused(TaskId, String),
    /// The executor on the named node has not understood a message.
    ExecutorRefused(String, String),
    /// The upgrade of the executor on the named node has a new state, perhaps with a cause.
    UpgradeChanged(String, RolloutState, Option<String>),
    /// Why the named node did not run the executor that it fetched.
    FetchRefused(String, &'static str),
    /// A sweep of the named node has ended, with the cause if it failed.
    SweepEnded(String, Option<String>),
    /// The core has forgotten the pod, and none of it runs. Sent once for every pod.
    Ended(PodUid, Box<Termination>),
    /// After `Core::begin_shutdown`: no task or executor is left.
    ShutDown,
}

/// Everything that a later scheduler needs to recover a task.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Launch {
    pub(crate) task: TaskId,
    pub(crate) agent: AgentId,
    pub(crate) executor: ExecutorId,
    pub(crate) ports: Vec<HostPort>,
    /// The executor has accepted the pod, so its containers may have run.
    pub(crate) started: bool,
}

/// Where a task went and what it took, for logs and for reading its sandbox.
#[derive(Debug)]
pub(crate) struct LaunchDetails {
    pub(crate) node: String,
    pub(crate) agent_url: Option<Url>,
    pub(crate) offered: String,
    pub(crate) taken: String,
}

/// How a pod ended.
#[derive(Clone, Debug)]
pub(crate) struct Termination {
    pub(crate) task: Option<TaskId>,
    pub(crate) state: TaskState,
    pub(crate) message: String,
    /// Present if the executor saw the pod end.
    pub(crate) summary: Option<StatusSummary>,
}

/// How an executor compares with this scheduler's program and settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum RolloutState {
    Unknown,
    Current,
    /// Outdated, and waiting for its turn to upgrade.
    Waiting,
    Upgrading,
    /// It cannot upgrade at present, and is tried again later.
    Blocked,
    RolledBack,
    /// Waiting, while the rollout is halted.
    Halted,
}
