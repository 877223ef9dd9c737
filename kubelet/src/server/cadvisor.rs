//! `--cadvisor-port`: serves the statistics of the machine and its containers on loopback, with no authentication.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::http::uri::Authority;
use axum::http::{StatusCode, header};
use axum::middleware::{Next, from_fn};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use tokio::net::TcpListener;

use super::handler::ServerState;
use super::{introspection, listen, prometheus, summary};

const BIND_RETRY_INTERVAL: Duration = Duration::from_secs(30);

/// Serves until it is dropped, and moves to a new port when the setting changes.
pub(crate) async fn serve(state: Arc<ServerState>) {
    let mut settings = state.settings.clone();
    let router = Router::new()
        .route("/healthz", get("ok"))
        .route("/metrics", get(prometheus::cadvisor))
        .route("/stats/summary", summary::route())
        .route("/api/v1.3/machine", get(introspection::spec))
        .route("/api/v2.0/machine", get(introspection::spec))
        .layer(from_fn(require_local_host))
        .with_state(state);
    loop {
        let port = settings.borrow_and_update().server.cadvisor_port;
        let changed = async { settings.wait_for(|settings| settings.server.cadvisor_port != port).await.is_ok() };
        tokio::select! {
            true = changed => {}
            () = serve_at(port, router.clone()), if port != 0 => {}
            else => return,
        }
    }
}

async fn serve_at(port: u16, router: Router) {
    match TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await {
        Ok(listener) => listen::accept(listener, None, router).await,
        Err(error) => {
            tracing::warn!("cannot listen on 127.0.0.1:{port}: {error}; choose another --cadvisor-port");
            tokio::time::sleep(BIND_RETRY_INTERVAL).await;
        }
    }
}

/// Blocks DNS rebinding: a web page can reach a loopback port by pointing its own domain at it.
async fn require_local_host(request: Request, next: Next) -> Response {
    let host = request.headers().get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    if host.is_some_and(|host| host.host() == "localhost" || host.host().parse::<IpAddr>().is_ok()) {
        return next.run(request).await;
    }
    (StatusCode::FORBIDDEN, "address this port as 127.0.0.1\n").into_response()
}
