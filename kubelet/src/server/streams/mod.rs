//! Exec, attach and port forwarding, and `/run`.
//!
//! - `upgrade`: agrees on SPDY or WebSocket; `channel`, `websocket`: one shape for the streams of both.
//! - `process`, `ports`: what is said on those streams.
//! - `idle`: when a connection has been silent for too long.

mod channel;
mod idle;
mod ports;
mod process;
mod run;
mod upgrade;
mod websocket;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Extension, Router};
use mesolet_runtime::ContainerId;
use serde::Deserialize;

use self::upgrade::Sessions;
use super::lookup::{self, Failure};
use crate::server::state::ServerState;
use crate::{Report, labels};

/// How long a client may take to open the streams that belong together.
const OPENING: Duration = Duration::from_secs(30);
/// How long a client is given to read the end and hang up. Closing first could destroy what it has not yet read.
const LINGER: Duration = Duration::from_secs(30);

pub(super) fn routes() -> Router<Arc<ServerState>> {
    let mut router = Router::new();
    // A segment's name must be the same in both forms of a path, so `third` is the UID if `fourth` follows.
    for path in ["{namespace}/{pod}/{third}", "{namespace}/{pod}/{third}/{fourth}"] {
        router = router
            .route(&format!("/exec/{path}"), get(exec).post(exec))
            .route(&format!("/attach/{path}"), get(attach).post(attach))
            .route(&format!("/run/{path}"), post(run::post));
    }
    for path in ["/portForward/{namespace}/{pod}", "/portForward/{namespace}/{pod}/{third}"] {
        router = router.route(path, get(port_forward).post(port_forward));
    }
    router.layer(Extension(Sessions::default()))
}

#[derive(Deserialize)]
struct Target {
    namespace: String,
    pod: String,
    third: Option<String>,
    fourth: Option<String>,
}

impl Target {
    fn find(&self, state: &ServerState, uid: Option<&String>) -> Result<Arc<Report>, Failure> {
        let report = lookup::pod(state, &self.namespace, &self.pod)?;
        match uid {
            Some(uid) if report.uid.as_str() != uid => {
                Err((StatusCode::NOT_FOUND, format!("pod {:?} does not exist with UID {uid:?}", self.pod)))
            }
            _ => Ok(report),
        }
    }

    /// The running container's ID, and whether it has a terminal.
    fn container(&self, state: &ServerState) -> Result<(ContainerId, bool), Failure> {
        let report = self.find(state, self.fourth.as_ref().and(self.third.as_ref()))?;
        let name = self.fourth.as_deref().or(self.third.as_deref()).unwrap_or_default();
        let status = lookup::container_status(&report, name)?;
        let running = status.filter(|status| status.state.as_ref().is_some_and(|state| state.running.is_some()));
        let Some((_, id)) = running.and_then(|status| status.container_id.as_ref()?.split_once("://")) else {
            return Err((StatusCode::INTERNAL_SERVER_ERROR, format!("container not found ({name:?})")));
        };
        let spec = mesolet_pod::PodExt::pod_spec(&*report.pod);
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
    Path(target): Path<Target>,
    request: Request,
) -> Result<Response, Failure> {
    let query = request.uri().query().unwrap_or_default();
    let wanted = process::Wanted::parse(query)?;
    let command: Vec<_> = parameters(query, "command").collect();
    if command.is_empty() {
        return Err((StatusCode::BAD_REQUEST, "you must specify a command".into()));
    }
    let (container, _) = target.container(&state)?;
    let process = process::Process { container, command: Some(command), terminal: wanted.tty, wanted };
    upgrade::accept(state, request, process).await
}

async fn attach(
    State(state): State<Arc<ServerState>>,
    Path(target): Path<Target>,
    request: Request,
) -> Result<Response, Failure> {
    let wanted = process::Wanted::parse(request.uri().query().unwrap_or_default())?;
    let (container, terminal) = target.container(&state)?;
    upgrade::accept(state, request, process::Process { container, command: None, terminal, wanted }).await
}

async fn port_forward(
    State(state): State<Arc<ServerState>>,
    Path(target): Path<Target>,
    request: Request,
) -> Result<Response, Failure> {
    let ports = ports::requested(request.uri().query().unwrap_or_default(), upgrade::is_websocket(request.headers()))?;
    let report = target.find(&state, target.third.as_ref())?;
    let listing = state.runtime.list(&labels::pod_selector(&state.node, &report.uid)).await;
    let sandboxes = listing.map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))?.sandboxes;
    let Some(sandbox) = sandboxes.into_iter().filter(|it| it.running).max_by_key(|it| it.created) else {
        return Err((StatusCode::INTERNAL_SERVER_ERROR, format!("pod {:?} is not running", target.pod)));
    };
    upgrade::accept(state, request, ports::Forwarding { sandbox: sandbox.id, pod: target.pod, ports }).await
}
