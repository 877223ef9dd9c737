//! The scheduler's end of an [`Inspector`]: it keeps the history, the activity and the metrics, and answers queries.

use std::sync::Arc;
use std::time::Instant;

use jiff::Timestamp;
use tokio::sync::mpsc;

use super::activity::{Activity, Bucket};
use super::history::History;
use super::inspector::{Inspector, LeaderInfo, Query};
use super::metrics::Metrics;
use super::snapshot::LoopState;
use crate::cluster::Cluster;
use crate::core::{Core, Notice};
use crate::driver::DriverError;
use crate::manifests::ManifestController;

const MAX_QUEUED_QUERIES: usize = 16;

pub struct Recorder {
    inspector: Inspector,
    queries: mpsc::Receiver<Query>,
    history: History,
    activity: Activity,
}

impl Recorder {
    /// The recorder goes to the [`Service`](crate::Service), and the inspector to whoever wants to read it.
    pub fn with_inspector() -> (Self, Inspector) {
        let (sender, queries) = mpsc::channel(MAX_QUEUED_QUERIES);
        let inspector = Inspector { queries: sender, leader: Arc::default(), metrics: Arc::new(Metrics::new()) };
        let (history, activity) = Default::default();
        (Self { inspector: inspector.clone(), queries, history, activity }, inspector)
    }

    /// From here on inspectors send queries, so the caller must keep calling [`Self::answer_query`].
    pub(crate) fn start_leading(&self, leader: LeaderInfo) {
        self.inspector.leader.get_or_init(|| leader);
    }

    pub(crate) fn handle_notice(&mut self, (now, time): (Instant, Timestamp), core: &Core, notice: &Notice) {
        self.inspector.metrics.handle_notice(notice);
        if matches!(notice, Notice::Launched(..)) {
            self.activity.add(time, Bucket { offers: 0, launches: 1 });
        }
        if let Some(seconds) = self.history.handle_notice((now, time), core, notice) {
            self.inspector.metrics.handle_pod_started(seconds);
        }
    }

    /// Records a step of the loop that began at `began`, and took in this many offers.
    pub(crate) fn handle_step(&mut self, (began, time): (Instant, Timestamp), offers: u64) {
        self.activity.add(time, Bucket { offers, launches: 0 });
        self.inspector.metrics.handle_step(began.elapsed(), offers);
    }

    pub(crate) fn handle_error(&self, error: &DriverError) {
        self.inspector.metrics.handle_error(error);
    }

    /// Frees the pod specs that only the history still holds.
    pub(crate) fn compact(&mut self, core: &Core, cluster: Option<&Cluster>) {
        self.history.share_pod_specs(core);
        if let Some(cluster) = cluster {
            self.history.forget_deleted(|uid| cluster.pod(uid).is_some());
        }
    }

    /// Cancel-safe.
    pub(crate) async fn next_query(&mut self) -> Option<Query> {
        self.queries.recv().await
    }

    pub(crate) fn answer_query(&self, query: Query, controller: &ManifestController, cluster: Option<&Cluster>) {
        query(&LoopState { controller, cluster, history: &self.history, activity: &self.activity });
    }
}
