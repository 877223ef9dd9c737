//! What the handlers share: the state that they read, how they fail, and how they find a pod.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use k8s_openapi::api::core::v1::ContainerStatus;
use mesolet_config::KubeletConfig;
use mesolet_pod::{NamespacedName, PodExt};
use mesolet_runtime::Runtime;
use tokio::sync::watch;

use crate::cgroups::CgroupTree;
use crate::metrics::Metrics;
use crate::report::ReportStore;
use crate::stats::DiskStats;
use crate::worker::EventRouter;
use crate::{ClusterParts, LocalNode, MachineInfo, PodReport};

pub(super) type SharedState = State<Arc<ServerState>>;
pub(super) type Parameters = BTreeMap<String, String>;
pub(super) type RequestResult<T = Response> = Result<T, RequestError>;

pub(crate) struct ServerState {
    pub(crate) node: Arc<LocalNode>,
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) settings: watch::Receiver<Arc<KubeletConfig>>,
    pub(crate) machine: watch::Receiver<MachineInfo>,
    pub(crate) reports: Arc<ReportStore>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) cgroups: Arc<CgroupTree>,
    pub(crate) disk: Arc<DiskStats>,
    /// Knows each pod's running sandbox.
    pub(crate) router: Arc<EventRouter>,
    pub(crate) cluster: Option<ClusterParts>,
}

/// The response to a failed request. The message is its body, and follows upstream's where clients may match on it.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(super) struct RequestError {
    pub(super) status: StatusCode,
    message: String,
}

impl RequestError {
    pub(super) fn new(status: StatusCode, message: impl Display) -> Self {
        Self { status, message: message.to_string() }
    }

    pub(super) fn bad_request(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub(super) fn not_found(message: impl Display) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub(super) fn internal(message: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }
}

impl IntoResponse for RequestError {
    fn into_response(self) -> Response {
        (self.status, self.message).into_response()
    }
}

/// While a pod is being replaced by another with the same name, this returns the new one.
pub(super) fn find_pod(state: &ServerState, namespace: &str, name: &str) -> RequestResult<Arc<PodReport>> {
    let wanted = NamespacedName { namespace: namespace.to_owned(), name: name.to_owned() };
    let named = state.reports.all().into_iter().filter(|report| report.pod.full_name() == wanted);
    let found = named.min_by_key(|report| (report.removal.is_some(), report.stage));
    found.ok_or_else(|| RequestError::not_found(format!("pod {name:?} does not exist")))
}

/// `None` if the pod has the container but no status for it yet.
pub(super) fn container_status<'a>(report: &'a PodReport, name: &str) -> RequestResult<Option<&'a ContainerStatus>> {
    let mut ephemeral = report.pod.pod_spec().ephemeral_containers.iter().flatten();
    if !(report.pod.all_containers().any(|it| it.name == name) || ephemeral.any(|it| it.name == name)) {
        let pod = report.pod.full_name().name;
        return Err(RequestError::not_found(format!("container {name:?} not found in pod {pod:?}")));
    }
    Ok(report.container_statuses().find(|status| status.name == name))
}
