//! The GET of an HTTP probe or hook. It is made on hyper, because a pod may remove any default header.

use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use http::header::{ACCEPT, CONNECTION, HOST, LOCATION, USER_AGENT};
use http::{HeaderMap, HeaderName, HeaderValue, Request, StatusCode};
use http_body_util::{BodyExt, Empty};
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::HTTPGetAction;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;
use url::{Position, Url};

use super::{VERSION, check};

const BODY_LIMIT: usize = 10 * 1024;
const LONGEST_HEAD: usize = 64 * 1024;
const MOST_REDIRECTS: usize = 10;

pub(super) struct Get {
    pub(super) url: Url,
    headers: HeaderMap,
}

pub(super) struct Answer {
    pub(super) status: StatusCode,
    pub(super) body: String,
    location: Option<String>,
}

impl Get {
    pub(super) fn new(action: &HTTPGetAction, address: &str, purpose: &str) -> Result<Self, String> {
        let scheme = if action.scheme.as_deref() == Some("HTTPS") { "https" } else { "http" };
        let mut url = Url::parse(&format!("{scheme}://{address}")).map_err(|error| format!("{address:?}: {error}"))?;
        // Set apart, so that no path can name another host.
        let target = action.path.as_deref().unwrap_or_default().split('#').next().unwrap_or_default();
        let (path, query) = target.split_once('?').map_or((target, None), |(path, query)| (path, Some(query)));
        url.set_path(path);
        url.set_query(query);

        let mut headers = HeaderMap::new();
        for header in action.http_headers.iter().flatten() {
            let invalid = |error: &dyn std::error::Error| format!("header {:?}: {error}", header.name);
            let name = HeaderName::try_from(&header.name).map_err(|error| invalid(&error))?;
            headers.append(name, HeaderValue::try_from(&header.value).map_err(|error| invalid(&error))?);
        }
        for (name, default) in [(USER_AGENT, format!("kube-{purpose}/{VERSION}")), (ACCEPT, "*/*".to_owned())] {
            if headers.entry(&name).or_insert(value(&default)?).is_empty() {
                headers.remove(name);
            }
        }
        headers.insert(CONNECTION, HeaderValue::from_static("close"));
        Ok(Self { url, headers })
    }

    /// Follows redirects only while they stay on the same host.
    pub(super) async fn send(&self) -> Result<Answer, String> {
        let mut url = self.url.clone();
        for _ in 0..MOST_REDIRECTS {
            let answer = self.fetch(&url).await.map_err(|error| format!("Get \"{url}\": {error}"))?;
            let redirects = matches!(answer.status.as_u16(), 301..=303 | 307 | 308);
            let next = answer.location.as_ref().filter(|_| redirects).and_then(|location| url.join(location).ok());
            match next.filter(|next| next.host() == self.url.host()) {
                Some(next) => url = next,
                None => return Ok(answer),
            }
        }
        Err(format!("Get \"{url}\": stopped after {MOST_REDIRECTS} redirects"))
    }

    async fn fetch(&self, url: &Url) -> Result<Answer, String> {
        let (host, port) = url.host_str().zip(url.port_or_known_default()).ok_or("the address has no host")?;
        let mut request = Request::get(&url[Position::BeforePath..Position::AfterQuery])
            .body(Empty::new())
            .map_err(|error| error.to_string())?;
        *request.headers_mut() = self.headers.clone();
        if request.headers().get(HOST).is_none_or(HeaderValue::is_empty) {
            request.headers_mut().insert(HOST, value(&format!("{host}:{port}"))?);
        }
        let stream = check::dial(&format!("{host}:{port}")).await?;
        if url.scheme() != "https" {
            return exchange(stream, request).await;
        }
        // A pod's certificate cannot name its address, so upstream checks none.
        static TLS: LazyLock<TlsConnector> = LazyLock::new(|| Arc::new(mesolet_daemon::tls::insecure()).into());
        let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned()).map_err(|error| error.to_string())?;
        exchange(TLS.connect(name, stream).await.map_err(|error| format!("tls: {error}"))?, request).await
    }
}

fn value(text: &str) -> Result<HeaderValue, String> {
    HeaderValue::try_from(text).map_err(|error| format!("{text:?}: {error}"))
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send,
    request: Request<Empty<Bytes>>,
) -> Result<Answer, String> {
    let mut builder = hyper::client::conn::http1::Builder::new();
    let handshake = builder.title_case_headers(true).max_buf_size(LONGEST_HEAD).handshake(TokioIo::new(stream));
    let (mut sender, connection) = handshake.await.map_err(|error| error.to_string())?;
    let answer = async {
        let (head, mut frames) = sender.send_request(request).await?.into_parts();
        let mut body = Vec::new();
        while body.len() < BODY_LIMIT
            && let Some(frame) = frames.frame().await
        {
            match frame {
                Ok(frame) => body.extend_from_slice(frame.data_ref().map_or(&[], |data| data)),
                // Many small servers end a body by closing the socket, with no TLS farewell.
                Err(_) if !head.headers.contains_key(http::header::CONTENT_LENGTH) => break,
                Err(error) => return Err(error),
            }
        }
        body.truncate(BODY_LIMIT);
        let location = head.headers.get(LOCATION).and_then(|value| value.to_str().ok()).map(str::to_owned);
        Ok(Answer { status: head.status, body: String::from_utf8_lossy(&body).into_owned(), location })
    };
    // The connection's errors reach the answer too.
    let drive = async {
        _ = connection.await;
        std::future::pending().await
    };
    tokio::select! {
        answer = answer => answer.map_err(|error: hyper::Error| error.to_string()),
        never = drive => never,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn get(action: serde_json::Value) -> Get {
        Get::new(&serde_json::from_value(action).unwrap(), "127.0.0.1:8080", "probe").unwrap()
    }

    #[test]
    fn a_path_keeps_its_query_and_cannot_change_the_host() {
        assert_eq!(get(json!({"path": "health?deep=1"})).url.as_str(), "http://127.0.0.1:8080/health?deep=1");
        for path in ["@other/", "//other/", "http://other/", "\\\\other"] {
            assert_eq!(get(json!({"path": path})).url.host_str(), Some("127.0.0.1"), "{path}");
        }
    }

    #[tokio::test]
    async fn endless_interim_answers_and_headers_fail_without_a_timeout_and_an_endless_body_is_cut() {
        use tokio::io::{AsyncReadExt, AsyncWriteExt};

        let (ok, interim) = ("HTTP/1.1 200 OK\r\n", "HTTP/1.1 103 Early Hints\r\n\r\n");
        let (header, body) = (format!("{ok}Name: "), format!("{ok}\r\n"));
        for (start, repeated, expected) in [("", interim, None), (&header, "x", None), (&body, "x", Some(BODY_LIMIT))] {
            let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
            let get = Get::new(&HTTPGetAction::default(), &listener.local_addr().unwrap().to_string(), "probe");
            // It ends well, but only after more than any client should read.
            let serve = async {
                let mut client = listener.accept().await.unwrap().0;
                client.read_u8().await.unwrap();
                let answer = format!("{start}{}\r\n\r\n{body}", repeated.repeat((300 << 10) / repeated.len()));
                _ = client.write_all(answer.replace("\r\n\r\n\r\n\r\n", "\r\n\r\n").as_bytes()).await;
                _ = client.shutdown().await;
                std::future::pending().await
            };
            let get = get.unwrap();
            let answer = tokio::select! {
                answer = get.send() => answer,
                never = serve => never,
            };
            assert_eq!(answer.ok().map(|answer| answer.body.len()), expected, "{start:?} {repeated:?}");
        }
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
