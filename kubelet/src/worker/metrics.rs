//! What a worker records in the metrics: its pod's start, and how long each change keeps it busy.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerStatus, Pod, PodStatus};
use mesolet_pod::{NamespacedName, PodBundle, PodExt, PodUid};
use tokio::time::Instant;

use crate::Stage;
use crate::metrics::Metrics;
use crate::metrics::families::*;
use crate::plan::{Action, Input};
use crate::pod_error::Reason;

/// Dropping it drops the pod's series.
pub(super) struct PodMetrics {
    metrics: Arc<Metrics>,
    uid: PodUid,
    name: NamespacedName,
    arrived: Instant,
    /// When the current sync began, and its `operation_type`. As upstream, a *sync* is all the work that one change
    /// causes: it lasts from the worker's waking until no action but probing is in progress.
    sync: Option<(Instant, &'static str)>,
    /// Each action in progress holds a clone.
    actions: Arc<()>,
    has_acted: bool,
    resizing_since: Option<Instant>,
    /// `None` for an adopted pod, and once all of the pod's containers run.
    start: Option<PodStart>,
}

#[derive(Default)]
struct PodStart {
    has_started_container: bool,
    has_left_pending: bool,
    /// The containers that wait for their images, and since when any has.
    pulling: BTreeSet<String>,
    pulling_since: Option<Instant>,
    time_pulling: Duration,
}

impl PodMetrics {
    pub(super) fn new(metrics: Arc<Metrics>, bundle: &PodBundle, is_adopted: bool) -> Self {
        metrics.observe_value(&CONTAINERS_PER_POD, &[], bundle.pod().containers().len() as f64);
        let arrived = Instant::now();
        Self {
            metrics,
            uid: bundle.uid().clone(),
            name: bundle.pod().full_name(),
            arrived,
            sync: Some((arrived, "create")),
            actions: Arc::default(),
            has_acted: false,
            resizing_since: None,
            start: (!is_adopted).then(PodStart::default),
        }
    }

    /// Does nothing during a sync.
    pub(super) fn begin_sync(&mut self) {
        self.sync.get_or_insert_with(|| (Instant::now(), "sync"));
    }

    /// Makes the current sync last for as long as the action does.
    pub(super) fn track<F: Future>(&mut self, action: F) -> impl Future<Output = F::Output> + use<F> {
        self.has_acted = true;
        let in_progress = self.actions.clone();
        action.inspect(move |_| drop(in_progress))
    }

    pub(super) fn end_sync_if_idle(&mut self, stage: Stage) {
        // A new pod's first sync continues while the pod waits to be admitted.
        let is_idle = Arc::strong_count(&self.actions) == 1 && (self.has_acted || stage > Stage::Running);
        if let Some((began, operation)) = self.sync.take_if(|_| is_idle) {
            let operation = if stage > Stage::Running { "terminated" } else { operation };
            self.metrics.observe(&POD_WORKER_DURATION, &[("operation_type", operation)], began.elapsed());
        }
    }

    pub(super) fn handle_action(&mut self, action: &Action) {
        if let Action::Resize { .. } = action {
            self.resizing_since = Some(Instant::now());
        }
        if let (Action::Pull { container }, Some(start)) = (action, &mut self.start) {
            start.pulling.insert(container.clone());
            start.pulling_since.get_or_insert_with(Instant::now);
        }
    }

    pub(super) fn handle_input(&mut self, input: &Input, pod: &Pod) {
        match input {
            Input::Updated(_) => {
                if let Some((_, operation @ "sync")) = &mut self.sync {
                    *operation = "update";
                }
            }
            Input::Admitted(Ok(())) => self.metrics.observe(&POD_WORKER_START_DURATION, &[], self.arrived.elapsed()),
            Input::Admitted(Err(error)) => {
                self.metrics.increment(&ADMISSION_REJECTIONS, &[("reason", rejection_label(&error.reason_text()))]);
            }
            Input::Evicted(eviction) if eviction.reason == Reason::Preempting => {
                self.metrics.increment(&PREEMPTIONS, &[("preemption_signal", "")]);
            }
            Input::SandboxRan(result) => self.count_sandbox(result.is_ok(), pod),
            Input::Resized(resized) => {
                if let Some(since) = self.resizing_since.take() {
                    let (success, millis) = (resized.result.is_ok().to_string(), since.elapsed().as_secs_f64() * 1e3);
                    self.metrics.observe_value(&RESIZE_DURATION, &[("success", &success)], millis);
                }
            }
            Input::Pulled { container, result, .. } => {
                if let Some(start) = &mut self.start {
                    start.pulling.remove(container);
                    let since = start.pulling_since.take_if(|_| start.pulling.is_empty());
                    start.time_pulling += since.map(|since| since.elapsed()).unwrap_or_default();
                }
                if let Err(error) = result {
                    self.count_container(pod, container, Some(error.reason.as_str()));
                }
            }
            Input::Created { container, result: Err(error) } => {
                self.count_container(pod, container, Some(error.reason.as_str()));
            }
            Input::Started { container, result, .. } => {
                self.count_container(pod, container, result.is_err().then_some("RunContainerError"));
                if let Some(start) = &mut self.start {
                    start.has_started_container |= result.is_ok();
                }
            }
            _ => {}
        }
    }

    fn count_sandbox(&self, succeeded: bool, pod: &Pod) {
        let count = |attempts, errors| {
            self.metrics.increment(attempts, &[]);
            if !succeeded {
                self.metrics.increment(errors, &[]);
            }
        };
        count(&STARTED_PODS, &STARTED_PODS_ERRORS);
        if pod.pod_spec().host_users == Some(false) {
            count(&STARTED_USER_NAMESPACED_PODS, &STARTED_USER_NAMESPACED_PODS_ERRORS);
        }
    }

    fn count_container(&self, pod: &Pod, name: &str, error: Option<&str>) {
        let kind = ("container_type", container_type(pod, name));
        self.metrics.increment(&STARTED_CONTAINERS, &[kind]);
        if let Some(code) = error {
            self.metrics.increment(&STARTED_CONTAINERS_ERRORS, &[("code", code), kind]);
        }
    }

    pub(super) fn handle_status(&mut self, pod: &Pod, status: &PodStatus, now: Timestamp) {
        let Some(start) = self.start.as_mut().filter(|start| start.has_started_container) else { return };
        if status.phase.as_deref() != Some("Pending") && !std::mem::replace(&mut start.has_left_pending, true) {
            self.metrics.observe(&POD_START_DURATION, &[], self.arrived.elapsed());
        }
        let is_running = |status: &ContainerStatus| status.state.as_ref().is_some_and(|state| state.running.is_some());
        if status.container_statuses.as_ref().is_some_and(|all| all.iter().all(is_running)) {
            let created = pod.metadata.creation_timestamp.as_ref();
            // The API server's clock may be ahead of the node's.
            let age = created.and_then(|created| Duration::try_from(now.duration_since(created.0)).ok());
            let total = age.unwrap_or_default().max(self.arrived.elapsed());
            self.metrics.observe(&POD_START_TOTAL_DURATION, &[], total);
            self.metrics.observe(&POD_START_SLI_DURATION, &[], total.saturating_sub(start.time_pulling));
            self.start = None;
        }
    }
}

impl Drop for PodMetrics {
    fn drop(&mut self) {
        self.metrics.remove_pod(&self.uid, &self.name);
    }
}

/// A pod chooses the names of its extended resources, so they share one value, as upstream.
fn rejection_label(reason: &str) -> &str {
    match reason.strip_prefix("OutOf") {
        None | Some("cpu" | "memory" | "ephemeral-storage" | "pods") => reason,
        Some(_) => "OutOfExtendedResources",
    }
}

/// The upstream kubelet's value for the label `container_type`.
fn container_type(pod: &Pod, name: &str) -> &'static str {
    if pod.containers().iter().any(|container| container.name == name) {
        "container"
    } else if pod.init_containers().iter().any(|container| container.name == name) {
        "init_container"
    } else {
        "ephemeral_container"
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_container_has_upstreams_label() {
        let spec = serde_json::json!({"spec": {
            "initContainers": [{"name": "i"}], "containers": [{"name": "c"}], "ephemeralContainers": [{"name": "e"}],
        }});
        let pod = serde_json::from_value(spec).unwrap();
        let labels = ["i", "c", "e"].map(|name| container_type(&pod, name));
        assert_eq!(labels, ["init_container", "container", "ephemeral_container"]);
    }

    #[test]
    fn extended_resources_share_one_reason() {
        let labels = ["OutOfcpu", "OutOfexample.com/a", "NodePorts"].map(rejection_label);
        assert_eq!(labels, ["OutOfcpu", "OutOfExtendedResources", "NodePorts"]);
    }
}
