//! The channels of an interactive connection to a process in a container, or to a port of a pod.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

/// The channels that a caller connects to a process. A stream that is `None` is not requested.
#[derive(Debug, Default)]
pub struct Streams {
    /// Closing it closes the process's input.
    pub stdin: Option<mpsc::Receiver<Bytes>>,
    pub stdout: Option<mpsc::Sender<Bytes>>,
    /// Unused on a terminal, which has one output.
    pub stderr: Option<mpsc::Sender<Bytes>>,
    /// Requests a terminal, and carries its size whenever that changes.
    pub terminal: Option<mpsc::Receiver<TerminalSize>>,
}

/// Serialized as in Kubernetes's streaming protocols.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct TerminalSize {
    #[serde(alias = "width")]
    pub width: u16,
    #[serde(alias = "height")]
    pub height: u16,
}

/// One TCP connection to a pod.
#[derive(Debug)]
pub struct Tunnel {
    /// Closing it shuts down only that direction.
    pub to_pod: mpsc::Receiver<Bytes>,
    pub from_pod: mpsc::Sender<Bytes>,
}

/// Returns the result of `main`. `background` runs until then, and may finish earlier.
pub(crate) async fn with_background<T>(main: impl Future<Output = T>, background: impl Future) -> T {
    let background = async {
        background.await;
        std::future::pending().await
    };
    tokio::select! {
        outcome = main => outcome,
        outcome = background => outcome,
    }
}
