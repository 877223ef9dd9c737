//! The report on one pod, made from its snapshot.

use jiff::Timestamp;
use mesolet_contract::{DefaultRequests, Phase, Redactor, StatusUpdate, TaskRequests};
use mesolet_placement::UnschedulableReason::NodeNotReady;
use mesolet_pod::PodExt;
use mesolet_proto::resources::Scalar;
use mesolet_proto::v1::TaskState;
use mesolet_scheduler::inspect::{LeaderInfo, PodSnapshot, PodStage, TaskSnapshot};

use super::allocation::Amount;
use crate::diagnosis::containers::{PodObservation, stored_status, total_restarts};
use crate::diagnosis::pending::{self, OfferConditions};
use crate::diagnosis::task;
use crate::report::{AgentState, Diagnosis, HeldResources, PodHealth, PodReport, TaskReport};

/// What a report needs besides the pod's snapshot.
#[derive(Clone, Copy)]
pub(super) struct ReportContext<'a> {
    pub(super) now: Timestamp,
    has_api_server: bool,
    pub(super) offers: OfferConditions<'a>,
    /// The state of the agent that has the pod's task.
    pub(super) agent_state: Option<AgentState>,
}

impl<'a> ReportContext<'a> {
    pub(super) fn new(now: Timestamp, leader: &'a LeaderInfo) -> Self {
        let offers = OfferConditions { role: &leader.role, subscribed: true, has_room: None, offered_to_others: false };
        Self { now, has_api_server: leader.has_api_server, offers, agent_state: None }
    }
}

/// What the pod requests from Mesos.
pub(super) fn demand(snapshot: &PodSnapshot, defaults: DefaultRequests) -> Amount {
    let requests = snapshot.pod.as_ref().map(|pod| TaskRequests::of(pod, defaults)).unwrap_or_default();
    Amount { cpus: Scalar::from_milli(requests.cpus.0), mem: Scalar::from_whole(requests.mem.0) }
}

/// What a pod's tasks hold. Its own task keeps the size that it was launched with, and extra tasks hold any more.
pub(super) fn held(task: &TaskSnapshot, demand: Amount) -> Amount {
    task.size.map_or(demand, |size| Amount { cpus: size.cpus.max(demand.cpus), mem: size.mem.max(demand.mem) })
}

pub(super) fn report(snapshot: PodSnapshot, demand: Amount, context: &ReportContext) -> PodReport {
    let (status, history, node) = (latest_status(&snapshot), snapshot.history.as_deref(), node_name(&snapshot));
    let created = snapshot.pod.as_ref().and_then(|pod| pod.metadata.creation_timestamp.as_ref());
    let diagnosis = diagnose(&snapshot, &node, status.as_ref(), context);
    let task = match snapshot.stage {
        PodStage::Launched(task) => {
            let (id, state) = (task.id.to_string(), Some(task.state.as_str_name().to_owned()));
            let holds = Some(held(&task, demand)).filter(|held| *held != demand);
            let holds = holds.map(|held| HeldResources { cpus: held.cpus.to_f64(), mem: held.mem.to_f64() });
            let ip = status.as_ref().and_then(|it| it.ip);
            let executor = Some(task.executor).filter(|id| !id.is_empty());
            Some(TaskReport { id, state, node, agent: task.agent, executor, ip, holds })
        }
        PodStage::TaskEnded { task, agent, .. } => {
            Some(TaskReport { id: task.to_string(), state: None, node, agent, executor: None, ip: None, holds: None })
        }
        _ => None,
    };
    let since = created.filter(|_| context.has_api_server).map(|time| time.0).or(history.map(|it| it.since));
    let (cpus, mem) = (demand.cpus.to_f64(), demand.mem.to_f64());
    let (restarts, start) = (status.as_ref().map_or(0, total_restarts), history.map(|it| it.start).unwrap_or_default());
    PodReport { name: snapshot.name, uid: snapshot.uid, diagnosis, task, since, cpus, mem, restarts, start }
}

fn node_name(snapshot: &PodSnapshot) -> String {
    let in_spec = snapshot.pod.as_ref().and_then(|pod| pod.pod_spec().node_name.as_ref());
    let known = [snapshot.live_task().map(|task| &task.node), in_spec, snapshot.history.as_ref().map(|it| &it.node)];
    known.into_iter().flatten().find(|name| !name.is_empty()).map_or("its node", String::as_str).to_owned()
}

fn is_of_daemon_set(snapshot: &PodSnapshot) -> bool {
    let mut owners = snapshot.pod.iter().flat_map(|pod| pod.metadata.owner_references.iter().flatten());
    owners.any(|owner| owner.kind == "DaemonSet" && owner.controller == Some(true))
}

/// The kubelet's latest status. After a restart of the scheduler only the API server has the containers' states, and
/// those are redacted, since a container's message there may quote a Secret.
fn latest_status(snapshot: &PodSnapshot) -> Option<StatusUpdate> {
    let history = snapshot.history.as_deref();
    let is_final = history.is_some_and(|it| it.final_status.is_some());
    match history.and_then(|it| it.final_status.clone().or_else(|| it.progress.clone())) {
        Some(received) if is_final || received.summary.is_some() => Some(received),
        received => snapshot.pod.as_ref().and_then(|pod| stored_status(pod, &Redactor::secrets_unknown())).or(received),
    }
}

fn diagnose(snapshot: &PodSnapshot, node: &str, status: Option<&StatusUpdate>, context: &ReportContext) -> Diagnosis {
    let history = snapshot.history.as_deref();
    let failed_launches = history.and_then(|it| it.failed_launches.as_ref()).map(task::failed_launches);
    let from_containers = || {
        let mut observed = PodObservation::new(context.now, snapshot.pod.as_ref()?, node, status?)?;
        observed.last_exit = history.and_then(|it| it.last_exit).or(observed.last_exit);
        observed.has_api_server = context.has_api_server;
        observed.has_logs =
            matches!(snapshot.stage, PodStage::Launched(_) | PodStage::TaskEnded { has_executor: true, .. });
        Some(observed.diagnose())
    };
    let ended = |message: &str| {
        let Some(last) = status else { return task::ended(None, message) };
        let from_task = || task::ended(Some(last.state), &last.message);
        match last.summary.as_ref().map(|summary| &summary.phase) {
            _ if last.state == TaskState::TaskKilled => from_task(),
            Some(Phase::Succeeded | Phase::Failed) => from_containers().unwrap_or_else(from_task),
            _ if history.is_some_and(|it| it.final_status.is_some()) => from_task(),
            _ => task::ended(None, message),
        }
    };
    match &snapshot.stage {
        // A failed launch clears the per-agent reasons, so any that are present are newer than it. But if Nodes are not
        // ready since, the failure says more.
        PodStage::Pending(explanation) => failed_launches
            .filter(|_| explanation.iter().flat_map(|it| &it.reasons).all(|(_, it)| matches!(it, NodeNotReady(_))))
            .unwrap_or_else(|| pending::diagnose(explanation.as_ref(), context.offers, is_of_daemon_set(snapshot))),
        PodStage::Launched(it) if it.unreachable || context.agent_state == Some(AgentState::Disconnected) => {
            task::unreachable(node, &it.agent, it.unreachable)
        }
        PodStage::Launched(it) if it.killing || it.state == TaskState::TaskKilling => task::stopping(),
        PodStage::Launched(it) => from_containers()
            .or(failed_launches)
            .unwrap_or_else(|| task::without_summary(node, it.state, status.and_then(|it| it.healthy))),
        PodStage::Restarting(message) => {
            let last = ended(message);
            Diagnosis { state: PodHealth::Failing, message: format!("{}; it will be run again", last.message), ..last }
        }
        PodStage::Succeeded => task::ended(Some(TaskState::TaskFinished), ""),
        PodStage::Terminated(message) => ended(message),
        PodStage::TaskEnded { .. } => ended(""),
    }
}
