//! Pods from manifests that a client with the token puts and deletes over HTTP.

mod listen;

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::path::Path;

use axum::body::Bytes;
use axum::extract::{self, DefaultBodyLimit, Request};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, put};
use axum::{Json, Router};
use mesolet_pod::manifest::MAX_BYTES;
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio_rustls::TlsAcceptor;

use crate::catalog::Catalog;
use crate::feed::{Feed, State};
use crate::memory::named;
use crate::{Contents, Scope, Source, Update};

const MIN_TOKEN_BYTES: usize = 16;
const MAX_MANIFESTS: usize = 1000;
const MAX_TOTAL_BYTES: usize = 64 << 20;

pub struct PushSource {
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    token_hash: [u8; 32],
    feed: Feed,
}

#[derive(Clone)]
struct Api {
    token_hash: [u8; 32],
    feed: Feed,
    updates: mpsc::Sender<Update>,
}

type Refusal = (StatusCode, Vec<String>);

impl PushSource {
    /// `tls` is a certificate and its key. Nothing else remembers what was pushed, so `memory` is a must.
    pub async fn bind(
        address: SocketAddr,
        token_file: &Path,
        tls: Option<(&Path, &Path)>,
        scope: Scope,
        memory: &Path,
    ) -> io::Result<Self> {
        let token = mesolet_daemon::secret_file::read(token_file).map_err(|error| named(token_file, error))?;
        if token.trim().len() < MIN_TOKEN_BYTES || !token.trim().bytes().all(|byte| byte.is_ascii_graphic()) {
            let cause = format!(
                "the token must be one word of at least {MIN_TOKEN_BYTES} characters; try `openssl rand -hex 32`"
            );
            return Err(named(token_file, io::Error::other(cause)));
        }
        let tls = tls.map(|(certificate, key)| listen::acceptor(certificate, key)).transpose()?;
        if tls.is_none() && !address.ip().is_loopback() {
            return Err(io::Error::other(
                "beyond loopback the token, which is worth root on this node, would cross the network unencrypted; \
                 give --push-cert-file and --push-key-file",
            ));
        }
        let listener = TcpListener::bind(address).await;
        let listener =
            listener.map_err(|error| io::Error::new(error.kind(), format!("cannot listen on {address}: {error}")))?;
        let feed = Feed::new(Source::Push, scope, Some(memory))?;
        Ok(Self { listener, tls, token_hash: Sha256::digest(token.trim()).into(), feed })
    }

    /// Sends a snapshot at first and after each change, until nobody listens.
    pub async fn run(self, updates: mpsc::Sender<Update>) {
        if self.feed.change(&updates, |state| ((), Some(state.catalog.contents()))).await.is_err() {
            return;
        }
        let api = Api { token_hash: self.token_hash, feed: self.feed, updates: updates.clone() };
        let router = Router::new()
            .route("/manifests", get(list))
            .route("/manifests/{name}", put(store).delete(remove))
            .layer(DefaultBodyLimit::max(MAX_BYTES))
            .layer(middleware::from_fn_with_state(api.clone(), authorize))
            .with_state(api);
        tokio::select! {
            () = listen::serve(self.listener, self.tls, router) => {}
            () = updates.closed() => {}
        }
    }
}

/// Runs before any of the body is read. Comparing hashes keeps the time taken from telling how much of a guess was right.
async fn authorize(extract::State(api): extract::State<Api>, request: Request, next: Next) -> Response {
    let credentials =
        request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let token = credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token.trim());
    if token.is_some_and(|token| Sha256::digest(token)[..] == api.token_hash) {
        return next.run(request).await;
    }
    let refusal = refuse(StatusCode::UNAUTHORIZED, "send the token as \"Authorization: Bearer TOKEN\"");
    ([(header::WWW_AUTHENTICATE, "Bearer")], respond(Err(refusal))).into_response()
}

async fn list(extract::State(api): extract::State<Api>) -> Response {
    let names = |state: &mut State| {
        let names = state.catalog.manifests().map(|(name, _)| (name.to_owned(), pods_of(&state.catalog, name)));
        names.collect::<BTreeMap<_, _>>()
    };
    Json(api.feed.with(names).await).into_response()
}

async fn store(
    extract::State(api): extract::State<Api>,
    extract::Path(name): extract::Path<String>,
    body: Bytes,
) -> Response {
    api.edit(name, move |catalog, name| {
        if name.len() > 253 || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte)) {
            return Err(refuse(
                StatusCode::BAD_REQUEST,
                "a manifest's name is at most 253 letters, digits, '-', '_' or '.'",
            ));
        }
        let errors_before = catalog.contents().errors;
        let invalid = |errors| (StatusCode::UNPROCESSABLE_ENTITY, errors);
        catalog.put(name, body.into()).map_err(|errors| invalid(errors.iter().map(ToString::to_string).collect()))?;
        let sizes: Vec<_> = catalog.manifests().map(|(_, bytes)| bytes.len()).collect();
        if sizes.len() > MAX_MANIFESTS || sizes.iter().sum::<usize>() > MAX_TOTAL_BYTES {
            let cause =
                format!("a node holds at most {MAX_MANIFESTS} manifests, of {} MiB in all", MAX_TOTAL_BYTES >> 20);
            return Err(refuse(StatusCode::PAYLOAD_TOO_LARGE, &cause));
        }
        let errors: Vec<_> =
            catalog.contents().errors.into_iter().filter(|error| !errors_before.contains(error)).collect();
        if errors.is_empty() { Ok(()) } else { Err(invalid(errors)) }
    })
    .await
}

async fn remove(extract::State(api): extract::State<Api>, extract::Path(name): extract::Path<String>) -> Response {
    let missing = || refuse(StatusCode::NOT_FOUND, "no manifest has this name; GET /manifests lists them");
    api.edit(name, move |catalog, name| catalog.remove(name).then_some(()).ok_or_else(missing)).await
}

impl Api {
    /// All or nothing: the edit is made to a copy, which counts only once it is stored.
    async fn edit(
        &self,
        name: String,
        edit: impl FnOnce(&mut Catalog, &str) -> Result<(), Refusal> + Send + 'static,
    ) -> Response {
        let attempt = move |state: &mut State| -> Result<(serde_json::Value, Contents), Refusal> {
            let mut catalog = state.catalog.clone();
            edit(&mut catalog, &name)?;
            let contents = catalog.contents();
            let pods = pods_of(&catalog, &name);
            state.commit(catalog).map_err(|error| refuse(StatusCode::INTERNAL_SERVER_ERROR, &error.to_string()))?;
            state.log(&contents);
            let warnings: Vec<_> = contents.warnings.iter().filter(|it| it.starts_with(&format!("{name}:"))).collect();
            Ok((json!({"pods": pods, "warnings": warnings}), contents))
        };
        let outcome = self.feed.change(&self.updates, |state| match attempt(state) {
            Ok((answer, contents)) => (Ok(answer), Some(contents)),
            Err(refusal) => (Err(refusal), None),
        });
        respond(
            outcome.await.unwrap_or_else(|_| Err(refuse(StatusCode::SERVICE_UNAVAILABLE, "the kubelet is stopping"))),
        )
    }
}

fn pods_of(catalog: &Catalog, manifest: &str) -> Vec<String> {
    let held = catalog.holders().iter().filter(|(_, holder)| *holder == manifest);
    held.map(|(name, _)| catalog.running_name(name).to_string()).collect()
}

fn refuse(status: StatusCode, cause: &str) -> Refusal {
    (status, vec![cause.to_owned()])
}

fn respond(outcome: Result<serde_json::Value, Refusal>) -> Response {
    match outcome {
        Ok(answer) => Json(answer).into_response(),
        Err((status, errors)) => (status, Json(json!({"errors": errors}))).into_response(),
    }
}

#[cfg(test)]
mod tests {
    use reqwest::Method;

    use super::*;
    use crate::catalog::tests::pod;
    use crate::feed::tests::Running;

    const TOKEN: &str = "0123456789abcdef";

    async fn bind(directory: &Path, token: &str, tls: Option<(&Path, &Path)>) -> io::Result<PushSource> {
        let token_file = directory.join("token");
        std::fs::write(&token_file, format!("{token}\n")).unwrap();
        PushSource::bind(([127, 0, 0, 1], 0).into(), &token_file, tls, Scope::Node("n".into()), directory).await
    }

    async fn start(directory: &Path) -> (SocketAddr, Running) {
        let source = bind(directory, TOKEN, None).await.unwrap();
        (source.listener.local_addr().unwrap(), Running::start(|updates| source.run(updates)))
    }

    async fn call(address: SocketAddr, method: Method, path: &str, token: &str, body: &str) -> (u16, String) {
        let client = mesolet_daemon::http::client().build().unwrap();
        let request = client.request(method, format!("http://{address}/manifests{path}")).bearer_auth(token);
        let response = request.body(body.to_owned()).send().await.unwrap();
        (response.status().as_u16(), response.text().await.unwrap())
    }

    #[tokio::test]
    async fn pushed_pods_outlast_a_restart_until_they_are_deleted() {
        let directory = tempfile::tempdir().unwrap();
        let (address, mut source) = start(directory.path()).await;
        assert_eq!(source.next().await, "");
        let stored = call(address, Method::PUT, "/web", TOKEN, &pod("p", "one")).await;
        assert_eq!(stored, (200, r#"{"pods":["default/p-n"],"warnings":[]}"#.into()));
        assert_eq!(source.next().await, "p-n=one");
        drop(source);

        let (address, mut source) = start(directory.path()).await;
        assert_eq!(source.next().await, "p-n=one");
        assert_eq!(call(address, Method::GET, "", TOKEN, "").await.1, r#"{"web":["default/p-n"]}"#);
        assert_eq!(call(address, Method::DELETE, "/web", TOKEN, "").await.0, 200);
        assert_eq!(source.next().await, "");
        assert_eq!(call(address, Method::DELETE, "/web", TOKEN, "").await.0, 404);
    }

    #[tokio::test]
    async fn a_refused_request_says_why_and_changes_nothing() {
        let directory = tempfile::tempdir().unwrap();
        let (address, _source) = start(directory.path()).await;
        call(address, Method::PUT, "/web", TOKEN, &pod("p", "one")).await;
        for (path, token, body, status, cause) in [
            ("/new", "wrong", pod("q", "one"), 401, "Bearer"),
            ("/a%0Ab", TOKEN, pod("q", "one"), 400, "name"),
            ("/web", TOKEN, pod("P", "one"), 422, "web:3: metadata.name"),
            ("/web", TOKEN, String::new(), 422, "no objects"),
            ("/new", TOKEN, pod("p", "two"), 422, "also comes from web:1"),
            ("/new", TOKEN, pod("q", "one") + "  hostUsers: false", 422, "spec.hostUsers"),
        ] {
            let answer = call(address, Method::PUT, path, token, &body).await;
            assert!(answer.0 == status && answer.1.contains(cause), "{answer:?}");
        }
        assert_eq!(call(address, Method::GET, "", TOKEN, "").await.1, r#"{"web":["default/p-n"]}"#);
    }

    #[tokio::test]
    async fn a_short_token_is_refused() {
        let directory = tempfile::tempdir().unwrap();
        assert!(bind(directory.path(), "short", None).await.err().unwrap().to_string().contains("at least 16"));
    }

    #[tokio::test]
    async fn beyond_loopback_it_needs_a_certificate() {
        let directory = tempfile::tempdir().unwrap();
        let token = directory.path().join("token");
        std::fs::write(&token, "t".repeat(MIN_TOKEN_BYTES)).unwrap();
        let everywhere = ([0, 0, 0, 0], 0).into();
        let bound = PushSource::bind(everywhere, &token, None, Scope::Node("n".into()), directory.path()).await;
        assert!(bound.err().unwrap().to_string().contains("--push-cert-file"));
    }

    #[tokio::test]
    async fn it_serves_tls_while_another_client_stalls() {
        let directory = tempfile::tempdir().unwrap();
        let (certificate, key) = (directory.path().join("cert"), directory.path().join("key"));
        let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        std::fs::write(&certificate, made.cert.pem()).unwrap();
        std::fs::write(&key, made.signing_key.serialize_pem()).unwrap();
        let source = bind(directory.path(), TOKEN, Some((&certificate, &key))).await.unwrap();
        let address = source.listener.local_addr().unwrap();
        let _source = Running::start(|updates| source.run(updates));
        let _stalled = tokio::net::TcpStream::connect(address).await.unwrap();
        let trust = mesolet_daemon::tls::Files { ca: Some(certificate), ..Default::default() }.client_config().unwrap();
        let client = mesolet_daemon::http::client_with(trust).build().unwrap();
        let answer = client.get(format!("https://{address}/manifests")).bearer_auth(TOKEN).send().await.unwrap();
        assert_eq!(answer.text().await.unwrap(), "{}");
    }
}
