//! A session: a connection that is upgraded to SPDY or WebSocket, with its subprotocol and its idle timeout.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::extract::ws::WebSocket;
use axum::extract::{FromRequestParts, Request, WebSocketUpgrade};
use axum::http::header::{CONNECTION, SEC_WEBSOCKET_PROTOCOL, UPGRADE};
use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use hyper_util::rt::TokioIo;
use mesolet_daemon::duration;
use mesolet_runtime::Runtime;
use mesolet_spdy::{PROTOCOL_HEADER, Session};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::LINGER;
use crate::server::handler::{RequestError, RequestResult, ServerState};
use crate::sync::{WatchExt, lock};

/// Enforced by a semaphore in the extensions of each request.
pub(super) const MAX_SESSIONS: usize = 1000;
/// Upstream's limit. Some clients send a whole archive in one message.
const MAX_WEBSOCKET_MESSAGE: usize = 32 << 20;

pub(super) struct SessionContext {
    pub(super) runtime: Arc<dyn Runtime>,
    pub(super) protocol: &'static str,
    pub(super) idle: IdleTimer,
    stopped: CancellationToken,
    _permit: Option<OwnedSemaphorePermit>,
}

/// Serves an upgraded connection. The constants list the subprotocols that it supports.
pub(super) trait SessionHandler: Send + 'static {
    const SPDY_PROTOCOLS: &[&str];
    /// A WebSocket client that names no subprotocol is also served, with `""` as the protocol.
    const WEBSOCKET_PROTOCOLS: &[&str];

    fn serve_spdy(self, session: Session, context: &SessionContext) -> impl Future<Output = ()> + Send;
    fn serve_websocket(self, socket: WebSocket, context: &SessionContext) -> impl Future<Output = ()> + Send;
}

impl SessionContext {
    /// Runs a handler until it ends or the server stops. An idle handler ends by itself, to tell its client why. The
    /// later timeout here is for a client that has stopped reading.
    async fn run(&self, handler: impl Future<Output = ()>) {
        tokio::select! {
            () = handler => {}
            () = self.idle.expired(LINGER) => {}
            () = self.stopped.cancelled() => {}
        }
    }
}

fn tokens<'a>(headers: &'a HeaderMap, name: &str) -> Vec<&'a str> {
    let values = headers.get_all(name).iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split(',')).map(str::trim).filter(|token| !token.is_empty()).collect()
}

fn upgrades_to(headers: &HeaderMap, protocol: &str) -> bool {
    tokens(headers, UPGRADE.as_str()).iter().any(|token| token.eq_ignore_ascii_case(protocol))
}

pub(super) fn is_websocket(headers: &HeaderMap) -> bool {
    upgrades_to(headers, "websocket")
}

/// The first protocol in the header `name` that is `supported`.
fn negotiate(headers: &HeaderMap, name: &str, supported: &[&'static str]) -> RequestResult<&'static str> {
    let offered = tokens(headers, name);
    if offered.is_empty() {
        return Err(RequestError::bad_request(format!("unable to upgrade: {name} is required")));
    }
    offered.iter().find_map(|offer| supported.iter().copied().find(|protocol| protocol == offer)).ok_or_else(|| {
        let cause = format!("client supports {offered:?}, server accepts {supported:?}");
        RequestError::new(StatusCode::FORBIDDEN, format!("unable to upgrade: unable to negotiate protocol: {cause}"))
    })
}

/// Responds to the request, and serves the connection in a task that ends when the server stops, if not before.
pub(super) async fn accept<S: SessionHandler>(state: &ServerState, mut request: Request, handler: S) -> RequestResult {
    let headers = request.headers();
    let websocket = is_websocket(headers);
    let protocol = if websocket && tokens(headers, SEC_WEBSOCKET_PROTOCOL.as_str()).is_empty() {
        ""
    } else if websocket {
        negotiate(headers, SEC_WEBSOCKET_PROTOCOL.as_str(), S::WEBSOCKET_PROTOCOLS)?
    } else if upgrades_to(headers, mesolet_spdy::UPGRADE) {
        negotiate(headers, PROTOCOL_HEADER, S::SPDY_PROTOCOLS)?
    } else {
        return Err(RequestError::bad_request("unable to upgrade: ask for SPDY/3.1 or websocket, over HTTP/1.1"));
    };
    let permit = request.extensions().get::<Arc<Semaphore>>().map(|sessions| sessions.clone().try_acquire_owned());
    let full = format!("this node has {MAX_SESSIONS} streaming connections open; close some, or try again later");
    let context = SessionContext {
        runtime: state.runtime.clone(),
        protocol,
        idle: IdleTimer::new(state.settings.current().server.streaming_connection_idle_timeout),
        stopped: request.extensions().get::<CancellationToken>().cloned().unwrap_or_default(),
        _permit: permit.transpose().map_err(|_| RequestError::new(StatusCode::TOO_MANY_REQUESTS, full))?,
    };

    if websocket {
        let upgrade = WebSocketUpgrade::from_request_parts(&mut request.into_parts().0, &()).await;
        let upgrade = upgrade.map_err(|rejection| RequestError::new(rejection.status(), rejection.body_text()))?;
        let upgrade = upgrade.max_message_size(MAX_WEBSOCKET_MESSAGE).max_frame_size(MAX_WEBSOCKET_MESSAGE);
        let serve = move |socket| async move { context.run(handler.serve_websocket(socket, &context)).await };
        return Ok(upgrade.protocols([protocol]).on_upgrade(serve));
    }
    let upgraded = hyper::upgrade::on(&mut request);
    tokio::spawn(async move {
        if let Ok(connection) = upgraded.await {
            context.run(handler.serve_spdy(Session::server(TokioIo::new(connection)), &context)).await;
        }
    });
    let headers =
        [(CONNECTION.as_str(), "Upgrade"), (UPGRADE.as_str(), mesolet_spdy::UPGRADE), (PROTOCOL_HEADER, protocol)];
    Ok((StatusCode::SWITCHING_PROTOCOLS, headers).into_response())
}

/// The idle timeout of a streaming connection. Only data resets it, because kubectl pings for as long as it runs.
pub(super) struct IdleTimer {
    /// Zero disables the timeout.
    limit: Duration,
    last_reset: Mutex<Instant>,
}

impl IdleTimer {
    pub(super) fn new(limit: Duration) -> Self {
        Self { limit, last_reset: Mutex::new(Instant::now()) }
    }

    pub(super) fn reset(&self) {
        *lock(&self.last_reset) = Instant::now();
    }

    /// Completes once the limit plus `grace` has passed since the last reset.
    pub(super) async fn expired(&self, grace: Duration) {
        if self.limit.is_zero() {
            return std::future::pending().await;
        }
        loop {
            let elapsed = lock(&self.last_reset).elapsed();
            match self.limit.saturating_add(grace).saturating_sub(elapsed) {
                Duration::ZERO => return,
                remaining => tokio::time::sleep(remaining).await,
            }
        }
    }

    pub(super) fn error(&self) -> RequestError {
        let limit = duration::format(self.limit);
        RequestError::internal(format!("nothing was sent for {limit}, the node's --streaming-connection-idle-timeout"))
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{sleep, timeout};

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    #[tokio::test(start_paused = true)]
    async fn the_limit_counts_from_the_last_reset() {
        let (idle, start) = (IdleTimer::new(4 * HOUR), Instant::now());
        tokio::join!(idle.expired(Duration::ZERO), async {
            sleep(3 * HOUR).await;
            idle.reset();
        });
        assert_eq!(start.elapsed().as_secs(), 7 * 3600);
    }

    #[tokio::test(start_paused = true)]
    async fn a_limit_of_zero_never_expires() {
        assert!(timeout(1000 * HOUR, IdleTimer::new(Duration::ZERO).expired(Duration::ZERO)).await.is_err());
    }
}
