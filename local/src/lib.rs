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
//! | `driver` | Runs a state machine on the real clock, and keeps its outgoing streams. |
//! | `server` | The listening socket, and who may call it. |
//! | `auth` | Mesos's authentication and ACLs. |
//! | `flags` | Flags in Mesos's forms. |
//! | `wire` | Mesos's media types and error responses. |
//! | `store` | Versioned records on disk. |
//! | `tasks` | What master and agent both need to know of tasks. |
//! | `error` | Why a master, an agent or a cluster cannot start or go on. |

mod agent;
mod auth;
mod cluster;
mod driver;
mod embedded;
mod error;
mod faults;
mod flags;
mod link;
mod master;
mod server;
mod store;
mod tasks;
mod wire;

pub use agent::{Agent, AgentAuth, AgentSettings, AgentTimeouts, IsolationSettings};
pub use cluster::{
    AgentRuntime, ClusterStatus, HostStatus, ImageSource, LocalCluster, OnProgress, PartFlag, PartState, ProgressKind,
    UpOptions, run_host,
};
pub use embedded::LocalMesos;
pub use error::Error;
pub use master::{Master, MasterAuth, MasterSettings, MasterTimeouts};
pub use server::{AccessPolicy, ServerSettings};
