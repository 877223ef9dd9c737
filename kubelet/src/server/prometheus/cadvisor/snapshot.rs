//! One reading of the root, the pods' tree, the QoS classes, and each pod, sandbox and container. Every call blocks.

use std::collections::BTreeMap;
use std::fs;

use jiff::Timestamp;
use mesolet_daemon::crash;
use mesolet_pod::PodExt;

use super::disks::{Disks, FileSystem};
use super::processes::{Budget, ProcessStats};
use crate::cgroups::{Cgroup, Details, DeviceNumber, Pressure, Usage};
use crate::plan::RuntimeId;
use crate::server::handler::ServerState;
use crate::server::stats::{self, InterfaceStats, PodStats};

#[derive(Default)]
pub(super) struct Snapshot {
    pub(super) time: Timestamp,
    pub(super) cgroups: Vec<CgroupSnapshot>,
    pub(super) device_names: BTreeMap<DeviceNumber, String>,
    /// The pods' tree could not be read.
    pub(super) failed: bool,
}

/// What cAdvisor calls a container. A label that does not apply is empty.
#[derive(Default)]
pub(super) struct CgroupSnapshot {
    /// The cgroup's path.
    pub(super) id: String,
    pub(super) namespace: String,
    pub(super) pod: String,
    /// The name in the pod's spec.
    pub(super) container: String,
    /// The runtime's ID of the container or sandbox.
    pub(super) name: String,
    pub(super) image: String,
    pub(super) started: Option<Timestamp>,
    pub(super) usage: Usage,
    pub(super) details: Details,
    pub(super) processes: ProcessStats,
    /// Only for the root and for sandboxes, so that a sum counts each pod's traffic once.
    pub(super) network: Vec<InterfaceStats>,
    /// Only for the root.
    pub(super) file_systems: Vec<FileSystem>,
}

impl CgroupSnapshot {
    fn read(cgroup: &Cgroup<'_>, usage: Usage, budget: &mut Budget) -> Self {
        let (details, processes) = (cgroup.details(), ProcessStats::read(cgroup.process_ids(), budget));
        Self { id: cgroup.id(), usage, details, processes, ..Self::default() }
    }

    pub(super) fn labels(&self) -> [(&'static str, &str); 6] {
        [
            ("container", &self.container),
            ("id", &self.id),
            ("image", &self.image),
            ("name", &self.name),
            ("namespace", &self.namespace),
            ("pod", &self.pod),
        ]
    }
}

impl Snapshot {
    pub(super) fn read(state: &ServerState) -> Self {
        let (stats, disks) = (stats::read_blocking(state), Disks::read());
        let mut root = CgroupSnapshot::read(&state.cgroups.by_id("/"), stats.node, &mut Budget::default());
        (root.started, root.network) = (Some(stats.booted), stats.network);
        let dirs = [Some("/".as_ref()), Some(state.node.root_dir()), state.runtime.info().image_dir.as_deref()];
        root.file_systems = disks.file_systems(dirs.into_iter().flatten());
        root.details.io = disks.traffic(&root.file_systems);
        [root.details.cpu_pressure, root.details.io_pressure, root.details.memory_pressure] = ["cpu", "io", "memory"]
            .map(|resource| Pressure::parse(&fs::read_to_string(format!("/proc/pressure/{resource}")).ok()?));

        let mut cgroups = vec![root];
        for class in state.cgroups.qos_classes() {
            cgroups.extend(class.usage().map(|usage| CgroupSnapshot::read(&class, usage, &mut Budget::default())));
        }
        for pod in stats.pods {
            cgroups.extend(crash::sync_scope(pod.report.uid.clone().as_str(), || read_pod(state, pod)));
        }
        Self { time: stats.time, cgroups, device_names: disks.names(), failed: stats.all_pods.is_none() }
    }
}

fn read_pod(state: &ServerState, pod: PodStats) -> Vec<CgroupSnapshot> {
    let (name, status, mut budget) = (pod.report.pod.full_name(), &pod.report.status, Budget::default());
    let mut read = |cgroup: &Cgroup<'_>, usage, started| CgroupSnapshot {
        namespace: name.namespace.clone(),
        pod: name.name.clone(),
        started,
        ..CgroupSnapshot::read(cgroup, usage, &mut budget)
    };
    let cgroup = state.cgroups.by_id(&pod.cgroup.id);
    let mut all = vec![read(&cgroup, pod.cgroup.usage, status.start_time.as_ref().map(|time| time.0))];

    let sandbox = state.router.watched_by(&pod.report.uid).into_iter().find_map(|id| {
        let RuntimeId::Sandbox(id) = id else { return None };
        let cgroup = cgroup.container(&id.0)?;
        Some((id, cgroup.usage()?, cgroup))
    });
    if let Some((id, usage, cgroup)) = sandbox {
        let ready = status.conditions.iter().flatten().find(|it| it.type_ == "PodReadyToStartContainers");
        let started = ready.and_then(|ready| ready.last_transition_time.as_ref()).map(|time| time.0);
        // Queries select `image!=""` to leave out the pod's own cgroup, so the label must not be empty.
        let image = state.runtime.info().sandbox_image.clone().unwrap_or_else(|| "pause".to_owned());
        all.push(CgroupSnapshot { name: id.0, image, network: pod.network, ..read(&cgroup, usage, started) });
    }
    for it in pod.containers {
        let cgroup = read(&state.cgroups.by_id(&it.cgroup.id), it.cgroup.usage, Some(it.started));
        all.push(CgroupSnapshot { container: it.name, name: it.id.0, image: it.image, ..cgroup });
    }
    all
}
