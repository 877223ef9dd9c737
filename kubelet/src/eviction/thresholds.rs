//! The eviction thresholds in force, and the node condition and resource that each signal stands for.

use std::collections::BTreeMap;

pub(super) use mesolet_config::Signal;
use mesolet_config::{Amount, EvictionConfig, Thresholds};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Condition {
    Memory,
    Disk,
    Pid,
}

impl Condition {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Memory => "MemoryPressure",
            Self::Disk => "DiskPressure",
            Self::Pid => "PIDPressure",
        }
    }
}

pub(super) fn condition(signal: Signal) -> Condition {
    match signal {
        Signal::Memory | Signal::PodsMemory => Condition::Memory,
        Signal::NodeFs | Signal::ImageFs | Signal::NodeInodes | Signal::ImageInodes => Condition::Disk,
        Signal::Pids => Condition::Pid,
    }
}

pub(super) fn resource(signal: Signal) -> &'static str {
    match signal {
        Signal::Memory | Signal::PodsMemory => "memory",
        Signal::NodeFs | Signal::ImageFs => "ephemeral-storage",
        Signal::NodeInodes | Signal::ImageInodes => "inodes",
        Signal::Pids => "pids",
    }
}

/// The least of these amounts.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Threshold(Vec<Amount>);

impl Threshold {
    pub(super) fn of(&self, capacity: u64) -> u64 {
        self.0.iter().map(|amount| amount.of(capacity)).min().unwrap_or(0)
    }
}

pub(super) fn hard(config: &EvictionConfig) -> BTreeMap<Signal, Threshold> {
    let mut thresholds = config.eviction_hard.as_ref().map_or_else(default_hard, enabled);
    // The threshold on the host's memory applies to the cgroup of all pods too, but takes at most a tenth of it.
    if let Some(Threshold(amounts)) = thresholds.get(&Signal::Memory) {
        let capped = Threshold([&amounts[..], &[Amount::Percent(10.0)]].concat());
        thresholds.entry(Signal::PodsMemory).or_insert(capped);
    }
    thresholds
}

pub(super) fn soft(config: &EvictionConfig) -> BTreeMap<Signal, Threshold> {
    config.eviction_soft.as_ref().map(enabled).unwrap_or_default()
}

/// As upstream, 100% switches a threshold off.
fn enabled(thresholds: &Thresholds) -> BTreeMap<Signal, Threshold> {
    let enabled = thresholds.0.iter().filter(|(_, amount)| **amount != Amount::Percent(100.0));
    enabled.map(|(signal, amount)| (*signal, Threshold(vec![*amount]))).collect()
}

/// Upstream's defaults, except that a disk with 2 GiB free is never short. The machine is shared, and evicting pods
/// seldom frees what fills nine tenths of a large disk.
fn default_hard() -> BTreeMap<Signal, Threshold> {
    use Amount::{Percent, Quantity};
    BTreeMap::from([
        (Signal::Memory, Threshold(vec![Quantity(100 << 20)])),
        (Signal::NodeFs, Threshold(vec![Percent(10.0), Quantity(2 << 30)])),
        (Signal::ImageFs, Threshold(vec![Percent(15.0), Quantity(2 << 30)])),
        (Signal::NodeInodes, Threshold(vec![Percent(5.0)])),
        (Signal::ImageInodes, Threshold(vec![Percent(5.0)])),
    ])
}

#[cfg(test)]
mod tests {
    use mesolet_config::Settings;

    use super::*;

    fn hard_from(flag: &str) -> BTreeMap<Signal, Threshold> {
        hard(&EvictionConfig::with_flags(&[("eviction-hard", flag)]))
    }

    #[test]
    fn thresholds_are_quantities_or_percentages() {
        let thresholds = hard_from("memory.available<1Gi, nodefs.available<7.5%,pid.available<100%");
        let of_2000_mebibytes: Vec<_> =
            thresholds.iter().map(|(signal, threshold)| (*signal, threshold.of(2000 << 20) >> 20)).collect();
        assert_eq!(of_2000_mebibytes, [(Signal::Memory, 1024), (Signal::PodsMemory, 200), (Signal::NodeFs, 150)]);
    }

    #[test]
    fn an_empty_flag_switches_hard_eviction_off() {
        assert!(hard_from("").is_empty());
    }

    #[test]
    fn by_default_a_large_disk_is_short_only_below_two_gibibytes() {
        let node_fs = &default_hard()[&Signal::NodeFs];
        assert_eq!((node_fs.of(500 << 30), node_fs.of(10 << 30)), (2 << 30, 1 << 30));
    }
}
