//! Exec, attach and port forwarding, and `/run`.
//!
//! - `session`: negotiates SPDY or WebSocket. `channel`: one interface to the streams of both.
//! - `remote_command`, `port_forward`: the protocols on those streams.

mod channel;
mod port_forward;
mod remote_command;
mod session;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, Request, State};
use axum::http::Uri;
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Extension, Router};
use bytes::Bytes;
use futures::TryFutureExt;
use mesolet_pod::PodExt;
use mesolet_runtime::{ContainerId, Streams};
use serde::Deserialize;
use tokio::sync::{Semaphore, mpsc};

use self::port_forward::{PortForward, requested_ports};
use self::remote_command::{RESIZE, RemoteCommand, requested_channels};
use self::session::{IdleTimer, MAX_SESSIONS};
use super::handler::{RequestError, RequestResult, ServerState, SharedState, container_status, find_pod};
use crate::labels::ContainerLabels;
use crate::sync::WatchExt;
use crate::{PodReport, labels};

/// How long a client may take to open the streams that belong together.
const STREAM_CREATION_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a client gets to read the last data and disconnect. Closing first could discard data that it has not read.
const LINGER: Duration = Duration::from_secs(30);
const MAX_RUN_OUTPUT: usize = 16 << 20;

pub(super) fn routes() -> Router<Arc<ServerState>> {
    let mut router = Router::new();
    // axum needs the same name for a segment in both forms of a path. So `third` is the container, or the pod's UID if
    // the container follows as `fourth`.
    for path in ["{namespace}/{pod}/{third}", "{namespace}/{pod}/{third}/{fourth}"] {
        router = router
            .route(&format!("/exec/{path}"), get(exec).post(exec))
            .route(&format!("/attach/{path}"), get(attach).post(attach))
            .route(&format!("/run/{path}"), post(run));
    }
    for path in ["/portForward/{namespace}/{pod}", "/portForward/{namespace}/{pod}/{third}"] {
        router = router.route(path, get(port_forward).post(port_forward));
    }
    router.layer(Extension(Arc::new(Semaphore::new(MAX_SESSIONS))))
}

#[derive(Deserialize)]
struct PathParams {
    namespace: String,
    pod: String,
    third: Option<String>,
    fourth: Option<String>,
}

impl PathParams {
    fn find_pod(&self, state: &ServerState, uid: Option<&String>) -> RequestResult<Arc<PodReport>> {
        let report = find_pod(state, &self.namespace, &self.pod)?;
        match uid.filter(|uid| report.uid.as_str() != *uid) {
            Some(uid) => Err(RequestError::not_found(format!("pod {:?} does not exist with UID {uid:?}", self.pod))),
            None => Ok(report),
        }
    }

    /// The running container's ID, and whether it has a terminal.
    async fn container(&self, state: &ServerState) -> RequestResult<(ContainerId, bool)> {
        let report = self.find_pod(state, self.fourth.as_ref().and(self.third.as_ref()))?;
        let name = self.fourth.as_deref().or(self.third.as_deref()).unwrap_or_default();
        let status = container_status(&report, name)?;
        let running = status.filter(|status| status.state.as_ref().is_some_and(|state| state.running.is_some()));
        let id = match running.and_then(|status| status.container_id.as_ref()?.split_once("://")) {
            Some((_, id)) => ContainerId(id.to_owned()),
            None => running_in_runtime(state, &report, name).await?,
        };
        let spec = report.pod.pod_spec();
        let listed = spec.containers.iter().chain(spec.init_containers.iter().flatten()).map(|it| (&it.name, it.tty));
        let mut all = listed.chain(spec.ephemeral_containers.iter().flatten().map(|it| (&it.name, it.tty)));
        Ok((id, all.any(|(other, tty)| other == name && tty == Some(true))))
    }
}

/// The status shows a container as waiting until its `postStart` hook returns, though it runs and can be entered.
async fn running_in_runtime(state: &ServerState, report: &PodReport, name: &str) -> RequestResult<ContainerId> {
    let listing = state.runtime.list(&labels::pod_selector(&state.node, &report.uid)).await;
    let has_name =
        |labels| ContainerLabels::parse(labels).and_then(|it| it.run).is_some_and(|run| run.container == name);
    let containers = listing.map_err(RequestError::internal)?.containers;
    let found = containers.iter().find(|it| it.running && has_name(&it.labels));
    found.map(|it| it.id.clone()).ok_or_else(|| RequestError::internal(format!("container not found ({name:?})")))
}

fn parameters<'a>(form: &'a str, name: &'a str) -> impl Iterator<Item = String> + 'a {
    url::form_urlencoded::parse(form.as_bytes()).filter(move |(key, _)| key == name).map(|(_, value)| value.into())
}

async fn exec(State(state): SharedState, Path(path): Path<PathParams>, request: Request) -> RequestResult {
    let query = request.uri().query().unwrap_or_default();
    let channels = requested_channels(query)?;
    let command: Vec<_> = parameters(query, "command").collect();
    if command.is_empty() {
        return Err(RequestError::bad_request("you must specify a command"));
    }
    let (container, _) = path.container(&state).await?;
    let handler = RemoteCommand { container, command: Some(command), terminal: channels[RESIZE], channels };
    session::accept(&state, request, handler).await
}

async fn attach(State(state): SharedState, Path(path): Path<PathParams>, request: Request) -> RequestResult {
    let channels = requested_channels(request.uri().query().unwrap_or_default())?;
    let (container, terminal) = path.container(&state).await?;
    session::accept(&state, request, RemoteCommand { container, command: None, terminal, channels }).await
}

async fn port_forward(State(state): SharedState, Path(path): Path<PathParams>, request: Request) -> RequestResult {
    let query = request.uri().query().unwrap_or_default();
    let ports = if session::is_websocket(request.headers()) { requested_ports(query)? } else { Vec::new() };
    let report = path.find_pod(&state, path.third.as_ref())?;
    let listing = state.runtime.list(&labels::pod_selector(&state.node, &report.uid)).await;
    let sandboxes = listing.map_err(RequestError::internal)?.sandboxes;
    let Some(sandbox) = sandboxes.into_iter().filter(|it| it.running).max_by_key(|it| it.created) else {
        return Err(RequestError::internal(format!("pod {:?} is not running", path.pod)));
    };
    session::accept(&state, request, PortForward { sandbox: sandbox.id, pod: path.pod, ports }).await
}

/// Runs a command, and returns its output as the body of a plain response.
async fn run(State(state): SharedState, Path(path): Path<PathParams>, uri: Uri, form: String) -> RequestResult {
    let query = uri.query().unwrap_or_default();
    let Some(line) = parameters(&form, "cmd").chain(parameters(query, "cmd")).find(|line| !line.is_empty()) else {
        return Err(RequestError::bad_request("you must specify a command, in the parameter \"cmd\""));
    };
    let (container, _) = path.container(&state).await?;
    let command: Vec<_> = line.split(' ').map(str::to_owned).collect();
    let idle = IdleTimer::new(state.settings.current().server.streaming_connection_idle_timeout);

    let (sender, mut chunks) = mpsc::channel::<Bytes>(1);
    let streams = Streams { stdout: Some(sender.clone()), stderr: Some(sender), ..Default::default() };
    let call = state.runtime.exec_streaming(&container, &command, streams).map_err(RequestError::internal);
    let collect = async {
        let mut output = Vec::new();
        while let Some(chunk) = chunks.recv().await {
            idle.reset();
            output.extend_from_slice(&chunk);
            if output.len() > MAX_RUN_OUTPUT {
                let message = format!("the command printed more than {} MiB; use /exec", MAX_RUN_OUTPUT >> 20);
                return Err(RequestError::internal(message));
            }
        }
        Ok(output)
    };
    let (code, output) = tokio::select! {
        result = futures::future::try_join(call, collect) => result?,
        () = idle.expired(Duration::ZERO) => return Err(idle.error()),
    };
    let failure = || format!("command '{line}' exited with {code}: {}", String::from_utf8_lossy(&output));
    if code == 0 { Ok(output.into_response()) } else { Err(RequestError::internal(failure())) }
}
