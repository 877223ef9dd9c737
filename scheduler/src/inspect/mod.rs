//! A read-only view of a running scheduler, from which the console makes all that it shows.
//!
//! | module | job |
//! |---|---|
//! | `inspector` | [`Inspector`]: sends queries to the scheduler's loop, from any task. |
//! | `recorder` | [`Recorder`]: the loop's end. It records what happens, and answers the queries. |
//! | `snapshot` | Copies of the state of pods and agents. |
//! | `history`, `timeline` | What has happened to each pod. |
//! | `activity`, `metrics` | Recent offers and launches, and the Prometheus metrics. |

mod activity;
mod history;
mod inspector;
mod metrics;
mod recorder;
mod snapshot;
mod timeline;

pub use self::activity::ActivitySeries;
pub use self::history::{FalseStarts, PodHistory, StartTimes};
pub use self::inspector::{Inspector, LeaderInfo, Unavailable};
pub use self::recorder::Recorder;
pub use self::snapshot::{AgentSnapshot, ClusterSnapshot, PodSnapshot, PodStage, TaskSnapshot};
pub use self::timeline::{EntrySource, TimelineEntry};
