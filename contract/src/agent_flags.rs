//! The flags of a Mesos agent under which the executor cannot work. The scheduler and `doctor` both go by this.

use std::collections::BTreeMap;
use std::fmt;

use mesolet_proto::acl::Acl;
use mesolet_proto::acl_rules::Authorizer;
use serde::Deserialize;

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

pub fn has_isolator(flags: &AgentFlags, isolator: &str) -> bool {
    lists(flags, "isolation", isolator) == Some(true)
}

pub fn is_on(flags: &AgentFlags, name: &str) -> bool {
    flags.get(name).is_some_and(|value| value == "true")
}

/// Empty if the flags show nothing that is sure to stop the executor.
///
/// Not listed, since they do no harm: `--default_container_info`, which is only for executors with no container of
/// their own, and `linux/nnp`. Not listed, since the flags cannot show it: what a seccomp profile forbids, who the
/// agent's user is under `--switch_user=false`, and whether the agent itself has TLS.
pub fn problems(flags: &AgentFlags) -> Vec<AgentProblem> {
    let mut problems = Vec::new();
    let mut add = |cause: &str, fix: &str| problems.push(AgentProblem { cause: cause.to_owned(), fix: fix.to_owned() });
    if lists(flags, "containerizers", "mesos") == Some(false) {
        add("it has no Mesos containerizer, which starts executors", "add mesos to its --containerizers");
    }
    if is_on(flags, "disallow_sharing_agent_pid_namespace") && has_isolator(flags, "namespaces/pid") {
        add(
            "it refuses executors that share its PID namespace, as mesolet's must, to find the container runtime",
            "start it without --disallow_sharing_agent_pid_namespace",
        );
    }
    if let Some(limit) = CapabilityLimit::of(flags).filter(|limit| !limit.allows("SYS_ADMIN")) {
        let cause = format!("its --{} lacks SYS_ADMIN, so the executor can mount no volume or token", limit.flag);
        add(&cause, &limit.fix());
    }
    if let Authorizer::Local(rules) = Authorizer::of(flags)
        && !rules.allows_someone(Acl::RunTasks.name(), Some("root"))
    {
        let fix =
            "allow run_tasks as root for mesolet's principal in the agent's --acls, as deploy/mesos-acls.json does";
        add("its own ACLs let no framework run a task as root", fix);
    }
    problems
}

/// The Linux capabilities to which an agent confines a root executor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CapabilityLimit {
    /// The flag that decides.
    pub flag: &'static str,
    allowed: Vec<String>,
}

impl CapabilityLimit {
    /// Root gets the whole bounding set when it executes a program, so the effective set is a limit only if it is also
    /// the bounding set, or if `linux/nnp` forbids that gain.
    pub fn of(flags: &AgentFlags) -> Option<Self> {
        #[derive(Deserialize)]
        struct Shown {
            #[serde(default)]
            capabilities: Vec<String>,
        }
        let mut names = ["bounding_capabilities", "effective_capabilities"];
        if has_isolator(flags, "linux/nnp") {
            names.reverse();
        }
        let (flag, text) = names.into_iter().find_map(|name| Some((name, flags.get(name)?)))?;
        let shown: Shown = serde_json::from_str(text).ok()?;
        has_isolator(flags, "linux/capabilities").then_some(Self { flag, allowed: shown.capabilities })
    }

    /// `name` has no `CAP_`.
    pub fn allows(&self, name: &str) -> bool {
        self.allowed.iter().any(|allowed| allowed == name)
    }

    /// What the executor and the programs that it runs for a node use, and the limit leaves out.
    pub fn lacking(&self) -> Vec<&'static str> {
        const USED: &str =
            "CHOWN DAC_OVERRIDE FOWNER FSETID KILL NET_ADMIN NET_RAW SYS_ADMIN SYS_CHROOT SYS_PTRACE SYS_RESOURCE";
        USED.split(' ').filter(|name| !self.allows(name)).collect()
    }

    pub fn fix(&self) -> String {
        format!("add {} to its --{}, or start it without that flag", self.lacking().join(", "), self.flag)
    }
}

/// Clusterd reports Apache's last version, 1.11.0. But every release of it shows this flag, which Apache Mesos never
/// had, on masters and agents alike.
pub fn is_clusterd(flags: &AgentFlags) -> bool {
    flags.contains_key("cleanup_log_files")
}

/// Whether the agent puts each executor in a cgroup that shares out CPU.
pub fn isolates_cpu(flags: &AgentFlags) -> bool {
    has_isolator(flags, "cgroups/cpu") || has_isolator(flags, "cgroups/all")
}

/// Whether the agent may destroy an executor that holds more than [`MAX_CGROUP_V2_CPUS`] with its tasks.
/// No flag shows the version of its cgroups, but only Clusterd can isolate on v2.
pub fn may_limit_cpus(flags: &AgentFlags) -> bool {
    is_clusterd(flags) && isolates_cpu(flags)
}

/// On cgroup v2, Clusterd gives a container a `cpu.weight` of 100 for each cpu, and the kernel takes at most 10,000.
pub const MAX_CGROUP_V2_CPUS: u64 = 100;

/// Whether the agent destroys an executor when one of its persistent volumes is overfull, wherever that is mounted.
pub fn kills_for_full_volumes(flags: &AgentFlags) -> bool {
    has_isolator(flags, "disk/xfs")
        && is_on(flags, "enforce_container_disk_quota")
        && is_on(flags, "xfs_kill_containers")
}

#[cfg(test)]
mod tests {
    use super::*;

    const FEW: &str = r#"{"capabilities":["NET_RAW"]}"#;
    const MORE: &str = r#"{"capabilities":["NET_RAW","SYS_ADMIN"]}"#;

    fn flags(given: &[(&str, &str)]) -> AgentFlags {
        given.iter().map(|(name, value)| ((*name).to_owned(), (*value).to_owned())).collect()
    }

    fn run_tasks(principals: &str) -> String {
        format!("run_tasks {{\nprincipals {{\n{principals}\n}}\nusers {{\nvalues: \"root\"\n}}\n}}\n")
    }

    #[test]
    fn each_sure_problem_names_its_fix() {
        let (limited, no_gain) = (("isolation", "linux/capabilities"), ("isolation", "linux/capabilities,linux/nnp"));
        let cases: [(&[_], &str); 8] = [
            (&[("containerizers", "docker")], "--containerizers"),
            (&[("isolation", "a,namespaces/pid"), ("disallow_sharing_agent_pid_namespace", "true")], "--disallow"),
            (&[limited, ("bounding_capabilities", FEW)], "--bounding_capabilities"),
            (&[limited, ("bounding_capabilities", "{}")], "SYS_ADMIN"),
            (&[limited, ("effective_capabilities", FEW)], "--effective_capabilities"),
            (&[no_gain, ("bounding_capabilities", MORE), ("effective_capabilities", FEW)], "--effective_capabilities"),
            (&[("acls", "permissive: false\n")], "run_tasks"),
            (&[("acls", &run_tasks("type: NONE"))], "run_tasks"),
        ];
        for (given, fix) in cases {
            let found = problems(&flags(given));
            assert!(found.len() == 1 && found[0].fix.contains(fix), "{given:?}: {found:?}");
        }
    }

    #[test]
    fn what_may_work_is_no_problem() {
        let for_one = run_tasks("values: \"a\"") + &run_tasks("type: NONE");
        let cases: [&[_]; 9] = [
            &[],
            &[("containerizers", "docker,mesos"), ("disallow_sharing_agent_pid_namespace", "true")],
            &[("isolation", "posix/cpu"), ("bounding_capabilities", FEW)],
            &[("isolation", "linux/capabilities,linux/nnp")],
            &[("isolation", "linux/capabilities"), ("bounding_capabilities", MORE), ("effective_capabilities", FEW)],
            &[("isolation", "linux/seccomp"), ("seccomp_profile_name", "p.json"), ("switch_user", "false")],
            &[("default_container_info", r#"{"type":"MESOS"}"#)],
            &[("acls", &for_one)],
            &[("acls", "permissive: false\n"), ("authorizer", "a_module")],
        ];
        for given in cases {
            assert_eq!(problems(&flags(given)), [], "{given:?}");
        }
    }

    #[test]
    fn only_clusterd_with_a_cpu_isolator_may_limit_cpus() {
        let clusterd = ("cleanup_log_files", "0");
        assert!(may_limit_cpus(&flags(&[clusterd, ("isolation", "cgroups/mem,cgroups/cpu")])));
        assert!(!may_limit_cpus(&flags(&[clusterd, ("isolation", "cgroups/cpuset")])));
        assert!(!may_limit_cpus(&flags(&[("isolation", "cgroups/all")])));
    }
}
