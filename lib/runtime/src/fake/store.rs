//! The fake runtime's sandboxes, containers and images, and the rules that real runtimes apply to them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use tokio::sync::broadcast;

use crate::{
    AppliedSecurity, ContainerId, ContainerSpec, ContainerState, ContainerStatus, Error, Event, Exit, Image, Labels,
    Listed, Listing, PidNamespace, Resources, Result, SandboxId, SandboxSpec, SandboxStatus, reference,
};

pub(super) const KILLED: i32 = 128 + 9;

#[derive(Clone, Debug)]
pub struct FakeSandbox {
    pub spec: SandboxSpec,
    pub status: SandboxStatus,
}

#[derive(Clone, Debug)]
pub struct FakeContainer {
    pub sandbox: SandboxId,
    pub spec: ContainerSpec,
    pub status: ContainerStatus,
    /// The runtime creates this file when the container starts. A test may append to it.
    pub log: PathBuf,
    pub(super) ignores_stop_signal: bool,
}

impl FakeContainer {
    pub fn is_running(&self) -> bool {
        matches!(self.status.state, ContainerState::Running { .. })
    }
}

pub(super) struct Store {
    pub(super) sandboxes: BTreeMap<SandboxId, FakeSandbox>,
    pub(super) containers: BTreeMap<ContainerId, FakeContainer>,
    pub(super) images: Vec<Image>,
    pub(super) events: broadcast::Sender<Event>,
    pub(super) drops_events: bool,
    last_id: u32,
}

impl Default for Store {
    fn default() -> Self {
        Self {
            sandboxes: BTreeMap::new(),
            containers: BTreeMap::new(),
            images: Vec::new(),
            events: broadcast::Sender::new(1024),
            drops_events: false,
            last_id: 0,
        }
    }
}

impl Store {
    /// IDs sort in the order of creation.
    pub(super) fn next_id(&mut self) -> String {
        self.last_id += 1;
        format!("{:064x}", self.last_id)
    }

    pub(super) fn emit(&self, event: Event) {
        if !self.drops_events {
            _ = self.events.send(event);
        }
    }

    pub(super) fn list(&self, selector: &Labels) -> Listing {
        let selected = |labels: &Labels| selector.iter().all(|(key, value)| labels.get(key) == Some(value));
        let mut listing = Listing::default();
        for FakeSandbox { status, .. } in self.sandboxes.values().filter(|sandbox| selected(&sandbox.spec.labels)) {
            let SandboxStatus { id, labels, created, ready, .. } = status.clone();
            listing.sandboxes.push(Listed { id, labels, created, running: ready });
        }
        for container in self.containers.values().filter(|container| selected(&container.spec.labels)) {
            let ContainerStatus { id, labels, created, .. } = container.status.clone();
            listing.containers.push(Listed { id, labels, created, running: container.is_running() });
        }
        listing
    }

    pub(super) fn run_sandbox(&mut self, spec: &SandboxSpec) -> Result<SandboxStatus> {
        let name = |spec: &SandboxSpec| (spec.pod.clone(), spec.uid.clone(), spec.node_key.clone(), spec.attempt);
        if let Some(other) = self.sandboxes.values().find(|other| name(&other.spec) == name(spec)) {
            return Err(Error::Failed(format!("the sandbox's name is reserved for {}", other.status.id)));
        }
        for other in self.sandboxes.values().filter(|other| other.status.ready) {
            let taken = other.spec.host_ports();
            if let Some(port) = spec.host_ports().iter().find(|port| taken.iter().any(|it| it.overlaps(port))) {
                return Err(Error::Failed(format!(
                    "host port {} is taken by the pod {}",
                    port.host_port, other.spec.pod
                )));
            }
        }
        let id = SandboxId(self.next_id());
        let ip = Ipv4Addr::from(Ipv4Addr::new(10, 88, 0, 1).to_bits() + self.last_id);
        let ips = if spec.host_network { Vec::new() } else { vec![ip.into()] };
        let status = SandboxStatus { id, labels: spec.labels.clone(), created: Timestamp::now(), ready: true, ips };
        self.sandboxes.insert(status.id.clone(), FakeSandbox { spec: spec.clone(), status: status.clone() });
        Ok(status)
    }

    pub(super) fn ready_sandbox(&self, id: &SandboxId) -> Result<&FakeSandbox> {
        let sandbox = self.sandboxes.get(id).filter(|sandbox| sandbox.status.ready);
        sandbox.ok_or_else(|| Error::Failed(format!("the sandbox {id} is not running")))
    }

    /// The result shows in the container's `spec`.
    pub(super) fn update_container(&mut self, id: &ContainerId, new: &Resources) -> Result<()> {
        self.running_container(id)?;
        if let Some(container) = self.containers.get_mut(id) {
            let resources = &mut container.spec.resources;
            resources.cpu_shares = new.cpu_shares;
            resources.cpu_quota = new.cpu_quota;
            resources.memory_limit = new.memory_limit.or(resources.memory_limit);
        }
        Ok(())
    }

    /// Ends only the sandbox's own process.
    pub(super) fn end_sandbox(&mut self, id: &SandboxId) {
        if let Some(sandbox) = self.sandboxes.get_mut(id).filter(|sandbox| sandbox.status.ready) {
            sandbox.status.ready = false;
            sandbox.status.ips.clear();
            self.emit(Event::Changed { id: id.0.clone() });
        }
    }

    pub(super) fn stop_sandbox(&mut self, id: &SandboxId) {
        for container in self.container_ids(|container| container.sandbox == *id) {
            self.exit(&container, KILLED, None);
        }
        self.end_sandbox(id);
    }

    pub(super) fn remove_sandbox(&mut self, id: &SandboxId) {
        self.stop_sandbox(id);
        for container in self.container_ids(|container| container.sandbox == *id) {
            self.remove_container(&container);
        }
        if self.sandboxes.remove(id).is_some() {
            self.emit(Event::Changed { id: id.0.clone() });
        }
    }

    fn container_ids(&self, selected: impl Fn(&FakeContainer) -> bool) -> Vec<ContainerId> {
        self.containers.iter().filter(|(_, container)| selected(container)).map(|(id, _)| id.clone()).collect()
    }

    pub(super) fn create_container(&mut self, sandbox_id: &SandboxId, spec: &ContainerSpec) -> Result<ContainerId> {
        let sandbox = &self.ready_sandbox(sandbox_id)?.spec;
        // The name is unique within the pod, across all of its sandboxes.
        let in_same_pod = |other: &FakeContainer| {
            let other = self.sandboxes.get(&other.sandbox);
            other.is_some_and(|other| other.spec.uid == sandbox.uid && other.spec.node_key == sandbox.node_key)
        };
        let has_same_name = |other: &FakeContainer| other.spec.name == spec.name && other.spec.attempt == spec.attempt;
        if let Some(other) = self.container_ids(|other| in_same_pod(other) && has_same_name(other)).first() {
            return Err(Error::Failed(format!("the container's name is reserved for {other}")));
        }
        if let PidNamespace::Target(target) = &spec.pid {
            self.running_container(target)?;
        }
        let image = self.image(&spec.image_id)?;
        let image = image.ok_or_else(|| Error::Failed(format!("no such image: {}", spec.image_id)))?;
        let log = sandbox.log_dir.join(&spec.log_path);
        let id = ContainerId(self.next_id());
        let status = ContainerStatus {
            id: id.clone(),
            labels: spec.labels.clone(),
            created: Timestamp::now(),
            state: ContainerState::Created,
            image: spec.image.clone(),
            image_id: image.id,
            security: AppliedSecurity {
                user: None,
                recursive_read_only: spec.mounts.iter().any(|it| it.recursive_read_only),
            },
        };
        let (sandbox, spec) = (sandbox_id.clone(), spec.clone());
        self.containers.insert(id.clone(), FakeContainer { sandbox, spec, status, log, ignores_stop_signal: false });
        Ok(id)
    }

    pub(super) fn start_container(&mut self, id: &ContainerId, ignores_stop_signal: bool) -> Result<()> {
        let container = self.containers.get(id);
        let container = container.ok_or_else(|| Error::Failed(format!("the container {id} no longer exists")))?;
        if container.status.state != ContainerState::Created {
            return Err(Error::Failed(format!("the container {id} was started before")));
        }
        self.ready_sandbox(&container.sandbox)?;
        create_log(&container.log)?;
        self.containers.entry(id.clone()).and_modify(|container| {
            container.status.state = ContainerState::Running { started: Timestamp::now() };
            container.ignores_stop_signal = ignores_stop_signal;
        });
        Ok(())
    }

    /// Leaves a container that has never run exited, with `StartError`.
    pub(super) fn fail_start(&mut self, id: &ContainerId, message: &str) {
        if let Some(container) = self.containers.get_mut(id)
            && container.status.state == ContainerState::Created
        {
            let (reason, message, finished) = ("StartError".to_owned(), message.to_owned(), Timestamp::now());
            container.status.state =
                ContainerState::Exited(Exit { code: 128, reason, message, started: None, finished });
        }
    }

    pub(super) fn running_container(&self, id: &ContainerId) -> Result<&FakeContainer> {
        let container = self.containers.get(id).filter(|container| container.is_running());
        container.ok_or_else(|| Error::Failed(format!("the container {id} is not running")))
    }

    /// Returns whether the container was running. Without a `reason`, the code decides it.
    pub(super) fn exit(&mut self, id: &ContainerId, code: i32, reason: Option<&str>) -> bool {
        let Some(container) = self.containers.get_mut(id) else { return false };
        let ContainerState::Running { started } = container.status.state else { return false };
        container.status.state = ContainerState::Exited(Exit {
            code,
            reason: reason.unwrap_or(if code == 0 { "Completed" } else { "Error" }).to_owned(),
            message: String::new(),
            started: Some(started),
            finished: Timestamp::now(),
        });
        self.emit(Event::Changed { id: id.0.clone() });
        true
    }

    pub(super) fn remove_container(&mut self, id: &ContainerId) {
        self.exit(id, KILLED, None);
        if self.containers.remove(id).is_some() {
            self.emit(Event::Changed { id: id.0.clone() });
        }
    }

    pub(super) fn prune(&mut self) {
        for id in self.container_ids(|container| !container.is_running()) {
            self.remove_container(&id);
        }
    }

    pub(super) fn image(&self, name: &str) -> Result<Option<Image>> {
        reference::check_path_safe(name)?;
        let full = reference::normalize(name);
        let is_named = |image: &&Image| image.id == name || image.tags.contains(&full) || image.digests.contains(&full);
        Ok(self.images.iter().find(is_named).cloned())
    }

    /// Takes the image's tags from any other image that has them.
    pub(super) fn insert_image(&mut self, image: Image) {
        self.images.retain(|other| other.id != image.id);
        for other in &mut self.images {
            other.tags.retain(|tag| !image.tags.contains(tag));
        }
        self.images.push(image);
    }

    pub(super) fn remove_image(&mut self, id: &str) -> Result<()> {
        let Some(image) = self.image(id)? else { return Ok(()) };
        if let Some(user) = self.container_ids(|container| container.status.image_id == image.id).first() {
            return Err(Error::image_in_use(id, &user.0));
        }
        self.images.retain(|other| other.id != image.id);
        Ok(())
    }
}

pub(super) fn create_log(path: &Path) -> Result<()> {
    let create = || {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        File::options().append(true).create(true).open(path)
    };
    create().map(drop).map_err(|error| Error::file("create", path, error))
}
