//! An in-memory [`Runtime`] for tests, which needs no root and no daemon.
//!
//! It refuses whatever Docker or containerd refuses: a name or host port that is taken, a missing image, a container in
//! a stopped sandbox, a second start, a command in a container that is not running. No process runs; the test decides
//! when a container exits. Delays use tokio's clock, so they work with paused time.
//!
//! This file has the controls for a test. `services` implements the traits, on the data in `store`.

mod services;
mod store;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use mesolet_pod::Bytes;
use tokio::sync::{Semaphore, watch};

use self::store::Store;
pub use self::store::{FakeContainer, FakeSandbox};
#[cfg(doc)]
use crate::Runtime;
use crate::reference::normalize;
use crate::{
    CgroupDriver, ContainerId, Error, Event, ExecOutput, Image, RegistryAuth, Result, RuntimeCapability,
    RuntimeFeatures, RuntimeInfo, RuntimeKind, SandboxId,
};

/// A method of the runtime's traits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Method {
    RunSandbox,
    StopSandbox,
    RemoveSandbox,
    Sandbox,
    CreateContainer,
    StartContainer,
    UpdateContainer,
    StopContainer,
    RemoveContainer,
    Container,
    AdoptContainer,
    ReopenLog,
    WritableLayer,
    Exec,
    List,
    Image,
    Images,
    PullImage,
    RemoveImage,
    ExecStreaming,
    Attach,
    ForwardPort,
}

/// A call that the runtime received.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Call {
    pub method: Method,
    /// The name of the container, of the sandbox's pod or of the image; the ID if no such object exists; empty for a
    /// listing.
    pub target: String,
}

/// A failure to inject into one call.
#[derive(Clone, Debug)]
pub enum Fault {
    /// The call has no effect, and returns this error. But `Error::Failed` from a start leaves the container exited
    /// with `StartError`, as a real runtime does.
    Fail(Error),
    /// The call takes effect, and returns `Error::Unavailable`.
    LoseResponse,
}

/// The simulated main process of a container.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Process {
    /// Runs until it is stopped, and then exits with 0.
    #[default]
    Runs,
    /// Ignores the stop signal, so it is killed when the grace period ends, and exits with 137.
    IgnoresStopSignal,
    /// Exits with this code as soon as it has started.
    Exits(i32),
}

/// Blocks calls of one method until it is dropped.
#[must_use]
pub struct BlockGuard(Arc<Semaphore>);

impl Drop for BlockGuard {
    fn drop(&mut self) {
        self.0.close();
    }
}

type ExecHandler = dyn Fn(&str, &[String]) -> Result<ExecOutput> + Send + Sync;

/// The behaviour that the test has set up, and the calls so far.
#[derive(Default)]
struct Script {
    calls: Vec<Call>,
    faults: BTreeMap<Method, VecDeque<Fault>>,
    /// A semaphore has no permits, and is closed to let the calls proceed.
    blocked: BTreeMap<Method, Arc<Semaphore>>,
    /// By container name.
    processes: BTreeMap<String, Process>,
    exec: Option<Arc<ExecHandler>>,
    /// The images that can be pulled, by name, and the credentials that each requires.
    registry: BTreeMap<String, (Image, Option<RegistryAuth>)>,
    down: bool,
}

/// Set the public fields before putting it in an `Arc`; everything else takes `&self`.
pub struct FakeRuntime {
    pub info: RuntimeInfo,
    pub features: RuntimeFeatures,
    store: watch::Sender<Store>,
    script: watch::Sender<Script>,
}

impl Default for FakeRuntime {
    fn default() -> Self {
        Self {
            info: RuntimeInfo {
                kind: RuntimeKind::Cri,
                capabilities: &[RuntimeCapability::OomGroup],
                name: "fake".into(),
                version: "1".into(),
                cgroup_driver: CgroupDriver::Cgroupfs,
                image_dir: None,
                sandbox_image: None,
                live_restore: true,
                cni_conf_dir: "/nonexistent".into(),
                cni_bin_dirs: Vec::new(),
            },
            features: RuntimeFeatures::default(),
            store: watch::Sender::default(),
            script: watch::Sender::default(),
        }
    }
}

/// Setting up.
impl FakeRuntime {
    /// Stores an image as if it had been pulled, and also makes it available for pulls.
    pub fn add_image(&self, name: &str) -> Image {
        let image = self.publish_image(name, None);
        self.insert_image(image.clone());
        image
    }

    /// Stores an image exactly as given, for a test that needs its user, size or digests.
    pub fn insert_image(&self, image: Image) {
        update(&self.store, |store| store.insert_image(image));
    }

    /// Makes an image available for pulls, with `auth` only if that is given. Publishing a name again moves its tag to
    /// a new image.
    pub fn publish_image(&self, name: &str, auth: Option<RegistryAuth>) -> Image {
        let id = format!("sha256:{}", update(&self.store, Store::next_id));
        let image = Image { id, tags: vec![normalize(name)], size: Bytes(1 << 20), ..Image::default() };
        update(&self.script, |script| script.registry.insert(normalize(name), (image.clone(), auth)));
        image
    }

    /// Sets how containers of this name behave, from their next start.
    pub fn set_process(&self, container: &str, process: Process) {
        update(&self.script, |script| script.processes.insert(container.to_owned(), process));
    }

    /// Sets the result of commands, given the container's name and the command. By default each exits with 0.
    pub fn on_exec(&self, handler: impl Fn(&str, &[String]) -> Result<ExecOutput> + Send + Sync + 'static) {
        update(&self.script, |script| script.exec = Some(Arc::new(handler)));
    }
}

/// Exits and failures.
impl FakeRuntime {
    /// Ends a running container. Panics if it is not running.
    pub fn exit(&self, id: &ContainerId, code: i32) {
        assert!(update(&self.store, |store| store.exit(id, code, None)), "the container {id} is not running");
    }

    /// Ends a running container with `OOMKilled`. Panics if it is not running.
    pub fn oom_kill(&self, id: &ContainerId) {
        let exited = update(&self.store, |store| store.exit(id, store::KILLED, Some("OOMKilled")));
        assert!(exited, "the container {id} is not running");
    }

    /// Ends the sandbox's own process. Its containers keep running, as they do with a PID namespace of their own.
    pub fn kill_sandbox(&self, id: &SandboxId) {
        update(&self.store, |store| store.end_sandbox(id));
    }

    /// Removes every container that is not running, as `docker container prune` does.
    pub fn prune(&self) {
        update(&self.store, Store::prune);
    }

    /// Makes the next call of `method` fail. Faults for the same method apply in order, one to each call.
    pub fn inject(&self, method: Method, fault: Fault) {
        update(&self.script, |script| script.faults.entry(method).or_default().push_back(fault));
    }

    /// Makes calls of `method` wait, after they are recorded and before they take effect.
    pub fn block(&self, method: Method) -> BlockGuard {
        let gate = Arc::new(Semaphore::new(0));
        update(&self.script, |script| script.blocked.insert(method, gate.clone()));
        BlockGuard(gate)
    }

    /// Stops the daemon: calls return `Error::Unavailable`, and events are lost. Containers keep running.
    pub fn stop_daemon(&self) {
        update(&self.script, |script| script.down = true);
        update(&self.store, |store| store.drops_events = true);
    }

    /// Starts the daemon again, and sends `Event::Connected`.
    pub fn start_daemon(&self) {
        update(&self.script, |script| script.down = false);
        update(&self.store, |store| {
            store.drops_events = false;
            store.emit(Event::Connected);
        });
    }
}

/// Inspecting. None of these counts as a call.
impl FakeRuntime {
    pub fn calls(&self) -> Vec<Call> {
        self.script.borrow().calls.clone()
    }

    /// The target of each call of `method`, in order.
    pub fn calls_of(&self, method: Method) -> Vec<String> {
        self.calls().into_iter().filter(|call| call.method == method).map(|call| call.target).collect()
    }

    /// Oldest first.
    pub fn sandboxes(&self) -> Vec<FakeSandbox> {
        self.store.borrow().sandboxes.values().cloned().collect()
    }

    /// Oldest first.
    pub fn containers(&self) -> Vec<FakeContainer> {
        self.store.borrow().containers.values().cloned().collect()
    }

    /// Waits until a container of this name is running.
    pub async fn wait_until_running(&self, name: &str) -> ContainerId {
        wait_for(&self.store, |store| {
            let mut named = store.containers.values().filter(|container| container.spec.name == name);
            let running = named.find(|container| container.is_running())?;
            Some(running.status.id.clone())
        })
        .await
    }

    /// Waits until `method` has been called `count` times in all.
    pub async fn wait_for_calls(&self, method: Method, count: usize) {
        let reached = |script: &Script| script.calls.iter().filter(|call| call.method == method).count() >= count;
        wait_for(&self.script, |script| reached(script).then_some(())).await;
    }
}

/// Changes the value, and wakes every `wait_for`.
fn update<T, R>(value: &watch::Sender<T>, change: impl FnOnce(&mut T) -> R) -> R {
    let mut result = None;
    value.send_modify(|value| result = Some(change(value)));
    result.expect("`send_modify` runs the closure")
}

async fn wait_for<T, R>(value: &watch::Sender<T>, find: impl Fn(&T) -> Option<R>) -> R {
    let mut changes = value.subscribe();
    loop {
        if let Some(found) = find(&changes.borrow_and_update()) {
            return found;
        }
        changes.changed().await.expect("the sender is borrowed");
    }
}
