//! Turns pods into tasks, and follows each to its end.
//!
//! The caller reports what has happened, calls [`Core::advance`] with the time, takes the actions and notices, and
//! comes back by [`Core::deadline`]. Any call may be lost, so whatever matters is repeated until Mesos shows its effect.
//!
//! | module | job |
//! |---|---|
//! | `pods`, `tasks`, `agents` | What should run, what does, and where. |
//! | `offers`, `choose` | Answering offers, with the placer's choice of agent. |
//! | `pending` | Telling why a pod waits. |
//! | `gangs`, `preempt`, `seats` | Pods that launch together, that make room, or that wait for their claims. |
//! | `binding` | What differs beside an API server. |
//! | `reconcile` | Asking the master about tasks. |
//! | `requests`, `rollout` | Messages to executors, and their upgrades. |
//! | `sweeps` | Clearing an agent after a dead executor. |
//! | `view`, `inventory` | The state, for the operator's port. |
//! | `calls`, `timers`, `packed` | The calls of the scheduler API, named deadlines, and small forms of messages. |
//! | `rehearsal` | The core with no Mesos, for tests and benchmarks. |

mod agents;
mod binding;
mod calls;
mod choose;
mod fetches;
mod gangs;
mod inventory;
mod offers;
mod packed;
mod pending;
mod pods;
mod preempt;
mod reconcile;
mod rehearsal;
mod requests;
mod rollout;
mod seats;
mod sweeps;
mod tasks;
#[cfg(test)]
pub(crate) mod tests;
mod timers;
mod view;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use mesolet_contract::{Program, Progress, TaskId};
use mesolet_pod::{PodName, PodUid};
use mesolet_proto::v1::scheduler::{Call, Event, event};
use mesolet_proto::v1::{AgentId, ExecutorId, FrameworkId};

pub(crate) use self::agents::Survey;
use self::agents::{Agent, Surveying};
use self::binding::Membership;
pub(crate) use self::binding::{AgentFacts, Peer};
use self::gangs::Gang;
pub(crate) use self::inventory::Counts;
use self::offers::Offers;
use self::packed::Totals;
use self::pods::{Pod, Rank};
use self::preempt::Budget;
use self::reconcile::Reconciling;
pub use self::rehearsal::Rehearsal;
use self::rollout::Rolling;
pub(crate) use self::rollout::RolloutState;
use self::seats::Seats;
use self::sweeps::Sweeps;
use self::tasks::Task;
pub(crate) use self::tasks::{Ending, Launch, is_silence};
pub(crate) use self::timers::Timers;
pub(crate) use self::view::{AgentSighting, PodState, PodView, TaskView, View};
use crate::place::{Binding, Explanation, Node, Placer};
use crate::policy::{Launching, Policy};

#[derive(Debug)]
pub(crate) enum Action {
    Call(Box<Call>),
    /// List the master's agents and executors, and answer with [`Core::surveyed`].
    Survey,
}

/// What the caller may have to store or show. It does so before it carries out the actions of the same step: a launch
/// is then on record before Mesos hears of it, and an end before it is acknowledged.
#[derive(Debug)]
pub(crate) enum Notice {
    Subscribed(FrameworkId),
    /// An agent is new, or has changed. Beside an API server this is its Node, and it must have one.
    Agent(AgentId, Arc<Node>),
    AgentRemoved(AgentId),
    /// [`Core::agent_facts`] may have changed.
    AgentChanged(AgentId),
    /// The answer to [`Core::ask_about`]: it is unreachable, or else gone for good.
    AgentAbsent {
        agent: AgentId,
        gone: bool,
    },
    /// A framework message that answers nothing. It does not prove its sender.
    Message(AgentId, ExecutorId, Vec<u8>),
    /// The agent that is being cleared for a pod.
    Nominated(PodUid, Option<AgentId>),
    /// The victim is to be deleted.
    Preempted {
        victim: PodUid,
        by: PodUid,
        agent: AgentId,
    },
    /// An earlier scheduler launched a task for this pod, and did not live to bind it.
    Adopted(Launch),
    /// The reason why a pod has no task has changed.
    Pending(PodUid, PodName, Explanation),
    /// A pod's claims waited for it. It is launched once these are written and the claims are bound.
    Bind(Vec<Binding>),
    Launched(Launch, Box<Placed>),
    Progress(TaskId, Box<Progress>),
    /// A task ended before its pod began, and the pod will be placed again.
    FalseStart {
        task: TaskId,
        message: String,
        /// It is no race, so the same launch would fail again.
        executor_at_fault: bool,
        executor_died: bool,
    },
    /// The pod runs on as it was, without its latest change.
    UpdateRefused(TaskId, String),
    /// The executor on the named node has not taken its settings, or not understood a message.
    ExecutorRefused(String, String),
    /// How the executor on the named node now stands to this scheduler's program and settings, and why.
    Rollout(String, RolloutState, Option<String>),
    /// Why the named node did not run the executor that it fetched.
    FetchRefused(String, &'static str),
    /// The named node has been cleared of what a dead executor left, or why not.
    Swept(String, Option<String>),
    /// The core has forgotten the pod, and none of it runs. Said once for every pod.
    Ended(PodUid, Box<Ending>),
    /// After [`Core::retire`]: no task or executor is left.
    Retired,
}

/// Where a task went, for people and for whoever reads its sandbox.
#[derive(Debug)]
pub(crate) struct Placed {
    pub(crate) node: String,
    pub(crate) agent_url: Option<mesolet_proto::v1::Url>,
    pub(crate) offered: String,
    pub(crate) taken: String,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Survey,
    /// Offers have waited long enough for a survey.
    Hold,
    /// Offers have waited long enough for the master to list an earlier scheduler's tasks.
    Strays,
    Revive,
    Explain,
    Reconcile,
    ReconcileAll,
    Retire,
    /// Executors may get their turns to upgrade.
    Turns,
    Requeue(PodUid),
    Launch(TaskId),
    Kill(TaskId),
    Update(TaskId),
    Unreachable(TaskId),
    Configure(AgentId),
    Ask(AgentId),
    Sweep(AgentId),
    Promise(AgentId),
    Gang(PodName),
    Seat(PodUid),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Life {
    Working,
    /// Executors are shut down as they become idle.
    Retiring,
    Retired,
}

pub(crate) struct Core {
    policy: Policy,
    launching: Launching,
    life: Life,
    framework: Option<FrameworkId>,
    connected: bool,
    pods: BTreeMap<PodUid, Pod>,
    /// The pods that wait for an offer, in the order in which they get one.
    queue: BTreeMap<Rank, PodUid>,
    /// Every task that may be live, strays included.
    tasks: BTreeMap<TaskId, Task>,
    /// A pod has at most one task.
    task_of: BTreeMap<PodUid, TaskId>,
    /// The caller has yet to hear of their end, and must not bring them back by upserting them meanwhile.
    ended_untold: BTreeSet<PodUid>,
    /// Boxed, since a map leaves up to half of its slots empty.
    agents: BTreeMap<AgentId, Box<Agent>>,
    totals: Totals,
    placer: Placer,
    gangs: BTreeMap<PodName, Gang>,
    seats: Seats,
    budgets: BTreeMap<PodName, Budget>,
    /// Present beside an API server.
    membership: Option<Membership>,
    offers: Offers,
    /// Since [`Core::take_offer_count`].
    offer_count: u64,
    surveying: Surveying,
    reconciling: Reconciling,
    rolling: Rolling,
    sweeps: Sweeps,
    timers: Timers<Timer>,
    /// Counts pods and their changes.
    serial: u64,
    entropy: u64,
    actions: Vec<Action>,
    notices: VecDeque<Notice>,
}

impl Core {
    /// `framework` is the ID of an earlier subscription. With a `survey_interval` the core keeps track of all agents;
    /// with none it asks about them only when it must.
    pub(crate) fn new(
        policy: Policy,
        launching: Launching,
        framework: Option<FrameworkId>,
        survey_interval: Option<Duration>,
        seed: u64,
    ) -> Self {
        Self {
            placer: choose::placer(&policy),
            policy,
            launching,
            life: Life::Working,
            framework,
            connected: false,
            pods: BTreeMap::new(),
            queue: BTreeMap::new(),
            tasks: BTreeMap::new(),
            task_of: BTreeMap::new(),
            ended_untold: BTreeSet::new(),
            agents: BTreeMap::new(),
            totals: Totals::default(),
            gangs: BTreeMap::new(),
            seats: Seats::default(),
            budgets: BTreeMap::new(),
            membership: None,
            offers: Offers::default(),
            offer_count: 0,
            surveying: Surveying::new(survey_interval),
            reconciling: Reconciling::default(),
            rolling: Rolling::default(),
            sweeps: Sweeps::default(),
            timers: Timers::default(),
            serial: 0,
            entropy: seed,
            actions: Vec::new(),
            notices: VecDeque::new(),
        }
    }

    pub(crate) fn hear(&mut self, now: Instant, event: Event) {
        match (event.r#type(), event) {
            (event::Type::Subscribed, Event { subscribed: Some(it), .. }) => self.subscribed(now, it.framework_id),
            (event::Type::Offers, Event { offers: Some(it), .. }) => {
                it.offers.into_iter().for_each(|offer| self.offered(now, offer));
            }
            (event::Type::Rescind, Event { rescind: Some(it), .. }) => self.rescinded(&it.offer_id),
            (event::Type::Update, Event { update: Some(it), .. }) => self.status(now, it.status),
            (event::Type::Message, Event { message: Some(it), .. }) => self.answered(now, it),
            (event::Type::Failure, Event { failure: Some(it), .. }) => self.failed(now, it),
            (event::Type::Error, _) => self.disconnected(),
            _ => {}
        }
    }

    fn subscribed(&mut self, now: Instant, framework: FrameworkId) {
        let returning = self.framework.replace(framework.clone()).is_some();
        self.connected = true;
        self.notices.push_back(Notice::Subscribed(framework));
        self.restart_offers(now, returning);
        self.restart_surveys(now, returning);
        self.restart_reconciliation(now, returning);
        if returning && self.membership.is_some() {
            self.await_strays(now);
        }
        for id in self.tasks.keys().cloned().collect::<Vec<_>>() {
            self.hasten(now, &id);
        }
    }

    /// Offers do not outlive a subscription.
    pub(crate) fn disconnected(&mut self) {
        self.connected = false;
        self.offers = Offers::default();
    }

    /// Where new executors come from.
    pub(crate) fn supply(&mut self, program: Program) {
        self.launching.executor.program = program;
    }

    /// From now on an executor with no task is shut down. The caller removes the pods.
    pub(crate) fn retire(&mut self) {
        if self.life == Life::Working {
            self.life = Life::Retiring;
        }
    }

    /// Acts on all that was reported since the last call, and on the deadlines that have come.
    pub(crate) fn advance(&mut self, now: Instant) {
        self.heed_placer(now);
        while let Some(timer) = self.timers.pop_due(now) {
            match timer {
                Timer::Survey => self.survey(),
                Timer::Hold | Timer::Strays => {}
                Timer::Revive => self.revive(now),
                Timer::Explain => self.explain_pending(now),
                Timer::Reconcile => self.reconcile(now),
                Timer::ReconcileAll => self.restart_reconciliation(now, true),
                Timer::Retire => self.repeat_shutdowns(now),
                Timer::Requeue(uid) => self.enqueue(now, &uid),
                Timer::Launch(id) => self.launch_unanswered(now, &id),
                Timer::Kill(id) => self.send_kill(now, &id),
                Timer::Update(id) => self.send_update(now, &id),
                Timer::Unreachable(id) => self.give_up_on(now, &id),
                Timer::Configure(agent) => self.send_settings(now, &agent),
                Timer::Turns => self.give_turns(now),
                Timer::Ask(agent) => self.ask(now, &agent),
                Timer::Sweep(agent) => self.sweep_timer(now, &agent),
                Timer::Promise(agent) => self.check_promise(now, &agent),
                Timer::Gang(group) => self.gang_timer(now, &group),
                Timer::Seat(uid) => self.seat_expired(now, &uid),
            }
        }
        if self.connected {
            self.answer_offers(now);
        }
        self.heed_placer(now);
        if self.life == Life::Retiring {
            self.shut_idle_executors_down(now);
        }
    }

    /// Mesos offers a declined agent again only when more is free there, and cannot know what else a pod waits for.
    fn heed_placer(&mut self, now: Instant) {
        if self.placer.take_stirred() {
            self.want_offers(now);
        }
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.timers.next()
    }

    pub(crate) fn next_notice(&mut self) -> Option<Notice> {
        let notice = self.notices.pop_front()?;
        if let Notice::Ended(uid, _) = &notice {
            self.ended_untold.remove(uid);
        }
        Some(notice)
    }

    pub(crate) fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    /// With no subscription a call is dropped: the next one begins by repeating what is unanswered.
    fn call(&mut self, call: Call) {
        if self.connected {
            self.actions.push(Action::Call(Box::new(call)));
        }
    }

    /// SplitMix64. IDs have to differ, not to be secret.
    pub(crate) fn random(&mut self) -> u64 {
        self.entropy = self.entropy.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.entropy ^ (self.entropy >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }
}
