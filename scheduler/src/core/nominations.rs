//! Nominated nodes: agents on which victims are being deleted for a pod, and which take no pod of lower priority
//! meanwhile. Mesos may still offer the freed resources to another framework; the pod then preempts again.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use mesolet_placement::Preemption;
use mesolet_pod::PodUid;
use mesolet_proto::v1::AgentId;

use super::outbox::{Notice, Outbox, Timer};
use super::queue::PodEntry;
use super::tasks::TaskTable;

/// How often a nomination is checked, and so how long it outlasts its last victim.
const CHECK_INTERVAL: Duration = Duration::from_secs(3);
/// A nomination lasts for at most the victims' grace period, up to this limit, and the margin.
const MAX_GRACE: Duration = Duration::from_secs(3600);
const GRACE_MARGIN: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Nominations {
    by_agent: BTreeMap<AgentId, Nomination>,
    by_pod: BTreeMap<PodUid, AgentId>,
}

struct Nomination {
    priority: i32,
    victims: Vec<PodUid>,
    expires_at: Instant,
    /// The last check found every victim gone.
    victims_gone: bool,
}

impl Nominations {
    pub(super) fn has_pod(&self, uid: &PodUid) -> bool {
        self.by_pod.contains_key(uid)
    }

    /// The priority of the pod for which the agent is nominated.
    pub(super) fn priority_on(&self, agent: &AgentId) -> Option<i32> {
        self.by_agent.get(agent).map(|nomination| nomination.priority)
    }

    pub(super) fn nominate(&mut self, now: Instant, pod: &PodEntry, plan: Preemption<AgentId>, out: &mut Outbox) {
        let (uid, Preemption { agent, victims, grace, .. }) = (pod.bundle.uid(), plan);
        for victim in &victims {
            out.notify(Notice::Preempted { victim: victim.clone(), by: uid.clone(), agent: agent.clone() });
        }
        self.hold(now, pod, agent.clone(), victims, grace, out);
        out.notify(Notice::Nominated(uid.clone(), Some(agent)));
    }

    /// Keeps the agent for the pod while the victims stop, which takes up to `grace`.
    pub(super) fn hold(
        &mut self,
        now: Instant,
        pod: &PodEntry,
        agent: AgentId,
        victims: Vec<PodUid>,
        grace: Duration,
        out: &mut Outbox,
    ) {
        let (priority, expires_at) = (pod.priority(), now + grace.min(MAX_GRACE) + GRACE_MARGIN);
        // A critical pod displaces an earlier nomination.
        for (uid, _) in self.by_pod.extract_if(.., |_, nominated| *nominated == agent) {
            out.notify(Notice::Nominated(uid, None));
        }
        self.by_agent.insert(agent.clone(), Nomination { priority, victims, expires_at, victims_gone: false });
        self.by_pod.insert(pod.bundle.uid().clone(), agent.clone());
        out.timers.set(Timer::Nomination(agent), now + CHECK_INTERVAL);
    }

    /// Ends the nomination of a pod that is launched or removed. Returns whether it had one.
    pub(super) fn end(&mut self, uid: &PodUid, out: &mut Outbox) -> bool {
        let Some(agent) = self.by_pod.remove(uid) else { return false };
        self.by_agent.remove(&agent);
        out.timers.cancel(&Timer::Nomination(agent));
        true
    }

    /// The pod's agent stays nominated until [`Self::handle_timer`] ends that.
    pub(super) fn forget_pod(&mut self, uid: &PodUid) {
        self.by_pod.remove(uid);
    }

    /// The agent's pod stays nominated until [`Self::handle_timer`] ends that.
    pub(super) fn forget_agent(&mut self, agent: &AgentId) {
        self.by_agent.remove(agent);
    }

    /// Ends a nomination that has outlasted its victims, so that its pod may preempt again. Returns whether that opens
    /// the agent to other pods.
    pub(super) fn handle_timer(&mut self, now: Instant, agent: &AgentId, tasks: &TaskTable, out: &mut Outbox) -> bool {
        if let Some(nomination) = self.by_agent.get_mut(agent).filter(|it| !it.victims_gone && now < it.expires_at) {
            nomination.victims_gone = nomination.victims.iter().all(|victim| tasks.id_of_pod(victim).is_none());
            out.timers.set(Timer::Nomination(agent.clone()), now + CHECK_INTERVAL);
            return false;
        }
        for (uid, _) in self.by_pod.extract_if(.., |_, nominated| nominated == agent) {
            out.notify(Notice::Nominated(uid, None));
        }
        out.timers.set_no_later_than(Timer::Explain, now + CHECK_INTERVAL);
        self.by_agent.remove(agent).is_some()
    }
}
