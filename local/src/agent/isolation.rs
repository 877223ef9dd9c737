//! The isolators `disk/du` and `network/ports`: their settings, and how each measures.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use mesolet_proto::resources::{PORTS, Ranges, Resources, parse_resources};
use mesolet_proto::v1::AgentInfo;
use procfs::net::TcpState;
use procfs::process::{FDTarget, Process};

use crate::Error;
use crate::flags::ReportedFlags;

const DISK_ISOLATORS: [&str; 2] = ["disk/du", "posix/disk"];
const PORTS_ISOLATOR: &str = "network/ports";
/// In Mesos too, these limit nothing.
const INERT_ISOLATORS: [&str; 3] = ["posix/cpu", "posix/mem", "filesystem/posix"];

/// Each field corresponds to a flag of `mesos-agent`, and has its default.
#[derive(Clone, Debug)]
pub struct IsolationSettings {
    /// `disk/du,network/ports`.
    pub isolation: String,
    pub enforce_container_disk_quota: bool,
    pub container_disk_watch_interval: Duration,
    pub enforce_container_ports: bool,
    pub container_ports_watch_interval: Duration,
    pub check_agent_port_range_only: bool,
    /// `[1-1023]`.
    pub container_ports_isolated_range: Option<String>,
    pub cgroups_root: String,
}

impl Default for IsolationSettings {
    fn default() -> Self {
        Self {
            isolation: "posix/cpu,posix/mem".into(),
            enforce_container_disk_quota: false,
            container_disk_watch_interval: Duration::from_secs(15),
            enforce_container_ports: false,
            container_ports_watch_interval: Duration::from_secs(30),
            check_agent_port_range_only: false,
            container_ports_isolated_range: None,
            cgroups_root: "mesos".into(),
        }
    }
}

/// The isolators that are both named and enforced, each with the time between its checks.
pub(super) struct Isolators {
    pub disk_interval: Option<Duration>,
    /// Also has the ports that are watched.
    pub ports: Option<(Duration, Ranges)>,
}

impl IsolationSettings {
    pub(super) fn isolators(&self, agent: &AgentInfo) -> Result<Isolators, Error> {
        let named = Vec::from_iter(self.isolation.split(',').filter(|name| !name.is_empty()));
        let known = [&INERT_ISOLATORS[..], &DISK_ISOLATORS, &[PORTS_ISOLATOR]].concat();
        if let Some(name) = named.iter().find(|name| !known.contains(name)) {
            let problem = format!("the local Mesos has no isolator {name:?}; it has {}", known.join(", "));
            return Err(Error::flag("isolation", problem));
        }
        let disk = self.enforce_container_disk_quota && DISK_ISOLATORS.iter().any(|name| named.contains(name));
        let watched = named.contains(&PORTS_ISOLATOR).then(|| self.watched_ports(agent)).transpose()?;
        Ok(Isolators {
            disk_interval: disk.then_some(self.container_disk_watch_interval),
            ports: self.enforce_container_ports.then_some(self.container_ports_watch_interval).zip(watched),
        })
    }

    fn watched_ports(&self, agent: &AgentInfo) -> Result<Ranges, Error> {
        let invalid = |problem| Error::flag("container-ports-isolated-range", problem);
        match (&self.container_ports_isolated_range, self.check_agent_port_range_only) {
            (None, false) => Ok((0..=u16::MAX.into()).into()),
            (None, true) => Ok(Resources::from(&agent.resources[..]).ranges(PORTS)),
            (Some(_), true) => Err(invalid("give either it or --check-agent-port-range-only")),
            (Some(text), false) => {
                let parsed = parse_resources(&format!("{PORTS}:{text}")).unwrap_or_default();
                let ranges = parsed.first().and_then(|ports| ports.ranges.as_ref());
                ranges.map(Ranges::from).ok_or_else(|| invalid("write ranges, such as [1-1023]"))
            }
        }
    }

    pub(super) fn report(&self) -> ReportedFlags {
        ReportedFlags::default()
            .with("cgroups_root", &self.cgroups_root)
            .with("check_agent_port_range_only", self.check_agent_port_range_only)
            .with_duration("container_disk_watch_interval", self.container_disk_watch_interval)
            .with_optional("container_ports_isolated_range", self.container_ports_isolated_range.as_ref())
            .with_duration("container_ports_watch_interval", self.container_ports_watch_interval)
            .with("enforce_container_disk_quota", self.enforce_container_disk_quota)
            .with("enforce_container_ports", self.enforce_container_ports)
            .with("isolation", &self.isolation)
    }
}

/// The bytes that `du` would count: allocated blocks, a file with several names once, and no link's target.
pub(super) fn disk_usage(dir: &Path, stop: &dyn Fn() -> bool) -> u64 {
    let (mut bytes, mut linked) = (0, BTreeSet::new());
    // Files come and go during the walk. What was counted is there all the same.
    _ = mesolet_daemon::tree::walk(dir, stop, |_, file| {
        if file.is_dir() || file.nlink() == 1 || linked.insert(file.ino()) {
            bytes += file.blocks() * 512;
        }
    });
    bytes
}

/// The ports on which these processes listen. Like Mesos, this sees only TCP, and only in the
/// agent's network namespace.
pub(super) fn listening_ports(processes: Vec<i32>) -> Ranges {
    let sockets = [procfs::net::tcp(), procfs::net::tcp6()]
        .into_iter()
        .flatten()
        .flatten()
        .filter(|socket| socket.state == TcpState::Listen);
    let ports: BTreeMap<u64, u16> = sockets.map(|socket| (socket.inode, socket.local_address.port())).collect();
    let descriptors = processes.into_iter().filter_map(|pid| Process::new(pid).ok()?.fd().ok()).flatten().flatten();
    let listening = descriptors.filter_map(|descriptor| match descriptor.target {
        FDTarget::Socket(inode) => ports.get(&inode).copied(),
        _ => None,
    });
    listening.map(u64::from).collect()
}
