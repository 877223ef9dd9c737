//! Talking to an API server.
//!
//! - `kubeconfig`: reading one, with errors that say what is wrong.
//! - `connection`: rate-limited clients whose credentials can come late and be replaced; `explain`: their errors.
//! - `dial`: their sockets, which notice a peer that has gone.
//! - `watch`: list, then watch, for ever.
//! - [`events`], [`lease`], [`pods`], [`trace`]: the writes that the scheduler and the kubelet both make.

mod connection;
mod dial;
pub mod events;
mod explain;
pub mod kubeconfig;
pub mod lease;
pub mod pods;
#[cfg(test)]
mod tests;
pub mod trace;
mod watch;

pub use connection::{Connection, Rate};
pub use explain::{explain, status_code};
pub use watch::{Watched, revision, watch, watch_as};
