//! The actions that start a pod: volumes first, then the sandbox, then each container in order.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use mesolet_pod::{PodExt, RestartPolicy};
use mesolet_runtime::{ContainerState, SandboxId};

use super::container::ContainerKind::{Ephemeral, Init, Regular, Sidecar};
use super::container::{Run, TrackedContainer};
use super::step::{PlanStep, RetryPolicy, after};
use super::{Action, Hook, NewContainer, Planner, ProbeState};
use crate::pod_error::{PodError, Reason};

const FIRST_RESTART_BACKOFF: Duration = Duration::from_secs(10);

impl Planner {
    pub(super) fn start_containers(&mut self, step: &mut PlanStep) {
        self.begin_probes(step);
        if !self.knows_runtime_state() {
            return;
        }
        self.stop_outdated_containers(step);
        self.resize_containers(step);
        // A resize sets the limits of the pod's cgroup too.
        if (self.needs_prepare || self.needs_volume_refresh)
            && !self.resize.call.in_progress
            && self.preparation.begin(step)
        {
            (self.needs_prepare, self.needs_volume_refresh) = (false, false);
            step.push(Action::Prepare);
        }
        if !self.prepared || self.is_widening_cgroup() {
            return;
        }
        self.run_sandbox(step);

        // Images are pulled concurrently, and while the sandbox starts. Containers first start in the order of the
        // spec, each after the `postStart` hook of the one before.
        let sandbox = self.ready_sandbox().cloned();
        let mut earlier_is_starting = false;
        for index in self.due_to_run(sandbox.as_ref()) {
            let container = &self.containers[index];
            let first_start = container.kind != Ephemeral && !container.ran_in(sandbox.as_ref());
            let start_in = sandbox.as_ref().filter(|_| !(first_start && earlier_is_starting));
            self.start_container(index, start_in, step);
            let container = &self.containers[index];
            let first_try = !container.pull.has_failed() && !container.creation.has_failed();
            let is_busy = container.pull.in_progress || container.creation.in_progress;
            earlier_is_starting |= first_start && first_try && is_busy;
            earlier_is_starting |= container.live_run().is_some_and(|run| run.hook == Some(Hook::PostStart));
        }
    }

    /// The index of the init container or sidecar that all later containers wait for.
    pub(super) fn blocking_init_container(&self, sandbox: Option<&SandboxId>) -> Option<usize> {
        let last_run_index =
            self.containers.iter().rposition(|it| it.kind != Ephemeral && it.ran_in(sandbox)).unwrap_or(0);
        (last_run_index..self.containers.len()).find(|&index| {
            let container = &self.containers[index];
            let must_restart = container.last_started().is_some_and(Run::must_restart);
            match container.kind {
                Init => !(container.ran_in(sandbox) && container.has_succeeded() && !must_restart),
                Sidecar => !(container.ran_in(sandbox) && container.is_started()),
                Regular | Ephemeral => false,
            }
        })
    }

    /// The indices of the containers that should be running now.
    fn due_to_run(&self, sandbox: Option<&SandboxId>) -> Vec<usize> {
        let (blocking_init, policy) = (self.blocking_init_container(sandbox), self.pod.restart_policy());
        let is_due = |index: usize, container: &TrackedContainer| match container.kind {
            Init => blocking_init == Some(index) && !(container.ran_in(sandbox) && container.is_finished(policy)),
            Sidecar => blocking_init.is_none_or(|blocking_init| index <= blocking_init),
            Regular => blocking_init.is_none() && !container.is_finished(policy),
            // An ephemeral container may mount a volume that is still being set up.
            Ephemeral => container.last_started().is_none() && !self.needs_prepare && !self.preparation.in_progress,
        };
        (0..self.containers.len()).filter(|&index| is_due(index, &self.containers[index])).collect()
    }

    /// This includes the hook of a container that an earlier kubelet process started.
    pub(super) fn begin_post_start_hooks(&mut self, step: &mut PlanStep) {
        for container in &mut self.containers {
            let is_due = |run: &&mut Run| run.post_start_due && run.running_since().is_some() && run.stop.is_none();
            let Some(run) = container.current.as_mut().filter(is_due) else { continue };
            (run.post_start_due, run.hook) = (false, Some(Hook::PostStart));
            let (container, id) = (container.spec.name.clone(), run.id.clone());
            step.push(Action::RunHook { container, id, hook: Hook::PostStart });
        }
    }

    fn begin_probes(&mut self, step: &mut PlanStep) {
        for TrackedContainer { spec, current, .. } in &mut self.containers {
            let Some(run) = current.as_mut().filter(|run| !run.probing && run.stop.is_none()) else { continue };
            if let Some(started) = run.running_since()
                && (spec.startup_probe.is_some() || spec.liveness_probe.is_some() || spec.readiness_probe.is_some())
            {
                run.probing = true;
                let Run { passed_startup, passed_readiness, .. } = *run;
                let state = ProbeState { started, passed_startup, passed_readiness };
                step.push(Action::Probe { container: spec.name.clone(), id: run.id.clone(), state });
            }
        }
    }

    fn stop_outdated_containers(&mut self, step: &mut PlanStep) {
        let (sandbox, policy) = (self.ready_sandbox().cloned(), self.pod.restart_policy());
        let deadline = after(step.now, self.pod.grace_period());
        for container in self.containers.iter_mut().filter(|it| it.live_run().is_some()) {
            let (name, image) = (container.name().to_owned(), container.spec_image().to_owned());
            let restarts = policy.for_container(&container.spec) != RestartPolicy::Never;
            let Some(run) = &mut container.current else { continue };
            if Some(&run.sandbox) != sandbox.as_ref() {
                run.request_stop(deadline, format!("Stopping container {name}"), restarts);
            } else if run.state == ContainerState::Unknown {
                run.request_stop(deadline, format!("Container {name} is in an unknown state"), restarts);
            } else if run.spec_image != image && container.kind != Init {
                run.request_stop(deadline, format!("Container {name} definition changed, will be restarted"), true);
            }
        }
    }

    fn run_sandbox(&mut self, step: &mut PlanStep) {
        let all_stopped = self.sandboxes.values().all(|sandbox| sandbox.stopped);
        let none_running = self.containers.iter().all(|it| it.live_run().is_none() && !it.creation.in_progress);
        if all_stopped && none_running && self.sandbox_creation.begin(step) {
            if self.next_sandbox_attempt > 0 {
                let message = "Pod sandbox changed, it will be killed and re-created.";
                step.push(Action::normal(None, "SandboxChanged", message));
            }
            step.push(Action::RunSandbox { attempt: self.next_sandbox_attempt });
        }
    }

    /// Takes the next step towards running one container. Without a `sandbox`, it only pulls the image.
    fn start_container(&mut self, index: usize, sandbox: Option<&SandboxId>, step: &mut PlanStep) {
        let container = &mut self.containers[index];
        if container.live_run().is_some() || container.creation.in_progress {
            return;
        }
        // A container that was created but not started is started now, or discarded if it is outdated.
        if let Some(run) = container.current.as_ref().filter(|run| run.state == ContainerState::Created) {
            let usable = Some(&run.sandbox) == sandbox && run.spec_image == container.spec_image();
            let id = run.id.clone();
            if sandbox.is_some() && container.creation.begin(step) {
                step.actions.extend(if usable { container.start() } else { Some(Action::Discard(id)) });
            }
            return;
        }
        let max = self.config.max_restart_backoff.max(Duration::from_secs(1));
        if !restart_is_due(container, &self.pod, max, step) {
            return;
        }
        let sandbox = sandbox.and_then(|id| Some((id.clone(), self.sandboxes.get(id)?.attempt)));
        let mut target = None;
        if let Some(name) = &self.containers[index].target {
            target = self.containers.iter().find(|it| it.name() == name).and_then(|it| Some(it.live_run()?.id.clone()));
            if target.is_none() {
                let message = format!("unable to find target container {name}");
                self.containers[index].waiting = Some(PodError::new(Reason::CreateContainerConfigError, message));
                return;
            }
        }
        let container = &mut self.containers[index];
        if !container.creation.is_due(step) {
            return;
        }
        let Some(image) = container.image.clone() else { return pull(container, step) };
        let Some((sandbox, sandbox_attempt)) = sandbox else { return };
        container.image = None;
        container.creation.begin(step);
        let backoff = RetryPolicy { first: FIRST_RESTART_BACKOFF, max }.next(container.restart_backoff());
        let next = container.current.as_ref().map(|run| (run.attempt.saturating_add(1), backoff));
        let (container, (attempt, backoff)) = (container.name().to_owned(), next.unwrap_or_default());
        let new = NewContainer { container, attempt, backoff, image, sandbox, sandbox_attempt, target };
        step.push(Action::Create(new));
    }
}

/// Whether the restart back-off is over. If it is not, the container is shown in `CrashLoopBackOff`.
fn restart_is_due(container: &mut TrackedContainer, pod: &Pod, max_backoff: Duration, step: &mut PlanStep) -> bool {
    let wait = container.restart_backoff().min(max_backoff);
    if wait.is_zero() || container.exit().is_none_or(|exit| step.reached(after(exit.finished, wait))) {
        return true;
    }
    if container.waiting.as_ref().is_none_or(|waiting| waiting.reason != Reason::CrashLoopBackOff) {
        let (name, full_name) = (container.name(), pod.full_name());
        let uid = pod.metadata.uid.as_deref().unwrap_or_default();
        let pod = format!("{}_{}({uid})", full_name.name, full_name.namespace);
        let event = format!("Back-off restarting failed container {name} in pod {pod}");
        step.push(Action::warning(Some(name), "BackOff", event));
        let wait = mesolet_daemon::duration::format(wait);
        let message = format!("back-off {wait} restarting failed container={name} pod={pod}");
        container.waiting = Some(PodError::new(Reason::CrashLoopBackOff, message));
    }
    false
}

fn pull(container: &mut TrackedContainer, step: &mut PlanStep) {
    if container.pull.begin(step) {
        container.show_pull_backoff = None;
        step.push(Action::Pull { container: container.name().to_owned() });
    } else if container.show_pull_backoff.take_if(|time| step.reached(*time)).is_some() {
        let backing_off = format!("Back-off pulling image {:?}", container.spec_image());
        let cause = container.waiting.take().map(|error| format!(": {}: {}", error.reason.as_str(), error.message));
        let message = format!("{backing_off}{}", cause.unwrap_or_default());
        container.waiting = Some(PodError::new(Reason::ImagePullBackOff, message));
        step.push(Action::normal(Some(container.name()), "BackOff", backing_off));
        step.push(Action::warning(Some(container.name()), "Failed", "Error: ImagePullBackOff"));
    }
}
