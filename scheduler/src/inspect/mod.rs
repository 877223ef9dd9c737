//! A read-only view of a running scheduler, from which the console makes all that it shows.
//!
//! | module | job |
//! |---|---|
//! | `inspector` | [`Inspector`] sends queries to the scheduler's loop, and [`InspectorBackend`] answers them. |
//! | `snapshot` | Copies of the state of pods and agents. |
//! | `history` | What has happened to each pod. |
//! | `activity`, `metrics` | Recent offers and launches, and the Prometheus metrics. |

mod activity;
mod history;
mod inspector;
mod metrics;
mod snapshot;

pub use self::activity::ActivitySeries;
pub use self::history::{EntrySource, FailedLaunches, PodHistory, StartTimes, TimelineEntry};
pub use self::inspector::{Inspector, InspectorBackend, LeaderInfo, Unavailable};
pub use self::snapshot::{AgentSnapshot, ClusterSnapshot, PodSnapshot, PodStage, TaskSnapshot};
pub use crate::core::TaskSize;
