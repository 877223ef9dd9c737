//! The operator's settings for placing and launching pods.

use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use mesolet_contract::{DefaultRequests, EncodedKubeletConfig, ExecutorSpec, NodeConfig, SecretPolicy};
use mesolet_placement::Scoring;
use mesolet_pod::{Mebibytes, Millicpus};

use crate::reserved_ports::ReservedPorts;

#[derive(Clone, Debug)]
pub struct Policy {
    /// The Mesos role to subscribe under.
    pub role: String,
    pub default_requests: DefaultRequests,
    pub executor_cpus: Millicpus,
    pub executor_mem: Mebibytes,
    /// Host ports that a pod may use even if they are outside the agent's `ports` resource.
    pub unmanaged_ports: PortSet,
    pub reserved_ports: ReservedPorts,
    pub scoring: Scoring,
    /// The most pods on a node that has not yet reported its own limit.
    pub max_pods: u64,
    pub secrets: SecretPolicy,
    /// How long a task may be unreachable before it counts as ended. With `None` it never does.
    pub unreachable_timeout: Option<Duration>,
    /// Mesos offers agents with GPUs only to frameworks that ask for them.
    pub use_gpu_agents: bool,
    /// Likewise the agents outside the master's region.
    pub use_remote_agents: bool,
    /// The least disk that a task takes if it takes any, or `None` if tasks take none. The driver sets it; see
    /// [`mesolet_contract::sandbox`].
    pub min_task_disk: Option<Mebibytes>,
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
    pub(crate) settings: EncodedKubeletConfig,
    pub(crate) output_to_sandbox: bool,
    pub(crate) rollout: Option<RolloutPolicy>,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            role: "*".to_owned(),
            default_requests: DefaultRequests::default(),
            executor_cpus: mesolet_contract::DEFAULT_EXECUTOR_CPUS,
            executor_mem: mesolet_contract::DEFAULT_EXECUTOR_MEM,
            unmanaged_ports: PortSet::all(),
            reserved_ports: ReservedPorts::default(),
            scoring: Scoring::default(),
            max_pods: NodeConfig::default().kubelet.max_pods,
            secrets: SecretPolicy::Refuse,
            unreachable_timeout: None,
            use_gpu_agents: false,
            use_remote_agents: false,
            min_task_disk: Some(Mebibytes(0)),
        }
    }
}

/// Written as `80,443,8000-8999`, `all` or `none`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PortSet(Vec<RangeInclusive<u16>>);

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a port or a range of ports; write them like 80,443,8000-8999, or say all or none")]
pub struct InvalidPorts(String);

impl PortSet {
    pub fn all() -> Self {
        Self(vec![1..=u16::MAX])
    }

    pub(crate) fn contains(&self, port: u16) -> bool {
        self.0.iter().any(|range| range.contains(&port))
    }
}

impl FromStr for PortSet {
    type Err = InvalidPorts;

    fn from_str(text: &str) -> Result<Self, InvalidPorts> {
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            match (first.trim().parse(), last.trim().parse()) {
                (Ok(first @ 1..), Ok(last)) if first <= last => Ok(first..=last),
                _ => Err(InvalidPorts(part.to_owned())),
            }
        };
        match text {
            "all" => Ok(Self::all()),
            "none" | "" => Ok(Self::default()),
            _ => text.split(',').map(range).collect::<Result<_, _>>().map(Self),
        }
    }
}

#[cfg(test)]
impl Policy {
    pub(crate) fn example() -> Self {
        Self { role: "web".to_owned(), executor_cpus: Millicpus(100), executor_mem: Mebibytes(64), ..Self::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_and_ranges_are_parsed() {
        let set: PortSet = "80, 8000-8999".parse().unwrap();
        assert_eq!([79, 80, 8000, 8999, 9000].map(|port| set.contains(port)), [false, true, true, true, false]);
    }

    #[test]
    fn an_invalid_part_is_named_in_the_error() {
        for bad in ["0", "65536", "9-8", "http", "80-"] {
            assert!(format!("1,{bad}").parse::<PortSet>().unwrap_err().to_string().contains(&format!("{bad:?}")));
        }
    }
}
