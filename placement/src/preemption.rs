//! Preemption, by kube-scheduler's rules. A pod that fits nowhere has pods of lower priority deleted from one node: as
//! few and as unimportant as possible, and within their disruption budgets if there is any way.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use mesolet_pod::selector::Selector;
use mesolet_pod::{NamespacedName, PodExt, PodUid};

use crate::placer::DryRun;
use crate::pod::PodInfo;

/// The search stops when preemption would work on this many nodes.
const CANDIDATES_TO_FIND: usize = 100;

/// A pod of lower priority than the preemptor.
pub struct Victim<'a, R> {
    pub uid: &'a PodUid,
    pub pod: &'a Pod,
    pub priority: i32,
    /// The resources that deleting the pod frees. Only the caller's `has_room` reads them.
    pub resources: R,
}

impl<R> Victim<'_, R> {
    fn is_terminating(&self) -> bool {
        self.pod.metadata.deletion_timestamp.is_some()
    }
}

/// The node to nominate, and the pods to delete from it.
pub struct Preemption<Id> {
    pub agent: Id,
    pub victims: Vec<PodUid>,
    /// The longest of the victims' grace periods.
    pub grace: Duration,
    /// The PodDisruptionBudgets that select the victims, each repeated for every victim that it selects.
    budgets: Vec<NamespacedName>,
    /// Budget violations, the highest priority, the sum of priorities, and the number of victims. Lower is better.
    /// Terminating pods count only in the number.
    cost: (usize, Option<i32>, i64, usize),
}

impl<Id: Ord + Clone> Preemption<Id> {
    pub fn least_harmful(candidates: impl Iterator<Item = Self>) -> Option<Self> {
        candidates.take(CANDIDATES_TO_FIND).min_by_key(|candidate| candidate.cost)
    }

    /// Removes all `victims`, which come with the most important first, and then reprieves each one that can stay.
    /// `has_room` says whether the preemptor has its resources once the given victims are gone.
    pub fn on_node<R>(
        dry_run: &mut DryRun<Id>,
        budgets: &DisruptionBudgets,
        preemptor: &PodInfo,
        agent: &Id,
        mut victims: Vec<Victim<R>>,
        has_room: impl Fn(&[Victim<R>]) -> bool,
    ) -> Option<Self> {
        let mut fits_without = |gone: &[Victim<R>]| {
            has_room(gone) && dry_run.without(gone.iter().map(|it| it.uid)).filters(preemptor).check(agent).is_ok()
        };
        if victims.is_empty() || !fits_without(&victims) {
            return None;
        }
        let violating = budgets.violated_by(&victims);
        victims.sort_by_key(|it| (it.is_terminating(), !violating.contains(&it.uid), Reverse(it.priority)));
        let mut confirmed = 0;
        while confirmed < victims.len() {
            let reprieved = victims.remove(confirmed);
            if !fits_without(&victims) {
                victims.insert(confirmed, reprieved);
                confirmed += 1;
            }
        }
        // With no victim the pod fits as things are, and only waits for an offer.
        let grace = victims.iter().map(|it| it.pod.grace_period()).max()?;
        let disrupted = || victims.iter().filter(|it| !it.is_terminating());
        let budgets = disrupted().flat_map(|it| budgets.selecting(it.pod)).map(|(name, _)| name.clone()).collect();
        let violations = victims.iter().filter(|it| violating.contains(&it.uid)).count();
        // Each priority is shifted above zero, so that one more victim never lowers the sum.
        let priority_sum = disrupted().map(|it| i64::from(it.priority) - i64::from(i32::MIN)).sum();
        let cost = (violations, disrupted().map(|it| it.priority).max(), priority_sum, victims.len());
        let victims = victims.iter().map(|it| it.uid.clone()).collect();
        Some(Self { agent: agent.clone(), victims, grace, budgets, cost })
    }
}

/// The cluster's PodDisruptionBudgets.
#[derive(Default)]
pub struct DisruptionBudgets(BTreeMap<NamespacedName, Budget>);

struct Budget {
    selector: Selector,
    disruptions_allowed: i32,
}

impl DisruptionBudgets {
    pub fn set(&mut self, name: &NamespacedName, budget: Option<&PodDisruptionBudget>) {
        let Some(budget) = budget else { return drop(self.0.remove(name)) };
        let selector = Selector::new(budget.spec.as_ref().and_then(|spec| spec.selector.as_ref()));
        let disruptions_allowed = budget.status.as_ref().map_or(0, |status| status.disruptions_allowed);
        self.0.insert(name.clone(), Budget { selector, disruptions_allowed });
    }

    /// Counts a preemption against its budgets, since the next one may come before their new status.
    pub fn charge<Id>(&mut self, preemption: &Preemption<Id>) {
        for name in &preemption.budgets {
            self.0.entry(name.clone()).and_modify(|budget| budget.disruptions_allowed -= 1);
        }
    }

    fn selecting<'a>(&'a self, pod: &Pod) -> impl Iterator<Item = (&'a NamespacedName, &'a Budget)> + use<'a> {
        let first = NamespacedName { name: String::new(), ..pod.full_name() };
        let labels = pod.metadata.labels.clone().unwrap_or_default();
        let in_namespace = self.0.range(first.clone()..).take_while(move |(name, _)| name.namespace == first.namespace);
        in_namespace.filter(move |(_, budget)| budget.selector.matches(&labels))
    }

    /// The victims for which some budget has no disruption left, if all are deleted in this order.
    fn violated_by<'a, R>(&self, victims: &[Victim<'a, R>]) -> Vec<&'a PodUid> {
        let (mut remaining, mut violating) = (BTreeMap::new(), Vec::new());
        for victim in victims.iter().filter(|it| !it.is_terminating()) {
            for (name, budget) in self.selecting(victim.pod) {
                let allowed = remaining.entry(name).or_insert(budget.disruptions_allowed);
                *allowed -= 1;
                if *allowed < 0 {
                    violating.push(victim.uid);
                }
            }
        }
        violating
    }
}
