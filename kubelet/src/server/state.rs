//! What the server's handlers read.

use std::sync::Arc;

use mesolet_config::KubeletConfig;
use mesolet_runtime::Runtime;
use tokio::sync::watch;

use crate::cgroups::PodTree;
use crate::metrics::Metrics;
use crate::report::ReportStore;
use crate::stats::DiskStats;
use crate::{MachineInfo, Node};

pub(crate) struct ServerState {
    pub(crate) node: Arc<Node>,
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) settings: watch::Receiver<Arc<KubeletConfig>>,
    pub(crate) machine: watch::Receiver<MachineInfo>,
    pub(crate) reports: Arc<ReportStore>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) cgroups: Arc<PodTree>,
    pub(crate) disk: Arc<DiskStats>,
}
