//! What is known of one container of the spec, and of its last two runs.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Container;
use mesolet_pod::RestartPolicy;
use mesolet_runtime::{ContainerId, ContainerState, Exit, Image, SandboxId};

use super::effort::{Effort, between};
use super::{Action, Hook};
use crate::host::Refusal;

/// A run that lasts this long clears the container's record of crashes.
const HEALTHY_RUN: Duration = Duration::from_secs(600);

/// The reason of a run whose container was removed before its exit was seen.
pub(super) const LOST: &str = "ContainerStatusUnknown";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Init,
    Sidecar,
    Regular,
    Ephemeral,
}

#[derive(Debug)]
pub(super) struct Slot {
    pub(super) spec: Container,
    pub(super) role: Role,
    /// The container whose processes an ephemeral one sees.
    pub(super) target: Option<String>,
    pub(super) current: Option<Run>,
    pub(super) previous: Option<Run>,
    /// Why no new run has begun.
    pub(super) waiting: Option<Refusal>,
    pub(super) pull: Effort,
    /// When a failed pull begins to be shown as backing off.
    pub(super) show_pull_backoff: Option<Timestamp>,
    /// Ready for the next launch.
    pub(super) image: Option<Image>,
    /// Also busy while a container is discarded.
    pub(super) launch: Effort,
}

#[derive(Debug)]
pub(super) struct Run {
    /// Empty if only its log tells of it.
    pub(super) id: ContainerId,
    pub(super) attempt: u32,
    pub(super) sandbox: SandboxId,
    pub(super) created: Timestamp,
    /// As the pod named it.
    pub(super) spec_image: String,
    /// As the runtime names it.
    pub(super) image: String,
    pub(super) image_id: String,
    pub(super) backoff: Duration,
    pub(super) state: ContainerState,
    /// The calls to start it that were not refused. While it still shows as created, any of them may have run it.
    pub(super) open_starts: u32,
    /// Its `postStart` hook has yet to begin.
    pub(super) post_start_due: bool,
    pub(super) hook: Option<Hook>,
    pub(super) probing: bool,
    pub(super) passed_startup: bool,
    pub(super) passed_readiness: bool,
    pub(super) stop: Option<Stop>,
}

/// The decision to end a run.
#[derive(Debug)]
pub(super) struct Stop {
    pub(super) deadline: Timestamp,
    pub(super) why: String,
    /// Start it again whatever it exits with.
    pub(super) replace: bool,
    /// Whether the event is recorded and the hook begun.
    pub(super) announced: bool,
    /// The deadline with which the runtime was asked.
    pub(super) asked: Option<Timestamp>,
    pub(super) call: Effort,
}

impl Slot {
    pub(super) fn new(spec: &Container, role: Role) -> Self {
        Self {
            spec: spec.clone(),
            role,
            target: None,
            current: None,
            previous: None,
            waiting: None,
            pull: Effort::default(),
            show_pull_backoff: None,
            image: None,
            launch: Effort::default(),
        }
    }

    pub(super) fn name(&self) -> &str {
        &self.spec.name
    }

    pub(super) fn spec_image(&self) -> &str {
        self.spec.image.as_deref().unwrap_or_default()
    }

    pub(super) fn run_mut(&mut self, id: &ContainerId) -> Option<&mut Run> {
        self.current.iter_mut().chain(&mut self.previous).find(|run| run.id == *id)
    }

    /// Keeps it if it is one of the last two.
    pub(super) fn insert(&mut self, run: Run) {
        let is_newer = |known: &Option<Run>| known.as_ref().is_none_or(|known| known.attempt < run.attempt);
        if is_newer(&self.current) {
            self.previous = self.current.replace(run);
        } else if is_newer(&self.previous) && self.current.as_ref().is_some_and(|new| new.attempt > run.attempt) {
            self.previous = Some(run);
        }
    }

    /// The run that shows as created, though a start may be under way or over.
    pub(super) fn starting(&self) -> Option<&Run> {
        self.current.as_ref().filter(|run| run.state == ContainerState::Created && run.open_starts > 0)
    }

    /// For a current run that shows as created.
    pub(super) fn start(&mut self) -> Option<Action> {
        let run = self.current.as_mut()?;
        run.open_starts = run.open_starts.saturating_add(1);
        run.post_start_due = Hook::PostStart.of(&self.spec).is_some();
        Some(Action::Start { container: self.spec.name.clone(), id: run.id.clone() })
    }

    /// The run that has, or may have, a process.
    pub(super) fn alive(&self) -> Option<&Run> {
        self.current
            .as_ref()
            .filter(|run| matches!(run.state, ContainerState::Running { .. } | ContainerState::Unknown))
    }

    /// The newest run that got as far as being started.
    pub(super) fn last_started(&self) -> Option<&Run> {
        self.current.iter().chain(&self.previous).find(|run| run.state != ContainerState::Created)
    }

    pub(super) fn exit(&self) -> Option<&Exit> {
        self.last_started()?.exit()
    }

    pub(super) fn ran_in(&self, sandbox: Option<&SandboxId>) -> bool {
        self.last_started().is_some_and(|run| Some(&run.sandbox) == sandbox)
    }

    pub(super) fn has_succeeded(&self) -> bool {
        self.exit().is_some_and(|exit| exit.code == 0)
    }

    /// Running, and past its `postStart` hook and startup probe.
    pub(super) fn is_started(&self) -> bool {
        let passed = |run: &Run| run.passed_startup || self.spec.startup_probe.is_none();
        self.current.as_ref().is_some_and(|run| run.running_since().is_some() && passed(run))
    }

    pub(super) fn is_ready(&self) -> bool {
        if matches!(self.role, Role::Init | Role::Ephemeral) {
            return self.role == Role::Init && self.has_succeeded();
        }
        let passed = self.current.as_ref().is_some_and(|run| run.passed_readiness);
        self.is_started() && (passed || self.spec.readiness_probe.is_none())
    }

    /// Whether it has exited for good. An init container that succeeded still runs again in a new sandbox.
    pub(super) fn is_done(&self, policy: RestartPolicy) -> bool {
        let Some((run, exit)) = self.last_started().and_then(|run| Some((run, run.exit()?))) else { return false };
        let restarts = match (self.role, policy) {
            (Role::Ephemeral, _) => return true,
            (Role::Sidecar, _) | (Role::Regular, RestartPolicy::Always) => true,
            (_, RestartPolicy::Never) => false,
            _ => exit.code != 0,
        };
        !restarts && !run.stop.as_ref().is_some_and(|stop| stop.replace)
    }

    /// How long after the last run's end the next may begin.
    pub(super) fn restart_wait(&self) -> Duration {
        let Some((run, exit)) = self.last_started().and_then(|run| Some((run, run.exit()?))) else {
            return Duration::ZERO;
        };
        let cleared = between(run.created, exit.finished) > HEALTHY_RUN || run.spec_image != self.spec_image();
        if cleared { Duration::ZERO } else { run.backoff }
    }
}

impl Run {
    pub(super) fn new(
        id: ContainerId,
        attempt: u32,
        sandbox: SandboxId,
        created: Timestamp,
        state: ContainerState,
    ) -> Self {
        Self {
            id,
            attempt,
            sandbox,
            created,
            spec_image: String::new(),
            image: String::new(),
            image_id: String::new(),
            backoff: Duration::ZERO,
            state,
            open_starts: 0,
            post_start_due: false,
            hook: None,
            probing: false,
            passed_startup: false,
            passed_readiness: false,
            stop: None,
        }
    }

    pub(super) fn may_have_run(&self) -> bool {
        self.state != ContainerState::Created || self.open_starts > 0
    }

    /// Whether the runtime shows that its process began.
    pub(super) fn has_started(&self) -> bool {
        self.state != ContainerState::Created && self.exit().is_none_or(|exit| exit.reason != "StartError")
    }

    /// Its container is gone. As upstream, it counts as killed unless its exit is known.
    pub(super) fn lose(&mut self, now: Timestamp) {
        let started = match self.state {
            ContainerState::Exited(_) => return,
            ContainerState::Running { started } => Some(started),
            ContainerState::Created | ContainerState::Unknown => None,
        };
        let (reason, message) = (LOST.to_owned(), "The container was removed before its exit was seen".to_owned());
        self.state = ContainerState::Exited(Exit { code: 137, reason, message, started, finished: now });
    }

    pub(super) fn exit(&self) -> Option<&Exit> {
        match &self.state {
            ContainerState::Exited(exit) => Some(exit),
            _ => None,
        }
    }

    /// `None` while its `postStart` hook runs.
    pub(super) fn running_since(&self) -> Option<Timestamp> {
        match self.state {
            ContainerState::Running { started } if self.hook != Some(Hook::PostStart) => Some(started),
            _ => None,
        }
    }

    /// The first reason to stop stands; a later one can only bring the deadline nearer.
    pub(super) fn order_stop(&mut self, deadline: Timestamp, why: String, replace: bool) {
        let fresh = Stop { deadline, why, replace, announced: false, asked: None, call: Effort::default() };
        let stop = self.stop.get_or_insert(fresh);
        stop.deadline = stop.deadline.min(deadline);
    }
}
