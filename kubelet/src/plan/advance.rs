//! The actions that move a live pod on: volumes, the sandbox, and then each container in its turn.

use std::time::Duration;

use mesolet_pod::{PodExt, RestartPolicy};
use mesolet_runtime::{ContainerState, SandboxId};

use super::effort::{Pace, Step, after, normal, warning};
use super::slot::{Role, Run, Slot};
use super::{Action, Hook, Launch, Planner, SoFar};
use crate::host::Refusal;

const FIRST_RESTART_WAIT: Duration = Duration::from_secs(10);

impl Planner {
    pub(super) fn advance(&mut self, step: &mut Step) {
        self.begin_probes(step);
        if !self.is_sure() {
            return;
        }
        self.stop_outdated(step);
        if (self.must_prepare || self.must_refresh) && self.preparing.begin(step) {
            (self.must_prepare, self.must_refresh) = (false, false);
            step.act(Action::Prepare);
        }
        if !self.prepared {
            return;
        }
        self.run_sandbox(step);

        // Images come side by side, and beside the sandbox. First starts go in order, each after the hook before it.
        let sandbox = self.sandbox().cloned();
        let mut earlier_is_starting = false;
        for index in self.due_to_run(sandbox.as_ref()) {
            let first_start = self.slots[index].role != Role::Ephemeral && !self.slots[index].ran_in(sandbox.as_ref());
            let place = sandbox.as_ref().filter(|_| !(first_start && earlier_is_starting));
            self.bring_up(index, place, step);
            let slot = &self.slots[index];
            let first_try = !slot.pull.has_failed() && !slot.launch.has_failed();
            earlier_is_starting |= first_start && first_try && (slot.pull.busy() || slot.launch.busy());
            earlier_is_starting |= slot.alive().is_some_and(|run| run.hook == Some(Hook::PostStart));
        }
    }

    /// Whether the init containers have all had their turn in this sandbox.
    pub(super) fn is_initialized(&self, sandbox: Option<&SandboxId>) -> bool {
        self.frontier(sandbox).is_none()
    }

    /// The init container or sidecar that everything after it waits for.
    fn frontier(&self, sandbox: Option<&SandboxId>) -> Option<usize> {
        let reached =
            self.slots.iter().rposition(|slot| slot.role != Role::Ephemeral && slot.ran_in(sandbox)).unwrap_or(0);
        (reached..self.slots.len()).find(|&index| {
            let slot = &self.slots[index];
            let replaced = slot.last_started().and_then(|run| run.stop.as_ref()).is_some_and(|stop| stop.replace);
            match slot.role {
                Role::Init => !(slot.ran_in(sandbox) && slot.has_succeeded() && !replaced),
                Role::Sidecar => !(slot.ran_in(sandbox) && slot.is_started()),
                Role::Regular | Role::Ephemeral => false,
            }
        })
    }

    /// The containers that should be running now, or be about to.
    fn due_to_run(&self, sandbox: Option<&SandboxId>) -> Vec<usize> {
        let (frontier, policy) = (self.frontier(sandbox), self.pod.restart_policy());
        let is_due = |index: usize, slot: &Slot| match slot.role {
            Role::Init => frontier == Some(index) && !(slot.ran_in(sandbox) && slot.is_done(policy)),
            Role::Sidecar => frontier.is_none_or(|frontier| index <= frontier),
            Role::Regular => frontier.is_none() && !slot.is_done(policy),
            // It may mount a volume that is only now being set up.
            Role::Ephemeral => slot.last_started().is_none() && !self.must_prepare && !self.preparing.busy(),
        };
        self.slots.iter().enumerate().filter(|(index, slot)| is_due(*index, slot)).map(|(index, _)| index).collect()
    }

    /// Also for a container that an earlier process asked to start.
    pub(super) fn begin_post_start_hooks(&mut self, step: &mut Step) {
        for slot in &mut self.slots {
            let is_due = |run: &&mut Run| run.post_start_due && run.running_since().is_some() && run.stop.is_none();
            let Some(run) = slot.current.as_mut().filter(is_due) else { continue };
            (run.post_start_due, run.hook) = (false, Some(Hook::PostStart));
            step.act(Action::RunHook { container: slot.spec.name.clone(), id: run.id.clone(), hook: Hook::PostStart });
        }
    }

    fn begin_probes(&mut self, step: &mut Step) {
        for slot in &mut self.slots {
            let probes = [&slot.spec.startup_probe, &slot.spec.liveness_probe, &slot.spec.readiness_probe];
            let Some(run) = slot.current.as_mut().filter(|run| !run.probing && run.stop.is_none()) else { continue };
            if let Some(started) = run.running_since().filter(|_| probes.iter().any(|probe| probe.is_some())) {
                run.probing = true;
                let so_far =
                    SoFar { started, passed_startup: run.passed_startup, passed_readiness: run.passed_readiness };
                step.act(Action::Probe { container: slot.spec.name.clone(), id: run.id.clone(), run: so_far });
            }
        }
    }

    fn stop_outdated(&mut self, step: &mut Step) {
        let (sandbox, restarts) = (self.sandbox().cloned(), self.pod.restart_policy() != RestartPolicy::Never);
        let deadline = after(step.now, self.pod.grace_period());
        for slot in self.slots.iter_mut().filter(|slot| slot.alive().is_some()) {
            let (name, image) = (slot.name().to_owned(), slot.spec_image().to_owned());
            let Some(run) = &mut slot.current else { continue };
            if Some(&run.sandbox) != sandbox.as_ref() {
                run.order_stop(deadline, format!("Stopping container {name}"), restarts);
            } else if run.state == ContainerState::Unknown {
                run.order_stop(deadline, format!("Container {name} is in an unknown state"), restarts);
            } else if run.spec_image != image && slot.role != Role::Init {
                run.order_stop(deadline, format!("Container {name} definition changed, will be restarted"), true);
            }
        }
    }

    fn run_sandbox(&mut self, step: &mut Step) {
        let all_released = self.sandboxes.values().all(|sandbox| sandbox.released);
        let all_quiet = self.slots.iter().all(|slot| slot.alive().is_none() && !slot.launch.busy());
        if all_released && all_quiet && self.running_sandbox.begin(step) {
            if self.next_sandbox_attempt > 0 {
                step.act(normal(None, "SandboxChanged", "Pod sandbox changed, it will be killed and re-created."));
            }
            step.act(Action::RunSandbox { attempt: self.next_sandbox_attempt });
        }
    }

    /// Takes one container a step nearer to running. With no `sandbox` it goes no further than its image.
    fn bring_up(&mut self, index: usize, sandbox: Option<&SandboxId>, step: &mut Step) {
        let slot = &self.slots[index];
        if slot.alive().is_some() || slot.launch.busy() {
            return;
        }
        if slot.current.as_ref().is_some_and(|run| run.state == ContainerState::Created) {
            return self.finish_half_made(index, sandbox, step);
        }
        if !self.restart_is_due(index, step) {
            return;
        }
        let longest = self.surroundings.longest_restart_wait.max(Duration::from_secs(1));
        let sandbox = sandbox.and_then(|id| Some((id.clone(), self.sandboxes.get(id)?.attempt)));
        let target = self.slots[index].target.as_ref().map(|name| {
            self.slots.iter().filter(|slot| slot.name() == name).find_map(Slot::alive).map(|run| run.id.clone())
        });
        let slot = &mut self.slots[index];
        if target == Some(None) {
            let message = format!("unable to find target container {}", slot.target.as_deref().unwrap_or_default());
            return slot.waiting = Some(Refusal::new("CreateContainerConfigError", message));
        }
        if !slot.launch.is_due(step) {
            return;
        }
        if slot.image.is_none() {
            return pull(slot, step);
        }
        let Some((sandbox, sandbox_attempt)) = sandbox else { return };
        let Some(image) = slot.image.take() else { return };
        slot.launch.begin(step);
        step.act(Action::Launch(Launch {
            container: slot.name().to_owned(),
            attempt: slot.current.as_ref().map_or(0, |run| run.attempt.saturating_add(1)),
            backoff: match slot.current {
                Some(_) => Pace { first: FIRST_RESTART_WAIT, longest }.next(slot.restart_wait()),
                None => Duration::ZERO,
            },
            image,
            sandbox,
            sandbox_attempt,
            target: target.flatten(),
        }));
    }

    /// A launch was cut short between creating the container and starting it.
    fn finish_half_made(&mut self, index: usize, sandbox: Option<&SandboxId>, step: &mut Step) {
        let slot = &mut self.slots[index];
        let (Some(sandbox), Some(run)) = (sandbox, &slot.current) else { return };
        let usable = run.sandbox == *sandbox && run.spec_image == slot.spec_image();
        let id = run.id.clone();
        if slot.launch.begin(step) {
            step.plan.actions.extend(if usable { slot.start() } else { Some(Action::Discard(id)) });
        }
    }

    fn restart_is_due(&mut self, index: usize, step: &mut Step) -> bool {
        let slot = &mut self.slots[index];
        let wait = slot.restart_wait().min(self.surroundings.longest_restart_wait.max(Duration::from_secs(1)));
        if wait.is_zero() || slot.exit().is_none_or(|exit| step.reached(after(exit.finished, wait))) {
            return true;
        }
        if slot.waiting.as_ref().is_none_or(|waiting| waiting.reason != "CrashLoopBackOff") {
            let (name, pod) = (slot.name(), self.pod.full_name());
            let pod =
                format!("{}_{}({})", pod.name, pod.namespace, self.pod.metadata.uid.as_deref().unwrap_or_default());
            let event = format!("Back-off restarting failed container {name} in pod {pod}");
            step.act(warning(Some(name), "BackOff", event));
            let wait = mesolet_daemon::duration::format(wait);
            let message = format!("back-off {wait} restarting failed container={name} pod={pod}");
            slot.waiting = Some(Refusal::new("CrashLoopBackOff", message));
        }
        false
    }
}

fn pull(slot: &mut Slot, step: &mut Step) {
    if slot.pull.begin(step) {
        slot.show_pull_backoff = None;
        step.act(Action::Pull { container: slot.name().to_owned() });
    } else if slot.show_pull_backoff.take_if(|time| step.reached(*time)).is_some() {
        let backing_off = format!("Back-off pulling image {:?}", slot.spec_image());
        let cause = slot.waiting.take().map(|error| format!(": {}: {}", error.reason, error.message));
        slot.waiting = Some(Refusal::new("ImagePullBackOff", format!("{backing_off}{}", cause.unwrap_or_default())));
        step.act(normal(Some(slot.name()), "BackOff", backing_off));
        step.act(warning(Some(slot.name()), "Failed", "Error: ImagePullBackOff"));
    }
}
