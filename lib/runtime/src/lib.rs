//! Containers, shaped like CRI: one [`Runtime`] that behaves the same on Docker and on a CRI runtime.
//!
//! | module | job |
//! |---|---|
//! | `traits` | [`Runtime`]: containers, images, streams and capabilities. |
//! | `spec`, `status`, `error` | The types that pass through those traits. |
//! | `features` | What only some versions and configurations of a runtime can do. |
//! | `streams` | Interactive connections: their channels, and the HTTP upgrade that carries them. |
//! | `connect` | Finds a runtime that responds. |
//! | `docker` | The back end for Docker's API. |
//! | `cri` | The back end for CRI v1, with containerd's own API for what CRI lacks. |
//! | `fake` | An in-memory back end for tests, behind the cargo feature `fake`. |
//! | [`mod@reference`] | Image names. |
//! | `starter` | The second process that lets a start outlive its caller. |
//! | `pause` | The built-in sandbox image. |
//! | `deadline` | Deadlines for calls. |
//! | `subscription` | Event streams that reconnect. |
//! | `daemon` | The runtime's own process, and its limits. |
//! | `oom` | Finds out-of-memory kills that the runtime missed. |
//!
//! The pods' network is in `mesolet_network::cni`.

mod connect;
mod cri;
mod daemon;
mod deadline;
mod docker;
mod error;
#[cfg(any(test, feature = "fake"))]
pub mod fake;
mod features;
mod oom;
mod pause;
pub mod reference;
mod spec;
mod starter;
mod status;
mod streams;
mod subscription;
mod traits;

pub use connect::{connect, daemon_pid, run_if_starter};
pub use error::{Error, Result};
pub use features::{HandlerFeatures, RuntimeFeatures};
pub use mesolet_config::{
    CgroupDriver, HairpinMode, NetworkOptions, NetworkPlugin, PodNetworkMode, RuntimeKind, RuntimeOptions,
};
pub use mesolet_network::cni::attachment::release as release_network;
pub use mesolet_network::cni::{NetworkProblem, NodeState};
pub use mesolet_network::host_ports::{PortMapping, Protocol};
pub use spec::{
    ContainerId, ContainerSpec, CpuQuota, Dns, IdRange, Labels, Mount, PidNamespace, Profile, Propagation,
    RegistryAuth, Resources, SandboxId, SandboxSpec, SeLinuxOptions, Security, User, huge_page_name,
};
pub use status::{
    AppliedSecurity, ContainerState, ContainerStatus, ContainerUser, EXEC_OUTPUT_LIMIT, Event, ExecOutput, Exit, Image,
    Listed, Listing, PullProgress, RuntimeCapability, RuntimeInfo, SandboxStatus,
};
pub use streams::{Streams, TerminalSize, Tunnel};
pub use traits::{ContainerService, ImageService, OnProgress, Runtime, StreamService};
