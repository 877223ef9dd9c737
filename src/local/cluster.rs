//! The commands of `mesolet local` that work on a whole cluster.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{ExitCode, Stdio};

use anyhow::Context;
use mesolet_local::{ClusterStatus, Error, ImageSource, LocalCluster, ProgressKind};

use super::up_flags::UpFlags;
use crate::progress::{LineKind, print_progress};
use crate::shutdown;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Start a Kubernetes cluster on this machine, or whatever of it is not running, and write DIR/kubeconfig
    Up {
        #[command(flatten)]
        cluster_dir: ClusterDir,
        #[command(flatten)]
        flags: UpFlags,
    },
    /// Show what of the cluster is running. Exits with 1 unless it is ready
    Status {
        #[command(flatten)]
        cluster_dir: ClusterDir,
        /// The form of the output
        #[arg(short, long, value_name = "FORMAT", default_value = "table", value_parser = ["table", "json"])]
        output: String,
    },
    /// Stop the cluster, and remove its containers, networks, cgroups and firewall rules. `up` brings its objects back
    Down {
        #[command(flatten)]
        cluster_dir: ClusterDir,
        /// Also delete its objects, keys, images and logs
        #[arg(long)]
        purge: bool,
    },
    /// Copy images from this machine's Docker to every local agent, now and at each later start
    Load {
        #[command(flatten)]
        cluster_dir: ClusterDir,
        /// Their names, such as web:dev
        #[arg(value_name = "IMAGE", required_unless_present = "archive")]
        images: Vec<String>,
        /// Load this file from `docker save`; may be repeated
        #[arg(long, value_name = "FILE")]
        archive: Vec<PathBuf>,
    },
    /// Run a program on one of the cluster's hosts, as in `exec agent-1 docker ps`
    Exec {
        #[command(flatten)]
        cluster_dir: ClusterDir,
        /// control, agent-1, agent-2, ...
        host: String,
        /// The program and its arguments
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<String>,
    },
    /// Kill one part, such as scheduler or agent-2/dockerd, and keep it stopped
    Stop(PartName),
    /// Let a part that was stopped run again
    Start(PartName),
    /// What `up` starts in each host's namespaces
    #[command(hide = true)]
    Host(ClusterDir),
}

#[derive(clap::Args)]
#[group(id = "cluster-dir")]
pub(crate) struct ClusterDir {
    /// The cluster's directory
    #[arg(long)]
    dir: PathBuf,
}

#[derive(clap::Args)]
pub(crate) struct PartName {
    #[command(flatten)]
    cluster_dir: ClusterDir,
    /// HOST/NAME as `status` shows it, or NAME for that part on every host
    part: String,
}

impl ClusterDir {
    fn cluster(&self) -> Result<LocalCluster, Error> {
        LocalCluster::at(&self.dir)
    }
}

fn progress(kind: ProgressKind, text: &str) {
    match kind {
        ProgressKind::Step(verb) => print_progress(LineKind::Step, verb, text),
        ProgressKind::Note => print_progress(LineKind::Note, "note", text),
        ProgressKind::Warning => print_progress(LineKind::Warning, "warning", text),
    }
}

pub(super) async fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Up { cluster_dir, flags } => {
            let cluster = cluster_dir.cluster()?;
            match cluster.up(&flags.into_options(), &progress, &shutdown::on_signals()?).await {
                Err(Error::Interrupted) => return Ok(ExitCode::from(130)),
                other => other?,
            }
            let dashboard = cluster.status().await?.scheduler;
            progress(ProgressKind::Step("ready"), &format!("pods can run; the dashboard is at http://{dashboard}/"));
            _ = writeln!(io::stdout(), "{} --kubeconfig {} get nodes", kubectl(), shell_quoted(&cluster.kubeconfig()));
        }
        Command::Status { cluster_dir, output } => {
            let status = cluster_dir.cluster()?.status().await?;
            let text = if output == "json" { serde_json::to_string_pretty(&status)? } else { table(&status) };
            _ = writeln!(io::stdout(), "{text}");
            return Ok(if status.ready { ExitCode::SUCCESS } else { ExitCode::FAILURE });
        }
        Command::Down { cluster_dir, purge } => match cluster_dir.cluster()?.down(purge, &progress).await {
            Err(Error::NoCluster(dir)) => {
                progress(ProgressKind::Note, &format!("there is no cluster in {}", dir.display()))
            }
            Ok(()) if purge => progress(ProgressKind::Step("down"), "nothing is left"),
            Ok(()) => {
                progress(ProgressKind::Step("down"), "its objects are kept for the next `up`; --purge deletes them")
            }
            Err(error) => return Err(error.into()),
        },
        Command::Load { cluster_dir, images, archive } => {
            let named = images.iter().map(|name| (name.clone(), ImageSource::Named(name)));
            for (name, image) in
                named.chain(archive.iter().map(|file| (shell_quoted(file), ImageSource::Archive(file))))
            {
                let agents = cluster_dir.cluster()?.load(image)?;
                let receivers = if agents.is_empty() { "the next `up`".to_owned() } else { agents.join(", ") };
                progress(ProgressKind::Step("loaded"), &format!("{name}, for {receivers}"));
            }
        }
        Command::Exec { cluster_dir, host, command } => {
            let mut program = cluster_dir.cluster()?.command(&host, &command[0])?;
            return Err(program.args(&command[1..]).stdin(Stdio::inherit()).exec()).context("cannot run nsenter");
        }
        Command::Stop(it) => it.cluster_dir.cluster()?.set_stopped(&it.part, true).await?,
        Command::Start(it) => it.cluster_dir.cluster()?.set_stopped(&it.part, false).await?,
        Command::Host(cluster_dir) => mesolet_local::run_host(&cluster_dir.dir).await?,
    }
    Ok(ExitCode::SUCCESS)
}

/// The command to show for `kubectl`: its bare name if the shell would find the same program, else its path.
fn kubectl() -> String {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let on_path = std::env::split_paths(&path).map(|dir| dir.join("kubectl")).find(|file| file.is_file());
    LocalCluster::kubectl()
        .filter(|ours| Some(ours) != on_path.as_ref())
        .map_or("kubectl".into(), |it| shell_quoted(&it))
}

fn shell_quoted(path: &Path) -> String {
    let text = path.display().to_string();
    let plain = text.chars().all(|it| it.is_alphanumeric() || "/._-+".contains(it));
    if plain { text } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

fn table(status: &ClusterStatus) -> String {
    if status.hosts.iter().all(|host| host.pid.is_none()) {
        return "the cluster is down; `mesolet local up` starts it".to_owned();
    }
    let mut lines = vec![format!("{:<34}{:<17}STATE", "PART", "ADDRESS")];
    for host in &status.hosts {
        for (name, part) in &host.parts {
            let mut state = if part.running { "running" } else { "stopped" }.to_owned();
            if let Some(how) = &part.last_exit {
                state += &format!(
                    " (failures: {}, the last with {how}; see {}/{name}.log)",
                    part.failures,
                    host.logs.display()
                );
            }
            lines.push(format!("{:<34}{:<17}{state}", format!("{}/{name}", host.name), host.address));
        }
    }
    let nodes = Vec::from_iter(status.nodes.iter().map(|(name, state)| format!("{name} ({state})")));
    lines.push(format!("\nnodes       {}", status.problem.clone().unwrap_or_else(|| nodes.join(", "))));
    lines.push(format!("master      {}\nscheduler   {}", status.master, status.scheduler));
    lines.push(format!("kubeconfig  {}", status.kubeconfig.display()));
    lines.join("\n")
}
