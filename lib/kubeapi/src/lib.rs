//! Talking to an API server.
//!
//! | module | job |
//! |---|---|
//! | [`kubeconfig`] | Reads a kubeconfig, with errors that say what is wrong. |
//! | `connection`, `sockets` | Rate-limited clients whose credentials can come late and be replaced, and their sockets. |
//! | `decoded_pod` | Notes the fields of a pod that this release does not know. |
//! | `reload` | Notices renewed credentials. |
//! | `errors` | Classifies and describes the errors of API calls. |
//! | `watch` | Lists, then watches, forever. |
//! | [`events`], [`lease`], [`pods`], [`trace`] | The writes that both the scheduler and the kubelet make. |

mod connection;
mod decoded_pod;
mod errors;
pub mod events;
pub mod kubeconfig;
pub mod lease;
pub mod pods;
mod reload;
mod sockets;
#[cfg(test)]
mod tests;
pub mod trace;
mod watch;

pub use connection::{Connection, FinishedCall, Rate};
pub use decoded_pod::DecodedPod;
pub use errors::{
    FORBIDDEN_GRACE, explain, is_conflict_or_not_found, is_credential_failure, retry_transient, status_code,
};
pub use watch::{Watched, is_older_version, resource_version_number, watch, watch_as, watch_labelled, watch_pods};
