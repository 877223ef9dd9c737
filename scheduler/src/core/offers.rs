//! The offer pool: the offers that Mesos has made to one role, by agent, and when to ask for more.
//!
//! Mesos allocates, revives and suppresses by role, so a framework with several roles needs one pool for each.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use mesolet_proto::resources::Resources;
use mesolet_proto::v1::offer::{Operation, operation};
use mesolet_proto::v1::scheduler::call;
use mesolet_proto::v1::{AgentId, ExecutorId, Filters, Offer, OfferId, TaskInfo, Url};

use super::outbox::{Outbox, Timer};
use super::packed::{Packed, ResourceList};

/// `refuse_seconds`. Mesos lifts the filter when the agent has more to offer, and `REVIVE` does for a new pod.
const REFUSE_LONG: Duration = Duration::from_secs(120);
const REFUSE_BRIEFLY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct OfferPool {
    pub(super) reviver: Reviver,
    /// Unanswered offers. `Core::advance` answers them, unless it waits for the master or a gang keeps them.
    held: BTreeMap<AgentId, Vec<HeldOffer>>,
    /// Something has changed since the held offers were last matched against the queue.
    needs_cycle: bool,
    /// What each agent's last offer had left, and when it was answered. Explanations and preemption go by this.
    remainders: BTreeMap<AgentId, (Packed<ResourceList>, Instant)>,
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

/// The offers of one scheduling cycle.
pub(super) type CycleOffers = BTreeMap<AgentId, AgentOffers>;

/// One agent's offers, merged for a scheduling cycle.
#[derive(Default)]
pub(super) struct AgentOffers {
    offers: Vec<HeldOffer>,
    /// The resources before the first launch.
    pub(super) offered: Arc<Resources>,
    pub(super) free: Arc<Resources>,
    tasks: Vec<TaskInfo>,
    /// One of the tasks starts an executor.
    pub(super) starts_executor: bool,
    /// A gang holds these offers while it waits for offers for its other members.
    pub(super) keep: bool,
    /// The agent should be offered again shortly.
    pub(super) retry_soon: bool,
}

impl AgentOffers {
    pub(super) fn ids(&self) -> Vec<OfferId> {
        self.offers.iter().map(|offer| offer.id.clone()).collect()
    }

    /// The framework's executors on the agent, by the latest offer.
    pub(super) fn executors(&self) -> &[ExecutorId] {
        self.offers.last().map_or(&[], |offer| &offer.executors)
    }

    pub(super) fn agent_url(&self) -> Option<Url> {
        self.offers.last()?.url.clone()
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

    pub(super) fn insert(&mut self, Offer { id, agent_id, resources, executor_ids: executors, url, .. }: Offer) {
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
    pub(super) fn remainder(&self, agent: &AgentId) -> Option<(Resources, Instant)> {
        self.remainders.get(agent).map(|(packed, answered_at)| (packed.unpack().resources.into(), *answered_at))
    }

    /// Called when the remainder is out of date: resources were freed on the agent, or it is gone.
    pub(super) fn forget_remainder(&mut self, agent: &AgentId) {
        self.remainders.remove(agent);
    }

    /// Asks for the held offers to be matched against the queue again.
    pub(super) fn request_cycle(&mut self) {
        self.needs_cycle = true;
    }

    pub(super) fn is_cycle_due(&self) -> bool {
        self.needs_cycle && !self.held.is_empty()
    }

    /// Takes out every held offer, to be given back to [`Self::finish_cycle`].
    pub(super) fn begin_cycle(&mut self) -> CycleOffers {
        let merge = |offers: Vec<HeldOffer>| {
            let free = match &offers[..] {
                [only] => only.resources.clone(),
                several => Arc::new(several.iter().map(|offer| &*offer.resources).sum()),
            };
            AgentOffers { offers, offered: free.clone(), free, ..AgentOffers::default() }
        };
        std::mem::take(&mut self.held).into_iter().map(|(agent, offers)| (agent, merge(offers))).collect()
    }

    /// Accepts the offers that have tasks, keeps those that a gang wants, and declines the rest.
    pub(super) fn finish_cycle(&mut self, now: Instant, cycle: CycleOffers, out: &mut Outbox) {
        // Allocate the retained data before freeing the offers, so that it does not pin their heap pages.
        for (agent, offers) in &cycle {
            let remainder = Packed::new(&ResourceList { resources: offers.free.to_vec() });
            match self.remainders.get_mut(agent) {
                Some((last, answered_at)) if *last == remainder => *answered_at = now,
                _ => _ = self.remainders.insert(agent.clone(), (remainder, now)),
            }
        }
        let mut declined: BTreeMap<Duration, Vec<OfferId>> = BTreeMap::new();
        for (agent, offers) in cycle {
            let refuse = if offers.keep || offers.retry_soon { REFUSE_BRIEFLY } else { REFUSE_LONG };
            if !offers.tasks.is_empty() {
                let (offer_ids, launch) = (offers.ids(), Some(operation::Launch { task_infos: offers.tasks }));
                let launch = Operation { r#type: Some(operation::Type::Launch.into()), launch, ..Operation::default() };
                let filters = Some(Filters { refuse_seconds: Some(refuse.as_secs_f64()) });
                out.call(call::Accept { offer_ids, operations: vec![launch], filters });
            } else if offers.keep {
                self.held.insert(agent, offers.offers);
            } else {
                declined.entry(refuse).or_default().extend(offers.ids());
            }
        }
        declined.into_iter().for_each(|(refuse, ids)| out.decline(ids, refuse));
        self.needs_cycle = false;
    }
}

/// Each `REVIVE` has every agent offered again. So while new pods keep coming, the gap between two doubles from a tenth
/// of its maximum. That maximum grows with the cluster, which bounds the rate of offers.
const MAX_GAP: Duration = Duration::from_millis(500);
const MAX_GAP_PER_AGENT: Duration = Duration::from_millis(1);
/// A `REVIVE` is repeated, since one that brought no offer may have been lost, though a full cluster is likelier.
const FIRST_RETRY_DELAY: Duration = Duration::from_secs(30);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(300);

/// Sends `REVIVE` and `SUPPRESS`, so that offers come only while something needs them.
#[derive(Default)]
pub(super) struct Reviver {
    suppressed: bool,
    last_revive: Option<Instant>,
    /// The least time from the last `REVIVE` to the next.
    gap: Duration,
    /// No `REVIVE` has been requested since the last one, so the next is only a retry.
    next_is_retry: bool,
}

impl Reviver {
    /// When a `REVIVE` that is requested now will be sent.
    pub(super) fn next_revive(&self, now: Instant) -> Instant {
        self.last_revive.map_or(now, |last| now.max(last + self.gap))
    }

    pub(super) fn request(&mut self, now: Instant, out: &mut Outbox) {
        self.next_is_retry = false;
        out.timers.set_no_later_than(Timer::Revive, self.next_revive(now));
    }

    pub(super) fn revive(&mut self, now: Instant, agent_count: usize, out: &mut Outbox) {
        let since_last = self.last_revive.replace(now).map(|last| now - last);
        let retry_delay = match since_last {
            Some(waited) if self.next_is_retry => (waited * 2).min(MAX_RETRY_DELAY),
            _ => FIRST_RETRY_DELAY,
        };
        let max_gap = MAX_GAP.max(MAX_GAP_PER_AGENT * agent_count as u32);
        let in_a_row = since_last.is_some_and(|waited| waited <= 2 * self.gap.max(MAX_GAP));
        self.gap = if in_a_row { max_gap.min(2 * self.gap) } else { max_gap / 10 };
        (self.suppressed, self.next_is_retry) = (false, true);
        out.call(call::Revive::default());
        out.timers.set(Timer::Revive, now + retry_delay);
    }

    pub(super) fn suppress(&mut self, out: &mut Outbox) {
        if !std::mem::replace(&mut self.suppressed, true) {
            out.call(call::Suppress::default());
        }
    }

    pub(super) fn handle_offer(&mut self, now: Instant, offers_needed: bool, out: &mut Outbox) {
        // The offer may have been sent before a `REVIVE` that was lost, so the repeat is only postponed.
        if self.next_is_retry {
            out.timers.set(Timer::Revive, now + MAX_RETRY_DELAY);
        }
        // An offer that nothing needs means that `SUPPRESS` was lost or is still on its way. Repeating it costs little.
        self.suppressed &= offers_needed;
    }
}
