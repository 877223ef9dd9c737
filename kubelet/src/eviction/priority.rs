//! A pod's priority, for eviction and for admission under pressure.

use k8s_openapi::api::core::v1::Pod;
use mesolet_pod::PodExt;

pub(super) const CRITICAL_PRIORITY: i32 = 2_000_000_000;

/// Only an API server turns a class into a number, so the two built-in classes are resolved here for other pods.
pub(super) fn priority(pod: &Pod) -> i32 {
    pod.pod_spec().priority.unwrap_or(match pod.pod_spec().priority_class_name.as_deref() {
        Some("system-node-critical") => CRITICAL_PRIORITY + 1000,
        Some("system-cluster-critical") => CRITICAL_PRIORITY,
        _ => 0,
    })
}

pub(super) fn is_critical(pod: &Pod) -> bool {
    priority(pod) >= CRITICAL_PRIORITY
}
