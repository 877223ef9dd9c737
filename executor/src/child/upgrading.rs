//! The child's side of an upgrade: its readiness, and the limits on a new child during its trial period.

use mesolet_contract::{ExecutorResponse, KubeletSettings};
use tracing::error;

use super::{Child, now};
use crate::checkpoint::Checkpoint;
use crate::handover::UpgradeAttempt;
use crate::tasks::{Action, ShutdownCause};
use crate::upgrade::{ChildStatus, UpgradeOutcome};

impl Child {
    pub(super) fn poll_upgrade(&mut self) -> Option<UpgradeOutcome> {
        let unsynced = self.cluster.is_some() && !self.pods.has_synced();
        let not_ready_reason = (!self.kubelet.is_running()).then_some("the kubelet has not started");
        let not_ready_reason = not_ready_reason.or_else(|| self.table.not_ready_reason());
        let not_ready_reason = not_ready_reason
            .or(self.unrecoverable.wait().map(|_| "a pod whose checkpoint is damaged is being stopped"));
        let not_ready_reason =
            not_ready_reason.or(unsynced.then_some("the node has not yet listed its pods from the API server"));
        let status = ChildStatus {
            not_ready_reason,
            is_settled: self.table.is_settled(),
            settings: self.kubelet_settings.adopted(),
        };
        if let Some(upgrade_status) = self.upgrades.poll_answer(now().since_boot, status) {
            self.agent.send_framework_message(ExecutorResponse::UpgradeStatus(upgrade_status).encode());
        }
        self.upgrades.poll_outcome(now().since_boot, status, &self.checkpoint)
    }

    /// During its trial a new child stops no pod, since the failure may be the new program's. It exits, and the
    /// supervisor rolls back.
    pub(super) fn fails_trial(&self, actions: &[Action]) -> bool {
        let gives_up = actions.contains(&Action::BeginShutdown(ShutdownCause::Disconnected));
        if self.upgrades.on_trial() && gives_up {
            error!("the new child cannot reach the agent");
        }
        self.upgrades.on_trial() && (self.failed || gives_up)
    }
}

/// The settings that replace the `saved` ones: the new settings during an upgrade, and the former ones after a
/// rollback.
pub(super) fn settings_for_attempt(
    attempt: &UpgradeAttempt,
    root: &std::path::Path,
    saved: Option<&KubeletSettings>,
) -> Option<KubeletSettings> {
    let upgrade =
        Checkpoint::pending_upgrade(root).ok().filter(|it| attempt.generation == Some(it.settings.generation))?;
    let settings = if attempt.is_trial() { upgrade.settings } else { upgrade.former_settings };
    saved.is_none_or(|saved| saved.generation <= settings.generation).then_some(settings)
}
