//! The kubelet's HTTPS server.
//!
//! - `listen`, `tls`, `auth`: what every request passes; `lookup`: the pod that it names.
//! - `views`, `container_logs`, `node_logs`: what the node holds.
//! - `streams`: exec, attach and port forwarding.
//! - `stats`: what it uses, which `summary`, `scrapes` and `cadvisor` serve.

mod auth;
pub(crate) mod cadvisor;
mod container_logs;
mod listen;
mod lookup;
mod node_logs;
mod scrapes;
mod state;
mod stats;
mod streams;
mod summary;
mod tls;
mod views;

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

pub(crate) use self::state::ServerState;
use self::stats::Meter;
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
        .route("/containerLogs/{namespace}/{pod}/{container}", get(container_logs::get))
        .route("/logs", get(node_logs::get))
        .route("/logs/", get(node_logs::get))
        .route("/logs/{*path}", get(node_logs::get))
        .route("/runningpods", get(views::running_pods))
        .route("/runningpods/", get(views::running_pods))
        .route("/configz", get(views::configz))
        .route("/debug/pprof", get(views::profiles))
        .route("/debug/pprof/", get(views::profiles))
        .route("/debug/pprof/profile", get(views::profile))
        .merge(streams::routes());
    let stats = Router::new()
        .route("/stats/summary", get(summary::get))
        .route("/metrics", get(scrapes::kubelet))
        .route("/metrics/cadvisor", get(scrapes::cadvisor))
        .route("/metrics/probes", get(scrapes::probes))
        .route("/metrics/resource", get(scrapes::resource));
    let gate = Arc::new(auth::Gate::new(state.clone(), tls.clone(), api.as_ref()));
    let router = Router::new()
        .route("/healthz", get("ok"))
        .route("/healthz/ping", get("ok"))
        .route("/pods", get(views::pods))
        .route("/pods/", get(views::pods))
        .route("/spec", get(views::spec))
        .route("/spec/", get(views::spec))
        .merge(stats.with_state(Arc::new(Meter::new(state.clone()))))
        .merge(debugging.route_layer(from_fn_with_state(state.clone(), if_debugging)))
        .route_layer(from_fn_with_state(state.clone(), count))
        .fallback((StatusCode::NOT_FOUND, "404 page not found\n"))
        .layer(from_fn_with_state(gate, auth::guard))
        .layer(Extension(stopped));
    listen::accept(listener, Some(tls), router.with_state(state)).await;
}

async fn if_debugging(State(state): State<Arc<ServerState>>, request: Request, next: Next) -> Response {
    if state.settings.current().server.enable_debugging_handlers {
        return next.run(request).await;
    }
    (StatusCode::METHOD_NOT_ALLOWED, "Debug endpoints are disabled.\n").into_response()
}

async fn count(State(state): State<Arc<ServerState>>, request: Request, next: Next) -> Response {
    let method = ["GET", "POST"].into_iter().find(|method| request.method() == *method).unwrap_or("other");
    // Only a request that matched a route comes here, so these are few.
    let path = request.uri().path().split('/').nth(1).unwrap_or_default();
    state.metrics.count("kubelet_http_requests_total", &[("method", method), ("path", path)]);
    next.run(request).await
}
