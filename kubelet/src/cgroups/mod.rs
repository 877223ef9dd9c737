//! The pods' cgroups: `mesolet-KEY/[burstable/|besteffort/]podUID`, outside the kubelet's own cgroup. The *tree* is
//! `mesolet-KEY`, the counterpart of upstream's `kubepods`. `KEY` is [`LocalNode::key`].
//!
//! - `name`: cgroup names; `limits`: their weights and limits; `usage`, `details`: their resource usage.
//! - `files`: the cgroup file system, which both drivers use. `systemd`: the calls that the systemd driver adds.

mod details;
mod files;
mod limits;
mod name;
mod systemd;
mod usage;

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::BoxFuture;
use k8s_openapi::api::core::v1::Pod;
use mesolet_config::CgroupConfig;
use mesolet_daemon::Backoff;
use mesolet_pod::{Bytes, Millicpus, PodUid, QosClass};
use mesolet_runtime::{CgroupDriver, ContainerId};
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::Instant;

pub(crate) use self::details::{Details, DeviceIo, DeviceNumber, MAX_DEVICES, Pressure};
use self::files::{Hierarchies, children, read_number};
use self::limits::Limits;
pub(crate) use self::limits::{memory_ceiling, of_container as container_resources, of_sandbox as sandbox_resources};
use self::name::CgroupName;
pub(crate) use self::usage::{Cgroup, Usage};
use crate::metrics::Metrics;
use crate::metrics::families::CGROUP_DURATION;
use crate::{LocalNode, MachineInfo};

const CLASSES: [QosClass; 3] = [QosClass::Guaranteed, QosClass::Burstable, QosClass::BestEffort];
const DRIVERS: [CgroupDriver; 2] = [CgroupDriver::Cgroupfs, CgroupDriver::Systemd];
/// How long killed processes may take to exit. Only one that is stuck in the kernel needs longer.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);
/// Much shorter than runc takes from creating a container's cgroup to running its program.
const OOM_GROUP_POLL: Duration = Duration::from_millis(5);

pub(crate) type StartCall<'a> = BoxFuture<'a, mesolet_runtime::Result<()>>;

/// What running a pod needs of cgroups, as a trait so that tests can run pods without root.
#[async_trait]
pub(crate) trait PodCgroups: Send + Sync {
    /// The pods that have a cgroup.
    fn list(&self) -> BTreeSet<PodUid>;
    fn has_process(&self, uid: &PodUid, pod: &Pod, container: &ContainerId) -> bool;
    /// The memory that one container uses, or the whole pod.
    fn working_set(&self, uid: &PodUid, pod: &Pod, container: Option<&ContainerId>) -> Option<Bytes>;
    /// Sets the limits of the tree and the QoS cgroups, given the admitted `pods`. Cheap when nothing differs.
    async fn set_shared_limits(&self, machine: &MachineInfo, pods: &[&Pod], config: &CgroupConfig) -> io::Result<()>;
    /// Creates or updates the pod's cgroup, and returns the runtime's `cgroup_parent`.
    async fn create(&self, uid: &PodUid, pod: &Pod, config: &CgroupConfig) -> io::Result<String>;
    /// Kills every process in the pod's cgroup, and removes the cgroup.
    async fn remove(&self, uid: &PodUid) -> io::Result<()>;
    /// Runs `start`, and meanwhile sets the container's `memory.oom.group`, for a runtime that cannot set it itself.
    async fn start_with_oom_group(&self, uid: &PodUid, pod: &Pod, start: StartCall<'_>) -> mesolet_runtime::Result<()>;
    /// Sets `memory.oom.group` on containers that an earlier process started, or on which a reload of systemd reset it.
    async fn restore_oom_groups(&self);
}

pub(crate) struct CgroupTree {
    files: Arc<Hierarchies>,
    name: CgroupName,
    /// The limits last set on the cgroup of each of `CLASSES`. The cgroup of the guaranteed pods is the tree itself.
    applied: Mutex<[Option<Limits>; 3]>,
    metrics: Arc<Metrics>,
}

#[async_trait]
impl PodCgroups for CgroupTree {
    fn list(&self) -> BTreeSet<PodUid> {
        let classes = CLASSES.map(|class| self.name.qos_class(class).path());
        let dirs = classes.iter().flat_map(|class| self.files.existing(class)).flat_map(|class| children(&class));
        dirs.filter_map(|dir| self.name.pod_uid(dir.file_name()?.to_str()?)).collect()
    }

    fn has_process(&self, uid: &PodUid, pod: &Pod, container: &ContainerId) -> bool {
        self.pod(uid, pod).container(&container.0).is_some_and(|cgroup| !cgroup.members().is_empty())
    }

    fn working_set(&self, uid: &PodUid, pod: &Pod, container: Option<&ContainerId>) -> Option<Bytes> {
        let pod = self.pod(uid, pod);
        let usage = if let Some(id) = container { pod.container(&id.0)?.memory() } else { pod.memory() };
        usage.map(|usage| usage.working_set)
    }

    async fn set_shared_limits(&self, machine: &MachineInfo, pods: &[&Pod], config: &CgroupConfig) -> io::Result<()> {
        let mut tree = Limits::of_tree(machine, config);
        let mut applied = self.applied.lock().await;
        tree.processes = self.pid_capacity().map(|capacity| capacity - capacity / 5);
        if applied[0].map(|last| last.memory) != Some(tree.memory) {
            // The kernel would refuse a ceiling below the usage, or kill at random. Eviction lowers the usage first.
            let used = self.all_pods().memory().unwrap_or_default().working_set;
            tree.memory = tree.memory.map(|ceiling| ceiling.max(used));
        }
        let wanted = [tree, Limits::of_burstable(pods), Limits::with_cpu_weight(Millicpus(0))];
        for ((class, wanted), last) in CLASSES.into_iter().zip(wanted).zip(applied.iter_mut()) {
            if *last != Some(wanted) {
                *last = None;
                self.set(&self.name.qos_class(class), wanted).await?;
                *last = Some(wanted);
            }
        }
        Ok(())
    }

    async fn create(&self, uid: &PodUid, pod: &Pod, config: &CgroupConfig) -> io::Result<String> {
        let class = QosClass::of(pod);
        // A slice that systemd created implicitly for the QoS class would remain after the tree stops.
        self.create_if_missing(&self.name.qos_class(class), Limits::of_burstable(&[pod])).await?;
        let (name, mut limits) = (self.name.pod(class, uid), Limits::of_pod(pod, config));
        if config.pod_max_pids.is_none() {
            limits.processes = self.pid_capacity().map(|capacity| capacity / 4);
        }
        self.set(&name, limits).await?;
        let (files, path, huge_pages) = (self.files.clone(), name.path(), crate::huge_pages::pod_limits(pod));
        spawn_blocking(move || files.limit_huge_pages(&path, &huge_pages)).await??;
        Ok(name.driver_name())
    }

    async fn remove(&self, uid: &PodUid) -> io::Result<()> {
        for class in CLASSES {
            self.remove_cgroup(&self.name.pod(class, uid)).await?;
        }
        Ok(())
    }

    async fn start_with_oom_group(&self, uid: &PodUid, pod: &Pod, start: StartCall<'_>) -> mesolet_runtime::Result<()> {
        if !self.files.v2 {
            return start.await;
        }
        let path = self.pod(uid, pod).path;
        let poll_forever = async {
            loop {
                self.set_oom_groups(vec![path.clone()]).await;
                tokio::time::sleep(OOM_GROUP_POLL).await;
            }
        };
        let started = tokio::select! { started = start => started, never = poll_forever => never };
        self.set_oom_groups(vec![path]).await;
        started
    }

    async fn restore_oom_groups(&self) {
        if self.files.v2 {
            let paths = |uid: PodUid| CLASSES.map(|class| self.name.pod(class, &uid).path());
            self.set_oom_groups(self.list().into_iter().flat_map(paths).collect()).await;
        }
    }
}

impl CgroupTree {
    /// Creates the tree if it does not exist.
    pub(crate) async fn open(node: &LocalNode, driver: CgroupDriver, metrics: Arc<Metrics>) -> io::Result<Self> {
        let tree = Self { metrics, ..Self::locate(node, driver)? };
        tree.files.check()?;
        // A tree that is taken over keeps its memory limit until the first `set_shared_limits`.
        tree.create_if_missing(&tree.name, Limits::with_cpu_weight(Millicpus(1000))).await?;
        Ok(tree)
    }

    fn locate(node: &LocalNode, driver: CgroupDriver) -> io::Result<Self> {
        let name = CgroupName::tree(&node.options.cgroup_root, node.key(), driver)?;
        Ok(Self { files: Arc::new(Hierarchies::find()), name, applied: Mutex::default(), metrics: Arc::default() })
    }

    async fn set_oom_groups(&self, pods: Vec<PathBuf>) {
        let files = self.files.clone();
        _ = spawn_blocking(move || pods.iter().for_each(|pod| files.set_oom_group(pod))).await;
    }

    pub(crate) fn all_pods(&self) -> Cgroup<'_> {
        Cgroup { files: &self.files, path: self.name.path() }
    }

    /// The first is [`Self::all_pods`].
    pub(crate) fn qos_classes(&self) -> [Cgroup<'_>; 3] {
        CLASSES.map(|class| Cgroup { files: &self.files, path: self.name.qos_class(class).path() })
    }

    /// The inverse of [`Cgroup::id`].
    pub(crate) fn by_id(&self, id: &str) -> Cgroup<'_> {
        Cgroup { files: &self.files, path: id.trim_start_matches('/').into() }
    }

    pub(crate) fn version(&self) -> u8 {
        if self.files.v2 { 2 } else { 1 }
    }

    pub(crate) fn pod(&self, uid: &PodUid, pod: &Pod) -> Cgroup<'_> {
        Cgroup { files: &self.files, path: self.name.pod(QosClass::of(pod), uid).path() }
    }

    /// The limit on process IDs that the kernel and the cgroups above the tree set; `None` with no pids controller.
    /// Pods get only a fraction of it, so that they cannot use up the PIDs of the kubelet, the runtime or other pods.
    fn pid_capacity(&self) -> Option<u64> {
        let (tree, pids_max) = (self.name.path(), |cgroup: &Path| self.files.dir("pids", cgroup).join("pids.max"));
        let kernel_limits = ["pid_max", "threads-max"].map(|name| Path::new("/proc/sys/kernel").join(name));
        let limits = tree.ancestors().skip(1).map(pids_max).chain(kernel_limits).filter_map(|file| read_number(&file));
        if pids_max(&tree).exists() { limits.min() } else { None }
    }

    async fn create_if_missing(&self, name: &CgroupName, limits: Limits) -> io::Result<()> {
        if self.files.existing(&name.path()).next().is_none() { self.set(name, limits).await } else { Ok(()) }
    }

    async fn set(&self, name: &CgroupName, limits: Limits) -> io::Result<()> {
        let operation = if self.files.existing(&name.path()).next().is_some() { "update" } else { "create" };
        let _timer = self.metrics.time(&CGROUP_DURATION, &[("operation_type", operation)]);
        let by_systemd = name.driver == CgroupDriver::Systemd;
        if !self.files.v2 {
            self.files.lift_swap_limit(&name.path())?;
        }
        if by_systemd {
            systemd::ensure(&name.driver_name(), &limits, self.files.v2).await?;
        }
        let (files, path) = (self.files.clone(), name.path());
        spawn_blocking(move || {
            // systemd makes the directory a moment after it replies, but callers need it at once.
            files.create(&path)?;
            if !by_systemd {
                files.enable_controllers(&path)?;
                files.apply(&path, &limits)?;
            }
            // The kernel refuses a limit below the current use of memory plus swap. Only warn, so that the pod is still
            // adopted.
            if let Some(Err(error)) = limits.memory.filter(|_| !files.v2).map(|bytes| files.limit_swap(&path, bytes)) {
                tracing::warn!("a memory limit does not cover swap: {error}");
            }
            Ok(())
        })
        .await?
    }

    async fn remove_cgroup(&self, name: &CgroupName) -> io::Result<()> {
        if self.files.existing(&name.path()).next().is_none() {
            return Ok(());
        }
        let _timer = self.metrics.time(&CGROUP_DURATION, &[("operation_type", "destroy")]);
        let by_systemd = name.driver == CgroupDriver::Systemd;
        let stopped = if by_systemd { systemd::stop(&name.driver_name()).await } else { Ok(()) };
        self.retry_busy(name, Hierarchies::remove).await.and(stopped)
    }

    /// Repeats `call` while it finds the cgroup busy. cgroup v1 has no notification for the last exit.
    async fn retry_busy(&self, name: &CgroupName, call: fn(&Hierarchies, &Path) -> io::Result<()>) -> io::Result<()> {
        let deadline = Instant::now() + KILL_TIMEOUT;
        let mut backoff = Backoff::new(Duration::from_millis(1), Duration::from_millis(50));
        loop {
            let (files, path) = (self.files.clone(), name.path());
            match spawn_blocking(move || call(&files, &path)).await? {
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy && Instant::now() < deadline => {}
                result => return result,
            }
            tokio::time::sleep(backoff.next_delay()).await;
        }
    }
}

/// Kills every process of the node's pods at once, under either driver, with no help from the runtime.
pub(crate) async fn kill_all(node: &LocalNode) -> io::Result<()> {
    for driver in DRIVERS {
        let tree = CgroupTree::locate(node, driver)?;
        tree.retry_busy(&tree.name, Hierarchies::kill).await?;
    }
    Ok(())
}

/// Kills what is left, and removes the node's tree from every hierarchy, under either driver.
pub(crate) async fn destroy(node: &LocalNode) -> io::Result<()> {
    let mut result = Ok(());
    for driver in DRIVERS {
        let tree = CgroupTree::locate(node, driver)?;
        result = result.and(tree.remove_cgroup(&tree.name).await);
    }
    result
}
