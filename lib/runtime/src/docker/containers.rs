//! Creates, starts, inspects, stops and removes a container on Docker.

use std::path::Path;
use std::time::Duration;

use async_trait::async_trait;
use bollard::models::{ContainerInspectResponse, ContainerStateStatusEnum as Status};
use bollard::query_parameters::{CreateContainerOptions, RemoveContainerOptions, StopContainerOptions};

use super::errors::{self, from_api, ignore_not_found};
use super::inspect::{self, container_state, is_unstarted, stored_labels, timestamp};
use super::{Docker, create, labels};
use crate::deadline::{DEADLINE, with_deadline};
use crate::starter::StartContainer;
use crate::traits::resolve_user;
use crate::{ContainerId, ContainerSpec, ContainerState, ContainerStatus, Error, Result, SandboxId, SandboxSpec};

const REMOVAL_POLL: Duration = Duration::from_millis(20);

impl Docker {
    pub(super) async fn create(
        &self,
        sandbox_id: &SandboxId,
        sandbox: &SandboxSpec,
        spec: &ContainerSpec,
    ) -> Result<ContainerId> {
        self.refuse_if_oversized(&spec.image_id)?;
        let user = resolve_user(self, spec).await?;
        let body = self.container_body(sandbox_id, sandbox, spec, user.as_ref())?;
        let name = create::name(sandbox, &spec.name, spec.attempt);
        let options = CreateContainerOptions { name: Some(name), ..Default::default() };
        let id = ContainerId(self.api.create_container(Some(options), body).await.map_err(from_api)?.id);
        self.relays.register(&id, &sandbox.log_dir.join(&spec.log_path), spec.tty);
        Ok(id)
    }

    pub(super) async fn start(&self, id: &ContainerId) -> Result<()> {
        if !self.relays.is_registered(id)
            && !with_deadline(DEADLINE, "inspect a container", self.register_relay(id, None)).await?
        {
            return Err(Error::Failed(format!("the container {id} no longer exists")));
        }
        // Copy the log even if this call gets no response or is dropped, since the container may start anyway.
        let _relay = self.relays.start_on_drop(id);
        let outcome = match self.relays.create_file(id) {
            Ok(()) => self.starter.start(id).await,
            failure => failure,
        };
        if let Err(Error::Failed(message)) = &outcome {
            self.start_errors.lock().insert(id.clone(), message.clone());
            // An earlier call may have started it, and then it has a log.
            let found = with_deadline(DEADLINE, "inspect a container", inspect::container(&self.api, &id.0)).await?;
            if found.and_then(|details| details.state).is_none_or(|state| state.status == Some(Status::CREATED)) {
                self.relays.forget(id);
            }
        }
        outcome
    }

    pub(super) async fn adopt(&self, id: &ContainerId, log: &Path) -> Result<()> {
        if self.relays.is_registered(id) || self.register_relay(id, Some(log)).await? {
            self.relays.start(id);
        }
        Ok(())
    }

    /// Returns whether the container exists.
    async fn register_relay(&self, id: &ContainerId, log: Option<&Path>) -> Result<bool> {
        let Some(details) = inspect::container(&self.api, &id.0).await? else { return Ok(false) };
        let stored = stored_labels(&details);
        let tty = details.config.is_some_and(|config| config.tty == Some(true));
        self.relays.register(id, log.unwrap_or(Path::new(labels::get(&stored, labels::LOG))), tty);
        Ok(true)
    }

    pub(super) async fn inspect_container(&self, id: &ContainerId) -> Result<Option<ContainerStatus>> {
        let Some(details) = inspect::container(&self.api, &id.0).await? else {
            self.forget(id);
            return Ok(None);
        };
        let created = timestamp(&details.created).unwrap_or_default();
        let mut raw = details.state.clone().unwrap_or_default();
        if is_unstarted(&raw) {
            raw.error = self.start_errors.lock().get(id).cloned();
        }
        let state = container_state(id, created, raw).await;
        if matches!(state, ContainerState::Exited(_)) {
            self.relays.finish(id).await;
        }
        let stored = stored_labels(&details);
        Ok(Some(ContainerStatus {
            id: id.clone(),
            labels: labels::of_caller(&stored),
            created,
            state,
            image: labels::get(&stored, labels::IMAGE).to_owned(),
            image_id: details.image.unwrap_or_default(),
        }))
    }

    /// Removes a container once its log is complete.
    pub(super) async fn remove_with_relay(&self, id: &ContainerId) -> Result<()> {
        if self.relays.is_copying(id) {
            let state = self.stop(&id.0, 0).await?.and_then(|details| details.state);
            if state.is_some_and(|state| !is_unstarted(&state)) {
                self.relays.finish(id).await;
            }
        }
        self.remove(&id.0).await?;
        self.forget(id);
        Ok(())
    }

    fn forget(&self, id: &ContainerId) {
        self.relays.forget(id);
        self.start_errors.lock().remove(id);
    }

    /// Stops a container or sandbox, and returns once Docker has released its resources.
    pub(super) async fn stop(&self, id: &str, grace_seconds: i32) -> Result<Option<ContainerInspectResponse>> {
        let options = StopContainerOptions { t: Some(grace_seconds), signal: None };
        ignore_not_found(self.api.stop_container(id, Some(options)).await)?;
        // Docker responds before it frees ports and updates its listing, but holds the container's lock until then.
        inspect::container(&self.api, id).await
    }

    pub(super) async fn remove(&self, id: &str) -> Result<()> {
        let options = RemoveContainerOptions { v: true, force: true, link: false };
        loop {
            match self.api.remove_container(id, Some(options.clone())).await {
                Err(error) if errors::is_removal_in_progress(&error) => {
                    tokio::time::sleep(REMOVAL_POLL).await;
                }
                response => return ignore_not_found(response).map(drop),
            }
        }
    }
}

#[async_trait]
impl StartContainer for bollard::Docker {
    /// Docker would restart a container that has exited, so check first. The inspection waits for a start in progress.
    async fn start(&self, id: &str) -> Result<()> {
        match inspect::container(self, id).await?.and_then(|details| details.state) {
            Some(state) if !is_unstarted(&state) => {
                Err(Error::Failed(format!("the container {id} was started before")))
            }
            _ => self.start_container(id, None).await.map_err(|error| errors::from_start(id, error)),
        }
    }
}
