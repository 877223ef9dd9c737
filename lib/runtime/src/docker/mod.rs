//! The back end for Docker's API.
//!
//! - `client`: the connection, and what its errors mean.
//! - `system`: the daemon's features and directories.
//! - `create`, `mounts`, `security`: specs as create requests.
//! - `labels`: data that Docker has no field for; `inspect`: statuses.
//! - `containers`: `ContainerService`, with its deadlines; `sandboxes`, `exec`, `events`: its longer calls.
//! - `images`, `streams`: the other two services.
//! - `logs`: copies output into files in the CRI log format.

mod client;
mod containers;
mod create;
mod events;
mod exec;
mod images;
mod inspect;
mod labels;
mod logs;
mod mounts;
mod sandboxes;
mod security;
mod streams;
mod system;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use bollard::models::SystemInfoCgroupDriverEnum;
use ipnet::IpNet;
use mesolet_config::{PodNetworkMode, RuntimeKind, RuntimeOptions};
use mesolet_network::cni::gc::GarbageCollection;
use mesolet_network::cni::{NetworkProblem, NodeState, PodCidr, PodNetwork};

pub(crate) use self::client::connect;
use crate::deadline::{DEADLINE, with_deadline};
use crate::features::FeatureCache;
use crate::pause::PAUSE;
use crate::starter::Starter;
use crate::{
    CgroupDriver, ContainerId, Error, Labels, Result, Runtime, RuntimeCapability, RuntimeFeatures, RuntimeInfo,
    SandboxId, daemon,
};

const CNI_GC_PERIOD: Duration = Duration::from_mins(10);

pub(crate) struct Docker {
    api: bollard::Docker,
    dialer: client::Dialer,
    starter: Starter,
    info: RuntimeInfo,
    features: FeatureCache,
    has_selinux: bool,
    restrictions: daemon::Restrictions,
    infra_image: Option<String>,
    /// Held while the sandbox image is loaded or pulled.
    setup_lock: tokio::sync::Mutex<()>,
    /// `None` if pods are on Docker's own bridge.
    cni: Option<PodCidr>,
    last_cni_gc: Locked<Option<Instant>>,
    /// The state directory of each sandbox on a CNI network, for when Docker no longer knows the sandbox.
    attached: Locked<HashMap<SandboxId, PathBuf>>,
    relays: logs::Relays,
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
        let system = api.info().await.map_err(|error| Error::Unavailable(client::from_api(error).to_string()))?;
        let info = RuntimeInfo {
            kind: RuntimeKind::Docker,
            capabilities: &[RuntimeCapability::DefaultBridge, RuntimeCapability::CniBinDirs],
            name: "docker".into(),
            version: system.server_version.clone().unwrap_or_default(),
            cgroup_driver: match system.cgroup_driver {
                Some(SystemInfoCgroupDriverEnum::SYSTEMD) => CgroupDriver::Systemd,
                _ => CgroupDriver::Cgroupfs,
            },
            image_dir: system::image_dir(&system, endpoint).await,
            sandbox_image: Some(options.pod_infra_container_image.clone().unwrap_or_else(|| PAUSE.name.clone())),
            live_restore: system.live_restore_enabled.unwrap_or_default(),
            cni_conf_dir: options.network.conf_dir(),
            cni_bin_dirs: options.network.bin_dirs(),
        };
        Ok(Self {
            relays: logs::Relays::default(),
            starter: Starter::new(RuntimeKind::Docker, endpoint, api.clone()),
            api,
            dialer,
            info,
            features: FeatureCache::new(system::features(&system)),
            has_selinux: system::has_selinux(&system),
            restrictions: daemon::Restrictions::of(endpoint),
            infra_image: options.pod_infra_container_image.clone(),
            setup_lock: Default::default(),
            cni: options.network.uses_cni().then(|| PodCidr::new(&options.network)),
            last_cni_gc: Locked::default(),
            attached: Locked::default(),
            start_errors: Locked::default(),
            oversized_images: Locked::default(),
        })
    }
}

impl Runtime for Docker {
    fn info(&self) -> &RuntimeInfo {
        &self.info
    }

    fn features(&self) -> Arc<RuntimeFeatures> {
        self.features.get()
    }
}

#[async_trait]
impl PodNetwork for Docker {
    async fn set_pod_cidr(&self, cidr: IpNet) -> Result<bool, Box<dyn std::error::Error + Send + Sync>> {
        let Some(cni) = &self.cni else { return Ok(false) };
        Ok(cni.assign(cidr, &self.info.cni_conf_dir).await?)
    }

    fn bridge_cidr(&self) -> Option<IpNet> {
        self.cni.as_ref()?.bridge_cidr(&self.info.cni_conf_dir)
    }

    async fn network_problem(&self) -> Result<Option<NetworkProblem>, Box<dyn std::error::Error + Send + Sync>> {
        let Some(cni) = &self.cni else { return Ok(None) };
        let RuntimeInfo { cni_conf_dir, cni_bin_dirs, .. } = &self.info;
        let status = match cni.uses_installed(cni_conf_dir) {
            Ok(true) => mesolet_network::cni::status(cni_conf_dir, cni_bin_dirs).await,
            other => other.map(drop),
        };
        Ok(status.err().map(|error| cni.problem(&error)))
    }

    async fn collect_network_garbage(&self, node: NodeState) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        let Some(cni) = &self.cni else { return Ok(()) };
        let RuntimeInfo { cni_conf_dir, cni_bin_dirs, .. } = &self.info;
        // A file of the bridge is a CRI runtime's.
        cni.remove_orphans(node, cni_conf_dir, async { false }).await?;
        let is_due = self.last_cni_gc.lock().is_none_or(|time| time.elapsed() >= CNI_GC_PERIOD);
        // Without the flag, the network is whichever file comes first, and may be another program's.
        if is_due && cni.mode() == Some(PodNetworkMode::Cni) {
            *self.last_cni_gc.lock() = Some(Instant::now());
            if let Some(gc) = GarbageCollection::begin(cni_conf_dir, cni_bin_dirs).await? {
                // Every container, since other nodes on this Docker have their sandboxes on the same network.
                let containers =
                    with_deadline(DEADLINE, "list containers", self.summaries(&Labels::new(), true)).await?;
                gc.run(containers.into_iter().filter_map(|container| container.id)).await?;
            }
        }
        Ok(())
    }
}
