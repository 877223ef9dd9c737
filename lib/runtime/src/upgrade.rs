//! Turns an HTTP request into a two-way connection, which is how both runtimes hand out a process's streams.

use bytes::Bytes;
use http::{Request, StatusCode, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use mesolet_daemon::http::cause;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

use crate::streams::with_background;
use crate::{Error, Result};

const MAX_ERROR_BODY: usize = 64 * 1024;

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
    let request: Request<Full<Bytes>> = request
        .method("POST")
        .header(header::CONNECTION, "Upgrade")
        .header(header::UPGRADE, protocol)
        .body(body.into())
        .map_err(|error| Error::Failed(format!("cannot ask the runtime for a stream: {error}")))?;
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(socket)).await.map_err(stream_error)?;
    let exchange = async {
        let response = sender.send_request(request).await.map_err(stream_error)?;
        let status = response.status();
        if status == StatusCode::SWITCHING_PROTOCOLS {
            return hyper::upgrade::on(response).await.map(TokioIo::new).map_err(stream_error);
        }
        let body = Limited::new(response.into_body(), MAX_ERROR_BODY).collect().await.unwrap_or_default().to_bytes();
        Err(Error::Failed(format!(
            "the runtime refused a stream ({status}): {}",
            String::from_utf8_lossy(&body).trim()
        )))
    };
    with_background(exchange, connection.with_upgrades()).await
}

pub(crate) fn stream_error(error: impl std::error::Error) -> Error {
    Error::Unavailable(format!("the stream to the container runtime broke: {}", cause(&error)))
}
