//! The scheduler's pure core. It turns pods into Mesos tasks, and follows each task to its end.
//!
//! The caller reports events through the `handle_*` methods, calls [`Core::advance`] with the time, polls for notices
//! and actions, and calls `advance` again by [`Core::poll_timeout`]. Any call to Mesos may be lost, so each one that
//! matters is repeated until Mesos shows its effect. A [`Notice`] is an event for the caller, and an [`Action`] is a
//! request that the caller sends to Mesos.
//!
//! [`Core`] is composed of parts. Each part changes only its own state, and writes its calls, notices and timers to the
//! outbox. `Core` routes each event to the parts that it concerns, and commits the planner's decisions.
//!
//! | module | job |
//! |---|---|
//! | `handlers` | `Core`'s handlers for pods, their admission, tasks, agents, drains, starts, sweeps and offers. Its `offers` is the scheduling cycle. |
//! | `view` | `Core`'s state, for others to read. |
//! | `queue` | The pods that should run, and the order of those that wait. |
//! | `tasks`, `reconciler` | The task table, and its reconciliation. |
//! | `agents`, `listing` | The agent registry, and when to refresh it from the master. |
//! | `readiness` | Whether an agent can run pods at all. |
//! | `offers` | The offer pool, which sends `ACCEPT` and `DECLINE`, and when to `REVIVE` and `SUPPRESS`. |
//! | `planner` | Decides placements and preemptions with `mesolet_placement`, and changes nothing. |
//! | `resources` | What a pod takes from an offer. |
//! | `gangs`, `assumed`, `nominations` | Pods that launch together, that wait for their volumes, or that have preempted others. |
//! | `growth` | The extra tasks of pods that were resized. |
//! | `port_conflicts` | Host ports on which a node has found another program. |
//! | `service_ports` | The ports of LoadBalancer Services, and the tasks that hold them. |
//! | `explain` | When to work out why pods are pending. |
//! | `rollout`, `fixed_settings` | Upgrades of running executors, and the settings that only a restart changes. |
//! | `starts` | Giving an executor to each Node that has none. |
//! | `sweeps` | Cleaning an agent up after its executor has died. |
//! | `outbox`, `timers` | What the core puts out: calls, notices and deadlines. |
//! | `packed` | Compact forms of Mesos messages. |
//! | `harness` | The core with no Mesos, for tests and benchmarks of placement. |

mod agents;
mod assumed;
mod explain;
mod fixed_settings;
mod gangs;
mod growth;
mod handlers;
mod harness;
mod listing;
mod nominations;
mod offers;
mod outbox;
mod packed;
mod planner;
mod port_conflicts;
mod queue;
mod readiness;
mod reconciler;
mod resources;
mod rollout;
mod service_ports;
mod starts;
mod sweeps;
mod tasks;
#[cfg(test)]
pub(crate) mod tests;
mod timers;
mod view;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use mesolet_contract::{Program, TaskId};
use mesolet_placement::{DisruptionBudgets, Placer};
use mesolet_pod::NamespacedName;
use mesolet_proto::v1::scheduler::{Event, event};
use mesolet_proto::v1::{AgentId, FrameworkId};

use self::agents::AgentRegistry;
pub(crate) use self::agents::agent_node;
use self::assumed::AssumedPods;
use self::explain::Explainer;
use self::gangs::Gangs;
use self::growth::Growth;
pub use self::harness::PlacementHarness;
pub(crate) use self::listing::AgentList;
use self::listing::ListingSchedule;
use self::nominations::Nominations;
use self::offers::OfferPool;
pub(crate) use self::outbox::{Action, Launch, LaunchDetails, Notice, RolloutState, Termination};
use self::outbox::{Outbox, Timer};
use self::port_conflicts::PortConflicts;
use self::queue::PodQueue;
pub(crate) use self::readiness::{NotReady, NotReadyReason};
use self::reconciler::{RECONCILE_INTERVAL, Reconciler, TASK_LIST_TIMEOUT};
use self::resources::KubeletPort;
pub use self::resources::TaskSize;
pub(crate) use self::resources::usable_roles;
use self::rollout::RolloutController;
use self::service_ports::ServicePortTable;
pub(crate) use self::service_ports::{PortRequest, PortState, PortStatus};
use self::starts::Starts;
use self::sweeps::Sweeps;
use self::tasks::TaskTable;
pub(crate) use self::tasks::is_out_of_contact;
pub(crate) use self::timers::Timers;
pub(crate) use self::view::{
    AgentDescription, AgentOverview, Counts, ExecutorIdentity, PodState, PodView, TaskView, View,
};
use crate::policy::{LaunchConfig, Policy};
use crate::reserved_ports::{KUBELET, MESOS_MASTER};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum CorePhase {
    Running,
    /// Executors are shut down as they become idle.
    ShuttingDown,
    ShutDown,
}

pub(crate) struct Core {
    policy: Policy,
    launch_config: LaunchConfig,
    phase: CorePhase,
    framework: Option<FrameworkId>,
    master_region: Option<String>,
    kubelet_port: KubeletPort,
    keeps_executors: bool,
    random_state: u64,
    pods: PodQueue,
    tasks: TaskTable,
    reconciler: Reconciler,
    agents: AgentRegistry,
    listing_schedule: ListingSchedule,
    offers: OfferPool,
    placer: Placer<AgentId>,
    budgets: DisruptionBudgets,
    gangs: Gangs,
    growth: Growth,
    assumed: AssumedPods,
    nominations: Nominations,
    port_conflicts: PortConflicts,
    service_ports: ServicePortTable,
    /// The shared ports for which these tasks have just got an extra task. One that fails is not replaced at once.
    recently_held_ports: BTreeSet<(TaskId, u16)>,
    /// The agents whose waiting pods with `nodeName` must be checked again.
    readmission_due: BTreeSet<AgentId>,
    explainer: Explainer,
    rollout: RolloutController,
    starts: Starts,
    sweeps: Sweeps,
    out: Outbox,
}

impl Core {
    /// `framework` is the ID of an earlier subscription. With a `listing_interval` the core tracks all agents, as a
    /// service does. With none, as for `mesolet run`, it lists them only when it must.
    pub(crate) fn new(
        policy: Policy,
        launch_config: LaunchConfig,
        framework: Option<FrameworkId>,
        listing_interval: Option<Duration>,
        seed: u64,
    ) -> Self {
        Self {
            phase: CorePhase::Running,
            framework,
            master_region: None,
            kubelet_port: KubeletPort::NoApiServer,
            keeps_executors: false,
            random_state: seed,
            pods: PodQueue::default(),
            tasks: TaskTable::default(),
            reconciler: Reconciler::new(),
            agents: AgentRegistry::default(),
            listing_schedule: ListingSchedule::new(listing_interval),
            offers: OfferPool::default(),
            placer: Placer::new(policy.scoring, policy.max_pods),
            budgets: DisruptionBudgets::default(),
            gangs: Gangs::default(),
            growth: Growth::default(),
            assumed: AssumedPods::default(),
            nominations: Nominations::default(),
            port_conflicts: PortConflicts::default(),
            service_ports: ServicePortTable::default(),
            recently_held_ports: BTreeSet::new(),
            readmission_due: BTreeSet::new(),
            explainer: Explainer::default(),
            rollout: RolloutController::default(),
            starts: Starts::default(),
            sweeps: Sweeps::default(),
            out: Outbox::default(),
            policy,
            launch_config,
        }
    }

    /// Must be the first call if there is an API server. Then an agent is used only while it has a Node, and a pod's
    /// end is stored before it is acknowledged. With no `kubelet_port`, each executor takes one from its offer, for
    /// when it cannot have 10250.
    pub(crate) fn use_api_server(&mut self, kubelet_port: Option<u16>) {
        self.kubelet_port = kubelet_port.map_or(KubeletPort::FromOffer, KubeletPort::Fixed);
        self.policy.reserved_ports.add(kubelet_port, KUBELET);
        self.placer.require_node_objects();
    }

    fn has_api_server(&self) -> bool {
        self.kubelet_port != KubeletPort::NoApiServer
    }

    /// For passing on the API server's namespaces, claims and volumes. [`Core::advance`] acts on the changes.
    pub(crate) fn placer(&mut self) -> &mut Placer<AgentId> {
        &mut self.placer
    }

    pub(crate) fn set_budget(&mut self, name: &NamespacedName, budget: Option<&PodDisruptionBudget>) {
        self.budgets.set(name, budget);
    }

    /// Sets the program that new executors run.
    pub(crate) fn set_program(&mut self, program: Program) {
        self.launch_config.executor.program = program;
    }

    /// Every later task carries them, so that its pod finds them closed from its first packet.
    pub(crate) fn set_mesos_endpoints(&mut self, endpoints: mesolet_config::Endpoints) {
        if self.launch_config.settings.mesos_endpoints != endpoints {
            self.launch_config.settings.mesos_endpoints = endpoints;
            self.pods.replace_settings(&self.launch_config.settings, self.policy.secrets);
        }
    }

    /// SplitMix64. IDs have to differ, not to be secret.
    pub(crate) fn random(&mut self) -> u64 {
        self.random_state = self.random_state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.random_state ^ (self.random_state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    /// From now on an executor with no task is shut down. The caller removes the pods.
    pub(crate) fn begin_shutdown(&mut self) {
        if self.phase == CorePhase::Running {
            self.phase = CorePhase::ShuttingDown;
        }
    }

    pub(crate) fn handle_event(&mut self, now: Instant, event: Event) {
        use event::Type;
        match (event.r#type(), event) {
            (Type::Subscribed, Event { subscribed: Some(it), .. }) => {
                let master_port = it.master_info.as_ref().and_then(|master| master.port.try_into().ok());
                self.policy.reserved_ports.add(master_port, MESOS_MASTER);
                self.master_region = it.master_info.and_then(|master| Some(master.domain?.fault_domain?.region.name));
                self.handle_subscribed(now, it.framework_id);
            }
            (Type::Offers, Event { offers: Some(it), .. }) => {
                it.offers.into_iter().for_each(|offer| self.handle_offer(now, offer));
            }
            (Type::Rescind, Event { rescind: Some(it), .. }) => self.offers.rescind(&it.offer_id),
            (Type::Update, Event { update: Some(it), .. }) => self.handle_status(now, it.status),
            (Type::Message, Event { message: Some(it), .. }) => self.handle_message(now, it),
            (Type::Failure, Event { failure: Some(it), .. }) => self.handle_failure(now, it),
            (Type::Error, _) => self.handle_disconnect(),
            _ => {}
        }
    }

    fn handle_subscribed(&mut self, now: Instant, framework: FrameworkId) {
        let resubscribed = self.framework.replace(framework.clone()).is_some();
        self.out.connected = true;
        self.out.notify(Notice::Subscribed(framework));
        self.offers.reset();
        self.out.timers.cancel(&Timer::Revive);
        self.explainer.handle_subscribed(now, &mut self.out);
        // A new framework has no executors to find, so `mesolet run` needs the list only to check host ports.
        if resubscribed || self.listing_schedule.is_periodic() || self.pods.iter().any(|pod| pod.has_host_ports()) {
            self.listing_schedule.handle_subscribed(now, &mut self.out);
        }
        self.tasks.handle_subscribed(now, &mut self.out);
        if !resubscribed {
            return self.out.timers.set(Timer::ReconcileAll, now + RECONCILE_INTERVAL);
        }
        self.reconciler.request_all(now, &self.tasks, &mut self.out);
        self.service_ports.reconcile_all(&mut self.out);
        if self.tasks.iter().any(|task| !task.launch.ports.is_empty()) {
            self.search_for_shared_ports(now);
        }
        // The offer filters of the earlier subscription may still be in force.
        self.request_offers(now);
        // A waiting pod may already have a task, from a scheduler that died before the bind, and must not get a second.
        if self.has_api_server() {
            self.out.timers.set(Timer::AwaitTaskList, now + TASK_LIST_TIMEOUT);
        }
    }

    pub(crate) fn handle_disconnect(&mut self) {
        self.out.connected = false;
        self.offers.reset();
    }

    /// Acts on everything that was reported since the last call, and on the timers that are due.
    pub(crate) fn advance(&mut self, now: Instant) {
        self.retry_unschedulable_pods(now);
        while let Some(timer) = self.out.timers.pop_due(now) {
            self.handle_timer(now, timer);
        }
        self.readmit_pods(now);
        if self.out.connected {
            self.sync_service_ports(now);
            self.answer_offers(now);
        }
        self.readmit_pods(now);
        self.retry_unschedulable_pods(now);
        if self.phase == CorePhase::ShuttingDown {
            self.shut_down_idle_executors(now);
        }
    }

    /// Mesos offers a declined agent again early only if more is free there. A changed label or taint needs a `REVIVE`.
    fn retry_unschedulable_pods(&mut self, now: Instant) {
        if self.placer.take_needs_retry() {
            self.request_offers(now);
        }
    }

    fn handle_timer(&mut self, now: Instant, timer: Timer) {
        let out = &mut self.out;
        match timer {
            Timer::ListAgents => self.listing_schedule.handle_timer(out),
            Timer::AwaitAgentList | Timer::AwaitTaskList => {}
            Timer::Revive => self.revive(now),
            Timer::Explain => self.explain_pending_pods(now),
            Timer::Reconcile => self.reconciler.handle_timer(now, out),
            Timer::ReconcileAll => {
                self.reconciler.request_all(now, &self.tasks, out);
                self.service_ports.reconcile_all(out);
            }
            Timer::ServicePorts(agent) => self.service_ports.mark_changed(&agent),
            Timer::RepeatShutdown => self.repeat_shutdowns(now),
            Timer::StartUpgrades => self.rollout.start_upgrades(now, &self.launch_config, out),
            Timer::Requeue(uid) => self.enqueue(now, &uid),
            Timer::SharedPortSearch => {}
            Timer::SharedPortRecheck => self.recheck_shared_ports(now),
            Timer::Admission(uid) => self.handle_admission_timer(now, &uid),
            Timer::PortConflicts(agent) => {
                self.port_conflicts.handle_timer(now, &agent, out);
                self.request_offers(now);
            }
            Timer::Launch(id) => {
                self.tasks.decline_offers(&id, out);
                self.reconciler.request(now, self.tasks.get(&id), out);
            }
            Timer::Kill(id) => self.tasks.send_kill(now, &id, out),
            Timer::Update(id) => self.tasks.send_update(now, &id, self.policy.secrets, out),
            Timer::Unreachable(id) => self.handle_unreachable_timeout(now, &id),
            Timer::QueryExecutor(agent) => self.rollout.query(now, &agent, &self.launch_config, out),
            Timer::Start(agent) => self.handle_start_timer(now, &agent),
            Timer::IdleExecutor(agent) => self.handle_idle_timer(&agent),
            Timer::Sweep(agent) => self.handle_sweep_timer(now, &agent),
            Timer::DrainedExecutor(agent) => self.handle_drained_executor_timer(now, &agent),
            Timer::Nomination(agent) => self.handle_nomination_timer(now, &agent),
            Timer::GrowthRequest(parent) => self.growth.remove_request(&parent, out),
            Timer::ExtraLaunch(id) => self.growth.handle_launch_timeout(&id, out),
            Timer::Gang(group) => self.handle_gang_timer(now, &group),
            Timer::AssumedPod(uid) => self.handle_assumed_pod_timeout(now, &uid),
        }
    }

    pub(crate) fn poll_timeout(&self) -> Option<Instant> {
        self.out.timers.next()
    }

    pub(crate) fn poll_notice(&mut self) -> Option<Notice> {
        self.out.poll_notice()
    }

    pub(crate) fn poll_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.out.actions)
    }
}
