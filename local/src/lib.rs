//! A cluster on one machine. Its Mesos is the **local Mesos**: a stand-in that speaks the real HTTP API, starts
//! executors as real processes and can inject faults. It is meant never to be more lenient than Mesos.
//!
//! | module | job |
//! |---|---|
//! | `master`, `agent` | Each a state machine (`core`) with a thin shell. |
//! | `embedded` | Both inside another program: [`LocalMesos`]. |
//! | `cluster` | Kubernetes on top of them: [`LocalCluster`]. |
//! | `link` | What they say to each other. |
//! | `faults` | Hooks that drop or delay a message or break a connection. |
//! | `driver` | Runs a state machine on the clock. |
//! | `server`, `wire`, `access` | The socket, Mesos's HTTP rules, and who may connect. |
//! | `store` | Versioned records. |
//! | `tasks`, `volumes` | What both know of a task and of a volume. |
//! | `error` | Why any of them cannot start or go on. |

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
mod tasks;
mod volumes;
mod wire;

pub use access::Access;
pub use agent::{Agent, AgentSettings, AgentTimeouts};
pub use cluster::{ControlPlane, HostStatus, Image, LocalCluster, PartState, Progress, Status, Wishes, run_host};
pub use embedded::LocalMesos;
pub use error::Error;
pub use master::{Master, MasterSettings, MasterTimeouts};
