//! Mesos's maintenance, as Kubernetes knows it: the Node is cordoned, and its pods are evicted within their budgets.
//!
//! The master's schedule and its list of agents are the truth. An inverse offer only says that they have changed: none
//! comes for an agent with no executor, and none says that a window was called off. A mark on the Node tells our
//! cordon from an operator's, so nothing is remembered here.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{DeleteParams, EvictParams, ListParams, Patch, PatchParams, Preconditions};
use kube::{Api, Client, ResourceExt};
use mesolet_kubeapi::{explain, status_code};
use mesolet_proto::client::MasterClient;
use mesolet_proto::v1::maintenance::Schedule;
use mesolet_proto::v1::master::call::Type::GetMaintenanceSchedule;
use mesolet_proto::v1::master::response::get_agents::Agent;
use mesolet_proto::v1::scheduler::{Call, Event, call};
use mesolet_proto::v1::{AgentId, Filters, InverseOffer, MachineId};
use serde_json::json;
use tokio::sync::{mpsc, watch};
use tokio_util::task::AbortOnDropHandle;
use tracing::{debug, info, warn};

use super::node_object::{MAINTENANCE as MARK, Seen};

const POLL: Duration = Duration::from_secs(30);
/// As often as `kubectl drain` asks again.
const POLL_WHILE_EVICTING: Duration = Duration::from_secs(5);
const MAX_ANSWERS: usize = 64;
const NODES_AT_ONCE: usize = 8;
/// A restore of etcd can bring a mark back unannounced.
const LIST_AT_LEAST_EVERY: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Due {
    /// It gets no new tasks, and keeps those that it has.
    Deactivated,
    Draining,
    Scheduled,
}

/// The driver's handle on the task that does the work.
pub(crate) struct Maintenance {
    news: watch::Sender<News>,
    answers: mpsc::Receiver<Call>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Clone, Default)]
struct News {
    framework: Option<String>,
    /// The latest for each agent.
    asked: BTreeMap<AgentId, InverseOffer>,
}

struct Keeper {
    master: MasterClient,
    client: Client,
    lead_time: Duration,
    /// Whether a Node may carry the mark. With none, and nothing due, the API server is left alone.
    marked: bool,
    listed: Instant,
}

impl Maintenance {
    /// Pods leave `lead_time` before a window opens.
    pub(crate) fn start(master: MasterClient, client: Client, lead_time: Duration) -> Self {
        let (news, (answer, answers)) = (watch::Sender::default(), mpsc::channel(MAX_ANSWERS));
        let task = tokio::spawn(
            Keeper { master, client, lead_time, marked: true, listed: Instant::now() }.run(news.clone(), answer),
        );
        Self { news, answers, _task: AbortOnDropHandle::new(task) }
    }

    pub(crate) fn hear(&self, event: &Event) {
        if let Some(subscribed) = &event.subscribed {
            self.news.send_replace(News { framework: Some(subscribed.framework_id.to_string()), ..News::default() });
        } else if let Some(offers) = &event.inverse_offers {
            let by_agent =
                offers.inverse_offers.iter().filter_map(|offer| Some((offer.agent_id.clone()?, offer.clone())));
            self.news.send_modify(|news| news.asked.extend(by_agent));
        } else if let Some(rescind) = &event.rescind_inverse_offer {
            self.news.send_modify(|news| news.asked.retain(|_, offer| offer.id != rescind.inverse_offer_id));
        }
    }

    /// Cancel-safe.
    pub(crate) async fn next_answer(&mut self) -> Option<Call> {
        self.answers.recv().await
    }
}

impl Keeper {
    async fn run(mut self, news: watch::Sender<News>, answers: mpsc::Sender<Call>) {
        let (mut heard, mut wait, mut reported) = (news.subscribe(), POLL, String::new());
        loop {
            _ = tokio::time::timeout(wait, heard.changed()).await;
            let News { framework: Some(framework), asked } = heard.borrow_and_update().clone() else { continue };
            let held = match self.pass(&framework).await {
                Ok(held) => held,
                Err(cause) => {
                    if cause != reported {
                        warn!("cannot follow Mesos's maintenance, and will keep trying: {cause}");
                    }
                    reported = cause;
                    continue;
                }
            };
            reported.clear();
            wait = if held.is_empty() { POLL } else { POLL_WHILE_EVICTING };
            // Taking them out is no news.
            news.send_if_modified(|news| {
                news.asked.retain(|agent, offer| asked.get(agent) != Some(offer));
                false
            });
            for call in answer(&asked, &held) {
                _ = answers.send(call).await;
            }
        }
    }

    /// Returns the agents on which a budget, or a failure, holds a pod back.
    async fn pass(&mut self, framework: &str) -> Result<BTreeSet<AgentId>, String> {
        let asked = tokio::try_join!(self.master.agents(), self.master.call(GetMaintenanceSchedule));
        let (listed, response) = asked.map_err(|error| error.to_string())?;
        let schedule = response.get_maintenance_schedule.unwrap_or_default().schedule;
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let agents = listed
            .agents
            .iter()
            .filter_map(|agent| Some((agent.agent_info.id.clone()?, due(agent, &schedule, now, self.lead_time))));
        let agents: BTreeMap<AgentId, Option<Due>> = agents.collect();
        let mut held = BTreeSet::new();
        if !self.marked && self.listed.elapsed() < LIST_AT_LEAST_EVERY && agents.values().all(Option::is_none) {
            return Ok(held);
        }
        let nodes = Api::<Node>::all(self.client.clone()).list(&ListParams::default().match_any()).await;
        (self.marked, self.listed) = (agents.values().any(Option::is_some), Instant::now());
        // Every Node is cordoned before any pod is evicted, or its replacement might land on one that comes later.
        let mut to_drain = Vec::new();
        for node in nodes.map_err(|error| explain(&error)).inspect_err(|_| self.marked = true)? {
            self.marked |= node.annotations().contains_key(MARK);
            // An agent that is not listed may be down for that very maintenance.
            let Some((agent, due)) = Seen::of(&node).agent_of(framework).and_then(|agent| agents.get_key_value(agent))
            else {
                continue;
            };
            match self.cordon(&node, *due).await {
                Ok(()) if matches!(due, Some(Due::Draining | Due::Scheduled)) => {
                    to_drain.push((node.name_any(), agent.clone()));
                }
                Ok(()) => {}
                Err(error) => {
                    complain(&node.name_any(), &error);
                    held.insert(agent.clone());
                }
            }
        }
        let keeper = &*self;
        let drains = stream::iter(to_drain).map(|(name, agent): (String, AgentId)| async move {
            let cleared = keeper.drain(&name).await.inspect_err(|error| complain(&name, error));
            (!cleared.unwrap_or(false)).then_some(agent)
        });
        held.extend(drains.buffer_unordered(NODES_AT_ONCE).collect::<Vec<_>>().await.into_iter().flatten());
        Ok(held)
    }

    /// The list comes from a cache, and a Node's status is written often, so a conflict is tried again at once.
    async fn cordon(&self, node: &Node, due: Option<Due>) -> kube::Result<()> {
        match self.patch_cordon(node, due).await {
            Err(error) if status_code(&error) == Some(409) => {
                let by_name = ListParams::default().fields(&format!("metadata.name={}", node.name_any()));
                match Api::<Node>::all(self.client.clone()).list(&by_name).await?.items.first() {
                    Some(node) => self.patch_cordon(node, due).await,
                    None => Ok(()),
                }
            }
            result => result,
        }
    }

    async fn patch_cordon(&self, node: &Node, due: Option<Due>) -> kube::Result<()> {
        let name = node.name_any();
        let cordoned = node.spec.as_ref().and_then(|spec| spec.unschedulable) == Some(true);
        let cordon = due.is_some() && !cordoned;
        if cordon || due.is_none() && node.annotations().contains_key(MARK) {
            let mark = due.map(|due| format!("{due:?}"));
            let metadata = json!({"resourceVersion": node.resource_version(), "annotations": {MARK: mark}});
            let patch = Patch::Merge(json!({"metadata": metadata, "spec": {"unschedulable": cordon.then_some(true)}}));
            Api::<Node>::all(self.client.clone()).patch(&name, &PatchParams::default(), &patch).await?;
            info!(
                node = name,
                "{}",
                if cordon { "cordoned for maintenance" } else { "uncordoned: its maintenance is over" }
            );
        }
        Ok(())
    }

    /// Whether no pod is left to evict.
    async fn drain(&self, name: &str) -> kube::Result<bool> {
        let here = ListParams::default().fields(&format!("spec.nodeName={name}")).match_any();
        let mut cleared = true;
        for pod in Api::<Pod>::all(self.client.clone()).list(&here).await?.into_iter().filter(is_evictable) {
            let preconditions = Some(Preconditions { uid: pod.uid(), resource_version: None });
            let params = EvictParams {
                delete_options: Some(DeleteParams { preconditions, ..<_>::default() }),
                ..<_>::default()
            };
            let pods = Api::<Pod>::namespaced(self.client.clone(), &pod.namespace().unwrap_or_default());
            let task = pod.annotations().get(mesolet_contract::annotations::TASK_ID);
            let full_name = mesolet_pod::PodExt::full_name(&pod);
            match pods.evict(&pod.name_any(), &params).await {
                Ok(_) => info!(node = name, pod = %full_name, task, "evicted for maintenance"),
                Err(error) if matches!(status_code(&error), Some(404 | 409)) => {}
                Err(error) => {
                    cleared = false;
                    match status_code(&error) {
                        Some(429) => debug!(pod = %full_name, task, "its disruption budget holds it back"),
                        _ => warn!(pod = %full_name, task, "cannot evict: {}", explain(&error)),
                    }
                }
            }
        }
        Ok(cleared)
    }
}

fn complain(node: &str, error: &kube::Error) {
    if status_code(error) != Some(409) {
        warn!(node, "cannot carry out maintenance: {}", explain(error));
    }
}

/// Mesos shows the answers to operators and acts on neither. It asks again once the filter ends.
fn answer(asked: &BTreeMap<AgentId, InverseOffer>, held: &BTreeSet<AgentId>) -> Vec<Call> {
    let filters = Some(Filters { refuse_seconds: Some(POLL.as_secs_f64()) });
    // One call may name only one agent's offers.
    let call = |(agent, offer): (&AgentId, &InverseOffer)| match (held.contains(agent), vec![offer.id.clone()]) {
        (true, inverse_offer_ids) => call::DeclineInverseOffers { inverse_offer_ids, filters }.into(),
        (false, inverse_offer_ids) => call::AcceptInverseOffers { inverse_offer_ids, filters }.into(),
    };
    asked.iter().map(call).collect()
}

/// `now` counts from the epoch.
fn due(agent: &Agent, schedule: &Schedule, now: Duration, lead_time: Duration) -> Option<Due> {
    let ip = agent.pid.as_deref().and_then(|pid| Some(pid.rsplit_once('@')?.1.rsplit_once(':')?.0));
    // Mesos compares both fields.
    let is_its = |machine: &MachineId| {
        machine.hostname().eq_ignore_ascii_case(&agent.agent_info.hostname) && machine.ip.as_deref() == ip
    };
    let mut windows = schedule.windows.iter().filter(|window| window.machine_ids.iter().any(is_its));
    let scheduled = windows.any(|window| {
        let start = Duration::from_nanos(window.unavailability.start.nanoseconds.try_into().unwrap_or(0));
        now + lead_time >= start
            && window.unavailability.duration.is_none_or(|length| now < start + length.to_duration())
    });
    match (agent.drain_info.is_some(), scheduled) {
        (true, _) => Some(Due::Draining),
        (_, true) => Some(Due::Scheduled),
        _ => agent.deactivated().then_some(Due::Deactivated),
    }
}

/// As for `kubectl drain`: a DaemonSet's pod or a static one would only come back.
fn is_evictable(pod: &Pod) -> bool {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    pod.metadata.deletion_timestamp.is_none()
        && !matches!(phase, Some("Succeeded" | "Failed"))
        && !pod.annotations().contains_key("kubernetes.io/config.mirror")
        && !pod.owner_references().iter().any(|owner| owner.kind == "DaemonSet" && owner.controller == Some(true))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_is_due_from_the_lead_time_to_its_end_and_only_on_its_machine() {
        let agent =
            json!({"agent_info": {"hostname": "A"}, "active": true, "version": "", "pid": "slave(1)@10.0.0.1:5051"});
        let mut agent: Agent = serde_json::from_value(agent).unwrap();
        let at = |agent: &Agent, ip: &str, seconds| {
            let span = json!({"start": {"nanoseconds": 100e9}, "duration": {"nanoseconds": 50e9}});
            let schedule = json!({"windows": [{"machine_ids": [{"hostname": "a", "ip": ip}], "unavailability": span}]});
            due(
                agent,
                &serde_json::from_value(schedule).unwrap(),
                Duration::from_secs(seconds),
                Duration::from_secs(10),
            )
        };
        let scheduled = Some(Due::Scheduled);
        assert_eq!([89, 90, 149, 150].map(|now| at(&agent, "10.0.0.1", now)), [None, scheduled, scheduled, None]);
        assert_eq!(at(&agent, "10.0.0.2", 100), None);
        agent.deactivated = Some(true);
        assert_eq!(at(&agent, "10.0.0.1", 0), Some(Due::Deactivated));
        agent.drain_info = Some(<_>::default());
        assert_eq!(at(&agent, "10.0.0.1", 0), Some(Due::Draining));
    }
}
