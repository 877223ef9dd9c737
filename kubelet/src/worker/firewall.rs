//! Holds a sandbox's first container back until the node's firewall covers the pod.

use std::time::Duration;

use mesolet_network::PodGate;
use mesolet_pod::PodExt;
use tokio::time::timeout;

use super::context::ActionContext;
use crate::pod_error::{PodError, Reason};

/// After this long the pod gets an event with the cause, and tries again.
const WAIT_TIMEOUT: Duration = Duration::from_secs(10);
/// The longest that [`ActionContext::sync_policies_early`] delays a sandbox.
const EARLY_TIMEOUT: Duration = Duration::from_millis(500);

impl ActionContext {
    /// Runs beside the sandbox's start, so that the container's start need not wait for the API server.
    pub(super) async fn sync_policies_early(&self) {
        if let Some(gate) = self.gate() {
            _ = timeout(EARLY_TIMEOUT, gate.sync_policies(&self.pod().full_name().namespace, &self.policies_synced))
                .await;
        }
    }

    pub(super) async fn wait_for_firewall(&self) -> Result<(), PodError> {
        let Some(gate) = self.gate().filter(|_| !self.sandbox_has_containers) else { return Ok(()) };
        let covered = gate.covered(self.bundle.uid());
        let result = self.stopping.run_until_cancelled(timeout(WAIT_TIMEOUT, covered)).await.and_then(Result::ok);
        result.unwrap_or_else(|| Err(gate.wait_reason())).map_err(|error| PodError::new(Reason::NetworkNotReady, error))
    }

    pub(super) fn gate(&self) -> Option<&PodGate> {
        self.deps.gate.as_ref().filter(|_| !self.pod().uses_host_network())
    }
}
