//! What the child tells its upgrades about itself, and what a child on trial must not do.

use mesolet_contract::{Answer, KubeletSettings};
use tracing::error;

use super::{Child, now};
use crate::checkpoint::Checkpoint;
use crate::handover::Attempt;
use crate::tasks::{Action, Cause};
use crate::upgrade::{Condition, Turn};

impl Child {
    pub(super) fn tend_upgrade(&mut self) -> Option<Turn> {
        let deaf = self.membership.is_some() && !self.pods.has_heard_api_server();
        let hindrance = (!self.kubelet.is_running()).then_some("the kubelet has not started");
        let hindrance = hindrance.or_else(|| self.table.hindrance());
        let hindrance = hindrance.or(self.lost.wait().map(|_| "a pod whose checkpoint is damaged is being stopped"));
        let hindrance = hindrance.or(deaf.then_some("the node has not heard from its API server"));
        let condition = Condition { hindrance, quiet: self.table.is_quiet(), settings: self.configuration.adopted() };
        if let Some(standing) = self.upgrades.answer(now().since_boot, condition) {
            self.agent.tell_scheduler(Answer::Standing(standing).encode());
        }
        self.upgrades.advance(now().since_boot, condition, &self.checkpoint)
    }

    /// A child on trial ends no pod for what may be its own failing. It exits, and the earlier one judges anew.
    pub(super) fn fails_trial(&self, actions: &[Action]) -> bool {
        let gives_up = actions.contains(&Action::BeginLeaving(Cause::Disconnected));
        if self.upgrades.on_trial() && gives_up {
            error!("the new child cannot reach the agent");
        }
        self.upgrades.on_trial() && (self.failed || gives_up)
    }
}

/// The settings that an upgrade or its failure puts in the place of the `saved` ones.
pub(super) fn imposed(
    attempt: &Attempt,
    root: &std::path::Path,
    saved: Option<&KubeletSettings>,
) -> Option<KubeletSettings> {
    let change = Checkpoint::change(root).ok().filter(|it| attempt.generation == Some(it.settings.generation))?;
    let settings = if attempt.is_trial() { change.settings } else { change.former_settings };
    saved.is_none_or(|saved| saved.generation <= settings.generation).then_some(settings)
}
