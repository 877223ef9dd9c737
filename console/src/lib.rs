//! `mesolet doctor`: what would keep pods from running, on a node or as a scheduler sees it, and how to mend it.
//!
//! | module | job |
//! |---|---|
//! | `plan` | What to look at, and with which settings. |
//! | `gather` | Asks the machine, Mesos and the API server. It decides nothing, and only `probe` changes anything. |
//! | `facts` | What was learnt, as plain data. |
//! | `judge` | Pure. Facts in, findings out. |
//! | `report` | The findings. |

mod facts;
mod gather;
mod judge;
mod plan;
mod report;

pub use gather::leader_settings;
pub use plan::{InvalidRange, Mesos, NodePlan, PortRange, SchedulerPlan};
pub use report::{Finding, Report, Status};

/// This machine as a node. With `mesos`, also its agent, and its clock against the master's.
pub async fn examine_node(plan: &NodePlan, mesos: Option<&Mesos>) -> Report {
    judge::node(plan, &gather::node(plan, mesos).await)
}

/// Mesos, its agents and the API server, as a scheduler on this machine would find them.
pub async fn examine_scheduler(plan: &SchedulerPlan) -> Report {
    judge::scheduler(plan, &gather::scheduler(plan).await)
}
