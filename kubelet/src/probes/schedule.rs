//! When each probe runs, and how its thresholds turn results into a state.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Probe;
use tokio::sync::mpsc;
use tokio::time::{Instant, Interval, MissedTickBehavior};

use super::{ProbeResult, ProbeTarget, check, positive_or};
use crate::plan::{Input, ProbeKind, ProbeState};

/// Upstream first probes a container about a second after it starts, because it takes that long to notice the start.
/// Here readiness is tried earlier, after each of these delays, but such an early failure is ignored.
const EARLY_READINESS_DELAYS: [Duration; 3] = [Duration::ZERO, Duration::from_millis(150), Duration::from_millis(300)];
const FIRST_PROBE_DELAY: Duration = Duration::from_secs(1);
/// A probe may raise this many events at once, and then one in each `EVENT_REFILL`. The pod controls the probe's
/// output, so each event could be a new object in the API server, and crowd out the events of other pods.
const EVENT_BURST: u32 = 25;
const EVENT_REFILL: Duration = Duration::from_secs(60);

/// Probes one run of a container, and sends each change of a probe's state. It returns when no probe is left to run.
pub(crate) async fn watch(
    target: &ProbeTarget<'_>,
    pod_started: Timestamp,
    run: ProbeState,
    sender: &mpsc::Sender<Input>,
) {
    let prober = Prober { target, pod_started, started: run.started, sender };
    let container = target.container;
    if let Some(probe) = &container.startup_probe
        && !run.passed_startup
        && prober.run_until_changed(ProbeKind::Startup, probe, None).await != Some(true)
    {
        return;
    }
    let liveness = async {
        if let Some(probe) = &container.liveness_probe {
            prober.run_until_changed(ProbeKind::Liveness, probe, Some(true)).await;
        }
    };
    let readiness = async {
        if let Some(probe) = &container.readiness_probe {
            prober.run_readiness(probe, run.passed_readiness).await;
        }
    };
    tokio::join!(liveness, readiness);
}

struct Prober<'a> {
    target: &'a ProbeTarget<'a>,
    pod_started: Timestamp,
    started: Timestamp,
    sender: &'a mpsc::Sender<Input>,
}

impl Prober<'_> {
    /// Probes until the state differs from `assumed`, and returns the new state. `None` if the pod stops first.
    async fn run_until_changed(&self, kind: ProbeKind, probe: &Probe, assumed: Option<bool>) -> Option<bool> {
        let delay = initial_delay(probe).max(FIRST_PROBE_DELAY);
        let wait = next_tick(since(self.pod_started), delay.saturating_sub(since(self.started)), period(probe));
        let (mut ticks, mut results) = (ticks(wait, probe), ResultCounter::new(assumed));
        self.target.stopping.run_until_cancelled(self.next_change(kind, probe, &mut ticks, &mut results)).await
    }

    async fn run_readiness(&self, probe: &Probe, ready: bool) {
        tokio::time::sleep(initial_delay(probe).saturating_sub(since(self.started))).await;
        let mut results = ResultCounter::new(Some(ready));
        let is_early = since(self.started) < FIRST_PROBE_DELAY;
        let wait = if is_early && threshold(probe, true) == 1 && self.passes_early(probe).await {
            results.result = Some(true);
            self.send(ProbeKind::Readiness, true).await;
            period(probe)
        } else {
            FIRST_PROBE_DELAY.saturating_sub(since(self.started))
        };
        let mut ticks = ticks(wait, probe);
        loop {
            self.next_change(ProbeKind::Readiness, probe, &mut ticks, &mut results).await;
        }
    }

    async fn passes_early(&self, probe: &Probe) -> bool {
        for wait in EARLY_READINESS_DELAYS {
            if since(self.started) + wait >= FIRST_PROBE_DELAY {
                break;
            }
            tokio::time::sleep(wait).await;
            if check::run(self.target, probe).await == ProbeResult::Success {
                return true;
            }
        }
        false
    }

    /// Probes on each tick until the state changes. Sends the new state, and returns it.
    async fn next_change(
        &self,
        kind: ProbeKind,
        probe: &Probe,
        ticks: &mut Interval,
        results: &mut ResultCounter,
    ) -> bool {
        loop {
            ticks.tick().await;
            let started_at = Instant::now();
            let probe_result = check::run(self.target, probe).await;
            let (passed, event) = match probe_result {
                ProbeResult::Success => (Some(true), None),
                ProbeResult::Warning(text) => (Some(true), Some(("ProbeWarning", format!("warning: {text}")))),
                ProbeResult::Failure(text) => (Some(false), Some(("Unhealthy", format!("failed: {text}")))),
                ProbeResult::Unknown(text) => {
                    (None, Some(("Unhealthy", format!("errored and resulted in unknown state: {text}"))))
                }
            };
            let result = passed.map_or("unknown", |passed| if passed { "successful" } else { "failed" });
            self.target.events.probed(&self.target.container.name, &format!("{kind:?}"), result, started_at.elapsed());
            if let Some((reason, text)) = event.filter(|_| results.may_raise_event(started_at)) {
                self.target.events.warning(reason, format!("{kind:?} probe {text}"));
            }
            if let Some(passed) = passed.filter(|&passed| results.record(passed, threshold(probe, passed))) {
                self.send(kind, passed).await;
                return passed;
            }
        }
    }

    async fn send(&self, probe: ProbeKind, passed: bool) {
        _ = self.sender.send(Input::Probed { id: self.target.id.clone(), probe, passed }).await;
    }
}

/// Counts consecutive equal results against a probe's thresholds, and limits the rate of its events.
struct ResultCounter {
    /// The last result that reached its threshold.
    result: Option<bool>,
    last_passed: bool,
    consecutive: u64,
    /// When the whole burst of events will be available again.
    events_refilled_at: Instant,
}

impl ResultCounter {
    fn new(result: Option<bool>) -> Self {
        Self { result, last_passed: false, consecutive: 0, events_refilled_at: Instant::now() }
    }

    fn may_raise_event(&mut self, now: Instant) -> bool {
        let refilled_at = self.events_refilled_at.max(now) + EVENT_REFILL;
        let allowed = refilled_at <= now + EVENT_REFILL * EVENT_BURST;
        if allowed {
            self.events_refilled_at = refilled_at;
        }
        allowed
    }

    /// Counts a result. Returns whether it changed the probe's state.
    fn record(&mut self, passed: bool, threshold: u64) -> bool {
        self.consecutive = if passed == self.last_passed { self.consecutive + 1 } else { 1 };
        self.last_passed = passed;
        self.consecutive >= threshold && self.result.replace(passed) != Some(passed)
    }
}

/// The time until the first tick that is at least `min_delay` away. As upstream, ticks count from the pod's start.
fn next_tick(pod_age: Duration, min_delay: Duration, period: Duration) -> Duration {
    let tick = (pod_age + min_delay).as_millis().div_ceil(period.as_millis()) * period.as_millis();
    Duration::from_millis(u64::try_from(tick).unwrap_or(u64::MAX)).saturating_sub(pod_age)
}

fn ticks(wait: Duration, probe: &Probe) -> Interval {
    let mut ticks = tokio::time::interval_at(Instant::now() + wait, period(probe));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    ticks
}

fn since(time: Timestamp) -> Duration {
    Duration::try_from(Timestamp::now().duration_since(time)).unwrap_or_default()
}

fn initial_delay(probe: &Probe) -> Duration {
    Duration::from_secs(positive_or(probe.initial_delay_seconds, 0))
}

fn period(probe: &Probe) -> Duration {
    Duration::from_secs(positive_or(probe.period_seconds, 10))
}

fn threshold(probe: &Probe, passed: bool) -> u64 {
    if passed { positive_or(probe.success_threshold, 1) } else { positive_or(probe.failure_threshold, 3) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_consecutive_results_reach_a_threshold() {
        let mut results = ResultCounter::new(Some(true));
        let outcomes = [false, false, true, false, false, false, false, true, false, true, true];
        let changes = outcomes.map(|passed| results.record(passed, if passed { 2 } else { 3 }));
        assert_eq!(changes.iter().enumerate().filter(|(_, c)| **c).map(|(at, _)| at).collect::<Vec<_>>(), [5, 10]);
    }

    #[test]
    fn a_probe_that_fails_every_second_raises_a_burst_of_events_and_then_one_a_minute() {
        let (mut results, start) = (ResultCounter::new(None), Instant::now());
        let raised = (0..200).filter(|second| results.may_raise_event(start + Duration::from_secs(*second)));
        assert_eq!(Vec::from_iter(raised), Vec::from_iter((0..25).chain([60, 120, 180])));
    }

    #[test]
    fn the_first_probe_is_on_a_tick_and_never_before_its_delay() {
        let seconds = Duration::from_secs;
        assert_eq!(next_tick(seconds(2), seconds(1), seconds(10)), seconds(8));
        assert_eq!(next_tick(seconds(2), seconds(15), seconds(10)), seconds(18));
        assert_eq!(next_tick(seconds(2), seconds(8), seconds(10)), seconds(8));
    }
}
