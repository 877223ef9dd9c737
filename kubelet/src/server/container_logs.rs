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
use tokio_util::sync::CancellationToken;

use super::lookup::{self, Failure};
use super::state::ServerState;
use crate::logs::{self, Record};
use crate::{ContainerLog, Report, Reports, Stage};

#[derive(Debug, Default, PartialEq)]
struct Options {
    follow: bool,
    previous: bool,
    timestamps: bool,
    since: Option<Timestamp>,
    tail: Option<u64>,
    limit: Option<usize>,
    /// `None` for both streams.
    stderr: Option<bool>,
}

impl Options {
    fn parse(query: &BTreeMap<String, String>, now: Timestamp) -> Result<Self, String> {
        fn value<T: FromStr>(query: &BTreeMap<String, String>, name: &str, kind: &str) -> Result<Option<T>, String> {
            let text = query.get(name).filter(|text| !text.is_empty());
            text.map(|text| text.parse().map_err(|_| format!("{name} must be {kind}, not {text:?}"))).transpose()
        }
        let flag = |name: &str| query.get(name).is_some_and(|text| text != "0" && !text.eq_ignore_ascii_case("false"));
        let positive = |name| value::<std::num::NonZeroUsize>(query, name, "a number above 0");
        let since = match (positive("sinceSeconds")?, value(query, "sinceTime", "an RFC 3339 time")?) {
            (Some(_), Some(_)) => return Err("give at most one of sinceSeconds and sinceTime".to_owned()),
            (Some(seconds), None) => {
                now.checked_sub(SignedDuration::from_secs(seconds.get().try_into().unwrap_or(i64::MAX))).ok()
            }
            (None, time) => time,
        };
        let stderr = match query.get("stream").map(String::as_str) {
            None | Some("All") => None,
            Some("Stdout") => Some(false),
            Some("Stderr") => Some(true),
            Some(other) => return Err(format!("stream must be All, Stdout or Stderr, not {other:?}")),
        };
        let (tail, limit) = (value(query, "tailLines", "a number from 0")?, positive("limitBytes")?.map(usize::from));
        let [follow, previous, timestamps] = ["follow", "previous", "timestamps"].map(flag);
        Ok(Self { follow, previous, timestamps, since, tail, limit, stderr })
    }
}

/// Turns records into what the client reads.
struct Printer {
    options: Options,
    mid_line: bool,
}

impl Printer {
    fn print(&mut self, records: &[Record]) -> Vec<u8> {
        let Options { timestamps, since, stderr, .. } = self.options;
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
        if let Some(left) = &mut self.options.limit {
            text.truncate(*left);
            *left -= text.len();
        }
        text
    }
}

pub(super) async fn get(
    State(state): State<Arc<ServerState>>,
    Path((namespace, pod, container)): Path<(String, String, String)>,
    Query(query): Query<BTreeMap<String, String>>,
) -> Result<Response, Failure> {
    let options = Options::parse(&query, Timestamp::now()).map_err(|text| (StatusCode::UNPROCESSABLE_ENTITY, text))?;
    let report = lookup::pod(&state, &namespace, &pod)?;
    let status = lookup::container_status(&report, &container)?;
    let runs: Vec<_> = report.logs.iter().filter(|log| log.container == container).collect();
    let log = choose(&runs, status, options.previous).map_err(|problem| {
        let what = if options.previous { "previous terminated container" } else { "container" };
        (StatusCode::BAD_REQUEST, format!("{what} {container:?} in pod {pod:?} {problem}"))
    })?;
    if log.ended && logs::is_gone(&log.path) {
        return Err((
            StatusCode::NOT_FOUND,
            format!("that log of container {container:?} in pod {pod:?} was collected"),
        ));
    }

    let ended = CancellationToken::new();
    let mut ending = futures::future::pending().boxed();
    if options.follow && !log.ended {
        ending = cancel_at_end(state.reports.subscribe(), state, report.clone(), log.clone(), ended.clone()).boxed();
    } else {
        ended.cancel();
    }
    let batches = logs::read(log.path.clone(), options.tail, ended).take_until(ending).boxed();
    let (printer, uid) = (Printer { options, mid_line: false }, report.uid.clone());
    let text = stream::unfold((batches, printer), move |(mut batches, mut printer)| {
        crash::scope(uid.as_str(), async move {
            if printer.options.limit == Some(0) {
                return None;
            }
            let text = batches.next().await?.map(|records| printer.print(&records));
            Some((text, (batches, printer)))
        })
    });
    Ok(([(header::CONTENT_TYPE, "text/plain")], Body::from_stream(text)).into_response())
}

/// Never returns, so that the reader goes on to the end of the log.
async fn cancel_at_end(
    mut reports: Reports,
    state: Arc<ServerState>,
    of: Arc<Report>,
    log: ContainerLog,
    ended: CancellationToken,
) {
    let is_open = |report: &Report| report.stage < Stage::Gone && report.logs.contains(&log);
    // The pod may have gone before the subscription began, which would then never tell of it.
    if state.reports.all().iter().any(|report| report.uid == of.uid) {
        while Some(reports.next().await).is_some_and(|report| report.uid != of.uid || is_open(&report)) {}
    }
    drop(reports);
    ended.cancel();
    std::future::pending().await
}

/// While a container waits to be restarted, its last run is both the current and the previous one.
fn choose<'a>(
    runs: &[&'a ContainerLog],
    status: Option<&ContainerStatus>,
    previous: bool,
) -> Result<&'a ContainerLog, String> {
    let state = status.and_then(|status| status.state.clone()).unwrap_or_default();
    let has_own_run = state.running.is_some() || state.terminated.is_some();
    if let Some(log) = runs.iter().rev().nth(usize::from(previous && has_own_run)) {
        return Ok(log);
    }
    Err(match state {
        _ if previous => "not found".to_owned(),
        ContainerState { terminated: Some(_), .. } => "is terminated".to_owned(),
        ContainerState { waiting: Some(waiting), .. } => match waiting.reason.as_deref().unwrap_or("no logs yet") {
            "ErrImagePull" => "is waiting to start: image can't be pulled".to_owned(),
            "ImagePullBackOff" => "is waiting to start: trying and failing to pull image".to_owned(),
            reason => format!("is waiting to start: {reason}"),
        },
        _ => "is not available".to_owned(),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn options(query: &str) -> Result<Options, String> {
        let query = url::form_urlencoded::parse(query.as_bytes()).into_owned().collect();
        Options::parse(&query, Timestamp::from_second(10).unwrap())
    }

    #[test]
    fn records_are_filtered_stamped_once_a_line_and_cut() {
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
            let mut printer = Printer { options: options(query).unwrap(), mid_line: false };
            assert_eq!(
                [printer.print(&records[..2]), printer.print(&records[2..])].concat(),
                text.as_bytes(),
                "{query}"
            );
        }
        for query in ["tailLines=-1", "limitBytes=0", "sinceTime=x", "sinceSeconds=1&sinceTime=1970-01-01T00:00:07Z"] {
            assert!(options(query).unwrap_err().contains(query.split('=').next().unwrap()), "{query}");
        }
    }

    #[test]
    fn the_run_follows_the_containers_state() {
        let log = |attempt| ContainerLog { container: String::new(), attempt, path: "".into(), ended: false };
        let (first, second) = (log(0), log(1));
        let chosen = |runs: &[&ContainerLog], state| {
            let status = ContainerStatus { state: serde_json::from_value(state).unwrap(), ..Default::default() };
            [false, true]
                .map(|previous| choose(runs, Some(&status), previous).map_or_else(|e| e, |log| log.attempt.to_string()))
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
