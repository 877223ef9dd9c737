//! The core's connection to Mesos: it passes events and agent listings to the core, and sends the core's calls.
//!
//! `agent_flags` reads agents' flags, `endpoints` follows Mesos's addresses, and `principal` follows a change of `--principal`.

mod agent_flags;
mod endpoints;
mod principal;

use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::{BoxFuture, OptionFuture};
use mesolet_contract::{EncodedKubeletConfig, ExecutorSpec, Program};
use mesolet_proto::FrameworkError;
use mesolet_proto::acl::Acl;
use mesolet_proto::client::{self, ClientEvent, MasterClient, MasterEvents, SchedulerClient};
use mesolet_proto::resources::{CPUS, DISK, MEM};
use mesolet_proto::v1::framework_info::{Capability, capability};
use mesolet_proto::v1::offer_filters::{MinAllocatableResources, ResourceQuantities};
use mesolet_proto::v1::scheduler::{Call, Event, OfferConstraints, call};
use mesolet_proto::v1::task_status::Reason;
use mesolet_proto::v1::{FrameworkId, FrameworkInfo, OfferFilters, TaskState, TaskStatus, master, value};
use tracing::warn;

use self::agent_flags::AgentFlagsReader;
use self::endpoints::MesosEndpoints;
use self::principal::Principal;
use crate::acls::{MissingAcls, VisibilityCheck};
use crate::artifacts::ExecutorProvider;
use crate::cluster::Maintenance;
use crate::core::{Action, AgentList, Core};
use crate::policy::LaunchConfig;
use crate::reserved_ports::{KUBE_PROXY, VXLAN, ZOOKEEPER};
use crate::{Error, Framework};

/// Events that have already arrived are handled in one step, which merges offers and saves writes to the journal.
const MAX_BATCH: usize = 1024;

/// The framework settings that differ between `mesolet run` and `mesolet scheduler`.
#[derive(Default)]
pub(crate) struct SubscribeOptions {
    pub(crate) id: Option<FrameworkId>,
    pub(crate) generation: u64,
    pub(crate) failover_timeout: Duration,
    pub(crate) shutdown_grace: Duration,
    pub(crate) output_to_sandbox: bool,
    /// A host name and a URL. The Mesos UI shows the first as a link to the second.
    pub(crate) webui: Option<(String, String)>,
    pub(crate) list_agents_interval: Option<Duration>,
    /// Whether to subscribe to the master's operator events. They report each agent as it joins, but also every task
    /// in the cluster.
    pub(crate) watch_agents: bool,
    pub(crate) offer_constraints: Option<OfferConstraints>,
    /// If given, the driver checks what the master's ACLs hide, and adds to these.
    pub(crate) missing_acls: Option<MissingAcls>,
}

/// A failure in talking to Mesos. The driver goes on after all but [`Self::Fatal`]; its owner may choose to stop.
#[derive(Debug, thiserror::Error)]
pub enum DriverError {
    #[error("{0}; trying again")]
    Disconnected(client::Error),
    #[error("{call} was refused: {cause}")]
    Rejected { call: &'static str, cause: client::Error },
    #[error("cannot list agents and executors: {0}")]
    ListAgents(client::Error),
    #[error("cannot watch the master's events, so a new agent may go unnoticed for a minute: {0}")]
    WatchAgents(client::Error),
    #[error(transparent)]
    Fatal(#[from] Error),
}

pub(crate) struct Driver {
    client: SchedulerClient,
    subscribe: call::Subscribe,
    master: MasterClient,
    /// The request for the list of agents and executors, while one is in flight.
    agent_listing: Option<BoxFuture<'static, Result<AgentList, client::Error>>>,
    watch_agents: bool,
    /// This and `visibility_check` last as long as one subscription of the framework.
    master_events: Option<MasterEvents>,
    visibility_check: Option<VisibilityCheck>,
    missing_acls: Option<MissingAcls>,
    agent_flags: AgentFlagsReader,
    principal: Principal,
    endpoints: MesosEndpoints,
    executor_provider: ExecutorProvider,
    maintenance: Option<Maintenance>,
}

impl Driver {
    pub(crate) async fn new(mut framework: Framework, options: SubscribeOptions) -> Result<(Self, Core), Error> {
        use capability::Type::{GpuResources, MultiRole, PartitionAware, RegionAware, ReservationRefinement};
        let kinds = [PartitionAware, MultiRole, ReservationRefinement].into_iter();
        let kinds = kinds.chain(framework.policy.use_gpu_agents.then_some(GpuResources));
        let kinds = kinds.chain(framework.policy.use_remote_agents.then_some(RegionAware));
        framework.policy.reserved_ports.add(framework.masters.zookeeper_ports(), ZOOKEEPER);
        let proxy_port = framework.node_config.executor.network.proxy_healthz_port;
        framework.policy.reserved_ports.add([proxy_port], KUBE_PROXY);
        framework.policy.reserved_ports.add([framework.node_config.executor.network.vxlan_port], VXLAN);
        let agent_flags = AgentFlagsReader::new(framework.client.clone(), framework.uses_tls());
        let (hostname, webui_url) = options.webui.unzip();
        let framework_info = FrameworkInfo {
            id: options.id.clone(),
            name: framework.name,
            user: "root".to_owned(),
            roles: vec![framework.policy.role.clone()],
            principal: framework.client.principal().map(str::to_owned),
            checkpoint: Some(true),
            hostname,
            webui_url,
            offer_filters: [(framework.policy.role.clone(), offer_filters())].into(),
            failover_timeout: Some(options.failover_timeout.as_secs_f64()),
            capabilities: kinds.map(|kind| Capability { r#type: Some(kind.into()) }).collect(),
            ..FrameworkInfo::default()
        };
        let master = MasterClient::new(framework.masters.clone(), &framework.client)?;
        let SubscribeOptions { offer_constraints, shutdown_grace, .. } = options;
        let access = &framework.node_config.executor.mesos_access;
        let driver = Self {
            endpoints: MesosEndpoints::new(
                access.close_mesos.then(|| access.mesos_ports.0.clone()),
                framework.masters.clone(),
                master.clone(),
            ),
            client: SchedulerClient::new(framework.masters, &framework.client)?,
            subscribe: call::Subscribe { framework_info, offer_constraints, suppressed_roles: vec![] },
            watch_agents: options.watch_agents,
            master_events: None,
            visibility_check: None,
            missing_acls: options.missing_acls,
            agent_flags,
            principal: Principal::Configured,
            master,
            agent_listing: None,
            maintenance: None,
            executor_provider: ExecutorProvider::new(framework.executor_source).await?,
        };
        // Pods' output in the sandbox would count against the quota that a task's disk sets.
        let sandbox_size = driver.executor_provider.max_sandbox_size()?;
        framework.policy.min_task_disk = (!options.output_to_sandbox).then_some(sandbox_size);
        let mut rollout = framework.rollout;
        if let Some(rollout) = rollout.as_mut().filter(|rollout| rollout.sha256.is_empty()) {
            rollout.sha256.push(driver.executor_provider.executor_sha256().await?);
        }
        // A placeholder: the executor's URL depends on the master's address, and is set on subscribing, before any offer.
        let program = Program::Installed(String::new());
        let executor = ExecutorSpec { program, args: framework.node_config.executor_args(), shutdown_grace };
        let settings = EncodedKubeletConfig::encode(options.generation, &framework.node_config.kubelet);
        let launch_config = LaunchConfig { executor, settings, output_to_sandbox: options.output_to_sandbox, rollout };
        let (high, low) = uuid::Uuid::new_v4().as_u64_pair();
        let core = Core::new(framework.policy, launch_config, options.id, options.list_agents_interval, high ^ low);
        Ok((driver, core))
    }

    /// Evicts pods from agents before their maintenance windows, and answers Mesos's inverse offers.
    pub(crate) fn follow_maintenance(&mut self, api: kube::Client, lead_time: Duration) {
        let missing_acls = self.missing_acls.clone().unwrap_or_default();
        self.maintenance = Some(Maintenance::start(self.master.clone(), api, missing_acls, lead_time));
    }

    pub(crate) fn mesos_endpoints(&self) -> tokio::sync::watch::Receiver<Option<mesolet_config::Endpoints>> {
        self.endpoints.subscribe()
    }

    /// Waits for events from Mesos, and passes them to the core. Cancel-safe.
    pub(crate) async fn receive(&mut self, core: &mut Core) -> Result<(), DriverError> {
        self.receive_one(core).await?;
        for _ in 0..MAX_BATCH {
            let Some(received) = self.receive_one(core).now_or_never() else { break };
            received?;
        }
        Ok(())
    }

    async fn receive_one(&mut self, core: &mut Core) -> Result<(), DriverError> {
        tokio::select! {
            event = self.client.next(|| self.subscribe.clone()), if self.principal.is_known() && self.endpoints.has_masters() => {
                self.handle_event(core, event)?;
            }
            endpoints = self.endpoints.refresh() => core.set_mesos_endpoints(endpoints),
            found = self.principal.next_former() => {
                let former = found.map_err(DriverError::Disconnected)?;
                let (wanted, kept) = (self.subscribe.framework_info.principal.take(), principal::describe(&former));
                warn!("the framework keeps {kept}, and not {}: Mesos allows no change", principal::describe(&wanted));
                self.subscribe.framework_info.principal = former;
            }
            (agent, flags) = self.agent_flags.next() => core.handle_agent_flags(Instant::now(), &agent, flags.as_ref()),
            Some(acls) = OptionFuture::from(self.visibility_check.as_mut().map(VisibilityCheck::next)) => {
                acls.into_iter().for_each(|acl| self.report_missing(acl));
            }
            Some(Some(answer)) = OptionFuture::from(self.maintenance.as_mut().map(Maintenance::next_answer)) => {
                self.client.send(answer);
            }
            Some(result) = OptionFuture::from(self.agent_listing.as_mut()) => {
                self.agent_listing = None;
                let listing = result.inspect_err(|_| core.handle_agent_list(Instant::now(), None));
                let mut listing = listing.map_err(DriverError::ListAgents)?;
                let is_missing = |acl| self.missing_acls.as_ref().is_some_and(|missing| missing.contains(acl));
                listing.executors_hidden = is_missing(Acl::ViewFrameworks) || is_missing(Acl::ViewExecutors);
                core.set_mesos_endpoints(self.endpoints.handle_agents(&listing.agents, true));
                self.agent_flags.handle_list(&listing.agents);
                core.handle_agent_list(Instant::now(), Some(listing));
            }
            Some(event) = OptionFuture::from(self.master_events.as_mut().map(MasterEvents::next)) => {
                self.handle_master_event(core, event)?;
            }
        }
        Ok(())
    }

    fn handle_event(&mut self, core: &mut Core, event: ClientEvent<Event, Call>) -> Result<(), DriverError> {
        match event {
            ClientEvent::Event(event) => {
                if let Some(subscribed) = &event.subscribed {
                    core.set_program(self.executor_provider.program(subscribed.master_info.as_ref())?);
                    core.set_mesos_endpoints(self.endpoints.handle_leader(subscribed.master_info.as_ref()));
                    self.handle_subscribed(subscribed.framework_id.clone());
                } else if let Some(update) = &event.update {
                    self.handle_status(&update.status);
                }
                if let Some(maintenance) = &self.maintenance {
                    maintenance.handle_event(&event);
                }
                let error = event.error.as_ref().map(|error| error.message.clone());
                core.handle_event(Instant::now(), event);
                error.map_or(Ok(()), |message| Ok(self.handle_error_event(message)?))
            }
            ClientEvent::Disconnected(error) => {
                core.handle_disconnect();
                (self.master_events, self.visibility_check) = (None, None);
                // The master answers so if the principal in the `FrameworkInfo` is not the authenticated one.
                if let Principal::Former(former @ Some(_)) = &self.principal
                    && error.status().is_some_and(|status| status == 400)
                {
                    return Err(Error::PrincipalChanged { former: principal::describe(former) }.into());
                }
                Err(DriverError::Disconnected(error))
            }
            ClientEvent::Rejected { call, error: cause } => {
                Err(DriverError::Rejected { call: call.r#type().as_str_name(), cause })
            }
        }
    }

    fn handle_subscribed(&mut self, framework: FrameworkId) {
        self.master_events = self.watch_agents.then(|| self.master.subscribe());
        if let Some(missing_acls) = &self.missing_acls {
            missing_acls.clear();
            let role = self.subscribe.framework_info.roles.concat();
            self.visibility_check = Some(VisibilityCheck::start(self.master.clone(), framework.clone(), role));
        }
        self.subscribe.framework_info.id = Some(framework);
    }

    fn handle_status(&mut self, status: &TaskStatus) {
        if status.reason == Some(Reason::TaskUnauthorized.into()) {
            self.report_missing(Acl::RunTasks);
        } else if let Some(check) = self.visibility_check.as_mut().filter(|_| status.state() == TaskState::TaskRunning)
        {
            check.handle_task_running();
        }
    }

    fn report_missing(&self, acl: Acl) {
        self.missing_acls.iter().for_each(|missing| missing.insert(acl));
    }

    /// Nearly every `ERROR` is fatal: subscribing again would take the framework from a scheduler that replaced this one.
    fn handle_error_event(&mut self, message: String) -> Result<(), Error> {
        match (FrameworkError::classify(&message), &self.principal) {
            (FrameworkError::PrincipalChanged, Principal::Former(former)) => {
                Err(Error::PrincipalChanged { former: principal::describe(former) })
            }
            (FrameworkError::PrincipalChanged, _) => {
                self.principal = Principal::look_up(self.master.clone(), self.subscribe.framework_info.id.clone());
                Ok(())
            }
            (FrameworkError::NotAuthorized, _) => Err(Error::NotAuthorized { message }),
            _ => Err(Error::Dismissed { message }),
        }
    }

    fn handle_master_event(
        &mut self,
        core: &mut Core,
        event: ClientEvent<master::Event, master::Call>,
    ) -> Result<(), DriverError> {
        let event = match event {
            ClientEvent::Event(event) => event,
            ClientEvent::Disconnected(error) | ClientEvent::Rejected { error, .. } => {
                return Err(DriverError::WatchAgents(error));
            }
        };
        if let Some(removed) = event.agent_removed {
            core.handle_agent_removed(&removed.agent_id);
        }
        let present = event.subscribed.and_then(|subscribed| subscribed.get_state?.get_agents).unwrap_or_default();
        let agents = present.agents.iter().chain(event.agent_added.as_ref().map(|added| &added.agent));
        if agents.clone().next().is_some() {
            core.set_mesos_endpoints(self.endpoints.handle_agents(agents.clone(), false));
        }
        for agent in agents {
            self.agent_flags.handle_agent(agent);
            core.handle_agent_added(Instant::now(), agent);
        }
        Ok(())
    }

    pub(crate) fn send_calls(&mut self, core: &mut Core) {
        for action in core.poll_actions() {
            match action {
                Action::Call(call) => self.client.send(*call),
                Action::ListAgents => self.agent_listing = Some(list_agents(self.master.clone()).boxed()),
            }
        }
    }

    /// Removes the framework. Mesos then ends whatever is left of it.
    pub(crate) async fn tear_down(mut self) {
        self.client.send(Call::teardown());
        self.client.flush().await;
    }
}

/// Every task needs both cpus and memory, and disk alone may be a volume to destroy. A filter set to the smallest
/// pending pod's needs would hide how much is free, which the explanation of a pending pod reports.
fn offer_filters() -> OfferFilters {
    let at_least = |amounts: &[(&str, f64)]| ResourceQuantities {
        quantities: amounts.iter().map(|&(name, value)| (name.to_owned(), value::Scalar { value })).collect(),
    };
    let quantities = vec![at_least(&[(CPUS, 0.001), (MEM, 1.0)]), at_least(&[(DISK, 1.0)])];
    OfferFilters { min_allocatable_resources: Some(MinAllocatableResources { quantities }) }
}

async fn list_agents(master: MasterClient) -> Result<AgentList, client::Error> {
    let (agents, executors) = tokio::try_join!(master.agents(), master.executors())?;
    let recovering = agents.recovered_agents.into_iter().filter_map(|agent| agent.id).collect();
    Ok(AgentList { agents: agents.agents, recovering, executors: executors.executors, executors_hidden: false })
}

/// Sleeps for ever if there is no deadline.
pub(crate) async fn sleep_until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline.into()).await,
        None => std::future::pending().await,
    }
}
