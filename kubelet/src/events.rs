//! Pod events, which `kubectl describe` shows, and the progress of image pulls.

use std::borrow::Cow;
use std::collections::{HashSet, VecDeque};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, Volume};
use mesolet_pod::{NamespacedName, PodExt, PodUid};
use mesolet_runtime::PullProgress;
use tokio::sync::broadcast;

use crate::metrics::families::{PROBE_DURATION, PROBES};
use crate::metrics::{Metrics, MountTimer};
use crate::sync::lock;

const MAX_RECENT_EVENTS: usize = 1024;
/// A repeated event is logged at most this often, because this process's log may never be rotated.
const LOG_REPEAT_INTERVAL: Duration = Duration::from_secs(300);
const MAX_RECENT_BYTES: usize = 1 << 20;
/// Large enough for a probe's whole output, so that a subscriber can still recognize and redact a secret in it.
const MAX_MESSAGE_BYTES: usize = 12 << 10;

/// What [`crate::Kubelet::notices`] delivers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KubeletNotice {
    Event(Arc<PodEvent>),
    Pull { uid: PodUid, image: String, progress: PullProgress },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodEvent {
    pub uid: PodUid,
    pub pod: NamespacedName,
    /// Such as `spec.containers{web}`; `None` for the whole pod.
    pub field_path: Option<String>,
    pub severity: Severity,
    /// The upstream kubelet's reason, if upstream has this event.
    pub reason: Cow<'static, str>,
    pub message: String,
    pub time: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    Normal,
    Warning,
}

/// Logs the events of all pods, keeps the recent ones, and broadcasts them.
pub(crate) struct EventLog {
    pub(crate) metrics: Arc<Metrics>,
    /// See [`crate::NodePolicy::redact_log`].
    redact: bool,
    pub(crate) notices: broadcast::Sender<KubeletNotice>,
    recent: Mutex<VecDeque<Arc<PodEvent>>>,
    /// The hashes of the events that were logged in the current interval, and when that interval began.
    logged: Mutex<(HashSet<u64>, Instant)>,
}

impl EventLog {
    pub(crate) fn new(metrics: Arc<Metrics>, redact: bool) -> Self {
        let logged = Mutex::new((HashSet::new(), Instant::now()));
        Self { metrics, redact, notices: broadcast::Sender::new(MAX_RECENT_EVENTS), recent: Mutex::default(), logged }
    }

    pub(crate) fn recent(&self) -> Vec<Arc<PodEvent>> {
        lock(&self.recent).iter().cloned().collect()
    }

    fn is_repeat(&self, event: impl Hash, now: Instant) -> bool {
        let mut logged = lock(&self.logged);
        if now - logged.1 >= LOG_REPEAT_INTERVAL {
            *logged = (HashSet::new(), now);
        }
        !logged.0.insert(BuildHasherDefault::<DefaultHasher>::new().hash_one(event))
    }

    pub(crate) fn recorder(self: &Arc<Self>, uid: &PodUid, pod: NamespacedName) -> EventRecorder {
        EventRecorder { log: self.clone(), uid: uid.clone(), pod, field_path: None }
    }
}

/// Records the events of one pod, or of one of its containers.
#[derive(Clone)]
pub(crate) struct EventRecorder {
    log: Arc<EventLog>,
    uid: PodUid,
    pod: NamespacedName,
    field_path: Option<String>,
}

impl EventRecorder {
    /// See [`crate::NodePolicy::redact_log`].
    pub(crate) fn redacts_log(&self) -> bool {
        self.log.redact
    }

    pub(crate) fn container(&self, pod: &Pod, name: &str) -> Self {
        let lists = [("initContainers", pod.init_containers()), ("containers", pod.containers())];
        let list = lists.iter().find(|(_, containers)| containers.iter().any(|container| container.name == name));
        let list = list.map_or("ephemeralContainers", |(list, _)| list);
        Self { field_path: Some(format!("spec.{list}{{{name}}}")), ..self.clone() }
    }

    pub(crate) fn normal(&self, reason: &'static str, message: impl Into<String>) {
        self.record(Severity::Normal, reason, message.into());
    }

    pub(crate) fn warning(&self, reason: &'static str, message: impl Into<String>) {
        self.record(Severity::Warning, reason, message.into());
    }

    /// Counts one probe in the metrics.
    pub(crate) fn count_probe(&self, container: &str, kind: &str, result: &str, took: Duration) {
        let (metrics, NamespacedName { namespace, name }) = (&self.log.metrics, &self.pod);
        let probe = [("container", container), ("namespace", namespace), ("pod", name), ("probe_type", kind)];
        if result != "failed" {
            metrics.observe(&PROBE_DURATION, &probe, took);
        }
        metrics.increment(&PROBES, &[&probe[..], &[("pod_uid", self.uid.as_str()), ("result", result)]].concat());
    }

    pub(crate) fn time_mount<'a>(&'a self, volume: &'a Volume) -> MountTimer<'a> {
        self.log.metrics.time_mount(&self.uid, volume)
    }

    pub(crate) fn pull_progress(&self, image: &str, progress: PullProgress) {
        _ = self.log.notices.send(KubeletNotice::Pull { uid: self.uid.clone(), image: image.to_owned(), progress });
    }

    pub(crate) fn record(&self, severity: Severity, reason: impl Into<Cow<'static, str>>, mut message: String) {
        let reason = reason.into();
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        message.shrink_to_fit();
        let is_redacted = self.log.redact && severity == Severity::Warning && self.field_path.is_some();
        let shown = if is_redacted { "see the pod's events" } else { &message };
        let line = (&self.uid, &self.field_path, &reason, shown);
        // These three occur once for each run of a container. Any other event may recur with every retry.
        if ["Created", "Started", "Killing"].contains(&&*reason) || !self.log.is_repeat(line, Instant::now()) {
            tracing::info!(pod = %self.pod, field = self.field_path.as_deref(), "{reason}: {shown:?}");
        }
        let Self { uid, pod, field_path, .. } = self.clone();
        let event = Arc::new(PodEvent { uid, pod, field_path, severity, reason, message, time: Timestamp::now() });
        let mut recent = lock(&self.log.recent);
        recent.push_back(event.clone());
        let mut bytes: usize = recent.iter().map(|event| event.message.len()).sum();
        while recent.len() > MAX_RECENT_EVENTS || bytes > MAX_RECENT_BYTES {
            bytes -= recent.pop_front().map_or(0, |oldest| oldest.message.len());
        }
        _ = self.log.notices.send(KubeletNotice::Event(event));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeated_event_is_logged_once_in_each_interval() {
        let (log, start) = (EventLog::new(Arc::default(), false), Instant::now());
        let warnings = [("a", 0), ("a", 1), ("b", 1), ("a", 300), ("a", 301)];
        let repeats = warnings.map(|(text, second)| log.is_repeat(text, start + Duration::from_secs(second)));
        assert_eq!(repeats, [false, true, false, false, true]);
    }

    #[test]
    fn long_messages_are_truncated_and_their_total_size_is_bounded() {
        let log = Arc::new(EventLog::new(Arc::default(), false));
        let events = log.recorder(&PodUid::new("u").unwrap(), Pod::default().full_name());
        (0..200).for_each(|_| events.warning("Unhealthy", "é".repeat(MAX_MESSAGE_BYTES)));
        let lengths = Vec::from_iter(log.recent().iter().map(|event| event.message.len()));
        assert_eq!(lengths, vec![MAX_MESSAGE_BYTES; MAX_RECENT_BYTES / MAX_MESSAGE_BYTES]);
    }
}
