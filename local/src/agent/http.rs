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

use super::core::{AgentState, ExecutorKey};
use super::shell::AgentShell;
use crate::driver::Driver;
use crate::faults::{Faults, Peer};
use crate::streams;
use crate::wire::{self, HttpError, required};

const ALWAYS_PRESENT: &wire::AlwaysPresentLists = &[
    ("get_executors", &["executors", "completed_executors"]),
    ("get_frameworks", &["frameworks", "completed_frameworks"]),
    ("get_tasks", &["pending_tasks", "queued_tasks", "launched_tasks", "terminated_tasks", "completed_tasks"]),
];

#[derive(Clone)]
struct AgentApi {
    driver: Arc<Driver<AgentShell>>,
    faults: Faults,
}

pub(super) fn routes(driver: Arc<Driver<AgentShell>>, faults: Faults) -> Router {
    let api = Router::new().route("/api/v1/executor", post(executor_call)).route("/api/v1", post(operator_call));
    let api = api.route("/api/v1/{*rest}", post(operator_call));
    api.clone().nest("/slave(1)", api).with_state(AgentApi { driver, faults })
}

async fn executor_call(State(api): State<AgentApi>, headers: HeaderMap, body: Bytes) -> Result<Response, HttpError> {
    use executor::call::Type;
    let call: executor::Call = wire::decode(&headers, &body)?;
    required(call.r#type, "type")?;
    let kind = call.r#type();
    if let Some(response) = wire::intercept(&api.faults, Peer::Executor, kind.as_str_name()).await {
        return Ok(response);
    }
    let key = (call.framework_id, call.executor_id);
    match kind {
        Type::Subscribe => return subscribe(api, key, required(call.subscribe, "subscribe")?, &headers),
        Type::Update => {
            let status = required(call.update, "update")?.status;
            validate(&status, &key.1)?;
            api.driver.with(|shell| shell.core.handle_update(&key, status))?;
        }
        Type::Message => {
            let message = required(call.message, "message")?;
            api.driver.with(|shell| shell.core.handle_message(&key, message))?;
        }
        Type::Heartbeat => {}
        Type::Unknown => return Err(HttpError::not_implemented("UNKNOWN")),
    }
    Ok(StatusCode::ACCEPTED.into_response())
}

fn subscribe(
    api: AgentApi,
    key: ExecutorKey,
    subscribe: executor::call::Subscribe,
    headers: &HeaderMap,
) -> Result<Response, HttpError> {
    let encoding = wire::response_encoding(headers)?;
    let (connection, frames) = api.driver.with(|shell| {
        let (connection, frames) = shell.streams.open(encoding);
        shell.core.handle_subscribe(&key, connection, subscribe).inspect_err(|_| shell.streams.close(connection))?;
        Ok((connection, frames))
    })?;
    Ok(streams::subscription(encoding, frames, &api.faults, Peer::Executor, move || {
        api.driver.with(|shell| {
            shell.streams.close(connection);
            shell.core.handle_stream_closed(&key, connection);
        });
    }))
}

fn validate(status: &TaskStatus, caller: &ExecutorId) -> Result<(), HttpError> {
    wire::status_uuid(required(status.uuid.as_ref(), "uuid")?)?;
    let problem = if status.executor_id.as_ref().is_some_and(|named| named != caller) {
        "ExecutorID in Call does not match ExecutorID in TaskStatus"
    } else if status.source() != Source::Executor {
        "Received Call with invalid source, expecting 'SOURCE_EXECUTOR'"
    } else if status.state() == TaskState::TaskStaging {
        "Received TASK_STAGING from an executor, which is not allowed"
    } else {
        return Ok(());
    };
    Err(HttpError::bad_request(format!("Failed to validate Call: {problem}")))
}

async fn operator_call(State(api): State<AgentApi>, headers: HeaderMap, body: Bytes) -> Result<Response, HttpError> {
    use agent::call::Type;
    let (state, id, work_dir) = api.driver.with(|shell| (shell.core.state, shell.core.id(), shell.work_dir.clone()));
    if matches!(state, AgentState::Recovering(_)) {
        return Err(HttpError::unavailable("Agent has not finished recovery"));
    }
    let call: agent::Call = wire::decode(&headers, &body)?;
    required(call.r#type, "type")?;
    let (kind, encoding) = (call.r#type(), wire::response_encoding(&headers)?);
    if let Some(response) = wire::intercept(&api.faults, Peer::Operator, kind.as_str_name()).await {
        return Ok(response);
    }
    let mut response = agent::Response::default();
    match kind {
        Type::ReadFile => {
            response.set_type(agent::response::Type::ReadFile);
            response.read_file = Some(work_dir.read_file(&id, &required(call.read_file, "read_file")?)?);
        }
        Type::ListFiles => {
            response.set_type(agent::response::Type::ListFiles);
            response.list_files = Some(work_dir.list_files(&id, &required(call.list_files, "list_files")?.path)?);
        }
        _ => response = api.driver.with(|shell| shell.core.view(kind))?,
    }
    Ok(wire::respond(encoding, &response, ALWAYS_PRESENT))
}
