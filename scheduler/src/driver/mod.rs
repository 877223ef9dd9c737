//! The core's connection to Mesos: it brings events and surveys in and carries calls out.

mod serving;
mod supply;

use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::{BoxFuture, OptionFuture};
use mesolet_contract::{ExecutorSpec, KubeletSettings, NodeConfig, Program};
use mesolet_proto::client::{self, MasterClient, MasterEvents, SchedulerClient};
use mesolet_proto::detect::Masters;
use mesolet_proto::resources::{CPUS, DISK, MEM};
use mesolet_proto::v1::framework_info::{Capability, capability};
use mesolet_proto::v1::offer_filters::{MinAllocatableResources, ResourceQuantities};
use mesolet_proto::v1::scheduler::{Call, Event, OfferConstraints, call};
use mesolet_proto::v1::{FrameworkId, FrameworkInfo, OfferFilters, master, value};

pub use self::serving::Serving;
use self::supply::Supplier;
pub use self::supply::Supply;
use crate::cluster::Maintenance;
use crate::core::{Action, Core, Survey};
use crate::policy::Launching;
use crate::{Error, Policy, Rollout};

/// Events that are there already are taken in one step, which merges offers and spares writes to the journal.
const MAX_BATCH: usize = 1024;

/// Who the framework is, where Mesos is, and what executors it starts.
#[derive(Clone, Debug)]
pub struct Framework {
    pub name: String,
    pub masters: Masters,
    pub client: client::Settings,
    pub policy: Policy,
    /// Mesos keeps agents with GPUs for the frameworks that ask for them.
    pub use_gpu_agents: bool,
    pub supply: Supply,
    pub nodes: NodeConfig,
    /// `None` for a framework whose executors do not outlive it.
    pub rollout: Option<Rollout>,
}

impl Framework {
    /// Neither ZooKeeper nor an offer says so.
    pub(crate) fn speaks_tls(&self) -> bool {
        self.masters.to_string().starts_with("https://") || self.client.tls != Default::default()
    }
}

/// How `run` and the service differ as frameworks.
pub(crate) struct Terms {
    pub(crate) id: Option<FrameworkId>,
    pub(crate) generation: u64,
    pub(crate) failover_timeout: Duration,
    pub(crate) shutdown_grace: Duration,
    pub(crate) output_to_sandbox: bool,
    /// For the Mesos UI, which shows the host as a link to the URL.
    pub(crate) webui: Option<(String, String)>,
    pub(crate) survey_interval: Option<Duration>,
    /// Whether to hear of each agent as it joins, at the price of hearing of every task in the cluster.
    pub(crate) watch_agents: bool,
    pub(crate) constraints: Option<OfferConstraints>,
}

/// What the driver's owner must judge.
#[derive(Debug)]
pub(crate) enum Trouble {
    /// Another attempt follows.
    Disconnected(client::Error),
    Rejected(&'static str, client::Error),
    Unsurveyed(client::Error),
    Fatal(Error),
}

pub(crate) struct Driver {
    client: SchedulerClient,
    subscribe: call::Subscribe,
    operator: MasterClient,
    survey: Option<BoxFuture<'static, Result<Survey, client::Error>>>,
    watch: Option<MasterEvents>,
    supplier: Supplier,
    maintenance: Option<Maintenance>,
}

impl Driver {
    pub(crate) async fn new(framework: Framework, terms: Terms) -> Result<(Self, Core), Error> {
        use capability::Type::{GpuResources, MultiRole, PartitionAware, ReservationRefinement, TaskKillingState};
        let kinds = [TaskKillingState, PartitionAware, MultiRole, ReservationRefinement];
        let kinds = kinds.into_iter().chain(framework.use_gpu_agents.then_some(GpuResources));
        let (hostname, webui_url) = terms.webui.unzip();
        let info = FrameworkInfo {
            id: terms.id.clone(),
            name: framework.name,
            user: "root".to_owned(),
            roles: vec![framework.policy.role.clone()],
            principal: framework.client.principal().map(str::to_owned),
            checkpoint: Some(true),
            hostname,
            webui_url,
            offer_filters: [(framework.policy.role.clone(), worth_offering())].into(),
            failover_timeout: Some(terms.failover_timeout.as_secs_f64()),
            capabilities: kinds.map(|kind| Capability { r#type: Some(kind.into()) }).collect(),
            ..FrameworkInfo::default()
        };
        let operator = MasterClient::new(framework.masters.clone(), &framework.client)?;
        let driver = Self {
            client: SchedulerClient::new(framework.masters, &framework.client)?,
            subscribe: call::Subscribe {
                framework_info: info,
                offer_constraints: terms.constraints,
                suppressed_roles: vec![],
            },
            watch: terms.watch_agents.then(|| operator.subscribe()),
            operator,
            survey: None,
            maintenance: None,
            supplier: Supplier::new(framework.supply).await?,
        };
        let mut rollout = framework.rollout;
        if let Some(rollout) = rollout.as_mut().filter(|rollout| rollout.sha256.is_empty()) {
            rollout.sha256.push(driver.supplier.own_sha256().await?);
        }
        // The real program is known with the master, before the first offer.
        let program = Program::Installed(String::new());
        let launching = Launching {
            executor: ExecutorSpec {
                program,
                args: framework.nodes.executor_args(),
                shutdown_grace: terms.shutdown_grace,
            },
            settings: KubeletSettings::encode(terms.generation, &framework.nodes.kubelet),
            output_to_sandbox: terms.output_to_sandbox,
            rollout,
        };
        let seed = uuid::Uuid::new_v4().as_u64_pair();
        let core = Core::new(framework.policy, launching, terms.id, terms.survey_interval, seed.0 ^ seed.1);
        Ok((driver, core))
    }

    pub(crate) fn follow_maintenance(&mut self, api: kube::Client, lead_time: Duration) {
        self.maintenance = Some(Maintenance::start(self.operator.clone(), api, lead_time));
    }

    /// Waits for news from Mesos, and tells the core. Cancel-safe.
    pub(crate) async fn listen(&mut self, core: &mut Core) -> Option<Trouble> {
        let mut trouble = self.listen_once(core).await;
        for _ in 0..MAX_BATCH {
            if trouble.is_some() {
                break;
            }
            let Some(next) = self.listen_once(core).now_or_never() else { break };
            trouble = next;
        }
        trouble
    }

    async fn listen_once(&mut self, core: &mut Core) -> Option<Trouble> {
        let subscribe = || self.subscribe.clone();
        tokio::select! {
            notice = self.client.next(subscribe) => self.heard(core, notice),
            Some(Some(answer)) = OptionFuture::from(self.maintenance.as_mut().map(Maintenance::next_answer)) => {
                self.client.send(answer);
                None
            }
            Some(survey) = OptionFuture::from(self.survey.as_mut()) => {
                self.survey = None;
                let (survey, trouble) = survey.map_or_else(|error| (None, Some(error)), |survey| (Some(survey), None));
                core.surveyed(Instant::now(), survey);
                trouble.map(Trouble::Unsurveyed)
            }
            Some(notice) = OptionFuture::from(self.watch.as_mut().map(MasterEvents::next)) => {
                if let client::Notice::Event(event) = notice {
                    watched(core, event);
                }
                None
            }
        }
    }

    fn heard(&mut self, core: &mut Core, notice: client::Notice<Event, Call>) -> Option<Trouble> {
        match notice {
            client::Notice::Event(event) => {
                if let Some(subscribed) = &event.subscribed {
                    match self.supplier.program(subscribed.master_info.as_ref()) {
                        Ok(program) => core.supply(program),
                        Err(error) => return Some(Trouble::Fatal(error)),
                    }
                }
                self.maintenance.iter().for_each(|maintenance| maintenance.hear(&event));
                // Subscribing again would take the framework back from the scheduler that has replaced this one.
                let dismissal = event.error.as_ref().map(|error| error.message.clone());
                core.hear(Instant::now(), event);
                dismissal.map(|message| Trouble::Fatal(Error::Dismissed { message, advice: String::new() }))
            }
            client::Notice::Disconnected(error) => {
                core.disconnected();
                Some(Trouble::Disconnected(error))
            }
            client::Notice::Rejected { call, error } => Some(Trouble::Rejected(call.r#type().as_str_name(), error)),
        }
    }

    pub(crate) fn carry_out(&mut self, core: &mut Core) {
        for action in core.take_actions() {
            match action {
                Action::Call(call) => self.client.send(*call),
                Action::Survey => self.survey = Some(survey(self.operator.clone()).boxed()),
            }
        }
    }

    /// Removes the framework. Mesos then ends whatever is left of it.
    pub(crate) async fn tear_down(mut self) {
        self.client.send(Call::teardown());
        self.client.flush().await;
    }
}

/// Every task needs both cpus and memory, and disk alone may be a volume to destroy. Asking for what the smallest
/// pending pod needs would hide how much is free, which is the reason that its owner is given.
fn worth_offering() -> OfferFilters {
    let at_least = |amounts: &[(&str, f64)]| ResourceQuantities {
        quantities: amounts.iter().map(|&(name, value)| (name.to_owned(), value::Scalar { value })).collect(),
    };
    let quantities = vec![at_least(&[(CPUS, 0.001), (MEM, 1.0)]), at_least(&[(DISK, 1.0)])];
    OfferFilters { min_allocatable_resources: Some(MinAllocatableResources { quantities }) }
}

async fn survey(master: MasterClient) -> Result<Survey, client::Error> {
    let (agents, executors) = tokio::try_join!(master.agents(), master.executors())?;
    let recovering = agents.recovered_agents.into_iter().filter_map(|agent| agent.id).collect();
    Ok(Survey { agents: agents.agents, recovering, executors: executors.executors })
}

fn watched(core: &mut Core, event: master::Event) {
    if let Some(added) = event.agent_added {
        core.agent_added(Instant::now(), &added.agent);
    } else if let Some(removed) = event.agent_removed {
        core.agent_removed(&removed.agent_id);
    } else if let Some(agents) = event.subscribed.and_then(|subscribed| subscribed.get_state?.get_agents) {
        for agent in &agents.agents {
            core.agent_added(Instant::now(), agent);
        }
    }
}

/// Never ends if there is no deadline.
pub(crate) async fn sleep_until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline.into()).await,
        None => std::future::pending().await,
    }
}
