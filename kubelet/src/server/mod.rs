//! The kubelet's HTTPS server.
//!
//! - `listen`, `tls`, `auth`: accept a connection, and authenticate and authorize each request.
//! - `handler`: what handlers read, how they find a pod, and how they fail.
//! - `introspection`: pods and configuration. `logs`: containers' logs. `node_logs`: the machine's `/var/log`.
//! - `streams`: exec, attach and port forwarding.
//! - `stats`: reads resource usage, which `summary`, `prometheus` and `cadvisor` serve.

mod auth;
pub(crate) mod cadvisor;
mod handler;
mod introspection;
mod listen;
mod logs;
mod node_logs;
mod prometheus;
mod stats;
mod streams;
mod summary;
mod tls;

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Router};
use mesolet_kubeapi::Connection;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

pub(crate) use self::handler::ServerState;
use self::handler::SharedState;
pub use self::tls::ServerTls;
use crate::sync::WatchExt;

pub(crate) async fn serve(
    state: Arc<ServerState>,
    listener: TcpListener,
    tls: watch::Receiver<ServerTls>,
    api: Option<Connection>,
) {
    let stopped = CancellationToken::new();
    let _stop = stopped.clone().drop_guard();
    let debugging = Router::new()
        .route("/containerLogs/{namespace}/{pod}/{container}", get(logs::container_log))
        .route("/logs", get(node_logs::node_log))
        .route("/logs/", get(node_logs::node_log))
        .route("/logs/{*path}", get(node_logs::node_log))
        .route("/runningpods", get(introspection::running_pods))
        .route("/runningpods/", get(introspection::running_pods))
        .route("/configz", get(introspection::configz))
        .route("/debug/pprof", get(introspection::PROFILE_INDEX))
        .route("/debug/pprof/", get(introspection::PROFILE_INDEX))
        .route("/debug/pprof/profile", get(introspection::profile))
        .merge(streams::routes());
    let auth_state = Arc::new(auth::AuthState::new(state.clone(), tls.clone(), api.as_ref()));
    let router = Router::new()
        .route("/healthz", get(prometheus::healthz))
        .route("/healthz/ping", get(prometheus::healthz))
        .route("/pods", get(introspection::pods))
        .route("/pods/", get(introspection::pods))
        .route("/spec", get(introspection::spec))
        .route("/spec/", get(introspection::spec))
        .route("/stats/summary", summary::route())
        .route("/metrics", get(prometheus::kubelet))
        .route("/metrics/cadvisor", get(prometheus::cadvisor))
        .route("/metrics/probes", get(prometheus::probes))
        .route("/metrics/resource", get(prometheus::resource))
        .route("/metrics/slis", get(prometheus::slis))
        .merge(debugging.route_layer(from_fn_with_state(state.clone(), require_debugging_handlers)))
        .route_layer(from_fn_with_state(state.clone(), prometheus::measure_request))
        .fallback((StatusCode::NOT_FOUND, "404 page not found\n"))
        .layer(from_fn_with_state(auth_state, auth::middleware))
        .layer(Extension(stopped));
    listen::accept(listener, Some(tls), router.with_state(state)).await;
}

async fn require_debugging_handlers(State(state): SharedState, request: Request, next: Next) -> Response {
    if state.settings.current().server.enable_debugging_handlers {
        return next.run(request).await;
    }
    (StatusCode::METHOD_NOT_ALLOWED, "Debug endpoints are disabled.\n").into_response()
}
