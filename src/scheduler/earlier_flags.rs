//! The flags of the earlier Kubernetes-on-Mesos scheduler that mean the same as one of ours.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{bail, ensure};
use clap::Arg;
use mesolet_daemon::duration;
use mesolet_pod::Bytes;
use mesolet_scheduler::Policy;

/// The ID of our flag, and its earlier name.
const ALIASES: [(&str, &str); 10] = [
    ("master", "mesos-master"),
    ("principal", "mesos-authentication-principal"),
    ("secret_file", "mesos-authentication-secret-file"),
    ("executor_cpus", "mesos-executor-cpus"),
    ("role", "mesos-framework-roles"),
    ("role", "mesos-role"),
    ("static_pods", "static-pods-config"),
    ("default_cpu", "default-container-cpu-limit"),
    ("run_proxy", "executor-run-proxy"),
    ("contain_pods", "contain-pod-resources"),
];

pub(super) fn add_aliases(flag: Arg) -> Arg {
    let names = Vec::from_iter(ALIASES.iter().filter(|(id, _)| flag.get_id() == id).map(|(_, name)| *name));
    let flag = flag.aliases(names);
    if flag.get_id() == "role" { flag.value_parser(one_role) } else { flag }
}

/// The flags that cannot be aliases, because a bare number in them is not in our unit, or because we have no such flag.
#[derive(clap::Args)]
#[group(id = "earlier")]
pub(super) struct Options {
    #[arg(long, hide = true, value_parser = executor_memory, overrides_with = "executor_memory")]
    mesos_executor_mem: Option<Bytes>,
    #[arg(long, hide = true, value_parser = default_memory, overrides_with = "default_memory")]
    default_container_mem_limit: Option<Bytes>,
    #[arg(long = "mesos-user", hide = true, value_parser = only_root)]
    _mesos_user: Option<String>,
}

impl Options {
    /// Also records the values in `configz`, under the names of our own flags.
    pub(super) fn apply(&self, policy: &mut Policy, configz: &mut BTreeMap<String, String>) {
        if let Some(memory) = self.mesos_executor_mem {
            policy.executor_mem = memory.round_up();
            configz.insert("executor-memory".to_owned(), memory.to_string());
        }
        if let Some(memory) = self.default_container_mem_limit {
            policy.default_requests.memory = memory;
            configz.insert("default-memory".to_owned(), memory.to_string());
        }
    }
}

fn with_unit(text: &str, unit: &str) -> String {
    if text.parse::<f64>().is_ok() { format!("{text}{unit}") } else { text.to_owned() }
}

fn executor_memory(text: &str) -> anyhow::Result<Bytes> {
    crate::framework::executor_memory(&with_unit(text, "Mi"))
}

fn default_memory(text: &str) -> anyhow::Result<Bytes> {
    crate::framework::positive(&with_unit(text, "Mi"))
}

/// A duration, or a bare number of seconds.
pub(super) fn failover_timeout(text: &str) -> Result<Duration, duration::ParseError> {
    duration::parse(&with_unit(text, "s"))
}

/// The earlier scheduler took a list, in which `*` stood for unreserved resources. Ours always uses those.
fn one_role(list: &str) -> anyhow::Result<String> {
    match *Vec::from_iter(list.split(',').map(str::trim).filter(|role| *role != "*")) {
        [] => Ok("*".to_owned()),
        [role] => Ok(crate::framework::role(role)?),
        _ => bail!("name one role besides *; run a scheduler for each role"),
    }
}

fn only_root(user: &str) -> anyhow::Result<String> {
    ensure!(user == "root", "it must be root: an executor makes cgroups and mounts. Pods choose their own user");
    Ok(user.to_owned())
}
