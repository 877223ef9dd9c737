//! Containers, shaped like CRI: one [`Runtime`] that behaves the same on Docker and on a CRI runtime.
//!
//! | module | its job |
//! |---|---|
//! | `interface`, `spec`, `status`, `streams` | The trait, what it is asked to make, and what it answers. |
//! | `options` | The flags, and finding a runtime that answers. |
//! | `docker` | The trait on Docker's API. |
//! | `cri` | The trait on CRI v1, with containerd's own API for what CRI lacks. |
//! | `fake` | The trait in memory, for tests; behind the cargo feature `fake`. |
//! | `network` | CNI configuration and invocation, and host ports. |
//! | `starter` | The process that makes a start outlive its caller. |
//! | `pause` | The built-in sandbox image. |
//! | `subscription` | Event streams that reconnect. |
//! | `upgrade` | HTTP requests that become two-way connections. |
//! | `daemon` | What the kernel says of the runtime's own process. |
//! | `oom` | Why a container ended, when the runtime missed an out-of-memory kill. |
//! | `reference` | The parts of an image's name. |

mod cri;
mod daemon;
mod docker;
#[cfg(any(test, feature = "fake"))]
pub mod fake;
mod interface;
mod network;
mod oom;
mod options;
mod pause;
pub mod reference;
mod spec;
mod starter;
mod status;
mod streams;
mod subscription;
mod upgrade;

pub use interface::{ContainerService, Error, ImageService, Result, Runtime, RuntimeCapability, StreamService};
pub use network::attachment::release_network;
pub use network::{HairpinMode, NetworkOptions, NetworkPlugin, installed_network};
pub use options::{Kind, Options, connect, daemon_pid};
pub use spec::*;
pub use starter::run_if_starter;
pub use status::*;
pub use streams::{Streams, TerminalSize, Tunnel};
