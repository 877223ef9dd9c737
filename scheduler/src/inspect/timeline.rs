//! The events in one pod's life, with repeats merged as Kubernetes merges Events.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub(super) const MAX_ENTRIES: usize = 40;
/// A full timeline keeps this many of its first entries, since they show how the pod began.
const FIRST_ENTRIES: usize = 6;
pub(super) const MAX_MESSAGE_BYTES: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TimelineEntry {
    /// The time of the latest repeat.
    pub time: Timestamp,
    pub first: Timestamp,
    pub count: u32,
    pub source: EntrySource,
    pub warning: bool,
    pub reason: String,
    pub container: Option<String>,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EntrySource {
    Scheduler,
    /// A status update of the pod's task.
    Task,
    Kubelet,
    /// The API server, or a controller.
    #[serde(other)]
    Cluster,
}

impl std::fmt::Display for EntrySource {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

impl TimelineEntry {
    pub fn new(time: Timestamp, source: EntrySource, warning: bool, reason: &str, message: &str) -> Self {
        let (reason, message) = (reason.to_owned(), message.to_owned());
        Self { time, first: time, count: 1, source, warning, reason, container: None, message }
    }

    /// If the timeline has the same entry already, that one is removed and its count is added to this one's.
    pub(super) fn append_to(mut self, timeline: &mut Vec<Self>) {
        self.message.truncate(self.message.floor_char_boundary(MAX_MESSAGE_BYTES));
        let is_same =
            |it: &Self| (&it.reason, &it.container, &it.message) == (&self.reason, &self.container, &self.message);
        if let Some(index) = timeline.iter().position(is_same) {
            let earlier = timeline.remove(index);
            (self.first, self.count) = (self.first.min(earlier.first), self.count.saturating_add(earlier.count));
        } else if timeline.len() >= MAX_ENTRIES {
            timeline.remove(FIRST_ENTRIES);
        }
        timeline.push(self);
    }
}
