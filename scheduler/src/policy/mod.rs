//! The operator's settings for placing and launching pods.

mod ports;

use std::time::Duration;

use mesolet_contract::{
    DefaultRequests, EXECUTOR_CPUS, EXECUTOR_MEM, ExecutorSpec, KubeletSettings, NodeConfig, Secrets,
};
use mesolet_placement::Scoring;
use mesolet_pod::{Mebibytes, Millicpus};

pub use self::ports::{InvalidPorts, PortSet};

#[derive(Clone, Debug)]
pub struct Policy {
    /// The Mesos role to subscribe under.
    pub role: String,
    pub default_requests: DefaultRequests,
    pub executor_cpus: Millicpus,
    pub executor_mem: Mebibytes,
    /// Host ports that a pod may use on an agent that does not declare them.
    pub unmanaged_ports: PortSet,
    pub scoring: Scoring,
    /// The limit of a node that has not yet reported its own.
    pub max_pods: u64,
    pub secrets: Secrets,
    /// How long a task may be unreachable before it counts as ended. With `None` it never does.
    pub unreachable_timeout: Option<Duration>,
}

/// How running executors are upgraded to the scheduler's program and settings.
#[derive(Clone, Debug)]
pub struct RolloutPolicy {
    /// How many executors upgrade at a time. With 0, each is only asked for its version.
    pub parallelism: usize,
    /// How long an executor's new child process has to start.
    pub timeout: Duration,
    /// With more failed upgrades than this, the rollout halts.
    pub max_failures: usize,
    /// The hashes that the program may have. If there are none, the driver adds the hash of the running program.
    pub sha256: Vec<String>,
}

/// The executor that the core launches, and the settings that it sends with each pod.
#[derive(Clone, Debug)]
pub(crate) struct LaunchConfig {
    pub(crate) executor: ExecutorSpec,
    /// Their generation is higher than that of any earlier scheduler of the framework.
    pub(crate) settings: KubeletSettings,
    pub(crate) output_to_sandbox: bool,
    pub(crate) rollout: Option<RolloutPolicy>,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            role: "*".to_owned(),
            default_requests: DefaultRequests::default(),
            executor_cpus: EXECUTOR_CPUS,
            executor_mem: EXECUTOR_MEM,
            unmanaged_ports: PortSet::default(),
            scoring: Scoring::default(),
            max_pods: NodeConfig::default().kubelet.max_pods,
            secrets: Secrets::Refuse,
            unreachable_timeout: None,
        }
    }
}

#[cfg(test)]
impl Policy {
    pub(crate) fn example() -> Self {
        Self { role: "web".to_owned(), executor_cpus: Millicpus(100), executor_mem: Mebibytes(64), ..Self::default() }
    }
}
