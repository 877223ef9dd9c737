//! What was collected, as plain data, and why something could not be.

use std::collections::BTreeMap;
use std::error::Error;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;
use mesolet_proto::acl::Acl;
use mesolet_proto::detect::Masters;
use mesolet_proto::resources::{Resources, Scalar};
use mesolet_proto::{FrameworkError, client};
use mesolet_runtime::RuntimeInfo;

use super::{ClusterCheck, Finding, PortRange};

/// A program's flags, by name with no dashes before it.
pub(super) type Flags = BTreeMap<String, String>;

/// By how many whole seconds, at least, another clock is ahead of this machine's.
pub(super) type Skew = i64;

/// The ACLs that Mesos's answers have shown the principal to have, or to lack.
pub(super) type AclAnswers = BTreeMap<Acl, bool>;

pub(super) struct ObservedMachine {
    pub user_id: u32,
    /// The Linux capabilities that an executor needs, and this process lacks.
    pub missing_capabilities: Vec<&'static str>,
    pub cgroups: ObservedCgroups,
    pub systemd: bool,
    pub runtime: Result<ObservedRuntime, CollectError>,
    pub iptables: bool,
    pub nft: bool,
    /// Why nft or the kernel refuses the pod firewall's rules. Only root can find that out.
    pub firewall_error: Option<String>,
    /// Whether these modules of the kernel are loaded, or can be.
    pub bridge_netfilter: bool,
    pub vxlan: bool,
    pub has_executor: bool,
    pub has_proxy: bool,
    /// The results of TCP connections to the executor's address and to the API server, where those are known.
    pub fetch_dial: Option<Result<(), CollectError>>,
    pub api_server_dial: Option<Result<(), CollectError>>,
    /// The machine's own agent. `None` if it was not asked.
    pub agent: Option<Result<ObservedAgent, CollectError>>,
    /// The result of a call to it with an executor's TLS settings. `None` if executors use no TLS.
    pub agent_tls: Option<Result<(), CollectError>>,
    /// Its work directory, if nothing there can be executed.
    pub noexec_work_dir: Option<String>,
    pub master_skew: Option<Result<Option<Skew>, CollectError>>,
    pub node_ports: Option<PortRange>,
}

pub(super) struct ObservedCgroups {
    pub v2: bool,
    pub controllers: Vec<String>,
    pub read_only: bool,
}

pub(super) struct ObservedRuntime {
    pub info: RuntimeInfo,
    pub process_visible: bool,
    /// The operator's CNI network, and its plugins.
    pub network: Result<Option<(String, Vec<String>)>, CollectError>,
    /// The file that it comes from, even if that is invalid.
    pub network_file: Option<PathBuf>,
    /// The files in the runtime's directories of plugins.
    pub plugins: Vec<String>,
}

pub(super) struct ObservedAgent {
    /// The name of the agent's Node.
    pub name: String,
    pub ip: Option<IpAddr>,
    pub active: bool,
    pub version: String,
    pub region: Option<String>,
    /// As the master shows them, without the reservations of roles that the principal may not view.
    pub total: Resources,
    /// As the agent itself lists them: unfiltered, but with no dynamic reservations.
    pub declared: Option<Resources>,
    /// Its flags send executors to its port with no TLS, and there it answers only TLS.
    pub refuses_plain_executors: bool,
    pub flags: Result<Flags, CollectError>,
    pub skew: Option<Skew>,
    /// The result of the framework's last attempt to start an executor there.
    pub last_launch: Option<LaunchResult>,
}

impl ObservedAgent {
    pub(super) fn resources(&self) -> &Resources {
        self.declared.as_ref().unwrap_or(&self.total)
    }

    pub(super) fn is_remote(&self) -> bool {
        self.ip.is_some_and(|ip| !ip.is_loopback())
    }
}

#[derive(Clone)]
pub(super) enum LaunchResult {
    Started,
    Failed {
        message: String,
    },
    /// The executor ran, and ended before it had said anything about the task.
    Exited,
}

pub(super) struct ObservedCluster {
    /// `None` if there is no master to ask, or the credentials for it cannot be read.
    pub master: Option<Result<ObservedMaster, CollectError>>,
    pub kubernetes: Option<Result<ObservedKubernetes, CollectError>>,
    pub served: ServedPrograms,
    pub probe: Option<Result<ProbeResults, CollectError>>,
}

pub(super) struct ObservedMaster {
    pub version: String,
    pub flags: Result<Flags, CollectError>,
    pub skew: Option<Skew>,
    /// The agents that the agent selector admits.
    pub agents: Vec<ObservedAgent>,
    /// How many agents the selector excludes.
    pub excluded_agents: usize,
    pub region: Option<String>,
    /// Whether it refuses an operator call that has no credentials.
    pub authenticates_operators: Option<bool>,
    pub acl_answers: AclAnswers,
}

/// Why the master offers an agent only to the frameworks that ask for such agents.
pub(super) enum Withheld<'a> {
    Gpus,
    Region(&'a str),
}

impl ObservedMaster {
    pub(super) fn flag(&self, name: &str) -> Option<&str> {
        self.flags.as_ref().ok()?.get(name).map(String::as_str)
    }

    pub(super) fn withholds<'a>(&self, agent: &'a ObservedAgent, options: &ClusterCheck) -> Option<Withheld<'a>> {
        let filters_gpus = self.flag("filter_gpu_resources") != Some("false") && !options.use_gpu_agents;
        if filters_gpus && agent.resources().scalar("gpus") > Scalar::ZERO {
            return Some(Withheld::Gpus);
        }
        let (region, masters) = agent.region.as_deref().zip(self.region.as_deref())?;
        (region != masters && !options.use_remote_agents).then_some(Withheld::Region(region))
    }
}

/// What this machine has to serve to agents.
pub(super) struct ServedPrograms {
    pub static_program: bool,
    pub has_fetch_address: bool,
    pub proxy: Option<PathBuf>,
    pub plugins: usize,
}

pub(super) struct ObservedKubernetes {
    pub url: String,
    pub version: String,
    pub user: Option<String>,
    pub skew: Option<Skew>,
    /// The permissions that a scheduler needs, and the user lacks.
    pub missing_permissions: Result<Vec<String>, CollectError>,
    pub nodes: Result<BTreeMap<String, ObservedNode>, CollectError>,
    /// From a static pod, or a process on this machine.
    pub api_server_flags: Option<Flags>,
    pub controller_flags: Option<Flags>,
}

pub(super) struct ObservedNode {
    pub made_by_mesolet: bool,
    pub pod_cidr: Option<IpNet>,
}

/// The result of `doctor --probe`.
pub(super) struct ProbeResults {
    /// Where agents were told to get the program.
    pub source: String,
    /// By node name. An agent that made no offer is absent.
    pub tasks: BTreeMap<String, ProbeTask>,
    pub acl_answers: AclAnswers,
}

pub(super) enum ProbeTask {
    Unfinished,
    /// By the `run_tasks` of the master, or of the agent.
    Unauthorized {
        by_agent: bool,
    },
    /// The agent fetched the program and did not run it. The cause ends with its fix, after a semicolon.
    NotRun(&'static str),
    Failed(String),
    /// With the task's findings about its node, if its output could be read.
    Ran(Result<Vec<Finding>, CollectError>),
}

/// A failure to collect is an observation too, and becomes a finding.
#[derive(Debug, thiserror::Error)]
pub(super) enum CollectError {
    #[error(transparent)]
    Mesos(#[from] client::Error),
    #[error("no answer in {} s", .0.as_secs())]
    MesosTimeout(Duration),
    #[error("{0} is no Mesos master")]
    NotAMaster(Masters),
    /// The master has sent the probe's framework an `ERROR` event.
    #[error("{message}")]
    Dismissed { message: String },
    /// Says what is missing: an answer, an address or a file.
    #[error("{0}")]
    Missing(&'static str),
    #[error("{}", mesolet_kubeapi::explain(.0))]
    ApiServer(Box<kube::Error>),
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// From a library whose errors no check tells apart: the runtime, a kubeconfig, a URL or the executor's server.
    #[error(transparent)]
    Other(Box<dyn Error + Send + Sync>),
}

impl From<kube::Error> for CollectError {
    fn from(error: kube::Error) -> Self {
        Self::ApiServer(error.into())
    }
}

impl CollectError {
    pub(super) fn other(error: impl Error + Send + Sync + 'static) -> Self {
        Self::Other(error.into())
    }

    pub(super) fn refused_acl(&self) -> Option<Acl> {
        match self {
            Self::Mesos(client::Error::Forbidden { acl, .. }) => Some(*acl),
            Self::Dismissed { message } | Self::Mesos(client::Error::Status { body: message, .. }) => {
                (FrameworkError::classify(message) == FrameworkError::NotAuthorized).then_some(Acl::RegisterFrameworks)
            }
            _ => None,
        }
    }

    /// The HTTP status with which Mesos refused, if it answered at all. A dismissal counts as 403 Forbidden.
    pub(super) fn status(&self) -> Option<u16> {
        match self {
            Self::Mesos(error) => error.status().map(|status| status.as_u16()),
            Self::Dismissed { .. } => Some(403),
            _ => None,
        }
    }
}
