//! From the controller to the API server: decides the next write for each pod, and takes its result.

use std::time::Instant;

use k8s_openapi::api::core::v1::Pod;
use mesolet_contract::TaskId;
use mesolet_pod::admission::is_preempted;
use mesolet_pod::{NamespacedName, PodExt, PodUid};
use mesolet_proto::v1::AgentId;
use serde_json::{Value, json};

use super::tracked::{TaskPhase, TrackedPod, annotated_task, node_name};
use super::{PodController, status};
use crate::cluster::nodes::NodeController;
use crate::cluster::work_queue::WriteResult;
use crate::core::Core;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum PodWrite {
    /// Sets `spec.nodeName`, and the annotations that name the task and its agent.
    Bind { node: String, task: TaskId, agent: AgentId },
    /// Sets only those annotations, on a pod that already has `spec.nodeName`.
    Annotate { task: TaskId, agent: AgentId, version: Option<String> },
    /// A strategic merge patch of the status.
    Status(Value),
    /// The same, with the pod's version as a precondition: it must not be failed if it has been given a task since.
    Reject { status: Value, version: Option<String> },
    /// Sets the annotation that has the pod's kubelet stop it for a critical pod.
    PreemptOnNode,
    /// Deletes a preempted pod with its own grace period. As in kube-scheduler, this bypasses the Eviction API.
    Preempt,
    /// Deletes the pod at once.
    ForceDelete,
}

/// A write to a pod, and how it ended.
pub(crate) type PodWritten = (PodUid, PodWrite, WriteResult<Pod>);

impl PodController {
    /// The caller sends the write, and then calls [`Self::handle_written`].
    pub(crate) fn poll_write(
        &mut self,
        now: Instant,
        nodes: &NodeController,
    ) -> Option<(PodUid, (NamespacedName, PodWrite))> {
        self.queue.next(now, |uid| {
            let tracked = self.pods.get(uid)?;
            if let TaskPhase::Launched { launch, .. } = &tracked.task_phase
                && nodes.name(&launch.agent).is_none()
            {
                self.awaiting_node.insert(uid.clone(), launch.agent.clone());
            }
            Some((tracked.pod.full_name(), needed_write(tracked, now, nodes)?))
        })
    }

    pub(crate) fn handle_written(&mut self, now: Instant, core: &mut Core, nodes: &NodeController, done: PodWritten) {
        let (ref uid, write, result) = done;
        self.queue.done(now, uid, result.is_ok());
        let Some(tracked) = self.pods.get_mut(uid) else { return };
        match (write, result) {
            (_, Err(_)) => {}
            (PodWrite::Reject { .. }, Ok(Some(pod))) => {
                if let Some(rejection) = tracked.rejection.take() {
                    self.emit_event(uid, true, rejection.reason.to_string(), rejection.message);
                }
                self.store_if_newer(now, core, nodes, pod);
            }
            (_, Ok(Some(pod))) => self.store_if_newer(now, core, nodes, pod),
            (PodWrite::Bind { node, task, agent }, _) => {
                tracked.bound.get_or_insert((task, agent));
                tracked.bind_unobserved = node_name(&tracked.pod).is_none();
                let message = format!("Successfully assigned {} to {node}", tracked.pod.full_name());
                self.emit_event(uid, false, "Scheduled", message);
            }
            (PodWrite::Preempt, _) => (tracked.preemption_message, tracked.delete_victim_at) = (None, None),
            // A patch that returns no pod found none.
            (
                PodWrite::ForceDelete
                | PodWrite::Status(_)
                | PodWrite::Annotate { .. }
                | PodWrite::Reject { .. }
                | PodWrite::PreemptOnNode,
                _,
            ) => tracked.deletion_unobserved = true,
        }
        self.sync(now, core, nodes, uid);
    }
}

fn needed_write(tracked: &TrackedPod, now: Instant, nodes: &NodeController) -> Option<PodWrite> {
    let (pod, node, is_bound) = (&*tracked.pod, node_name(&tracked.pod), tracked.bound.is_some());
    let (terminal, deleting) = (status::is_terminal(pod), status::is_deleting(pod));
    match &tracked.task_phase {
        _ if tracked.deletion_unobserved => None,
        // As upstream does, a preempted pod gets the condition first, and is then deleted.
        TaskPhase::Launched { .. } if !deleting && let Some(message) = &tracked.preemption_message => {
            let is_marked = status::condition(pod, "DisruptionTarget").is_some_and(|found| found.status == "True");
            let condition = status::disruption_target("PreemptionByScheduler", message);
            Some(if is_marked { PodWrite::Preempt } else { PodWrite::Status(json!({"conditions": [condition]})) })
        }
        // The annotation is never removed, so it waits for the bind: an unbound pod may yet run elsewhere.
        TaskPhase::Launched { .. } if tracked.preempted_for_critical && is_bound && !deleting && !is_preempted(pod) => {
            Some(PodWrite::PreemptOnNode)
        }
        TaskPhase::Launched { .. }
            if !deleting && !terminal && tracked.delete_victim_at.is_some_and(|time| now >= time) =>
        {
            Some(PodWrite::Preempt)
        }
        TaskPhase::Launched { .. } | TaskPhase::Ended { .. } if tracked.awaits_past_tasks => None,
        // The usual bind: the executor has the task, and waits for the bind.
        TaskPhase::Launched { launch, bind_at, killed: false, .. }
            if launch.started && !is_bound && now >= *bind_at =>
        {
            bind(pod, nodes, launch.task.clone(), launch.agent.clone())
        }
        // A pod that has lost its binding gets it back.
        TaskPhase::Launched { killed: false, .. } if !deleting && !terminal && !tracked.bind_unobserved => {
            let (task, agent) = tracked.bound.clone()?;
            let is_annotated = annotated_task(task.uid(), pod) == Some((task.clone(), Some(agent.clone())));
            if node.is_some() && is_annotated { None } else { bind(pod, nodes, task, agent) }
        }
        TaskPhase::Ended { .. } if tracked.awaits_sweep => status::awaiting_sweep(pod).map(PodWrite::Status),
        TaskPhase::Ended { termination, write_at } if is_bound && now >= *write_at => {
            Some(PodWrite::Status(status::ended(pod, termination)))
        }
        // No kubelet will finish the deletion of a pod that has no task.
        TaskPhase::NoTask { .. } if deleting && (is_bound || node.and_then(|node| nodes.agent(node)).is_some()) => {
            if terminal {
                // A pod with no grace period left is held only by finalizers.
                (pod.metadata.deletion_grace_period_seconds != Some(0)).then_some(PodWrite::ForceDelete)
            } else {
                Some(PodWrite::Status(status::never_launched()))
            }
        }
        TaskPhase::NoTask { .. }
            if !is_bound
                && !terminal
                && let Some(rejection) = &tracked.rejection =>
        {
            let (status, version) = (status::rejected(pod, rejection), pod.metadata.resource_version.clone());
            (!tracked.awaits_past_tasks).then_some(PodWrite::Reject { status, version })
        }
        TaskPhase::NoTask { .. } if node.is_none() && !is_bound && !deleting && !terminal => {
            let nominated = tracked.nominated.as_ref().and_then(|agent| nodes.name(agent));
            status::unschedulable(pod, tracked.unschedulable_message.as_ref()?, nominated).map(PodWrite::Status)
        }
        _ => None,
    }
}

/// `None` while the agent has no Node.
fn bind(pod: &Pod, nodes: &NodeController, task: TaskId, agent: AgentId) -> Option<PodWrite> {
    let node = nodes.name(&agent)?.to_owned();
    Some(match node_name(pod) {
        None => PodWrite::Bind { node, task, agent },
        Some(_) => PodWrite::Annotate { task, agent, version: pod.metadata.resource_version.clone() },
    })
}
