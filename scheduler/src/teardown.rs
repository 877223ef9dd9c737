//! Removing a framework for good: its tasks, its reservations with their volumes, and its Nodes.
//!
//! Each step finds its work anew in Mesos and the API server, so one that was cut short can be run again.

use std::path::Path;
use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use kube::api::{DeleteParams, ListParams, Preconditions};
use kube::{Api, Client, ResourceExt};
use mesolet_contract::annotations::AGENT_ID;
use mesolet_contract::volumes::FRAMEWORK_LABEL;
use mesolet_kubeapi::{explain, status_code};
use mesolet_proto::client::MasterClient;
use mesolet_proto::resources::Resources;
use mesolet_proto::v1::master::{Call, call};
use mesolet_proto::v1::{AgentId, FrameworkId, Resource};
use tokio::time::{Instant, sleep};

use crate::Error;
use crate::cluster::FRAMEWORK_ID;
use crate::roster::StateDir;
use crate::storage::label;

/// Resources are in use until their executor has stopped its pods.
const PATIENCE: Duration = Duration::from_secs(120);
const RETRY: Duration = Duration::from_millis(500);

/// What would be destroyed.
pub struct Teardown {
    master: MasterClient,
    api: Option<Client>,
    pub framework: FrameworkId,
    /// `None` if Mesos has removed it already.
    pub name: Option<String>,
    pub tasks: Vec<String>,
    /// By the agent's host name.
    pub reservations: Vec<(String, Resources)>,
    pub nodes: Vec<String>,
}

/// The framework that a scheduler with this state directory would take over. It needs no lock.
pub fn framework_in_directory(directory: &Path) -> Result<Option<FrameworkId>, Error> {
    Ok(StateDir::peek(directory)?.framework.map(FrameworkId::new))
}

impl Teardown {
    /// Changes nothing.
    pub async fn survey(master: MasterClient, api: Option<Client>, framework: FrameworkId) -> Result<Self, Error> {
        let state = master.state().await?;
        let agents = state.get_agents.unwrap_or_default();
        // A teardown at such a time has been seen to crash the master, and would miss those agents' reservations.
        if let waiting @ 1.. = agents.recovered_agents.len() {
            return Err(Error::Teardown(format!(
                "the master has restarted and still waits for {waiting} agents; try again later"
            )));
        }
        let mut frameworks =
            state.get_frameworks.unwrap_or_default().frameworks.into_iter().map(|it| it.framework_info);
        let name = frameworks.find(|info| info.id.as_ref() == Some(&framework)).map(|info| info.name);
        let tasks = state.get_tasks.unwrap_or_default();
        let tasks =
            tasks.tasks.into_iter().chain(tasks.unreachable_tasks).filter(|task| task.framework_id == framework);
        let tasks = tasks.map(|task| task.name).collect();
        let mut teardown = Self { master, api, framework, name, tasks, reservations: Vec::new(), nodes: Vec::new() };
        teardown.reservations = teardown.reserved().await?.into_iter().map(|(_, host, held)| (host, held)).collect();
        let nodes = teardown.own_nodes().await?;
        // A master that knows neither the framework nor a live Node's agent is another cluster's. Deleting the Node
        // would have its pods replaced while they still run.
        let is_listed = |node: &Node| {
            let agent = node.annotations().get(AGENT_ID).map(AgentId::new);
            agents.agents.iter().any(|listed| listed.agent_info.id == agent)
        };
        if let Some(node) = nodes.iter().find(|node| teardown.name.is_none() && is_ready(node) && !is_listed(node)) {
            return Err(Error::Teardown(format!(
                "this master knows neither the framework nor the agent of its Node {}, which is ready; check --master, \
                 or wait until the Node is not ready",
                node.name_any()
            )));
        }
        teardown.nodes = nodes.iter().map(ResourceExt::name_any).collect();
        Ok(teardown)
    }

    pub async fn carry_out(self) -> Result<(), Error> {
        if self.name.is_some() {
            let teardown = Some(call::Teardown { framework_id: self.framework.clone() });
            self.master.call(Call { teardown, ..call::Type::Teardown.into() }).await?;
        }
        let deadline = Instant::now() + PATIENCE;
        while let Some(cause) = self.release().await? {
            if Instant::now() > deadline {
                return Err(Error::Teardown(format!("the framework is removed, but {cause}; run this again later")));
            }
            sleep(RETRY).await;
        }
        let Some(api) = &self.api else { return Ok(()) };
        let deadline = Instant::now() + PATIENCE;
        // A scheduler that has not yet heard of its end makes them again.
        while let nodes @ [_, ..] = self.own_nodes().await?.as_slice() {
            if Instant::now() > deadline {
                let name = nodes[0].name_any();
                return Err(Error::Teardown(format!("the framework is removed, but the Node {name} does not go")));
            }
            for node in nodes {
                delete(api, node).await?;
            }
            sleep(RETRY).await;
        }
        Ok(())
    }

    /// One step for each agent: its volumes, or else its reservations. `None` once nothing is left.
    async fn release(&self) -> Result<Option<String>, Error> {
        let mut left = None;
        for (agent_id, host, held) in self.reserved().await? {
            let volumes = held.filter(|resource| resource.persistence_id().is_some()).to_vec();
            let call = if volumes.is_empty() {
                let unreserve_resources = Some(call::UnreserveResources { agent_id, resources: held.to_vec() });
                Call { unreserve_resources, ..call::Type::UnreserveResources.into() }
            } else {
                Call {
                    destroy_volumes: Some(call::DestroyVolumes { agent_id, volumes }),
                    ..call::Type::DestroyVolumes.into()
                }
            };
            left = Some(match self.master.call(call).await {
                Err(error) if error.status().is_some_and(|status| matches!(status.as_u16(), 401 | 403)) => {
                    return Err(error.into());
                }
                Err(error) => format!("{host} still holds {held}: {error}"),
                Ok(_) => format!("{host} still holds {held}"),
            });
        }
        Ok(left)
    }

    async fn reserved(&self) -> Result<Vec<(AgentId, String, Resources)>, Error> {
        let is_ours = |resource: &Resource| label(resource, FRAMEWORK_LABEL) == Some(self.framework.as_str());
        let held = self.master.agents().await?.agents.into_iter().filter_map(|agent| {
            let held = Some(Resources::from(agent.total_resources).filter(is_ours)).filter(|held| !held.is_empty())?;
            Some((agent.agent_info.id?, agent.agent_info.hostname, held))
        });
        Ok(held.collect())
    }

    async fn own_nodes(&self) -> Result<Vec<Node>, Error> {
        let Some(api) = &self.api else { return Ok(Vec::new()) };
        let nodes = Api::<Node>::all(api.clone())
            .list(&ListParams::default())
            .await
            .map_err(|error| Error::Api(explain(&error)))?;
        Ok(nodes
            .into_iter()
            .filter(|node| node.annotations().get(FRAMEWORK_ID) == Some(&self.framework.value))
            .collect())
    }
}

fn is_ready(node: &Node) -> bool {
    let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|it| it.type_ == "Ready" && it.status == "True")
}

async fn delete(api: &Client, node: &Node) -> Result<(), Error> {
    let preconditions = Some(Preconditions { uid: node.uid(), resource_version: None });
    let params = DeleteParams { preconditions, ..<_>::default() };
    match Api::<Node>::all(api.clone()).delete(&node.name_any(), &params).await {
        Err(error) if !matches!(status_code(&error), Some(404 | 409)) => Err(Error::Api(explain(&error))),
        _ => Ok(()),
    }
}
