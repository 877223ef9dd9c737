//! What the operator's port says of the cluster and of one pod. Nothing here holds a pod's environment or command.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use jiff::Timestamp;
use mesolet_pod::{PodName, PodUid};
use serde::{Deserialize, Serialize};

/// Of [`Overview`] and [`Why`]. A new field or state needs no new version.
pub(crate) const VERSION: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    #[serde(flatten)]
    pub overview: Overview,
    pub agents: Vec<AgentReport>,
    /// The first few of the pods that need attention.
    pub troubled: Vec<PodReport>,
}

/// Its size does not grow with the cluster.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Overview {
    pub version: u32,
    pub time: Timestamp,
    pub framework: FrameworkReport,
    pub leader: Leader,
    pub pods: BTreeMap<State, usize>,
    pub agent_states: BTreeMap<AgentState, usize>,
    /// How many executors run each version.
    pub executors: BTreeMap<String, usize>,
    /// Over the agents that the master lists.
    pub resources: Allocation,
    /// Why the figures may be incomplete.
    pub problem: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FrameworkReport {
    pub name: String,
    pub id: Option<String>,
    pub role: String,
    pub subscribed: bool,
    /// The leading one, or else `--master`.
    pub master: String,
    pub mesos_version: Option<String>,
    pub mesos_ui: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Leader {
    pub host: String,
    pub version: String,
    pub since: Timestamp,
    pub dashboard: String,
}

/// Cores, and MiB.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Allocation {
    pub cpus: Shares,
    pub mem: Shares,
}

/// Who holds one resource. What is only on offer is free.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Shares {
    pub total: f64,
    /// Its tasks and executors.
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
    pub resources: Allocation,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum AgentState {
    /// The master no longer lists it.
    Unreachable,
    /// The master lists it, and waits for it.
    Disconnected,
    Draining,
    Deactivated,
    Active,
    #[serde(other)]
    Unknown,
}

/// A pod's, with those that most need attention first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Unreachable,
    /// It is tried again and again.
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
#[serde(rename_all = "camelCase")]
pub struct PodReport {
    #[serde(flatten)]
    pub name: PodName,
    pub uid: Option<PodUid>,
    #[serde(flatten)]
    pub diagnosis: Diagnosis,
    pub task: Option<TaskReport>,
    /// When it was created, or with no API server when this scheduler first had it.
    pub since: Option<Timestamp>,
    /// What it asks of Mesos, in cores and MiB.
    pub cpus: f64,
    pub mem: f64,
    pub restarts: u32,
    pub start: StartTimes,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TaskReport {
    pub id: String,
    /// Absent once it has ended.
    pub state: Option<String>,
    pub node: String,
    pub agent: String,
    pub executor: Option<String>,
    pub ip: Option<IpAddr>,
}

/// The seconds that each stage of a pod's start took, if it is over and this scheduler saw it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StartTimes {
    /// Until the launch of its task.
    pub offer: Option<f64>,
    /// Until the executor had it.
    pub executor: Option<f64>,
    /// Until it ran: the bind, volumes, the sandbox, pulls and init containers.
    pub containers: Option<f64>,
    pub ready: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Diagnosis {
    pub state: State,
    /// A word for programs, such as `too-large`.
    pub cause: String,
    pub message: String,
    /// The likeliest first. None if nothing is amiss.
    pub fixes: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Why {
    pub version: u32,
    pub pod: PodReport,
    /// By time.
    pub timeline: Vec<Entry>,
    /// What could not be asked.
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// Of the latest repeat.
    pub time: Timestamp,
    pub first: Timestamp,
    pub count: u32,
    pub source: Source,
    pub warning: bool,
    pub reason: String,
    pub container: Option<String>,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    Scheduler,
    /// A status of the pod's task.
    Task,
    Kubelet,
    /// The API server, or a controller.
    #[serde(other)]
    Cluster,
}

impl State {
    pub fn needs_attention(self) -> bool {
        self <= Self::Unready
    }
}

impl StartTimes {
    pub fn stages(&self) -> impl Iterator<Item = (&'static str, f64)> {
        let Self { offer, executor, containers, ready } = *self;
        let all = [("offer", offer), ("executor", executor), ("containers", containers), ("ready", ready)];
        all.into_iter().filter_map(|(stage, seconds)| Some((stage, seconds?)))
    }
}

impl Entry {
    pub(crate) fn new(time: Timestamp, source: Source, warning: bool, reason: &str, message: &str) -> Self {
        let (reason, message) = (reason.to_owned(), message.to_owned());
        Self { time, first: time, count: 1, source, warning, reason, container: None, message }
    }
}

/// As in JSON.
macro_rules! display_in_lowercase {
    ($($name:ty),+) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&format!("{self:?}").to_lowercase())
            }
        }
    )+};
}

display_in_lowercase!(State, AgentState, Source);
