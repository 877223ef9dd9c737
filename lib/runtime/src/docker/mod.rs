//! The runtime interface on Docker's API. This file sets each call's deadline; the others do the work.
//!
//! - `client`: the connection; `labels`: what Docker has no field for; `large_answers`: those about images.
//! - `create`, `security`: specs as create requests.
//! - `sandboxes`, `containers`, `images`, `exec`, `streams`, `events`: the calls.
//! - `logs`: copies output into files in the CRI log format.

mod client;
mod containers;
mod create;
mod events;
mod exec;
mod images;
mod labels;
mod large_answers;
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
use mesolet_pod::Bytes;

pub(crate) use self::client::connect;
pub(crate) use self::containers::start_once;
use self::logs::Relays;
use crate::interface::{DEADLINE, whole_seconds, within};
use crate::network::attachment::Cni;
use crate::options::socket_path;
use crate::pause::PauseImage;
use crate::starter::{Client, Starter};
use crate::{
    CgroupDriver, ContainerId, ContainerService, ContainerSpec, ContainerStatus, Error, Event, ExecOutput, Image,
    ImageService, Kind, Labels, Listed, Listing, Options, PullProgress, RegistryAuth, Result, Runtime,
    RuntimeCapability, RuntimeInfo, SandboxId, SandboxSpec, SandboxStatus, StreamService, Streams, Tunnel, daemon,
};

pub(crate) struct Docker {
    api: bollard::Docker,
    dialer: client::Dialer,
    starter: Starter,
    info: RuntimeInfo,
    limits: daemon::Limits,
    pause: PauseImage,
    infra_image: Option<String>,
    providing: tokio::sync::Mutex<()>,
    cni: Option<Cni>,
    /// The state directory of each sandbox on a CNI network, for when Docker no longer knows the sandbox.
    attached: Locked<HashMap<SandboxId, PathBuf>>,
    relays: Relays,
    /// Why a start was refused. Docker forgets a refusal that comes before it has begun the start.
    refusals: Locked<HashMap<ContainerId, String>>,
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
    pub(crate) async fn connect(endpoint: &str, options: &Options) -> Result<Self> {
        crate::network::check(&options.network)?;
        let (api, dialer) = client::connect(endpoint).await?;
        let system = api.info().await.map_err(|error| Error::Unavailable(client::convert(error).to_string()))?;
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
            starter: Starter::new(endpoint, Client::Docker(api.clone())),
            api,
            dialer,
            info,
            limits: daemon::Limits::of(socket_path(endpoint)),
            pause: PauseImage::new()?,
            infra_image: options.pod_infra_container_image.clone(),
            providing: Default::default(),
            cni: options.network.uses_cni().then(|| Cni::new(&options.network)),
            attached: Locked::default(),
            refusals: Locked::default(),
            oversized_images: Locked::default(),
        })
    }

    async fn summaries(&self, selector: &Labels, stopped_too: bool) -> Result<Vec<ContainerSummary>> {
        let filters = Some(labels::filter(selector));
        let options = ListContainersOptions { all: stopped_too, filters, ..Default::default() };
        self.api.list_containers(Some(options)).await.map_err(client::convert)
    }
}

impl Runtime for Docker {
    fn info(&self) -> &RuntimeInfo {
        &self.info
    }

    fn kind(&self) -> Kind {
        Kind::Docker
    }

    fn capabilities(&self) -> &[RuntimeCapability] {
        &[RuntimeCapability::DefaultBridge, RuntimeCapability::CniBinDirs]
    }
}

#[async_trait]
impl ContainerService for Docker {
    async fn run_sandbox(&self, spec: &SandboxSpec) -> Result<SandboxStatus> {
        within(2 * DEADLINE, "run a sandbox", self.make_sandbox(spec)).await
    }

    async fn stop_sandbox(&self, id: &SandboxId) -> Result<()> {
        within(DEADLINE, "stop a sandbox", self.halt_sandbox(id)).await
    }

    async fn remove_sandbox(&self, id: &SandboxId) -> Result<()> {
        within(DEADLINE, "remove a sandbox", self.delete_sandbox(id)).await
    }

    async fn sandbox(&self, id: &SandboxId) -> Result<Option<SandboxStatus>> {
        within(DEADLINE, "inspect a sandbox", self.inspect_sandbox(id)).await
    }

    async fn create_container(
        &self,
        id: &SandboxId,
        sandbox: &SandboxSpec,
        spec: &ContainerSpec,
    ) -> Result<ContainerId> {
        self.starter.prepare().await;
        within(DEADLINE, "create a container", self.make_container(id, sandbox, spec)).await
    }

    async fn start_container(&self, id: &ContainerId) -> Result<()> {
        self.launch(id).await
    }

    async fn stop_container(&self, id: &ContainerId, grace: Duration) -> Result<()> {
        within(DEADLINE.saturating_add(grace), "stop a container", self.halt(&id.0, whole_seconds(grace)))
            .await
            .map(drop)
    }

    async fn remove_container(&self, id: &ContainerId) -> Result<()> {
        within(DEADLINE, "remove a container", self.delete_container(id)).await
    }

    async fn container(&self, id: &ContainerId) -> Result<Option<ContainerStatus>> {
        within(DEADLINE, "inspect a container", self.inspect_container(id)).await
    }

    async fn adopt_container(&self, id: &ContainerId, log: &Path) -> Result<()> {
        within(DEADLINE, "inspect a container", self.adopt(id, log)).await
    }

    async fn reopen_log(&self, id: &ContainerId) -> Result<()> {
        self.relays.reopen(id).await
    }

    async fn writable_layer(&self, id: &ContainerId) -> Result<Bytes> {
        let measure = async {
            client::found(self.api.inspect_container(&id.0, Some(InspectContainerOptions { size: true })).await)
        };
        Ok(images::bytes(within(DEADLINE, "measure a container", measure).await?.and_then(|details| details.size_rw)))
    }

    async fn exec(&self, id: &ContainerId, command: &[String], timeout: Duration) -> Result<ExecOutput> {
        self.run(id, command, timeout).await
    }

    async fn set_pod_cidr(&self, cidr: IpNet) -> Result<bool> {
        match &self.cni {
            Some(cni) => cni.set_pod_cidr(cidr).await,
            None => Ok(false),
        }
    }

    async fn list(&self, selector: &Labels) -> Result<Listing> {
        let mut listing = Listing::default();
        for summary in within(DEADLINE, "list containers", self.summaries(selector, true)).await? {
            let (id, stored) = (summary.id.unwrap_or_default(), summary.labels.unwrap_or_default());
            let labels = labels::callers(&stored);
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
impl ImageService for Docker {
    async fn image(&self, name: &str) -> Result<Option<Image>> {
        within(DEADLINE, "inspect an image", self.inspect_image(name)).await
    }

    async fn images(&self) -> Result<Vec<Image>> {
        within(DEADLINE, "list images", self.list_images()).await
    }

    async fn pull_image(
        &self,
        name: &str,
        auth: Option<&RegistryAuth>,
        progress: &(dyn Fn(PullProgress) + Send + Sync),
    ) -> Result<()> {
        self.pull(name, auth, progress).await
    }

    async fn remove_image(&self, id: &str) -> Result<()> {
        within(DEADLINE, "remove an image", self.delete_image(id)).await
    }
}

#[async_trait]
impl StreamService for Docker {
    async fn exec_streaming(&self, id: &ContainerId, command: &[String], streams: Streams) -> Result<i32> {
        self.run_connected(id, command, streams).await
    }

    async fn attach(&self, id: &ContainerId, streams: Streams) -> Result<()> {
        self.join(id, streams).await
    }

    async fn forward_port(&self, id: &SandboxId, port: u16, tunnel: Tunnel) -> Result<()> {
        self.forward(id, port, tunnel).await
    }
}
