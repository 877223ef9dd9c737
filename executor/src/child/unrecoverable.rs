//! Tasks whose checkpoint is damaged. Their pods are missing from the kubelet's first snapshot, so it removes them as
//! orphans. Only then may the tasks end.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use mesolet_pod::PodUid;
use mesolet_proto::v1::TaskId;

use crate::tasks::Event;

const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Each task with its pod's directory, which the kubelet removes last.
pub(super) struct UnrecoverableTasks(pub(super) BTreeMap<TaskId, (PodUid, PathBuf)>);

impl UnrecoverableTasks {
    pub(super) fn timeout(&self) -> Option<Duration> {
        (!self.0.is_empty()).then_some(POLL_INTERVAL)
    }

    /// Fails each task whose pod is gone, or which the kubelet `keeps` for another task or for its logs.
    pub(super) fn poll_ended(&mut self, keeps: impl Fn(&PodUid) -> bool) -> Vec<Event> {
        let reason = "the executor's checkpoint of this task was damaged, so its pod was stopped";
        let gone =
            self.0.extract_if(.., |_, (uid, directory)| keeps(uid) || directory.try_exists().is_ok_and(|it| !it));
        gone.map(|(id, _)| Event::Rejected(id, reason.to_owned())).collect()
    }
}
