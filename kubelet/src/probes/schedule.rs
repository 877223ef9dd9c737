//! When each probe runs, and what a series of outcomes means.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Probe;
use tokio::sync::mpsc;
use tokio::time::{Instant, Interval, MissedTickBehavior};

use super::{Outcome, Subject, check};
use crate::plan::{Input, ProbeKind, ProbeState};

/// Upstream first probes about a second after a container starts, because it takes that long to notice. Readiness is
/// tried sooner, after each of these waits, but a failure so early neither counts nor raises an event.
const HEAD_START: [Duration; 3] = [Duration::ZERO, Duration::from_millis(150), Duration::from_millis(300)];
const FIRST_SECOND: Duration = Duration::from_secs(1);
/// A probe raises this many events at once, and then one in each `EVENT_REFILL`. Its output is the pod's to choose, so
/// each could be a new object in the API server, and take the place of other pods' events.
const EVENT_BURST: u32 = 25;
const EVENT_REFILL: Duration = Duration::from_secs(60);

/// Probes one run of a container, and sends each change of a result, until it is dropped or has nothing more to say.
pub(crate) async fn watch(subject: &Subject<'_>, pod_started: Timestamp, run: ProbeState, to: &mpsc::Sender<Input>) {
    let prober = Prober { subject, pod_started, started: run.started, to };
    let container = subject.container;
    if let Some(probe) = &container.startup_probe
        && !run.passed_startup
        && prober.until_decided(ProbeKind::Startup, probe, None).await != Some(true)
    {
        return;
    }
    let liveness = async {
        if let Some(probe) = &container.liveness_probe {
            prober.until_decided(ProbeKind::Liveness, probe, Some(true)).await;
        }
    };
    let readiness = async {
        if let Some(probe) = &container.readiness_probe {
            prober.readiness(probe, run.passed_readiness).await;
        }
    };
    tokio::join!(liveness, readiness);
}

struct Prober<'a> {
    subject: &'a Subject<'a>,
    pod_started: Timestamp,
    started: Timestamp,
    to: &'a mpsc::Sender<Input>,
}

impl Prober<'_> {
    /// Returns the first result that differs from the assumed one, unless the pod stops first.
    async fn until_decided(&self, kind: ProbeKind, probe: &Probe, assumed: Option<bool>) -> Option<bool> {
        let delay = initial_delay(probe).max(FIRST_SECOND);
        let wait = next_tick(since(self.pod_started), delay.saturating_sub(since(self.started)), period(probe));
        let (mut ticks, mut streak) = (ticks(wait, probe), Streak::new(assumed));
        self.subject.stopping.run_until_cancelled(self.next_change(kind, probe, &mut ticks, &mut streak)).await
    }

    async fn readiness(&self, probe: &Probe, ready: bool) {
        tokio::time::sleep(initial_delay(probe).saturating_sub(since(self.started))).await;
        let mut streak = Streak::new(Some(ready));
        let mut wait = FIRST_SECOND.saturating_sub(since(self.started));
        if !wait.is_zero() && threshold(probe, true) == 1 && self.passes_early(probe).await {
            (streak.result, wait) = (Some(true), period(probe));
            self.send(ProbeKind::Readiness, true).await;
        } else {
            wait = FIRST_SECOND.saturating_sub(since(self.started));
        }
        let mut ticks = ticks(wait, probe);
        loop {
            self.next_change(ProbeKind::Readiness, probe, &mut ticks, &mut streak).await;
        }
    }

    async fn passes_early(&self, probe: &Probe) -> bool {
        for wait in HEAD_START {
            if since(self.started) + wait >= FIRST_SECOND {
                break;
            }
            tokio::time::sleep(wait).await;
            if check::once(self.subject, probe).await == Outcome::Passed {
                return true;
            }
        }
        false
    }

    async fn next_change(&self, kind: ProbeKind, probe: &Probe, ticks: &mut Interval, streak: &mut Streak) -> bool {
        loop {
            ticks.tick().await;
            let began = Instant::now();
            let outcome = check::once(self.subject, probe).await;
            let (passed, event) = match outcome {
                Outcome::Passed => (Some(true), None),
                Outcome::Warned(text) => (Some(true), Some(("ProbeWarning", format!("warning: {text}")))),
                Outcome::Failed(text) => (Some(false), Some(("Unhealthy", format!("failed: {text}")))),
                Outcome::Errored(text) => {
                    (None, Some(("Unhealthy", format!("errored and resulted in unknown state: {text}"))))
                }
            };
            let result = passed.map_or("unknown", |passed| if passed { "successful" } else { "failed" });
            self.subject.events.probed(&self.subject.container.name, &format!("{kind:?}"), result, began.elapsed());
            if let Some((reason, text)) = event.filter(|_| streak.may_raise_event(began)) {
                self.subject.events.warning(reason, format!("{kind:?} probe {text}"));
            }
            if let Some(passed) = passed.filter(|&passed| streak.changes(passed, threshold(probe, passed))) {
                self.send(kind, passed).await;
                return passed;
            }
        }
    }

    async fn send(&self, probe: ProbeKind, passed: bool) {
        _ = self.to.send(Input::Probed { id: self.subject.id.clone(), probe, passed }).await;
    }
}

struct Streak {
    result: Option<bool>,
    last: bool,
    length: u64,
    /// When the events that were raised are paid for.
    events_paid: Instant,
}

impl Streak {
    fn new(result: Option<bool>) -> Self {
        Self { result, last: false, length: 0, events_paid: Instant::now() }
    }

    fn may_raise_event(&mut self, now: Instant) -> bool {
        let paid = self.events_paid.max(now) + EVENT_REFILL;
        let allowed = paid <= now + EVENT_REFILL * EVENT_BURST;
        if allowed {
            self.events_paid = paid;
        }
        allowed
    }

    fn changes(&mut self, passed: bool, threshold: u64) -> bool {
        self.length = if passed == self.last { self.length + 1 } else { 1 };
        self.last = passed;
        self.length >= threshold && self.result.replace(passed) != Some(passed)
    }
}

/// How long until the first tick that is at least `least` away. As upstream's do, ticks count from the pod's start.
fn next_tick(pod_age: Duration, least: Duration, period: Duration) -> Duration {
    let tick = (pod_age + least).as_millis().div_ceil(period.as_millis()) * period.as_millis();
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

pub(super) fn positive(field: Option<i32>, default: u64) -> u64 {
    field.and_then(|value| u64::try_from(value).ok()).filter(|value| *value > 0).unwrap_or(default)
}

fn initial_delay(probe: &Probe) -> Duration {
    Duration::from_secs(positive(probe.initial_delay_seconds, 0))
}

fn period(probe: &Probe) -> Duration {
    Duration::from_secs(positive(probe.period_seconds, 10))
}

fn threshold(probe: &Probe, passed: bool) -> u64 {
    if passed { positive(probe.success_threshold, 1) } else { positive(probe.failure_threshold, 3) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_unbroken_streak_changes_the_result() {
        let mut streak = Streak::new(Some(true));
        let outcomes = [false, false, true, false, false, false, false, true, false, true, true];
        let changes = outcomes.map(|passed| streak.changes(passed, if passed { 2 } else { 3 }));
        assert_eq!(changes.iter().enumerate().filter(|(_, c)| **c).map(|(at, _)| at).collect::<Vec<_>>(), [5, 10]);
    }

    #[test]
    fn a_probe_that_fails_every_second_raises_a_burst_of_events_and_then_one_a_minute() {
        let (mut streak, start) = (Streak::new(None), Instant::now());
        let raised = (0..200).filter(|second| streak.may_raise_event(start + Duration::from_secs(*second)));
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
