//! Writing events. Repeats become a count, and no one waits for an event to be written.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1 as api;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Client};
use mesolet_daemon::Backoff;
use mesolet_pod::{PodName, PodUid};
use serde_json::json;
use tokio::sync::mpsc;

use crate::{explain, status_code};

const QUEUE: usize = 1000;
const REMEMBERED: usize = 4096;
const TRIES: usize = 12;
const LONGEST_MESSAGE: usize = 1024;
/// As upstream: once an event has come this often, it is written only now and then.
const BURST: i32 = 25;
const QUIET: Duration = Duration::from_secs(300);
/// These wait a moment, so that the API server is free for the token and the status of the pod that is starting.
const OF_A_START: [&str; 4] = ["Scheduled", "Pulled", "Created", "Started"];
const AFTER_A_START: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum About {
    Pod { name: PodName, uid: PodUid, field_path: Option<String> },
    Node(String),
    Claim { name: PodName, uid: String },
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Event {
    pub about: About,
    pub warning: bool,
    pub reason: &'static str,
    pub message: String,
}

#[derive(Clone)]
pub struct Recorder(mpsc::Sender<(Event, Timestamp)>);

impl Recorder {
    /// The future does the writing, and ends once every clone of the recorder is dropped and the queue is empty.
    pub fn new(client: Client, component: &str, host: Option<&str>) -> (Self, impl Future<Output = ()> + Send + use<>) {
        let (sender, mut queue) = mpsc::channel(QUEUE);
        let source = api::EventSource { component: Some(component.to_owned()), host: host.map(str::to_owned) };
        let mut writer = Writer { client, source, seen: BTreeMap::new() };
        (Self(sender), async move {
            while let Some((event, time)) = queue.recv().await {
                let age = Timestamp::now().duration_since(time).unsigned_abs();
                if OF_A_START.contains(&event.reason) && age < AFTER_A_START {
                    tokio::time::sleep(AFTER_A_START - age).await;
                }
                writer.write(event, time).await;
            }
        })
    }

    /// An event that finds the queue full is lost.
    pub fn record(&self, mut event: Event) {
        event.message.truncate(event.message.floor_char_boundary(LONGEST_MESSAGE));
        if let Err(lost) = self.0.try_send((event, Timestamp::now())) {
            tracing::debug!("the queue of events is full: dropped {}", lost.into_inner().0.reason);
        }
    }
}

struct Writer {
    client: Client,
    source: api::EventSource,
    seen: BTreeMap<Event, Series>,
}

#[derive(Clone)]
struct Series {
    first: Timestamp,
    written: Timestamp,
    count: i32,
}

impl Writer {
    async fn write(&mut self, event: Event, time: Timestamp) {
        if self.seen.len() >= REMEMBERED {
            let mut times: Vec<_> = self.seen.values().map(|series| series.written).collect();
            let median = *times.select_nth_unstable(REMEMBERED / 2).1;
            self.seen.retain(|_, series| series.written > median);
        }
        let series = self.seen.entry(event.clone()).or_insert(Series { first: time, written: time, count: 0 });
        series.count = series.count.saturating_add(1);
        if series.count > BURST && time.duration_since(series.written).unsigned_abs() < QUIET {
            return;
        }
        series.written = time;
        let series = series.clone();
        let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(10));
        for _ in 0..TRIES {
            let Err(error) = self.send(&event, &series).await else { return };
            match status_code(&error) {
                None | Some(429 | 500..) => tokio::time::sleep(backoff.next_jittered()).await,
                // A namespace that is being deleted takes no events.
                Some(404 | 409) => return,
                Some(_) if explain(&error).contains("being terminated") => return,
                Some(_) => return tracing::warn!("cannot record a {} event: {}", event.reason, explain(&error)),
            }
        }
    }

    async fn send(&self, event: &Event, series: &Series) -> kube::Result<()> {
        let (kind, namespace, name, uid, field_path) = match event.about.clone() {
            About::Pod { name, uid, field_path } => ("Pod", Some(name.namespace), name.name, uid.into(), field_path),
            About::Claim { name, uid } => ("PersistentVolumeClaim", Some(name.namespace), name.name, uid, None),
            // `kubectl describe node` looks for the name in the place of the UID.
            About::Node(name) => ("Node", None, name.clone(), name, None),
        };
        let events = Api::<api::Event>::namespaced(self.client.clone(), namespace.as_deref().unwrap_or("default"));
        let stem = name[..name.floor_char_boundary(230)].trim_end_matches(['-', '.']);
        let own_name = format!("{stem}.{:x}", series.first.as_nanosecond());
        if series.count > 1 {
            let patch = Patch::Strategic(json!({"count": series.count, "lastTimestamp": Time(series.written)}));
            match events.patch(&own_name, &PatchParams::default(), &patch).await {
                Err(error) if status_code(&error) == Some(404) => {}
                patched => return patched.map(drop),
            }
        }
        let (api_version, kind) = (Some("v1".to_owned()), Some(kind.to_owned()));
        let (name, uid) = (Some(name), Some(uid));
        let object = api::Event {
            metadata: ObjectMeta { name: Some(own_name), ..<_>::default() },
            involved_object: api::ObjectReference {
                api_version,
                kind,
                namespace,
                name,
                uid,
                field_path,
                resource_version: None,
            },
            type_: Some(if event.warning { "Warning" } else { "Normal" }.to_owned()),
            reason: Some(event.reason.to_owned()),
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
