//! The GET request of an HTTP probe or hook. It uses hyper directly, because a pod may remove any default header.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use http::header::{ACCEPT, CONNECTION, HOST, LOCATION, USER_AGENT};
use http::{HeaderMap, HeaderName, HeaderValue, Request, StatusCode};
use http_body_util::{BodyExt, Empty};
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::HTTPGetAction;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;
use url::{Position, Url};

use super::{HandlerError, VERSION, dial};

const MAX_BODY_BYTES: usize = 10 * 1024;
const MAX_HEAD_BYTES: usize = 64 * 1024;
const MAX_REDIRECTS: usize = 10;

pub(super) struct HttpGet {
    url: Url,
    headers: HeaderMap,
}

pub(super) struct GetResponse {
    pub(super) status: StatusCode,
    pub(super) body: String,
    location: Option<String>,
}

impl HttpGet {
    /// `purpose` is `probe` or `lifecycle`, and becomes part of the user agent.
    pub(super) fn new(action: &HTTPGetAction, address: &str, purpose: &str) -> Result<Self, HandlerError> {
        let scheme = if action.scheme.as_deref() == Some("HTTPS") { "https" } else { "http" };
        let mut url = Url::parse(&format!("{scheme}://{address}"))
            .map_err(|cause| HandlerError::InvalidAddress { address: address.to_owned(), cause })?;
        // The path is set after parsing, so that it cannot change the host.
        let path_and_query = action.path.as_deref().unwrap_or_default().split('#').next().unwrap_or_default();
        let mut parts = path_and_query.splitn(2, '?');
        url.set_path(parts.next().unwrap_or_default());
        url.set_query(parts.next());

        let mut headers = HeaderMap::new();
        for header in action.http_headers.iter().flatten() {
            let (name, value) = parse_header(&header.name, &header.value)?;
            headers.append(name, value);
        }
        for (name, default) in [(USER_AGENT, format!("kube-{purpose}/{VERSION}")), (ACCEPT, "*/*".to_owned())] {
            let (name, default) = parse_header(name.as_str(), &default)?;
            if headers.entry(&name).or_insert(default).is_empty() {
                headers.remove(name);
            }
        }
        headers.insert(CONNECTION, HeaderValue::from_static("close"));
        Ok(Self { url, headers })
    }

    pub(super) async fn send_within(&self, timeout: Duration) -> Result<GetResponse, HandlerError> {
        let result = tokio::time::timeout(timeout, self.send()).await;
        result.map_err(|_| get_error(&self.url, HandlerError::Timeout(timeout)))?
    }

    /// Follows redirects only while they stay on the same host.
    pub(super) async fn send(&self) -> Result<GetResponse, HandlerError> {
        let mut url = self.url.clone();
        for _ in 0..MAX_REDIRECTS {
            let response = self.fetch(&url).await.map_err(|cause| get_error(&url, cause))?;
            let is_redirect = matches!(response.status.as_u16(), 301..=303 | 307 | 308);
            let next = response.location.as_ref().filter(|_| is_redirect).and_then(|location| url.join(location).ok());
            match next.filter(|next| next.host() == self.url.host()) {
                Some(next) => url = next,
                None => return Ok(response),
            }
        }
        Err(get_error(&url, HandlerError::TooManyRedirects(MAX_REDIRECTS)))
    }

    async fn fetch(&self, url: &Url) -> Result<GetResponse, HandlerError> {
        let (host, port) = url.host_str().zip(url.port_or_known_default()).ok_or(HandlerError::NoHost)?;
        let address = format!("{host}:{port}");
        let mut request = Request::get(&url[Position::BeforePath..Position::AfterQuery]).body(Empty::new())?;
        *request.headers_mut() = self.headers.clone();
        if request.headers().get(HOST).is_none_or(HeaderValue::is_empty) {
            request.headers_mut().insert(HOST, HeaderValue::try_from(&address).map_err(http::Error::from)?);
        }
        let stream = dial(&address).await?;
        if url.scheme() != "https" {
            return round_trip(stream, request).await;
        }
        // As upstream, the certificate is not verified: a pod cannot know its address in time to get one for it.
        static TLS: LazyLock<TlsConnector> = LazyLock::new(|| Arc::new(mesolet_daemon::tls::insecure()).into());
        let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned())?;
        round_trip(TLS.connect(name, stream).await.map_err(HandlerError::Tls)?, request).await
    }
}

fn get_error(url: &Url, cause: HandlerError) -> HandlerError {
    HandlerError::Get { url: url.to_string(), cause: Box::new(cause) }
}

fn parse_header(name: &str, value: &str) -> Result<(HeaderName, HeaderValue), HandlerError> {
    let parse = || Ok((name.try_into()?, value.try_into()?));
    parse().map_err(|cause| HandlerError::InvalidHeader { name: name.to_owned(), cause })
}

async fn round_trip(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send,
    request: Request<Empty<Bytes>>,
) -> Result<GetResponse, HandlerError> {
    let mut builder = hyper::client::conn::http1::Builder::new();
    let handshake = builder.title_case_headers(true).max_buf_size(MAX_HEAD_BYTES).handshake(TokioIo::new(stream));
    let (mut sender, connection) = handshake.await?;
    let response = async {
        let (head, mut frames) = sender.send_request(request).await?.into_parts();
        let mut body = Vec::new();
        while body.len() < MAX_BODY_BYTES
            && let Some(frame) = frames.frame().await
        {
            match frame {
                Ok(frame) => body.extend_from_slice(frame.data_ref().map_or(&[], |data| data)),
                // Many small servers end a body by closing the socket, with no TLS `close_notify`.
                Err(_) if !head.headers.contains_key(http::header::CONTENT_LENGTH) => break,
                Err(error) => return Err(error.into()),
            }
        }
        body.truncate(MAX_BODY_BYTES);
        let location = head.headers.get(LOCATION).and_then(|value| value.to_str().ok()).map(str::to_owned);
        Ok(GetResponse { status: head.status, body: String::from_utf8_lossy(&body).into_owned(), location })
    };
    // An error of the connection also fails the response, so it can be ignored here.
    let drive = connection.then(|_| std::future::pending());
    tokio::select! { response = response => response, never = drive => never }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    fn get(action: serde_json::Value) -> HttpGet {
        HttpGet::new(&serde_json::from_value(action).unwrap(), "127.0.0.1:8080", "probe").unwrap()
    }

    #[test]
    fn a_path_keeps_its_query_and_cannot_change_the_host() {
        assert_eq!(get(json!({"path": "health?deep=1"})).url.as_str(), "http://127.0.0.1:8080/health?deep=1");
        for path in ["@other/", "//other/", "http://other/", "\\\\other"] {
            assert_eq!(get(json!({"path": path})).url.host_str(), Some("127.0.0.1"), "{path}");
        }
    }

    #[tokio::test]
    async fn a_response_is_read_only_up_to_a_limit() {
        let (ok, interim) = ("HTTP/1.1 200 OK\r\n", "HTTP/1.1 103 Early Hints\r\n\r\n");
        let (header, body) = (format!("{ok}Name: "), format!("{ok}\r\n"));
        for (start, repeated, expected) in
            [("", interim, None), (&header, "x", None), (&body, "x", Some(MAX_BODY_BYTES))]
        {
            let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
            let get = HttpGet::new(&HTTPGetAction::default(), &listener.local_addr().unwrap().to_string(), "probe");
            // The response is valid, but longer than the client should read.
            let serve = async {
                let mut client = listener.accept().await.unwrap().0;
                client.read_u8().await.unwrap();
                let response = format!("{start}{}\r\n\r\n{body}", repeated.repeat((300 << 10) / repeated.len()));
                _ = client.write_all(response.replace("\r\n\r\n\r\n\r\n", "\r\n\r\n").as_bytes()).await;
                _ = client.shutdown().await;
                std::future::pending().await
            };
            let get = get.unwrap();
            let response = tokio::select! {
                response = get.send() => response,
                never = serve => never,
            };
            assert_eq!(response.ok().map(|response| response.body.len()), expected, "{start:?} {repeated:?}");
        }
    }

    #[tokio::test]
    async fn a_plain_http_response_to_a_tls_handshake_is_recognized() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let action = HTTPGetAction { scheme: Some("HTTPS".to_owned()), ..HTTPGetAction::default() };
        let get = HttpGet::new(&action, &listener.local_addr().unwrap().to_string(), "lifecycle").unwrap();
        let serve = async {
            let mut client = listener.accept().await.unwrap().0;
            client.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").await.unwrap();
            client
        };
        let (result, _client) = tokio::join!(get.send(), serve);
        assert!(matches!(result, Err(HandlerError::Get { cause, .. }) if cause.is_not_tls()));
    }

    #[test]
    fn given_headers_replace_or_remove_the_defaults() {
        assert_eq!(get(json!({})).headers[USER_AGENT], "kube-probe/1.34");
        let given = json!([{"name": "user-agent", "value": "mine"}, {"name": "Accept", "value": ""}]);
        let headers = get(json!({"httpHeaders": given})).headers;
        assert_eq!(headers[USER_AGENT], "mine");
        assert!(!headers.contains_key(ACCEPT));
    }
}
