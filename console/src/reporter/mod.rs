//! Makes the reports from the scheduler's snapshots, and caches them so that readers share the work.
//!
//! | module | job |
//! |---|---|
//! | `allocation` | Who holds what on each agent, according to the master. |
//! | `pod` | Pure. The report on one pod. |
//! | `cluster` | Pure. The reports on all pods and agents, with their totals. |

mod allocation;
mod cluster;
mod pod;

use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use mesolet_pod::NamespacedName;
use mesolet_scheduler::ConsoleAddress;
use mesolet_scheduler::inspect::{Inspector, Unavailable};
use tokio::sync::Mutex;

use self::allocation::{ListError, MasterListing};
pub(crate) use self::cluster::ClusterReport;
pub use self::cluster::MesosUi;
use self::pod::ReportContext;
use crate::report::{PodHealth, VERSION, WhyReport};

const MIN_REPORT_TTL: Duration = Duration::from_millis(250);
const MIN_LISTING_TTL: Duration = Duration::from_secs(2);
/// A result is cached this many times as long as it took to get, so that readers take a bounded share of the
/// scheduler's time and of the master's.
const TTL_FACTOR: u32 = 10;
const MAX_TTL: Duration = Duration::from_secs(20);

#[derive(Debug, thiserror::Error)]
pub(crate) enum ReportError {
    #[error(transparent)]
    Unavailable(#[from] Unavailable),
    #[error(transparent)]
    Panicked(#[from] tokio::task::JoinError),
}

pub(crate) struct Reporter {
    pub(crate) scheduler: Inspector,
    console: ConsoleAddress,
    mesos_ui: MesosUi,
    cache: Mutex<Cache>,
}

/// Each value is kept with the time at which it expires.
#[derive(Default)]
struct Cache {
    report: Option<(Arc<ClusterReport>, Instant)>,
    listing: Option<(Result<MasterListing, ListError>, Instant)>,
}

fn expiry(began: Instant, min_ttl: Duration) -> Instant {
    Instant::now() + (began.elapsed() * TTL_FACTOR).clamp(min_ttl, MAX_TTL)
}

impl Reporter {
    pub(crate) fn new(scheduler: Inspector, console: ConsoleAddress, mesos_ui: MesosUi) -> Arc<Self> {
        Arc::new(Self { scheduler, console, mesos_ui, cache: Mutex::default() })
    }

    /// The work runs in a task of its own, so that the result is cached even if the request is cancelled. The
    /// dashboard cancels one at each keystroke of a search.
    pub(crate) async fn cluster(self: &Arc<Self>) -> Result<Arc<ClusterReport>, ReportError> {
        tokio::spawn(self.clone().cached_or_new()).await?
    }

    async fn cached_or_new(self: Arc<Self>) -> Result<Arc<ClusterReport>, ReportError> {
        let mut cache = self.cache.lock().await;
        if let Some((report, _)) = cache.report.as_ref().filter(|(_, expiry)| Instant::now() < *expiry) {
            return Ok(report.clone());
        }
        let (master, subscribed) = (&self.scheduler.leader()?.master_client, self.scheduler.is_subscribed().await?);
        let began = Instant::now();
        let mut listing = match cache.listing.take().filter(|(_, expiry)| began < *expiry) {
            _ if !subscribed => (Err(ListError::NotSubscribed), began),
            Some(cached) => cached,
            None => (MasterListing::fetch(master).await, expiry(began, MIN_LISTING_TTL)),
        };
        let (began, this) = (Instant::now(), self.clone());
        let snapshot = self.scheduler.snapshot().await?;
        let build = move || {
            let leader = this.scheduler.leader()?;
            let report = ClusterReport::new(snapshot, &mut listing.0, leader, &this.console, &this.mesos_ui);
            Ok::<_, Unavailable>((Arc::new(report), listing))
        };
        let (report, listing) = tokio::task::spawn_blocking(build).await??;
        *cache = Cache { report: Some((report.clone(), expiry(began, MIN_REPORT_TTL))), listing: Some(listing) };
        Ok(report)
    }

    /// `None` if the scheduler has no pod of that name, and remembers none.
    pub(crate) async fn why(self: &Arc<Self>, name: NamespacedName) -> Result<Option<WhyReport>, ReportError> {
        let (cluster, leader) = (self.cluster().await?, self.scheduler.leader()?);
        let named = cluster.pods.iter().filter(|pod| pod.name == name);
        let pod = match named.max_by_key(|pod| (pod.diagnosis.state != PodHealth::Stopping, pod.since)) {
            Some(live) => live.clone(),
            None => {
                let Some(ended) = self.scheduler.ended_pod(name.clone()).await? else { return Ok(None) };
                let demand = pod::demand(&ended, leader.default_requests);
                pod::report(ended, demand, &ReportContext::new(Timestamp::now(), leader))
            }
        };
        // An earlier pod of the same name is a different pod with an API server, and an earlier run without one.
        let timeline = self.scheduler.timeline(name, pod.uid.clone().filter(|_| leader.has_api_server)).await?;
        Ok(Some(WhyReport { version: VERSION, pod, timeline, notes: Vec::new() }))
    }
}
