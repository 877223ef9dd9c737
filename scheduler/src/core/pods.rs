//! The pods that should run, and the queue of those that wait.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1 as api;
use mesolet_contract::Envelope;
use mesolet_daemon::Backoff;
use mesolet_pod::{Bundle, PodExt, PodUid, support};
use mesolet_proto::v1::AgentId;

use super::gangs;
use super::pending::FIRST_OFFER_PATIENCE;
use super::{Core, Ending, Notice, Timer};
use crate::place::{Explanation, Needs};

const FALSE_START_BACKOFF: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(60));

pub(super) struct Pod {
    pub(super) bundle: Bundle,
    pub(super) pinned_to: Option<AgentId>,
    /// Or why no agent could ever be given it.
    pub(super) prepared: Result<Prepared, String>,
    pub(super) rank: Rank,
    pub(super) explanation: Option<Explanation>,
    /// Its executor waits for the bind, and learns of changes from the API server.
    pub(super) from_api: bool,
    /// The agent that is being cleared for it.
    pub(super) nominated: Option<AgentId>,
    pub(super) queued: Instant,
    /// When offers were, or will be, asked for on its behalf.
    pub(super) asked: Instant,
    retry: Backoff,
}

impl Pod {
    pub(super) fn priority(&self) -> i32 {
        self.rank.priority.0
    }
}

pub(super) struct Prepared {
    pub(super) needs: Needs,
    pub(super) gang: Option<gangs::Membership>,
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
        self.put(now, bundle, pinned_to, false);
    }

    pub(crate) fn upsert_from_api(&mut self, now: Instant, bundle: Bundle, pinned_to: Option<AgentId>) {
        self.put(now, bundle, pinned_to, true);
    }

    fn put(&mut self, now: Instant, bundle: Bundle, pinned_to: Option<AgentId>, from_api: bool) {
        let uid = bundle.uid().clone();
        let unchanged = self.pods.get(&uid).is_some_and(|known| known.bundle == bundle && known.pinned_to == pinned_to);
        if unchanged || (!from_api && self.ended_untold.contains(&uid)) {
            return;
        }
        self.serial += 1;
        self.leave_gang(&uid);
        let priority = Reverse(bundle.pod().pod_spec().priority.unwrap_or(0));
        let prepared = self.prepare(&bundle, from_api);
        let movable = pinned_to.is_none() && !prepared.as_ref().is_ok_and(|it| it.needs.is_tied());
        let rank = Rank { movable, priority, arrival: self.serial };
        let (rank, nominated) = self.pods.get(&uid).map_or((rank, None), |known| (known.rank, known.nominated.clone()));
        let (queued, retry) = (now, FALSE_START_BACKOFF);
        let pod = Pod {
            bundle,
            pinned_to,
            prepared,
            rank,
            explanation: None,
            from_api,
            nominated,
            queued,
            asked: now,
            retry,
        };
        self.pods.insert(uid.clone(), pod);
        self.join_gang(&uid);
        self.count_resident(&uid);
        match self.task_of.get(&uid).cloned() {
            Some(_) if from_api => {}
            Some(task) => self.request_update(now, &task),
            None => self.enqueue(now, &uid),
        }
    }

    /// Takes a version of a pod that differs only in its status, so that the earlier one need not be kept.
    pub(crate) fn refresh(&mut self, bundle: Bundle) {
        if let Some(pod) = self.pods.get_mut(bundle.uid()) {
            pod.bundle = bundle;
        }
    }

    /// Said again, it can shorten the grace period.
    pub(crate) fn remove(&mut self, now: Instant, uid: &PodUid, grace: Option<Duration>) {
        let pod = self.forget_pod(uid);
        if let Some(agent) = pod.as_ref().and_then(|pod| pod.nominated.as_ref()) {
            self.end_promise(now, agent);
        }
        if let Some(task) = self.task_of.get(uid).cloned() {
            self.kill(now, &task, grace);
        } else if pod.is_some() {
            self.notices.push_back(Notice::Ended(uid.clone(), Box::new(Ending::never_launched())));
        }
    }

    pub(super) fn forget_pod(&mut self, uid: &PodUid) -> Option<Pod> {
        self.leave_gang(uid);
        let pod = self.pods.remove(uid)?;
        self.count_resident(uid);
        self.queue.remove(&pod.rank);
        self.timers.cancel(&Timer::Requeue(uid.clone()));
        Some(pod)
    }

    fn prepare(&self, bundle: &Bundle, from_api: bool) -> Result<Prepared, String> {
        let (needs, gang) = (Needs::of(bundle.pod(), &self.policy)?, gangs::Membership::of(bundle.pod())?);
        if from_api && self.task_of.get(bundle.uid()).is_some_and(|task| self.has_started(task)) {
            return Ok(Prepared { needs, gang, envelope: Vec::new() });
        }
        // Left to the kubelet, such a pod would fail, and its controller would make one after another.
        if let Some(problem) = from_api.then(|| support::review_admitted(bundle.pod()).refusals.pop()).flatten() {
            return Err(problem.to_string());
        }
        let sent = api::Pod { metadata: bundle.pod().metadata.clone(), spec: bundle.pod().spec.clone(), status: None };
        let envelope = Envelope {
            bundle: Bundle::new(bundle.uid().clone(), sent, (**bundle.companions()).clone()),
            settings: self.launching.settings.clone(),
            output_to_sandbox: self.launching.output_to_sandbox,
            bound_by_api: from_api,
        };
        Ok(Prepared { needs, gang, envelope: envelope.encode(self.policy.secrets).map_err(refusal)? })
    }

    pub(super) fn enqueue(&mut self, now: Instant, uid: &PodUid) {
        self.timers.cancel(&Timer::Requeue(uid.clone()));
        let Some(pod) = self.pods.get_mut(uid) else { return };
        match &pod.prepared {
            Ok(_) => {
                (pod.queued, pod.asked) = (now, self.offers.next_revival(now));
                self.offers.reconsider();
                self.queue.insert(pod.rank, uid.clone());
                self.timers.set_by(Timer::Explain, pod.asked + FIRST_OFFER_PATIENCE);
                self.want_offers(now);
            }
            Err(refusal) => {
                self.queue.remove(&pod.rank);
                let explanation = Explanation::refused(refusal.clone());
                self.set_explanation(uid, explanation);
            }
        }
    }

    pub(super) fn requeue_later(&mut self, now: Instant, uid: &PodUid, cause: &str) {
        let Some(pod) = self.pods.get_mut(uid) else { return };
        pod.explanation = Some(Explanation::passing(format!("its last task did not start: {cause}")));
        self.timers.set(Timer::Requeue(uid.clone()), now + pod.retry.next_delay());
    }
}
