//! Writes Kubernetes events in the background. Repeats of an event raise its count.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{self as api, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Client};
use mesolet_pod::{NamespacedName, PodUid};
use serde_json::json;
use tokio::sync::mpsc;

use crate::errors::{RETRY_BACKOFF, explain, has_cause, is_conflict_or_not_found, is_transient, status_code};

const MAX_QUEUED: usize = 1000;
const MAX_SERIES: usize = 4096;
const MAX_ATTEMPTS: usize = 12;
const MAX_MESSAGE_BYTES: usize = 1024;
/// As upstream: an event that has repeated this often is written only once per interval.
const BURST: i32 = 25;
const INTERVAL_AFTER_BURST: Duration = Duration::from_secs(300);
/// The events of a pod's start are delayed, so that the API server first serves that pod's token and status.
const POD_START_REASONS: [&str; 4] = ["Scheduled", "Pulled", "Created", "Started"];
const POD_START_DELAY: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum InvolvedObject {
    Pod { name: NamespacedName, uid: PodUid, field_path: Option<String> },
    Node(String),
    Claim { name: NamespacedName, uid: String },
    NetworkPolicy { name: NamespacedName, uid: String },
    Service { name: NamespacedName, uid: String },
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Event {
    pub about: InvolvedObject,
    pub warning: bool,
    pub reason: Cow<'static, str>,
    pub message: String,
}

#[derive(Clone)]
pub struct Recorder(mpsc::Sender<(Event, Timestamp)>);

impl Recorder {
    /// The future does the writing, and ends once every clone of the recorder is dropped and the queue is empty.
    pub fn new(client: Client, component: &str, host: Option<&str>) -> (Self, impl Future<Output = ()> + Send + use<>) {
        let (sender, mut queue) = mpsc::channel(MAX_QUEUED);
        let source = api::EventSource { component: Some(component.to_owned()), host: host.map(str::to_owned) };
        let mut writer = EventWriter { client, source, series: BTreeMap::new() };
        (Self(sender), async move {
            while let Some((event, time)) = queue.recv().await {
                let age = Timestamp::now().duration_since(time).unsigned_abs();
                if POD_START_REASONS.contains(&&*event.reason) && age < POD_START_DELAY {
                    tokio::time::sleep(POD_START_DELAY - age).await;
                }
                writer.write(event, time).await;
            }
        })
    }

    /// An event that finds the queue full is lost.
    pub fn record(&self, mut event: Event) {
        event.message.truncate(event.message.floor_char_boundary(MAX_MESSAGE_BYTES));
        if let Err(lost) = self.0.try_send((event, Timestamp::now())) {
            tracing::debug!("the queue of events is full: dropped {}", lost.into_inner().0.reason);
        }
    }
}

struct EventWriter {
    client: Client,
    source: api::EventSource,
    series: BTreeMap<Event, Series>,
}

#[derive(Clone)]
struct Series {
    first: Timestamp,
    written: Timestamp,
    count: i32,
}

impl EventWriter {
    async fn write(&mut self, event: Event, time: Timestamp) {
        if self.series.len() >= MAX_SERIES {
            let mut times: Vec<_> = self.series.values().map(|series| series.written).collect();
            let median = *times.select_nth_unstable(MAX_SERIES / 2).1;
            self.series.retain(|_, series| series.written > median);
        }
        let series = self.series.entry(event.clone()).or_insert(Series { first: time, written: time, count: 0 });
        series.count = series.count.saturating_add(1);
        if series.count > BURST && time.duration_since(series.written).unsigned_abs() < INTERVAL_AFTER_BURST {
            return;
        }
        series.written = time;
        let series = series.clone();
        let mut backoff = RETRY_BACKOFF;
        for _ in 0..MAX_ATTEMPTS {
            let Err(error) = self.send(&event, &series).await else { return };
            if !is_transient(&error) {
                // A namespace that is being deleted takes no events.
                let is_terminating = has_cause(&error, |cause| cause.reason == "NamespaceTerminating");
                if !is_conflict_or_not_found(&error) && !is_terminating {
                    tracing::warn!("cannot record a {} event: {}", event.reason, explain(&error));
                }
                return;
            }
            tokio::time::sleep(backoff.next_jittered()).await;
        }
    }

    async fn send(&self, event: &Event, series: &Series) -> kube::Result<()> {
        use InvolvedObject::{Claim, NetworkPolicy, Node, Pod, Service};
        let (kind, namespace, name, uid, field_path) = match event.about.clone() {
            Pod { name, uid, field_path } => ("Pod", Some(name.namespace), name.name, uid.into(), field_path),
            Claim { name, uid } => ("PersistentVolumeClaim", Some(name.namespace), name.name, uid, None),
            NetworkPolicy { name, uid } => ("NetworkPolicy", Some(name.namespace), name.name, uid, None),
            Service { name, uid } => ("Service", Some(name.namespace), name.name, uid, None),
            // `kubectl describe node` looks for the name in the place of the UID.
            Node(name) => ("Node", None, name.clone(), name, None),
        };
        let events = Api::<api::Event>::namespaced(self.client.clone(), namespace.as_deref().unwrap_or("default"));
        let stem = name[..name.floor_char_boundary(230)].trim_end_matches(['-', '.']);
        let event_name = format!("{stem}.{:x}", series.first.as_nanosecond());
        if series.count > 1 {
            let patch = Patch::Strategic(json!({"count": series.count, "lastTimestamp": Time(series.written)}));
            match events.patch(&event_name, &PatchParams::default(), &patch).await {
                Err(error) if status_code(&error) == Some(404) => {}
                patched => return patched.map(drop),
            }
        }
        let api_version = if matches!(event.about, NetworkPolicy { .. }) { "networking.k8s.io/v1" } else { "v1" };
        let [api_version, kind, name, uid] = [api_version, kind, &name, &uid].map(|text| Some(text.to_owned()));
        let object = api::Event {
            metadata: ObjectMeta { name: Some(event_name), ..<_>::default() },
            involved_object: ObjectReference { api_version, kind, namespace, name, uid, field_path, ..<_>::default() },
            type_: Some(if event.warning { "Warning" } else { "Normal" }.to_owned()),
            reason: Some(event.reason.to_string()),
            message: Some(event.message.clone()),
            count: Some(series.count),
            first_timestamp: Some(Time(series.first)),
            last_timestamp: Some(Time(series.written)),
            reporting_component: self.source.component.clone(),
            reporting_instance: self.source.host.clone(),
            source: Some(self.source.clone()),
            ..<_>::default()
        };
        events.create(&PostParams::default(), &object).await.map(drop)
    }
}
