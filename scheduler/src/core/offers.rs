//! Answering offers, and asking for them only while a pod waits.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use mesolet_contract::{TaskId, advertise, task_info};
use mesolet_pod::{PodExt, PodUid};
use mesolet_proto::resources::Resources;
use mesolet_proto::v1::{AgentId, ExecutorId, Offer, OfferId, TaskInfo, Url};

use super::agents::Executor;
use super::packed::PackedResources;
use super::pending::FIRST_OFFER_PATIENCE;
use super::pods::Rank;
use super::{Core, Launch, Notice, Placed, Timer, calls};
use crate::place::{self, Choice, Claim, Miss, Node};

/// Mesos lifts the filter when the agent has more to offer, and `REVIVE` lifts it when there is a new pod.
const REFUSE_LONG: Duration = Duration::from_secs(120);
const REFUSE_BRIEFLY: Duration = Duration::from_secs(1);
/// Each `REVIVE` has every agent offered again. So while new pods keep coming the gap doubles, from a tenth of this,
/// and in a large cluster it is longer, so that the master's work and the scheduler's do not grow with its size.
const REVIVE_GAP: Duration = Duration::from_millis(500);
const REVIVE_GAP_AN_AGENT: Duration = Duration::from_millis(1);
/// A `REVIVE` that brought no offer at all may have been lost, though a full cluster is the likelier cause.
const REVIVE_PATIENCE: Duration = Duration::from_secs(30);
const LONGEST_SILENCE: Duration = Duration::from_secs(300);

const DEFAULT_AGENT_PORT: u16 = 5051;

const NO_PORT: Miss = Miss::Closed("offering no port for the kubelet (see --kubelet-port)");

/// Begins anew with each subscription.
#[derive(Default)]
pub(super) struct Offers {
    /// Answered at the next step, unless that is waiting for a survey or for strays, or a gang holds them.
    pub(super) held: BTreeMap<AgentId, Vec<Held>>,
    /// Something has changed since they were last considered.
    stale: bool,
    /// When the subscription began.
    pub(super) since: Option<Instant>,
    suppressed: bool,
    revived: Option<Instant>,
    revive_gap: Duration,
    /// The revival to come is only a repeat of the last.
    repeat_only: bool,
    pub(super) explained: Option<Instant>,
    /// Where the last round of explanations stopped short.
    pub(super) unexplained: Option<Rank>,
}

/// What is needed of an offer.
pub(super) struct Held {
    pub(super) id: OfferId,
    pub(super) resources: Arc<Resources>,
    executors: Vec<ExecutorId>,
    url: Option<Url>,
}

/// One agent's offers, merged, while pods are placed on them.
pub(super) struct Lot {
    offers: Vec<Held>,
    /// Described at the first launch.
    offered: Option<String>,
    pub(super) free: Arc<Resources>,
    pub(super) tasks: Vec<TaskInfo>,
    starts_executor: bool,
    /// A gang wants it kept.
    pub(super) held: bool,
}

/// A lot as it was before a launch.
pub(super) struct Mark(Arc<Resources>, bool);

impl Lot {
    pub(super) fn ids(&self) -> Vec<OfferId> {
        self.offers.iter().map(|offer| offer.id.clone()).collect()
    }

    pub(super) fn mark(&self) -> Mark {
        Mark(self.free.clone(), self.starts_executor)
    }
}

impl Offers {
    pub(super) fn reconsider(&mut self) {
        self.stale = true;
    }

    pub(super) fn are_unanswered(&self) -> bool {
        self.stale && !self.held.is_empty()
    }

    /// When a `REVIVE` that is wanted now will be sent.
    pub(super) fn next_revival(&self, now: Instant) -> Instant {
        self.revived.map_or(now, |last| now.max(last + self.revive_gap))
    }

    pub(super) fn holds(&self, agent: &AgentId) -> bool {
        self.held.contains_key(agent)
    }
}

impl Core {
    /// The filters of an earlier subscription may still stand.
    pub(super) fn restart_offers(&mut self, now: Instant, returning: bool) {
        self.offers = Offers { since: Some(now), ..Offers::default() };
        self.timers.cancel(&Timer::Revive);
        self.timers.set(Timer::Explain, now + FIRST_OFFER_PATIENCE);
        if returning {
            self.want_offers(now);
        }
    }

    fn needs_offers(&self) -> bool {
        !self.queue.is_empty() || !self.sweeps.due.is_empty()
    }

    pub(super) fn want_offers(&mut self, now: Instant) {
        if self.connected && self.needs_offers() {
            (self.offers.repeat_only, self.offers.stale) = (false, true);
            self.timers.set_by(Timer::Revive, self.offers.next_revival(now));
        }
    }

    pub(super) fn revive(&mut self, now: Instant) {
        if self.connected && self.needs_offers() {
            let waited = self.offers.revived.filter(|_| self.offers.repeat_only).map(|last| now - last);
            let patience = waited.map_or(REVIVE_PATIENCE, |waited| (waited * 2).min(LONGEST_SILENCE));
            let longest = REVIVE_GAP.max(REVIVE_GAP_AN_AGENT * self.agents.len() as u32);
            let in_a_row =
                self.offers.revived.is_some_and(|last| now - last <= 2 * self.offers.revive_gap.max(REVIVE_GAP));
            self.offers.revive_gap = if in_a_row { longest.min(2 * self.offers.revive_gap) } else { longest / 10 };
            (self.offers.suppressed, self.offers.revived, self.offers.repeat_only) = (false, Some(now), true);
            self.timers.set(Timer::Revive, now + patience);
            self.call(calls::revive());
        }
    }

    pub(super) fn offered(&mut self, now: Instant, offer: Offer) {
        self.offer_count += 1;
        let port = offer.url.as_ref().and_then(|url| u16::try_from(url.address.port).ok());
        let port = port.unwrap_or(DEFAULT_AGENT_PORT);
        self.name_agent(&offer.agent_id, Node::new(&offer.hostname, port, &offer.attributes, offer.domain.as_ref()));
        let tasks = self.agents.get(&offer.agent_id).into_iter().flat_map(|agent| agent.tasks.keys());
        let silent = tasks.filter(|id| self.tasks.get(id).is_some_and(|task| task.is_silent()));
        for id in silent.cloned().collect::<Vec<_>>() {
            self.doubt(now, &id);
        }
        // This one may have been on its way before a `REVIVE` that was lost, so the repeat is only put off.
        if self.offers.repeat_only {
            self.timers.set(Timer::Revive, now + LONGEST_SILENCE);
        }
        // If nothing waits, `SUPPRESS` was lost or is still on its way; saying it again costs little.
        self.offers.suppressed &= self.needs_offers();
        self.offers.stale = true;
        let Offer { id, agent_id, resources, executor_ids: executors, url, .. } = offer;
        let held = Held { id, resources: Arc::new(resources.into()), executors, url };
        self.offers.held.entry(agent_id).or_insert_with(|| Vec::with_capacity(1)).push(held);
    }

    pub(super) fn rescinded(&mut self, id: &OfferId) {
        self.offers.held.retain(|_, offers| {
            offers.retain(|offer| offer.id != *id);
            !offers.is_empty()
        });
    }

    pub(super) fn answer_offers(&mut self, now: Instant) {
        let waits = [Timer::Hold, Timer::Strays].iter().any(|it| self.timers.is_set(it)) && !self.queue.is_empty();
        self.offers.stale |= self.queue.is_empty() || self.gangs.is_empty();
        if self.offers.are_unanswered() && !waits {
            let (mut lots, mut gangs) = (self.merge_offers(now), BTreeSet::new());
            for uid in self.queue.values().cloned().collect::<Vec<_>>() {
                if let Some(group) = self.waiting_gang(&uid).cloned() {
                    if gangs.insert(group.clone()) {
                        self.place_gang(now, &group, &mut lots);
                    }
                    continue;
                } else if self.task_of.contains_key(&uid) {
                    continue;
                }
                match self.choose(now, &uid, &lots) {
                    Some(Choice::Launch(agent, claim)) => {
                        lots.entry(agent.clone()).and_modify(|lot| self.launch(now, &uid, agent, claim, lot));
                    }
                    Some(Choice::Bind(.., bindings)) => self.notices.push_back(Notice::Bind(bindings)),
                    None => {}
                }
            }
            self.launch_sweeps(now, &mut lots);
            self.settle(now, lots);
            self.offers.stale = false;
            self.explain_soon(now);
        }
        if !self.needs_offers() && !std::mem::replace(&mut self.offers.suppressed, true) {
            self.call(calls::suppress());
        }
    }

    fn merge_offers(&mut self, now: Instant) -> BTreeMap<AgentId, Lot> {
        let mut lots = BTreeMap::new();
        for (id, offers) in std::mem::take(&mut self.offers.held) {
            let (Some(latest), Some(agent)) = (offers.last(), self.agents.get_mut(&id)) else { continue };
            let named = agent.executor.as_ref().is_some_and(|it| latest.executors.contains(&it.id));
            // An agent gets a new executor only when Mesos and the core agree that it has none.
            agent.blocked = match (named, latest.executors.is_empty(), !agent.is_occupied()) {
                (true, ..) if agent.executor.as_deref().is_some_and(Executor::is_sweeper) => Some(Miss::ExecutorInFlux),
                (true, ..) => None,
                (false, false, _) => Some(Miss::ExecutorUnlisted),
                (false, true, false) => Some(Miss::ExecutorInFlux),
                (false, true, true) => {
                    agent.executor = None;
                    None
                }
            };
            let free = match &offers[..] {
                [only] => only.resources.clone(),
                several => Arc::new(several.iter().map(|offer| &*offer.resources).sum()),
            };
            match &self.membership {
                Some(_) if agent.registered.is_none() => agent.blocked = Some(Miss::NoNode),
                Some(it) if agent.executor.is_none() && !it.has_port(&free) => _ = agent.blocked.get_or_insert(NO_PORT),
                _ => {}
            }
            if agent.blocked == Some(Miss::ExecutorUnlisted) || (agent.listing.is_none() && self.membership.is_some()) {
                self.want_survey(now);
            }
            lots.insert(
                id,
                Lot { offers, offered: None, free, tasks: Vec::new(), starts_executor: false, held: false },
            );
        }
        lots
    }

    pub(super) fn launch(&mut self, now: Instant, uid: &PodUid, agent_id: AgentId, mut claim: Claim, lot: &mut Lot) {
        let (attempt, executor_id) = (self.random() as u32, self.random());
        let (Some(pod), Some(agent), Some(framework)) =
            (self.pods.get_mut(uid), self.agents.get_mut(&agent_id), &self.framework)
        else {
            return;
        };
        let Ok(prepared) = &pod.prepared else { return };
        let starts_executor = agent.executor.is_none();
        // `run` gives up at the first failed start, so it cannot risk a bad download in the cache.
        let cache = self.surveying.tracks_agents() && agent.cache_is_usable();
        let new = || {
            let mut spec = self.launching.executor.clone();
            spec.program.set_cache(cache);
            spec.args
                .extend(self.membership.as_ref().and_then(|it| it.take_port(&mut claim.rest, &mut claim.executor)));
            Executor::new(&spec.info(framework, executor_id, claim.executor.to_vec()))
        };
        let executor = agent.executor.get_or_insert_with(new).info.unpack();
        let name = pod.bundle.pod().full_name();
        let launch = Launch {
            task: TaskId::new(uid.clone(), &name, attempt),
            agent: agent_id.clone(),
            executor: executor.executor_id.clone(),
            ports: prepared.needs.ports.clone(),
            started: false,
        };
        let placed = Placed {
            node: agent.node.name.clone(),
            agent_url: lot.offers.last().and_then(|offer| offer.url.clone()),
            offered: lot.offered.get_or_insert_with(|| place::describe(&lot.free, false)).clone(),
            taken: place::describe(&claim.task, true),
        };
        let task = task_info(&launch.task, &name, prepared.envelope.clone(), agent_id, executor, claim.task.into());
        lot.tasks.push(advertise(task, pod.bundle.pod()));
        lot.free = claim.rest.into();
        lot.starts_executor |= starts_executor;
        self.queue.remove(&pod.rank);
        let nominated = pod.nominated.take();
        self.notices.push_back(Notice::Launched(launch.clone(), Box::new(placed)));
        self.launched(now, launch, lot.ids(), !lot.starts_executor);
        if let Some(agent) = nominated {
            self.end_promise(now, &agent);
        }
    }

    /// Undoes the lot's last launch, of which Mesos has not heard. Its notice is the caller's to drop.
    pub(super) fn take_back(&mut self, uid: &PodUid, id: &AgentId, lot: &mut Lot, Mark(free, started): Mark) {
        let (Some(task), Some(pod), Some(agent)) =
            (self.task_of.remove(uid), self.pods.get(uid), self.agents.get_mut(id))
        else {
            return;
        };
        if lot.starts_executor && !started {
            agent.executor = None;
        }
        (lot.free, lot.starts_executor) = (free, started);
        lot.tasks.pop();
        agent.tasks.remove(&task);
        self.tasks.remove(&task);
        self.timers.cancel(&Timer::Launch(task));
        self.queue.insert(pod.rank, uid.clone());
        self.count_resident(uid);
    }

    fn settle(&mut self, now: Instant, lots: BTreeMap<AgentId, Lot>) {
        let mut declined: BTreeMap<Duration, Vec<OfferId>> = BTreeMap::new();
        // Before any lot is freed, or what is kept would fill their gaps and hold all of their pages.
        for (id, lot) in &lots {
            let Some(agent) = self.agents.get_mut(id) else { continue };
            let free = Some(PackedResources::new(&lot.free));
            if agent.free != free {
                agent.free = free;
            }
        }
        for (id, lot) in lots {
            let Some(agent) = self.agents.get_mut(&id) else { continue };
            let passing = agent.blocked == Some(Miss::ExecutorInFlux) && !self.queue.is_empty();
            let refuse = if passing || lot.held { REFUSE_BRIEFLY } else { REFUSE_LONG };
            let ids = lot.ids();
            agent.last_offered = Some(now);
            if agent.total.is_none() && !self.queue.is_empty() {
                self.want_survey(now);
            }
            if !lot.tasks.is_empty() {
                self.call(calls::accept(ids, lot.tasks, refuse));
            } else if lot.held {
                self.offers.held.insert(id, lot.offers);
            } else {
                declined.entry(refuse).or_default().extend(ids);
            }
        }
        for (refuse, ids) in declined {
            self.call(calls::decline(ids, refuse));
        }
    }
}
