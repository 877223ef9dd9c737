//! The scheduler's state for one pod of the API server.

use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Pod;
use mesolet_contract::TaskId;
use mesolet_contract::annotations::{AGENT_ID, TASK_ID};
use mesolet_daemon::Backoff;
use mesolet_kubeapi::trace::Trace;
use mesolet_pod::admission::Rejection;
use mesolet_pod::requests::host_ports;
use mesolet_pod::{PodExt, PodUid};
use mesolet_podsource::TRACE_START_ANNOTATION;
use mesolet_proto::v1::{AgentId, TaskState};

use super::status::is_terminal;
use crate::cluster::past_tasks::PastTask;
use crate::core::{Core, Launch, Termination};

/// How long the kubelet has to write a pod's final phase before the scheduler writes it.
pub(super) const KUBELET_STATUS_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct TrackedPod {
    pub(super) pod: Arc<Pod>,
    pub(super) task_phase: TaskPhase,
    /// The task that the pod is bound to. Neither a late watch event nor an edit of the annotations changes it.
    pub(super) bound: Option<(TaskId, AgentId)>,
    /// The bind has succeeded, but the watch has not shown it yet.
    pub(super) bind_unobserved: bool,
    /// The pod came in the watch's full list, and has not been compared with the master's tasks since.
    pub(super) awaits_past_tasks: bool,
    /// The task's final state and message in the master's list. Reconciliation would only say that the task is gone.
    pub(super) end_from_master: Option<(TaskState, String)>,
    /// The pod is a StatefulSet's and its executor died, so its containers may run until the agent is swept. It must
    /// not fail before that, or its controller would start a second pod of the same name.
    pub(super) awaits_sweep: bool,
    /// An earlier scheduler launched the task.
    pub(super) adopted: bool,
    /// The version of the pod that the core has, and the agent that it is pinned to.
    pub(super) submitted: Option<(Arc<Pod>, Option<AgentId>)>,
    pub(super) relaunch_backoff: Option<Backoff>,
    pub(super) unschedulable_message: Option<String>,
    /// The agent on which other pods are being preempted for this one.
    pub(super) nominated: Option<AgentId>,
    /// Set while the pod is to be preempted for one of higher priority.
    pub(super) preemption_message: Option<String>,
    /// The kubelet of the pod's present task is to stop it, for a critical pod that names the node.
    pub(super) preempted_for_critical: bool,
    /// When the pod is deleted if its kubelet has not done that. An executor that is not upgraded yet never does.
    pub(super) delete_victim_at: Option<Instant>,
    /// The pod does not fit the node that it names, and is to be failed.
    pub(super) rejection: Option<Box<Rejection>>,
    /// A write showed that the pod no longer exists, but the watch has not shown it yet.
    pub(super) deletion_unobserved: bool,
    pub(super) trace: Option<Trace>,
}

pub(super) enum TaskPhase {
    /// Left when the core launches or adopts a task, or the pod turns out to be bound to one.
    NoTask { not_before: Option<Instant> },
    /// Left when the task ends.
    Launched {
        launch: Launch,
        /// A start that is reported after this time may be out of date, and delays `bind_at`.
        stale_from: Instant,
        bind_at: Instant,
        kill_at: Option<Instant>,
        killed: bool,
    },
    /// The task's terminal status is not acknowledged yet. Left when the API server has the pod's final phase, or the
    /// pod turns out to be unbound.
    Ended { termination: Box<Termination>, write_at: Instant },
}

impl Default for TaskPhase {
    fn default() -> Self {
        Self::NO_TASK
    }
}

impl TaskPhase {
    pub(super) const NO_TASK: Self = Self::NoTask { not_before: None };

    pub(super) fn launched(now: Instant, launch: Launch, stale_from: Instant) -> Self {
        Self::Launched { launch, stale_from, bind_at: now, kill_at: None, killed: false }
    }
}

pub(super) fn node_name(pod: &Pod) -> Option<&str> {
    pod.pod_spec().node_name.as_deref().filter(|name| !name.is_empty())
}

/// The task and agent in the pod's annotations. Annotations copied from another pod name another UID, and are ignored.
pub(super) fn annotated_task(uid: &PodUid, pod: &Pod) -> Option<(TaskId, Option<AgentId>)> {
    let annotations = pod.metadata.annotations.as_ref()?;
    let task = annotations.get(TASK_ID)?.parse::<TaskId>().ok().filter(|task| task.uid() == uid)?;
    Some((task, annotations.get(AGENT_ID).map(AgentId::new)))
}

impl TrackedPod {
    pub(super) fn new(uid: &PodUid, pod: Arc<Pod>) -> Self {
        let trace = Trace::if_annotated(&pod, TRACE_START_ANNOTATION).filter(|_| annotated_task(uid, &pod).is_none());
        Self { pod, trace, ..Self::default() }
    }

    /// `None` if the pod is not bound.
    pub(super) fn as_past_task(&self) -> Option<PastTask> {
        let ((task, agent), status) = (self.bound.clone()?, self.pod.status.as_ref());
        let end = match (status.and_then(|status| status.phase.as_deref()), &self.task_phase) {
            (Some("Succeeded"), _) => Some(TaskState::TaskFinished),
            (Some("Failed"), _) => Some(TaskState::TaskFailed),
            (_, TaskPhase::Ended { termination, .. }) => Some(termination.state),
            _ => None,
        };
        Some(PastTask { task, agent, end: end.map(|state| (state, String::new())), size: None })
    }

    /// Makes this the pod's task for good, even if this scheduler has launched another in the meantime.
    pub(super) fn set_bound(&mut self, now: Instant, core: &mut Core, task: TaskId, agent: AgentId) {
        let uid = &task.uid().clone();
        self.bound = Some((task.clone(), agent.clone()));
        match &self.task_phase {
            TaskPhase::Launched { launch, .. } if launch.task == task => {}
            TaskPhase::Ended { termination, .. } if termination.task.as_ref() == Some(&task) => {}
            _ if is_terminal(&self.pod) => {
                self.task_phase = TaskPhase::NO_TASK;
                core.remove_pod(now, uid, None);
                core.acknowledge_end(uid);
            }
            _ => {
                let launch = Launch { task, agent, executor: "".into(), ports: host_ports(&self.pod), started: true };
                core.acknowledge_end(uid);
                core.recover_bound_task(now, launch.clone());
                (self.task_phase, self.submitted) = (TaskPhase::launched(now, launch, now), None);
            }
        }
    }
}
