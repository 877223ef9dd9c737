//! The flags of `mesolet scheduler`, and their values as `/configz` shows them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches};
use mesolet_config::ClusterNetworkOptions;
use mesolet_daemon::duration;
use mesolet_proto::detect::Masters;
use mesolet_scheduler::RolloutPolicy;

use super::{cluster, console, earlier_flags};
use crate::node_flags::{Flags, NodeFlags};
use crate::{flags, framework};

#[derive(clap::Args)]
#[group(id = "scheduler")]
#[command(mut_arg("hostname_override", |flag| flag.hide(true)), mut_arg("node_ip", |flag| flag.hide(true)))]
#[command(mut_args = earlier_flags::add_aliases)]
pub(crate) struct Options {
    /// The Mesos master: host:port, http(s)://host:port, a comma-separated list, or zk://host:port,.../path
    #[arg(long, value_name = "URL")]
    pub(super) master: Masters,
    /// Manifests whose pods are kept running, each on one agent
    #[arg(long, value_name = "DIR", required_unless_present_any = ["static_pods", "kubeconfig"], conflicts_with = "kubeconfig")]
    pub(super) pods: Option<PathBuf>,
    /// Manifests whose pods are kept running on every agent
    #[arg(long, value_name = "DIR")]
    pub(super) static_pods: Option<PathBuf>,
    /// How often manifests are read in case a change went unreported
    #[arg(long, value_name = "DURATION", default_value = "20s", value_parser = duration::parse_period)]
    pub(super) file_check_frequency: Duration,
    /// For the framework's ID and its journal. A scheduler with the same directory takes the pods over [default:
    /// /var/lib/mesolet/scheduler; with --kubeconfig none, and it only keeps the last good static pods]
    #[arg(long, value_name = "DIR")]
    pub(super) state_dir: Option<PathBuf>,
    /// A YAML file of flags and their values. The command line and the environment go before it
    #[arg(long, value_name = "FILE")]
    settings: Option<PathBuf>,
    /// Stand by while another scheduler holds the framework's Lease, or with no API server the lock on --state-dir
    #[arg(long, value_name = "BOOL", default_value_t = true, action = clap::ArgAction::Set,
          num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub(super) leader_elect: bool,
    /// How long a dead leader's Lease holds the others back. A leader that cannot renew it stops after two thirds
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = duration::parse)]
    pub(super) leader_elect_lease_duration: Duration,
    /// How long before a Mesos maintenance window its Nodes are cordoned and their pods evicted
    #[arg(long, value_name = "DURATION", default_value = "15m", value_parser = duration::parse)]
    pub(super) maintenance_lead_time: Duration,
    /// How long Mesos keeps the pods running with no scheduler
    #[arg(long, value_name = "DURATION", default_value = "168h", value_parser = earlier_flags::failover_timeout)]
    pub(super) failover_timeout: Duration,
    /// Count a pod as ended once its agent has been unreachable for this long, though it may still run; 0 for never
    #[arg(long, value_name = "DURATION", default_value = "0", value_parser = duration::parse)]
    pub(super) unreachable_timeout: Duration,
    /// Start executors only for pods, and let one with no pod exit after this long; 0 for never [default: 20m; with
    /// --kubeconfig, every Node keeps an executor]
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    pub(super) executor_suicide_timeout: Option<Duration>,
    /// An executor that has lost its agent stops its pods after this long [default: the agent's recovery timeout]
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    pub(super) executor_disconnect_timeout: Option<Duration>,
    /// How long pods get to stop when Mesos shuts their executor down
    #[arg(long, value_name = "DURATION", default_value = "40s", value_parser = duration::parse)]
    pub(super) executor_shutdown_grace_period: Duration,
    #[command(flatten)]
    pub(super) console: console::Options,
    #[command(flatten)]
    pub(super) cluster: cluster::Options,
    #[command(flatten)]
    pub(super) framework: framework::Options,
    #[command(flatten)]
    pub(super) nodes: NodeFlags,
    /// Keep routes from this machine to every node's pods, so that an API server here reaches webhooks
    #[arg(long, requires = "kubeconfig", help_heading = "Cluster network")]
    pub(super) install_control_plane_routes: bool,
    #[command(flatten)]
    pub(super) network: Flags<ClusterNetworkOptions>,
    #[command(flatten)]
    pub(super) upgrades: UpgradeFlags,
    #[command(flatten)]
    pub(super) earlier: earlier_flags::Options,
}

#[derive(clap::Args)]
#[group(id = "scheduler-upgrades")]
#[command(next_help_heading = "Upgrades")]
pub(super) struct UpgradeFlags {
    /// How many running executors take up a new program or new settings at a time, after the first; 0 for none
    #[arg(long, value_name = "N", default_value_t = 3)]
    upgrade_parallelism: usize,
    /// An executor goes back to what it ran if its new child has not come up within this long
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = upgrade_timeout)]
    upgrade_timeout: Duration,
    /// The rollout halts once the upgrade has failed on more agents than this
    #[arg(long, value_name = "N", default_value_t = 0)]
    upgrade_max_failures: usize,
    /// The hashes that the program at --executor-path may have [default: this program's]
    #[arg(long, value_name = "HEX,...", requires = "executor_path", value_delimiter = ',', value_parser = sha256)]
    executor_sha256: Vec<String>,
}

impl From<UpgradeFlags> for RolloutPolicy {
    fn from(flags: UpgradeFlags) -> Self {
        Self {
            parallelism: flags.upgrade_parallelism,
            timeout: flags.upgrade_timeout,
            max_failures: flags.upgrade_max_failures,
            sha256: flags.executor_sha256,
        }
    }
}

fn upgrade_timeout(text: &str) -> anyhow::Result<Duration> {
    let timeout = duration::parse(text)?;
    ensure!(timeout.as_secs() >= 5, "no child comes up in less than 5s");
    Ok(timeout)
}

fn sha256(text: &str) -> anyhow::Result<String> {
    let valid = text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    ensure!(valid, "a SHA-256 is 64 hexadecimal digits, as sha256sum prints it");
    Ok(text.to_ascii_lowercase())
}

/// Each of the scheduler's flags that has a value: its name, its values as written, and whether they are the default.
pub(crate) fn flag_values(matches: &ArgMatches) -> Vec<(String, Vec<String>, bool)> {
    let describe = |flag: &Arg| {
        let id = flag.get_id().as_str();
        let values = match id {
            // The role may have been given as the earlier scheduler's list.
            "role" => vec![matches.get_one::<String>(id)?.clone()],
            _ => matches.get_raw(id)?.map(|value| value.to_string_lossy().into_owned()).collect(),
        };
        Some((flag.get_long()?.to_owned(), values, matches.value_source(id) == Some(ValueSource::DefaultValue)))
    };
    flags::flags_of::<Options>().get_arguments().filter_map(describe).collect()
}

/// The flags for `/configz`. A secret is either in a file or in a URL, whose credentials are removed here.
pub(super) fn configz(matches: &ArgMatches) -> BTreeMap<String, String> {
    let without_password = |value: &String| {
        let parts = value.split_once("://").and_then(|(scheme, rest)| Some((scheme, rest.rsplit_once('@')?.1)));
        parts.map_or_else(|| value.clone(), |(scheme, rest)| format!("{scheme}://{rest}"))
    };
    let join = |values: Vec<String>| Vec::from_iter(values.iter().map(without_password)).join(",");
    flag_values(matches).into_iter().map(|(name, values, _)| (name, join(values))).collect()
}
