//! The kubelet's output: the latest report on each pod, and subscriptions to those reports.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};

use k8s_openapi::api::core::v1::{ContainerStatus, Pod, PodStatus};
use mesolet_pod::PodUid;
use mesolet_podsource::{Removal, Source};
use mesolet_runtime::ContainerId;
use tokio::sync::Notify;

use crate::sync::lock;
use crate::{PodRequests, api_pod};

#[derive(Clone, Debug, PartialEq)]
pub struct PodReport {
    pub uid: PodUid,
    pub pod: Arc<Pod>,
    pub source: Source,
    pub status: PodStatus,
    pub stage: Stage,
    pub requests: PodRequests,
    /// Set once the pod's source has removed it.
    pub removal: Option<Removal>,
    /// The logs of the last two runs of each container, oldest first.
    pub logs: Vec<ContainerLog>,
}

impl PodReport {
    pub(crate) fn container_statuses(&self) -> impl Iterator<Item = &ContainerStatus> {
        api_pod::container_statuses(Some(&self.status))
    }

    /// The name and ID of each container's latest run.
    pub(crate) fn container_ids(&self) -> impl Iterator<Item = (String, ContainerId)> {
        self.container_statuses().filter_map(|status| {
            let (_, id) = status.container_id.as_deref()?.split_once("://")?;
            Some((status.name.clone(), ContainerId(id.to_owned())))
        })
    }
}

/// How far a pod is on its way to removal. A pod only moves forward through the stages, and a subscriber may miss any
/// but the latest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// Starting, running or restarting.
    #[default]
    Running,
    /// The pod has finished, failed or been removed, and its containers are being stopped.
    Stopping,
    /// No container runs or will run, and the phase is terminal. A rejected pod goes straight to this stage.
    Stopped,
    /// The pod's ports, volumes and cgroup are released too. Its logs and exited containers stay until it is removed.
    Released,
    /// The pod was removed, and nothing of it is left. This is its last report.
    Gone,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ContainerLog {
    pub container: String,
    pub attempt: u32,
    pub path: PathBuf,
    /// Nothing more will be written.
    pub ended: bool,
}

#[derive(Default)]
pub(crate) struct ReportStore(Mutex<ReportState>);

#[derive(Default)]
struct ReportState {
    latest: BTreeMap<PodUid, Arc<PodReport>>,
    subscribers: Vec<Weak<Inbox>>,
}

/// Holds at most one report for each pod, so a slow subscriber blocks no one and its queue is bounded.
#[derive(Default)]
struct Inbox {
    unread: Mutex<BTreeMap<PodUid, Arc<PodReport>>>,
    arrived: Notify,
}

/// A subscription to reports.
pub struct PodReports(Arc<Inbox>);

impl ReportStore {
    /// A report that equals the pod's previous one is dropped.
    pub(crate) fn publish(&self, report: PodReport) {
        let mut published = lock(&self.0);
        if published.latest.get(&report.uid).is_some_and(|last| **last == report) {
            return;
        }
        let report = Arc::new(report);
        if report.stage == Stage::Gone {
            published.latest.remove(&report.uid);
        } else {
            published.latest.insert(report.uid.clone(), report.clone());
        }
        published.subscribers.retain(|inbox| {
            let Some(inbox) = inbox.upgrade() else { return false };
            lock(&inbox.unread).insert(report.uid.clone(), report.clone());
            inbox.arrived.notify_one();
            true
        });
    }

    pub(crate) fn all(&self) -> Vec<Arc<PodReport>> {
        lock(&self.0).latest.values().cloned().collect()
    }

    pub(crate) fn subscribe(&self) -> PodReports {
        let mut published = lock(&self.0);
        let inbox = Arc::new(Inbox { unread: Mutex::new(published.latest.clone()), arrived: Notify::new() });
        published.subscribers.push(Arc::downgrade(&inbox));
        PodReports(inbox)
    }
}

impl PodReports {
    /// The latest report on a pod that has changed. A new subscription first gets one for every known pod. Cancel-safe.
    pub async fn next(&mut self) -> Arc<PodReport> {
        loop {
            if let Some((_, report)) = lock(&self.0.unread).pop_first() {
                return report;
            }
            self.0.arrived.notified().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;
    use crate::testing::report;

    #[test]
    fn each_subscriber_gets_only_the_latest_report_on_a_pod() {
        let store = ReportStore::default();
        let mut early = store.subscribe();
        store.publish(report("a", Stage::Running));
        store.publish(report("a", Stage::Stopped));
        let mut late = store.subscribe();
        for reports in [&mut early, &mut late] {
            assert_eq!(reports.next().now_or_never().unwrap().stage, Stage::Stopped);
            assert!(reports.next().now_or_never().is_none());
        }
    }

    #[test]
    fn an_unchanged_report_is_not_delivered_again() {
        let store = ReportStore::default();
        store.publish(report("a", Stage::Stopped));
        let mut reports = store.subscribe();
        reports.next().now_or_never().unwrap();
        store.publish(report("a", Stage::Stopped));
        assert!(reports.next().now_or_never().is_none());
    }

    #[test]
    fn the_last_report_on_a_pod_is_delivered_but_not_kept() {
        let store = ReportStore::default();
        store.publish(report("a", Stage::Stopped));
        let mut reports = store.subscribe();
        store.publish(report("a", Stage::Gone));
        assert_eq!(reports.next().now_or_never().unwrap().stage, Stage::Gone);
        assert!(store.all().is_empty());
    }
}
