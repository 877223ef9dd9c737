//! Counts and times the calls to a runtime, under the names that upstream gives the same CRI calls.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::StreamExt;
use futures::stream::BoxStream;
use ipnet::IpNet;
use mesolet_network::cni::{NetworkProblem, NodeState, PodNetwork};
use mesolet_pod::Bytes;
use mesolet_runtime::{
    ContainerId, ContainerService, ContainerSpec, ContainerStatus, Event, ExecOutput, Image, ImageService, Labels,
    Listing, OnProgress, RegistryAuth, Resources, Result, Runtime, RuntimeInfo, SandboxId, SandboxSpec, SandboxStatus,
    StreamService, Streams, Tunnel,
};

use super::Metrics;
use super::families::{
    RUNTIME_DURATION, RUNTIME_ERRORS, RUNTIME_EVENT_CONNECTIONS, RUNTIME_OPERATIONS, SANDBOX_DURATION, SANDBOX_ERRORS,
};

pub(crate) struct MeasuredRuntime {
    pub(crate) inner: Arc<dyn Runtime>,
    pub(crate) metrics: Arc<Metrics>,
}

impl MeasuredRuntime {
    async fn count<T, E>(&self, operation: &str, call: impl Future<Output = Result<T, E>>) -> Result<T, E> {
        let labels = [("operation_type", operation)];
        self.metrics.increment(&RUNTIME_OPERATIONS, &labels);
        self.metrics.declare(&RUNTIME_ERRORS, &labels);
        call.await.inspect_err(|_| self.metrics.increment(&RUNTIME_ERRORS, &labels))
    }

    /// A call that its caller gives up on is timed too.
    async fn time<T, E>(&self, operation: &str, call: impl Future<Output = Result<T, E>>) -> Result<T, E> {
        let _timer = self.metrics.time(&RUNTIME_DURATION, &[("operation_type", operation)]);
        self.count(operation, call).await
    }
}

impl Runtime for MeasuredRuntime {
    fn features(&self) -> Arc<mesolet_runtime::RuntimeFeatures> {
        self.inner.features()
    }

    fn info(&self) -> &RuntimeInfo {
        self.inner.info()
    }
}

#[async_trait]
impl ContainerService for MeasuredRuntime {
    async fn run_sandbox(&self, spec: &SandboxSpec) -> Result<SandboxStatus> {
        let labels = [("runtime_handler", spec.runtime_handler.as_str())];
        let _timer = self.metrics.time(&SANDBOX_DURATION, &labels);
        let result = self.time("run_podsandbox", self.inner.run_sandbox(spec)).await;
        result.inspect_err(|_| self.metrics.increment(&SANDBOX_ERRORS, &labels))
    }

    async fn stop_sandbox(&self, id: &SandboxId) -> Result<()> {
        self.time("stop_podsandbox", self.inner.stop_sandbox(id)).await
    }

    async fn remove_sandbox(&self, id: &SandboxId) -> Result<()> {
        self.time("remove_podsandbox", self.inner.remove_sandbox(id)).await
    }

    async fn sandbox(&self, id: &SandboxId) -> Result<Option<SandboxStatus>> {
        self.time("podsandbox_status", self.inner.sandbox(id)).await
    }

    async fn create_container(&self, id: &SandboxId, pod: &SandboxSpec, spec: &ContainerSpec) -> Result<ContainerId> {
        self.time("create_container", self.inner.create_container(id, pod, spec)).await
    }

    async fn start_container(&self, id: &ContainerId) -> Result<()> {
        self.time("start_container", self.inner.start_container(id)).await
    }

    async fn update_container(&self, id: &ContainerId, resources: &Resources) -> Result<()> {
        self.time("update_container", self.inner.update_container(id, resources)).await
    }

    async fn stop_container(&self, id: &ContainerId, grace: Duration) -> Result<()> {
        self.time("stop_container", self.inner.stop_container(id, grace)).await
    }

    async fn remove_container(&self, id: &ContainerId) -> Result<()> {
        self.time("remove_container", self.inner.remove_container(id)).await
    }

    async fn container(&self, id: &ContainerId) -> Result<Option<ContainerStatus>> {
        self.time("container_status", self.inner.container(id)).await
    }

    async fn adopt_container(&self, id: &ContainerId, log: &Path) -> Result<()> {
        self.inner.adopt_container(id, log).await
    }

    async fn reopen_log(&self, id: &ContainerId) -> Result<()> {
        self.time("reopen_container_log", self.inner.reopen_log(id)).await
    }

    async fn writable_layer(&self, id: &ContainerId) -> Result<Bytes> {
        self.time("container_stats", self.inner.writable_layer(id)).await
    }

    async fn exec(&self, id: &ContainerId, command: &[String], timeout: Duration) -> Result<ExecOutput> {
        self.time("exec_sync", self.inner.exec(id, command, timeout)).await
    }

    /// One call does the work of two in CRI, so it counts as both.
    async fn list(&self, selector: &Labels) -> Result<Listing> {
        self.time("list_podsandbox", self.time("list_containers", self.inner.list(selector))).await
    }

    fn events(&self, selector: &Labels) -> BoxStream<'static, Event> {
        let metrics = self.metrics.clone();
        let count = move |event: &Event| {
            if *event == Event::Connected {
                metrics.increment(&RUNTIME_EVENT_CONNECTIONS, &[]);
            }
        };
        self.inner.events(selector).inspect(count).boxed()
    }
}

#[async_trait]
impl ImageService for MeasuredRuntime {
    async fn image(&self, name: &str) -> Result<Option<Image>> {
        self.time("image_status", self.inner.image(name)).await
    }

    async fn images(&self) -> Result<Vec<Image>> {
        self.time("list_images", self.inner.images()).await
    }

    async fn pull_image(&self, name: &str, auth: Option<&RegistryAuth>, progress: OnProgress<'_>) -> Result<()> {
        self.time("pull_image", self.inner.pull_image(name, auth, progress)).await
    }

    async fn remove_image(&self, id: &str) -> Result<()> {
        self.time("remove_image", self.inner.remove_image(id)).await
    }
}

/// These last as long as a user's session, which says nothing about the runtime, so they are not timed.
#[async_trait]
impl StreamService for MeasuredRuntime {
    async fn exec_streaming(&self, id: &ContainerId, command: &[String], streams: Streams) -> Result<i32> {
        self.count("exec", self.inner.exec_streaming(id, command, streams)).await
    }

    async fn attach(&self, id: &ContainerId, streams: Streams) -> Result<()> {
        self.count("attach", self.inner.attach(id, streams)).await
    }

    async fn forward_port(&self, id: &SandboxId, port: u16, tunnel: Tunnel) -> Result<()> {
        self.count("port_forward", self.inner.forward_port(id, port, tunnel)).await
    }
}

#[async_trait]
impl PodNetwork for MeasuredRuntime {
    async fn set_pod_cidr(&self, cidr: IpNet) -> Result<bool, Box<dyn std::error::Error + Send + Sync>> {
        self.time("update_runtime_config", self.inner.set_pod_cidr(cidr)).await
    }

    fn bridge_cidr(&self) -> Option<IpNet> {
        self.inner.bridge_cidr()
    }

    async fn network_problem(&self) -> Result<Option<NetworkProblem>, Box<dyn std::error::Error + Send + Sync>> {
        self.inner.network_problem().await
    }

    async fn collect_network_garbage(&self, node: NodeState) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        self.inner.collect_network_garbage(node).await
    }
}

#[cfg(test)]
mod tests {
    use mesolet_runtime::fake::FakeRuntime;

    use super::*;

    #[tokio::test]
    async fn calls_and_failures_are_counted_by_operation() {
        let runtime = MeasuredRuntime { inner: Arc::new(FakeRuntime::default()), metrics: Arc::default() };
        runtime.images().await.unwrap();
        runtime.start_container(&ContainerId("missing".to_owned())).await.unwrap_err();
        let expected = [
            r#"kubelet_runtime_operations_duration_seconds_count{operation_type="list_images"} 1"#,
            r#"kubelet_runtime_operations_duration_seconds_count{operation_type="start_container"} 1"#,
            r#"kubelet_runtime_operations_errors_total{operation_type="list_images"} 0"#,
            r#"kubelet_runtime_operations_errors_total{operation_type="start_container"} 1"#,
            r#"kubelet_runtime_operations_total{operation_type="list_images"} 1"#,
            r#"kubelet_runtime_operations_total{operation_type="start_container"} 1"#,
        ];
        assert_eq!(runtime.metrics.samples("kubelet_runtime"), expected);
    }
}
