//! The Mesos framework: it turns each pod into one task. Uses neither kubelet nor runtime.
//!
//! | module | job |
//! |---|---|
//! | `place` | Pure. Whether a pod fits an agent, what it takes there, and why not. |
//! | `core` | Pure. Offers, tasks, executors and reconciliation: events and the time in, calls and a deadline out. |
//! | `roster` | Pure but for its journal's file. Turns manifests into pods, run after run, with no API server. |
//! | `driver` | The core's connection to Mesos, and the executor served to the fetcher. |
//! | `service` | [`Service`]: a roster and a driver, with the operator's port. |
//! | [`run`] | A core and a driver for as long as some pods run, with their output. |

mod core;
mod driver;
mod error;
mod place;
mod policy;
mod roster;
pub mod run;
mod service;

pub use self::driver::{Framework, Supply};
pub use self::error::Error;
pub use self::place::{InvalidPorts, PortSet};
pub use self::policy::Policy;
pub use self::roster::StateDir;
pub use self::service::Service;
