//! The core's side of placement: it asks the placer, and keeps it in step with agents and tasks.

use std::collections::BTreeMap;
use std::time::Instant;

use mesolet_pod::PodUid;
use mesolet_proto::v1::AgentId;

use super::Core;
use super::agents::Agent;
use super::offers::Lot;
use super::pods::Pod;
use super::preempt::PROMISED;
use crate::Policy;
use crate::place::{self, Choice, Explanation, Fit, Judge, Miss, Needs, Placer};

pub(super) fn placer(policy: &Policy) -> Placer {
    Placer::new(policy.placement, policy.max_pods)
}

impl Core {
    /// For telling it what only an API server knows. [`Core::advance`] acts on that.
    pub(crate) fn placer(&mut self) -> &mut Placer {
        &mut self.placer
    }

    pub(super) fn choose(&mut self, now: Instant, uid: &PodUid, lots: &BTreeMap<AgentId, Lot>) -> Option<Choice> {
        let pod @ Pod { prepared: Ok(prepared), pinned_to, .. } = self.pods.get(uid)? else { return None };
        let claim = |id: &AgentId, lot: &Lot| {
            let agent = self.agents.get(id)?;
            let claim = prepared.needs.claim(&agent.site(), &lot.free, &self.policy).ok()?;
            let has_port =
                agent.executor.is_some() || self.membership.as_ref().is_none_or(|it| it.has_port(&claim.rest));
            (has_port && self.seats.allow(uid, id, &claim.rest)).then_some(claim)
        };
        // For a pod that needs only amounts, `claim` must pass wherever this does. An agent whose offer has no port for
        // a new executor is blocked.
        let fit = |id: &AgentId, lot: &Lot| {
            let agent = self.agents.get(id).filter(|agent| agent.blocked.is_none() && !agent.is_promised_above(pod))?;
            let usage = prepared.needs.weigh(&agent.site(), &lot.free)?;
            (!self.seats.has_any_on(id) || claim(id, lot).is_some())
                .then_some(Fit { usage, demerits: agent.false_starts })
        };
        let choose = |placer: &mut Placer| placer.choose(&prepared.needs, pinned_to.as_ref(), lots, fit, claim);
        let choice = self.placer.without(std::slice::from_ref(uid), choose)?;
        if let Choice::Bind(agent, claim, _) = &choice {
            self.seat(now, uid, agent.clone(), claim.task.clone());
        }
        Some(choice)
    }

    /// Why no agent has taken the pod.
    pub(crate) fn explain(&mut self, uid: &PodUid) -> Option<Explanation> {
        self.with_misses(uid, |misses, complete| place::explain(misses, complete))
    }

    /// Looks for an agent that has given no offer to judge the pod by. Gives how many it passed, and if it found one.
    pub(super) fn search_for_unoffered(&mut self, uid: &PodUid) -> Option<(usize, bool)> {
        self.with_misses(uid, |mut misses, _| {
            let mut passed = 0;
            let found = (&mut misses).inspect(|_| passed += 1).any(|miss| miss == Miss::NotOffered);
            (passed, found)
        })
    }

    /// `read` gets a miss for each agent, and whether the master has no others.
    fn with_misses<T>(
        &mut self,
        uid: &PodUid,
        read: impl FnOnce(&mut dyn Iterator<Item = Miss>, bool) -> T,
    ) -> Option<T> {
        let pod @ Pod { prepared: Ok(prepared), pinned_to, .. } = self.pods.get(uid)? else { return None };
        let agents = match pinned_to {
            Some(agent) => self.agents.range(agent..=agent),
            None => self.agents.range::<AgentId, _>(..),
        };
        self.placer.without(std::slice::from_ref(uid), |placer| {
            let judge = placer.judge(&prepared.needs);
            let mut misses = agents.map(|(id, agent)| match agent.miss(id, &judge, &prepared.needs, &self.policy) {
                Miss::NotOffered if agent.is_promised_above(pod) => PROMISED,
                miss => miss,
            });
            Some(read(&mut misses, self.surveying.complete()))
        })
    }

    /// A pod counts on its agent from its seating or its launch until its task has ended.
    pub(super) fn count_resident(&mut self, uid: &PodUid) {
        if self.task_of.contains_key(uid) || !self.pods.contains_key(uid) {
            self.unseat(uid);
        }
        let task = self.task_of.get(uid).and_then(|id| self.tasks.get(id));
        match (task.map(|task| &task.launch.agent).or(self.seats.agent_of(uid)), self.pods.get(uid)) {
            (Some(agent), Some(pod)) => self.placer.put_pod(agent, &pod.bundle),
            (Some(_), None) => self.placer.mark_leaving(uid),
            (None, _) => self.placer.remove_pod(uid),
        }
    }
}

impl Agent {
    /// What would last comes before what may pass.
    fn miss(&self, id: &AgentId, judge: &Judge, needs: &Needs, policy: &Policy) -> Miss {
        let by_rules = judge.check(id).err();
        let lasting = by_rules.clone().filter(|miss| !miss.is_about_pods());
        let by_size = || needs.check_agent(&self.site(), policy).err();
        let by_last_offer = || {
            needs.claim(&self.site(), &self.free.as_ref()?.unpack(), policy).and_then(|it| judge.take_disks(it)).err()
        };
        let passing = || by_rules.or_else(|| self.blocked.clone()).or_else(by_last_offer);
        lasting.or_else(by_size).or_else(passing).unwrap_or(Miss::NotOffered)
    }
}
