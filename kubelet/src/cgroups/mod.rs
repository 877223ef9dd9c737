//! The node's own tree of cgroups, outside the kubelet's cgroup: `mesolet-KEY/[burstable/|besteffort/]podUID`.
//!
//! - `name`: cgroup names; `limits`, `pids`: their weights and limits; `usage`: their resource usage.
//! - `files`, `systemd`: the two drivers; `dbus`: the calls to systemd.

mod dbus;
mod files;
mod limits;
mod name;
mod pids;
mod systemd;
mod usage;

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use mesolet_config::CgroupConfig;
use mesolet_pod::{Bytes, Millicpus, PodUid, QosClass};
use mesolet_runtime::CgroupDriver;
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::Instant;

use self::files::Hierarchies;
use self::limits::Limits;
pub(crate) use self::limits::of_container as container_resources;
use self::name::CgroupName;
use self::pids::PidLimits;
use self::usage::Cgroup;
pub(crate) use self::usage::Usage;
use crate::{MachineInfo, Node};

const CLASSES: [QosClass; 3] = [QosClass::Guaranteed, QosClass::Burstable, QosClass::BestEffort];
const DRIVERS: [CgroupDriver; 2] = [CgroupDriver::Cgroupfs, CgroupDriver::Systemd];
/// How long killed processes may take to exit. Only one that is stuck in the kernel needs longer.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);
/// Well below the time between runc's making a container's cgroup and running its program.
const OOM_GROUP_POLL: Duration = Duration::from_millis(5);

/// The most memory that all pods together may use. `None` until the machine's is known.
pub(crate) fn memory_ceiling(machine: &MachineInfo, config: &CgroupConfig) -> Option<Bytes> {
    config.pods_memory_ceiling.into_iter().chain([machine.allocatable.memory]).filter(|bytes| bytes.0 > 0).min()
}

pub(crate) struct PodTree {
    files: Arc<Hierarchies>,
    name: CgroupName,
    /// The limits last set on the cgroup of each of `CLASSES`. The cgroup of the guaranteed pods is the tree itself.
    applied: Mutex<[Option<Limits>; 3]>,
}

impl PodTree {
    /// Creates the tree if it does not exist.
    pub(crate) async fn open(node: &Node, driver: CgroupDriver) -> io::Result<Self> {
        let tree = Self::locate(node, driver)?;
        tree.files.check()?;
        // A tree that is taken over keeps its ceiling until the first `resize`.
        if tree.files.existing(&tree.name.path()).next().is_none() {
            tree.set(&tree.name, Limits::with_cpu_weight(Millicpus(1000))).await?;
        }
        Ok(tree)
    }

    fn locate(node: &Node, driver: CgroupDriver) -> io::Result<Self> {
        let name = CgroupName::tree(&node.options.cgroup_root, node.key(), driver)?;
        Ok(Self { files: Arc::new(Hierarchies::find()?), name, applied: Mutex::default() })
    }

    /// Sets the memory ceiling and CPU weights of the tree, for these live pods. Cheap when nothing differs.
    pub(crate) async fn resize(&self, machine: &MachineInfo, pods: &[&Pod], settings: &CgroupConfig) -> io::Result<()> {
        let mut tree = Limits::of_tree(machine, settings);
        let mut applied = self.applied.lock().await;
        tree.processes = self.pid_limits().map(|limits| limits.all_pods);
        if applied[0].map(|last| last.memory) != Some(tree.memory) {
            // The kernel would refuse a ceiling below the usage, or kill at random. Eviction lowers the usage first.
            let used = self.all_pods().working_set().unwrap_or_default();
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

    /// Makes or updates the pod's cgroup, and returns the runtime's `cgroup_parent`.
    pub(crate) async fn ensure_pod(&self, uid: &PodUid, pod: &Pod, settings: &CgroupConfig) -> io::Result<String> {
        let class = QosClass::of(pod);
        let class_cgroup = self.name.qos_class(class);
        // Create the QoS class's slice explicitly: one that systemd creates implicitly would remain after the tree
        // stops.
        if self.files.existing(&class_cgroup.path()).next().is_none() {
            self.set(&class_cgroup, Limits::of_burstable(&[pod])).await?;
        }
        let name = self.name.pod(class, uid);
        let mut limits = Limits::of_pod(pod, settings);
        if settings.pod_max_pids.is_none() {
            limits.processes = self.pid_limits().map(|limits| limits.one_pod);
        }
        self.set(&name, limits).await?;
        Ok(name.driver_name())
    }

    /// Kills whatever is still in the pod's cgroup, and removes it if it exists.
    pub(crate) async fn remove_pod(&self, uid: &PodUid) -> io::Result<()> {
        for class in CLASSES {
            self.remove(&self.name.pod(class, uid)).await?;
        }
        Ok(())
    }

    /// The pods that have a cgroup.
    pub(crate) fn pods(&self) -> io::Result<Vec<PodUid>> {
        let classes = CLASSES.map(|class| self.name.qos_class(class).path());
        let dirs = classes
            .iter()
            .flat_map(|class_cgroup| self.files.existing(class_cgroup))
            .flat_map(|class_cgroup| files::children(&class_cgroup));
        let uids: BTreeSet<_> = dirs.filter_map(|dir| self.name.pod_uid(dir.file_name()?.to_str()?)).collect();
        Ok(uids.into_iter().collect())
    }

    /// Runs `start`, and gives the pod's new container its `memory.oom.group` before its program can run out of memory.
    /// This is for a runtime without `RuntimeCapability::OomGroup`.
    pub(crate) async fn set_oom_group_during<T>(&self, uid: &PodUid, pod: &Pod, start: impl Future<Output = T>) -> T {
        if !self.files.v2 {
            return start.await;
        }
        let path = self.name.pod(QosClass::of(pod), uid).path();
        let poll = async || -> Infallible {
            loop {
                self.set_oom_groups(vec![path.clone()]).await;
                tokio::time::sleep(OOM_GROUP_POLL).await;
            }
        };
        let started = tokio::select! { started = start => started, never = poll() => match never {} };
        self.set_oom_groups(vec![path]).await;
        started
    }

    /// For containers that an earlier process started, and those whose `memory.oom.group` systemd reset as it reloaded.
    pub(crate) async fn set_all_oom_groups(&self) {
        if self.files.v2 {
            let uids = self.pods().unwrap_or_default();
            self.set_oom_groups(
                uids.iter().flat_map(|uid| CLASSES.map(|class| self.name.pod(class, uid).path())).collect(),
            )
            .await;
        }
    }

    async fn set_oom_groups(&self, pods: Vec<PathBuf>) {
        let files = self.files.clone();
        _ = spawn_blocking(move || pods.iter().for_each(|pod| files.set_oom_group(pod))).await;
    }

    /// All pods together.
    pub(crate) fn all_pods(&self) -> Cgroup<'_> {
        Cgroup { files: &self.files, path: self.name.path() }
    }

    pub(crate) fn pod(&self, uid: &PodUid, pod: &Pod) -> Cgroup<'_> {
        Cgroup { files: &self.files, path: self.name.pod(QosClass::of(pod), uid).path() }
    }

    fn pid_limits(&self) -> Option<PidLimits> {
        PidLimits::find(&self.files, &self.name.path())
    }

    async fn set(&self, name: &CgroupName, limits: Limits) -> io::Result<()> {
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
            // The kernel refuses if more is in memory and swap already, which must not keep a pod from being adopted.
            if let Some(Err(error)) = limits.memory.filter(|_| !files.v2).map(|bytes| files.limit_swap(&path, bytes)) {
                tracing::warn!("a memory limit does not cover swap: {error}");
            }
            Ok(())
        })
        .await?
    }

    async fn remove(&self, name: &CgroupName) -> io::Result<()> {
        let path = name.path();
        if self.files.existing(&path).next().is_none() {
            return Ok(());
        }
        let stopped = match name.driver {
            CgroupDriver::Systemd => systemd::stop(&name.driver_name()).await,
            CgroupDriver::Cgroupfs => Ok(()),
        };
        let removed =
            self.retry_while_busy(path, |files, path| files.remove(path).inspect_err(|_| _ = files.kill(path)));
        removed.await.and(stopped)
    }

    /// Repeats `attempt` while it finds the cgroup busy. cgroup v1 has no notification for the last exit.
    async fn retry_while_busy(
        &self,
        path: PathBuf,
        attempt: fn(&Hierarchies, &Path) -> io::Result<()>,
    ) -> io::Result<()> {
        let (deadline, mut pause) = (Instant::now() + KILL_TIMEOUT, Duration::from_millis(1));
        loop {
            let (files, path) = (self.files.clone(), path.clone());
            match spawn_blocking(move || attempt(&files, &path)).await? {
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy && Instant::now() < deadline => {}
                result => return result,
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(50));
        }
    }
}

/// Kills every process of the node's pods at once, under either driver, with no help from the runtime.
pub(crate) async fn kill_all(node: &Node) -> io::Result<()> {
    for driver in DRIVERS {
        let tree = PodTree::locate(node, driver)?;
        tree.retry_while_busy(tree.name.path(), |files, path| {
            let busy = || io::Error::new(io::ErrorKind::ResourceBusy, format!("processes in {path:?} outlive SIGKILL"));
            if files.kill(path) { Err(busy()) } else { Ok(()) }
        })
        .await?;
    }
    Ok(())
}

/// Kills what is left, and removes the node's tree from every hierarchy, under either driver.
pub(crate) async fn destroy(node: &Node) -> io::Result<()> {
    let mut result = Ok(());
    for driver in DRIVERS {
        let tree = PodTree::locate(node, driver)?;
        result = result.and(tree.remove(&tree.name).await);
    }
    result
}
