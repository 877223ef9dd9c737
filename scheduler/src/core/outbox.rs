//! Where the core's parts put their output: calls to Mesos, notices to the caller, and timers.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use mesolet_contract::{StatusSummary, StatusUpdate, TaskId};
use mesolet_placement::{Explanation, Node, VolumeBinding};
use mesolet_pod::admission::Rejection;
use mesolet_pod::requests::HostPort;
use mesolet_pod::{NamespacedName, PodUid};
use mesolet_proto::v1::scheduler::{Call, call};
use mesolet_proto::v1::{AgentId, ExecutorId, Filters, FrameworkId, OfferId, TaskState, Url};
use serde::Serialize;

use super::timers::Timers;

#[derive(Debug)]
pub(crate) enum Action {
    /// The driver adds the framework's ID.
    Call(Box<Call>),
    /// List the master's agents and executors, and answer with `Core::handle_agent_list`.
    ListAgents,
}

/// Timers that are due at the same instant fire in this order. `Core::handle_timer` says what each one does.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    ListAgents,
    /// While this is set, offers wait for the first list of agents.
    AwaitAgentList,
    /// While this is set, offers wait for the master to list an earlier scheduler's tasks.
    AwaitTaskList,
    Revive,
    Explain,
    Reconcile,
    ReconcileAll,
    RepeatShutdown,
    StartUpgrades,
    Requeue(PodUid),
    Admission(PodUid),
    PortConflicts(AgentId),
    /// While this is set, offers are read for ports that a pod uses and no task holds.
    SharedPortSearch,
    SharedPortRecheck,
    ServicePorts(AgentId),
    Launch(TaskId),
    Kill(TaskId),
    Update(TaskId),
    Unreachable(TaskId),
    QueryExecutor(AgentId),
    Start(AgentId),
    IdleExecutor(AgentId),
    Sweep(AgentId),
    DrainedExecutor(AgentId),
    Nomination(AgentId),
    GrowthRequest(TaskId),
    ExtraLaunch(mesolet_proto::v1::TaskId),
    Gang(NamespacedName),
    AssumedPod(PodUid),
}

#[derive(Default)]
pub(super) struct Outbox {
    /// Whether there is a subscription.
    pub(super) connected: bool,
    pub(super) timers: Timers<Timer>,
    pub(super) actions: Vec<Action>,
    notices: VecDeque<Notice>,
    /// The pods whose task has ended, with the `Notice::Ended` still in `notices`.
    unpolled_ends: BTreeSet<PodUid>,
    /// For each pod the task that has ended, with the acknowledgement of its latest status.
    withheld_acks: BTreeMap<PodUid, (TaskId, Option<call::Acknowledge>)>,
    /// For each drained agent, the acknowledgements that wait for its executor to exit.
    acks_awaiting_exit: BTreeMap<AgentId, Vec<call::Acknowledge>>,
}

impl Outbox {
    /// With no subscription the call is dropped. The next subscription begins by repeating whatever is unanswered.
    pub(super) fn call(&mut self, call: impl Into<Call>) {
        if self.connected {
            self.actions.push(Action::Call(Box::new(call.into())));
        }
    }

    pub(super) fn decline(&mut self, offer_ids: Vec<OfferId>, refuse: Duration) {
        self.call(call::Decline { offer_ids, filters: Some(Filters { refuse_seconds: Some(refuse.as_secs_f64()) }) });
    }

    pub(super) fn message(&mut self, agent: &AgentId, executor: &ExecutorId, data: Vec<u8>) {
        self.call(call::Message { agent_id: agent.clone(), executor_id: executor.clone(), data });
    }

    /// Keeps the task's acknowledgements back until `Core::acknowledge_end`. Meanwhile the agent repeats the terminal
    /// status, so the end survives a crash of the scheduler.
    pub(super) fn withhold_acks(&mut self, id: &TaskId) {
        self.withheld_acks.insert(id.uid().clone(), (id.clone(), None));
    }

    pub(super) fn acknowledge(&mut self, id: Option<&TaskId>, ack: call::Acknowledge) {
        match id.and_then(|id| self.withheld_acks.get_mut(id.uid())) {
            Some((task, kept)) if Some(&*task) == id => *kept = Some(ack),
            _ => self.send_ack(ack),
        }
    }

    pub(super) fn release_ack(&mut self, uid: &PodUid) {
        if let Some((_, Some(ack))) = self.withheld_acks.remove(uid) {
            self.send_ack(ack);
        }
    }

    fn send_ack(&mut self, ack: call::Acknowledge) {
        match self.acks_awaiting_exit.get_mut(&ack.agent_id) {
            Some(queued) => queued.push(ack),
            None => self.call(ack),
        }
    }

    /// Queues the agent's acknowledgements from now on.
    pub(super) fn await_executor_exit(&mut self, agent: &AgentId) {
        self.acks_awaiting_exit.entry(agent.clone()).or_default();
    }

    pub(super) fn stop_awaiting_executor_exit(&mut self, agent: &AgentId) {
        self.acks_awaiting_exit.remove(agent).into_iter().flatten().for_each(|ack| self.call(ack));
    }

    pub(super) fn notify(&mut self, notice: Notice) {
        self.notices.push_back(notice);
    }

    pub(super) fn notify_ended(&mut self, uid: &PodUid, task: Option<TaskId>, last: StatusUpdate) {
        self.unpolled_ends.extend(task.as_ref().map(|_| uid.clone()));
        let StatusUpdate { state, message, summary, .. } = last;
        self.notify(Notice::Ended(uid.clone(), Box::new(Termination { task, state, message, summary })));
    }

    /// Whether the pod's task has ended, and the caller has yet to poll the notice.
    pub(super) fn has_unpolled_end(&self, uid: &PodUid) -> bool {
        self.unpolled_ends.contains(uid)
    }

    pub(super) fn poll_notice(&mut self) -> Option<Notice> {
        let notice = self.notices.pop_front()?;
        if let Notice::Ended(uid, _) = &notice {
            self.unpolled_ends.remove(uid);
        }
        Some(notice)
    }
}

/// Something that the caller may have to store or show. It must do so before it carries out the actions of the same
/// step, so that a launch is on record before Mesos gets it, and a task's end before it is acknowledged.
#[derive(Debug)]
pub(crate) enum Notice {
    /// With the ID that the master has given, or confirmed.
    Subscribed(FrameworkId),
    /// An agent can take pods, or its node has changed. With an API server this is its Node object.
    AgentAvailable(AgentId, Arc<Node>),
    /// The agent is gone, or has lost its Node.
    AgentRemoved(AgentId),
    /// `Core::agent_description` may have changed.
    AgentChanged(AgentId),
    /// The answer to `Core::probe_agent`: the agent is unreachable or, if `gone`, will not return.
    AgentAbsent { agent: AgentId, gone: bool },
    /// A framework message that is not for the core, such as a request for certificates.
    /// Its sender is not authenticated.
    Message(AgentId, ExecutorId, Vec<u8>),
    /// `Core::service_port_status` may have changed.
    ServicePortsChanged,
    /// The pod's nominated node has been set or cleared.
    Nominated(PodUid, Option<AgentId>),
    /// The caller must delete the victim.
    Preempted { victim: PodUid, by: PodUid, agent: AgentId },
    /// The caller must have the victim's kubelet stop it, for a critical pod that names their node.
    PreemptedForCritical { victim: PodUid, by: PodUid },
    /// The pod does not fit the node that it names. The caller must fail it, and remove it from the core.
    Rejected(PodUid, Rejection),
    /// An earlier scheduler launched this task, and died before it bound the pod.
    Adopted(Launch),
    /// The reason why a pod has no task has changed.
    Pending(PodUid, NamespacedName, Explanation),
    /// The caller must write these to the API server. Their pod is launched once its claims are bound.
    BindVolumes(Vec<VolumeBinding>),
    /// The task's `ACCEPT` is among the actions.
    Launched(Launch, Box<LaunchDetails>),
    /// A status that is not terminal.
    StatusUpdate(TaskId, Box<StatusUpdate>),
    /// A task ended before its pod ran, and the pod is placed again. `executor_at_fault` says that
    /// the cause is not a race, so the same launch would fail again.
    LaunchFailed { task: TaskId, message: String, executor_at_fault: bool, executor_died: bool },
    /// The pod keeps running, without its latest change.
    UpdateRefused(TaskId, String),
    /// The executor on the named node has not understood a message.
    NotUnderstood(String, String),
    /// The upgrade of the executor on the named node has a new state, perhaps with a cause.
    UpgradeChanged(String, RolloutState, Option<String>),
    /// Why the named node did not run the executor that it fetched.
    FetchCheckFailed(String, &'static str),
    /// The start task on the named node has ended, with the cause if it failed.
    StartEnded(String, Option<String>),
    /// The executor on the named node has been told to exit.
    ExecutorShutDown(String),
    /// A sweep of the named node has ended, with the cause if it failed.
    SweepEnded(String, Option<String>),
    /// The core has forgotten the pod, and none of it runs. Sent once for every pod.
    Ended(PodUid, Box<Termination>),
    /// After `Core::begin_shutdown`: no task or executor is left.
    ShutDown,
}

/// Everything that a later scheduler needs to recover a task.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Launch {
    pub(crate) task: TaskId,
    pub(crate) agent: AgentId,
    pub(crate) executor: ExecutorId,
    pub(crate) ports: Vec<HostPort>,
    /// The task has left `TASK_STAGING`: the executor has accepted the pod, so its containers may have run.
    pub(crate) started: bool,
}

/// Where a task went and what it took, for logs and for reading its sandbox.
#[derive(Debug)]
pub(crate) struct LaunchDetails {
    pub(crate) node: String,
    pub(crate) agent_url: Option<Url>,
    pub(crate) offered: String,
    pub(crate) taken: String,
}

/// How a pod ended.
#[derive(Clone, Debug)]
pub(crate) struct Termination {
    pub(crate) task: Option<TaskId>,
    pub(crate) state: TaskState,
    pub(crate) message: String,
    /// Present if the executor saw the pod end.
    pub(crate) summary: Option<StatusSummary>,
}

/// How an executor compares with this scheduler's program and settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum RolloutState {
    Unknown,
    Current,
    /// Upgraded as far as it can be. It keeps some setting until it exits.
    NeedsRestart,
    /// Outdated, and waiting for its turn to upgrade.
    Waiting,
    Upgrading,
    /// It cannot upgrade at present, and is tried again later.
    Blocked,
    RolledBack,
    /// Waiting, while the rollout is halted.
    Halted,
}
