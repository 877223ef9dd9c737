//! When each probe runs, and how its thresholds turn results into a state.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Probe;
use tokio::sync::mpsc;
use tokio::time::{Instant, Interval, MissedTickBehavior};

use super::handlers::run_probe;
use super::{HandlerError, ProbeResult, ProbeTarget, positive_or};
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
pub(crate) async fn run_probes(
    target: &ProbeTarget<'_>,
    pod_started: Timestamp,
    run: ProbeState,
    sender: &mpsc::Sender<Input>,
) {
    let prober = |kind, probe| Prober { target, kind, probe, pod_started, started: run.started, sender };
    let container = target.container;
    if let Some(probe) = &container.startup_probe
        && !run.passed_startup
        && prober(ProbeKind::Startup, probe).run_until_changed(None).await != Some(true)
    {
        return;
    }
    let liveness = async {
        if let Some(probe) = &container.liveness_probe {
            prober(ProbeKind::Liveness, probe).run_until_changed(Some(true)).await;
        }
    };
    let readiness = async {
        if let Some(probe) = &container.readiness_probe {
            prober(ProbeKind::Readiness, probe).run_readiness(run.passed_readiness).await;
        }
    };
    tokio::join!(liveness, readiness);
}

struct Prober<'a> {
    target: &'a ProbeTarget<'a>,
    kind: ProbeKind,
    probe: &'a Probe,
    pod_started: Timestamp,
    started: Timestamp,
    sender: &'a mpsc::Sender<Input>,
}

impl Prober<'_> {
    /// Probes until the state differs from `assumed`, and returns the new state. `None` if the pod stops first.
    async fn run_until_changed(&self, assumed: Option<bool>) -> Option<bool> {
        let delay = self.initial_delay().max(FIRST_PROBE_DELAY);
        let wait = next_tick(since(self.pod_started), delay.saturating_sub(since(self.started)), self.period());
        let (mut ticks, mut results) = (self.ticks(wait), ResultCounter::new(assumed));
        self.target.stopping.run_until_cancelled(self.next_change(&mut ticks, &mut results)).await
    }

    async fn run_readiness(&self, ready: bool) {
        tokio::time::sleep(self.initial_delay().saturating_sub(since(self.started))).await;
        let mut results = ResultCounter::new(Some(ready));
        let is_early = since(self.started) < FIRST_PROBE_DELAY;
        let wait = if is_early && self.threshold(true) == 1 && self.passes_early().await {
            results.result = Some(true);
            self.send(true).await;
            self.period()
        } else {
            FIRST_PROBE_DELAY.saturating_sub(since(self.started))
        };
        let mut ticks = self.ticks(wait);
        loop {
            self.next_change(&mut ticks, &mut results).await;
        }
    }

    async fn passes_early(&self) -> bool {
        for wait in EARLY_READINESS_DELAYS {
            if since(self.started) + wait >= FIRST_PROBE_DELAY {
                break;
            }
            tokio::time::sleep(wait).await;
            if matches!(run_probe(self.target, self.probe).await, Ok(ProbeResult::Success)) {
                return true;
            }
        }
        false
    }

    /// Probes on each tick until the state changes. Sends the new state, and returns it.
    async fn next_change(&self, ticks: &mut Interval, results: &mut ResultCounter) -> bool {
        let (events, kind) = (&self.target.events, format!("{:?}", self.kind));
        loop {
            ticks.tick().await;
            let started_at = Instant::now();
            let (passed, event) = match run_probe(self.target, self.probe).await {
                Ok(ProbeResult::Success) => (Some(true), None),
                Ok(ProbeResult::Warning(text)) => (Some(true), Some(("ProbeWarning", format!("warning: {text}")))),
                Ok(ProbeResult::Failure(text)) => (Some(false), Some(("Unhealthy", format!("failed: {text}")))),
                Err(HandlerError::Body(error)) => {
                    (None, Some(("Unhealthy", format!("errored and resulted in failure state: {error}"))))
                }
                // The probe could not be run, which counts as neither a success nor a failure.
                Err(error) => (None, Some(("Unhealthy", format!("errored and resulted in unknown state: {error}")))),
            };
            let result = passed.map_or("unknown", |passed| if passed { "successful" } else { "failed" });
            events.count_probe(&self.target.container.name, &kind, result, started_at.elapsed());
            if let Some((reason, text)) = event.filter(|_| results.may_raise_event(started_at)) {
                events.warning(reason, format!("{kind} probe {text}"));
            }
            if let Some(passed) = passed.filter(|&passed| results.record(passed, self.threshold(passed))) {
                self.send(passed).await;
                return passed;
            }
        }
    }

    async fn send(&self, passed: bool) {
        _ = self.sender.send(Input::Probed { id: self.target.id.clone(), probe: self.kind, passed }).await;
    }

    fn ticks(&self, wait: Duration) -> Interval {
        let mut ticks = tokio::time::interval_at(Instant::now() + wait, self.period());
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        ticks
    }

    fn initial_delay(&self) -> Duration {
        Duration::from_secs(positive_or(self.probe.initial_delay_seconds, 0))
    }

    fn period(&self) -> Duration {
        Duration::from_secs(positive_or(self.probe.period_seconds, 10))
    }

    fn threshold(&self, passed: bool) -> u64 {
        if passed { positive_or(self.probe.success_threshold, 1) } else { positive_or(self.probe.failure_threshold, 3) }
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

fn since(time: Timestamp) -> Duration {
    Duration::try_from(Timestamp::now().duration_since(time)).unwrap_or_default()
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
