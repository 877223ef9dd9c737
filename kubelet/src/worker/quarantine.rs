//! Replaces the worker of a pod whose handling has crashed the kubelet. The pod is removed and reported as failed,
//! using as little as possible of the code that may have crashed.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Pod, PodStatus};
use mesolet_pod::{PodBundle, PodExt};
use mesolet_podsource::Source;

use super::context::Dependencies;
use super::mailbox::Mailbox;
use crate::{PodReport, Stage, api_pod, plan};

const REASON: &str = "KubeletCrashed";
const MAX_GRACE: Duration = Duration::from_secs(30);

/// Returns once the pod's source has removed it.
pub(crate) async fn run(deps: &Dependencies, source: Source, mut bundle: PodBundle, mailbox: &Mailbox, message: &str) {
    let uid = bundle.uid().clone();
    deps.events.recorder(&uid, bundle.pod().full_name()).warning(REASON, message);
    deps.remove_pod(&uid, MAX_GRACE).await;
    loop {
        let unread = mailbox.take();
        bundle = unread.update.unwrap_or(bundle);
        let stage = if unread.removal.is_some() { Stage::Gone } else { Stage::Released };
        let (uid, pod, status) = (uid.clone(), bundle.pod().clone(), final_status(bundle.pod(), message));
        deps.reports.publish(PodReport {
            uid,
            pod,
            source,
            status,
            stage,
            requests: <_>::default(),
            removal: unread.removal,
            logs: Vec::new(),
        });
        if stage == Stage::Gone {
            return;
        }
        mailbox.arrived.notified().await;
    }
}

/// The last status that the pod's source knows, with every container terminated. A pod that had finished keeps its
/// result.
fn final_status(pod: &Pod, message: &str) -> PodStatus {
    let mut status = pod.status.clone().unwrap_or_default();
    if api_pod::is_terminal(pod) {
        return status;
    }
    let lists =
        [&mut status.init_container_statuses, &mut status.container_statuses, &mut status.ephemeral_container_statuses];
    for container in lists.into_iter().flatten().flatten() {
        (container.ready, container.started) = (false, Some(false));
        if container.state.as_ref().is_none_or(|state| state.terminated.is_none()) {
            container.state = Some(plan::lost_state(None));
        }
    }
    for condition in status.conditions.iter_mut().flatten() {
        if ["Ready", "ContainersReady", "PodReadyToStartContainers"].contains(&condition.type_.as_str()) {
            (condition.status, condition.reason) = ("False".to_owned(), Some("PodFailed".to_owned()));
        }
    }
    PodStatus { phase: Some("Failed".into()), reason: Some(REASON.into()), message: Some(message.into()), ..status }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_running_pod_fails_and_is_no_longer_ready_but_a_finished_one_keeps_its_result() {
        let after = |phase: &str| {
            let containers = [json!({"name": "a", "ready": true, "state": {"running": {}}})];
            let conditions = [json!({"type": "Ready", "status": "True"})];
            let status = json!({"phase": phase, "conditions": conditions, "containerStatuses": containers});
            json!(final_status(&serde_json::from_value(json!({"status": status})).unwrap(), "why"))
        };
        let failed = after("Running");
        assert_eq!(
            [&failed["phase"], &failed["message"], &failed["conditions"][0]["status"]],
            ["Failed", "why", "False"]
        );
        assert_eq!(failed["containerStatuses"][0]["state"]["terminated"]["exitCode"], 137);
        assert_eq!(after("Succeeded")["phase"], "Succeeded");
    }
}
