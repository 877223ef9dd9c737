//! How each input changes the planner's state.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use mesolet_pod::{PodExt, RestartPolicy};
use mesolet_runtime::{ContainerId, ContainerState, ContainerStatus, Error, Image, SandboxStatus};

use super::container::ContainerKind::Sidecar;
use super::container::{Run, TrackedContainer};
use super::step::{RetryPolicy, RetryState, after};
use super::stop::is_active;
use super::{
    Action, Hook, Input, Observation, Operation, Planner, ProbeKind, Recovered, RuntimeId, Sandbox, TerminationCause,
};
use crate::labels::ContainerLabels;
use crate::pod_error::{PodError, Reason};
use crate::{Stage, api_pod};

/// How long the status shows `ErrImagePull` before it changes to `ImagePullBackOff`.
const PULL_ERROR_SHOWN: Duration = Duration::from_secs(3);

impl Planner {
    pub(crate) fn handle_input(&mut self, input: Input, now: Timestamp) {
        match input {
            Input::Admitted(Ok(())) => self.admitted = true,
            Input::Admitted(Err(error)) => {
                self.terminate(TerminationCause::Rejected(error), self.pod.grace_period(), now)
            }
            Input::Updated(pod) => self.handle_update(pod),
            Input::ObjectsChanged => self.prepare_again(),
            Input::ResizePending(pending) => self.handle_resize_pending(pending, now),
            Input::Resized(resized) => self.handle_resized(*resized, now),
            Input::Removed(removal) => {
                self.terminate(TerminationCause::Removed, removal.grace.unwrap_or(self.pod.grace_period()), now);
                self.removal.get_or_insert(removal);
            }
            Input::Evicted(eviction) => {
                self.fail(PodError::new(eviction.reason, eviction.message), eviction.disruption, eviction.grace, now);
            }
            Input::AddressLost(ip) if !self.ips.contains(&ip) || self.ready_sandbox().is_none() => {}
            Input::AddressLost(ip) => {
                self.sandboxes.values_mut().for_each(|sandbox| sandbox.ready = false);
                let message = format!("The node's pod CIDR has changed, so {ip} no longer leads to the pod");
                self.queued.push(Action::warning(None, "PodCIDRChanged", message));
            }
            Input::RelistNeeded => self.needs_relist = true,
            Input::Observed(observation) => self.observe(observation, now),
            Input::Probed { id, probe, passed } => self.handle_probed(&id, probe, passed, now),
            Input::Listed(Some(observations)) => self.handle_listed(observations, now),
            Input::Listed(None) => {
                self.listing.end(false, RetryPolicy::NODE_FAILURE, now);
                self.needs_relist = true;
            }
            Input::Prepared { succeeded } => {
                self.preparation.end(succeeded, RetryPolicy::POD_FAILURE, now);
                self.prepared |= succeeded;
                self.needs_prepare |= !succeeded;
            }
            Input::VolumeRefreshFailed => {
                self.preparation.end(false, RetryPolicy::POD_FAILURE, now);
                (self.prepared, self.needs_volume_refresh) = (true, true);
            }
            Input::SandboxRan(Ok(observation)) => {
                self.sandbox_creation.end(true, RetryPolicy::POD_FAILURE, now);
                self.observe(observation, now);
            }
            Input::SandboxRan(Err(error)) => {
                self.sandbox_creation.end(false, RetryPolicy::POD_FAILURE, now);
                self.needs_relist = true;
                let message = format!("Failed to create pod sandbox: {error}");
                self.queued.push(Action::warning(None, error.reason.as_str(), message));
            }
            Input::EarlySandboxStarted => (self.sandbox_creation.in_progress, self.has_early_sandbox) = (true, true),
            Input::SandboxCancelled => self.sandbox_creation = RetryState::default(),
            Input::SandboxRemoved { id, succeeded: true } => _ = self.sandboxes.remove(&id),
            Input::SandboxStopped { id, succeeded } | Input::SandboxRemoved { id, succeeded } => {
                let Some(sandbox) = self.sandboxes.get_mut(&id) else { return };
                sandbox.teardown.end(succeeded, RetryPolicy::NODE_FAILURE, now);
                sandbox.ready = false;
                sandbox.stopped |= succeeded;
            }
            Input::Pulled { container, spec_image, result } => self.handle_pulled(&container, &spec_image, result, now),
            Input::Created { container, result } => self.handle_created(&container, result, now),
            Input::Started { container: name, id, result, observed } => {
                let Some(container) = self.container_named(&name) else { return };
                if let (Err(Error::Failed(_)), Some(run)) = (&result, container.run_mut(&id)) {
                    run.unconfirmed_starts = run.unconfirmed_starts.saturating_sub(1);
                }
                container.creation.end(result.is_ok() && observed.is_some(), RetryPolicy::POD_FAILURE, now);
                match observed {
                    Some(observation) => self.observe(observation, now),
                    None => self.needs_relist = true,
                }
                // The error does not count if an earlier call has started the container.
                let run = self.container_named(&name).and_then(|container| container.run_mut(&id));
                let error = result.err().filter(|_| !run.is_some_and(|run| run.has_started()));
                self.set_start_error(&name, error.map(|error| PodError::new(Reason::RunContainerError, error)));
            }
            Input::Discarded { id, succeeded } => {
                let Some(container) = self.container_by_id(&id) else { return };
                container.creation.end(succeeded, RetryPolicy::NODE_FAILURE, now);
                if succeeded && let Some(run) = container.run_mut(&id) {
                    run.unconfirmed_starts = 0;
                    self.handle_missing_container(&id, now);
                }
            }
            Input::HookEnded { id, hook, succeeded } => self.handle_hook_ended(&id, hook, succeeded, now),
            Input::Stopped { id, observed } => {
                if let Some(observation) = observed {
                    self.observe(observation, now);
                }
                // If the container is still running, the stop call is retried.
                if let Some(stop) = self.container_by_id(&id).and_then(|it| it.current.as_mut()?.stop.as_mut()) {
                    stop.call.end(false, RetryPolicy::NODE_FAILURE, now);
                    stop.kill_at = None;
                }
            }
            Input::Released { succeeded } => self.handle_cleanup(succeeded, Stage::Released, now),
            Input::CleanedUp { succeeded } => self.handle_cleanup(succeeded, Stage::Gone, now),
        }
    }

    fn container_named(&mut self, name: &str) -> Option<&mut TrackedContainer> {
        self.containers.iter_mut().find(|it| it.name() == name)
    }

    /// The container whose current run has this ID.
    fn container_by_id(&mut self, id: &ContainerId) -> Option<&mut TrackedContainer> {
        self.containers.iter_mut().find(|it| it.current.as_ref().is_some_and(|run| run.id == *id))
    }

    fn handle_update(&mut self, pod: Arc<Pod>) {
        for container in &mut self.containers {
            let Some(spec) = pod.all_containers().find(|spec| spec.name == container.name()) else { continue };
            if spec.image != container.spec.image {
                if container.pull.in_progress {
                    self.queued.push(Action::Cancel { container: spec.name.clone(), operation: Operation::Pull });
                }
                (container.pull, container.image, container.waiting, container.show_pull_backoff) =
                    (RetryState::default(), None, None, None);
            }
            container.spec = spec.clone();
        }
        let before = std::mem::replace(&mut self.pod, pod);
        let (old, new) = (&before.metadata, &self.pod.metadata);
        // Most updates only echo the status that this kubelet wrote.
        if before.spec != self.pod.spec || old.labels != new.labels || old.annotations != new.annotations {
            self.add_ephemeral_containers();
            self.handle_allocation();
            self.prepare_again();
        }
    }

    fn prepare_again(&mut self) {
        self.needs_prepare = true;
        self.preparation.skip_backoff();
        self.containers.iter_mut().for_each(|it| it.creation.skip_backoff());
    }

    fn handle_cleanup(&mut self, succeeded: bool, stage: Stage, now: Timestamp) {
        self.cleanup.end(succeeded, RetryPolicy::NODE_FAILURE, now);
        if succeeded {
            self.stage = stage;
        }
    }

    fn handle_listed(&mut self, observations: Vec<Observation>, now: Timestamp) {
        self.listing.end(true, RetryPolicy::NODE_FAILURE, now);
        let trust_logs = self.config.trust_logs_without_containers || !observations.is_empty();
        for observation in observations {
            self.observe(observation, now);
        }
        let is_first = std::mem::take(&mut self.awaiting_first_listing);
        match self.recovered.take() {
            Some(Recovered::Checkpoint(checkpoint)) => self.restore(checkpoint, now),
            Some(Recovered::Logs(logs)) => self.infer_runs(&if trust_logs { logs } else { <_>::default() }, now),
            None => {}
        }
        // A terminal phase must not go back to running, even if another listing is due.
        if is_first && self.termination.is_some() && !self.containers.iter().any(is_active) {
            self.stage = Stage::Stopped;
        }
    }

    fn observe(&mut self, observation: Observation, now: Timestamp) {
        match observation {
            Observation::Sandbox(observed) => self.observe_sandbox(observed.0, observed.1),
            Observation::Container(observed) => self.observe_container(observed.0, observed.1),
            Observation::Missing(RuntimeId::Container(id)) => self.handle_missing_container(&id, now),
            Observation::Missing(RuntimeId::Sandbox(id)) => {
                self.sandboxes.entry(id).and_modify(|sandbox| sandbox.ready = false);
            }
        }
    }

    fn observe_sandbox(&mut self, labels: ContainerLabels, status: SandboxStatus) {
        self.started = self.started.min(labels.pod_started);
        self.next_sandbox_attempt = self.next_sandbox_attempt.max(labels.attempt.saturating_add(1));
        let (attempt, created) = (labels.attempt, status.created);
        let new = Sandbox { attempt, created, ready: true, stopped: false, teardown: RetryState::default() };
        self.sandboxes.entry(status.id.clone()).or_insert(new).ready &= status.ready;
        if self.ready_sandbox() == Some(&status.id) {
            self.ips = if self.pod.uses_host_network() { self.config.node_ips.clone() } else { status.ips };
        }
    }

    /// Results arrive in any order, so a run's state only moves forward.
    fn observe_container(&mut self, labels: ContainerLabels, status: ContainerStatus) {
        self.started = self.started.min(labels.pod_started);
        let Some(run_labels) = labels.run else { return };
        // Keep the stored status's probe results, so that a kubelet restart does not take the pod out of its Services.
        let stored = api_pod::container_statuses(self.pod.status.as_ref())
            .find(|it| it.container_id.as_ref().is_some_and(|id| id.ends_with(&status.id.0)))
            .map(|it| (it.started == Some(true), it.ready));
        let (passed_startup, passed_readiness) = stored.unwrap_or_default();
        let Some(container) = self.container_named(&run_labels.container) else { return };
        if let Some(run) = container.run_mut(&status.id) {
            let was_created = run.state == ContainerState::Created;
            if status.state != ContainerState::Created {
                run.security = status.security;
            }
            if state_rank(&status.state) > state_rank(&run.state) {
                run.state = status.state;
            }
            // A start call that got no answer has succeeded after all.
            if was_created && run.has_started() {
                container.waiting = None;
            }
            return;
        }
        container.insert(Run {
            sandbox: run_labels.sandbox,
            spec_image: run_labels.image,
            image: status.image,
            image_id: status.image_id,
            security: status.security,
            backoff: run_labels.backoff,
            passed_startup,
            passed_readiness,
            ..Run::new(&status.id.0, labels.attempt, status.created, status.state)
        });
    }

    fn handle_missing_container(&mut self, id: &ContainerId, now: Timestamp) {
        let Some(container) = self.container_by_id(id) else { return };
        let Some(run) = &mut container.current else { return };
        match run.state {
            // The result of the call in progress will tell whether the container ran.
            ContainerState::Created if container.creation.in_progress => {}
            _ if run.may_have_run() => run.mark_lost(now),
            _ => container.current = container.previous.take(),
        }
    }

    fn handle_pulled(&mut self, name: &str, image: &str, result: Result<Image, PodError>, now: Timestamp) {
        let container = self.container_named(name);
        let Some(container) = container.filter(|it| it.pull.in_progress && it.spec_image() == image) else { return };
        let backs_off = result.as_ref().is_err_and(|error| error.reason == Reason::ErrImagePull);
        container.pull.end(result.is_ok(), if backs_off { RetryPolicy::PULL } else { RetryPolicy::POD_FAILURE }, now);
        container.show_pull_backoff = backs_off.then(|| after(now, PULL_ERROR_SHOWN));
        match result {
            Ok(image) => container.image = Some(image),
            Err(error) => {
                let event = Action::warning(Some(name), "Failed", format!("Error: {}", error.reason.as_str()));
                container.waiting = Some(error);
                self.queued.push(event);
            }
        }
    }

    fn handle_created(&mut self, name: &str, result: Result<Observation, PodError>, now: Timestamp) {
        let error = result.map(|created| self.observe(created, now)).err();
        let should_start = error.is_none() && self.termination.is_none();
        let Some(container) = self.container_named(name) else { return };
        if should_start {
            let start = container.start();
            self.queued.extend(start);
        } else {
            container.creation.end(error.is_none(), RetryPolicy::POD_FAILURE, now);
            self.set_start_error(name, error);
        }
    }

    fn set_start_error(&mut self, name: &str, error: Option<PodError>) {
        if let Some(error) = &error {
            // Unless the runtime was never called, the call may have taken effect despite the error.
            self.needs_relist |= error.reason != Reason::CreateContainerConfigError;
            self.queued.push(Action::warning(Some(name), "Failed", format!("Error: {}", error.message)));
        }
        if let Some(container) = self.container_named(name) {
            container.waiting = error;
        }
    }

    fn handle_hook_ended(&mut self, id: &ContainerId, hook: Hook, succeeded: bool, now: Timestamp) {
        let deadline = after(now, self.pod.grace_period());
        let Some(container) = self.container_by_id(id) else { return };
        let name = container.name().to_owned();
        let Some(run) = container.current.as_mut().filter(|run| run.hook == Some(hook)) else { return };
        run.hook = None;
        // The hook's own output may hold secrets, so events leave it out.
        if !succeeded && hook == Hook::PreStop {
            self.queued.push(Action::warning(Some(&name), "FailedPreStopHook", "PreStopHook failed"));
        } else if !succeeded {
            run.request_stop(deadline, "FailedPostStartHook".to_owned(), false);
            // The hook stays recorded, so that the status never shows the container as running.
            run.hook = Some(Hook::PostStart);
            container.waiting = Some(PodError::new(Reason::PostStartHookError, "PostStartHook failed"));
            self.queued.push(Action::warning(Some(&name), "FailedPostStartHook", "PostStartHook failed"));
        }
    }

    fn handle_probed(&mut self, id: &ContainerId, probe: ProbeKind, passed: bool, now: Timestamp) {
        let (policy, pod_grace) = (self.pod.restart_policy(), self.pod.grace_period());
        let is_terminating = self.termination.is_some();
        let Some(container) = self.container_by_id(id) else { return };
        let Some(run) = container.current.as_mut().filter(|run| run.running_since().is_some()) else { return };
        let (probe_name, spec) = match probe {
            ProbeKind::Readiness => return run.passed_readiness = passed,
            ProbeKind::Startup if passed => return run.passed_startup = true,
            _ if passed || is_terminating => return,
            ProbeKind::Startup => ("startup", &container.spec.startup_probe),
            ProbeKind::Liveness => ("liveness", &container.spec.liveness_probe),
        };
        let own_grace = spec.as_ref().and_then(|spec| u64::try_from(spec.termination_grace_period_seconds?).ok());
        let restart = policy.for_container(&container.spec) != RestartPolicy::Never;
        let (noun, suffix) = match container.kind {
            Sidecar => ("Init container", ""),
            _ => ("Container", if restart { ", will be restarted" } else { "" }),
        };
        let message = format!("{noun} {} failed {probe_name} probe{suffix}", container.spec.name);
        run.request_stop(after(now, own_grace.map_or(pod_grace, Duration::from_secs)), message, restart);
    }
}

/// Orders the states through which a container moves.
fn state_rank(state: &ContainerState) -> u8 {
    match state {
        ContainerState::Created => 0,
        ContainerState::Running { .. } => 1,
        ContainerState::Unknown => 2,
        ContainerState::Exited(_) => 3,
    }
}
