//! `mesolet doctor`: what would keep pods from running, on a node or as a scheduler sees it, and how to fix it.
//!
//! | module | job |
//! |---|---|
//! | `collect` | Asks the machine, Mesos and the API server. It decides nothing, and only its `probe` changes anything. |
//! | `observed` | What was collected, as plain data, and why something could not be. |
//! | `checks` | Pure. Turns observations into findings. |
//! | `report` | The findings. |

mod checks;
mod collect;
mod observed;
mod report;

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use mesolet_proto::client;
use mesolet_proto::detect::{Endpoint, Masters};
use mesolet_proto::v1::FrameworkId;
use mesolet_scheduler::{AgentSelector, ExecutorSource};
use serde::{Deserialize, Serialize};

use self::report::Findings;
pub use self::report::{Finding, Report, Severity};

/// What a scheduler's settings require of each node. A probe sends it to agents on a command line, so it has no secret.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeCheck {
    pub version: u32,
    pub runtime: mesolet_runtime::RuntimeOptions,
    /// Whether the node's pods come from an API server.
    pub cluster: bool,
    pub api_server: Option<String>,
    /// `None` if the executor is fetched.
    pub executor_path: Option<String>,
    /// The `HOST:PORT` from which the executor is fetched, if that is fixed.
    pub fetch_from: Option<String>,
    pub run_proxy: bool,
    pub proxy_needs_nft: bool,
    pub network_policy: bool,
    pub close_mesos: bool,
    pub proxy_path: Option<PathBuf>,
}

impl Default for NodeCheck {
    fn default() -> Self {
        Self {
            version: 1,
            runtime: mesolet_runtime::RuntimeOptions::default(),
            cluster: true,
            api_server: None,
            executor_path: None,
            fetch_from: None,
            run_proxy: true,
            proxy_needs_nft: false,
            network_policy: true,
            close_mesos: true,
            proxy_path: None,
        }
    }
}

#[derive(Debug)]
pub struct MesosAccess {
    pub masters: Option<Masters>,
    /// The error says which file of credentials cannot be read.
    pub client: Result<client::Settings, Box<dyn std::error::Error + Send + Sync>>,
    /// A node's own agent. By default port 5051 of the machine.
    pub agent: Option<Endpoint>,
    /// The API server's NodePorts, if the operator has named them.
    pub node_ports: Option<PortRange>,
}

/// The settings of the scheduler whose cluster is checked.
#[derive(Debug)]
pub struct ClusterCheck {
    pub mesos: MesosAccess,
    pub node: NodeCheck,
    pub framework_name: String,
    /// On record, or from the running scheduler. A master may hide the framework, so its name is not enough.
    pub framework_id: Option<FrameworkId>,
    pub role: String,
    pub use_gpu_agents: bool,
    pub use_remote_agents: bool,
    pub agent_selector: AgentSelector,
    pub executor_source: ExecutorSource,
    pub kubeconfig: Option<PathBuf>,
    pub namespace: String,
    pub network_features: mesolet_scheduler::NetworkFeatures,
    /// The settings are a running scheduler's, which may be on another machine.
    pub of_running_scheduler: bool,
    /// Run a task on each agent, and wait this long for them.
    pub probe: Option<Duration>,
}

/// Written as `30000-32767`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortRange {
    first: u16,
    last: u16,
}

#[derive(Debug, thiserror::Error)]
#[error("write the first and the last port, as in 30000-30999")]
pub struct InvalidRange;

impl FromStr for PortRange {
    type Err = InvalidRange;

    /// The API server also takes `FIRST+COUNT`, and one port alone.
    fn from_str(text: &str) -> Result<Self, InvalidRange> {
        let port = |text: &str| text.trim().parse::<u16>().or(Err(InvalidRange));
        let (first, last) = match (text.split_once('-'), text.split_once('+')) {
            (Some((first, last)), _) => (port(first)?, port(last)?),
            (_, Some((first, more))) => (port(first)?, port(first)?.checked_add(port(more)?).ok_or(InvalidRange)?),
            _ => (port(text)?, port(text)?),
        };
        if first <= last { Ok(Self { first, last }) } else { Err(InvalidRange) }
    }
}

impl fmt::Display for PortRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.first, self.last)
    }
}

/// Checks this machine as a node. With `mesos`, also checks its agent, and its clock against the master's.
pub async fn check_node(options: &NodeCheck, mesos: Option<&MesosAccess>) -> Report {
    checks::node(options, &collect::node(options, mesos).await)
}

/// Checks Mesos, its agents and the API server, as a scheduler on this machine would find them.
pub async fn check_cluster(options: &ClusterCheck) -> Report {
    checks::cluster(options, &collect::cluster(options).await)
}
