//! `mesolet scheduler`: the framework as a service.

mod cluster;
mod console;
mod earlier_flags;
mod network;
pub(crate) mod settings;
mod upgrades;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, bail};
use mesolet_daemon::{LockError, duration};
use mesolet_podsource::{FileSource, Scope};
use mesolet_proto::detect::Masters;
use mesolet_scheduler::{Backend, Error, Service, StateDir};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::framework;
use crate::kubelet_flags::KubeletFlags;

const STATE_DIR: &str = "/var/lib/mesolet/scheduler";
const LOCK_RETRY: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
#[group(id = "scheduler")]
#[command(mut_arg("hostname_override", |flag| flag.hide(true)), mut_arg("node_ip", |flag| flag.hide(true)))]
pub(crate) struct Options {
    // First, because clap takes each later field's value out of the matches.
    #[command(flatten)]
    in_force: settings::InForce,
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
    /// Executors run as root, and as no one else
    #[arg(long = "mesos-user", value_name = "USER", hide = true)]
    _mesos_user: Option<String>,
    /// How long Mesos keeps the pods running with no scheduler
    #[arg(long, value_name = "DURATION", default_value = "168h", value_parser = duration::parse)]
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
    kubelet: KubeletFlags,
    #[command(flatten)]
    network: network::Options,
    #[command(flatten)]
    upgrades: upgrades::Options,
}

pub(crate) fn run(options: Options) -> anyhow::Result<ExitCode> {
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(serve(options));
    // A look at a directory on a stuck file system must not hold the exit up.
    runtime.shutdown_background();
    result.map(|()| ExitCode::SUCCESS)
}

async fn serve(mut options: Options) -> anyhow::Result<()> {
    if let Some(name) = ["hostname-override", "node-ip"].into_iter().find(|name| options.kubelet.has(name)) {
        bail!("{name} cannot be the same on every agent; leave it out, and set the agent's own hostname or address");
    }
    let mut framework = options.framework.framework("mesolet", options.master, options.kubelet)?;
    framework.policy.unreachable_timeout = Some(options.unreachable_timeout).filter(|timeout| !timeout.is_zero());
    let timeouts = [("suicide", options.executor_suicide_timeout), ("disconnect", options.executor_disconnect_timeout)];
    let timeouts =
        timeouts.into_iter().filter_map(|(name, it)| Some(format!("--{name}-timeout={}", duration::format(it?))));
    framework.executor_args.extend(timeouts);
    framework.rollout = Some(options.upgrades.into());
    framework.executor_args.extend(crate::logging::flag_for_executors());

    let shutdown = mesolet_daemon::shutdown::on_signals()?;
    let cluster = options.cluster.connect(&mut framework, options.network.needs_proxy_rights()).await?;
    let console = options.console.start(options.in_force.0).await?;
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
        let source = FileSource::new(path, Scope::Cluster, options.file_check_frequency, memory.as_deref())?;
        let (updates, received) = mpsc::channel(1);
        sources.spawn(source.run(updates));
        anyhow::Ok(received)
    };
    let service = Service {
        pods: options.pods.map(|path| watch("pods", &path)).transpose()?,
        static_pods: options.static_pods.map(|path| watch("static-pods", &path)).transpose()?,
        framework,
        backend,
        console,
        lease_duration: options.leader_elect.then_some(options.leader_elect_lease_duration),
        maintenance_lead_time: options.maintenance_lead_time,
        failover_timeout: options.failover_timeout,
        shutdown_grace: options.executor_shutdown_grace_period,
    };
    Ok(service.run(shutdown).await?)
}

async fn lock(directory: &Path, stand_by: bool) -> Result<StateDir, Error> {
    let mut said = false;
    loop {
        match StateDir::open(directory) {
            Err(Error::Locked(LockError::Held { .. })) if stand_by => {}
            result => return result,
        }
        if !std::mem::replace(&mut said, true) {
            tracing::warn!("standing by: another scheduler holds {}", directory.display());
        }
        tokio::time::sleep(LOCK_RETRY).await;
    }
}
