//! The connection to the Docker daemon, and what its errors mean. No other module of this back end reads their text.

use std::env;
use std::path::PathBuf;
use std::sync::Arc;

use bollard::errors::Error as ApiError;
use bollard::{API_DEFAULT_VERSION, BollardRequest};
use bytes::Bytes;
use futures::{Stream, TryFutureExt};
use jiff::Timestamp;
use mesolet_daemon::http::cause;
use mesolet_daemon::tls;
use tokio::net::UnixStream;
use tokio_rustls::TlsConnector;
use tokio_util::either::Either;

use crate::daemon::socket_path;
use crate::deadline::{DEADLINE, with_deadline};
use crate::streams::{UpgradedConnection, dial_tcp, stream_error, upgrade};
use crate::{Error, Result};

/// Each call has a deadline of its own, and a graceful stop may take any time.
const NO_TIMEOUT: u64 = u32::MAX as u64;
const NOT_FOUND: u16 = 404;
const CONFLICT: u16 = 409;

pub(crate) async fn connect(endpoint: &str) -> Result<(bollard::Docker, Dialer)> {
    let unavailable = |error: ApiError| match error {
        ApiError::SocketNotFoundError(_) => Error::Unavailable("No such file or directory".into()),
        error => Error::Unavailable(cause(&error)),
    };
    let address = endpoint.split_once("://").map_or(endpoint, |(_, rest)| rest).trim_end_matches('/').to_owned();
    let dialer;
    let api = if let Some(path) = socket_path(endpoint) {
        dialer = Dialer::Unix(path.to_owned());
        bollard::Docker::connect_with_unix(&path.to_string_lossy(), NO_TIMEOUT, API_DEFAULT_VERSION)
    } else if !["tcp://", "http://", "https://"].iter().any(|scheme| endpoint.starts_with(scheme)) {
        let advice = "give --docker-endpoint or DOCKER_HOST as unix://PATH or tcp://HOST:PORT";
        return Err(Error::Failed(format!("{endpoint:?} is not a Docker endpoint; {advice}")));
    } else if endpoint.starts_with("https://") || env::var_os("DOCKER_TLS_VERIFY").is_some_and(|on| !on.is_empty()) {
        let [key, cert, ca] = tls_files()?;
        tls::install_provider();
        dialer =
            Dialer::Tls(address, tls::Files { ca: Some(ca.clone()), cert: Some(cert.clone()), key: Some(key.clone()) });
        bollard::Docker::connect_with_ssl(endpoint, &key, &cert, &ca, NO_TIMEOUT, API_DEFAULT_VERSION)
    } else {
        dialer = Dialer::Tcp(address);
        bollard::Docker::connect_with_http(endpoint, NO_TIMEOUT, API_DEFAULT_VERSION)
    };
    let api = api.map_err(unavailable)?.negotiate_version().await.map_err(unavailable)?;
    // bollard leaves the version out of its requests, and a daemon newer than it would respond in a newer format.
    let version = api.client_version();
    let api = api.with_request_modifier(move |request| {
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        let path = if path.starts_with("/v1.") { path.to_owned() } else { format!("/v{version}{path}") };
        with_path(request, &path)
    });
    Ok((api, dialer))
}

/// Opens connections for a process's streams. bollard's own would mistake a terminal's Ctrl-A for the start of a frame.
pub(crate) enum Dialer {
    Unix(PathBuf),
    Tcp(String),
    Tls(String, tls::Files),
}

impl Dialer {
    pub(super) async fn upgrade(&self, api: &bollard::Docker, path: &str, body: &str) -> Result<UpgradedConnection> {
        let request = http::Request::builder().uri(format!("/v{}{path}", api.client_version()));
        let request = request.header("host", "docker").header("content-type", "application/json");
        let socket = match self {
            Self::Unix(path) => Either::Left(UnixStream::connect(path).await.map_err(stream_error)?),
            Self::Tcp(address) => Either::Right(Either::Left(dial_tcp(address).await?)),
            Self::Tls(address, files) => {
                let host = address.rsplit_once(':').map_or(address.as_str(), |(host, _)| host).trim_matches(['[', ']']);
                let name = host.to_owned().try_into().map_err(stream_error)?;
                let mut config = files.client_config().map_err(stream_error)?;
                config.alpn_protocols.clear();
                let handshake = TlsConnector::from(Arc::new(config)).connect(name, dial_tcp(address).await?);
                Either::Right(Either::Right(handshake.await.map_err(stream_error)?))
            }
        };
        upgrade(socket, request, "tcp", body.to_owned()).await
    }
}

fn tls_files() -> Result<[PathBuf; 3]> {
    let home = || env::home_dir().unwrap_or_default().join(".docker");
    let dir = env::var_os("DOCKER_CERT_PATH").map_or_else(home, PathBuf::from);
    let files = ["key.pem", "cert.pem", "ca.pem"].map(|name| dir.join(name));
    let Some(missing) = files.iter().find(|file| !file.is_file()) else { return Ok(files) };
    let advice = "set DOCKER_CERT_PATH to a directory with ca.pem, cert.pem and key.pem";
    Err(Error::Failed(format!("TLS to Docker needs {}; {advice}", missing.display())))
}

fn with_path(mut request: BollardRequest, path: &str) -> BollardRequest {
    let mut parts = request.uri().clone().into_parts();
    parts.path_and_query = path.parse().ok();
    if let Ok(uri) = parts.try_into() {
        *request.uri_mut() = uri;
    }
    request
}

/// The body of a GET, undecoded. bollard has no such call, so its export request is sent to another path.
pub(super) fn get(api: &bollard::Docker, path: &str) -> impl Stream<Item = Result<Bytes, ApiError>> + use<> {
    let path = format!("/v{}{path}", api.client_version());
    let api = api.clone().with_request_modifier(move |request| with_path(request, &path));
    api.export_container("-")
}

/// A time as Docker takes it in a query.
pub(super) fn format_time(time: Timestamp) -> String {
    format!("{}.{:09}", time.as_second(), time.subsec_nanosecond())
}

/// Awaits a call under the usual deadline. `action` names it in the error.
pub(super) async fn call<T>(action: &str, future: impl Future<Output = Result<T, ApiError>>) -> Result<T> {
    with_deadline(DEADLINE, action, future.map_err(from_api)).await
}

pub(super) fn from_api(error: ApiError) -> Error {
    match error {
        ApiError::DockerResponseServerError { message, .. } | ApiError::DockerStreamError { error: message } => {
            Error::Failed(message.trim().to_owned())
        }
        error => Error::Unavailable(format!("Docker does not answer: {}", cause(&error))),
    }
}

/// For an error from starting the container `id`.
pub(super) fn from_start(id: &str, error: ApiError) -> Error {
    match from_api(error) {
        // Docker passes on containerd's error with no code of its own.
        Error::Failed(cause) if cause.contains(&format!("task {id}: already exists")) => Error::StartInterrupted(cause),
        error => error,
    }
}

/// Whether Docker refused to create a container for a fault that a CRI runtime finds only when it starts one: a working
/// directory that is relative or is not a directory, or a mount on the root.
pub(super) fn is_start_error(error: &ApiError) -> bool {
    let ApiError::DockerResponseServerError { message, .. } = error else { return false };
    ["the working directory ", "Cannot mkdir: "].iter().any(|start| message.starts_with(start))
        || [": not a directory", "destination can't be '/'"].iter().any(|end| message.trim_end().ends_with(end))
}

pub(super) fn ignore_not_found<T>(response: Result<T, ApiError>) -> Result<Option<T>> {
    match response {
        Ok(value) => Ok(Some(value)),
        Err(error) if is_not_found(&error) => Ok(None),
        Err(error) => Err(from_api(error)),
    }
}

pub(super) fn is_not_found(error: &ApiError) -> bool {
    matches!(error, ApiError::DockerResponseServerError { status_code: NOT_FOUND, .. })
}

pub(super) fn is_removal_in_progress(error: &ApiError) -> bool {
    let ApiError::DockerResponseServerError { status_code: CONFLICT, message } = error else { return false };
    message.contains("in progress")
}
