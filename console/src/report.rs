//! The reports on the cluster and on one pod, as they are sent in JSON. None holds a pod's environment or command.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use jiff::Timestamp;
use mesolet_pod::{NamespacedName, PodUid};
pub use mesolet_scheduler::inspect::{StartTimes, TimelineEntry};
use serde::{Deserialize, Serialize};

/// The format version of [`Overview`] and [`WhyReport`]. A new field or state needs no new version.
pub(crate) const VERSION: u32 = 1;

/// What `mesolet status` shows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StatusReport {
    #[serde(flatten)]
    pub overview: Overview,
    pub agents: Vec<AgentReport>,
    /// The first few of the pods that need attention.
    pub troubled: Vec<PodReport>,
}

/// Totals for the cluster. The size of this report does not grow with the cluster.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Overview {
    pub version: u32,
    pub time: Timestamp,
    pub framework: FrameworkReport,
    pub leader: LeaderReport,
    pub pods: BTreeMap<PodHealth, usize>,
    pub agent_states: BTreeMap<AgentState, usize>,
    /// How many executors run each version.
    pub executors: BTreeMap<String, usize>,
    /// Summed over the agents that the master lists.
    pub resources: Allocation,
    /// Why the numbers may be incomplete.
    pub problem: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FrameworkReport {
    pub name: String,
    pub id: Option<String>,
    pub role: String,
    pub subscribed: bool,
    /// The leading master, or else `--master`.
    pub master: String,
    pub mesos_version: Option<String>,
    pub mesos_ui: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LeaderReport {
    pub host: String,
    pub version: String,
    pub since: Timestamp,
    pub dashboard: String,
}

/// `cpus` is in cores, and `mem` in MiB.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Allocation {
    pub cpus: Shares,
    pub mem: Shares,
}

/// Who holds how much of one resource. Resources that are only on offer count as free.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Shares {
    pub total: f64,
    /// Held by mesolet's tasks and executors.
    pub mesolet: f64,
    pub others: f64,
    pub free: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AgentReport {
    pub id: String,
    pub node: String,
    pub state: AgentState,
    pub pods: usize,
    pub executor: Option<String>,
    pub executor_version: Option<String>,
    /// Why its Node is not ready.
    pub not_ready: Option<String>,
    pub resources: Allocation,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum AgentState {
    /// The master no longer lists the agent.
    Unreachable,
    /// The master lists the agent, and waits for it to reconnect.
    Disconnected,
    Draining,
    Deactivated,
    Active,
    #[serde(other)]
    Unknown,
}

/// A pod's overall state. The states that most need attention come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PodHealth {
    Unreachable,
    /// The pod fails, and is being retried.
    Failing,
    Pending,
    Unready,
    Starting,
    Stopping,
    Running,
    Failed,
    Succeeded,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PodReport {
    #[serde(flatten)]
    pub name: NamespacedName,
    pub uid: Option<PodUid>,
    #[serde(flatten)]
    pub diagnosis: Diagnosis,
    pub task: Option<TaskReport>,
    /// When the pod was created, or with no API server when this scheduler first had it.
    pub since: Option<Timestamp>,
    /// What the pod requests from Mesos, in cores and MiB.
    pub cpus: f64,
    pub mem: f64,
    pub restarts: u32,
    pub start: StartTimes,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TaskReport {
    pub id: String,
    /// Absent once the task has ended.
    pub state: Option<String>,
    pub node: String,
    pub agent: String,
    pub executor: Option<String>,
    pub ip: Option<IpAddr>,
    /// What Mesos has allocated to the pod, if that is more than it requests: a task keeps its size when its pod shrinks.
    pub holds: Option<HeldResources>,
}

/// In cores and MiB.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct HeldResources {
    pub cpus: f64,
    pub mem: f64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Diagnosis {
    pub state: PodHealth,
    /// A stable identifier for programs, such as `too-large`.
    pub cause: String,
    pub message: String,
    /// The likeliest fix first. Empty if nothing is wrong.
    pub fixes: Vec<String>,
}

/// What `mesolet why` shows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WhyReport {
    pub version: u32,
    pub pod: PodReport,
    /// Sorted by time.
    pub timeline: Vec<TimelineEntry>,
    /// Remarks on sources that could not be read.
    pub notes: Vec<String>,
}

impl PodHealth {
    pub fn needs_attention(self) -> bool {
        self <= Self::Unready
    }
}

impl fmt::Display for PodHealth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for AgentState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

pub(crate) fn count_by_key<K: Ord>(keys: impl Iterator<Item = K>) -> BTreeMap<K, usize> {
    let mut counts = BTreeMap::new();
    keys.for_each(|key| *counts.entry(key).or_default() += 1);
    counts
}
