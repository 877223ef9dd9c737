//! Why a master, an agent or a cluster cannot start or go on.

use mesolet_daemon::token::BearerToken;
use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use mesolet_proto::{client, detect, resources};

const START_AFRESH: &str = "use another --dir, or start afresh with `mesolet local down --purge`";

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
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

    // A master or an agent.
    #[error("--{flag}: it must be more than zero")]
    Zero { flag: &'static str },
    #[error("--master: {0:?} is not HOST:PORT, such as 127.0.0.1:5050")]
    MasterAddress(String),
    #[error("--executor-reregistration-timeout: Mesos allows at most 15secs")]
    ReregistrationTimeoutTooLong,
    #[error("--resources: {0}")]
    Resources(resources::InvalidResource),
    #[error("--resources: only plain resources and static reservations can be declared")]
    DynamicResources,
    #[error("--attributes: {0}")]
    Attributes(resources::InvalidResource),
    #[error("--join-secret-file: {} must hold one word of at least {} characters", .0.display(), BearerToken::MIN_LENGTH)]
    WeakJoinSecret(PathBuf),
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
    #[error("--dir: {} is not UTF-8", .0.display())]
    DirNotUtf8(PathBuf),
    #[error("--dir: {} holds no cluster, yet has a `{entry}`; choose an empty directory", dir.display())]
    DirNotEmpty { dir: PathBuf, entry: &'static str },
    #[error("--dir: containerd cannot keep images on an overlay file system; choose a directory on a disk")]
    DirOnOverlay,
    #[error("--dir: only `mesolet local up` can start a host")]
    NotPid1,
    #[error("--master: {cause}; is {master} a running Mesos master?")]
    NoMaster { master: String, cause: MasterQueryError },
    #[error("--master: this cluster has local agents; {START_AFRESH}")]
    HasLocalAgents,
    #[error("--agents: this cluster uses {0}; {START_AFRESH}")]
    HasExternalMaster(String),
    #[error("--agents: this cluster has {0}, and cannot lose any; {START_AFRESH}")]
    FewerAgents(u8),
    #[error("--{flag}: the cluster is up with another value; run `mesolet local down` first")]
    ChangeNeedsDown { flag: &'static str },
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
    #[error("cannot load {0}: it is no uncompressed archive from `docker save`")]
    NotAnImageArchive(String),
    #[error("cannot load {0}: no pod could name it; give it as NAME:TAG")]
    UntaggedImage(String),
    #[error("interrupted")]
    Interrupted,
}

#[derive(Debug, thiserror::Error)]
pub enum MasterQueryError {
    #[error(transparent)]
    Address(#[from] detect::Error),
    #[error(transparent)]
    Request(#[from] client::Error),
    #[error("no answer")]
    Timeout,
}

impl Error {
    /// For `map_err`: adds the path to an I/O error.
    pub(crate) fn at(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::File { path: path.to_owned(), cause }
    }

    /// For `map_err`: the file was read, but its contents are unusable.
    pub(crate) fn damaged<E: std::error::Error + Send + Sync + 'static>(path: &Path) -> impl FnOnce(E) -> Self {
        move |cause| Self::Damaged { path: path.to_owned(), cause: cause.into() }
    }
}
