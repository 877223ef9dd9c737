//! The pod planner: from a pod's spec and what has been seen of it, to what to do next and what its status is.
//!
//! It is pure. [`Input`]s and the time go in; [`Action`]s, the next deadline and the status come out.
//!
//! - `messages`: the inputs and actions.
//! - `slot`: what is known of one container; `effort`: when to try something again.
//! - `learn`: how each input changes what is known.
//! - `checkpoint`: what is kept on disk; `infer`: what can be told without it.
//! - `advance`: the actions that move a live pod on; `stop`: those that end containers, and the pod.
//! - `status`, `conditions`: the pod's status.

mod advance;
mod checkpoint;
mod conditions;
mod effort;
mod infer;
mod learn;
mod messages;
mod slot;
mod status;
mod stop;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Pod, PodCondition};
use mesolet_pod::{PodExt, is_sidecar};
use mesolet_podsource::Removal;
use mesolet_runtime::{ContainerState, SandboxId};

use self::checkpoint::Failure;
pub(crate) use self::checkpoint::{Checkpoint, Recovered};
use self::effort::{Effort, Step};
pub(crate) use self::messages::*;
use self::slot::{Role, Slot};
use crate::Stage;
use crate::host::Refusal;

/// What the planner needs to know of the node.
#[derive(Clone, Debug)]
pub(crate) struct Surroundings {
    pub(crate) node_ip: IpAddr,
    /// Then the pod's own status and deletion count.
    pub(crate) from_api_server: bool,
    /// Under Mesos, a pod's files may come from an earlier executor that ran the same UID.
    pub(crate) under_mesos: bool,
    /// The scheme of container IDs.
    pub(crate) runtime: String,
    pub(crate) longest_restart_wait: Duration,
}

#[derive(Debug)]
pub(crate) struct Planner {
    surroundings: Surroundings,
    pod: Arc<Pod>,
    started: Timestamp,
    admitted: bool,
    stage: Stage,

    /// The runtime may hold something that is not known here. Until it is listed, nothing is made or declared stopped.
    in_doubt: bool,
    listing: Effort,
    /// What an earlier process left has not been listed yet.
    blind: bool,
    /// Until it has been merged with that listing.
    recovered: Option<Recovered>,

    /// Whether the directories, cgroup and volumes exist.
    prepared: bool,
    /// Whether they must be made, or brought up to date.
    must_prepare: bool,
    /// As `must_prepare`, but no container waits for it.
    must_refresh: bool,
    preparing: Effort,

    sandboxes: BTreeMap<SandboxId, Sandbox>,
    next_sandbox_attempt: u32,
    running_sandbox: Effort,
    /// The first sandbox did not wait for the volumes.
    head_start: bool,
    /// Kept once the sandbox has stopped.
    ips: Vec<IpAddr>,

    /// Init containers, then regular ones, then ephemeral ones.
    slots: Vec<Slot>,
    resize_asked: bool,

    ending: Option<Ending>,
    removal: Option<Removal>,
    /// Releasing the pod's resources, and later removing it.
    clearing: Effort,

    conditions: Vec<PodCondition>,
    /// What inputs called for, until the next plan.
    queued: Vec<Action>,
}

/// A sandbox that has not been removed.
#[derive(Debug)]
struct Sandbox {
    attempt: u32,
    created: Timestamp,
    ready: bool,
    /// Its address and ports are free. One that merely died still holds them.
    released: bool,
    work: Effort,
}

#[derive(Debug)]
struct Ending {
    /// When the grace period runs out.
    deadline: Timestamp,
    at_once: bool,
    cause: Cause,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Cause {
    /// The containers' exit codes decide the phase.
    Finished,
    Removed,
    Refused(Refusal),
    Failed(Failure),
}

#[derive(Debug, Default)]
pub(crate) struct Plan {
    pub(crate) actions: Vec<Action>,
    /// When to plan again if no input comes.
    pub(crate) wake: Option<Timestamp>,
}

impl Planner {
    /// With anything `recovered`, the runtime may hold containers of this pod from an earlier process.
    pub(crate) fn new(pod: Arc<Pod>, surroundings: Surroundings, recovered: Option<Recovered>, now: Timestamp) -> Self {
        let has_remains = recovered.is_some();
        let role = |init| if is_sidecar(init) { Role::Sidecar } else { Role::Init };
        let inits = pod.init_containers().iter().map(|init| Slot::new(init, role(init)));
        let slots = inits.chain(pod.containers().iter().map(|container| Slot::new(container, Role::Regular))).collect();
        let stored = pod.status.as_ref().filter(|_| surroundings.from_api_server);
        let mut planner = Self {
            started: stored.and_then(|status| status.start_time.as_ref()).map_or(now, |time| time.0),
            conditions: stored.and_then(|status| status.conditions.clone()).unwrap_or_default(),
            surroundings,
            pod,
            admitted: false,
            stage: Stage::Running,
            in_doubt: has_remains,
            blind: has_remains,
            recovered,
            listing: Effort::default(),
            prepared: false,
            must_prepare: true,
            must_refresh: false,
            preparing: Effort::default(),
            sandboxes: BTreeMap::new(),
            next_sandbox_attempt: 0,
            running_sandbox: Effort::default(),
            head_start: false,
            ips: Vec::new(),
            slots,
            resize_asked: false,
            ending: None,
            removal: None,
            clearing: Effort::default(),
            queued: Vec::new(),
        };
        planner.add_ephemeral_slots();
        planner.restore_ending();
        if !has_remains {
            planner.infer_runs(&BTreeMap::new(), now);
        }
        planner
    }

    pub(crate) fn plan(&mut self, now: Timestamp) -> Plan {
        let mut step = Step { now, plan: Plan { actions: std::mem::take(&mut self.queued), wake: None } };
        if self.stage == Stage::Gone {
            return step.plan;
        }
        self.relist(&mut step);
        if self.ending.is_none() {
            self.notice_the_end(&mut step);
        }
        if self.ending.is_none() {
            self.begin_post_start_hooks(&mut step);
        }
        if self.ending.is_none() && self.admitted {
            self.advance(&mut step);
        }
        self.discard_open_starts(&mut step);
        self.stop_containers(&mut step);
        self.retire_sandboxes(&mut step);
        if self.ending.is_some() {
            self.wind_up(&mut step);
        }
        step.plan
    }

    pub(crate) fn stage(&self) -> Stage {
        self.stage
    }

    /// Until then, a pod that is running would look as if it had not begun.
    pub(crate) fn has_a_status(&self) -> bool {
        !self.blind
    }

    pub(crate) fn started(&self) -> Timestamp {
        self.started
    }

    pub(crate) fn removal(&self) -> Option<&Removal> {
        self.removal.as_ref()
    }

    pub(crate) fn ips(&self) -> &[IpAddr] {
        &self.ips
    }

    /// The sandboxes and containers that are believed to run, and whose exit must be heard of.
    pub(crate) fn live(&self) -> BTreeSet<Live> {
        let sandboxes = self.sandboxes.iter().filter(|(_, sandbox)| sandbox.ready);
        let containers = self.slots.iter().filter_map(Slot::alive).map(|run| Live::Container(run.id.clone()));
        sandboxes.map(|(id, _)| Live::Sandbox(id.clone())).chain(containers).collect()
    }

    /// The container, attempt and whether it has ended, of each known run, oldest first.
    pub(crate) fn runs(&self) -> Vec<(&str, u32, bool)> {
        let mut runs: Vec<_> = self
            .slots
            .iter()
            .flat_map(|slot| slot.previous.iter().chain(&slot.current).map(move |run| (slot, run)))
            .filter(|(_, run)| run.state != ContainerState::Created)
            .collect();
        runs.sort_by_key(|(_, run)| run.created);
        runs.into_iter().map(|(slot, run)| (slot.name(), run.attempt, run.exit().is_some())).collect()
    }

    /// They can only be added, and never change.
    fn add_ephemeral_slots(&mut self) {
        for (container, target) in mesolet_pod::ephemeral_containers(&self.pod) {
            if self.slots.iter().all(|slot| slot.name() != container.name) {
                self.slots.push(Slot { target, ..Slot::new(&container, Role::Ephemeral) });
            }
        }
    }

    fn relist(&mut self, step: &mut Step) {
        if self.in_doubt && self.listing.begin(step) {
            self.in_doubt = false;
            let runs = self.slots.iter().flat_map(|slot| slot.previous.iter().chain(&slot.current));
            step.act(Action::Relist(Known {
                live: self.live(),
                containers: runs.map(|run| (run.id.clone(), run.exit().is_some())).collect(),
                launching: self.slots.iter().filter(|slot| slot.launch.busy()).map(|s| s.name().to_owned()).collect(),
                making_sandbox: self.running_sandbox.busy(),
            }));
        }
    }

    fn is_sure(&self) -> bool {
        !self.in_doubt && !self.listing.busy()
    }

    /// Upstream has no sandbox until the volumes are there, and users tell a volume's trouble by that.
    fn shows_sandbox(&self) -> bool {
        self.prepared || !self.head_start
    }

    /// The sandbox that containers start in.
    fn sandbox(&self) -> Option<&SandboxId> {
        let (id, newest) = self.sandboxes.iter().max_by_key(|(_, sandbox)| sandbox.attempt)?;
        (newest.ready && !newest.work.busy()).then_some(id)
    }
}
