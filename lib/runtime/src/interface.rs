//! The one interface that every runtime has.

use std::io;
use std::path::Path;
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::BoxStream;
use ipnet::IpNet;
use mesolet_pod::Bytes;

use crate::{
    ContainerId, ContainerSpec, ContainerStatus, Event, ExecOutput, Image, Labels, Listing, PullProgress, RegistryAuth,
    RuntimeInfo, SandboxId, SandboxSpec, SandboxStatus, Streams, Tunnel,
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

/// Every call ends by a deadline of its own, and none waits for another pod's. Stopping or removing what is already
/// stopped or gone succeeds.
#[async_trait]
pub trait Runtime: Send + Sync {
    fn info(&self) -> &RuntimeInfo;
    /// Whether, on cgroup v2, a container starts with `memory.oom.group` set.
    fn sets_oom_group(&self) -> bool;

    /// Creates and starts a sandbox, network included. A refusal leaves nothing behind.
    async fn run_sandbox(&self, spec: &SandboxSpec) -> Result<SandboxStatus>;
    /// Ends the sandbox's process and releases its address and host ports.
    async fn stop_sandbox(&self, id: &SandboxId) -> Result<()>;
    /// Stops it first if need be.
    async fn remove_sandbox(&self, id: &SandboxId) -> Result<()>;
    async fn sandbox(&self, id: &SandboxId) -> Result<Option<SandboxStatus>>;

    async fn create_container(
        &self,
        id: &SandboxId,
        sandbox: &SandboxSpec,
        spec: &ContainerSpec,
    ) -> Result<ContainerId>;
    /// If the runtime refuses, the container is left exited, with `StartError`. A start goes on though its caller
    /// dies or gives up. A container that an earlier call has started is refused, and does not run again.
    async fn start_container(&self, id: &ContainerId) -> Result<()>;
    /// Sends the stop signal, then SIGKILL after `grace`, and returns once the container has exited. A second call
    /// with a shorter `grace` takes effect.
    async fn stop_container(&self, id: &ContainerId, grace: Duration) -> Result<()>;
    /// Kills it first if need be. Its log file stays.
    async fn remove_container(&self, id: &ContainerId) -> Result<()>;
    async fn container(&self, id: &ContainerId) -> Result<Option<ContainerStatus>>;
    /// Takes over a container that an earlier process started: its log goes on with no line lost or repeated.
    async fn adopt_container(&self, id: &ContainerId, log: &Path) -> Result<()>;
    /// Starts a new log file, after the old one was renamed.
    async fn reopen_log(&self, id: &ContainerId) -> Result<()>;
    /// The disk space taken by what it wrote outside its volumes; zero if it is gone. It may be seconds old.
    async fn writable_layer(&self, id: &ContainerId) -> Result<Bytes>;
    async fn exec(&self, id: &ContainerId, command: &[String], timeout: Duration) -> Result<ExecOutput>;

    /// Runs a command for as long as it takes, and returns its exit code once all its output is sent. Dropping the
    /// future hangs up on the command, which may go on running.
    async fn exec_streaming(&self, id: &ContainerId, command: &[String], streams: Streams) -> Result<i32>;
    /// Connects to the container's own process until it ends, or the input does.
    async fn attach(&self, id: &ContainerId, streams: Streams) -> Result<()>;
    /// Connects to `port` on the pod's loopback interface, until the pod closes the connection.
    async fn forward_port(&self, id: &SandboxId, port: u16, tunnel: Tunnel) -> Result<()>;

    /// Gives the node's range to `--await-pod-cidr`. Returns whether pods are on mesolet's bridge, rather than on a
    /// network that the operator configured.
    async fn set_pod_cidr(&self, cidr: IpNet) -> Result<bool>;

    /// Everything that carries all of `selector`.
    async fn list(&self, selector: &Labels) -> Result<Listing>;
    /// Never ends: it reconnects by itself. `selector` is a hint that lets the runtime send less.
    fn events(&self, selector: &Labels) -> BoxStream<'static, Event>;

    async fn image(&self, name: &str) -> Result<Option<Image>>;
    async fn images(&self) -> Result<Vec<Image>>;
    /// Dropping the future cancels the pull.
    async fn pull_image(
        &self,
        name: &str,
        auth: Option<&RegistryAuth>,
        progress: &(dyn Fn(PullProgress) + Send + Sync),
    ) -> Result<()>;
    /// Refuses an image that any container uses, whoever made the container.
    async fn remove_image(&self, id: &str) -> Result<()>;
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
