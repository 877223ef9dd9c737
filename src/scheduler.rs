//! `mesolet scheduler`: the framework as a service.

mod cluster;
mod console;
mod earlier_flags;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches};
use mesolet_config::ClusterNetworkOptions;
use mesolet_console::ConsoleServer;
use mesolet_daemon::{LockError, duration};
use mesolet_kubeapi::Rate;
use mesolet_network::{keep_routes, plugins_to_serve, proxy_to_serve, wants_plugins};
use mesolet_podsource::{FileSource, ManifestScope};
use mesolet_proto::detect::Masters;
use mesolet_scheduler::inspect::Recorder;
use mesolet_scheduler::{Backend, Error, ExecutorSource, Framework, RolloutPolicy, Service, StateDir};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::node_flags::{Flags, NodeFlags};
use crate::{flags, framework};

const STATE_DIR: &str = "/var/lib/mesolet/scheduler";
const LOCK_RETRY: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
#[group(id = "scheduler")]
#[command(mut_arg("hostname_override", |flag| flag.hide(true)), mut_arg("node_ip", |flag| flag.hide(true)))]
#[command(mut_args = earlier_flags::add_aliases)]
pub(crate) struct Options {
    /// The Mesos master: host:port, http(s)://host:port, a comma-separated list, or zk://host:port,.../path
    #[arg(long, value_name = "URL")]
    master: Masters,
    /// Manifests whose pods are kept running, each on one agent
    #[arg(long, value_name = "DIR", required_unless_present_any = ["static_pods", "kubeconfig"], conflicts_with = "kubeconfig")]
    pods: Option<PathBuf>,
    /// Manifests whose pods are kept running on every agent
    #[arg(long, value_name = "DIR")]
    static_pods: Option<PathBuf>,
    /// How often manifests are read in case a change went unreported
    #[arg(long, value_name = "DURATION", default_value = "20s", value_parser = duration::parse_period)]
    file_check_frequency: Duration,
    /// For the framework's ID and its journal. A scheduler with the same directory takes the pods over [default:
    /// /var/lib/mesolet/scheduler; with --kubeconfig none, and it only keeps the last good static pods]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// A YAML file of flags and their values. The command line and the environment go before it
    #[arg(long, value_name = "FILE")]
    settings: Option<PathBuf>,
    /// Stand by while another scheduler holds the framework's Lease, or with no API server the lock on --state-dir
    #[arg(long, value_name = "BOOL", default_value_t = true, action = clap::ArgAction::Set,
          num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    leader_elect: bool,
    /// How long a dead leader's Lease holds the others back. A leader that cannot renew it stops after two thirds
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = duration::parse)]
    leader_elect_lease_duration: Duration,
    /// How long before a Mesos maintenance window its Nodes are cordoned and their pods evicted
    #[arg(long, value_name = "DURATION", default_value = "15m", value_parser = duration::parse)]
    maintenance_lead_time: Duration,
    /// How long Mesos keeps the pods running with no scheduler
    #[arg(long, value_name = "DURATION", default_value = "168h", value_parser = earlier_flags::failover_timeout)]
    failover_timeout: Duration,
    /// Count a pod as ended once its agent has been unreachable for this long, though it may still run; 0 for never
    #[arg(long, value_name = "DURATION", default_value = "0", value_parser = duration::parse)]
    unreachable_timeout: Duration,
    /// An executor with no task exits after this long; 0 for never [default: 20m]
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    executor_suicide_timeout: Option<Duration>,
    /// An executor that has lost its agent stops its pods after this long [default: the agent's recovery timeout]
    #[arg(long, value_name = "DURATION", value_parser = duration::parse)]
    executor_disconnect_timeout: Option<Duration>,
    /// How long pods get to stop when Mesos shuts their executor down
    #[arg(long, value_name = "DURATION", default_value = "40s", value_parser = duration::parse)]
    executor_shutdown_grace_period: Duration,
    #[command(flatten)]
    console: console::Options,
    #[command(flatten)]
    cluster: cluster::Options,
    #[command(flatten)]
    framework: framework::Options,
    #[command(flatten)]
    nodes: NodeFlags,
    /// Keep routes from this machine to every node's pods, so that an API server here reaches webhooks
    #[arg(long, requires = "kubeconfig", help_heading = "Cluster network")]
    install_control_plane_routes: bool,
    #[command(flatten)]
    network: Flags<ClusterNetworkOptions>,
    #[command(flatten)]
    upgrades: UpgradeFlags,
    #[command(flatten)]
    earlier: earlier_flags::Options,
}

#[derive(clap::Args)]
#[group(id = "scheduler-upgrades")]
#[command(next_help_heading = "Upgrades")]
struct UpgradeFlags {
    /// How many running executors take up a new program or new settings at a time, after the first; 0 for none
    #[arg(long, value_name = "N", default_value_t = 3)]
    upgrade_parallelism: usize,
    /// An executor goes back to what it ran if its new child has not come up within this long
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = upgrade_timeout)]
    upgrade_timeout: Duration,
    /// The rollout halts once more executors than this have gone back
    #[arg(long, value_name = "N", default_value_t = 0)]
    upgrade_max_failures: usize,
    /// The hashes that the program at --executor-path may have [default: this program's]
    #[arg(long, value_name = "HEX,...", requires = "executor_path", value_delimiter = ',', value_parser = sha256)]
    executor_sha256: Vec<String>,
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

pub(crate) fn run(options: Options, matches: &ArgMatches) -> anyhow::Result<ExitCode> {
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(serve(options, in_force(matches)));
    // A look at a directory on a stuck file system must not hold the exit up.
    runtime.shutdown_background();
    result.map(|()| ExitCode::SUCCESS)
}

async fn serve(mut options: Options, mut in_force: BTreeMap<String, String>) -> anyhow::Result<()> {
    let mut nodes = options.nodes.config();
    let advice = "cannot be the same on every agent; leave it out, and set the agent's own hostname or address";
    ensure!(nodes.executor.node.hostname_override.is_none(), "hostname-override {advice}");
    ensure!(nodes.executor.node.node_ip.is_none(), "node-ip {advice}");
    nodes.executor.suicide_timeout = options.executor_suicide_timeout.unwrap_or(nodes.executor.suicide_timeout);
    nodes.executor.disconnect_timeout = options.executor_disconnect_timeout;
    nodes.json_logs = crate::logging::is_json();
    let mut framework = options.framework.framework("mesolet", options.master, nodes)?;
    framework.policy.unreachable_timeout = Some(options.unreachable_timeout).filter(|timeout| !timeout.is_zero());
    framework.rollout = Some(RolloutPolicy {
        parallelism: options.upgrades.upgrade_parallelism,
        timeout: options.upgrades.upgrade_timeout,
        max_failures: options.upgrades.upgrade_max_failures,
        sha256: options.upgrades.executor_sha256,
    });
    options.earlier.apply(&mut framework.policy, &mut in_force);

    let shutdown = crate::shutdown::on_signals()?;
    let cluster = options.cluster.connect(&mut framework, options.network.needs_kube_proxy_credentials()).await?;
    let (recorder, inspector) = Recorder::with_inspector();
    let console = ConsoleServer::start(options.console.server_options(in_force)?, inspector).await?;
    let mut tasks = JoinSet::new();
    let backend = if let Some(cluster) = cluster {
        set_cluster_network(&mut framework, options.network.0);
        if options.install_control_plane_routes {
            let (client, owner) = (cluster.connection.client(Rate::UNLIMITED), format!("scheduler {}", framework.name));
            tasks.spawn(async move { match keep_routes(client, &owner).await {} });
        }
        Backend::Cluster(Box::new(cluster))
    } else {
        let state = lock(options.state_dir.get_or_insert_with(|| STATE_DIR.into()), options.leader_elect);
        let Some(state) = shutdown.run_until_cancelled(state).await else { return Ok(()) };
        Backend::Files(state?)
    };
    let mut watch = |flag: &str, path: &Path| {
        // An empty directory means "stop every pod", so a mistyped one must not pass for it.
        path.metadata().with_context(|| format!("--{flag} {}", path.display()))?;
        let memory = options.state_dir.as_ref().map(|directory| directory.join(flag));
        let source = FileSource::new(path, ManifestScope::Cluster, options.file_check_frequency, memory.as_deref())?;
        let (updates, received) = mpsc::channel(1);
        tasks.spawn(source.run(updates));
        anyhow::Ok(received)
    };
    let service = Service {
        pods: options.pods.map(|path| watch("pods", &path)).transpose()?,
        static_pods: options.static_pods.map(|path| watch("static-pods", &path)).transpose()?,
        framework,
        backend,
        console: console.address.clone(),
        recorder,
        lease_duration: options.leader_elect.then_some(options.leader_elect_lease_duration),
        maintenance_lead_time: options.maintenance_lead_time,
        failover_timeout: options.failover_timeout,
        shutdown_grace: options.executor_shutdown_grace_period,
    };
    Ok(service.run(shutdown).await?)
}

async fn lock(directory: &Path, stand_by: bool) -> Result<StateDir, Error> {
    let mut logged = false;
    loop {
        match StateDir::open(directory) {
            Err(Error::Locked(LockError::Held { .. })) if stand_by => {}
            result => return result,
        }
        if !std::mem::replace(&mut logged, true) {
            tracing::warn!("standing by: another scheduler holds {}", directory.display());
        }
        tokio::time::sleep(LOCK_RETRY).await;
    }
}

/// Hands the flags on to executors, and serves them the programs for which no flag names a place.
fn set_cluster_network(framework: &mut Framework, network: ClusterNetworkOptions) {
    let runtime = &framework.node_config.executor.runtime;
    if let ExecutorSource::Served { helpers, .. } = &mut framework.executor_source {
        helpers.extend((network.run_proxy && network.proxy_path.is_none()).then(proxy_to_serve).flatten());
        helpers.extend(wants_plugins(runtime).then(plugins_to_serve).into_iter().flatten());
    }
    framework.node_config.executor.network = network;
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

/// The flags for `/configz`. Secrets are given only as the names of files, or inside URLs, which lose them here.
fn in_force(matches: &ArgMatches) -> BTreeMap<String, String> {
    let without_password = |value: &String| {
        let parts = value.split_once("://").and_then(|(scheme, rest)| Some((scheme, rest.rsplit_once('@')?.1)));
        parts.map_or_else(|| value.clone(), |(scheme, rest)| format!("{scheme}://{rest}"))
    };
    let join = |values: Vec<String>| Vec::from_iter(values.iter().map(without_password)).join(",");
    flag_values(matches).into_iter().map(|(name, values, _)| (name, join(values))).collect()
}
