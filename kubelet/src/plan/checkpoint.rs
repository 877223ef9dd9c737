//! What the planner keeps on disk, since anyone may remove a dead container from the runtime.
//!
//! This is a stored format: later versions may only add fields.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use jiff::Timestamp;
use mesolet_pod::PodExt;
use mesolet_runtime::{ContainerId, ContainerState, Exit, SandboxId};
use serde::{Deserialize, Serialize};

use super::effort::after;
use super::slot::{Run, Slot};
use super::{Cause, Ending, Planner};
use crate::Stage;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Checkpoint {
    started: Timestamp,
    next_sandbox_attempt: u32,
    ips: Vec<IpAddr>,
    /// The last two runs of each container, the newest first.
    containers: BTreeMap<String, Vec<SavedRun>>,
    ending: Option<SavedEnding>,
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
    /// It is to be started again whatever it exits with.
    replace: bool,
    post_start_due: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum SavedState {
    Created,
    /// It may or may not have run.
    Starting,
    Running {
        started: Timestamp,
    },
    Exited {
        code: i32,
        reason: String,
        message: String,
        started: Option<Timestamp>,
        finished: Timestamp,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct SavedEnding {
    deadline: Timestamp,
    at_once: bool,
    /// `None` if the containers' exit codes decide the phase.
    failure: Option<Failure>,
}

/// Why the kubelet ended a pod that had not finished.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Failure {
    pub(super) reason: String,
    pub(super) message: String,
    pub(super) disruption: bool,
}

/// What an earlier process left on disk.
#[derive(Clone, Debug)]
pub(crate) enum Recovered {
    Checkpoint(Checkpoint),
    /// There is no checkpoint, as for a pod that mesolet 0.1.0 began. This has the attempt of each container's newest
    /// log, and when that was last written.
    Logs(BTreeMap<String, (u32, Timestamp)>),
}

impl Planner {
    /// What must be on disk before the last plan is carried out or the status shown. `None` if there is nothing to keep.
    pub(crate) fn checkpoint(&self) -> Option<Checkpoint> {
        let runs = |slot: &Slot| {
            let runs = slot.current.iter().chain(&slot.previous).map(SavedRun::of).collect();
            slot.current.is_some().then(|| (slot.name().to_owned(), runs))
        };
        let containers: BTreeMap<_, _> = self.slots.iter().filter_map(runs).collect();
        let ending = self.ending.as_ref().and_then(|ending| {
            let failure = match &ending.cause {
                Cause::Finished => None,
                Cause::Failed(failure) => Some(failure.clone()),
                // The source and admission say these again if they still hold.
                Cause::Removed | Cause::Refused(_) => return None,
            };
            Some(SavedEnding { deadline: ending.deadline, at_once: ending.at_once, failure })
        });
        let is_empty = containers.is_empty() && ending.is_none();
        let is_being_removed = self.stage >= Stage::Reclaimed && self.removal.is_some();
        (!self.blind && !is_empty && !is_being_removed).then(|| Checkpoint {
            started: self.started,
            next_sandbox_attempt: self.next_sandbox_attempt,
            ips: self.ips.clone(),
            containers,
            ending,
        })
    }

    /// At once, so that no later cause takes the place of the first.
    pub(super) fn restore_ending(&mut self) {
        let Some(Recovered::Checkpoint(Checkpoint { ending: Some(saved), .. })) = &self.recovered else { return };
        let cause = saved.failure.clone().map_or(Cause::Finished, Cause::Failed);
        self.ending = Some(Ending { deadline: saved.deadline, at_once: saved.at_once, cause });
        self.stage = Stage::Stopping;
    }

    /// After the first listing: a saved run that was not in it has been removed.
    pub(super) fn restore(&mut self, checkpoint: Checkpoint, now: Timestamp) {
        let Checkpoint { started, next_sandbox_attempt, ips, mut containers, ending: _ } = checkpoint;
        self.started = self.started.min(started);
        self.next_sandbox_attempt = self.next_sandbox_attempt.max(next_sandbox_attempt);
        if self.ips.is_empty() {
            self.ips = ips;
        }
        let deadline = after(now, self.pod.grace_period());
        for slot in &mut self.slots {
            for saved in containers.remove(slot.name()).into_iter().flatten() {
                let (id, replace) = (ContainerId(saved.id.clone()), saved.replace);
                slot.restore(saved.into_run(), now);
                let why = format!("Stopping container {}", slot.name());
                if let Some(run) = slot.run_mut(&id).filter(|_| replace) {
                    run.order_stop(deadline, why, true);
                }
            }
        }
    }
}

impl Slot {
    /// Merges a run that an earlier process knew with those that the runtime has.
    pub(super) fn restore(&mut self, mut saved: Run, now: Timestamp) {
        // After a downgrade, a version that knows no checkpoint may have begun to count again.
        let is_outdated = self.current.as_ref().is_some_and(|run| run.exit().is_none() && run.attempt < saved.attempt);
        if let Some(listed) = self.run_mut(&saved.id) {
            (listed.open_starts, listed.post_start_due) = (saved.open_starts, saved.post_start_due);
            if saved.exit().is_some() && listed.exit().is_some() {
                listed.state = saved.state;
            }
        } else if saved.may_have_run() && !is_outdated {
            saved.lose(now);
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
            replace: run.stop.as_ref().is_some_and(|stop| stop.replace),
            post_start_due: run.post_start_due,
        }
    }

    fn into_run(self) -> Run {
        let open_starts = u32::from(self.state == SavedState::Starting);
        let state = match self.state {
            SavedState::Created | SavedState::Starting => ContainerState::Created,
            SavedState::Running { started } => ContainerState::Running { started },
            SavedState::Exited { code, reason, message, started, finished } => {
                ContainerState::Exited(Exit { code, reason, message, started, finished })
            }
        };
        Run {
            spec_image: self.spec_image,
            image: self.image,
            image_id: self.image_id,
            backoff: Duration::from_secs(self.backoff_seconds),
            open_starts,
            post_start_due: self.post_start_due,
            ..Run::new(ContainerId(self.id), self.attempt, SandboxId(self.sandbox), self.created, state)
        }
    }
}
