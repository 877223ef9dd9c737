//! Gang scheduling: of the pods with one `pod-group` label, either a minimum number launch at once, or none does.
//!
//! Once any member has a task the gang has started. The other members, and any replacements, are then placed one by one.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use mesolet_daemon::Backoff;
use mesolet_pod::{NamespacedName, PodUid};

use super::outbox::{Outbox, Timer};
use super::queue::{PodEntry, PodQueue};
use super::tasks::TaskTable;

/// The longest that a gang keeps offers from other frameworks while it waits for more.
const HOLD_TIMEOUT: Duration = Duration::from_secs(5);
/// How long it must then wait before it keeps offers again.
const BACKOFF: Backoff = Backoff::new(Duration::from_secs(15), Duration::from_secs(120));

#[derive(Default)]
pub(super) struct Gangs(BTreeMap<NamespacedName, Gang>);

struct Gang {
    members: BTreeSet<PodUid>,
    phase: GangPhase,
    backoff: Backoff,
    /// How many members fitted at the last attempt.
    fitted: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum GangPhase {
    /// Left when some members fit, but too few.
    Ready,
    /// The gang keeps the offers that its members fit. Left at its timer.
    Holding,
    /// The gang keeps no offers. Left at its timer.
    BackingOff,
}

impl Gangs {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn add_member(&mut self, pod: &PodEntry) {
        let Some(membership) = pod.gang() else { return };
        let new = || Gang { members: BTreeSet::new(), phase: GangPhase::Ready, backoff: BACKOFF, fitted: 0 };
        self.0.entry(membership.group.clone()).or_insert_with(new).members.insert(pod.bundle.uid().clone());
    }

    pub(super) fn remove_member(&mut self, pod: &PodEntry, out: &mut Outbox) {
        let Some(group) = pod.gang().map(|membership| &membership.group) else { return };
        if self.0.get_mut(group).is_some_and(|gang| gang.members.remove(pod.bundle.uid()) && gang.members.is_empty()) {
            self.0.remove(group);
            out.timers.cancel(&Timer::Gang(group.clone()));
        }
    }

    /// The pod's gang, if that has not started.
    pub(super) fn unstarted<'a>(&self, pod: &'a PodEntry, tasks: &TaskTable) -> Option<&'a NamespacedName> {
        let group = &pod.gang()?.group;
        self.0.get(group)?.members.iter().all(|member| tasks.id_of_pod(member).is_none()).then_some(group)
    }

    /// The members that wait for an offer, in the queue's order, and how many must launch.
    pub(super) fn waiting_members(&self, group: &NamespacedName, pods: &PodQueue) -> (Vec<PodUid>, usize) {
        let members = self.0.get(group).into_iter().flat_map(|gang| &gang.members);
        let mut members: Vec<_> = members.filter_map(|uid| pods.get(uid)).collect();
        let min_size = members.iter().filter_map(|pod| Some(pod.gang()?.min_size)).max().unwrap_or_default();
        members.retain(|pod| pods.is_waiting(pod));
        members.sort_by_key(|pod| pod.rank);
        (members.iter().map(|pod| pod.bundle.uid().clone()).collect(), min_size)
    }

    pub(super) fn handle_launched(&mut self, group: &NamespacedName, fitted: usize, out: &mut Outbox) {
        let Some(gang) = self.0.get_mut(group) else { return };
        (gang.phase, gang.backoff, gang.fitted) = (GangPhase::Ready, BACKOFF, fitted);
        out.timers.cancel(&Timer::Gang(group.clone()));
    }

    /// Too few members have fitted the offers. Returns whether the gang keeps their offers and waits for more.
    pub(super) fn handle_too_few(
        &mut self,
        now: Instant,
        group: &NamespacedName,
        fitted: usize,
        out: &mut Outbox,
    ) -> bool {
        let Some(gang) = self.0.get_mut(group) else { return false };
        gang.fitted = fitted;
        if gang.phase == GangPhase::Ready && fitted > 0 {
            gang.phase = GangPhase::Holding;
            out.timers.set(Timer::Gang(group.clone()), now + HOLD_TIMEOUT);
        }
        gang.phase == GangPhase::Holding
    }

    /// Returns the gang's new phase.
    pub(super) fn handle_timer(&mut self, now: Instant, group: &NamespacedName, out: &mut Outbox) -> Option<GangPhase> {
        let gang = self.0.get_mut(group)?;
        if gang.phase == GangPhase::Holding {
            gang.phase = GangPhase::BackingOff;
            out.timers.set(Timer::Gang(group.clone()), now + gang.backoff.next_delay());
        } else {
            gang.phase = GangPhase::Ready;
        }
        Some(gang.phase)
    }

    /// Why the pod is pending, if its gang is the reason.
    pub(super) fn explain(&self, pod: &PodEntry, pods: &PodQueue, tasks: &TaskTable) -> Option<String> {
        let group = self.unstarted(pod, tasks)?;
        let (members, min_size) = self.waiting_members(group, pods);
        let (name, fitted) = (&group.name, self.0.get(group)?.fitted);
        if members.len() < min_size {
            return Some(format!("its group {name} needs {min_size} pods, and has {}", members.len()));
        }
        (fitted > 0)
            .then(|| format!("its group {name} needs room for {min_size} pods at once, and offers hold {fitted}"))
    }
}
