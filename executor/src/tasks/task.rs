//! One task: where it is in its life, and which status it owes Mesos.

use std::time::Duration;

use mesolet_contract::{Amounts, Progress};
use mesolet_pod::PodUid;
use mesolet_proto::v1::{TaskState, TaskStatus};
use serde::{Deserialize, Serialize};

/// What the table needs to know of a task's pod.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Claim {
    pub(crate) uid: PodUid,
    pub(crate) resources: Amounts,
    /// For a kill that names none.
    pub(crate) grace: Duration,
    /// The pod is an API server's, so it stays with the kubelet after its task, for its logs, until it is deleted.
    pub(crate) from_api: bool,
    /// While the pod is not bound to this task: when the task fails for that, since boot.
    pub(crate) bind_by: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Life {
    /// Left when the pod is bound, and the kubelet has let go of any earlier task's pod of the same UID.
    Queued(Claim),
    /// Left when the pod is reclaimed and the output is complete.
    Started(Claim, Option<Stop>),
    /// The terminal status is made. The task is forgotten when that is acknowledged.
    Ended,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Stop {
    /// Since boot.
    pub(crate) deadline: Duration,
    pub(crate) reason: String,
    /// False if the pod had finished by itself, so that its own result stands.
    pub(crate) killed: bool,
}

/// It is also the checkpoint's format. What is skipped there, the kubelet reports again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Task {
    pub(crate) life: Life,
    /// Once a status is acknowledged, the agent knows that the task arrived.
    pub(crate) arrived: bool,
    pub(crate) unacknowledged: Vec<TaskStatus>,
    /// A task never goes back to starting, even if its pod does.
    pub(crate) has_run: bool,
    #[serde(skip)]
    pub(super) reported: Option<Progress>,
    #[serde(skip)]
    pub(super) sent: Option<Progress>,
    /// The terminal status, which waits for the output.
    #[serde(skip)]
    pub(super) outcome: Option<Progress>,
}

impl Task {
    pub(super) fn new(life: Life) -> Self {
        Self { life, arrived: false, unacknowledged: vec![], has_run: false, reported: None, sent: None, outcome: None }
    }

    pub(crate) fn claim(&self) -> Option<&Claim> {
        match &self.life {
            Life::Queued(claim) | Life::Started(claim, _) => Some(claim),
            Life::Ended => None,
        }
    }

    /// The status to send now for a change in a pod that goes on. While one is unacknowledged, only a new state is
    /// worth another, so that no queue grows behind an absent agent.
    pub(super) fn news(&self) -> Option<Progress> {
        let (Life::Started(_, None), None) = (&self.life, &self.outcome) else { return None };
        let mut news = self.reported.clone().filter(|progress| !progress.state.is_terminal())?;
        if news.state == TaskState::TaskStarting {
            let mut containers = news.summary.iter().flat_map(|summary| &summary.containers);
            let routine = containers.all(|container| container.state.is_routine_wait());
            if routine && self.sent.as_ref().is_none_or(|sent| sent.summary.is_none()) {
                return None;
            }
            if self.has_run {
                (news.state, news.healthy) = (TaskState::TaskRunning, Some(false));
            }
        }
        let same_state_pending = self.unacknowledged.last().is_some_and(|last| last.state() == news.state);
        let told = self.sent.as_ref().is_some_and(|sent| without_machine(sent) == without_machine(&news));
        (!same_state_pending && !told).then_some(news)
    }

    /// The terminal status, for a pod that has been reclaimed.
    pub(super) fn result(&self, last: Progress) -> Progress {
        let ended = |state, message: &str| Progress { summary: last.summary.clone(), ..Progress::new(state, message) };
        match &self.life {
            Life::Started(_, Some(Stop { killed: true, reason, .. })) => ended(TaskState::TaskKilled, reason),
            _ if last.state.is_terminal() => last,
            _ => ended(TaskState::TaskFailed, "the kubelet let go of the pod before it finished"),
        }
    }
}

/// Other tasks change the machine's figures, and that is no news of this one.
fn without_machine(progress: &Progress) -> Progress {
    let mut progress = progress.clone();
    progress.summary.iter_mut().for_each(|summary| summary.machine = None);
    progress
}
