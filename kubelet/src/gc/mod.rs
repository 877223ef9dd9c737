//! Garbage collection of dead `containers` and unused `images`.
//!
//! The newest run of each container is kept, since it holds the restart count, unless its pod was evicted. Sandboxes,
//! and pods that are gone, are removed by their workers.

mod containers;
mod images;

use std::sync::Arc;

use mesolet_config::KubeletConfig;
use mesolet_runtime::Runtime;
use tokio::sync::watch;

use crate::Node;
use crate::images::Images;
use crate::report::ReportStore;
use crate::sync::WatchExt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Trigger {
    Periodic,
    /// A disk is nearly full, so everything that may be removed is.
    DiskPressure,
}

pub(crate) struct GarbageCollector {
    pub(crate) node: Arc<Node>,
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) settings: watch::Receiver<Arc<KubeletConfig>>,
    pub(crate) reports: Arc<ReportStore>,
    pub(crate) images: Arc<Images>,
}

impl GarbageCollector {
    /// Collects periodically until it is dropped.
    pub(crate) async fn run(&self) {
        loop {
            tokio::time::sleep(self.settings.current().sync_period()).await;
            self.collect(Trigger::Periodic).await;
        }
    }

    pub(crate) async fn collect(&self, trigger: Trigger) {
        let (runtime, config) = (self.runtime.as_ref(), &self.settings.current().gc);
        // Containers first, since a dead one keeps its image in use.
        if let Err(error) = containers::collect(&self.node, runtime, self.reports.all(), trigger, config).await {
            tracing::warn!("cannot collect dead containers: {error}");
        }
        if let Err(error) = images::collect(runtime, &self.images, trigger, config).await {
            tracing::warn!("cannot collect unused images: {error}");
        }
    }
}
