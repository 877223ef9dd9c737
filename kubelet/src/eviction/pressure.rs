//! Compares readings over time with the thresholds, to find the node's pressure conditions and its shortages.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Pod;
use mesolet_config::{Amount, EvictionConfig, Signal, Thresholds};
use mesolet_pod::admission::is_critical;
use mesolet_pod::{PodExt, QosClass, toleration};

use crate::pod_error::{PodError, Reason};
use crate::stats::Availability;

pub(super) type Readings = BTreeMap<Signal, Availability>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum PressureCondition {
    Memory,
    Disk,
    Pid,
}

impl PressureCondition {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Memory => "MemoryPressure",
            Self::Disk => "DiskPressure",
            Self::Pid => "PIDPressure",
        }
    }
}

pub(super) fn condition(signal: Signal) -> PressureCondition {
    match signal {
        Signal::Memory | Signal::PodsMemory => PressureCondition::Memory,
        Signal::NodeFs | Signal::ImageFs | Signal::NodeInodes | Signal::ImageInodes => PressureCondition::Disk,
        Signal::Pids => PressureCondition::Pid,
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

/// A threshold that has been crossed for its whole grace period.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Shortage {
    pub(super) signal: Signal,
    pub(super) soft: bool,
    pub(super) threshold: u64,
    pub(super) available: u64,
}

#[derive(Default)]
pub(crate) struct Pressure {
    /// When each threshold was crossed. The key is its signal, and whether it is soft.
    crossed: BTreeMap<(Signal, bool), Instant>,
    /// The conditions that are true, each with when one of its thresholds was last seen crossed.
    last_seen: BTreeMap<PressureCondition, Instant>,
}

impl Pressure {
    /// Updates the conditions, and returns the shortages, the most urgent first.
    pub(super) fn update(&mut self, now: Instant, readings: &Readings, config: &EvictionConfig) -> Vec<Shortage> {
        let hard = hard_thresholds(config).into_iter().map(|(signal, amounts)| (signal, amounts, false));
        let soft = config.eviction_soft.iter().flat_map(enabled).map(|(signal, amounts)| (signal, amounts, true));
        let before = std::mem::take(&mut self.crossed);
        let mut shortages = Vec::new();
        for (signal, amounts, soft) in hard.chain(soft) {
            let Some(&Availability { available, capacity }) = readings.get(&signal) else { continue };
            let grace = config.eviction_soft_grace_period.as_ref().and_then(|periods| periods.0.get(&signal));
            let grace = grace.copied().filter(|_| soft).unwrap_or_default();
            let since = before.get(&(signal, soft)).copied();
            let reclaiming = since.is_some_and(|since| now - since >= grace);
            let margin = config.eviction_minimum_reclaim.as_ref().and_then(|amounts| amounts.0.get(&signal));
            let margin = margin.filter(|_| reclaiming).map_or(0, |amount| amount.of(capacity));
            let threshold = threshold(&amounts, capacity);
            if available < threshold.saturating_add(margin) {
                let since = since.unwrap_or(now);
                self.crossed.insert((signal, soft), since);
                self.last_seen.insert(condition(signal), now);
                shortages.extend((now - since >= grace).then_some(Shortage { signal, soft, threshold, available }));
            }
        }
        self.last_seen.retain(|_, seen| now - *seen <= config.eviction_pressure_transition_period);
        shortages.sort_by_key(|shortage| (shortage.signal, shortage.soft));
        shortages
    }

    pub(super) fn conditions(&self) -> BTreeSet<PressureCondition> {
        self.last_seen.keys().copied().collect()
    }

    pub(super) fn admit(&self, pod: &Pod) -> Result<(), PodError> {
        let only_memory = self.last_seen.keys().all(|condition| *condition == PressureCondition::Memory);
        let tolerates =
            || toleration::tolerates(pod.pod_spec(), "node.kubernetes.io/memory-pressure", "", "NoSchedule");
        let exempt = || is_critical(pod) || only_memory && (QosClass::of(pod) != QosClass::BestEffort || tolerates());
        if self.last_seen.is_empty() || exempt() {
            return Ok(());
        }
        let names: Vec<_> = self.last_seen.keys().map(|condition| condition.name()).collect();
        Err(PodError::new(Reason::Evicted, format!("The node had condition: [{}]. ", names.join(" "))))
    }
}

/// The less memory is left, the sooner it is read again. Otherwise the kernel's OOM killer, which ignores pod
/// priorities, would nearly always act first.
pub(super) fn check_interval(readings: &Readings, max: Duration) -> Duration {
    const FASTEST_GROWTH_PER_SECOND: u64 = 256 << 20;
    let memory = readings.iter().filter(|(signal, _)| condition(**signal) == PressureCondition::Memory);
    let seconds = memory.map(|(_, reading)| (reading.available / FASTEST_GROWTH_PER_SECOND).max(1));
    seconds.map(Duration::from_secs).fold(max, Duration::min)
}

/// A threshold is the least of its amounts.
fn threshold(amounts: &[Amount], capacity: u64) -> u64 {
    amounts.iter().map(|amount| amount.of(capacity)).min().unwrap_or(0)
}

fn hard_thresholds(config: &EvictionConfig) -> BTreeMap<Signal, Vec<Amount>> {
    let mut thresholds = config.eviction_hard.as_ref().map_or_else(default_hard, enabled);
    // The threshold on the host's memory applies to the cgroup of all pods too, but takes at most a tenth of it.
    if let Some(amounts) = thresholds.get(&Signal::Memory) {
        let capped = [&amounts[..], &[Amount::Percent(10.0)]].concat();
        thresholds.entry(Signal::PodsMemory).or_insert(capped);
    }
    thresholds
}

/// As upstream, 100% switches a threshold off.
fn enabled(thresholds: &Thresholds) -> BTreeMap<Signal, Vec<Amount>> {
    let enabled = thresholds.0.iter().filter(|(_, amount)| **amount != Amount::Percent(100.0));
    enabled.map(|(signal, amount)| (*signal, vec![*amount])).collect()
}

/// Upstream's defaults, except that a disk with 2 GiB free is never under pressure. The machine is shared, and evicting
/// pods seldom frees what fills nine tenths of a large disk.
fn default_hard() -> BTreeMap<Signal, Vec<Amount>> {
    use Amount::{Percent, Quantity};
    BTreeMap::from([
        (Signal::Memory, vec![Quantity(100 << 20)]),
        (Signal::NodeFs, vec![Percent(10.0), Quantity(2 << 30)]),
        (Signal::ImageFs, vec![Percent(15.0), Quantity(2 << 30)]),
        (Signal::NodeInodes, vec![Percent(5.0)]),
        (Signal::ImageInodes, vec![Percent(5.0)]),
    ])
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::settings;

    /// For each `(second, available)`: which thresholds call for an eviction, and whether the node is under pressure.
    fn simulate(flags: &[(&str, &str)], steps: &[(u64, u64)]) -> Vec<(&'static str, bool)> {
        let (mut pressure, settings, start) = (Pressure::default(), settings(flags), Instant::now());
        let step = |&(second, available)| {
            let readings = Readings::from([(Signal::Pids, Availability { available, capacity: 1000 })]);
            let shortages = pressure.update(start + Duration::from_secs(second), &readings, &settings);
            (
                shortages.first().map_or("", |shortages| if shortages.soft { "soft" } else { "hard" }),
                !pressure.conditions().is_empty(),
            )
        };
        steps.iter().map(step).collect()
    }

    #[test]
    fn a_soft_threshold_must_stay_crossed_for_its_grace_and_a_hard_one_need_not() {
        let flags = [
            ("eviction-hard", "pid.available<10"),
            ("eviction-soft", "pid.available<10%"),
            ("eviction-soft-grace-period", "pid.available=30s"),
        ];
        assert_eq!(
            simulate(&flags, &[(0, 100), (1, 99), (20, 100), (31, 99), (61, 99), (62, 9)]),
            [("", false), ("", true), ("", true), ("", true), ("soft", true), ("hard", true)]
        );
    }

    #[test]
    fn eviction_continues_to_the_minimum_reclaim_and_the_condition_lasts_for_the_transition_period() {
        let flags = [("eviction-hard", "pid.available<10"), ("eviction-minimum-reclaim", "pid.available=5")];
        assert_eq!(
            simulate(&flags, &[(0, 12), (1, 9), (2, 14), (3, 15), (4, 12), (302, 12), (303, 12)]),
            [("", false), ("hard", true), ("hard", true), ("", true), ("", true), ("", true), ("", false)]
        );
    }

    #[test]
    fn memory_pressure_refuses_only_best_effort_pods_and_no_pressure_refuses_a_critical_one() {
        let admitted = |conditions: &[PressureCondition]| {
            let last_seen = conditions.iter().map(|condition| (*condition, Instant::now())).collect();
            let pressure = Pressure { last_seen, ..Pressure::default() };
            [
                json!({"containers": [{}]}),
                json!({"containers": [{}], "tolerations": [{"operator": "Exists"}]}),
                json!({"containers": [{"resources": {"requests": {"cpu": "1"}}}]}),
                json!({"containers": [{}], "priorityClassName": "system-cluster-critical"}),
            ]
            .map(|spec| pressure.admit(&serde_json::from_value(json!({"spec": spec})).unwrap()).is_ok())
        };
        assert_eq!(admitted(&[]), [true; 4]);
        assert_eq!(admitted(&[PressureCondition::Memory]), [false, true, true, true]);
        assert_eq!(admitted(&[PressureCondition::Memory, PressureCondition::Disk]), [false, false, false, true]);
    }

    #[test]
    fn the_less_memory_is_left_the_sooner_it_is_read_again() {
        let after = |available| {
            let readings = Readings::from([(Signal::PodsMemory, Availability { available, capacity: u64::MAX })]);
            check_interval(&readings, Duration::from_secs(10)).as_secs()
        };
        assert_eq!([0, 1 << 30, 1 << 40].map(after), [1, 4, 10]);
    }

    fn hard_from(flag: &str) -> BTreeMap<Signal, Vec<Amount>> {
        hard_thresholds(&settings(&[("eviction-hard", flag)]))
    }

    #[test]
    fn thresholds_are_quantities_or_percentages() {
        let thresholds = hard_from("memory.available<1Gi, nodefs.available<7.5%,pid.available<100%");
        let of_2000_mebibytes: Vec<_> =
            thresholds.iter().map(|(signal, amounts)| (*signal, threshold(amounts, 2000 << 20) >> 20)).collect();
        assert_eq!(of_2000_mebibytes, [(Signal::Memory, 1024), (Signal::PodsMemory, 200), (Signal::NodeFs, 150)]);
    }

    #[test]
    fn an_empty_flag_switches_hard_eviction_off() {
        assert!(hard_from("").is_empty());
    }

    #[test]
    fn by_default_a_large_disk_is_short_only_below_two_gibibytes() {
        let node_fs = &default_hard()[&Signal::NodeFs];
        assert_eq!((threshold(node_fs, 500 << 30), threshold(node_fs, 10 << 30)), (2 << 30, 1 << 30));
    }
}
