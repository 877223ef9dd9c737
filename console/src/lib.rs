//! What an operator sees: the reports of `status` and `why`, the dashboard, and `doctor`.
//!
//! It reads a scheduler only through [`mesolet_scheduler::inspect`]. The binary turns the reports into terminal text.
//!
//! | module | job |
//! |---|---|
//! | [`report`] | The reports on the cluster and on one pod, as they are sent in JSON. |
//! | `diagnosis` | Pure. Why a pod is not running, and what would fix it. |
//! | `reporter` | Makes the reports from the scheduler's snapshots and the master's list of agents, and caches them. |
//! | `server` | [`ConsoleServer`]: the scheduler's `--listen` port, with the reports, health, metrics and the dashboard. |
//! | `client`, [`leader`] | [`ConsoleClient`] reads that port, and `leader` finds it through the API server. |
//! | [`why`] | Joins the scheduler's report on a pod with the API server's pod and events. |
//! | [`connection`] | Whether a pod may connect to a destination, and which policy decides that. |
//! | [`doctor`] | Checks a node, or a cluster from the scheduler's machine. |

mod client;
pub mod connection;
mod diagnosis;
pub mod doctor;
pub mod leader;
pub mod report;
mod reporter;
mod server;
pub mod why;

pub use self::client::{ClientError, ConsoleClient, Login, SchedulerSettings};
pub use self::reporter::MesosUi;
pub use self::server::{ConsoleServer, InvalidPassword, Password, ServerError, ServerOptions};
