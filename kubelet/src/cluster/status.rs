//! Writes a pod's status to the API server, and finishes its deletion. Only the latest report is ever written.

use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{Pod, PodCondition, PodStatus};
use kube::Client;
use mesolet_daemon::Backoff;
use mesolet_kubeapi::{explain, pods, resource_version_number};
use mesolet_network::PodGate;
use mesolet_pod::{PodExt, PodUid};
use serde_json::{Map, Value, json};
use tokio::sync::watch;

use crate::api_pod::is_terminal;
use crate::metrics::Metrics;
use crate::metrics::families::POD_STATUS_SYNC_DURATION;
use crate::{PodReport, Stage, resize};

/// A pending pod changes many times in quick succession, so each change waits this long to be merged with the next.
const MERGE_WINDOW: Duration = Duration::from_millis(400);
/// These never change once the stored phase is terminal.
const PHASE_FIELDS: [&str; 3] = ["phase", "reason", "message"];
/// Written only if set: a rejected pod has none of these, and keeps those that are stored.
const DETAIL_FIELDS: [&str; 9] = [
    "containerStatuses",
    "ephemeralContainerStatuses",
    "hostIP",
    "hostIPs",
    "initContainerStatuses",
    "observedGeneration",
    "podIP",
    "podIPs",
    "startTime",
];

pub(super) type LatestReport = watch::Receiver<Arc<PodReport>>;

pub(super) async fn sync(client: &Client, metrics: &Metrics, gate: Option<&PodGate>, mut latest: LatestReport) {
    let first = latest.borrow().pod.clone();
    // If the pod was already terminal when this kubelet first saw it, keep the stored status: this kubelet may no
    // longer know how the containers exited.
    let writes_status = !is_terminal(&first);
    let (mut stored, mut retry) = (ApiServerPod::new(first), WriteRetry::default());
    let mut changed_at = Instant::now();
    loop {
        // The pod's first container may be waiting for the scheduler to learn its address.
        let stored_ip = stored.pod.status.as_ref().and_then(|status| status.pod_ip.as_ref());
        let has_awaited_ip = |report: &PodReport| {
            report.status.pod_ip.as_ref().is_some_and(|ip| Some(ip) != stored_ip)
                && gate.is_some_and(PodGate::awaits_records)
        };
        let report = debounced(&mut latest, has_awaited_ip).await;
        stored.observe(&report.pod);
        let write = async {
            let version = resource_version_number(&*stored.pod);
            let exists = !writes_status || stored.write(client, &report.status).await?;
            if resource_version_number(&*stored.pod) != version {
                metrics.observe(&POD_STATUS_SYNC_DURATION, &[], changed_at.elapsed());
            }
            let finished = report.stage >= Stage::Released && stored.pod.metadata.deletion_timestamp.is_some();
            if exists && finished && stored.pod.metadata.deletion_grace_period_seconds != Some(0) {
                pods::delete(client, &report.pod.full_name(), &report.uid, Some(0)).await?;
            }
            Ok(!exists || finished)
        };
        match retry.back_off_on_error(&report, "write its status", write.await).await {
            Some(true) => return,
            Some(false) if latest.changed().await.is_err() => return,
            Some(false) => changed_at = Instant::now(),
            None => {}
        }
    }
}

/// The latest report, after waiting up to [`MERGE_WINDOW`] if the pod is still pending and nothing awaits the report.
pub(super) async fn debounced(latest: &mut LatestReport, is_awaited: impl Fn(&PodReport) -> bool) -> Arc<PodReport> {
    let is_urgent = |report: &Arc<PodReport>| {
        report.stage >= Stage::Stopped || report.status.phase.as_deref() != Some("Pending") || is_awaited(report)
    };
    _ = tokio::time::timeout(MERGE_WINDOW, latest.wait_for(is_urgent)).await;
    latest.borrow_and_update().clone()
}

/// A pod as the API server has it.
pub(super) struct ApiServerPod {
    pub(super) pod: Arc<Pod>,
    /// The status that was last written, unless someone else has changed the pod since.
    written: Option<PodStatus>,
    /// The last resource version that the watch delivered.
    watched_version: Option<u128>,
}

impl ApiServerPod {
    pub(super) fn new(pod: Arc<Pod>) -> Self {
        Self { watched_version: resource_version_number(&*pod), pod, written: None }
    }

    /// Takes a version from the watch, which can lag behind the responses to writes. The watch's own versions decrease
    /// only after etcd is restored.
    pub(super) fn observe(&mut self, pod: &Arc<Pod>) {
        let (version, stored) = (resource_version_number(&**pod), resource_version_number(&*self.pod));
        let restored = version < std::mem::replace(&mut self.watched_version, version);
        if pod.metadata.uid != self.pod.metadata.uid || version > stored || restored {
            *self = Self::new(pod.clone());
        } else if version.is_some() && version == stored {
            // Share the watch's copy, and free the equal one that came in the response to a write.
            self.pod = pod.clone();
        }
    }

    /// Returns whether the pod still exists, as far as is known.
    pub(super) async fn write(&mut self, client: &Client, status: &PodStatus) -> kube::Result<bool> {
        let patch = status_patch(&self.pod, status).filter(|_| self.written.as_ref() != Some(status));
        let uid = PodUid::new(self.pod.metadata.uid.clone().unwrap_or_default());
        let (Some(patch), Ok(uid)) = (patch, uid) else { return Ok(true) };
        let Some(pod) = pods::patch_status(client, &self.pod.full_name(), &uid, patch).await? else { return Ok(false) };
        (self.pod, self.written) = (Arc::new(pod), Some(status.clone()));
        Ok(true)
    }
}

/// Backs off after a failed write, and logs each distinct error once.
pub(super) struct WriteRetry {
    backoff: Backoff,
    last_error: String,
}

impl Default for WriteRetry {
    fn default() -> Self {
        Self { backoff: Backoff::new(Duration::from_millis(50), Duration::from_secs(5)), last_error: String::new() }
    }
}

impl WriteRetry {
    /// Returns the value of a success. After a failure, waits for the backoff and returns `None`.
    pub(super) async fn back_off_on_error<T>(
        &mut self,
        report: &PodReport,
        action: &str,
        result: kube::Result<T>,
    ) -> Option<T> {
        let error = match result {
            Ok(value) => {
                *self = Self::default();
                return Some(value);
            }
            Err(error) => explain(&error),
        };
        if error != self.last_error {
            tracing::warn!(pod = %report.pod.full_name(), "could not {action}, and will keep trying: {error}");
            self.last_error = error;
        }
        tokio::time::sleep(self.backoff.next_jittered()).await;
        None
    }
}

/// A strategic merge patch of the status, or `None` if there is nothing to write. It leaves alone what others write
/// there, such as the condition of a readiness gate.
fn status_patch(stored: &Pod, desired: &PodStatus) -> Option<Value> {
    let becomes_terminal = matches!(desired.phase.as_deref(), Some("Succeeded" | "Failed"));
    if is_terminal(stored) && !becomes_terminal {
        return None;
    }
    let (old, new) = (json!(stored.status), json!(desired));
    let phase_fields = PHASE_FIELDS.iter().filter(|_| !is_terminal(stored));
    let mut patch = Map::new();
    for &field in phase_fields.chain(DETAIL_FIELDS.iter().filter(|&&field| !new[field].is_null())) {
        if old[field] != new[field] {
            let mut value = new[field].clone();
            // A strategic merge would otherwise add to the old list.
            if let ("podIPs", Some(list)) = (field, value.as_array_mut()) {
                list.push(json!({"$patch": "replace"}));
            }
            patch.insert(field.to_owned(), value);
        }
    }
    let changes = condition_changes(conditions(stored), desired.conditions.as_deref().unwrap_or_default());
    if !changes.is_empty() {
        patch.insert("conditions".to_owned(), changes.into());
    }
    (!patch.is_empty()).then(|| patch.into())
}

pub(super) fn conditions(pod: &Pod) -> &[PodCondition] {
    pod.status.as_ref().and_then(|status| status.conditions.as_deref()).unwrap_or_default()
}

fn condition_changes(stored: &[PodCondition], desired: &[PodCondition]) -> Vec<Value> {
    let is_stored = |desired: &PodCondition| {
        let scheduled = |stored: &PodCondition| stored.type_ == "PodScheduled" && stored.status == desired.status;
        stored.iter().any(|stored| stored.type_ == desired.type_ && (stored == desired || scheduled(stored)))
    };
    let with_nulls = |condition: &PodCondition| {
        let mut value = json!(condition);
        // A null removes the condition's previous reason or message.
        (value["reason"], value["message"]) = (json!(condition.reason), json!(condition.message));
        value
    };
    let has = |conditions: &[PodCondition], name: &str| conditions.iter().any(|condition| condition.type_ == name);
    let ended =
        [resize::PENDING, resize::IN_PROGRESS].into_iter().filter(|name| has(stored, name) && !has(desired, name));
    let removals = ended.map(|name| json!({"type": name, "$patch": "delete"}));
    desired.iter().filter(|desired| !is_stored(desired)).map(with_nulls).chain(removals).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_older_version_is_ignored_unless_the_watch_itself_went_back() {
        let at = |version: &str| {
            Arc::new(serde_json::from_value(serde_json::json!({"metadata": {"resourceVersion": version}})).unwrap())
        };
        let mut stored = ApiServerPod::new(at("10"));
        (stored.pod, stored.written) = (at("30"), Some(PodStatus::default()));
        for (watched, expected) in [("20", 30), ("30", 30), ("10", 10)] {
            stored.observe(&at(watched));
            assert_eq!(
                (resource_version_number(&*stored.pod), stored.written.is_some()),
                (Some(expected), expected == 30)
            );
        }
    }

    fn patch(stored: Value, desired: Value) -> Option<Value> {
        status_patch(
            &serde_json::from_value(json!({"status": stored})).unwrap(),
            &serde_json::from_value(desired).unwrap(),
        )
    }

    #[test]
    fn only_changed_fields_and_conditions_are_patched() {
        let condition = |name, status| json!({"type": name, "status": status});
        let mut unready = condition("Ready", "False");
        unready["reason"] = json!("ContainersNotReady");
        let stored = json!({"phase": "Running", "conditions": [unready, condition("a.io/gate", "True")]});
        assert_eq!(patch(stored.clone(), json!({"phase": "Running", "conditions": [unready]})), None);
        assert_eq!(
            patch(stored, json!({"phase": "Running", "conditions": [condition("Ready", "True")]})).unwrap(),
            json!({"conditions": [{"type": "Ready", "status": "True", "reason": null, "message": null}]})
        );
    }

    #[test]
    fn a_terminal_phase_is_never_changed_but_details_are_added() {
        let stored = json!({"phase": "Failed", "reason": "Lost"});
        assert_eq!(patch(stored.clone(), json!({"phase": "Running", "podIP": "10.0.0.1"})), None);
        assert_eq!(
            patch(stored, json!({"phase": "Succeeded", "podIP": "10.0.0.1"})).unwrap(),
            json!({"podIP": "10.0.0.1"})
        );
    }
}
