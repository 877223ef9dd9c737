//! The real usage of the node, its pods and their containers, read when it is asked for.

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
use nix::unistd::{SysconfVar, sysconf};

use super::state::ServerState;
use crate::cgroups::Usage;
use crate::machine::HostMemory;
use crate::stats::DiskQuery;
use crate::{Report, Stage};

/// Measuring disks walks every file, so it is done no more often than this.
const DISK_FRESH: Duration = Duration::from_secs(60);
const PODS_MEASURED_AT_ONCE: usize = 4;

pub(super) struct Meter {
    pub(super) state: Arc<ServerState>,
    disks: tokio::sync::Mutex<BTreeMap<PodUid, (Instant, PodDisk)>>,
}

pub(super) struct Figures {
    pub(super) time: Timestamp,
    /// The whole host's, other frameworks included.
    pub(super) node: Usage,
    pub(super) booted: Timestamp,
    pub(super) network: Vec<Interface>,
    pub(super) all_pods: Option<Measured>,
    pub(super) pods: Vec<PodFigures>,
}

pub(super) struct Measured {
    pub(super) cgroup: String,
    pub(super) usage: Usage,
}

pub(super) struct PodFigures {
    pub(super) report: Arc<Report>,
    pub(super) own: Measured,
    pub(super) network: Vec<Interface>,
    /// The running ones.
    pub(super) containers: Vec<ContainerFigures>,
}

pub(super) struct ContainerFigures {
    pub(super) name: String,
    pub(super) id: ContainerId,
    pub(super) image: String,
    pub(super) started: Timestamp,
    pub(super) own: Measured,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Interface {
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
pub(super) struct PodDisk {
    pub(super) layers: BTreeMap<String, u64>,
    pub(super) logs: BTreeMap<String, u64>,
    pub(super) volumes: BTreeMap<String, u64>,
}

impl Meter {
    pub(super) fn new(state: Arc<ServerState>) -> Self {
        Self { state, disks: <_>::default() }
    }

    pub(super) async fn read(self: &Arc<Self>) -> Figures {
        let meter = self.clone();
        let read = tokio::task::spawn_blocking(move || meter.read_now()).await;
        read.unwrap_or_else(|crash| std::panic::resume_unwind(crash.into_panic()))
    }

    fn read_now(&self) -> Figures {
        let (time, stat) = (Timestamp::now(), fs::read_to_string("/proc/stat").unwrap_or_default());
        let booted =
            stat.lines().find_map(|line| Timestamp::from_second(line.strip_prefix("btime ")?.parse().ok()?).ok());
        Figures {
            time,
            node: node_usage(&stat),
            booted: booted.unwrap_or_default(),
            network: interfaces("self"),
            all_pods: Some(self.state.cgroups.whole())
                .and_then(|cgroup| Some(Measured { usage: cgroup.usage()?, cgroup: cgroup.id() })),
            pods: self
                .live()
                .into_iter()
                .filter_map(|it| crash::sync_scope(it.uid.as_str(), || self.pod(it.clone())))
                .collect(),
        }
    }

    fn live(&self) -> Vec<Arc<Report>> {
        self.state.reports.all().into_iter().filter(|report| report.stage < Stage::Stopped).collect()
    }

    fn pod(&self, report: Arc<Report>) -> Option<PodFigures> {
        let cgroup = self.state.cgroups.pod(&report.uid, &report.pod);
        let containers = report.container_statuses().filter_map(|status| {
            let started = status.state.as_ref()?.running.as_ref()?.started_at.as_ref()?.0;
            let id = ContainerId(status.container_id.as_deref()?.split_once("://")?.1.to_owned());
            let cgroup = cgroup.container(&id.0)?;
            let own = Measured { usage: cgroup.usage()?, cgroup: cgroup.id() };
            Some(ContainerFigures { name: status.name.clone(), id, image: status.image.clone(), started, own })
        });
        let (containers, own) = (containers.collect(), Measured { usage: cgroup.usage()?, cgroup: cgroup.id() });
        let network = cgroup.any_process().map(|pid| interfaces(&pid.to_string())).unwrap_or_default();
        Some(PodFigures { report, own, network, containers })
    }

    pub(super) async fn disks(&self) -> BTreeMap<PodUid, PodDisk> {
        let (mut known, live) = (self.disks.lock().await, self.live());
        known.retain(|uid, (read, _)| read.elapsed() < DISK_FRESH && live.iter().any(|report| report.uid == *uid));
        let stale: Vec<_> = live.into_iter().filter(|report| !known.contains_key(&report.uid)).collect();
        let mut measured = futures::stream::iter(stale)
            .map(|report| pod_disk(self.state.clone(), report))
            .buffer_unordered(PODS_MEASURED_AT_ONCE);
        while let Some((uid, disk)) = measured.next().await {
            known.insert(uid, (Instant::now(), disk));
        }
        known.iter().map(|(uid, (_, disk))| (uid.clone(), disk.clone())).collect()
    }
}

async fn pod_disk(state: Arc<ServerState>, report: Arc<Report>) -> (PodUid, PodDisk) {
    let files = state.disk.measure(&report, DiskQuery { files: true, layers: false, inodes: false }).await;
    let layers = state.disk.measure(&report, DiskQuery { files: false, layers: true, inodes: false }).await;
    (report.uid.clone(), PodDisk { layers: layers.containers, logs: files.containers, volumes: files.volumes })
}

pub(super) fn ticks_to_time(ticks: u64) -> Duration {
    let per_second = sysconf(SysconfVar::CLK_TCK).ok().flatten().and_then(|ticks| u32::try_from(ticks).ok());
    Duration::from_secs(ticks) / per_second.unwrap_or(100).max(1)
}

fn node_usage(stat: &str) -> Usage {
    let ticks: Vec<u64> = stat.split_whitespace().skip(1).map_while(|field| field.parse().ok()).collect();
    let sum = |columns: &[usize]| ticks_to_time(columns.iter().filter_map(|column| ticks.get(*column)).sum());
    // User and nice; system, and hard and soft interrupts.
    let (user, system) = (sum(&[0, 1]), sum(&[2, 5, 6]));
    let mut usage = Usage { cpu: user + system, cpu_user: user, cpu_system: system, ..Usage::default() };
    if let Ok(memory) = HostMemory::read() {
        let less = |unused: Bytes| Bytes(memory.total.0.saturating_sub(unused.0));
        (usage.memory, usage.working_set) = (less(memory.free), less(memory.available));
        (usage.anonymous, usage.cache, usage.memory_limit) = (memory.anonymous, memory.cache, Some(memory.total));
    }
    usage
}

fn interfaces(process: &str) -> Vec<Interface> {
    File::open(format!("/proc/{process}/net/dev"))
        .map(|table| parse_interfaces(BufReader::new(table)))
        .unwrap_or_default()
}

/// The ends of pods' links, which come and go, are left out, as is loopback.
fn parse_interfaces(table: impl BufRead) -> Vec<Interface> {
    /// With a user namespace, a pod can make any number.
    const MOST: usize = 64;
    let interface = |line: &str| {
        let (name, numbers) =
            line.trim().split_once(':').filter(|(name, _)| *name != "lo" && !name.starts_with("veth"))?;
        let numbers: Vec<u64> = numbers.split_whitespace().map_while(|number| number.parse().ok()).collect();
        let traffic = |from: usize| {
            let &[bytes, packets, errors, dropped] = numbers.get(from..)?.first_chunk()?;
            Some(Traffic { bytes, packets, errors, dropped })
        };
        Some(Interface { name: name.to_owned(), received: traffic(0)?, sent: traffic(8)? })
    };
    table.lines().map_while(Result::ok).filter_map(|line| interface(&line)).take(MOST).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hosts_time_leaves_out_idling_and_its_network_the_pods_links() {
        let usage = node_usage("cpu  100 200 300 9000 9000 40 60 0 0 0\ncpu0 1 1 1 1 1 1 1\n");
        assert_eq!((usage.cpu_user, usage.cpu), (ticks_to_time(300), ticks_to_time(700)));
        let row = "1 2 3 4 0 0 0 0 5 6 7 8 0 0 0 0";
        let found = parse_interfaces(format!("Inter-| Receive\n  lo: {row}\n eth0:{row}\nveth1: {row}\n").as_bytes());
        let [received, sent] = [1, 5].map(|n| Traffic { bytes: n, packets: n + 1, errors: n + 2, dropped: n + 3 });
        assert_eq!(found, [Interface { name: "eth0".to_owned(), received, sent }]);
    }
}
