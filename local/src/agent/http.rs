//! The agent's endpoints: the executor API and the operator API.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use mesolet_proto::v1::task_status::Source;
use mesolet_proto::v1::{ExecutorId, TaskState, TaskStatus, agent, executor};

use super::core::{ExecutorKey, Phase};
use super::shell::AgentShell;
use crate::driver::Driver;
use crate::faults::{Faults, Peer};
use crate::wire::{self, Refusal, present};

const LISTS: &wire::Lists = &[
    ("get_executors", &["executors", "completed_executors"]),
    ("get_frameworks", &["frameworks", "completed_frameworks"]),
    ("get_tasks", &["pending_tasks", "queued_tasks", "launched_tasks", "terminated_tasks", "completed_tasks"]),
];

#[derive(Clone)]
struct Api {
    driver: Arc<Driver<AgentShell>>,
    faults: Faults,
}

pub(super) fn routes(driver: Arc<Driver<AgentShell>>, faults: Faults) -> Router {
    let api = Router::new().route("/api/v1/executor", post(executor_call)).route("/api/v1", post(operator_call));
    let api = api.route("/api/v1/{*rest}", post(operator_call));
    api.clone().nest("/slave(1)", api).with_state(Api { driver, faults })
}

async fn executor_call(State(api): State<Api>, headers: HeaderMap, body: Bytes) -> Result<Response, Refusal> {
    use executor::call::Type;
    let call: executor::Call = wire::decode(&headers, &body)?;
    present(call.r#type, "type")?;
    let kind = call.r#type();
    if let Some(response) = wire::intercept(&api.faults, Peer::Executor, kind.as_str_name()).await {
        return Ok(response);
    }
    let key = (call.framework_id, call.executor_id);
    match kind {
        Type::Subscribe => return subscribe(api, key, present(call.subscribe, "subscribe")?, &headers),
        Type::Update => {
            let status = present(call.update, "update")?.status;
            validate(&status, &key.1)?;
            api.driver.with(|shell| shell.core.update(&key, status))?;
        }
        Type::Message => {
            let message = present(call.message, "message")?;
            api.driver.with(|shell| shell.core.message(&key, message))?;
        }
        Type::Heartbeat => {}
        Type::Unknown => return Err(Refusal::not_implemented("UNKNOWN")),
    }
    Ok(StatusCode::ACCEPTED.into_response())
}

fn subscribe(
    api: Api,
    key: ExecutorKey,
    subscribe: executor::call::Subscribe,
    headers: &HeaderMap,
) -> Result<Response, Refusal> {
    let encoding = wire::accepted(headers)?;
    let (connection, frames) = api.driver.with(|shell| {
        let (connection, frames) = shell.outlets.open(encoding);
        shell.core.subscribe(&key, connection, subscribe).inspect_err(|_| shell.outlets.close(connection))?;
        Ok((connection, frames))
    })?;
    Ok(wire::subscription(encoding, frames, &api.faults, Peer::Executor, move || {
        api.driver.with(|shell| {
            shell.outlets.close(connection);
            shell.core.stream_closed(&key, connection);
        });
    }))
}

fn validate(status: &TaskStatus, caller: &ExecutorId) -> Result<(), Refusal> {
    wire::status_uuid(present(status.uuid.as_ref(), "uuid")?)?;
    let fault = if status.executor_id.as_ref().is_some_and(|named| named != caller) {
        "ExecutorID in Call does not match ExecutorID in TaskStatus"
    } else if status.source() != Source::Executor {
        "Received Call with invalid source, expecting 'SOURCE_EXECUTOR'"
    } else if status.state() == TaskState::TaskStaging {
        "Received TASK_STAGING from an executor, which is not allowed"
    } else {
        return Ok(());
    };
    Err(Refusal::bad_request(format!("Failed to validate Call: {fault}")))
}

async fn operator_call(State(api): State<Api>, headers: HeaderMap, body: Bytes) -> Result<Response, Refusal> {
    use agent::call::Type;
    let (phase, id, layout) = api.driver.with(|shell| (shell.core.phase, shell.core.id(), shell.layout.clone()));
    if matches!(phase, Phase::Recovering(_)) {
        return Err(Refusal::unavailable("Agent has not finished recovery"));
    }
    let call: agent::Call = wire::decode(&headers, &body)?;
    present(call.r#type, "type")?;
    let (kind, encoding) = (call.r#type(), wire::accepted(&headers)?);
    if let Some(response) = wire::intercept(&api.faults, Peer::Operator, kind.as_str_name()).await {
        return Ok(response);
    }
    let mut response = agent::Response::default();
    match kind {
        Type::ReadFile => {
            response.set_type(agent::response::Type::ReadFile);
            response.read_file = Some(layout.read_file(&id, &present(call.read_file, "read_file")?)?);
        }
        Type::ListFiles => {
            response.set_type(agent::response::Type::ListFiles);
            response.list_files = Some(layout.list_files(&id, &present(call.list_files, "list_files")?.path)?);
        }
        _ => response = api.driver.with(|shell| shell.core.view(kind))?,
    }
    Ok(wire::answer(encoding, &response, LISTS))
}
