//! Why one of the executor's processes cannot start.

use std::io;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0} is not set: a Mesos agent starts the executor; to run pods with no Mesos, use `mesolet kubelet`")]
    NotUnderMesos(&'static str),
    #[error("{0}: {1}")]
    Variable(&'static str, Box<dyn std::error::Error + Send + Sync>),
    #[error("--shutdown-fd {0}: no such file descriptor was inherited")]
    ShutdownFd(i32),
    #[error("--role is internal: only the executor's supervisor may pass it")]
    NoSupervisor,
    #[error("the tasks cannot be recovered: {0}")]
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
