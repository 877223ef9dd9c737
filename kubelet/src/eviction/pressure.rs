//! Turns readings over time into the node's pressure conditions, and into the shortages that call for an eviction.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{Pod, Toleration};
use mesolet_config::EvictionConfig;
use mesolet_pod::{PodExt, QosClass};

use super::priority::is_critical;
use super::thresholds::{self, Condition, Signal};
use crate::pod_error::{PodError, Reason};
use crate::stats::Availability;

pub(super) type Readings = BTreeMap<Signal, Availability>;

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
    /// When a threshold of each condition was last seen crossed.
    last_seen: BTreeMap<Condition, Instant>,
    conditions: BTreeSet<Condition>,
}

impl Pressure {
    /// Updates the conditions, and returns the shortages, the most urgent first.
    pub(super) fn handle_readings(
        &mut self,
        now: Instant,
        readings: &Readings,
        settings: &EvictionConfig,
    ) -> Vec<Shortage> {
        let hard = thresholds::hard(settings);
        let soft = thresholds::soft(settings).into_iter().map(|(signal, amount)| (signal, amount, true));
        let before = std::mem::take(&mut self.crossed);
        let mut shortages = Vec::new();
        for (signal, amount, soft) in hard.into_iter().map(|(signal, amount)| (signal, amount, false)).chain(soft) {
            let Some(&Availability { available, capacity }) = readings.get(&signal) else { continue };
            let grace = settings.eviction_soft_grace_period.as_ref().and_then(|periods| periods.0.get(&signal));
            let grace = grace.copied().filter(|_| soft).unwrap_or_default();
            let since = before.get(&(signal, soft)).copied();
            let reclaiming = since.is_some_and(|since| now - since >= grace);
            let margin = settings.eviction_minimum_reclaim.as_ref().and_then(|amounts| amounts.0.get(&signal));
            let margin = margin.filter(|_| reclaiming).map_or(0, |amount| amount.of(capacity));
            let threshold = amount.of(capacity);
            if available < threshold.saturating_add(margin) {
                let since = since.unwrap_or(now);
                self.crossed.insert((signal, soft), since);
                self.last_seen.insert(thresholds::condition(signal), now);
                shortages.extend((now - since >= grace).then_some(Shortage { signal, soft, threshold, available }));
            }
        }
        self.last_seen.retain(|_, seen| now - *seen <= settings.eviction_pressure_transition_period);
        self.conditions = self.last_seen.keys().copied().collect();
        shortages.sort_by_key(|shortage| (shortage.signal, shortage.soft));
        shortages
    }

    pub(super) fn conditions(&self) -> &BTreeSet<Condition> {
        &self.conditions
    }

    pub(super) fn admit(&self, pod: &Pod) -> Result<(), PodError> {
        let only_memory = self.conditions.iter().all(|condition| *condition == Condition::Memory);
        let tolerant = || pod.pod_spec().tolerations.iter().flatten().any(tolerates_memory_pressure);
        if self.conditions.is_empty()
            || is_critical(pod)
            || only_memory && (QosClass::of(pod) != QosClass::BestEffort || tolerant())
        {
            return Ok(());
        }
        let names: Vec<_> = self.conditions.iter().map(|condition| condition.name()).collect();
        Err(PodError::new(Reason::Evicted, format!("The node had condition: [{}]. ", names.join(" "))))
    }
}

fn tolerates_memory_pressure(toleration: &Toleration) -> bool {
    let any_or = |field: &Option<String>, value| field.as_deref().is_none_or(|text| text.is_empty() || text == value);
    any_or(&toleration.key, "node.kubernetes.io/memory-pressure")
        && any_or(&toleration.effect, "NoSchedule")
        && (toleration.operator.as_deref() == Some("Exists") || any_or(&toleration.value, ""))
}

/// The less memory is left, the sooner it is read again. Otherwise the kernel's OOM killer, which ignores pod
/// priorities, would nearly always act first.
pub(super) fn check_interval(readings: &Readings, max: Duration) -> Duration {
    const FASTEST_GROWTH_PER_SECOND: u64 = 256 << 20;
    let memory = readings.iter().filter(|(signal, _)| thresholds::condition(**signal) == Condition::Memory);
    let seconds = memory.map(|(_, reading)| (reading.available / FASTEST_GROWTH_PER_SECOND).max(1));
    seconds.map(Duration::from_secs).fold(max, Duration::min)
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
            let shortages = pressure.handle_readings(start + Duration::from_secs(second), &readings, &settings);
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
        let admitted = |conditions: &[Condition]| {
            let pressure = Pressure { conditions: conditions.iter().copied().collect(), ..Pressure::default() };
            [
                json!({"containers": [{}]}),
                json!({"containers": [{}], "tolerations": [{"operator": "Exists"}]}),
                json!({"containers": [{"resources": {"requests": {"cpu": "1"}}}]}),
                json!({"containers": [{}], "priorityClassName": "system-cluster-critical"}),
            ]
            .map(|spec| pressure.admit(&serde_json::from_value(json!({"spec": spec})).unwrap()).is_ok())
        };
        assert_eq!(admitted(&[]), [true; 4]);
        assert_eq!(admitted(&[Condition::Memory]), [false, true, true, true]);
        assert_eq!(admitted(&[Condition::Memory, Condition::Disk]), [false, false, false, true]);
    }

    #[test]
    fn the_less_memory_is_left_the_sooner_it_is_read_again() {
        let after = |available| {
            let readings = Readings::from([(Signal::PodsMemory, Availability { available, capacity: u64::MAX })]);
            check_interval(&readings, Duration::from_secs(10)).as_secs()
        };
        assert_eq!([0, 1 << 30, 1 << 40].map(after), [1, 4, 10]);
    }
}
