//! Answering offers, and asking for them only while a pod waits.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use mesolet_contract::{TaskId, task_info};
use mesolet_pod::{PodExt, PodUid};
use mesolet_proto::resources::{CPUS, Resources};
use mesolet_proto::v1::{AgentId, Offer, OfferId, TaskInfo, Url};

use super::agents::Executor;
use super::pods::{FIRST_OFFER_PATIENCE, Pod};
use super::{Core, Launch, Notice, Placed, Timer, calls};
use crate::place::{self, Claim, Miss, Node};

/// Mesos lifts the filter when the agent has more to offer, and `REVIVE` lifts it when there is a new pod.
const REFUSE_LONG: Duration = Duration::from_secs(120);
const REFUSE_BRIEFLY: Duration = Duration::from_secs(1);
/// Each `REVIVE` has every agent offered again.
const REVIVE_GAP: Duration = Duration::from_millis(500);
/// A `REVIVE` that brought no offer at all may have been lost.
const REVIVE_PATIENCE: Duration = Duration::from_secs(30);

const DEFAULT_AGENT_PORT: u16 = 5051;

/// Begins anew with each subscription.
#[derive(Default)]
pub(super) struct Offers {
    /// Answered at the next step, unless that is waiting for a survey.
    held: BTreeMap<AgentId, Vec<Offer>>,
    suppressed: bool,
    revived: Option<Instant>,
    /// The revival to come is only a repeat of the last.
    repeat_only: bool,
    pub(super) explained: Option<Instant>,
}

/// One agent's offers, merged, while pods are placed on them.
struct Lot {
    ids: Vec<OfferId>,
    url: Option<Url>,
    offered: String,
    free: Resources,
    tasks: Vec<TaskInfo>,
    starts_executor: bool,
}

impl Offers {
    pub(super) fn holds(&self, agent: &AgentId) -> bool {
        self.held.contains_key(agent)
    }
}

impl Core {
    /// The filters of an earlier subscription may still stand.
    pub(super) fn restart_offers(&mut self, now: Instant, returning: bool) {
        self.offers = Offers::default();
        self.timers.cancel(&Timer::Revive);
        self.timers.set(Timer::Explain, now + FIRST_OFFER_PATIENCE);
        if returning {
            self.want_offers(now);
        }
    }

    pub(super) fn want_offers(&mut self, now: Instant) {
        if self.connected && !self.queue.is_empty() {
            self.offers.repeat_only = false;
            self.timers.set_by(Timer::Revive, self.offers.revived.map_or(now, |last| last + REVIVE_GAP));
        }
    }

    pub(super) fn revive(&mut self, now: Instant) {
        if self.connected && !self.queue.is_empty() {
            (self.offers.suppressed, self.offers.revived, self.offers.repeat_only) = (false, Some(now), true);
            self.timers.set(Timer::Revive, now + REVIVE_PATIENCE);
            self.call(calls::revive());
        }
    }

    pub(super) fn offered(&mut self, now: Instant, offer: Offer) {
        let port = offer.url.as_ref().and_then(|url| u16::try_from(url.address.port).ok());
        let port = port.unwrap_or(DEFAULT_AGENT_PORT);
        self.name_agent(&offer.agent_id, Node::new(&offer.hostname, port, &offer.attributes, offer.domain.as_ref()));
        let tasks = self.agents.get(&offer.agent_id).into_iter().flat_map(|agent| agent.tasks.keys());
        let silent = tasks.filter(|id| self.tasks.get(id).is_some_and(|task| task.is_silent()));
        for id in silent.cloned().collect::<Vec<_>>() {
            self.doubt(now, &id);
        }
        if std::mem::take(&mut self.offers.repeat_only) {
            self.timers.cancel(&Timer::Revive);
        }
        // If nothing waits, `SUPPRESS` was lost or is still on its way; saying it again costs little.
        self.offers.suppressed &= !self.queue.is_empty();
        self.offers.held.entry(offer.agent_id.clone()).or_default().push(offer);
    }

    pub(super) fn rescinded(&mut self, id: &OfferId) {
        self.offers.held.retain(|_, offers| {
            offers.retain(|offer| offer.id != *id);
            !offers.is_empty()
        });
    }

    pub(super) fn answer_offers(&mut self, now: Instant) {
        let waits_for_survey = self.timers.is_set(&Timer::Hold) && !self.queue.is_empty();
        if !self.offers.held.is_empty() && !waits_for_survey {
            let mut lots = self.merge_offers(now);
            for uid in self.queue.values().cloned().collect::<Vec<_>>() {
                if let Some((agent, claim)) = self.choose(&uid, &lots) {
                    lots.entry(agent.clone()).and_modify(|lot| self.launch(now, &uid, agent, claim, lot));
                }
            }
            self.settle(now, lots);
            self.explain_soon(now);
        }
        if self.queue.is_empty() && !std::mem::replace(&mut self.offers.suppressed, true) {
            self.call(calls::suppress());
        }
    }

    fn merge_offers(&mut self, now: Instant) -> BTreeMap<AgentId, Lot> {
        let mut lots = BTreeMap::new();
        for (id, offers) in std::mem::take(&mut self.offers.held) {
            let (Some(latest), Some(agent)) = (offers.last(), self.agents.get_mut(&id)) else { continue };
            let named = agent.executor.as_ref().is_some_and(|it| latest.executor_ids.contains(&it.info.executor_id));
            // An agent gets a new executor only when Mesos and the core agree that it has none.
            agent.blocked = match (named, latest.executor_ids.is_empty(), agent.tasks.is_empty()) {
                (true, ..) => None,
                (false, false, _) => Some(Miss::ExecutorUnlisted),
                (false, true, false) => Some(Miss::ExecutorInFlux),
                (false, true, true) => {
                    agent.executor = None;
                    None
                }
            };
            if agent.blocked == Some(Miss::ExecutorUnlisted) {
                self.want_survey(now);
            }
            let free: Resources = offers.iter().flat_map(|offer| &offer.resources).collect();
            let ids = offers.iter().map(|offer| offer.id.clone()).collect();
            let (url, offered) = (latest.url.clone(), place::describe(&free, false));
            lots.insert(id, Lot { ids, url, offered, free, tasks: Vec::new(), starts_executor: false });
        }
        lots
    }

    /// Of the agents that fit, the one with the fewest of the framework's tasks, and then with the most free cpus.
    fn choose(&self, uid: &PodUid, lots: &BTreeMap<AgentId, Lot>) -> Option<(AgentId, Claim)> {
        let Pod { prepared: Ok(prepared), pinned_to, .. } = self.pods.get(uid)? else { return None };
        let candidates = match pinned_to {
            Some(agent) => lots.range(agent..=agent),
            None => lots.range::<AgentId, _>(..),
        };
        let mut ranked: Vec<_> = candidates.filter_map(|(id, lot)| Some((id, self.agents.get(id)?, lot))).collect();
        ranked.retain(|(_, agent, _)| agent.blocked.is_none());
        ranked.sort_by_cached_key(|(_, agent, lot)| {
            (agent.false_starts, agent.tasks.len(), Reverse(lot.free.scalar(CPUS)))
        });
        ranked.into_iter().find_map(|(id, agent, lot)| {
            Some((id.clone(), prepared.needs.claim(&agent.site(), &lot.free, &self.policy).ok()?))
        })
    }

    fn launch(&mut self, now: Instant, uid: &PodUid, agent_id: AgentId, claim: Claim, lot: &mut Lot) {
        let (attempt, executor_id) = (self.random() as u32, self.random());
        let (Some(pod), Some(agent), Some(framework)) =
            (self.pods.get_mut(uid), self.agents.get_mut(&agent_id), &self.framework)
        else {
            return;
        };
        let Ok(prepared) = &pod.prepared else { return };
        let starts_executor = agent.executor.is_none();
        let new = || Executor::new(self.launching.executor.info(framework, executor_id, claim.executor.to_vec()));
        let executor = agent.executor.get_or_insert_with(new).info.clone();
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
            agent_url: lot.url.clone(),
            offered: lot.offered.clone(),
            taken: place::describe(&claim.task, true),
        };
        lot.tasks.push(task_info(
            &launch.task,
            &name,
            prepared.envelope.clone(),
            agent_id,
            executor,
            claim.task.into(),
        ));
        lot.free = claim.rest;
        lot.starts_executor |= starts_executor;
        pod.explanation = None;
        self.queue.remove(&pod.rank);
        self.notices.push_back(Notice::Launched(launch.clone(), Box::new(placed)));
        self.launched(now, launch, lot.ids.clone(), !lot.starts_executor);
    }

    fn settle(&mut self, now: Instant, lots: BTreeMap<AgentId, Lot>) {
        let mut declined: BTreeMap<Duration, Vec<OfferId>> = BTreeMap::new();
        for (id, lot) in lots {
            let Some(agent) = self.agents.get_mut(&id) else { continue };
            let passing = agent.blocked == Some(Miss::ExecutorInFlux) && !self.queue.is_empty();
            let refuse = if passing { REFUSE_BRIEFLY } else { REFUSE_LONG };
            agent.free = Some(lot.free);
            if agent.total.is_none() && !self.queue.is_empty() {
                self.want_survey(now);
            }
            if lot.tasks.is_empty() {
                declined.entry(refuse).or_default().extend(lot.ids);
            } else {
                self.call(calls::accept(lot.ids, lot.tasks, refuse));
            }
        }
        for (refuse, ids) in declined {
            self.call(calls::decline(ids, refuse));
        }
    }
}
