//! `/containerLogs`, which is what `kubectl logs` reads.

use std::str::FromStr;

use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use futures::{FutureExt, StreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::ContainerState;
use mesolet_daemon::crash;
use mesolet_pod::PodUid;
use tokio_util::sync::CancellationToken;

use super::handler::{Parameters, RequestError, RequestResult, SharedState, container_status, find_pod};
use crate::logs::{self, Record};
use crate::{ContainerLog, PodReport, PodReports, Stage};

#[derive(Debug)]
struct LogOptions {
    follow: bool,
    previous: bool,
    timestamps: bool,
    since: Option<Timestamp>,
    tail: Option<u64>,
    limit: Option<usize>,
    /// `None` for both streams.
    stderr: Option<bool>,
}

fn invalid_option(name: &str, expected: &str, value: &str) -> RequestError {
    RequestError::new(StatusCode::UNPROCESSABLE_ENTITY, format!("{name} must be {expected}, not {value:?}"))
}

fn option<T: FromStr>(query: &Parameters, name: &str, expected: &str) -> RequestResult<Option<T>> {
    let Some(text) = query.get(name).filter(|text| !text.is_empty()) else { return Ok(None) };
    text.parse().map(Some).map_err(|_| invalid_option(name, expected, text))
}

impl LogOptions {
    fn parse(query: &Parameters, now: Timestamp) -> RequestResult<Self> {
        let flag = |name: &str| query.get(name).is_some_and(|text| text != "0" && !text.eq_ignore_ascii_case("false"));
        let positive = |name| option::<std::num::NonZeroUsize>(query, name, "a number above 0");
        let since = match (positive("sinceSeconds")?, option(query, "sinceTime", "an RFC 3339 time")?) {
            (Some(_), Some(_)) => {
                let message = "give at most one of sinceSeconds and sinceTime";
                return Err(RequestError::new(StatusCode::UNPROCESSABLE_ENTITY, message));
            }
            (Some(seconds), None) => {
                now.checked_sub(SignedDuration::from_secs(seconds.get().try_into().unwrap_or(i64::MAX))).ok()
            }
            (None, time) => time,
        };
        let stderr = match query.get("stream").map(String::as_str) {
            None | Some("All") => None,
            Some("Stdout") => Some(false),
            Some("Stderr") => Some(true),
            Some(other) => return Err(invalid_option("stream", "All, Stdout or Stderr", other)),
        };
        let (tail, limit) = (option(query, "tailLines", "a number from 0")?, positive("limitBytes")?.map(usize::from));
        let [follow, previous, timestamps] = ["follow", "previous", "timestamps"].map(flag);
        Ok(Self { follow, previous, timestamps, since, tail, limit, stderr })
    }
}

/// Filters and formats records as the options ask.
struct LogFormatter {
    options: LogOptions,
    mid_line: bool,
}

impl LogFormatter {
    fn format(&mut self, records: &[Record]) -> Vec<u8> {
        let LogOptions { timestamps, since, stderr, .. } = self.options;
        let mut text = Vec::new();
        for record in records {
            if since.is_some_and(|since| record.time < since) || stderr.is_some_and(|wanted| wanted != record.stderr) {
                continue;
            }
            if timestamps && !self.mid_line {
                text.extend(format!("{:.9} ", record.time).bytes());
            }
            text.extend(&record.bytes);
            self.mid_line = !record.bytes.ends_with(b"\n");
        }
        if let Some(remaining) = &mut self.options.limit {
            text.truncate(*remaining);
            *remaining -= text.len();
        }
        text
    }
}

pub(super) async fn container_log(
    State(state): SharedState,
    Path((namespace, pod, container)): Path<(String, String, String)>,
    Query(query): Query<Parameters>,
) -> RequestResult {
    let options = LogOptions::parse(&query, Timestamp::now())?;
    let report = find_pod(&state, &namespace, &pod)?;
    let current = container_status(&report, &container)?.and_then(|status| status.state.clone()).unwrap_or_default();
    let runs: Vec<_> = report.logs.iter().filter(|log| log.container == container).collect();
    let name = format!("container {container:?} in pod {pod:?}");
    let prefix = if options.previous { "previous terminated " } else { "" };
    let no_run = || RequestError::bad_request(format!("{prefix}{name} {}", why_no_run(&current, options.previous)));
    let log = select_run(&runs, &current, options.previous).ok_or_else(no_run)?;
    if log.ended && logs::is_gone(&log.path) {
        return Err(RequestError::not_found(format!("that log of {name} was collected")));
    }

    let subscription = (options.follow && !log.ended).then(|| state.reports.subscribe());
    let (ended, mut watch_for_end) = (CancellationToken::new(), futures::future::pending().boxed());
    // If the pod was removed before the subscription began, no report on it would ever come.
    match subscription.filter(|_| state.reports.all().iter().any(|other| other.uid == report.uid)) {
        Some(reports) => watch_for_end = cancel_at_end(reports, report.uid.clone(), log.clone(), ended.clone()).boxed(),
        None => ended.cancel(),
    }
    let batches = logs::read(log.path.clone(), options.tail, ended).take_until(watch_for_end).boxed();
    let (formatter, uid) = (LogFormatter { options, mid_line: false }, report.uid.clone());
    let text = stream::unfold((batches, formatter), move |(mut batches, mut formatter)| {
        crash::scope(uid.as_str(), async move {
            if formatter.options.limit == Some(0) {
                return None;
            }
            let text = batches.next().await?.map(|records| formatter.format(&records));
            Some((text, (batches, formatter)))
        })
    });
    Ok(([(header::CONTENT_TYPE, "text/plain")], Body::from_stream(text)).into_response())
}

/// Cancels `ended` when the container's run ends. It never returns, so that the reader continues to the end of the log.
async fn cancel_at_end(mut reports: PodReports, uid: PodUid, log: ContainerLog, ended: CancellationToken) {
    let shows_end =
        |report: &PodReport| report.uid == uid && (report.stage == Stage::Gone || !report.logs.contains(&log));
    while !shows_end(&*reports.next().await) {}
    drop(reports);
    ended.cancel();
    std::future::pending().await
}

/// While a container waits to be restarted, its last run is both the current and the previous one.
fn select_run<'a>(runs: &[&'a ContainerLog], state: &ContainerState, previous: bool) -> Option<&'a ContainerLog> {
    let has_current_run = state.running.is_some() || state.terminated.is_some();
    runs.iter().copied().rev().nth(usize::from(previous && has_current_run))
}

fn why_no_run(state: &ContainerState, previous: bool) -> String {
    match state.waiting.as_ref().map(|waiting| waiting.reason.as_deref().unwrap_or("no logs yet")) {
        _ if previous => "not found".to_owned(),
        _ if state.terminated.is_some() => "is terminated".to_owned(),
        Some("ErrImagePull") => "is waiting to start: image can't be pulled".to_owned(),
        Some("ImagePullBackOff") => "is waiting to start: trying and failing to pull image".to_owned(),
        Some(reason) => format!("is waiting to start: {reason}"),
        None => "is not available".to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn options(query: &str) -> RequestResult<LogOptions> {
        let query = url::form_urlencoded::parse(query.as_bytes()).into_owned().collect();
        LogOptions::parse(&query, Timestamp::from_second(10).unwrap())
    }

    #[test]
    fn records_are_filtered_timestamped_and_truncated() {
        let records = [(1, false, "old\n"), (5, false, "lo"), (6, false, "ng\n"), (7, true, "error\n")].map(
            |(second, stderr, text)| Record {
                time: Timestamp::from_second(second).unwrap(),
                stderr,
                bytes: text.into(),
            },
        );
        for (query, text) in [
            ("follow=false", "old\nlong\nerror\n"),
            ("sinceSeconds=5&stream=Stdout&timestamps=true", "1970-01-01T00:00:05.000000000Z long\n"),
            ("sinceTime=1970-01-01T00:00:07Z", "error\n"),
            ("sinceSeconds=9999999999999999&limitBytes=6", "old\nlo"),
        ] {
            let mut formatter = LogFormatter { options: options(query).unwrap(), mid_line: false };
            assert_eq!(
                [formatter.format(&records[..2]), formatter.format(&records[2..])].concat(),
                text.as_bytes(),
                "{query}"
            );
        }
    }

    #[test]
    fn the_error_for_an_invalid_option_names_it() {
        for query in ["tailLines=-1", "limitBytes=0", "sinceTime=x", "sinceSeconds=1&sinceTime=1970-01-01T00:00:07Z"] {
            assert!(options(query).unwrap_err().to_string().contains(query.split('=').next().unwrap()), "{query}");
        }
    }

    #[test]
    fn the_selected_run_depends_on_the_containers_state() {
        let log = |attempt| ContainerLog { container: String::new(), attempt, path: "".into(), ended: false };
        let (first, second) = (log(0), log(1));
        let chosen = |runs: &[&ContainerLog], state| {
            let state = serde_json::from_value(state).unwrap();
            [false, true].map(|previous| {
                select_run(runs, &state, previous)
                    .map_or_else(|| why_no_run(&state, previous), |log| log.attempt.to_string())
            })
        };
        assert_eq!(chosen(&[&first], json!({"running": {}})), ["0", "not found"]);
        assert_eq!(chosen(&[&first, &second], json!({"running": {}})), ["1", "0"]);
        assert_eq!(chosen(&[&first, &second], json!({"waiting": {"reason": "CrashLoopBackOff"}})), ["1", "1"]);
        assert_eq!(
            chosen(&[], json!({"waiting": {"reason": "PodInitializing"}}))[0],
            "is waiting to start: PodInitializing"
        );
    }
}
