//! Inspects a container, and reads the response.

use bollard::models::{ContainerInspectResponse, ContainerState as DockerState, ContainerStateStatusEnum as Status};
use jiff::Timestamp;

use super::client::ignore_not_found;
use super::labels::DockerLabels;
use crate::error::shim_timed_out;
use crate::{ContainerId, ContainerState, Exit, Result, oom};

pub(super) async fn container(api: &bollard::Docker, id: &str) -> Result<Option<ContainerInspectResponse>> {
    ignore_not_found(api.inspect_container(id, None).await)
}

pub(super) fn running_pid(details: &ContainerInspectResponse) -> Option<i64> {
    details.state.as_ref().filter(|state| state.running == Some(true))?.pid
}

/// Whether the container may still be started. Docker also leaves one that failed to start as "created", with the
/// error.
pub(super) fn is_unstarted(state: &DockerState) -> bool {
    state.status == Some(Status::CREATED)
        && state.error.as_ref().is_none_or(|error| error.is_empty() || shim_timed_out(error))
}

pub(super) async fn container_state(id: &ContainerId, created: Timestamp, state: DockerState) -> ContainerState {
    if is_unstarted(&state) {
        return ContainerState::Created;
    }
    let started = timestamp(&state.started_at);
    if state.running == Some(true) {
        return ContainerState::Running { started: started.unwrap_or(created) };
    }
    let message = state.error.unwrap_or_default();
    let (code, reason, started) = match state.status {
        None | Some(Status::EMPTY) => return ContainerState::Unknown,
        Some(Status::CREATED) => (128, "StartError", None),
        _ if started.is_none() => (128, "StartError", None),
        _ => {
            let code = state.exit_code.and_then(|code| code.try_into().ok()).unwrap_or(255);
            (code, oom::exit_reason(&id.0, code, state.oom_killed == Some(true)).await, started)
        }
    };
    // Docker records the start time late, so a short process can seem to end before it began.
    let finished = timestamp(&state.finished_at).unwrap_or(created).max(started.unwrap_or(created));
    ContainerState::Exited(Exit { code, reason: reason.to_owned(), message, started, finished })
}

pub(super) fn stored_labels(details: &ContainerInspectResponse) -> DockerLabels {
    details.config.as_ref().and_then(|config| config.labels.clone()).unwrap_or_default()
}

/// Docker writes "never" as the year 1.
pub(super) fn timestamp(text: &Option<String>) -> Option<Timestamp> {
    text.as_ref()?.parse().ok().filter(|time| *time > Timestamp::UNIX_EPOCH)
}
