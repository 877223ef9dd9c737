//! Queries to the scheduler's loop, which owns all state and answers them between two steps.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use mesolet_contract::DefaultRequests;
use mesolet_pod::{NamespacedName, PodUid};
use mesolet_proto::client::MasterClient;
use serde::Serialize;
use tokio::sync::{mpsc, oneshot};

use super::activity::Activity;
use super::history::{History, TimelineEntry};
use super::metrics::Metrics;
use super::snapshot::{ClusterSnapshot, LoopState, PodSnapshot};
use crate::MissingAcls;
use crate::cluster::Cluster;
use crate::core::{Core, Notice, PodState};
use crate::driver::DriverError;
use crate::manifests::ManifestController;

const MAX_QUEUED_QUERIES: usize = 16;
const QUERY_TIMEOUT: Duration = Duration::from_secs(10);

type Answer<T> = Result<T, Unavailable>;
pub(crate) type Query = Box<dyn FnOnce(&LoopState) + Send>;

#[derive(Clone)]
pub struct Inspector {
    queries: mpsc::Sender<Query>,
    leader: Arc<OnceLock<LeaderInfo>>,
    metrics: Arc<Metrics>,
}

/// What a scheduler has for as long as it leads.
pub struct LeaderInfo {
    pub since: Timestamp,
    pub framework_name: String,
    pub role: String,
    /// The value of `--master`, with no password.
    pub masters: String,
    pub master_client: MasterClient,
    pub missing_acls: MissingAcls,
    pub mesos_uses_tls: bool,
    pub default_requests: DefaultRequests,
    pub has_api_server: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum Unavailable {
    #[error("this scheduler is standing by, or still starting; try again, or ask the leader")]
    NotLeading,
    #[error("the scheduler is not keeping up")]
    Overloaded,
}

impl Inspector {
    pub fn leader(&self) -> Answer<&LeaderInfo> {
        self.leader.get().ok_or(Unavailable::NotLeading)
    }

    pub async fn is_subscribed(&self) -> Answer<bool> {
        self.query(|state| state.controller.core.is_subscribed()).await
    }

    pub async fn snapshot(&self) -> Answer<ClusterSnapshot> {
        self.query(ClusterSnapshot::take).await
    }

    /// The latest ended pod with this name, which only the history still has.
    pub async fn ended_pod(&self, name: NamespacedName) -> Answer<Option<PodSnapshot>> {
        self.query(move |state| PodSnapshot::of_ended(state.history, name)).await
    }

    /// With no `uid`, the merged timelines of all pods that have had the name.
    pub async fn timeline(&self, name: NamespacedName, uid: Option<PodUid>) -> Answer<Vec<TimelineEntry>> {
        self.query(move |state| state.history.timeline(&name, uid.as_ref())).await
    }

    /// In the OpenMetrics text format. A standby has metrics too.
    pub async fn metrics(&self) -> Answer<String> {
        let counts = |state: &LoopState| {
            (state.controller.core.counts(), state.cluster.map(Cluster::record_counts).unwrap_or_default())
        };
        match self.query(counts).await {
            Err(Unavailable::NotLeading) => Ok(self.metrics.encode(None)),
            counts => Ok(self.metrics.encode(Some(counts?))),
        }
    }

    // The dumps below show the scheduler's own tables. Their types are opaque, so that callers can only print them.

    pub async fn dump_state(&self) -> Answer<impl Serialize + use<>> {
        self.query(|state| state.controller.view()).await
    }

    pub async fn dump_tasks(&self) -> Answer<impl Serialize + use<>> {
        self.query(|state| state.controller.view().tasks).await
    }

    pub async fn dump_pending_pods(&self) -> Answer<impl Serialize + use<>> {
        let mut pods = self.query(|state| state.controller.view().pods).await?;
        pods.retain(|pod| pod.state == PodState::Pending);
        Ok(pods)
    }

    pub async fn dump_agents(&self) -> Answer<impl Serialize + use<>> {
        self.query(|state| state.controller.core.agent_views()).await
    }

    pub async fn dump_offers(&self) -> Answer<impl Serialize + use<>> {
        self.query(|state| state.controller.core.offer_views()).await
    }

    pub async fn dump_rollout(&self) -> Answer<impl Serialize + use<>> {
        self.query(|state| state.controller.core.rollout_counts()).await
    }

    async fn query<T: Send + 'static>(&self, read: impl FnOnce(&LoopState) -> T + Send + 'static) -> Answer<T> {
        self.leader()?;
        let (sender, reply) = oneshot::channel();
        let query: Query = Box::new(move |state| drop(sender.send(read(state))));
        self.queries.try_send(query).or(Err(Unavailable::Overloaded))?;
        tokio::time::timeout(QUERY_TIMEOUT, reply).await.ok().and_then(Result::ok).ok_or(Unavailable::Overloaded)
    }
}

/// The loop's end of an [`Inspector`]: it keeps the history, the activity and the metrics, and answers queries.
pub struct InspectorBackend {
    inspector: Inspector,
    pub(crate) queries: mpsc::Receiver<Query>,
    history: History,
    activity: Activity,
}

impl InspectorBackend {
    /// The backend goes to the [`Service`](crate::Service), and the inspector to whoever wants to read it.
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
            self.activity.bucket_at(time).launches += 1;
        }
        if let Some(seconds) = self.history.handle_notice((now, time), core, notice) {
            self.inspector.metrics.pod_start.observe(seconds);
        }
    }

    /// Records a step of the loop that began at `began`, and took in this many offers.
    pub(crate) fn handle_step(&mut self, (began, time): (Instant, Timestamp), offers: u64) {
        self.activity.bucket_at(time).offers += offers;
        self.inspector.metrics.step.observe(began.elapsed().as_secs_f64());
        self.inspector.metrics.offers.inc_by(offers);
    }

    pub(crate) fn handle_error(&self, error: &DriverError) {
        self.inspector.metrics.handle_error(error);
    }

    /// Frees the pod specs that only the history still holds.
    pub(crate) fn compact(&mut self, core: &Core, cluster: Option<&Cluster>) {
        self.history.share_pod_specs(core);
        if let Some(cluster) = cluster {
            self.history.forget_deleted(|uid| cluster.pods.get(uid).is_some());
        }
    }

    pub(crate) fn answer_query(&self, query: Query, controller: &ManifestController, cluster: Option<&Cluster>) {
        let (api_pods, nodes) = cluster.map(|cluster| (&cluster.pods, &cluster.nodes)).unzip();
        query(&LoopState { controller, cluster, api_pods, nodes, history: &self.history, activity: &self.activity });
    }
}
