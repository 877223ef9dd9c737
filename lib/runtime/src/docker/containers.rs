//! The life of one of a pod's containers on Docker.

use std::path::Path;
use std::time::Duration;

use bollard::models::{ContainerInspectResponse, ContainerStateStatusEnum as Status};
use bollard::query_parameters::{CreateContainerOptions, RemoveContainerOptions};
use jiff::Timestamp;

use super::client::{self, CONFLICT, convert, found};
use super::labels::{self, Stored};
use super::{Docker, create};
use crate::interface::{DEADLINE, within};
use crate::status::shim_timed_out;
use crate::{
    ContainerId, ContainerSpec, ContainerState, ContainerStatus, Error, Exit, Result, SandboxId, SandboxSpec, oom,
};

const REMOVAL_POLL: Duration = Duration::from_millis(20);

impl Docker {
    pub(super) async fn make_container(
        &self,
        sandbox_id: &SandboxId,
        sandbox: &SandboxSpec,
        spec: &ContainerSpec,
    ) -> Result<ContainerId> {
        self.refuse_if_oversized(&spec.image_id)?;
        let user = match (&spec.security.user, spec.security.group) {
            (None, Some(_)) => self.inspect_image(&spec.image_id).await?.and_then(|image| image.user),
            (user, _) => user.clone(),
        };
        let body = self.container_body(sandbox_id, sandbox, spec, user.as_ref())?;
        let name = create::name(sandbox, &spec.name, spec.attempt);
        let options = CreateContainerOptions { name: Some(name), ..Default::default() };
        let id = ContainerId(self.api.create_container(Some(options), body).await.map_err(convert)?.id);
        self.relays.register(&id, &sandbox.log_dir.join(&spec.log_path), spec.tty);
        Ok(id)
    }

    pub(super) async fn launch(&self, id: &ContainerId) -> Result<()> {
        if !self.relays.knows(id) && !within(DEADLINE, "inspect a container", self.register(id, None)).await? {
            return Err(Error::Failed(format!("the container {id} no longer exists")));
        }
        // Also if this call gets no answer or is dropped, since the container may start all the same.
        let _relay = self.relays.start_on_drop(id);
        let outcome = match self.relays.create_file(id) {
            Ok(()) => self.starter.start(id).await,
            failure => failure,
        };
        if let Err(Error::Failed(refusal)) = &outcome {
            self.refusals.lock().insert(id.clone(), refusal.clone());
            // An earlier call may have started it, and then it has a log.
            let found = within(DEADLINE, "inspect a container", client::inspect(&self.api, &id.0)).await?;
            if found.and_then(|details| details.state).is_none_or(|state| state.status == Some(Status::CREATED)) {
                self.relays.forget(id);
            }
        }
        outcome
    }

    pub(super) async fn adopt(&self, id: &ContainerId, log: &Path) -> Result<()> {
        if self.relays.knows(id) || self.register(id, Some(log)).await? {
            self.relays.start(id);
        }
        Ok(())
    }

    /// Returns whether the container exists.
    async fn register(&self, id: &ContainerId, log: Option<&Path>) -> Result<bool> {
        let Some(details) = client::inspect(&self.api, &id.0).await? else { return Ok(false) };
        let stored = stored_labels(&details);
        let tty = details.config.is_some_and(|config| config.tty == Some(true));
        self.relays.register(id, log.unwrap_or(Path::new(labels::get(&stored, labels::LOG))), tty);
        Ok(true)
    }

    pub(super) async fn inspect_container(&self, id: &ContainerId) -> Result<Option<ContainerStatus>> {
        let Some(details) = client::inspect(&self.api, &id.0).await? else {
            self.forget(id);
            return Ok(None);
        };
        let created = timestamp(&details.created).unwrap_or_default();
        let mut raw = details.state.clone().unwrap_or_default();
        if is_unstarted(&raw) {
            raw.error = self.refusals.lock().get(id).cloned();
        }
        let state = state(id, created, raw).await;
        if matches!(state, ContainerState::Exited(_)) {
            self.relays.finish(id).await;
        }
        let stored = stored_labels(&details);
        Ok(Some(ContainerStatus {
            id: id.clone(),
            labels: labels::callers(&stored),
            created,
            state,
            image: labels::get(&stored, labels::IMAGE).to_owned(),
            image_id: details.image.unwrap_or_default(),
        }))
    }

    pub(super) async fn delete_container(&self, id: &ContainerId) -> Result<()> {
        if self.relays.is_copying(id) {
            let state = self.halt(&id.0, 0).await?.and_then(|details| details.state);
            if state.is_some_and(|state| !is_unstarted(&state)) {
                self.relays.finish(id).await;
            }
        }
        self.delete(&id.0).await?;
        self.forget(id);
        Ok(())
    }

    fn forget(&self, id: &ContainerId) {
        self.relays.forget(id);
        self.refusals.lock().remove(id);
    }

    pub(super) async fn delete(&self, id: &str) -> Result<()> {
        let options = RemoveContainerOptions { v: true, force: true, link: false };
        loop {
            match self.api.remove_container(id, Some(options.clone())).await {
                Err(error) if client::status(&error) == Some(CONFLICT) && error.to_string().contains("in progress") => {
                    tokio::time::sleep(REMOVAL_POLL).await;
                }
                answer => return found(answer).map(drop),
            }
        }
    }
}

/// Docker would run a container again that has exited. Inspecting one waits for a start that is under way.
pub(crate) async fn start_once(api: &bollard::Docker, id: &str) -> Result<()> {
    match client::inspect(api, id).await?.and_then(|details| details.state) {
        Some(state) if !is_unstarted(&state) => Err(Error::Failed(format!("the container {id} was started before"))),
        _ => api.start_container(id, None).await.map_err(|error| match convert(error) {
            // Docker passes containerd's refusal on with no code of its own.
            Error::Failed(cause) if cause.contains(&format!("task {id}: already exists")) => {
                Error::StartInterrupted(cause)
            }
            error => error,
        }),
    }
}

/// Docker leaves a container that failed to start as "created", with the error.
pub(super) fn is_unstarted(state: &bollard::models::ContainerState) -> bool {
    state.status == Some(Status::CREATED)
        && state.error.as_ref().is_none_or(|error| error.is_empty() || shim_timed_out(error))
}

async fn state(id: &ContainerId, created: Timestamp, state: bollard::models::ContainerState) -> ContainerState {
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
    // Docker notes the start only after the fact, so a short process can seem to end before it began.
    let finished = timestamp(&state.finished_at).unwrap_or(created).max(started.unwrap_or(created));
    ContainerState::Exited(Exit { code, reason: reason.to_owned(), message, started, finished })
}

pub(super) fn stored_labels(details: &ContainerInspectResponse) -> Stored {
    details.config.as_ref().and_then(|config| config.labels.clone()).unwrap_or_default()
}

/// Docker writes "never" as the year 1.
pub(super) fn timestamp(text: &Option<String>) -> Option<Timestamp> {
    text.as_ref()?.parse().ok().filter(|time| *time > Timestamp::UNIX_EPOCH)
}
