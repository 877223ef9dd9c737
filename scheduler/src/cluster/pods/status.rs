//! Reads a pod's state, and builds the strategic merge patches of its status. The writer adds their timestamps.

use k8s_openapi::api::core::v1::{self as api, ContainerStateTerminated, ContainerStatus, Pod, PodCondition};
use mesolet_contract::ContainerState;
use mesolet_pod::admission::Rejection;
use mesolet_proto::v1::TaskState;
use serde_json::{Value, json};

use crate::core::Termination;

pub(crate) fn is_terminal(pod: &Pod) -> bool {
    matches!(pod.status.as_ref().and_then(|status| status.phase.as_deref()), Some("Succeeded" | "Failed"))
}

pub(crate) fn is_deleting(pod: &Pod) -> bool {
    pod.metadata.deletion_timestamp.is_some()
}

pub(crate) fn is_mirror(pod: &Pod) -> bool {
    pod.metadata.annotations.as_ref().is_some_and(|all| all.contains_key("kubernetes.io/config.mirror"))
}

/// As for `kubectl drain`: a DaemonSet's pod or a static pod would only be created again.
pub(crate) fn stays_in_drain(pod: &Pod) -> bool {
    is_mirror(pod) || is_controlled_by(pod, "DaemonSet")
}

pub(crate) fn is_controlled_by(pod: &Pod, kind: &str) -> bool {
    pod.metadata.owner_references.iter().flatten().any(|owner| owner.kind == kind && owner.controller == Some(true))
}

pub(super) fn condition<'a>(pod: &'a Pod, kind: &str) -> Option<&'a PodCondition> {
    pod.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == kind)
}

/// `None` if the pod already has this status.
pub(super) fn unschedulable(pod: &Pod, message: &str, nominated: Option<&str>) -> Option<Value> {
    let current = condition(pod, "PodScheduled");
    let current_message = current.and_then(|condition| condition.message.as_deref());
    let current_nomination = pod.status.as_ref().and_then(|status| status.nominated_node_name.as_deref());
    let condition = json!({
        "type": "PodScheduled",
        "status": "False",
        "reason": "Unschedulable",
        "message": message,
        "observedGeneration": pod.metadata.generation,
        "lastTransitionTime": current.filter(|it| it.status == "False").and_then(|it| it.last_transition_time.as_ref()),
    });
    (current_message != Some(message) || current_nomination != nominated)
        .then(|| json!({"conditions": [condition], "nominatedNodeName": nominated}))
}

pub(super) fn rejected(pod: &Pod, rejection: &Rejection) -> Value {
    json!({
        "phase": "Failed",
        "reason": rejection.reason.to_string(),
        "message": rejection.status_message(),
        "startTime": pod.metadata.creation_timestamp,
        "observedGeneration": pod.metadata.generation,
    })
}

pub(super) fn disruption_target(reason: &str, message: &str) -> Value {
    json!({"type": "DisruptionTarget", "status": "True", "reason": reason, "message": message})
}

pub(super) fn never_launched() -> Value {
    json!({"phase": "Failed", "reason": "Terminated", "message": "The pod was deleted before Mesos had launched it"})
}

/// `None` if the pod already has this status.
pub(super) fn awaiting_sweep(pod: &Pod) -> Option<Value> {
    const REASON: &str = "ExecutorTerminated";
    let message =
        "Its executor has died. The pod fails once the task mesolet-sweep has made sure that its containers are gone";
    let unready = json!({"type": "Ready", "status": "False", "reason": REASON, "message": message});
    let is_set = condition(pod, "Ready").is_some_and(|ready| ready.reason.as_deref() == Some(REASON));
    (!is_set).then(|| json!({"conditions": [unready]}))
}

/// The final status of a pod whose task has ended, for when its kubelet has not written one.
pub(super) fn ended(pod: &Pod, termination: &Termination) -> Value {
    let ended_by_kubelet = termination.summary.is_some() && termination.state != TaskState::TaskKilled;
    let (reason, message) = match &termination.summary {
        Some(summary) if ended_by_kubelet => (summary.reason.clone(), summary.message.clone()),
        _ => {
            let (state, cause) = (termination.state, &termination.message);
            let colon = if cause.is_empty() { "" } else { ": " };
            (Some(format!("{state:?}")), Some(format!("Its Mesos task ended as {}{colon}{cause}", state.as_str_name())))
        }
    };
    let succeeded = termination.state == TaskState::TaskFinished;
    let cause = if succeeded { "PodCompleted" } else { "PodFailed" };
    let unready = |kind| json!({"type": kind, "status": "False", "reason": cause, "message": null});
    let mut conditions = vec![unready("Ready"), unready("ContainersReady")];
    // The condition lets a Job's failure policy tell this from a failure of the program.
    if !ended_by_kubelet && !succeeded && !is_deleting(pod) {
        conditions.push(disruption_target("TerminationByMesos", message.as_deref().unwrap_or_default()));
    }
    let status = pod.status.as_ref();
    let terminated = |list: Option<&Vec<ContainerStatus>>| {
        list.map(|list| list.iter().map(|container| terminated_status(container, termination)).collect::<Vec<_>>())
    };
    json!({
        "phase": if succeeded { "Succeeded" } else { "Failed" },
        "reason": reason,
        "message": message,
        "conditions": conditions,
        "initContainerStatuses": terminated(status.and_then(|status| status.init_container_statuses.as_ref())),
        "containerStatuses": terminated(status.and_then(|status| status.container_statuses.as_ref())),
    })
}

fn terminated_status(container: &ContainerStatus, termination: &Termination) -> ContainerStatus {
    let state = container.state.clone().unwrap_or_default();
    let reported =
        termination.summary.iter().flat_map(|summary| &summary.containers).find(|found| found.name == container.name);
    let (exit_code, reason) = match reported.map(|reported| &reported.state) {
        _ if state.terminated.is_some() => return ContainerStatus { ready: false, ..container.clone() },
        Some(ContainerState::Exited { code, reason, .. }) => (*code, reason.clone()),
        _ if termination.state == TaskState::TaskFinished => (0, "Completed".to_owned()),
        // As upstream reports a container that has vanished.
        _ => (137, "ContainerStatusUnknown".to_owned()),
    };
    let started_at = state.running.and_then(|running| running.started_at);
    let terminated = ContainerStateTerminated { exit_code, reason: Some(reason), started_at, ..<_>::default() };
    let state = Some(api::ContainerState { terminated: Some(terminated), ..<_>::default() });
    ContainerStatus { state, ready: false, started: Some(false), ..container.clone() }
}
