//! The back end for CRI v1.
//!
//! - `api`: the connection, and what its errors mean; `daemon_status`: the runtime's own status.
//! - `convert`: specs to requests, and responses to statuses.
//! - `sandboxes`, `events`, `exec`: the parts of `ContainerService` that take more than a plain call.
//! - `images`, `streams`: the other two services; `containerd`: the image calls that CRI lacks.

mod api;
mod containerd;
mod convert;
mod daemon_status;
mod events;
mod exec;
mod images;
mod sandboxes;
mod streams;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use ipnet::IpNet;
use mesolet_config::{PodNetworkMode, RuntimeKind, RuntimeOptions};
use mesolet_daemon::http::cause;
use mesolet_network::cni::{self, NetworkProblem, NodeState, PodCidr, PodNetwork};
use mesolet_pod::Bytes;
use tokio::sync::watch;
use tokio::time::sleep;
use tonic::Code;

pub(crate) use self::api::Connection;
use self::api::{FailureKind, call, call_optional, ignore_code, v1};
pub(crate) use self::containerd::image_dir as containerd_image_dir;
use self::daemon_status::DaemonStatus;
use crate::deadline::{DEADLINE, whole_seconds, with_deadline};
use crate::features::FeatureCache;
use crate::starter::Starter;
use crate::subscription::{Events, reconnecting};
use crate::traits::resolve_user;
use crate::{
    CgroupDriver, ContainerId, ContainerService, ContainerSpec, ContainerStatus, Error, ExecOutput, ImageService,
    Labels, Listed, Listing, Resources, Result, Runtime, RuntimeCapability, RuntimeFeatures, RuntimeInfo, SandboxId,
    SandboxSpec, SandboxStatus, daemon,
};

/// How often to check on something that the runtime does asynchronously.
const POLL_PERIOD: Duration = Duration::from_millis(10);

pub(crate) struct Cri {
    connection: Connection,
    starter: Starter,
    info: RuntimeInfo,
    features: FeatureCache,
    lowest_oom_score: i32,
    infra_image: Option<String>,
    /// The sandbox image that containerd last failed to pull.
    missed_sandbox_image: watch::Sender<Option<String>>,
    /// Held while the sandbox image or the bridge's configuration is installed.
    setup_lock: tokio::sync::Mutex<()>,
    pod_cidr: PodCidr,
    /// Each pull holds a clone, so that they can be counted however they end.
    pulls: Arc<()>,
}

impl Cri {
    pub(crate) async fn connect(endpoint: &str, options: &RuntimeOptions) -> Result<Self> {
        let connection = Connection::new(endpoint)?;
        let mut client = connection.runtime();
        let version = client.version(v1::VersionRequest {}).await.map_err(unusable)?.into_inner();
        let status = DaemonStatus::read(&connection).await?;
        let config = ignore_code(Code::Unimplemented, client.runtime_config(v1::RuntimeConfigRequest {})).await?;
        let declared = config.and_then(|config| config.linux).map(|linux| match linux.cgroup_driver() {
            v1::CgroupDriver::Systemd => CgroupDriver::Systemd,
            v1::CgroupDriver::Cgroupfs => CgroupDriver::Cgroupfs,
        });
        let cgroup_driver = declared.or(status.cgroup_driver()).or(options.cgroup_driver);
        let stores = call("say where images are", connection.images().image_fs_info(v1::ImageFsInfoRequest {})).await?;
        let cri = Self {
            info: RuntimeInfo {
                kind: RuntimeKind::Cri,
                capabilities: &[RuntimeCapability::OomGroup],
                name: version.runtime_name,
                version: version.runtime_version,
                cgroup_driver: cgroup_driver.unwrap_or(CgroupDriver::Cgroupfs),
                image_dir: stores.image_filesystems.into_iter().find_map(|store| Some(store.fs_id?.mountpoint.into())),
                sandbox_image: status.sandbox_image().map(str::to_owned),
                live_restore: true,
                cni_conf_dir: cni_conf_dir(&status, options)?,
                cni_bin_dirs: status.cni_bin_dirs(),
            },
            starter: Starter::new(RuntimeKind::Cri, endpoint, connection.clone()),
            connection,
            lowest_oom_score: daemon::Restrictions::of(endpoint).lowest_oom_score,
            infra_image: options.pod_infra_container_image.clone(),
            features: FeatureCache::new(status.features.clone()),
            missed_sandbox_image: watch::Sender::default(),
            setup_lock: Default::default(),
            pod_cidr: PodCidr::new(&options.network),
            pulls: Arc::default(),
        };
        cri.warn_if_infra_image_is_ignored(&status).await?;
        Ok(cri)
    }

    fn is_containerd(&self) -> bool {
        self.info.name == "containerd"
    }
}

/// For an error from the first call.
fn unusable(status: tonic::Status) -> Error {
    Error::Unavailable(match status.code() {
        Code::Unimplemented => "it does not serve CRI v1: is \"cri\" among containerd's disabled_plugins?".into(),
        _ if std::error::Error::source(&status).is_some() => cause(&status),
        _ => status.message().to_owned(),
    })
}

fn cni_conf_dir(status: &DaemonStatus, options: &RuntimeOptions) -> Result<PathBuf> {
    if !options.network.cni_bin_dir.is_empty() {
        tracing::warn!("--cni-bin-dir has no effect: a CRI runtime finds plugins by its own configuration");
    }
    let real = |dir: &Path| dir.canonicalize().unwrap_or_else(|_| dir.to_owned());
    match (status.cni_conf_dir(), &options.network.cni_conf_dir) {
        (Some(actual), Some(requested)) if real(&actual) != real(requested) => Err(Error::Failed(format!(
            "the CRI runtime reads CNI configurations from {}, not from --cni-conf-dir {}; leave the flag out, or \
             change the runtime's configuration",
            actual.display(),
            requested.display()
        ))),
        (actual, _) => Ok(actual.unwrap_or_else(|| options.network.conf_dir())),
    }
}

/// containerd refuses to start or remove a container that another call is starting or removing.
async fn retry_while_busy<T, F: Future<Output = Result<T>>>(action: &str, attempt: impl Fn() -> F) -> Result<()> {
    let attempts = async {
        loop {
            match attempt().await.map(drop) {
                Err(Error::Failed(cause)) if FailureKind::of(&cause) == FailureKind::Busy => sleep(POLL_PERIOD).await,
                outcome => return outcome,
            }
        }
    };
    with_deadline(DEADLINE, action, attempts).await
}

impl Runtime for Cri {
    fn info(&self) -> &RuntimeInfo {
        &self.info
    }

    fn features(&self) -> Arc<RuntimeFeatures> {
        self.features.get()
    }
}

#[async_trait]
impl ContainerService for Cri {
    async fn run_sandbox(&self, spec: &SandboxSpec) -> Result<SandboxStatus> {
        self.create_and_start_sandbox(spec).await
    }

    async fn stop_sandbox(&self, id: &SandboxId) -> Result<()> {
        let request = v1::StopPodSandboxRequest { pod_sandbox_id: id.0.clone() };
        call_optional("stop a sandbox", self.connection.runtime().stop_pod_sandbox(request)).await.map(drop)
    }

    async fn remove_sandbox(&self, id: &SandboxId) -> Result<()> {
        // containerd stops a sandbox before removing it; CRI does not promise that.
        if !self.is_containerd() {
            self.stop_sandbox(id).await?;
        }
        let remove = || async {
            let request = v1::RemovePodSandboxRequest { pod_sandbox_id: id.0.clone() };
            ignore_code(Code::NotFound, self.connection.runtime().remove_pod_sandbox(request)).await
        };
        retry_while_busy("remove a sandbox", remove).await
    }

    async fn sandbox(&self, id: &SandboxId) -> Result<Option<SandboxStatus>> {
        Ok(self.connection.sandbox(&id.0).await?.map(|status| convert::sandbox_status(id, status)))
    }

    async fn create_container(&self, id: &SandboxId, pod: &SandboxSpec, spec: &ContainerSpec) -> Result<ContainerId> {
        self.starter.prepare().await;
        let mut user = resolve_user(self, spec).await?;
        // If the request names no user, containerd 1 may add root's groups to the image's user. Upstream always names it.
        if user.is_none() && self.is_containerd() && self.info.version.trim_start_matches('v').starts_with("1.") {
            user = self.image(&spec.image_id).await?.and_then(|image| image.user);
        }
        if let Some(dir) = pod.log_dir.join(&spec.log_path).parent() {
            std::fs::create_dir_all(dir).map_err(|error| Error::file("create", dir, error))?;
        }
        let request = v1::CreateContainerRequest {
            pod_sandbox_id: id.0.clone(),
            config: Some(convert::container_config(pod, spec, user, self.lowest_oom_score)),
            sandbox_config: Some(convert::sandbox_config(pod)),
        };
        let created = call("create a container", self.connection.runtime().create_container(request)).await?;
        Ok(ContainerId(created.container_id))
    }

    async fn start_container(&self, id: &ContainerId) -> Result<()> {
        retry_while_busy("start a container", || self.starter.start(id)).await
    }

    async fn update_container(&self, id: &ContainerId, resources: &Resources) -> Result<()> {
        let linux = Some(convert::updated_resources(resources));
        let request = v1::UpdateContainerResourcesRequest { container_id: id.0.clone(), linux };
        call("resize a container", self.connection.runtime().update_container_resources(request)).await.map(drop)
    }

    async fn stop_container(&self, id: &ContainerId, grace: Duration) -> Result<()> {
        let request = v1::StopContainerRequest { container_id: id.0.clone(), timeout: whole_seconds(grace).into() };
        let stop = async { ignore_code(Code::NotFound, self.connection.runtime().stop_container(request)).await };
        with_deadline(DEADLINE.saturating_add(grace), "stop a container", stop).await.map(drop)
    }

    async fn remove_container(&self, id: &ContainerId) -> Result<()> {
        let remove = || async {
            let request = v1::RemoveContainerRequest { container_id: id.0.clone() };
            ignore_code(Code::NotFound, self.connection.runtime().remove_container(request)).await
        };
        retry_while_busy("remove a container", remove).await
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
        call("reopen a log", self.connection.runtime().reopen_container_log(request)).await.map(drop)
    }

    async fn writable_layer(&self, id: &ContainerId) -> Result<Bytes> {
        let request = v1::ListContainerStatsRequest { filter: Some(v1::ContainerStatsFilter { id: id.0.clone() }) };
        // The call for one container fails once it has exited; the listing does not.
        let response =
            call_optional("measure a container", self.connection.runtime().list_container_stats(request)).await?;
        let used = response.and_then(|mut response| response.stats.pop()?.writable_layer?.used_bytes);
        Ok(Bytes(used.map_or(0, |used| used.value)))
    }

    async fn exec(&self, id: &ContainerId, command: &[String], timeout: Duration) -> Result<ExecOutput> {
        // Zero would mean no limit.
        let seconds = whole_seconds(timeout).max(1).into();
        let request = v1::ExecSyncRequest { container_id: id.0.clone(), cmd: command.to_vec(), timeout: seconds };
        let run = ignore_code(Code::DeadlineExceeded, self.connection.exec_sync(request));
        let response = with_deadline(DEADLINE.saturating_add(timeout), "run a command", run).await?;
        response.ok_or_else(|| Error::exec_timeout(command, timeout))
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

    fn events(&self, selector: &Labels) -> Events {
        let connection = self.connection.clone();
        let events = if self.is_containerd() {
            reconnecting(move || events::subscribe(connection.clone()))
        } else {
            events::by_polling(connection, selector.clone())
        };
        let connection = self.connection.clone();
        self.features.refresh_on_connect(events, move || {
            let connection = connection.clone();
            async move { Ok(DaemonStatus::read(&connection).await?.features) }
        })
    }
}

#[async_trait]
impl PodNetwork for Cri {
    async fn set_pod_cidr(&self, cidr: IpNet) -> Result<bool, Box<dyn std::error::Error + Send + Sync>> {
        // A runtime may have a template from which it makes a configuration of its own.
        let network_config = Some(v1::NetworkConfig { pod_cidr: cidr.to_string() });
        let request = v1::UpdateRuntimeConfigRequest { runtime_config: Some(v1::RuntimeConfig { network_config }) };
        call("take the pod CIDR", self.connection.runtime().update_runtime_config(request)).await?;
        Ok(self.pod_cidr.assign(cidr, &self.info.cni_conf_dir).await?)
    }

    fn bridge_cidr(&self) -> Option<IpNet> {
        self.pod_cidr.bridge_cidr(&self.info.cni_conf_dir)
    }

    async fn network_problem(&self) -> Result<Option<NetworkProblem>, Box<dyn std::error::Error + Send + Sync>> {
        let Some(mode) = self.pod_cidr.mode() else { return Ok(None) };
        let runtime_error = match mode {
            // The runtime has no network until the first pod installs the bridge.
            PodNetworkMode::Mesolet => None,
            PodNetworkMode::Cni => self.installed_network_problem(&DaemonStatus::read(&self.connection).await?),
        };
        let file_error = self.pod_cidr.uses_installed(&self.info.cni_conf_dir).err();
        Ok(file_error.map(|error| self.pod_cidr.problem(&error)).or(runtime_error.map(NetworkProblem::NotReady)))
    }

    async fn collect_network_garbage(&self, node: NodeState) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        let conf_dir = &self.info.cni_conf_dir;
        // The runtime cannot remove a sandbox, not even a dead one, while it has no network.
        let may_remove_file = async {
            cni::config::files(conf_dir).is_ok_and(|files| !files.is_empty())
                || self.connection.sandboxes(&Labels::new()).await.is_ok_and(|all| all.is_empty())
        };
        Ok(self.pod_cidr.remove_orphans(node, conf_dir, may_remove_file).await?)
    }
}
