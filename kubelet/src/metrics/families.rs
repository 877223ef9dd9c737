//! The families that are recorded as things happen, with upstream's names and buckets. Those that are read at each
//! scrape are declared in `server::prometheus`.

use super::text_format::{Family, Labels, counter, gauge, histogram};

const DEFAULT_SECONDS: &[f64] = &[0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1., 2.5, 5., 10.];
const API_SECONDS: &[f64] = &[0.005, 0.025, 0.1, 0.25, 0.5, 1., 2., 4., 8., 15., 30., 60.];
const STATUS_SECONDS: &[f64] = &[0.01, 0.05, 0.1, 0.5, 1., 5., 10., 20., 30., 45., 60.];
const STORAGE_SECONDS: &[f64] = &[0.1, 0.25, 0.5, 1., 2.5, 5., 10., 15., 25., 50., 120., 300., 600.];
const PULL_SECONDS: &[f64] =
    &[1., 5., 10., 20., 30., 60., 120., 180., 240., 300., 360., 480., 600., 900., 1200., 1800., 2700., 3600.];
const POD_START_SECONDS: &[f64] = &[
    0.5, 1., 2., 3., 4., 5., 6., 8., 10., 20., 30., 45., 60., 120., 180., 240., 300., 360., 480., 600., 900., 1200.,
    1800., 2700., 3600.,
];
const RUNTIME_SECONDS: &[f64] = &{
    let (mut bounds, mut index) = ([0.005; 14], 1);
    while index < bounds.len() {
        bounds[index] = bounds[index - 1] * 2.5;
        index += 1;
    }
    bounds
};

pub(super) const RUNTIME_OPERATIONS: Family = counter("kubelet_runtime_operations_total", "Calls to the runtime.");
pub(super) const RUNTIME_ERRORS: Family =
    counter("kubelet_runtime_operations_errors_total", "Calls to the runtime that failed.");
pub(super) const RUNTIME_DURATION: Family =
    histogram("kubelet_runtime_operations_duration_seconds", RUNTIME_SECONDS, "How long the runtime took to answer.");
pub(super) const RUNTIME_EVENT_CONNECTIONS: Family =
    counter("kubelet_evented_pleg_connection_success_count", "Connections to the runtime's event stream.");
pub(crate) const SANDBOX_DURATION: Family =
    histogram("kubelet_run_podsandbox_duration_seconds", DEFAULT_SECONDS, "How long a sandbox took to start.");
pub(crate) const SANDBOX_ERRORS: Family =
    counter("kubelet_run_podsandbox_errors_total", "Sandboxes that the runtime failed to start.");

pub(super) const RELIST_DURATION: Family =
    histogram("kubelet_pleg_relist_duration_seconds", DEFAULT_SECONDS, "How long a listing of all pods took.");
pub(super) const RELIST_INTERVAL: Family =
    histogram("kubelet_pleg_relist_interval_seconds", DEFAULT_SECONDS, "The time between listings of all pods.");
pub(super) const RELIST_LAST_SEEN: Family =
    gauge("kubelet_pleg_last_seen_seconds", "When all pods were last listed, in Unix time.");
pub(crate) const ORPHANED_PODS: Family =
    counter("kubelet_orphaned_runtime_pods_total", "Pods that were removed because no source named them.");

pub(crate) const POD_WORKER_DURATION: Family =
    histogram("kubelet_pod_worker_duration_seconds", DEFAULT_SECONDS, "How long a pod's worker took over one change.");
pub(crate) const POD_WORKER_START_DURATION: Family =
    histogram("kubelet_pod_worker_start_duration_seconds", DEFAULT_SECONDS, "From a pod's arrival to its admission.");
pub(crate) const POD_START_DURATION: Family =
    histogram("kubelet_pod_start_duration_seconds", POD_START_SECONDS, "From a pod's arrival until it runs.");
pub(crate) const POD_START_TOTAL_DURATION: Family = histogram(
    "kubelet_pod_start_total_duration_seconds",
    POD_START_SECONDS,
    "From a pod's creation until all of its containers run.",
);
pub(crate) const POD_START_SLI_DURATION: Family = histogram(
    "kubelet_pod_start_sli_duration_seconds",
    POD_START_SECONDS,
    "From a pod's creation until all of its containers run, less the time spent on pulling images.",
);
pub(crate) const POD_STATUS_SYNC_DURATION: Family = histogram(
    "kubelet_pod_status_sync_duration_seconds",
    STATUS_SECONDS,
    "From a change in a pod's status until the API server has it.",
);
pub(crate) const CONTAINERS_PER_POD: Family =
    histogram("kubelet_containers_per_pod_count", &[1., 2., 4., 8., 16.], "The containers in each new pod.");
pub(crate) const STARTED_PODS: Family = counter("kubelet_started_pods_total", "Attempts to start a sandbox.");
pub(crate) const STARTED_PODS_ERRORS: Family =
    counter("kubelet_started_pods_errors_total", "Attempts to start a sandbox that failed.");
pub(crate) const STARTED_USER_NAMESPACED_PODS: Family =
    counter("kubelet_started_user_namespaced_pods_total", "Attempts to start a sandbox with a user namespace.");
pub(crate) const STARTED_USER_NAMESPACED_PODS_ERRORS: Family = counter(
    "kubelet_started_user_namespaced_pods_errors_total",
    "Attempts to start a sandbox with a user namespace that failed.",
);
pub(crate) const STARTED_CONTAINERS: Family =
    counter("kubelet_started_containers_total", "Attempts to start a container.");
pub(crate) const STARTED_CONTAINERS_ERRORS: Family =
    counter("kubelet_started_containers_errors_total", "Attempts to start a container that failed.");
pub(crate) const RESIZE_DURATION: Family = histogram(
    "kubelet_pod_resize_duration_milliseconds",
    &[10., 50., 100., 500., 1e3, 2e3, 5e3, 1e4, 2e4, 3e4, 6e4, 12e4, 3e5, 6e5],
    "How long it took to apply a resize to a pod's containers and cgroup.",
);
pub(crate) const ADMISSION_REJECTIONS: Family =
    counter("kubelet_admission_rejections_total", "Pods that the node rejected.");
pub(crate) const PREEMPTIONS: Family = counter("kubelet_preemptions", "Pods that were stopped for a critical pod.");
pub(crate) const EVICTIONS: Family = counter("kubelet_evictions", "Pods that the node evicted.");

pub(crate) const CGROUP_DURATION: Family =
    histogram("kubelet_cgroup_manager_duration_seconds", DEFAULT_SECONDS, "How long a change to a cgroup took.");
pub(super) const IMAGE_PULL_DURATION: Family =
    histogram("kubelet_image_pull_duration_seconds", PULL_SECONDS, "How long a successful pull took.");
pub(crate) const IMAGES_COLLECTED: Family =
    counter("kubelet_image_garbage_collected_total", "Unused images that were removed.");

pub(super) const STORAGE_DURATION: Family =
    histogram("storage_operation_duration_seconds", STORAGE_SECONDS, "How long one attempt on a volume took.");
pub(super) const VOLUME_TOTAL_DURATION: Family = histogram(
    "volume_operation_total_seconds",
    STORAGE_SECONDS,
    "From the first attempt to mount a volume until one succeeded.",
);

pub(super) const API_REQUESTS: Family = counter("rest_client_requests_total", "Requests to the API server.");
pub(super) const API_DURATION: Family =
    histogram("rest_client_request_duration_seconds", API_SECONDS, "How long the API server took to begin its answer.");
pub(super) const API_THROTTLING: Family =
    histogram("rest_client_rate_limiter_duration_seconds", API_SECONDS, "How long a request waited for its turn.");

pub(crate) const HTTP_REQUESTS: Family = counter("kubelet_http_requests_total", "Requests to the kubelet.");
pub(crate) const HTTP_IN_FLIGHT: Family =
    gauge("kubelet_http_inflight_requests", "Requests whose answer has not begun.");
pub(crate) const HTTP_DURATION: Family = histogram(
    "kubelet_http_requests_duration_seconds",
    DEFAULT_SECONDS,
    "How long the kubelet took to begin its answer.",
);

pub(crate) const PROBES: Family = counter("prober_probe_total", "Probes of a container.");
pub(crate) const PROBE_DURATION: Family =
    histogram("prober_probe_duration_seconds", DEFAULT_SECONDS, "How long a probe took, unless it failed.");

pub(crate) const HEALTH_CHECK: Family = gauge("kubernetes_healthcheck", "1 if the last health check passed.");
pub(crate) const HEALTH_CHECKS: Family = counter("kubernetes_healthchecks_total", "Health checks.");

/// These are served from the start, as zeros, so that a query finds them on a node that has had no pod.
pub(super) const INITIAL: &[(Family, &Labels<'static>)] = &[
    (RUNTIME_EVENT_CONNECTIONS, &[]),
    (RELIST_DURATION, &[]),
    (RELIST_INTERVAL, &[]),
    (ORPHANED_PODS, &[]),
    (POD_WORKER_DURATION, &[("operation_type", "create")]),
    (POD_WORKER_DURATION, &[("operation_type", "sync")]),
    (POD_WORKER_DURATION, &[("operation_type", "update")]),
    (POD_WORKER_START_DURATION, &[]),
    (POD_START_DURATION, &[]),
    (POD_START_TOTAL_DURATION, &[]),
    (POD_START_SLI_DURATION, &[]),
    (POD_STATUS_SYNC_DURATION, &[]),
    (CONTAINERS_PER_POD, &[]),
    (STARTED_PODS, &[]),
    (STARTED_PODS_ERRORS, &[]),
    (STARTED_USER_NAMESPACED_PODS, &[]),
    (STARTED_USER_NAMESPACED_PODS_ERRORS, &[]),
    (CGROUP_DURATION, &[("operation_type", "create")]),
    (CGROUP_DURATION, &[("operation_type", "update")]),
];
