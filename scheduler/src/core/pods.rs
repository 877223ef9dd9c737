//! The pods that should run, and the queue of those that wait.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use mesolet_contract::Envelope;
use mesolet_daemon::Backoff;
use mesolet_pod::{Bundle, PodExt, PodUid};
use mesolet_proto::v1::AgentId;

use super::{Core, Ending, Notice, Timer};
use crate::place::{self, Explanation, Needs};

const FALSE_START_BACKOFF: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(60));

/// Explaining a pod looks at every agent.
const EXPLAIN_GAP: Duration = Duration::from_secs(1);

/// How long offers have to arrive before their absence is the explanation.
pub(super) const FIRST_OFFER_PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct Pod {
    pub(super) bundle: Bundle,
    pub(super) pinned_to: Option<AgentId>,
    /// Or why no agent could ever be given it.
    pub(super) prepared: Result<Prepared, String>,
    pub(super) rank: Rank,
    pub(super) explanation: Option<Explanation>,
    retry: Backoff,
}

pub(super) struct Prepared {
    pub(super) needs: Needs,
    pub(super) envelope: Vec<u8>,
}

/// A pod that has only one agent goes before those that could take its room there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    movable: bool,
    priority: Reverse<i32>,
    arrival: u64,
}

pub(super) fn refusal(error: mesolet_contract::Error) -> String {
    match error {
        mesolet_contract::Error::SecretRefused { .. } => format!("{error}; allow it with --allow-plaintext-secrets"),
        _ => error.to_string(),
    }
}

impl Core {
    /// Adds a pod, or changes it in place.
    pub(crate) fn upsert(&mut self, now: Instant, bundle: Bundle, pinned_to: Option<AgentId>) {
        let uid = bundle.uid().clone();
        if self.pods.get(&uid).is_some_and(|known| known.bundle == bundle) {
            return;
        }
        self.serial += 1;
        let priority = Reverse(bundle.pod().pod_spec().priority.unwrap_or(0));
        let rank = Rank { movable: pinned_to.is_none(), priority, arrival: self.serial };
        let rank = self.pods.get(&uid).map_or(rank, |known| known.rank);
        let prepared = self.prepare(&bundle);
        let pod = Pod { bundle, pinned_to, prepared, rank, explanation: None, retry: FALSE_START_BACKOFF };
        self.pods.insert(uid.clone(), pod);
        match self.task_of.get(&uid).cloned() {
            Some(task) => self.request_update(now, &task),
            None => self.enqueue(now, &uid),
        }
    }

    /// Said again, it can shorten the grace period.
    pub(crate) fn remove(&mut self, now: Instant, uid: &PodUid, grace: Option<Duration>) {
        let pod = self.forget_pod(uid);
        if let Some(task) = self.task_of.get(uid).cloned() {
            self.kill(now, &task, grace);
        } else if pod.is_some() {
            self.notices.push_back(Notice::Ended(uid.clone(), Box::new(Ending::never_launched())));
        }
    }

    pub(super) fn forget_pod(&mut self, uid: &PodUid) -> Option<Pod> {
        let pod = self.pods.remove(uid)?;
        self.queue.remove(&pod.rank);
        self.timers.cancel(&Timer::Requeue(uid.clone()));
        Some(pod)
    }

    fn prepare(&self, bundle: &Bundle) -> Result<Prepared, String> {
        let needs = Needs::of(bundle.pod(), &self.policy)?;
        let envelope = Envelope {
            bundle: bundle.clone(),
            settings: self.launching.settings.clone(),
            output_to_sandbox: self.launching.output_to_sandbox,
        };
        Ok(Prepared { needs, envelope: envelope.encode(self.policy.secrets).map_err(refusal)? })
    }

    pub(super) fn enqueue(&mut self, now: Instant, uid: &PodUid) {
        self.timers.cancel(&Timer::Requeue(uid.clone()));
        let Some(pod) = self.pods.get(uid) else { return };
        match &pod.prepared {
            Ok(_) => {
                self.queue.insert(pod.rank, uid.clone());
                self.want_offers(now);
                self.timers.set_by(Timer::Explain, now + FIRST_OFFER_PATIENCE);
            }
            Err(refusal) => {
                self.queue.remove(&pod.rank);
                self.set_explanation(uid, Explanation::refused(refusal.clone()));
            }
        }
    }

    pub(super) fn requeue_later(&mut self, now: Instant, uid: &PodUid, cause: &str) {
        let Some(pod) = self.pods.get_mut(uid) else { return };
        pod.explanation = Some(Explanation::passing(format!("its last task did not start: {cause}")));
        self.timers.set(Timer::Requeue(uid.clone()), now + pod.retry.next_delay());
    }

    pub(super) fn explain_soon(&mut self, now: Instant) {
        if !self.queue.is_empty() {
            self.timers.set_by(Timer::Explain, self.offers.explained.map_or(now, |last| last + EXPLAIN_GAP));
        }
    }

    /// Only a survey tells "busy" from "too small", so none is explained without a recent one.
    pub(super) fn explain_pending(&mut self, now: Instant) {
        if !self.connected || self.queue.is_empty() || !self.survey_is_recent(now) {
            return;
        }
        self.offers.explained = Some(now);
        for uid in self.queue.values().cloned().collect::<Vec<_>>() {
            let Some(Pod { prepared: Ok(prepared), pinned_to, .. }) = self.pods.get(&uid) else { continue };
            let agents: Vec<_> = match pinned_to {
                Some(agent) => self.agents.get(agent).into_iter().collect(),
                None => self.agents.values().collect(),
            };
            let misses = agents.into_iter().map(|agent| agent.miss(&prepared.needs, &self.policy));
            let explanation = place::explain(misses, self.surveying.complete());
            self.set_explanation(&uid, explanation);
        }
    }

    fn set_explanation(&mut self, uid: &PodUid, explanation: Explanation) {
        if let Some(pod) = self.pods.get_mut(uid).filter(|pod| pod.explanation.as_ref() != Some(&explanation)) {
            pod.explanation = Some(explanation.clone());
            self.notices.push_back(Notice::Pending(uid.clone(), pod.bundle.pod().full_name(), explanation));
        }
    }
}
