//! The `rest_client_*` series, on the requests to the API server.

use mesolet_kubeapi::FinishedCall;

use super::Metrics;
use super::families::{API_DURATION, API_REQUESTS, API_THROTTLING};

impl Metrics {
    pub(crate) fn record_api_call(&self, call: &FinishedCall<'_>) {
        let (host, method) = (("host", call.host), call.method.as_str());
        let code = call.status.as_ref().map_or("<error>", |status| status.as_str());
        self.increment(&API_REQUESTS, &[("code", code), host, ("method", method)]);
        // So that the rate of client errors is zero, rather than absent, until the first one.
        self.declare(&API_REQUESTS, &[("code", "404"), host, ("method", "GET")]);
        if !call.is_watch {
            self.observe(&API_DURATION, &[host, ("verb", method)], call.took);
            self.observe(&API_THROTTLING, &[host, ("verb", method)], call.throttled);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use http::{Method, StatusCode};

    use super::*;

    #[test]
    fn a_watch_is_counted_but_not_timed_and_no_answer_has_a_code_of_its_own() {
        let (metrics, took, throttled) = (Metrics::default(), Duration::ZERO, Duration::ZERO);
        for (method, status, is_watch) in [(&Method::GET, Some(StatusCode::OK), true), (&Method::PUT, None, false)] {
            metrics.record_api_call(&FinishedCall { host: "h:1", method, status, is_watch, throttled, took });
        }
        let expected = [
            r#"rest_client_request_duration_seconds_count{host="h:1",verb="PUT"} 1"#,
            r#"rest_client_requests_total{code="200",host="h:1",method="GET"} 1"#,
            r#"rest_client_requests_total{code="404",host="h:1",method="GET"} 0"#,
            r#"rest_client_requests_total{code="<error>",host="h:1",method="PUT"} 1"#,
        ];
        assert_eq!(metrics.samples("rest_client_request"), expected);
    }
}
