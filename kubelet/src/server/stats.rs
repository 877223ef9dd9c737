//! Reads the resource usage of the node, its pods and their containers, on demand.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use jiff::Timestamp;
use mesolet_daemon::crash;
use mesolet_pod::{Bytes, PodUid};
use mesolet_runtime::ContainerId;
use procfs::{Current, Meminfo};

use super::handler::ServerState;
use crate::cgroups::Usage;
use crate::machine::HostMemory;
use crate::stats::DiskQuery;
use crate::{PodReport, Stage};

/// Measuring disks (in `crate::stats`) walks every file, so it is done no more often than this.
const DISK_CACHE_TTL: Duration = Duration::from_secs(60);
const MAX_CONCURRENT_MEASUREMENTS: usize = 4;

pub(super) type DiskCache = Arc<tokio::sync::Mutex<BTreeMap<PodUid, (Instant, PodDiskUsage)>>>;

pub(super) struct NodeStats {
    pub(super) time: Timestamp,
    /// The whole machine's usage, including processes that are not in pods.
    pub(super) node: Usage,
    pub(super) booted: Timestamp,
    pub(super) network: Vec<InterfaceStats>,
    pub(super) all_pods: Option<CgroupStats>,
    pub(super) pods: Vec<PodStats>,
}

pub(super) struct CgroupStats {
    /// The cgroup's path, which cAdvisor's metrics call `id`.
    pub(super) id: String,
    pub(super) usage: Usage,
}

pub(super) struct PodStats {
    pub(super) report: Arc<PodReport>,
    pub(super) cgroup: CgroupStats,
    pub(super) network: Vec<InterfaceStats>,
    /// Only the running containers.
    pub(super) containers: Vec<ContainerStats>,
}

pub(super) struct ContainerStats {
    pub(super) name: String,
    pub(super) id: ContainerId,
    pub(super) image: String,
    pub(super) started: Timestamp,
    pub(super) cgroup: CgroupStats,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct InterfaceStats {
    pub(super) name: String,
    pub(super) received: Traffic,
    pub(super) sent: Traffic,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Traffic {
    pub(super) bytes: u64,
    pub(super) packets: u64,
    pub(super) errors: u64,
    pub(super) dropped: u64,
}

/// In bytes, by the name of the container or volume.
#[derive(Clone, Default)]
pub(super) struct PodDiskUsage {
    pub(super) layers: BTreeMap<String, u64>,
    pub(super) logs: BTreeMap<String, u64>,
    pub(super) volumes: BTreeMap<String, u64>,
}

pub(super) async fn read(state: Arc<ServerState>) -> NodeStats {
    blocking(move || read_blocking(&state)).await
}

pub(super) async fn blocking<T: Send + 'static>(read: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(read).await.unwrap_or_else(|crash| std::panic::resume_unwind(crash.into_panic()))
}

pub(super) fn read_blocking(state: &ServerState) -> NodeStats {
    let (time, stat) = (Timestamp::now(), fs::read_to_string("/proc/stat").unwrap_or_default());
    let booted = stat.lines().find_map(|line| Timestamp::from_second(line.strip_prefix("btime ")?.parse().ok()?).ok());
    let all_pods = state.cgroups.all_pods();
    let all_pods = all_pods.usage().map(|usage| CgroupStats { usage, id: all_pods.id() });
    let read = |report: &Arc<PodReport>| crash::sync_scope(report.uid.as_str(), || read_pod(state, report.clone()));
    let pods = active_pods(state).iter().filter_map(read).collect();
    let (node, network) = (node_usage(&stat), interfaces("self"));
    NodeStats { time, node, booted: booted.unwrap_or_default(), network, all_pods, pods }
}

fn active_pods(state: &ServerState) -> Vec<Arc<PodReport>> {
    state.reports.all().into_iter().filter(|report| report.stage < Stage::Stopped).collect()
}

fn read_pod(state: &ServerState, report: Arc<PodReport>) -> Option<PodStats> {
    let cgroup = state.cgroups.pod(&report.uid, &report.pod);
    let containers = report.container_statuses().filter_map(|status| {
        let started = status.state.as_ref()?.running.as_ref()?.started_at.as_ref()?.0;
        let id = ContainerId(status.container_id.as_deref()?.split_once("://")?.1.to_owned());
        let cgroup = cgroup.container(&id.0)?;
        let cgroup = CgroupStats { usage: cgroup.usage()?, id: cgroup.id() };
        Some(ContainerStats { name: status.name.clone(), id, image: status.image.clone(), started, cgroup })
    });
    let (containers, pod_cgroup) = (containers.collect(), CgroupStats { usage: cgroup.usage()?, id: cgroup.id() });
    let network = cgroup.any_process().map(|pid| interfaces(&pid.to_string())).unwrap_or_default();
    Some(PodStats { report, cgroup: pod_cgroup, network, containers })
}

pub(super) async fn disks(state: &Arc<ServerState>, cache: &DiskCache) -> BTreeMap<PodUid, PodDiskUsage> {
    let (mut cache, active) = (cache.lock().await, active_pods(state));
    cache.retain(|uid, (measured_at, _)| {
        measured_at.elapsed() < DISK_CACHE_TTL && active.iter().any(|report| report.uid == *uid)
    });
    let stale: Vec<_> = active.into_iter().filter(|report| !cache.contains_key(&report.uid)).collect();
    let measurements = futures::stream::iter(stale).map(|report| pod_disk(state.clone(), report));
    let mut measured = measurements.buffer_unordered(MAX_CONCURRENT_MEASUREMENTS);
    while let Some((uid, disk)) = measured.next().await {
        cache.insert(uid, (Instant::now(), disk));
    }
    cache.iter().map(|(uid, (_, disk))| (uid.clone(), disk.clone())).collect()
}

async fn pod_disk(state: Arc<ServerState>, report: Arc<PodReport>) -> (PodUid, PodDiskUsage) {
    let files = state.disk.measure(&report, DiskQuery { files: true, layers: false, inodes: false }).await;
    let layers = state.disk.measure(&report, DiskQuery { files: false, layers: true, inodes: false }).await;
    (report.uid.clone(), PodDiskUsage { layers: layers.containers, logs: files.containers, volumes: files.volumes })
}

pub(super) fn ticks_to_time(ticks: u64) -> Duration {
    Duration::from_secs(ticks) / u32::try_from(procfs::ticks_per_second()).unwrap_or(100).max(1)
}

fn node_usage(stat: &str) -> Usage {
    let ticks: Vec<u64> = stat.split_whitespace().skip(1).map_while(|field| field.parse().ok()).collect();
    let sum = |columns: &[usize]| ticks_to_time(columns.iter().filter_map(|column| ticks.get(*column)).sum());
    // The columns are user and nice; then system, irq and softirq.
    let (user, system) = (sum(&[0, 1]), sum(&[2, 5, 6]));
    let mut usage = Usage { cpu: user + system, cpu_user: user, cpu_system: system, ..Usage::default() };
    if let Ok(memory) = HostMemory::read() {
        let total_minus = |unused: Bytes| Bytes(memory.total.0.saturating_sub(unused.0));
        (usage.memory, usage.working_set) = (total_minus(memory.free), total_minus(memory.available));
        (usage.anonymous, usage.cache, usage.memory_limit) = (memory.anonymous, memory.cache, Some(memory.total));
    }
    if let Ok(memory) = Meminfo::current() {
        let kernel = memory.slab + memory.kernel_stack.unwrap_or(0) + memory.page_tables.unwrap_or(0);
        let swap = memory.swap_total.saturating_sub(memory.swap_free);
        [usage.kernel, usage.swap, usage.mapped_file] = [kernel, swap, memory.mapped].map(Bytes);
        [usage.active_file, usage.inactive_file] =
            [memory.active_file, memory.inactive_file].map(|bytes| Bytes(bytes.unwrap_or(0)));
    }
    let events = procfs::vmstat().unwrap_or_default();
    [usage.page_faults, usage.major_page_faults, usage.oom_kills] =
        ["pgfault", "pgmajfault", "oom_kill"].map(|key| events.get(key).map_or(0, |count| count.unsigned_abs()));
    usage.processes = crate::stats::process_ids().map_or(0, |ids| ids.capacity - ids.available);
    usage
}

fn interfaces(process: &str) -> Vec<InterfaceStats> {
    let table = File::open(format!("/proc/{process}/net/dev"));
    table.map(BufReader::new).map(parse_interfaces).unwrap_or_default()
}

/// Skips loopback, Docker's bridge, and the host's ends of pods' veth pairs, as cAdvisor does.
fn parse_interfaces(table: impl BufRead) -> Vec<InterfaceStats> {
    /// With a user namespace, a pod can create any number of interfaces.
    const MAX_INTERFACES: usize = 64;
    let interface = |line: &str| {
        let is_skipped = |name: &str| name == "lo" || name.starts_with("veth") || name.starts_with("docker");
        let (name, numbers) = line.trim().split_once(':').filter(|(name, _)| !is_skipped(name))?;
        let numbers: Vec<u64> = numbers.split_whitespace().map_while(|number| number.parse().ok()).collect();
        let traffic = |from: usize| {
            let &[bytes, packets, errors, dropped] = numbers.get(from..)?.first_chunk()?;
            Some(Traffic { bytes, packets, errors, dropped })
        };
        Some(InterfaceStats { name: name.to_owned(), received: traffic(0)?, sent: traffic(8)? })
    };
    table.lines().map_while(Result::ok).filter_map(|line| interface(&line)).take(MAX_INTERFACES).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nodes_cpu_time_excludes_idle_time() {
        let usage = node_usage("cpu  100 200 300 9000 9000 40 60 0 0 0\ncpu0 1 1 1 1 1 1 1\n");
        assert_eq!((usage.cpu_user, usage.cpu), (ticks_to_time(300), ticks_to_time(700)));
    }

    #[test]
    fn loopback_and_veth_interfaces_are_skipped() {
        let row = "1 2 3 4 0 0 0 0 5 6 7 8 0 0 0 0";
        let found = parse_interfaces(format!("Inter-| Receive\n  lo: {row}\n eth0:{row}\nveth1: {row}\n").as_bytes());
        let [received, sent] = [1, 5].map(|n| Traffic { bytes: n, packets: n + 1, errors: n + 2, dropped: n + 3 });
        assert_eq!(found, [InterfaceStats { name: "eth0".to_owned(), received, sent }]);
    }
}
