//! The pod planner: a pure state machine that decides what to do next for one pod, and what its status is.
//!
//! [`Planner::handle_input`] records what has happened. [`Planner::poll_actions`] then compares the pod's spec with
//! that record, and returns the [`Action`]s that bring the two together. The worker performs each action, and returns
//! its result as another [`Input`]. The planner does no I/O and reads no clock.
//!
//! - `messages`: the inputs and actions; `input`: how each input changes the planner's state.
//! - `container`: the state of one container.
//! - `start`: the actions that start the sandbox and containers; `stop`: those that stop them and clean up.
//! - `resize`: in-place resize.
//! - `restart_all`: the restart rule that restarts every container.
//! - `status`: the pod's status; `recovery`: the checkpoint, and how to recover without one.
//! - `step`: one pass of the planner, and the back-off of failed actions.

mod container;
mod input;
mod messages;
mod recovery;
mod resize;
mod restart_all;
mod start;
mod status;
mod step;
mod stop;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Container, Pod, PodCondition};
use mesolet_pod::{PodExt, is_sidecar};
use mesolet_podsource::Removal;
use mesolet_runtime::{ContainerState, SandboxId};

use self::container::ContainerKind::{Ephemeral, Init, Regular, Sidecar};
use self::container::TrackedContainer;
pub(crate) use self::messages::*;
use self::recovery::PodFailure;
pub(crate) use self::recovery::{Checkpoint, Recovered};
use self::resize::Resize;
pub(crate) use self::status::lost_state;
use self::step::{PlanStep, RetryState};
use crate::Stage;
use crate::pod_error::PodError;

/// What the planner needs to know about the node and the pod's source.
#[derive(Debug, Default)]
pub(crate) struct PlannerConfig {
    pub(crate) node_ips: Vec<IpAddr>,
    /// If set, the status and the deletion timestamp in the pod object are authoritative.
    pub(crate) from_api_server: bool,
    /// See [`crate::NodePolicy::trust_logs_without_containers`].
    pub(crate) trust_logs_without_containers: bool,
    /// The runtime's name, which is the scheme of container IDs in the status.
    pub(crate) runtime: String,
    pub(crate) max_restart_backoff: Duration,
}

/// The state of one pod. Only the planner's own methods change its `pub(crate)` fields.
#[derive(Debug, Default)]
pub(crate) struct Planner {
    config: PlannerConfig,
    pod: Arc<Pod>,
    /// The pod's `startTime`.
    pub(crate) started: Timestamp,
    admitted: bool,
    pub(crate) stage: Stage,

    /// The runtime may hold containers that the planner does not know. Until they are listed, the planner creates
    /// nothing and does not declare the pod stopped.
    needs_relist: bool,
    listing: RetryState,
    /// The containers that an earlier kubelet process left have not been listed yet. Until they are, the status
    /// must not be reported, since it would show a running pod as not yet started.
    pub(crate) awaiting_first_listing: bool,
    /// The state recovered from disk, until it is merged with the first listing.
    recovered: Option<Recovered>,

    /// Whether the directories, cgroup and volumes exist.
    prepared: bool,
    /// Whether the directories, cgroup and volumes must be created or updated.
    needs_prepare: bool,
    /// An update of the volumes failed and must be retried. No container waits for the retry.
    needs_volume_refresh: bool,
    preparation: RetryState,

    sandboxes: BTreeMap<SandboxId, Sandbox>,
    next_sandbox_attempt: u32,
    sandbox_creation: RetryState,
    /// The first sandbox was started before the volumes were set up.
    has_early_sandbox: bool,
    /// The pod's addresses. They stay in the status after the sandbox has stopped.
    pub(crate) ips: Vec<IpAddr>,

    /// Init containers, then regular ones, then ephemeral ones.
    containers: Vec<TrackedContainer>,
    resize: Resize,

    termination: Option<PodTermination>,
    pub(crate) removal: Option<Removal>,
    /// Tracks [`Action::Release`], and later [`Action::CleanUp`].
    cleanup: RetryState,

    conditions: Vec<PodCondition>,
    /// Actions that inputs have caused since the last poll.
    queued: Vec<Action>,
    timeout: Option<Timestamp>,
}

/// A sandbox that has not been removed.
#[derive(Debug)]
struct Sandbox {
    attempt: u32,
    created: Timestamp,
    ready: bool,
    /// `StopSandbox` has succeeded, which frees its address and ports. A sandbox that only died still holds them.
    stopped: bool,
    /// Tracks stopping the sandbox, and later removing it.
    teardown: RetryState,
}

/// The decision to end the pod.
#[derive(Debug)]
struct PodTermination {
    /// When the grace period runs out.
    deadline: Timestamp,
    /// Kill the containers with no grace period at all.
    immediate: bool,
    cause: TerminationCause,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum TerminationCause {
    /// The containers' exit codes decide the phase.
    Finished,
    /// The pod's source removed it.
    Removed,
    /// Admission rejected the pod.
    Rejected(PodError),
    Failed(PodFailure),
}

impl Planner {
    /// `recovered` is set if the runtime may hold containers of this pod from an earlier kubelet process.
    pub(crate) fn new(pod: Arc<Pod>, config: PlannerConfig, recovered: Option<Recovered>, now: Timestamp) -> Self {
        let is_recovering = recovered.is_some();
        let track = |spec: &Container, kind| TrackedContainer { spec: spec.clone(), kind, ..Default::default() };
        let inits = pod.init_containers().iter().map(|init| track(init, if is_sidecar(init) { Sidecar } else { Init }));
        let stored = pod.status.as_ref().filter(|_| config.from_api_server);
        let mut planner = Self {
            started: stored.and_then(|status| status.start_time.as_ref()).map_or(now, |time| time.0),
            conditions: stored.and_then(|status| status.conditions.clone()).unwrap_or_default(),
            containers: inits.chain(pod.containers().iter().map(|container| track(container, Regular))).collect(),
            resize: Resize::new(&pod, recovered.as_ref().and_then(Recovered::sizes)),
            config,
            pod,
            needs_relist: is_recovering,
            awaiting_first_listing: is_recovering,
            recovered,
            needs_prepare: true,
            ..Self::default()
        };
        planner.add_ephemeral_containers();
        planner.restore_termination();
        if !is_recovering {
            planner.infer_runs(&BTreeMap::new(), now);
        }
        planner
    }

    /// The actions to perform now. Call it after every input, and at [`Self::poll_timeout`].
    pub(crate) fn poll_actions(&mut self, now: Timestamp) -> Vec<Action> {
        let step = &mut PlanStep { now, actions: std::mem::take(&mut self.queued), timeout: None };
        if self.stage != Stage::Gone {
            self.relist(step);
            if self.termination.is_none() {
                self.detect_termination(step);
            }
            self.restart_all(step);
            if self.termination.is_none() && !self.is_restarting_all() {
                self.begin_post_start_hooks(step);
                self.report_pending_resize(step);
                if self.admitted {
                    self.start_containers(step);
                }
            }
            self.discard_unconfirmed_starts(step);
            self.stop_containers(step);
            self.tear_down_unused_sandboxes(step);
            if self.termination.is_some() {
                self.finish_termination(step);
            }
        }
        self.timeout = step.timeout;
        std::mem::take(&mut step.actions)
    }

    /// When to call [`Self::poll_actions`] again if no input arrives first.
    pub(crate) fn poll_timeout(&self) -> Option<Timestamp> {
        self.timeout
    }

    /// The sandboxes and containers that are believed to be running. The worker watches them for exits.
    pub(crate) fn running(&self) -> BTreeSet<RuntimeId> {
        let sandboxes = self.sandboxes.iter().filter(|(_, sandbox)| sandbox.ready);
        let sandboxes = sandboxes.map(|(id, _)| RuntimeId::Sandbox(id.clone()));
        let runs = self.containers.iter().filter_map(TrackedContainer::live_run);
        sandboxes.chain(runs.map(|run| RuntimeId::Container(run.id.clone()))).collect()
    }

    /// For each known run, oldest first: the container's name, the attempt, and whether it has exited.
    pub(crate) fn runs(&self) -> Vec<(&str, u32, bool)> {
        let all = self.containers.iter().flat_map(|container| container.runs().map(move |run| (container, run)));
        let mut runs: Vec<_> = all.filter(|(_, run)| run.state != ContainerState::Created).collect();
        runs.sort_by_key(|(_, run)| run.created);
        runs.into_iter().map(|(container, run)| (container.name(), run.attempt, run.exit().is_some())).collect()
    }

    /// Ephemeral containers can only be added to a pod, and never change.
    fn add_ephemeral_containers(&mut self) {
        for (spec, target) in mesolet_pod::ephemeral_containers(&self.pod) {
            if self.containers.iter().all(|known| known.name() != spec.name) {
                self.containers.push(TrackedContainer { spec, kind: Ephemeral, target, ..Default::default() });
            }
        }
    }

    fn relist(&mut self, step: &mut PlanStep) {
        if self.needs_relist && self.listing.begin(step) {
            self.needs_relist = false;
            let runs = self.containers.iter().flat_map(TrackedContainer::runs);
            let creating = self.containers.iter().filter(|it| it.creation.in_progress);
            step.push(Action::Relist(KnownState {
                running: self.running(),
                containers: runs.map(|run| (run.id.clone(), run.exit().is_some())).collect(),
                creating: creating.map(|it| it.name().to_owned()).collect(),
                creating_sandbox: self.sandbox_creation.in_progress,
            }));
        }
    }

    /// Whether no listing is due or in progress, so that the planner knows all of the pod's sandboxes and containers.
    fn knows_runtime_state(&self) -> bool {
        !self.needs_relist && !self.listing.in_progress
    }

    /// Whether the status may show the sandbox. Upstream has none until the volumes are set up, and users recognize a
    /// volume problem by that, so an early sandbox stays hidden until then.
    fn shows_sandbox(&self) -> bool {
        self.prepared || !self.has_early_sandbox
    }

    pub(crate) fn has_ready_sandbox(&self) -> bool {
        self.ready_sandbox().is_some()
    }

    /// Whether any has been created in it, even if it has not started.
    pub(crate) fn sandbox_has_containers(&self) -> bool {
        let mut runs = self.containers.iter().flat_map(|container| container.current.iter().chain(&container.previous));
        runs.any(|run| Some(&run.sandbox) == self.ready_sandbox())
    }

    /// The sandbox in which containers start: the newest one, if it is ready.
    fn ready_sandbox(&self) -> Option<&SandboxId> {
        let (id, newest) = self.sandboxes.iter().max_by_key(|(_, sandbox)| sandbox.attempt)?;
        (newest.ready && !newest.teardown.in_progress).then_some(id)
    }
}
