//! The actions that stop containers and sandboxes, and that release the pod's resources.

use std::time::Duration;

use jiff::Timestamp;
use mesolet_pod::{PodExt, RestartAction, RestartPolicy};

use super::container::ContainerKind::{Ephemeral, Init, Regular, Sidecar};
use super::container::TrackedContainer;
use super::step::{PlanStep, RetryState, after, between};
use super::{Action, Hook, Operation, Planner, PodFailure, PodTermination, TerminationCause};
use crate::pod_error::{PodError, Reason};
use crate::{Stage, api_pod};

/// The least time between the stop signal and SIGKILL, even if hooks or other containers have used up the grace period.
const MIN_GRACE: Duration = Duration::from_secs(2);

impl Planner {
    /// The first call sets the cause, and a later one can only shorten the deadline. Zero grace kills at once.
    pub(super) fn terminate(&mut self, cause: TerminationCause, grace: Duration, now: Timestamp) {
        let deadline = after(now, grace);
        if self.termination.is_none() {
            if let TerminationCause::Rejected(error) = &cause {
                self.queued.push(Action::warning(None, error.reason_text(), error.message.clone()));
            }
            self.stage = Stage::Stopping;
        }
        let termination = self.termination.get_or_insert(PodTermination { deadline, immediate: false, cause });
        termination.deadline = termination.deadline.min(deadline);
        termination.immediate |= grace.is_zero();
    }

    pub(super) fn fail(&mut self, error: PodError, disruption: bool, grace: Duration, now: Timestamp) {
        if self.termination.is_none() {
            let (reason, message) = (error.reason.as_str(), error.message.clone());
            self.queued.push(match error.reason {
                Reason::DeadlineExceeded => Action::normal(None, reason, message),
                _ => Action::warning(None, reason, message),
            });
        }
        let failure = PodFailure { reason: error.reason.as_str().to_owned(), message: error.message, disruption };
        self.terminate(TerminationCause::Failed(failure), grace, now);
    }

    /// Ends the pod if its containers have finished or its `activeDeadlineSeconds` has passed.
    pub(super) fn detect_termination(&mut self, step: &mut PlanStep) {
        // As upstream: a pod that asks for no grace still gets the stop signal.
        let grace = self.pod.grace_period().max(Duration::from_secs(1));
        let seconds = self.pod.pod_spec().active_deadline_seconds.and_then(|seconds| u64::try_from(seconds).ok());
        let deadline = seconds.map(|seconds| after(self.started, Duration::from_secs(seconds)));
        if self.has_finished() {
            self.terminate(TerminationCause::Finished, grace, step.now);
        } else if !self.awaiting_first_listing && deadline.is_some_and(|deadline| step.reached(deadline)) {
            let message = "Pod was active on the node longer than the specified deadline";
            self.fail(PodError::new(Reason::DeadlineExceeded, message), false, grace, step.now);
        }
        step.actions.append(&mut self.queued);
    }

    fn has_finished(&self) -> bool {
        let policy = self.pod.restart_policy();
        let of_kind = |kind| self.containers.iter().filter(move |it| it.kind == kind);
        let init_failed = of_kind(Init).any(|init| init.is_finished(policy) && !init.has_succeeded());
        let was_terminal = self.config.from_api_server && api_pod::is_terminal(&self.pod);
        if was_terminal || self.is_restarting_all() {
            return was_terminal;
        }
        if init_failed || of_kind(Regular).all(|it| it.is_finished(policy)) {
            return true;
        }
        // Under `Never`, a pod whose sandbox has died is finished: a new sandbox would run its containers again.
        let has_run = self.containers.iter().any(|it| it.last_started().is_some() || it.unconfirmed_start().is_some());
        let has_rules = self.containers.iter().any(|it| RestartAction::all(&it.spec).next().is_some());
        let never_restarts = self.pod.effective_restart_policy() == RestartPolicy::Never && !has_rules;
        never_restarts && has_run && self.knows_runtime_state() && self.ready_sandbox().is_none()
    }

    pub(super) fn stop_containers(&mut self, step: &mut PlanStep) {
        // Sidecars stop after the other containers, in reverse order.
        let mut others_run = self.containers.iter().any(|it| it.kind != Sidecar && is_active(it));
        let immediate = self.termination.as_ref().is_some_and(|termination| termination.immediate);
        let is_restarting_all = self.is_restarting_all();
        for container in self.containers.iter_mut().rev() {
            let immediate = immediate || (is_restarting_all && container.kind != Ephemeral);
            if self.termination.is_some() && container.pull.in_progress {
                container.pull = RetryState::default();
                step.push(Action::Cancel { container: container.name().to_owned(), operation: Operation::Pull });
            }
            let is_alive = container.live_run().is_some();
            if is_alive && let (Some(termination), Some(run)) = (&self.termination, &mut container.current) {
                run.request_stop(termination.deadline, format!("Stopping container {}", container.spec.name), false);
            }
            let must_wait = self.termination.is_some() && container.kind == Sidecar && others_run;
            if is_alive {
                stop(container, must_wait, immediate, step);
            } else {
                cancel_operations(container, step);
            }
            others_run |= is_active(container);
        }
    }

    /// A start call that got no answer may still take effect, so a pod that is terminating or restarting all of its
    /// containers removes that container.
    pub(super) fn discard_unconfirmed_starts(&mut self, step: &mut PlanStep) {
        if (self.termination.is_none() && !self.is_restarting_all()) || !self.knows_runtime_state() {
            return;
        }
        for container in &mut self.containers {
            let Some(id) = container.unconfirmed_start().map(|run| run.id.clone()) else { continue };
            if container.creation.begin(step) {
                step.push(Action::Discard(id));
            }
        }
    }

    /// Stops each sandbox in which no container will run again, and removes those that a newer one has replaced.
    pub(super) fn tear_down_unused_sandboxes(&mut self, step: &mut PlanStep) {
        let in_use = self.ready_sandbox().filter(|_| self.termination.is_none()).cloned();
        let creating = self.containers.iter().any(|it| it.creation.in_progress);
        if !self.knows_runtime_state() || creating {
            return;
        }
        for (id, sandbox) in self.sandboxes.iter_mut().filter(|(id, _)| Some(*id) != in_use.as_ref()) {
            let mut runs = self.containers.iter().filter_map(|it| it.current.as_ref());
            if !sandbox.stopped {
                let occupied =
                    self.containers.iter().filter_map(TrackedContainer::live_run).any(|run| run.sandbox == *id);
                if !occupied && sandbox.teardown.begin(step) {
                    sandbox.ready = false;
                    step.push(Action::StopSandbox(id.clone()));
                }
            // Removing a sandbox removes its containers, and with them the record of their restarts.
            } else if in_use.is_some() && runs.all(|run| run.sandbox != *id) && sandbox.teardown.begin(step) {
                step.push(Action::RemoveSandbox(id.clone()));
            }
        }
    }

    /// Moves a terminating pod through its last stages.
    pub(super) fn finish_termination(&mut self, step: &mut PlanStep) {
        let is_busy = !self.knows_runtime_state() || self.sandbox_creation.in_progress || self.preparation.in_progress;
        if self.stage == Stage::Stopping && self.knows_runtime_state() && !self.containers.iter().any(is_active) {
            self.stage = Stage::Stopped;
        }
        let holds_sandbox = self.sandboxes.values().any(|sandbox| !sandbox.stopped || sandbox.teardown.in_progress);
        match self.stage {
            Stage::Stopped if !is_busy && !holds_sandbox && self.cleanup.begin(step) => step.push(Action::Release),
            Stage::Released if self.removal.is_some() && self.cleanup.begin(step) => step.push(Action::CleanUp),
            _ => {}
        }
    }
}

/// Whether the container has a process, or may be about to get one.
pub(super) fn is_active(container: &TrackedContainer) -> bool {
    container.live_run().is_some() || container.unconfirmed_start().is_some() || container.creation.in_progress
}

fn cancel_operations(container: &mut TrackedContainer, step: &mut PlanStep) {
    for run in container.current.iter_mut().chain(&mut container.previous) {
        let cancel = |operation| Action::Cancel { container: container.spec.name.clone(), operation };
        if run.hook.take().is_some() {
            step.push(cancel(Operation::Hook));
        }
        if std::mem::take(&mut run.probing) {
            step.push(cancel(Operation::Probes));
        }
    }
}

/// Records the event, runs the `preStop` hook, waits for other containers if `must_wait`, and then sends the stop
/// signal. All of this shares one grace period.
fn stop(container: &mut TrackedContainer, must_wait: bool, immediate: bool, step: &mut PlanStep) {
    let (name, has_hook) = (container.name().to_owned(), Hook::PreStop.of(&container.spec).is_some());
    let Some(run) = &mut container.current else { return };
    let Some(stop) = &mut run.stop else { return };
    if !std::mem::replace(&mut stop.begun, true) {
        step.push(Action::normal(Some(&name), "Killing", stop.message.clone()));
        if run.hook == Some(Hook::PostStart) {
            step.push(Action::Cancel { container: name.clone(), operation: Operation::Hook });
        }
        if has_hook && stop.deadline > step.now {
            run.hook = Some(Hook::PreStop);
            step.push(Action::RunHook { container: name.clone(), id: run.id.clone(), hook: Hook::PreStop });
        }
    }
    if (run.hook == Some(Hook::PreStop) || must_wait) && !step.reached(stop.deadline) {
        return;
    }
    if run.hook.take_if(|hook| *hook == Hook::PreStop).is_some() {
        step.push(Action::Cancel { container: name.clone(), operation: Operation::Hook });
    }
    let grace = if immediate { Duration::ZERO } else { between(step.now, stop.deadline).max(MIN_GRACE) };
    let kill_at = after(step.now, grace);
    if stop.kill_at.is_some_and(|earlier| kill_at < earlier) || stop.call.begin(step) {
        stop.kill_at = Some(kill_at);
        step.push(Action::Stop { container: name, id: run.id.clone(), grace });
    }
}
