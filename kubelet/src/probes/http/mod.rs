//! The GET request of an HTTP probe or hook. Charts rely on the quirks of Go's client, so this one has them too.
//!
//! - `url`: how a handler's path and a redirect's location are read. `request`: the headers.
//! - `http1`, `http2`: the response in each protocol.

mod http1;
mod http2;
mod request;
mod url;

use std::io;
use std::sync::{Arc, LazyLock};

use futures::FutureExt;
use futures::future::BoxFuture;
use k8s_openapi::api::core::v1::HTTPGetAction;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::time::{Instant, timeout_at};
use tokio_rustls::TlsConnector;

use self::request::Request;
use self::url::Url;
use super::{DialError, Dialer, HandlerError, MAX_HTTP2_BYTES, describe, dial, join_host_port};

const MAX_BODY_BYTES: usize = 10 * 1024;
/// Upstream's limit on the headers of a response. Here it covers all that is read from the connection.
const MAX_HTTP1_BYTES: u64 = 10 << 20;
const MAX_REDIRECTS: usize = 10;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Probe,
    Hook,
}

pub(super) struct HttpGet(Request, Dialer);

pub(super) struct GetResponse {
    pub(super) status: i32,
    /// Reads the first [`MAX_BODY_BYTES`] of the body.
    pub(super) body: BoxFuture<'static, Result<Vec<u8>, HttpError>>,
    location: Option<String>,
}

impl HttpGet {
    pub(super) fn new(
        action: &HTTPGetAction,
        address: &str,
        dialer: Dialer,
        purpose: Purpose,
    ) -> Result<Self, HandlerError> {
        let scheme = if action.scheme.as_deref() == Some("HTTPS") { "https" } else { "http" };
        let url = Url::of_handler(scheme, address, action.path.as_deref().unwrap_or_default());
        Ok(Self(Request::new(url.map_err(HandlerError::InvalidUrl)?, action, purpose), dialer))
    }

    /// The same request over plain HTTP, without its `Authorization` header.
    pub(super) fn without_tls(mut self) -> Self {
        self.0.url.scheme = "http".to_owned();
        self.0.remove("Authorization");
        self
    }

    /// Follows redirects only while they stay on the same host.
    pub(super) async fn send(&self, deadline: Instant) -> Result<GetResponse, GetError> {
        let mut request = self.0.clone();
        for _ in 0..MAX_REDIRECTS {
            let failed = |cause| GetError { url: request.url.to_string(), cause };
            let response = timeout_at(deadline, Box::pin(fetch(&request, self.1))).await;
            let response = response.unwrap_or(Err(HttpError::Timeout)).map_err(failed)?;
            let Some(location) = response.location.clone().filter(|_| matches!(response.status, 301..=303 | 307 | 308))
            else {
                return Ok(response);
            };
            let location = Url::parse(&location).map_err(|cause| failed(HttpError::Location { location, cause }))?;
            request = request.redirected(location);
            if request.url.host_and_port().0 != self.0.url.host_and_port().0 {
                return Ok(response);
            }
        }
        Err(GetError { url: request.url.to_string(), cause: HttpError::TooManyRedirects })
    }
}

async fn fetch(request: &Request, dialer: Dialer) -> Result<GetResponse, HttpError> {
    let (encoded, (host, port)) = (request.encode()?, request.url.host_and_port());
    let is_tls = match request.url.scheme.as_str() {
        "http" => false,
        "https" => true,
        other => return Err(HttpError::Scheme(other.to_owned())),
    };
    if host.is_empty() {
        return Err(HttpError::NoHost);
    }
    let default_port = if is_tls { "443" } else { "80" };
    let stream =
        dial(&join_host_port(host, if port.is_empty() { default_port } else { port }), dialer, MAX_HTTP1_BYTES).await?;
    if !is_tls {
        return exchange(stream, &encoded).await;
    }
    let mut stream = connector(request.purpose).connect(ServerName::try_from(host.to_owned())?, stream).await?;
    let (socket, session) = stream.get_mut();
    if session.alpn_protocol() != Some(b"h2") {
        return exchange(stream, &encoded).await;
    }
    socket.reader_mut().set_limit(MAX_HTTP2_BYTES);
    let (head, frames) = http2::send(stream, request).await?.into_parts();
    let location = head.headers.get(http::header::LOCATION).filter(|value| !value.is_empty());
    let location = location.map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned());
    Ok(GetResponse { status: head.status.as_u16().into(), body: http2::body(frames).boxed(), location })
}

/// As upstream, only a probe offers HTTP/2. The certificate is not verified: a pod cannot know its address in time to
/// get one for it.
fn connector(purpose: Purpose) -> &'static TlsConnector {
    fn offering(protocols: &[&str]) -> TlsConnector {
        let mut config = mesolet_daemon::tls::insecure();
        config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().to_vec()).collect();
        Arc::new(config).into()
    }
    static PROBE: LazyLock<TlsConnector> = LazyLock::new(|| offering(&["h2", "http/1.1"]));
    static HOOK: LazyLock<TlsConnector> = LazyLock::new(|| offering(&[]));
    if purpose == Purpose::Probe { &PROBE } else { &HOOK }
}

async fn exchange(
    mut stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    request: &str,
) -> Result<GetResponse, HttpError> {
    // A server may answer and close without reading. If it has not answered, the read fails too.
    _ = stream.write_all(request.as_bytes()).await;
    _ = stream.flush().await;
    let mut reader = http1::Reader::new(stream);
    let http1::Head { status, location, framing } = reader.head().await?;
    Ok(GetResponse { status, body: async move { reader.body(framing).await }.boxed(), location })
}

#[derive(Debug, thiserror::Error)]
#[error("Get \"{url}\": {cause}")]
pub(super) struct GetError {
    url: String,
    pub(super) cause: HttpError,
}

/// The messages follow Go's.
#[derive(Debug, thiserror::Error)]
pub(super) enum HttpError {
    #[error("net/http: invalid header field value for {0:?}")]
    InvalidHeader(String),
    #[error("unsupported protocol scheme {0:?}")]
    Scheme(String),
    #[error("http: no Host in request URL")]
    NoHost,
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error(transparent)]
    ServerName(#[from] rustls::pki_types::InvalidDnsNameError),
    #[error("http: server gave HTTP response to HTTPS client")]
    NotTls,
    #[error("tls: {0}")]
    Tls(io::Error),
    #[error("EOF")]
    NoResponse,
    #[error("unexpected EOF")]
    UnexpectedEof,
    #[error("{}", describe("read", .0))]
    Read(io::Error),
    #[error("{0}")]
    Malformed(String),
    #[error("net/http: HTTP/1.x transport connection broken: {0}")]
    Broken(Box<HttpError>),
    #[error("http2: {0}")]
    Http2Request(#[from] http::Error),
    #[error("http2: {0}")]
    Http2(#[from] hyper::Error),
    #[error("failed to parse Location header {location:?}: {cause}")]
    Location { location: String, cause: String },
    #[error("stopped after {MAX_REDIRECTS} redirects")]
    TooManyRedirects,
    #[error("context deadline exceeded (Client.Timeout exceeded while awaiting headers)")]
    Timeout,
    #[error("context deadline exceeded (Client.Timeout or context cancellation while reading body)")]
    BodyTimeout,
}

/// For an error of the TLS handshake.
impl From<io::Error> for HttpError {
    fn from(error: io::Error) -> Self {
        match error.get_ref().and_then(|cause| cause.downcast_ref()) {
            Some(rustls::Error::InvalidMessage(rustls::InvalidMessage::InvalidContentType)) => Self::NotTls,
            _ => Self::Tls(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::io::AsyncReadExt;
    use tokio::net::TcpListener;

    use super::*;

    /// Sends a request to a server that gives each connection the same answer. Returns the number of connections too.
    async fn get(scheme: &str, answer: &str) -> (Result<i32, HttpError>, usize) {
        let (listener, mut connections) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Vec::new());
        let action = HTTPGetAction { scheme: Some(scheme.to_owned()), ..HTTPGetAction::default() };
        let get =
            HttpGet::new(&action, &listener.local_addr().unwrap().to_string(), Dialer::Node, Purpose::Probe).unwrap();
        let serve = async {
            loop {
                let mut client = listener.accept().await.unwrap().0;
                client.read_u8().await.unwrap();
                client.write_all(answer.as_bytes()).await.unwrap();
                connections.push(client);
            }
        };
        let result = tokio::select! {
            result = get.send(Instant::now() + Duration::from_secs(60)) => result,
            never = serve => never,
        };
        (result.map(|response| response.status).map_err(|error| error.cause), connections.len())
    }

    #[tokio::test]
    async fn redirects_end_at_the_tenth_or_at_another_host() {
        let to = async |location| get("HTTP", &format!("HTTP/1.1 302 Found\r\nLocation: {location}\r\n\r\n")).await;
        assert!(matches!(to("/again").await, (Err(HttpError::TooManyRedirects), 10)));
        assert!(matches!(to("http://other.invalid/").await, (Ok(302), 1)));
        assert!(matches!(to("").await, (Ok(302), 1)));
        assert!(matches!(to("/%zz").await, (Err(HttpError::Location { .. }), 1)));
    }

    #[test]
    fn a_redacted_error_has_neither_the_url_nor_the_response() {
        let refused =
            DialError { address: "pod:80".to_owned(), cause: io::Error::from_raw_os_error(libc::ECONNREFUSED) };
        for (cause, expected) in [
            (HttpError::Malformed("secret".to_owned()), "it got no valid HTTP response"),
            (refused.into(), "dial tcp pod:80: connect: connection refused"),
        ] {
            assert_eq!(
                HandlerError::Get(GetError { url: "http://pod/?secret".to_owned(), cause }).redacted(),
                expected
            );
        }
    }

    #[tokio::test]
    async fn a_plain_http_response_to_a_tls_handshake_is_recognized() {
        assert!(matches!(get("HTTPS", "HTTP/1.1 400 Bad Request\r\n\r\n").await.0, Err(HttpError::NotTls)));
    }
}
