//! The errors of a scheduler, and of the operators' commands.

use std::io;
use std::net::SocketAddr;

use mesolet_pod::printable;

/// Why a scheduler cannot start or go on. Its pods are left running.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Mesos(#[from] mesolet_proto::client::Error),
    #[error("Mesos has dismissed the framework: {message}{advice}")]
    Dismissed { message: String, advice: String },
    #[error("the state directory: {0}")]
    Locked(#[from] mesolet_daemon::LockError),
    #[error("cannot read the journal in {place}: {cause}")]
    Journal { place: String, cause: String },
    #[error("the API server: {0}")]
    Api(String),
    #[error("the kubeconfig's user may not {0}; apply deploy/rbac.yaml")]
    Forbidden(String),
    #[error("{0}; the scheduler stops rather than launch what it cannot record")]
    Unrecorded(io::Error),
    #[error("cannot stand for election: {0}")]
    Election(String),
    #[error("this scheduler has lost its Lease, and stops: {0}")]
    Deposed(String),
    #[error("{0}")]
    Teardown(String),
    #[error("no scheduler answers at {address}: {cause}")]
    Unanswered { address: String, cause: String },
    #[error("{0}")]
    Operator(String),
    #[error("cannot listen on {address}: {cause}; choose another address with {flag}")]
    Listen { address: SocketAddr, flag: &'static str, cause: io::Error },
    #[error("cannot serve this program to agents: {0}; install it on them and name it with --executor-path")]
    Supply(io::Error),
}

impl Error {
    /// Adds the way out, if the trouble is that no scheduler answers.
    pub fn if_unanswered(self, advice: &str) -> Self {
        match self {
            Self::Unanswered { .. } => Self::Operator(format!("{self}; {}", printable(advice))),
            other => other,
        }
    }
}
