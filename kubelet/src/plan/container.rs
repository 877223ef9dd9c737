//! The planner's state for one container of the pod's spec, and for its last two runs.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Container;
use mesolet_pod::{RestartAction, RestartPolicy};
use mesolet_runtime::{AppliedSecurity, ContainerId, ContainerState, Exit, Image, SandboxId};

use self::ContainerKind::{Ephemeral, Init, Regular, Sidecar};
use super::step::{RetryState, between};
use super::{Action, Hook};
use crate::pod_error::PodError;

/// A run that lasts this long resets the restart back-off.
const BACKOFF_RESET_AFTER: Duration = Duration::from_secs(600);

/// The exit reason of a run whose container was removed before its exit was observed.
pub(super) const LOST_REASON: &str = "ContainerStatusUnknown";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum ContainerKind {
    Init,
    Sidecar,
    #[default]
    Regular,
    Ephemeral,
}

#[derive(Debug, Default)]
pub(super) struct TrackedContainer {
    pub(super) spec: Container,
    pub(super) kind: ContainerKind,
    /// For an ephemeral container, its `targetContainerName`.
    pub(super) target: Option<String>,
    pub(super) current: Option<Run>,
    pub(super) previous: Option<Run>,
    /// Why no new run has begun, as the `waiting` state shows it.
    pub(super) waiting: Option<PodError>,
    pub(super) pull: RetryState,
    /// When the status of a failed pull changes from `ErrImagePull` to `ImagePullBackOff`.
    pub(super) show_pull_backoff: Option<Timestamp>,
    /// The pulled image, until a container is created from it.
    pub(super) image: Option<Image>,
    /// Tracks creating and starting a container, and also discarding one.
    pub(super) creation: RetryState,
}

/// One container in the runtime. Each restart is a new run.
#[derive(Debug)]
pub(super) struct Run {
    /// Empty if the run is known only from its log file.
    pub(super) id: ContainerId,
    pub(super) attempt: u32,
    pub(super) sandbox: SandboxId,
    pub(super) created: Timestamp,
    /// The image as the pod's spec named it.
    pub(super) spec_image: String,
    /// The image as the runtime names it.
    pub(super) image: String,
    pub(super) image_id: String,
    pub(super) security: AppliedSecurity,
    /// How long after this run's exit the next may begin.
    pub(super) backoff: Duration,
    pub(super) state: ContainerState,
    /// The number of start calls that the runtime did not refuse. Any of them may have started the container, even
    /// while the runtime still reports it as created.
    pub(super) unconfirmed_starts: u32,
    /// Its `postStart` hook has yet to begin.
    pub(super) post_start_due: bool,
    pub(super) hook: Option<Hook>,
    pub(super) probing: bool,
    pub(super) passed_startup: bool,
    pub(super) passed_readiness: bool,
    pub(super) stop: Option<StopRequest>,
    /// All of the pod's containers were restarted after this run, so the container counts as not yet run.
    pub(super) superseded: bool,
}

/// The decision to end a run.
#[derive(Debug, Default)]
pub(super) struct StopRequest {
    pub(super) deadline: Timestamp,
    /// The message of the `Killing` event.
    pub(super) message: String,
    /// Restart the container whatever its exit code.
    pub(super) restart: bool,
    /// Whether the `Killing` event is recorded and the `preStop` hook has begun.
    pub(super) begun: bool,
    /// When the stop call in progress will kill the container.
    pub(super) kill_at: Option<Timestamp>,
    pub(super) call: RetryState,
}

impl TrackedContainer {
    pub(super) fn name(&self) -> &str {
        &self.spec.name
    }

    pub(super) fn spec_image(&self) -> &str {
        self.spec.image.as_deref().unwrap_or_default()
    }

    /// Oldest first.
    pub(super) fn runs(&self) -> impl Iterator<Item = &Run> {
        self.previous.iter().chain(&self.current)
    }

    pub(super) fn run_mut(&mut self, id: &ContainerId) -> Option<&mut Run> {
        self.current.iter_mut().chain(&mut self.previous).find(|run| run.id == *id)
    }

    /// Keeps the run only if it is one of the last two.
    pub(super) fn insert(&mut self, run: Run) {
        let is_newer = |known: &Option<Run>| known.as_ref().is_none_or(|known| known.attempt < run.attempt);
        if is_newer(&self.current) {
            self.previous = self.current.replace(run);
        } else if is_newer(&self.previous) && self.current.as_ref().is_some_and(|new| new.attempt > run.attempt) {
            self.previous = Some(run);
        }
    }

    /// The current run, if it shows as created although a start call may have run it.
    pub(super) fn unconfirmed_start(&self) -> Option<&Run> {
        self.current.as_ref().filter(|run| run.state == ContainerState::Created && run.unconfirmed_starts > 0)
    }

    /// Counts a start call for the current run, which shows as created, and returns the action that makes the call.
    pub(super) fn start(&mut self) -> Option<Action> {
        let run = self.current.as_mut()?;
        run.unconfirmed_starts = run.unconfirmed_starts.saturating_add(1);
        run.post_start_due = Hook::PostStart.of(&self.spec).is_some();
        Some(Action::Start { container: self.spec.name.clone(), id: run.id.clone() })
    }

    /// The current run, if it has or may have a process.
    pub(super) fn live_run(&self) -> Option<&Run> {
        self.current.as_ref().filter(|run| run.state != ContainerState::Created && run.exit().is_none())
    }

    /// The newest run that is past the created state.
    pub(super) fn last_started(&self) -> Option<&Run> {
        self.current.iter().chain(&self.previous).find(|run| run.state != ContainerState::Created)
    }

    pub(super) fn exit(&self) -> Option<&Exit> {
        self.last_started()?.exit()
    }

    pub(super) fn ran_in(&self, sandbox: Option<&SandboxId>) -> bool {
        self.last_started().is_some_and(|run| Some(&run.sandbox) == sandbox && !run.superseded)
    }

    pub(super) fn has_succeeded(&self) -> bool {
        self.last_started().is_some_and(|run| !run.superseded && run.exit().is_some_and(|exit| exit.code == 0))
    }

    /// Running, and past its `postStart` hook and startup probe.
    pub(super) fn is_started(&self) -> bool {
        let passed = |run: &Run| run.passed_startup || self.spec.startup_probe.is_none();
        self.current.as_ref().is_some_and(|run| run.running_since().is_some() && passed(run))
    }

    pub(super) fn is_ready(&self) -> bool {
        if matches!(self.kind, Init | Ephemeral) {
            return self.kind == Init && self.has_succeeded();
        }
        let passed = self.current.as_ref().is_some_and(|run| run.passed_readiness);
        self.is_started() && (passed || self.spec.readiness_probe.is_none())
    }

    /// Whether the container has exited and will not be restarted. An init container that succeeded still runs again in
    /// a new sandbox. `policy` is the pod's.
    pub(super) fn is_finished(&self, policy: RestartPolicy) -> bool {
        let Some((run, exit)) = self.last_started().zip(self.exit()) else { return false };
        let restarts = match (self.kind, policy.for_container(&self.spec)) {
            (Ephemeral, _) => return true,
            _ if RestartAction::for_exit(&self.spec, exit.code).is_some() => self.kind != Init || exit.code != 0,
            (Sidecar, _) | (Regular, RestartPolicy::Always) => true,
            (_, RestartPolicy::Never) => false,
            _ => exit.code != 0,
        };
        !restarts && !run.must_restart()
    }

    /// How long after the last run's exit the next may begin.
    pub(super) fn restart_backoff(&self) -> Duration {
        let Some((run, exit)) = self.last_started().zip(self.exit()) else { return Duration::ZERO };
        let is_reset = between(run.created, exit.finished) > BACKOFF_RESET_AFTER || run.spec_image != self.spec_image();
        if is_reset { Duration::ZERO } else { run.backoff }
    }
}

impl Run {
    pub(super) fn new(id: &str, attempt: u32, created: Timestamp, state: ContainerState) -> Self {
        Self {
            id: ContainerId(id.to_owned()),
            attempt,
            sandbox: SandboxId(String::new()),
            created,
            spec_image: String::new(),
            image: String::new(),
            image_id: String::new(),
            security: AppliedSecurity::default(),
            backoff: Duration::ZERO,
            state,
            unconfirmed_starts: 0,
            post_start_due: false,
            hook: None,
            probing: false,
            passed_startup: false,
            passed_readiness: false,
            stop: None,
            superseded: false,
        }
    }

    pub(super) fn may_have_run(&self) -> bool {
        self.state != ContainerState::Created || self.unconfirmed_starts > 0
    }

    pub(super) fn must_restart(&self) -> bool {
        self.superseded || self.stop.as_ref().is_some_and(|stop| stop.restart)
    }

    /// Whether the runtime shows that its process began.
    pub(super) fn has_started(&self) -> bool {
        self.state != ContainerState::Created && self.exit().is_none_or(|exit| exit.reason != "StartError")
    }

    /// Records that the container was removed. As upstream, it counts as killed unless its exit is known.
    pub(super) fn mark_lost(&mut self, now: Timestamp) {
        let started = match self.state {
            ContainerState::Exited(_) => return,
            ContainerState::Running { started } => Some(started),
            ContainerState::Created | ContainerState::Unknown => None,
        };
        let message = "The container was removed before its exit was seen".to_owned();
        let exit = Exit { code: 137, reason: LOST_REASON.to_owned(), message, started, finished: now };
        self.state = ContainerState::Exited(exit);
    }

    pub(super) fn exit(&self) -> Option<&Exit> {
        if let ContainerState::Exited(exit) = &self.state { Some(exit) } else { None }
    }

    /// `None` while the `postStart` hook runs, because the status does not show the container as running until then.
    pub(super) fn running_since(&self) -> Option<Timestamp> {
        let ContainerState::Running { started } = self.state else { return None };
        (self.hook != Some(Hook::PostStart)).then_some(started)
    }

    /// The first request sets the message. A later one can only shorten the deadline.
    pub(super) fn request_stop(&mut self, deadline: Timestamp, message: String, restart: bool) {
        let stop = self.stop.get_or_insert(StopRequest { deadline, message, restart, ..StopRequest::default() });
        stop.deadline = stop.deadline.min(deadline);
    }
}
