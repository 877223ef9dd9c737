//! The flags of a Mesos agent under which the executor cannot work. The scheduler and `doctor` both go by this.

use std::collections::BTreeMap;
use std::fmt;

/// An agent's flags, as its `GET_FLAGS` shows them.
pub type AgentFlags = BTreeMap<String, String>;

/// A setting that keeps pods from running on an agent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AgentProblem {
    /// Its subject is "it", the agent.
    pub cause: String,
    pub fix: String,
}

impl fmt::Display for AgentProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.cause, self.fix)
    }
}

fn lists(flags: &AgentFlags, name: &str, item: &str) -> Option<bool> {
    flags.get(name).map(|list| list.split(',').any(|it| it.trim() == item))
}

fn is_on(flags: &AgentFlags, name: &str) -> bool {
    flags.get(name).is_some_and(|value| value == "true")
}

/// Empty if the flags show nothing that is sure to stop the executor.
pub fn problems(flags: &AgentFlags) -> Vec<AgentProblem> {
    let mut problems = Vec::new();
    let mut add = |cause: &str, fix: &str| problems.push(AgentProblem { cause: cause.to_owned(), fix: fix.to_owned() });
    if lists(flags, "containerizers", "mesos") == Some(false) {
        add("it has no Mesos containerizer, which starts executors", "add mesos to its --containerizers");
    }
    if is_on(flags, "disallow_sharing_agent_pid_namespace") && lists(flags, "isolation", "namespaces/pid") == Some(true)
    {
        add(
            "it refuses executors that share its PID namespace, as mesolet's must, to find the container runtime",
            "start it without --disallow_sharing_agent_pid_namespace",
        );
    }
    problems
}

/// Whether the agent may destroy an executor that holds more than [`MAX_CGROUP_V2_CPUS`] with its tasks.
pub fn may_limit_cpus(flags: &AgentFlags) -> bool {
    ["cgroups/cpu", "cgroups/all"].iter().any(|isolator| lists(flags, "isolation", isolator) == Some(true))
}

/// On cgroup v2, Clusterd gives a container a `cpu.weight` of 100 for each cpu, and the kernel takes at most 10,000.
pub const MAX_CGROUP_V2_CPUS: u64 = 100;

/// Whether the agent destroys an executor when one of its persistent volumes is overfull, wherever that is mounted.
pub fn kills_for_full_volumes(flags: &AgentFlags) -> bool {
    lists(flags, "isolation", "disk/xfs") == Some(true)
        && is_on(flags, "enforce_container_disk_quota")
        && is_on(flags, "xfs_kill_containers")
}
