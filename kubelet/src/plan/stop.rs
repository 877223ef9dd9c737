//! The actions that end containers, sandboxes and the pod.

use std::time::Duration;

use jiff::Timestamp;
use mesolet_pod::{PodExt, RestartPolicy};

use super::effort::{Effort, Step, after, between, normal, warning};
use super::slot::{Role, Slot};
use super::{Action, Cause, Ending, Failure, Hook, Job, Planner};
use crate::Stage;
use crate::host::Refusal;

/// What a container still gets between the stop signal and SIGKILL when hooks or others used its grace period up.
const LEAST_GRACE: Duration = Duration::from_secs(2);

impl Planner {
    /// The first cause stands; a later one can only bring the deadline nearer. No grace at all kills at once.
    pub(super) fn end(&mut self, cause: Cause, grace: Duration, now: Timestamp) {
        let deadline = after(now, grace);
        if self.ending.is_none() {
            if let Cause::Refused(why) = &cause {
                self.queued.push(warning(None, why.reason, why.message.clone()));
            }
            self.stage = Stage::Stopping;
        }
        let ending = self.ending.get_or_insert(Ending { deadline, at_once: false, cause });
        ending.deadline = ending.deadline.min(deadline);
        ending.at_once |= grace.is_zero();
    }

    pub(super) fn fail(&mut self, why: Refusal, disruption: bool, grace: Duration, now: Timestamp) {
        if self.ending.is_none() {
            let record = if why.reason == "DeadlineExceeded" { normal } else { warning };
            self.queued.push(record(None, why.reason, why.message.clone()));
        }
        let failure = Failure { reason: why.reason.to_owned(), message: why.message, disruption };
        self.end(Cause::Failed(failure), grace, now);
    }

    pub(super) fn notice_the_end(&mut self, step: &mut Step) {
        // As upstream: a pod that asks for no grace still gets the stop signal.
        let grace = self.pod.grace_period().max(Duration::from_secs(1));
        let seconds = self.pod.pod_spec().active_deadline_seconds.and_then(|seconds| u64::try_from(seconds).ok());
        if self.has_finished() {
            self.end(Cause::Finished, grace, step.now);
        } else if !self.blind && seconds.is_some_and(|it| step.reached(after(self.started, Duration::from_secs(it)))) {
            let message = "Pod was active on the node longer than the specified deadline";
            self.fail(Refusal::new("DeadlineExceeded", message), false, grace, step.now);
        }
        step.plan.actions.append(&mut self.queued);
    }

    fn has_finished(&self) -> bool {
        if self.surroundings.from_api_server && crate::cluster::versions::has_ended(&self.pod) {
            return true;
        }
        let policy = self.pod.restart_policy();
        let with_role = |role| self.slots.iter().filter(move |slot: &&Slot| slot.role == role);
        let init_failed = with_role(Role::Init).any(|init| init.is_done(policy) && !init.has_succeeded());
        if init_failed || with_role(Role::Regular).all(|slot| slot.is_done(policy)) {
            return true;
        }
        // A new sandbox would mean running containers again.
        let has_run = self.slots.iter().any(|slot| slot.last_started().is_some() || slot.starting().is_some());
        policy == RestartPolicy::Never && has_run && self.is_sure() && self.sandbox().is_none()
    }

    pub(super) fn stop_containers(&mut self, step: &mut Step) {
        // Sidecars outlast the other containers, and stop last first.
        let mut others_run = self.slots.iter().any(|slot| slot.role != Role::Sidecar && is_active(slot));
        let at_once = self.ending.as_ref().is_some_and(|ending| ending.at_once);
        for slot in self.slots.iter_mut().rev() {
            if let Some(ending) = &self.ending {
                abandon_start(slot, ending.deadline, step);
            }
            let must_wait = self.ending.is_some() && slot.role == Role::Sidecar && others_run;
            if slot.alive().is_some() {
                stop(slot, must_wait, at_once, step);
            } else {
                cancel_jobs(slot, step);
            }
            others_run |= is_active(slot);
        }
    }

    /// A start that got no answer may yet work, so an ending pod removes its container.
    pub(super) fn discard_open_starts(&mut self, step: &mut Step) {
        if self.ending.is_none() || !self.is_sure() {
            return;
        }
        for slot in &mut self.slots {
            if let Some(id) = slot.starting().map(|run| run.id.clone())
                && slot.launch.begin(step)
            {
                step.act(Action::Discard(id));
            }
        }
    }

    /// Releases each sandbox that no container is to run in again, and removes those that a newer one has replaced.
    pub(super) fn retire_sandboxes(&mut self, step: &mut Step) {
        let in_use = self.sandbox().filter(|_| self.ending.is_none()).cloned();
        let launching = self.slots.iter().any(|slot| slot.launch.busy());
        if !self.is_sure() || launching {
            return;
        }
        for (id, sandbox) in self.sandboxes.iter_mut().filter(|(id, _)| Some(*id) != in_use.as_ref()) {
            let mut runs = self.slots.iter().filter_map(|slot| slot.current.as_ref());
            if !sandbox.released {
                let occupied = self.slots.iter().filter_map(Slot::alive).any(|run| run.sandbox == *id);
                if !occupied && sandbox.work.begin(step) {
                    sandbox.ready = false;
                    step.act(Action::StopSandbox(id.clone()));
                }
            // Removing a sandbox removes its containers, and with them the record of their restarts.
            } else if in_use.is_some() && runs.all(|run| run.sandbox != *id) && sandbox.work.begin(step) {
                step.act(Action::RemoveSandbox(id.clone()));
            }
        }
    }

    pub(super) fn wind_up(&mut self, step: &mut Step) {
        let unsettled = !self.is_sure() || self.running_sandbox.busy() || self.preparing.busy();
        if self.stage == Stage::Stopping && self.is_sure() && !self.slots.iter().any(is_active) {
            self.stage = Stage::Stopped;
        }
        let holds_on = self.sandboxes.values().any(|sandbox| !sandbox.released || sandbox.work.busy());
        match self.stage {
            Stage::Stopped if !unsettled && !holds_on && self.clearing.begin(step) => step.act(Action::Release),
            Stage::Reclaimed if self.removal.is_some() && self.clearing.begin(step) => step.act(Action::Clear),
            _ => {}
        }
    }
}

pub(super) fn is_active(slot: &Slot) -> bool {
    slot.alive().is_some() || slot.starting().is_some() || slot.launch.busy()
}

fn abandon_start(slot: &mut Slot, deadline: Timestamp, step: &mut Step) {
    let name = slot.name().to_owned();
    if slot.pull.busy() {
        slot.pull = Effort::default();
        step.act(Action::Cancel { container: name.clone(), job: Job::Pull });
    }
    if slot.alive().is_some()
        && let Some(run) = &mut slot.current
    {
        run.order_stop(deadline, format!("Stopping container {name}"), false);
    }
}

fn cancel_jobs(slot: &mut Slot, step: &mut Step) {
    for run in slot.current.iter_mut().chain(&mut slot.previous) {
        for (job, going) in [(Job::Hook, run.hook.take().is_some()), (Job::Probes, std::mem::take(&mut run.probing))] {
            if going {
                step.act(Action::Cancel { container: slot.spec.name.clone(), job });
            }
        }
    }
}

/// The event, then the `preStop` hook, then its turn, then the signal: all within the one grace period.
fn stop(slot: &mut Slot, must_wait: bool, at_once: bool, step: &mut Step) {
    let (container, has_hook) = (slot.name().to_owned(), Hook::PreStop.of(&slot.spec).is_some());
    let Some(run) = &mut slot.current else { return };
    let Some(stop) = &mut run.stop else { return };
    if !std::mem::replace(&mut stop.announced, true) {
        step.act(normal(Some(&container), "Killing", stop.why.clone()));
        if run.hook == Some(Hook::PostStart) {
            step.act(Action::Cancel { container: container.clone(), job: Job::Hook });
        }
        if has_hook && stop.deadline > step.now {
            run.hook = Some(Hook::PreStop);
            step.act(Action::RunHook { container: container.clone(), id: run.id.clone(), hook: Hook::PreStop });
        }
    }
    if (run.hook == Some(Hook::PreStop) || must_wait) && !step.reached(stop.deadline) {
        return;
    }
    if run.hook.take_if(|hook| *hook == Hook::PreStop).is_some() {
        step.act(Action::Cancel { container: container.clone(), job: Job::Hook });
    }
    let grace = if at_once { Duration::ZERO } else { between(step.now, stop.deadline).max(LEAST_GRACE) };
    let kill_at = after(step.now, grace);
    if stop.asked.is_some_and(|asked| kill_at < asked) || stop.call.begin(step) {
        stop.asked = Some(kill_at);
        step.act(Action::Stop { container, id: run.id.clone(), grace });
    }
}
