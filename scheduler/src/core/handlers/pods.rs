//! Pods that are added, changed or removed, and pods that stay pending.

use std::time::{Duration, Instant};

use mesolet_contract::{Request, StatusUpdate};
use mesolet_pod::{PodBundle, PodUid};
use mesolet_proto::v1::{AgentId, TaskState};

use crate::core::explain::OFFER_TIMEOUT;
use crate::core::queue::PreparedPod;
use crate::core::{Core, Timer};

impl Core {
    /// Adds the pod of a manifest, or changes it in place.
    pub(crate) fn upsert_from_manifest(&mut self, now: Instant, bundle: PodBundle, pinned_to: Option<AgentId>) {
        // The pod may have ended without the caller having polled `Notice::Ended` yet. It must not run again.
        if !self.out.has_unpolled_end(bundle.uid()) {
            self.upsert_pod(now, bundle, pinned_to, false);
        }
    }

    pub(crate) fn upsert_from_api(&mut self, now: Instant, bundle: PodBundle, pinned_to: Option<AgentId>) {
        self.upsert_pod(now, bundle, pinned_to, true);
    }

    fn upsert_pod(&mut self, now: Instant, bundle: PodBundle, pinned_to: Option<AgentId>, from_api: bool) {
        let uid = bundle.uid().clone();
        if let Some(known) = self.pods.get(&uid) {
            if known.bundle == bundle && known.pinned_to == pinned_to {
                return;
            }
            self.gangs.remove_member(known, &mut self.out);
        }
        let started = self.tasks.of_pod(&uid).is_some_and(|task| task.launch.started);
        let prepared = PreparedPod::new(&bundle, from_api, started, &self.policy, &self.launch_config);
        let pod = self.pods.insert(now, bundle.clone(), from_api, pinned_to, prepared);
        self.gangs.add_member(pod);
        self.sync_placer(&uid);
        match self.tasks.id_of_pod(&uid).cloned() {
            None => self.enqueue(now, &uid),
            Some(task) if !from_api => {
                // The generation, in the top 24 bits, keeps revisions rising from one scheduler to the next.
                let revision = (self.launch_config.settings.generation << 40) + self.pods.revision;
                self.tasks.update(now, &task, Request::Update { task: task.clone(), revision, bundle }, &mut self.out);
            }
            Some(_) => {}
        }
    }

    /// Takes a version of a pod that differs only in its status, so that the earlier version can be freed.
    pub(crate) fn update_pod_status(&mut self, bundle: PodBundle) {
        self.pods.replace_bundle(bundle);
    }

    /// Removes a pod, and kills its task. A second call can shorten the grace period.
    pub(crate) fn remove_pod(&mut self, now: Instant, uid: &PodUid, grace: Option<Duration>) {
        let was_nominated = self.nominations.end(uid, &mut self.out);
        let existed = self.forget_pod(uid);
        if was_nominated {
            self.request_offers(now);
        }
        if let Some(task) = self.tasks.id_of_pod(uid).cloned() {
            self.tasks.kill(now, &task, grace, &mut self.out);
        } else if existed {
            let last = StatusUpdate::new(TaskState::TaskKilled, "it was removed before it had a task");
            self.out.notify_ended(uid, None, last);
        }
    }

    /// Returns whether the pod was known.
    pub(super) fn forget_pod(&mut self, uid: &PodUid) -> bool {
        let Some(pod) = self.pods.remove(uid, &mut self.out) else { return false };
        self.gangs.remove_member(&pod, &mut self.out);
        self.nominations.forget_pod(uid);
        self.sync_placer(uid);
        true
    }

    pub(in crate::core) fn enqueue(&mut self, now: Instant, uid: &PodUid) {
        let next_revive = self.offers.reviver.next_revive(now);
        if self.admit(now, uid) && self.pods.enqueue(now, uid, next_revive, &mut self.out) {
            self.out.timers.set_no_later_than(Timer::Explain, next_revive + OFFER_TIMEOUT);
            self.request_offers(now);
        }
    }

    /// Tells the placer where a pod is. A pod counts on its agent from when it is assumed or launched until its task ends.
    pub(super) fn sync_placer(&mut self, uid: &PodUid) {
        if let Some(request) = self.pods.get(uid).and_then(|pod| pod.request()) {
            self.tasks.assume_size(uid, request.size());
        }
        let (pod, task) = (self.pods.get(uid), self.tasks.of_pod(uid));
        if (task.is_some() || pod.is_none()) && self.assumed.remove(uid) {
            self.out.timers.cancel(&Timer::AssumedPod(uid.clone()));
        }
        match (task.map(|task| &task.launch.agent).or(self.assumed.agent_of(uid)), pod) {
            (Some(agent), Some(pod)) => self.placer.set_pod(uid, agent, pod.info.clone()),
            (Some(_), None) => self.placer.mark_terminating(uid),
            (None, _) => self.placer.remove_pod(uid),
        }
    }

    pub(in crate::core) fn handle_assumed_pod_timeout(&mut self, now: Instant, uid: &PodUid) {
        self.assumed.remove(uid);
        self.sync_placer(uid);
        self.request_offers(now);
    }

    /// Explains pending pods, and preempts for those that it would help.
    pub(in crate::core) fn explain_pending_pods(&mut self, now: Instant) {
        if !self.out.connected || !self.pods.has_waiting() || self.offers.is_cycle_due() {
            return;
        }
        // Telling a busy agent from one that is too small needs its total resources, which only the list has.
        if !self.listing_schedule.is_fresh(now) {
            return self.request_agent_list(now);
        }
        let mut round = self.explainer.begin_round(now, &self.pods, &self.tasks);
        while let Some((uid, explanation, try_preemption)) = round.next(now, self.planner()) {
            self.pods.set_explanation(&uid, explanation, &mut self.out);
            if try_preemption && let Some((plan, pod)) = self.planner().plan_preemption(&uid).zip(self.pods.get(&uid)) {
                self.budgets.charge(&plan);
                self.nominations.nominate(now, pod, plan, &mut self.out);
            }
        }
        self.explainer.finish_round(now, round, &mut self.out);
    }

    pub(in crate::core) fn handle_nomination_timer(&mut self, now: Instant, agent: &AgentId) {
        // The agent's offers were declined on behalf of the pods that the nomination kept out.
        if self.nominations.handle_timer(now, agent, &self.tasks, &mut self.out) {
            self.request_readmission(agent);
            self.request_offers(now);
        }
    }
}
