//! The Mesos side of a node: three processes of one binary.
//!
//! | module | job |
//! |---|---|
//! | `supervisor` | What Mesos starts and watches. Keeps the other two alive. |
//! | `child` | Does the work: the shell around the task table and the kubelet. |
//! | `warden` | Outlives the executor, to kill its pods. |
//! | `handover` | What the three share and say to one another. |
//! | `tasks` | The pure task table, with both suicide timers. |
//! | `agent` | The conversation with the agent; `environment`: what it says through the environment. |
//! | `cluster` | With an API server: the node's certificates, its watch of pods, its server and its network. |
//! | `cadvisor` | The machine, as Mesos gives it. |
//! | `checkpoint` | What a restarted child takes back. |
//! | `upgrade` | Fetching a new program, and when to make way for it. |
//! | `output` | Tasks' output in the sandbox. |
//! | `volumes` | Where tasks' persistent volumes are. |
//! | `root`, `mounts` | The node's directory, and the runtime's mount namespace. |

mod agent;
mod cadvisor;
mod checkpoint;
mod child;
mod cluster;
mod environment;
mod handover;
mod mounts;
mod output;
mod root;
mod supervisor;
mod tasks;
mod upgrade;
mod volumes;
mod warden;

use std::io;
use std::os::fd::RawFd;
use std::process::ExitCode;

use checkpoint::Checkpoint;
use environment::Environment;
pub use handover::Role;
use handover::{Ending, Handover};
use mesolet_contract::ExecutorOptions as Options;
use mesolet_runtime::NetworkPlugin;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("{0} is not set: a Mesos agent starts the executor; to run pods with no Mesos, use `mesolet kubelet`")]
    NotUnderMesos(&'static str),
    #[error("{0}: {1}")]
    Variable(&'static str, String),
    #[error("--shutdown-fd {0}: no such file descriptor was inherited")]
    ShutdownFd(i32),
    #[error("--role is for the executor's supervisor to give")]
    NoSupervisor,
    #[error("the tasks cannot be taken back: {0}")]
    Checkpoint(io::Error),
    #[error("the new child cannot take over: {0}")]
    Trial(String),
    #[error("the warden cannot leave the executor's cgroups: {0}")]
    Cgroups(io::Error),
    #[error(transparent)]
    Agent(#[from] mesolet_proto::client::Error),
    #[error(transparent)]
    System(#[from] io::Error),
}

/// Runs this process's part of the executor to its end. The process must have one thread, and the program must come
/// here again when it is started with the same arguments.
pub fn run(mut options: Options, role: Option<Role>, shutdown_fd: Option<RawFd>) -> Result<ExitCode, Error> {
    let environment = Environment::of_process()?;
    if options.temporary_root {
        options.node.pod_logs_dir = options.node.root_dir.join("log/pods");
        options.node.container_logs_dir = options.node.root_dir.join("log/containers");
    }
    let network = &mut options.runtime.network;
    // The runtime's own network gives every node the same addresses, so a cluster has it only if asked.
    network.await_pod_cidr |= options.api_server.is_some()
        && network.network_plugin != Some(NetworkPlugin::Runtime)
        && network.pod_cidr.is_none();
    mesolet_network::use_fetched_plugins(network, &environment.sandbox);
    let Some(role) = role else {
        let done = supervisor::run(&options, &environment, shutdown_fd)? == Ending::Done;
        return Ok(if done { ExitCode::SUCCESS } else { ExitCode::FAILURE });
    };
    let handover = Handover::receive()?;
    if handover.lock.is_some() && role == Role::Child {
        options.runtime.runtime = options.runtime.runtime.or(Checkpoint::runtime(&options.node.root_dir));
    }
    // Started through /proc, both would be called `exe`.
    _ = nix::sys::prctl::set_name(if role == Role::Child { c"mesolet-child" } else { c"mesolet-warden" });
    match role {
        Role::Child => Ok(ExitCode::from(child::run(&options, environment, &handover) as u8)),
        Role::Warden => warden::run(&options, &environment, &handover).map(|()| ExitCode::SUCCESS),
    }
}
