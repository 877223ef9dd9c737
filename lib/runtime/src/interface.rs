//! The traits that every back end implements, and their error.

use std::io;
use std::path::Path;
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::BoxStream;
use ipnet::IpNet;
use mesolet_pod::Bytes;

use crate::{
    ContainerId, ContainerSpec, ContainerStatus, Event, ExecOutput, Image, Kind, Labels, Listing, PullProgress,
    RegistryAuth, RuntimeInfo, SandboxId, SandboxSpec, SandboxStatus, Streams, Tunnel,
};

#[derive(Clone, Debug, thiserror::Error, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Error {
    /// No answer came, so the call may or may not have taken effect.
    #[error("{0}")]
    Unavailable(String),
    /// A command outlasted its timeout.
    #[error("{0}")]
    ExecTimeout(String),
    /// The runtime died or froze during an earlier start of this container, and what that left keeps it from ever starting.
    #[error("{0}")]
    StartInterrupted(String),
    /// The runtime answered, and refused.
    #[error("{0}")]
    Failed(String),
}

impl Error {
    pub(crate) fn exec_timeout(command: &[String], timeout: Duration) -> Self {
        Self::ExecTimeout(format!("command {:?} timed out after {timeout:?}", command.join(" ")))
    }

    pub(crate) fn file(verb: &str, path: &Path, cause: io::Error) -> Self {
        Self::Failed(format!("cannot {verb} {}: {cause}", path.display()))
    }

    pub(crate) fn pulling_infra_image(self, image: &str) -> Self {
        match self {
            Self::Failed(cause) => Self::Failed(format!("cannot pull --pod-infra-container-image {image}: {cause}")),
            other => other,
        }
    }
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A feature that only some runtimes have. Callers ask for the feature, never for the kind of runtime.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RuntimeCapability {
    /// On cgroup v2, a container starts with `memory.oom.group` set.
    OomGroup,
    /// Without any CNI configuration, the runtime puts pods on a bridge of its own.
    DefaultBridge,
    /// mesolet runs the CNI plugins for this runtime, so `--cni-bin-dir` and fetched plugins take effect.
    CniBinDirs,
}

/// A container runtime.
///
/// Every call has a deadline of its own, and none waits for another pod's call. Stopping or removing something that is
/// already stopped or gone succeeds.
pub trait Runtime: ContainerService + ImageService + StreamService {
    fn info(&self) -> &RuntimeInfo;
    /// The value of `--runtime` that selects this back end, for a node to store its choice.
    fn kind(&self) -> Kind;
    fn capabilities(&self) -> &[RuntimeCapability];

    fn supports(&self, capability: RuntimeCapability) -> bool {
        self.capabilities().contains(&capability)
    }

    fn sets_oom_group(&self) -> bool {
        self.supports(RuntimeCapability::OomGroup)
    }
}

/// Sandboxes and containers, as in CRI's `RuntimeService`.
#[async_trait]
pub trait ContainerService: Send + Sync {
    /// Creates and starts a sandbox, network included. If the runtime refuses, nothing is left behind.
    async fn run_sandbox(&self, spec: &SandboxSpec) -> Result<SandboxStatus>;
    /// Kills the sandbox's containers, ends its process, and releases its address and host ports.
    async fn stop_sandbox(&self, id: &SandboxId) -> Result<()>;
    /// Removes the sandbox and its containers, after stopping them if necessary.
    async fn remove_sandbox(&self, id: &SandboxId) -> Result<()>;
    async fn sandbox(&self, id: &SandboxId) -> Result<Option<SandboxStatus>>;

    async fn create_container(
        &self,
        id: &SandboxId,
        sandbox: &SandboxSpec,
        spec: &ContainerSpec,
    ) -> Result<ContainerId>;
    /// If the runtime refuses, the container is left exited, with `StartError`. The start continues even if its caller
    /// dies or drops the future. A container that an earlier call has started is refused, and does not run again.
    async fn start_container(&self, id: &ContainerId) -> Result<()>;
    /// Sends the stop signal, then SIGKILL after `grace`, and returns once the container has exited. A second call
    /// with a shorter `grace` takes effect.
    async fn stop_container(&self, id: &ContainerId, grace: Duration) -> Result<()>;
    /// Kills the container first if necessary. Its log file stays.
    async fn remove_container(&self, id: &ContainerId) -> Result<()>;
    async fn container(&self, id: &ContainerId) -> Result<Option<ContainerStatus>>;
    /// Takes over a container that an earlier process started. Its log continues with no line lost or repeated.
    async fn adopt_container(&self, id: &ContainerId, log: &Path) -> Result<()>;
    /// Starts a new log file, after the old one was renamed.
    async fn reopen_log(&self, id: &ContainerId) -> Result<()>;
    /// The size of the container's writable layer, or zero if the container is gone. It may be seconds out of date.
    async fn writable_layer(&self, id: &ContainerId) -> Result<Bytes>;
    /// Runs a command and collects its output, as CRI's `ExecSync` does.
    async fn exec(&self, id: &ContainerId, command: &[String], timeout: Duration) -> Result<ExecOutput>;

    /// The sandboxes and containers that have every label of `selector`.
    async fn list(&self, selector: &Labels) -> Result<Listing>;
    /// The stream never ends: it reconnects by itself. `selector` is a hint that lets the runtime send fewer events.
    fn events(&self, selector: &Labels) -> BoxStream<'static, Event>;

    /// Gives the node's range to `--await-pod-cidr`. Returns whether pods are on mesolet's bridge, rather than on a
    /// network that the operator configured.
    async fn set_pod_cidr(&self, cidr: IpNet) -> Result<bool>;
}

/// Images, as in CRI's `ImageService`.
#[async_trait]
pub trait ImageService: Send + Sync {
    /// Looks up a local image by name or ID.
    async fn image(&self, name: &str) -> Result<Option<Image>>;
    async fn images(&self) -> Result<Vec<Image>>;
    /// Dropping the future cancels the pull.
    async fn pull_image(
        &self,
        name: &str,
        auth: Option<&RegistryAuth>,
        progress: &(dyn Fn(PullProgress) + Send + Sync),
    ) -> Result<()>;
    /// Refuses an image that any container uses, even a container that mesolet did not create.
    async fn remove_image(&self, id: &str) -> Result<()>;
}

/// The interactive connections behind `kubectl exec`, `attach` and `port-forward`.
#[async_trait]
pub trait StreamService: Send + Sync {
    /// Runs a command with no timeout, and returns its exit code once all its output is sent. Dropping the future
    /// closes the connection, but the command may keep running.
    async fn exec_streaming(&self, id: &ContainerId, command: &[String], streams: Streams) -> Result<i32>;
    /// Connects to the container's main process, until the process or the input ends.
    async fn attach(&self, id: &ContainerId, streams: Streams) -> Result<()>;
    /// Connects to `port` on the pod's loopback interface, until the pod closes the connection.
    async fn forward_port(&self, id: &SandboxId, port: u16, tunnel: Tunnel) -> Result<()>;
}

/// The deadline of a call that has no reason to take long; upstream's `--runtime-request-timeout`.
pub(crate) const DEADLINE: Duration = Duration::from_secs(120);

/// The pause before a daemon on this machine is asked again.
pub(crate) const RETRY: Duration = Duration::from_millis(250);

/// Ends `call` after `deadline`. `what` completes "did not answer when asked to".
pub(crate) async fn within<T>(deadline: Duration, what: &str, call: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(deadline, call).await.unwrap_or_else(|_| {
        let seconds = deadline.as_secs();
        Err(Error::Unavailable(format!("the container runtime did not answer in {seconds} s when asked to {what}")))
    })
}

/// Runtimes count in whole seconds, and a process must not get less time than it was promised.
pub(crate) fn whole_seconds(duration: Duration) -> i32 {
    duration.as_nanos().div_ceil(1_000_000_000).try_into().unwrap_or(i32::MAX)
}
