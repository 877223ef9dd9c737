//! Turns an HTTP request into a two-way connection, which is how both runtimes hand out a process's streams.

use bytes::Bytes;
use http::{Request, StatusCode, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use mesolet_daemon::http::cause;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

use crate::streams::alongside;
use crate::{Error, Result};

const LONGEST_REFUSAL: usize = 64 * 1024;

pub(crate) type Connection = TokioIo<Upgraded>;

/// A keystroke must not wait for the next.
pub(crate) async fn dial_tcp(address: &str) -> Result<TcpStream> {
    let socket = TcpStream::connect(address).await.map_err(broken)?;
    socket.set_nodelay(true).map(|()| socket).map_err(broken)
}

/// `request` needs only its path, its `Host` and the headers of its own.
pub(crate) async fn upgrade(
    socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    request: http::request::Builder,
    protocol: &str,
    body: String,
) -> Result<Connection> {
    let request: Request<Full<Bytes>> = request
        .method("POST")
        .header(header::CONNECTION, "Upgrade")
        .header(header::UPGRADE, protocol)
        .body(body.into())
        .map_err(|error| Error::Failed(format!("cannot ask the runtime for a stream: {error}")))?;
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(socket)).await.map_err(broken)?;
    let exchange = async {
        let response = sender.send_request(request).await.map_err(broken)?;
        let status = response.status();
        if status == StatusCode::SWITCHING_PROTOCOLS {
            return hyper::upgrade::on(response).await.map(TokioIo::new).map_err(broken);
        }
        let body = Limited::new(response.into_body(), LONGEST_REFUSAL).collect().await.unwrap_or_default().to_bytes();
        Err(Error::Failed(format!(
            "the runtime refused a stream ({status}): {}",
            String::from_utf8_lossy(&body).trim()
        )))
    };
    alongside(exchange, connection.with_upgrades()).await
}

pub(crate) fn broken(error: impl std::error::Error) -> Error {
    Error::Unavailable(format!("the stream to the container runtime broke: {}", cause(&error)))
}
