//! A pod's ephemeral storage: its `emptyDir` volumes, logs and writable layers.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use mesolet_pod::{PodExt, Quantity};
use mesolet_runtime::Runtime;

use super::background::{Measurements, PodKey};
use crate::{Node, PodReport, logs};

/// The termination logs are measured like a volume, under a name that no volume can have.
const TERMINATION_LOGS: &str = ".termination-logs";

/// How much a pod uses of one resource.
#[derive(Default)]
pub(crate) struct PodUsage {
    pub(crate) total: u64,
    pub(crate) containers: BTreeMap<String, u64>,
    pub(crate) volumes: BTreeMap<String, u64>,
    /// Volumes that are nested too deeply to measure. They count as exceeding any limit or request.
    pub(crate) too_deep: BTreeSet<String>,
}

/// Which part of a pod's disk usage to count.
#[derive(Clone, Copy)]
pub(crate) struct DiskQuery {
    /// Volumes and logs.
    pub(crate) files: bool,
    /// The containers' writable layers.
    pub(crate) layers: bool,
    /// Count inodes instead of bytes.
    pub(crate) inodes: bool,
}

pub(crate) struct DiskStats {
    node: Arc<Node>,
    runtime: Arc<dyn Runtime>,
    measurements: Measurements,
}

impl DiskStats {
    pub(crate) fn new(node: Arc<Node>, runtime: Arc<dyn Runtime>) -> Self {
        Self { node, runtime, measurements: Measurements::default() }
    }

    /// Takes a few seconds at most. A pod whose files take longer to count may use more than this returns.
    pub(crate) async fn measure(&self, report: &PodReport, query: DiskQuery) -> PodUsage {
        let mut usage = PodUsage::default();
        if query.files {
            let pod_dir = self.node.pod_dir(&report.uid);
            let volume = |name: &str| (name.to_owned(), pod_dir.join("volumes/kubernetes.io~empty-dir").join(name));
            let mut trees = vec![(TERMINATION_LOGS.to_owned(), pod_dir.join("containers"))];
            trees.extend(disk_volumes(&report.pod).map(|(name, _)| volume(name)));
            for (name, size) in self.measurements.trees(key(report), trees).await {
                usage.too_deep.extend(size.too_deep.then(|| name.clone()));
                usage.volumes.insert(name, if query.inodes { size.inodes } else { size.bytes });
            }
            // Containers can write to their termination logs and their hosts file, so those count too.
            usage.total = usage.volumes.remove(TERMINATION_LOGS).unwrap_or_default();
            if !query.inodes {
                usage.total += fs::metadata(pod_dir.join("etc-hosts")).map_or(0, |file| file.blocks() * 512);
                // Only the log of each container's latest run counts, and it comes last.
                usage.containers.extend(report.logs.iter().map(|log| (log.container.clone(), logs::size(&log.path).0)));
            }
        }
        if query.layers {
            let containers = report.container_ids().collect();
            for (name, size) in self.measurements.layers(key(report), self.runtime.clone(), containers).await {
                *usage.containers.entry(name).or_default() += size.bytes;
            }
        }
        usage.total += usage.volumes.values().chain(usage.containers.values()).sum::<u64>();
        usage
    }

    /// Forgets all other pods, and cancels their measurements.
    pub(crate) fn retain(&self, pods: &[Arc<PodReport>]) {
        self.measurements.retain(|pod| pods.iter().any(|report| key(report) == *pod));
    }
}

/// The pod's `emptyDir` volumes on disk, with their size limits. The kernel enforces the limits of those in memory.
pub(crate) fn disk_volumes(pod: &Pod) -> impl Iterator<Item = (&str, Option<Quantity>)> {
    pod.pod_spec().volumes.iter().flatten().filter_map(|volume| {
        let dir = volume.empty_dir.as_ref().filter(|dir| dir.medium.as_deref().unwrap_or_default().is_empty())?;
        let limit = dir.size_limit.as_ref().and_then(|limit| Quantity::try_from(limit).ok());
        Some((volume.name.as_str(), limit.filter(|limit| !limit.is_zero())))
    })
}

fn key(report: &PodReport) -> PodKey {
    (report.uid.clone(), report.status.start_time.as_ref().map(|time| time.0))
}
