//! `/containerLogs`, which is what `kubectl logs` reads.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures::{FutureExt, StreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{ContainerState, ContainerStatus};
use mesolet_daemon::crash;
use mesolet_pod::PodUid;
use tokio_util::sync::CancellationToken;

use super::error::RequestError;
use super::lookup;
use super::state::ServerState;
use crate::logs::{self, Record};
use crate::{ContainerLog, PodReport, PodReports, Stage};

#[derive(Debug, thiserror::Error)]
pub(super) enum LogsError {
    #[error("{name} must be {expected}, not {value:?}")]
    InvalidOption { name: &'static str, expected: &'static str, value: String },
    #[error("give at most one of sinceSeconds and sinceTime")]
    ConflictingSince,
    #[error("{}container {container:?} in pod {pod:?} {cause}", if *previous { "previous terminated " } else { "" })]
    NoRun { previous: bool, container: String, pod: String, cause: NoRun },
    #[error("that log of container {container:?} in pod {pod:?} was collected")]
    Collected { container: String, pod: String },
    #[error(transparent)]
    Lookup(#[from] RequestError),
}

/// Why a container has no run whose log could be served.
#[derive(Debug, thiserror::Error)]
pub(super) enum NoRun {
    #[error("not found")]
    NoPrevious,
    #[error("is terminated")]
    Terminated,
    #[error("is waiting to start: {}", describe_waiting(reason.as_deref()))]
    Waiting { reason: Option<String> },
    #[error("is not available")]
    NoStatus,
}

fn describe_waiting(reason: Option<&str>) -> &str {
    match reason {
        Some("ErrImagePull") => "image can't be pulled",
        Some("ImagePullBackOff") => "trying and failing to pull image",
        reason => reason.unwrap_or("no logs yet"),
    }
}

impl IntoResponse for LogsError {
    fn into_response(self) -> Response {
        let status = match self {
            Self::InvalidOption { .. } | Self::ConflictingSince => StatusCode::UNPROCESSABLE_ENTITY,
            Self::NoRun { .. } => StatusCode::BAD_REQUEST,
            Self::Collected { .. } => StatusCode::NOT_FOUND,
            Self::Lookup(error) => return error.into_response(),
        };
        (status, self.to_string()).into_response()
    }
}

type Parameters = BTreeMap<String, String>;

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

impl LogOptions {
    fn parse(query: &Parameters, now: Timestamp) -> Result<Self, LogsError> {
        fn value<T: FromStr>(
            query: &Parameters,
            name: &'static str,
            expected: &'static str,
        ) -> Result<Option<T>, LogsError> {
            let Some(text) = query.get(name).filter(|text| !text.is_empty()) else { return Ok(None) };
            text.parse().map(Some).map_err(|_| LogsError::InvalidOption { name, expected, value: text.clone() })
        }
        let flag = |name: &str| query.get(name).is_some_and(|text| text != "0" && !text.eq_ignore_ascii_case("false"));
        let positive = |name| value::<std::num::NonZeroUsize>(query, name, "a number above 0");
        let since = match (positive("sinceSeconds")?, value(query, "sinceTime", "an RFC 3339 time")?) {
            (Some(_), Some(_)) => return Err(LogsError::ConflictingSince),
            (Some(seconds), None) => {
                now.checked_sub(SignedDuration::from_secs(seconds.get().try_into().unwrap_or(i64::MAX))).ok()
            }
            (None, time) => time,
        };
        let stderr = match query.get("stream").map(String::as_str) {
            None | Some("All") => None,
            Some("Stdout") => Some(false),
            Some("Stderr") => Some(true),
            Some(other) => {
                let (expected, value) = ("All, Stdout or Stderr", other.to_owned());
                return Err(LogsError::InvalidOption { name: "stream", expected, value });
            }
        };
        let (tail, limit) = (value(query, "tailLines", "a number from 0")?, positive("limitBytes")?.map(usize::from));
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

pub(super) async fn get(
    State(state): State<Arc<ServerState>>,
    Path((namespace, pod, container)): Path<(String, String, String)>,
    Query(query): Query<Parameters>,
) -> Result<Response, LogsError> {
    let options = LogOptions::parse(&query, Timestamp::now())?;
    let report = lookup::pod(&state, &namespace, &pod)?;
    let status = lookup::container_status(&report, &container)?;
    let runs: Vec<_> = report.logs.iter().filter(|log| log.container == container).collect();
    let log = match select_run(&runs, status, options.previous) {
        Ok(log) => log,
        Err(cause) => return Err(LogsError::NoRun { previous: options.previous, container, pod, cause }),
    };
    if log.ended && logs::is_gone(&log.path) {
        return Err(LogsError::Collected { container, pod });
    }

    let ended = CancellationToken::new();
    let mut watch_for_end = futures::future::pending().boxed();
    if options.follow && !log.ended {
        watch_for_end =
            cancel_at_end(state.reports.subscribe(), state, report.uid.clone(), log.clone(), ended.clone()).boxed();
    } else {
        ended.cancel();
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
async fn cancel_at_end(
    mut reports: PodReports,
    state: Arc<ServerState>,
    uid: PodUid,
    log: ContainerLog,
    ended: CancellationToken,
) {
    let is_open = |report: &PodReport| report.stage < Stage::Gone && report.logs.contains(&log);
    // If the pod was removed before the subscription began, no report on it would ever come.
    if state.reports.all().iter().any(|report| report.uid == uid) {
        loop {
            let report = reports.next().await;
            if report.uid == uid && !is_open(&report) {
                break;
            }
        }
    }
    drop(reports);
    ended.cancel();
    std::future::pending().await
}

/// While a container waits to be restarted, its last run is both the current and the previous one.
fn select_run<'a>(
    runs: &[&'a ContainerLog],
    status: Option<&ContainerStatus>,
    previous: bool,
) -> Result<&'a ContainerLog, NoRun> {
    let state = status.and_then(|status| status.state.clone()).unwrap_or_default();
    let has_current_run = state.running.is_some() || state.terminated.is_some();
    if let Some(log) = runs.iter().rev().nth(usize::from(previous && has_current_run)) {
        return Ok(log);
    }
    Err(match state {
        _ if previous => NoRun::NoPrevious,
        ContainerState { terminated: Some(_), .. } => NoRun::Terminated,
        ContainerState { waiting: Some(waiting), .. } => NoRun::Waiting { reason: waiting.reason },
        _ => NoRun::NoStatus,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn options(query: &str) -> Result<LogOptions, LogsError> {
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
            let status = ContainerStatus { state: serde_json::from_value(state).unwrap(), ..Default::default() };
            [false, true].map(|previous| {
                select_run(runs, Some(&status), previous)
                    .map_or_else(|error| error.to_string(), |log| log.attempt.to_string())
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
