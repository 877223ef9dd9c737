//! `--cadvisor-port`: the figures of the machine and its containers, on loopback, with no credentials.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::http::uri::Authority;
use axum::http::{StatusCode, header};
use axum::middleware::map_request;
use axum::routing::get;
use tokio::net::TcpListener;

use super::state::ServerState;
use super::stats::Meter;
use super::{listen, scrapes, summary, views};

const BIND_AGAIN: Duration = Duration::from_secs(30);

/// Follows the setting until it is dropped.
pub(crate) async fn serve(state: Arc<ServerState>) {
    let (mut settings, meter) = (state.settings.clone(), Arc::new(Meter::new(state.clone())));
    loop {
        let port = settings.borrow_and_update().server.cadvisor_port;
        let changed = async {
            if settings.wait_for(|settings| settings.server.cadvisor_port != port).await.is_err() {
                std::future::pending::<()>().await;
            }
        };
        tokio::select! {
            () = changed => {}
            () = serve_at(port, &meter), if port != 0 => {}
        }
    }
}

async fn serve_at(port: u16, meter: &Arc<Meter>) {
    match TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await {
        Ok(listener) => {
            let machine = get(views::spec).with_state(meter.state.clone());
            let router = Router::new()
                .route("/healthz", get("ok"))
                .route("/metrics", get(scrapes::cadvisor))
                .route("/stats/summary", get(summary::get))
                .route("/api/v1.3/machine", machine.clone())
                .route("/api/v2.0/machine", machine);
            listen::accept(listener, None, router.layer(map_request(local_only)).with_state(meter.clone())).await;
        }
        Err(error) => {
            tracing::warn!("cannot listen on 127.0.0.1:{port}: {error}; choose another --cadvisor-port");
            tokio::time::sleep(BIND_AGAIN).await;
        }
    }
}

/// A web page can reach a loopback port by pointing a name of its own at it.
async fn local_only(request: Request) -> Result<Request, (StatusCode, &'static str)> {
    let host = request.headers().get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    let is_local = |host: Authority| host.host() == "localhost" || host.host().parse::<IpAddr>().is_ok();
    if host.is_some_and(is_local) {
        Ok(request)
    } else {
        Err((StatusCode::FORBIDDEN, "address this port as 127.0.0.1\n"))
    }
}
