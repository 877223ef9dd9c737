//! The requests that count for a pod that is being resized.

use k8s_openapi::api::core::v1::Pod;

/// The spec of a pod that is being resized may desire far more than its tasks hold.
pub(crate) fn use_allocated_requests(pod: &mut Pod) {
    let Some((spec, status)) = pod.spec.as_mut().zip(pod.status.as_ref()) else { return };
    let statuses = || status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
    for container in spec.init_containers.iter_mut().flatten().chain(&mut spec.containers) {
        let reported = statuses().find(|it| it.name == container.name && it.resources.is_some());
        if let Some((resources, reported)) = container.resources.as_mut().zip(reported) {
            resources.requests.clone_from(&reported.allocated_resources);
        }
    }
    // No status says what is allocated at the level of the pod, so its containers' requests stand for that.
    if status.conditions.iter().flatten().any(|it| it.type_ == "PodResizePending") {
        spec.resources = None;
    }
}

#[cfg(test)]
mod tests {
    use mesolet_pod::requests::{CPU, pod_request};
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pending_resize_does_not_count() {
        let asking = |name, cpu| json!({"name": name, "resources": {"requests": {"cpu": cpu}}});
        let spec = json!({"resources": {"requests": {"cpu": "2000"}}, "containers": [asking("a", "1000"), asking("b", "1000")]});
        let containers =
            json!([{"name": "a", "resources": {}, "allocatedResources": {"cpu": "1"}}, {"name": "b", "resources": {}}]);
        let status =
            json!({"conditions": [{"type": "PodResizePending", "status": "True"}], "containerStatuses": containers});
        let mut pod = serde_json::from_value(json!({"spec": spec, "status": status})).unwrap();
        use_allocated_requests(&mut pod);
        assert_eq!(pod_request(&pod, CPU).milli(), 1000);
    }
}
