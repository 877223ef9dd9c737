//! When to give up on a pod, and what its final status means. A kubelet retries for ever, since in a cluster a
//! missing image or key may yet appear. At a terminal it is better to fail at once.

use mesolet_contract::{ContainerState, ContainerSummary, StatusSummary, StatusUpdate};
use mesolet_pod::{PodBundle, PodExt};
use mesolet_proto::v1::TaskState;

const FATAL_WAIT_REASONS: [&str; 7] = [
    "ErrImagePull",
    "ImagePullBackOff",
    "ErrImageNeverPull",
    "InvalidImageName",
    "ImageInspectError",
    "CreateContainerConfigError",
    "CreateContainerError",
];

/// The reasons of the events which say that the pod's volumes, cgroup or sandbox cannot be made.
pub(super) const SETUP_FAILURES: [&str; 4] =
    ["FailedMount", "FailedCreatePodSandBox", "FailedCreatePodContainer", "FailedToMakePodDataDirectories"];

/// The waiting reason and message of a container that has never run and is not about to.
pub(super) fn fatal_wait(container: &ContainerSummary) -> Option<(&str, &str)> {
    let ContainerState::Waiting { reason, message } = &container.state else { return None };
    let never_ran = container.id.is_none() && container.restarts == 0;
    (never_ran && FATAL_WAIT_REASONS.contains(&reason.as_str())).then_some((reason, message))
}

/// Says why a container cannot start, if any is in a [`fatal_wait`].
pub(super) fn start_failure(bundle: &PodBundle, summary: &StatusSummary) -> Option<String> {
    summary.containers.iter().find_map(|container| {
        let ((reason, message), name) = (fatal_wait(container)?, &container.name);
        let image = || bundle.pod().all_containers().find(|spec| spec.name == *name)?.image.as_deref();
        Some(match reason {
            "ErrImagePull" => format!("container {name}: cannot pull {} ({reason}): {message}", image()?),
            _ => format!("container {name} cannot start ({reason}): {message}"),
        })
    })
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum PodOutcome {
    Succeeded,
    Failed(i32),
    NotRun(String),
}

/// `first_failed` is the container that was first seen to fail, which the final status alone does not show.
pub(super) fn of_pod(status: &StatusUpdate, first_failed: Option<&str>) -> PodOutcome {
    let cause = if status.message.is_empty() { "Mesos gives no reason" } else { &status.message };
    match (status.state, &status.summary) {
        (TaskState::TaskFinished, _) => PodOutcome::Succeeded,
        (TaskState::TaskFailed, Some(summary)) if summary.containers.is_empty() => {
            PodOutcome::NotRun(format!("the node refused it: {cause}"))
        }
        (TaskState::TaskFailed, Some(summary)) => {
            let first = summary.containers.iter().find_map(|container| match container.state {
                ContainerState::Exited { code, .. } if code != 0 && first_failed == Some(&container.name) => Some(code),
                _ => None,
            });
            PodOutcome::Failed(first.or(summary.first_failure().map(|(_, code)| code)).unwrap_or(1))
        }
        (state, _) => PodOutcome::NotRun(format!("its task ended as {}: {cause}", state.as_str_name())),
    }
}

#[cfg(test)]
pub(super) mod tests {
    use mesolet_contract::ContainerRole;

    use super::*;

    pub(in crate::run) fn container(name: &str, restarts: u32, state: ContainerState) -> ContainerSummary {
        let text = serde_json::json!({"name": name, "role": ContainerRole::Main, "restarts": restarts, "ready": false, "state": state});
        serde_json::from_value(text).unwrap()
    }

    pub(in crate::run) fn exited(code: i32, reason: &str) -> ContainerState {
        ContainerState::Exited { code, reason: reason.to_owned(), message: String::new() }
    }

    fn failed(containers: Vec<ContainerSummary>) -> StatusUpdate {
        let summary = Some(StatusSummary { containers, ..StatusSummary::default() });
        StatusUpdate { summary, ..StatusUpdate::new(TaskState::TaskFailed, "why") }
    }

    #[test]
    fn the_code_is_that_of_the_container_that_failed_first_in_time() {
        let status = failed(vec![container("a", 0, exited(3, "Error")), container("b", 0, exited(7, "Error"))]);
        assert_eq!(of_pod(&status, Some("b")), PodOutcome::Failed(7));
        assert_eq!(of_pod(&status, None), PodOutcome::Failed(3));
    }

    #[test]
    fn a_pod_that_fails_with_no_failed_container_is_no_success() {
        assert_eq!(of_pod(&failed(vec![container("a", 0, exited(0, "Completed"))]), None), PodOutcome::Failed(1));
        assert_eq!(of_pod(&failed(vec![]), None), PodOutcome::NotRun("the node refused it: why".to_owned()));
    }

    #[test]
    fn a_failed_pull_is_fatal_only_before_the_first_run() {
        let waiting = ContainerState::Waiting { reason: "ErrImagePull".into(), message: "not found".into() };
        assert!(fatal_wait(&container("a", 0, waiting.clone())).is_some());
        assert!(fatal_wait(&container("a", 1, waiting)).is_none());
    }
}
