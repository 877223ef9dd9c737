//! Why a master, an agent or a cluster cannot start or go on.

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use mesolet_proto::resources;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot listen on {address}: {cause}; choose another address with --listen")]
    Listen { address: SocketAddr, cause: io::Error },
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
    /// The inner error names the file.
    #[error("{0}")]
    Write(io::Error),
    #[error("{} is in use by another process; stop that one, or choose another --dir", .0.display())]
    Locked(PathBuf),
    #[error("{} has format version {found}, and this mesolet reads {known}; use the mesolet that wrote it, or another --dir", path.display())]
    Version { path: PathBuf, found: u32, known: u32 },
    #[error("{} is damaged ({cause}); restore it, or remove its directory to start afresh", path.display())]
    Damaged { path: PathBuf, cause: Box<dyn std::error::Error + Send + Sync> },

    /// A flag's value cannot be used. `problem` names the way out too.
    #[error("--{flag}: {problem}")]
    Flag { flag: &'static str, problem: String },

    // A master or an agent.
    #[error("--resources: {0}")]
    Resources(resources::InvalidResource),
    #[error("the agent's {what} differ from those recorded in {}; give the same flags as before, or remove that directory to start as a new agent", dir.display())]
    Reconfigured { what: &'static str, dir: PathBuf },
    #[error("the master shut this agent down: {0}; started again, it joins as a new agent")]
    ShutDownByMaster(String),
    #[error(
        "the local Mesos cannot reach itself on 127.0.0.1; check that the loopback interface is up and not firewalled"
    )]
    NoLoopback,

    // A cluster.
    #[error(transparent)]
    ControlPlane(#[from] mesolet_controlplane::Error),
    #[error("a local cluster needs root, for namespaces, mounts and cgroups; try again with sudo")]
    NotRoot,
    #[error("there is no cluster in {}; `mesolet local up` makes one", .0.display())]
    NoCluster(PathBuf),
    #[error("{0} is not installed; put it on PATH, or run `make setup` in mesolet's source")]
    NotInstalled(&'static str),
    #[error("cannot set up a host's namespaces: {0}; in a container, this needs --privileged")]
    Namespaces(io::Error),
    #[error("`{line}` failed: {message}")]
    Command { line: String, message: String },
    #[error("{part} failed ({exit}); {} ends with:\n{log_tail}", log.display())]
    PartFailed { part: String, exit: String, log: PathBuf, log_tail: String },
    #[error("waited {seconds} s for {what}{detail}; the logs are in the cluster's directory, in hosts/*/logs")]
    Timeout { what: String, seconds: u64, detail: String },
    #[error("the host {0} is down; `mesolet local up` starts it")]
    HostDown(String),
    #[error("this cluster has no {kind} {name:?}; it has {known}")]
    Unknown { kind: &'static str, name: String, known: String },
    #[error("this machine's routes cover all of 10.201.0.0/16 and 198.18.0.0/16; a local cluster needs a /24 of them")]
    NoSubnet,
    #[error(
        "this machine has no IPv4 address but loopback, where pods cannot reach the API server; give it a default route"
    )]
    NoAddress,
    #[error("this cluster's agents are another Mesos's; give them images through a registry")]
    NoLocalAgents,
    #[error("cannot load {image}: {problem}")]
    Image { image: String, problem: &'static str },
    #[error("interrupted")]
    Interrupted,
}

impl Error {
    pub(crate) fn flag(flag: &'static str, problem: impl Into<String>) -> Self {
        Self::Flag { flag, problem: problem.into() }
    }

    /// For `map_err`: adds the path to an I/O error.
    pub(crate) fn at(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::File { path: path.to_owned(), cause }
    }

    /// For `map_err`: the file was read, but its contents are unusable.
    pub(crate) fn damaged<E: std::error::Error + Send + Sync + 'static>(path: &Path) -> impl FnOnce(E) -> Self {
        move |cause| Self::Damaged { path: path.to_owned(), cause: cause.into() }
    }
}
