//! A cluster on one machine. Its Mesos is the **local Mesos**: a stand-in that speaks the real HTTP API, starts
//! executors as real processes and can inject faults. It is meant never to be more lenient than Mesos.
//!
//! | module | job |
//! |---|---|
//! | `master`, `agent` | Each is a state machine (`core`) with a thin shell that does its I/O. |
//! | `embedded` | Both inside another program: [`LocalMesos`]. |
//! | `cluster` | Kubernetes on top of them: [`LocalCluster`]. |
//! | `link` | The protocol between master and agent. |
//! | `faults` | Hooks that drop or delay a message or break a connection. |
//! | `driver` | Runs a state machine on the real clock. |
//! | `server` | The listening socket. |
//! | `access` | Who may connect. |
//! | `wire` | Mesos's media types and error responses. |
//! | `streams` | Outgoing event streams. |
//! | `store` | Versioned records on disk. |
//! | `tasks`, `volumes` | Helpers that master and agent share. |
//! | `error` | Why a master, an agent or a cluster cannot start or go on. |

mod access;
mod agent;
mod cluster;
mod driver;
mod embedded;
mod error;
mod faults;
mod link;
mod master;
mod server;
mod store;
mod streams;
mod tasks;
mod volumes;
mod wire;

pub use access::AccessPolicy;
pub use agent::{Agent, AgentSettings, AgentTimeouts};
pub use cluster::{
    AgentRuntime, ClusterStatus, HostStatus, ImageSource, LocalCluster, OnProgress, PartFlag, PartState, ProgressKind,
    UpOptions, run_host,
};
pub use embedded::LocalMesos;
pub use error::{Error, MasterQueryError};
pub use master::{Master, MasterSettings, MasterTimeouts};
