//! The node's capacity, which the kubelet's caller declares, and the host's real processors and memory.

use std::iter::Sum;
use std::ops::{Add, Sub};
use std::{fs, io};

use mesolet_config::KubeletConfig;
use mesolet_pod::{Bytes, Millicpus};
use nix::unistd::{SysconfVar, sysconf};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capacity {
    pub cpus: Millicpus,
    pub memory: Bytes,
}

impl Capacity {
    pub fn covers(self, other: Self) -> bool {
        self.max(other) == self
    }

    /// The greater amount of each resource.
    pub fn max(self, other: Self) -> Self {
        self.combine(other, u64::max)
    }

    fn combine(self, other: Self, by: fn(u64, u64) -> u64) -> Self {
        Self { cpus: Millicpus(by(self.cpus.0, other.cpus.0)), memory: Bytes(by(self.memory.0, other.memory.0)) }
    }
}

impl Add for Capacity {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }
}

/// Each amount stops at zero.
impl Sub for Capacity {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.combine(other, u64::saturating_sub)
    }
}

impl Sum for Capacity {
    fn sum<I: Iterator<Item = Self>>(amounts: I) -> Self {
        amounts.fold(Self::default(), Add::add)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MachineInfo {
    pub capacity: Capacity,
    /// The most that all pods together may request.
    pub allocatable: Capacity,
    /// On a shared machine, the share that the kubelet and its pods have at present. `None` if the kubelet has the
    /// whole machine.
    pub allocated: Option<Capacity>,
}

impl MachineInfo {
    pub(crate) fn pod_capacity(&self, settings: &KubeletConfig) -> u64 {
        match settings.pods_per_core {
            0 => settings.max_pods,
            per_core => settings.max_pods.min(per_core.saturating_mul(self.capacity.cpus.0.div_ceil(1000))),
        }
    }

    /// For a kubelet that has the whole machine.
    pub fn of_host() -> io::Result<Self> {
        let capacity = Capacity { cpus: Millicpus(host_cores()? * 1000), memory: HostMemory::read()?.total };
        let memory = Bytes(capacity.memory.0.saturating_sub(crate::huge_pages::total().0));
        Ok(Self { capacity, allocatable: Capacity { memory, ..capacity }, allocated: None })
    }
}

/// The host's real number of processors, whatever [`MachineInfo`] declares.
pub(crate) fn host_cores() -> io::Result<u64> {
    let cores = sysconf(SysconfVar::_NPROCESSORS_ONLN)?.and_then(|cores| u64::try_from(cores).ok());
    cores.ok_or_else(|| io::Error::other("the system does not say how many processors it has"))
}

/// The host's real memory, whatever [`MachineInfo`] declares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct HostMemory {
    pub(crate) total: Bytes,
    /// The memory that can be allocated without swapping.
    pub(crate) available: Bytes,
    pub(crate) free: Bytes,
    pub(crate) anonymous: Bytes,
    pub(crate) cache: Bytes,
}

impl HostMemory {
    pub(crate) fn read() -> io::Result<Self> {
        let text = fs::read_to_string("/proc/meminfo")
            .map_err(|error| io::Error::new(error.kind(), format!("/proc/meminfo: {error}")))?;
        Self::parse(&text).ok_or_else(|| io::Error::other("/proc/meminfo lacks MemTotal or MemAvailable"))
    }

    fn parse(meminfo: &str) -> Option<Self> {
        let field = |name: &str| {
            let kibibytes = meminfo.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?;
            Some(Bytes(kibibytes.parse::<u64>().ok()? << 10))
        };
        let [free, anonymous, cache] =
            ["MemFree:", "AnonPages:", "Cached:"].map(|name| field(name).unwrap_or_default());
        Some(Self { total: field("MemTotal:")?, available: field("MemAvailable:")?, free, anonymous, cache })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn meminfo_is_read_in_bytes() {
        let memory = HostMemory::parse("MemTotal:     2048 kB\nMemFree:  1 kB\nMemAvailable:   1024 kB\n");
        assert_eq!(memory.map(|it| [it.total, it.available, it.free]), Some([2 << 20, 1 << 20, 1 << 10].map(Bytes)));
        assert_eq!(HostMemory::parse("MemTotal: 2048 kB\n"), None);
    }
}
