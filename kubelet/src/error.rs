//! Why the kubelet as a whole failed to start, run or clean up.

use std::io;
use std::sync::Arc;

use tokio::task::JoinError;

/// It is `Clone` because several callers can wait for the same kubelet to end.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Io(Arc<io::Error>),
    #[error(transparent)]
    Runtime(#[from] mesolet_runtime::Error),
    #[error("the kubelet crashed: {0}")]
    Crashed(Arc<JoinError>),
    #[error("a pod's worker crashed: {0}")]
    WorkerCrashed(Arc<JoinError>),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Io(Arc::new(error))
    }
}
