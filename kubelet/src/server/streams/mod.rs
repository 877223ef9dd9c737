//! Exec, attach and port forwarding, and `/run`.
//!
//! - `upgrade`: negotiates SPDY or WebSocket. `channel`, `websocket`: one interface to the streams of both.
//! - `remote_command`, `port_forward`: the protocols on those streams. `run`: a command with no streams.
//! - `idle`: the idle timeout.

mod channel;
mod idle;
mod port_forward;
mod remote_command;
mod run;
mod upgrade;
mod websocket;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, Request, State};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Extension, Router};
use mesolet_pod::PodExt;
use mesolet_runtime::ContainerId;
use serde::Deserialize;

use self::port_forward::PortForward;
use self::remote_command::{RemoteCommand, StreamOptions};
use self::upgrade::SessionLimit;
use super::error::RequestError;
use super::lookup;
use super::state::ServerState;
use crate::{PodReport, labels};

/// How long a client may take to open the streams that belong together.
const STREAM_CREATION_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a client gets to read the last data and disconnect. Closing first could discard data that it has not read.
const LINGER: Duration = Duration::from_secs(30);

pub(super) fn routes() -> Router<Arc<ServerState>> {
    let mut router = Router::new();
    // axum needs the same name for a segment in both forms of a path. So `third` is the container, or the pod's UID if
    // the container follows as `fourth`.
    for path in ["{namespace}/{pod}/{third}", "{namespace}/{pod}/{third}/{fourth}"] {
        router = router
            .route(&format!("/exec/{path}"), get(exec).post(exec))
            .route(&format!("/attach/{path}"), get(attach).post(attach))
            .route(&format!("/run/{path}"), post(run::post));
    }
    for path in ["/portForward/{namespace}/{pod}", "/portForward/{namespace}/{pod}/{third}"] {
        router = router.route(path, get(port_forward).post(port_forward));
    }
    router.layer(Extension(SessionLimit::default()))
}

#[derive(Deserialize)]
struct PathParams {
    namespace: String,
    pod: String,
    third: Option<String>,
    fourth: Option<String>,
}

impl PathParams {
    fn find_pod(&self, state: &ServerState, uid: Option<&String>) -> Result<Arc<PodReport>, RequestError> {
        let report = lookup::pod(state, &self.namespace, &self.pod)?;
        match uid {
            Some(uid) if report.uid.as_str() != uid => {
                Err(RequestError::UidMismatch { pod: self.pod.clone(), uid: uid.clone() })
            }
            _ => Ok(report),
        }
    }

    /// The running container's ID, and whether it has a terminal.
    fn container(&self, state: &ServerState) -> Result<(ContainerId, bool), RequestError> {
        let report = self.find_pod(state, self.fourth.as_ref().and(self.third.as_ref()))?;
        let name = self.fourth.as_deref().or(self.third.as_deref()).unwrap_or_default();
        let status = lookup::container_status(&report, name)?;
        let running = status.filter(|status| status.state.as_ref().is_some_and(|state| state.running.is_some()));
        let Some((_, id)) = running.and_then(|status| status.container_id.as_ref()?.split_once("://")) else {
            return Err(RequestError::ContainerNotRunning(name.to_owned()));
        };
        let spec = report.pod.pod_spec();
        let listed = spec.containers.iter().chain(spec.init_containers.iter().flatten()).map(|it| (&it.name, it.tty));
        let mut all = listed.chain(spec.ephemeral_containers.iter().flatten().map(|it| (&it.name, it.tty)));
        Ok((ContainerId(id.to_owned()), all.any(|(other, tty)| other == name && tty == Some(true))))
    }
}

fn parameters<'a>(form: &'a str, name: &'a str) -> impl Iterator<Item = String> + 'a {
    url::form_urlencoded::parse(form.as_bytes()).filter(move |(key, _)| key == name).map(|(_, value)| value.into())
}

async fn exec(
    State(state): State<Arc<ServerState>>,
    Path(path_params): Path<PathParams>,
    request: Request,
) -> Result<Response, RequestError> {
    let query = request.uri().query().unwrap_or_default();
    let options = StreamOptions::parse(query)?;
    let command: Vec<_> = parameters(query, "command").collect();
    if command.is_empty() {
        return Err(RequestError::NoCommand);
    }
    let (container, _) = path_params.container(&state)?;
    let handler = RemoteCommand { container, command: Some(command), terminal: options.tty, options };
    upgrade::accept(state, request, handler).await
}

async fn attach(
    State(state): State<Arc<ServerState>>,
    Path(path_params): Path<PathParams>,
    request: Request,
) -> Result<Response, RequestError> {
    let options = StreamOptions::parse(request.uri().query().unwrap_or_default())?;
    let (container, terminal) = path_params.container(&state)?;
    upgrade::accept(state, request, RemoteCommand { container, command: None, terminal, options }).await
}

async fn port_forward(
    State(state): State<Arc<ServerState>>,
    Path(path_params): Path<PathParams>,
    request: Request,
) -> Result<Response, RequestError> {
    let query = request.uri().query().unwrap_or_default();
    let ports = port_forward::requested_ports(query, upgrade::is_websocket(request.headers()))?;
    let report = path_params.find_pod(&state, path_params.third.as_ref())?;
    let sandboxes = state.runtime.list(&labels::pod_selector(&state.node, &report.uid)).await?.sandboxes;
    let Some(sandbox) = sandboxes.into_iter().filter(|it| it.running).max_by_key(|it| it.created) else {
        return Err(RequestError::PodNotRunning(path_params.pod));
    };
    upgrade::accept(state, request, PortForward { sandbox: sandbox.id, pod: path_params.pod, ports }).await
}
