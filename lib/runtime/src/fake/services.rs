//! The runtime's traits on the fake: each call is recorded, may be blocked or failed, and then acts on the store.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use ipnet::IpNet;
use mesolet_network::cni::{NetworkProblem, NodeState, PodNetwork};
use mesolet_pod::Bytes;
use tokio_stream::wrappers::BroadcastStream;

use super::store::{KILLED, Store, create_log};
use super::{Call, FakeRuntime, Fault, Method, Process, update, wait_for};
use crate::reference::normalize;
use crate::{
    ContainerId, ContainerService, ContainerSpec, ContainerStatus, EXEC_OUTPUT_LIMIT, Error, Event, ExecOutput, Image,
    ImageService, Labels, Listing, OnProgress, PullProgress, RegistryAuth, Resources, Result, Runtime, RuntimeFeatures,
    RuntimeInfo, SandboxId, SandboxSpec, SandboxStatus, StreamService, Streams, Tunnel,
};

impl FakeRuntime {
    async fn call<T>(&self, method: Method, target: &str, effect: impl Future<Output = Result<T>>) -> Result<T> {
        let gate = update(&self.script, |script| {
            script.calls.push(Call { method, target: target.to_owned() });
            script.blocked.get(&method).cloned()
        });
        // A real call never completes on its first poll.
        tokio::task::yield_now().await;
        if let Some(gate) = gate {
            _ = gate.acquire().await;
        }
        let unavailable = || Error::Unavailable("the fake runtime does not answer".into());
        if self.script.borrow().down {
            return Err(unavailable());
        }
        match update(&self.script, |script| script.faults.get_mut(&method)?.pop_front()) {
            None => effect.await,
            Some(Fault::Fail(error)) => Err(error),
            Some(Fault::LoseResponse) => {
                _ = effect.await;
                Err(unavailable())
            }
        }
    }

    /// A call whose effect is one change to the store.
    async fn call_store<T>(
        &self,
        method: Method,
        target: &str,
        effect: impl FnOnce(&mut Store) -> Result<T>,
    ) -> Result<T> {
        self.call(method, target, async { update(&self.store, effect) }).await
    }

    fn pod_name(&self, id: &SandboxId) -> String {
        self.store.borrow().sandboxes.get(id).map_or(&id.0, |sandbox| &sandbox.spec.pod.name).clone()
    }

    fn container_name(&self, id: &ContainerId) -> String {
        self.store.borrow().containers.get(id).map_or(&id.0, |container| &container.spec.name).clone()
    }

    async fn wait_for_exit(&self, id: &ContainerId) {
        wait_for(&self.store, |store| store.running_container(id).err()).await;
    }

    fn run_command(&self, id: &ContainerId, command: &[String]) -> Result<ExecOutput> {
        let name = self.store.borrow().running_container(id)?.spec.name.clone();
        let handler = self.script.borrow().exec.clone();
        handler.map_or(Ok(ExecOutput::default()), |handler| handler(&name, command))
    }
}

impl Runtime for FakeRuntime {
    fn info(&self) -> &RuntimeInfo {
        &self.info
    }

    fn features(&self) -> Arc<RuntimeFeatures> {
        self.features.clone().into()
    }
}

#[async_trait]
impl ContainerService for FakeRuntime {
    async fn run_sandbox(&self, spec: &SandboxSpec) -> Result<SandboxStatus> {
        self.call_store(Method::RunSandbox, &spec.pod.name, |store| store.run_sandbox(spec)).await
    }

    async fn stop_sandbox(&self, id: &SandboxId) -> Result<()> {
        let stop = |store: &mut Store| {
            store.stop_sandbox(id);
            Ok(())
        };
        self.call_store(Method::StopSandbox, &self.pod_name(id), stop).await
    }

    async fn remove_sandbox(&self, id: &SandboxId) -> Result<()> {
        let remove = |store: &mut Store| {
            store.remove_sandbox(id);
            Ok(())
        };
        self.call_store(Method::RemoveSandbox, &self.pod_name(id), remove).await
    }

    async fn sandbox(&self, id: &SandboxId) -> Result<Option<SandboxStatus>> {
        let inspect = |store: &mut Store| Ok(store.sandboxes.get(id).map(|sandbox| sandbox.status.clone()));
        self.call_store(Method::Sandbox, &self.pod_name(id), inspect).await
    }

    async fn create_container(&self, id: &SandboxId, _: &SandboxSpec, spec: &ContainerSpec) -> Result<ContainerId> {
        self.call_store(Method::CreateContainer, &spec.name, |store| store.create_container(id, spec)).await
    }

    async fn start_container(&self, id: &ContainerId) -> Result<()> {
        let name = self.container_name(id);
        let start = |store: &mut Store| {
            let process = self.script.borrow().processes.get(&name).copied().unwrap_or_default();
            store.start_container(id, process == Process::IgnoresStopSignal)?;
            if let Process::Exits(code) = process {
                store.exit(id, code, None);
            }
            Ok(())
        };
        let result = self.call_store(Method::StartContainer, &name, start).await;
        if let Err(Error::Failed(message)) = &result {
            update(&self.store, |store| store.fail_start(id, message));
        }
        result
    }

    async fn update_container(&self, id: &ContainerId, resources: &Resources) -> Result<()> {
        let resize = |store: &mut Store| store.update_container(id, resources);
        self.call_store(Method::UpdateContainer, &self.container_name(id), resize).await
    }

    async fn stop_container(&self, id: &ContainerId, grace: Duration) -> Result<()> {
        let stop = async {
            let ignores = self.store.borrow().containers.get(id).is_some_and(|it| it.ignores_stop_signal);
            if ignores {
                _ = tokio::time::timeout(grace, self.wait_for_exit(id)).await;
            }
            let code = if ignores || grace.is_zero() { KILLED } else { 0 };
            update(&self.store, |store| store.exit(id, code, None));
            Ok(())
        };
        self.call(Method::StopContainer, &self.container_name(id), stop).await
    }

    async fn remove_container(&self, id: &ContainerId) -> Result<()> {
        let remove = |store: &mut Store| {
            store.remove_container(id);
            Ok(())
        };
        self.call_store(Method::RemoveContainer, &self.container_name(id), remove).await
    }

    async fn container(&self, id: &ContainerId) -> Result<Option<ContainerStatus>> {
        let inspect = |store: &mut Store| Ok(store.containers.get(id).map(|container| container.status.clone()));
        self.call_store(Method::Container, &self.container_name(id), inspect).await
    }

    async fn adopt_container(&self, id: &ContainerId, _: &Path) -> Result<()> {
        self.call_store(Method::AdoptContainer, &self.container_name(id), |_| Ok(())).await
    }

    async fn reopen_log(&self, id: &ContainerId) -> Result<()> {
        let reopen = |store: &mut Store| create_log(&store.running_container(id)?.log);
        self.call_store(Method::ReopenLog, &self.container_name(id), reopen).await
    }

    async fn writable_layer(&self, id: &ContainerId) -> Result<Bytes> {
        self.call_store(Method::WritableLayer, &self.container_name(id), |_| Ok(Bytes(0))).await
    }

    async fn exec(&self, id: &ContainerId, command: &[String], _: Duration) -> Result<ExecOutput> {
        let run = async { self.run_command(id, command) };
        let mut result = self.call(Method::Exec, &self.container_name(id), run).await?;
        result.output.truncate(EXEC_OUTPUT_LIMIT);
        Ok(result)
    }

    async fn list(&self, selector: &Labels) -> Result<Listing> {
        self.call_store(Method::List, "", |store| Ok(store.list(selector))).await
    }

    /// Like containerd, it ignores the selector.
    fn events(&self, _: &Labels) -> BoxStream<'static, Event> {
        let store = self.store.borrow();
        // A subscriber that fell behind has missed events, as after a reconnection.
        let changes = BroadcastStream::new(store.events.subscribe()).map(|event| event.unwrap_or(Event::Connected));
        let connected = (!store.drops_events).then_some(Event::Connected);
        stream::iter(connected).chain(changes).chain(stream::pending()).boxed()
    }
}

#[async_trait]
impl PodNetwork for FakeRuntime {
    async fn set_pod_cidr(&self, _: IpNet) -> Result<bool, Box<dyn std::error::Error + Send + Sync>> {
        Ok(false)
    }

    fn bridge_cidr(&self) -> Option<IpNet> {
        None
    }

    async fn network_problem(&self) -> Result<Option<NetworkProblem>, Box<dyn std::error::Error + Send + Sync>> {
        Ok(None)
    }

    async fn collect_network_garbage(&self, _: NodeState) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        Ok(())
    }
}

#[async_trait]
impl ImageService for FakeRuntime {
    async fn image(&self, name: &str) -> Result<Option<Image>> {
        self.call_store(Method::Image, name, |store| store.image(name)).await
    }

    async fn images(&self) -> Result<Vec<Image>> {
        let without_user = |image: &Image| Image { user: None, ..image.clone() };
        self.call_store(Method::Images, "", |store| Ok(store.images.iter().map(without_user).collect())).await
    }

    async fn pull_image(&self, name: &str, auth: Option<&RegistryAuth>, progress: OnProgress<'_>) -> Result<()> {
        let pull = async {
            let published = self.script.borrow().registry.get(&normalize(name)).cloned();
            let (image, required) = published.ok_or_else(|| Error::Failed(format!("{name}: not found")))?;
            if required.is_some_and(|required| auth != Some(&required)) {
                return Err(Error::Failed(format!("{name}: 401 Unauthorized")));
            }
            progress(PullProgress { done: image.size, total: image.size });
            self.insert_image(image);
            Ok(())
        };
        self.call(Method::PullImage, name, pull).await
    }

    async fn remove_image(&self, id: &str) -> Result<()> {
        self.call_store(Method::RemoveImage, id, |store| store.remove_image(id)).await
    }
}

#[async_trait]
impl StreamService for FakeRuntime {
    async fn exec_streaming(&self, id: &ContainerId, command: &[String], streams: Streams) -> Result<i32> {
        let run = async {
            let ExecOutput { code, output } = self.run_command(id, command)?;
            if let Some(stdout) = streams.stdout {
                _ = stdout.send(output.into()).await;
            }
            Ok(code)
        };
        self.call(Method::ExecStreaming, &self.container_name(id), run).await
    }

    /// The container prints nothing.
    async fn attach(&self, id: &ContainerId, _: Streams) -> Result<()> {
        let attach = async {
            self.store.borrow().running_container(id)?;
            self.wait_for_exit(id).await;
            Ok(())
        };
        self.call(Method::Attach, &self.container_name(id), attach).await
    }

    /// Every port echoes its input.
    async fn forward_port(&self, id: &SandboxId, _: u16, mut tunnel: Tunnel) -> Result<()> {
        let echo = async {
            self.store.borrow().ready_sandbox(id)?;
            while let Some(bytes) = tunnel.to_pod.recv().await
                && tunnel.from_pod.send(bytes).await.is_ok()
            {}
            Ok(())
        };
        self.call(Method::ForwardPort, &self.pod_name(id), echo).await
    }
}
