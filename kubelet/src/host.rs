//! What every part of a running kubelet shares.

use std::sync::Arc;

use mesolet_config::KubeletConfig;
use mesolet_runtime::Runtime;
use tokio::sync::watch;

use crate::cluster::Cluster;
use crate::events::Recorder;
use crate::reclaim::DiskUse;
use crate::report::Board;
use crate::{Crashes, MachineInfo, Node};

pub(crate) struct Host {
    pub(crate) node: Node,
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) settings: watch::Receiver<Arc<KubeletConfig>>,
    pub(crate) machine: watch::Receiver<MachineInfo>,
    pub(crate) cluster: Option<Arc<Cluster>>,
    pub(crate) reports: Board,
    pub(crate) events: Arc<Recorder>,
    pub(crate) disk_use: DiskUse,
    pub(crate) crashes: Crashes,
}

impl Host {
    pub(crate) fn settings(&self) -> Arc<KubeletConfig> {
        self.settings.borrow().clone()
    }

    pub(crate) fn machine(&self) -> MachineInfo {
        *self.machine.borrow()
    }
}

/// Why something cannot be done, as a pod's status words it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Refusal {
    pub(crate) reason: &'static str,
    pub(crate) message: String,
}

impl Refusal {
    pub(crate) fn new(reason: &'static str, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }
}
