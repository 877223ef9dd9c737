//! What the planner is told, and what it asks for.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Container, LifecycleHandler, Pod};
use mesolet_podsource::Removal;
use mesolet_runtime::{ContainerId, ContainerStatus, Image, SandboxId, SandboxStatus};

use crate::Severity;
use crate::host::Refusal;
use crate::labels::Mark;
use crate::reclaim::Eviction;

#[derive(Clone, Debug)]
pub(crate) enum Input {
    Admitted(Result<(), Refusal>),
    Updated(Arc<Pod>),
    ObjectsChanged,
    /// Whether the pod now asks for other resources than it was given.
    ResizeAsked(bool),
    Removed(Removal),
    /// The address is in a range that the node no longer has.
    AddressLost(std::net::IpAddr),
    Evicted(Eviction),
    /// An event may have been missed.
    Doubt,
    /// The first sandbox is under way already, and will be answered for as if it had been asked for.
    SandboxBegun,
    Saw(Sighting),
    Probed {
        id: ContainerId,
        probe: ProbeKind,
        passed: bool,
    },

    // The answers to actions.
    Listed(Option<Vec<Sighting>>),
    Prepared(bool),
    /// Every volume can be used, but some could not be brought up to date.
    RefreshFailed,
    SandboxRan(Result<Sighting, String>),
    /// Nothing was made.
    SandboxCalledOff,
    SandboxStopped(SandboxId, bool),
    SandboxRemoved(SandboxId, bool),
    Pulled {
        container: String,
        image: String,
        result: Result<Image, Refusal>,
    },
    Created {
        container: String,
        result: Result<Sighting, Refusal>,
    },
    Started {
        container: String,
        id: ContainerId,
        result: mesolet_runtime::Result<()>,
        /// What was seen after the call; `None` if that failed.
        seen: Option<Sighting>,
    },
    Discarded(ContainerId, bool),
    HookEnded {
        id: ContainerId,
        hook: Hook,
        passed: bool,
    },
    /// With what was seen after the call; `None` if it failed.
    Stopped(ContainerId, Option<Sighting>),
    Released(bool),
    Cleared(bool),
}

#[derive(Clone, Debug)]
pub(crate) enum Sighting {
    Sandbox(Box<(Mark, SandboxStatus)>),
    /// An exit has its termination message.
    Container(Box<(Mark, ContainerStatus)>),
    Missing(Live),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Live {
    Sandbox(SandboxId),
    Container(ContainerId),
}

impl Live {
    pub(crate) fn id(&self) -> &str {
        match self {
            Self::Sandbox(SandboxId(id)) | Self::Container(ContainerId(id)) => id,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ProbeKind {
    Startup,
    Liveness,
    Readiness,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Hook {
    PostStart,
    PreStop,
}

impl Hook {
    pub(crate) fn of(self, container: &Container) -> Option<&LifecycleHandler> {
        let lifecycle = container.lifecycle.as_ref()?;
        match self {
            Self::PostStart => lifecycle.post_start.as_ref(),
            Self::PreStop => lifecycle.pre_stop.as_ref(),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Action {
    Relist(Known),
    /// Make or update the directories, cgroup and volumes.
    Prepare,
    RunSandbox {
        attempt: u32,
    },
    StopSandbox(SandboxId),
    RemoveSandbox(SandboxId),
    Pull {
        container: String,
    },
    /// Create a container.
    Launch(Launch),
    /// Start a container that is not known to have started. Only once the checkpoint says so.
    Start {
        container: String,
        id: ContainerId,
    },
    /// Remove a container that is not known to have started.
    Discard(ContainerId),
    RunHook {
        container: String,
        id: ContainerId,
        hook: Hook,
    },
    Probe {
        container: String,
        id: ContainerId,
        run: SoFar,
    },
    Stop {
        container: String,
        id: ContainerId,
        grace: Duration,
    },
    /// Abandon a job, whose answer is no longer expected.
    Cancel {
        container: String,
        job: Job,
    },
    /// Release the volumes and the cgroup.
    Release,
    /// Remove the containers, files and logs.
    Clear,
    Record {
        container: Option<String>,
        severity: Severity,
        reason: &'static str,
        message: String,
    },
}

/// How far a run has come when probing begins. One that an earlier process started may have passed its probes already.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct SoFar {
    pub(crate) started: Timestamp,
    pub(crate) passed_startup: bool,
    pub(crate) passed_readiness: bool,
}

/// What may go on for ever. A container has at most one of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Job {
    Pull,
    Hook,
    Probes,
    Stop,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Launch {
    pub(crate) container: String,
    pub(crate) attempt: u32,
    /// For the labels: how long after this run's end the next may begin.
    pub(crate) backoff: Duration,
    pub(crate) image: Image,
    pub(crate) sandbox: SandboxId,
    pub(crate) sandbox_attempt: u32,
    /// Whose PID namespace to join.
    pub(crate) target: Option<ContainerId>,
}

/// What a listing need not discover.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Known {
    /// To be looked up even if they are not listed.
    pub(crate) live: BTreeSet<Live>,
    /// With whether each has exited.
    pub(crate) containers: BTreeMap<ContainerId, bool>,
    /// New containers of these names are left to the launches that are making them.
    pub(crate) launching: BTreeSet<String>,
    pub(crate) making_sandbox: bool,
}
