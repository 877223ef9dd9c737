//! The command line of an upgraded child: the scheduler's flags, but for those that say where the pods already are.

use std::collections::BTreeMap;

use clap::{Args, Command};
use mesolet_kubelet::NodeOptions;

/// Besides the node's and the runtime's. The supervisor has acted on them, or they have left rules on the machine.
const FIXED: [&str; 6] =
    ["hang-timeout", "shutdown-fd", "temporary-root", "kubelet-port", "run-proxy", "install-routes"];
/// The scheduler adds it for each executor.
const PER_EXECUTOR: &str = "kubelet-port";

/// The words of each flag, by its name. What comes before the first is under the empty name.
type Flags = BTreeMap<String, Vec<String>>;

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Merged {
    pub(super) args: Vec<String>,
    /// They are not what this child runs with.
    pub(super) differ: bool,
    /// The fixed flags that the scheduler would have otherwise.
    pub(super) kept: Vec<String>,
}

/// `own` begins with the subcommand.
pub(super) fn merge(own: &[String], wanted: &[String]) -> Merged {
    let command = mesolet_runtime::Options::augment_args(NodeOptions::augment_args(Command::new("executor")));
    let fixed: Vec<_> = command.get_arguments().filter_map(|flag| flag.get_long()).chain(FIXED).collect();
    let (mut own, wanted) = (by_name(own), by_name(wanted));
    own.remove("role");
    let is_fixed = |name: &str| name.is_empty() || fixed.contains(&name);
    let (stay, change) = (own.iter().filter(|it| is_fixed(it.0)), wanted.iter().filter(|it| !is_fixed(it.0)));
    let merged: Flags = stay.chain(change).map(|(name, words)| (name.clone(), words.clone())).collect();
    let kept = fixed.iter().filter(|name| **name != PER_EXECUTOR && own.get(**name) != wanted.get(**name));
    let kept = kept.map(|name| format!("--{name}")).collect();
    Merged { differ: merged != own, args: merged.into_values().flatten().collect(), kept }
}

fn by_name(words: &[String]) -> Flags {
    let (mut flags, mut name) = (Flags::new(), String::new());
    for word in words {
        if let Some(flag) = word.strip_prefix("--") {
            name = flag.split('=').next().unwrap_or_default().replace('_', "-");
        }
        flags.entry(name.clone()).or_default().push(word.clone());
    }
    flags
}

#[cfg(test)]
mod tests {
    use super::*;

    fn merged(own: &str, wanted: &str) -> (String, bool, String) {
        let words = |text: &str| Vec::from_iter(text.split_whitespace().map(str::to_owned));
        let Merged { args, differ, kept } = merge(&words(own), &words(wanted));
        (args.join(" "), differ, kept.join(" "))
    }

    #[test]
    fn what_locates_the_pods_stays_and_the_rest_follows_the_scheduler() {
        let own = "executor --root_dir /a --suicide-timeout=1m --proxy-arg=--x --kubelet-port=9 --role=child";
        let wanted = "--root-dir=/b --runtime=cri --proxy-arg=--z --proxy-arg=--y --later=1";
        let args = "executor --kubelet-port=9 --later=1 --proxy-arg=--z --proxy-arg=--y --root_dir /a";
        assert_eq!(merged(own, wanted), (args.into(), true, "--root-dir --runtime".into()));
    }

    #[test]
    fn the_order_of_flags_and_a_fixed_one_are_no_reason_to_upgrade() {
        let own = "executor --suicide-timeout=1m --bind-timeout=2m --kubelet-port=9 --role=child";
        let (_, differ, kept) = merged(own, "--bind-timeout=2m --suicide-timeout=1m --cgroup-root=/x");
        assert_eq!((differ, kept.as_str()), (false, "--cgroup-root"));
    }
}
