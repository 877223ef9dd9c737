//! Finds the pod and container that a request names.

use std::sync::Arc;

use k8s_openapi::api::core::v1::ContainerStatus;
use mesolet_pod::{PodExt, PodName};

use super::error::RequestError;
use super::state::ServerState;
use crate::PodReport;

/// While a pod is being replaced by another with the same name, this returns the new one.
pub(super) fn pod(state: &ServerState, namespace: &str, name: &str) -> Result<Arc<PodReport>, RequestError> {
    let wanted = PodName { namespace: namespace.to_owned(), name: name.to_owned() };
    let named = state.reports.all().into_iter().filter(|report| report.pod.full_name() == wanted);
    let found = named.min_by_key(|report| (report.removal.is_some(), report.stage));
    found.ok_or_else(|| RequestError::PodNotFound(name.to_owned()))
}

/// `None` if the pod has the container but no status for it yet.
pub(super) fn container_status<'a>(
    report: &'a PodReport,
    name: &str,
) -> Result<Option<&'a ContainerStatus>, RequestError> {
    let mut ephemeral = report.pod.pod_spec().ephemeral_containers.iter().flatten();
    if !(report.pod.all_containers().any(|it| it.name == name) || ephemeral.any(|it| it.name == name)) {
        return Err(RequestError::ContainerNotFound { container: name.to_owned(), pod: report.pod.full_name().name });
    }
    Ok(report.container_statuses().find(|status| status.name == name))
}
