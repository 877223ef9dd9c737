//! The runtime interface on CRI v1.
//!
//! - `api`: the connection; `state`: what the runtime says of itself; `containerd`: the calls that CRI lacks.
//! - `convert`: specs to requests, and answers to statuses; `memory`: the part that depends on the kernel.
//! - `sandboxes`, `images`, `streams`, `events`: what takes more than one call; `exec`: one with a large answer.

mod api;
mod containerd;
mod convert;
mod events;
mod exec;
mod images;
mod memory;
mod sandboxes;
mod state;
mod streams;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::BoxStream;
use ipnet::IpNet;
use mesolet_daemon::http::cause;
use mesolet_pod::Bytes;
use tonic::Code;

pub(crate) use self::api::Connection;
use self::api::{ask, ask_about, unless, v1};
use self::state::State;
use crate::interface::{DEADLINE, whole_seconds, within};
use crate::network::range::Range;
use crate::options::socket_path;
use crate::pause::PauseImage;
use crate::starter::{Client, Starter};
use crate::{
    CgroupDriver, ContainerId, ContainerService, ContainerSpec, ContainerStatus, Error, Event, ExecOutput, Image,
    ImageService, Kind, Labels, Listed, Listing, Options, PullProgress, RegistryAuth, Result, Runtime,
    RuntimeCapability, RuntimeInfo, SandboxId, SandboxSpec, SandboxStatus, StreamService, Streams, Tunnel, daemon,
};

/// The pause before asking again about something that the runtime is doing by itself.
const POLL: Duration = Duration::from_millis(10);

pub(crate) struct Cri {
    connection: Connection,
    starter: Starter,
    info: RuntimeInfo,
    lowest_oom_score: i32,
    pause: PauseImage,
    infra_image: Option<String>,
    providing: tokio::sync::Mutex<()>,
    range: Range,
    /// Each pull holds a clone, so that they can be counted however they end.
    pulls: Arc<()>,
}

impl Cri {
    pub(crate) async fn connect(endpoint: &str, options: &Options) -> Result<Self> {
        crate::network::check(&options.network)?;
        let connection = Connection::to(endpoint)?;
        let version = connection.runtime().version(v1::VersionRequest {}).await.map_err(|status| {
            Error::Unavailable(match status.code() {
                Code::Unimplemented => {
                    "it does not serve CRI v1: is \"cri\" among containerd's disabled_plugins?".into()
                }
                _ if std::error::Error::source(&status).is_some() => cause(&status),
                _ => status.message().to_owned(),
            })
        })?;
        let version = version.into_inner();
        let state = State::read(&connection).await?;
        let config = connection.runtime().runtime_config(v1::RuntimeConfigRequest {}).await;
        let declared = unless(Code::Unimplemented, config)?.and_then(|config| config.linux);
        let declared = declared.map(|linux| match linux.cgroup_driver() {
            v1::CgroupDriver::Systemd => CgroupDriver::Systemd,
            v1::CgroupDriver::Cgroupfs => CgroupDriver::Cgroupfs,
        });
        let stores = ask("say where images are", connection.images().image_fs_info(v1::ImageFsInfoRequest {})).await?;
        let cri = Self {
            info: RuntimeInfo {
                name: version.runtime_name,
                version: version.runtime_version,
                cgroup_driver: declared
                    .or(state.cgroup_driver())
                    .or(options.cgroup_driver)
                    .unwrap_or(CgroupDriver::Cgroupfs),
                image_dir: stores.image_filesystems.into_iter().find_map(|store| Some(store.fs_id?.mountpoint.into())),
                live_restore: true,
                cni_conf_dir: cni_conf_dir(&state, options)?,
                cni_bin_dirs: state.cni_bin_dirs(),
            },
            starter: Starter::new(endpoint, Client::Cri(connection.clone())),
            connection,
            lowest_oom_score: daemon::Limits::of(socket_path(endpoint)).lowest_oom_score,
            pause: PauseImage::new()?,
            infra_image: options.pod_infra_container_image.clone(),
            providing: Default::default(),
            range: Range::new(&options.network),
            pulls: Arc::default(),
        };
        cri.warn_if_infra_image_is_ignored(&state).await?;
        Ok(cri)
    }

    fn is_containerd(&self) -> bool {
        self.info.name == "containerd"
    }
}

fn cni_conf_dir(state: &State, options: &Options) -> Result<PathBuf> {
    if !options.network.cni_bin_dir.is_empty() {
        tracing::warn!("--cni-bin-dir has no effect: a CRI runtime finds plugins by its own configuration");
    }
    let real = |dir: &Path| dir.canonicalize().unwrap_or_else(|_| dir.to_owned());
    match (state.cni_conf_dir(), &options.network.cni_conf_dir) {
        (Some(actual), Some(asked)) if real(&actual) != real(asked) => Err(Error::Failed(format!(
            "the CRI runtime reads CNI configurations from {}, not from --cni-conf-dir {}; leave the flag out, or \
             change the runtime's configuration",
            actual.display(),
            asked.display()
        ))),
        (actual, _) => Ok(actual.unwrap_or_else(|| options.network.conf_dir())),
    }
}

/// containerd refuses to start or remove a container that another call is starting or removing.
async fn when_free<F: Future<Output = Result<()>>>(what: &str, call: impl Fn() -> F) -> Result<()> {
    let attempts = async {
        loop {
            match call().await {
                Err(Error::Failed(cause))
                    if cause.contains("in removing state") || cause.contains("in starting state") =>
                {
                    tokio::time::sleep(POLL).await;
                }
                outcome => return outcome,
            }
        }
    };
    within(DEADLINE, what, attempts).await
}

impl Runtime for Cri {
    fn info(&self) -> &RuntimeInfo {
        &self.info
    }

    fn kind(&self) -> Kind {
        Kind::Cri
    }

    fn capabilities(&self) -> &[RuntimeCapability] {
        &[RuntimeCapability::OomGroup]
    }
}

#[async_trait]
impl ContainerService for Cri {
    async fn run_sandbox(&self, spec: &SandboxSpec) -> Result<SandboxStatus> {
        self.make_sandbox(spec).await
    }

    async fn stop_sandbox(&self, id: &SandboxId) -> Result<()> {
        let request = v1::StopPodSandboxRequest { pod_sandbox_id: id.0.clone() };
        ask_about("stop a sandbox", self.connection.runtime().stop_pod_sandbox(request)).await.map(drop)
    }

    async fn remove_sandbox(&self, id: &SandboxId) -> Result<()> {
        // containerd stops it unasked; CRI does not promise that.
        if !self.is_containerd() {
            self.stop_sandbox(id).await?;
        }
        let remove = || async {
            let request = v1::RemovePodSandboxRequest { pod_sandbox_id: id.0.clone() };
            unless(Code::NotFound, self.connection.runtime().remove_pod_sandbox(request).await).map(drop)
        };
        when_free("remove a sandbox", remove).await
    }

    async fn sandbox(&self, id: &SandboxId) -> Result<Option<SandboxStatus>> {
        Ok(self.connection.sandbox(&id.0).await?.map(|status| convert::sandbox_status(id, status)))
    }

    async fn create_container(
        &self,
        id: &SandboxId,
        sandbox: &SandboxSpec,
        spec: &ContainerSpec,
    ) -> Result<ContainerId> {
        self.starter.prepare().await;
        let user = match (&spec.security.user, spec.security.group) {
            (None, Some(_)) => self.inspect_image(&spec.image_id).await?.and_then(|image| image.user),
            (user, _) => user.clone(),
        };
        if let Some(dir) = sandbox.log_dir.join(&spec.log_path).parent() {
            std::fs::create_dir_all(dir).map_err(|error| Error::file("create", dir, error))?;
        }
        let request = v1::CreateContainerRequest {
            pod_sandbox_id: id.0.clone(),
            config: Some(convert::container_config(sandbox, spec, user, self.lowest_oom_score)),
            sandbox_config: Some(convert::sandbox_config(sandbox)),
        };
        Ok(ContainerId(
            ask("create a container", self.connection.runtime().create_container(request)).await?.container_id,
        ))
    }

    async fn start_container(&self, id: &ContainerId) -> Result<()> {
        when_free("start a container", || self.starter.start(id)).await
    }

    async fn stop_container(&self, id: &ContainerId, grace: Duration) -> Result<()> {
        let request = v1::StopContainerRequest { container_id: id.0.clone(), timeout: whole_seconds(grace).into() };
        let stop = async { unless(Code::NotFound, self.connection.runtime().stop_container(request).await) };
        within(DEADLINE.saturating_add(grace), "stop a container", stop).await.map(drop)
    }

    async fn remove_container(&self, id: &ContainerId) -> Result<()> {
        let remove = || async {
            let request = v1::RemoveContainerRequest { container_id: id.0.clone() };
            unless(Code::NotFound, self.connection.runtime().remove_container(request).await).map(drop)
        };
        when_free("remove a container", remove).await
    }

    async fn container(&self, id: &ContainerId) -> Result<Option<ContainerStatus>> {
        let Some(status) = self.connection.container(&id.0).await? else { return Ok(None) };
        Ok(Some(convert::container_status(id, status).await))
    }

    /// The runtime writes the log itself, whoever started the container.
    async fn adopt_container(&self, _: &ContainerId, _: &Path) -> Result<()> {
        Ok(())
    }

    async fn reopen_log(&self, id: &ContainerId) -> Result<()> {
        let request = v1::ReopenContainerLogRequest { container_id: id.0.clone() };
        ask("reopen a log", self.connection.runtime().reopen_container_log(request)).await.map(drop)
    }

    async fn writable_layer(&self, id: &ContainerId) -> Result<Bytes> {
        let request = v1::ListContainerStatsRequest { filter: Some(v1::ContainerStatsFilter { id: id.0.clone() }) };
        // The call for one container fails once it has exited; the listing does not.
        let answer = ask_about("measure a container", self.connection.runtime().list_container_stats(request)).await?;
        let used = answer.and_then(|mut answer| answer.stats.pop()?.writable_layer?.used_bytes);
        Ok(Bytes(used.map_or(0, |used| used.value)))
    }

    async fn exec(&self, id: &ContainerId, command: &[String], timeout: Duration) -> Result<ExecOutput> {
        // Zero would mean no limit.
        let seconds = whole_seconds(timeout).max(1).into();
        let request = v1::ExecSyncRequest { container_id: id.0.clone(), cmd: command.to_vec(), timeout: seconds };
        let run = async {
            unless(Code::DeadlineExceeded, self.connection.exec_sync(request).await.map(tonic::Response::new))
        };
        let answer = within(DEADLINE.saturating_add(timeout), "run a command", run).await?;
        answer.ok_or_else(|| Error::exec_timeout(command, timeout))
    }

    async fn set_pod_cidr(&self, cidr: IpNet) -> Result<bool> {
        // A runtime may have a template from which it makes a configuration of its own.
        let network_config = Some(v1::NetworkConfig { pod_cidr: cidr.to_string() });
        let request = v1::UpdateRuntimeConfigRequest { runtime_config: Some(v1::RuntimeConfig { network_config }) };
        ask("take the pod CIDR", self.connection.runtime().update_runtime_config(request)).await?;
        self.range.assign(cidr, &self.info.cni_conf_dir).await
    }

    async fn list(&self, selector: &Labels) -> Result<Listing> {
        // In this order, every listed container's sandbox is listed too.
        let containers = self.connection.containers(selector).await?.into_iter().map(|it| Listed {
            running: it.state() == v1::ContainerState::ContainerRunning,
            id: ContainerId(it.id),
            labels: it.labels,
            created: convert::timestamp(it.created_at),
        });
        let sandboxes = self.connection.sandboxes(selector).await?.into_iter().map(|it| Listed {
            running: it.state() == v1::PodSandboxState::SandboxReady,
            id: SandboxId(it.id),
            labels: it.labels,
            created: convert::timestamp(it.created_at),
        });
        Ok(Listing { sandboxes: sandboxes.collect(), containers: containers.collect() })
    }

    fn events(&self, selector: &Labels) -> BoxStream<'static, Event> {
        if self.is_containerd() {
            events::from_containerd(self.connection.clone())
        } else {
            events::from_listing(self.connection.clone(), selector.clone())
        }
    }
}

#[async_trait]
impl ImageService for Cri {
    async fn image(&self, name: &str) -> Result<Option<Image>> {
        self.inspect_image(name).await
    }

    async fn images(&self) -> Result<Vec<Image>> {
        let answer = ask("list images", self.connection.images().list_images(v1::ListImagesRequest {})).await?;
        Ok(answer.images.into_iter().map(|image| Image { user: None, ..convert::image(image) }).collect())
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
        self.delete_image(id).await
    }
}

#[async_trait]
impl StreamService for Cri {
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
