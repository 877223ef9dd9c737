//! The master's I/O: its endpoints feed the state machine, whose actions go to the registry and then to the streams.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Extension, Request, State};
use axum::response::{IntoResponse, Response, Result};
use axum::routing::{get, post};
use bytes::Bytes;
use http::header::{CONNECTION, UPGRADE};
use http::{HeaderMap, StatusCode};
use hyper_util::rt::TokioIo;
use mesolet_proto::Encoding;
use mesolet_proto::v1::{master, scheduler};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::core::{Action, MasterCore, OperatorResponse};
use super::settings::Realms;
use super::validate::check_principal;
use crate::Error;
use crate::auth::Principal;
use crate::driver::{ConnectionId, Driver, OpenStreams, Shell, Time};
use crate::faults::Peer;
use crate::link::{self, LinkMessage};
use crate::store::{Durability, RecordStore};
use crate::tasks::framework_id_of;
use crate::wire::{self, AlwaysPresentLists, encode_state, require, required};

const STREAM_ID: &str = "mesos-stream-id";
pub(super) const REGISTRY: &str = "registry";
const ALWAYS_PRESENT: &AlwaysPresentLists = &[
    ("get_agents", &["agents", "recovered_agents"]),
    ("get_executors", &["executors"]),
    ("get_frameworks", &["frameworks", "completed_frameworks"]),
    ("get_tasks", &["tasks", "unreachable_tasks", "completed_tasks"]),
];

pub(super) struct MasterShell {
    pub core: MasterCore,
    /// `None` when embedded.
    pub store: Option<RecordStore>,
    pub failure: Option<Error>,
    /// Cancelled when the master has failed or is stopping. From then on it sends nothing.
    pub stopped: CancellationToken,
}

impl Shell for MasterShell {
    fn handle_timeout(&mut self, now: Time) {
        self.core.handle_timeout(now);
    }

    fn handle_closed(&mut self, connection: ConnectionId) {
        self.core.handle_closed(connection);
    }

    fn perform_actions(&mut self, streams: &mut OpenStreams) {
        if let Some(registry) = self.core.poll_registry()
            && let Some(store) = &self.store
            && let Err(error) = store.save(REGISTRY, registry, Durability::Synced)
        {
            self.failure = Some(error);
            self.stopped.cancel();
        }
        // No message may reveal a change that is not on disk, so if the write fails, the master stops, as Mesos does.
        for action in self.core.poll_actions().into_iter().filter(|_| !self.stopped.is_cancelled()) {
            match action {
                Action::ToScheduler(to, event) => {
                    streams.send(to, event.r#type().as_str_name(), |it| it.encode(&*event))
                }
                Action::ToOperator(to, event) => {
                    streams.send(to, event.r#type().as_str_name(), |it| encode_state(it, &*event, ALWAYS_PRESENT));
                }
                Action::ToAgent(link, message) => streams.send_frame(link, message.frame()),
                Action::Close(connection) => streams.close(connection),
            }
        }
    }

    fn poll_timeout(&self) -> Option<Time> {
        Some(self.core.poll_timeout())
    }
}

pub(super) type MasterDriver = Arc<Driver<MasterShell>>;

/// `links` tracks the agents' connections, which outlive the requests that open them.
pub(super) fn routes(driver: MasterDriver, links: TaskTracker, realms: Realms) -> Router {
    // Mesos gives a path that it does not know to the handler of its longest known prefix.
    let operator = Router::new().route("/api/v1", post(operator_call)).route("/api/v1/{*rest}", post(operator_call));
    let scheduler = Router::new().route("/api/v1/scheduler", post(scheduler_call));
    let api = realms.operator.guard(operator).merge(realms.scheduler.guard(scheduler));
    let link = get(accept_link).with_state((driver.clone(), links));
    api.clone().nest("/master", api).route(link::PATH, link).with_state(driver)
}

async fn scheduler_call(
    State(driver): State<MasterDriver>,
    Extension(Principal(principal)): Extension<Principal>,
    headers: HeaderMap,
    body: Bytes,
) -> Result<Response> {
    let call: scheduler::Call = wire::decode(&headers, &body)?;
    required(call.r#type, "type")?;
    driver.faults.intercept(Peer::Scheduler, call.r#type().as_str_name()).await?;
    let stream_id = headers.get(STREAM_ID).map(|value| value.to_str().unwrap_or_default());
    if call.r#type() != scheduler::call::Type::Subscribe {
        return Ok(driver.with(|shell| shell.core.handle_call(call, stream_id, principal.as_deref()))?.into_response());
    }
    let mut subscribe = required(call.subscribe, "subscribe")?;
    let is_same_id = call.framework_id.unwrap_or_default() == framework_id_of(&subscribe.framework_info);
    require(is_same_id, "'framework_id' differs from 'subscribe.framework_info.id'")?;
    if let Some(principal) = &principal {
        subscribe.framework_info.principal.get_or_insert_with(|| principal.clone());
        check_principal(&subscribe.framework_info, principal)?;
    }
    let encoding = wire::response_encoding(&headers)?;
    require(stream_id.is_none(), "Subscribe calls should not include the 'Mesos-Stream-Id' header")?;
    let (connection, events) = driver.subscribe(Peer::Scheduler, encoding);
    let id = driver.with(|shell| shell.core.handle_subscribe(connection, subscribe));
    Ok(([(STREAM_ID, id)], events).into_response())
}

async fn operator_call(
    State(driver): State<MasterDriver>,
    Extension(Principal(principal)): Extension<Principal>,
    headers: HeaderMap,
    body: Bytes,
) -> Result<Response> {
    let call: master::Call = wire::decode(&headers, &body)?;
    required(call.r#type, "type")?;
    let encoding = wire::response_encoding(&headers)?;
    driver.faults.intercept(Peer::Operator, call.r#type().as_str_name()).await?;
    if call.r#type() == master::call::Type::Subscribe {
        let (connection, events) = driver.subscribe(Peer::Operator, encoding);
        driver.with(|shell| shell.core.handle_operator_subscribe(connection, principal));
        return Ok(events);
    }
    Ok(match driver.with(|shell| shell.core.handle_operator_call(call, principal))? {
        OperatorResponse::Status(status) => status.into_response(),
        OperatorResponse::Body(response) => wire::respond(encoding, &*response, ALWAYS_PRESENT),
    })
}

async fn accept_link(State((driver, links)): State<(MasterDriver, TaskTracker)>, request: Request) -> Result<Response> {
    let is_link = request.headers().get(UPGRADE).is_some_and(|protocol| protocol == link::PROTOCOL);
    require(is_link, format!("Expecting an upgrade to {}", link::PROTOCOL))?;
    links.spawn(async move {
        let Ok(upgraded) = hyper::upgrade::on(request).await else { return };
        let (connection, outbox) = driver.open(Encoding::Json);
        let deliver = |message| driver.with(|shell| shell.core.handle_agent_message(connection, message));
        link::exchange_messages(TokioIo::new(upgraded), outbox, &driver.faults, Peer::Agent, deliver).await;
        driver.close(connection);
    });
    Ok((StatusCode::SWITCHING_PROTOCOLS, [(CONNECTION, "upgrade"), (UPGRADE, link::PROTOCOL)]).into_response())
}
