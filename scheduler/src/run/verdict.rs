//! When to give up on a pod, and what its end means. A kubelet tries for ever, since in a cluster the missing image or
//! key may yet appear; someone at a terminal would rather be told.

use mesolet_contract::{ContainerState, ContainerSummary, Summary};
use mesolet_pod::{Bundle, PodExt};
use mesolet_proto::v1::TaskState;

use crate::core::Ending;

const CONTAINER_OBSTACLES: [&str; 7] = [
    "ErrImagePull",
    "ImagePullBackOff",
    "ErrImageNeverPull",
    "InvalidImageName",
    "ImageInspectError",
    "CreateContainerConfigError",
    "CreateContainerError",
];

/// Whether an event says that the pod's volumes, cgroup or sandbox cannot be made.
pub(super) fn is_pod_obstacle(reason: &str) -> bool {
    matches!(
        reason,
        "FailedMount" | "FailedCreatePodSandBox" | "FailedCreatePodContainer" | "FailedToMakePodDataDirectories"
    )
}

/// The waiting reason and message of a container that has never run and is not about to.
pub(super) fn container_obstacle(container: &ContainerSummary) -> Option<(&str, &str)> {
    let ContainerState::Waiting { reason, message } = &container.state else { return None };
    let never_ran = container.id.is_none() && container.restarts == 0;
    // The node's own limit on pulls passes by itself.
    (never_ran && CONTAINER_OBSTACLES.contains(&reason.as_str()) && !message.contains("QPS exceeded"))
        .then_some((reason, message))
}

pub(super) fn obstacle(bundle: &Bundle, summary: &Summary) -> Option<String> {
    summary.containers.iter().find_map(|container| {
        let ((reason, message), name) = (container_obstacle(container)?, &container.name);
        let image = || bundle.pod().all_containers().find(|spec| spec.name == *name)?.image.as_deref();
        Some(match reason {
            "ErrImagePull" => format!("container {name}: cannot pull {} ({reason}): {message}", image()?),
            _ => format!("container {name} cannot start ({reason}): {message}"),
        })
    })
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Succeeded,
    Failed(i32),
    NotRun(String),
}

/// `first_failed` is the container that was first seen to fail, which the last status alone does not tell.
pub(super) fn judge(ending: &Ending, first_failed: Option<&str>) -> Verdict {
    let cause = if ending.message.is_empty() { "Mesos gives no reason" } else { &ending.message };
    match (ending.state, &ending.summary) {
        (TaskState::TaskFinished, _) => Verdict::Succeeded,
        (TaskState::TaskFailed, Some(summary)) if summary.containers.is_empty() => {
            Verdict::NotRun(format!("the node refused it: {cause}"))
        }
        (TaskState::TaskFailed, Some(summary)) => {
            let first = summary.containers.iter().find_map(|container| match container.state {
                ContainerState::Exited { code, .. } if code != 0 && first_failed == Some(&container.name) => Some(code),
                _ => None,
            });
            Verdict::Failed(first.or(summary.first_failure().map(|(_, code)| code)).unwrap_or(1))
        }
        (state, _) => Verdict::NotRun(format!("its task ended as {}: {cause}", state.as_str_name())),
    }
}

#[cfg(test)]
pub(super) mod tests {
    use mesolet_contract::Role;

    use super::*;

    pub(in crate::run) fn container(name: &str, restarts: u32, state: ContainerState) -> ContainerSummary {
        let text =
            serde_json::json!({"name": name, "role": Role::Main, "restarts": restarts, "ready": false, "state": state});
        serde_json::from_value(text).unwrap()
    }

    pub(in crate::run) fn exited(code: i32, reason: &str) -> ContainerState {
        ContainerState::Exited { code, reason: reason.to_owned(), message: String::new() }
    }

    fn failed(containers: Vec<ContainerSummary>) -> Ending {
        let summary = Some(Summary { containers, ..Summary::default() });
        Ending { task: None, state: TaskState::TaskFailed, message: "why".to_owned(), summary }
    }

    #[test]
    fn the_code_is_that_of_the_container_that_failed_first_in_time() {
        let ending = failed(vec![container("a", 0, exited(3, "Error")), container("b", 0, exited(7, "Error"))]);
        assert_eq!(judge(&ending, Some("b")), Verdict::Failed(7));
        assert_eq!(judge(&ending, None), Verdict::Failed(3));
    }

    #[test]
    fn a_pod_that_fails_with_no_failed_container_is_no_success() {
        assert_eq!(judge(&failed(vec![container("a", 0, exited(0, "Completed"))]), None), Verdict::Failed(1));
        assert_eq!(judge(&failed(vec![]), None), Verdict::NotRun("the node refused it: why".to_owned()));
    }

    #[test]
    fn a_failed_pull_is_an_obstacle_only_before_the_first_run_and_not_for_the_rate_limit() {
        let waiting =
            |message: &str| ContainerState::Waiting { reason: "ErrImagePull".into(), message: message.into() };
        assert!(container_obstacle(&container("a", 0, waiting("not found"))).is_some());
        assert!(container_obstacle(&container("a", 1, waiting("not found"))).is_none());
        assert!(container_obstacle(&container("a", 0, waiting("pull QPS exceeded"))).is_none());
    }
}
