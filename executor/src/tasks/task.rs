//! One task: its phase, and the status update that it has yet to send.

use std::time::Duration;

use mesolet_contract::service::ServicePorts;
use mesolet_contract::{CpuAndMemory, StatusUpdate};
use mesolet_kubelet::PodRequests;
use mesolet_pod::PodUid;
use mesolet_proto::v1::{TaskId, TaskState, TaskStatus};
use serde::{Deserialize, Serialize};

/// What the table needs to know of a task's pod.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct TaskPod {
    pub(crate) uid: PodUid,
    pub(crate) resources: CpuAndMemory,
    /// The grace period for a kill that has no kill policy.
    pub(crate) grace: Duration,
    /// The pod comes from an API server, so after its task ends the kubelet keeps its logs until it is deleted.
    pub(crate) from_api: bool,
    /// When the task fails unless its pod is bound, since boot. `None` once it is bound, or if it needs no bind.
    #[serde(rename = "bind_by")]
    pub(crate) bind_deadline: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum TaskPhase {
    /// Lasts until the pod is bound, and the kubelet has removed any earlier task's pod of the same UID.
    Queued(TaskPod),
    /// Lasts until the pod's resources are released and the output is complete.
    Started(TaskPod, Option<Stop>),
    /// Lasts until the parent's task ends, or its pod no longer needs this one.
    Extra(ExtraTask),
    /// Lasts until the node no longer forwards the ports.
    Service(ServiceTask),
    /// The terminal status has been sent. The task is removed when that is acknowledged.
    Ended,
}

/// A task that only holds resources for the pod of its parent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ExtraTask {
    pub(crate) parent: TaskId,
    pub(crate) resources: CpuAndMemory,
    /// It holds host ports, which the pod needs for as long as it runs.
    pub(crate) has_ports: bool,
    /// Since boot.
    pub(crate) launched: Duration,
    /// It ends as soon as the pod's other tasks cover what the pod uses.
    pub(crate) killed: bool,
}

/// A task that holds the ports of a LoadBalancer Service.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ServiceTask {
    pub(crate) ports: ServicePorts,
    pub(crate) stop_reason: Option<String>,
}

/// A request to stop the task's pod: a kill, the pod's deletion, or the executor's shutdown.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stop {
    /// Since boot.
    pub(crate) deadline: Duration,
    pub(crate) reason: String,
    /// The task ends as `TASK_KILLED`. False if the pod had already finished, and so keeps its own result.
    pub(crate) killed: bool,
}

/// This is also the checkpoint's format. The skipped fields are rebuilt from the kubelet's next report.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Task {
    #[serde(rename = "life")]
    pub(crate) phase: TaskPhase,
    /// The agent has acknowledged a status, so SUBSCRIBE need no longer list the task.
    #[serde(rename = "arrived")]
    pub(crate) launch_acknowledged: bool,
    pub(crate) unacknowledged: Vec<TaskStatus>,
    /// `TASK_RUNNING` has been sent, so the task never goes back to `TASK_STARTING`, even if its pod is pending.
    pub(crate) has_run: bool,
    /// The status from the kubelet's latest report, which may not have been sent.
    #[serde(skip)]
    pub(super) reported: Option<StatusUpdate>,
    /// `None` until the kubelet has reported on the latest spec of the pod.
    #[serde(skip)]
    pub(super) requests: Option<PodRequests>,
    #[serde(skip)]
    pub(super) sent: Option<StatusUpdate>,
    /// The terminal status, which is held back until the task's output is complete.
    #[serde(skip)]
    pub(super) held_terminal: Option<StatusUpdate>,
}

impl Task {
    pub(super) fn new(phase: TaskPhase) -> Self {
        let unacknowledged = Vec::new();
        Self {
            phase,
            launch_acknowledged: false,
            unacknowledged,
            has_run: false,
            reported: None,
            requests: None,
            sent: None,
            held_terminal: None,
        }
    }

    pub(crate) fn pod(&self) -> Option<&TaskPod> {
        match &self.phase {
            TaskPhase::Queued(pod) | TaskPhase::Started(pod, _) => Some(pod),
            TaskPhase::Extra(_) | TaskPhase::Service(_) | TaskPhase::Ended => None,
        }
    }

    /// What the task holds until it ends.
    pub(crate) fn resources(&self) -> Option<CpuAndMemory> {
        if let TaskPhase::Extra(extra) = &self.phase { Some(extra.resources) } else { Some(self.pod()?.resources) }
    }

    /// The non-terminal update to send now, if any. While an update is unacknowledged, another is sent only for a new
    /// state, so that the queue stays bounded when the agent is down.
    pub(super) fn pending_update(&self) -> Option<StatusUpdate> {
        let (TaskPhase::Started(_, None), None) = (&self.phase, &self.held_terminal) else { return None };
        let mut update = self.reported.clone().filter(|status| !status.state.is_terminal())?;
        if update.state == TaskState::TaskStarting {
            // The launch has sent TASK_STARTING. It is repeated only once a container waits for an unusual reason.
            let mut containers = update.summary.iter().flat_map(|summary| &summary.containers);
            let routine = containers.all(|container| container.state.is_routine_wait());
            if routine && self.sent.as_ref().is_none_or(|sent| sent.summary.is_none()) {
                return None;
            }
            if self.has_run {
                (update.state, update.healthy) = (TaskState::TaskRunning, Some(false));
            }
        }
        let same_state_pending = self.unacknowledged.last().is_some_and(|last| last.state() == update.state);
        let already_sent = self.sent.as_ref().is_some_and(|sent| without_machine(sent) == without_machine(&update));
        (!same_state_pending && !already_sent).then_some(update)
    }

    /// The terminal status, for a pod whose resources have been released.
    pub(super) fn terminal_status(&self, last: StatusUpdate) -> StatusUpdate {
        let ended =
            |state, message: &str| StatusUpdate { summary: last.summary.clone(), ..StatusUpdate::new(state, message) };
        match &self.phase {
            TaskPhase::Started(_, Some(Stop { killed: true, reason, .. })) => ended(TaskState::TaskKilled, reason),
            _ if last.state.is_terminal() => last,
            _ => ended(TaskState::TaskFailed, "the kubelet removed the pod before it finished"),
        }
    }
}

/// For comparing statuses: other tasks change the machine's allocation, which must not cause an update for this one.
fn without_machine(status: &StatusUpdate) -> StatusUpdate {
    let mut status = status.clone();
    status.summary.iter_mut().for_each(|summary| summary.machine = None);
    status
}
