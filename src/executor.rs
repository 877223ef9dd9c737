//! `mesolet executor`: what Mesos agents launch.

use std::process::ExitCode;

use mesolet_contract::ExecutorOptions;
use mesolet_executor::ProcessRole;

use crate::node_flags::Flags;

#[derive(clap::Args)]
#[group(id = "executor")]
pub(crate) struct Options {
    /// An inherited file descriptor to close when shutdown begins
    #[arg(long, value_name = "FD", value_parser = clap::value_parser!(i32).range(3..))]
    shutdown_fd: Option<i32>,
    /// Given by the supervisor to the processes that it starts
    #[arg(long, hide = true, value_parser = role)]
    role: Option<ProcessRole>,
    #[command(flatten)]
    executor: Flags<ExecutorOptions>,
}

fn role(name: &str) -> anyhow::Result<ProcessRole> {
    match name {
        "child" => Ok(ProcessRole::Child),
        "warden" => Ok(ProcessRole::Warden),
        _ => anyhow::bail!("the roles are child and warden"),
    }
}

pub(crate) fn run(options: Options) -> anyhow::Result<ExitCode> {
    Ok(mesolet_executor::run(options.executor.0, options.role, options.shutdown_fd)?)
}
