//! A pod's status, in the upstream kubelet's wording.

use jiff::Timestamp;
use k8s_openapi::api::core::v1 as api;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use mesolet_pod::{PodExt, QosClass};
use mesolet_runtime::{ContainerState, Exit};

use super::container::ContainerKind::{self, Ephemeral, Init, Regular, Sidecar};
use super::container::{Run, TrackedContainer};
use super::{Cause, Planner};
use crate::Stage;

/// The total size of the termination messages of a pod's containers.
const MESSAGE_BUDGET: usize = 12 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Pending,
    Running,
    Succeeded,
    Failed,
}

impl Planner {
    pub(crate) fn status(&mut self, now: Timestamp) -> api::PodStatus {
        let phase = self.phase();
        let base = api::PodStatus {
            phase: Some(format!("{phase:?}")),
            start_time: Some(time(self.started)),
            qos_class: Some(QosClass::of(&self.pod).to_string()),
            observed_generation: self.pod.metadata.generation,
            ..Default::default()
        };
        let (reason, message) = match self.cause() {
            Some(Cause::Rejected(error)) if phase == Phase::Failed => {
                let message = Some(format!("Pod was rejected: {}", error.message));
                return api::PodStatus { reason: Some(error.reason.as_str().to_owned()), message, ..base };
            }
            Some(Cause::Failed(failure)) => (Some(failure.reason.clone()), Some(failure.message.clone())),
            Some(Cause::Removed) if self.was_disrupted() && phase == Phase::Failed => {
                (Some("Terminated".to_owned()), self.removal.as_ref().map(|removal| removal.reason.clone()))
            }
            _ => (None, None),
        };
        self.update_conditions(phase, now);
        let statuses = |kinds: &[ContainerKind]| {
            let containers = self.containers.iter().filter(|container| kinds.contains(&container.kind));
            containers.map(|container| self.container_status(container)).collect::<Vec<_>>()
        };
        let mut containers = statuses(&[Regular]);
        containers.sort_by(|a, b| a.name.cmp(&b.name));
        let host_ip = self.config.node_ip.to_string();
        let ips = if self.shows_sandbox() { &self.ips[..] } else { &[] };
        let pod_ips: Vec<_> = ips.iter().map(|ip| api::PodIP { ip: ip.to_string() }).collect();
        api::PodStatus {
            reason,
            message,
            conditions: Some(self.conditions.clone()),
            host_ips: Some(vec![api::HostIP { ip: host_ip.clone() }]),
            host_ip: Some(host_ip),
            pod_ip: ips.first().map(ToString::to_string),
            pod_ips: some_if_any(pod_ips),
            init_container_statuses: some_if_any(statuses(&[Init, Sidecar])),
            ephemeral_container_statuses: some_if_any(statuses(&[Ephemeral])),
            container_statuses: Some(containers),
            ..base
        }
    }

    pub(super) fn cause(&self) -> Option<&Cause> {
        self.termination.as_ref().map(|termination| &termination.cause)
    }

    /// Whether the pod was removed although its API server still wants it. Then even a clean exit is a failure.
    pub(super) fn was_disrupted(&self) -> bool {
        let wanted = self.config.from_api_server && self.pod.metadata.deletion_timestamp.is_none();
        wanted && self.cause() == Some(&Cause::Removed)
    }

    /// A terminal phase tells others that the pod's resources are free, so it is reported only once no container runs.
    fn phase(&self) -> Phase {
        let mut regular = self.containers.iter().filter(|it| it.kind == Regular);
        if self.stage >= Stage::Stopped {
            let by_exit_codes = matches!(self.cause(), Some(Cause::Finished | Cause::Removed)) && !self.was_disrupted();
            return if by_exit_codes && regular.all(|it| it.has_succeeded()) {
                Phase::Succeeded
            } else {
                Phase::Failed
            };
        }
        let init_runs = self.containers.iter().any(|it| it.kind == Init && it.alive().is_some());
        if !init_runs && regular.all(has_run) { Phase::Running } else { Phase::Pending }
    }

    fn container_status(&self, container: &TrackedContainer) -> api::ContainerStatus {
        let shown = container.last_started();
        let ended = |run: &Run| run.exit().map(|exit| self.terminated(run, exit));
        let previous =
            container.previous.as_ref().filter(|run| shown.is_some_and(|shown| shown.id != run.id)).and_then(ended);
        let pod_has_stopped = self.stage >= Stage::Stopped;
        // The API server lets no container leave a terminated state that the restart policy makes final.
        let replaced = shown.and_then(|run| run.stop.as_ref()).is_some_and(|stop| stop.replace);
        let is_final = container.kind != Init && container.is_finished(self.pod.restart_policy());
        let will_restart = !is_final && (replaced || container.waiting.is_some());
        let (state, last_state) = match shown {
            Some(run) if run.exit().is_some() && (!will_restart || self.termination.is_some()) => {
                (ended(run), previous)
            }
            Some(run) if run.exit().is_some() => (Some(self.waiting(container)), ended(run)),
            Some(run) if run.running_since().is_some() => {
                let running = Some(api::ContainerStateRunning { started_at: run.running_since().map(time) });
                (Some(api::ContainerState { running, ..Default::default() }), previous)
            }
            None if pod_has_stopped && self.was_next_to_start(container) => (Some(never_ran()), None),
            _ => (Some(self.waiting(container)), previous),
        };
        let image = shown.map(|run| run.image.as_str()).filter(|image| !image.is_empty());
        let resources = container.spec.resources.clone().unwrap_or_default();
        api::ContainerStatus {
            name: container.name().to_owned(),
            image: image.unwrap_or(container.spec_image()).to_owned(),
            image_id: shown.map(|run| run.image_id.clone()).unwrap_or_default(),
            container_id: shown.and_then(|run| self.container_id(run)),
            restart_count: shown.map_or(0, |run| i32::try_from(run.attempt).unwrap_or(i32::MAX)),
            ready: container.is_ready(),
            started: Some(container.is_started()),
            state,
            last_state: Some(last_state.unwrap_or_default()),
            allocated_resources: shown.and(resources.requests.clone()),
            resources: shown.map(|_| resources),
            volume_mounts: some_if_any(container.spec.volume_mounts.iter().flatten().map(mount_status).collect()),
            ..Default::default()
        }
    }

    /// Whether a container that never ran was next to start, so that an ended pod shows it as terminated.
    fn was_next_to_start(&self, container: &TrackedContainer) -> bool {
        let last_run = self.containers.iter().filter_map(TrackedContainer::last_started).max_by_key(|run| run.created);
        if container.kind == Regular {
            return self.is_initialized(last_run.map(|run| &run.sandbox));
        }
        last_run.is_none() && self.containers[0].name() == container.name()
    }

    fn container_id(&self, run: &Run) -> Option<String> {
        (!run.id.0.is_empty()).then(|| format!("{}://{}", self.config.runtime, run.id))
    }

    fn waiting(&self, container: &TrackedContainer) -> api::ContainerState {
        let unknown = container.current.as_ref().is_some_and(|run| run.state == ContainerState::Unknown);
        let (reason, message) = match container.waiting.as_ref().filter(|_| self.stage < Stage::Stopped) {
            Some(error) => (error.reason.as_str(), Some(error.message.clone())),
            None if unknown => ("ContainerStatusUnknown", None),
            None if self.pod.init_containers().is_empty() => ("ContainerCreating", None),
            None => ("PodInitializing", None),
        };
        let waiting = Some(api::ContainerStateWaiting { reason: Some(reason.to_owned()), message });
        api::ContainerState { waiting, ..Default::default() }
    }

    fn terminated(&self, run: &Run, exit: &Exit) -> api::ContainerState {
        let message = &exit.message[..exit.message.floor_char_boundary(MESSAGE_BUDGET / self.containers.len())];
        let terminated = Some(api::ContainerStateTerminated {
            container_id: self.container_id(run),
            exit_code: exit.code,
            reason: Some(exit.reason.clone()),
            message: (!message.is_empty()).then(|| message.to_owned()),
            started_at: Some(time(exit.started.unwrap_or(Timestamp::UNIX_EPOCH))),
            finished_at: Some(time(exit.finished)),
            signal: None,
        });
        api::ContainerState { terminated, ..Default::default() }
    }
}

/// Whether the status has ever shown the container as running or exited.
pub(super) fn has_run(container: &TrackedContainer) -> bool {
    container.runs().any(|run| run.running_since().is_some() || run.exit().is_some())
}

fn never_ran() -> api::ContainerState {
    let terminated = Some(api::ContainerStateTerminated {
        exit_code: 137,
        reason: Some("ContainerStatusUnknown".to_owned()),
        message: Some("The container could not be located when the pod was terminated".to_owned()),
        ..Default::default()
    });
    api::ContainerState { terminated, ..Default::default() }
}

fn mount_status(mount: &api::VolumeMount) -> api::VolumeMountStatus {
    let read_only = mount.read_only.filter(|read_only| *read_only);
    api::VolumeMountStatus {
        name: mount.name.clone(),
        mount_path: mount.mount_path.clone(),
        read_only,
        recursive_read_only: read_only.map(|_| "Disabled".to_owned()),
    }
}

/// The API keeps whole seconds.
pub(super) fn time(time: Timestamp) -> Time {
    Time(Timestamp::from_second(time.as_second()).unwrap_or(time))
}

fn some_if_any<T>(items: Vec<T>) -> Option<Vec<T>> {
    (!items.is_empty()).then_some(items)
}
