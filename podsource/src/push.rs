//! Pods from manifests that a client with the token puts and deletes over HTTP.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{self, DefaultBodyLimit, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, put};
use axum::{Json, Router};
use headers::authorization::Bearer;
use headers::{Authorization, HeaderMapExt};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use mesolet_daemon::token::BearerToken;
use mesolet_daemon::{connections, tls};
use mesolet_pod::manifest::MAX_BYTES;
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use crate::catalog::Catalog;
use crate::publisher::{Publisher, PublisherState};
use crate::{ManifestScope, OpenError, Source, Update};

const MAX_MANIFESTS: usize = 1000;
const MAX_TOTAL_BYTES: usize = 64 << 20;
const MAX_CONNECTIONS: usize = 128;
/// For the TLS handshake, and again for the request's headers.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);

pub struct PushSource {
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    token: BearerToken,
    publisher: Publisher,
}

#[derive(Clone)]
struct PushApi {
    token: BearerToken,
    publisher: Publisher,
    updates: mpsc::Sender<Update>,
}

/// A status, and a body with the `errors`.
type HttpError = (StatusCode, Json<Value>);
type HttpResult<T = Json<Value>> = Result<T, HttpError>;

impl PushSource {
    /// `tls` is a certificate and its key. `state_dir` is required, since pushed manifests exist nowhere else.
    pub async fn bind(
        address: SocketAddr,
        token_file: &Path,
        tls: Option<(&Path, &Path)>,
        scope: ManifestScope,
        state_dir: &Path,
    ) -> Result<Self, OpenError> {
        let text = mesolet_daemon::secret_file::read(token_file).map_err(OpenError::at(token_file))?;
        let token = BearerToken::new(&text).ok_or_else(|| OpenError::WeakToken(token_file.to_owned()))?;
        let tls = tls.map(|(certificate, key)| tls::server_config(certificate, key)).transpose()?;
        if tls.is_none() && !address.ip().is_loopback() {
            return Err(OpenError::PlaintextToken);
        }
        let listener = TcpListener::bind(address).await.map_err(|cause| OpenError::Listen { address, cause })?;
        let publisher = Publisher::new(Source::Push, scope, Some(state_dir))?;
        Ok(Self { listener, tls: tls.map(|config| Arc::new(config).into()), token, publisher })
    }

    /// Sends a snapshot at first and after each change, until `updates` is closed.
    pub async fn run(self, updates: mpsc::Sender<Update>) {
        let Ok(permit) = updates.clone().reserve_owned().await else { return };
        let send_stored = |state: &mut PublisherState| {
            let pods = state.catalog.contents().pods;
            state.send_if_changed(pods, permit);
        };
        self.publisher.with_state(send_stored).await;
        let api = PushApi { token: self.token, publisher: self.publisher, updates: updates.clone() };
        let router = Router::new()
            .route("/manifests", get(list))
            .route("/manifests/{name}", put(store).delete(remove))
            .layer(DefaultBodyLimit::max(MAX_BYTES))
            .layer(middleware::from_fn_with_state(api.clone(), authorize))
            .with_state(api);
        tokio::select! {
            () = serve(self.listener, self.tls, router) => {}
            () = updates.closed() => {}
        }
    }
}

/// Runs before any of the body is read.
async fn authorize(State(api): State<PushApi>, request: Request, next: Next) -> Response {
    let credentials = request.headers().typed_get::<Authorization<Bearer>>();
    if credentials.is_some_and(|credentials| api.token.matches(credentials.token())) {
        return next.run(request).await;
    }
    let error = error_response(StatusCode::UNAUTHORIZED, "send the token as \"Authorization: Bearer TOKEN\"");
    ([(header::WWW_AUTHENTICATE, "Bearer")], error).into_response()
}

async fn list(State(api): State<PushApi>) -> Response {
    let names = |state: &mut PublisherState| {
        let names = state.catalog.manifests().map(|(name, _)| (name.to_owned(), state.catalog.pods_of(name)));
        names.collect::<BTreeMap<_, _>>()
    };
    Json(api.publisher.with_state(names).await).into_response()
}

async fn store(State(api): State<PushApi>, extract::Path(name): extract::Path<String>, body: Bytes) -> HttpResult {
    api.edit(name, move |catalog, name| {
        if name.len() > 253 || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte)) {
            let cause = "a manifest's name is at most 253 letters, digits, '-', '_' or '.'";
            return Err(error_response(StatusCode::BAD_REQUEST, cause));
        }
        let errors_before = catalog.contents().errors;
        let invalid = |errors: Vec<String>| (StatusCode::UNPROCESSABLE_ENTITY, Json(json!({"errors": errors})));
        catalog.put(name, body.into()).map_err(|errors| invalid(errors.iter().map(ToString::to_string).collect()))?;
        let sizes: Vec<_> = catalog.manifests().map(|(_, bytes)| bytes.len()).collect();
        if sizes.len() > MAX_MANIFESTS || sizes.iter().sum::<usize>() > MAX_TOTAL_BYTES {
            let cause =
                format!("a node holds at most {MAX_MANIFESTS} manifests, of {} MiB in all", MAX_TOTAL_BYTES >> 20);
            return Err(error_response(StatusCode::PAYLOAD_TOO_LARGE, cause));
        }
        let mut errors = catalog.contents().errors;
        errors.retain(|error| !errors_before.contains(error));
        if errors.is_empty() { Ok(()) } else { Err(invalid(errors)) }
    })
    .await
}

async fn remove(State(api): State<PushApi>, extract::Path(name): extract::Path<String>) -> HttpResult {
    let missing = || error_response(StatusCode::NOT_FOUND, "no manifest has this name; GET /manifests lists them");
    api.edit(name, move |catalog, name| catalog.remove(name).then_some(()).ok_or_else(missing)).await
}

impl PushApi {
    /// The edit is made to a copy of the catalog, which replaces the original only once it is on disk.
    async fn edit(
        &self,
        name: String,
        edit: impl FnOnce(&mut Catalog, &str) -> HttpResult<()> + Send + 'static,
    ) -> HttpResult {
        let stopping = |_| error_response(StatusCode::SERVICE_UNAVAILABLE, "the kubelet is stopping");
        let permit = self.updates.clone().reserve_owned().await.map_err(stopping)?;
        let attempt = move |state: &mut PublisherState| {
            let mut catalog = state.catalog.clone();
            edit(&mut catalog, &name)?;
            let contents = catalog.contents();
            state.commit(catalog).map_err(|error| error_response(StatusCode::INTERNAL_SERVER_ERROR, error))?;
            state.log(&contents);
            state.send_if_changed(contents.pods, permit);
            let warnings: Vec<_> = contents.warnings.iter().filter(|it| it.starts_with(&format!("{name}:"))).collect();
            Ok(Json(json!({"pods": state.catalog.pods_of(&name), "warnings": warnings})))
        };
        self.publisher.with_state(attempt).await
    }
}

fn error_response(status: StatusCode, cause: impl ToString) -> HttpError {
    (status, Json(json!({"errors": [cause.to_string()]})))
}

/// A slow or idle client cannot hold a connection for long.
async fn serve(listener: TcpListener, tls: Option<TlsAcceptor>, router: Router) {
    let answer = |stream| {
        let request = timeout(REQUEST_TIMEOUT, serve_connection(stream, tls.clone(), router.clone()));
        async { request.await.unwrap_or_default() }
    };
    match connections::accept("the push source", listener, MAX_CONNECTIONS, answer).await {}
}

async fn serve_connection(stream: TcpStream, tls: Option<TlsAcceptor>, router: Router) {
    let Some(tls) = tls else { return serve_http(stream, router).await };
    if let Ok(Ok(stream)) = timeout(HANDSHAKE_TIMEOUT, tls.accept(stream)).await {
        serve_http(stream, router).await;
    }
}

async fn serve_http(stream: impl AsyncRead + AsyncWrite + Unpin, router: Router) {
    let mut server = http1::Builder::new();
    server.timer(TokioTimer::new()).header_read_timeout(HANDSHAKE_TIMEOUT).keep_alive(false);
    if let Err(error) = server.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router)).await {
        tracing::debug!("a connection to the push source failed: {error}");
    }
}

#[cfg(test)]
mod tests {
    use reqwest::Method;

    use super::*;
    use crate::catalog::tests::pod;
    use crate::publisher::tests::RunningSource;

    const TOKEN: &str = "0123456789abcdef";

    async fn bind(directory: &Path, token: &str, tls: Option<(&Path, &Path)>) -> Result<PushSource, OpenError> {
        let token_file = directory.join("token");
        std::fs::write(&token_file, format!("{token}\n")).unwrap();
        PushSource::bind(([127, 0, 0, 1], 0).into(), &token_file, tls, ManifestScope::Node("n".into()), directory).await
    }

    async fn start(directory: &Path) -> (SocketAddr, RunningSource) {
        let source = bind(directory, TOKEN, None).await.unwrap();
        (source.listener.local_addr().unwrap(), RunningSource::start(|updates| source.run(updates)))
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
            ("/new", TOKEN, pod("q", "one") + "  os: {name: windows}", 422, "spec.os.name"),
        ] {
            let answer = call(address, Method::PUT, path, token, &body).await;
            assert!(answer.0 == status && answer.1.contains(cause), "{answer:?}");
        }
        assert_eq!(call(address, Method::GET, "", TOKEN, "").await.1, r#"{"web":["default/p-n"]}"#);
    }

    #[tokio::test]
    async fn the_scheme_may_have_any_case_and_the_token_any_padding() {
        let directory = tempfile::tempdir().unwrap();
        let (address, _source) = start(directory.path()).await;
        let client = mesolet_daemon::http::client().build().unwrap();
        for (before, after, status) in
            [("bEARER ", "", 200), ("Bearer   ", " ", 200), ("Basic ", "", 401), ("Bearer", "", 401), ("", "", 401)]
        {
            let request = client.get(format!("http://{address}/manifests"));
            let response = request.header("authorization", format!("{before}{TOKEN}{after}")).send().await.unwrap();
            assert_eq!(response.status(), status, "{before:?}");
        }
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
        std::fs::write(&token, "t".repeat(BearerToken::MIN_LENGTH)).unwrap();
        let everywhere = ([0, 0, 0, 0], 0).into();
        let bound = PushSource::bind(everywhere, &token, None, ManifestScope::Node("n".into()), directory.path()).await;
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
        let _source = RunningSource::start(|updates| source.run(updates));
        let _stalled = tokio::net::TcpStream::connect(address).await.unwrap();
        let trust = mesolet_daemon::tls::Files { ca: Some(certificate), ..Default::default() }.client_config().unwrap();
        let client = mesolet_daemon::http::client_with(trust).build().unwrap();
        let answer = client.get(format!("https://{address}/manifests")).bearer_auth(TOKEN).send().await.unwrap();
        assert_eq!(answer.text().await.unwrap(), "{}");
    }
}
