//! How each input changes what the planner knows.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use mesolet_pod::{PodExt, RestartPolicy};
use mesolet_podsource::Removal;
use mesolet_runtime::{ContainerId, ContainerState, ContainerStatus, Exit, Image, SandboxStatus};

use super::effort::{Effort, Pace, after, warning};
use super::slot::{Role, Run, Slot};
use super::{Action, Cause, Hook, Input, Job, Live, Planner, ProbeKind, Sandbox, Sighting};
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
                let why = Refusal::new("Evicted", eviction.message);
                self.end(Cause::Failed { why, disruption: eviction.disruption }, eviction.grace, now);
            }
            Input::Doubt => self.in_doubt = true,
            Input::Saw(sighting) => self.see(sighting, now),
            Input::Probed { id, probe, passed } => self.probed(&id, probe, passed, now),
            Input::Listed(sightings) => {
                self.listing.end(sightings.is_some(), Pace::RETRY, now);
                self.in_doubt |= sightings.is_none();
                self.blind &= sightings.is_none();
                sightings.into_iter().flatten().for_each(|sighting| self.see(sighting, now));
            }
            Input::Prepared(worked) => {
                self.preparing.end(worked, Pace::PATIENT, now);
                self.prepared |= worked;
                self.must_prepare |= !worked;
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
            Input::Launched { container, made, error } => self.launched(&container, made, error, now),
            Input::Discarded(id, worked) => {
                if let Some(slot) = self.slot_running(&id) {
                    slot.launch.end(worked, Pace::RETRY, now);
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
        let fresh = Sandbox { attempt: mark.attempt, ready: true, released: false, work: Effort::default() };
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
        if let Some(run) = slot.current.iter_mut().chain(&mut slot.previous).find(|run| run.id == status.id) {
            if progress(&status.state) > progress(&run.state) {
                run.state = status.state;
            }
            return;
        }
        let run = Run {
            id: status.id,
            attempt: mark.attempt,
            sandbox: container.sandbox,
            created: status.created,
            spec_image: container.image,
            image: status.image,
            image_id: status.image_id,
            backoff: container.backoff,
            state: status.state,
            hook: None,
            probing: false,
            passed_startup,
            passed_readiness,
            stop: None,
        };
        let is_newer = |known: &Option<Run>| known.as_ref().is_none_or(|known| known.attempt < run.attempt);
        if is_newer(&slot.current) {
            slot.previous = slot.current.replace(run);
        } else if is_newer(&slot.previous) && slot.current.as_ref().is_some_and(|new| new.attempt > run.attempt) {
            slot.previous = Some(run);
        }
    }

    fn lose_container(&mut self, id: &ContainerId, now: Timestamp) {
        let Some(slot) = self.slot_running(id) else { return };
        let Some(run) = &mut slot.current else { return };
        let started = match run.state {
            ContainerState::Exited(_) => return,
            ContainerState::Created => return slot.current = slot.previous.take(),
            ContainerState::Running { started } => Some(started),
            ContainerState::Unknown => None,
        };
        let (reason, message) =
            ("ContainerStatusUnknown".to_owned(), "The container was removed while it ran".to_owned());
        run.state = ContainerState::Exited(Exit { code: 137, reason, message, started, finished: now });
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

    fn launched(&mut self, container: &str, made: Option<Sighting>, error: Option<Refusal>, now: Timestamp) {
        made.into_iter().for_each(|sighting| self.see(sighting, now));
        if let Some(error) = &error {
            // A call that got no answer may have worked.
            self.in_doubt |= error.reason != "CreateContainerConfigError";
            self.queued.push(warning(Some(container), "Failed", format!("Error: {}", error.message)));
        }
        let Some(slot) = self.slots.iter_mut().find(|slot| slot.name() == container) else { return };
        slot.launch.end(error.is_none(), Pace::PATIENT, now);
        let wants_hook = error.is_none() && Hook::PostStart.of(&slot.spec).is_some() && self.ending.is_none();
        slot.waiting = error;
        if let Some(run) = slot.current.as_mut().filter(|run| wants_hook && run.running_since().is_some()) {
            run.hook = Some(Hook::PostStart);
            let (container, id) = (container.to_owned(), run.id.clone());
            self.queued.push(Action::RunHook { container, id, hook: Hook::PostStart });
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
