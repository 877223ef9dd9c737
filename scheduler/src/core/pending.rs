//! Tells why pods wait, a few at a time: explaining one looks at every agent.

use std::ops::Bound;
use std::time::{Duration, Instant};

use mesolet_pod::{PodExt, PodUid};

use super::{Core, Notice, Timer};
use crate::place::{Explanation, Miss, Outlook};

const EXPLAIN_GAP: Duration = Duration::from_secs(1);
/// A round ends after so many pairs of a pod and an agent, or so many pods, so that a long queue holds no offer up.
const MOST_PAIRS: usize = 5000;
const MOST_PODS: usize = 1000;

/// How long offers have to arrive before their absence is the explanation.
pub(super) const FIRST_OFFER_PATIENCE: Duration = Duration::from_secs(2);

/// What a round has done so far.
#[derive(Default)]
struct Round {
    pairs: usize,
    /// Replicas follow one another in the queue, and wait for the same reasons.
    last: Option<(PodUid, Explanation)>,
}

impl Core {
    pub(super) fn explain_soon(&mut self, now: Instant) {
        if !self.queue.is_empty() {
            self.timers.set_by(Timer::Explain, self.offers.explained.map_or(now, |last| last + EXPLAIN_GAP));
        }
    }

    /// Only a survey tells "busy" from "too small", so none is explained without a recent one.
    pub(super) fn explain_pending(&mut self, now: Instant) {
        if !self.connected || self.queue.is_empty() || self.offers.are_unanswered() || !self.survey_is_recent(now) {
            return;
        }
        self.offers.explained = Some(now);
        let (lowest, mut round) = (self.lowest_priority(), Round::default());
        let from = self.offers.unexplained.take().map_or(Bound::Unbounded, Bound::Included);
        let waiting = self.queue.range((from, Bound::Unbounded)).take(MOST_PODS + 1);
        for (done, (rank, uid)) in
            Vec::from_iter(waiting.map(|(rank, uid)| (*rank, uid.clone()))).into_iter().enumerate()
        {
            round.last.take_if(|(last, _)| !self.are_alike(last, &uid));
            if done == MOST_PODS || (round.pairs >= MOST_PAIRS && round.last.is_none()) {
                self.offers.unexplained = Some(rank);
                return self.timers.set_by(Timer::Explain, now + EXPLAIN_GAP / 4);
            }
            self.explain_one(now, &uid, lowest, &mut round);
        }
    }

    /// `lowest` is the priority of the least of the pods that it could preempt.
    fn explain_one(&mut self, now: Instant, uid: &PodUid, lowest: Option<i32>, round: &mut Round) -> Option<()> {
        let pod = self.pods.get(uid)?;
        let settled = pod.asked.max(self.offers.since.unwrap_or(now)) + FIRST_OFFER_PATIENCE;
        let (priority, agents) = (pod.priority(), if pod.pinned_to.is_some() { 1 } else { self.agents.len() });
        if now < settled {
            let (looked_at, awaits_offers) = match &round.last {
                Some((_, shared)) => (0, shared.misses.iter().any(|(_, miss)| *miss == Miss::NotOffered)),
                None => self.search_for_unoffered(uid)?,
            };
            round.pairs += looked_at;
            if awaits_offers {
                self.timers.set_by(Timer::Explain, settled);
                return None;
            }
        }
        let mut explanation = match round.last.take() {
            Some((_, explanation)) => explanation,
            None => self.explain(uid).inspect(|_| round.pairs += agents)?,
        };
        round.last = Some((uid.clone(), explanation.clone()));
        let outranks = lowest.is_some_and(|lowest| lowest < priority) && explanation.outlook != Outlook::Never;
        if now < settled && outranks {
            self.timers.set_by(Timer::Explain, settled);
            return None;
        }
        if let Some(message) = self.gang_reason(uid).filter(|_| explanation.outlook != Outlook::Never) {
            explanation = Explanation::passing(message);
        }
        self.set_explanation(uid, explanation);
        if outranks {
            self.preempt_for(now, uid);
            (round.pairs, round.last) = (round.pairs + agents, None);
        }
        Some(())
    }

    fn are_alike(&self, one: &PodUid, other: &PodUid) -> bool {
        let traits = |uid| {
            let pod = self.pods.get(uid).filter(|_| self.seats.agent_of(uid).is_none())?;
            Some((&pod.prepared.as_ref().ok()?.needs, &pod.pinned_to, pod.priority()))
        };
        traits(one).is_some_and(|one| Some(one) == traits(other))
    }

    pub(super) fn set_explanation(&mut self, uid: &PodUid, explanation: Explanation) {
        if let Some(pod) = self.pods.get_mut(uid).filter(|pod| pod.explanation.as_ref() != Some(&explanation)) {
            pod.explanation = Some(explanation.clone());
            self.notices.push_back(Notice::Pending(uid.clone(), pod.bundle.pod().full_name(), explanation));
        }
    }
}
