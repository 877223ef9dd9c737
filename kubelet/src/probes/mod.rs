//! Probes and lifecycle hooks.
//!
//! - `schedule`: when each probe runs, and how its thresholds turn results into a state.
//! - `handlers`: runs a probe or hook once. `http` and `grpc` are its clients.

mod grpc;
mod handlers;
mod http;
mod schedule;

use std::io;
use std::net::IpAddr;

use k8s_openapi::api::core::v1::Container;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use mesolet_network::{PodGate, protected};
use mesolet_runtime::{ContainerId, Runtime};
use nix::errno::Errno;
use tokio::io::{AsyncReadExt, Join, Take};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio_util::sync::CancellationToken;

pub(crate) use self::handlers::run_hook;
pub(crate) use self::schedule::run_probes;
use crate::events::EventRecorder;

/// The Kubernetes version in the user agent.
const VERSION: &str = "1.34";
/// Per connection. A server can send endless empty frames, which a limit on the body misses.
const MAX_HTTP2_BYTES: u64 = 256 << 10;

/// The running container that a probe or hook acts on.
pub(crate) struct ProbeTarget<'a> {
    pub(crate) runtime: &'a dyn Runtime,
    pub(crate) id: &'a ContainerId,
    pub(crate) container: &'a Container,
    pub(crate) ip: Option<IpAddr>,
    /// `None` if the node's firewall does not apply to the pod.
    pub(crate) gate: Option<&'a PodGate>,
    pub(crate) events: EventRecorder,
    /// Cancelled when the pod begins to stop. From then on only readiness is probed.
    pub(crate) stopping: &'a CancellationToken,
}

enum ProbeResult {
    Success,
    /// A success that raises a warning event.
    Warning(String),
    Failure(String),
}

/// Whose rights a connection has.
#[derive(Clone, Copy, PartialEq)]
enum Dialer {
    Node,
    Pod,
}

impl ProbeTarget<'_> {
    /// A handler that names a host must not reach what is closed to its pod.
    fn dialer(&self, host: Option<&str>) -> Dialer {
        let is_restricted = self.gate.is_some_and(|gate| !self.ip.is_some_and(|ip| gate.is_exempt(ip)));
        if is_restricted && host.is_some_and(|host| !host.is_empty()) { Dialer::Pod } else { Dialer::Node }
    }

    /// Resolves a handler's host and port to `host:port`. The host defaults to the pod's address.
    fn address(&self, host: Option<&str>, port: &IntOrString) -> Result<String, HandlerError> {
        let mut ports = self.container.ports.iter().flatten();
        let number = match port {
            IntOrString::Int(number) => *number,
            IntOrString::String(name) => match ports.find(|port| port.name.as_ref() == Some(name)) {
                Some(port) => port.container_port,
                None => name.parse().map_err(|_| HandlerError::UnknownPort(name.clone()))?,
            },
        };
        let port = u16::try_from(number).ok().filter(|port| *port > 0).ok_or(HandlerError::InvalidPort(number))?;
        let host = host.filter(|host| !host.is_empty()).map(str::to_owned).or(self.ip.map(|ip| ip.to_string()));
        Ok(join_host_port(&host.ok_or(HandlerError::NoAddress)?, port))
    }
}

fn join_host_port(host: &str, port: impl std::fmt::Display) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

fn positive_or(field: Option<i32>, default: u64) -> u64 {
    field.and_then(|value| u64::try_from(value).ok()).filter(|value| *value > 0).unwrap_or(default)
}

/// Connects for a network probe or hook. The connection reports end-of-file after `max_bytes`.
async fn dial(
    address: &str,
    dialer: Dialer,
    max_bytes: u64,
) -> Result<Join<Take<OwnedReadHalf>, OwnedWriteHalf>, DialError> {
    let failed = |cause| DialError { address: address.to_owned(), cause };
    let stream = match dialer {
        Dialer::Node => TcpStream::connect(address).await.map_err(failed)?,
        Dialer::Pod => protected::connect_for_pod(address).await.map_err(failed)?,
    };
    _ = stream.set_nodelay(true);
    let (reader, writer) = stream.into_split();
    Ok(tokio::io::join(reader.take(max_bytes), writer))
}

/// Why the handler of a probe or hook failed. Pods' events quote these messages, which follow upstream's.
#[derive(Debug, thiserror::Error)]
enum HandlerError {
    #[error("the probe has no handler")]
    NoProbeHandler,
    #[error("a hook must be exec, httpGet or sleep")]
    NoHookHandler,
    #[error("the container has no port named {0:?}")]
    UnknownPort(String),
    #[error("invalid port number: {0}")]
    InvalidPort(i32),
    #[error("the pod has no address")]
    NoAddress,
    #[error("{0}")]
    InvalidUrl(String),
    #[error(transparent)]
    Get(#[from] http::GetError),
    #[error(transparent)]
    Body(http::HttpError),
    #[error(transparent)]
    Exec(#[from] mesolet_runtime::Error),
    #[error("its command exited with {0}")]
    ExitCode(i32),
}

impl HandlerError {
    /// The message without the handler's URL or command, and without anything that the container answered.
    fn redacted(&self) -> String {
        match self {
            Self::Get(http::GetError { cause: http::HttpError::Dial(error), .. }) => error.to_string(),
            Self::Get(_) | Self::Body(_) => "it got no valid HTTP response".to_owned(),
            Self::InvalidUrl(_) => "its host is invalid".to_owned(),
            Self::Exec(_) => "its command could not be run".to_owned(),
            Self::NoProbeHandler
            | Self::NoHookHandler
            | Self::UnknownPort(_)
            | Self::InvalidPort(_)
            | Self::NoAddress
            | Self::ExitCode(_) => self.to_string(),
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("dial tcp {address}: {}", describe("connect", cause))]
struct DialError {
    address: String,
    cause: io::Error,
}

/// The error of a system call, in Go's words.
fn describe(call: &str, error: &io::Error) -> String {
    match error.raw_os_error() {
        Some(code) => format!("{call}: {}", Errno::from_raw(code).desc().to_lowercase()),
        None => error.to_string(),
    }
}
