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

use super::state::ServerState;
use super::stats::StatsProvider;
use super::{introspection, listen, prometheus, summary};

const BIND_RETRY_INTERVAL: Duration = Duration::from_secs(30);

/// Serves until it is dropped, and moves to a new port when the setting changes.
pub(crate) async fn serve(state: Arc<ServerState>) {
    let (mut settings, provider) = (state.settings.clone(), Arc::new(StatsProvider::new(state.clone())));
    loop {
        let port = settings.borrow_and_update().server.cadvisor_port;
        let changed = async {
            if settings.wait_for(|settings| settings.server.cadvisor_port != port).await.is_err() {
                std::future::pending::<()>().await;
            }
        };
        tokio::select! {
            () = changed => {}
            () = serve_at(port, &provider), if port != 0 => {}
        }
    }
}

async fn serve_at(port: u16, provider: &Arc<StatsProvider>) {
    match TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await {
        Ok(listener) => {
            let machine = get(introspection::spec).with_state(provider.state.clone());
            let router = Router::new()
                .route("/healthz", get("ok"))
                .route("/metrics", get(prometheus::cadvisor))
                .route("/stats/summary", get(summary::get))
                .route("/api/v1.3/machine", machine.clone())
                .route("/api/v2.0/machine", machine);
            listen::accept(listener, None, router.layer(from_fn(require_local_host)).with_state(provider.clone()))
                .await;
        }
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
