//! What a runtime says of the things it holds.

use std::fmt;
use std::iter::Sum;
use std::net::IpAddr;
use std::path::PathBuf;

use jiff::Timestamp;
pub use mesolet_config::CgroupDriver;
use mesolet_pod::Bytes;

use crate::{Labels, User};

macro_rules! id {
    ($name:ident) => {
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub String);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.0)
            }
        }
    };
}

id!(SandboxId);
id!(ContainerId);

/// Fixed for the life of a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RuntimeInfo {
    /// `docker` or `containerd`, say: the scheme of container IDs in a pod's status.
    pub name: String,
    pub version: String,
    pub cgroup_driver: CgroupDriver,
    /// A directory on the file system that holds the images.
    pub image_dir: Option<PathBuf>,
    /// Whether containers outlive a restart of the daemon.
    pub live_restore: bool,
    pub cni_conf_dir: PathBuf,
    /// Where CNI plugins are looked for. Empty if a CRI runtime does not say.
    pub cni_bin_dirs: Vec<PathBuf>,
}

/// What one cheap call tells of everything that carries some labels.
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
    /// Its process lives and its network is set up.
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
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ContainerState {
    Created,
    Running {
        started: Timestamp,
    },
    /// Its log file is complete by now.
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
    /// The sandbox or container with this ID exited or was removed, and may well be no one's of ours.
    Changed { id: String },
    /// The stream is live, at first and again after a break: what happened before must be found by listing.
    Connected,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Image {
    pub id: String,
    pub tags: Vec<String>,
    pub digests: Vec<String>,
    pub size: Bytes,
    /// Filled in by `Runtime::image` only.
    pub user: Option<User>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PullProgress {
    pub done: Bytes,
    /// Grows as layers become known; zero while none is.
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

/// Whether a start failed because containerd's shim gave up waiting for a daemon that was frozen. The container's program
/// has not run then, so it may be started again. Only the message tells, and only its beginning counts, since other causes
/// quote the pod's command.
pub(crate) fn shim_timed_out(message: &str) -> bool {
    let cause = message.split(": ").find(|part| !part.starts_with("failed to create "));
    cause == Some("failed to start io pipe copy") && message.contains("context deadline exceeded")
}
