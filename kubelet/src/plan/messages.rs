//! The planner's inputs, and the actions that it asks the worker to perform.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Container, LifecycleHandler, Pod};
use mesolet_podsource::Removal;
use mesolet_runtime::{ContainerId, ContainerStatus, Image, SandboxId, SandboxStatus};

use crate::Severity;
use crate::eviction::Eviction;
use crate::labels::ContainerLabels;
use crate::pod_error::PodError;
use crate::resize::{PodResources, ResizePending};

#[derive(Clone, Debug)]
pub(crate) enum Input {
    Admitted(Result<(), PodError>),
    Updated(Arc<Pod>),
    /// A ConfigMap, Secret or token that the pod uses has changed.
    ObjectsChanged,
    /// Why the pod does not get the resources that its spec desires, if it does not.
    ResizePending(Option<ResizePending>),
    Removed(Removal),
    /// This address is in a pod CIDR that the node no longer has.
    AddressLost(std::net::IpAddr),
    Evicted(Eviction),
    /// An event of the runtime may have been missed.
    RelistNeeded,
    /// The first sandbox is already being created. Its result arrives as if [`Action::RunSandbox`] had asked for it.
    EarlySandboxStarted,
    Observed(Observation),
    Probed {
        id: ContainerId,
        probe: ProbeKind,
        passed: bool,
    },

    // The results of actions.
    /// `None` if the listing failed.
    Listed(Option<Vec<Observation>>),
    Prepared {
        succeeded: bool,
    },
    /// Every volume can be used, but some could not be brought up to date.
    VolumeRefreshFailed,
    SandboxRan(Result<Observation, PodError>),
    /// The sandbox was cancelled before the runtime was called.
    SandboxCancelled,
    SandboxStopped {
        id: SandboxId,
        succeeded: bool,
    },
    SandboxRemoved {
        id: SandboxId,
        succeeded: bool,
    },
    /// `spec_image` is the image as the spec named it when the pull began.
    Pulled {
        container: String,
        spec_image: String,
        result: Result<Image, PodError>,
    },
    Created {
        container: String,
        result: Result<Observation, PodError>,
    },
    /// `observed` is the container's state after the call; `None` if it could not be read.
    Started {
        container: String,
        id: ContainerId,
        result: mesolet_runtime::Result<()>,
        observed: Option<Observation>,
    },
    Resized(Box<Resized>),
    Discarded {
        id: ContainerId,
        succeeded: bool,
    },
    HookEnded {
        id: ContainerId,
        hook: Hook,
        succeeded: bool,
    },
    /// `observed` is the container's state after the call; `None` if it could not be read.
    Stopped {
        id: ContainerId,
        observed: Option<Observation>,
    },
    Released {
        succeeded: bool,
    },
    CleanedUp {
        succeeded: bool,
    },
}

/// The result of [`Action::Resize`].
#[derive(Clone, Debug)]
pub(crate) struct Resized {
    /// The allocated resources when the action began.
    pub(crate) to: PodResources,
    /// The containers that have those now. Even a failed action may have resized some.
    pub(crate) containers: Vec<String>,
    pub(crate) result: Result<(), String>,
}

/// The state of one sandbox or container, as the runtime reported it.
#[derive(Clone, Debug)]
pub(crate) enum Observation {
    Sandbox(Box<(ContainerLabels, SandboxStatus)>),
    /// The state of an exited container includes its termination message.
    Container(Box<(ContainerLabels, ContainerStatus)>),
    Missing(RuntimeId),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum RuntimeId {
    Sandbox(SandboxId),
    Container(ContainerId),
}

impl RuntimeId {
    pub(crate) fn as_str(&self) -> &str {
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
        if self == Self::PostStart { lifecycle.post_start.as_ref() } else { lifecycle.pre_stop.as_ref() }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Action {
    /// List the pod's sandboxes and containers, and read the state of each.
    Relist(KnownState),
    /// Create or update the pod's directories, cgroup and volumes.
    Prepare,
    /// `attempt` counts the pod's sandboxes.
    RunSandbox { attempt: u32 },
    /// Stop a sandbox, which frees its address and ports.
    StopSandbox(SandboxId),
    /// Remove a stopped sandbox, and its containers with it.
    RemoveSandbox(SandboxId),
    /// Get the container's image, as its pull policy says.
    Pull { container: String },
    /// Create a container, without starting it.
    Create(NewContainer),
    /// Start a created container. The checkpoint must be saved first, so that a restarted kubelet knows that the
    /// container may have run.
    Start { container: String, id: ContainerId },
    /// Give these containers, and then the pod's cgroup, the allocated resources. `from` has the actuated ones.
    Resize { from: Arc<Pod>, containers: Vec<(String, ContainerId)> },
    /// Remove a container that was created, but is not known to have started.
    Discard(ContainerId),
    /// Run a lifecycle hook, for as long as it takes.
    RunHook { container: String, id: ContainerId, hook: Hook },
    /// Run the container's probes until they are cancelled.
    Probe { container: String, id: ContainerId, state: ProbeState },
    /// Send the stop signal, and SIGKILL after `grace`.
    Stop { container: String, id: ContainerId, grace: Duration },
    /// Cancel an operation. No result is expected from it.
    Cancel { container: String, operation: Operation },
    /// Release the address, the cgroup and the volumes. The pod then reaches `Stage::Released`.
    Release,
    /// Remove the containers, files and logs. The pod then reaches `Stage::Gone`.
    CleanUp,
    /// Record an event on one container, or on the whole pod.
    RecordEvent { container: Option<String>, severity: Severity, reason: Cow<'static, str>, message: String },
}

impl Action {
    pub(super) fn normal(container: Option<&str>, reason: &'static str, message: impl Into<String>) -> Self {
        let container = container.map(str::to_owned);
        Self::RecordEvent { container, severity: Severity::Normal, reason: reason.into(), message: message.into() }
    }

    pub(super) fn warning(
        container: Option<&str>,
        reason: impl Into<Cow<'static, str>>,
        message: impl Into<String>,
    ) -> Self {
        let container = container.map(str::to_owned);
        Self::RecordEvent { container, severity: Severity::Warning, reason: reason.into(), message: message.into() }
    }
}

/// The state of a container when probing begins. An adopted container may have passed its probes already.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ProbeState {
    pub(crate) started: Timestamp,
    pub(crate) passed_startup: bool,
    pub(crate) passed_readiness: bool,
}

/// An action that may never finish, and so can be cancelled. A container has at most one of each kind in progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Operation {
    Pull,
    Hook,
    Probes,
    Stop,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct NewContainer {
    pub(crate) container: String,
    pub(crate) attempt: u32,
    /// The restart back-off that follows this run. It is stored in the container's labels.
    pub(crate) backoff: Duration,
    pub(crate) image: Image,
    pub(crate) sandbox: SandboxId,
    pub(crate) sandbox_attempt: u32,
    /// For an ephemeral container, the container whose PID namespace it joins.
    pub(crate) target: Option<ContainerId>,
}

/// What the planner already knows when it asks for a listing.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct KnownState {
    /// Believed to be running. Their state is read even if the listing omits them.
    pub(crate) running: BTreeSet<RuntimeId>,
    /// Every known container, and whether it has exited.
    pub(crate) containers: BTreeMap<ContainerId, bool>,
    /// The names of containers that are being created. The listing skips them, since the result of [`Action::Create`]
    /// reports them.
    pub(crate) creating: BTreeSet<String>,
    pub(crate) creating_sandbox: bool,
}
