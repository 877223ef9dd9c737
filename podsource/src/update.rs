//! The updates that a source sends.

use std::time::Duration;

pub use mesolet_config::Source;
use mesolet_pod::{PodBundle, PodUid};

#[derive(Clone, Debug, PartialEq)]
pub enum Update {
    /// All of the source's pods: those not listed are removed. The first snapshot marks the source as ready.
    Snapshot(Vec<PodBundle>),
    /// From [`Source::ApiServer`], a pod with no `nodeName` is about to be bound: only its sandbox may be created.
    Upsert(PodBundle),
    /// If the pod is already stopping, this can only shorten its grace period.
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
    /// For a pod that the API server no longer has. The grace period is short, since the pod's name, address and ports
    /// may already belong to another.
    pub fn deleted_from_api_server() -> Self {
        Self { grace: Some(Duration::from_secs(2)), reason: "it was deleted from the API server".to_owned() }
    }
}
