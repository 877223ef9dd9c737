//! The Prometheus endpoints, with upstream's names, labels and buckets.
//!
//! - `kubelet`: `/metrics`. `process`: the part of it that describes this process.
//! - `resource`: `/metrics/resource`. `cadvisor`: `/metrics/cadvisor`.
//! - `requests`: measures the requests to the kubelet itself.

mod cadvisor;
mod kubelet;
mod process;
mod requests;
mod resource;

use axum::extract::State;
use axum::http::{HeaderName, header};
use axum::response::{IntoResponse, Response};

pub(super) use self::cadvisor::cadvisor;
pub(super) use self::kubelet::kubelet;
pub(super) use self::requests::{healthz, measure_request};
pub(super) use self::resource::resource;
use super::handler::{ServerState, SharedState};
use crate::metrics::MetricsPage;

const TEXT_FORMAT: [(HeaderName, &str); 1] = [(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")];
const PROBES_PREFIX: &str = "prober_";
const SLIS_PREFIX: &str = "kubernetes_healthcheck";

impl IntoResponse for MetricsPage {
    fn into_response(self) -> Response {
        (TEXT_FORMAT, self.into_text()).into_response()
    }
}

/// `/metrics/probes`
pub(super) async fn probes(State(state): SharedState) -> MetricsPage {
    recorded(&state, PROBES_PREFIX)
}

/// `/metrics/slis`
pub(super) async fn slis(State(state): SharedState) -> MetricsPage {
    recorded(&state, SLIS_PREFIX)
}

fn recorded(state: &ServerState, prefix: &str) -> MetricsPage {
    let mut page = MetricsPage::default();
    state.metrics.write(&mut page, |name| name.starts_with(prefix));
    process::add_start_time(&mut page);
    page
}
