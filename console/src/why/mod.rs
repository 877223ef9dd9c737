//! Joins the scheduler's report on a pod with the API server's pod and events. Either may be missing.

use std::fmt::Display;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event, Pod};
use kube::api::{ListParams, LogParams};
use kube::{Api, Client};
use mesolet_contract::Redactor;
use mesolet_kubeapi::{explain, status_code};
use mesolet_pod::{NamespacedName, PodExt, PodUid, printable};
use mesolet_scheduler::inspect::EntrySource;

use crate::client::{ClientError, ConsoleClient};
use crate::diagnosis::containers::{PodObservation, stored_status, total_restarts};
use crate::report::{Diagnosis, PodHealth, PodReport, StartTimes, TimelineEntry, VERSION, WhyReport};

const TIMEOUT: Duration = Duration::from_secs(15);
const MAX_SUGGESTIONS: usize = 5;

/// A pod's Events. `None` if they could not be read.
type Events = Option<Vec<TimelineEntry>>;

#[derive(Debug, thiserror::Error)]
#[error("there is no pod {}", printable(&format!("{name}{remarks}")))]
pub struct NoSuchPod {
    name: NamespacedName,
    /// Similar names, and sources that could not be read. Each remark begins with a semicolon.
    remarks: String,
}

/// `scheduler` is an error if no scheduler was found. That error is returned only if the API server lacks the pod too.
pub async fn ask<E>(
    name: &NamespacedName,
    scheduler: Result<ConsoleClient, E>,
    api: Option<Client>,
) -> Result<WhyReport, E>
where
    E: Display + From<ClientError> + From<NoSuchPod>,
{
    let mut notes = Vec::new();
    let pods = api.clone().map(|api| Api::<Pod>::namespaced(api, &name.namespace));
    let pod =
        if let Some(pods) = &pods { or_note(&mut notes, "the pod", pods.get_opt(&name.name)).await } else { None };
    let (deleted, pod) = (matches!(pod, Some(None)), pod.flatten());
    let answer = async {
        let scheduler = scheduler?;
        Ok::<_, E>((scheduler.why(name).await?, scheduler.settings().await?, scheduler))
    };
    let (reported, scheduler_name) = match (answer.await, &pod) {
        (Ok((None, _, scheduler)), None) => return Err(no_such_pod(name, &scheduler, notes).await.into()),
        (Ok((reported, settings, _)), _) => {
            if api.is_none() && settings.kubeconfig.is_some() {
                notes.push("give --kubeconfig to see the kubelet's events too".to_owned());
            }
            (reported, settings.scheduler_name)
        }
        (Err(error), None) => return Err(error),
        (Err(error), Some(_)) => {
            notes.push(format!("the scheduler's reasons and the task's history are missing: {error}"));
            (None, None)
        }
    };
    // The scheduler may remember an earlier pod of that name.
    let uid = pod.as_ref().and_then(|pod| PodUid::new(pod.metadata.uid.clone()?).ok());
    let reported = reported.filter(|reported| uid.is_none() || reported.pod.uid == uid);
    let has_logs = if let (Some(pods), Some(pod)) = (&pods, &pod) { !has_lost_logs(pods, pod).await } else { true };
    let mut events = None;
    if let Some((api, uid)) = api.zip(uid.as_ref().or(reported.as_ref().and_then(|why| why.pod.uid.as_ref()))) {
        let selector = ListParams::default().fields(&format!("involvedObject.uid={uid}"));
        let api = Api::<Event>::namespaced(api, &name.namespace);
        let listed = or_note(&mut notes, "its events", api.list(&selector)).await;
        events = listed.map(|listed| Vec::from_iter(listed.into_iter().filter_map(timeline_entry)));
    }
    let mut why = reported.unwrap_or_else(|| {
        let pod = report_from_spec(name, uid, &pod.clone().unwrap_or_default(), scheduler_name.as_deref());
        WhyReport { version: VERSION, pod, timeline: Vec::new(), notes: Vec::new() }
    });
    why.notes.extend(notes);
    why.notes.extend(deleted.then(|| "the API server has no such pod; this is what the scheduler knows".to_owned()));
    add_api_server_data(&mut why, pod.as_ref(), events, has_logs, Timestamp::now());
    Ok(why)
}

/// Whether the pod has failed, and its node has no log of a container that ran. False if the user may not read logs.
async fn has_lost_logs(pods: &Api<Pod>, pod: &Pod) -> bool {
    let failed = pod.status.iter().filter(|status| status.phase.as_deref() == Some("Failed"));
    let mut containers =
        failed.flat_map(|it| it.init_container_statuses.iter().chain(&it.container_statuses).flatten());
    let Some(container) = containers.find(|container| container.container_id.is_some()) else { return false };
    let no_lines = LogParams { container: Some(container.name.clone()), tail_lines: Some(0), ..LogParams::default() };
    let answer = tokio::time::timeout(TIMEOUT, pods.logs(&pod.full_name().name, &no_lines)).await;
    matches!(answer, Ok(Err(error)) if matches!(status_code(&error), Some(400 | 404 | 500..)))
}

/// Runs a call to the API server. If it fails, adds a note that says so.
async fn or_note<T>(notes: &mut Vec<String>, what: &str, call: impl Future<Output = kube::Result<T>>) -> Option<T> {
    let cause = match tokio::time::timeout(TIMEOUT, call).await {
        Ok(Ok(answer)) => return Some(answer),
        Ok(Err(error)) => explain(&error),
        Err(_) => "no answer".to_owned(),
    };
    notes.push(format!("cannot read {what} from the API server: {cause}"));
    None
}

async fn no_such_pod(name: &NamespacedName, scheduler: &ConsoleClient, notes: Vec<String>) -> NoSuchPod {
    let found = scheduler.search(&name.name, MAX_SUGGESTIONS * 10).await.unwrap_or_default();
    let similar = found.iter().filter(|pod| pod.name.name.contains(&name.name)).take(MAX_SUGGESTIONS);
    let similar = Vec::from_iter(similar.map(|pod| pod.name.to_string())).join(", ");
    let suggestion = (!similar.is_empty()).then(|| format!("did you mean {similar}?"));
    NoSuchPod { name: name.clone(), remarks: suggestion.into_iter().chain(notes).map(|it| format!("; {it}")).collect() }
}

/// The report on a pod that the scheduler does not have. `scheduler_name` is `None` if no scheduler answered.
fn report_from_spec(name: &NamespacedName, uid: Option<PodUid>, pod: &Pod, scheduler_name: Option<&str>) -> PodReport {
    let spec = pod.pod_spec();
    let pending = |cause, message: String| Diagnosis::new(PodHealth::Pending, cause, message);
    let gates = Vec::from_iter(spec.scheduling_gates.iter().flatten().map(|gate| gate.name.as_str())).join(", ");
    let requested = spec.scheduler_name.as_deref().unwrap_or_default();
    let conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let last_message = conditions.filter(|it| it.type_ == "PodScheduled").find_map(|it| it.message.as_deref());
    let diagnosis = match (&spec.node_name, scheduler_name) {
        _ if !gates.is_empty() => pending("gated", format!("it is held by the scheduling gates {gates}"))
            .fix("Whoever set a gate removes it from spec.schedulingGates."),
        (Some(node), Some(_)) => {
            pending("selector", format!("it names the node {node}, which is not one of mesolet's"))
                .fix("Correct or remove nodeName; `mesolet status` lists the nodes.")
        }
        (None, Some(ours)) if ours != requested => {
            pending("other-scheduler", format!("it asks for the scheduler {requested}, and this one is {ours}"))
                .fix(format!("Set schedulerName: {ours} in the pod, or start the scheduler that it names."))
        }
        (None, Some(_)) => pending("waiting", "the scheduler has not taken it up yet".to_owned()),
        (_, None) => {
            let last = last_message.map(|text| format!("; its last message was: {text}")).unwrap_or_default();
            pending("no-scheduler", format!("the scheduler cannot be asked{last}"))
                .fix("If no scheduler runs, start one: no pod is placed without it. Else name it with --scheduler.")
        }
    };
    let since = pod.metadata.creation_timestamp.as_ref().map(|time| time.0);
    let (name, start) = (name.clone(), StartTimes::default());
    PodReport { name, uid, diagnosis, task: None, since, cpus: 0.0, mem: 0.0, restarts: 0, start }
}

/// Adds the kubelet's status and events, which have details that a task's status must not carry.
fn add_api_server_data(why: &mut WhyReport, pod: Option<&Pod>, mut events: Events, has_logs: bool, now: Timestamp) {
    events.iter_mut().for_each(|events| events.sort_by_key(|event| event.time));
    // In these states the scheduler knows more than the kubelet's last status.
    if !matches!(why.pod.diagnosis.state, PodHealth::Unreachable | PodHealth::Stopping)
        && let Some(pod) = pod
        && let Some(status) = stored_status(pod, &Redactor::default())
        && let node = pod.pod_spec().node_name.as_deref().unwrap_or_default()
        && let Some(mut observed) = PodObservation::new(now, pod, node, &status)
    {
        (observed.events, observed.has_logs) = (events.as_deref(), has_logs);
        why.pod.diagnosis = observed.diagnose();
        why.pod.restarts = total_restarts(&status);
    }
    let mut events = events.unwrap_or_default();
    let known_from = why.timeline.iter().map(|entry| entry.first.as_second()).min();
    // The scheduler's events repeat its timeline, so keep only those from before the timeline begins.
    events.retain(|it| it.source != EntrySource::Scheduler || known_from.is_none_or(|from| it.time.as_second() < from));
    if events.iter().any(|event| event.source == EntrySource::Kubelet && event.warning) {
        why.timeline.retain(|entry| entry.reason != "Waiting");
    }
    let created = pod.and_then(|pod| pod.metadata.creation_timestamp.as_ref());
    why.timeline.extend(created.map(|time| TimelineEntry::new(time.0, EntrySource::Cluster, false, "Created", "")));
    why.timeline.extend(events);
    why.timeline.sort_by_key(|entry| entry.time);
}

fn timeline_entry(event: Event) -> Option<TimelineEntry> {
    let series = event.series.as_ref();
    let first = event.first_timestamp.map(|time| time.0).or(event.event_time.map(|time| time.0))?;
    // Timestamps are in whole seconds, but an event's name ends in the time of its first occurrence, in nanoseconds.
    let precise = event.metadata.name.as_ref().and_then(|name| i128::from_str_radix(name.rsplit_once('.')?.1, 16).ok());
    let precise = precise.and_then(|nanoseconds| Timestamp::from_nanosecond(nanoseconds).ok());
    let first = precise.filter(|precise| precise.as_second() == first.as_second()).unwrap_or(first);
    let last = event.last_timestamp.map(|time| time.0).or_else(|| Some(series?.last_observed_time.as_ref()?.0));
    let reason = event.reason.unwrap_or_default();
    let component = event.source.and_then(|source| source.component).or(event.reporting_component);
    let path = event.involved_object.field_path;
    Some(TimelineEntry {
        time: last.map_or(first, |last| last.max(first)),
        first,
        count: event.count.or_else(|| series?.count).map_or(1, i32::unsigned_abs),
        source: match (reason.as_str(), component.as_deref()) {
            (_, Some("kubelet")) => EntrySource::Kubelet,
            ("Scheduled" | "FailedScheduling" | "Preempted", _) => EntrySource::Scheduler,
            _ => EntrySource::Cluster,
        },
        warning: event.type_.as_deref() == Some("Warning"),
        container: path.and_then(|path| Some(path.split_once('{')?.1.strip_suffix('}')?.to_owned())),
        message: event.message.unwrap_or_default(),
        reason,
    })
}

#[cfg(test)]
mod tests;
