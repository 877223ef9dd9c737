//! Reads what an API server's version of a pod asks of the node: whether it has ended or is being deleted.

use std::time::Duration;

use k8s_openapi::api::core::v1::{ContainerStatus, Pod, PodStatus};
use mesolet_podsource::Removal;

pub(crate) fn is_terminal(pod: &Pod) -> bool {
    matches!(pod.status.as_ref().and_then(|status| status.phase.as_deref()), Some("Succeeded" | "Failed"))
}

/// The statuses of init, regular and ephemeral containers.
pub(crate) fn container_statuses(status: Option<&PodStatus>) -> impl Iterator<Item = &ContainerStatus> {
    let all = status.map(|it| [&it.init_container_statuses, &it.container_statuses, &it.ephemeral_container_statuses]);
    all.into_iter().flatten().flatten().flatten()
}

/// The removal that the pod's `deletionTimestamp` asks for.
pub(crate) fn deletion(pod: &Pod) -> Option<Removal> {
    pod.metadata.deletion_timestamp.as_ref()?;
    // Even a forced deletion sends the stop signal first.
    let seconds = pod.metadata.deletion_grace_period_seconds.map(|seconds| seconds.max(1).unsigned_abs());
    Some(Removal { grace: seconds.map(Duration::from_secs), reason: "it is being deleted".to_owned() })
}
