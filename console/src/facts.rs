//! What was learnt, as plain data.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;

use ipnet::IpNet;
use mesolet_proto::resources::Resources;
use mesolet_runtime::RuntimeInfo;

use crate::Finding;

/// A program's flags, by name with no dashes before it.
pub(crate) type Flags = BTreeMap<String, String>;

/// By how many whole seconds, at least, another clock is ahead of this machine's.
pub(crate) type Skew = i64;

/// Why a server told nothing.
#[derive(Clone, Debug)]
pub(crate) struct Trouble {
    /// `None` if it gave no answer at all.
    pub status: Option<u16>,
    /// It was not asked, since the secret would have crossed the network unencrypted.
    pub plaintext: bool,
    pub cause: String,
}

pub(crate) struct Machine {
    pub user_id: u32,
    /// Of those that an executor needs.
    pub lacking_capabilities: Vec<&'static str>,
    pub cgroups: Cgroups,
    pub systemd: bool,
    pub runtime: Result<Runtime, String>,
    pub iptables: bool,
    /// Loaded, or there to be loaded.
    pub bridge_netfilter: bool,
    pub has_executor: bool,
    pub has_proxy: bool,
    pub fetch_dial: Option<Result<(), String>>,
    pub api_server_dial: Option<Result<(), String>>,
    /// `None` if it was not asked.
    pub agent: Option<Result<Agent, Trouble>>,
    pub master_skew: Option<Result<Option<Skew>, Trouble>>,
    pub node_ports: Option<crate::PortRange>,
}

pub(crate) struct Cgroups {
    pub v2: bool,
    pub controllers: Vec<String>,
    pub read_only: bool,
}

pub(crate) struct Runtime {
    pub info: RuntimeInfo,
    pub process_visible: bool,
    /// The operator's CNI network, and its plugins.
    pub network: Result<Option<(String, Vec<String>)>, String>,
    /// The files in the runtime's directories of plugins.
    pub plugins: Vec<String>,
}

pub(crate) struct Agent {
    /// That of its Node.
    pub name: String,
    pub ip: Option<IpAddr>,
    pub active: bool,
    pub version: String,
    pub total: Resources,
    pub flags: Result<Flags, Trouble>,
    pub skew: Option<Skew>,
    /// How the framework's last try to start an executor there went.
    pub last_launch: Option<Result<(), String>>,
}

pub(crate) struct Cluster {
    /// `None` if there is no master to ask, or the credentials for it cannot be read.
    pub master: Option<Result<Master, Trouble>>,
    pub kubernetes: Option<Result<Kubernetes, String>>,
    pub host: Host,
    pub probe: Option<Result<Probe, Trouble>>,
}

pub(crate) struct Master {
    pub version: String,
    pub flags: Result<Flags, Trouble>,
    pub skew: Option<Skew>,
    /// Those that the agent selector admits.
    pub agents: Vec<Agent>,
    pub passed_over: usize,
}

/// What this machine has to serve to agents.
pub(crate) struct Host {
    pub static_program: bool,
    pub has_fetch_address: bool,
    pub proxy: Option<PathBuf>,
    pub plugins: usize,
}

pub(crate) struct Kubernetes {
    pub url: String,
    pub version: String,
    pub user: Option<String>,
    pub skew: Option<Skew>,
    pub lacking: Result<Vec<String>, String>,
    pub nodes: Result<BTreeMap<String, Node>, String>,
    /// From a static pod, or a process on this machine.
    pub api_server_flags: Option<Flags>,
    pub controller_flags: Option<Flags>,
}

pub(crate) struct Node {
    pub made_by_mesolet: bool,
    pub pod_cidr: Option<IpNet>,
}

pub(crate) struct Probe {
    /// Where agents were told to get the program.
    pub source: String,
    /// By agent. One that made no offer is absent.
    pub tasks: BTreeMap<String, Probed>,
}

pub(crate) enum Probed {
    Unfinished,
    Failed(String),
    /// With what the task found on its node, if its output could be read.
    Ran(Result<Vec<Finding>, String>),
}
