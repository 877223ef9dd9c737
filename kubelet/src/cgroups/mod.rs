//! The node's own tree of cgroups, beside Mesos's: `mesolet-KEY/[burstable/|besteffort/]podUID`.
//!
//! - `name`: what each is called; `limits`, `pids`: what it may use; `usage`: what it does use.
//! - `files`, `systemd`: the two drivers.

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
use self::name::Name;
use self::pids::PidLimits;
use self::usage::Cgroup;
pub(crate) use self::usage::Usage;
use crate::{MachineInfo, Node};

const CLASSES: [QosClass; 3] = [QosClass::Guaranteed, QosClass::Burstable, QosClass::BestEffort];
const DRIVERS: [CgroupDriver; 2] = [CgroupDriver::Cgroupfs, CgroupDriver::Systemd];
/// How long killed processes may take to go. Only one that is stuck in the kernel needs longer.
const DYING: Duration = Duration::from_secs(10);
/// Well below the time between runc's making a container's cgroup and running its program.
const CONFINE_POLL: Duration = Duration::from_millis(5);

/// The most memory that all pods together may use. `None` until the machine's is known.
pub(crate) fn memory_ceiling(machine: &MachineInfo, config: &CgroupConfig) -> Option<Bytes> {
    config.pods_memory_ceiling.into_iter().chain([machine.allocatable.memory]).filter(|bytes| bytes.0 > 0).min()
}

pub(crate) struct PodTree {
    files: Arc<Hierarchies>,
    name: Name,
    /// What was last set on the level of each of `CLASSES`; that of the guaranteed pods is the tree itself.
    levels: Mutex<[Option<Limits>; 3]>,
}

impl PodTree {
    /// Makes the tree if need be.
    pub(crate) async fn open(node: &Node, driver: CgroupDriver) -> io::Result<Self> {
        let tree = Self::of(node, driver)?;
        tree.files.check()?;
        // A tree that is taken over keeps its ceiling until the first `resize`.
        if tree.files.existing(&tree.name.path()).next().is_none() {
            tree.set(&tree.name, Limits::weighing(Millicpus(1000))).await?;
        }
        Ok(tree)
    }

    fn of(node: &Node, driver: CgroupDriver) -> io::Result<Self> {
        let name = Name::tree(&node.options.cgroup_root, node.key(), driver)?;
        Ok(Self { files: Arc::new(Hierarchies::find()?), name, levels: Mutex::default() })
    }

    /// Sets the memory ceiling and CPU weights of the tree, for these live pods. Cheap when nothing differs.
    pub(crate) async fn resize(&self, machine: &MachineInfo, pods: &[&Pod], settings: &CgroupConfig) -> io::Result<()> {
        let mut tree = Limits::of_tree(machine, settings);
        let mut levels = self.levels.lock().await;
        tree.processes = self.pid_limits().map(|limits| limits.all_pods);
        if levels[0].map(|last| last.memory) != Some(tree.memory) {
            // Below what is in use, the kernel would refuse the ceiling or kill at random. Eviction makes room first.
            let used = self.whole().working_set().unwrap_or_default();
            tree.memory = tree.memory.map(|ceiling| ceiling.max(used));
        }
        let wanted = [tree, Limits::of_burstable(pods), Limits::weighing(Millicpus(0))];
        for ((class, wanted), last) in CLASSES.into_iter().zip(wanted).zip(levels.iter_mut()) {
            if *last != Some(wanted) {
                *last = None;
                self.set(&self.name.level(class), wanted).await?;
                *last = Some(wanted);
            }
        }
        Ok(())
    }

    /// Makes or updates the pod's cgroup, and returns the runtime's `cgroup_parent`.
    pub(crate) async fn ensure_pod(&self, uid: &PodUid, pod: &Pod, settings: &CgroupConfig) -> io::Result<String> {
        let class = QosClass::of(pod);
        let level = self.name.level(class);
        // Left to itself, systemd would make the level as a unit that outlasts its slice.
        if self.files.existing(&level.path()).next().is_none() {
            self.set(&level, Limits::of_burstable(&[pod])).await?;
        }
        let name = self.name.pod(class, uid);
        let mut limits = Limits::of_pod(pod, settings);
        if settings.pod_max_pids.is_none() {
            limits.processes = self.pid_limits().map(|limits| limits.one_pod);
        }
        self.set(&name, limits).await?;
        Ok(name.spelt())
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
        let levels = CLASSES.map(|class| self.name.level(class).path());
        let dirs = levels.iter().flat_map(|level| self.files.existing(level)).flat_map(|level| files::children(&level));
        let uids: BTreeSet<_> = dirs.filter_map(|dir| self.name.pod_of(dir.file_name()?.to_str()?)).collect();
        Ok(uids.into_iter().collect())
    }

    /// Runs `start`, and gives the pod's new container its `memory.oom.group` before its program can run out of memory.
    /// That is for Docker, which has no setting for it.
    pub(crate) async fn confine_during<T>(&self, uid: &PodUid, pod: &Pod, start: impl Future<Output = T>) -> T {
        if !self.files.v2 {
            return start.await;
        }
        let path = self.name.pod(QosClass::of(pod), uid).path();
        let poll = async || -> Infallible {
            loop {
                self.confine(vec![path.clone()]).await;
                tokio::time::sleep(CONFINE_POLL).await;
            }
        };
        let started = tokio::select! { started = start => started, never = poll() => match never {} };
        self.confine(vec![path]).await;
        started
    }

    /// For containers that an earlier process started, and those whose `memory.oom.group` systemd reset as it reloaded.
    pub(crate) async fn confine_all(&self) {
        if self.files.v2 {
            let uids = self.pods().unwrap_or_default();
            self.confine(uids.iter().flat_map(|uid| CLASSES.map(|class| self.name.pod(class, uid).path())).collect())
                .await;
        }
    }

    async fn confine(&self, pods: Vec<PathBuf>) {
        let files = self.files.clone();
        _ = spawn_blocking(move || pods.iter().for_each(|pod| files.confine_containers(pod))).await;
    }

    /// All pods together.
    pub(crate) fn whole(&self) -> Cgroup<'_> {
        Cgroup { files: &self.files, path: self.name.path() }
    }

    pub(crate) fn pod(&self, uid: &PodUid, pod: &Pod) -> Cgroup<'_> {
        Cgroup { files: &self.files, path: self.name.pod(QosClass::of(pod), uid).path() }
    }

    fn pid_limits(&self) -> Option<PidLimits> {
        PidLimits::find(&self.files, &self.name.path())
    }

    async fn set(&self, name: &Name, limits: Limits) -> io::Result<()> {
        let by_systemd = name.driver == CgroupDriver::Systemd;
        if !self.files.v2 {
            self.files.lift_swap_limit(&name.path())?;
        }
        if by_systemd {
            systemd::ensure(&name.spelt(), &limits, self.files.v2).await?;
        }
        let (files, path) = (self.files.clone(), name.path());
        spawn_blocking(move || {
            // systemd makes the directory a moment after it answers; from here on it must be found.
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

    async fn remove(&self, name: &Name) -> io::Result<()> {
        let path = name.path();
        if self.files.existing(&path).next().is_none() {
            return Ok(());
        }
        let stopped = match name.driver {
            CgroupDriver::Systemd => systemd::stop(&name.spelt()).await,
            CgroupDriver::Cgroupfs => Ok(()),
        };
        let removed = self.until_empty(path, |files, path| files.remove(path).inspect_err(|_| _ = files.kill(path)));
        removed.await.and(stopped)
    }

    /// Repeats `attempt` while it finds the cgroup busy. Nothing tells when the last process of a v1 cgroup has gone.
    async fn until_empty(&self, path: PathBuf, attempt: fn(&Hierarchies, &Path) -> io::Result<()>) -> io::Result<()> {
        let (deadline, mut pause) = (Instant::now() + DYING, Duration::from_millis(1));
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
        let tree = PodTree::of(node, driver)?;
        tree.until_empty(tree.name.path(), |files, path| {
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
        let tree = PodTree::of(node, driver)?;
        result = result.and(tree.remove(&tree.name).await);
    }
    result
}
