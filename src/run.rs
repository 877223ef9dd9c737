//! `mesolet run`: runs the pods of some manifests as Mesos tasks, once, and shows them.
//!
//! | module | job |
//! |---|---|
//! | `session` | Launches the pods, and stops them when it must. |
//! | `outcome` | Pure. When to give up on a pod, and what its final status means. |
//! | `follower` | Reads one task's output and events from its agent. |
//! | `steps` | Pure. Turns events and statuses into progress lines. |
//! | `event`, `terminal` | What there is to show, and showing it. |
//! | `scratch` | The local Mesos's temporary directory. |

mod event;
mod follower;
mod outcome;
mod scratch;
mod session;
mod steps;
mod terminal;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use mesolet_contract::NodeConfig;
use mesolet_daemon::duration;
use mesolet_local::LocalMesos;
use mesolet_pod::{PodBundle, PodUid, manifest};
use mesolet_proto::detect::Masters;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, watch};
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use self::event::{RunOutcome, StopMode};
use self::scratch::ScratchDir;
use self::terminal::Terminal;
use crate::framework;
use crate::node_flags::NodeFlags;
use crate::output::{self, LineKind};

const NOT_RUN: u8 = 125;
const INTERRUPTED: u8 = 130;
/// The exit code that a shell reports for a process killed by SIGPIPE.
const BROKEN_PIPE: u8 = 141;

/// Not the system's temporary directory: volumes need a disk, and only root may create entries here.
const NODE_PARENT: &str = "/var/lib";
const MAX_QUEUED_EVENTS: usize = 256;
/// How long an interrupted run waits for a reader that has stalled.
const READER_TIMEOUT: Duration = Duration::from_secs(1);
/// `timeout` signals both its child and its process group. The same signal again this soon counts once.
const SIGNAL_DEBOUNCE: Duration = Duration::from_millis(100);
const WARDEN_POLL: Duration = Duration::from_millis(20);
const WARDEN_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
#[group(id = "run")]
#[command(
    mut_arg("root_dir", |flag| flag.default_value(NODE_PARENT).help("Where the node's temporary directory is made")),
    mut_arg("pod_logs_dir", |flag| flag.hide(true)),
    mut_arg("container_logs_dir", |flag| flag.hide(true))
)]
pub(crate) struct Options {
    /// Manifests: files, directories, or - for standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// A Mesos master: host:port, http(s)://host:port, a comma-separated list, or a zk:// URL
    /// [default: the local Mesos, a stand-in]
    #[arg(long, value_name = "URL")]
    master: Option<Masters>,
    /// What the local Mesos's agent has, like "cpus:1.5;mem:700" [default: this machine's]
    #[arg(long, value_name = "RESOURCES", conflicts_with = "master")]
    resources: Option<String>,
    /// Give up on a pod that has waited this long for room; 0 for never
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = duration::parse)]
    pending_timeout: Duration,
    /// Show only output, warnings and errors
    #[arg(short, long)]
    quiet: bool,
    #[command(flatten)]
    framework: framework::Options,
    #[command(flatten)]
    nodes: NodeFlags,
}

pub(crate) fn run(options: Options) -> anyhow::Result<ExitCode> {
    let attempt = || {
        let Some(pods) = read_pods(&options) else { return Ok(NOT_RUN) };
        ensure!(
            options.master.is_some() || nix::unistd::geteuid().is_root(),
            "running pods on this machine needs root, for cgroups and mounts; use sudo, or name a Mesos with --master"
        );
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
        let code = runtime.block_on(with_mesos(options, pods));
        // A write to a stalled reader may still be under way.
        runtime.shutdown_background();
        code
    };
    Ok(ExitCode::from(attempt().unwrap_or_else(|error| {
        output::error(format!("{error:#}"));
        NOT_RUN
    })))
}

/// Reads the manifests, and prints all their problems before anything starts. `None` if any pod cannot be run.
fn read_pods(options: &Options) -> Option<Vec<PodBundle>> {
    let print = |kind, label, lines: &[manifest::Diagnostic]| {
        lines.iter().for_each(|line| output::print_progress(kind, label, &line.to_string()));
    };
    let manifests = manifest::read(&options.files);
    let manifests = manifests.inspect_err(|errors| errors.to_string().lines().for_each(output::error)).ok()?;
    print(LineKind::Warning, "warning", &manifests.warnings);
    for workload in &manifests.workloads {
        if !options.quiet {
            print(LineKind::Note, "note", &workload.notes);
        }
        print(LineKind::Warning, "warning", &workload.warnings);
        print(LineKind::Error, "error", &workload.refusals);
    }
    if manifests.workloads.is_empty() {
        output::error("there is nothing to run: no Pod, and no workload with a pod template");
        return None;
    }
    let runnable = |workload: manifest::Workload| {
        workload.refusals.is_empty().then(|| workload.into_bundle(PodUid::from_bytes(Uuid::new_v4().into_bytes())))
    };
    manifests.workloads.into_iter().map(runnable).collect()
}

async fn with_mesos(mut options: Options, pods: Vec<PodBundle>) -> anyhow::Result<u8> {
    let (stop_mode, stop_requests) = watch::channel(StopMode::None);
    let _signals = stop_on_signals(stop_mode.clone())?;
    let mut config = node_config(&options.nodes);
    if let Some(masters) = options.master.take() {
        return run_pods(options, config, masters, pods, stop_mode, stop_requests).await;
    }
    options.framework.for_local_mesos()?;
    // The embedded Mesos listens on loopback, and refuses containers.
    config.executor.mesos_access.close_mesos = false;
    config.kubelet.images.docker_config = config.kubelet.images.docker_config.or_else(own_docker_config);
    make_paths_absolute(&mut config)?;
    let node_dir = config.executor.node.root_dir.clone();
    let scratch = ScratchDir::new().context("cannot make a temporary directory; check TMPDIR")?;
    let mesos = LocalMesos::start(&scratch.path, options.resources.as_deref()).await?;
    let code = run_pods(options, config, mesos.master().into(), pods, stop_mode, stop_requests).await;
    mesos.shutdown().await;
    // If the executor was killed, its warden is still cleaning up, and removes this directory last.
    let removed = async {
        while node_dir.exists() {
            tokio::time::sleep(WARDEN_POLL).await;
        }
    };
    if tokio::time::timeout(WARDEN_TIMEOUT, removed).await.is_err() {
        let text = format!("the executor's warden has yet to remove {}", node_dir.display());
        output::print_progress(LineKind::Warning, "warning", &text);
    }
    code
}

async fn run_pods(
    options: Options,
    config: NodeConfig,
    masters: Masters,
    pods: Vec<PodBundle>,
    stop_mode: watch::Sender<StopMode>,
    stop_requests: watch::Receiver<StopMode>,
) -> anyhow::Result<u8> {
    let framework = options.framework.framework("mesolet-run", masters, config)?;
    let (events, queued) = mpsc::channel(MAX_QUEUED_EVENTS);
    let (terminal, mut interrupts) = (Terminal::new(&pods, options.quiet), stop_mode.subscribe());
    let shown = tokio::task::spawn_blocking(move || terminal.show(queued, &stop_mode));
    let pending_timeout = Some(options.pending_timeout).filter(|timeout| !timeout.is_zero());
    let outcome = session::run(framework, pods, pending_timeout, stop_requests, events).await?;
    let interrupted = async {
        _ = interrupts.wait_for(|mode| *mode != StopMode::None).await;
        tokio::time::sleep(READER_TIMEOUT).await;
    };
    let written = tokio::select! {
        written = shown => written?,
        () = interrupted => return Ok(INTERRUPTED),
    };
    Ok(match (outcome, written) {
        (_, Err(error)) if error.kind() != std::io::ErrorKind::BrokenPipe => NOT_RUN,
        (RunOutcome::NotRun, _) => NOT_RUN,
        (RunOutcome::Stopped, Err(_)) => BROKEN_PIPE,
        (RunOutcome::Stopped, _) => INTERRUPTED,
        (RunOutcome::Succeeded, _) => 0,
        (RunOutcome::Failed(code), _) => u8::try_from(code).unwrap_or(1),
    })
}

/// Each run is a node of its own, in a temporary directory.
fn node_config(flags: &NodeFlags) -> NodeConfig {
    let mut config = flags.config();
    config.executor.temporary_root = true;
    config.executor.node.root_dir.push(format!("mesolet-run-{:08x}", Uuid::new_v4().as_fields().0));
    let runtime = &mut config.executor.runtime;
    // An executor inherits no environment.
    if runtime.docker_endpoint.is_none() && runtime.container_runtime_endpoint.is_none() {
        runtime.docker_endpoint = std::env::var("DOCKER_HOST").ok().filter(|host| !host.is_empty());
    }
    config
}

/// An executor's working directory is its sandbox, not the caller's.
fn make_paths_absolute(config: &mut NodeConfig) -> std::io::Result<()> {
    let (node, network) = (&mut config.executor.node, &mut config.executor.runtime.network);
    let optional = network.cni_conf_dir.iter_mut().chain(&mut config.kubelet.images.docker_config);
    for path in optional.chain(&mut network.cni_bin_dir).chain([&mut node.root_dir]) {
        *path = std::path::absolute(&path)?;
    }
    if let Some(file) = config.kubelet.dns.resolv_conf.as_mut().filter(|file| !file.is_empty()) {
        *file = std::path::absolute(&file)?.to_string_lossy().into_owned();
    }
    Ok(())
}

/// The user's Docker configuration, so that `docker login` is enough to pull private images.
fn own_docker_config() -> Option<PathBuf> {
    let home = || Some(std::env::home_dir()?.join(".docker"));
    let directory = std::env::var_os("DOCKER_CONFIG").map(PathBuf::from).or_else(home)?;
    Some(directory).filter(|directory| directory.to_str().is_some() && directory.join("config.json").exists())
}

/// The first signal stops the pods, the second kills them, and the third leaves them to Mesos.
fn stop_on_signals(stop_mode: watch::Sender<StopMode>) -> std::io::Result<AbortOnDropHandle<()>> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(AbortOnDropHandle::new(tokio::spawn(async move {
        let (mut modes, mut last) = ([StopMode::Graceful, StopMode::Kill, StopMode::Abandon].into_iter(), None);
        loop {
            let kind = tokio::select! {
                _ = interrupt.recv() => SignalKind::interrupt(),
                _ = terminate.recv() => SignalKind::terminate(),
            };
            let before = last.replace((kind, Instant::now()));
            if before.is_none_or(|(earlier, at)| earlier != kind || at.elapsed() > SIGNAL_DEBOUNCE) {
                let Some(mode) = modes.next() else { return };
                stop_mode.send_modify(|current| *current = mode.max(*current));
            }
        }
    })))
}
