//! `/run`: a command's output as the answer to a plain request.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, RawQuery, State};
use axum::http::StatusCode;
use bytes::Bytes;
use mesolet_runtime::Streams;
use tokio::sync::mpsc;

use super::idle::Idle;
use super::{Target, parameters};
use crate::server::lookup::Failure;
use crate::server::state::ServerState;
use crate::sync::WatchExt;

const MAX_OUTPUT: usize = 16 << 20;

pub(super) async fn post(
    State(state): State<Arc<ServerState>>,
    Path(target): Path<Target>,
    RawQuery(query): RawQuery,
    form: String,
) -> Result<Vec<u8>, Failure> {
    let query = query.unwrap_or_default();
    let Some(line) = parameters(&form, "cmd").chain(parameters(&query, "cmd")).find(|line| !line.is_empty()) else {
        return Err((StatusCode::BAD_REQUEST, "you must specify a command, in the parameter \"cmd\"".into()));
    };
    let (container, _) = target.container(&state)?;
    let command: Vec<_> = line.split(' ').map(str::to_owned).collect();
    let idle = Idle::new(state.settings.current().server.streaming_connection_idle_timeout);

    let (sender, mut pieces) = mpsc::channel::<Bytes>(1);
    let streams = Streams { stdout: Some(sender.clone()), stderr: Some(sender), ..Default::default() };
    let call = async { state.runtime.exec_streaming(&container, &command, streams).await.map_err(|it| it.to_string()) };
    let collect = async {
        let mut output = Vec::new();
        while let Some(piece) = pieces.recv().await {
            idle.touch();
            output.extend_from_slice(&piece);
            if output.len() > MAX_OUTPUT {
                return Err(format!("the command printed more than {} MiB; use /exec", MAX_OUTPUT >> 20));
            }
        }
        Ok(output)
    };
    let outcome = tokio::select! {
        outcome = futures::future::try_join(call, collect) => outcome,
        () = idle.expired(Duration::ZERO) => Err(idle.message()),
    };
    match outcome {
        Ok((0, output)) => Ok(output),
        Ok((code, output)) => Err(format!("command '{line}' exited with {code}: {}", String::from_utf8_lossy(&output))),
        Err(cause) => Err(cause),
    }
    .map_err(|message| (StatusCode::INTERNAL_SERVER_ERROR, message))
}
