//! Pods from a manifest that is fetched over HTTP periodically.

use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use mesolet_daemon::{http, tls};
use mesolet_pod::manifest::MAX_BYTES;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use reqwest::redirect::Policy;
use reqwest::{Client, StatusCode, Url};
use tokio::sync::mpsc;

use crate::catalog::ManifestRead;
use crate::publisher::{Publisher, Scan};
use crate::{ManifestScope, OpenError, Source, SourceContents, Update};

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: usize = 10;

/// Written `Name: value`. The value is never shown.
#[derive(Clone, Debug)]
pub struct Header(HeaderName, HeaderValue);

#[derive(Debug, thiserror::Error)]
#[error("a header is written \"Name: value\", on one line")]
pub struct InvalidHeader;

#[derive(Debug, thiserror::Error)]
enum FetchError {
    #[error("{}", http::cause(.0))]
    Request(reqwest::Error),
    #[error("the server answered {0}")]
    Status(StatusCode),
}

impl FromStr for Header {
    type Err = InvalidHeader;

    fn from_str(text: &str) -> Result<Self, InvalidHeader> {
        let parsed =
            text.split_once(':').and_then(|(name, value)| name.trim().parse().ok().zip(value.trim().parse().ok()));
        let (name, mut value): (_, HeaderValue) = parsed.ok_or(InvalidHeader)?;
        value.set_sensitive(true);
        Ok(Self(name, value))
    }
}

pub struct UrlSource {
    url: Url,
    /// The URL without its user, password and query, which may hold credentials.
    redacted_url: String,
    client: Client,
    publisher: Publisher,
}

impl UrlSource {
    pub fn new(
        url: &str,
        headers: &[Header],
        tls: &tls::Files,
        scope: ManifestScope,
        state_dir: Option<&Path>,
    ) -> Result<Self, OpenError> {
        let url = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or(OpenError::ManifestUrl)?;
        let (origin, has_headers, is_secure) = (url.origin(), !headers.is_empty(), url.scheme() == "https");
        let redacted_url = format!("{}{}", origin.ascii_serialization(), url.path());
        let redirects = Policy::custom(move |attempt| {
            if attempt.previous().len() > MAX_REDIRECTS {
                attempt.error("too many redirects")
            } else if is_secure && attempt.url().scheme() != "https" {
                attempt.error("it redirects from HTTPS to plain HTTP")
            } else if has_headers && attempt.url().origin() != origin {
                attempt.error("it redirects to another server, which may not see the headers")
            } else {
                attempt.follow()
            }
        });
        let headers: HeaderMap = headers.iter().cloned().map(|Header(name, value)| (name, value)).collect();
        let client = http::client_with(tls.client_config()?);
        let client = client.default_headers(headers).redirect(redirects).referer(false).timeout(TIMEOUT).build();
        Ok(Self { url, redacted_url, client: client?, publisher: Publisher::new(Source::Url, scope, state_dir)? })
    }

    pub async fn read_once(self) -> SourceContents {
        self.publisher.read_once(self.scan().await).await
    }

    /// Sends a snapshot at first and after each change, until `updates` is closed.
    pub async fn run(self, check_every: Duration, updates: mpsc::Sender<Update>) {
        while self.publisher.publish(self.scan().await, &updates).await.is_ok() {
            tokio::time::sleep(check_every).await;
        }
    }

    async fn scan(&self) -> Scan {
        let name = || self.redacted_url.clone();
        match self.fetch().await {
            Ok(bytes) => Scan::Found([(name(), ManifestRead::Bytes(bytes))].into()),
            Err(cause) => {
                Scan::Failed { keep_prefix: name(), location: name(), cause: format!("cannot be fetched: {cause}") }
            }
        }
    }

    async fn fetch(&self) -> Result<Vec<u8>, FetchError> {
        let redact = |error: reqwest::Error| FetchError::Request(error.without_url());
        let mut response = self.client.get(self.url.clone()).send().await.map_err(redact)?;
        if response.status() != StatusCode::OK {
            return Err(FetchError::Status(response.status()));
        }
        // Stop just past the limit, which is enough for the parser to refuse the manifest as too large.
        let mut bytes = Vec::new();
        while bytes.len() <= MAX_BYTES
            && let Some(chunk) = response.chunk().await.map_err(redact)?
        {
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use axum::Router;
    use axum::body::Body;
    use axum::response::Redirect;
    use axum::routing::get;
    use tokio_util::task::AbortOnDropHandle;

    use super::*;
    use crate::catalog::tests::{pod, summary};

    async fn serve(router: Router) -> (String, AbortOnDropHandle<std::io::Result<()>>) {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        (url, AbortOnDropHandle::new(tokio::spawn(axum::serve(listener, router).into_future())))
    }

    async fn read(url: &str, headers: &[&str], state_dir: Option<&Path>) -> SourceContents {
        let headers: Vec<_> = headers.iter().map(|text| text.parse().unwrap()).collect();
        UrlSource::new(url, &headers, &tls::Files::default(), ManifestScope::Cluster, state_dir)
            .unwrap()
            .read_once()
            .await
    }

    #[tokio::test]
    async fn a_failing_server_leaves_the_last_good_pods_and_no_credential_in_the_error() {
        let guarded = async |headers: HeaderMap| match headers.get("x-key").is_some_and(|key| key == "a:b") {
            true => Ok(pod("p", "one")),
            false => Err(StatusCode::FORBIDDEN),
        };
        let (base, _server) = serve(Router::new().route("/pods", get(guarded))).await;
        let (url, state_dir) = (format!("{base}/pods?signature=hidden"), tempfile::tempdir().unwrap());
        assert_eq!(summary(&read(&url, &["X-Key: a:b"], Some(state_dir.path())).await.pods), "p=one");
        let refused = read(&url, &[], Some(state_dir.path())).await;
        assert_eq!(summary(&refused.pods), "p=one");
        let error =
            format!("{base}/pods: cannot be fetched: the server answered 403 Forbidden (its last good pods stay)");
        assert_eq!(refused.errors, [error]);
    }

    #[tokio::test]
    async fn headers_never_follow_a_redirect_to_another_server() {
        let (other, _other) = serve(Router::new().fallback(async || pod("p", "one"))).await;
        let (url, _first) = serve(Router::new().fallback(async move || Redirect::temporary(&other))).await;
        assert_eq!(summary(&read(&url, &[], None).await.pods), "p=one");
        assert!(read(&url, &["X-Key: k"], None).await.errors[0].contains("another server"));
    }

    #[tokio::test]
    async fn an_endless_answer_is_refused() {
        let endless =
            async || Body::from_stream(futures::stream::repeat_with(|| std::io::Result::Ok(vec![b' '; 1 << 16])));
        let (url, _server) = serve(Router::new().fallback(endless)).await;
        assert!(read(&url, &[], None).await.errors[0].contains("larger than 16 MiB"));
    }
}
