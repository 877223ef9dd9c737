//! When to work out why pods are pending. Explaining one pod looks at every agent, so it is done in bounded rounds.

use std::ops::Bound::{self, Excluded, Included, Unbounded};
use std::time::{Duration, Instant};

use mesolet_placement::{Blocker, Explanation, Outlook, UnschedulableReason};
use mesolet_pod::PodUid;

use super::outbox::{Outbox, Timer};
use super::planner::{OfferPlanner, PlannerInput};
use super::queue::{PodEntry, PodQueue, Rank};
use super::tasks::TaskTable;

const ROUND_INTERVAL: Duration = Duration::from_secs(1);
/// A round ends after this many checks of a pod against an agent, or this many pods, so that it delays no offer.
const MAX_CHECKS: usize = 5000;
const MAX_PODS: usize = 1000;
/// How long offers have to arrive before their absence is the explanation.
pub(super) const OFFER_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Explainer {
    subscribed_at: Option<Instant>,
    last_round: Option<Instant>,
    /// The first pod that the last round did not reach.
    resume_from: Option<Rank>,
}

impl Explainer {
    pub(super) fn handle_subscribed(&mut self, now: Instant, out: &mut Outbox) {
        *self = Self { subscribed_at: Some(now), ..Self::default() };
        out.timers.set(Timer::Explain, now + OFFER_TIMEOUT);
    }

    pub(super) fn request_round(&self, now: Instant, pods: &PodQueue, out: &mut Outbox) {
        if pods.has_waiting() {
            out.timers.set_no_later_than(Timer::Explain, self.last_round.map_or(now, |last| last + ROUND_INTERVAL));
        }
    }

    pub(super) fn begin_round(&mut self, now: Instant, pods: &PodQueue, tasks: &TaskTable) -> Round {
        self.last_round = Some(now);
        let running = tasks.pods_with_tasks().filter_map(|uid| pods.get(uid));
        let lowest_priority = running.filter(|pod| pod.from_api).map(PodEntry::priority).min();
        let start = self.resume_from.take().map(Included);
        Round { subscribed_at: self.subscribed_at, lowest_priority, start, ..Round::default() }
    }

    pub(super) fn finish_round(&mut self, now: Instant, round: Round, out: &mut Outbox) {
        self.resume_from = round.cut_short_at;
        let resume_at = round.cut_short_at.map(|_| now + ROUND_INTERVAL / 4);
        for time in [resume_at, round.offers_due].into_iter().flatten() {
            out.timers.set_no_later_than(Timer::Explain, time);
        }
    }
}

/// One pass over the queue.
#[derive(Default)]
pub(super) struct Round {
    subscribed_at: Option<Instant>,
    /// The lowest priority among the pods that can be preempted.
    lowest_priority: Option<i32>,
    /// Where the rest of the queue begins.
    start: Option<Bound<Rank>>,
    pods: usize,
    checks: usize,
    /// Replicas follow one another in the queue, and share one explanation.
    previous: Option<(PodUid, Explanation)>,
    cut_short_at: Option<Rank>,
    /// The earliest time at which a pod that was skipped, since its offers may still come, can be explained.
    offers_due: Option<Instant>,
}

/// A pod's explanation, and whether it might fit if pods of lower priority were deleted.
type ExplainedPod = (PodUid, Explanation, bool);

impl Round {
    /// Explains the next pod for which that is possible. `None` ends the round.
    pub(super) fn next(&mut self, now: Instant, mut planner: OfferPlanner) -> Option<ExplainedPod> {
        let state = planner.state;
        for pod in state.pods.waiting((self.start.unwrap_or(Unbounded), Unbounded)) {
            self.previous.take_if(|(previous, _)| !are_equivalent(state, previous, pod));
            if self.pods == MAX_PODS || (self.checks >= MAX_CHECKS && self.previous.is_none()) {
                self.cut_short_at = Some(pod.rank);
                break;
            }
            self.start = Some(Excluded(pod.rank));
            self.pods += 1;
            if let Some(explained) = self.explain(now, &mut planner, pod) {
                return Some(explained);
            }
        }
        None
    }

    fn explain(&mut self, now: Instant, planner: &mut OfferPlanner, pod: &PodEntry) -> Option<ExplainedPod> {
        let (state, uid) = (planner.state, pod.bundle.uid());
        let agent_count = if pod.pinned_to.is_some() { 1 } else { state.agents.len() };
        let offers_due = pod.offers_requested_at.max(self.subscribed_at.unwrap_or(now)) + OFFER_TIMEOUT;
        let offers_may_come = now < offers_due;
        if offers_may_come && self.awaits_an_offer(planner, pod)? {
            return self.postpone(offers_due);
        }
        let mut explanation = match self.previous.take() {
            Some((_, shared)) => shared,
            None => planner.explain(pod).inspect(|_| self.checks += agent_count)?,
        };
        self.previous = Some((uid.clone(), explanation.clone()));
        let can_ever_fit = explanation.outlook != Outlook::Never;
        let try_preemption = can_ever_fit && self.lowest_priority.is_some_and(|lowest| lowest < pod.priority());
        if try_preemption && offers_may_come {
            return self.postpone(offers_due);
        }
        if can_ever_fit && let Some(message) = state.gangs.explain(pod, state.pods, state.tasks) {
            explanation = Explanation { blocker: Some(Blocker::Gang), ..Explanation::waiting(message) };
        }
        if try_preemption {
            // Preemption looks at every agent too, and changes the next pod's reasons.
            self.checks += agent_count;
            self.previous = None;
        }
        Some((uid.clone(), explanation, try_preemption))
    }

    /// Whether some agent might take the pod, but has not been offered.
    fn awaits_an_offer(&mut self, planner: &mut OfferPlanner, pod: &PodEntry) -> Option<bool> {
        let not_offered = |reason: &UnschedulableReason| *reason == UnschedulableReason::NotOffered;
        if let Some((_, shared)) = &self.previous {
            return Some(shared.reasons.iter().any(|(_, reason)| not_offered(reason)));
        }
        planner.with_reasons(pod, |reasons| reasons.inspect(|_| self.checks += 1).any(|reason| not_offered(&reason)))
    }

    fn postpone(&mut self, until: Instant) -> Option<ExplainedPod> {
        self.offers_due = Some(self.offers_due.map_or(until, |earlier| earlier.min(until)));
        None
    }
}

/// Whether two pods are pending for the same reasons.
fn are_equivalent(state: PlannerInput, one: &PodUid, other: &PodEntry) -> bool {
    let Some(one) = state.pods.get(one) else { return false };
    [one, other].iter().all(|pod| state.assumed.agent_of(pod.bundle.uid()).is_none())
        && (&one.info, one.request(), &one.pinned_to, one.priority())
            == (&other.info, other.request(), &other.pinned_to, other.priority())
}
