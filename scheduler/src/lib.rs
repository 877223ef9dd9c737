//! The Mesos framework: it turns each pod into one task. Uses neither kubelet nor runtime.
//!
//! To follow a pod from the API server to its `ACCEPT` and its binding, start at `cluster/pods/mod.rs`.
//!
//! | module | job |
//! |---|---|
//! | `policy` | What the operator decides about placing and launching pods. |
//! | `core` | Pure. Offers, tasks, executors and reconciliation: events and the time in, calls and a deadline out. |
//! | `storage` | Pure. Claims as Mesos reservations and persistent volumes. |
//! | `manifests` | Runs and restarts the pods of manifests, and keeps the journal. Owns a service's `Core`. |
//! | `cluster` | The API server's side: feeds its pods to the core, binds them, and keeps a Node for each agent. |
//! | `framework` | [`Framework`]: the framework's settings. |
//! | `network_features` | What those settings ask of the network, and who enforces NetworkPolicies. |
//! | `driver` | The core's connection to Mesos. |
//! | `acls` | The ACLs that the principal is found to lack. |
//! | `artifacts` | The HTTP server from which agents fetch the executor. |
//! | `service` | [`Service`]: the long-running scheduler's loop, over manifests and perhaps an API server. |
//! | `election`, `leader_record` | One leader among several schedulers, and where it can be found. |
//! | `log`, `error` | Log lines for the core's notices, warnings that are logged once, and fatal errors. |
//! | [`inspect`] | Snapshots, history and metrics of a running service, for the console. |
//! | [`one_shot`] | A framework that lasts only as long as its pods, for `mesolet run`. |
//! | [`restart`] | Draining a Node and replacing its executor. |
//! | [`teardown`] | Removing a framework for good. |

mod acls;
mod artifacts;
mod cluster;
mod core;
mod driver;
mod election;
mod error;
mod framework;
pub mod inspect;
mod leader_record;
mod log;
mod manifests;
mod network_features;
pub mod one_shot;
mod policy;
mod reserved_ports;
mod resize;
mod service;
mod storage;
pub mod teardown;

pub use mesolet_placement::{Scoring, Strategy, Weights};

pub use self::acls::MissingAcls;
pub use self::artifacts::{ExecutorProvider, ExecutorSource};
pub use self::cluster::{
    AgentAccess, AgentSelector, CertificateOptions, ClusterOptions, InvalidSelector, LoadBalancerOptions,
};
pub use self::cluster::{CONFIG_MAP, FRAMEWORK_ID, VolumeOptions, missing_permissions, pod_addresses, restart};
pub use self::core::PlacementHarness;
pub use self::driver::DriverError;
pub use self::error::{Error, JournalError};
pub use self::framework::Framework;
pub use self::leader_record::{ConsoleAddress, LeaderRecord};
pub use self::manifests::StateDir;
pub use self::network_features::{NetworkFeatures, PolicyEnforcement};
pub use self::policy::{InvalidPorts, Policy, PortSet, RolloutPolicy};
pub use self::reserved_ports::ReservedPorts;
pub use self::service::{Backend, Service};
