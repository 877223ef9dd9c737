//! The traits that every back end implements.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::BoxStream;
use mesolet_config::RuntimeKind;
use mesolet_network::cni::PodNetwork;
use mesolet_pod::Bytes;

use crate::{
    ContainerId, ContainerSpec, ContainerStatus, Error, Event, ExecOutput, Image, Labels, Listing, PullProgress,
    RegistryAuth, Resources, Result, RuntimeCapability, RuntimeFeatures, RuntimeInfo, SandboxId, SandboxSpec,
    SandboxStatus, Streams, Tunnel, User,
};

/// A container runtime.
///
/// Every call has a deadline of its own, and none waits for another pod's call. Stopping or removing something that is
/// already stopped or gone succeeds.
pub trait Runtime: ContainerService + ImageService + StreamService + PodNetwork {
    fn info(&self) -> &RuntimeInfo;

    /// Kept up to date for as long as a stream of `events` is polled.
    fn features(&self) -> Arc<RuntimeFeatures>;

    fn kind(&self) -> RuntimeKind {
        self.info().kind
    }

    fn supports(&self, capability: RuntimeCapability) -> bool {
        self.info().capabilities.contains(&capability)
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

    /// `pod` is the spec from which the sandbox `id` was run.
    async fn create_container(&self, id: &SandboxId, pod: &SandboxSpec, spec: &ContainerSpec) -> Result<ContainerId>;
    /// If the runtime refuses, the container is left exited, with `StartError`. The start continues even if its caller
    /// dies or drops the future. A container that an earlier call has started is refused, and does not run again.
    async fn start_container(&self, id: &ContainerId) -> Result<()>;
    /// Changes the CPU shares, CPU quota and memory limit of a running container. A memory limit can be added, raised
    /// or lowered, but not removed; swap stays off. The other fields of `resources` keep their values from the start.
    async fn update_container(&self, id: &ContainerId, resources: &Resources) -> Result<()>;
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
}

pub type OnProgress<'a> = &'a (dyn Fn(PullProgress) + Send + Sync);

/// Images, as in CRI's `ImageService`.
#[async_trait]
pub trait ImageService: Send + Sync {
    /// Looks up a local image by name or ID.
    async fn image(&self, name: &str) -> Result<Option<Image>>;
    async fn images(&self) -> Result<Vec<Image>>;
    /// Dropping the future cancels the pull.
    async fn pull_image(&self, name: &str, auth: Option<&RegistryAuth>, progress: OnProgress<'_>) -> Result<()>;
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

/// The user to run a container as. A runtime takes a group only with a user, so a spec that names only a group gets the
/// image's user.
pub(crate) async fn resolve_user(images: &impl ImageService, spec: &ContainerSpec) -> Result<Option<User>> {
    match (&spec.security.user, spec.security.group) {
        (None, Some(_)) => Ok(images.image(&spec.image_id).await?.and_then(|image| image.user)),
        (user, _) => Ok(user.clone()),
    }
}

pub(crate) async fn pull_infra_image(images: &impl ImageService, name: &str) -> Result<()> {
    images.pull_image(name, None, &|_| {}).await.map_err(|error| match error {
        Error::Failed(cause) => Error::Failed(format!("cannot pull --pod-infra-container-image {name}: {cause}")),
        other => other,
    })
}
