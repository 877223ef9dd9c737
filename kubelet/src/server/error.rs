//! Why a request failed. The message is the response's body, and follows upstream's where clients may match on it.

use std::time::Duration;

use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use mesolet_daemon::{duration, profile};

#[derive(Debug, thiserror::Error)]
pub(super) enum RequestError {
    #[error("pod {0:?} does not exist")]
    PodNotFound(String),
    #[error("pod {pod:?} does not exist with UID {uid:?}")]
    UidMismatch { pod: String, uid: String },
    #[error("container {container:?} not found in pod {pod:?}")]
    ContainerNotFound { container: String, pod: String },
    #[error("pod {0:?} is not running")]
    PodNotRunning(String),
    #[error("container not found ({0:?})")]
    ContainerNotRunning(String),
    #[error("there is no {path:?} below {root}\n")]
    FileNotFound { path: String, root: &'static str },

    #[error("you must specify a command")]
    NoCommand,
    #[error("you must specify a command, in the parameter \"cmd\"")]
    NoCmdParameter,
    #[error("you must specify at least 1 of stdin, stdout, stderr")]
    NoStreams,
    #[error("{0:?} is not a port from 1 to 65535")]
    InvalidPort(String),
    #[error("the query parameter \"port\" must name from 1 to {max} ports")]
    PortCount { max: usize },

    #[error("unable to upgrade: ask for SPDY/3.1 or websocket, over HTTP/1.1")]
    NoUpgrade,
    #[error("unable to upgrade: {header} is required")]
    NoProtocol { header: String },
    #[error("unable to upgrade: unable to negotiate protocol: client supports {client:?}, server accepts {server:?}")]
    NoCommonProtocol { client: Vec<String>, server: &'static [&'static str] },
    #[error("{}", .0.body_text())]
    WebSocket(#[from] WebSocketUpgradeRejection),
    #[error("this node has {0} streaming connections open; close some, or try again later")]
    TooManySessions(usize),

    #[error("nothing was sent for {}, the node's --streaming-connection-idle-timeout", duration::format(*.0))]
    IdleTimeout(Duration),
    #[error("the command printed more than {mebibytes} MiB; use /exec")]
    OutputTooLarge { mebibytes: usize },
    #[error("command '{command}' exited with {code}: {}", String::from_utf8_lossy(output))]
    CommandFailed { command: String, code: i32, output: Vec<u8> },
    #[error("error forwarding port {port} to pod {pod}: {cause}")]
    PortForward { port: u16, pod: String, cause: mesolet_runtime::Error },
    #[error(transparent)]
    Runtime(#[from] mesolet_runtime::Error),
    #[error("{0}\n")]
    Profile(#[from] profile::Error),
}

impl IntoResponse for RequestError {
    fn into_response(self) -> Response {
        use RequestError::*;
        let status = match &self {
            PodNotFound(_) | UidMismatch { .. } | ContainerNotFound { .. } | FileNotFound { .. } => {
                StatusCode::NOT_FOUND
            }
            NoCommand | NoCmdParameter | NoStreams | InvalidPort(_) | PortCount { .. } => StatusCode::BAD_REQUEST,
            NoUpgrade | NoProtocol { .. } | Profile(profile::Error::Length) => StatusCode::BAD_REQUEST,
            NoCommonProtocol { .. } => StatusCode::FORBIDDEN,
            WebSocket(rejection) => rejection.status(),
            TooManySessions(_) => StatusCode::TOO_MANY_REQUESTS,
            Profile(profile::Error::Busy) => StatusCode::CONFLICT,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        (status, self.to_string()).into_response()
    }
}
