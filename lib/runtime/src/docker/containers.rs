//! `ContainerService` on Docker.

use std::path::Path;
use std::time::Duration;

use async_trait::async_trait;
use bollard::models::ContainerSummaryStateEnum as State;
use bollard::models::{ContainerInspectResponse, ContainerStateStatusEnum as Status, ContainerSummary};
use bollard::query_parameters::{
    CreateContainerOptions, InspectContainerOptions, ListContainersOptions, RemoveContainerOptions,
    StopContainerOptions,
};
use jiff::Timestamp;
use mesolet_pod::Bytes;

use super::client::{self, from_api, ignore_not_found};
use super::inspect::{self, container_state, is_unstarted, stored_labels, timestamp};
use super::logs::StartOnDrop;
use super::{Docker, create, events, images, labels, sandboxes, system};
use crate::deadline::{DEADLINE, whole_seconds, with_deadline};
use crate::starter::StartContainer;
use crate::subscription::{Events, reconnecting};
use crate::{
    AppliedSecurity, ContainerId, ContainerService, ContainerSpec, ContainerState, ContainerStatus, Error, ExecOutput,
    Labels, Listed, Listing, Resources, Result, SandboxId, SandboxSpec, SandboxStatus,
};

const REMOVAL_POLL: Duration = Duration::from_millis(20);

#[async_trait]
impl ContainerService for Docker {
    async fn run_sandbox(&self, spec: &SandboxSpec) -> Result<SandboxStatus> {
        with_deadline(2 * DEADLINE, "run a sandbox", self.create_and_start_sandbox(spec)).await
    }

    async fn stop_sandbox(&self, id: &SandboxId) -> Result<()> {
        with_deadline(DEADLINE, "stop a sandbox", self.stop_sandbox_and_containers(id)).await
    }

    async fn remove_sandbox(&self, id: &SandboxId) -> Result<()> {
        with_deadline(DEADLINE, "remove a sandbox", self.remove_sandbox_and_containers(id)).await
    }

    async fn sandbox(&self, id: &SandboxId) -> Result<Option<SandboxStatus>> {
        with_deadline(DEADLINE, "inspect a sandbox", self.inspect_sandbox(id)).await
    }

    async fn create_container(&self, id: &SandboxId, pod: &SandboxSpec, spec: &ContainerSpec) -> Result<ContainerId> {
        self.starter.prepare().await;
        self.refuse_if_oversized(&spec.image_id)?;
        let create = async {
            let mut body = self.container_body(id, pod, spec).await?;
            // Docker takes this for no command, and would run the arguments.
            if spec.command == [""] {
                body = create::unstartable(body, r#"exec: "": executable file not found in $PATH"#);
            }
            let name = Some(create::name(pod, &spec.name, spec.attempt));
            let options = CreateContainerOptions { name, ..Default::default() };
            match self.api.create_container(Some(options.clone()), body.clone()).await {
                Err(error) if client::is_start_error(&error) => {
                    let body = create::unstartable(body, &from_api(error).to_string());
                    self.api.create_container(Some(options), body).await.map_err(from_api)
                }
                response => response.map_err(from_api),
            }
        };
        let id = ContainerId(with_deadline(DEADLINE, "create a container", create).await?.id);
        self.relays.register(&self.api, &id, &pod.log_dir.join(&spec.log_path), spec.tty);
        Ok(id)
    }

    async fn start_container(&self, id: &ContainerId) -> Result<()> {
        if !self.ensure_relay(id, None).await? {
            return Err(Error::Failed(format!("the container {id} no longer exists")));
        }
        // Copy the log even if this call gets no response or is dropped, since the container may start anyway.
        let _relay = StartOnDrop(&self.relays, id);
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

    async fn update_container(&self, id: &ContainerId, resources: &Resources) -> Result<()> {
        client::call("resize a container", self.api.update_container(&id.0, create::update_body(resources))).await
    }

    async fn stop_container(&self, id: &ContainerId, grace: Duration) -> Result<()> {
        let stop = self.stop(&id.0, whole_seconds(grace));
        with_deadline(DEADLINE.saturating_add(grace), "stop a container", stop).await.map(drop)
    }

    async fn remove_container(&self, id: &ContainerId) -> Result<()> {
        with_deadline(DEADLINE, "remove a container", self.remove_with_relay(id)).await
    }

    async fn container(&self, id: &ContainerId) -> Result<Option<ContainerStatus>> {
        with_deadline(DEADLINE, "inspect a container", self.inspect_container(id)).await
    }

    async fn adopt_container(&self, id: &ContainerId, log: &Path) -> Result<()> {
        if self.ensure_relay(id, Some(log)).await? {
            self.relays.start(id);
        }
        Ok(())
    }

    async fn reopen_log(&self, id: &ContainerId) -> Result<()> {
        self.relays.reopen(id).await
    }

    async fn writable_layer(&self, id: &ContainerId) -> Result<Bytes> {
        let options = Some(InspectContainerOptions { size: true });
        let inspect = async { ignore_not_found(self.api.inspect_container(&id.0, options).await) };
        let details = with_deadline(DEADLINE, "measure a container", inspect).await?;
        Ok(images::bytes(details.and_then(|details| details.size_rw)))
    }

    async fn exec(&self, id: &ContainerId, command: &[String], timeout: Duration) -> Result<ExecOutput> {
        self.exec_sync(id, command, timeout).await
    }

    async fn list(&self, selector: &Labels) -> Result<Listing> {
        let mut listing = Listing::default();
        for summary in with_deadline(DEADLINE, "list containers", self.summaries(selector, true)).await? {
            let (id, stored) = (summary.id.unwrap_or_default(), summary.labels.unwrap_or_default());
            let labels = labels::of_caller(&stored);
            let created = Timestamp::from_second(summary.created.unwrap_or(0)).unwrap_or_default();
            let running = matches!(summary.state, Some(State::RUNNING | State::PAUSED | State::STOPPING));
            if labels::get(&stored, labels::KIND) == labels::SANDBOX {
                let running = running && sandboxes::is_connected(&id, &stored);
                listing.sandboxes.push(Listed { id: SandboxId(id), labels, created, running });
            } else {
                listing.containers.push(Listed { id: ContainerId(id), labels, created, running });
            }
        }
        Ok(listing)
    }

    fn events(&self, selector: &Labels) -> Events {
        let (api, selector) = (self.api.clone(), selector.clone());
        let events = reconnecting(move || events::subscribe(api.clone(), &selector));
        let api = self.api.clone();
        self.features.refresh_on_connect(events, move || {
            let api = api.clone();
            async move { Ok(system::features(&client::call("describe itself", api.info()).await?)) }
        })
    }
}

impl Docker {
    pub(super) async fn summaries(&self, selector: &Labels, include_stopped: bool) -> Result<Vec<ContainerSummary>> {
        let filters = Some(labels::filter(selector));
        let options = ListContainersOptions { all: include_stopped, filters, ..Default::default() };
        self.api.list_containers(Some(options)).await.map_err(from_api)
    }

    /// Returns whether the container exists.
    async fn ensure_relay(&self, id: &ContainerId, log: Option<&Path>) -> Result<bool> {
        if self.relays.is_registered(id) {
            return Ok(true);
        }
        let found = with_deadline(DEADLINE, "inspect a container", inspect::container(&self.api, &id.0)).await?;
        let Some(details) = found else { return Ok(false) };
        let stored = stored_labels(&details);
        let tty = details.config.is_some_and(|config| config.tty == Some(true));
        self.relays.register(&self.api, id, log.unwrap_or(Path::new(labels::get(&stored, labels::LOG))), tty);
        Ok(true)
    }

    async fn inspect_container(&self, id: &ContainerId) -> Result<Option<ContainerStatus>> {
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
        let (labels, image) = (labels::of_caller(&stored), labels::get(&stored, labels::IMAGE).to_owned());
        let image_id = details.image.unwrap_or_default();
        let recursive_read_only = !labels::get(&stored, labels::RECURSIVE_READ_ONLY).is_empty();
        let security = AppliedSecurity { user: None, recursive_read_only };
        Ok(Some(ContainerStatus { id: id.clone(), labels, created, state, image, image_id, security }))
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
                Err(error) if client::is_removal_in_progress(&error) => tokio::time::sleep(REMOVAL_POLL).await,
                response => return ignore_not_found(response).map(drop),
            }
        }
    }
}

#[async_trait]
impl StartContainer for bollard::Docker {
    /// Docker would restart a container that has exited, so check first. The inspection waits for a start in progress.
    async fn start(&self, id: &str) -> Result<()> {
        let details = inspect::container(self, id).await?.unwrap_or_default();
        if details.state.as_ref().is_some_and(|state| !is_unstarted(state)) {
            return Err(Error::Failed(format!("the container {id} was started before")));
        }
        if let Some(error) = stored_labels(&details).remove(labels::START_ERROR).filter(|error| !error.is_empty()) {
            return Err(Error::Failed(error));
        }
        self.start_container(id, None).await.map_err(|error| client::from_start(id, error))
    }
}
