//! `/run`: runs a command, and returns its output as the body of a plain response.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, RawQuery, State};
use bytes::Bytes;
use mesolet_runtime::Streams;
use tokio::sync::mpsc;

use super::idle::IdleTimer;
use super::{PathParams, parameters};
use crate::server::error::RequestError;
use crate::server::state::ServerState;
use crate::sync::WatchExt;

const MAX_OUTPUT: usize = 16 << 20;

pub(super) async fn post(
    State(state): State<Arc<ServerState>>,
    Path(path_params): Path<PathParams>,
    RawQuery(query): RawQuery,
    form: String,
) -> Result<Vec<u8>, RequestError> {
    let query = query.unwrap_or_default();
    let Some(line) = parameters(&form, "cmd").chain(parameters(&query, "cmd")).find(|line| !line.is_empty()) else {
        return Err(RequestError::NoCmdParameter);
    };
    let (container, _) = path_params.container(&state)?;
    let command: Vec<_> = line.split(' ').map(str::to_owned).collect();
    let idle = IdleTimer::new(state.settings.current().server.streaming_connection_idle_timeout);

    let (sender, mut chunks) = mpsc::channel::<Bytes>(1);
    let streams = Streams { stdout: Some(sender.clone()), stderr: Some(sender), ..Default::default() };
    let call = async { Ok(state.runtime.exec_streaming(&container, &command, streams).await?) };
    let collect = async {
        let mut output = Vec::new();
        while let Some(chunk) = chunks.recv().await {
            idle.reset();
            output.extend_from_slice(&chunk);
            if output.len() > MAX_OUTPUT {
                return Err(RequestError::OutputTooLarge { mebibytes: MAX_OUTPUT >> 20 });
            }
        }
        Ok(output)
    };
    let result = tokio::select! {
        result = futures::future::try_join(call, collect) => result,
        () = idle.expired(Duration::ZERO) => Err(idle.error()),
    };
    match result? {
        (0, output) => Ok(output),
        (code, output) => Err(RequestError::CommandFailed { command: line, code, output }),
    }
}
