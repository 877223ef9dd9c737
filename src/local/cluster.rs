//! The commands of `mesolet local` that work on a whole cluster.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{ExitCode, Stdio};

use anyhow::{Context, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use mesolet_local::ProgressKind::{Note, Step, Warning};
use mesolet_local::{AgentRuntime, ClusterStatus, Error, ImageSource, LocalCluster, PartFlag, ProgressKind, UpOptions};
use mesolet_proto::detect::Masters;

use crate::output::{LineKind, print_progress};
use crate::shutdown;

const MAX_AGENTS: i64 = 100;
/// The cluster's /24 has eight, and the control host and this machine take one each.
const MAX_SUBNETS: i64 = 6;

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

/// A flag that is left out keeps the value that the directory remembers.
#[derive(clap::Args)]
pub(crate) struct UpFlags {
    /// How many local agents there are. It can be raised later [default: 1]
    #[arg(long, value_name = "N", conflicts_with = "master", value_parser = clap::value_parser!(u8).range(1..=MAX_AGENTS))]
    agents: Option<u8>,
    /// Spread the agents over this many subnets, behind a router that drops pods' addresses [default: 0, one link]
    #[arg(long, value_name = "N", conflicts_with = "master", value_parser = clap::value_parser!(u8).range(0..=MAX_SUBNETS))]
    subnets: Option<u8>,
    /// Use this Mesos, and start no master and no agent
    #[arg(long, value_name = "URL", value_parser = masters)]
    master: Option<String>,
    /// The agents' container runtime [default: Docker if it is installed, else containerd]
    #[arg(long, value_parser = runtime())]
    runtime: Option<AgentRuntime>,
    /// Give pods no route out, and leave this machine's firewall alone
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    offline: Option<bool>,
    /// One more flag for a part, as in scheduler=--strategy=spread or agent-2/agent=--attributes=rack:b. May be
    /// repeated, and replaces all that an earlier `up` gave
    #[arg(long = "arg", value_name = "PART=FLAG", value_parser = part_flag)]
    args: Vec<PartFlag>,
    /// Drop the --arg flags of an earlier `up`
    #[arg(long, conflicts_with = "args")]
    no_args: bool,
    /// The cgroup below which the agents' containers go [default: /]
    #[arg(long, value_name = "PATH", value_parser = cgroup)]
    cgroup_root: Option<String>,
    /// Run this in place of mesolet for the master and the agents. The tests put Apache Mesos behind it
    #[arg(long, value_name = "FILE", hide = true, conflicts_with = "master")]
    mesos_program: Option<PathBuf>,
}

impl UpFlags {
    fn into_options(self) -> UpOptions {
        let Self { agents, subnets, master, runtime, offline, args, no_args, cgroup_root, mesos_program } = self;
        let args = (no_args || !args.is_empty()).then_some(args);
        UpOptions { agents, subnets, master, runtime, offline, args, cgroup_root, mesos_program }
    }
}

fn runtime() -> impl TypedValueParser<Value = AgentRuntime> {
    PossibleValuesParser::new(["docker", "cri"])
        .map(|name| if name == "cri" { AgentRuntime::Cri } else { AgentRuntime::Docker })
}

/// Keeps the text as it was written, since `Masters` prints without its password.
fn masters(text: &str) -> anyhow::Result<String> {
    text.parse::<Masters>()?;
    Ok(text.to_owned())
}

fn part_flag(text: &str) -> anyhow::Result<PartFlag> {
    let pair = text.split_once('=').filter(|(part, flag)| !part.is_empty() && flag.starts_with('-'));
    let (part, flag) = pair.context("write the part, =, and the flag, as in scheduler=--strategy=spread")?;
    Ok(PartFlag { part: part.to_owned(), flag: flag.to_owned() })
}

fn cgroup(text: &str) -> anyhow::Result<String> {
    let is_valid = text.starts_with('/') && text.split('/').all(|component| component != "..");
    ensure!(is_valid, "write an absolute path, such as /sandbox");
    Ok(text.trim_end_matches('/').to_owned())
}

fn progress(kind: ProgressKind, text: &str) {
    match kind {
        Step(verb) => print_progress(LineKind::Step, verb, text),
        Note => print_progress(LineKind::Note, "note", text),
        Warning => print_progress(LineKind::Warning, "warning", text),
    }
}

pub(super) async fn run(command: Command) -> anyhow::Result<ExitCode> {
    let open = |cluster_dir: &ClusterDir| LocalCluster::at(&cluster_dir.dir);
    match command {
        Command::Up { cluster_dir, flags } => {
            let cluster = open(&cluster_dir)?;
            match cluster.up(&flags.into_options(), &progress, &shutdown::on_signals()?).await {
                Err(Error::Interrupted) => return Ok(ExitCode::from(130)),
                other => other?,
            }
            let status = cluster.status().await?;
            let dashboard = status.scheduler;
            let when = if status.ready { "" } else { " once their Nodes are ready" };
            progress(Step("ready"), &format!("pods can run{when}; the dashboard is at http://{dashboard}/"));
            _ = writeln!(io::stdout(), "{} --kubeconfig {} get nodes", kubectl(), shell_quoted(&cluster.kubeconfig()));
        }
        Command::Status { cluster_dir, output } => {
            let status = open(&cluster_dir)?.status().await?;
            let text = if output == "json" { serde_json::to_string_pretty(&status)? } else { table(&status) };
            _ = writeln!(io::stdout(), "{text}");
            return Ok(if status.ready { ExitCode::SUCCESS } else { ExitCode::FAILURE });
        }
        Command::Down { cluster_dir, purge } => match open(&cluster_dir)?.down(purge, &progress).await {
            Err(Error::NoCluster(dir)) => progress(Note, &format!("there is no cluster in {}", dir.display())),
            Ok(()) if purge => progress(Step("down"), "nothing is left"),
            Ok(()) => progress(Step("down"), "its objects are kept for the next `up`; --purge deletes them"),
            Err(error) => return Err(error.into()),
        },
        Command::Load { cluster_dir, images, archive } => {
            let named = images.iter().map(|name| (name.clone(), ImageSource::Named(name)));
            let archives = archive.iter().map(|file| (shell_quoted(file), ImageSource::Archive(file)));
            for (name, image) in named.chain(archives) {
                let agents = open(&cluster_dir)?.load(image)?;
                let receivers = if agents.is_empty() { "the next `up`".to_owned() } else { agents.join(", ") };
                progress(Step("loaded"), &format!("{name}, for {receivers}"));
            }
        }
        Command::Exec { cluster_dir, host, command } => {
            let mut program = open(&cluster_dir)?.command(&host, &command[0])?;
            return Err(program.args(&command[1..]).stdin(Stdio::inherit()).exec()).context("cannot run nsenter");
        }
        Command::Stop(it) => open(&it.cluster_dir)?.set_stopped(&it.part, true).await?,
        Command::Start(it) => open(&it.cluster_dir)?.set_stopped(&it.part, false).await?,
        Command::Host(cluster_dir) => mesolet_local::run_host(&cluster_dir.dir).await?,
    }
    Ok(ExitCode::SUCCESS)
}

/// The command to show for `kubectl`: its bare name if the shell would find the same program, else its path.
fn kubectl() -> String {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let on_path = std::env::split_paths(&path).map(|dir| dir.join("kubectl")).find(|file| file.is_file());
    let ours = LocalCluster::kubectl().filter(|ours| Some(ours) != on_path.as_ref());
    ours.map_or("kubectl".into(), |it| shell_quoted(&it))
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
                let (failures, logs) = (part.failures, host.logs.display());
                state += &format!(" (failures: {failures}, the last with {how}; see {logs}/{name}.log)");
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

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    fn options(flags: &str) -> UpOptions {
        #[derive(Parser)]
        struct CommandLine {
            #[command(flatten)]
            flags: UpFlags,
        }
        CommandLine::parse_from(["up"].into_iter().chain(flags.split_whitespace())).flags.into_options()
    }

    #[test]
    fn flags_become_typed_options() {
        let given = options("--agents 2 --offline --runtime cri --arg etcd=--debug --cgroup-root /a/");
        assert_eq!((given.agents, given.offline, given.runtime), (Some(2), Some(true), Some(AgentRuntime::Cri)));
        assert_eq!(given.args.unwrap(), [PartFlag { part: "etcd".into(), flag: "--debug".into() }]);
        assert_eq!(given.cgroup_root.unwrap(), "/a");
        assert_eq!(options("--offline=false").offline, Some(false));
    }

    #[test]
    fn only_no_args_clears_the_stored_part_flags() {
        assert_eq!(options("").args, None);
        assert_eq!(options("--no-args").args, Some(Vec::new()));
    }
}
