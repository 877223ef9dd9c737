//! Agents, offers and totals, for the operator's port.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{Core, RolloutState};

#[derive(Debug, Default)]
pub(crate) struct Counts {
    pub(crate) subscribed: bool,
    pub(crate) agents: usize,
    pub(crate) executors: usize,
    pub(crate) pending: usize,
    pub(crate) held_offers: usize,
    pub(crate) tasks: BTreeMap<&'static str, usize>,
}

/// Resources are in the form of an agent's `--resources`.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct AgentView {
    id: String,
    node: String,
    total: Option<String>,
    /// Offers are declined within moments, so this is most often all there is to see of them.
    left_of_last_offer: Option<String>,
    executor: Option<String>,
    /// These two are the executor's own word.
    executor_version: Option<String>,
    executor_sha256: Option<String>,
    rollout: Option<RolloutState>,
    rollout_detail: Option<String>,
    tasks: usize,
}

#[derive(Debug, Serialize)]
pub(crate) struct OfferView {
    id: String,
    agent: String,
    resources: String,
}

impl Core {
    pub(crate) fn is_subscribed(&self) -> bool {
        self.connected
    }

    pub(crate) fn counts(&self) -> Counts {
        let mut tasks = BTreeMap::new();
        self.tasks.values().for_each(|task| *tasks.entry(task.state.as_str_name()).or_default() += 1);
        Counts {
            subscribed: self.connected,
            agents: self.agents.len(),
            executors: self.agents.values().filter(|agent| agent.executor.is_some()).count(),
            pending: self.pods.keys().filter(|uid| !self.task_of.contains_key(*uid)).count(),
            held_offers: self.offers.held.values().map(Vec::len).sum(),
            tasks,
        }
    }

    pub(crate) fn agent_views(&self) -> Vec<AgentView> {
        let views = self.agents.iter().map(|(id, agent)| {
            let track = agent.executor.as_ref().filter(|executor| !executor.is_sweeper()).map(|it| &it.track);
            let (executor_version, executor_sha256) = track.and_then(|track| track.program.clone()).unzip();
            let (rollout, rollout_detail) = track.map(|track| self.rollout_view(track)).unzip();
            AgentView {
                id: id.to_string(),
                node: agent.node.name.clone(),
                total: agent.total.as_ref().map(ToString::to_string),
                left_of_last_offer: agent.free.as_ref().map(|free| free.unpack().to_string()),
                executor: agent.executor.as_ref().map(|executor| executor.id.to_string()),
                executor_version,
                executor_sha256,
                rollout,
                rollout_detail: rollout_detail.flatten(),
                tasks: agent.tasks.len(),
            }
        });
        views.collect()
    }

    pub(crate) fn offer_views(&self) -> Vec<OfferView> {
        let views = self.offers.held.iter().flat_map(|(agent, offers)| {
            offers.iter().map(|offer| OfferView {
                id: offer.id.to_string(),
                agent: agent.to_string(),
                resources: offer.resources.to_string(),
            })
        });
        views.collect()
    }
}
