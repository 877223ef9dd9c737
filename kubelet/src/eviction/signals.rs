//! Reads the eviction signals, and each pod's use of the resource behind a signal.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mesolet_config::Signal;
use mesolet_pod::Bytes;

use super::pressure::Readings;
use crate::PodReport;
use crate::cgroups::{PodTree, Usage};
use crate::machine::HostMemory;
use crate::stats::{self, Availability, DiskQuery, DiskStats, PodUsage};

pub(crate) struct SignalReader {
    pub(crate) root_dir: PathBuf,
    pub(crate) image_dir: Option<PathBuf>,
    pub(crate) cgroups: Arc<PodTree>,
    pub(crate) disk: Arc<DiskStats>,
}

impl SignalReader {
    /// Leaves out a signal that cannot be read, such as the inodes of a file system that does not count them.
    /// `memory_ceiling` is the most that all pods together may use.
    pub(super) fn read_node(&self, memory_ceiling: Option<Bytes>) -> Readings {
        let memory = HostMemory::read().ok().map(|it| Availability { available: it.available.0, capacity: it.total.0 });
        let pods = memory_ceiling.zip(self.cgroups.all_pods().working_set());
        let pods = pods
            .map(|(ceiling, used)| Availability { available: ceiling.0.saturating_sub(used.0), capacity: ceiling.0 });
        let (node_fs, node_inodes) = stats::file_system(&self.root_dir).unzip();
        let (image_fs, image_inodes) = self.image_dir.as_deref().and_then(stats::file_system).unzip();
        let all = [
            (Signal::Memory, memory),
            (Signal::PodsMemory, pods),
            (Signal::NodeFs, node_fs),
            (Signal::NodeInodes, node_inodes),
            (Signal::ImageFs, image_fs),
            (Signal::ImageInodes, image_inodes),
            (Signal::Pids, stats::process_ids()),
        ];
        all.into_iter().filter_map(|(signal, reading)| Some((signal, reading.filter(|it| it.capacity > 0)?))).collect()
    }

    pub(super) async fn read_pod(&self, report: &PodReport, signal: Signal) -> PodUsage {
        let device = |dir: &Path| fs::metadata(dir).ok().map(|dir| dir.dev());
        let same_disk = || self.image_dir.as_deref().and_then(device) == device(&self.root_dir);
        let query = match signal {
            Signal::Memory | Signal::PodsMemory => return self.read_cgroup(report, |usage| usage.working_set.0),
            Signal::Pids => return self.read_cgroup(report, |usage| usage.processes),
            Signal::NodeFs => DiskQuery { files: true, layers: same_disk(), inodes: false },
            Signal::ImageFs => DiskQuery { files: same_disk(), layers: true, inodes: false },
            // No runtime reports the inodes of a writable layer.
            Signal::NodeInodes => DiskQuery { files: true, layers: false, inodes: true },
            Signal::ImageInodes => DiskQuery { files: same_disk(), layers: false, inodes: true },
        };
        self.disk.measure(report, query).await
    }

    fn read_cgroup(&self, report: &PodReport, amount: fn(Usage) -> u64) -> PodUsage {
        let cgroup = self.cgroups.pod(&report.uid, &report.pod);
        let containers =
            report.container_ids().filter_map(|(name, id)| Some((name, amount(cgroup.container(&id.0)?.usage()?))));
        PodUsage { total: cgroup.usage().map_or(0, amount), containers: containers.collect(), ..PodUsage::default() }
    }
}
