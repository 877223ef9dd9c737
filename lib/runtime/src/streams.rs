//! An interactive connection to a process in a container, or to a port of a pod: the caller's channels, and the
//! upgraded HTTP request through which both runtimes hand out a process's streams.

use bytes::Bytes;
use http::{Request, StatusCode, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use mesolet_daemon::http::cause;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::mpsc;

use crate::{Error, Result};

/// How much of a runtime's error message is kept.
pub(crate) const MAX_ERROR_BYTES: usize = 64 * 1024;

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

pub(crate) type UpgradedConnection = TokioIo<Upgraded>;

/// Sets `TCP_NODELAY`, so that each keystroke is sent at once.
pub(crate) async fn dial_tcp(address: &str) -> Result<TcpStream> {
    let socket = TcpStream::connect(address).await.map_err(stream_error)?;
    socket.set_nodelay(true).map(|()| socket).map_err(stream_error)
}

/// `request` needs only its path, its `Host` and any headers specific to the protocol.
pub(crate) async fn upgrade(
    socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    request: http::request::Builder,
    protocol: &str,
    body: String,
) -> Result<UpgradedConnection> {
    let request = request.method("POST").header(header::CONNECTION, "Upgrade").header(header::UPGRADE, protocol);
    let invalid = |error| Error::Failed(format!("cannot ask the runtime for a stream: {error}"));
    let request: Request<Full<Bytes>> = request.body(body.into()).map_err(invalid)?;
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(socket)).await.map_err(stream_error)?;
    let exchange = async {
        let response = sender.send_request(request).await.map_err(stream_error)?;
        let status = response.status();
        if status == StatusCode::SWITCHING_PROTOCOLS {
            return hyper::upgrade::on(response).await.map(TokioIo::new).map_err(stream_error);
        }
        let body = Limited::new(response.into_body(), MAX_ERROR_BYTES).collect().await.unwrap_or_default().to_bytes();
        let message = String::from_utf8_lossy(&body);
        Err(Error::Failed(format!("the runtime refused a stream ({status}): {}", message.trim())))
    };
    with_background(exchange, connection.with_upgrades()).await
}

pub(crate) fn stream_error(error: impl std::error::Error) -> Error {
    Error::Unavailable(format!("the stream to the container runtime broke: {}", cause(&error)))
}
