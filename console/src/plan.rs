//! What to look at, and with which settings.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use mesolet_proto::client;
use mesolet_proto::detect::{Endpoint, Masters};
use mesolet_scheduler::{AgentSelector, Supply};
use serde::{Deserialize, Serialize};

/// What a scheduler's settings ask of each node. A probe carries it to agents on a command line, so it holds no secret.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodePlan {
    pub version: u32,
    pub runtime: mesolet_runtime::Options,
    /// Whether its pods come from an API server.
    pub cluster: bool,
    pub api_server: Option<String>,
    /// `None` if the executor is fetched.
    pub executor_path: Option<String>,
    /// `HOST:PORT`, if the executor is fetched from a fixed one.
    pub fetch_from: Option<String>,
    pub run_proxy: bool,
    pub proxy_path: Option<PathBuf>,
}

impl Default for NodePlan {
    fn default() -> Self {
        Self {
            version: 1,
            runtime: mesolet_runtime::Options::default(),
            cluster: true,
            api_server: None,
            executor_path: None,
            fetch_from: None,
            run_proxy: true,
            proxy_path: None,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Mesos {
    pub masters: Option<Masters>,
    /// The error says which file of credentials cannot be read.
    pub client: Result<client::Settings, String>,
    /// A node's own agent. By default port 5051 of the machine.
    pub agent: Option<Endpoint>,
    /// The API server's NodePorts, if the operator has named them.
    pub node_ports: Option<PortRange>,
}

#[derive(Clone, Debug)]
pub struct SchedulerPlan {
    pub mesos: Mesos,
    pub node: NodePlan,
    pub framework_name: String,
    pub role: String,
    pub use_gpu_agents: bool,
    pub agent_selector: AgentSelector,
    pub supply: Supply,
    pub kubeconfig: Option<PathBuf>,
    pub namespace: String,
    /// Whether nodes get a certificate for kube-proxy.
    pub proxy_rights: bool,
    /// The settings are a running scheduler's, which may be on another machine.
    pub elsewhere: bool,
    /// Run a task on each agent, and wait this long for them.
    pub probe: Option<Duration>,
}

/// Written as `30000-32767`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortRange {
    pub(crate) first: u16,
    pub(crate) last: u16,
}

#[derive(Debug)]
pub struct InvalidRange;

impl fmt::Display for InvalidRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("write the first and the last port, as in 30000-30999")
    }
}

impl std::error::Error for InvalidRange {}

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
