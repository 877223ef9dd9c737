//! What writing the status of a regular pod and of a mirror pod have in common.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::{Pod, PodStatus};
use kube::Client;
use mesolet_daemon::Backoff;
use mesolet_kubeapi::{explain, pods, revision};
use mesolet_pod::{PodExt, PodUid};
use tokio::sync::watch;

use super::patch;
use crate::{PodReport, Stage};

/// A pending pod changes many times in quick succession, so each change waits this long to be merged with the next.
const MERGE_WINDOW: Duration = Duration::from_millis(400);

pub(super) type LatestReport = watch::Receiver<Arc<PodReport>>;

/// The latest report, after waiting up to [`MERGE_WINDOW`] if the pod is still pending.
pub(super) async fn debounced(latest: &mut LatestReport) -> Arc<PodReport> {
    let is_urgent =
        |report: &Arc<PodReport>| report.stage >= Stage::Stopped || report.status.phase.as_deref() != Some("Pending");
    _ = tokio::time::timeout(MERGE_WINDOW, latest.wait_for(is_urgent)).await;
    latest.borrow_and_update().clone()
}

/// A pod as the API server has it.
pub(super) struct ApiServerPod {
    pub(super) pod: Arc<Pod>,
    /// The status that was last written, unless someone else has changed the pod since.
    written: Option<PodStatus>,
    /// The last resource version that the watch delivered.
    watched_revision: Option<u128>,
}

impl ApiServerPod {
    pub(super) fn new(pod: Arc<Pod>) -> Self {
        Self { watched_revision: revision(&*pod), pod, written: None }
    }

    /// Takes a version from the watch, which can lag behind the responses to writes. The watch's own versions decrease
    /// only after etcd is restored.
    pub(super) fn observe(&mut self, pod: &Arc<Pod>) {
        let (version, stored) = (revision(&**pod), revision(&*self.pod));
        let restored = version < std::mem::replace(&mut self.watched_revision, version);
        if pod.metadata.uid != self.pod.metadata.uid || version > stored || restored {
            *self = Self::new(pod.clone());
        } else if version.is_some() && version == stored {
            // Share the watch's copy, and free the equal one that came in the response to a write.
            self.pod = pod.clone();
        }
    }

    /// Returns whether the pod still exists, as far as is known.
    pub(super) async fn write(&mut self, client: &Client, status: &PodStatus) -> kube::Result<bool> {
        let patch = patch::status_patch(&self.pod, status).filter(|_| self.written.as_ref() != Some(status));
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
    pub(super) async fn check<T>(&mut self, report: &PodReport, action: &str, result: kube::Result<T>) -> Option<T> {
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
            assert_eq!((revision(&*stored.pod), stored.written.is_some()), (Some(expected), expected == 30));
        }
    }
}
