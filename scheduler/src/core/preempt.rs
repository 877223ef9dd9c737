//! Preemption, by kube-scheduler's rules: a pod that fits nowhere has pods of lower priority deleted from one agent,
//! as few and as unimportant as will do, and within their disruption budgets if there is any way.
//!
//! Only the API server's pods take part. Mesos may offer the room to another framework; the pod then tries again.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use mesolet_contract::TaskId;
use mesolet_pod::selector::Selector;
use mesolet_pod::{PodExt, PodName, PodUid};
use mesolet_proto::resources::Resources;
use mesolet_proto::v1::AgentId;

use super::agents::Agent;
use super::pods::Pod;
use super::{Core, Notice, Timer};
use crate::place::{Miss, Placer, Site};

/// The search ends when this many agents would do.
const ENOUGH: usize = 100;
/// How often a promise is looked at, and so how long it outlasts its last victim.
const CHECK: Duration = Duration::from_secs(3);
/// Beyond the victims' grace periods.
const PATIENCE: Duration = Duration::from_secs(30);

pub(super) const PROMISED: Miss = Miss::Closed("being cleared for a pod of higher priority");

pub(super) struct Budget {
    selector: Selector,
    allowed: i32,
}

/// An agent that is being cleared for a pod, and takes none of lower priority meanwhile.
pub(super) struct Promise {
    priority: i32,
    victims: Vec<PodUid>,
    until: Instant,
    cleared: bool,
}

struct Victim<'a> {
    task: &'a TaskId,
    pod: &'a Pod,
    resources: Resources,
    breaks_budget: bool,
}

impl Victim<'_> {
    fn is_leaving(&self) -> bool {
        self.pod.bundle.pod().metadata.deletion_timestamp.is_some()
    }
}

impl Agent {
    pub(super) fn is_promised_above(&self, pod: &Pod) -> bool {
        self.promise.as_ref().is_some_and(|promise| promise.priority > pod.priority())
    }
}

impl Core {
    pub(crate) fn set_budget(&mut self, name: &PodName, budget: Option<&PodDisruptionBudget>) {
        let Some(budget) = budget else { return drop(self.budgets.remove(name)) };
        let selector = Selector::new(budget.spec.as_ref().and_then(|spec| spec.selector.as_ref()));
        let allowed = budget.status.as_ref().map_or(0, |status| status.disruptions_allowed);
        self.budgets.insert(name.clone(), Budget { selector, allowed });
    }

    /// Of the pods that could be victims.
    pub(super) fn lowest_priority(&self) -> Option<i32> {
        self.task_of.keys().filter_map(|uid| self.pods.get(uid)).filter(|pod| pod.from_api).map(Pod::priority).min()
    }

    pub(super) fn preempt_for(&mut self, now: Instant, uid: &PodUid) {
        let Some(pod) = self.pods.get(uid).filter(|pod| pod.from_api && pod.nominated.is_none()) else { return };
        if pod.bundle.pod().pod_spec().preemption_policy.as_deref() == Some("Never") || self.waiting_gang(uid).is_some()
        {
            return;
        }
        // The placer is asked about pods that are borrowed from the rest of the core.
        let mut placer = std::mem::replace(&mut self.placer, Placer::new(self.policy.placement, 0));
        let agents = self.agents.iter().filter(|(id, agent)| {
            pod.pinned_to.as_ref().is_none_or(|pinned| pinned == *id)
                && agent.promise.is_none()
                && agent.blocked.is_none()
        });
        let plans = agents.filter_map(|(id, agent)| Some((id, self.victims(&mut placer, pod, id, agent)?)));
        let best = plans.take(ENOUGH).min_by_key(|(_, victims)| harm(victims)).map(|(id, victims)| {
            let grace = victims.iter().map(|it| it.pod.bundle.pod().grace_period()).max().unwrap_or_default();
            let spent: Vec<_> =
                victims.iter().filter(|it| !it.is_leaving()).flat_map(|it| self.budgets_of(it.pod)).collect();
            let spent: Vec<_> = spent.into_iter().map(|(name, _)| name.clone()).collect();
            (id.clone(), victims.iter().map(|it| it.task.uid().clone()).collect::<Vec<_>>(), grace, spent)
        });
        let priority = pod.priority();
        self.placer = placer;
        let Some((agent, victims, grace, spent)) = best else { return };
        // The next preemption comes sooner than the budgets' new status.
        spent.into_iter().for_each(|name| _ = self.budgets.entry(name).and_modify(|budget| budget.allowed -= 1));
        for victim in &victims {
            self.notices.push_back(Notice::Preempted { victim: victim.clone(), by: uid.clone(), agent: agent.clone() });
        }
        let until = now + grace.min(Duration::from_secs(3600)) + PATIENCE;
        let promise = Promise { priority, victims, until, cleared: false };
        self.agents.entry(agent.clone()).or_default().promise = Some(promise);
        self.pods.entry(uid.clone()).and_modify(|pod| pod.nominated = Some(agent.clone()));
        self.timers.set(Timer::Promise(agent.clone()), now + CHECK);
        self.notices.push_back(Notice::Nominated(uid.clone(), Some(agent)));
    }

    fn budgets_of<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = (&'a PodName, &'a Budget)> {
        let first = PodName { name: String::new(), ..pod.bundle.pod().full_name() };
        let labels = pod.bundle.pod().metadata.labels.clone().unwrap_or_default();
        let in_namespace =
            self.budgets.range(first.clone()..).take_while(move |(name, _)| name.namespace == first.namespace);
        in_namespace.filter(move |(_, budget)| budget.selector.matches(&labels))
    }

    /// Takes all pods of lower priority away, and then puts back each that can stay, the most valuable first.
    fn victims<'a>(
        &'a self,
        placer: &mut Placer,
        pod: &Pod,
        id: &AgentId,
        agent: &'a Agent,
    ) -> Option<Vec<Victim<'a>>> {
        let (needs, total, none) = (&pod.prepared.as_ref().ok()?.needs, agent.total.as_ref()?, BTreeMap::new());
        let empty = Site { tasks: &none, has_executor: true, ..agent.site() };
        let candidates = agent.tasks.keys().filter_map(|task| {
            let resident = self.pods.get(task.uid()).filter(|it| it.from_api && it.priority() < pod.priority())?;
            self.tasks.get(task).filter(|it| !it.is_silent() && it.kill.is_none())?;
            let resources = resident.prepared.as_ref().ok()?.needs.claim(&empty, total, &self.policy).ok()?.task;
            Some(Victim { task, pod: resident, resources, breaks_budget: false })
        });
        let mut victims: Vec<_> = candidates.collect();
        // What was free before the pod asked for offers, and has not been offered since, another framework has.
        let spare = agent.free.as_ref().filter(|_| agent.last_offered >= Some(pod.queued)).map(|free| free.unpack());
        let mut fits = |victims: &[Victim]| {
            let mut tasks = agent.tasks.clone();
            tasks.retain(|task, _| victims.iter().all(|victim| victim.task != task));
            let free = victims.iter().map(|it| &it.resources).chain(&spare).sum();
            let uids: Vec<_> = victims.iter().map(|it| it.task.uid().clone()).collect();
            needs.claim(&Site { tasks: &tasks, ..agent.site() }, &free, &self.policy).is_ok()
                && placer.without(&uids, |placer| placer.check(needs, id).is_ok())
        };
        if victims.is_empty() || !fits(&victims) {
            return None;
        }
        victims.sort_by_key(|it| (it.is_leaving(), it.pod.rank));
        let mut left = BTreeMap::new();
        for victim in victims.iter_mut().filter(|it| !it.is_leaving()) {
            for (name, budget) in self.budgets_of(victim.pod) {
                let allowed = left.entry(name).or_insert(budget.allowed);
                *allowed -= 1;
                victim.breaks_budget |= *allowed < 0;
            }
        }
        victims.sort_by_key(|it| (it.is_leaving(), !it.breaks_budget, Reverse(it.pod.priority())));
        let mut kept = 0;
        while kept < victims.len() {
            let spared = victims.remove(kept);
            if !fits(&victims) {
                victims.insert(kept, spared);
                kept += 1;
            }
        }
        // With no victim the pod fits as things are, and only waits for its offer.
        Some(victims).filter(|victims| !victims.is_empty())
    }

    pub(super) fn check_promise(&mut self, now: Instant, id: &AgentId) {
        let Some(promise) = self.agents.get_mut(id).and_then(|agent| agent.promise.as_mut()) else {
            // The agent has been forgotten, and its promise with it.
            return self.withdraw_nomination(now, id);
        };
        let cleared = promise.victims.iter().all(|victim| !self.task_of.contains_key(victim));
        if std::mem::replace(&mut promise.cleared, cleared) || now >= promise.until {
            self.end_promise(now, id);
            self.withdraw_nomination(now, id);
        } else {
            self.timers.set(Timer::Promise(id.clone()), now + CHECK);
        }
    }

    /// The pod for which the agent was being cleared may preempt again.
    fn withdraw_nomination(&mut self, now: Instant, id: &AgentId) {
        if let Some((uid, pod)) = self.pods.iter_mut().find(|(_, pod)| pod.nominated.as_ref() == Some(id)) {
            pod.nominated = None;
            self.notices.push_back(Notice::Nominated(uid.clone(), None));
        }
        self.timers.set_by(Timer::Explain, now + CHECK);
    }

    /// The agent was declined on behalf of the pods that it was kept from.
    pub(super) fn end_promise(&mut self, now: Instant, id: &AgentId) {
        self.agents.entry(id.clone()).and_modify(|agent| agent.promise = None);
        self.timers.cancel(&Timer::Promise(id.clone()));
        self.want_offers(now);
    }
}

/// Pods that are being deleted anyway do not count.
fn harm(victims: &[Victim]) -> (usize, Option<i32>, i64, usize) {
    let priorities = || victims.iter().filter(|it| !it.is_leaving()).map(|it| it.pod.priority());
    // Raised above zero, so that one more victim is never less harm.
    let sum = priorities().map(|priority| i64::from(priority) - i64::from(i32::MIN)).sum();
    (victims.iter().filter(|it| it.breaks_budget).count(), priorities().max(), sum, victims.len())
}
