//! The `mesolet` binary: flags, wiring and terminal output. Each command has a file of its own.
//!
//! The other files are shared: `flags`, `framework` and `node_flags` hold flags, `operator` finds a running scheduler,
//! and `logging` and `output` write the log and all other text.

mod check;
mod doctor;
mod executor;
mod flags;
mod framework;
mod kubelet;
mod local;
mod logging;
mod manual;
mod node;
mod node_flags;
mod nss;
mod operator;
mod output;
mod run;
mod scheduler;
mod settings_file;
mod shutdown;
mod status;
mod teardown;
mod why;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use tracing::level_filters::LevelFilter;

/// Runs Kubernetes pods as Apache Mesos tasks.
#[derive(Parser)]
#[command(name = "mesolet", version)]
struct Cli {
    #[command(flatten)]
    logging: logging::Options,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the pods in some manifests as Mesos tasks, and show their output
    Run(Box<run::Options>),
    /// Validate manifests, and print what each pod would ask of Mesos
    Check(check::Options),
    /// Keep pods running on a Mesos cluster
    Scheduler(Box<scheduler::Options>),
    /// Show the framework, its agents, what they hold, and its pods by state
    Status(Box<status::Options>),
    /// Say why a pod is not running, or cannot connect to another, and what would fix it
    Why(Box<why::Options>),
    /// Act on one Node of a cluster
    #[command(subcommand)]
    Node(node::Command),
    /// Remove the framework for good, with its tasks, reservations, volumes and Nodes
    Teardown(Box<teardown::Options>),
    /// Check a node, or a cluster from the scheduler's machine, and say how to mend each fault. Exits with 1 on a failure
    Doctor(Box<doctor::Options>),
    /// What Mesos agents launch: runs the pods of a scheduler's tasks
    Executor(Box<executor::Options>),
    /// Run pods on this machine, with no Mesos
    Kubelet(Box<kubelet::Options>),
    /// Run a whole cluster on this machine, on the local Mesos, a stand-in
    #[command(subcommand)]
    Local(Box<local::Command>),
    /// Print the script with which a shell completes commands and flags
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    #[command(subcommand, hide = true)]
    Manual(manual::Output),
}

fn main() -> ExitCode {
    nss::use_builtin_name_lookups();
    mesolet_daemon::heap::share_between_threads();
    mesolet_daemon::tls::install_provider();
    if let Some(code) = mesolet_runtime::run_if_starter() {
        return code;
    }
    let (cli, matches) = flags::parse::<Cli>();
    let is_quiet = matches!(cli.command, Command::Run(_) | Command::Doctor(_) | Command::Node(_));
    cli.logging.install(if is_quiet { LevelFilter::WARN } else { LevelFilter::INFO });
    // No thread exists yet: a command that needs an async runtime starts its own.
    let result: anyhow::Result<ExitCode> = match cli.command {
        Command::Run(options) => run::run(*options),
        Command::Scheduler(options) => scheduler::run(*options, &matches),
        Command::Status(options) => block_on(status::run(*options)),
        Command::Why(options) => block_on(why::run(*options)),
        Command::Node(command) => block_on(node::run(command)),
        Command::Teardown(options) => block_on(teardown::run(*options)),
        Command::Check(options) => check::run(options),
        Command::Doctor(options) => doctor::run(*options, &matches),
        Command::Executor(options) => executor::run(*options),
        Command::Kubelet(options) => kubelet::run(*options),
        Command::Local(command) => block_on(local::run(*command)),
        Command::Completions { shell } => manual::completions(shell, flags::command::<Cli>()),
        Command::Manual(command) => manual::run(command, flags::command::<Cli>()),
    };
    result.unwrap_or_else(|error| {
        logging::print_fatal_error(&error);
        ExitCode::FAILURE
    })
}

fn block_on(command: impl Future<Output = anyhow::Result<ExitCode>>) -> anyhow::Result<ExitCode> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(command)
}
