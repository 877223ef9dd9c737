//! Agrees with a client on SPDY or WebSocket, and on what is spoken inside.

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
use super::idle::Idle;
use crate::server::lookup::Failure;
use crate::server::state::ServerState;
use crate::sync::WatchExt;

const MAX_SESSIONS: usize = 1000;
/// As upstream's: some clients send a whole archive in one message.
const MAX_WEBSOCKET_MESSAGE: usize = 32 << 20;

/// A place for each connection that may be open at once.
#[derive(Clone)]
pub(super) struct Sessions(Arc<Semaphore>);

impl Default for Sessions {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(MAX_SESSIONS)))
    }
}

pub(super) struct Context {
    pub(super) runtime: Arc<dyn Runtime>,
    pub(super) protocol: &'static str,
    pub(super) idle: Idle,
    stopped: CancellationToken,
    _place: Option<OwnedSemaphorePermit>,
}

/// What is done on an upgraded connection.
pub(super) trait Service: Send + 'static {
    const SPDY: &[&str];
    /// A WebSocket client that names no protocol is served too, with the empty one.
    const WEBSOCKET: &[&str];

    fn on_spdy(self, session: Session, context: &Context) -> impl Future<Output = ()> + Send;
    fn on_websocket(self, socket: WebSocket, context: &Context) -> impl Future<Output = ()> + Send;
}

impl Context {
    /// A service ends by itself when it is idle, to tell its client why; this is for a client that does not listen.
    async fn bound(&self, service: impl Future<Output = ()>) {
        tokio::select! {
            () = service => {}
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

/// The client's first choice among those that are `known`.
fn choose(headers: &HeaderMap, name: &str, known: &[&'static str]) -> Result<&'static str, Failure> {
    let offered = tokens(headers, name);
    let common = offered.iter().find_map(|offer| known.iter().copied().find(|protocol| protocol == offer));
    common.ok_or_else(|| match offered[..] {
        [] => (StatusCode::BAD_REQUEST, format!("unable to upgrade: {name} is required")),
        _ => (
            StatusCode::FORBIDDEN,
            format!(
                "unable to upgrade: unable to negotiate protocol: client supports {offered:?}, server accepts {known:?}"
            ),
        ),
    })
}

/// Answers the request, and serves the connection in a task that ends with the server at the latest.
pub(super) async fn accept<S: Service>(
    state: Arc<ServerState>,
    mut request: Request,
    service: S,
) -> Result<Response, Failure> {
    let headers = request.headers();
    let websocket = is_websocket(headers);
    let protocol = if websocket && tokens(headers, SEC_WEBSOCKET_PROTOCOL.as_str()).is_empty() {
        ""
    } else if websocket {
        choose(headers, SEC_WEBSOCKET_PROTOCOL.as_str(), S::WEBSOCKET)?
    } else if upgrades_to(headers, mesolet_spdy::UPGRADE) {
        choose(headers, PROTOCOL_HEADER, S::SPDY)?
    } else {
        return Err((
            StatusCode::BAD_REQUEST,
            "unable to upgrade: ask for SPDY/3.1 or websocket, over HTTP/1.1".into(),
        ));
    };
    let place = request.extensions().get::<Sessions>().map(|sessions| sessions.0.clone().try_acquire_owned());
    let full = format!("this node has {MAX_SESSIONS} streaming connections open; close some, or try again later");
    let context = Context {
        runtime: state.runtime.clone(),
        protocol,
        idle: Idle::new(state.settings.current().server.streaming_connection_idle_timeout),
        stopped: request.extensions().get::<CancellationToken>().cloned().unwrap_or_default(),
        _place: place.transpose().map_err(|_| (StatusCode::TOO_MANY_REQUESTS, full))?,
    };

    if websocket {
        let upgrade = WebSocketUpgrade::from_request_parts(&mut request.into_parts().0, &()).await;
        let upgrade = upgrade.map_err(|rejection| (rejection.status(), rejection.body_text()))?;
        let upgrade = upgrade.max_message_size(MAX_WEBSOCKET_MESSAGE).max_frame_size(MAX_WEBSOCKET_MESSAGE);
        let serve = move |socket| async move { context.bound(service.on_websocket(socket, &context)).await };
        return Ok(upgrade.protocols([protocol]).on_upgrade(serve));
    }
    let upgraded = hyper::upgrade::on(&mut request);
    tokio::spawn(async move {
        if let Ok(connection) = upgraded.await {
            context.bound(service.on_spdy(Session::server(TokioIo::new(connection)), &context)).await;
        }
    });
    let headers =
        [(CONNECTION.as_str(), "Upgrade"), (UPGRADE.as_str(), mesolet_spdy::UPGRADE), (PROTOCOL_HEADER, protocol)];
    Ok((StatusCode::SWITCHING_PROTOCOLS, headers).into_response())
}
