//! Preemption, by kube-scheduler's rules. A pod that fits nowhere has pods of lower priority deleted from one node: as
//! few and as unimportant as possible, and within their disruption budgets if there is any way.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use mesolet_pod::selector::Selector;
use mesolet_pod::{PodExt, PodName, PodUid};

use crate::dry_run::DryRun;
use crate::pod::PodInfo;

/// The search stops when preemption would work on this many nodes.
const CANDIDATES_TO_FIND: usize = 100;

/// A pod of lower priority than the preemptor.
pub struct Victim<'a, R> {
    pub uid: &'a PodUid,
    pub pod: &'a Pod,
    pub priority: i32,
    /// What deleting the pod frees, in the caller's terms.
    pub resources: R,
}

impl<R> Victim<'_, R> {
    fn is_terminating(&self) -> bool {
        self.pod.metadata.deletion_timestamp.is_some()
    }
}

/// A node on which preemption may be tried.
pub struct Candidate<'a, Id, R, F> {
    pub agent: &'a Id,
    /// Every pod there that may be preempted, the most important first.
    pub victims: Vec<Victim<'a, R>>,
    /// Whether the preemptor has its resources once the given victims are gone.
    pub has_room: F,
}

/// The node to nominate, and the pods to delete from it.
pub struct Preemption<'a, Id, R> {
    pub agent: &'a Id,
    pub victims: Vec<Victim<'a, R>>,
    /// The budget of each disruption, for [`DisruptionBudgets::charge`].
    pub budgets: Vec<PodName>,
    budget_violations: usize,
}

impl<Id, R> Preemption<'_, Id, R> {
    /// Lower is better. Pods that are being deleted anyway count only in the last place.
    fn cost(&self) -> (usize, Option<i32>, i64, usize) {
        let priorities = || self.victims.iter().filter(|it| !it.is_terminating()).map(|it| it.priority);
        // Each priority is shifted above zero, so that one more victim never lowers the sum.
        let sum = priorities().map(|priority| i64::from(priority) - i64::from(i32::MIN)).sum();
        (self.budget_violations, priorities().max(), sum, self.victims.len())
    }
}

/// Picks the candidate on which preemption does the least harm.
pub fn plan_preemption<'a, Id: Ord + Clone, R, F: Fn(&[Victim<R>]) -> bool>(
    cluster: &mut DryRun<Id>,
    budgets: &DisruptionBudgets,
    preemptor: &PodInfo,
    candidates: impl Iterator<Item = Candidate<'a, Id, R, F>>,
) -> Option<Preemption<'a, Id, R>> {
    let possible = candidates.filter_map(|candidate| select_victims(cluster, budgets, preemptor, candidate));
    possible.take(CANDIDATES_TO_FIND).min_by_key(Preemption::cost)
}

/// Removes every possible victim, and then reprieves each one that can stay, the most valuable first.
fn select_victims<'a, Id: Ord + Clone, R, F: Fn(&[Victim<R>]) -> bool>(
    cluster: &mut DryRun<Id>,
    budgets: &DisruptionBudgets,
    preemptor: &PodInfo,
    Candidate { agent, mut victims, has_room }: Candidate<'a, Id, R, F>,
) -> Option<Preemption<'a, Id, R>> {
    let mut fits_without = |victims: &[Victim<R>]| {
        has_room(victims) && cluster.without(victims.iter().map(|it| it.uid)).filters(preemptor).check(agent).is_ok()
    };
    if victims.is_empty() || !fits_without(&victims) {
        return None;
    }
    let violating = budgets.violated_by(&victims);
    victims.sort_by_key(|it| (it.is_terminating(), !violating.contains(&it.uid), Reverse(it.priority)));
    let mut needed = 0;
    while needed < victims.len() {
        let reprieved = victims.remove(needed);
        if !fits_without(&victims) {
            victims.insert(needed, reprieved);
            needed += 1;
        }
    }
    // With no victim the pod fits as things are, and only waits for an offer.
    if victims.is_empty() {
        return None;
    }
    let disrupted = victims.iter().filter(|it| !it.is_terminating());
    let budgets = disrupted.flat_map(|it| budgets.selecting(it.pod)).map(|(name, _)| name.clone()).collect();
    let budget_violations = victims.iter().filter(|it| violating.contains(&it.uid)).count();
    Some(Preemption { agent, victims, budgets, budget_violations })
}

/// The cluster's PodDisruptionBudgets.
#[derive(Default)]
pub struct DisruptionBudgets(BTreeMap<PodName, Budget>);

struct Budget {
    selector: Selector,
    disruptions_allowed: i32,
}

impl DisruptionBudgets {
    pub fn set(&mut self, name: &PodName, budget: Option<&PodDisruptionBudget>) {
        let Some(budget) = budget else { return drop(self.0.remove(name)) };
        let selector = Selector::new(budget.spec.as_ref().and_then(|spec| spec.selector.as_ref()));
        let disruptions_allowed = budget.status.as_ref().map_or(0, |status| status.disruptions_allowed);
        self.0.insert(name.clone(), Budget { selector, disruptions_allowed });
    }

    /// Counts one disruption against a budget, since the next preemption may come before the budget's new status.
    pub fn charge(&mut self, name: &PodName) {
        if let Some(budget) = self.0.get_mut(name) {
            budget.disruptions_allowed -= 1;
        }
    }

    fn selecting<'a>(&'a self, pod: &Pod) -> impl Iterator<Item = (&'a PodName, &'a Budget)> + use<'a> {
        let first = PodName { name: String::new(), ..pod.full_name() };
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
