//! Joins the scheduler's answer about a pod with the API server's pod and events. Either may be missing.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event, Pod};
use kube::api::{ListParams, LogParams};
use kube::{Api, Client};
use mesolet_contract::{Progress, Redactor};
use mesolet_kubeapi::{explain, status_code};
use mesolet_pod::{PodExt, PodName, PodUid, printable};

use super::containers::{self, Evidence};
use crate::Error;
use crate::operator::{Diagnosis, Entry, PodReport, Scheduler, Source, StartTimes, State, VERSION, Why};

const PATIENCE: Duration = Duration::from_secs(15);
const SUGGESTIONS: usize = 5;

/// `scheduler` is an error if it could not be found, which an API server partly makes up for.
pub async fn ask(name: &PodName, scheduler: Result<Scheduler, Error>, api: Option<Client>) -> Result<Why, Error> {
    let mut notes = Vec::new();
    let pod = match &api {
        Some(api) => {
            noting(&mut notes, "the pod", Api::namespaced(api.clone(), &name.namespace).get_opt(&name.name)).await
        }
        None => None,
    };
    let (deleted, pod): (_, Option<Pod>) = (matches!(pod, Some(None)), pod.flatten());
    let answer = async {
        let scheduler = scheduler?;
        Ok::<_, Error>((scheduler.why(name).await?, scheduler.settings().await?, scheduler))
    };
    let (told, placer) = match (answer.await, &pod) {
        (Ok((None, _, scheduler)), None) => return Err(unknown(name, &scheduler, &notes).await),
        (Ok((told, mut settings, _)), _) => {
            if api.is_none() && settings.contains_key("kubeconfig") {
                notes.push("give --kubeconfig to see the kubelet's events too".to_owned());
            }
            (told, settings.remove("scheduler-name"))
        }
        (Err(error), None) => return Err(error),
        (Err(error), Some(_)) => {
            notes.push(format!("the scheduler's reasons and the task's history are missing: {error}"));
            (None, None)
        }
    };
    // The scheduler may remember an earlier pod of that name.
    let uid = pod.as_ref().and_then(|pod| PodUid::new(pod.metadata.uid.clone()?).ok());
    let told = told.filter(|told| uid.is_none() || told.pod.uid == uid);
    let has_logs = match api.as_ref().zip(pod.as_ref()) {
        Some((api, pod)) => !has_lost_logs(api, pod).await,
        None => true,
    };
    let mut events = None;
    if let Some((api, uid)) = api.zip(uid.as_ref().or(told.as_ref().and_then(|told| told.pod.uid.as_ref()))) {
        let about = ListParams::default().fields(&format!("involvedObject.uid={uid}"));
        let listed =
            noting(&mut notes, "its events", Api::<Event>::namespaced(api, &name.namespace).list(&about)).await;
        events = listed.map(|listed| Vec::from_iter(listed.into_iter().filter_map(entry)));
    }
    let mut why = match (told, &pod) {
        (Some(told), _) => told,
        (None, pod) => {
            let pod = unscheduled(name, uid, &pod.clone().unwrap_or_default(), placer.as_deref());
            Why { version: VERSION, pod, timeline: Vec::new(), notes: Vec::new() }
        }
    };
    why.notes.extend(notes);
    why.notes.extend(deleted.then(|| "the API server has no such pod; this is what the scheduler knows".to_owned()));
    join(&mut why, pod.as_ref(), events, has_logs, Timestamp::now());
    Ok(why)
}

/// Whether the pod has failed, and its node refuses the log of a container that ran. A user who may not ask learns nothing.
async fn has_lost_logs(api: &Client, pod: &Pod) -> bool {
    let failed = pod.status.iter().filter(|status| status.phase.as_deref() == Some("Failed"));
    let mut containers =
        failed.flat_map(|it| it.init_container_statuses.iter().chain(&it.container_statuses).flatten());
    let Some(container) = containers.find(|container| container.container_id.is_some()) else { return false };
    let (name, container) = (pod.full_name(), Some(container.name.clone()));
    let (pods, nothing) = (
        Api::<Pod>::namespaced(api.clone(), &name.namespace),
        LogParams { container, tail_lines: Some(0), ..LogParams::default() },
    );
    let answer = tokio::time::timeout(PATIENCE, pods.logs(&name.name, &nothing)).await;
    matches!(answer, Ok(Err(error)) if matches!(status_code(&error), Some(400 | 404 | 500..)))
}

async fn noting<T>(notes: &mut Vec<String>, what: &str, call: impl Future<Output = kube::Result<T>>) -> Option<T> {
    let cause = match tokio::time::timeout(PATIENCE, call).await {
        Ok(Ok(answer)) => return Some(answer),
        Ok(Err(error)) => explain(&error),
        Err(_) => "no answer".to_owned(),
    };
    notes.push(format!("cannot read {what} from the API server: {cause}"));
    None
}

async fn unknown(name: &PodName, scheduler: &Scheduler, notes: &[String]) -> Error {
    let mut alike = scheduler.search(&name.name, SUGGESTIONS * 10).await.unwrap_or_default();
    alike.retain(|pod| pod.name.name.contains(&name.name));
    let alike = Vec::from_iter(alike.iter().take(SUGGESTIONS).map(|pod| pod.name.to_string()));
    let hint = (!alike.is_empty()).then(|| format!("did you mean {}?", alike.join(", ")));
    let parts = [format!("there is no pod {name}")].into_iter().chain(hint).chain(notes.iter().cloned());
    Error::Operator(printable(&Vec::from_iter(parts).join("; ")).into_owned())
}

/// A pod of which the scheduler says nothing. `placer` is its `--scheduler-name`, if it answers.
pub(super) fn unscheduled(name: &PodName, uid: Option<PodUid>, pod: &Pod, placer: Option<&str>) -> PodReport {
    let spec = pod.pod_spec();
    let pending = |cause, message: String| Diagnosis::new(State::Pending, cause, message);
    let gates = Vec::from_iter(spec.scheduling_gates.iter().flatten().map(|gate| gate.name.as_str())).join(", ");
    let asked = spec.scheduler_name.as_deref().unwrap_or_default();
    let conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let said = conditions.filter(|it| it.type_ == "PodScheduled").find_map(|it| it.message.as_deref());
    let diagnosis = match (&spec.node_name, placer) {
        _ if !gates.is_empty() => pending("gated", format!("it is held by the scheduling gates {gates}"))
            .fix("Whoever set a gate removes it from spec.schedulingGates."),
        (Some(node), Some(_)) => {
            pending("selector", format!("it names the node {node}, which is not one of mesolet's"))
                .fix("Correct or remove nodeName; `mesolet status` lists the nodes.")
        }
        (None, Some(placer)) if placer != asked => {
            pending("other-scheduler", format!("it asks for the scheduler {asked}, and this one is {placer}"))
                .fix(format!("Set schedulerName: {placer} in the pod, or start the scheduler that it names."))
        }
        (None, Some(_)) => pending("waiting", "the scheduler has not taken it up yet".to_owned()),
        (_, None) => {
            let last = said.map(|said| format!("; its last word was: {said}")).unwrap_or_default();
            pending("no-scheduler", format!("the scheduler cannot be asked{last}"))
                .fix("If no scheduler runs, start one: no pod is placed without it. Else name it with --scheduler.")
        }
    };
    let since = pod.metadata.creation_timestamp.as_ref().map(|time| time.0);
    let (name, start) = (name.clone(), StartTimes::default());
    PodReport { name, uid, diagnosis, task: None, since, cpus: 0.0, mem: 0.0, restarts: 0, start }
}

/// The kubelet's own status and events say more than a task's status may.
pub(super) fn join(why: &mut Why, pod: Option<&Pod>, mut events: Option<Vec<Entry>>, has_logs: bool, now: Timestamp) {
    events.iter_mut().for_each(|events| events.sort_by_key(|event| event.time));
    let beyond_the_kubelet = matches!(why.pod.diagnosis.state, State::Unreachable | State::Stopping);
    if let Some((pod, status)) = pod.and_then(|pod| Some((pod, pod.status.as_ref()?)))
        && let Progress { summary: Some(summary), healthy: ready, .. } =
            Progress::of_pod(pod, status, &Redactor::default())
        && (!summary.containers.is_empty() || summary.reason.is_some())
        && !beyond_the_kubelet
    {
        let (node, last_exit) = (pod.pod_spec().node_name.as_deref().unwrap_or_default(), containers::last_exit(pod));
        let (summary, events) = (&summary, events.as_deref());
        why.pod.diagnosis = containers::diagnose(&Evidence {
            now,
            pod,
            node,
            summary,
            ready,
            last_exit,
            events,
            has_kubectl: true,
            has_logs,
        });
        why.pod.restarts = summary.containers.iter().map(|container| container.restarts).sum();
    }
    let mut events = events.unwrap_or_default();
    let known_from = why.timeline.iter().map(|entry| entry.first.as_second()).min();
    // The scheduler's own record has these, as far back as it goes.
    events.retain(|it| it.source != Source::Scheduler || known_from.is_none_or(|from| it.time.as_second() < from));
    if events.iter().any(|event| event.source == Source::Kubelet && event.warning) {
        why.timeline.retain(|entry| entry.reason != "Waiting");
    }
    let created = pod.and_then(|pod| pod.metadata.creation_timestamp.as_ref());
    why.timeline.extend(created.map(|time| Entry::new(time.0, Source::Cluster, false, "Created", "")));
    why.timeline.extend(events);
    why.timeline.sort_by_key(|entry| entry.time);
}

pub(super) fn entry(event: Event) -> Option<Entry> {
    let series = event.series.as_ref();
    let first = event.first_timestamp.map(|time| time.0).or(event.event_time.map(|time| time.0))?;
    // Those times are in whole seconds, but an event's name ends in the nanoseconds of its first.
    let named = event.metadata.name.as_ref().and_then(|name| i128::from_str_radix(name.rsplit_once('.')?.1, 16).ok());
    let named = named.and_then(|nanoseconds| Timestamp::from_nanosecond(nanoseconds).ok());
    let first = named.filter(|named| named.as_second() == first.as_second()).unwrap_or(first);
    let last = event.last_timestamp.map(|time| time.0).or_else(|| Some(series?.last_observed_time.as_ref()?.0));
    let reason = event.reason.unwrap_or_default();
    let component = event.source.and_then(|source| source.component).or(event.reporting_component);
    let path = event.involved_object.field_path;
    Some(Entry {
        time: last.map_or(first, |last| last.max(first)),
        first,
        count: event.count.or_else(|| series?.count).map_or(1, i32::unsigned_abs),
        source: match (reason.as_str(), component.as_deref()) {
            (_, Some("kubelet")) => Source::Kubelet,
            ("Scheduled" | "FailedScheduling" | "Preempted", _) => Source::Scheduler,
            _ => Source::Cluster,
        },
        warning: event.type_.as_deref() == Some("Warning"),
        container: path.and_then(|path| Some(path.split_once('{')?.1.strip_suffix('}')?.to_owned())),
        message: event.message.unwrap_or_default(),
        reason,
    })
}
