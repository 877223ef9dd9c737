//! `mesolet node`: operations on one Node of a cluster.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use mesolet_daemon::duration;
use mesolet_scheduler::restart::{Outcome, Progress, Restart, RestartError, RestartOptions};

use crate::operator::{Cluster, default_kubeconfig, parse_name};
use crate::output::{self, LineKind};

const INTERRUPTED: u8 = 130;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Drain a Node within its disruption budgets, replace its executor, and uncordon it once it is ready
    Restart(Options),
}

#[derive(clap::Args)]
#[group(id = "node-restart")]
pub(crate) struct Options {
    /// The Node's name
    #[arg(value_parser = |text: &str| parse_name(text.strip_prefix("node/").unwrap_or(text)))]
    node: String,
    /// The cluster [default: $KUBECONFIG, or ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Give up after this long, and uncordon the Node; 0 for never
    #[arg(long, value_name = "DURATION", default_value = "15m", value_parser = duration::parse)]
    timeout: Duration,
    /// Also evict pods that no controller would replace
    #[arg(long)]
    force: bool,
    /// Also evict pods that have an emptyDir, whose files are lost
    #[arg(long)]
    delete_emptydir_data: bool,
}

pub(crate) async fn run(Command::Restart(options): Command) -> anyhow::Result<ExitCode> {
    let Options { node, kubeconfig, timeout, force, delete_emptydir_data } = options;
    let cluster = Cluster::open(kubeconfig.or_else(default_kubeconfig).as_deref()).await?;
    let cluster = cluster.context("there is no kubeconfig; set KUBECONFIG, or give --kubeconfig")?;
    let options = RestartOptions { timeout: Some(timeout).filter(|it| !it.is_zero()), force, delete_emptydir_data };
    let (stop, progress) = (crate::shutdown::on_signals()?, |progress| print_progress(&node, progress));
    crate::shutdown::cancel_on_hangup(stop.clone())?;
    match Restart::new(cluster.api, &node, options, &progress).run(&stop).await {
        Ok(Outcome::Restarted) => println!("{node} has been restarted, and is ready."),
        Ok(Outcome::NoExecutor) => {
            println!("{node} has no executor. Its next pod starts one, with the scheduler's settings.")
        }
        Err(error @ RestartError::Interrupted(_)) => {
            output::error(error);
            return Ok(ExitCode::from(INTERRUPTED));
        }
        Err(error) => return Err(error).with_context(|| format!("Node {node}")),
    }
    Ok(ExitCode::SUCCESS)
}

fn print_progress(node: &str, progress: Progress) {
    let (kind, label, text) = match progress {
        Progress::Cordoned => (LineKind::Step, "cordon", node.to_owned()),
        Progress::Evicted(pod) => (LineKind::Step, "evict", pod),
        Progress::Replacing(executor) => (LineKind::Step, "replace", format!("the executor {executor}")),
        Progress::Waiting(what) => (LineKind::Note, "wait", format!("for {what}")),
        Progress::ReplacementMayContinue => {
            (LineKind::Note, "note", "if the scheduler has begun to stop the executor, it is still replaced".to_owned())
        }
        Progress::Uncordoned => (LineKind::Step, "uncordon", node.to_owned()),
        Progress::LeftCordoned => (LineKind::Note, "note", format!("{node} stays cordoned, as it was before")),
    };
    output::print_progress(kind, label, &text);
}
