//! A request in HTTP/2, for an HTTPS server that chooses it.

use bytes::Bytes;
use futures::FutureExt;
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncWrite};

use super::request::Request;
use super::{HttpError, MAX_BODY_BYTES};

const MAX_HEADER_BYTES: u32 = 128 << 10;
const CONNECTION_HEADERS: [&str; 4] = ["Connection", "Keep-Alive", "Proxy-Connection", "Upgrade"];

pub(super) async fn send(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    request: &Request,
) -> Result<http::Response<Incoming>, HttpError> {
    let mut builder = http::Request::get(format!("https://{}{}", request.authority(), request.url.request_target()));
    for (name, value) in request.headers()?.iter().filter(|(name, _)| !CONNECTION_HEADERS.contains(&name.as_str())) {
        builder = builder.header(name, value);
    }
    let mut client = hyper::client::conn::http2::Builder::new(TokioExecutor::new());
    let (mut sender, connection) =
        client.max_header_list_size(MAX_HEADER_BYTES).handshake(TokioIo::new(stream)).await?;
    // An error of the connection also fails the response. hyper keeps the connection open while the body is read.
    let drive = connection.then(|_| std::future::pending());
    tokio::select! {
        response = sender.send_request(builder.body(Empty::<Bytes>::new())?) => Ok(response?),
        never = drive => never,
    }
}

/// At most [`MAX_BODY_BYTES`] of the body.
pub(super) async fn body(mut frames: Incoming) -> Result<Vec<u8>, HttpError> {
    let mut body = Vec::new();
    while body.len() < MAX_BODY_BYTES
        && let Some(frame) = frames.frame().await
    {
        body.extend_from_slice(frame?.data_ref().map_or(&[], |data| data));
    }
    body.truncate(MAX_BODY_BYTES);
    Ok(body)
}
