//! Tasks' output: their pods' container logs and events, copied into the sandbox for `mesolet run` to read.
//! It is in the format of [`mesolet_contract::output`].

mod relay;
mod segments;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use futures::stream::{FuturesUnordered, StreamExt};
use mesolet_contract::Redactor;
use mesolet_contract::output::{Entry, ROOT};
use mesolet_daemon::crash;
use mesolet_kubelet::{ContainerLog, KubeletNotice, Severity};
use mesolet_proto::v1::TaskId;
use segments::SegmentLimits;
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;
use tracing::warn;

const LIMITS: SegmentLimits = SegmentLimits { segment_bytes: 4 << 20, segments: 64 };
/// Beyond either limit, the output of the task that ended first is removed.
const MAX_KEPT_BYTES: u64 = 1 << 30;
const MAX_KEPT_TASKS: usize = 1000;
const QUEUED_EVENTS: usize = 1024;
const PULL_PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) struct Outputs {
    root: PathBuf,
    open: BTreeMap<TaskId, RelayInput>,
    relays: FuturesUnordered<BoxFuture<'static, TaskId>>,
    /// The output directories of ended tasks, with their sizes, oldest first.
    finished: VecDeque<(PathBuf, u64)>,
}

struct RelayInput {
    logs: watch::Sender<Vec<ContainerLog>>,
    events: mpsc::Sender<Entry>,
    last_pull: Option<Instant>,
}

impl Outputs {
    pub(crate) fn new(sandbox: &Path, is_live: impl Fn(&TaskId) -> bool) -> Self {
        let root = sandbox.join(ROOT);
        let mut found: Vec<_> = fs::read_dir(&root).into_iter().flatten().flatten().collect();
        found.retain(|entry| !is_live(&TaskId::new(entry.file_name().to_string_lossy())));
        found.sort_by_cached_key(|entry| entry.metadata().and_then(|metadata| metadata.modified()).ok());
        let finished = found.iter().map(|entry| (entry.path(), size(&entry.path()))).collect();
        Self { root, open: BTreeMap::new(), relays: FuturesUnordered::new(), finished }
    }

    pub(crate) fn open(&mut self, id: &TaskId) {
        let ((logs, log_rx), (events, event_rx)) = (watch::channel(Vec::new()), mpsc::channel(QUEUED_EVENTS));
        let relay = relay::relay(self.root.join(id.as_str()), LIMITS, log_rx, event_rx);
        let task = id.as_str().parse::<mesolet_contract::TaskId>().ok();
        let relay = crash::scope(task.as_ref().map_or("", |task| task.uid().as_str()), relay);
        let relay = AbortOnDropHandle::new(tokio::spawn(relay));
        self.open.insert(id.clone(), RelayInput { logs, events, last_pull: None });
        let id = id.clone();
        let outcome = async move {
            if let Err(error) = relay.await.unwrap_or_else(|panic| Err(panic.into())) {
                warn!(task = %id, "cannot write the task's output to the sandbox: {error}");
            }
            id
        };
        self.relays.push(outcome.boxed());
    }

    /// An empty list is ignored: a pod's last report may have one while logs are still being copied.
    pub(crate) fn set_logs(&self, id: &TaskId, logs: &[ContainerLog]) {
        if let Some(input) = self.open.get(id).filter(|input| !logs.is_empty() && *input.logs.borrow() != logs) {
            input.logs.send_replace(logs.to_vec());
        }
    }

    pub(crate) fn write_notice(&mut self, id: &TaskId, notice: &KubeletNotice, redactor: &Redactor) {
        let Some(input) = self.open.get_mut(id) else { return };
        let container_name = |field_path: &str| Some(field_path.split_once('{')?.1.strip_suffix('}')?.to_owned());
        let is_rate_limited = input.last_pull.is_some_and(|last| last.elapsed() < PULL_PROGRESS_INTERVAL);
        let entry = match notice {
            KubeletNotice::Event(event) => Entry::Event {
                container: event.field_path.as_deref().and_then(container_name),
                warning: event.severity == Severity::Warning,
                reason: event.reason.to_string(),
                message: redactor.redact(&event.message),
            },
            KubeletNotice::Pull { progress, .. } if progress.done < progress.total && is_rate_limited => return,
            KubeletNotice::Pull { image, progress, .. } => {
                input.last_pull = Some(Instant::now());
                Entry::Pull { image: image.clone(), done: progress.done, total: progress.total }
            }
        };
        // The queue is as long as the kubelet's own, so it is full only when notices are being lost anyway.
        _ = input.events.try_send(entry);
    }

    /// Returns true if [`Self::next_closed`] will return the task, and false if the task has no output to wait for.
    pub(crate) fn close(&mut self, id: &TaskId) -> bool {
        self.open.remove(id).is_some()
    }

    /// Cancel-safe.
    pub(crate) async fn next_closed(&mut self) -> TaskId {
        while let Some(id) = self.relays.next().await {
            // A relay that ends while its output is open has failed, and no task waits for it.
            if self.open.remove(&id).is_none() {
                self.finish_and_prune(self.root.join(id.as_str()));
                return id;
            }
        }
        std::future::pending().await
    }

    fn finish_and_prune(&mut self, directory: PathBuf) {
        self.finished.push_back((directory.clone(), size(&directory)));
        while self.finished.len() > MAX_KEPT_TASKS
            || self.finished.iter().map(|(_, bytes)| bytes).sum::<u64>() > MAX_KEPT_BYTES
        {
            _ = self.finished.pop_front().map(|(oldest, _)| mesolet_daemon::tree::remove(&oldest));
        }
    }
}

fn size(directory: &Path) -> u64 {
    fs::read_dir(directory).into_iter().flatten().filter_map(|entry| Some(entry.ok()?.metadata().ok()?.len())).sum()
}
