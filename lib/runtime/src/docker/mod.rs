//! The back end for Docker's API.
//!
//! - `client`: the connection; `errors`: what its errors mean; `large_responses`: responses of unbounded size.
//! - `create`, `security`: specs as create requests; `labels`: data that Docker has no field for; `inspect`: statuses.
//! - `sandboxes`, `containers`, `exec`, `events`: the calls of `ContainerService`. This file sets their deadlines.
//! - `images`, `streams`: the other two services.
//! - `logs`: copies output into files in the CRI log format.

mod client;
mod containers;
mod create;
mod errors;
mod events;
mod exec;
mod images;
mod inspect;
mod labels;
mod large_responses;
mod logs;
mod sandboxes;
mod security;
mod streams;

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use async_trait::async_trait;
use bollard::models::{ContainerSummary, ContainerSummaryStateEnum as State, SystemInfoCgroupDriverEnum};
use bollard::query_parameters::{InspectContainerOptions, ListContainersOptions};
use futures::stream::BoxStream;
use ipnet::IpNet;
use jiff::Timestamp;
use mesolet_config::{RuntimeKind, RuntimeOptions};
use mesolet_network::cni::PodNetwork;
use mesolet_network::cni::attachment::Cni;
use mesolet_pod::Bytes;

pub(crate) use self::client::connect;
use self::logs::Relays;
pub use self::sandboxes::release_network;
use crate::deadline::{DEADLINE, whole_seconds, with_deadline};
use crate::pause::PauseImage;
use crate::starter::Starter;
use crate::{
    CgroupDriver, ContainerId, ContainerService, ContainerSpec, ContainerStatus, Error, Event, ExecOutput, Labels,
    Listed, Listing, Result, Runtime, RuntimeCapability, RuntimeInfo, SandboxId, SandboxSpec, SandboxStatus, daemon,
};

pub(crate) struct Docker {
    api: bollard::Docker,
    dialer: client::Dialer,
    starter: Starter,
    info: RuntimeInfo,
    restrictions: daemon::Restrictions,
    pause: PauseImage,
    infra_image: Option<String>,
    /// Held while the sandbox image is loaded or pulled.
    setup_lock: tokio::sync::Mutex<()>,
    cni: Option<Cni>,
    /// The state directory of each sandbox on a CNI network, for when Docker no longer knows the sandbox.
    attached: Locked<HashMap<SandboxId, PathBuf>>,
    relays: Relays,
    /// The error of each start that failed. Docker does not record an error that occurs early in a start.
    start_errors: Locked<HashMap<ContainerId, String>>,
    /// The IDs of images whose configuration is too large to run them.
    oversized_images: Locked<HashSet<String>>,
}

/// A lock that is never held across an `await`, and whose contents a panic cannot leave half changed.
#[derive(Default)]
struct Locked<T>(Mutex<T>);

impl<T> Locked<T> {
    fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Docker {
    pub(crate) async fn connect(endpoint: &str, options: &RuntimeOptions) -> Result<Self> {
        let (api, dialer) = client::connect(endpoint).await?;
        let system = api.info().await.map_err(|error| Error::Unavailable(errors::from_api(error).to_string()))?;
        let info = RuntimeInfo {
            name: "docker".into(),
            version: system.server_version.unwrap_or_default(),
            cgroup_driver: match system.cgroup_driver {
                Some(SystemInfoCgroupDriverEnum::SYSTEMD) => CgroupDriver::Systemd,
                _ => CgroupDriver::Cgroupfs,
            },
            image_dir: system.docker_root_dir.map(PathBuf::from),
            live_restore: system.live_restore_enabled.unwrap_or_default(),
            cni_conf_dir: options.network.conf_dir(),
            cni_bin_dirs: options.network.bin_dirs(),
        };
        Ok(Self {
            relays: Relays::new(api.clone()),
            starter: Starter::new(RuntimeKind::Docker, endpoint, api.clone()),
            api,
            dialer,
            info,
            restrictions: daemon::Restrictions::of(endpoint),
            pause: PauseImage::new()?,
            infra_image: options.pod_infra_container_image.clone(),
            setup_lock: Default::default(),
            cni: options.network.uses_cni().then(|| Cni::new(&options.network)),
            attached: Locked::default(),
            start_errors: Locked::default(),
            oversized_images: Locked::default(),
        })
    }

    async fn summaries(&self, selector: &Labels, include_stopped: bool) -> Result<Vec<ContainerSummary>> {
        let filters = Some(labels::filter(selector));
        let options = ListContainersOptions { all: include_stopped, filters, ..Default::default() };
        self.api.list_containers(Some(options)).await.map_err(errors::from_api)
    }
}

impl Runtime for Docker {
    fn info(&self) -> &RuntimeInfo {
        &self.info
    }

    fn kind(&self) -> RuntimeKind {
        RuntimeKind::Docker
    }

    fn capabilities(&self) -> &[RuntimeCapability] {
        &[RuntimeCapability::DefaultBridge, RuntimeCapability::CniBinDirs]
    }
}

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

    async fn create_container(
        &self,
        id: &SandboxId,
        sandbox: &SandboxSpec,
        spec: &ContainerSpec,
    ) -> Result<ContainerId> {
        self.starter.prepare().await;
        with_deadline(DEADLINE, "create a container", self.create(id, sandbox, spec)).await
    }

    async fn start_container(&self, id: &ContainerId) -> Result<()> {
        self.start(id).await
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
        with_deadline(DEADLINE, "inspect a container", self.adopt(id, log)).await
    }

    async fn reopen_log(&self, id: &ContainerId) -> Result<()> {
        self.relays.reopen(id).await
    }

    async fn writable_layer(&self, id: &ContainerId) -> Result<Bytes> {
        let options = Some(InspectContainerOptions { size: true });
        let inspect = async { errors::ignore_not_found(self.api.inspect_container(&id.0, options).await) };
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

    fn events(&self, selector: &Labels) -> BoxStream<'static, Event> {
        events::watch(self.api.clone(), selector)
    }
}

#[async_trait]
impl PodNetwork for Docker {
    async fn set_pod_cidr(&self, cidr: IpNet) -> Result<bool, Box<dyn std::error::Error + Send + Sync>> {
        match &self.cni {
            Some(cni) => Ok(cni.set_pod_cidr(cidr).await?),
            None => Ok(false),
        }
    }
}
