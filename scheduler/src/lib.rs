//! The Mesos framework: it turns each pod into one task. Uses neither kubelet nor runtime.
//!
//! | module | job |
//! |---|---|
//! | `policy` | What the operator decides about placing and launching pods. |
//! | `place` | Pure. Whether a pod fits an agent, what it takes there, and why not. |
//! | `core` | Pure. Offers, tasks, executors and reconciliation: events and the time in, calls and a deadline out. |
//! | `storage` | Pure. Claims as Mesos reservations and persistent volumes. |
//! | `roster` | Pure but for its journal's file. Turns manifests into pods, run after run, with no API server. |
//! | `cluster` | An API server's pods as the core's, and its agents as Nodes. Pure but for its watches and writes. |
//! | `driver` | The core's connection to Mesos, and the executor served to the fetcher. |
//! | `service` | [`Service`]: a roster, a driver and perhaps a cluster, with the operator's port. |
//! | `election` | One leader among several schedulers. |
//! | [`operator`] | A running scheduler, as the operators' commands see it. |
//! | [`why`] | Why a pod is not running, and what would fix it. |
//! | [`teardown`] | Removing a framework for good. |
//! | [`run`] | A core and a driver for as long as some pods run, with their output. |

mod cluster;
mod core;
mod driver;
mod election;
mod error;
pub mod operator;
mod place;
mod policy;
mod roster;
pub mod run;
mod service;
mod storage;
pub mod teardown;
pub mod why;

pub use self::cluster::{
    AgentAccess, AgentSelector, CertificateOptions, ClusterOptions, InvalidSelector, VolumeOptions,
};
pub use self::cluster::{FRAMEWORK_ID, lacking_permissions};
pub use self::core::Rehearsal;
pub use self::driver::{Framework, Serving, Supply};
pub use self::error::Error;
pub use self::place::{InvalidPlacement, InvalidPorts, Placement, PortSet, Strategy, Weights};
pub use self::policy::{Policy, Rollout};
pub use self::roster::StateDir;
pub use self::service::{Backend, Console, ConsoleOptions, MesosUi, Service};
