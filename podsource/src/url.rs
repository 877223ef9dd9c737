//! Pods from a manifest that is fetched over HTTP, again and again.

use std::io;
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use mesolet_daemon::{http, tls};
use mesolet_pod::manifest::MAX_BYTES;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use reqwest::redirect::Policy;
use reqwest::{Client, StatusCode, Url};
use tokio::sync::mpsc;

use crate::catalog::Reading;
use crate::feed::{Feed, Look};
use crate::{Contents, Scope, Source, Update};

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: usize = 10;

/// Written `Name: value`. The value is never shown.
#[derive(Clone, Debug)]
pub struct Header(HeaderName, HeaderValue);

impl FromStr for Header {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, &'static str> {
        let parsed =
            text.split_once(':').and_then(|(name, value)| name.trim().parse().ok().zip(value.trim().parse().ok()));
        let (name, mut value): (_, HeaderValue) = parsed.ok_or("a header is written \"Name: value\", on one line")?;
        value.set_sensitive(true);
        Ok(Self(name, value))
    }
}

pub struct UrlSource {
    url: Url,
    /// Without what may be a credential.
    shown: String,
    client: Client,
    feed: Feed,
}

impl UrlSource {
    pub fn new(
        url: &str,
        headers: &[Header],
        tls: &tls::Files,
        scope: Scope,
        memory: Option<&Path>,
    ) -> io::Result<Self> {
        let url = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url.ok_or_else(|| io::Error::other("it must be a URL that starts with http:// or https://"))?;
        let (origin, has_headers, is_secure) = (url.origin(), !headers.is_empty(), url.scheme() == "https");
        let shown = format!("{}{}", origin.ascii_serialization(), url.path());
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
        let client = http::client_with(tls.client_config().map_err(io::Error::other)?);
        let client = client.default_headers(headers).redirect(redirects).referer(false).timeout(TIMEOUT).build();
        Ok(Self { url, shown, client: client.map_err(io::Error::other)?, feed: Feed::new(Source::Url, scope, memory)? })
    }

    pub async fn read_once(self) -> Contents {
        self.feed.once(self.look().await).await
    }

    /// Sends a snapshot at first and after each change, until nobody listens.
    pub async fn run(self, check_every: Duration, updates: mpsc::Sender<Update>) {
        while self.feed.report(self.look().await, &updates).await.is_ok() {
            tokio::time::sleep(check_every).await;
        }
    }

    async fn look(&self) -> Look {
        let name = self.shown.clone();
        match self.fetch().await {
            Ok(bytes) => Look::Found([(name, Reading::Bytes(bytes))].into()),
            Err(cause) => {
                Look::Failed { prefix: name.clone(), what: name, cause: format!("cannot be fetched: {cause}") }
            }
        }
    }

    async fn fetch(&self) -> Result<Vec<u8>, String> {
        let cause = |error: reqwest::Error| http::cause(&error.without_url());
        let mut response = self.client.get(self.url.clone()).send().await.map_err(cause)?;
        if response.status() != StatusCode::OK {
            return Err(format!("the server answered {}", response.status()));
        }
        // Anything past the limit is enough for the manifest to be refused.
        let mut bytes = Vec::new();
        while bytes.len() <= MAX_BYTES
            && let Some(chunk) = response.chunk().await.map_err(cause)?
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
    use crate::catalog::tests::{brief, pod};

    async fn serve(router: Router) -> (String, AbortOnDropHandle<io::Result<()>>) {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        (url, AbortOnDropHandle::new(tokio::spawn(axum::serve(listener, router).into_future())))
    }

    async fn read(url: &str, headers: &[&str], memory: Option<&Path>) -> Contents {
        let headers: Vec<_> = headers.iter().map(|text| text.parse().unwrap()).collect();
        UrlSource::new(url, &headers, &tls::Files::default(), Scope::Cluster, memory).unwrap().read_once().await
    }

    #[tokio::test]
    async fn a_failing_server_leaves_the_last_good_pods_and_no_credential_in_the_error() {
        let guarded = async |headers: HeaderMap| match headers.get("x-key").is_some_and(|key| key == "a:b") {
            true => Ok(pod("p", "one")),
            false => Err(StatusCode::FORBIDDEN),
        };
        let (base, _server) = serve(Router::new().route("/pods", get(guarded))).await;
        let (url, memory) = (format!("{base}/pods?signature=hidden"), tempfile::tempdir().unwrap());
        assert_eq!(brief(&read(&url, &["X-Key: a:b"], Some(memory.path())).await.pods), "p=one");
        let refused = read(&url, &[], Some(memory.path())).await;
        assert_eq!(brief(&refused.pods), "p=one");
        let error =
            format!("{base}/pods: cannot be fetched: the server answered 403 Forbidden (its last good pods stay)");
        assert_eq!(refused.errors, [error]);
    }

    #[tokio::test]
    async fn headers_never_follow_a_redirect_to_another_server() {
        let (other, _other) = serve(Router::new().fallback(async || pod("p", "one"))).await;
        let (url, _first) = serve(Router::new().fallback(async move || Redirect::temporary(&other))).await;
        assert_eq!(brief(&read(&url, &[], None).await.pods), "p=one");
        assert!(read(&url, &["X-Key: k"], None).await.errors[0].contains("another server"));
    }

    #[tokio::test]
    async fn an_endless_answer_is_refused() {
        let endless = async || Body::from_stream(futures::stream::repeat_with(|| io::Result::Ok(vec![b' '; 1 << 16])));
        let (url, _server) = serve(Router::new().fallback(endless)).await;
        assert!(read(&url, &[], None).await.errors[0].contains("larger than 16 MiB"));
    }
}
