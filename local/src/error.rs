//! Why a master or an agent cannot start or go on.

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("cannot listen on {address}: {cause}; choose another address with --listen")]
    Listen { address: SocketAddr, cause: io::Error },
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
    #[error("{} is in use by another process; stop that one, or choose another --dir", .0.display())]
    Locked(PathBuf),
    #[error("{} has format version {found}, and this mesolet reads {known}; use the mesolet that wrote it, or another --dir", path.display())]
    Version { path: PathBuf, found: u32, known: u32 },
    #[error("{} is damaged ({cause}); restore it, or remove its directory to start afresh", path.display())]
    Damaged { path: PathBuf, cause: String },
    #[error("--{flag}: {cause}")]
    Setting { flag: &'static str, cause: String },
    #[error("the agent's {what} differ from those recorded in {}; give the same flags as before, or remove that directory to start as a new agent", dir.display())]
    Reconfigured { what: &'static str, dir: PathBuf },
    #[error("the master shut this agent down: {0}; started again, it joins as a new agent")]
    Dismissed(String),
    #[error(
        "the local Mesos cannot reach itself on 127.0.0.1; check that the loopback interface is up and not firewalled"
    )]
    NoLoopback,
}

impl Error {
    pub(crate) fn at(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::File { path: path.to_owned(), cause }
    }
}
