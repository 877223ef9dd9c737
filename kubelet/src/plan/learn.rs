//! How each input changes what the planner knows.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use mesolet_pod::{PodExt, RestartPolicy};
use mesolet_podsource::Removal;
use mesolet_runtime::{ContainerId, ContainerState, ContainerStatus, Error, Image, SandboxStatus};

use super::effort::{Effort, Pace, after, warning};
use super::slot::{Role, Run, Slot};
use super::stop::is_active;
use super::{Action, Cause, Hook, Input, Job, Live, Planner, ProbeKind, Recovered, Sandbox, Sighting};
use crate::Stage;
use crate::host::Refusal;
use crate::labels::Mark;

/// How long a failed pull shows its own error before it shows as backing off.
const PULL_ERROR_SHOWN: Duration = Duration::from_secs(3);

impl Planner {
    pub(crate) fn learn(&mut self, input: Input, now: Timestamp) {
        match input {
            Input::Admitted(Ok(())) => self.admitted = true,
            Input::Admitted(Err(refusal)) => self.end(Cause::Refused(refusal), self.pod.grace_period(), now),
            Input::Updated(pod) => self.update(pod),
            Input::ObjectsChanged => self.read_again(),
            Input::ResizeAsked(asked) => self.resize_asked = asked,
            Input::Removed(removal) => self.remove(removal, now),
            Input::Evicted(eviction) => {
                self.fail(Refusal::new("Evicted", eviction.message), eviction.disruption, eviction.grace, now);
            }
            Input::AddressLost(ip) => {
                if self.ips.contains(&ip) && self.sandbox().is_some() {
                    self.sandboxes.values_mut().for_each(|sandbox| sandbox.ready = false);
                    let message = format!("The node's pod CIDR has changed, so {ip} no longer leads to the pod");
                    self.queued.push(warning(None, "PodCIDRChanged", message));
                }
            }
            Input::Doubt => self.in_doubt = true,
            Input::Saw(sighting) => self.see(sighting, now),
            Input::Probed { id, probe, passed } => self.probed(&id, probe, passed, now),
            Input::Listed(sightings) => {
                self.listing.end(sightings.is_some(), Pace::RETRY, now);
                self.in_doubt |= sightings.is_none();
                if let Some(sightings) = sightings {
                    self.listed(sightings, now);
                }
            }
            Input::Prepared(worked) => {
                self.preparing.end(worked, Pace::PATIENT, now);
                self.prepared |= worked;
                self.must_prepare |= !worked;
            }
            Input::RefreshFailed => {
                self.preparing.end(false, Pace::PATIENT, now);
                (self.prepared, self.must_refresh) = (true, true);
            }
            Input::SandboxRan(result) => {
                self.running_sandbox.end(result.is_ok(), Pace::PATIENT, now);
                match result {
                    Ok(sighting) => self.see(sighting, now),
                    Err(error) => {
                        self.in_doubt = true;
                        let message = format!("Failed to create pod sandbox: {error}");
                        self.queued.push(warning(None, "FailedCreatePodSandBox", message));
                    }
                }
            }
            Input::SandboxBegun => (self.running_sandbox, self.head_start) = (Effort::under_way(), true),
            Input::SandboxCalledOff => self.running_sandbox = Effort::default(),
            Input::SandboxRemoved(id, true) => _ = self.sandboxes.remove(&id),
            Input::SandboxStopped(id, worked) | Input::SandboxRemoved(id, worked) => {
                if let Some(sandbox) = self.sandboxes.get_mut(&id) {
                    sandbox.work.end(worked, Pace::RETRY, now);
                    sandbox.ready = false;
                    sandbox.released |= worked;
                }
            }
            Input::Pulled { container, image, result } => self.pulled(&container, &image, result, now),
            Input::Created { container, result } => self.created(&container, result, now),
            Input::Started { container, id, result, seen } => self.start_ended(&container, &id, result, seen, now),
            Input::Discarded(id, worked) => {
                if let Some(slot) = self.slot_running(&id) {
                    slot.launch.end(worked, Pace::RETRY, now);
                    if worked && let Some(run) = slot.run_mut(&id) {
                        run.open_starts = 0;
                    }
                }
                if worked {
                    self.lose_container(&id, now);
                }
            }
            Input::HookEnded { id, hook, passed } => self.hook_ended(&id, hook, passed, now),
            Input::Stopped(id, sighting) => {
                sighting.into_iter().for_each(|sighting| self.see(sighting, now));
                // If it still runs, the call is made again.
                if let Some(stop) = self.slot_running(&id).and_then(|slot| slot.current.as_mut()?.stop.as_mut()) {
                    stop.call.end(false, Pace::RETRY, now);
                    stop.asked = None;
                }
            }
            Input::Released(worked) => self.cleared(worked, Stage::Reclaimed, now),
            Input::Cleared(worked) => self.cleared(worked, Stage::Gone, now),
        }
    }

    fn slot_named(&mut self, name: &str) -> Option<&mut Slot> {
        self.slots.iter_mut().find(|slot| slot.name() == name)
    }

    fn slot_running(&mut self, id: &ContainerId) -> Option<&mut Slot> {
        self.slots.iter_mut().find(|slot| slot.current.as_ref().is_some_and(|run| run.id == *id))
    }

    fn update(&mut self, pod: Arc<Pod>) {
        for slot in &mut self.slots {
            let Some(spec) = pod.all_containers().find(|spec| spec.name == slot.name()) else { continue };
            if spec.image != slot.spec.image {
                if slot.pull.busy() {
                    self.queued.push(Action::Cancel { container: spec.name.clone(), job: Job::Pull });
                }
                (slot.pull, slot.image, slot.waiting, slot.show_pull_backoff) = (Effort::default(), None, None, None);
            }
            slot.spec = spec.clone();
        }
        let before = std::mem::replace(&mut self.pod, pod);
        let (old, new) = (&before.metadata, &self.pod.metadata);
        // Most versions differ only in the status that was written from here.
        if before.spec != self.pod.spec || old.labels != new.labels || old.annotations != new.annotations {
            self.add_ephemeral_slots();
            self.read_again();
        }
    }

    fn read_again(&mut self) {
        self.must_prepare = true;
        self.preparing.hurry();
        self.slots.iter_mut().for_each(|slot| slot.launch.hurry());
    }

    fn remove(&mut self, removal: Removal, now: Timestamp) {
        self.end(Cause::Removed, removal.grace.unwrap_or(self.pod.grace_period()), now);
        self.removal.get_or_insert(removal);
    }

    fn cleared(&mut self, worked: bool, stage: Stage, now: Timestamp) {
        self.clearing.end(worked, Pace::RETRY, now);
        if worked {
            self.stage = stage;
        }
    }

    fn listed(&mut self, sightings: Vec<Sighting>, now: Timestamp) {
        let logs_are_own = !self.surroundings.under_mesos || !sightings.is_empty();
        sightings.into_iter().for_each(|sighting| self.see(sighting, now));
        let is_first = std::mem::take(&mut self.blind);
        match self.recovered.take() {
            Some(Recovered::Checkpoint(checkpoint)) => self.restore(checkpoint, now),
            Some(Recovered::Logs(logs)) => self.infer_runs(&if logs_are_own { logs } else { <_>::default() }, now),
            None => {}
        }
        // A phase that was final must not go back, even if another listing is due.
        if is_first && self.ending.is_some() && !self.slots.iter().any(is_active) {
            self.stage = Stage::Stopped;
        }
    }

    fn see(&mut self, sighting: Sighting, now: Timestamp) {
        match sighting {
            Sighting::Sandbox(seen) => self.see_sandbox(seen.0, seen.1),
            Sighting::Container(seen) => self.see_container(seen.0, seen.1),
            Sighting::Missing(Live::Container(id)) => self.lose_container(&id, now),
            Sighting::Missing(Live::Sandbox(id)) => {
                self.sandboxes.entry(id).and_modify(|sandbox| sandbox.ready = false);
            }
        }
    }

    fn see_sandbox(&mut self, mark: Mark, status: SandboxStatus) {
        self.started = self.started.min(mark.pod_started);
        self.next_sandbox_attempt = self.next_sandbox_attempt.max(mark.attempt.saturating_add(1));
        let (attempt, created) = (mark.attempt, status.created);
        let fresh = Sandbox { attempt, created, ready: true, released: false, work: Effort::default() };
        self.sandboxes.entry(status.id.clone()).or_insert(fresh).ready &= status.ready;
        if self.sandbox() == Some(&status.id) {
            self.ips = if self.pod.uses_host_network() { vec![self.surroundings.node_ip] } else { status.ips };
        }
    }

    /// Answers arrive in any order, so a run's state only ever moves forward.
    fn see_container(&mut self, mark: Mark, status: ContainerStatus) {
        self.started = self.started.min(mark.pod_started);
        let Some(container) = mark.container else { return };
        // A restart of the kubelet must not take a pod out of its Services.
        let stored =
            self.pod.status.iter().flat_map(|pod| pod.init_container_statuses.iter().chain(&pod.container_statuses));
        let stored = stored.flatten().find(|it| it.container_id.as_ref().is_some_and(|id| id.ends_with(&status.id.0)));
        let (passed_startup, passed_readiness) =
            stored.map_or((false, false), |it| (it.started == Some(true), it.ready));
        let Some(slot) = self.slot_named(&container.name) else { return };
        if let Some(run) = slot.run_mut(&status.id) {
            let was_created = run.state == ContainerState::Created;
            if progress(&status.state) > progress(&run.state) {
                run.state = status.state;
            }
            // A start that got no answer has worked after all.
            if was_created && run.has_started() {
                slot.waiting = None;
            }
            return;
        }
        slot.insert(Run {
            spec_image: container.image,
            image: status.image,
            image_id: status.image_id,
            backoff: container.backoff,
            passed_startup,
            passed_readiness,
            ..Run::new(status.id, mark.attempt, container.sandbox, status.created, status.state)
        });
    }

    fn lose_container(&mut self, id: &ContainerId, now: Timestamp) {
        let Some(slot) = self.slot_running(id) else { return };
        let Some(run) = &mut slot.current else { return };
        // The answer to the call under way will tell whether it ran.
        if run.state == ContainerState::Created && slot.launch.busy() {
            return;
        }
        if run.may_have_run() {
            run.lose(now);
        } else {
            slot.current = slot.previous.take();
        }
    }

    fn pulled(&mut self, container: &str, image: &str, result: Result<Image, Refusal>, now: Timestamp) {
        let Some(slot) = self.slot_named(container).filter(|slot| slot.pull.busy() && slot.spec_image() == image)
        else {
            return;
        };
        let backs_off = result.as_ref().is_err_and(|refusal| refusal.reason == "ErrImagePull");
        slot.pull.end(result.is_ok(), if backs_off { Pace::PULL } else { Pace::PATIENT }, now);
        slot.show_pull_backoff = backs_off.then(|| after(now, PULL_ERROR_SHOWN));
        match result {
            Ok(image) => slot.image = Some(image),
            Err(refusal) => {
                let event = warning(Some(container), "Failed", format!("Error: {}", refusal.reason));
                slot.waiting = Some(refusal);
                self.queued.push(event);
            }
        }
    }

    fn created(&mut self, container: &str, result: Result<Sighting, Refusal>, now: Timestamp) {
        let error = result.map(|made| self.see(made, now)).err();
        let goes_on = error.is_none() && self.ending.is_none();
        let Some(slot) = self.slot_named(container) else { return };
        if goes_on {
            let start = slot.start();
            self.queued.extend(start);
        } else {
            slot.launch.end(error.is_none(), Pace::PATIENT, now);
            self.launch_ended(container, error);
        }
    }

    fn start_ended(
        &mut self,
        container: &str,
        id: &ContainerId,
        result: Result<(), Error>,
        seen: Option<Sighting>,
        now: Timestamp,
    ) {
        let Some(slot) = self.slot_named(container) else { return };
        if let (Err(Error::Failed(_)), Some(run)) = (&result, slot.run_mut(id)) {
            run.open_starts = run.open_starts.saturating_sub(1);
        }
        slot.launch.end(result.is_ok() && seen.is_some(), Pace::PATIENT, now);
        match seen {
            Some(sighting) => self.see(sighting, now),
            None => self.in_doubt = true,
        }
        // It is no error if an earlier call has started it.
        let Some(slot) = self.slot_named(container) else { return };
        let has_started = slot.run_mut(id).is_some_and(|run| run.has_started());
        let error = result.err().filter(|_| !has_started);
        self.launch_ended(container, error.map(|error| Refusal::new("RunContainerError", error.to_string())));
    }

    fn launch_ended(&mut self, container: &str, error: Option<Refusal>) {
        if let Some(error) = &error {
            // A call that got no answer may have worked.
            self.in_doubt |= error.reason != "CreateContainerConfigError";
            self.queued.push(warning(Some(container), "Failed", format!("Error: {}", error.message)));
        }
        if let Some(slot) = self.slot_named(container) {
            slot.waiting = error;
        }
    }

    fn hook_ended(&mut self, id: &ContainerId, hook: Hook, passed: bool, now: Timestamp) {
        let deadline = after(now, self.pod.grace_period());
        let Some(slot) = self.slot_running(id) else { return };
        let name = slot.name().to_owned();
        let Some(run) = slot.current.as_mut().filter(|run| run.hook == Some(hook)) else { return };
        run.hook = None;
        // The hook's own output may hold secrets, so events leave it out.
        let event = match hook {
            _ if passed => return,
            Hook::PreStop => warning(Some(&name), "FailedPreStopHook", "PreStopHook failed"),
            Hook::PostStart => {
                run.order_stop(deadline, "FailedPostStartHook".to_owned(), false);
                run.hook = Some(Hook::PostStart);
                slot.waiting = Some(Refusal::new("PostStartHookError", "PostStartHook failed"));
                warning(Some(&name), "FailedPostStartHook", "PostStartHook failed")
            }
        };
        self.queued.push(event);
    }

    fn probed(&mut self, id: &ContainerId, probe: ProbeKind, passed: bool, now: Timestamp) {
        let (policy, pod_grace, ending) = (self.pod.restart_policy(), self.pod.grace_period(), self.ending.is_some());
        let Some(slot) = self.slot_running(id) else { return };
        let Some(run) = slot.current.as_mut().filter(|run| run.running_since().is_some()) else { return };
        let (word, spec) = match probe {
            ProbeKind::Readiness => return run.passed_readiness = passed,
            ProbeKind::Startup if passed => return run.passed_startup = true,
            _ if passed || ending => return,
            ProbeKind::Startup => ("startup", &slot.spec.startup_probe),
            ProbeKind::Liveness => ("liveness", &slot.spec.liveness_probe),
        };
        let own_grace = spec.as_ref().and_then(|spec| u64::try_from(spec.termination_grace_period_seconds?).ok());
        let replace = policy != RestartPolicy::Never || slot.role == Role::Sidecar;
        let (noun, outlook) = match slot.role {
            Role::Sidecar => ("Init container", ""),
            _ => ("Container", if replace { ", will be restarted" } else { "" }),
        };
        let why = format!("{noun} {} failed {word} probe{outlook}", slot.spec.name);
        run.order_stop(after(now, own_grace.map_or(pod_grace, Duration::from_secs)), why, replace);
    }
}

fn progress(state: &ContainerState) -> u8 {
    match state {
        ContainerState::Created => 0,
        ContainerState::Running { .. } => 1,
        ContainerState::Unknown => 2,
        ContainerState::Exited(_) => 3,
    }
}
