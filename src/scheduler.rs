//! `mesolet scheduler`: the framework as a service.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, bail};
use mesolet_daemon::duration;
use mesolet_podsource::{FileSource, Scope};
use mesolet_proto::detect::Masters;
use mesolet_scheduler::{Service, StateDir};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::framework;
use crate::kubelet_flags::KubeletFlags;

#[derive(clap::Args)]
#[group(id = "scheduler")]
#[command(mut_arg("hostname_override", |flag| flag.hide(true)), mut_arg("node_ip", |flag| flag.hide(true)))]
pub(crate) struct Options {
    /// The Mesos master: host:port, http(s)://host:port, or a comma-separated list
    #[arg(long, value_name = "URL")]
    master: Masters,
    /// Manifests whose pods are kept running, each on one agent
    #[arg(long, value_name = "DIR", required_unless_present = "static_pods")]
    pods: Option<PathBuf>,
    /// Manifests whose pods are kept running on every agent
    #[arg(long, value_name = "DIR")]
    static_pods: Option<PathBuf>,
    /// How often manifests are read in case a change went unreported
    #[arg(long, value_name = "DURATION", default_value = "20s", value_parser = duration::parse)]
    file_check_frequency: Duration,
    /// For the framework's ID and its journal. A scheduler with the same directory takes the pods over
    #[arg(long, value_name = "DIR", default_value = "/var/lib/mesolet/scheduler")]
    state_dir: PathBuf,
    /// A YAML file whose `kubelet` section sets the flags below for every executor
    #[arg(long, value_name = "FILE")]
    settings: Option<PathBuf>,
    /// Where operators find /healthz, /readyz and /api/v1/state
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:10251")]
    listen: SocketAddr,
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
    framework: framework::Options,
    #[command(flatten)]
    kubelet: KubeletFlags,
}

pub(crate) fn run(options: Options) -> anyhow::Result<ExitCode> {
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(serve(options));
    // A look at a directory on a stuck file system must not hold the exit up.
    runtime.shutdown_background();
    result.map(|()| ExitCode::SUCCESS)
}

async fn serve(mut options: Options) -> anyhow::Result<()> {
    if let Some(path) = &options.settings {
        options.kubelet.add_file(path)?;
    }
    if let Some(name) = ["hostname-override", "node-ip"].into_iter().find(|name| options.kubelet.has(name)) {
        bail!("{name} cannot be the same on every agent; leave it out, and set the agent's own hostname or address");
    }
    let mut framework = options.framework.framework("mesolet", options.master, options.kubelet)?;
    framework.policy.unreachable_timeout = Some(options.unreachable_timeout).filter(|timeout| !timeout.is_zero());
    let timeouts = [("suicide", options.executor_suicide_timeout), ("disconnect", options.executor_disconnect_timeout)];
    let timeouts =
        timeouts.into_iter().filter_map(|(name, it)| Some(format!("--{name}-timeout={}", duration::format(it?))));
    framework.executor_args.extend(timeouts);

    let shutdown = mesolet_daemon::shutdown::on_signals()?;
    let state = StateDir::open(&options.state_dir)?;
    let mut sources = JoinSet::new();
    let mut watch = |flag: &str, path: &Path| {
        // An empty directory means "stop every pod", so a mistyped one must not pass for it.
        path.metadata().with_context(|| format!("--{flag} {}", path.display()))?;
        let memory = options.state_dir.join(flag);
        let source = FileSource::new(path, Scope::Cluster, options.file_check_frequency, Some(&memory))?;
        let (updates, received) = mpsc::channel(1);
        sources.spawn(source.run(updates));
        anyhow::Ok(received)
    };
    let service = Service {
        pods: options.pods.map(|path| watch("pods", &path)).transpose()?,
        static_pods: options.static_pods.map(|path| watch("static-pods", &path)).transpose()?,
        framework,
        state,
        listen: options.listen,
        failover_timeout: options.failover_timeout,
        shutdown_grace: options.executor_shutdown_grace_period,
    };
    Ok(service.run(shutdown).await?)
}
