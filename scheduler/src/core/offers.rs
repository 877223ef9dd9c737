//! The offer pool: the offers that Mesos has made to one role, by agent.
//!
//! Mesos allocates, revives and suppresses by role, so a framework with several roles needs one pool for each.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mesolet_proto::resources::Resources;
use mesolet_proto::v1::{AgentId, ExecutorId, Offer, OfferId, TaskInfo, Url};

use super::calls;
use super::outbox::Outbox;
use super::packed::PackedResources;
use super::resources::describe;
use super::revive::Reviver;

/// Mesos lifts the filter when the agent has more to offer, and `REVIVE` lifts it when there is a new pod.
const REFUSE_LONG: Duration = Duration::from_secs(120);
const REFUSE_BRIEFLY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct OfferPool {
    pub(super) reviver: Reviver,
    /// Unanswered offers. They are answered in the next step, unless that waits for the master or a gang keeps them.
    held: BTreeMap<AgentId, Vec<HeldOffer>>,
    /// Something has changed since the held offers were last matched against the queue.
    needs_cycle: bool,
    last_offers: BTreeMap<AgentId, LastOffer>,
    /// Since [`Self::take_received_count`].
    received: u64,
}

/// The parts of an offer that are needed.
pub(super) struct HeldOffer {
    pub(super) id: OfferId,
    pub(super) resources: Arc<Resources>,
    executors: Vec<ExecutorId>,
    url: Option<Url>,
}

/// What an agent's last offer had left, which explanations and preemption go by.
struct LastOffer {
    answered_at: Instant,
    remainder: PackedResources,
}

/// One agent's offers, merged for a scheduling cycle.
pub(super) struct AgentOffers {
    offers: Vec<HeldOffer>,
    free: Arc<Resources>,
    tasks: Vec<TaskInfo>,
    /// The resources before the first launch, as text.
    description: Option<String>,
    /// One of the tasks starts an executor.
    pub(super) starts_executor: bool,
    /// A gang wants the offers kept, in the hope of more.
    pub(super) keep: bool,
}

impl AgentOffers {
    pub(super) fn ids(&self) -> Vec<OfferId> {
        self.offers.iter().map(|offer| offer.id.clone()).collect()
    }

    pub(super) fn free(&self) -> &Resources {
        &self.free
    }

    /// The framework's executors on the agent, by the latest offer.
    pub(super) fn executors(&self) -> &[ExecutorId] {
        self.offers.last().map_or(&[], |offer| &offer.executors)
    }

    pub(super) fn agent_url(&self) -> Option<Url> {
        self.offers.last()?.url.clone()
    }

    /// What was offered. It must be called before the first [`Self::add_task`].
    pub(super) fn describe(&mut self) -> String {
        self.description.get_or_insert_with(|| describe(&self.free)).clone()
    }

    pub(super) fn add_task(&mut self, task: TaskInfo, remainder: Resources) {
        self.tasks.push(task);
        self.free = Arc::new(remainder);
    }
}

impl OfferPool {
    /// Offers do not outlive a subscription.
    pub(super) fn reset(&mut self) {
        (self.reviver, self.held, self.needs_cycle) = Default::default();
    }

    pub(super) fn insert(&mut self, offer: Offer) {
        let Offer { id, agent_id, resources, executor_ids: executors, url, .. } = offer;
        let offer = HeldOffer { id, resources: Arc::new(resources.into()), executors, url };
        self.held.entry(agent_id).or_insert_with(|| Vec::with_capacity(1)).push(offer);
        self.needs_cycle = true;
        self.received += 1;
    }

    pub(super) fn rescind(&mut self, id: &OfferId) {
        self.held.retain(|_, offers| {
            offers.retain(|offer| offer.id != *id);
            !offers.is_empty()
        });
    }

    pub(super) fn held(&self) -> impl Iterator<Item = (&AgentId, &HeldOffer)> {
        self.held.iter().flat_map(|(agent, offers)| offers.iter().map(move |offer| (agent, offer)))
    }

    pub(super) fn holds_offer_of(&self, agent: &AgentId) -> bool {
        self.held.contains_key(agent)
    }

    pub(super) fn take_received_count(&mut self) -> u64 {
        std::mem::take(&mut self.received)
    }

    /// What was left of the agent's last offer, and when that was answered.
    pub(super) fn remainder(&self, agent: &AgentId) -> Option<(&PackedResources, Instant)> {
        self.last_offers.get(agent).map(|last| (&last.remainder, last.answered_at))
    }

    /// For when more has become free on the agent, or it is gone.
    pub(super) fn forget_remainder(&mut self, agent: &AgentId) {
        self.last_offers.remove(agent);
    }

    /// Has the held offers matched against the queue again.
    pub(super) fn request_cycle(&mut self) {
        self.needs_cycle = true;
    }

    pub(super) fn is_cycle_due(&self) -> bool {
        self.needs_cycle && !self.held.is_empty()
    }

    /// Takes out every held offer, to be given back to [`Self::finish_cycle`].
    pub(super) fn begin_cycle(&mut self) -> BTreeMap<AgentId, AgentOffers> {
        let merge = |offers: Vec<HeldOffer>| {
            let free = match &offers[..] {
                [only] => only.resources.clone(),
                several => Arc::new(several.iter().map(|offer| &*offer.resources).sum()),
            };
            AgentOffers { offers, free, tasks: Vec::new(), description: None, starts_executor: false, keep: false }
        };
        std::mem::take(&mut self.held).into_iter().map(|(agent, offers)| (agent, merge(offers))).collect()
    }

    /// Accepts the offers that have tasks, keeps those that a gang wants, and declines the rest. `retry_soon` says which
    /// agents should be offered again shortly.
    pub(super) fn finish_cycle(
        &mut self,
        now: Instant,
        cycle: BTreeMap<AgentId, AgentOffers>,
        retry_soon: impl Fn(&AgentId) -> bool,
        out: &mut Outbox,
    ) {
        // Allocate the retained data before freeing the offers, so that it does not pin their heap pages.
        for (agent, offers) in &cycle {
            let remainder = PackedResources::new(&offers.free);
            match self.last_offers.get_mut(agent) {
                Some(last) if last.remainder == remainder => last.answered_at = now,
                _ => _ = self.last_offers.insert(agent.clone(), LastOffer { answered_at: now, remainder }),
            }
        }
        let mut declined: BTreeMap<Duration, Vec<OfferId>> = BTreeMap::new();
        for (agent, offers) in cycle {
            let refuse = if offers.keep || retry_soon(&agent) { REFUSE_BRIEFLY } else { REFUSE_LONG };
            if !offers.tasks.is_empty() {
                out.call(calls::accept(offers.ids(), offers.tasks, refuse));
            } else if offers.keep {
                self.held.insert(agent, offers.offers);
            } else {
                declined.entry(refuse).or_default().extend(offers.ids());
            }
        }
        for (refuse, ids) in declined {
            out.call(calls::decline(ids, refuse));
        }
        self.needs_cycle = false;
    }
}
