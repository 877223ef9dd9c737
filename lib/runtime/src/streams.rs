//! A live connection to a process in a container, or to a port of a pod.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

/// What a caller connects to a process. A stream that is `None` is not asked for.
#[derive(Debug, Default)]
pub struct Streams {
    /// Its end is the end of the process's input.
    pub stdin: Option<mpsc::Receiver<Bytes>>,
    pub stdout: Option<mpsc::Sender<Bytes>>,
    /// Unused on a terminal, which has one output.
    pub stderr: Option<mpsc::Sender<Bytes>>,
    /// Asks for a terminal, and gives its size whenever that changes.
    pub terminal: Option<mpsc::Receiver<TerminalSize>>,
}

/// Serialized as Kubernetes's streaming protocols have it.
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
    /// Its end closes that direction only.
    pub to_pod: mpsc::Receiver<Bytes>,
    pub from_pod: mpsc::Sender<Bytes>,
}

/// Runs `main` to its end, and `beside` for as long as that takes.
pub(crate) async fn alongside<T>(main: impl Future<Output = T>, beside: impl Future) -> T {
    let beside = async {
        beside.await;
        std::future::pending().await
    };
    tokio::select! {
        outcome = main => outcome,
        outcome = beside => outcome,
    }
}
