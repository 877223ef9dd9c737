//! Translates Mesos's maintenance to Kubernetes: the Node is cordoned, and its pods are evicted within their budgets.
//!
//! The master's schedule and its list of agents are polled. An inverse offer only triggers a poll, because Mesos sends
//! none for an agent with no executor, and none when a window is cancelled. An annotation on the Node distinguishes the
//! scheduler's cordon from an operator's, so no state is stored.
//!
//! An ACL may hide the schedule. That shows when an inverse offer comes for an agent that is in no window.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use mesolet_kubeapi::{explain, is_conflict_or_not_found, status_code};
use mesolet_proto::acl::Acl;
use mesolet_proto::client::MasterClient;
use mesolet_proto::v1::maintenance::{Schedule, Window};
use mesolet_proto::v1::master::call::Type::GetMaintenanceSchedule;
use mesolet_proto::v1::master::response::get_agents::Agent;
use mesolet_proto::v1::scheduler::{Call, Event, call};
use mesolet_proto::v1::{AgentId, Filters, InverseOffer, MachineId};
use serde_json::json;
use tokio::sync::{mpsc, watch};
use tokio_util::task::AbortOnDropHandle;
use tracing::{debug, info, warn};

use super::eviction::evict;
use super::nodes::object::{MAINTENANCE, ObservedNode};
use super::pods::status::{is_deleting, is_terminal, stays_in_drain};
use crate::MissingAcls;
use crate::log::LastWarning;

const POLL_INTERVAL: Duration = Duration::from_secs(30);
/// As often as `kubectl drain` retries.
const POLL_INTERVAL_WHILE_EVICTING: Duration = Duration::from_secs(5);
/// How long after a window has been cancelled its inverse offers are sure to have been rescinded.
const RESCIND_DELAY: Duration = Duration::from_secs(2);
const MAX_QUEUED_ANSWERS: usize = 64;
const MAX_CONCURRENT_DRAINS: usize = 8;
/// Nodes are listed at least this often, since a restore of etcd can silently bring a cordon back.
const MAX_LIST_INTERVAL: Duration = Duration::from_secs(300);

/// Why a Node is cordoned. The variant's name is the value of the annotation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum CordonReason {
    /// The agent gets no new tasks, but is not drained.
    Deactivated,
    Draining,
    Scheduled,
}

#[derive(Debug, thiserror::Error)]
enum PollError {
    #[error(transparent)]
    Mesos(#[from] mesolet_proto::client::Error),
    #[error("{}", explain(.0))]
    Api(#[from] kube::Error),
}

/// The handle on the background task, which takes Mesos's events and gives the answers to inverse offers.
pub(crate) struct Maintenance {
    subscription: watch::Sender<Subscription>,
    answers: mpsc::Receiver<Call>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Clone, Default)]
struct Subscription {
    framework: Option<String>,
    /// The latest unanswered one for each agent.
    inverse_offers: BTreeMap<AgentId, InverseOffer>,
}

struct Drainer {
    master: MasterClient,
    client: Client,
    missing_acls: MissingAcls,
    lead_time: Duration,
    /// Whether some Node may have the annotation. If none has and no agent is in maintenance, Nodes are not listed.
    may_have_cordons: bool,
    nodes_listed: Instant,
}

impl Maintenance {
    /// Pods are evicted `lead_time` before a window opens.
    pub(crate) fn start(master: MasterClient, client: Client, missing_acls: MissingAcls, lead_time: Duration) -> Self {
        let (subscription, (sender, answers)) = (watch::Sender::default(), mpsc::channel(MAX_QUEUED_ANSWERS));
        let drainer =
            Drainer { master, client, missing_acls, lead_time, may_have_cordons: true, nodes_listed: Instant::now() };
        let task = tokio::spawn(drainer.run(subscription.clone(), sender));
        Self { subscription, answers, _task: AbortOnDropHandle::new(task) }
    }

    pub(crate) fn handle_event(&self, event: &Event) {
        if let Some(subscribed) = &event.subscribed {
            let framework = Some(subscribed.framework_id.to_string());
            self.subscription.send_replace(Subscription { framework, ..Subscription::default() });
        } else if let Some(offers) = &event.inverse_offers {
            let by_agent = offers.inverse_offers.iter().filter_map(|it| Some((it.agent_id.clone()?, it.clone())));
            self.subscription.send_modify(|subscription| subscription.inverse_offers.extend(by_agent));
        } else if let Some(rescind) = &event.rescind_inverse_offer {
            self.subscription
                .send_modify(|state| state.inverse_offers.retain(|_, offer| offer.id != rescind.inverse_offer_id));
        }
    }

    /// Cancel-safe.
    pub(crate) async fn next_answer(&mut self) -> Option<Call> {
        self.answers.recv().await
    }
}

impl Drainer {
    async fn run(mut self, subscription: watch::Sender<Subscription>, answers: mpsc::Sender<Call>) {
        let (mut changes, mut wait, mut log) = (subscription.subscribe(), POLL_INTERVAL, LastWarning::default());
        loop {
            _ = tokio::time::timeout(wait, changes.changed()).await;
            let Subscription { framework, inverse_offers } = changes.borrow_and_update().clone();
            let Some(framework) = framework else { continue };
            let blocked = match self.poll_once(&framework, &inverse_offers, &subscription).await {
                Ok(blocked) => blocked,
                Err(error) => {
                    log.warn(format!("cannot follow Mesos's maintenance, and will keep trying: {error}"));
                    continue;
                }
            };
            log.clear();
            wait = if blocked.is_empty() { POLL_INTERVAL } else { POLL_INTERVAL_WHILE_EVICTING };
            // Removing the answered offers must not trigger another poll.
            subscription.send_if_modified(|subscription| {
                subscription.inverse_offers.retain(|agent, offer| inverse_offers.get(agent) != Some(offer));
                false
            });
            for call in answer_inverse_offers(&inverse_offers, &blocked) {
                _ = answers.send(call).await;
            }
        }
    }

    /// Returns the agents that still have a pod to evict, because of a disruption budget, a failure or a hidden window.
    /// `inverse_offers` are those that had come before this poll.
    async fn poll_once(
        &mut self,
        framework: &str,
        inverse_offers: &BTreeMap<AgentId, InverseOffer>,
        subscription: &watch::Sender<Subscription>,
    ) -> Result<BTreeSet<AgentId>, PollError> {
        let (listed, response) = tokio::try_join!(self.master.agents(), self.master.call(GetMaintenanceSchedule))?;
        let schedule = response.get_maintenance_schedule.unwrap_or_default().schedule;
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let reason = |agent| cordon_reason(agent, &schedule, now, self.lead_time);
        let agents = listed.agents.iter().filter_map(|agent| Some((agent.agent_info.id.clone()?, reason(agent))));
        let agents: BTreeMap<AgentId, Option<CordonReason>> = agents.collect();
        let in_no_window = listed.agents.iter().filter(|agent| windows_of(agent, &schedule).next().is_none());
        let unexplained = in_no_window.filter_map(|agent| inverse_offers.get_key_value(agent.agent_info.id.as_ref()?));
        let mut blocked = self.hidden_windows(unexplained.collect(), subscription).await;
        let is_schedule_hidden = self.missing_acls.contains(Acl::GetMaintenanceSchedules);
        let any_in_maintenance = agents.values().any(Option::is_some);
        if !self.may_have_cordons && !any_in_maintenance && self.nodes_listed.elapsed() < MAX_LIST_INTERVAL {
            return Ok(blocked);
        }
        let nodes = Api::<Node>::all(self.client.clone()).list(&ListParams::default().match_any()).await;
        (self.may_have_cordons, self.nodes_listed) = (any_in_maintenance, Instant::now());
        // Every Node is cordoned before any pod is evicted, or its replacement might land on the next to drain.
        let mut to_drain = Vec::new();
        for node in nodes.inspect_err(|_| self.may_have_cordons = true)? {
            self.may_have_cordons |= node.annotations().contains_key(MAINTENANCE);
            // An agent that is not listed may be down for its maintenance, so its cordon stays.
            let agent = ObservedNode::of(&node).agent_of(framework).and_then(|agent| agents.get_key_value(agent));
            let Some((agent, reason)) = agent else { continue };
            let is_for_window = node.annotations().get(MAINTENANCE) == Some(&format!("{:?}", CordonReason::Scheduled));
            if reason.is_none() && is_for_window && is_schedule_hidden {
                continue;
            }
            match self.cordon(&node, *reason).await {
                Ok(()) if matches!(reason, None | Some(CordonReason::Deactivated)) => {}
                Ok(()) => to_drain.push((node.name_any(), agent.clone())),
                Err(error) => {
                    log_failure(&node.name_any(), &error);
                    blocked.insert(agent.clone());
                }
            }
        }
        let drainer = &*self;
        let drains = stream::iter(to_drain).map(|(name, agent): (String, AgentId)| async move {
            let is_drained = drainer.drain(&name).await.inspect_err(|error| log_failure(&name, error));
            (!is_drained.unwrap_or(false)).then_some(agent)
        });
        blocked.extend(drains.buffer_unordered(MAX_CONCURRENT_DRAINS).collect::<Vec<_>>().await.into_iter().flatten());
        Ok(blocked)
    }

    /// Of the agents whose inverse offers no window explains, those whose offers Mesos does not rescind.
    async fn hidden_windows(
        &self,
        mut unexplained: Vec<(&AgentId, &InverseOffer)>,
        subscription: &watch::Sender<Subscription>,
    ) -> BTreeSet<AgentId> {
        if !unexplained.is_empty() {
            tokio::time::sleep(RESCIND_DELAY).await;
            unexplained.retain(|(agent, offer)| subscription.borrow().inverse_offers.get(agent) == Some(offer));
        }
        if !unexplained.is_empty() {
            self.missing_acls.insert(Acl::GetMaintenanceSchedules);
        }
        unexplained.into_iter().map(|(agent, _)| agent.clone()).collect()
    }

    /// The list comes from a cache, and a Node's status is written often, so a conflict is tried again at once.
    async fn cordon(&self, node: &Node, reason: Option<CordonReason>) -> kube::Result<()> {
        let result = self.patch_cordon(node, reason).await;
        if !result.as_ref().is_err_and(|error| status_code(error) == Some(409)) {
            return result;
        }
        let by_name = ListParams::default().fields(&format!("metadata.name={}", node.name_any()));
        let Some(node) = Api::<Node>::all(self.client.clone()).list(&by_name).await?.items.pop() else { return Ok(()) };
        self.patch_cordon(&node, reason).await
    }

    async fn patch_cordon(&self, node: &Node, reason: Option<CordonReason>) -> kube::Result<()> {
        let name = node.name_any();
        let cordoned = node.spec.as_ref().and_then(|spec| spec.unschedulable) == Some(true);
        let cordon = reason.is_some() && !cordoned;
        if cordon || reason.is_none() && node.annotations().contains_key(MAINTENANCE) {
            let value = reason.map(|reason| format!("{reason:?}"));
            let metadata = json!({"resourceVersion": node.resource_version(), "annotations": {MAINTENANCE: value}});
            let patch = Patch::Merge(json!({"metadata": metadata, "spec": {"unschedulable": cordon.then_some(true)}}));
            Api::<Node>::all(self.client.clone()).patch(&name, &PatchParams::default(), &patch).await?;
            let message = if cordon { "cordoned for maintenance" } else { "uncordoned: its maintenance is over" };
            info!(node = name, "{message}");
        }
        Ok(())
    }

    /// Whether no pod is left to evict.
    async fn drain(&self, name: &str) -> kube::Result<bool> {
        let on_node = ListParams::default().fields(&format!("spec.nodeName={name}")).match_any();
        let mut is_drained = true;
        for pod in Api::<Pod>::all(self.client.clone()).list(&on_node).await?.into_iter().filter(is_evictable) {
            let task = pod.annotations().get(mesolet_contract::annotations::TASK_ID);
            let full_name = mesolet_pod::PodExt::full_name(&pod);
            match evict(&self.client, &pod).await {
                Ok(()) => info!(node = name, pod = %full_name, task, "evicted for maintenance"),
                Err(error) if is_conflict_or_not_found(&error) => {}
                Err(error) => {
                    is_drained = false;
                    match status_code(&error) {
                        Some(429) => debug!(pod = %full_name, task, "its disruption budget blocks the eviction"),
                        _ => warn!(pod = %full_name, task, "cannot evict: {}", explain(&error)),
                    }
                }
            }
        }
        Ok(is_drained)
    }
}

fn log_failure(node: &str, error: &kube::Error) {
    if status_code(error) != Some(409) {
        warn!(node, "cannot carry out maintenance: {}", explain(error));
    }
}

/// Mesos shows the answers to operators but does not act on them. It asks again when the filter expires.
fn answer_inverse_offers(inverse_offers: &BTreeMap<AgentId, InverseOffer>, blocked: &BTreeSet<AgentId>) -> Vec<Call> {
    let filters = Some(Filters { refuse_seconds: Some(POLL_INTERVAL.as_secs_f64()) });
    // One call may name only one agent's offers.
    let call = |(agent, offer): (&AgentId, &InverseOffer)| match (blocked.contains(agent), vec![offer.id.clone()]) {
        (true, inverse_offer_ids) => call::DeclineInverseOffers { inverse_offer_ids, filters }.into(),
        (false, inverse_offer_ids) => call::AcceptInverseOffers { inverse_offer_ids, filters }.into(),
    };
    inverse_offers.iter().map(call).collect()
}

fn windows_of<'a>(agent: &'a Agent, schedule: &'a Schedule) -> impl Iterator<Item = &'a Window> {
    let ip = agent.address().map(|address| address.ip().to_string());
    // Mesos compares both fields.
    let is_this_agent = move |machine: &MachineId| {
        machine.hostname().eq_ignore_ascii_case(&agent.agent_info.hostname) && machine.ip == ip
    };
    schedule.windows.iter().filter(move |window| window.machine_ids.iter().any(&is_this_agent))
}

/// `now` is the time since the Unix epoch.
fn cordon_reason(agent: &Agent, schedule: &Schedule, now: Duration, lead_time: Duration) -> Option<CordonReason> {
    let scheduled = windows_of(agent, schedule).any(|window| {
        let start = Duration::from_nanos(window.unavailability.start.nanoseconds.try_into().unwrap_or(0));
        now + lead_time >= start
            && window.unavailability.duration.is_none_or(|length| now < start + length.to_duration())
    });
    match (agent.drain_info.is_some(), scheduled) {
        (true, _) => Some(CordonReason::Draining),
        (_, true) => Some(CordonReason::Scheduled),
        _ => agent.deactivated().then_some(CordonReason::Deactivated),
    }
}

fn is_evictable(pod: &Pod) -> bool {
    !(is_deleting(pod) || is_terminal(pod) || stays_in_drain(pod))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn agent() -> Agent {
        let agent =
            json!({"agent_info": {"hostname": "A"}, "active": true, "version": "", "pid": "slave(1)@10.0.0.1:5051"});
        serde_json::from_value(agent).unwrap()
    }

    /// With a window for this IP address from second 100 to 150, and a lead time of 10 seconds.
    fn reason_at(agent: &Agent, ip: &str, seconds: u64) -> Option<CordonReason> {
        let span = json!({"start": {"nanoseconds": 100e9}, "duration": {"nanoseconds": 50e9}});
        let schedule = json!({"windows": [{"machine_ids": [{"hostname": "a", "ip": ip}], "unavailability": span}]});
        let schedule = serde_json::from_value(schedule).unwrap();
        cordon_reason(agent, &schedule, Duration::from_secs(seconds), Duration::from_secs(10))
    }

    #[test]
    fn a_window_applies_from_the_lead_time_to_its_end() {
        let reasons = [89, 90, 149, 150].map(|now| reason_at(&agent(), "10.0.0.1", now));
        assert_eq!(reasons, [None, Some(CordonReason::Scheduled), Some(CordonReason::Scheduled), None]);
    }

    #[test]
    fn a_window_applies_only_to_its_machine() {
        assert_eq!(reason_at(&agent(), "10.0.0.2", 100), None);
    }

    #[test]
    fn draining_takes_precedence_over_deactivation() {
        let mut agent = Agent { deactivated: Some(true), ..agent() };
        assert_eq!(reason_at(&agent, "10.0.0.1", 0), Some(CordonReason::Deactivated));
        agent.drain_info = Some(<_>::default());
        assert_eq!(reason_at(&agent, "10.0.0.1", 0), Some(CordonReason::Draining));
    }
}
