//! Queries to the scheduler's loop, which owns all state and answers them between two steps.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use jiff::Timestamp;
use mesolet_contract::DefaultRequests;
use mesolet_pod::{PodName, PodUid};
use mesolet_proto::client::MasterClient;
use serde::Serialize;
use tokio::sync::{mpsc, oneshot};

use super::metrics::Metrics;
use super::snapshot::{ClusterSnapshot, LoopState, PodSnapshot};
use super::timeline::TimelineEntry;
use crate::core::PodState;

const QUERY_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) type Query = Box<dyn FnOnce(&LoopState) + Send>;

#[derive(Clone)]
pub struct Inspector {
    pub(super) queries: mpsc::Sender<Query>,
    pub(super) leader: Arc<OnceLock<LeaderInfo>>,
    pub(super) metrics: Arc<Metrics>,
}

/// What stays the same for as long as a scheduler leads.
pub struct LeaderInfo {
    pub since: Timestamp,
    pub framework_name: String,
    pub role: String,
    /// The value of `--master`, with no password.
    pub masters: String,
    pub master_client: MasterClient,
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
    pub fn leader(&self) -> Result<&LeaderInfo, Unavailable> {
        self.leader.get().ok_or(Unavailable::NotLeading)
    }

    pub async fn is_subscribed(&self) -> Result<bool, Unavailable> {
        self.query(|state| state.controller.core.is_subscribed()).await
    }

    pub async fn snapshot(&self) -> Result<ClusterSnapshot, Unavailable> {
        self.query(ClusterSnapshot::take).await
    }

    /// The latest ended pod with this name, which only the history still has.
    pub async fn ended_pod(&self, name: PodName) -> Result<Option<PodSnapshot>, Unavailable> {
        self.query(move |state| PodSnapshot::of_ended(state.history, name)).await
    }

    /// With no `uid`, the merged timelines of all pods that have had the name.
    pub async fn timeline(&self, name: PodName, uid: Option<PodUid>) -> Result<Vec<TimelineEntry>, Unavailable> {
        self.query(move |state| state.history.timeline(&name, uid.as_ref())).await
    }

    /// In the OpenMetrics text format. A standby has metrics too.
    pub async fn metrics(&self) -> Result<String, Unavailable> {
        match self.query(|state| state.controller.core.counts()).await {
            Err(Unavailable::NotLeading) => Ok(self.metrics.encode(None)),
            counts => Ok(self.metrics.encode(Some(counts?))),
        }
    }

    // The dumps below show the scheduler's own tables. Their types are opaque, so that callers can only print them.

    pub async fn dump_state(&self) -> Result<impl Serialize + use<>, Unavailable> {
        self.query(|state| state.controller.view()).await
    }

    pub async fn dump_tasks(&self) -> Result<impl Serialize + use<>, Unavailable> {
        self.query(|state| state.controller.view().tasks).await
    }

    pub async fn dump_pending_pods(&self) -> Result<impl Serialize + use<>, Unavailable> {
        let mut pods = self.query(|state| state.controller.view().pods).await?;
        pods.retain(|pod| pod.state == PodState::Pending);
        Ok(pods)
    }

    pub async fn dump_agents(&self) -> Result<impl Serialize + use<>, Unavailable> {
        self.query(|state| state.controller.core.agent_views()).await
    }

    pub async fn dump_offers(&self) -> Result<impl Serialize + use<>, Unavailable> {
        self.query(|state| state.controller.core.offer_views()).await
    }

    pub async fn dump_rollout(&self) -> Result<impl Serialize + use<>, Unavailable> {
        self.query(|state| state.controller.core.rollout_counts()).await
    }

    async fn query<T: Send + 'static>(
        &self,
        read: impl FnOnce(&LoopState) -> T + Send + 'static,
    ) -> Result<T, Unavailable> {
        self.leader()?;
        let (sender, reply) = oneshot::channel();
        let query: Query = Box::new(move |state| drop(sender.send(read(state))));
        self.queries.try_send(query).or(Err(Unavailable::Overloaded))?;
        match tokio::time::timeout(QUERY_TIMEOUT, reply).await {
            Ok(Ok(value)) => Ok(value),
            _ => Err(Unavailable::Overloaded),
        }
    }
}
