//! `mesolet executor`: what Mesos agents launch.

use std::process::ExitCode;

pub(crate) use mesolet_executor::Options;

pub(crate) fn run(options: Options) -> anyhow::Result<ExitCode> {
    Ok(mesolet_executor::run(options)?)
}
