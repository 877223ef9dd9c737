//! A pod's status and its conditions, in the upstream kubelet's wording.

use jiff::Timestamp;
use k8s_openapi::api::core::v1 as api;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use mesolet_pod::{PodExt, QosClass};
use mesolet_runtime::{ContainerState, ContainerUser, Exit};

use super::container::ContainerKind::{self, Ephemeral, Init, Regular, Sidecar};
use super::container::{LOST_REASON, Run, TrackedContainer};
use super::{Planner, TerminationCause};
use crate::Stage;
use crate::pod_error::Reason;

/// The total size of the termination messages of a pod's containers.
const MESSAGE_BUDGET: usize = 12 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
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
            Some(TerminationCause::Rejected(error)) if phase == Phase::Failed => {
                let message = Some(format!("Pod was rejected: {}", error.message));
                return api::PodStatus { reason: Some(error.reason_text().into_owned()), message, ..base };
            }
            Some(TerminationCause::Failed(failure)) => (Some(failure.reason.clone()), Some(failure.message.clone())),
            Some(TerminationCause::Removed) if self.was_disrupted() && phase == Phase::Failed => {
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
        let ips = if self.shows_sandbox() { &self.ips[..] } else { &[] };
        api::PodStatus {
            reason,
            message,
            conditions: Some(self.conditions.clone()),
            host_ips: Some(self.config.node_ips.iter().map(|ip| api::HostIP { ip: ip.to_string() }).collect()),
            host_ip: self.config.node_ips.first().map(ToString::to_string),
            pod_ip: ips.first().map(ToString::to_string),
            pod_ips: some_if_any(ips.iter().map(|ip| api::PodIP { ip: ip.to_string() }).collect()),
            init_container_statuses: some_if_any(statuses(&[Init, Sidecar])),
            ephemeral_container_statuses: some_if_any(statuses(&[Ephemeral])),
            container_statuses: Some(containers),
            ..base
        }
    }

    fn cause(&self) -> Option<&TerminationCause> {
        self.termination.as_ref().map(|termination| &termination.cause)
    }

    /// Whether the pod was removed although its API server still wants it. Then even a clean exit is a failure.
    fn was_disrupted(&self) -> bool {
        let wanted = self.config.from_api_server && self.pod.metadata.deletion_timestamp.is_none();
        wanted && self.cause() == Some(&TerminationCause::Removed)
    }

    /// A terminal phase tells others that the pod's resources are free, so it is reported only once no container runs.
    fn phase(&self) -> Phase {
        let mut regular = self.containers.iter().filter(|it| it.kind == Regular);
        if self.stage >= Stage::Stopped {
            let by_exit_codes = matches!(self.cause(), Some(TerminationCause::Finished | TerminationCause::Removed))
                && !self.was_disrupted();
            let succeeded = by_exit_codes && regular.all(|it| it.has_succeeded());
            return if succeeded { Phase::Succeeded } else { Phase::Failed };
        }
        let init_runs = self.containers.iter().any(|it| it.kind == Init && it.live_run().is_some());
        if !init_runs && regular.all(has_run) { Phase::Running } else { Phase::Pending }
    }

    fn container_status(&self, container: &TrackedContainer) -> api::ContainerStatus {
        let shown = container.last_started();
        let ended = |run: &Run| run.exit().map(|exit| self.terminated(run, exit));
        let previous = container.previous.as_ref().filter(|run| shown.is_some_and(|shown| shown.id != run.id));
        // The API server lets no container leave a terminated state that the restart policy makes final.
        let is_final = container.kind != Init && container.is_finished(self.pod.restart_policy());
        let may_restart = !is_final && self.termination.is_none();
        let will_restart = may_restart && (shown.is_some_and(Run::must_restart) || container.waiting.is_some());
        let (state, last_run) = match shown {
            Some(run) if run.exit().is_some() && !will_restart => (ended(run), previous),
            Some(run) if run.exit().is_some() => (Some(self.waiting(container)), shown),
            Some(run) if run.running_since().is_some() => {
                let running = Some(api::ContainerStateRunning { started_at: run.running_since().map(time) });
                (Some(api::ContainerState { running, ..Default::default() }), previous)
            }
            None if self.stage >= Stage::Stopped && self.was_next_to_start(container) => {
                (Some(lost_state(Some("The container could not be located when the pod was terminated"))), None)
            }
            _ => (Some(self.waiting(container)), previous),
        };
        let image = shown.map(|run| run.image.as_str()).filter(|image| !image.is_empty());
        api::ContainerStatus {
            name: container.name().to_owned(),
            image: image.unwrap_or(container.spec_image()).to_owned(),
            image_id: shown.map(|run| run.image_id.clone()).unwrap_or_default(),
            container_id: shown.and_then(|run| self.container_id(run)),
            restart_count: shown.map_or(0, |run| i32::try_from(run.attempt).unwrap_or(i32::MAX)),
            ready: container.is_ready(),
            started: Some(container.is_started()),
            state,
            last_state: Some(last_run.and_then(ended).unwrap_or_default()),
            allocated_resources: shown.and_then(|_| container.spec.resources.as_ref()?.requests.clone()),
            resources: shown.map(|_| self.resize.actuated(container)),
            volume_mounts: some_if_any(
                container.spec.volume_mounts.iter().flatten().map(|it| mount_status(it, shown)).collect(),
            ),
            user: shown.and_then(|run| run.security.user.as_ref()).map(user_status),
            ..Default::default()
        }
    }

    /// Whether a container that never ran was next to start, so that an ended pod shows it as terminated.
    fn was_next_to_start(&self, container: &TrackedContainer) -> bool {
        let last_run = self.containers.iter().filter_map(TrackedContainer::last_started).max_by_key(|run| run.created);
        if container.kind == Regular {
            return self.blocking_init_container(last_run.map(|run| &run.sandbox)).is_none();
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
            None if unknown => (LOST_REASON, None),
            None if container.current.as_ref().is_some_and(|run| run.superseded) => ("RestartingAllContainers", None),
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

    fn update_conditions(&mut self, phase: Phase, now: Timestamp) {
        let serving = self.containers.iter().filter(|it| matches!(it.kind, Sidecar | Regular));
        let unready = serving.filter(|it| !it.is_ready() || self.ready_sandbox().is_none());
        let ready = match phase {
            Phase::Succeeded => condition(false, Some("PodCompleted"), None),
            Phase::Failed => condition(false, Some("PodFailed"), None),
            _ => true_if_none(unready.map(|it| it.name()).collect(), "ContainersNotReady", "unready"),
        };
        let has_sandbox = self.ready_sandbox().is_some() && self.shows_sandbox() && self.stage < Stage::Stopped;
        let mut conditions = vec![
            ("PodReadyToStartContainers", condition(has_sandbox, None, None)),
            ("Initialized", self.initialized(phase)),
            ("Ready", if ready.status == "True" { self.readiness_gates() } else { ready.clone() }),
            ("ContainersReady", ready),
            ("PodScheduled", condition(true, None, None)),
        ];
        let disruption = match self.cause() {
            Some(TerminationCause::Failed(failure)) if failure.reason == Reason::Preempting.as_str() => {
                Some("Pod was preempted by Kubelet to accommodate a critical pod.")
            }
            Some(TerminationCause::Failed(failure)) if failure.disruption => Some(&*failure.message),
            _ => self.removal.as_ref().filter(|_| phase == Phase::Failed && self.was_disrupted()).map(|it| &*it.reason),
        };
        if let Some(message) = disruption {
            conditions.insert(0, ("DisruptionTarget", condition(true, Some("TerminationByKubelet"), Some(message))));
        }
        if self.can_restart_all() {
            let (reason, message) = ("RestartAllContainersStarted", "container exited with restart policy rule");
            let restarting = self.is_restarting_all().then(|| condition(true, Some(reason), Some(message)));
            conditions.push(("AllContainersRestarting", restarting.unwrap_or_else(|| condition(false, None, None))));
        }
        conditions.extend(self.resize_conditions());
        let observed_generation = self.pod.metadata.generation;
        let complete = |(name, new): (&str, api::PodCondition)| {
            let unchanged = self.conditions.iter().find(|known| known.type_ == name && known.status == new.status);
            let last_transition_time = unchanged.map_or(Some(time(now)), |known| known.last_transition_time.clone());
            let observed_generation = new.observed_generation.or(observed_generation);
            api::PodCondition { type_: name.to_owned(), last_transition_time, observed_generation, ..new }
        };
        self.conditions = conditions.into_iter().map(complete).collect();
    }

    fn initialized(&self, phase: Phase) -> api::PodCondition {
        if phase == Phase::Succeeded {
            return condition(true, Some("PodCompleted"), None);
        }
        let regular_has_run = self.containers.iter().any(|it| it.kind == Regular && has_run(it));
        let incomplete = self.containers.iter().filter(|container| match container.kind {
            Init => !regular_has_run && !container.has_succeeded(),
            Sidecar => !regular_has_run && !container.is_started(),
            Regular | Ephemeral => false,
        });
        true_if_none(incomplete.map(|it| it.name()).collect(), "ContainersNotInitialized", "incomplete")
    }

    fn readiness_gates(&self) -> api::PodCondition {
        let given = self.pod.status.as_ref().and_then(|status| status.conditions.as_deref()).unwrap_or_default();
        let gates = self.pod.pod_spec().readiness_gates.iter().flatten().map(|gate| &gate.condition_type);
        let unmet = gates.filter_map(|gate| match given.iter().find(|it| it.type_ == *gate).map(|it| &it.status) {
            None => Some(format!("corresponding condition of pod readiness gate {gate:?} does not exist.")),
            Some(status) if status == "True" => None,
            Some(status) => Some(format!("the status of pod readiness gate {gate:?} is not \"True\", but {status}")),
        });
        match unmet.collect::<Vec<_>>().join(", ").as_str() {
            "" => condition(true, None, None),
            message => condition(false, Some("ReadinessGatesNotReady"), Some(message)),
        }
    }
}

/// A condition that does not have its type and time yet.
fn condition(is_true: bool, reason: Option<&str>, message: Option<&str>) -> api::PodCondition {
    let (reason, message) = (reason.map(str::to_owned), message.map(str::to_owned));
    api::PodCondition { status: if is_true { "True" } else { "False" }.into(), reason, message, ..Default::default() }
}

/// True if there are no `containers`. Otherwise false, with a message that names them.
fn true_if_none(containers: Vec<&str>, reason: &str, status: &str) -> api::PodCondition {
    let message = format!("containers with {status} status: [{}]", containers.join(" "));
    if containers.is_empty() { condition(true, None, None) } else { condition(false, Some(reason), Some(&message)) }
}

/// Whether the status has ever shown the container as running or exited.
fn has_run(container: &TrackedContainer) -> bool {
    container.runs().any(|run| run.running_since().is_some() || run.exit().is_some())
}

/// The state of a container whose exit was never seen.
pub(crate) fn lost_state(message: Option<&str>) -> api::ContainerState {
    let (reason, message) = (Some(LOST_REASON.to_owned()), message.map(str::to_owned));
    let terminated = Some(api::ContainerStateTerminated { exit_code: 137, reason, message, ..Default::default() });
    api::ContainerState { terminated, ..Default::default() }
}

fn user_status(user: &ContainerUser) -> api::ContainerUser {
    let supplemental_groups = some_if_any(user.supplemental_groups.clone());
    api::ContainerUser { linux: Some(api::LinuxContainerUser { uid: user.uid, gid: user.gid, supplemental_groups }) }
}

fn mount_status(mount: &api::VolumeMount, run: Option<&Run>) -> api::VolumeMountStatus {
    let read_only = mount.read_only.filter(|read_only| *read_only);
    let is_recursive = run.is_some_and(|run| match mount.recursive_read_only.as_deref() {
        Some("IfPossible") => run.security.recursive_read_only,
        mode => mode == Some("Enabled"),
    });
    let recursive_read_only = read_only.map(|_| if is_recursive { "Enabled" } else { "Disabled" }.to_owned());
    let (name, mount_path) = (mount.name.clone(), mount.mount_path.clone());
    api::VolumeMountStatus { name, mount_path, read_only, recursive_read_only }
}

/// Truncates to whole seconds, as the API does.
fn time(time: Timestamp) -> Time {
    Time(Timestamp::from_second(time.as_second()).unwrap_or(time))
}

fn some_if_any<T>(items: Vec<T>) -> Option<Vec<T>> {
    (!items.is_empty()).then_some(items)
}
