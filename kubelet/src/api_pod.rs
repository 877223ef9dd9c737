//! Reads what an API server's version of a pod asks of the node: whether it has ended, is being deleted or was resized.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Container, ContainerStatus, Pod, PodStatus, ResourceRequirements};
use mesolet_pod::{PodBundle, PodExt};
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

/// Pods are not resized in place. If the spec asks for other resources than the pod started with, this returns the pod
/// with the original ones. Those come from the version `before`, or else from the pod's own status.
pub(crate) fn without_resize(before: Option<&Pod>, bundle: &PodBundle) -> Option<PodBundle> {
    let pod = bundle.pod();
    let original = |container: &Container| -> Option<ResourceRequirements> {
        let (name, status) = (&container.name, pod.status.as_ref());
        let found = match before {
            Some(before) => before.all_containers().find(|known| known.name == *name)?.resources.clone(),
            None => Some(container_statuses(status).find(|known| known.name == *name)?.resources.clone()?),
        };
        Some(found.unwrap_or_default()).filter(|found| *found != container.resources.clone().unwrap_or_default())
    };
    pod.all_containers().find_map(original)?;
    let mut reverted = Pod::clone(pod);
    let spec = reverted.spec.as_mut()?;
    for container in spec.init_containers.iter_mut().flatten().chain(&mut spec.containers) {
        container.resources = original(container).or(container.resources.take());
    }
    Some(PodBundle::new(bundle.uid().clone(), reverted, <_>::default()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::bundle;

    #[test]
    fn a_resize_is_undone_from_the_last_version_or_from_the_status() {
        let asking = |cpu| {
            bundle(&format!(
                "metadata: {{name: p}}\nspec: {{containers: [{{name: m, image: i, resources: {{requests: {{cpu: {cpu}}}}}}}]}}"
            ))
        };
        let (small, large) = (asking("100m"), asking("200m"));
        assert_eq!(without_resize(Some(small.pod()), &small), None);
        assert_eq!(without_resize(Some(small.pod()), &large).unwrap().pod().spec, small.pod().spec);
        assert_eq!(without_resize(None, &large), None);

        let mut restarted = Pod::clone(large.pod());
        let status =
            serde_json::json!({"containerStatuses": [{"name": "m", "resources": {"requests": {"cpu": "100m"}}}]});
        restarted.status = serde_json::from_value(status).unwrap();
        let restarted = PodBundle::new(large.uid().clone(), restarted, <_>::default());
        assert_eq!(without_resize(None, &restarted).unwrap().pod().spec, small.pod().spec);
    }
}
