//! Task states and labels.

use crate::v1::{Label, Labels, TaskState};

impl TaskState {
    /// By Mesos's own rule. A task that is unreachable or unknown may still come back.
    pub fn is_terminal(self) -> bool {
        use TaskState::{TaskKilling, TaskRunning, TaskStaging, TaskStarting, TaskUnknown, TaskUnreachable};
        !matches!(self, TaskStaging | TaskStarting | TaskRunning | TaskKilling | TaskUnreachable | TaskUnknown)
    }
}

impl Labels {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.labels.iter().find(|label| label.key == key)?.value.as_deref()
    }
}

impl<K: Into<String>, V: Into<String>> FromIterator<(K, V)> for Labels {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        let label = |(key, value): (K, V)| Label { key: key.into(), value: Some(value.into()) };
        Self { labels: pairs.into_iter().map(label).collect() }
    }
}
