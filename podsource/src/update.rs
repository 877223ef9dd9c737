//! What a source says.

use std::time::Duration;

pub use mesolet_config::Source;
use mesolet_pod::{Bundle, PodUid};

#[derive(Clone, Debug, PartialEq)]
pub enum Update {
    /// All of the source's pods: those not listed are removed. The first one opens the source's gate.
    Snapshot(Vec<Bundle>),
    /// From [`Source::ApiServer`], a pod with no node is one whose bind is expected: only its sandbox may be begun.
    Upsert(Bundle),
    /// Said again of a pod that is stopping, it can only bring the deadline nearer.
    Remove(PodUid, Removal),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Removal {
    /// Replaces the pod's own grace period.
    pub grace: Option<Duration>,
    /// For the log.
    pub reason: String,
}

impl Removal {
    /// Of a pod that its API server no longer has. The grace is short: its name, address and ports may already be
    /// another's.
    pub fn vanished() -> Self {
        Self { grace: Some(Duration::from_secs(2)), reason: "it was deleted from the API server".to_owned() }
    }
}
