//! The master's endpoints: the scheduler API, the operator API, and the agents' link.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use bytes::Bytes;
use http::header::{CONNECTION, UPGRADE};
use http::{HeaderMap, StatusCode};
use hyper_util::rt::TokioIo;
use mesolet_proto::Encoding;
use mesolet_proto::v1::{master, scheduler};
use tokio_util::task::TaskTracker;

use super::core::{self, OperatorResponse};
use super::shell::{ALWAYS_PRESENT, MasterShell};
use crate::driver::{ConnectionId, Driver};
use crate::faults::{Faults, Peer};
use crate::tasks::framework_id_of;
use crate::wire::{self, HttpError, required};
use crate::{link, streams};

const STREAM_ID: &str = "mesos-stream-id";

#[derive(Clone)]
pub(super) struct MasterApi {
    pub driver: Arc<Driver<MasterShell>>,
    pub faults: Faults,
    pub links: TaskTracker,
}

impl MasterApi {
    pub(super) fn routes(self) -> Router {
        let api = Router::new().route("/api/v1/scheduler", post(scheduler_call)).route("/api/v1", post(operator_call));
        // Mesos gives a path that it does not know to the handler of its longest known prefix.
        let api = api.route("/api/v1/{*rest}", post(operator_call));
        api.clone().nest("/master", api).route(link::PATH, get(accept_link)).with_state(self)
    }

    fn subscribe<T>(
        self,
        peer: Peer,
        encoding: Encoding,
        begin: impl FnOnce(&mut core::MasterCore, ConnectionId) -> T,
    ) -> (T, Response) {
        let (connection, frames, begun) = self.driver.with(|shell| {
            let (connection, frames) = shell.streams.open(encoding);
            (connection, frames, begin(&mut shell.core, connection))
        });
        let closed = move || self.driver.with(|shell| shell.handle_closed(connection));
        (begun, streams::subscription(encoding, frames, &self.faults, peer, closed))
    }
}

async fn scheduler_call(State(api): State<MasterApi>, headers: HeaderMap, body: Bytes) -> Result<Response, HttpError> {
    let call: scheduler::Call = wire::decode(&headers, &body)?;
    required(call.r#type, "type")?;
    if let Some(response) = wire::intercept(&api.faults, Peer::Scheduler, call.r#type().as_str_name()).await {
        return Ok(response);
    }
    let stream_id = headers.get(STREAM_ID).map(|value| value.to_str().unwrap_or_default());
    if call.r#type() != scheduler::call::Type::Subscribe {
        return Ok(api.driver.with(|shell| shell.core.handle_scheduler_call(call, stream_id))?.into_response());
    }
    let subscribe = required(call.subscribe, "subscribe")?;
    if call.framework_id.unwrap_or_default() != framework_id_of(&subscribe.framework_info) {
        return Err(HttpError::bad_request("'framework_id' differs from 'subscribe.framework_info.id'"));
    }
    let encoding = wire::response_encoding(&headers)?;
    if stream_id.is_some() {
        return Err(HttpError::bad_request("Subscribe calls should not include the 'Mesos-Stream-Id' header"));
    }
    let (id, events) = api.subscribe(Peer::Scheduler, encoding, |core, connection| {
        core.handle_scheduler_subscribe(connection, subscribe)
    });
    Ok(([(STREAM_ID, id)], events).into_response())
}

async fn operator_call(State(api): State<MasterApi>, headers: HeaderMap, body: Bytes) -> Result<Response, HttpError> {
    let call: master::Call = wire::decode(&headers, &body)?;
    required(call.r#type, "type")?;
    let encoding = wire::response_encoding(&headers)?;
    if let Some(response) = wire::intercept(&api.faults, Peer::Operator, call.r#type().as_str_name()).await {
        return Ok(response);
    }
    if call.r#type() == master::call::Type::Subscribe {
        return Ok(api.subscribe(Peer::Operator, encoding, core::MasterCore::handle_operator_subscribe).1);
    }
    Ok(match api.driver.with(|shell| shell.core.handle_operator_call(call))? {
        OperatorResponse::Status(status) => status.into_response(),
        OperatorResponse::Body(response) => wire::respond(encoding, &*response, ALWAYS_PRESENT),
    })
}

async fn accept_link(State(api): State<MasterApi>, request: Request) -> Result<Response, HttpError> {
    if request.headers().get(UPGRADE).is_none_or(|protocol| protocol != link::PROTOCOL) {
        return Err(HttpError::bad_request(format!("Expecting an upgrade to {}", link::PROTOCOL)));
    }
    let MasterApi { driver, faults, links } = api;
    links.spawn(async move {
        let Ok(upgraded) = hyper::upgrade::on(request).await else { return };
        let (connection, outbox) = driver.with(|shell| shell.streams.open(Encoding::Json));
        let deliver = |message| driver.with(|shell| shell.core.handle_agent_message(connection, message));
        link::exchange_messages(TokioIo::new(upgraded), outbox, &faults, Peer::Agent, deliver).await;
        driver.with(|shell| shell.handle_closed(connection));
    });
    Ok((StatusCode::SWITCHING_PROTOCOLS, [(CONNECTION, "upgrade"), (UPGRADE, link::PROTOCOL)]).into_response())
}
