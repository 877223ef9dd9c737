//! A [`NodeConfig`] on the wire. Released executors take it as flags, so flags are a stored format: the executor's
//! options are its command line, and the kubelet's settings a map from flag names to values.
//!
//! Only the settings that differ from their defaults are written, so an older executor starts unless a setting that it
//! lacks is really used.

use std::collections::BTreeMap;

use mesolet_config::{Endpoints, InvalidValue, KubeletConfig, NodeOptions, RuntimeOptions, Settings};
use serde::{Deserialize, Serialize};

use crate::{ExecutorOptions, NodeConfig};

const KUBELET_PORT: &str = "kubelet-port";
/// The flags that an upgrade cannot change, besides those of the node and the runtime. The supervisor has already acted
/// on them, or they have left network rules on the machine.
const FIXED_FLAGS: [&str; 6] =
    ["hang-timeout", "shutdown-fd", "temporary-root", KUBELET_PORT, "run-proxy", "install-routes"];

/// The kubelet's settings as they are sent and stored. An executor keeps those of the highest generation that it has
/// seen, including any that only a newer program understands.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct EncodedKubeletConfig {
    pub generation: u64,
    /// By flag name, without the leading dashes.
    pub flags: BTreeMap<String, String>,
    /// Where the scheduler has found Mesos, besides at `--mesos-ports`. Unlike the flags, it may change within a
    /// generation, and a change needs no new child.
    #[serde(default, rename = "mesosEndpoints", skip_serializing_if = "Endpoints::is_empty")]
    pub mesos_endpoints: Endpoints,
}

#[derive(Debug, thiserror::Error)]
#[error("the scheduler's kubelet settings are refused: invalid value '{value}' for '--{name}': {cause}")]
pub struct InvalidSetting {
    name: String,
    value: String,
    cause: InvalidValue,
}

impl EncodedKubeletConfig {
    pub fn encode(generation: u64, config: &KubeletConfig) -> Self {
        let mut config = config.clone();
        let flags = changed_flags(&mut config).map(|flag| (flag.name.clone(), flag.values().join(",")));
        Self { generation, flags: flags.collect(), ..Self::default() }
    }

    /// Also returns the names that this program does not know, which may come from a newer scheduler.
    pub fn decode(&self) -> Result<(KubeletConfig, Vec<&str>), InvalidSetting> {
        let (mut config, mut unknown) = (KubeletConfig::default(), Vec::new());
        for (name, value) in &self.flags {
            let invalid = |cause| InvalidSetting { name: name.clone(), value: value.clone(), cause };
            if !config.set(name, value).map_err(invalid)? {
                unknown.push(name.as_str());
            }
        }
        Ok((config, unknown))
    }
}

impl NodeConfig {
    /// The arguments of `mesolet executor`.
    pub fn executor_args(&self) -> Vec<String> {
        let mut args = Vec::new();
        for flag in changed_flags(&mut self.executor.clone()) {
            match flag.value_name {
                Some(_) => args.extend(flag.values().iter().map(|value| format!("--{}={value}", flag.name))),
                None => args.push(format!("--{}", flag.name)),
            }
        }
        if self.json_logs {
            args.push("--log-format=json".to_owned());
        }
        args
    }
}

fn changed_flags<T: Settings>(settings: &mut T) -> impl Iterator<Item = mesolet_config::Flag<'_>> {
    let defaults = Vec::from_iter(T::default().flags().iter().map(|flag| flag.values()));
    settings.flags().into_iter().zip(defaults).filter(|(flag, default)| flag.values() != *default).map(|(flag, _)| flag)
}

/// The command line of an executor's child after an upgrade.
#[derive(Debug, PartialEq, Eq)]
pub struct UpgradedArgs {
    pub args: Vec<String>,
    /// Whether `args` differ from the current arguments in meaning, and not just in spelling or order.
    pub differ: bool,
    /// The fixed flags for which the scheduler wants another value.
    pub unchangeable: Vec<String>,
}

impl UpgradedArgs {
    /// Takes the fixed flags from `current`, which begins with the subcommand, and all others from `wanted`. It works
    /// on text, because `wanted` is for the new program, and may hold flags and values that this one cannot parse.
    pub fn new(current: &[String], wanted: &[String]) -> Self {
        let mut fixed = Vec::from_iter(NodeOptions::default().flags().into_iter().map(|flag| flag.name));
        fixed.extend(RuntimeOptions::default().flags().into_iter().map(|flag| flag.name));
        fixed.extend(FIXED_FLAGS.map(str::to_owned));
        let is_fixed = |name: &String| name.is_empty() || fixed.contains(name);

        let (mut current, wanted) = (group_by_flag(current), group_by_flag(wanted));
        current.remove("role");
        let mut merged = current.clone();
        merged.retain(|name, _| is_fixed(name));
        merged.extend(wanted.clone().into_iter().filter(|(name, _)| !is_fixed(name)));

        let differs = |name: &String, other: &ArgsByFlag| {
            current.get(name) != other.get(name) && normalize(name, &current) != normalize(name, other)
        };
        // The port is given to each executor at its launch, and is not among `wanted`.
        let unchangeable = fixed.iter().filter(|name| *name != KUBELET_PORT && differs(name, &wanted));
        Self {
            unchangeable: unchangeable.map(|name| format!("--{name}")).collect(),
            differ: current.keys().chain(merged.keys()).any(|name| differs(name, &merged)),
            args: merged.into_values().flatten().collect(),
        }
    }
}

/// The arguments of each flag, by its name. Those before the first flag are under the empty name.
type ArgsByFlag = BTreeMap<String, Vec<String>>;

fn group_by_flag(args: &[String]) -> ArgsByFlag {
    let (mut flags, mut name) = (ArgsByFlag::new(), String::new());
    for arg in args {
        if let Some(flag) = arg.strip_prefix("--") {
            name = flag.split('=').next().unwrap_or_default().replace('_', "-");
        }
        flags.entry(name.clone()).or_default().push(arg.clone());
    }
    flags
}

/// One flag's arguments as [`NodeConfig::executor_args`] writes them. Other releases spell a value differently, or
/// write out a default. Arguments that this program cannot parse stay as they are.
fn normalize(name: &str, flags: &ArgsByFlag) -> Vec<String> {
    let args = flags.get(name).cloned().unwrap_or_default();
    let mut executor = ExecutorOptions::default();
    let mut parse =
        |arg: &String| arg.split_once('=').is_some_and(|(_, value)| executor.set(name, value).is_ok_and(|known| known));
    if args.iter().all(&mut parse) { NodeConfig { executor, ..NodeConfig::default() }.executor_args() } else { args }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(text: &str) -> Vec<String> {
        text.split_whitespace().map(str::to_owned).collect()
    }

    fn upgraded(current: &str, wanted: &str) -> (String, bool, String) {
        let UpgradedArgs { args, differ, unchangeable } = UpgradedArgs::new(&words(current), &words(wanted));
        (args.join(" "), differ, unchangeable.join(" "))
    }

    #[test]
    fn defaults_are_not_sent() {
        assert_eq!(NodeConfig::default().executor_args(), [""; 0]);
        assert_eq!(EncodedKubeletConfig::encode(0, &KubeletConfig::default()), EncodedKubeletConfig::default());
    }

    #[test]
    fn every_kind_of_kubelet_setting_is_written_as_it_is_read() {
        let flags = [
            ("allow-privileged", "false"),
            ("cluster-dns", "10.0.0.1,fd00::1"),
            ("contain-cpu", "1500m"),
            ("container-log-max-size", "1234567"),
            ("cpu-cfs-quota", "false"),
            ("docker-config", "/a b"),
            ("eviction-hard", ""),
            ("eviction-minimum-reclaim", "nodefs.available=1Gi"),
            ("eviction-soft", "memory.available<1Gi,nodefs.available<7.5%"),
            ("eviction-soft-grace-period", "memory.available=1m30s"),
            ("host-network-sources", "file,http"),
            ("host-pid-sources", ""),
            ("pod-max-pids", "-1"),
            ("resolv-conf", ""),
        ];
        let sent = EncodedKubeletConfig {
            generation: 3,
            flags: flags.map(|(a, b)| (a.into(), b.into())).into(),
            ..<_>::default()
        };
        let (config, unknown) = sent.decode().unwrap();
        assert_eq!((EncodedKubeletConfig::encode(3, &config), unknown.len()), (sent.clone(), 0));
    }

    #[test]
    fn an_upgrade_keeps_the_fixed_flags_and_takes_the_rest_from_the_scheduler() {
        let current = "executor --root_dir /a --suicide-timeout=1m --proxy-arg=--x --kubelet-port=9 --role=child";
        let wanted = "--root-dir=/b --runtime=cri --proxy-arg=--z --proxy-arg=--y --later=1";
        let args = "executor --kubelet-port=9 --later=1 --proxy-arg=--z --proxy-arg=--y --root_dir /a";
        assert_eq!(upgraded(current, wanted), (args.into(), true, "--root-dir --runtime".into()));
    }

    #[test]
    fn the_order_of_flags_and_a_fixed_one_are_no_reason_to_upgrade() {
        let current = "executor --suicide-timeout=1m --bind-timeout=2m --kubelet-port=9 --role=child";
        let (_, differ, unchangeable) = upgraded(current, "--bind-timeout=2m --suicide-timeout=1m --cgroup-root=/x");
        assert_eq!((differ, unchangeable.as_str()), (false, "--cgroup-root"));
    }

    #[test]
    fn a_default_that_a_release_wrote_out_and_another_spelling_are_no_difference() {
        let current = "executor --run-proxy=true --proxy-mode=iptables --suicide-timeout=90s --cni-bin-dir=/a,/b";
        let (_, differ, unchangeable) = upgraded(current, "--suicide-timeout=1m30s --cni-bin-dir=/a --cni-bin-dir=/b");
        assert_eq!((differ, unchangeable.as_str()), (false, ""));
    }

    #[test]
    fn an_upgrade_tells_an_executor_to_stay_on_its_port() {
        let args = "executor --fixed-kubelet-port --kubelet-port=9443";
        assert_eq!(upgraded("executor --kubelet-port=9443", "--fixed-kubelet-port"), (args.into(), true, "".into()));
    }

    #[test]
    fn a_value_that_only_the_new_program_knows_is_passed_on() {
        assert_eq!(upgraded("executor", "--proxy-mode=later"), ("executor --proxy-mode=later".into(), true, "".into()));
    }
}
