//! The Mesos v1 HTTP API. It knows nothing of pods.
//!
//! | module | job |
//! |---|---|
//! | [`v1`] | The messages. `agent`, `ids` and `task` add methods to them. |
//! | [`acl`] | The names of ACLs, and what a missing one hides. |
//! | [`acl_rules`] | What the ACLs in a master's or agent's flags allow. |
//! | `causes` | Classifies the causes that Mesos gives only as text. |
//! | `encoding` | Protobuf and Mesos's JSON, behind [`Encoding`]. |
//! | [`recordio`] | The framing of subscriptions. |
//! | [`duration`] | Mesos's spelling of durations. |
//! | [`resources`] | Exact arithmetic on resources, and their text form. |
//! | [`detect`] | Addresses of masters and agents, and which master leads. |
//! | [`client`] | Scheduler, executor and operator clients. |

pub mod acl;
pub mod acl_rules;
mod agent;
mod causes;
pub mod client;
pub mod detect;
pub mod duration;
mod encoding;
mod ids;
pub mod recordio;
pub mod resources;
mod task;
pub mod v1;

pub use causes::{FrameworkError, is_fetch_failure};
pub use encoding::{DecodeError, Encoding, Message};
pub use ids::{InvalidId, MAX_ID_BYTES, validate_id};
