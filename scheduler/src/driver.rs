//! The core's connection to Mesos: it passes events and agent listings to the core, and sends the core's calls.

use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::{BoxFuture, OptionFuture};
use mesolet_contract::{EncodedKubeletConfig, ExecutorSpec, Program};
use mesolet_proto::client::{self, ClientEvent, MasterClient, MasterEvents, SchedulerClient};
use mesolet_proto::resources::{CPUS, DISK, MEM};
use mesolet_proto::v1::framework_info::{Capability, capability};
use mesolet_proto::v1::offer_filters::{MinAllocatableResources, ResourceQuantities};
use mesolet_proto::v1::scheduler::{Call, Event, OfferConstraints, call};
use mesolet_proto::v1::{FrameworkId, FrameworkInfo, OfferFilters, master, value};

use crate::artifacts::ExecutorProvider;
use crate::cluster::Maintenance;
use crate::core::{Action, AgentList, Core};
use crate::policy::LaunchConfig;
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
    #[error(transparent)]
    Fatal(#[from] Error),
}

pub(crate) struct Driver {
    client: SchedulerClient,
    subscribe: call::Subscribe,
    master: MasterClient,
    /// The request for the list of agents and executors, while one is in flight.
    agent_listing: Option<BoxFuture<'static, Result<AgentList, client::Error>>>,
    master_events: Option<MasterEvents>,
    executor_provider: ExecutorProvider,
    maintenance: Option<Maintenance>,
}

impl Driver {
    pub(crate) async fn new(framework: Framework, options: SubscribeOptions) -> Result<(Self, Core), Error> {
        use capability::Type::{GpuResources, MultiRole, PartitionAware, ReservationRefinement, TaskKillingState};
        let kinds = [TaskKillingState, PartitionAware, MultiRole, ReservationRefinement];
        let kinds = kinds.into_iter().chain(framework.policy.use_gpu_agents.then_some(GpuResources));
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
        let driver = Self {
            client: SchedulerClient::new(framework.masters, &framework.client)?,
            subscribe: call::Subscribe { framework_info, offer_constraints, suppressed_roles: vec![] },
            master_events: options.watch_agents.then(|| master.subscribe()),
            master,
            agent_listing: None,
            maintenance: None,
            executor_provider: ExecutorProvider::new(framework.executor_source).await?,
        };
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
        self.maintenance = Some(Maintenance::start(self.master.clone(), api, lead_time));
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
            event = self.client.next(|| self.subscribe.clone()) => self.handle_event(core, event)?,
            Some(Some(answer)) = OptionFuture::from(self.maintenance.as_mut().map(Maintenance::next_answer)) => {
                self.client.send(answer);
            }
            Some(result) = OptionFuture::from(self.agent_listing.as_mut()) => {
                self.agent_listing = None;
                let listing = result.inspect_err(|_| core.handle_agent_list(Instant::now(), None));
                core.handle_agent_list(Instant::now(), Some(listing.map_err(DriverError::ListAgents)?));
            }
            Some(event) = OptionFuture::from(self.master_events.as_mut().map(MasterEvents::next)) => {
                handle_master_event(core, event);
            }
        }
        Ok(())
    }

    fn handle_event(&mut self, core: &mut Core, event: ClientEvent<Event, Call>) -> Result<(), DriverError> {
        match event {
            ClientEvent::Event(event) => {
                if let Some(subscribed) = &event.subscribed {
                    core.set_program(self.executor_provider.program(subscribed.master_info.as_ref())?);
                }
                if let Some(maintenance) = &self.maintenance {
                    maintenance.handle_event(&event);
                }
                // An `ERROR` is fatal: subscribing again would take the framework from a scheduler that replaced this one.
                let dismissal = event.error.as_ref().map(|error| Error::Dismissed { message: error.message.clone() });
                core.handle_event(Instant::now(), event);
                dismissal.map_or(Ok(()), |error| Err(error.into()))
            }
            ClientEvent::Disconnected(error) => {
                core.handle_disconnect();
                Err(DriverError::Disconnected(error))
            }
            ClientEvent::Rejected { call, error: cause } => {
                Err(DriverError::Rejected { call: call.r#type().as_str_name(), cause })
            }
        }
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
    Ok(AgentList { agents: agents.agents, recovering, executors: executors.executors })
}

fn handle_master_event(core: &mut Core, event: ClientEvent<master::Event, master::Call>) {
    let ClientEvent::Event(event) = event else { return };
    if let Some(added) = event.agent_added {
        core.handle_agent_added(Instant::now(), &added.agent);
    } else if let Some(removed) = event.agent_removed {
        core.handle_agent_removed(&removed.agent_id);
    } else if let Some(agents) = event.subscribed.and_then(|subscribed| subscribed.get_state?.get_agents) {
        agents.agents.iter().for_each(|agent| core.handle_agent_added(Instant::now(), agent));
    }
}

/// Sleeps for ever if there is no deadline.
pub(crate) async fn sleep_until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline.into()).await,
        None => std::future::pending().await,
    }
}
