//! The part of a pod's status that a scheduler with no API server needs. It goes in `TaskStatus.data`.

use k8s_openapi::api::core::v1::{self as core, Container, ContainerStatus, Pod, PodStatus};
use mesolet_pod::{Bytes, Millicpus, PodExt, is_sidecar};
use serde::{Deserialize, Serialize};

use crate::Redactor;

/// The termination reasons whose message may go to Mesos. With any other, the message is the container's own
/// termination message or the end of its log, which may be private.
const START_FAILURE_REASONS: [&str; 2] = ["StartError", "ContainerCannotRun"];

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StatusSummary {
    pub phase: Phase,
    /// Why the pod as a whole failed: `Evicted`, `DeadlineExceeded`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// Init containers first, in the pod's order. None for a pod that was refused.
    pub containers: Vec<ContainerSummary>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub machine: Option<NodeResources>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    #[default]
    Pending,
    Running,
    Succeeded,
    Failed,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ContainerSummary {
    pub name: String,
    pub role: ContainerRole,
    /// As in `docker://ID`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    pub restarts: u32,
    pub ready: bool,
    pub state: ContainerState,
    /// How the previous run ended. After a quick restart, no other status shows that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_exit: Option<Exit>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    pub code: i32,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ContainerRole {
    Init,
    Sidecar,
    Main,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ContainerState {
    Waiting {
        reason: String,
        #[serde(default, skip_serializing_if = "String::is_empty")]
        message: String,
    },
    Running,
    Exited {
        code: i32,
        reason: String,
        /// Only for a container that could not be started.
        #[serde(default, skip_serializing_if = "String::is_empty")]
        message: String,
    },
}

/// The machine's resources, as the kubelet sees them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeResources {
    pub capacity: CpuAndMemory,
    pub allocatable: CpuAndMemory,
    /// The resources of the executor and its tasks.
    pub allocated: CpuAndMemory,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CpuAndMemory {
    pub cpus: Millicpus,
    pub memory: Bytes,
}

impl StatusSummary {
    pub(crate) fn of(pod: &Pod, status: &PodStatus, redactor: &Redactor) -> Self {
        let statuses = || status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
        let summarise = |container: &Container, role| {
            Some(ContainerSummary::of(statuses().find(|status| status.name == container.name)?, role, redactor))
        };
        let init = pod
            .init_containers()
            .iter()
            .map(|c| summarise(c, if is_sidecar(c) { ContainerRole::Sidecar } else { ContainerRole::Init }));
        let main = pod.containers().iter().map(|container| summarise(container, ContainerRole::Main));
        Self {
            phase: match status.phase.as_deref() {
                None | Some("Pending") => Phase::Pending,
                Some("Running") => Phase::Running,
                Some("Succeeded") => Phase::Succeeded,
                Some("Failed") => Phase::Failed,
                Some(_) => Phase::Unknown,
            },
            reason: status.reason.clone(),
            message: status.message.as_deref().map(|message| redactor.redact(message)),
            containers: init.chain(main).flatten().collect(),
            machine: None,
        }
    }

    /// The first container, in the pod's order, that exited with another code than 0. Sidecars are ignored, as in
    /// Kubernetes.
    pub fn first_failure(&self) -> Option<(&ContainerSummary, i32)> {
        self.containers.iter().find_map(|container| match container.state {
            ContainerState::Exited { code, .. } if code != 0 && container.role != ContainerRole::Sidecar => {
                Some((container, code))
            }
            _ => None,
        })
    }

    /// Why the pod failed, or else why it is waiting. Empty if there is no problem.
    pub(crate) fn describe(&self) -> String {
        let with_detail =
            |head: String, detail: &str| if detail.is_empty() { head } else { format!("{head}: {detail}") };
        if let Some(reason) = &self.reason {
            return with_detail(reason.clone(), self.message.as_deref().unwrap_or_default());
        }
        let failed = self.first_failure().map(|(container, _)| container);
        let mut candidates = failed.into_iter().chain(&self.containers);
        let problem = candidates.find_map(|ContainerSummary { name, role, state, .. }| match state {
            ContainerState::Exited { code, reason, message } if *code != 0 && *role != ContainerRole::Sidecar => {
                Some(with_detail(format!("container {name} exited with code {code} ({reason})"), message))
            }
            ContainerState::Waiting { reason, message } if !state.is_routine_wait() => {
                Some(with_detail(format!("container {name} is waiting ({reason})"), message))
            }
            _ => None,
        });
        problem.or_else(|| self.message.clone()).unwrap_or_default()
    }
}

impl ContainerSummary {
    fn of(status: &ContainerStatus, role: ContainerRole, redactor: &Redactor) -> Self {
        let redact = |message: &Option<String>| redactor.redact_command(message.as_deref().unwrap_or_default());
        let state = match &status.state {
            Some(core::ContainerState { terminated: Some(end), .. }) => {
                let reason = end.reason.clone().unwrap_or_default();
                let message =
                    if START_FAILURE_REASONS.contains(&reason.as_str()) { redact(&end.message) } else { String::new() };
                ContainerState::Exited { code: end.exit_code, reason, message }
            }
            Some(core::ContainerState { running: Some(_), .. }) => ContainerState::Running,
            state => {
                let wait = state.as_ref().and_then(|state| state.waiting.clone()).unwrap_or_default();
                ContainerState::Waiting { reason: wait.reason.unwrap_or_default(), message: redact(&wait.message) }
            }
        };
        let restarts = u32::try_from(status.restart_count).unwrap_or_default();
        let last = status.last_state.as_ref().and_then(|last| last.terminated.as_ref());
        let last_exit = last.map(|end| Exit { code: end.exit_code, reason: end.reason.clone().unwrap_or_default() });
        let (name, id) = (status.name.clone(), status.container_id.clone());
        Self { name, role, id, restarts, ready: status.ready, state, last_exit }
    }
}

impl ContainerState {
    /// Whether the container is waiting only to be created, or for init containers, and not because of a problem.
    pub fn is_routine_wait(&self) -> bool {
        matches!(self, Self::Waiting { reason, message }
            if message.is_empty() && matches!(reason.as_str(), "" | "ContainerCreating" | "PodInitializing"))
    }
}
