//! A running scheduler, as the operators' commands see it.
//!
//! | module | job |
//! |---|---|
//! | `reports` | What the operator's port says of the cluster and of one pod. |
//! | `posting` | Where a cluster's leader says it is, and finding it there. |
//! | `client` | Asking it. |

mod client;
mod posting;
mod reports;

pub use self::client::{Login, Password, Scheduler};
pub use self::posting::Posting;
pub(crate) use self::reports::VERSION;
pub use self::reports::{
    AgentReport, AgentState, Allocation, Diagnosis, Entry, FrameworkReport, Leader, Overview, PodReport, Shares,
    Source, StartTimes, State, Status, TaskReport, Why,
};
