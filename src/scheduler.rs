//! `mesolet scheduler`: the framework as a service.

mod cluster;
mod console;
mod earlier_flags;
mod in_force;
mod network;
mod upgrades;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, bail};
use mesolet_console::ConsoleServer;
use mesolet_daemon::{LockError, duration};
use mesolet_podsource::{FileSource, ManifestScope};
use mesolet_proto::detect::Masters;
use mesolet_scheduler::inspect::Recorder;
use mesolet_scheduler::{Backend, Error, Service, StateDir};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use self::earlier_flags::EarlierAliases;
use crate::framework;
use crate::node_flags::NodeFlags;

const STATE_DIR: &str = "/var/lib/mesolet/scheduler";
const LOCK_RETRY: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
#[group(id = "scheduler")]
#[command(mut_arg("hostname_override", |flag| flag.hide(true)), mut_arg("node_ip", |flag| flag.hide(true)))]
#[command(earlier_aliases())]
pub(crate) struct Options {
    // First, because clap takes each later field's value out of the matches.
    #[command(flatten)]
    in_force: in_force::InForce,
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
    #[command(flatten)]
    network: network::Options,
    #[command(flatten)]
    upgrades: upgrades::Options,
    #[command(flatten)]
    earlier: earlier_flags::Options,
}

pub(crate) fn run(options: Options) -> anyhow::Result<ExitCode> {
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(serve(options));
    // A look at a directory on a stuck file system must not hold the exit up.
    runtime.shutdown_background();
    result.map(|()| ExitCode::SUCCESS)
}

async fn serve(mut options: Options) -> anyhow::Result<()> {
    let mut nodes = options.nodes.config();
    let node = &nodes.executor.node;
    for (name, is_given) in
        [("hostname-override", node.hostname_override.is_some()), ("node-ip", node.node_ip.is_some())]
    {
        if is_given {
            bail!(
                "{name} cannot be the same on every agent; leave it out, and set the agent's own hostname or address"
            );
        }
    }
    nodes.executor.suicide_timeout = options.executor_suicide_timeout.unwrap_or(nodes.executor.suicide_timeout);
    nodes.executor.disconnect_timeout = options.executor_disconnect_timeout;
    nodes.json_logs = crate::logging::is_json();
    let mut framework = options.framework.framework("mesolet", options.master, nodes)?;
    framework.policy.unreachable_timeout = Some(options.unreachable_timeout).filter(|timeout| !timeout.is_zero());
    framework.rollout = Some(options.upgrades.into());
    options.earlier.apply(&mut framework.policy, &mut options.in_force.0);

    let shutdown = crate::shutdown::on_signals()?;
    let cluster = options.cluster.connect(&mut framework, options.network.needs_proxy_rights()).await?;
    let (recorder, inspector) = Recorder::with_inspector();
    let console = ConsoleServer::start(options.console.server_options(options.in_force.0)?, inspector).await?;
    let mut sources = JoinSet::new();
    let backend = if let Some(cluster) = cluster {
        options.network.apply(&mut framework, &cluster, &mut sources);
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
        sources.spawn(source.run(updates));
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
