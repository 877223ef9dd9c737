//! Writes each pod's status to the API server, and finishes its deletion. Only the latest report is ever written.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::{FuturesUnordered, StreamExt};
use k8s_openapi::api::core::v1::{Pod, PodStatus};
use kube::Client;
use mesolet_daemon::Backoff;
use mesolet_kubeapi::{explain, pods, revision};
use mesolet_pod::{PodExt, PodUid};
use mesolet_podsource::Source;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::{Cluster, mirror, patch};
use crate::{Report, Reports, Stage, api_pod};

/// A pod that is starting changes many times in a moment. Each such change waits this long for the next.
const MERGE_WINDOW: Duration = Duration::from_millis(400);

pub(super) type Latest = watch::Receiver<Arc<Report>>;

pub(super) async fn keep(node_name: &str, mut reports: Reports, cluster: &Cluster, finish: &CancellationToken) {
    let mut senders: BTreeMap<PodUid, watch::Sender<Arc<Report>>> = BTreeMap::new();
    let mut writers = FuturesUnordered::new();
    loop {
        let report = tokio::select! {
            biased;
            report = reports.next() => report,
            Some(()) = writers.next() => continue,
            () = finish.cancelled() => break,
        };
        let sender = senders.entry(report.uid.clone()).or_insert_with(|| {
            let (sender, latest) = watch::channel(report.clone());
            let source = report.source;
            writers.push(async move {
                match source {
                    Source::ApiServer => keep_one(&cluster.client, latest).await,
                    _ => mirror::keep(node_name, &cluster.client, latest).await,
                }
            });
            sender
        });
        sender.send_replace(report.clone());
        if report.stage == Stage::Gone {
            senders.remove(&report.uid);
        }
    }
    drop(senders);
    writers.count().await;
}

async fn keep_one(client: &Client, mut latest: Latest) {
    let first = latest.borrow().pod.clone();
    // Whoever ended it before this kubelet saw it knew more than is known here.
    let writes_status = !api_pod::is_terminal(&first);
    let (mut stored, mut retry) = (Stored::new(first), Retry::default());
    loop {
        let report = settled(&mut latest).await;
        stored.see(&report.pod);
        let write = async {
            let exists = !writes_status || stored.write(client, &report.status).await?;
            let finished = report.stage >= Stage::Reclaimed && stored.pod.metadata.deletion_timestamp.is_some();
            if exists && finished && stored.pod.metadata.deletion_grace_period_seconds != Some(0) {
                pods::delete(client, &report.pod.full_name(), &report.uid, Some(0)).await?;
            }
            Ok(!exists || finished)
        };
        match retry.after(&report, "write its status", write.await).await {
            Some(true) => return,
            Some(false) if latest.changed().await.is_err() => return,
            _ => {}
        }
    }
}

/// The latest report, once it is worth writing.
pub(super) async fn settled(latest: &mut Latest) -> Arc<Report> {
    let deadline = Instant::now() + MERGE_WINDOW;
    let is_news =
        |report: &Arc<Report>| report.stage >= Stage::Stopped || report.status.phase.as_deref() != Some("Pending");
    tokio::select! {
        _ = latest.wait_for(is_news) => {}
        () = sleep_until(deadline) => {}
    }
    latest.borrow_and_update().clone()
}

/// A pod as the API server has it.
pub(super) struct Stored {
    pub(super) pod: Arc<Pod>,
    /// What was last written, unless someone has changed the pod since.
    written: Option<PodStatus>,
    /// The version that the watch gave last.
    watched: Option<u128>,
}

impl Stored {
    pub(super) fn new(pod: Arc<Pod>) -> Self {
        Self { watched: revision(&*pod), pod, written: None }
    }

    /// A watch can lag behind the answers to writes. It falls behind itself only when etcd has been restored.
    pub(super) fn see(&mut self, pod: &Arc<Pod>) {
        let (version, stored) = (revision(&**pod), revision(&*self.pod));
        let restored = version < std::mem::replace(&mut self.watched, version);
        if pod.metadata.uid != self.pod.metadata.uid || version > stored || restored {
            *self = Self::new(pod.clone());
        } else if version.is_some() && version == stored {
            // The answer to a write is a second copy.
            self.pod = pod.clone();
        }
    }

    /// Returns whether the pod still exists, as far as is known.
    pub(super) async fn write(&mut self, client: &Client, status: &PodStatus) -> kube::Result<bool> {
        let patch = patch::between(&self.pod, status).filter(|_| self.written.as_ref() != Some(status));
        let uid = PodUid::new(self.pod.metadata.uid.clone().unwrap_or_default());
        let (Some(patch), Ok(uid)) = (patch, uid) else { return Ok(true) };
        let Some(pod) = pods::patch_status(client, &self.pod.full_name(), &uid, patch).await? else { return Ok(false) };
        (self.pod, self.written) = (Arc::new(pod), Some(status.clone()));
        Ok(true)
    }
}

pub(super) struct Retry {
    backoff: Backoff,
    last_complaint: String,
}

impl Default for Retry {
    fn default() -> Self {
        Self { backoff: Backoff::new(Duration::from_millis(50), Duration::from_secs(5)), last_complaint: String::new() }
    }
}

impl Retry {
    /// After a failure, waits until it is time to try again.
    pub(super) async fn after<T>(&mut self, report: &Report, doing: &str, result: kube::Result<T>) -> Option<T> {
        let error = match result {
            Ok(value) => {
                *self = Self::default();
                return Some(value);
            }
            Err(error) => explain(&error),
        };
        if error != self.last_complaint {
            tracing::warn!(pod = %report.pod.full_name(), "could not {doing}, and will keep trying: {error}");
            self.last_complaint = error;
        }
        tokio::time::sleep(self.backoff.next_jittered()).await;
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lagging_watch_is_passed_over_and_a_restored_pod_is_believed() {
        let at = |version: &str| {
            Arc::new(serde_json::from_value(serde_json::json!({"metadata": {"resourceVersion": version}})).unwrap())
        };
        let mut stored = Stored::new(at("10"));
        (stored.pod, stored.written) = (at("30"), Some(PodStatus::default()));
        for (watched, believed) in [("20", 30), ("30", 30), ("10", 10)] {
            stored.see(&at(watched));
            assert_eq!((revision(&*stored.pod), stored.written.is_some()), (Some(believed), believed == 30));
        }
    }
}
