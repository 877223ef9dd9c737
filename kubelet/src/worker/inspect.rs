//! The actions that read the state of a pod's sandboxes and containers from the runtime.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use futures::future::try_join_all;
use mesolet_daemon::crash;
use mesolet_runtime::{ContainerState, Exit, Result};

use super::context::ActionContext;
use crate::labels::{self, ContainerLabels};
use crate::logs;
use crate::plan::{KnownState, Observation, RuntimeId};

// Upstream's limits on a termination message, and on the part of the log that can stand in for one.
const MESSAGE_BYTES: u64 = 4096;
const MESSAGE_LOG_LINES: usize = 80;
const MESSAGE_LOG_BYTES: usize = 2048;

impl ActionContext {
    pub(super) async fn inspect(&self, id: RuntimeId) -> Result<Observation> {
        if let RuntimeId::Sandbox(sandbox) = &id
            && let Some(status) = self.deps.runtime.sandbox(sandbox).await?
            && let Some(labels) = ContainerLabels::parse(&status.labels)
        {
            return Ok(Observation::Sandbox(Box::new((labels, status))));
        }
        if let RuntimeId::Container(container) = &id
            && let Some(mut status) = self.deps.runtime.container(container).await?
            && let Some(labels) = ContainerLabels::parse(&status.labels)
        {
            if let (ContainerState::Exited(exit), Some(run)) = (&mut status.state, &labels.run) {
                self.add_termination_message(exit, &run.container, labels.attempt).await;
            }
            return Ok(Observation::Container(Box::new((labels, status))));
        }
        Ok(Observation::Missing(id))
    }

    /// Inspects every sandbox and container of the pod whose state may differ from the `known` one.
    pub(super) async fn relist(&self, known: KnownState) -> Result<Vec<Observation>> {
        let runtime = &self.deps.runtime;
        let listing = runtime.list(&labels::pod_selector(&self.deps.node, self.bundle.uid())).await?;
        let mut ids = known.running;
        if !known.creating_sandbox {
            ids.extend(listing.sandboxes.into_iter().map(|sandbox| RuntimeId::Sandbox(sandbox.id)));
        }
        let not_exited = known.containers.iter().filter(|(_, exited)| !**exited);
        ids.extend(not_exited.map(|(id, _)| RuntimeId::Container(id.clone())));
        for listed in listing.containers.into_iter().filter(|listed| !known.containers.contains_key(&listed.id)) {
            if let Some(ContainerLabels { attempt, run: Some(run), .. }) = ContainerLabels::parse(&listed.labels)
                && !known.creating.contains(&run.container)
            {
                runtime.adopt_container(&listed.id, &self.log_path(&run.container, attempt)).await?;
                ids.insert(RuntimeId::Container(listed.id));
            }
        }
        try_join_all(ids.into_iter().map(|id| self.inspect(id))).await
    }

    async fn add_termination_message(&self, exit: &mut Exit, container: &str, attempt: u32) {
        let file = self.deps.node.termination_log(self.bundle.uid(), container, attempt);
        let log = self.log_path(container, attempt);
        let policy = self.container(container).and_then(|spec| spec.termination_message_policy.as_deref());
        let falls_back = exit.code != 0 && policy == Some("FallbackToLogsOnError");
        let read = move || match file_tail(&file).unwrap_or_default() {
            message if message.is_empty() && falls_back => logs::tail(&log, MESSAGE_LOG_LINES, MESSAGE_LOG_BYTES).ok(),
            message => Some(message),
        };
        let message = crash::spawn_blocking(read).await.ok().flatten().unwrap_or_default();
        if !exit.message.is_empty() && !message.is_empty() {
            exit.message.push_str(": ");
        }
        exit.message.push_str(&String::from_utf8_lossy(&message));
    }
}

fn file_tail(path: &Path) -> io::Result<Vec<u8>> {
    // The pod may own the file, and could take a lease on it that blocks an ordinary `open`.
    let mut file = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW).open(path)?;
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(MESSAGE_BYTES)))?;
    let mut tail = Vec::new();
    file.take(MESSAGE_BYTES).read_to_end(&mut tail)?;
    Ok(tail)
}
