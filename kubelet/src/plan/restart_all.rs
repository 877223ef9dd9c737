//! The restart rule `RestartAllContainers`: kills the pod's containers at once, and then starts it again from its first
//! init container. The sandbox, the volumes and the ephemeral containers stay.

use mesolet_pod::RestartAction;

use super::Planner;
use super::container::ContainerKind::Ephemeral;
use super::container::TrackedContainer;
use super::step::PlanStep;
use super::stop::is_active;

impl Planner {
    /// Whether a container's exit has matched the rule, and the others have yet to stop.
    pub(super) fn is_restarting_all(&self) -> bool {
        let has_matched = |container: &TrackedContainer| {
            let exit = container.last_started().filter(|run| !run.superseded).and_then(|run| run.exit());
            exit.and_then(|exit| RestartAction::for_exit(&container.spec, exit.code))
                == Some(RestartAction::RestartAllContainers)
        };
        self.termination.is_none() && self.containers.iter().any(has_matched)
    }

    pub(super) fn can_restart_all(&self) -> bool {
        let mut actions = self.containers.iter().flat_map(|it| RestartAction::all(&it.spec));
        actions.any(|action| action == RestartAction::RestartAllContainers)
    }

    /// The runs are marked only when all have ended, so a kubelet that restarts before then still sees the exit that
    /// matched.
    pub(super) fn restart_all(&mut self, step: &mut PlanStep) {
        if !self.is_restarting_all() {
            return;
        }
        let mut affected = self.containers.iter().filter(|it| it.kind != Ephemeral);
        let have_ended = self.knows_runtime_state() && !affected.any(is_active);
        for container in self.containers.iter_mut().filter(|it| it.kind != Ephemeral) {
            let is_live = container.live_run().is_some();
            if have_ended {
                let runs = container.current.iter_mut().chain(&mut container.previous);
                runs.filter(|run| run.exit().is_some()).for_each(|run| run.superseded = true);
            } else if is_live && let Some(run) = &mut container.current {
                let message = format!("Stopping container {} to restart all containers", container.spec.name);
                run.request_stop(step.now, message, true);
            }
        }
    }
}
