//! What a runtime reports about itself, its sandboxes, containers and images.

use std::iter::Sum;
use std::net::IpAddr;
use std::path::PathBuf;

use jiff::Timestamp;
use mesolet_config::{CgroupDriver, RuntimeKind};
use mesolet_pod::Bytes;

use crate::{ContainerId, Labels, SandboxId, User};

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

/// Fixed for the life of a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RuntimeInfo {
    /// The value of `--runtime` that selects this back end, for a node to store its choice.
    pub kind: RuntimeKind,
    pub capabilities: &'static [RuntimeCapability],
    /// Such as `docker` or `containerd`. It is the scheme of container IDs in a pod's status.
    pub name: String,
    pub version: String,
    pub cgroup_driver: CgroupDriver,
    /// A directory on the file system that holds the images.
    pub image_dir: Option<PathBuf>,
    /// The image of the sandboxes. `None` if a CRI runtime does not report it.
    pub sandbox_image: Option<String>,
    /// Whether containers outlive a restart of the daemon.
    pub live_restore: bool,
    pub cni_conf_dir: PathBuf,
    /// Where CNI plugins are looked for. Empty if a CRI runtime does not report it.
    pub cni_bin_dirs: Vec<PathBuf>,
}

/// A summary of the sandboxes and containers that match a label selector.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Listing {
    pub sandboxes: Vec<Listed<SandboxId>>,
    pub containers: Vec<Listed<ContainerId>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listed<Id> {
    pub id: Id,
    pub labels: Labels,
    pub created: Timestamp,
    /// For a sandbox, whether it is ready.
    pub running: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SandboxStatus {
    pub id: SandboxId,
    pub labels: Labels,
    pub created: Timestamp,
    /// The sandbox's process is running and its network is set up.
    pub ready: bool,
    /// Empty on the host's network, and once it has stopped.
    pub ips: Vec<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ContainerStatus {
    pub id: ContainerId,
    pub labels: Labels,
    pub created: Timestamp,
    pub state: ContainerState,
    pub image: String,
    pub image_id: String,
    pub security: AppliedSecurity,
}

/// The settings that a container has, where they can differ from what its pod asks for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AppliedSecurity {
    /// `None` if the runtime does not report it.
    pub user: Option<ContainerUser>,
    /// Whether any of its mounts is recursively read-only.
    pub recursive_read_only: bool,
}

/// The identity with which a container's first process started.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ContainerUser {
    pub uid: i64,
    pub gid: i64,
    pub supplemental_groups: Vec<i64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ContainerState {
    Created,
    Running {
        started: Timestamp,
    },
    /// By the time this is reported, the container's log file is complete.
    Exited(Exit),
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Exit {
    pub code: i32,
    /// `Completed`, `Error`, `OOMKilled`, or `StartError` with code 128.
    pub reason: String,
    pub message: String,
    /// `None` if it never ran.
    pub started: Option<Timestamp>,
    pub finished: Timestamp,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// The sandbox or container with this ID exited or was removed. It may belong to another node or program.
    Changed { id: String },
    /// The stream has connected or reconnected. Earlier changes were missed, so the caller must list again.
    Connected,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Image {
    pub id: String,
    pub tags: Vec<String>,
    pub digests: Vec<String>,
    pub size: Bytes,
    /// Filled in by `ImageService::image` only.
    pub user: Option<User>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PullProgress {
    pub done: Bytes,
    /// Grows as layers become known; zero until the first is.
    pub total: Bytes,
}

impl<'a> Sum<&'a Self> for PullProgress {
    fn sum<I: Iterator<Item = &'a Self>>(layers: I) -> Self {
        layers.fold(Self::default(), |sum, layer| Self {
            done: Bytes(sum.done.0 + layer.done.0),
            total: Bytes(sum.total.0 + layer.total.0),
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ExecOutput {
    pub code: i32,
    /// Standard output and standard error, cut at `EXEC_OUTPUT_LIMIT`.
    pub output: Vec<u8>,
}

pub const EXEC_OUTPUT_LIMIT: usize = 10 * 1024;
