//! Removing a framework for good: its tasks, its reservations with their volumes, its Nodes, and what it
//! published to them and to Services.
//!
//! Each step reads its work from Mesos and the API server, so an interrupted teardown can be run again.

use std::fmt::Debug;
use std::path::Path;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Node};
use kube::api::{DeleteParams, ListParams, PostParams, Preconditions};
use kube::{Api, Client, Resource as KubeResource, ResourceExt};
use mesolet_config::Endpoints;
use mesolet_contract::annotations::AGENT_ID;
use mesolet_contract::mesos_access;
use mesolet_contract::volumes::FRAMEWORK_LABEL;
use mesolet_kubeapi::{explain, is_conflict_or_not_found, status_code};
use mesolet_network::policy::NAMESPACE;
use mesolet_network::protected;
use mesolet_proto::acl::Acl;
use mesolet_proto::acl_rules::Authorizer;
use mesolet_proto::client::{self, MasterClient};
use mesolet_proto::resources::Resources;
use mesolet_proto::v1::master::response::get_frameworks::Framework;
use mesolet_proto::v1::master::{Call, call};
use mesolet_proto::v1::{AgentId, FrameworkId, Resource};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep};

use crate::cluster::{CONFIG_MAP, FRAMEWORK_ID, remove_statuses};
use crate::manifests::StateDir;
use crate::storage::reservation_label;

/// Long, because resources stay in use until their executor has stopped its pods.
const TIMEOUT: Duration = Duration::from_secs(120);
const RETRY_INTERVAL: Duration = Duration::from_millis(500);
const CONCURRENT_DELETES: usize = 32;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Mesos(#[from] client::Error),
    #[error("the API server: {}", explain(.0))]
    Api(Box<kube::Error>),
    #[error("the master's ACLs hide what the framework has, so nothing is removed; {}", .0.advice())]
    Hidden(Acl),
    #[error("the master has restarted and still waits for {0} agents; try again later")]
    MasterRecovering(usize),
    #[error(
        "this master knows neither the framework nor the agent of its Node {node}, which is ready; check --master, \
         or wait until the Node is not ready"
    )]
    WrongMaster { node: String },
    #[error(
        "the framework is removed, but {host} still holds {held}{}; run this again later",
        .cause.as_ref().map(|cause| format!(": {cause}")).unwrap_or_default()
    )]
    StillReserved { host: String, held: Resources, cause: Option<Box<client::Error>> },
    #[error("the framework is removed, but the Node {node} does not go")]
    NodeRemains { node: String },
    #[error("the framework is removed, but the ConfigMap {NAMESPACE}/{name} does not go")]
    ConfigMapRemains { name: String },
    #[error("the framework is removed, but its addresses do not leave the status of a LoadBalancer Service")]
    StatusRemains,
}

/// What a teardown would destroy.
pub struct Teardown {
    master: MasterClient,
    api: Option<Api<Node>>,
    /// The framework's ConfigMap, as `NAMESPACE/NAME`.
    owner: String,
    pub framework: FrameworkId,
    /// `None` if Mesos has removed it already.
    pub name: Option<String>,
    pub tasks: Vec<String>,
    /// Each with its agent's host name.
    pub reservations: Vec<(String, Resources)>,
    pub nodes: Vec<String>,
    /// The ConfigMaps that it published to its nodes.
    pub published: Vec<String>,
}

/// The framework that a scheduler with this state directory would take over. Reading it needs no lock.
pub fn framework_in_directory(directory: &Path) -> Result<Option<FrameworkId>, crate::Error> {
    Ok(StateDir::peek(directory)?.framework.map(FrameworkId::new))
}

impl Teardown {
    /// Lists what is left of the framework, and changes nothing. `owner` is its ConfigMap, as `NAMESPACE/NAME`.
    pub async fn prepare(
        master: MasterClient,
        principal: Option<&str>,
        api: Option<Client>,
        framework: FrameworkId,
        owner: String,
    ) -> Result<Self, Error> {
        let ((state, visibility), api) = (master.state_of(&framework, None).await?, api.map(Api::all));
        if let Some(acl) = visibility.missing.first() {
            return Err(Error::Hidden(*acl));
        }
        let agents = state.get_agents.unwrap_or_default();
        // A teardown while agents re-register has crashed masters, and would miss those agents' reservations.
        if let waiting @ 1.. = agents.recovered_agents.len() {
            return Err(Error::MasterRecovering(waiting));
        }
        let frameworks = state.get_frameworks.unwrap_or_default();
        let find = |all: Vec<Framework>| {
            all.into_iter().map(|it| it.framework_info).find(|it| it.id.as_ref() == Some(&framework))
        };
        let name = find(frameworks.frameworks).map(|info| info.name);
        if name.is_none() {
            let role = find(frameworks.completed_frameworks).and_then(|info| info.roles.into_iter().next());
            check_nothing_is_hidden(&master, principal, role.as_deref()).await?;
        }
        let tasks = state.get_tasks.unwrap_or_default();
        let tasks = tasks.tasks.into_iter().chain(tasks.unreachable_tasks);
        let tasks = tasks.filter(|task| task.framework_id == framework).map(|task| task.name).collect();
        let (reservations, nodes, published) = Default::default();
        let mut teardown = Self { master, api, owner, framework, name, tasks, reservations, nodes, published };
        teardown.reservations = teardown.reserved().await?.into_iter().map(|(_, host, held)| (host, held)).collect();
        let nodes = teardown.framework_nodes().await?;
        // A master that knows neither the framework nor a live Node's agent is another cluster's. Deleting the Node
        // would have its pods replaced while they still run.
        let is_listed = |node: &Node| {
            let agent = node.annotations().get(AGENT_ID).map(AgentId::new);
            agents.agents.iter().any(|listed| listed.agent_info.id == agent)
        };
        if let Some(node) = nodes.iter().find(|node| teardown.name.is_none() && is_ready(node) && !is_listed(node)) {
            return Err(Error::WrongMaster { node: node.name_any() });
        }
        teardown.nodes = nodes.iter().map(ResourceExt::name_any).collect();
        teardown.published = teardown.published_config_maps().await?.iter().map(ResourceExt::name_any).collect();
        Ok(teardown)
    }

    pub async fn execute(self) -> Result<(), Error> {
        // An authorizer module may hide a framework that seems removed. If it is removed, the master answers 400.
        let teardown = Some(call::Teardown { framework_id: self.framework.clone() });
        match self.master.call(Call { teardown, ..call::Type::Teardown.into() }).await {
            Err(error) if self.name.is_none() && error.status().is_some_and(|status| status == 400) => {}
            result => _ = result?,
        }
        let deadline = Instant::now() + TIMEOUT;
        while let Some(still_reserved) = self.release().await? {
            if Instant::now() > deadline {
                return Err(still_reserved);
            }
            sleep(RETRY_INTERVAL).await;
        }
        let Some(api) = &self.api else { return Ok(()) };
        let deadline = Instant::now() + TIMEOUT;
        // A scheduler that has not yet noticed the teardown creates the Nodes again.
        while let nodes @ [_, ..] = self.framework_nodes().await?.as_slice() {
            if Instant::now() > deadline {
                return Err(Error::NodeRemains { node: nodes[0].name_any() });
            }
            for node in nodes {
                delete(api, node).await?;
            }
            sleep(RETRY_INTERVAL).await;
        }
        self.withdraw_from_services(&api.clone().into_client()).await?;
        let (api, deadline) = (Api::namespaced(api.clone().into_client(), NAMESPACE), Instant::now() + TIMEOUT);
        while let published @ [first, ..] = self.published_config_maps().await?.as_slice() {
            if Instant::now() > deadline {
                return Err(Error::ConfigMapRemains { name: first.name_any() });
            }
            stream::iter(published)
                .map(Ok)
                .try_for_each_concurrent(CONCURRENT_DELETES, |it| self.withdraw(&api, it))
                .await?;
            sleep(RETRY_INTERVAL).await;
        }
        Ok(())
    }

    /// Repeats until nothing is left, since a scheduler that has not yet noticed the teardown writes the statuses again.
    async fn withdraw_from_services(&self, client: &Client) -> Result<(), Error> {
        let (name, deadline) = (self.owner.rsplit('/').next().unwrap_or_default(), Instant::now() + TIMEOUT);
        loop {
            match remove_statuses(client, name).await {
                Ok(false) => return Ok(()),
                // The credentials may be those of a scheduler that serves no load balancers.
                Err(error) if status_code(&error) == Some(403) => {
                    tracing::warn!("LoadBalancer Services keep any addresses that they had: {}", explain(&error));
                    return Ok(());
                }
                Err(error) if !is_conflict_or_not_found(&error) => return Err(Error::Api(error.into())),
                _ if Instant::now() > deadline => return Err(Error::StatusRemains),
                _ => sleep(RETRY_INTERVAL).await,
            }
        }
    }

    async fn published_config_maps(&self) -> Result<Vec<ConfigMap>, Error> {
        let Some(client) = self.api.clone().map(Api::into_client) else { return Ok(Vec::new()) };
        let listed = Api::<ConfigMap>::namespaced(client.clone(), NAMESPACE).list(&ListParams::default()).await;
        let listed = match listed {
            Ok(listed) => listed.items,
            Err(error) => {
                // The Role that allows the list is in the namespace, and goes with it.
                let by_name = ListParams::default().fields(&format!("metadata.name={NAMESPACE}"));
                let is_gone = Api::<Namespace>::all(client).list(&by_name).await.is_ok_and(|it| it.items.is_empty());
                return if is_gone { Ok(Vec::new()) } else { Err(Error::Api(error.into())) };
            }
        };
        let is_ours = |object: &ConfigMap| match self.without_own_key(object) {
            Some(rest) => rest != *object,
            None => object.annotations().get(CONFIG_MAP) == Some(&self.owner),
        };
        Ok(listed.into_iter().filter(is_ours).collect())
    }

    /// `None` unless it is the ConfigMap with the addresses of Mesos, in which each framework has a key.
    fn without_own_key(&self, object: &ConfigMap) -> Option<ConfigMap> {
        let mut rest = (object.name_any() == mesos_access::CONFIG_MAP).then(|| object.clone())?;
        protected::set_published(&mut rest, &self.owner, &Endpoints::default());
        Some(rest)
    }

    async fn withdraw(&self, api: &Api<ConfigMap>, object: &ConfigMap) -> Result<(), Error> {
        let shared = self.without_own_key(object).filter(|rest| rest.data.iter().any(|data| !data.is_empty()));
        let Some(rest) = shared else { return delete(api, object).await };
        match api.replace(&rest.name_any(), &PostParams::default(), &rest).await {
            Err(error) if !is_conflict_or_not_found(&error) => Err(Error::Api(error.into())),
            _ => Ok(()),
        }
    }

    /// Destroys the volumes of each agent, or unreserves its resources if it has no volumes. Returns the error to
    /// report if time has run out, or `None` once nothing is reserved.
    async fn release(&self) -> Result<Option<Error>, Error> {
        let mut left = None;
        for (agent_id, host, held) in self.reserved().await? {
            let volumes = held.filter(|resource| resource.persistence_id().is_some()).to_vec();
            let call: Call = match volumes.is_empty() {
                true => call::UnreserveResources { agent_id, resources: held.to_vec() }.into(),
                false => call::DestroyVolumes { agent_id, volumes }.into(),
            };
            left = Some(match self.master.call(call).await {
                Err(error) if error.is_denied() => return Err(error.into()),
                result => Error::StillReserved { host, held, cause: result.err().map(Box::new) },
            });
        }
        Ok(left)
    }

    async fn reserved(&self) -> Result<Vec<(AgentId, String, Resources)>, Error> {
        let is_ours =
            |resource: &Resource| reservation_label(resource, FRAMEWORK_LABEL) == Some(self.framework.as_str());
        let held = self.master.agents().await?.agents.into_iter().filter_map(|agent| {
            let held = Some(Resources::from(agent.total_resources).filter(is_ours)).filter(|held| !held.is_empty())?;
            Some((agent.agent_info.id?, agent.agent_info.hostname, held))
        });
        Ok(held.collect())
    }

    async fn framework_nodes(&self) -> Result<Vec<Node>, Error> {
        let Some(api) = &self.api else { return Ok(Vec::new()) };
        let nodes = api.list(&ListParams::default()).await.map_err(|error| Error::Api(error.into()))?;
        let is_ours = |node: &Node| node.annotations().get(FRAMEWORK_ID) == Some(&self.framework.value);
        Ok(nodes.into_iter().filter(is_ours).collect())
    }
}

/// A framework that is not shown, and has no reservations, looks the same whether it is removed or hidden. Only the
/// master's ACLs tell which. `role` is the framework's, if the master still remembers it.
async fn check_nothing_is_hidden(
    master: &MasterClient,
    principal: Option<&str>,
    role: Option<&str>,
) -> Result<(), Error> {
    let flags = master.flags().await?;
    let Authorizer::Local(rules) = Authorizer::of(&flags) else { return Ok(()) };
    let authenticates = flags.get("authenticate_http_readwrite").is_some_and(|value| value == "true");
    if authenticates && principal.is_none() {
        // Only the master knows whose token it is.
        return Ok(());
    }
    for (acl, object) in [(Acl::ViewFrameworks, Some("root")), (Acl::ViewRoles, role)] {
        if !rules.allows(acl.name(), principal.filter(|_| authenticates), object) {
            return Err(Error::Hidden(acl));
        }
    }
    Ok(())
}

fn is_ready(node: &Node) -> bool {
    let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|it| it.type_ == "Ready" && it.status == "True")
}

async fn delete<K: KubeResource + Clone + DeserializeOwned + Debug>(api: &Api<K>, object: &K) -> Result<(), Error> {
    let preconditions = Some(Preconditions { uid: object.uid(), resource_version: None });
    match api.delete(&object.name_any(), &DeleteParams { preconditions, ..<_>::default() }).await {
        Err(error) if !is_conflict_or_not_found(&error) => Err(Error::Api(error.into())),
        _ => Ok(()),
    }
}
