//! Upgrades a connection to SPDY or WebSocket, and negotiates the subprotocol.

use std::sync::Arc;

use axum::extract::ws::WebSocket;
use axum::extract::{FromRequestParts, Request, WebSocketUpgrade};
use axum::http::header::{CONNECTION, SEC_WEBSOCKET_PROTOCOL, UPGRADE};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use hyper_util::rt::TokioIo;
use mesolet_runtime::Runtime;
use mesolet_spdy::{PROTOCOL_HEADER, Session};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

use super::LINGER;
use super::idle::IdleTimer;
use crate::server::error::RequestError;
use crate::server::state::ServerState;
use crate::sync::WatchExt;

const MAX_SESSIONS: usize = 1000;
/// Upstream's limit. Some clients send a whole archive in one message.
const MAX_WEBSOCKET_MESSAGE: usize = 32 << 20;

/// Limits the number of upgraded connections.
#[derive(Clone)]
pub(super) struct SessionLimit(Arc<Semaphore>);

impl Default for SessionLimit {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(MAX_SESSIONS)))
    }
}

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
fn negotiate(
    headers: &HeaderMap,
    name: &str,
    supported: &'static [&'static str],
) -> Result<&'static str, RequestError> {
    let offered = tokens(headers, name);
    let common = offered.iter().find_map(|offer| supported.iter().copied().find(|protocol| protocol == offer));
    common.ok_or_else(|| match offered[..] {
        [] => RequestError::NoProtocol { header: name.to_owned() },
        _ => RequestError::NoCommonProtocol {
            client: offered.iter().map(ToString::to_string).collect(),
            server: supported,
        },
    })
}

/// Responds to the request, and serves the connection in a task that ends when the server stops, if not before.
pub(super) async fn accept<S: SessionHandler>(
    state: Arc<ServerState>,
    mut request: Request,
    handler: S,
) -> Result<Response, RequestError> {
    let headers = request.headers();
    let websocket = is_websocket(headers);
    let protocol = if websocket && tokens(headers, SEC_WEBSOCKET_PROTOCOL.as_str()).is_empty() {
        ""
    } else if websocket {
        negotiate(headers, SEC_WEBSOCKET_PROTOCOL.as_str(), S::WEBSOCKET_PROTOCOLS)?
    } else if upgrades_to(headers, mesolet_spdy::UPGRADE) {
        negotiate(headers, PROTOCOL_HEADER, S::SPDY_PROTOCOLS)?
    } else {
        return Err(RequestError::NoUpgrade);
    };
    let permit = request.extensions().get::<SessionLimit>().map(|sessions| sessions.0.clone().try_acquire_owned());
    let context = SessionContext {
        runtime: state.runtime.clone(),
        protocol,
        idle: IdleTimer::new(state.settings.current().server.streaming_connection_idle_timeout),
        stopped: request.extensions().get::<CancellationToken>().cloned().unwrap_or_default(),
        _permit: permit.transpose().map_err(|_| RequestError::TooManySessions(MAX_SESSIONS))?,
    };

    if websocket {
        let upgrade = WebSocketUpgrade::from_request_parts(&mut request.into_parts().0, &()).await?;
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
