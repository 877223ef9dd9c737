//! Finding the pod and container that a request names, with upstream's words when there is none.

use std::sync::Arc;

use axum::http::StatusCode;
use k8s_openapi::api::core::v1::ContainerStatus;
use mesolet_pod::{PodExt, PodName};

use super::state::ServerState;
use crate::Report;

pub(super) type Failure = (StatusCode, String);

/// While a pod is being replaced by another of its name, the name means the new one.
pub(super) fn pod(state: &ServerState, namespace: &str, name: &str) -> Result<Arc<Report>, Failure> {
    let wanted = PodName { namespace: namespace.to_owned(), name: name.to_owned() };
    let named = state.reports.all().into_iter().filter(|report| report.pod.full_name() == wanted);
    let found = named.min_by_key(|report| (report.removal.is_some(), report.stage));
    found.ok_or_else(|| (StatusCode::NOT_FOUND, format!("pod {name:?} does not exist")))
}

/// `None` if the pod has the container but no status for it yet.
pub(super) fn container_status<'a>(report: &'a Report, name: &str) -> Result<Option<&'a ContainerStatus>, Failure> {
    let mut ephemeral = report.pod.pod_spec().ephemeral_containers.iter().flatten();
    if !(report.pod.all_containers().any(|it| it.name == name) || ephemeral.any(|it| it.name == name)) {
        let pod = report.pod.full_name().name;
        return Err((StatusCode::NOT_FOUND, format!("container {name:?} not found in pod {pod:?}")));
    }
    Ok(report.container_statuses().find(|status| status.name == name))
}
