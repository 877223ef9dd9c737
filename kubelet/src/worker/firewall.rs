//! Holds a sandbox's first container back until the node's firewall covers the pod.

use std::time::Duration;

use mesolet_network::{NotOpen, PodGate};
use mesolet_pod::PodExt;
use tokio::time::timeout;

use super::context::ActionContext;
use crate::pod_error::{PodError, Reason};

/// After this long the pod gets an event with the cause, and tries again.
const OPEN_TIMEOUT: Duration = Duration::from_secs(10);
/// The longest that [`ActionContext::sync_policies_early`] delays a sandbox.
const EARLY_TIMEOUT: Duration = Duration::from_millis(500);

impl ActionContext {
    /// Runs beside the sandbox's start, so that the container's start need not wait for the API server.
    pub(super) async fn sync_policies_early(&self) {
        if let Some(gate) = self.gate() {
            _ = timeout(EARLY_TIMEOUT, self.sync_policies(gate)).await;
        }
    }

    pub(super) async fn wait_for_firewall(&self) -> Result<(), PodError> {
        let Some(gate) = self.gate().filter(|_| !self.sandbox_has_containers) else { return Ok(()) };
        let open = async {
            gate.opened(self.bundle.uid()).await?;
            self.sync_policies(gate).await
        };
        let result = self.stopping.run_until_cancelled(timeout(OPEN_TIMEOUT, open)).await.and_then(Result::ok);
        result.unwrap_or_else(|| Err(gate.obstacle())).map_err(|error| PodError::new(Reason::NetworkNotReady, error))
    }

    /// Once for each pod.
    async fn sync_policies(&self, gate: &PodGate) -> Result<(), NotOpen> {
        if self.policies_synced.get().is_none() && gate.sync_policies(&self.pod().full_name().namespace).await? {
            _ = self.policies_synced.set(());
        }
        Ok(())
    }

    pub(super) fn gate(&self) -> Option<&PodGate> {
        self.deps.gate.as_ref().filter(|_| !self.pod().uses_host_network())
    }
}
