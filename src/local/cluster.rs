//! The commands of `mesolet local` that work on a whole cluster.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{ExitCode, Stdio};

use anyhow::Context;
use mesolet_daemon::shutdown;
use mesolet_local::{Error, Image, LocalCluster, Status, Wishes};

use crate::progress::{Tone, say};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Start a Kubernetes cluster on this machine, or whatever of it is not running, and write DIR/kubeconfig
    Up {
        #[command(flatten)]
        place: Place,
        #[command(flatten)]
        wishes: Wishes,
    },
    /// Show what of the cluster is running. Exits with 1 unless it is ready
    Status {
        #[command(flatten)]
        place: Place,
        /// The form of the output
        #[arg(short, long, value_name = "FORMAT", default_value = "table", value_parser = ["table", "json"])]
        output: String,
    },
    /// Stop the cluster, and remove its containers, networks, cgroups and firewall rules. `up` brings its objects back
    Down {
        #[command(flatten)]
        place: Place,
        /// Also delete its objects, keys, images and logs
        #[arg(long)]
        purge: bool,
    },
    /// Copy images from this machine's Docker to every local agent, now and at each later start
    Load {
        #[command(flatten)]
        place: Place,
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
        place: Place,
        /// control, agent-1, agent-2, ...
        host: String,
        /// The program and its arguments
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<String>,
    },
    /// Kill one part, such as scheduler or agent-2/dockerd, and keep it stopped
    Stop(Part),
    /// Let a part that was stopped run again
    Start(Part),
    /// What `up` starts in each host's namespaces
    #[command(hide = true)]
    Host(Place),
}

#[derive(clap::Args)]
#[group(id = "cluster-place")]
pub(crate) struct Place {
    /// The cluster's directory
    #[arg(long)]
    dir: PathBuf,
}

#[derive(clap::Args)]
pub(crate) struct Part {
    #[command(flatten)]
    place: Place,
    /// HOST/NAME as `status` shows it, or NAME for that part on every host
    part: String,
}

impl Place {
    fn cluster(&self) -> Result<LocalCluster, Error> {
        LocalCluster::at(&self.dir)
    }
}

fn progress(word: &str, text: &str) {
    let tone = match word {
        "warning" => Tone::Warning,
        "note" => Tone::Note,
        _ => Tone::Step,
    };
    say(tone, word, text);
}

pub(super) async fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Up { place, wishes } => {
            let cluster = place.cluster()?;
            match cluster.up(&wishes, &progress, &shutdown::on_signals()?).await {
                Err(Error::Interrupted) => return Ok(ExitCode::from(130)),
                other => other?,
            }
            progress(
                "ready",
                &format!("pods can run; the dashboard is at http://{}/", cluster.status().await?.scheduler),
            );
            _ = writeln!(io::stdout(), "{} --kubeconfig {} get nodes", kubectl(), quoted(&cluster.kubeconfig()));
        }
        Command::Status { place, output } => {
            let status = place.cluster()?.status().await?;
            let text = if output == "json" { serde_json::to_string_pretty(&status)? } else { table(&status) };
            _ = writeln!(io::stdout(), "{text}");
            return Ok(if status.ready { ExitCode::SUCCESS } else { ExitCode::FAILURE });
        }
        Command::Down { place, purge } => match place.cluster()?.down(purge, &progress).await {
            Err(Error::NoCluster(dir)) => progress("note", &format!("there is no cluster in {}", dir.display())),
            Ok(()) if purge => progress("down", "nothing is left"),
            Ok(()) => progress("down", "its objects are kept for the next `up`; --purge deletes them"),
            Err(error) => return Err(error.into()),
        },
        Command::Load { place, images, archive } => {
            let named = images.iter().map(|name| (name.clone(), Image::Named(name)));
            for (name, image) in named.chain(archive.iter().map(|file| (quoted(file), Image::Archive(file)))) {
                let agents = place.cluster()?.load(image)?;
                let whither = if agents.is_empty() { "the next `up`".to_owned() } else { agents.join(", ") };
                progress("loaded", &format!("{name}, for {whither}"));
            }
        }
        Command::Exec { place, host, command } => {
            let mut program = place.cluster()?.command(&host, &command[0])?;
            return Err(program.args(&command[1..]).stdin(Stdio::inherit()).exec()).context("cannot run nsenter");
        }
        Command::Stop(it) => it.place.cluster()?.set_stopped(&it.part, true).await?,
        Command::Start(it) => it.place.cluster()?.set_stopped(&it.part, false).await?,
        Command::Host(place) => mesolet_local::run_host(&place.dir).await?,
    }
    Ok(ExitCode::SUCCESS)
}

/// By its bare name if the shell would find the same one.
fn kubectl() -> String {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let on_path = std::env::split_paths(&path).map(|dir| dir.join("kubectl")).find(|file| file.is_file());
    LocalCluster::kubectl().filter(|ours| Some(ours) != on_path.as_ref()).map_or("kubectl".into(), |it| quoted(&it))
}

/// For a shell.
fn quoted(path: &Path) -> String {
    let text = path.display().to_string();
    let plain = text.chars().all(|it| it.is_alphanumeric() || "/._-+".contains(it));
    if plain { text } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

fn table(status: &Status) -> String {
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
