//! The runtime's error. Callers act on the variant; the text, often the daemon's own, is for people.
//! Advice goes last in the text, after "; ", where `mesolet doctor` finds it to show as the fix.

use std::io;
use std::path::Path;
use std::time::Duration;

use mesolet_network::{cni, host_ports};

#[derive(Clone, Debug, thiserror::Error, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Error {
    /// No response came, so the call may or may not have taken effect.
    #[error("{0}")]
    Unavailable(String),
    /// A command ran past its timeout.
    #[error("{0}")]
    ExecTimeout(String),
    /// The runtime died or froze during an earlier start of this container, and left it unable to start.
    #[error("{0}")]
    StartInterrupted(String),
    /// The runtime responded with an error.
    #[error("{0}")]
    Failed(String),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn exec_timeout(command: &[String], timeout: Duration) -> Self {
        Self::ExecTimeout(format!("command {:?} timed out after {timeout:?}", command.join(" ")))
    }

    pub(crate) fn file(verb: &str, path: &Path, cause: io::Error) -> Self {
        Self::Failed(format!("cannot {verb} {}: {cause}", path.display()))
    }

    pub(crate) fn image_in_use(image: &str, container: &str) -> Self {
        Self::Failed(format!("the image {image} is used by the container {container}"))
    }
}

impl From<cni::Error> for Error {
    fn from(error: cni::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<host_ports::PortTaken> for Error {
    fn from(error: host_ports::PortTaken) -> Self {
        Self::Failed(error.to_string())
    }
}

/// Whether a start failed because containerd's shim timed out waiting for a frozen daemon. The container's program has
/// not run then, so it may be started again. Both back ends pass on containerd's message, and no code. Only the start
/// of the message is trusted, since other failures quote the pod's command.
pub(crate) fn shim_timed_out(message: &str) -> bool {
    let cause = message.split(": ").find(|part| !part.starts_with("failed to create "));
    cause == Some("failed to start io pipe copy") && message.contains("context deadline exceeded")
}
