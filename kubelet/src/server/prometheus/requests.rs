//! Measures the requests to the kubelet's API.

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;

use crate::metrics::families::{HEALTH_CHECK, HEALTH_CHECKS, HTTP_DURATION, HTTP_IN_FLIGHT, HTTP_REQUESTS};
use crate::metrics::{Labels, Metrics};
use crate::server::handler::SharedState;

/// Lowers the gauge even if the client goes away before the answer.
struct InFlight<'a>(&'a Metrics, &'a Labels<'a>);

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.0.add(&HTTP_IN_FLIGHT, self.1, -1.0);
    }
}

/// Must see only requests that matched a route, or clients could choose the values of `path`.
pub(crate) async fn measure_request(State(state): SharedState, request: Request, next: Next) -> Response {
    let method = ["GET", "POST"].into_iter().find(|method| request.method() == *method).unwrap_or("other");
    let path = path_label(request.uri().path()).to_owned();
    let long_running = ["exec", "attach", "portForward", "debug"].contains(&&*path).to_string();
    let labels = [("long_running", &*long_running), ("method", method), ("path", &path), ("server_type", "readwrite")];
    state.metrics.increment(&HTTP_REQUESTS, &labels);
    state.metrics.increment(&HTTP_IN_FLIGHT, &labels);
    let (_in_flight, _timer) = (InFlight(&state.metrics, &labels), state.metrics.time(&HTTP_DURATION, &labels));
    next.run(request).await
}

fn path_label(path: &str) -> &str {
    let path = path.trim_start_matches('/');
    if path.starts_with("metrics/") { path } else { path.split('/').next().unwrap_or_default() }
}

/// `/healthz`, whose one check is that the server answers.
pub(crate) async fn healthz(State(state): SharedState) -> &'static str {
    state.metrics.set(&HEALTH_CHECK, &[("name", "ping"), ("type", "healthz")], 1.0);
    state.metrics.increment(&HEALTH_CHECKS, &[("name", "ping"), ("status", "success"), ("type", "healthz")]);
    "ok"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_label_of_a_path_has_no_pod_in_it() {
        let labels = ["/exec/default/web/main", "/metrics", "/metrics/cadvisor", "/stats/summary"].map(path_label);
        assert_eq!(labels, ["exec", "metrics", "metrics/cadvisor", "stats"]);
    }
}
