//! How a restarted kubelet recovers the planner's state: from a checkpoint, or else from the pod's status and logs.
//! The runtime alone is not enough, because anyone may remove an exited container from it.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1 as api;
use mesolet_pod::PodExt;
use mesolet_runtime::{ContainerId, ContainerState, Exit, SandboxId};
use serde::{Deserialize, Serialize};

use super::container::{ContainerKind, LOST_REASON, Run, TrackedContainer};
use super::resize::Sizes;
use super::step::after;
use super::{Planner, PodTermination, TerminationCause};
use crate::resize::PodResources;
use crate::{Stage, api_pod};

/// This is a stored format: later versions may only add fields.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Checkpoint {
    started: Timestamp,
    next_sandbox_attempt: u32,
    ips: Vec<IpAddr>,
    /// The last two runs of each container, the newest first.
    containers: BTreeMap<String, Vec<SavedRun>>,
    #[serde(rename = "ending")]
    termination: Option<SavedTermination>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    resources: Option<Box<Sizes>>,
}

impl Checkpoint {
    pub(crate) fn allocated_resources(self) -> Option<PodResources> {
        self.resources.map(|sizes| sizes.allocated)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct SavedRun {
    id: String,
    attempt: u32,
    sandbox: String,
    created: Timestamp,
    spec_image: String,
    image: String,
    image_id: String,
    backoff_seconds: u64,
    state: SavedState,
    /// Restart the container whatever its exit code.
    replace: bool,
    post_start_due: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    superseded: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum SavedState {
    /// No start was requested.
    Created,
    /// A start was requested, so the container may have run.
    Starting,
    /// The container was running when the checkpoint was saved.
    Running { started: Timestamp },
    /// The fields of [`Exit`].
    Exited { code: i32, reason: String, message: String, started: Option<Timestamp>, finished: Timestamp },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct SavedTermination {
    deadline: Timestamp,
    #[serde(rename = "atOnce")]
    immediate: bool,
    /// `None` if the containers' exit codes decide the phase.
    failure: Option<PodFailure>,
}

/// Why the kubelet ended a pod that had not finished.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct PodFailure {
    pub(super) reason: String,
    pub(super) message: String,
    /// Whether the pod gets the `DisruptionTarget` condition.
    pub(super) disruption: bool,
}

/// The state that an earlier kubelet process left on disk.
#[derive(Clone, Debug)]
pub(crate) enum Recovered {
    Checkpoint(Checkpoint),
    /// There is no checkpoint, as for a pod that mesolet 0.1.0 started. For each container, this holds the attempt
    /// number of its newest log file and when that file was last written.
    Logs(BTreeMap<String, (u32, Timestamp)>),
}

impl Recovered {
    pub(super) fn sizes(&self) -> Option<Sizes> {
        if let Self::Checkpoint(checkpoint) = self { checkpoint.resources.as_deref().cloned() } else { None }
    }
}

impl Planner {
    /// The state that must be on disk before the polled actions are performed or the status is reported. `None` if
    /// there is nothing to save.
    pub(crate) fn checkpoint(&self) -> Option<Checkpoint> {
        let runs = |container: &TrackedContainer| {
            let runs = container.current.iter().chain(&container.previous).map(SavedRun::of).collect();
            container.current.is_some().then(|| (container.name().to_owned(), runs))
        };
        let containers: BTreeMap<_, _> = self.containers.iter().filter_map(runs).collect();
        let termination = self.termination.as_ref().and_then(|termination| {
            let failure = match &termination.cause {
                TerminationCause::Finished => None,
                TerminationCause::Failed(failure) => Some(failure.clone()),
                // After a restart, the source or admission repeats these causes if they still hold.
                TerminationCause::Removed | TerminationCause::Rejected(_) => return None,
            };
            Some(SavedTermination { deadline: termination.deadline, immediate: termination.immediate, failure })
        });
        let has_begun = self.prepared || !containers.is_empty();
        let resources = self.resize.saved().filter(|_| self.config.from_api_server && has_begun).map(Box::new);
        let is_empty = containers.is_empty() && termination.is_none() && resources.is_none();
        let is_being_removed = self.stage >= Stage::Released && self.removal.is_some();
        let is_needed = !self.awaiting_first_listing && !is_empty && !is_being_removed;
        let Self { started, next_sandbox_attempt, .. } = *self;
        is_needed.then(|| Checkpoint {
            started,
            next_sandbox_attempt,
            ips: self.ips.clone(),
            containers,
            termination,
            resources,
        })
    }

    /// Runs before any input, so that no later cause replaces the saved one.
    pub(super) fn restore_termination(&mut self) {
        let Some(Recovered::Checkpoint(Checkpoint { termination: Some(saved), .. })) = &self.recovered else { return };
        let cause = saved.failure.clone().map_or(TerminationCause::Finished, TerminationCause::Failed);
        self.termination = Some(PodTermination { deadline: saved.deadline, immediate: saved.immediate, cause });
        self.stage = Stage::Stopping;
    }

    /// Merges the checkpoint with the first listing. A saved run that was not listed has been removed.
    pub(super) fn restore(&mut self, checkpoint: Checkpoint, now: Timestamp) {
        let Checkpoint { started, next_sandbox_attempt, ips, mut containers, .. } = checkpoint;
        self.started = self.started.min(started);
        self.next_sandbox_attempt = self.next_sandbox_attempt.max(next_sandbox_attempt);
        if self.ips.is_empty() {
            self.ips = ips;
        }
        let deadline = after(now, self.pod.grace_period());
        for container in &mut self.containers {
            for saved in containers.remove(container.name()).into_iter().flatten() {
                let (id, replace) = (ContainerId(saved.id.clone()), saved.replace);
                container.restore(saved.into_run(), now);
                let message = format!("Stopping container {}", container.name());
                if let Some(run) = container.run_mut(&id).filter(|_| replace) {
                    run.request_stop(deadline, message, true);
                }
            }
        }
    }

    /// Runs after the first listing. `logs` is as in [`Recovered::Logs`].
    pub(super) fn infer_runs(&mut self, logs: &BTreeMap<String, (u32, Timestamp)>, now: Timestamp) {
        // The newest sandbox that existed at `time`, compared in whole seconds because the API keeps no more.
        let sandbox_at = |time: Timestamp| {
            let older = self.sandboxes.iter().filter(|(_, sandbox)| sandbox.created.as_second() <= time.as_second());
            older.max_by_key(|(_, sandbox)| sandbox.attempt).map_or(SandboxId(String::new()), |(id, _)| id.clone())
        };
        let status = self.pod.status.as_ref().filter(|_| self.config.from_api_server);
        for container in &mut self.containers {
            let reported = api_pod::container_statuses(status).find(|status| status.name == container.name());
            // A log file proves a run, because it is created when the container starts.
            let logged = logs.get(container.name());
            let logged = logged.map(|&(attempt, written)| Run::new("", attempt, written, ContainerState::Unknown));
            for run in reported.and_then(reported_run).into_iter().chain(logged) {
                let (sandbox, spec_image) = (sandbox_at(run.created), container.spec_image().to_owned());
                container.restore(Run { sandbox, spec_image, ..run }, now);
            }
        }
        self.complete_lost_init_containers();
    }

    /// A lost init container must have succeeded if a later container ran in the same sandbox.
    fn complete_lost_init_containers(&mut self) {
        let mut later_sandboxes = Vec::new();
        for container in self.containers.iter_mut().rev().filter(|it| it.kind != ContainerKind::Ephemeral) {
            let Some(run) = &mut container.current else { continue };
            if let ContainerState::Exited(exit) = &mut run.state
                && container.kind == ContainerKind::Init
                && exit.reason == LOST_REASON
                && later_sandboxes.contains(&run.sandbox)
            {
                let reason = "Completed".to_owned();
                *exit = Exit { code: 0, reason, message: String::new(), finished: run.created, started: exit.started };
            }
            later_sandboxes.push(run.sandbox.clone());
        }
    }
}

impl TrackedContainer {
    /// Merges a run that an earlier kubelet process knew with the runs that the runtime has.
    fn restore(&mut self, mut saved: Run, now: Timestamp) {
        // After a downgrade, a version without checkpoints may have restarted the count of attempts from zero.
        let is_outdated = self.current.as_ref().is_some_and(|run| run.exit().is_none() && run.attempt < saved.attempt);
        if let Some(listed) = self.run_mut(&saved.id) {
            (listed.unconfirmed_starts, listed.post_start_due) = (saved.unconfirmed_starts, saved.post_start_due);
            listed.superseded = saved.superseded;
            if saved.exit().is_some() && listed.exit().is_some() {
                listed.state = saved.state;
            }
        } else if saved.may_have_run() && !is_outdated {
            saved.mark_lost(now);
            self.insert(saved);
        }
    }
}

impl SavedRun {
    fn of(run: &Run) -> Self {
        let state = match run.state.clone() {
            _ if !run.may_have_run() => SavedState::Created,
            ContainerState::Created | ContainerState::Unknown => SavedState::Starting,
            ContainerState::Running { started } => SavedState::Running { started },
            ContainerState::Exited(Exit { code, reason, message, started, finished }) => {
                SavedState::Exited { code, reason, message, started, finished }
            }
        };
        Self {
            id: run.id.0.clone(),
            attempt: run.attempt,
            sandbox: run.sandbox.0.clone(),
            created: run.created,
            spec_image: run.spec_image.clone(),
            image: run.image.clone(),
            image_id: run.image_id.clone(),
            backoff_seconds: run.backoff.as_secs(),
            state,
            replace: run.must_restart(),
            post_start_due: run.post_start_due,
            superseded: run.superseded,
        }
    }

    fn into_run(self) -> Run {
        let unconfirmed_starts = u32::from(self.state == SavedState::Starting);
        let state = match self.state {
            SavedState::Created | SavedState::Starting => ContainerState::Created,
            SavedState::Running { started } => ContainerState::Running { started },
            SavedState::Exited { code, reason, message, started, finished } => {
                ContainerState::Exited(Exit { code, reason, message, started, finished })
            }
        };
        Run {
            sandbox: SandboxId(self.sandbox),
            spec_image: self.spec_image,
            image: self.image,
            image_id: self.image_id,
            backoff: Duration::from_secs(self.backoff_seconds),
            unconfirmed_starts,
            post_start_due: self.post_start_due,
            superseded: self.superseded,
            ..Run::new(&self.id, self.attempt, self.created, state)
        }
    }
}

/// The run that the `containerID` and `restartCount` of a container's status describe.
fn reported_run(status: &api::ContainerStatus) -> Option<Run> {
    let (_, id) = status.container_id.as_ref()?.split_once("://")?;
    let state = status.state.as_ref().filter(|state| state.waiting.is_none()).or(status.last_state.as_ref())?;
    let (created, state) = match (&state.running, &state.terminated) {
        (Some(running), _) => {
            let started = running.started_at.as_ref()?.0;
            (started, ContainerState::Running { started })
        }
        (None, Some(ended)) if ended.container_id == status.container_id => {
            let started = ended.started_at.as_ref().map(|time| time.0).filter(|time| *time > Timestamp::UNIX_EPOCH);
            let finished = ended.finished_at.as_ref()?.0;
            let (reason, message) = (ended.reason.clone()?, ended.message.clone().unwrap_or_default());
            let exit = Exit { code: ended.exit_code, reason, message, started, finished };
            (started.unwrap_or(finished), ContainerState::Exited(exit))
        }
        _ => return None,
    };
    let run = Run::new(id, status.restart_count.try_into().ok()?, created, state);
    Some(Run { image: status.image.clone(), image_id: status.image_id.clone(), ..run })
}
