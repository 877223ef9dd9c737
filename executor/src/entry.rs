//! The entry point of all three processes.

use std::os::fd::RawFd;
use std::process::ExitCode;

use mesolet_config::PodNetworkMode;
use mesolet_contract::ExecutorOptions;

use crate::checkpoint::Checkpoint;
use crate::environment::Environment;
use crate::handover::{ChildExit, Handover, ProcessRole};
use crate::{Error, child, supervisor, warden};

/// Runs the process with this `role`, or the supervisor if there is none. The process must have one thread. The
/// supervisor starts the others by running this program again, with the same arguments and `--role`.
pub fn run(
    mut options: ExecutorOptions,
    role: Option<ProcessRole>,
    shutdown_fd: Option<RawFd>,
) -> Result<ExitCode, Error> {
    let environment = Environment::of_process()?;
    if options.temporary_root {
        options.node.pod_logs_dir = options.node.root_dir.join("log/pods");
        options.node.container_logs_dir = options.node.root_dir.join("log/containers");
    }
    let network = &mut options.runtime.network;
    // The runtime's default network gives every node the same pod addresses. So in a cluster a scheduler that names no
    // network means mesolet's own, on the Node's `podCIDR`.
    if options.api_server.is_some() {
        network.pod_network = network.cluster_mode();
        network.await_pod_cidr |= network.pod_network == Some(PodNetworkMode::Mesolet) && network.pod_cidr.is_none();
    }
    mesolet_network::use_fetched_plugins(network, &environment.sandbox);
    let Some(role) = role else {
        let done = supervisor::run(&options, &environment, shutdown_fd)? == ChildExit::Done;
        return Ok(if done { ExitCode::SUCCESS } else { ExitCode::FAILURE });
    };
    let handover = Handover::receive()?;
    if handover.lock.is_some() && role == ProcessRole::Child {
        options.runtime.runtime = options.runtime.runtime.or(Checkpoint::runtime(&options.node.root_dir));
    }
    // The child and the warden are started through /proc, so `ps` would name them `exe` or a descriptor's number.
    _ = nix::sys::prctl::set_name(if role == ProcessRole::Child { c"mesolet-child" } else { c"mesolet-warden" });
    match role {
        ProcessRole::Child => Ok(ExitCode::from(child::run(&options, environment, &handover) as u8)),
        ProcessRole::Warden => warden::run(&options, &environment, &handover).map(|()| ExitCode::SUCCESS),
    }
}
