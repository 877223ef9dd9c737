//! `mesolet doctor`: what would keep pods from running, on a node or as a scheduler sees it, and how to fix it.
//!
//! | module | job |
//! |---|---|
//! | `options` | What to check, and with which settings. |
//! | `leader_settings` | Reads those settings from a running scheduler. |
//! | `collect` | Asks the machine, Mesos and the API server. It decides nothing, and only its `probe` changes anything. |
//! | `observed`, `error` | What was collected, as plain data, and why something could not be. |
//! | `checks` | Pure. Turns observations into findings. |
//! | `report` | The findings. |

mod checks;
mod collect;
mod error;
mod leader_settings;
mod observed;
mod options;
mod report;

pub use self::leader_settings::leader_settings;
pub use self::options::{ClusterCheck, InvalidRange, MesosAccess, NodeCheck, PortRange};
pub use self::report::{Finding, Report, Severity};

/// Checks this machine as a node. With `mesos`, also checks its agent, and its clock against the master's.
pub async fn check_node(options: &NodeCheck, mesos: Option<&MesosAccess>) -> Report {
    checks::node(options, &collect::node(options, mesos).await)
}

/// Checks Mesos, its agents and the API server, as a scheduler on this machine would find them.
pub async fn check_cluster(options: &ClusterCheck) -> Report {
    checks::cluster(options, &collect::cluster(options).await)
}
