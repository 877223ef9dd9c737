//! Gangs: pods that are of use only together, so that all of them launch or none.
//!
//! Once any member has a task the gang has begun, and the rest, replacements among them, are placed one by one.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Pod;
use mesolet_daemon::Backoff;
use mesolet_pod::{PodExt, PodName, PodUid};
use mesolet_proto::v1::AgentId;

use super::offers::Lot;
use super::{Core, Notice, Timer};
use crate::place::Choice;

const GROUP: &str = "scheduling.x-k8s.io/pod-group";
/// Each may be a label or an annotation. The second is that of the coscheduling plugin.
const MIN_SIZE: [&str; 2] = ["k8s.mesosphere.io/pod-group-min-size", "pod-group.scheduling.sigs.k8s.io/min-available"];

/// The longest that offers are kept from other frameworks while more come together.
const HOLD: Duration = Duration::from_secs(5);
/// How long they then stay released.
const REST: Backoff = Backoff::new(Duration::from_secs(15), Duration::from_secs(120));

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Membership {
    group: PodName,
    min_size: usize,
}

pub(super) struct Gang {
    members: BTreeSet<PodUid>,
    phase: Phase,
    rest: Backoff,
    /// How many fitted at the last try.
    fitted: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// It may begin to hold offers.
    Ready,
    /// Each of these is left when the gang's timer fires.
    Holding,
    Resting,
}

impl Membership {
    pub(super) fn of(pod: &Pod) -> Result<Option<Self>, String> {
        let (labels, annotations) = (pod.metadata.labels.as_ref(), pod.metadata.annotations.as_ref());
        let Some(name) = labels.and_then(|labels| labels.get(GROUP)).filter(|name| !name.is_empty()) else {
            return Ok(None);
        };
        let size =
            MIN_SIZE.iter().find_map(|key| [annotations, labels].into_iter().flatten().find_map(|all| all.get(*key)));
        match size.and_then(|size| size.parse().ok()) {
            Some(min_size @ 1..) => {
                Ok(Some(Self { group: PodName { name: name.clone(), ..pod.full_name() }, min_size }))
            }
            _ => Err(format!(
                "it has the label {GROUP}, so it needs the annotation {} with a number of pods",
                MIN_SIZE[0]
            )),
        }
    }
}

impl Core {
    fn membership_of(&self, uid: &PodUid) -> Option<&Membership> {
        self.pods.get(uid)?.prepared.as_ref().ok()?.gang.as_ref()
    }

    pub(super) fn join_gang(&mut self, uid: &PodUid) {
        if let Some(group) = self.membership_of(uid).map(|it| it.group.clone()) {
            let new = || Gang { members: BTreeSet::new(), phase: Phase::Ready, rest: REST, fitted: 0 };
            self.gangs.entry(group).or_insert_with(new).members.insert(uid.clone());
        }
    }

    pub(super) fn leave_gang(&mut self, uid: &PodUid) {
        let Some(group) = self.membership_of(uid).map(|it| it.group.clone()) else { return };
        if self.gangs.get_mut(&group).is_some_and(|gang| gang.members.remove(uid) && gang.members.is_empty()) {
            self.gangs.remove(&group);
            self.timers.cancel(&Timer::Gang(group));
        }
    }

    /// The gang that the pod must launch with.
    pub(super) fn waiting_gang(&self, uid: &PodUid) -> Option<&PodName> {
        let group = &self.membership_of(uid)?.group;
        self.gangs.get(group)?.members.iter().all(|member| !self.task_of.contains_key(member)).then_some(group)
    }

    /// The members that wait for an offer, in their order, and how many must launch.
    fn roll_call(&self, group: &PodName) -> (Vec<PodUid>, usize) {
        let members = self.gangs.get(group).into_iter().flat_map(|gang| &gang.members);
        let queued: BTreeMap<_, _> =
            members.clone().filter_map(|uid| self.queue.get_key_value(&self.pods.get(uid)?.rank)).collect();
        let min_size = members.filter_map(|uid| Some(self.membership_of(uid)?.min_size)).max().unwrap_or_default();
        (queued.into_values().cloned().collect(), min_size)
    }

    pub(super) fn place_gang(&mut self, now: Instant, group: &PodName, lots: &mut BTreeMap<AgentId, Lot>) {
        let (members, min_size) = self.roll_call(group);
        if members.len() < min_size {
            return;
        }
        let (mut tried, mut bindings, told) = (Vec::new(), Vec::new(), self.notices.len());
        let stirred = self.placer.take_stirred();
        for uid in members {
            match self.choose(now, &uid, lots) {
                Some(Choice::Launch(agent, claim)) => {
                    let Some(lot) = lots.get_mut(&agent) else { continue };
                    tried.push((uid.clone(), agent.clone(), lot.mark()));
                    self.launch(now, &uid, agent, claim, lot);
                }
                Some(Choice::Bind(.., more)) => bindings.push(Notice::Bind(more)),
                None => {}
            }
        }
        let launched = tried.len() >= min_size;
        let Some(gang) = self.gangs.get_mut(group) else { return };
        gang.fitted = tried.len();
        if launched {
            (gang.phase, gang.rest) = (Phase::Ready, REST);
            self.timers.cancel(&Timer::Gang(group.clone()));
        } else {
            if gang.phase == Phase::Ready && !tried.is_empty() {
                gang.phase = Phase::Holding;
                self.timers.set(Timer::Gang(group.clone()), now + HOLD);
            }
            let holding = gang.phase == Phase::Holding;
            self.notices.truncate(told);
            for (uid, agent, mark) in tried.into_iter().rev() {
                lots.entry(agent.clone()).and_modify(|lot| {
                    self.take_back(&uid, &agent, lot, mark);
                    lot.held |= holding;
                });
            }
            // Pods that came and went are no news to those that wait.
            self.placer.take_stirred();
        }
        self.notices.extend(bindings);
        if stirred {
            self.want_offers(now);
        }
    }

    pub(super) fn gang_timer(&mut self, now: Instant, group: &PodName) {
        let Some(gang) = self.gangs.get_mut(group) else { return };
        if gang.phase == Phase::Holding {
            gang.phase = Phase::Resting;
            self.timers.set(Timer::Gang(group.clone()), now + gang.rest.next_delay());
            self.offers.reconsider();
        } else {
            // The agents that were declined one by one may be enough together.
            gang.phase = Phase::Ready;
            self.want_offers(now);
        }
    }

    /// Why the pod waits, if its gang is the reason.
    pub(super) fn gang_reason(&self, uid: &PodUid) -> Option<String> {
        let group = self.waiting_gang(uid)?;
        let ((members, min_size), name) = (self.roll_call(group), &group.name);
        match (members.len(), self.gangs.get(group)?.fitted) {
            (present, _) if present < min_size => {
                Some(format!("its group {name} needs {min_size} pods, and has {present}"))
            }
            (_, 0) => None,
            (_, fitted) => {
                Some(format!("its group {name} needs room for {min_size} pods at once, and offers hold {fitted}"))
            }
        }
    }
}
